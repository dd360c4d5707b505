"""Setting batch norm's moving statistics, so that inference agrees with training."""

import dataclasses
from collections.abc import Sequence
from typing import Any, override

import numpy as np
from keras import Layer, ops

from keras_gabor.backend import Tensor
from keras_gabor.checks import check_count
from keras_gabor.network.flow import MAX_BATCH_ACTIVATIONS
from keras_gabor.network.forward import forward
from keras_gabor.network.weights import Weights
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import measure
from keras_gabor.start.steps.depth import SHIFTED

MAX_ACTIVATIONS = 2**31  # A large network has many positions in each example, and needs fewer.
MIN_EXAMPLES = 128


@dataclasses.dataclass(frozen=True)
class SetBatchNorm(Step):
    """Gives each fresh batch norm layer the statistics of the data, streamed in batches.

    Args:
        num_examples: The most examples to measure.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.SetBatchNorm(num_examples=2048))
    """

    stage = Stage.STATISTICS
    num_examples: int = 512

    def __post_init__(self) -> None:
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        if draft.sample is not None:
            layers = [layer for layer in draft.structure.batch_norms if layer in draft.fresh]
            set_statistics(draft, layers, self.num_examples)


def set_statistics(draft: Draft, layers: Sequence[Layer], num_examples: int) -> None:
    if not layers or draft.sample is None:
        return
    structure = draft.structure

    def statistics(weights: Weights, x: Any) -> list[Tensor]:
        state = forward(structure.model, x, weights, batch_norms=structure.batch_norms).state
        return [ops.stack([state(n.moving_mean), state(n.moving_variance)]) for n in layers]

    most = max(MAX_ACTIVATIONS // structure.activation_size, MIN_EXAMPLES)
    examples = draft.sample.natural(min(num_examples, most)).examples
    # Few batches are run eagerly, and a deep network's time then goes by their number.
    batch_size = max(MAX_BATCH_ACTIVATIONS // structure.activation_size, structure.batch_size)
    measured = measure(draft, examples, statistics, batch_size)
    batches = [(len(rows), found) for rows, _, found in measured]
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
        shift = f", and {SHIFTED.reason}" if draft.notes.get(layer) == SHIFTED else ""
        draft.note(layer, "fitted", f"moving statistics from the inputs{shift}")
