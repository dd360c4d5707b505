"""How values flow through a model, in inference and in training."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_gabor.backend import Shape, Tensor, as_tensors, dtype_of, eager
from keras_gabor.network.forward import Pass, forward
from keras_gabor.network.slots import Kernels, Slot, build, own_weights
from keras_gabor.network.traces import Trace, Tracer, culprits, same

UNKNOWN_SIDE = 32
UNKNOWN_IMAGE_SIDE = 96  # The largest least size among `keras.applications` is 75.
MAX_BATCH_ACTIVATIONS = 2**26
MIN_BATCH_SIZE = 16  # Batch norm's statistics are too noisy on fewer.
MAX_BATCH_SIZE = 128  # Larger batches leave a CPU's cache, and run slower.


def _made_up_example(model: keras.Model) -> Any:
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


class Flow(Kernels):
    """A model, which is run when a question needs it. A batch `x` also builds it, if need be."""

    def __init__(self, model: keras.Model, x: Any = None) -> None:
        if x is not None:
            self.example = as_tensors(tree.map_structure(lambda part: part[:1], x))
            build(model, self.example)
        super().__init__(model)

    @functools.cached_property
    def example(self) -> Any:
        return as_tensors(_made_up_example(self.model))

    @functools.cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.model, self.example)

    @functools.cached_property
    def trace(self) -> Trace:
        return self.tracer()

    @functools.cached_property
    def called(self) -> list[Slot]:
        """The slots, in the order of their calls."""
        order = {layer: index for index, layer in enumerate(self.trace.inputs)}
        called = [slot for slot in self.slots.values() if slot.caller in order]
        return sorted(called, key=lambda slot: order[slot.caller])

    @property
    def activation_size(self) -> int:
        """How many numbers the layers output for one example."""
        return self.trace.size

    @property
    def batch_size(self) -> int:
        """A batch size for compiled passes that bounds their memory."""
        size = MAX_BATCH_ACTIVATIONS // max(self.activation_size, 1)
        return int(np.clip(size, MIN_BATCH_SIZE, MAX_BATCH_SIZE))

    @functools.cached_property
    def _in_training(self) -> Trace:
        return self.tracer(training=True)

    @property
    def batch_norms(self) -> list[keras.Layer]:
        """The layers that normalize by the batch in training."""
        norms = [layer for layer in self.of_kind("batch_norm") if layer.trainable]
        return [layer for layer in norms if layer in self._in_training.in_training]

    @property
    def has_noise(self) -> bool:
        """Whether training adds noise anywhere, by dropout, augmentation or other means."""
        quiet, noisy = self.trace, self._in_training
        if quiet.inputs.keys() != noisy.inputs.keys():
            return True
        before = [*quiet.inputs.values(), *quiet.outputs]
        return not all(map(same, before, [*noisy.inputs.values(), *noisy.outputs]))

    @functools.cached_property
    def _training_pass(self) -> Pass:
        return eager(forward)(self.model, self.example, noise=True)

    def updates_itself(self, layer: keras.Layer) -> bool:
        """Whether a layer assigns to its own weights in training, as a memory bank does."""
        return any(self._training_pass.state(weight) is not None for weight in own_weights(layer))

    @functools.cached_property
    def _normalizing(self) -> Trace:
        return self.tracer(normalizing=self.batch_norms)

    def _scale_matters(self, slots: Sequence[Slot]) -> bool:
        scaled = self.tracer(scaled=[slot.caller for slot in slots], normalizing=self.batch_norms)
        traces = self._normalizing, scaled
        keys = set(self.trace.inputs) - set(self.batch_norms)
        before, after = ([*(trace.inputs[key] for key in keys), *trace.outputs] for trace in traces)
        return not all(map(same, before, after))

    def normalized(self, slots: Collection[Slot]) -> set[Slot]:
        """The slots whose scale has no effect, since batch norm divides it out."""
        if not self.batch_norms:
            return set()
        order = list(self.trace.inputs)
        last_norm = max(map(order.index, self.batch_norms))
        suspects = [s for s in self.called if s in slots and s.caller in order[:last_norm]]
        return set(suspects).difference(culprits(suspects, self._scale_matters))

    def unflattened(self, slot: Slot | None, size: int) -> Shape:
        """The shape of a layer's `size` inputs, or else the model's outputs, before Flatten."""
        shape = self.trace.flattened.get(slot.caller if slot else None, ())
        return shape if shape and math.prod(shape) == size else (size,)

    def dense_before(self, slot: Slot) -> Slot | None:
        """The Dense layer on whole examples whose output is all that reaches a slot, if any."""
        key = slot.caller
        for other in reversed(self.called[: self.called.index(slot)]):
            shape = self.trace.output_shapes[other.caller]
            if other.kind.name != "dense" or len(shape) != 2:
                return None
            if shape[1] == slot.fan_in:
                rest = set(self.trace.inputs) - {other.caller}
                if same(self.trace.inputs[key], self.tracer(changed=rest).inputs[key]):
                    return other
        return None

    def leads_to(self, slot: Slot) -> list[bool]:
        """For each output, whether it depends on this layer with no kernel in between."""
        outputs = self.tracer(changed=[slot.caller]).outputs
        return [not same(*pair) for pair in zip(self.trace.outputs, outputs, strict=True)]

    def has_skip(self, index: int) -> bool:
        """Whether the input reaches an output past every kernel."""
        return not same(self.trace.outputs[index], self._with_another_input.outputs[index])

    @functools.cached_property
    def _with_another_input(self) -> Trace:
        def shifted(part: Tensor) -> Tensor:
            # Zeros stay, since they may be a mask.
            return part * 0.7 if "float" in dtype_of(part) else part

        return self.tracer(example=tree.map_structure(shifted, self.example))

    def norms_after(self, head: Slot) -> tuple[keras.Layer, ...]:
        """The batch norm layers that a head's output goes through."""
        order = list(self.trace.inputs)
        later = order[order.index(head.caller) :]
        norms = [layer for layer in self.batch_norms if layer in later]
        changed = self.tracer(changed=[head.caller]).inputs if norms else {}
        return tuple(n for n in norms if not same(self.trace.inputs[n], changed[n]))
