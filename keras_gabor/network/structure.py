"""What a model's layers are for: which are its stems, and which its heads."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from keras_gabor.backend import Shape, Tensor
from keras_gabor.network.flow import Flow
from keras_gabor.network.hooks import Hooks
from keras_gabor.network.outputs import Output, describe_output, read_logits
from keras_gabor.network.slots import Slot
from keras_gabor.network.traces import same

MIN_IMAGE_SIDE = 8  # A smaller array is more likely a table of features than an image.


def _names(choice: Any) -> list[Any]:
    if isinstance(choice, list | tuple):
        return list(choice)
    return [choice] if choice else []


class Structure(Flow):
    """A model with its stems, its heads and its outputs."""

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
        has_tokens = len(self.trace.input_shapes.get(id(slot.caller), ())) > 1
        for image in tree.flatten(self.example):
            if len(image.shape) == 4 and has_tokens:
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

    def _could_be_head(self, slot: Slot, output: np.ndarray) -> bool:
        shape = output.shape[1:] or (1,)
        width = slot.shape[-1]
        # A single channel may have been squeezed out of the output.
        return slot.is_plain and (width in (shape[0], shape[-1]) or width == 1)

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
                for index in np.flatnonzero(np.logical_and(wanted, self.leads_to(slot))):
                    heads[index] = slot
        return heads

    @functools.cached_property
    def outputs(self) -> list[Output]:
        """Each output, with its head if one layer alone leads to it."""
        pairs = zip(self.trace.outputs, self._with_the_rest_changed.outputs, strict=True)
        return [
            describe_output(self, index, head if same(*pair) else None)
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
            reached = np.flatnonzero(self.leads_to(slot))
            if not len(reached) or not self._could_be_head(slot, self.trace.outputs[reached[0]]):
                raise ValueError(
                    f"The layer {slot.name!r} is not a head: a Dense layer or a convolution that "
                    "leads to an output, with one unit for each of its channels."
                )
            chosen.append(describe_output(self, reached[0], slot))
        return chosen

    def _refuse_rivals(self, index: int) -> None:
        """Name the layers that share an output, if all of them could be classifiers."""
        output = self.trace.outputs[index]
        rivals = [slot for slot in self.called if self._could_be_head(slot, output)]
        names = [slot.name for slot in rivals if output.ndim <= 2 and self.leads_to(slot)[index]]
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
        return read_logits(self.outputs, call_model)
