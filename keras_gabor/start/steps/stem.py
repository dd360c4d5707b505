"""Calibrating the first layer's filters on the data."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.checks import check_choice, check_count, check_number
from keras_gabor.network.patches import covariance
from keras_gabor.network.slots import Slot
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import activations, affordable

PLENTY = 8000  # Examples. On fewer, the features are made smaller, down to the next constant.
MIN_STDDEV = 0.4
MAX_RESPONSES = 50_000
MAX_RESPONSE_VALUES = 2**23


@dataclasses.dataclass(frozen=True)
class CalibrateStem(Step):
    """Gives the outputs of the stem's filters a mean of zero and one standard deviation.

    Args:
        decorrelate: Whether to also mix the filters, as little as will make their outputs differ.
        floor: Decorrelation adds this share of the mean eigenvalue to each, so that it does not
            amplify the directions in which the filters nearly agree.
        normalized_gain: How many times larger the filters are where batch norm follows. That
            changes no output, but they then learn more slowly, and so outlast the first steps.
        num_examples: The most examples to measure.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset().with_steps(kg.steps.CalibrateStem(decorrelate=False))
    """

    stage = Stage.STEM
    decorrelate: bool = True
    floor: float = 0.05
    normalized_gain: float = 3.0
    num_examples: int = 500

    def __post_init__(self) -> None:
        check_choice("decorrelate", self.decorrelate, [True, False])
        check_number("floor", self.floor, 0, above=True)
        check_number("normalized_gain", self.normalized_gain, 0, above=True)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        for slot in draft.stems if draft.sample else ():
            if slot.is_direct:
                self._calibrate(draft, slot)

    def _responses(self, draft: Draft, slot: Slot) -> tuple[np.ndarray, float]:
        """Return rows of the filters' outputs without the bias, and the input's stddev."""
        assert draft.sample is not None
        examples = draft.sample.natural(affordable(draft, slot, self.num_examples)).examples
        budget = min(MAX_RESPONSES, MAX_RESPONSE_VALUES // slot.shape[-1])
        parts, stddevs = [], []
        for seen in activations(draft, slot, examples):
            outputs = seen.responses.reshape(-1, slot.shape[-1])
            count = min(budget * len(seen.batch) // len(examples) + 1, len(outputs))
            parts.append(outputs[draft.random.choice(len(outputs), count, replace=False)])
            stddevs.append(seen.inputs.std())
        return np.concatenate(parts) - draft.bias(slot), float(np.mean(stddevs))

    def _calibrate(self, draft: Draft, slot: Slot) -> None:
        assert draft.sample is not None
        kernel = draft.kernel(slot)
        responses, input_stddev = self._responses(draft, slot)
        norms = np.linalg.norm(kernel, axis=0) + 1e-20
        stddevs = responses.std(axis=0, dtype="float64") / norms
        if not stddevs.max() > 1e-6 * np.abs(responses / norms).max():
            raise ValueError(f"The input of {slot.name!r} is the same everywhere. Check `x`.")
        # The floor spares a colour filter on grey images from amplifying rounding errors.
        gains = 1 / norms / np.maximum(stddevs, 0.1 * np.sqrt(np.mean(stddevs**2)))
        mixing = np.diag(gains)
        if self.decorrelate and slot.is_plain:
            mixing = mixing @ self._whitening(covariance(responses * gains.astype("float32")))
        mixing *= output_stddev(draft, slot, input_stddev, self.normalized_gain)
        draft.set_kernel(slot, kernel @ mixing)
        means = responses.mean(axis=0, dtype="float64") @ mixing
        if draft.is_constrained(slot.kernel):
            means = self._responses(draft, slot)[0].mean(axis=0)
        draft.set_bias(slot, -means)
        prior = draft.priors[slot]
        if isinstance(prior, GaborPrior):
            scales = np.sum(draft.kernel(slot) ** 2, axis=0) + 1e-12
            draft.priors[slot] = prior.replace(scale=scales, falloff=0)
        draft.note(slot, "fitted", "the stem, calibrated on the inputs")

    def _whitening(self, outputs: np.ndarray) -> np.ndarray:
        """Return the least mixing of the filters that whitens this covariance, up to the floor."""
        values, vectors = np.linalg.eigh(outputs)
        mixing = vectors / np.sqrt(np.abs(values) + self.floor * values.mean()) @ vectors.T
        variances = np.sum(mixing * (outputs @ mixing), axis=0)
        return mixing / np.sqrt(np.maximum(variances, 0.1 * variances.mean()))


def output_stddev(draft: Draft, slot: Slot, input_stddev: float, gain: float) -> float:
    """The standard deviation that a fitted convolution's outputs should have."""
    assert draft.sample is not None
    # Tiny weights would not survive the optimizer's first steps, so raw pixels stay large.
    stddev = max(1.0, input_stddev)
    if draft.likelihoods:
        # Small features make a large head, which an optimizer's fixed steps overfit more slowly.
        stddev *= np.clip(np.sqrt(draft.sample.counts.sum() / PLENTY), MIN_STDDEV, 1)
    return float(stddev * (gain if draft.structure.normalized([slot]) else 1))
