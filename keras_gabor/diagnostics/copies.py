"""A copy of a model that trains as the model would, with optimizers of its own."""

import functools
from typing import Any

import keras
import numpy as np
from keras import optimizers

from keras_gabor.backend import eager, strategy_scope, to_numpy
from keras_gabor.internals import altered, chosen_optimizer, is_spared_decay
from keras_gabor.network.clones import clone
from keras_gabor.network.forward import forward
from keras_gabor.network.optimizers import new_like
from keras_gabor.network.structure import Structure

ROUNDING = 0.01  # As a share of an output's size. Two passes in 16 bits may differ by this much.

type Pairs = list[tuple[keras.Variable, keras.Variable]]  # Each variable, and its copy.


def has_own_step(model: keras.Model) -> bool:
    """Whether a model's class says how it trains, so that it may need no compiled loss."""
    names = ("train_step", "compute_loss")
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in names)


def _faithful_clone(structure: Structure) -> keras.Model | None:
    """Return a clone, or None if a config does not hold all that the model is."""
    model = structure.model
    if has_own_step(model) and type(model).compile is not keras.Model.compile:
        return None  # Its step may need whatever its `compile` was given.
    try:
        copy = clone(structure)
        own, new = (eager(forward)(each, structure.example).outputs for each in (model, copy))
        for expected, found in zip(map(to_numpy, own), map(to_numpy, new), strict=True):
            if np.abs(found - expected).max() > ROUNDING * np.abs(expected).max():
                return None
    except Exception:  # A user's own class, or a lambda, may refuse in any way.
        return None
    return copy if len(copy.variables) == len(model.variables) else None


def _new_optimizer(own: keras.Optimizer, pairs: Pairs) -> keras.Optimizer:
    """A config holds neither a function that chooses optimizers nor what is spared decay."""
    if isinstance(own, optimizers.LossScaleOptimizer):
        inner = _new_optimizer(own.inner_optimizer, pairs)
        return type(own)(inner, own.initial_scale, own.dynamic_growth_steps)
    if isinstance(own, optimizers.MultiOptimizer):
        originals = {id(copy): variable for variable, copy in pairs}
        new_for = functools.cache(lambda inner: _new_optimizer(inner, pairs))

        def choose(copy: keras.Variable) -> keras.Optimizer:
            return new_for(chosen_optimizer(own, originals[id(copy)]))

        return type(own)(choose, own.loss_scale_factor)
    new = new_like(own)
    new.exclude_from_weight_decay([copy for weight, copy in pairs if is_spared_decay(own, weight)])
    return new


def trainable_copy(structure: Structure, loss: Any, loss_weights: Any) -> keras.Model:
    """Return a compiled copy. That of a model which cannot be cloned shares the model's layers."""
    model = structure.model
    copy = _faithful_clone(structure) or altered(model, {})
    pairs = list(zip(model.variables, copy.variables, strict=True))
    with strategy_scope(model):
        # A model with its own `compile` may hold several.
        held = {name: own for name, own in vars(model).items() if isinstance(own, keras.Optimizer)}
        vars(copy).update({name: _new_optimizer(own, pairs) for name, own in held.items()})
        optimizer = copy.optimizer if "optimizer" in held else optimizers.Adam()
        keras.Model.compile(
            copy,
            optimizer,
            loss,
            loss_weights,
            run_eagerly=model.run_eagerly,
            jit_compile=model.jit_compile if model.compiled else "auto",
            auto_scale_loss="optimizer" not in held,
        )
        copy.optimizer.build(copy.trainable_variables)
    return copy
