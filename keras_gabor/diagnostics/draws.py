"""Running many draws from a prior through one compiled forward pass."""

import collections
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, as_tensors
from keras_gabor.checks import check_count
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.examples import Examples, read_first
from keras_gabor.inputs.labels import read_labels
from keras_gabor.network.flow import MAX_BATCH_SIZE, MIN_BATCH_SIZE
from keras_gabor.network.forward import Pass
from keras_gabor.network.slots import check_model
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights, compiled_for
from keras_gabor.priors.kernels import sample_kernel
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.drafting import choose_priors
from keras_gabor.start.plan import Priors

MAX_STREAM_EXAMPLES = 10_000
MAX_STREAM_VALUES = 2**27
MAX_BATCH_ACTIVATIONS = 2**25
MAX_CALL_SIZE = 500
SMALL_NETWORK = 2**14  # Activations for each example.
MAX_RESIDENT_VALUES = 2**23  # Inputs up to this size stay on the device.

type Measure = Callable[[list[Tensor], Pass], Tensor]  # It is traced, and gets `Structure.logits`.
type Measurements = list[tuple[np.ndarray, np.ndarray]]


def read_examples(data: Data) -> Examples:
    """Return all of some arrays, or the start of a stream."""
    limit = min(MAX_STREAM_EXAMPLES, MAX_STREAM_VALUES // data.first().example_size + 1)
    return read_first(data, limit if data.is_stream else sys.maxsize)


class Draws:
    """A model, some inputs, and the priors to draw its weights from."""

    def __init__(self, model: keras.Model, x: object, y: object, priors: Priors) -> None:
        check_model(model)
        data = Data(model, x, y)
        self.first = data.first()
        self.structure = Structure(model, self.first.x)
        self.outputs = self.structure.outputs  # Found by running the model, so not in a trace.
        self.sample = read_examples(data)
        self._draft = choose_priors(self.structure, priors, np.random.default_rng(0))
        self.priors = self._draft.priors
        if not self.priors:
            raise ValueError("No trainable Dense or convolution kernel was chosen to take a prior.")

    def classes(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels that occur, and each example's index among them."""
        if self.first.y is None:
            raise ValueError("This diagnostic needs labels. Pass `y`, or a data set that has them.")
        labels = np.empty(len(self.sample), "int64")
        for rows, batch in self.sample.batches(self.structure.batch_size):
            labels[rows] = read_labels(batch.y)[0]
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"Expected two or more classes. Received only the label {classes[0]}.")
        return classes, indices

    def _groups(self) -> list[list[np.ndarray]]:
        """The rows of each batch, grouped by the compiled call that takes them."""
        count, activations = len(self.sample), self.structure.activation_size
        size = int(np.clip(MAX_BATCH_ACTIVATIONS // activations, MIN_BATCH_SIZE, MAX_CALL_SIZE))
        norms = self.structure.batch_norms
        # Batch norm must not see a batch of one class.
        order = np.random.default_rng(0).permutation(count) if norms else np.arange(count)
        calls = [np.sort(order[rows]) for rows in self.sample[order].split(size)]
        if norms or activations > SMALL_NETWORK:
            return [[rows] for rows in calls]
        # A small network runs faster on batches that fit the cache, several to a call.
        return [np.array_split(rows, math.ceil(len(rows) / MAX_BATCH_SIZE)) for rows in calls]

    def _draw(self, random: np.random.Generator) -> np.ndarray:
        """Return one draw of every kernel as one vector, which reaches the device in one copy."""
        kernels = []
        for slot, prior in self.priors.items():
            kernel = sample_kernel(prior, tuple(slot.kernel.shape), slot.layout, random)
            kernels.append(self._draft.constrained(slot.kernel, kernel).ravel())
        return np.concatenate(kernels)

    def _compiled(
        self, measure: Measure, watch: Collection[keras.Layer]
    ) -> Callable[[Tensor, list[Any]], list[Tensor]]:
        """Return a function from a draw and some batches to each batch's measurement."""
        structure, kernels = self.structure, [slot.kernel for slot in self.priors]
        options = {"batch_norms": structure.batch_norms, "watch": watch}
        drawn = set(map(id, kernels))
        fixed = [variable for variable in structure.model.weights if id(variable) not in drawn]
        ends = np.cumsum([math.prod(kernel.shape) for kernel in kernels]).tolist()

        def function(weights: Weights, draw: Tensor, inputs: list[Any]) -> list[Tensor]:
            for kernel, end in zip(kernels, ends, strict=True):
                values = draw[end - math.prod(kernel.shape) : end]
                weights[kernel] = ops.cast(ops.reshape(values, kernel.shape), kernel.dtype)
            return [measure(*structure.logits(x, weights, **options)) for x in inputs]

        others = Weights((variable, self._draft.weights[variable]) for variable in fixed)
        return functools.partial(compiled_for(fixed, function), others)

    def run(
        self,
        measure: Measure,
        num_draws: int,
        seed: Seed,
        verbose: bool | None,
        watch: Collection[keras.Layer] = (),
    ) -> Iterator[Measurements]:
        """For each draw, yield every batch's rows and measurement."""
        check_count("num_draws", num_draws)
        function = self._compiled(measure, watch)

        def load(group: list[np.ndarray]) -> list[Any]:
            return [as_tensors(self.sample.read(rows).x) for rows in group]

        groups = self._groups()
        batch_rows = [rows for group in groups for rows in group]
        is_small = len(self.sample) * self.first.example_size <= MAX_RESIDENT_VALUES
        resident = list(map(load, groups)) if is_small else None

        def one_draw(random: np.random.Generator) -> Measurements:
            draw = ops.convert_to_tensor(self._draw(random))
            calls = (function(draw, inputs) for inputs in resident or map(load, groups))
            results = (ops.convert_to_numpy(result) for call in calls for result in call)
            return list(zip(batch_rows, results, strict=True))

        def all_draws() -> Iterator[Measurements]:
            random = np.random.default_rng(make_generator(seed).integers(2**63))
            yield one_draw(random.spawn(1)[0])  # Tracing patches the layers, so it runs alone.
            # One thread draws while the other computes. PyTorch has no trace to share.
            num_threads = 1 if keras.backend.backend() == "torch" else 2
            pending: collections.deque[Future[Measurements]] = collections.deque()
            with ThreadPoolExecutor(num_threads) as pool:
                for _ in range(num_draws - 1):
                    pending.append(pool.submit(one_draw, random.spawn(1)[0]))
                    if len(pending) > num_threads:
                        yield pending.popleft().result()
                yield from (future.result() for future in pending)

        return progress(all_draws(), num_draws, "draw", verbose)

    def per_example(
        self,
        select: Callable[[Tensor], Tensor],
        num_draws: int,
        seed: Seed,
        verbose: bool | None,
    ) -> Iterator[np.ndarray]:
        """For each draw, yield the number that `select` takes from each example's logits."""
        width = self.structure.num_outputs

        def measure(outputs: list[Tensor], result: Pass) -> Tensor:
            logits = ops.reshape(outputs[0], (-1, width))
            return ops.cast(select(logits), "float32") + 0 * ops.sum(logits)  # Passes a NaN on.

        for results in self.run(measure, num_draws, seed, verbose):
            values = np.empty(len(self.sample), "float32")
            for rows, result in results:
                values[rows] = result
            if not np.isfinite(values).all():
                raise ValueError(
                    "The model's outputs overflow under this prior. `activation_scales` names "
                    "the layer where that starts."
                )
            yield values
