"""What a model's optimizers have learned, and how they step. A new one like each is asked."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import strategy_scope, to_numpy
from keras_gabor.internals import optimized_variables, sublayers
from keras_gabor.network.weights import Weights

GRADIENT_RATIO = 10.0  # Between the two gradients that an optimizer is tried on.


def has_stepped(model: keras.Model) -> bool:
    optimizer = getattr(model, "optimizer", None)
    return optimizer is not None and int(to_numpy(optimizer.iterations)) > 0


def _plain_optimizers(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """The optimizers that take the steps, where one wraps or chooses among others."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from _plain_optimizers(optimizer.inner_optimizer)
    elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
        yield from optimizer.optimizers
    else:
        yield optimizer


def _steps_grow_with_gradient(optimizer: keras.Optimizer) -> bool:
    # A warm-up, clipping or accumulation would hide the first step.
    plain = ["clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"]
    config = optimizer.get_config() | dict.fromkeys(plain) | {"learning_rate": 0.01}
    trial = type(optimizer).from_config(config)
    variables = [keras.Variable(np.zeros((2, 2), "float32"), name="kernel") for _ in range(2)]
    trial.apply([ops.eye(2), GRADIENT_RATIO * ops.eye(2)], variables)
    small, large = (np.abs(to_numpy(variable)).sum() for variable in variables)
    return large > GRADIENT_RATIO / 2 * small


def is_adaptive(model: keras.Model) -> bool:
    """Whether the model is compiled with an optimizer that a large gradient cannot throw."""
    optimizer = getattr(model, "optimizer", None)
    optimizers = [] if optimizer is None else list(_plain_optimizers(optimizer))
    return bool(optimizers) and not any(map(_steps_grow_with_gradient, optimizers))


def unused_optimizer_state(model: keras.Model) -> Weights:
    """The values with which every optimizer of the model and of its parts began."""
    holders = [model, *sublayers(model, recursive=True)]
    attributes = (value for holder in holders for value in vars(holder).values())
    used = {each: None for each in attributes if isinstance(each, keras.Optimizer) and each.built}
    state = Weights()
    for optimizer in used:
        for plain in _plain_optimizers(optimizer):
            if not plain.built:
                continue
            with strategy_scope(model):
                new = type(plain).from_config(plain.get_config())
                new.build(optimized_variables(plain))
            state = state.updated(plain.variables, [variable.value for variable in new.variables])
        state[optimizer.iterations] = ops.zeros_like(optimizer.iterations)
    return state
