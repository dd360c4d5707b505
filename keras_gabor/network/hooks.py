"""Hooks on the calls of the layers of a model of any class.

A hook acts only in the thread that set it, so other threads see the model as it is.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
from keras import ops

from keras_gabor.backend import Tensor
from keras_gabor.internals import altered, sublayers
from keras_gabor.network.kinds import is_channels_first, kind_of
from keras_gabor.network.slots import named_layers

# Called as `hook(layer, call, *args, **kwargs)`, where `call` is the layer's own.
type Hook = Callable[..., Any]
type Hooks = Iterable[tuple[keras.Layer, Hook]]

# Hooks are undone in reverse order, so two threads must take turns to set them.
_TURN = threading.RLock()


@contextlib.contextmanager
def replaced(layer: keras.Layer, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In this thread, put `replacement` in the place of one of the layer's functions."""
    original, thread = getattr(layer, name), threading.get_ident()

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    attributes = vars(layer)  # Through `vars`, or Keras would track the function as a part.
    was_own = name in attributes
    try:
        attributes[name] = dispatch
        yield
    finally:
        if was_own:
            attributes[name] = original
        else:
            attributes.pop(name, None)


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    """Route each layer's calls through its hook. A later hook wraps an earlier one."""
    with _TURN, contextlib.ExitStack() as stack:
        for layer, hook in hooks:
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            replacement = functools.partial(hook, layer, getattr(layer, name))
            stack.enter_context(replaced(layer, name, replacement))
        yield


def call_altered(layer: keras.Layer, changes: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Run a layer's own `call` as if some of its attributes had other values."""
    return type(layer).call(altered(layer, changes), *args, **kwargs)


def channels_last(layer: keras.Layer, tensor: Tensor) -> Tensor:
    return ops.moveaxis(tensor, 1, -1) if is_channels_first(layer) else tensor


def observable(model: keras.Model) -> dict[str, keras.Layer]:
    """The layers whose calls a hook can observe: all but those inside a recurrent loop."""
    return {name: layer for name, (layer, caller) in named_layers(model).items() if caller is layer}


def leaves(model: keras.Model) -> dict[str, keras.Layer]:
    """The observable layers that hold no others that are, except as their activation."""

    def is_leaf(layer: keras.Layer) -> bool:
        activation = getattr(layer, "activation", None) if kind_of(layer).parts else None
        return kind_of(layer).is_loop or all(child is activation for child in sublayers(layer))

    return {name: layer for name, layer in observable(model).items() if is_leaf(layer)}
