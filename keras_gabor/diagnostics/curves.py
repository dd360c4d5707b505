"""How fast a network learns from a prior's draws: the paper's section 4.4."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any, override

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, compiled, tensor_of, to_numpy
from keras_gabor.checks import check_count, invalid
from keras_gabor.diagnostics.draws import read_examples
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.diagnostics.scores import Score
from keras_gabor.diagnostics.tapes import shuffled_batches, tape_of
from keras_gabor.diagnostics.training import Twin, copy_optimizer, training_loop
from keras_gabor.inputs.batches import Batch, Data, as_tensors
from keras_gabor.inputs.examples import Examples
from keras_gabor.likelihoods.tasks import Task, find_task
from keras_gabor.network.hooks import run
from keras_gabor.network.slots import check_built
from keras_gabor.network.structure import Structure
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.initialize import make_draft
from keras_gabor.start.plan import Plan, Priors

MAX_STACK_VALUES = 2**21


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curves(Estimate):
    """The validation score. `values` is `(runs, steps)`, and `mean` and `stderr` are curves.

    Attributes:
        steps: The number of updates before each measurement, from 0.
        metric: `"accuracy"`, or `"R²"` for a regression. Several outputs give their mean.
        start_seconds: The time that each run's start took.
        step_seconds: The median time of an update.
    """

    steps: np.ndarray
    metric: str = "accuracy"
    start_seconds: np.ndarray | None = None
    step_seconds: float | None = None

    def steps_to(self, accuracy: float) -> int | None:
        """Return the first step at which the mean curve reaches `accuracy`, or None."""
        reached = np.flatnonzero(self.mean >= accuracy)
        return int(self.steps[reached[0]]) if len(reached) else None

    @override
    def __repr__(self) -> str:
        first, last = (f"{self.mean[i]:.1%} ± {self.stderr[i]:.1%}" for i in (0, -1))
        return f"{first} at first, {last} after {self.steps[-1]} steps ({len(self.values)} runs)"


def _default_loss(task: Task | None) -> Any:
    if task is None or task.family == "regression":
        return task and keras.losses.MeanSquaredError()
    if task.family == "binary":
        return keras.losses.BinaryCrossentropy(from_logits=True)
    if task.is_sparse:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return keras.losses.CategoricalCrossentropy(from_logits=True)


class Trainer:
    """Trains copies of a model's weights as `fit` would, from one start after another."""

    def __init__(self, structure: Structure, first: Batch) -> None:
        self.structure, model = structure, structure.model
        loss = getattr(model, "loss", None)
        outputs = structure.outputs
        tasks = [find_task(outputs, index, first, loss) for index in range(len(outputs))]
        self.tasks = [task for task in tasks if task is not None]
        if not self.tasks:
            raise ValueError("Training needs targets. Pass `y`, or a data set that yields them.")
        self._has_own_loss = loss is not None and all(task.follows_loss for task in self.tasks)
        self._twin = twin = Twin(structure, on_logits=not self._has_own_loss)
        if self._has_own_loss:
            twin.output_names = getattr(model, "output_names", None)
            weights = model._compile_loss._user_loss_weights
            twin.compile(copy_optimizer(model, twin), loss, weights, auto_scale_loss=False)
        else:
            twin.compile(copy_optimizer(model, twin), list(map(_default_loss, tasks)))
        twin.optimizer.build(twin.trainable_variables)
        self._unused_optimizer = [np.array(v.numpy()) for v in twin.optimizer.variables]
        self._train = training_loop(twin)
        self._is_built = False

        def predict(values: list[Tensor], x: Any) -> list[Tensor]:
            with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
                return structure.all_logits(lambda hooks: run(model, x, hooks))

        self._predict = compiled(predict)

    def restart(self, values: list[Tensor]) -> None:
        variables = [*self._twin.copies, *self._twin.optimizer.variables]
        for variable, value in zip(variables, [*values, *self._unused_optimizer], strict=True):
            variable.assign(ops.copy(ops.convert_to_tensor(value)))

    def _as_trained(self, batch: Batch) -> Batch:
        """Return the batch with its targets and weights as the twin's loss takes them."""
        read = {task.index: task.read(batch) for task in self.tasks}  # This checks them too.
        if self._has_own_loss:
            return batch
        unused = (np.zeros(len(batch), "float32"),) * 2
        pairs = [read.get(index, unused) for index in range(len(self.structure.outputs))]
        return Batch(batch.x, *map(list, zip(*pairs, strict=True)))

    def train(self, batches: Iterator[Batch]) -> Iterator[float]:
        """Train on runs of equal batches at a time, and yield the seconds of a step in each."""
        for _, equals in itertools.groupby(batches, lambda batch: (len(batch), batch.shapes)):
            for first in equals:
                room = MAX_STACK_VALUES // (len(first) * first.example_size)
                chunk = list(map(self._as_trained, [first, *itertools.islice(equals, room)]))  # noqa: B031
                if not self._is_built:  # Its losses make variables, which a loop may not.
                    self._twin._symbolic_build(data_batch=as_tensors(chunk[0].parts))
                    self._is_built = True
                stack = chunk[0].map(lambda *arrays: np.stack(arrays), *chunk[1:])
                began = time.perf_counter()
                self._train(*as_tensors(stack.parts[: 2 if stack.weight is None else 3]))
                to_numpy(self._twin.optimizer.iterations)  # Waits for the device.
                yield (time.perf_counter() - began) / len(chunk)

    def scores(self, examples: Examples) -> list[Score]:
        values = list(map(tensor_of, self._twin.copies))
        scores = [Score(task) for task in self.tasks]
        for _, batch in examples.batches(self.structure.batch_size):
            logits = tree.map_structure(to_numpy, self._predict(values, as_tensors(batch.x)))
            for task, score in zip(self.tasks, scores, strict=True):
                score.add(batch, logits[task.index])
        return scores


