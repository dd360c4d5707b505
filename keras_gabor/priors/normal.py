"""Independent normal weights about a mean."""

import abc
import math
from types import ModuleType
from typing import override

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.base import Prior, Random
from keras_gabor.priors.tensors import constant


class NormalPrior(Prior):
    """Each weight has a mean of its own, and all share one standard deviation."""

    @abc.abstractmethod
    def _moments(self, shape: Shape) -> tuple[np.ndarray, float]:
        """Return the mean and the standard deviation. Keep them with `per_shape`."""

    @override
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        mean, stddev = self._moments(shape)
        return xp.array(mean) + stddev * random.standard_normal(shape, dtype="float32")

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        mean, stddev = self._moments(tuple(kernel.shape))
        return ops.sum(ops.square(kernel - constant(ops, mean, kernel))) * (0.5 / stddev**2)

    @override
    def log_peak(self, shape: Shape) -> float:
        mean, stddev = self._moments(shape)
        return -mean.size * math.log(stddev * math.sqrt(2 * math.pi))
