"""Reading a bounded sample from arrays or from a stream of batches."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_gabor.checks import check_count
from keras_gabor.priors.labels import read_labels

# A stream that has offered nothing new for this many examples is given up.
PATIENCE = 200_000
MAX_WHOLE_EXAMPLES = 500_000
MAX_WHOLE_VALUES = 2**29


@dataclasses.dataclass(frozen=True)
class Sample:
    """Inputs as the model takes them, their class indices, and each class's count in the source."""

    x: Any
    labels: np.ndarray | None = None
    counts: np.ndarray | None = None

    def __len__(self) -> int:
        return length(self.x)

    def __getitem__(self, rows: Any) -> "Sample":
        labels = None if self.labels is None else self.labels[rows]
        return Sample(take(self.x, rows), labels, self.counts)

    def in_turn(self, quota: int = PATIENCE) -> "Sample":
        """Keep `quota` of each class, with the classes in turn: any leading part is balanced."""
        assert self.labels is not None
        places = _places(self.labels)
        order = np.lexsort((self.labels, places))
        return self[order[places[order] < quota]]


def length(x: Any) -> int:
    return len(tree.flatten(x)[0])


def example_size(x: Any) -> int:
    return sum(math.prod(array.shape[1:]) for array in tree.flatten(x))


def take(x: Any, rows: Any) -> Any:
    return tree.map_structure(lambda array: np.asarray(array[rows]), x)


