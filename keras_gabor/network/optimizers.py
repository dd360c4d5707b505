"""What a model's optimizers have learned, and how they step. A new one like each is asked."""

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import strategy_scope, tensor_of, to_numpy
from keras_gabor.internals import chosen_optimizer, optimized_variables, optimizer_config, sublayers
from keras_gabor.network.weights import Weights

GRADIENT_RATIO = 10.0  # Between the two gradients that an optimizer is tried on.


def has_stepped(model: keras.Model) -> bool:
    optimizer = getattr(model, "optimizer", None)
    return optimizer is not None and int(to_numpy(optimizer.iterations)) > 0


def new_like(optimizer: keras.Optimizer, **changes: object) -> keras.Optimizer:
    """Return an unbuilt optimizer of the same class and settings, but for some changes."""
    try:
        return type(optimizer).from_config(optimizer_config(optimizer) | changes)
    except TypeError as error:
        raise ValueError(
            f"A new {type(optimizer).__name__} cannot be made from its config. Give the class a "
            f"`get_config` that holds all of its arguments. Python says: {error}"
        ) from error


def _steps_grow_with_gradient(optimizer: keras.Optimizer) -> bool:
    # A warm-up, clipping or accumulation would hide the first step.
    plain = ["clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"]
    try:
        trial = new_like(optimizer, learning_rate=0.01, **dict.fromkeys(plain))
    except ValueError:  # It cannot be tried, so the start must be safe for any.
        return True
    variable = keras.Variable(np.zeros((2, 2), "float32"), name="kernel")
    trial.apply([ops.array(np.diag([1, GRADIENT_RATIO]), "float32")], [variable])
    small, large = np.abs(np.diag(to_numpy(variable)))
    return large > GRADIENT_RATIO / 2 * small


def stepping_optimizers(model: keras.Model) -> set[keras.Optimizer]:
    """The optimizers that take the model's steps, inside any that wrap or choose among them."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if optimizer is None:
        return set()
    return {chosen_optimizer(optimizer, weight) for weight in model.trainable_weights}


def is_adaptive(model: keras.Model) -> bool:
    """Whether the model is compiled with an optimizer that a large gradient cannot throw."""
    optimizers = stepping_optimizers(model)
    return bool(optimizers) and not any(map(_steps_grow_with_gradient, optimizers))


def _unused_state(optimizer: keras.Optimizer) -> Weights:
    if not optimizer.built:
        return Weights((variable, tensor_of(variable)) for variable in optimizer.variables)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):  # Its config may hold a function.
        zeros = [(variable, ops.zeros_like(variable.value)) for variable in optimizer.variables]
        starts = [pair for inner in optimizer.optimizers for pair in _unused_state(inner)]
        return Weights([*zeros, *starts])
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):  # It may wrap one of those.
        zeros = [(variable, ops.zeros_like(variable.value)) for variable in optimizer.variables]
        scale = optimizer.dynamic_scale, ops.convert_to_tensor(optimizer.initial_scale, "float32")
        return Weights([*zeros, scale, *_unused_state(optimizer.inner_optimizer)])
    new = new_like(optimizer)
    new.build(optimized_variables(optimizer))
    return Weights(zip(optimizer.variables, map(tensor_of, new.variables), strict=True))


def unused_optimizer_state(model: keras.Model) -> Weights:
    """The values with which every optimizer of the model and of its parts began."""
    holders = [model, *sublayers(model, recursive=True)]
    attributes = [value for holder in holders for value in vars(holder).values()]
    optimizers = [each for each in attributes if isinstance(each, keras.Optimizer)]
    with strategy_scope(model):
        return Weights(pair for optimizer in optimizers for pair in _unused_state(optimizer))
