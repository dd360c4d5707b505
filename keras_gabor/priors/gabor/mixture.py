"""The Gabor prior's `"gaussian"` density: a mixture of Gaussians, each of rank two plus noise.

A component is a Gabor plane and a kind. The kind gives the variances in and out of the plane, on
the grey axis of the channels and on the other axes.
"""

import math
from types import ModuleType

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.base import Random
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.planes import Planes, choose
from keras_gabor.priors.spatial import correlation_factor
from keras_gabor.priors.tensors import constant, precise_matmul


class Mixture:
    """The mixture over filters of one size, in units of the layer's standard deviation."""

    def __init__(
        self,
        pairs: np.ndarray,
        kinds: np.ndarray,
        size: Shape,
        channels: int,
        density: GaborDensity,
    ) -> None:
        """`pairs` is `(components, pixels, 2)`. `kinds` has rows as in `GaborDensity`."""
        self.num_pixels, self.channels = math.prod(size), channels
        self.factor = self._whitener = None
        if density.length or density.taper:
            self.factor, inverse = correlation_factor(size, density.length, density.taper)
            self._whitener = inverse.T  # For filters as rows.
            pairs = inverse @ pairs
        self.planes = Planes(pairs)
        self.rank = self.planes.rank
        # The number of channel axes that are grey, and that are not.
        self.axes = np.array([1, channels - 1] if channels > 1 else [1])
        self.set_kinds(kinds)

    def set_kinds(self, kinds: np.ndarray) -> None:
        shares = kinds[:, 1:].reshape(-1, 2, 2)
        if self.channels == 1:
            shares = shares.sum(axis=2, keepdims=True)
        signal, self.noise = (shares * self.channels / self.axes).transpose(1, 0, 2)
        self.in_plane = self.noise + signal * self.num_pixels / self.rank
        self.weights = kinds[:, 0] / kinds[:, 0].sum()
        log_det = self.rank * np.log(self.in_plane / self.noise)
        log_det += self.num_pixels * np.log(2 * np.pi * self.noise)
        peaks = np.log(self.weights) - log_det @ self.axes / 2
        self.log_peak = float(np.logaddexp.reduce(peaks))
        self._offsets = (peaks - self.log_peak - math.log(self.planes.count))[:, None]
        self._plane_gains = 0.5 / self.noise - 0.5 / self.in_plane
        self._whole_gains = -0.5 / self.noise
        if self.factor is not None:
            self.log_peak -= self.channels * float(np.log(np.diag(self.factor)).sum())

    def powers(self, xp: ModuleType, filters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the power in each plane, `(axes, filters, planes)`, and in the whole filter.

        `filters` is `(filters, channels, pixels)`. The axes are the grey one and the rest.
        """
        if self._whitener is not None:
            filters = precise_matmul(xp, filters, constant(xp, self._whitener, filters))
        parts = [filters]
        if self.channels > 1:
            mean = xp.mean(filters, axis=1, keepdims=True)
            parts = [mean * math.sqrt(self.channels), filters - mean]
        planes = [self.planes.powers(xp, xp.transpose(part, (2, 1, 0))) for part in parts]
        whole = xp.stack([xp.sum(xp.square(part), axis=(1, 2)) for part in parts])
        return xp.transpose(xp.stack(planes), (0, 2, 1)), whole[..., None]

    def log_terms(self, xp: ModuleType, planes: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        """Return each component's log density below the peak, as the sum of two parts.

        They are `(kinds, filters, planes)` and `(kinds, filters)`.
        """
        count = planes.shape[1]
        planes, whole = xp.reshape(planes, (len(self.axes), -1)), xp.reshape(whole, (-1, count))
        by_plane = precise_matmul(xp, constant(xp, self._plane_gains, planes), planes)
        by_kind = precise_matmul(xp, constant(xp, self._whole_gains, planes), whole)
        by_kind = by_kind + constant(xp, self._offsets, planes)
        return xp.reshape(by_plane, (len(self.weights), count, -1)), by_kind

    def energy(self, filters: Tensor) -> Tensor:
        by_plane, by_kind = self.log_terms(ops, *self.powers(ops, filters))
        # By hand: the library's logsumexp also guards infinities, at twice the operations.
        top = ops.stop_gradient(ops.max(by_plane, axis=2, keepdims=True))
        by_kind = by_kind + top[..., 0] + ops.log(ops.sum(ops.exp(by_plane - top), axis=2))
        return ops.relu(-ops.sum(ops.logsumexp(by_kind, axis=0)))

    def draw(self, count: int, random: Random, xp: ModuleType) -> Tensor:
        """Return `(filters, channels, pixels)`."""

        def coloured(length: int, stddevs: Tensor) -> Tensor:
            noise = random.standard_normal((count, self.channels, length), dtype="float32")
            grey = xp.mean(noise, axis=1, keepdims=True)
            return grey * stddevs[:, :1, None] + (noise - grey) * stddevs[:, -1:, None]

        planes = self.planes.choose(count, random, xp)
        stddevs = np.sqrt(np.stack([self.in_plane - self.noise, self.noise], axis=1))
        kind = choose(stddevs, self.weights, count, random, xp)
        filters = xp.matmul(coloured(self.rank, kind[:, 0]), planes)
        filters = filters + coloured(self.num_pixels, kind[:, 1])
        if self.factor is None:
            return filters
        return xp.matmul(filters, xp.array(self.factor.T, "float32"))
