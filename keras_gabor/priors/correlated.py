"""Gaussian filters whose neighbouring weights are alike."""

import dataclasses
import math
from types import ModuleType
from typing import override

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor
from keras_gabor.checks import check_number
from keras_gabor.priors.base import Prior, Random, per_shape, register
from keras_gabor.priors.configs import settle
from keras_gabor.priors.spatial import correlation_factor, split_shape
from keras_gabor.priors.tensors import constant


@register
@dataclasses.dataclass(frozen=True)
class CorrelatedPrior(Prior):
    """Spatially correlated Gaussian filters, for hidden and depthwise convolutions.

    Two weights of one (input, output) slice have the covariance
    `scale / fan_in * exp(-distance / length)`. Slices are independent.

    Args:
        length: The correlation length, in pixels.
        scale: The variance times the fan-in.

    Raises:
        ValueError: If `length` is not in (0, 1000], or `scale` is not positive.

    Example:
        >>> kg.CorrelatedPrior(length=1.0).sample((3, 3, 16, 32), seed=0).shape
        (3, 3, 16, 32)

    Source: Fortuin et al., "Bayesian Neural Network Priors Revisited" (2022).
    """

    length: float = 1.0
    scale: float = 2.0

    def __post_init__(self) -> None:
        settle(
            self,
            length=check_number("length", self.length, 0, 1000, above=True),
            scale=check_number("scale", self.scale, 0, above=True),
        )

    def _factors(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The Cholesky factor of a slice's covariance, and its inverse."""
        size, _, _ = split_shape(shape, "CorrelatedPrior")
        factor, inverse = correlation_factor(size, self.length)
        stddev = math.sqrt(self.scale / math.prod(shape[:-1]))
        return factor * stddev, inverse / stddev

    @per_shape
    def _whitener(self, shape: Shape) -> np.ndarray:
        return self._factors(shape)[1]

    @override
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        factor = xp.array(self._factors(shape)[0], "float32")
        noise = random.standard_normal((factor.shape[0], shape[-2] * shape[-1]), dtype="float32")
        return xp.reshape(xp.matmul(factor, noise), shape)

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        whitener = constant(ops, self._whitener(tuple(kernel.shape)), kernel)
        slices = ops.reshape(kernel, (whitener.shape[0], -1))
        return 0.5 * ops.sum(ops.square(ops.matmul(whitener, slices)))

    @override
    def log_peak(self, shape: Shape) -> float:
        stddevs = np.diag(self._factors(shape)[0])
        return -shape[-2] * shape[-1] * float(np.log(stddevs * math.sqrt(2 * math.pi)).sum())
