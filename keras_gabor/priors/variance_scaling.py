"""Independent weights whose variance follows the layer's size."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self, override

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, to_numpy
from keras_gabor.checks import check_choice, check_number
from keras_gabor.priors.base import Prior, Random, register
from keras_gabor.priors.configs import settle

PRESETS = {"he": (2.0, "fan_in"), "glorot": (1.0, "fan_avg"), "lecun": (1.0, "fan_in")}


def fans(shape: Shape) -> tuple[int, int]:
    """Return the fan-in and the fan-out, as Keras counts them."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]


@register
@dataclasses.dataclass(frozen=True)
class VarianceScalingPrior(Prior):
    """Independent weights with mean zero and variance `scale / fan`. The default is He's.

    Args:
        scale: The variance times the fan.
        mode: The fan: `"fan_in"`, `"fan_out"`, `"fan_avg"`, or `"none"` for a fan of 1.
        family: `"normal"`, `"student_t"` or `"laplace"`. All three have the same variance.
        degrees_of_freedom: Of the Student-t. Above 2, so that it has a variance.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> prior = kg.VarianceScalingPrior.from_preset("glorot", family="laplace")
        >>> prior.variance((100, 300))
        0.005

    Sources: Glorot and Bengio (2010); He, Zhang, Ren and Sun (2015).
    """

    scale: float = 2.0
    mode: str = "fan_in"
    family: str = "normal"
    degrees_of_freedom: float = 5.0

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ["fan_in", "fan_out", "fan_avg", "none"])
        check_choice("family", self.family, ["normal", "student_t", "laplace"])
        settle(
            self,
            scale=check_number("scale", self.scale, 0, above=True),
            degrees_of_freedom=check_number(
                "degrees_of_freedom", self.degrees_of_freedom, 2, above=True
            ),
        )

    @classmethod
    def from_preset(
        cls,
        name: str,
        *,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        **changes: Any,
    ) -> Self:
        """Make a well-known prior.

        Args:
            name: `"he"`, `"glorot"` or `"lecun"`.
            activation: A Keras activation f. The scale becomes `1 / E[f(z)²]` for a standard normal
                z, which keeps the variance from one layer to the next: 2 for ReLU and 1 for linear.
            **changes: Settings that replace the preset's.

        Returns:
            The prior.

        Raises:
            ValueError: If the name or the activation is unknown, or a setting is invalid.
        """
        scale, mode = PRESETS[check_choice("name", name, PRESETS)]
        if activation is not None:
            nodes, weights = np.polynomial.hermite_e.hermegauss(64)
            inputs = ops.convert_to_tensor(nodes[None], "float32")
            outputs = to_numpy(keras.activations.get(activation)(inputs))[0]
            scale = round(float(weights.sum() / (weights @ outputs**2)), 5)
        return cls(scale, mode).replace(**changes)

    def variance(self, shape: Shape) -> float:
        """Divide the scale by the fan.

        Args:
            shape: The kernel's shape.

        Returns:
            The variance of each weight.
        """
        fan_in, fan_out = fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2, "none": 1}
        return self.scale / fan[self.mode]

    def _width(self, shape: Shape) -> float:
        """The family's own scale parameter."""
        ratio = {"normal": 1, "student_t": 1 - 2 / self.degrees_of_freedom, "laplace": 0.5}
        return math.sqrt(self.variance(shape) * ratio[self.family])

    @override
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        if self.family == "normal":
            return self._width(shape) * random.standard_normal(shape, dtype="float32")
        if self.family == "laplace":
            return self._width(shape) * random.laplace(size=shape)
        return self._width(shape) * random.standard_t(self.degrees_of_freedom, shape)

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        width, df = self._width(tuple(kernel.shape)), self.degrees_of_freedom
        if self.family == "normal":
            return ops.sum(ops.square(kernel)) * (0.5 / width**2)
        if self.family == "laplace":
            return ops.sum(ops.abs(kernel)) / width
        return ops.sum(ops.log1p(ops.square(kernel) / (df * width**2))) * ((df + 1) / 2)

    @override
    def log_peak(self, shape: Shape) -> float:
        df = self.degrees_of_freedom
        log_area = {
            "normal": math.log(2 * math.pi) / 2,
            "laplace": math.log(2),
            "student_t": math.log(df * math.pi) / 2
            + math.lgamma(df / 2)
            - math.lgamma((df + 1) / 2),
        }
        return -math.prod(shape) * (log_area[self.family] + math.log(self._width(shape)))