def concatenate(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tree.map_structure(lambda *a: np.concatenate(a), *parts)


def as_tensors(x: Any) -> Any:
    def convert(array: np.ndarray) -> Any:
        # Floats, as in `fit`, so that a model's own arithmetic on raw pixels cannot wrap.
        floats = array.dtype.kind in "fb" or array.dtype in ("uint8", "uint16")
        return keras.ops.convert_to_tensor(
            np.array(array, keras.config.floatx() if floats else None)
        )

    return tree.map_structure(convert, x)


def is_stream(x: Any) -> bool:
    arrays = isinstance(x, list | tuple | dict | str) or hasattr(x, "shape")
    return isinstance(x, Iterable) and not arrays


def _as_array(value: Any) -> Any:
    if keras.ops.is_tensor(value):
        return keras.ops.convert_to_numpy(value)
    return value if hasattr(value, "chunks") else np.asarray(value)  # HDF5 and Zarr stay on disk.


def _as_batch(x: Any, y: Any, num_inputs: int) -> tuple[Any, Any]:
    nested = isinstance(x, dict) or (isinstance(x, list | tuple) and 1 < num_inputs == len(x))
    x = tree.map_structure(_as_array, x) if nested else _as_array(x)
    y = None if y is None else _as_array(y)
    for array in tree.flatten(x):
        if array.dtype.kind not in "biuf" or not array.shape or not len(array):
            raise ValueError(
                "Expected `x` to be a numeric array of examples, or a data set of batches. "
                f"Received: dtype={array.dtype}, shape={array.shape}"
            )
        if y is not None and not y.shape:
            raise ValueError("Expected a label for each example. Call `.batch(...)` on a data set.")
        if y is not None and len(y) != len(array):
            raise ValueError(
                f"The lengths of `x` and `y` differ: {len(array)} examples and {len(y)} labels."
            )
    if not any(type(array) is not np.ndarray for array in tree.flatten(x)):
        check_finite(x)
    return x, y


def check_finite(x: Any) -> None:
    for array in tree.flatten(x):
        # The extremes show a NaN without a second array.
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            raise ValueError("The inputs `x` hold NaN or infinity.")


def batches(model: Any, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    """Yield checked `(inputs, targets or None)`. Arrays come as one batch."""
    num_inputs = len(getattr(model, "inputs", None) or [None])
    if x is None:
        raise ValueError("Expected the inputs `x`. Received: x=None")
    if not is_stream(x):
        yield _as_batch(x, y, num_inputs)
        return
    if y is not None:
        raise ValueError("A data set yields its own labels, so leave `y` out.")
    empty = True
    for item in x:
        # A PyTorch loader yields its pairs as lists.
        item = tuple(item) if isinstance(item, list) and len(item) > num_inputs else item
        inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(item)
        yield _as_batch(inputs, targets, num_inputs)
        empty = False
    if empty:
        raise ValueError("The data set is empty.")


def shuffled_batches(
    model: Any, x: Any, y: Any, batch_size: int, random: np.random.Generator
) -> Iterator[tuple[Any, Any]]:
    """Yield labelled training batches without end. A stream keeps its own batches and order."""
    size = check_count("batch_size", batch_size)
    for inputs, targets in (batch for _ in itertools.count() for batch in batches(model, x, y)):
        if targets is None:
            raise ValueError("Training needs labels. Pass `y`, or a data set that yields them.")
        if is_stream(x):
            yield inputs, targets
            continue
        count = length(inputs)
        while True:  # Whole batches only, so that one trace serves all.
            order = random.permutation(count)
            for start in range(0, max(count - size, 0) + 1, size):
                rows = np.sort(order[start : start + size])
                yield take(inputs, rows), targets[rows]


def peek(source: Iterator[tuple[Any, Any]]) -> tuple[Any, Any, Iterator[tuple[Any, Any]]]:
    """Return one example's inputs, the first targets, and the source as it was."""
    first = next(source)
    return as_tensors(take(first[0], slice(1))), first[1], itertools.chain([first], source)


def read_first(source: Iterator[tuple[Any, Any]], limit: int) -> tuple[Any, Any]:
    """Return the first `limit` inputs and targets."""
    inputs, targets = [], []
    for x, y in source:
        inputs.append(take(x, slice(limit)))
        targets.append(None if y is None else y[:limit])
        limit -= length(x)
        if limit <= 0:
            break
    x = concatenate(inputs)
    check_finite(x)
    return x, None if targets[0] is None else concatenate(targets)


def read_all(source: Iterator[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Return every input and target, or refuse a source that is too large or has no end."""
    example, _, source = peek(source)
    limit = min(MAX_WHOLE_EXAMPLES, MAX_WHOLE_VALUES // example_size(example))
    x, y = read_first(source, limit + 1)
    if length(x) > limit:
        raise ValueError(
            f"This call holds all the data in memory, and is limited to {limit:,} such examples. "
            "Pass fewer, or drop the `repeat()` of an endless data set."
        )
    return x, y


def _places(labels: np.ndarray) -> np.ndarray:
    """How many examples of its own class come before each example."""
    order = np.argsort(labels, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return places


def read_classes(
    source: Iterator[tuple[Any, Any]], num_classes: int | None, budget: int, per_class: range
) -> Sample:
    """Return the first examples of each class: equal shares of `budget`, within `per_class`.

    The result is the same for arrays and streams, sorted by class or not.
    """
    counts = np.zeros(num_classes or 2, "int64")
    inputs, kept, idle, newest = [], [], 0, 0
    for x, y in source:
        labels, size = read_labels(y, num_classes)
        counts = np.pad(counts, (0, max(size - len(counts), 0)))
        quota = int(np.clip(budget // len(counts), per_class.start, per_class.stop))
        places = counts[labels] + _places(labels)
        rows = np.flatnonzero(places < quota)
        newest = labels[places == 0][-1] if np.any(places == 0) else newest
        counts += np.bincount(labels, minlength=len(counts))
        if len(rows):
            inputs.append(take(x, rows))
            kept.append(labels[rows])
        idle = 0 if len(rows) else idle + len(labels)
        enough = counts.min() >= (quota if counts.sum() < 10 * budget else 1)
        # Within a run of one class the data may be sorted, and that class not fully counted.
        if (enough and labels[-1] != newest) or idle > PATIENCE:
            break
    sample = Sample(concatenate(inputs), np.concatenate(kept), counts).in_turn(quota)
    check_finite(sample.x)
    return sample
