"""The one reader of data: arrays or a data set, as checked batches."""

import copy
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import is_float
from keras_gabor.checks import check_number, invalid
from keras_gabor.internals import train_validation_split

MAX_PARTS = 32  # A longer list of arrays is a list of examples, not of a model's inputs.
MAX_FIRST_VALUES = 2**19


@dataclasses.dataclass(frozen=True)
class Batch:
    """Inputs, targets and sample weights. Each is an array, a list or dict of them, or None."""

    x: Any
    y: Any = None
    weight: Any = None

    def __len__(self) -> int:
        return tree.flatten(self.x)[0].shape[0]

    def __getitem__(self, rows: Any) -> "Batch":
        """Return a copy of some rows, which a generator that refills its buffer cannot alter."""
        return self.map(lambda array: _take(array, rows))

    def map(self, function: Any, *others: "Batch") -> "Batch":
        """Apply `function` to each array, along with the matching ones of `others`."""

        def apply(*arrays: Any) -> Any:
            return None if arrays[0] is None else function(*arrays)

        return Batch(*tree.map_structure(apply, *(batch.parts for batch in (self, *others))))

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.x, self.y, self.weight

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of one example in each array."""
        return tuple(array.shape[1:] for array in tree.flatten(self.parts) if array is not None)

    @property
    def example_size(self) -> int:
        return sum(map(math.prod, self.shapes))


def _take(array: Any, rows: Any) -> np.ndarray:
    if hasattr(array, "chunks") and not isinstance(rows, slice):  # HDF5 reads only in order.
        distinct, places = np.unique(rows, return_inverse=True)
        return np.asarray(array[distinct])[places]
    part = array[rows]
    if hasattr(part, "toarray"):
        return part.toarray()
    return np.array(part) if isinstance(rows, slice) else np.asarray(part)


def concatenate(batches: list[Batch]) -> Batch:
    return batches[0].map(lambda *arrays: np.concatenate(arrays), *batches[1:])


def check_finite(arrays: Any, name: str = "inputs `x`") -> None:
    for array in tree.flatten(arrays):
        if array is None or not is_float(array):
            continue
        # The extremes show a NaN without a second array.
        if not (math.isfinite(array.min()) and math.isfinite(array.max())):
            raise ValueError(f"The {name} hold NaN or infinity.")


def _as_array(value: Any) -> Any:
    if value is None or hasattr(value, "chunks"):  # HDF5 and Zarr stay on disk.
        return value
    if hasattr(value, "tocsr"):  # A sparse matrix is made dense a few rows at a time.
        return value.tocsr()
    return np.asarray(ops.convert_to_numpy(value) if ops.is_tensor(value) else value)


def _as_arrays(value: Any, is_nested: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_arrays(item, _holds_arrays(item)) for key, item in value.items()}
    if is_nested:
        parts = [_as_arrays(item, _holds_arrays(item)) for item in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    return _as_array(value)


def _holds_arrays(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_PARTS:
        return False
    return all(v is None or isinstance(v, Mapping) or len(getattr(v, "shape", ())) for v in value)


def _example_weights(y: Any, class_weight: Mapping[int, float]) -> np.ndarray:
    if y is None or tree.is_nested(y):
        raise ValueError("`class_weight` needs the labels of one output. Use `sample_weight`.")
    labels = np.asarray(y)
    if labels.ndim > 1:  # As in `fit`, the last axis holds one index or else a one-hot row.
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    weights = np.ones(labels.shape, "float32")
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = check_number("class_weight", weight, 0)
    return weights


def scale_rows(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply two arrays of weights, of which one may have fewer trailing axes."""
    return (weights.T * factors.T).T


def is_stream(x: object) -> bool:
    """Whether `x` is a data set of batches, and not arrays."""
    is_array = isinstance(x, list | tuple | Mapping | str) or hasattr(x, "shape")
    return isinstance(x, Iterable | keras.utils.PyDataset) and not is_array


