"""Streaming examples through a model under a draft's weights, a batch at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, compiled, eager, to_numpy, widen
from keras_gabor.inputs.batches import Batch, as_tensors
from keras_gabor.inputs.examples import Examples
from keras_gabor.network.flow import MAX_BATCH_ACTIVATIONS, MAX_BATCH_SIZE
from keras_gabor.network.hooks import channels_last, linear_call, run
from keras_gabor.network.slots import Slot
from keras_gabor.start.draft import Draft

# Tracing a model takes about as long as this many eager runs of it add.
MIN_COMPILED_BATCHES = 12
MAX_EAGER_ACTIVATIONS = 2**27
MAX_EARLY_ACTIVATIONS = 2**27  # For each layer that is fitted: under a second on a CPU.
MIN_EARLY_EXAMPLES = 64


class _Reached(BaseException):
    """Ends a run early. Not an `Exception`, or Keras would dress it as an error."""


def measure(
    draft: Draft, examples: Examples, function: Callable[[Any], Any]
) -> Iterator[tuple[np.ndarray, Batch, Any]]:
    """Yield each batch's rows, the batch, and the arrays that `function` makes of its inputs."""
    structure = draft.structure
    variables = structure.model.variables

    def forward(values: list[Tensor], x: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(x)

    splits = list(examples.split(structure.batch_size))
    num_traces = len(np.unique(examples.shapes))
    is_long = len(splits) >= MIN_COMPILED_BATCHES * num_traces
    # An eager run is slower on large maps, and holds every layer's output until it ends.
    is_large = len(examples) * structure.activation_size > MAX_EAGER_ACTIVATIONS * num_traces
    call = compiled(forward) if is_long or is_large else eager(forward)
    values = [draft.tensor(variable) for variable in variables]
    sizes: dict[int, int] = {}
    for rows in splits:
        # A short batch repeats an example, so that one trace serves all.
        rows = np.resize(rows, sizes.setdefault(examples.shapes[rows[0]], len(rows)))
        batch = examples.read(rows)
        yield rows, batch, tree.map_structure(to_numpy, call(values, as_tensors(batch.x)))


def inputs_of(
    draft: Draft, slots: Sequence[Slot | None], batch_norms: Sequence[Any], noise: bool = False
) -> Callable[[Any], Any]:
    """Return a function for `measure`: some layers' inputs, and the outputs' masks and values.

    For a slot of None it gives the model's output. All inputs have their channels last. A head
    that the input skips past outputs zeros, so that the values are what the skip alone gives.
    """

    skipped = [t.output.head.layer for t in draft.tasks if t.output.head and t.output.has_skip]

    def function(x: Any) -> Any:
        found = {}

        def keep(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
            found[id(layer)] = channels_last(layer, inputs)
            outputs = call(inputs, **kwargs)
            return 0 * outputs if layer in skipped else outputs

        hooks = [(slot.layer, keep) for slot in slots if slot]
        model = draft.structure.model
        outputs = tree.flatten(run(model, x, hooks, batch_norms=batch_norms, noise=noise))
        masks = [getattr(output, "_keras_mask", None) for output in outputs]
        masks = [ops.ones(()) if mask is None else ops.cast(mask, "float32") for mask in masks]
        inputs = [widen(found[id(slot.layer)] if slot else outputs[0]) for slot in slots]
        return inputs, masks, [widen(output) if skipped else ops.zeros(()) for output in outputs]

    return function


def up_to(
    draft: Draft, slot: Slot, examples: Examples, *, respond: bool = False
) -> Iterator[tuple[np.ndarray, Batch, np.ndarray, np.ndarray | None]]:
    """Run the model only as far as one layer, with batch norm as in training.

    Yield each batch's rows, the batch, the layer's input and, if `respond`, its output before the
    activation. Both have their channels last.
    """
    structure = draft.structure

    def stop(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> None:
        outputs = linear_call(layer, call, inputs, **kwargs) if respond else None
        found[:] = (
            t if t is None else to_numpy(channels_last(layer, t)) for t in (inputs, outputs)
        )
        raise _Reached

    found: list[Any] = []
    staged = [(v, draft.values[id(v)]) for v in structure.model.variables if id(v) in draft.values]
    size = MAX_BATCH_ACTIVATIONS // 2 // structure.trace.sizes_before[id(slot.layer)]
    for rows, batch in examples.batches(int(np.clip(size, 2, 2 * MAX_BATCH_SIZE))):
        x, hooks = as_tensors(batch.x), [(slot.layer, stop)]
        with keras.StatelessScope(staged), contextlib.suppress(_Reached):
            eager(run)(structure.model, x, hooks, batch_norms=structure.batch_norms)
        yield rows, batch, found[0], found[1]


def affordable(draft: Draft, slot: Slot, most: int) -> int:
    """How many examples to run as far as one layer. Large ones have many positions, so few do."""
    size = draft.structure.trace.sizes_before[id(slot.layer)]
    return min(most, max(math.ceil(MAX_EARLY_ACTIVATIONS / size), MIN_EARLY_EXAMPLES))
