"""Setting batch norm's moving statistics, so that inference agrees with training."""

import dataclasses
from collections.abc import Sequence
from typing import Any, override

import numpy as np
from keras import ops

from keras_gabor.checks import check_count
from keras_gabor.network.hooks import run
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import measure

MAX_ACTIVATIONS = 2**31  # A large network has many positions in each example, and needs fewer.
MIN_EXAMPLES = 128


@dataclasses.dataclass(frozen=True)
class SetBatchNorm(Step):
    """Gives each fresh batch norm layer the statistics of the data, streamed in batches.

    Args:
        num_examples: The most examples to measure.
    """

    stage = Stage.STATISTICS
    num_examples: int = 512

    def __post_init__(self) -> None:
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        if draft.sample is not None:
            self.set(draft, [n for n in draft.structure.batch_norms if id(n) in draft.fresh])

    def set(self, draft: Draft, layers: Sequence[Any]) -> None:
        if not layers:
            return
        assert draft.sample is not None
        structure = draft.structure

        def statistics(x: Any) -> Any:
            run(structure.model, x, batch_norms=structure.batch_norms)
            return [ops.stack([n.moving_mean.value, n.moving_variance.value]) for n in layers]

        most = max(MAX_ACTIVATIONS // structure.activation_size, MIN_EXAMPLES)
        examples = draft.sample.natural(min(self.num_examples, most)).examples
        batches = [(len(rows), found) for rows, _, found in measure(draft, examples, statistics)]
        sizes = [size for size, _ in batches]
        for index, layer in enumerate(layers):
            means, variances = np.stack([found[index] for _, found in batches], axis=1)
            mean = np.average(means, axis=0, weights=sizes)
            variance = np.average(variances + (means - mean) ** 2, axis=0, weights=sizes)
            draft.assign(layer.moving_mean, mean)
            draft.assign(layer.moving_variance, variance)
            if getattr(layer, "renorm", False):
                draft.assign(layer.renorm_mean, mean)
                draft.assign(layer.renorm_stddev, np.sqrt(variance + layer.epsilon))
                draft.assign(layer.moving_stddev, np.sqrt(variance + layer.epsilon))
            draft.note(layer, "fitted", "moving statistics from the inputs")
