"""Finding a model's stem and head.

A subclassed model has no graph to read, so this runs the model twice and puts different noise in
place of each kernel layer's output. A stem's input is the same both times. The head's noise is
held equal, so the model's output is the same if nothing else leads to it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from keras_gabor.backend import Shape, Tensor, dtype_of, eager, to_numpy, widen
from keras_gabor.model.hooks import leaves, linear_call, run
from keras_gabor.model.slots import LOOPS, Kernels, Slot

UNKNOWN_SIZE = {4: 96}  # By rank. The largest least size among `keras.applications` is 75.


@dataclasses.dataclass
class _Trace:
    inputs: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # In call order.
    noise: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    # What was flattened on the way into each layer, and under None, on the way to the output.
    flattened: dict[int | None, Shape] = dataclasses.field(default_factory=dict)
    # The share of values that dropout keeps just before each layer, keyed in the same way.
    kept: dict[int | None, float] = dataclasses.field(default_factory=dict)
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    size: int = 0


def _example(model: Any) -> Any:
    def ones(shape: Shape, dtype: str = "float32") -> np.ndarray:
        return np.ones(
            [1, *(size or UNKNOWN_SIZE.get(len(shape), 32) for size in shape[1:])], dtype
        )

    if getattr(model, "inputs", None):
        return tree.map_structure(lambda t: ones(t.shape, t.dtype), _input_structure(model))
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape is None:
        raise ValueError(f"The input shape of {model.name!r} is not known. Pass some data as `x`.")
    return tree.map_shape_structure(ones, tree.lists_to_tuples(shape))


def _input_structure(model: Any) -> Any:
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def _mixes(layer: Any) -> bool:
    names = ("kernel", "depthwise_kernel", "embeddings")
    return isinstance(layer, LOOPS) or any(name in dir(layer) for name in names)


def _trace(model: Any, x: Any, seed: int, held: dict[int, np.ndarray]) -> _Trace:
    trace, random = _Trace(), np.random.default_rng(seed)

    def hook(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        tensors = [item for item in tree.flatten(outputs) if ops.is_tensor(item)]
        trace.size += sum(math.prod(item.shape[1:]) for item in tensors)
        first = tree.flatten((args, kwargs))[0]
        if isinstance(layer, layers.Flatten):
            shape = tuple(first.shape[1:])
            last = layer.data_format == "channels_last"
            trace.flattened[None] = shape if last else (*shape[1:], *shape[:1])
        trace.kept[id(layer)] = kept = trace.kept.pop(None, 1.0)
        if isinstance(layer, layers.Dropout | layers.Flatten):
            trace.kept[None] = kept * (1 - getattr(layer, "rate", 0))
        if not _mixes(layer):
            return outputs
        trace.inputs.setdefault(id(layer), to_numpy(first))
        trace.flattened[id(layer)] = trace.flattened.pop(None, ())

        def replace(output: Tensor) -> Tensor:
            noise = held.get(id(layer), 4 * random.random(tuple(output.shape), "float32") - 1)
            trace.noise.pop(id(layer), None)  # The last one called must come last.
            trace.noise[id(layer)] = noise
            noise = ops.cast(ops.convert_to_tensor(noise), dtype_of(output))
            return (getattr(layer, "activation", None) or keras.activations.linear)(noise)

        return tree.map_structure(replace, outputs)

    with keras.StatelessScope():
        hooks = [(layer, hook) for layer in leaves(model).values()]
        outputs = eager(run)(model, x, hooks, batch_statistics=False)
    trace.outputs = [to_numpy(output) for output in tree.flatten(outputs)]
    return trace


def _same(first: np.ndarray, second: np.ndarray, tolerance: float = 0.0) -> bool:
    return first.size == second.size and np.allclose(
        first.ravel(), second.ravel(), tolerance, tolerance, equal_nan=True
    )


class Structure(Kernels):
    """What a model's kernels are for. `x` is a batch of inputs, if there is one to hand."""

    def __init__(self, model: Any, x: Any = None) -> None:
        super().__init__(model)
        x = _example(model) if x is None else tree.map_structure(lambda a: a[:1], x)
        self.example = x = tree.map_structure(ops.convert_to_tensor, x)
        first = _trace(model, x, 0, {})
        last = dict(list(first.noise.items())[-1:])
        second = _trace(model, x, 1, last)
        self.activation_size = first.size
        self.output_shapes = [output.shape[1:] for output in first.outputs]
        self._flattened, self._kept = first.flattened, first.kept
        # In the order of their calls.
        self.called = [
            s for key in first.inputs for s in self.slots.values() if id(s.caller) == key
        ]
        self._stems = [
            slot
            for slot in self.called
            if slot.regularizer != "pointwise_regularizer"
            and _same(first.inputs[id(slot.caller)], second.inputs[id(slot.caller)])
        ]
        self._heads = [
            slot
            for slot in self.called
            if slot.is_plain and slot.num_pixels == 1 and slot.shape[-1:] in self.output_shapes
        ]
        if all(map(_same, first.outputs, second.outputs)):
            self._heads = [slot for slot in self._heads if id(slot.caller) in last]

        # Where only a link function follows the head, its linear output is the logits.
        output, self._logit_layer = first.outputs[0], None
        self._is_softmax = output.min() >= 0 and np.allclose(output.sum(axis=-1), 1, atol=0.01)
        if len(self._heads) == len(first.outputs) == 1:
            noise = first.noise[id(self._heads[0].caller)].reshape(1, -1)
            chances = np.exp(noise) / np.exp(noise).sum()
            links = (noise, chances, np.log(chances), 1 / (1 + np.exp(-noise)))
            if any(_same(link, output, 0.01) for link in links):
                self._logit_layer = self._heads[0].layer

    def unflattened(self, slot: Slot | None, size: int) -> Shape:
        """The shape of a layer's `size` inputs, or else the model's outputs, before Flatten."""
        shape = self._flattened.get(id(slot.caller) if slot else None, ())
        return shape if shape and math.prod(shape) == size else (size,)

    def dropout(self, slot: Slot | None) -> float:
        """The share of a layer's inputs, or else of the model's outputs, that training drops."""
        return 1 - self._kept.get(id(slot.caller) if slot else None, 1.0)

    def image_shape(self, slot: Slot) -> Shape | None:
        """The image that a Dense stem sees flattened, if it does."""
        image = self.unflattened(slot, slot.shape[0]) if len(slot.shape) == 2 else ()
        return image if len(image) in (2, 3) and min(image[:2]) >= 8 else None

    def stems(self, choice: Any = None) -> list[Slot]:
        """The trainable first layers. `choice` is a name, a list of names, or False for none."""
        if choice is not None:
            names = choice if isinstance(choice, list | tuple) else [choice] if choice else []
            return [slot for slot in map(self.slot, names) if slot.trainable]
        stems = [
            slot
            for slot in self._stems
            if slot.trainable
            and (slot.num_pixels > 1 or (self.image_shape(slot) and slot not in self._heads))
        ]
        if len(stems) > 1:
            raise ValueError(
                f"The stem is ambiguous: {[slot.name for slot in stems]} all read the input. "
                "Choose one or several with `initialize(..., stem=)`, whose result you can pass "
                "as `priors=` elsewhere."
            )
        return stems

    def head(self, choice: Any = None) -> Slot:
        """The classifier's last layer. `choice` is a name."""
        heads = self._heads if choice is None else [self.slot(choice)]
        if len(heads) > 1:
            raise ValueError(
                f"The head is ambiguous: {[slot.name for slot in heads]} may each lead to an "
                "output. Choose with `head=`, or pass `head=False` to fit none."
            )
        if not heads or not heads[0].is_plain or heads[0].num_pixels > 1:
            raise ValueError(
                "The model has no head to fit to the labels: a last Dense layer or 1×1 "
                "convolution with one output for each class. Pass `head=False` to fit none."
            )
        return heads[0]

    @property
    def num_outputs(self) -> int:
        if len(self.output_shapes) != 1 or len(self.output_shapes[0]) != 1:
            raise ValueError(
                "Expected a model with one output, of shape (batch, classes). Received outputs "
                f"whose shapes after the batch are {self.output_shapes}."
            )
        return self.output_shapes[0][0]

    def logits(self, call_model: Callable[[Any], Any]) -> Tensor:
        """Return the logits, with or without a softmax in the model. `call_model` takes hooks."""
        found = []

        def keep(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
            found.append(linear_call(layer, call, *args, **kwargs))
            return layer.activation(found[-1])

        outputs = call_model([] if self._logit_layer is None else [(self._logit_layer, keep)])
        logits = widen(found[-1] if found else tree.flatten(outputs)[0])
        logits = ops.reshape(logits, (-1, self.num_outputs))
        return ops.log(ops.maximum(logits, 1e-30)) if self._is_softmax and not found else logits
