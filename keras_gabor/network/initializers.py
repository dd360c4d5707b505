"""What a layer's own initializers say about how its weights began."""

import dataclasses
import math
import random
from typing import Any

import keras
import numpy as np
from keras import initializers

from keras_gabor.backend import Shape, to_numpy
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.slots import own_weights
from keras_gabor.priors.variance_scaling import VarianceScalingPrior

CONSTANTS = (initializers.Zeros, initializers.Ones, initializers.Constant, initializers.Identity)
TRUNCATED_DEVIATION = 0.87962566  # Of a unit normal that is cut at ±2.


@dataclasses.dataclass(frozen=True)
class WhiteNoise:
    """Independent weights about zero, none further from it than `limit`."""

    deviation: float
    limit: float = math.inf


def initializer_of(layer: Any, weight: Any) -> Any:
    """Return a weight's initializer, or None if the layer does not say."""
    kind = kind_of(layer)
    if kind.name == "einsum" and weight.name == "kernel":
        return None  # It counts its fans by its equation, which the initializer does not show.
    prefixes = {part.weight: part.prefix for part in kind.parts}
    return getattr(layer, f"{prefixes.get(weight.name, weight.name)}_initializer", None)


def white_noise(initializer: Any, shape: Shape) -> WhiteNoise | None:
    """Describe one of Keras's own white-noise initializers. Return None for any other."""
    if not type(initializer).__module__.startswith("keras.src."):  # A subclass may do anything.
        return None
    if isinstance(initializer, initializers.VarianceScaling):
        variance = VarianceScalingPrior(initializer.scale, initializer.mode).variance(shape)
        limits = {"uniform": math.sqrt(3), "truncated_normal": 2 / TRUNCATED_DEVIATION}
        deviation = math.sqrt(variance)
        return WhiteNoise(deviation, deviation * limits.get(initializer.distribution, math.inf))
    if isinstance(initializer, initializers.RandomUniform):
        limit = initializer.maxval
        is_centred = initializer.minval == -limit < 0
        return WhiteNoise(limit / math.sqrt(3), limit) if is_centred else None
    if getattr(initializer, "mean", None) != 0 or not initializer.stddev:
        return None
    if isinstance(initializer, initializers.TruncatedNormal):
        return WhiteNoise(TRUNCATED_DEVIATION * initializer.stddev, 2 * initializer.stddev)
    return WhiteNoise(initializer.stddev)


def constant_start(layer: Any, weight: Any) -> np.ndarray | None:
    """Return the value that a weight began with, if that was not random."""
    initializer = initializer_of(layer, weight)
    if not isinstance(initializer, CONSTANTS):
        return None
    start = np.array(to_numpy(initializer(tuple(weight.shape), dtype=weight.dtype)))
    if weight.name == "bias" and getattr(layer, "unit_forget_bias", False):
        start.reshape(4, -1)[1] = 1  # An LSTM's second gate.
    return start


def own_start(layer: Any, seed: int) -> list[np.ndarray] | None:
    """Return new starts for a layer's own weights, or None if it cannot be built again."""
    weights = own_weights(layer)
    constants = [constant_start(layer, weight) for weight in weights]
    if all(constant is not None for constant in constants):
        return constants  # type: ignore[return-value]
    state = random.getstate()
    random.seed(seed)  # Keras seeds its initializers from Python's generator.
    try:
        twin = type(layer).from_config(layer.get_config())
        twin.build_from_config(layer.get_build_config())
    except (NotImplementedError, TypeError, ValueError):
        return None
    finally:
        random.setstate(state)
    starts = [to_numpy(weight) for weight in own_weights(twin)]
    return starts if [s.shape for s in starts] == [tuple(w.shape) for w in weights] else None


def has_default_start(layer: Any, weight: Any) -> bool:
    """Whether a bias, a beta or a gamma starts as it would with no choice by the author."""
    default = keras.initializers.Ones if weight.name == "gamma" else keras.initializers.Zeros
    return isinstance(initializer_of(layer, weight), default)
