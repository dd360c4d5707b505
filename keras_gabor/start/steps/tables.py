"""Calibrating the hidden Dense layers of a network on a table."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.checks import check_count, check_number
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.slots import Slot
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import activations
from keras_gabor.start.solvers.relevance import relevance

MAX_COLUMNS = 1024  # The kernel regression takes about a second on this many.
MIN_EXAMPLES = 50  # On fewer, a column's relevance is mostly chance.


@dataclasses.dataclass(frozen=True)
class CalibrateDense(Step):
    """Starts the hidden Dense layers on a table small, with each unit bending among the data.

    Given targets, the first such layer also listens most to the columns that say most of them.

    Args:
        gain: The factor on the kernels of the first two layers. Smaller weights leave less noise
            for training to unlearn. A further factor for each deeper layer would starve the head.
        spread: Where each unit bends, between the data's mean at 0 and a random example at 1.
        num_examples: The most examples to measure.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.CalibrateDense(gain=1))
    """

    stage = Stage.HIDDEN
    gain: float = 0.6
    spread: float = 0.5
    num_examples: int = 1000

    def __post_init__(self) -> None:
        check_number("gain", self.gain, 0, above=True)
        check_number("spread", self.spread, 0)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        for depth, slot in enumerate(_table_layers(draft) if draft.sample else ()):
            self._calibrate(draft, slot, depth)

    def _calibrate(self, draft: Draft, slot: Slot, depth: int) -> None:
        assert draft.sample is not None
        examples = draft.sample.natural(self.num_examples).examples
        seen = list(activations(draft, slot, examples))
        inputs = np.concatenate([each.inputs for each in seen])
        kernel, reason = draft.kernel(slot), "its units bend among the data"
        if depth < 2:
            kernel = self.gain * kernel
        is_measurable = len(inputs) >= MIN_EXAMPLES and slot.fan_in <= MAX_COLUMNS
        if depth == 0 and draft.likelihoods and is_measurable:
            rows = [[each.columns(s.batch) for each in draft.likelihoods] for s in seen]
            kernel = kernel * relevance(inputs, np.block(rows))[:, None]
            reason = "weighs each input by what it says of the targets"
        draft.set_kernel(slot, kernel)
        kernel = draft.kernel(slot)
        responses = inputs @ kernel
        mean = responses.mean(axis=0)
        chosen = responses[draft.random.integers(len(inputs), size=len(mean)), np.arange(len(mean))]
        draft.set_bias(slot, -mean - self.spread * (chosen - mean))
        draft.note(slot, "fitted", reason)


def _table_layers(draft: Draft) -> list[Slot]:
    """The hidden Dense layers of white noise, in a model of only Dense layers and embeddings."""
    if draft.stems:
        return []
    structure = draft.structure
    for layer, shape in structure.trace.output_shapes.items():
        kind = kind_of(layer).name
        has_one_row = kind == "dense" and shape[:-1] == (1,)
        if not (has_one_row or kind == "embedding"):
            return []
    heads = [each.head for each in structure.outputs] + [head.slot for head in draft.heads]
    hidden = [slot for slot in structure.called[:-1] if slot not in heads]
    return [slot for slot in hidden if isinstance(draft.priors.get(slot), VarianceScalingPrior)]
