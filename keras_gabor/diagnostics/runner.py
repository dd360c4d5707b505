"""The one runner of experiments: a copy of a model, which Keras trains from start after start."""

import contextlib
import importlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.layers import RNN

from keras_gabor.backend import Tensor, as_tensors, tensor_of, to_numpy
from keras_gabor.diagnostics.copies import has_own_step, trainable_copy
from keras_gabor.inputs.batches import Batch, concatenate
from keras_gabor.inputs.examples import Examples
from keras_gabor.internals import loss_arguments
from keras_gabor.likelihoods.likelihood import find_likelihood
from keras_gabor.likelihoods.losses import DefaultLoss
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.likelihoods.scores import Scores
from keras_gabor.network.hooks import replaced
from keras_gabor.network.optimizers import unused_optimizer_state
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights, compiled_for
from keras_gabor.start.draft import Draft
from keras_gabor.start.penalties import recentred

MAX_CHUNK_VALUES = 2**22  # The batches of one `fit` are in memory together.
MAX_RESIDENT_VALUES = 2**20  # Examples up to this size stay on the device between scorings.
ALL_STEPS = 2**30


def _chunks(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """Group batches of one shape. From a generator, TensorFlow would take no second shape."""
    for (count, _), equals in itertools.groupby(batches, lambda batch: (len(batch), batch.shapes)):
        while first := next(equals, None):  # noqa: B031
            room = MAX_CHUNK_VALUES // (count * first.example_size)
            yield [first, *itertools.islice(equals, room)]  # noqa: B031


def _fit(model: keras.Model, rows: Batch, num_steps: int) -> None:
    """Cut the rows into equal batches, and take a step on each."""
    stack = rows.map(lambda array: array.reshape(num_steps, -1, *array.shape[1:]))

    def arguments(batch: Batch) -> tuple[Any, ...]:
        return as_tensors(keras.utils.pack_x_y_sample_weight(*batch.parts))

    # PyTorch has no `steps_per_execution`, and in JAX's loop a CPU convolves far more slowly.
    data = (arguments(stack[step]) for step in range(num_steps))
    if keras.backend.backend() == "tensorflow":
        # Keras's loop over several steps fails where batch norm has several replicas.
        is_replicated = model.distribute_strategy.num_replicas_in_sync > 1
        model.steps_per_execution = 1 if is_replicated else ALL_STEPS
        tf_data = importlib.import_module("tensorflow").data
        options = tf_data.Options()  # Tuning so short a pipeline costs more than it saves.
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        slices = tf_data.Dataset.from_tensor_slices(tree.lists_to_tuples(arguments(stack)))
        data = slices.with_options(options)
    # The run goes on after this `fit`, which would end by taking the weights' moving averages.
    with replaced(model.optimizer, "finalize_variable_values", lambda variables: None):
        # Not a subclass's `fit`, since the batches have been through any preprocessor.
        keras.Model.fit(model, data, shuffle=False, verbose=0)


def train(
    model: keras.Model, batches: Iterable[Batch], prepare: Callable[[Batch], Batch] | None = None
) -> list[float]:
    """Take a step of `fit` on each batch in turn. Return some measures of a step's seconds.

    Args:
        prepare: Changes the rows of many batches at once, which is quicker than one at a time.
    """
    seconds = []
    for chunk in _chunks(batches):
        began, rows = time.perf_counter(), concatenate(chunk)
        _fit(model, prepare(rows) if prepare else rows, len(chunk))
        seconds.append((time.perf_counter() - began) / len(chunk))
    return seconds


class Runner:
    """Trains one copy of a model from any start, and scores it along the way.

    Attributes:
        copy: It is compiled like the model, with an optimizer of its own.
        likelihoods: Those of the outputs that are scored.
        step_seconds: Measures of a step's time, from all runs so far.
    """

    def __init__(self, structure: Structure, first: Batch) -> None:
        self.structure, model = structure, structure.model
        objective = Objective.of(structure)
        found = (find_likelihood(objective, output, first) for output in structure.outputs)
        self.likelihoods = [each.through_link() for each in found if each is not None]
        if not self.likelihoods:
            raise ValueError("No output has class labels or values as targets, to be scored on.")
        loss, loss_weights = loss_arguments(model)
        self._has_own_loss = loss is not None or (model.compiled and has_own_step(model))
        if not self._has_own_loss:
            loss = self._per_output(map(DefaultLoss, self.likelihoods), None)
        self.copy = trainable_copy(structure, loss, loss_weights)
        self._unused_state = unused_optimizer_state(self.copy)
        self.step_seconds: list[float] = []
        layers = structure.layers.values()
        states = [layer.states for layer in layers if isinstance(layer, RNN) and layer.stateful]
        self._state_rows = {state.shape[0] for state in tree.flatten(states)}
        self._predict = compiled_for(model.variables, self._logits_and_masks)

    def _per_output(self, values: Iterable[object], unscored: object) -> Any:
        """Nest a value for each likelihood as the model nests its outputs."""
        by_index = {each.index: value for each, value in zip(self.likelihoods, values, strict=True)}
        flat = [by_index.get(output.index, unscored) for output in self.structure.outputs]
        return tree.pack_sequence_as(self.structure.trace.prediction, flat)

    def _checked_size(self, batch: Batch) -> Batch:
        if self._state_rows - {len(batch)}:
            raise ValueError(
                f"The model is stateful, so it trains on batches of {min(self._state_rows)} "
                f"examples. Received: {len(batch)}. Set `batch_size`, or drop any remainder."
            )
        return batch

    def _as_trained(self, batch: Batch) -> Batch:
        """Check a batch's targets, and return it as the copy's loss takes it."""
        targets, weights = zip(*(each.read(batch) for each in self.likelihoods), strict=True)
        if self._has_own_loss:
            return batch
        unused = np.zeros(len(batch), "float32")
        return Batch(batch.x, self._per_output(targets, unused), self._per_output(weights, unused))

    def _logits_and_masks(self, weights: Weights, x: Any) -> tuple[list[Tensor], list[Tensor]]:
        logits, result = self.structure.logits(x, weights)
        return logits, result.masks

    def scorer(self, examples: Examples) -> Callable[[], float]:
        """Return a function that scores the copy, as it then is, on these examples."""

        def load() -> Iterator[tuple[Batch, Any]]:
            for _, batch in examples.batches(self.structure.batch_size):
                yield batch, as_tensors(batch.x)

        is_small = len(examples) * examples.read([0]).example_size <= MAX_RESIDENT_VALUES
        resident = list(load()) if is_small else None
        return lambda: self._score(resident or load())

    def _score(self, batches: Iterable[tuple[Batch, Any]]) -> float:
        """Return the copy's accuracy or R², as a mean over its outputs."""
        values = map(tensor_of, self.copy.variables)
        weights = Weights(zip(self.structure.model.variables, values, strict=True))
        totals = [(each, Scores(each.family)) for each in self.likelihoods]
        for batch, inputs in batches:
            logits, masks = tree.map_structure(to_numpy, self._predict(weights, inputs))
            for each, scores in totals:
                targets, counts = each.read(batch, masks[each.index])
                with np.errstate(all="ignore"):  # A run may diverge.
                    scores.add(each.family.mean(logits[each.index]), each.dense(targets), counts)
        found = [s.r_squared if each.is_regression else s.accuracy for each, s in totals]
        return float(np.mean(found))

    @contextlib.contextmanager
    def _started(self, draft: Draft) -> Iterator[None]:
        """Give the copy a start. Where it shares the model's layers, take that back afterwards."""
        originals, variables = self.structure.model.variables, self.copy.variables
        copy_of = dict(zip(map(id, originals), variables, strict=True))
        values = self._unused_state.updated(variables, [draft.weights[each] for each in originals])
        with contextlib.ExitStack() as undo:
            for variable, value in values:
                if variables[0] is originals[0]:
                    undo.callback(variable.assign, tensor_of(variable))
                variable.assign(ops.copy(value))  # JAX's `fit` consumes its buffers.
            # As `initialize` does, replace the penalties that hold the labels of an earlier fit.
            for penalty in (each for pair in draft.priors.items() for each in recentred(*pair)):
                variable = copy_of[id(penalty.weight)]
                undo.callback(setattr, self.copy, "train_function", None)
                undo.callback(setattr, variable, "regularizer", variable.regularizer)
                variable.regularizer, self.copy.train_function = penalty.regularizer, None
            yield

    def run[Result](
        self,
        start: Draft,
        batches: Iterator[Batch],
        marks: Sequence[int] | np.ndarray,
        measure: Callable[[], Result],
    ) -> Iterator[Result]:
        """Train from `start`, and yield `measure()` after each number of steps in `marks`."""
        with self._started(start):
            for count in np.diff(marks, prepend=0).tolist():
                ahead = map(self._checked_size, itertools.islice(batches, count))
                self.step_seconds += train(self.copy, ahead, self._as_trained)
                yield measure()
