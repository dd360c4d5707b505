"""The inferred weights of a model, as one vector."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.graph.hooks import run
from keras_gabor.tfp import tf


class Weights:
    """Runs a model with other values in place of some weights."""

    def __init__(self, likelihood: Likelihood, variables: dict[str, Any]) -> None:
        self.likelihood, self.variables = likelihood, variables
        self.model = likelihood.structure.model
        self.sizes = [math.prod(variable.shape) for variable in variables.values()]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Split the last axis into the weights' own shapes."""
        parts = zip(tf.split(flat, self.sizes, axis=-1), self.variables.values(), strict=True)
        return [tf.reshape(part, [*flat.shape[:-1], *variable.shape]) for part, variable in parts]

    def join(self, values: list[Any]) -> np.ndarray:
        return np.concatenate([np.ravel(value) for value in values]).astype("float32")

    def parameters(self, values: list[Tensor], x: Any, snapshot: Sequence[Tensor] = ()) -> Tensor:
        """The likelihood's parameters for each example. `snapshot` replaces the other weights."""
        pairs = [*zip(self.model.weights, snapshot, strict=False)]
        pairs += zip(self.variables.values(), values, strict=True)
        with keras.StatelessScope([(v, tf.cast(value, v.dtype)) for v, value in pairs]):
            return self.likelihood.parameters(lambda hooks: run(self.model, x, hooks))

    def log_likelihood(self, values: list[Tensor], x: Any, y: Tensor) -> Tensor:
        return tf.reduce_sum(self.likelihood.distribution(self.parameters(values, x)).log_prob(y))
