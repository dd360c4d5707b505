"""Running a model of any class with hooks on its layers' calls.

A hook acts only in the thread that set it, so other threads see the model as it is.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import ops

from keras_gabor.backend import Tensor, widen
from keras_gabor.network.kinds import is_channels_first, kind_of
from keras_gabor.network.slots import named_layers, sublayers

# Called as `hook(layer, call, *args, **kwargs)`, where `call` is the layer's own.
type Hook = Callable[..., Any]
type Hooks = Iterable[tuple[Any, Hook]]

# Hooks are undone in reverse order, so two threads must take turns to set them.
_TURN = threading.RLock()


@contextlib.contextmanager
def _replaced(layer: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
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
            stack.enter_context(_replaced(layer, name, replacement))
        yield


def linear_call(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Return the layer's output before its activation."""
    with _replaced(layer, "activation", keras.activations.linear):
        return call(*args, **kwargs)


def channels_last(layer: Any, tensor: Tensor) -> Tensor:
    return ops.moveaxis(tensor, 1, -1) if is_channels_first(layer) else tensor


def observable(model: Any) -> dict[str, Any]:
    """The layers whose calls a hook can observe: all but those inside a recurrent loop."""
    return {name: layer for name, (layer, caller) in named_layers(model).items() if caller is layer}


def leaves(model: Any) -> dict[str, Any]:
    """The observable layers that hold no others that are."""
    return {
        name: layer
        for name, layer in observable(model).items()
        if kind_of(layer).is_loop or not sublayers(layer)
    }


def _in_inference(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, "training": False})


def _on_batch(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
    """Batch norm as in training. It leaves this batch's statistics as its moving ones."""
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    mean, variance = ops.moments(widen(inputs), axes)
    layer.moving_mean.assign(ops.cast(mean, layer.moving_mean.dtype))
    layer.moving_variance.assign(ops.cast(ops.relu(variance), layer.moving_variance.dtype))
    return call(inputs, **{**kwargs, "training": False})


def _all_steps_at_once(layer: Any, call: Any, inputs: Tensor, **kwargs: Any) -> Tensor:
    """`TimeDistributed`, with time folded into the batch, so that inner layers run once."""
    count, num_steps, *rest = ops.shape(inputs)
    outputs = layer.layer(ops.reshape(inputs, (-1, *rest)), training=kwargs.get("training"))
    return ops.reshape(outputs, (count, num_steps, *ops.shape(outputs)[1:]))


def run(
    model: Any, x: Any, hooks: Hooks = (), *, batch_norms: Iterable[Any] = (), noise: bool = False
) -> Any:
    """Call the model. Layers may update their state, so do it in a `keras.StatelessScope`.

    Args:
        batch_norms: The layers that should use the batch's statistics. Others use moving ones.
        noise: Whether dropout and augmentation act, as they do in training.
    """
    on_batch = {id(layer) for layer in batch_norms}
    modes: list[tuple[Any, Hook]] = []
    for layer in observable(model).values():
        kind, takes_mode = kind_of(layer).name, layer._call_has_training_arg
        if kind == "time_distributed":
            modes.append((layer, _all_steps_at_once))
        if id(layer) in on_batch:
            modes.append((layer, _on_batch))
        # Even in inference, a layer may have been wired with `training=True`.
        elif kind in ("batch_norm", "spectral_normalization") or (takes_mode and not noise):
            modes.append((layer, _in_inference))
    with hooked([*modes, *hooks]):
        return model(x, training=noise)
