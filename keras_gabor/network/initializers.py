"""What a layer's own initializers say about how its weights began."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import Layer, Variable, initializers

from keras_gabor.backend import Shape, to_numpy
from keras_gabor.internals import compute_fans, einsum_initializer
from keras_gabor.network.kinds import kind_of
from keras_gabor.priors.base import Prior

CONSTANTS = (initializers.Zeros, initializers.Ones, initializers.Constant, initializers.Identity)
TRUNCATED_STDDEV = 0.87962566  # Of a unit normal that is cut at ±2.


@dataclasses.dataclass(frozen=True)
class WhiteNoise:
    """Independent weights about zero, none further from it than `limit`."""

    stddev: float
    limit: float = math.inf


def initializer_of(layer: Layer, weight: Variable) -> Any:
    """Return a weight's initializer, or None if the layer does not say."""
    kind = kind_of(layer)
    if kind.name == "einsum" and weight.name == "kernel":
        return einsum_initializer(layer)
    prefixes = {part.weight: part.prefix for part in kind.parts}
    return getattr(layer, f"{prefixes.get(weight.name, weight.name)}_initializer", None)


def is_built_in(item: object) -> bool:
    """Whether it is of one of Keras's own classes. A subclass may do anything."""
    return type(item).__module__.startswith("keras.")


def prior_of(view: object) -> Prior | None:
    """Return the prior of one of our initializers or regularizers, or None for any other."""
    prior = getattr(view, "prior", None)
    return prior if isinstance(prior, Prior) else None


def white_noise(initializer: Any, shape: Shape) -> WhiteNoise | None:
    """Describe one of Keras's own white-noise initializers. Return None for any other."""
    if not is_built_in(initializer):
        return None
    if isinstance(initializer, initializers.VarianceScaling):
        fan_in, fan_out = compute_fans(shape, initializer.input_axes, initializer.output_axes)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        limits = {"uniform": math.sqrt(3), "truncated_normal": 2 / TRUNCATED_STDDEV}
        stddev = math.sqrt(initializer.scale / fans[initializer.mode])
        return WhiteNoise(stddev, stddev * limits.get(initializer.distribution, math.inf))
    if isinstance(initializer, initializers.RandomUniform):
        limit = initializer.maxval
        is_centred = initializer.minval == -limit < 0
        return WhiteNoise(limit / math.sqrt(3), limit) if is_centred else None
    if getattr(initializer, "mean", None) != 0 or not initializer.stddev:
        return None
    if isinstance(initializer, initializers.TruncatedNormal):
        return WhiteNoise(TRUNCATED_STDDEV * initializer.stddev, 2 * initializer.stddev)
    return WhiteNoise(initializer.stddev)


def constant_start(layer: Layer, weight: Variable) -> np.ndarray | None:
    """Return the value that a weight began with, if that was not random."""
    initializer = initializer_of(layer, weight)
    if not isinstance(initializer, CONSTANTS):
        return None
    start = np.array(to_numpy(initializer(tuple(weight.shape), dtype=weight.dtype)))
    if weight.name == "bias" and getattr(layer, "unit_forget_bias", False):
        start.reshape(4, -1)[1] = 1  # An LSTM's second gate.
    return start


def has_default_start(layer: Layer, weight: Variable) -> bool:
    """Whether a bias, a beta or a gamma starts as it would with no choice by the author."""
    default = initializers.Ones if weight.name == "gamma" else initializers.Zeros
    return isinstance(initializer_of(layer, weight), default)
