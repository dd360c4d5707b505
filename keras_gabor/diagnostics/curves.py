"""How fast a network learns from a prior's draws: the paper's section 4.4."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, compiled, training_loop
from keras_gabor.checks import check_count, invalid
from keras_gabor.diagnostics.draws import read_examples
from keras_gabor.diagnostics.predictions import decide
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.model.calibration import batch_size as inference_batch_size
from keras_gabor.model.hooks import hooked
from keras_gabor.model.initialize import initialize
from keras_gabor.model.plans import Priors
from keras_gabor.model.reading import Sample, as_tensors, example_size, shuffled_batches
from keras_gabor.model.structure import Structure
from keras_gabor.priors.labels import read_labels
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator

MAX_STACK_VALUES = 2**21


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curves(Estimate):
    """Validation accuracy in training. `values` is `(runs, steps)`; `mean` and `stderr` are curves.

    Attributes:
        steps: The number of updates before each measurement, from 0.
    """

    steps: np.ndarray

    def steps_to(self, accuracy: float) -> int | None:
        """Return the first step at which the mean curve reaches `accuracy`, or None."""
        reached = np.flatnonzero(self.mean >= accuracy)
        return int(self.steps[reached[0]]) if len(reached) else None

    def __repr__(self) -> str:
        first, last = (f"{self.mean[i]:.1%} ± {self.stderr[i]:.1%}" for i in (0, -1))
        return f"{first} at first, {last} after {self.steps[-1]} steps ({len(self.values)} runs)"


class _Logits(keras.Model):
    """Trains the user's layers, and leaves the user's optimizer and loss alone."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(autocast=False, name="trainer")
        self.model, self._logits = structure.model, structure.logits
        self.built = True

    def call(self, x: Any, training: bool = False) -> Tensor:
        def call_model(hooks: Any) -> Any:
            with hooked(hooks):
                return self.model(x, training=training)

        return self._logits(call_model)


@contextlib.contextmanager
def _restored(variables: list[Any]) -> Iterator[None]:
    values = [np.array(ops.convert_to_numpy(variable)) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _trainer(structure: Structure) -> keras.Model:
    own = getattr(structure.model, "optimizer", None)
    optimizer = keras.optimizers.Adam() if own is None else type(own).from_config(own.get_config())
    binary = structure.num_outputs == 1
    loss = keras.losses.BinaryCrossentropy if binary else keras.losses.SparseCategoricalCrossentropy
    trainer = _Logits(structure)
    trainer.compile(optimizer, loss(from_logits=True))
    trainer.optimizer.build(trainer.trainable_variables)
    return trainer


def _stacks(source: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """Stack runs of equal batches, up to a size that bounds the memory."""
    for (count, size), run in itertools.groupby(source, lambda b: (len(b[1]), example_size(b[0]))):
        while chunk := list(itertools.islice(run, MAX_STACK_VALUES // (count * size) + 1)):  # noqa: B031
            inputs, targets = zip(*chunk, strict=True)
            yield as_tensors(keras.tree.map_structure(lambda *a: np.stack(a), *inputs)), targets


def training_curves(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    validation_data: Any,
    priors: Priors = "gabor",
    num_runs: int = 5,
    num_steps: int = 1000,
    num_points: int = 20,
    batch_size: int = 64,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Curves:
    """Train from `initialize(model, x, y, priors=priors)` several times, and return the accuracy.

    It trains on cross-entropy, with a fresh copy of a compiled model's optimizer, or else Adam at
    1e-3. For one seed, every prior sees the same batches.

    Args:
        validation_data: A pair `(x, y)`, or a data set.
        num_steps: The number of updates in a run.
        num_points: How many times to measure, besides before the first update.
        batch_size: For arrays. A data set keeps its own batches, and is repeated as needed.
    """
    for name, value in {
        "num_runs": num_runs,
        "num_steps": num_steps,
        "num_points": num_points,
    }.items():
        check_count(name, value)
    held_out = validation_data if isinstance(validation_data, tuple | list) else (validation_data,)
    structure, inputs, targets = read_examples(model, *held_out[:2])
    if targets is None:
        raise invalid("validation_data", "inputs with labels", "no labels")
    if isinstance(x, Iterator):
        raise invalid("x", "arrays, or a data set that can be read more than once", x)
    num_classes = max(structure.num_outputs, 2)
    test = Sample(inputs, read_labels(targets, num_classes)[0])
    trainer = _trainer(structure)
    train = training_loop(trainer)

    @compiled
    def predict(values: list[Tensor], x: Any) -> Tensor:
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            return decide(trainer(x))

    def accuracy() -> float:
        values = [ops.convert_to_tensor(variable) for variable in model.variables]
        size = inference_batch_size(structure)
        parts = (test[start : start + size].x for start in range(0, len(test), size))
        predicted = [ops.convert_to_numpy(predict(values, as_tensors(part))) for part in parts]
        return float(np.mean(np.concatenate(predicted) == test.labels))

    steps = np.unique(np.ceil(np.linspace(0, num_steps, num_points + 1)).astype(int))

    def measurements() -> Iterator[float]:
        for random in np.random.default_rng(make_generator(seed).integers(2**63)).spawn(num_runs):
            start, order = random.spawn(2)
            with _restored([*model.variables, *trainer.optimizer.variables]):
                initialize(model, x, y, priors=priors, seed=start)
                source = shuffled_batches(model, x, y, batch_size, order)
                for count in np.diff(steps, prepend=0):
                    for inputs, targets in _stacks(itertools.islice(source, count)):
                        labels = read_labels(np.concatenate(targets), num_classes)[0]
                        train(inputs, ops.array(labels.reshape(len(targets), -1, 1), "int32"))
                    yield accuracy()

    # Closed at once on an interrupt, so that the weights are back before it is seen.
    with contextlib.closing(measurements()) as stream:  # type: ignore[type-var]
        values = list(progress(stream, num_runs * len(steps), "point", verbose))
    return Curves(np.reshape(values, (num_runs, len(steps))), steps)
