"""The planes that Gabors span, and how much of a filter lies in each.

One Gabor's cosine and sine span a plane, which holds that Gabor at every phase and amplitude.
"""

import functools
from typing import Any

import numpy as np

from keras_gabor.backend import Tensor, dtype_of


def prefers_gram(num_pixels: int, channels: int) -> bool:
    """Whether to sum over the channels before projecting, which then takes less time and memory."""
    return channels > max(num_pixels / 2, 4)


class Planes:
    """Orthonormal bases, `(components, rank, pixels)`. The rank is 2, or 1 for a single pixel."""

    def __init__(self, pairs: np.ndarray) -> None:
        """`pairs` is `(components, pixels, 2)`."""
        self.bases = np.linalg.qr(pairs)[0].transpose(0, 2, 1)
        self.count, self.rank, self.num_pixels = self.bases.shape

    @functools.cached_property
    def _projectors(self) -> np.ndarray:
        bases = self.bases.astype("float32")
        return np.einsum("krp,krq->kpq", bases, bases).reshape(self.count, -1)

    def powers(self, xp: Any, filters: Tensor, gain: float = 1.0) -> Tensor:
        """Return `(components, filters)`: `gain` times the squared norm in each plane.

        `filters` is `(pixels, channels, filters)`, a kernel's own order, which saves a transpose.
        """
        _, channels, count = filters.shape
        dtype = dtype_of(filters)
        if prefers_gram(self.num_pixels, channels):
            slices = xp.transpose(filters, (2, 0, 1))
            grams = xp.reshape(xp.matmul(slices, xp.transpose(slices, (0, 2, 1))), (count, -1))
            return xp.matmul(xp.array(gain * self._projectors, dtype), xp.transpose(grams))
        rows = xp.array(gain**0.5 * self.bases.reshape(-1, self.num_pixels), dtype)
        squares = xp.square(xp.matmul(rows, xp.reshape(filters, (self.num_pixels, -1))))
        return xp.sum(xp.reshape(squares, (self.count, -1, count)), axis=1)

    def choose(self, count: int, random: Any, xp: Any) -> Tensor:
        """Return the bases of `count` random components."""
        return choose(self.bases, np.ones(self.count), count, random, xp)


def choose(table: np.ndarray, weights: np.ndarray, count: int, random: Any, xp: Any) -> Tensor:
    """Return `count` random rows of `table`, each with a chance in proportion to its weight."""
    edges = xp.array(np.cumsum(weights) / weights.sum(), "float32")
    levels = random.random((count,))
    return xp.take(xp.array(table, "float32"), xp.searchsorted(edges, levels), axis=0)
