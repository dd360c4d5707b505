"""Running a model with a hand on its layers, whatever its class."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_gabor.backend import Tensor
from keras_gabor.model.slots import named_layers, sublayers

# Called as `hook(layer, call, *args, **kwargs)`, where `call` is the layer's own.
Hook = Callable[..., Any]
Hooks = Iterable[tuple[Any, Hook]]


@contextlib.contextmanager
def _shadow(layer: Any, name: str, value: Any) -> Iterator[None]:
    # Through `vars`, or Keras would track the value as part of the layer.
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    """Route each layer's calls through its hook. A later hook wraps an earlier one."""
    with contextlib.ExitStack() as stack:
        for layer, hook in hooks:
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            call = getattr(layer, name)
            wrapper = functools.wraps(call)(functools.partial(hook, layer, call))
            stack.enter_context(_shadow(layer, name, wrapper))
        yield


def linear_call(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Return the layer's output before its activation."""
    with _shadow(layer, "activation", keras.activations.linear):
        return call(*args, **kwargs)


def leaves(model: Any) -> dict[str, Any]:
    """The layers whose calls can be observed, and which hold no others that can."""
    named = named_layers(model)
    loops = {id(caller) for layer, caller in named.values() if caller is not layer}
    return {
        name: layer
        for name, (layer, caller) in named.items()
        if caller is layer and (id(layer) in loops or not sublayers(layer))
    }


def batch_norms(model: Any) -> list[Any]:
    """The layers that normalize by the batch in training."""
    kind = keras.layers.BatchNormalization
    return [
        layer for layer in leaves(model).values() if isinstance(layer, kind) and layer.trainable
    ]


def _without_noise(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, **({"training": False} if "training" in kwargs else {})})


def run(model: Any, x: Any, hooks: Hooks = (), *, batch_statistics: bool) -> Any:
    """Call the model without dropout or augmentation.

    With `batch_statistics`, batch norm acts as in training and updates its moving statistics, so
    call this inside a `keras.StatelessScope`.
    """
    norms = {id(layer) for layer in batch_norms(model)} if batch_statistics else set()
    quiet = [(layer, _without_noise) for layer in leaves(model).values() if id(layer) not in norms]
    with hooked([*(quiet if norms else []), *hooks]):
        return model(x, training=bool(norms))
