"""What the runs show: each start's gain, its uncertainty, and one sentence."""

import dataclasses
import math
from typing import Self, override

import numpy as np
from scipy import stats

from keras_gabor.diagnostics.curves import Curves
from keras_gabor.diagnostics.savings import Saving

CONFIDENCE = 0.95
# A baseline that gets less than this share of our way above guessing has hardly trained.
MIN_SHARE_LEARNED = 1 / 3
WIDE_MARGIN = 0.05  # A wider interval could hide a gain that anyone would want.


def _margin(*samples: np.ndarray) -> float:
    """Half of Welch's interval for a mean, whose error is the sum of those of each sample."""
    sizes = np.array([len(values) for values in samples])
    if sizes.min() < 2:
        return math.inf
    variances = np.array([values.var(ddof=1) for values in samples]) / sizes
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1))
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * math.sqrt(variances.sum()))


@dataclasses.dataclass(frozen=True)
class Gain:
    """A difference in accuracy, with half of its 95% interval."""

    mean: float
    margin: float

    @classmethod
    def between(cls, ours: np.ndarray, baseline: np.ndarray, part_sizes: np.ndarray) -> Self:
        """Compare accuracies of shape `(runs, parts of the test split)`, pair by pair.

        More runs cannot make up for a small test split, so both errors count.
        """
        differences = ours - baseline
        by_run = np.average(differences, axis=1, weights=part_sizes)
        by_part = differences.mean(axis=0)
        # Parts that all agree show no spread, yet n examples cannot reveal a share below 3/n.
        unseen = -math.log(1 - CONFIDENCE) / part_sizes.sum()
        margin = max(_margin(by_run, by_part), float(unseen))
        return cls(float(by_run.mean()), margin)

    @property
    def word(self) -> str:
        if abs(self.mean) <= self.margin:
            return "no different"
        return "better" if self.mean > 0 else "worse"

    @override
    def __str__(self) -> str:
        margin = f" ± {100 * self.margin:.1f}" if math.isfinite(self.margin) else ""
        return f"{100 * self.mean:+.1f}{margin}"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one start fared.

    Attributes:
        seconds: The time of its first `initialize`, which is what a user's one call takes.
        gain: Over the baseline. None for the baseline itself, and if that did not train.
        saving: The training saved. None unless the start is better.
    """

    curves: Curves
    seconds: float
    gain: Gain | None = None
    saving: Saving | None = None

    @property
    def accuracy(self) -> float:
        return float(self.curves.mean[-1])


def has_learned(baseline: float, ours: float, test_labels: np.ndarray) -> bool:
    """Whether the baseline's accuracy is clearly above that of always guessing one class."""
    guess = guessing_accuracy(test_labels)
    noise = 2 * math.sqrt(guess * (1 - guess) / len(test_labels))
    return baseline - guess > max(noise, MIN_SHARE_LEARNED * (ours - guess))


def guessing_accuracy(labels: np.ndarray) -> float:
    return float(np.bincount(labels).max() / len(labels))


def _time_saved(ours: Outcome, rival: str) -> str:
    saving, counted = ours.saving, f"the {ours.seconds:.2f} s of initialize counted"
    if saving is None:
        return f"no time is shown to be saved for the {ours.seconds:.2f} s that initialize takes"
    if round(saving.factor, 1) > 1:
        return f"{rival} takes {saving} times as long to match it, with {counted}"
    if saving.bound == "over":
        return f"runs this short cannot show whether it saves time, with {counted}"
    return f"it saves no time on so short a run, with {counted}"


def _advice(gain: Gain, call: str) -> str:
    if gain.word == "better":
        return f"add `{call}` before `fit`"
    if gain.word == "worse":
        return f"do not add `{call}`"
    if gain.margin > WIDE_MARGIN:
        return f"narrow that interval with more runs or test data before you decide on `{call}`"
    return f"there is no reason to add `{call}`"


def conclude(
    baseline: Outcome,
    ours: Outcome,
    test_labels: np.ndarray,
    call: str,
    rival: str = "the model as given",
) -> tuple[str, str]:
    """Return `"better"`, `"no different"`, `"worse"` or `"none"`, and the sentence that says so.

    `call` is the code that gives our start, and `rival` is what the sentence calls the baseline.
    """
    gain, steps = ours.gain, ours.curves.steps[-1]
    if gain is None:
        return "none", (
            f"No verdict: {rival} did not train in {steps:,} steps ({baseline.accuracy:.1%}, where "
            f"guessing scores {guessing_accuracy(test_labels):.1%}), so check --input-range and "
            "the learning rate, or raise --steps."
        )
    if not math.isfinite(gain.margin):
        return "none", (
            f"No verdict: one run or one test example cannot tell a gain of {gain} points from "
            "luck, so raise --runs or add data."
        )
    link = "from" if gain.word == "no different" else "than"
    return gain.word, (
        f"Verdict: initialize is {gain.word} {link} {rival} ({gain} points of accuracy after "
        f"{steps:,} steps), and {_time_saved(ours, rival)}, so {_advice(gain, call)}."
    )
