"""How much to train, and how long that will take."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.cli.runs import BATCH_SIZE, Timing
from keras_gabor.diagnostics.curves import evenly_spaced

BUDGETS = (1, 2, 4)  # The lengths of the baseline's runs, as multiples of the others'.
MIN_POINTS, MAX_POINTS = 4, 12
NUM_DIAGNOSTIC_EXAMPLES = 300
NUM_DIAGNOSTIC_PASSES = 6  # Three diagnostics, for two priors.
TARGET_SECONDS = 90


@dataclasses.dataclass(frozen=True)
class Budget:
    """The runs of each start, the steps of each run, and the draws of each diagnostic."""

    runs: int
    steps: int
    draws: int

    def marks(self, num_tests: int) -> list[int]:
        """The steps at which a run is scored: fewer, where scoring would outlast training."""
        count = np.clip(self.steps * BATCH_SIZE // num_tests, MIN_POINTS, MAX_POINTS)
        return evenly_spaced(self.steps, int(count)).tolist()

    @override
    def __str__(self) -> str:
        return f"--runs {self.runs} --steps {self.steps} --draws {self.draws}"


# Draws go first, then runs. Steps go last, since a short run flatters any good start.
LADDER = [
    Budget(5, 600, 200),
    Budget(5, 600, 50),
    Budget(3, 600, 50),
    Budget(3, 300, 30),
    Budget(3, 150, 20),
]


@dataclasses.dataclass(frozen=True)
class Costs:
    """What a comparison consists of.

    Attributes:
        start_seconds: The time of one run's starts together.
        num_short_runs: For each run, how many times `steps` are trained and scored along the way.
        num_extra_lengths: For each run, how many more times `steps` the baseline trains.
        num_trials: The runs that find the input range.
    """

    timing: Timing
    num_tests: int
    start_seconds: float
    num_short_runs: int
    num_extra_lengths: int
    num_trials: int

    def seconds(self, budget: Budget) -> float:
        lengths = budget.runs * (self.num_short_runs + self.num_extra_lengths) + self.num_trials
        scorings = budget.runs * self.num_short_runs * len(budget.marks(self.num_tests))
        drawn = budget.draws * NUM_DIAGNOSTIC_PASSES * NUM_DIAGNOSTIC_EXAMPLES
        return (
            lengths * budget.steps * self.timing.step
            + (scorings * self.num_tests + drawn) * self.timing.example
            + budget.runs * self.start_seconds
        )


def choose_budget(asked: dict[str, int], costs: Costs, may_shorten: bool) -> Budget:
    """Return the largest budget that is quick enough, with the settings that were asked for."""
    budgets = [dataclasses.replace(budget, **asked) for budget in LADDER]
    if not may_shorten:
        return budgets[0]
    return next((b for b in budgets if costs.seconds(b) <= TARGET_SECONDS), budgets[-1])
