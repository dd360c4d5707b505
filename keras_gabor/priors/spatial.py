"""The pixels of a filter, its spectrum, and Gaussian noise that is correlated across them."""

import functools
import math

import numpy as np

from keras_gabor.backend import Shape

MAX_CORRELATED_PIXELS = 4096  # Their covariance then takes 128 MiB.


def split_shape(shape: Shape, prior: str, remedy: str = "") -> tuple[Shape, int, int]:
    """Split a convolution kernel's shape into its size, channels and filters."""
    if not 3 <= len(shape) <= 5:
        raise ValueError(
            f"A {prior} describes a convolution kernel, `(*size, channels, filters)` with one to "
            f"three spatial axes. Received: shape={tuple(shape)}. {remedy}For other weights, use "
            "'he_normal' or a `VarianceScalingPrior`. It does not describe LoRA factors: set the "
            "layer's `kernel_regularizer` to None before `enable_lora`."
        )
    return tuple(shape[:-2]), shape[-2], shape[-1]


def grid(size: Shape) -> np.ndarray:
    """Return centred coordinates, `(axes, pixels)`. Row 0 is x, the kernel's last axis."""
    return (np.indices(size).reshape(len(size), -1) - (np.array(size)[:, None] - 1) / 2)[::-1]


def frequency_response(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return frequencies in cycles a sample, and a 1D kernel's gains, `(frequencies, filters)`.

    A gain is the root of the sum of the channels' squared gains.
    """
    length = max(512, 8 * len(kernel))  # Padded, so that a peak's frequency is read finely.
    gains = np.linalg.norm(np.fft.rfft(kernel, length, axis=0), axis=1)
    return np.fft.rfftfreq(length), gains


@functools.lru_cache(maxsize=16)
def correlation_factor(
    size: Shape, length: float, taper: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Cholesky factor of `exp(-distance / length)`, and its inverse.

    The standard deviation falls as `exp(-taper * (radius / width)²)`. The mean variance is 1.
    """
    if math.prod(size) > MAX_CORRELATED_PIXELS:
        raise ValueError(
            f"Correlated filters are limited to {MAX_CORRELATED_PIXELS} pixels. "
            f"Received: size={size}. Use a `VarianceScalingPrior`."
        )
    points = grid(size)
    distance = np.linalg.norm(points[:, :, None] - points[:, None], axis=0)
    stddev = np.exp(-taper * np.sum(points**2, axis=0) / max(size) ** 2)
    stddev /= np.sqrt(np.mean(stddev**2))
    factor = stddev[:, None] * np.linalg.cholesky(np.exp(-distance / max(length, 1e-3)))
    return factor, np.linalg.inv(factor)
