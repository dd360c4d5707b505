"""How fast a network learns from a prior's draws: the paper's section 4.4."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import override

import keras
import numpy as np

from keras_gabor.checks import check_count
from keras_gabor.diagnostics.draws import read_examples
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.diagnostics.runner import Runner
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.replay import Replay, as_validation_data
from keras_gabor.network.slots import check_model
from keras_gabor.network.structure import Structure
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.drafting import make_draft
from keras_gabor.start.plan import Plan, Priors

OWN_INITIALIZERS = Plan(rest=None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curves(Estimate):
    """The validation score. `values` is `(runs, steps)`, and `mean` and `stderr` are curves.

    Attributes:
        steps: The number of updates before each measurement, from 0.
        metric: `"accuracy"`, or `"R²"` for a regression. Several outputs give their mean.
        start_seconds: The time that each run's start took.
        step_seconds: The median time of an update.

    Example:
        >>> scores = np.array([[0.1, 0.6, 0.8], [0.1, 0.8, 0.9]])
        >>> kg.diagnostics.Curves(scores, steps=np.array([0, 50, 100])).steps_to(0.65)
        50
    """

    steps: np.ndarray
    metric: str = "accuracy"
    start_seconds: np.ndarray | None = None
    step_seconds: float | None = None

    def steps_to(self, accuracy: float) -> int | None:
        """Find how soon the mean curve reaches a score.

        Args:
            accuracy: The score, as a share of 1.

        Returns:
            The first of `steps` at which it does, or None.
        """
        reached = np.flatnonzero(self.mean >= accuracy)
        return int(self.steps[reached[0]]) if len(reached) else None

    @override
    def __repr__(self) -> str:
        first, last = (f"{self.mean[i]:.1%} ± {self.stderr[i]:.1%}" for i in (0, -1))
        return f"{first} at first, {last} after {self.steps[-1]} steps ({len(self.values)} runs)"


def evenly_spaced(num_steps: int, num_points: int) -> np.ndarray:
    """Return the steps at which to measure a run, from 0."""
    return np.unique(np.ceil(np.linspace(0, num_steps, num_points + 1)).astype(int))


def training_curves(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    validation_data: object = None,
    validation_split: float = 0.0,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    priors: Priors | None = "gabor",
    num_runs: int = 5,
    num_steps: int = 1000,
    num_points: int = 20,
    batch_size: int = 64,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Curves:
    """Train from `initialize(model, x, y, priors=priors)` several times, and return the score.

    Keras's `fit` trains a copy of the model, with its compiled loss and a new optimizer like its
    own, or else with cross-entropy or squared error and Adam at 1e-3. For one seed, every prior
    sees the same batches.

    Args:
        model: Any model that `initialize` takes. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set that can be read again.
        y: Targets as `fit` would get them, if `x` is an array.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a data set.
        validation_split: In its place, the share of the arrays' last rows to validate on. Neither
            the start nor training sees them.
        sample_weight: As in `fit`.
        class_weight: As in `fit`.
        priors: As in `initialize`, or None for the start that the model's own initializers give.
        num_runs: How many times to start and train.
        num_steps: The number of updates in a run.
        num_points: How many times to measure, besides before the first update.
        batch_size: For arrays. A data set keeps its own batches, and is repeated as needed.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        verbose: Whether to show progress. With None, it shows after two seconds.

    Returns:
        A `Curves`, with the validation score of each run at each point.

    Raises:
        ValueError: Unless just one of `validation_data` and `validation_split` is given, or if
            the data lacks targets or does not fit the model.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> brief = {"num_runs": 1, "num_steps": 10, "num_points": 2, "verbose": False}
        >>> kg.diagnostics.training_curves(model, x / 255, y, validation_split=0.2, **brief).steps
        array([ 0,  5, 10])
    """
    check_model(model)
    check_count("num_runs", num_runs)
    check_count("num_steps", num_steps)
    check_count("num_points", num_points)
    check_count("batch_size", batch_size)
    training, held_out = Data(model, x, y, sample_weight, class_weight).split(validation_split)
    if (held_out is None) == (validation_data is None):
        raise ValueError("Expected either `validation_data` or `validation_split`, and not both.")
    validation = read_examples(held_out or as_validation_data(model, validation_data))
    replay = Replay(training, num_runs * num_steps)
    if validation.read([0]).y is None:
        raise ValueError("`validation_data` must be inputs with labels. Received no labels.")
    structure = Structure(model, replay.first.x)
    runner = Runner(structure, replay.first)
    score = runner.scorer(validation)
    steps = evenly_spaced(num_steps, num_points)
    start_seconds: list[float] = []
    plan = OWN_INITIALIZERS if priors is None else priors

    def scores() -> Iterator[float]:
        runs = np.random.default_rng(make_generator(seed).integers(2**63)).spawn(num_runs)
        for index, random in enumerate(runs):
            for_start, for_order = random.spawn(2)
            began = time.perf_counter()
            start = make_draft(structure, replay.data, plan, for_start)
            start_seconds.append(time.perf_counter() - began)
            batches = replay.training_batches(batch_size, for_order, index * num_steps)
            yield from runner.run(start, batches, steps, score)

    values = list(progress(scores(), num_runs * len(steps), "point", verbose))
    metrics = ("R²" if each.is_regression else "accuracy" for each in runner.likelihoods)
    return Curves(
        np.reshape(values, (num_runs, len(steps))),
        steps,
        " and ".join(dict.fromkeys(metrics)),
        np.array(start_seconds),
        float(np.median(runner.step_seconds)),
    )
