"""Streaming examples through a model under a draft's weights, a batch at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import tree

from keras_gabor.backend import as_tensors, eager, to_numpy
from keras_gabor.inputs.batches import Batch
from keras_gabor.inputs.examples import Examples
from keras_gabor.network.flow import MAX_BATCH_ACTIVATIONS, MAX_BATCH_SIZE
from keras_gabor.network.forward import Call, forward
from keras_gabor.network.hooks import channels_last
from keras_gabor.network.slots import Slot
from keras_gabor.network.weights import Weights, compiled_for
from keras_gabor.start.draft import Draft

# Tracing a model takes about as long as this many eager runs of it add.
MIN_COMPILED_BATCHES = 12
MAX_EAGER_ACTIVATIONS = 2**27
MAX_EARLY_ACTIVATIONS = 2**27  # For each layer that is fitted: under a second on a CPU.
MIN_EARLY_EXAMPLES = 64


def measure(
    draft: Draft,
    examples: Examples,
    function: Callable[[Weights, Any], Any],
    batch_size: int | None = None,
) -> Iterator[tuple[np.ndarray, Batch, Any]]:
    """Yield each batch's rows, the batch, and what `function` makes of the weights and inputs."""
    structure = draft.structure
    variables = structure.model.variables
    splits = list(examples.split(batch_size or structure.batch_size))
    num_traces = len(np.unique(examples.shapes))
    is_long = len(splits) >= MIN_COMPILED_BATCHES * num_traces
    # An eager run is slower on large maps, and holds every layer's output until it ends.
    is_large = len(examples) * structure.activation_size > MAX_EAGER_ACTIVATIONS * num_traces
    call = compiled_for(variables, function) if is_long or is_large else eager(function)
    weights = Weights((variable, draft.weights[variable]) for variable in variables)
    sizes: dict[int, int] = {}
    for rows in splits:
        # A short batch repeats an example, so that one trace serves all.
        rows = np.resize(rows, sizes.setdefault(examples.shapes[rows[0]], len(rows)))
        batch = examples.read(rows)
        yield rows, batch, tree.map_structure(to_numpy, call(weights, as_tensors(batch.x)))


@dataclasses.dataclass(frozen=True)
class Activations:
    """What one layer saw of one batch. Both of its arrays have their channels last."""

    batch: Batch
    _slot: Slot
    _call: Call

    @property
    def inputs(self) -> np.ndarray:
        return to_numpy(channels_last(self._slot.layer, self._call.inputs))

    @property
    def responses(self) -> np.ndarray:
        return to_numpy(channels_last(self._slot.layer, self._call.response))


def activations(draft: Draft, slot: Slot, examples: Examples) -> Iterator[Activations]:
    """Run the draft's model only as far as one layer, with batch norm as in training.

    Args:
        draft: The start so far.
        slot: A Dense layer's or a convolution's.
        examples: `draft.sample.natural(count).examples` has the classes as frequent as in the
            data, and `draft.sample.balanced(count).examples` has them equally often.

    Returns:
        For each batch, an object with the `batch` (its `x` and `y`), the layer's `inputs`, and its
        `responses` before the activation. Both are NumPy arrays with their channels last.

    Example:
        >>> class Look(kg.steps.Step):
        ...     def apply(self, draft):
        ...         examples = draft.sample.natural(50).examples
        ...         for seen in kg.steps.activations(draft, draft.stems[0], examples):
        ...             print(seen.inputs.shape, seen.responses.shape)
        >>> (x, y), _ = kg.data.load_sample()
        >>> _ = kg.initialize(kg.data.paper_cnn((28, 28, 1)), x, priors=kg.Plan(steps=[Look()]))
        (50, 28, 28, 1) (50, 12, 12, 16)
    """
    structure, layer = draft.structure, slot.layer
    options = {"batch_norms": structure.batch_norms, "watch": [layer], "stop_at": layer}
    size = MAX_BATCH_ACTIVATIONS // 2 // structure.trace.sizes_before[layer]
    for _, batch in examples.batches(int(np.clip(size, 2, 2 * MAX_BATCH_SIZE))):
        result = eager(forward)(structure.model, as_tensors(batch.x), draft.weights, **options)
        yield Activations(batch, slot, result.calls[layer][0])


def affordable(draft: Draft, slot: Slot, most: int) -> int:
    """How many examples to run as far as one layer. Large ones have many positions, so few do."""
    size = draft.structure.trace.sizes_before[slot.layer]
    return min(most, max(math.ceil(MAX_EARLY_ACTIVATIONS / size), MIN_EARLY_EXAMPLES))
