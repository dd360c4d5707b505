"""How much training a start saves."""

import dataclasses
from collections.abc import Sequence
from typing import override

import numpy as np


@dataclasses.dataclass(frozen=True)
class Saving:
    """The baseline's training time over ours, for the same final score.

    Attributes:
        bound: `"over"` or `"under"` if the score lies outside those that the baseline reached.
    """

    factor: float
    bound: str = ""

    @override
    def __str__(self) -> str:
        return f"{self.bound} {self.factor:.1f}".strip()


def training_saved(
    budgets: Sequence[float], baseline_scores: Sequence[float], score: float, overhead: float = 0.0
) -> Saving:
    """Return the budget at which the baseline ends on `score`, over our own budget of 1.

    Args:
        budgets: The lengths of the baseline's runs, rising, as multiples of ours.
        baseline_scores: The final score of each of those runs.
        overhead: The time that our start took, as a share of our training's.
    """
    reached = np.flatnonzero(np.asarray(baseline_scores) >= score)
    if not len(reached):
        return Saving(budgets[-1] / (1 + overhead), "over")
    last = reached[0]
    if last == 0:
        return Saving(budgets[0] / (1 + overhead), "under" if baseline_scores[0] > score else "")
    ends = slice(last - 1, last + 1)
    log_budget = np.interp(score, baseline_scores[ends], np.log(budgets[ends]))
    return Saving(float(np.exp(log_budget)) / (1 + overhead))
