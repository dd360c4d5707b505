"""The planes that Gabors span, and how much of a filter lies in each.

One Gabor's cosine and sine span a plane, which holds that Gabor at every phase and amplitude.
"""

import functools
from types import ModuleType

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.priors.base import Random
from keras_gabor.priors.tensors import constant, precise_matmul


def prefers_gram(num_pixels: int, channels: int) -> bool:
    """Whether to sum over the channels before projecting, which then takes less time and memory."""
    return channels > max(num_pixels / 2, 4)


class Planes:
    """Orthonormal bases, `(components, rank, pixels)`. The rank is 2, or 1 for a single pixel."""

    def __init__(self, pairs: np.ndarray, gain: float = 1.0) -> None:
        """`pairs` is `(components, pixels, 2)`. `gain` multiplies the `powers`, at no cost."""
        self.bases, self._gain = np.linalg.qr(pairs)[0].transpose(0, 2, 1), gain
        self.count, self.rank, self.num_pixels = self.bases.shape

    @functools.cached_property
    def _projectors(self) -> np.ndarray:
        bases = self.bases.astype("float32")
        return self._gain * np.einsum("krp,krq->kpq", bases, bases).reshape(self.count, -1)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return self._gain**0.5 * self.bases.reshape(-1, self.num_pixels)

    def powers(self, xp: ModuleType, filters: Tensor) -> Tensor:
        """Return `(components, filters)`: `gain` times the squared norm in each plane.

        `filters` is `(pixels, channels, filters)`, a kernel's own order, which saves a transpose.
        """
        _, channels, count = filters.shape
        if prefers_gram(self.num_pixels, channels):
            slices = xp.transpose(filters, (2, 0, 1))
            grams = precise_matmul(xp, slices, xp.transpose(slices, (0, 2, 1)))
            columns = xp.transpose(xp.reshape(grams, (count, -1)))
            return precise_matmul(xp, constant(xp, self._projectors, filters), columns)
        columns = xp.reshape(filters, (self.num_pixels, -1))
        squares = xp.square(precise_matmul(xp, constant(xp, self._rows, filters), columns))
        return xp.sum(xp.reshape(squares, (self.count, -1, count)), axis=1)

    def choose(self, count: int, random: Random, xp: ModuleType) -> Tensor:
        """Return the bases of `count` random components."""
        return choose(self.bases, np.ones(self.count), count, random, xp)


def choose(
    table: np.ndarray, weights: np.ndarray, count: int, random: Random, xp: ModuleType
) -> Tensor:
    """Return `count` random rows of `table`, with probabilities in proportion to `weights`."""
    edges = xp.array(np.cumsum(weights) / weights.sum(), "float32")
    levels = random.random((count,))
    return xp.take(xp.array(table, "float32"), xp.searchsorted(edges, levels), axis=0)
