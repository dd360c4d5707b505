"""Drawing a layer's own weights again. A weight forgets its initializer, so a twin is built."""

import contextlib
import inspect
import random

import numpy as np
from keras import Layer, Variable

from keras_gabor.backend import to_numpy
from keras_gabor.internals import sublayers
from keras_gabor.network.hooks import replaced
from keras_gabor.network.initializers import constant_start
from keras_gabor.network.slots import own_weights, parameters


def _from_config(layer: Layer) -> Layer:
    return type(layer).from_config(layer.get_config())


def _from_arguments(layer: Layer) -> Layer:
    """For a class whose config lacks some of its arguments, or holds more than it takes."""
    known = {}
    with contextlib.suppress(NotImplementedError):
        known = layer.get_config()
    names = inspect.signature(type(layer).__init__).parameters
    arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    return type(layer)(**arguments | {name: known[name] for name in names if name in known})


def _twins_weights(layer: Layer) -> list[Variable] | None:
    shapes = [weight.shape for weight in own_weights(layer)]
    with contextlib.ExitStack() as stack:
        for child in sublayers(layer, recursive=True):  # A twin may be given these very layers.
            stack.enter_context(replaced(child, "build", lambda *args, **kwargs: None))
        for make in (_from_config, _from_arguments):
            with contextlib.suppress(Exception):  # A user's own class may refuse in any way.
                twin = make(layer)
                if len(own_weights(twin)) < len(shapes):
                    twin.build_from_config(layer.get_build_config())
                if [weight.shape for weight in own_weights(twin)] == shapes:
                    return own_weights(twin)
    return None


def own_start(layer: Layer, seed: int) -> list[tuple[Variable, np.ndarray]] | None:
    """Return a new start for each of a layer's own weights, but for those that are frozen.

    It returns None if the layer cannot be built again.
    """
    weights = own_weights(layer)
    constants = [(weight, constant_start(layer, weight)) for weight in weights]
    known = [(weight, start) for weight, start in constants if start is not None]
    # Building a layer is slow, and a normalization needs none of it.
    if len(known) == len(weights) and all(weight.trainable for weight in parameters(layer)):
        return known
    state = random.getstate()
    random.seed(seed)  # Keras seeds its initializers from Python's generator.
    try:
        starts = _twins_weights(layer)
    finally:
        random.setstate(state)
    if starts is None:
        return None
    # A weight that is made untrainable holds state, such as a moving mean. LoRA's holds the model.
    has_state = not getattr(layer, "lora_enabled", False)
    return [
        (weight, to_numpy(start))
        for weight, start in zip(weights, starts, strict=True)
        if weight.trainable or (has_state and not start.trainable)
        if start is not weight  # It is tied to another layer's, and gets that one's start.
    ]
