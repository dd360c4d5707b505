"""What a model's layers are for: its stems, its heads, and how it acts in training."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Shape, Tensor, dtype_of, widen
from keras_gabor.graph.hooks import Hooks, linear_call
from keras_gabor.graph.kinds import is_channels_first
from keras_gabor.graph.slots import Kernels, Slot
from keras_gabor.graph.tails import Tail, measure_tail
from keras_gabor.graph.traces import Tracer, same

UNKNOWN_SIDE = 32
UNKNOWN_IMAGE_SIDE = 96  # The largest least size among `keras.applications` is 75.
MIN_IMAGE_SIDE = 8  # A smaller array is more likely a table of features than an image.
MAX_BATCH_ACTIVATIONS = 2**26
MIN_BATCH_SIZE = 16  # Batch norm's statistics are too noisy on fewer.
MAX_BATCH_SIZE = 128  # Larger batches leave a CPU's cache, and run slower.


@dataclasses.dataclass(frozen=True)
class Output:
    """One of a model's outputs.

    Attributes:
        path: Where it stands in the model's list or dict of outputs.
        shape: Its shape after the batch, with channels last.
        is_channels_first: Whether the model gives it with channels first.
        link: `"softmax"`, `"sigmoid"` or `"linear"`.
        head: The layer that alone leads to it, if there is one.
        tail: What follows that layer.
        norms: The batch norm layers in the tail, which `tail` leaves out.
        has_skip: Whether the model's input reaches it past every kernel, as in a denoiser.
        pools_unevenly: Whether the tail pools the head's positions by other than their mean.
    """

    name: str
    path: tuple[Any, ...]
    shape: Shape
    is_channels_first: bool = False
    link: str = "linear"
    head: Slot | None = None
    tail: Tail | None = None
    norms: tuple[Any, ...] = ()
    has_skip: bool = False
    pools_unevenly: bool = False


def _made_up_example(model: Any) -> Any:
    random = np.random.default_rng(0)

    def example(shape: Shape, dtype: str = "float32") -> np.ndarray:
        unknown = UNKNOWN_IMAGE_SIDE if len(shape) == 4 else UNKNOWN_SIDE
        sizes = [1, *(size or unknown for size in shape[1:])]
        return (1 + random.random(sizes)).astype("str" if dtype == "string" else dtype)

    if getattr(model, "inputs", None):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        return tree.map_structure(lambda tensor: example(tensor.shape, tensor.dtype), inputs)
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape is None:
        raise ValueError(f"The input shape of {model.name!r} is not known. Pass some data as `x`.")
    return tree.map_shape_structure(example, tree.lists_to_tuples(shape))


def _names(choice: Any) -> list[Any]:
    if isinstance(choice, list | tuple):
        return list(choice)
    return [choice] if choice else []


class Structure(Kernels):
    """A model, read by running it. `x` is a batch of inputs, if there is one to hand.

    Attributes:
        called: The slots, in the order of their calls.
        activation_size: How many numbers the layers output for one example.
    """

    def __init__(self, model: Any, x: Any = None) -> None:
        super().__init__(model)
        x = _made_up_example(model) if x is None else x
        self.example = tree.map_structure(lambda part: ops.convert_to_tensor(part[:1]), x)
        self.tracer = Tracer(model, self.example)
        self.trace = self.tracer()
        self.activation_size = self.trace.size
        places = {key: place for place, key in enumerate(self.trace.inputs)}
        called = [slot for slot in self.slots.values() if id(slot.caller) in places]
        self.called = sorted(called, key=lambda slot: places[id(slot.caller)])

    @property
    def batch_size(self) -> int:
        """A batch size for compiled passes that bounds their memory."""
        size = MAX_BATCH_ACTIVATIONS // max(self.activation_size, 1)
        return int(np.clip(size, MIN_BATCH_SIZE, MAX_BATCH_SIZE))

    @functools.cached_property
    def _in_training(self) -> Any:
        return self.tracer(training=True)

    @property
    def batch_norms(self) -> list[Any]:
        """The layers that normalize by the batch in training."""
        norms = [layer for layer in self.of_kind("batch_norm") if layer.trainable]
        return [layer for layer in norms if id(layer) in self._in_training.in_training]

    @property
    def has_noise(self) -> bool:
        """Whether training adds noise anywhere, by dropout, augmentation or other means."""
        quiet, noisy = self.trace, self._in_training
        if quiet.inputs.keys() != noisy.inputs.keys():
            return True
        before = [*quiet.inputs.values(), *quiet.outputs]
        return not all(map(same, before, [*noisy.inputs.values(), *noisy.outputs]))

    @functools.cached_property
    def _without_batch_norms(self) -> Any:
        return self.tracer(silenced=self.batch_norms)

    def is_normalized(self, slot: Slot) -> bool:
        """Whether all of a layer's output goes through batch norm, which hides its scale."""
        if not self.batch_norms:
            return False
        traces = (
            self._without_batch_norms,
            self.tracer([id(slot.caller)], silenced=self.batch_norms),
        )
        keys = set(self.trace.inputs) - set(map(id, self.batch_norms))
        before, after = ([*(trace.inputs[key] for key in keys), *trace.outputs] for trace in traces)
        return all(map(same, before, after))

    def unflattened(self, slot: Slot | None, size: int) -> Shape:
        """The shape of a layer's `size` inputs, or else the model's outputs, before Flatten."""
        shape = self.trace.flattened.get(id(slot.caller) if slot else None, ())
        return shape if shape and math.prod(shape) == size else (size,)

    def image_shape(self, slot: Slot) -> Shape | None:
        """The image, or the patch of one, that a Dense stem sees flattened."""
        if len(slot.shape) != 2:
            return None
        image = self.unflattened(slot, slot.fan_in)
        if len(image) in (2, 3) and min(image[:2]) >= MIN_IMAGE_SIDE:
            return image
        return self._patch_shape(slot)

    def _patch_shape(self, slot: Slot) -> Shape | None:
        """Find whether a Dense layer's tokens are square patches that tile an image."""
        tokens = self.trace.inputs.get(id(slot.caller), np.zeros(0))
        for image in tree.flatten(self.example):
            if len(image.shape) == 4 and tokens.ndim > 2:
                channels = image.shape[-1]
                side = math.isqrt(slot.fan_in // channels)
                if side > 1 and side * side * channels == slot.fan_in:
                    return side, side, channels
        return None

    @functools.cached_property
    def _with_the_rest_changed(self) -> Any:
        """A trace in which every kernel layer but the likely heads outputs other noise."""
        held = {id(slot.caller) for slot in self._likely_heads if slot}
        return self.tracer(changed=set(self.trace.inputs) - held)

    def stems(self, choice: Any = None) -> list[Slot]:
        """The first layers. `choice` is a name, a list of names, or False for none."""
        if choice is not None:
            return [self.slot(name) for name in _names(choice)]
        other = self._with_the_rest_changed.inputs
        return [
            slot
            for slot in self.called
            if not slot.part.suffix
            and same(self.trace.inputs[id(slot.caller)], other[id(slot.caller)])
            and (slot.num_pixels > 1 or (self.image_shape(slot) and slot not in self._likely_heads))
        ]

    def dense_before(self, slot: Slot) -> Slot | None:
        """The Dense layer on whole examples whose output is all that reaches a slot, if any."""
        key = id(slot.caller)
        for other in reversed(self.called[: self.called.index(slot)]):
            shape = self.tracer.output_shapes[id(other.caller)]
            if other.kind.name != "dense" or len(shape) != 2:
                return None
            if shape[1] == slot.fan_in:
                rest = set(self.trace.inputs) - {id(other.caller)}
                if same(self.trace.inputs[key], self.tracer(changed=rest).inputs[key]):
                    return other
        return None

    def _could_be_head(self, slot: Slot, output: np.ndarray) -> bool:
        shape = output.shape[1:] or (1,)
        width = slot.shape[-1]
        # A single channel may have been squeezed out of the output.
        return slot.is_plain and (width in (shape[0], shape[-1]) or width == 1)

    def _leads_to(self, slot: Slot) -> list[bool]:
        """For each output, whether it depends on this layer with no kernel in between."""
        outputs = self.tracer(changed=[id(slot.caller)]).outputs
        return [not same(*pair) for pair in zip(self.trace.outputs, outputs, strict=True)]

    @functools.cached_property
    def _likely_heads(self) -> list[Slot | None]:
        """For each output, the last layer of the right width that leads to it."""
        outputs = self.trace.outputs
        heads: list[Slot | None] = [None] * len(outputs)
        for slot in reversed(self.called):
            wanted = [
                head is None and self._could_be_head(slot, output)
                for head, output in zip(heads, outputs, strict=True)
            ]
            if len(outputs) == 1:  # Nothing is called after a lone head, which saves a run.
                return [slot if wanted[0] and id(slot.caller) == self.trace.last else None]
            if any(wanted):
                for index in np.flatnonzero(np.logical_and(wanted, self._leads_to(slot))):
                    heads[index] = slot
        return heads

    def _output(self, index: int, head: Slot | None) -> Output:
        values, path = self.trace.outputs[index], self.trace.paths[index]
        names = getattr(self.model, "output_names", None) or []
        named = len(names) == len(self.trace.outputs) and not any(isinstance(p, str) for p in path)
        name = names[index] if named else "/".join(map(str, path))
        first = values.ndim > 2 and any(is_channels_first(s.layer) for s in self.called[-1:])
        if head is not None and values.ndim > 2:
            first = values.shape[-1] != head.shape[-1] or first
            first = first and values.shape[1] == head.shape[-1]

        def arrange(array: np.ndarray) -> np.ndarray:
            array = np.moveaxis(array, 1, -1) if first else array
            squeezed = array.ndim == 1 or (head is not None and array.shape[-1] != head.shape[-1])
            return array[..., None] if squeezed else array

        values = arrange(values)
        output = Output(name, path, values.shape[1:], first, _link_by_range(values))
        if head is None:
            return output
        norms = self._norms_after(head)

        def respond(channels: np.ndarray) -> np.ndarray:
            trace = self.tracer(given={id(head.caller): channels}, skipped=norms)
            return arrange(trace.outputs[index]).reshape(-1, head.shape[-1]).mean(axis=0)

        tail = measure_tail(respond, head.shape[-1])
        link = {"other": "linear", "log_softmax": "linear"}.get(tail.link, tail.link)
        if tail.link == "other" and output.link == "softmax":
            link = "softmax"
        output = dataclasses.replace(output, link=link, head=head, tail=tail, norms=norms)
        has_skip = not same(self.trace.outputs[index], self._with_another_input.outputs[index])
        shape = self.tracer.output_shapes[id(head.caller)]
        pools_unevenly = False
        if math.prod(shape) > math.prod(output.shape) == output.shape[-1]:
            # Values whose mean is zero in each channel change nothing under an average.
            ripple = np.random.default_rng(0).standard_normal(shape)
            channels = 1 if is_channels_first(head.layer) else len(shape) - 1
            ripple -= ripple.mean(tuple(np.delete(range(len(shape)), channels)), keepdims=True)
            flat = respond(np.zeros(output.shape[-1]))
            pools_unevenly = not np.allclose(respond(ripple), flat, rtol=0.02, atol=0.02)
        return dataclasses.replace(output, has_skip=has_skip, pools_unevenly=pools_unevenly)

    @functools.cached_property
    def _with_another_input(self) -> Any:
        def shifted(part: Tensor) -> Tensor:
            # Zeros stay, since they may be a mask.
            return part * 0.7 if "float" in dtype_of(part) else part

        return self.tracer(example=tree.map_structure(shifted, self.example))

    def _norms_after(self, head: Slot) -> tuple[Any, ...]:
        order = list(self.trace.inputs)
        later = order[order.index(id(head.caller)) :]
        norms = [layer for layer in self.batch_norms if id(layer) in later]
        changed = self.tracer(changed=[id(head.caller)]).inputs if norms else {}
        return tuple(n for n in norms if not same(self.trace.inputs[id(n)], changed[id(n)]))

    @functools.cached_property
    def outputs(self) -> list[Output]:
        """Each output, with its head if one layer alone leads to it."""
        pairs = zip(self.trace.outputs, self._with_the_rest_changed.outputs, strict=True)
        return [
            self._output(index, head if same(*pair) else None)
            for index, (head, pair) in enumerate(zip(self._likely_heads, pairs, strict=True))
        ]

    def outputs_with_heads(self, choice: Any = None) -> list[Output]:
        """The outputs that have a head. `choice` is a name, a list of names, or False for none."""
        if choice is None:
            for index, output in enumerate(self.outputs):
                if output.head is None and self._likely_heads[index] is not None:
                    self._refuse_rivals(index)
            return [output for output in self.outputs if output.head is not None]
        chosen = []
        for slot in map(self.slot, _names(choice)):
            reached = np.flatnonzero(self._leads_to(slot))
            if not len(reached) or not self._could_be_head(slot, self.trace.outputs[reached[0]]):
                raise ValueError(
                    f"The layer {slot.name!r} is not a head: a Dense layer or a convolution that "
                    "leads to an output, with one unit for each of its channels."
                )
            chosen.append(self._output(reached[0], slot))
        return chosen

    def _refuse_rivals(self, index: int) -> None:
        """Name the layers that share an output, if all of them could be classifiers."""
        output = self.trace.outputs[index]
        rivals = [slot for slot in self.called if self._could_be_head(slot, output)]
        names = [slot.name for slot in rivals if output.ndim <= 2 and self._leads_to(slot)[index]]
        if len(names) > 1:
            raise ValueError(
                f"The head is ambiguous: {names} all lead to one output. Choose with `head=`, or "
                "pass `head=False` to fit none."
            )

    @property
    def num_outputs(self) -> int:
        """The width of a classifier's only output."""
        shapes = [output.shape for output in self.outputs]
        if [len(shape) for shape in shapes] != [1]:
            raise ValueError(
                "Expected a model with one output, of shape (batch, classes). Received outputs "
                f"whose shapes after the batch are {shapes}."
            )
        return shapes[0][0]

    def logits(self, call_model: Callable[[Hooks], Any]) -> Tensor:
        """Return a classifier's logits. `call_model` takes hooks, and runs the model."""
        return ops.reshape(self.all_logits(call_model)[0], (-1, self.num_outputs))

    def all_logits(self, call_model: Callable[[Hooks], Any]) -> list[Tensor]:
        """Return each output as it was before its softmax or sigmoid, with channels last."""
        found = {}

        def keep(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
            found[id(layer)] = linear_call(layer, call, *args, **kwargs)
            return layer.activation(found[id(layer)])

        # A link rounds large logits away, so read them at the head where nothing else follows it.
        exact = {i: o.head.layer for i, o in enumerate(self.outputs) if o.head and self._is_bare(o)}
        values = tree.flatten(call_model([(layer, keep) for layer in exact.values()]))
        results = []
        for index, (output, value) in enumerate(zip(self.outputs, values, strict=True)):
            if index in exact:
                logits = ops.reshape(widen(found[id(exact[index])]), ops.shape(value))
            else:
                logits = _undo_link(output.link, widen(value))
            logits = ops.moveaxis(logits, 1, -1) if output.is_channels_first else logits
            results.append(logits if len(logits.shape) > len(output.shape) else logits[..., None])
        return results

    def _is_bare(self, output: Output) -> bool:
        assert output.head is not None
        assert output.tail is not None
        size = math.prod(self.tracer.output_shapes[id(output.head.caller)])
        unmoved = size == math.prod(output.shape) and len(output.shape) == 1
        return output.link != "linear" and output.tail.is_bare and unmoved and not output.norms


def _link_by_range(values: np.ndarray) -> str:
    """Guess the link from an output. The noise that led to it spans far more than 0 to 1."""
    if values.min() < 0 or values.max() > 1:
        return "linear"
    sums_to_one = np.allclose(values.sum(axis=-1), 1, atol=0.01)
    return "softmax" if sums_to_one and values.shape[-1] > 1 else "sigmoid"


def _undo_link(link: str, values: Tensor) -> Tensor:
    if link == "linear":
        return values
    logs = ops.log(ops.maximum(values, 1e-30))
    return logs if link == "softmax" else logs - ops.log(ops.maximum(1 - values, 1e-7))
