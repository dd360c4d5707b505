"""A model's layers by name, and the kernels among them that can take a prior."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import Layer, tree

from keras_gabor.backend import Shape, strategy_scope, to_numpy
from keras_gabor.internals import sublayers
from keras_gabor.network.kinds import Kind, Part, kind_of
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import prior_shape, relayout

MAX_NAMES_SHOWN = 20
# A pass in training mode moves these weights, though nothing has been learned.
STATISTICS = ("moving_", "renorm_", "vector_u")


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One kernel of a model, with the bias that follows it. A step gets these from its `Draft`.

    Attributes:
        name: The name by which a mapping of priors knows it.
        layer: The Dense layer or the convolution.
        caller: That layer, or the recurrent loop that runs it.
        owner: That layer, or its recurrent cell.
        part: Which of the layer's kernels it is.
        kernel: The kernel's variable.
        bias: The bias's variable, or None unless there is one that trains.
        kind: Its layer's row in the table of layer kinds.
        layout: The order of the kernel's axes, as in `PriorInitializer`.
        fan_in: The number of weights in a filter.
        num_pixels: The number of positions in a filter: 1 for a Dense layer.
        initializer: The kernel's own.

    Example:
        >>> class Show(kg.steps.Step):
        ...     def apply(self, draft):
        ...         print([(slot.name, slot.shape) for slot in draft.stems])
        >>> plan = kg.Plan.from_preset("gabor").with_steps(Show())
        >>> _ = kg.initialize(kg.data.paper_cnn((28, 28, 1)), priors=plan)
        [('stem', (5, 5, 1, 16))]
    """

    name: str
    layer: Layer
    caller: Layer
    owner: Layer
    part: Part
    kernel: keras.Variable
    bias: keras.Variable | None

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
    def initializer(self) -> keras.Initializer:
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
    def has_free_bias(self) -> bool:
        """Whether it has a bias that trains, and whose start the model's author did not choose."""
        if self.bias is None:
            return False
        initializer = self.owner.bias_initializer
        is_earlier_fit = isinstance(getattr(initializer, "prior", None), FeatureSpecificPrior)
        return is_earlier_fit or isinstance(initializer, keras.initializers.Zeros)

    @property
    def is_direct(self) -> bool:
        """Whether a hook can see the response of each filter."""
        return self.kind.is_direct and self.caller is self.layer

    @property
    def is_plain(self) -> bool:
        """Whether each output is one filter of the kernel, applied to the whole input."""
        return self.is_direct and self.kind.is_plain and getattr(self.layer, "groups", 1) == 1


def own_weights(layer: Layer) -> list[keras.Variable]:
    """The weights that a layer made itself, and not through the layers that it holds."""
    inner = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def float_weights(layer: Layer) -> list[keras.Variable]:
    return [weight for weight in own_weights(layer) if "float" in weight.dtype]


def parameters(layer: Layer) -> list[keras.Variable]:
    return [weight for weight in float_weights(layer) if not weight.name.startswith(STATISTICS)]


def _walk(parent: Layer, prefix: str, loop: Layer | None) -> Iterator[tuple[str, Layer, Layer]]:
    for layer in sublayers(parent):
        caller = loop or (layer if kind_of(layer).is_loop else None)
        yield prefix + layer.name, layer, caller or layer
        yield from _walk(layer, f"{prefix}{layer.name}/", caller)


def named_layers(model: keras.Model) -> dict[str, tuple[Layer, Layer]]:
    """Map names to `(layer, caller)`, at any depth. Layers that share a name go by their paths."""
    found: dict[Layer, tuple[str, Layer, Layer]] = {}
    for path, layer, caller in _walk(model, "", None):
        found.setdefault(layer, (path, layer, caller))
    counts = collections.Counter(layer.name for _, layer, _ in found.values())
    named = {}
    for path, layer, caller in found.values():
        name = layer.name if counts[layer.name] == 1 else path
        if name in named:
            raise ValueError(f"Two layers have the name {name!r}. Give each a name of its own.")
        named[name] = (layer, caller)
    return named


def _slots(name: str, layer: Layer, caller: Layer) -> Iterator[Slot]:
    for part in kind_of(layer).parts:
        owner = getattr(layer, "cell", layer)
        # Not `layer.kernel`: under LoRA that is a sum, and in a Gabor layer it is rendered.
        kernel = next((weight for weight in owner.weights if weight.name == part.weight), None)
        bias = owner.bias if part.has_bias else None
        if bias is not None and not bias.trainable:
            bias = None
        if kernel is not None:
            yield Slot(name + part.suffix, layer, caller, owner, part, kernel, bias)


def check_model(model: object) -> None:
    if not isinstance(model, Layer):
        raise ValueError(f"Expected a Keras model. Received: {type(model).__name__}")
    if type(model).call is keras.Model.call:
        parts = [layer.name for layer in sublayers(model) if isinstance(layer, keras.Model)]
        raise ValueError(
            f"The model {model.name!r} has no `call`, so it cannot be run. Pass each of its parts "
            f"in turn, with the inputs of that part if you have them. Its parts are: {parts}"
        )


def check_built(model: keras.Model) -> None:
    check_model(model)
    if not model.built or not (model.weights or all(layer.built for layer in sublayers(model))):
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. Start it with a "
            "`keras.Input`, call it once on a batch, or pass data to `initialize`."
        )


def build(model: keras.Model, x: Any) -> None:
    """Make the weights that the first batch of `fit` would make. `x` is a batch of tensors."""
    check_model(model)
    layers = [model, *sublayers(model, recursive=True)]
    is_stateful = any(getattr(layer, "stateful", False) for layer in layers)
    if is_stateful and not model.built:
        raise ValueError(
            f"The model {model.name!r} is stateful, so it needs its batch size to be built. Start "
            "it with `keras.Input(batch_shape=...)`, or call it once on a batch."
        )
    if not is_stateful and not all(layer.built for layer in layers):
        with strategy_scope(model):
            if isinstance(model, keras.Sequential) and not model.built and not tree.is_nested(x):
                model.build((None, *x.shape[1:]))  # A call would fix its batch size.
            model(x, training=False)


class Kernels:
    """A built model's layers, and its Dense and convolution kernels, by name."""

    def __init__(self, model: keras.Model) -> None:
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

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers.values() if kind_of(layer).name == kind]

    def slot(self, name: "str | Layer | Slot") -> Slot:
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
