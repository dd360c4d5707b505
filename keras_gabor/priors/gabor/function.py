"""The Gabor function, written once for NumPy and `keras.ops` (the namespace `xp`).

A latent has the filters on its last axis, and may have batch axes in front.
"""

import math
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.spatial import grid
from keras_gabor.priors.tensors import constant

type Latents = Mapping[str, Tensor]
TINY = 1e-20  # Keeps a filter of zeros finite when it is rescaled.
_columns: dict[Shape, list[np.ndarray]] = {}  # `torch.compile` warns of `functools.cache`.


def _pixel_columns(size: Shape) -> list[np.ndarray]:
    """The pixels' coordinates along each axis, as `(pixels, 1)` columns."""
    if size not in _columns:
        _columns[size] = [axis[:, None] for axis in grid(size)]
    return _columns[size]


def ramp(xp: ModuleType, wavelength: Tensor, threshold: float) -> Tensor:
    """Rise from 0 at two thirds of `threshold` to 1 at it. A step would have no gradient."""
    return xp.clip(wavelength * (3 / max(threshold, 1e-6)) - 2, 0.0, 1.0)


def gabor_pair(
    xp: ModuleType, size: Shape, latents: Latents, lowpass: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the cosine and sine Gabors, each `(..., pixels, filters)`, that span every phase.

    Filters with a wavelength well under `lowpass` are made to sum to zero.
    """

    def latent(name: str) -> Tensor:
        return latents[name][..., None, :]

    axes = [constant(xp, column, latents["sigma"]) for column in _pixel_columns(size)]
    if "offset" in latents:
        axes = [axis - latents["offset"][..., i : i + 1, :] for i, axis in enumerate(axes)]
    along, across = axes[0], 0.0  # `across` is the square of the distance across the wave.
    for axis, name in zip(axes[1:], ("orientation", "tilt"), strict=False):
        cos, sin = xp.cos(latent(name)), xp.sin(latent(name))
        across = across + xp.square(axis * cos - along * sin)
        along = along * cos + axis * sin
    distance = xp.square(along)
    if len(size) > 1:
        distance = distance + latent("aspect") * across
    envelope = xp.exp(distance * (-0.5 / xp.square(latent("sigma"))))
    angle = along * (2 * math.pi / latent("wavelength"))
    even, odd = envelope * xp.cos(angle), envelope * xp.sin(angle)
    if lowpass:
        removed = 1 - ramp(xp, latent("wavelength"), lowpass)
        removed = removed / (xp.sum(envelope, axis=-2, keepdims=True) + 1e-12)
        even = even - envelope * (removed * xp.sum(even, axis=-2, keepdims=True))
        if "offset" in latents:  # A centred sine sums to zero already.
            odd = odd - envelope * (removed * xp.sum(odd, axis=-2, keepdims=True))
    return even, odd


def gabor_filters(xp: ModuleType, size: Shape, latents: Latents, lowpass: float = 0.0) -> Tensor:
    """Return unscaled filters, `(..., pixels, channels, filters)`.

    `colour` holds the channels' gains. `phase` has one value a filter, or one a channel too.
    """
    even, odd = gabor_pair(xp, size, latents, lowpass)
    phase, gains = latents["phase"][..., None, :], latents["colour"][..., None, :, :]
    if len(latents["phase"].shape) < len(latents["colour"].shape):
        return (even * xp.cos(phase) - odd * xp.sin(phase))[..., None, :] * gains
    phase = latents["phase"][..., None, :, :]
    even_gains, odd_gains = gains * xp.cos(phase), gains * xp.sin(phase)
    return even[..., None, :] * even_gains - odd[..., None, :] * odd_gains


def rescale(xp: ModuleType, filters: Tensor, stddev: Tensor, per_filter: bool) -> Tensor:
    """Give each filter the root mean square `stddev`; or the layer that, and a mean of 0."""
    axes = (-3, -2) if per_filter else (-3, -2, -1)
    if not per_filter and math.prod(filters.shape[-3:]) > 1:
        filters = filters - xp.mean(filters, axis=axes, keepdims=True)
    power = xp.mean(xp.square(filters), axis=axes, keepdims=True)
    return filters * (stddev / xp.sqrt(power + TINY))
