"""Gaussian filters whose neighbouring weights are alike."""

import dataclasses
import math
from typing import Any, override

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, dtype_of
from keras_gabor.checks import check_number
from keras_gabor.priors.base import Prior, register
from keras_gabor.priors.configs import settle
from keras_gabor.priors.spatial import correlation_factor, split_shape


@register
@dataclasses.dataclass(frozen=True)
class CorrelatedPrior(Prior):
    """Spatially correlated Gaussian filters, for hidden and depthwise convolutions.

    Two weights of one (input, output) slice have the covariance
    `scale / fan_in * exp(-distance / length)`. Slices are independent.

    Args:
        length: The correlation length, in pixels.
        scale: The variance times the fan-in.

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
        factor, inverse = correlation_factor(split_shape(shape, "CorrelatedPrior")[0], self.length)
        deviation = math.sqrt(self.scale / math.prod(shape[:-1]))
        return factor * deviation, inverse / deviation

    @override
    def draw(self, shape: Shape, random: Any, xp: Any) -> Tensor:
        factor = xp.array(self._factors(shape)[0], "float32")
        noise = random.standard_normal((factor.shape[0], shape[-2] * shape[-1]), dtype="float32")
        return xp.reshape(xp.matmul(factor, noise), shape)

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        inverse = self._factors(tuple(kernel.shape))[1]
        slices = ops.reshape(kernel, (len(inverse), -1))
        return 0.5 * ops.sum(ops.square(ops.matmul(ops.array(inverse, dtype_of(kernel)), slices)))

    @override
    def log_peak(self, shape: Shape) -> float:
        deviations = np.diag(self._factors(shape)[0])
        return -shape[-2] * shape[-1] * float(np.log(deviations * math.sqrt(2 * math.pi)).sum())
