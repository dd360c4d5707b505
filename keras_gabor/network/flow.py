"""How values flow through a model, in inference and in training."""

import functools
import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Shape, Tensor, dtype_of
from keras_gabor.network.slots import Kernels, Slot
from keras_gabor.network.traces import Tracer, same

UNKNOWN_SIDE = 32
UNKNOWN_IMAGE_SIDE = 96  # The largest least size among `keras.applications` is 75.
MAX_BATCH_ACTIVATIONS = 2**26
MIN_BATCH_SIZE = 16  # Batch norm's statistics are too noisy on fewer.
MAX_BATCH_SIZE = 128  # Larger batches leave a CPU's cache, and run slower.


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


class Flow(Kernels):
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
        changed = self.tracer([id(slot.caller)], silenced=self.batch_norms)
        traces = self._without_batch_norms, changed
        keys = set(self.trace.inputs) - set(map(id, self.batch_norms))
        before, after = ([*(trace.inputs[key] for key in keys), *trace.outputs] for trace in traces)
        return all(map(same, before, after))

    def unflattened(self, slot: Slot | None, size: int) -> Shape:
        """The shape of a layer's `size` inputs, or else the model's outputs, before Flatten."""
        shape = self.trace.flattened.get(id(slot.caller) if slot else None, ())
        return shape if shape and math.prod(shape) == size else (size,)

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

    def leads_to(self, slot: Slot) -> list[bool]:
        """For each output, whether it depends on this layer with no kernel in between."""
        outputs = self.tracer(changed=[id(slot.caller)]).outputs
        return [not same(*pair) for pair in zip(self.trace.outputs, outputs, strict=True)]

    def has_skip(self, index: int) -> bool:
        """Whether the input reaches an output past every kernel."""
        return not same(self.trace.outputs[index], self._with_another_input.outputs[index])

    @functools.cached_property
    def _with_another_input(self) -> Any:
        def shifted(part: Tensor) -> Tensor:
            # Zeros stay, since they may be a mask.
            return part * 0.7 if "float" in dtype_of(part) else part

        return self.tracer(example=tree.map_structure(shifted, self.example))

    def norms_after(self, head: Slot) -> tuple[Any, ...]:
        """The batch norm layers that a head's output goes through."""
        order = list(self.trace.inputs)
        later = order[order.index(id(head.caller)) :]
        norms = [layer for layer in self.batch_norms if id(layer) in later]
        changed = self.tracer(changed=[id(head.caller)]).inputs if norms else {}
        return tuple(n for n in norms if not same(self.trace.inputs[id(n)], changed[id(n)]))
