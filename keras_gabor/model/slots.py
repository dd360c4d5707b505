"""The kernels of a model that can take a prior."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from keras_gabor.backend import Shape
from keras_gabor.priors.kernels import layout_of, prior_shape

PLAIN_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
RECURRENT = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
# These call their inner layers in a loop, where nothing can be observed.
LOOPS = (layers.RNN, layers.TimeDistributed, layers.Bidirectional)


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One kernel, with the bias that follows it."""

    name: str
    layer: Any
    caller: Any  # The layer itself, or the loop that runs it.
    owner: Any  # The layer itself, or its recurrent cell.
    kernel: Any
    bias: Any
    regularizer: str  # The attribute of `owner` that saves the kernel's regularizer.
    layout: str

    @property
    def shape(self) -> Shape:
        return prior_shape(tuple(self.kernel.shape), self.layout)

    @property
    def num_pixels(self) -> int:
        return math.prod(self.kernel.shape[:-2])

    @property
    def trainable(self) -> bool:
        """False if frozen, quantized or under LoRA."""
        return bool(self.kernel.trainable and self.layer.trainable)

    @property
    def is_plain(self) -> bool:
        """Whether each output is one filter of the kernel, applied to the whole input."""
        kinds = (layers.Dense, *PLAIN_CONVOLUTIONS)
        simple = isinstance(self.layer, kinds) and getattr(self.layer, "groups", 1) == 1
        return simple and self.caller is self.layer


def sublayers(layer: Any) -> list[Any]:
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not isinstance(child, layers.InputLayer)]


def _walk(parent: Any, prefix: str, loop: Any) -> Iterator[tuple[str, Any, Any]]:
    for layer in sublayers(parent):
        caller = loop or (layer if isinstance(layer, LOOPS) else None)
        yield prefix + layer.name, layer, caller or layer
        yield from _walk(layer, f"{prefix}{layer.name}/", caller)


def named_layers(model: Any) -> dict[str, tuple[Any, Any]]:
    """Map names to `(layer, caller)`, at any depth. Layers that share a name go by their paths."""
    found: dict[int, tuple[str, Any, Any]] = {}
    for path, layer, caller in _walk(model, "", None):
        found.setdefault(id(layer), (path, layer, caller))
    counts = collections.Counter(layer.name for _, layer, _ in found.values())
    named = {}
    for path, layer, caller in found.values():
        name = layer.name if counts[layer.name] == 1 else path
        if name in named:
            raise ValueError(f"Two layers have the name {name!r}. Give each a name of its own.")
        named[name] = (layer, caller)
    return named


def _slots(name: str, layer: Any, caller: Any) -> Iterator[Slot]:
    def slot(name: str, kernel: Any, bias: Any, prefix: str, layout: str) -> Slot:
        owner = getattr(layer, "cell", layer)
        bias = bias if bias is not None and bias.trainable else None
        return Slot(name, layer, caller, owner, kernel, bias, f"{prefix}_regularizer", layout)

    bias = getattr(layer, "bias", None)
    if isinstance(layer, SEPARABLE):
        yield slot(name, layer.depthwise_kernel, None, "depthwise", "depthwise")
        yield slot(f"{name}/pointwise", layer.pointwise_kernel, bias, "pointwise", "conv")
    elif isinstance(layer, DEPTHWISE):
        yield slot(name, layer.kernel, bias, "depthwise", "depthwise")
    elif isinstance(layer, RECURRENT):  # Its bias holds the forget gate's start, and stays.
        yield slot(name, layer.cell.kernel, None, "kernel", "conv")
    elif isinstance(layer, (layers.Dense, *PLAIN_CONVOLUTIONS, *TRANSPOSED)):
        # Under LoRA `kernel` is a sum, and in a GaborConv2D it is rendered.
        kernel = next((weight for weight in layer.weights if weight.name == "kernel"), None)
        if kernel is not None:
            yield slot(name, kernel, bias, "kernel", layout_of(layer))


def _find_slots(model: Any) -> dict[str, Slot]:
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(f"Expected a Keras model. Received: {type(model).__name__}")
    named = named_layers(model)
    slots = {
        slot.name: slot
        for name, (layer, caller) in named.items()
        if layer.built
        for slot in _slots(name, layer, caller)
    }
    if not model.built or not (model.weights or all(layer.built for layer, _ in named.values())):
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. Start it with a "
            "`keras.Input`, or call it once on a batch."
        )
    return slots


class Kernels:
    """A built model's Dense and convolution kernels, by name."""

    def __init__(self, model: Any) -> None:
        self.model, self.slots = model, _find_slots(model)

    def slot(self, name: Any) -> Slot:
        name = getattr(name, "name", name)
        if name not in self.slots:
            raise ValueError(
                f"The model has no Dense or convolution kernel named {name!r}. It has: "
                f"{', '.join(list(self.slots)[:20])}{', ...' * (len(self.slots) > 20)}"
            )
        return self.slots[name]
