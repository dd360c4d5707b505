"""What a model's layers are for: which are its stems, and which its heads."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from keras import tree

from keras_gabor.backend import Shape, Tensor
from keras_gabor.network.flow import Flow
from keras_gabor.network.forward import Pass, forward
from keras_gabor.network.outputs import Output, describe_output, read_logits
from keras_gabor.network.slots import Slot
from keras_gabor.network.traces import Trace, same
from keras_gabor.network.weights import Weights

MIN_IMAGE_SIDE = 8  # A smaller array is more likely a table of features than an image.

# Some layers, by name: one, a list of them, False for none, or None to have them found.
type Choice = str | Sequence[str] | Literal[False] | None


def _names(choice: Choice) -> list[Any]:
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
        has_tokens = len(self.trace.input_shapes.get(slot.caller, ())) > 1
        for image in tree.flatten(self.example):
            if len(image.shape) == 4 and has_tokens:
                channels = image.shape[-1]
                side = math.isqrt(slot.fan_in // channels)
                if side > 1 and side * side * channels == slot.fan_in:
                    return side, side, channels
        return None

    @functools.cached_property
    def _with_the_rest_changed(self) -> Trace:
        """A trace in which every kernel layer but the likely heads outputs other noise."""
        held = {slot.caller for slot in self._likely_heads if slot}
        return self.tracer(changed=set(self.trace.inputs) - held)

    def stems(self, choice: Choice = None) -> list[Slot]:
        """The first layers."""
        if choice is not None:
            return [self.slot(name) for name in _names(choice)]
        other = self._with_the_rest_changed.inputs
        return [
            slot
            for slot in self.called
            if not slot.part.suffix
            and same(self.trace.inputs[slot.caller], other[slot.caller])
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
                return [slot if wanted[0] and slot.caller == self.trace.last else None]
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

    def _with_head(self, index: int, slot: Slot) -> Output:
        if self._could_be_head(slot, self.trace.outputs[index]):
            return describe_output(self, index, slot)
        return dataclasses.replace(self.outputs[index], head=slot, norms=self.norms_after(slot))

    def _rearranged_head(self, index: int) -> Slot | None:
        """The layer that alone leads to an output of another width, as through a pixel shuffle."""
        suspects = self.called[-1:] if len(self.outputs) == 1 else self.called
        last = next((slot for slot in reversed(suspects) if self.leads_to(slot)[index]), None)
        if last is None or not last.is_plain:
            return None
        others = self.tracer(changed=set(self.trace.inputs) - {last.caller})
        return last if same(self.trace.outputs[index], others.outputs[index]) else None

    def outputs_with_heads(self, choice: Choice = None) -> list[Output]:
        """The outputs that have a head, whether or not its units are their channels."""
        chosen = []
        for index, output in enumerate(self.outputs if choice is None else ()):
            if output.head is not None:
                chosen.append(output)
            elif self._likely_heads[index] is not None:
                self._refuse_rivals(index)
            elif slot := self._rearranged_head(index):
                chosen.append(self._with_head(index, slot))
        for slot in map(self.slot, _names(choice)):
            reached = np.flatnonzero(self.leads_to(slot))
            if not len(reached) or not slot.is_plain:
                raise ValueError(
                    f"The layer {slot.name!r} is not a head: a Dense layer or a convolution that "
                    "leads to an output with no other kernel in between."
                )
            chosen.append(self._with_head(reached[0], slot))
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

    def logits(
        self, x: Any, weights: Weights | None = None, **options: Any
    ) -> tuple[list[Tensor], Pass]:
        """Run `forward`, and return each output before its softmax or sigmoid, with the pass.

        The outputs are found by running the model, so read `outputs` before you compile this.
        """
        heads = [
            output.head.layer for output in self.outputs if output.head and output.is_bare_link
        ]
        watch = [*options.pop("watch", ()), *heads]
        result = forward(self.model, x, weights, watch=watch, **options)
        pairs = zip(self.outputs, result.outputs, strict=True)
        return [read_logits(output, values, result) for output, values in pairs], result
