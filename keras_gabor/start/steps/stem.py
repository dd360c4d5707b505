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
FEW_SERIES = 250  # On fewer, filters that were fitted to the data did worse than drawn ones.
MIN_SIGNAL_TAPS = 32  # From here on, a 1D filter spans several waves of most frequencies.
# Small inputs keep a recurrent layer's gates linear, so a forecast holds when the level drifts.
RECURRENT_SHARE = 0.4
MIN_FILTERS_PER_COPY = 4
NUM_RANGE_EXAMPLES = 16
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
        # Whitened and slowed, the filters of a few short series would mostly pass noise.
        is_gentle = has_few_series(draft, slot) and slot.num_pixels < MIN_SIGNAL_TAPS
        if self.decorrelate and slot.is_plain and not is_gentle:
            mixing = mixing @ self._whitening(covariance(responses * gains.astype("float32")))
        stddev = output_stddev(draft, slot, input_stddev, 1 if is_gentle else self.normalized_gain)
        if _is_recurrent_regression(draft) and not draft.structure.normalized([slot]):
            stddev *= RECURRENT_SHARE
        mixing *= stddev
        draft.set_kernel(slot, kernel @ mixing)
        means = responses.mean(axis=0, dtype="float64") @ mixing
        if draft.is_constrained(slot.kernel):
            means = self._responses(draft, slot)[0].mean(axis=0)
        draft.set_bias(slot, -means)
        regressions = [head.likelihood for head in draft.heads if head.is_regression]
        if any(each and each.is_per_position for each in regressions):
            _pass_inputs_on(draft, slot, stddev / input_stddev)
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


def _is_recurrent_regression(draft: Draft) -> bool:
    is_regression = any(head.is_regression for head in draft.heads)
    return is_regression and bool(draft.structure.of_kind("recurrent"))


def _pass_inputs_on(draft: Draft, slot: Slot, gain: float) -> None:
    """Give each input channel a filter that copies it, since a restored image is near its input."""
    assert draft.sample is not None
    channels, count = slot.shape[-2:]
    if len(slot.shape) < 3 or not slot.is_plain or count < MIN_FILTERS_PER_COPY * channels:
        return
    seen = next(activations(draft, slot, draft.sample.natural(NUM_RANGE_EXAMPLES).examples))
    kernel, bias = draft.kernel(slot).copy(), draft.bias(slot).copy()
    kernel[:, :channels] = gain * centre_taps(slot)
    bias[:channels] = -gain * seen.inputs.reshape(-1, channels).min(axis=0)  # Clear of a ReLU.
    draft.set_kernel(slot, kernel)
    draft.set_bias(slot, bias)


def centre_taps(slot: Slot) -> np.ndarray:
    """Return a filter for each input channel, which passes that channel on."""
    *size, channels, _ = slot.shape
    centre = np.ravel_multi_index([side // 2 for side in size], size) * channels
    return np.eye(slot.fan_in, channels, -centre)


def has_few_series(draft: Draft, slot: Slot) -> bool:
    assert draft.sample is not None
    return len(slot.shape) == 3 and bool(draft.sample.counts.sum() < FEW_SERIES)


def output_stddev(draft: Draft, slot: Slot, input_stddev: float, gain: float) -> float:
    """The standard deviation that a fitted convolution's outputs should have."""
    assert draft.sample is not None
    # Tiny weights would not survive the optimizer's first steps, so raw pixels stay large.
    stddev = max(1.0, input_stddev)
    if draft.likelihoods:
        # Small features make a large head, which an optimizer's fixed steps overfit more slowly.
        stddev *= np.clip(np.sqrt(draft.sample.counts.sum() / PLENTY), MIN_STDDEV, 1)
    return float(stddev * (gain if draft.structure.normalized([slot]) else 1))