def training_curves(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    validation_data: Any,
    sample_weight: Any = None,
    class_weight: dict[int, float] | None = None,
    priors: Priors | None = "gabor",
    num_runs: int = 5,
    num_steps: int = 1000,
    num_points: int = 20,
    batch_size: int = 64,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Curves:
    """Train from `initialize(model, x, y, priors=priors)` several times, and return the score.

    It trains copies of the weights, with a compiled model's loss and a new optimizer like its own.
    Otherwise it uses cross-entropy or squared error, and Adam at 1e-3. For one seed, every prior
    sees the same batches.

    Args:
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a data set.
        priors: As in `initialize`, or None for the start that the model's own initializers give.
        num_steps: The number of updates in a run.
        num_points: How many times to measure, besides before the first update.
        batch_size: For arrays. A data set keeps its own batches, and is repeated as needed.
    """
    check_built(model)
    check_count("num_runs", num_runs)
    check_count("num_steps", num_steps)
    check_count("num_points", num_points)
    check_count("batch_size", batch_size)
    if isinstance(x, Iterator):
        raise invalid("x", "arrays, or a data set that can be read more than once", x)
    held_out = validation_data if isinstance(validation_data, tuple | list) else (validation_data,)
    validation = read_examples(Data(model, *held_out, may_use_up=True))
    if validation.read([0]).y is None:
        raise invalid("validation_data", "inputs with labels", "no labels")
    data = Data(model, x, y, sample_weight, class_weight)
    tape = None
    if data.is_stream:  # It is recorded without class weights, which may differ between calls.
        tape = tape_of(Data(model, x), num_runs * num_steps)
        data = Data(model, tape, class_weight=class_weight)
    first = data.first()
    structure = Structure(model, first.x)
    trainer = Trainer(structure, first)
    steps = np.unique(np.ceil(np.linspace(0, num_steps, num_points + 1)).astype(int))
    start_seconds: list[float] = []
    step_seconds: list[float] = []

    def measurements() -> Iterator[list[Score]]:
        runs = np.random.default_rng(make_generator(seed).integers(2**63)).spawn(num_runs)
        for index, random in enumerate(runs):
            start, order = random.spawn(2)
            began = time.perf_counter()
            draft = make_draft(
                structure, data, Plan(rest=None) if priors is None else priors, start
            )
            start_seconds.append(time.perf_counter() - began)
            trainer.restart([draft.tensor(variable) for variable in model.variables])
            if tape:
                batches: Iterator[Batch] = map(
                    data.with_class_weights, tape.batches(index * num_steps)
                )
            else:
                batches = shuffled_batches(next(data.epoch()), batch_size, order)
            for count in np.diff(steps, prepend=0):
                step_seconds.extend(
                    trainer.train(map(data.prepare, itertools.islice(batches, count)))
                )
                yield trainer.scores(validation)

    points = list(progress(measurements(), num_runs * len(steps), "point", verbose))
    values = [np.mean([score.value for score in scores]) for scores in points]
    return Curves(
        np.reshape(values, (num_runs, len(steps))),
        steps,
        " and ".join(dict.fromkeys(score.name for score in points[0])),
        np.array(start_seconds),
        float(np.median(step_seconds)),
    )
