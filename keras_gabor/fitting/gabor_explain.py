"""The most likely Gabor behind each trained filter."""

import dataclasses
from typing import Any

import numpy as np
from scipy import optimize

from keras_gabor.graph.slots import read_kernel
from keras_gabor.priors.gabor.function import gabor_pair
from keras_gabor.priors.gabor.mixture import GaborDensity
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.priors.gabor.settings import GaborSettings

SCALARS = ("orientation", "wavelength", "sigma", "aspect")


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The Gabor nearest to each filter. Every array but `kernel` has one value a filter.

    Attributes:
        orientation: In `[0, π)`.
        wavelength: In pixels.
        phase: In `[-π, π]`, with the sign of the strongest channel taken as positive.
        sigma: In pixels.
        aspect: As in `GaborPrior`.
        explained: The share of the filter's power that its Gabor accounts for.
        kernel: The Gabors themselves, `(height, width, channels, filters)`.
    """

    orientation: np.ndarray
    wavelength: np.ndarray
    phase: np.ndarray
    sigma: np.ndarray
    aspect: np.ndarray
    explained: np.ndarray
    kernel: np.ndarray


def _project(sampler: Sampler, values: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fit the Gabor of these settings to a `(pixels, channels)` filter, with its coefficients."""
    latents = dict(zip(SCALARS, values[:4, None], strict=True))
    if len(values) > 4:
        latents["offset"] = values[4:, None]
    pair = np.hstack(gabor_pair(np, sampler.size, latents, sampler.lowpass))
    coefficients = np.linalg.lstsq(pair, target, rcond=1e-6)[0]
    return pair @ coefficients, coefficients


def _refine(sampler: Sampler, starts: np.ndarray, target: np.ndarray) -> np.ndarray:
    width = sampler.width
    low = np.array([-np.inf, 2.0, 0.3, 0.0, -width / 2, -width / 2])[: starts.shape[1]]
    high = np.array([np.inf, 20 * width, 10 * width, 10.0, width / 2, width / 2])[: len(low)]
    unit = target / (np.linalg.norm(target) or 1)

    def residual(values: np.ndarray) -> np.ndarray:
        return (_project(sampler, values, unit)[0] - unit).ravel()

    fits = [
        optimize.least_squares(residual, np.clip(start, low, high), bounds=(low, high), max_nfev=25)
        for start in starts
    ]
    values = min(fits, key=lambda fit: fit.cost).x
    values[0] %= np.pi
    return values


def explain(prior: GaborSettings, source: Any) -> Explanation:
    """Start from the prior's nearest components, and refine each by least squares."""
    kernel = read_kernel(source).astype("float64")
    sampler = Sampler(
        dataclasses.replace(prior, scale=2.0, density=GaborDensity(2048)), kernel.shape
    )
    if len(sampler.size) != 2:
        raise ValueError(f"Expected a 2D convolution kernel. Received: shape={kernel.shape}")
    powers = sampler.mixture.powers(np, sampler.standardize(np, kernel))[0].sum(axis=0)
    components = sampler.components
    table = np.vstack([*(components[name] for name in SCALARS), *components.get("offset", [])]).T
    targets = kernel.reshape(sampler.num_pixels, sampler.channels, -1).transpose(2, 0, 1)
    rows, fits = [], []
    for target, power in zip(targets, powers, strict=True):
        values = _refine(sampler, table[np.argsort(power)[-2:]], target)
        fit, coefficients = _project(sampler, values, target)
        carrier, _, gains = np.linalg.svd(coefficients, full_matrices=False)
        cos, sin = carrier[:, 0] * np.sign(gains[0, np.abs(gains[0]).argmax()])
        explained = np.sum(fit**2) / (np.sum(target**2) or 1)
        rows.append([*values[:2], np.arctan2(-sin, cos), *values[2:4], explained])
        fits.append(fit)
    orientation, wavelength, phase, sigma, aspect, shares = np.array(rows).T
    fitted = np.stack(fits, axis=-1).reshape(kernel.shape)
    return Explanation(orientation, wavelength, phase, sigma, aspect, shares, fitted)
