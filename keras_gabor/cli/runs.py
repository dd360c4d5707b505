"""Training one model from several starts, on the same batches."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
from keras.optimizers import schedules

from keras_gabor.cli.models import History
from keras_gabor.data.dataset import Split
from keras_gabor.diagnostics.curves import Trainer
from keras_gabor.diagnostics.draws import read_examples
from keras_gabor.diagnostics.tapes import shuffled_batches
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.network.structure import Structure
from keras_gabor.start.initialize import initialize
from keras_gabor.start.plan import Plan, Priors

BATCH_SIZE = 64
MAX_PARTS = 20  # The test split is scored in parts, whose spread shows its sampling error.
OWN_INITIALIZERS = Plan(rest=None)
type Weights = list[np.ndarray]


class Stretched(schedules.LearningRateSchedule):
    """A learning rate schedule that runs at another speed."""

    def __init__(self, schedule: dict[str, Any], speed: float) -> None:
        self._config, self._speed = schedule, speed
        self._schedule = schedules.deserialize(schedule)

    def __call__(self, step: Any) -> Any:
        return self._schedule(keras.ops.cast(step, "float32") * self._speed)

    def get_config(self) -> dict[str, Any]:
        # As pairs, or Keras would take the inner config for an object of its own to build.
        return {"schedule": list(self._config.items()), "speed": self._speed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(dict(config["schedule"]), config["speed"])


def _schedule_length(schedule: Any, default: int) -> int:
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
    """A model and its data. The model keeps the weights that it was given with."""

    def __init__(self, structure: Structure, history: History, seed: int) -> None:
        self.structure, self.model, self.history = structure, structure.model, history
        self._seed = seed
        self._given = self._weights()
        optimizer = getattr(self.model, "optimizer", None)
        self._optimizer: Any = getattr(optimizer, "inner_optimizer", optimizer)
        rate = self._optimizer and self._optimizer.get_config()["learning_rate"]
        self._schedule = rate if isinstance(rate, dict) else None
        self._trainers: dict[float, Trainer] = {}
        self.step_seconds: list[float] = []

    def use(self, train: Split, test: Split) -> None:
        """Set the data of the runs to come."""
        self._train, self._data = train, Data(self.model, *train)
        examples = read_examples(Data(self.model, *test))
        order = np.random.default_rng(0).permutation(len(examples))
        parts = np.array_split(order, min(MAX_PARTS, len(order)))
        self._parts = [examples[np.sort(rows)] for rows in parts]
        self.part_sizes = np.array([len(rows) for rows in parts])

    @property
    def has_schedule(self) -> bool:
        return self._schedule is not None

    def _weights(self) -> Weights:
        return [np.array(variable.numpy()) for variable in self.model.variables]

    def restore(self, weights: Weights | None = None) -> None:
        for variable, value in zip(self.model.variables, weights or self._given, strict=True):
            variable.assign(value.copy())

    def start(self, priors: Priors | None, run: int) -> tuple[Weights, float]:
        """Return a run's first weights, and the seconds that `initialize` took to set them.

        With None, they are the model's own: as given in the first run, and with its fresh layers
        drawn again in the others, so that one lucky draw does not decide.
        """
        is_first = run == 0 and not self.history.was_initialized
        if priors is None and (is_first or not self.history.fresh):
            return self._given, 0.0
        needs_data = priors not in (None, OWN_INITIALIZERS)
        began = time.perf_counter()
        initialize(
            self.model,
            *(self._train if needs_data else ()),
            priors=priors or OWN_INITIALIZERS,
            restart=not self.history.fresh,
            seed=int(np.random.default_rng([self._seed, run, 0]).integers(2**31)),
        )
        seconds = time.perf_counter() - began
        weights = self._weights()
        self.restore()
        return weights, seconds if needs_data else 0.0

    def _trainer(self, num_steps: int, budget: int) -> Trainer:
        """Return a trainer whose schedule, if the model has one, spans the whole run."""
        speed = 1.0
        if self._schedule is not None:
            length = _schedule_length(schedules.deserialize(self._schedule), num_steps)
            speed = length / (budget * num_steps)
            self._optimizer.learning_rate = Stretched(self._schedule, speed)
        if speed not in self._trainers:
            with keras.saving.custom_object_scope({"Stretched": Stretched}):
                self._trainers[speed] = Trainer(self.structure, self._data.first())
        return self._trainers[speed]

    def _scores(self, trainer: Trainer) -> np.ndarray:
        return np.array([trainer.scores(part)[0].value for part in self._parts])

    def train(
        self, weights: Weights, run: int, marks: list[int], num_steps: int, budget: int = 1
    ) -> Iterator[np.ndarray]:
        """Yield the accuracy on each part of the test split, after each number of steps in `marks`.

        The run is to last `budget` times `num_steps`.
        """
        trainer = self._trainer(num_steps, budget)
        trainer.restart(weights)
        order = np.random.default_rng([self._seed, run, 1])
        batches = map(self._data.prepare, shuffled_batches(Batch(*self._train), BATCH_SIZE, order))
        for count in np.diff(marks, prepend=0).tolist():
            self.step_seconds.extend(trainer.train(itertools.islice(batches, count)))
            yield self._scores(trainer)

    def time(self, num_steps: int) -> Timing:
        """Time a few steps and a little scoring, once both are compiled."""
        trainer = self._trainer(num_steps, 1)
        batches = map(self._data.prepare, itertools.repeat(Batch(*self._train)[:BATCH_SIZE]))
        # Two lengths of loop are compiled before one serves all.
        seconds = [min(trainer.train(itertools.islice(batches, count))) for count in (1, 2, 8)]
        trainer.scores(self._parts[0])
        began = time.perf_counter()
        trainer.scores(self._parts[0])
        return Timing(seconds[-1], (time.perf_counter() - began) / len(self._parts[0]))
