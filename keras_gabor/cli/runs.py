"""Training one model from several starts, on the same batches."""

import dataclasses
import time
from collections.abc import Iterator

import keras
import numpy as np
from keras.optimizers import schedules
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from keras_gabor.backend import Tensor
from keras_gabor.cli.history import History
from keras_gabor.data.dataset import Split
from keras_gabor.diagnostics.curves import OWN_INITIALIZERS
from keras_gabor.diagnostics.draws import read_examples
from keras_gabor.diagnostics.runner import Runner
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.replay import Replay
from keras_gabor.internals import rate_argument
from keras_gabor.network.optimizers import stepping_optimizers
from keras_gabor.network.structure import Structure
from keras_gabor.start.draft import Draft
from keras_gabor.start.drafting import make_draft
from keras_gabor.start.plan import Priors

BATCH_SIZE = 64
MAX_PARTS = 20  # The test split is scored in parts, whose spread shows its sampling error.
NUM_TIMED_STEPS = 10


def _stretched(schedule: Schedule, speed: float) -> Schedule:
    """Return a learning rate schedule that runs at another speed."""

    class Stretched(Schedule):
        def __call__(self, step: Tensor) -> Tensor:
            return schedule(keras.ops.cast(step, "float32") * speed)

    return Stretched()


def _schedules(model: keras.Model) -> dict[keras.Optimizer, Schedule]:
    """Each optimizer's learning rate schedule, where it has one."""
    rates = {each: rate_argument(each) for each in stepping_optimizers(model)}
    return {each: rate for each, rate in rates.items() if isinstance(rate, Schedule)}


def _schedule_length(schedule: Schedule, default: int) -> int:
    """The steps in which a schedule comes to its end, or `default` if it has none."""
    if isinstance(schedule, schedules.CosineDecay):
        return schedule.decay_steps + (schedule.warmup_steps if schedule.warmup_target else 0)
    return schedule.decay_steps if isinstance(schedule, schedules.PolynomialDecay) else default


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for a training step, and for scoring one example."""

    step: float
    example: float


class Bench:
    """A model and its data. Only copies of the model are trained."""

    def __init__(self, structure: Structure, history: History, seed: int) -> None:
        self.structure, self.model, self.history = structure, structure.model, history
        self.has_schedule = bool(_schedules(self.model))
        self._seed = seed
        self._runners: dict[int, Runner] = {}

    def use(self, train: Split, test: Split) -> None:
        """Set the data of the runs to come."""
        self._replay = Replay(Data(self.model, *train))
        examples = read_examples(Data(self.model, *test))
        order = np.random.default_rng(0).permutation(len(examples))
        parts = np.array_split(order, min(MAX_PARTS, len(order)))
        self._parts = [examples[np.sort(rows)] for rows in parts]
        self.part_sizes = np.array([len(rows) for rows in parts])

    @property
    def step_seconds(self) -> list[float]:
        return [seconds for runner in self._runners.values() for seconds in runner.step_seconds]

    def start(self, priors: Priors | None, run: int) -> tuple[Draft, float]:
        """Return a run's start, and the seconds that it took to fit it to the data.

        With None, it is the model's own: as given in the first run, and with its fresh layers
        drawn again in the others, so that one lucky draw does not decide.
        """
        random = np.random.default_rng([self._seed, run, 0])
        restart = not self.history.fresh
        if priors is None and (run == 0 or restart):
            return Draft(self.structure, random), 0.0
        if priors is None or priors == OWN_INITIALIZERS:
            return make_draft(self.structure, None, OWN_INITIALIZERS, random, restart=restart), 0.0
        began = time.perf_counter()
        # A user's one call has to read the model too.
        structure = self.structure if run else Structure(self.model, self._replay.first.x)
        draft = make_draft(structure, self._replay.data, priors, random, restart=restart)
        return draft, time.perf_counter() - began

    def runner(self, num_steps: int, budget: int = 1) -> Runner:
        """Return a runner whose schedule, if the model has one, spans `budget` times the steps."""
        length = budget * num_steps if self.has_schedule else 0
        if length not in self._runners:
            self._runners[length] = runner = Runner(self.structure, self._replay.first)
            for optimizer, schedule in _schedules(runner.copy).items():
                own_length = _schedule_length(schedule, num_steps)
                optimizer.learning_rate = _stretched(schedule, own_length / length)
        return self._runners[length]

    def train(
        self, start: Draft, run: int, marks: list[int], num_steps: int, budget: int = 1
    ) -> Iterator[list[float]]:
        """Yield the accuracy on each part of the test split, after each number of steps in `marks`.

        The run is to last `budget` times `num_steps`.
        """
        runner = self.runner(num_steps, budget)
        order = np.random.default_rng([self._seed, run, 1])
        batches = self._replay.training_batches(BATCH_SIZE, order)
        scorers = [runner.scorer(part) for part in self._parts]
        return runner.run(start, batches, marks, lambda: [score() for score in scorers])

    def time(self, num_steps: int) -> Timing:
        """Time a few steps and a little scoring, once both are compiled."""
        runner, part = self.runner(num_steps), self._parts[0]
        score = runner.scorer(part)

        def time_scoring() -> float:
            began = time.perf_counter()
            score()
            return (time.perf_counter() - began) / len(part)

        batches = self._replay.training_batches(BATCH_SIZE, np.random.default_rng(0))
        marks = [1, 1 + NUM_TIMED_STEPS]
        _, example = runner.run(self.start(None, 0)[0], batches, marks, time_scoring)
        return Timing(min(runner.step_seconds), example)
