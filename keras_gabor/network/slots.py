"""A model's layers by name, and the kernels among them that can take a prior."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_gabor.backend import Shape, to_numpy
from keras_gabor.network.kinds import Kind, Part, kind_of
from keras_gabor.priors.kernels import prior_shape, relayout

MAX_NAMES_SHOWN = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One kernel, with the bias that follows it."""

    name: str
    layer: Any
    caller: Any  # The layer itself, or the loop that runs it.
    owner: Any  # The layer itself, or its recurrent cell.
    part: Part
    kernel: Any
    bias: Any  # None unless there is one that trains.

    @property
    def kind(self) -> Kind:
        return kind_of(self.layer)

    @property
    def layout(self) -> str:
        return self.part.layout

    @property
    def shape(self) -> Shape:
        """The kernel's shape as priors see it: `(*size, inputs, outputs)`."""
        return prior_shape(tuple(self.kernel.shape), self.layout)

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_pixels(self) -> int:
        return math.prod(self.kernel.shape[:-2])

    @property
    def initializer(self) -> Any:
        return getattr(self.owner, f"{self.part.prefix}_initializer")

    @property
    def regularizer(self) -> str:
        """The attribute of `owner` that saves the kernel's regularizer."""
        return f"{self.part.prefix}_regularizer"

    @property
    def trainable(self) -> bool:
        """False if frozen, quantized or under LoRA."""
        return bool(self.kernel.trainable and self.layer.trainable)

    @property
    def is_direct(self) -> bool:
        """Whether a hook can see the response of each filter."""
        return self.kind.is_direct and self.caller is self.layer

    @property
    def is_plain(self) -> bool:
        """Whether each output is one filter of the kernel, applied to the whole input."""
        return self.is_direct and self.kind.is_plain and getattr(self.layer, "groups", 1) == 1


def sublayers(layer: Any) -> list[Any]:
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not isinstance(child, keras.layers.InputLayer)]


def own_weights(layer: Any) -> list[Any]:
    """The weights that a layer made itself, and not through the layers that it holds."""
    inner = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def _walk(parent: Any, prefix: str, loop: Any) -> Iterator[tuple[str, Any, Any]]:
    for layer in sublayers(parent):
        caller = loop or (layer if kind_of(layer).is_loop else None)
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
    for part in kind_of(layer).parts:
        owner = getattr(layer, "cell", layer)
        # Not `layer.kernel`: under LoRA that is a sum, and in a Gabor layer it is rendered.
        kernel = next((weight for weight in owner.weights if weight.name == part.weight), None)
        bias = owner.bias if part.has_bias else None
        if bias is not None and not bias.trainable:
            bias = None
        if kernel is not None:
            yield Slot(name + part.suffix, layer, caller, owner, part, kernel, bias)


def check_built(model: Any) -> None:
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(f"Expected a Keras model. Received: {type(model).__name__}")
    if not model.built or not (model.weights or all(layer.built for layer in sublayers(model))):
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. Start it with a "
            "`keras.Input`, or call it once on a batch."
        )


class Kernels:
    """A built model's layers, and its Dense and convolution kernels, by name."""

    def __init__(self, model: Any) -> None:
        check_built(model)
        named = named_layers(model)
        self.model = model
        self.layers = {name: layer for name, (layer, _) in named.items()}
        self.slots = {
            slot.name: slot
            for name, (layer, caller) in named.items()
            if layer.built
            for slot in _slots(name, layer, caller)
        }

    def of_kind(self, kind: str) -> list[Any]:
        return [layer for layer in self.layers.values() if kind_of(layer).name == kind]

    def slot(self, name: Any) -> Slot:
        name = getattr(name, "name", name)
        if name not in self.slots:
            names = list(self.slots)
            shown = names if len(names) <= MAX_NAMES_SHOWN else [*names[:MAX_NAMES_SHOWN], "..."]
            raise ValueError(
                f"The model has no Dense or convolution kernel named {name!r}. It has: "
                + ", ".join(shown)
            )
        return self.slots[name]


def read_kernel(source: Any) -> np.ndarray:
    """Return the finite kernel of an array, a tensor or a layer, in the prior's axis order."""
    layout = "conv"
    if isinstance(source, keras.layers.Layer):
        part = (*kind_of(source).parts, Part())[0]
        owner = getattr(source, "cell", source)
        layout, source = part.layout, getattr(owner, part.weight, None)
        if source is None:
            raise ValueError(f"The layer {owner.name!r} has no kernel. Is it a built convolution?")
    kernel = to_numpy(source)
    if not np.isfinite(kernel).all():
        raise ValueError("The kernel holds NaN or infinity.")
    return relayout(np, kernel, layout, prior_shape(kernel.shape, layout))
