"""The one way to run a model: with other weights, and with some of its layers watched."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

import keras
from keras import ops, tree

from keras_gabor.backend import Tensor
from keras_gabor.internals import takes_training
from keras_gabor.network.hooks import Hook, Hooks, call_altered, hooked, observable, replaced
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.slots import named_layers
from keras_gabor.network.weights import Weights

# Takes a layer and its response, and returns the response that the model goes on with.
type Edit = Callable[[keras.Layer, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a watched layer.

    Attributes:
        inputs: Its first argument.
        response: Its output before its own activation.
    """

    inputs: Tensor
    response: Tensor
    outputs: Tensor


@dataclasses.dataclass(frozen=True)
class Pass:
    """What a model did with one batch.

    Attributes:
        prediction: What it returned, or None if it was stopped early.
        calls: Each watched layer's calls. The layers are in the order of their first returns.
        state: Returns a variable's value after the pass, if it was given one or was assigned to.
    """

    prediction: Any
    calls: dict[keras.Layer, list[Call]]
    state: Callable[[keras.Variable], Tensor]

    @property
    def outputs(self) -> list[Tensor]:
        return tree.flatten(self.prediction)

    @property
    def masks(self) -> list[Tensor]:
        """For each output, 1 at each position that a loss counts, and 0 where a mask hides it."""
        return [_MaskReader()(0.0, output) for output in self.outputs]


class _MaskReader(keras.losses.Loss):
    """A loss of 1 at each position. Keras applies the mask, wherever the back end keeps it."""

    def __init__(self) -> None:
        super().__init__(name="mask", reduction=None, dtype="float32")

    def call(self, targets: Tensor, predictions: Tensor) -> Tensor:
        return ops.ones_like(predictions[..., 0] if len(predictions.shape) > 1 else predictions)


class _Stop(BaseException):
    """Ends a pass early. Not an `Exception`, or Keras would dress it as an error."""


def _in_inference(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, "training": False})


def _on_batch(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Batch norm as in training. With no momentum, the batch's statistics become its own."""
    changes = {"momentum": 0.0, "renorm": False, "synchronized": False}
    return call_altered(layer, changes, *args, **{**kwargs, "training": True})


def _from_rest(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A stateful layer that starts each batch anew, so that a batch may have any size."""
    return call_altered(layer, {"stateful": False}, *args, **kwargs)


def _all_steps_at_once(
    layer: keras.Layer, call: Callable[..., Any], inputs: Tensor, **kwargs: Any
) -> Tensor:
    """`TimeDistributed`, with time folded into the batch, so that inner layers run once."""
    count, num_steps, *rest = ops.shape(inputs)
    outputs = layer.layer(ops.reshape(inputs, (-1, *rest)), training=kwargs.get("training"))
    return ops.reshape(outputs, (count, num_steps, *ops.shape(outputs)[1:]))


def _modes(model: keras.Model, batch_norms: Collection[keras.Layer], noise: bool) -> Hooks:
    for layer, _ in named_layers(model).values():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            yield layer, _from_rest
    for layer in observable(model).values():
        kind = kind_of(layer).name
        learns_statistics = kind in ("batch_norm", "spectral_normalization")
        if kind == "time_distributed":
            yield layer, _all_steps_at_once
        if layer in batch_norms:
            yield layer, _on_batch
        # Even in inference, a layer may have been wired with `training=True`.
        elif learns_statistics or (takes_training(layer) and not noise):
            yield layer, _in_inference


def _watcher(calls: dict[keras.Layer, list[Call]], edit: Edit | None, stop_at: object) -> Hook:
    def hook(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        activation, responses = getattr(layer, "activation", None), []

        def activate(response: Tensor) -> Tensor:
            responses.append(response if edit is None else edit(layer, response))
            return activation(responses[-1])  # type: ignore[misc]

        with contextlib.ExitStack() as stack:
            if callable(activation):
                stack.enter_context(replaced(layer, "activation", activate))
            outputs = call(*args, **kwargs)
        inputs = args[0] if args else next(iter(kwargs.values()))
        response = responses[-1] if responses else outputs
        calls.setdefault(layer, []).append(Call(inputs, response, outputs))
        if layer is stop_at:
            raise _Stop
        return outputs

    return hook


def forward(
    model: keras.Model,
    x: Any,
    weights: Weights | None = None,
    *,
    batch_norms: Collection[keras.Layer] = (),
    noise: bool = False,
    watch: Iterable[keras.Layer] = (),
    edit: Edit | None = None,
    stop_at: keras.Layer | None = None,
    hooks: Hooks = (),
) -> Pass:
    """Run a model on a batch of tensors, and leave it as it was. This can be compiled.

    Args:
        weights: Values in place of the model's own.
        batch_norms: The layers that should use the batch's statistics. Others use moving ones.
        noise: Whether dropout and augmentation act, as they do in training.
        watch: The layers whose calls to keep.
        edit: Changes each watched layer's response, before its activation.
        stop_at: A watched layer, after whose first call the pass ends.
        hooks: Functions that wrap some layers' calls.
    """
    calls: dict[keras.Layer, list[Call]] = {}
    watcher = _watcher(calls, edit, stop_at)
    watchers = [(layer, watcher) for layer in dict.fromkeys(watch)]
    prediction = None
    with (
        keras.StatelessScope(list(weights or ())) as scope,
        hooked([*_modes(model, batch_norms, noise), *hooks, *watchers]),
        contextlib.suppress(_Stop),
    ):
        prediction = model(x, training=noise)
    return Pass(prediction, calls, scope.get_current_value)
