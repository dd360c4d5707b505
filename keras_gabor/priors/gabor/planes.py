"""The planes that Gabors span, and how much of a filter lies in each.

One Gabor's cosine and sine span a plane, which holds that Gabor at every phase and amplitude.
"""

import functools
from typing import Any

import numpy as np

from keras_gabor.backend import Tensor, dtype_of


def prefers_gram(num_pixels: int, channels: int) -> bool:
    """Whether to sum over the channels before projecting, which then takes less time and memory."""
    return num_pixels <= 3 * channels


class Planes:
    """Orthonormal bases, `(components, rank, pixels)`. The rank is 2, or 1 for a single pixel."""

    def __init__(self, pairs: np.ndarray) -> None:
        """`pairs` is `(components, pixels, 2)`."""
        self.bases = np.linalg.qr(pairs)[0].transpose(0, 2, 1)
        self.count, self.rank, self.num_pixels = self.bases.shape

    @functools.cached_property
    def _projectors(self) -> np.ndarray:
        bases = self.bases.astype("float32")
        return np.einsum("krp,krq->pqk", bases, bases).reshape(-1, self.count)

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        return self.bases.transpose(2, 1, 0).reshape(self.num_pixels, -1)

    def powers(self, xp: Any, filters: Tensor) -> Tensor:
        """Return `(filters, components)`: the squared norm in each plane, over all channels.

        `filters` is `(filters, channels, pixels)`.
        """
        count, channels, _ = filters.shape
        dtype = dtype_of(filters)
        if prefers_gram(self.num_pixels, channels):
            grams = xp.matmul(xp.transpose(filters, (0, 2, 1)), filters)
            return xp.matmul(xp.reshape(grams, (count, -1)), xp.array(self._projectors, dtype))
        rows = xp.reshape(filters, (-1, self.num_pixels))
        squares = xp.square(xp.matmul(rows, xp.array(self._columns, dtype)))
        return xp.sum(xp.reshape(squares, (count, -1, self.count)), axis=1)

    def choose(self, count: int, random: Any, xp: Any) -> Tensor:
        """Return the bases of `count` random components."""
        return choose(self.bases, np.ones(self.count), count, random, xp)


def choose(table: np.ndarray, weights: np.ndarray, count: int, random: Any, xp: Any) -> Tensor:
    """Return `count` random rows of `table`, each with a chance in proportion to its weight."""
    edges = xp.array(np.cumsum(weights) / weights.sum(), "float32")
    levels = random.random((count,))
    return xp.take(xp.array(table, "float32"), xp.searchsorted(edges, levels), axis=0)