class Data:
    """Arrays or a data set, in any form that `fit` takes. Iterating gives one epoch of batches.

    Arrays come as one batch. `model` says how many inputs there are, and how to prepare them.
    Reading a generator to its end gives a warning, unless the call `may_use_up` its data.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        *,
        may_use_up: bool = False,
    ) -> None:
        if x is None:
            raise ValueError("Expected the inputs `x`. Received: x=None")
        if not isinstance(class_weight, Mapping | None):
            raise invalid("class_weight", "a dict from class index to weight", class_weight)
        self.model, self.source, self._class_weight = model, x, class_weight
        self._may_use_up = may_use_up
        self._inputs = getattr(model, "inputs", None) or []
        self._preprocess = getattr(model, "preprocess_samples", None)
        self.is_stream = is_stream(x)
        if self.is_stream and not (y is None and sample_weight is None):
            raise ValueError(
                "A data set yields its own targets and weights, so leave out `y` and "
                "`sample_weight`."
            )
        self._arrays: Batch | None = None
        if not self.is_stream:
            self._given = self._checked(x, y, sample_weight)
            self._arrays = self.with_class_weights(self._given)
        self._first: Batch | None = None
        self._begun: Iterator[Batch] | None = None

    @property
    def num_batches(self) -> int | None:
        """None if the data set has no end, or does not say."""
        if not self.is_stream:
            return 1
        if isinstance(self.source, keras.utils.PyDataset):
            return self.source.num_batches
        if hasattr(self.source, "cardinality"):
            count = int(self.source.cardinality())
            return count if count >= 0 else None
        dataset = getattr(self.source, "dataset", self.source)  # That of a PyTorch loader.
        return len(self.source) if isinstance(dataset, Sized) else None

    def split(self, validation_split: float) -> tuple["Data", "Data | None"]:
        """Return the rows that `fit` trains on, and the last ones, which it holds out."""
        if not check_number("validation_split", validation_split, 0, 1):
            return self, None
        if self._arrays is None:
            raise ValueError("`validation_split` needs arrays, as in `fit`. Received a data set.")
        rows, _ = train_validation_split(np.arange(len(self._arrays)), validation_split)
        training, validation = copy.copy(self), copy.copy(self)
        for part in (training, validation):
            part._first = part._begun = None
        training._arrays = self._arrays.map(lambda array: array[: len(rows)])
        # Class weights are for training alone.
        validation._arrays = self._given.map(lambda array: array[len(rows) :])
        return training, validation

    def first(self) -> Batch:
        """Return the first few examples, as the model takes them. Iterating still yields them."""
        if self._first is None:
            batches = iter(self)
            batch = next(batches)
            self._begun = itertools.chain([batch], batches)
            self._first = self.prepare(batch[: MAX_FIRST_VALUES // batch.example_size + 1])
        return self._first

    def prepare(self, batch: Batch) -> Batch:
        """Check some examples, and apply the preprocessor of a KerasHub task as its `fit` would."""
        check_finite(batch.x)
        if self._preprocess is None:
            return batch
        prepared = self._preprocess(batch.x, y=batch.y, sample_weight=batch.weight)
        return Batch(*keras.utils.unpack_x_y_sample_weight(prepared)).map(_as_array)

    def __iter__(self) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun or self.epoch()

    def epoch(self, random: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield each batch. Given `random`, a `PyDataset`'s come in random order, as in `fit`."""
        if self._arrays is not None:
            yield self._arrays
            return
        count = 0
        for item in self._items(random):
            # A PyTorch loader yields its pairs as lists.
            if isinstance(item, list) and len(item) > max(len(self._inputs), 1):
                item = tuple(item)
            batch = self._checked(*keras.utils.unpack_x_y_sample_weight(item))
            count += len(batch)
            yield self.with_class_weights(batch)
        if not count:
            raise ValueError("The data set is empty. A generator can be read only once.")
        if inspect.isgenerator(self.source) and not self._may_use_up:
            warnings.warn(
                f"This call read all {count:,} examples of a generator, so it is now empty. Make "
                "a new one for `fit`, or pass data that can be read again.",
                stacklevel=2,
            )

    def _items(self, random: np.random.Generator | None) -> Iterator[Any]:
        if not isinstance(self.source, keras.utils.PyDataset):
            # Not `yield from`, which would close the user's generator if we stop early.
            for item in self.source:  # noqa: UP028
                yield item
            return
        count = self.num_batches
        indices: Iterable[int] = itertools.count() if count is None else range(count)
        if random is not None and count is not None:
            indices = random.permutation(count).tolist()
        self.source.on_epoch_begin()
        try:
            yield from (self.source[index] for index in indices)
        finally:
            self.source.on_epoch_end()

    def _checked(self, x: Any, y: Any, weight: Any) -> Batch:
        is_nested = _holds_arrays(x)
        if is_nested and len(self._inputs) == 1 and not isinstance(x[0], Mapping):
            is_nested = len(x[0].shape) >= len(self._inputs[0].shape) and len(x) == 1
        x = _as_arrays(x, is_nested)
        # A model that does not declare its inputs may take anything.
        types = [part.dtype for part in self._inputs]
        takes_text = self._preprocess or not types or "string" in types
        for array in tree.flatten(x):
            is_numeric = array.dtype.kind in "biu" or is_float(array)
            if not (is_numeric or takes_text) or not array.shape or not array.shape[0]:
                raise ValueError(
                    "Expected `x` to be a numeric array of examples, or a data set of batches. "
                    f"Received: dtype={array.dtype}, shape={array.shape}"
                )
        count = len(Batch(x))

        def per_output(value: Any) -> Any:
            lengths = {len(v) for v in value if v is not None} if _holds_arrays(value) else None
            return _as_arrays(value, lengths == {count})

        y, weight = per_output(y), per_output(weight)
        for name, arrays in {"x": x, "y": y, "sample_weight": weight}.items():
            _check_lengths(name, arrays, count)
        check_finite(weight, "sample weights")
        if any(array is not None and array.min() < 0 for array in tree.flatten(weight)):
            raise ValueError("The sample weights must not be negative.")
        return Batch(x, y, weight)

    def with_class_weights(self, batch: Batch) -> Batch:
        if not self._class_weight:
            return batch
        by_class = _example_weights(batch.y, self._class_weight)
        weight = by_class if batch.weight is None else scale_rows(batch.weight, by_class)
        return Batch(batch.x, batch.y, weight)


def _check_lengths(name: str, arrays: Any, count: int) -> None:
    for array in tree.flatten(arrays):
        if array is None:
            continue
        if not array.shape:
            raise ValueError("Expected a label for each example. Call `.batch(...)` on a data set.")
        if array.shape[0] != count:
            noun = {"x": "rows in another input", "y": "labels"}.get(name, "weights")
            raise ValueError(
                f"The lengths of `x` and `{name}` differ: {count} examples and "
                f"{array.shape[0]} {noun}."
            )
