"""Reading data a batch at a time, and as many times as inference needs."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_gabor.checks import invalid
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import Spool

# Data that does not state its length may have no end, so reading stops at these.
MAX_UNCOUNTED_EXAMPLES = 5_000_000
MAX_UNCOUNTED_BYTES = 2**34

INFINITE_CARDINALITY = -1  # Of `tf.data`.
ENDLESS = (
    "The data set seems to have no end, and inference counts each example once. Drop its "
    "`repeat()`, `take` one epoch, or state its length with `assert_cardinality` or a `PyDataset`."
)


def _one_epoch(data: Data) -> Iterator[Batch]:
    source = data.source
    if hasattr(source, "cardinality") and int(source.cardinality()) == INFINITE_CARDINALITY:
        raise ValueError(ENDLESS)
    is_counted, count = data.num_batches is not None, 0
    for batch in data:
        count += len(batch)
        if not is_counted and count > MAX_UNCOUNTED_EXAMPLES:
            raise ValueError(ENDLESS)
        yield batch


def _cut(data: Data, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    for batch in batches:
        for start in range(0, len(batch), size):
            yield data.prepare(batch[start : start + size])


def read_once(data: Data, size: int) -> Iterator[Batch]:
    """Yield every example in order, as the model takes it, in batches of up to `size`."""
    return _cut(data, _one_epoch(data), size)


class Epochs:
    """Labelled data that can be read again. A generator is recorded, on disk if it is large."""

    def __init__(self, model: Any, *parts: Any) -> None:
        """`parts` are `x`, `y`, `sample_weight` and `class_weight`."""
        self.data = Data(model, *parts, may_use_up=True)
        self.first = self.data.first()
        if self.first.y is None:
            raise ValueError("Inference needs targets. Pass `y`, or a data set that yields them.")
        self._spool = Spool()
        self._keys: list[int] = []
        if isinstance(self.data.source, Iterator):
            self._record()
        elif self.data.num_batches is None:
            self.num_examples  # noqa: B018  Counting finds an endless data set before the model runs.

    @classmethod
    def for_validation(cls, model: Any, data: Any) -> Self:
        """`data` is as the `validation_data` of `fit`."""
        if not isinstance(data, list | tuple):
            return cls(model, data)
        if len(data) not in (2, 3):
            raise invalid("validation_data", "(x, y), (x, y, sample_weight) or a data set", data)
        return cls(model, *keras.utils.unpack_x_y_sample_weight(tuple(data)))

    def _record(self) -> None:
        for batch in _one_epoch(self.data):
            self._keys.append(self._spool.put(batch))
            if self._spool.num_bytes > MAX_UNCOUNTED_BYTES:
                raise ValueError(ENDLESS)

    def _in_order(self) -> Iterator[Batch]:
        return map(self._spool.get, self._keys) if self._keys else _one_epoch(self.data)

    @functools.cached_property
    def num_examples(self) -> int:
        return sum(map(len, self._in_order()))

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield one epoch in order, in batches of up to `size`."""
        return _cut(self.data, self._in_order(), size)

    def shuffled(self, size: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch in random order, as far as the form of the data allows."""
        if self._keys:
            return _cut(self.data, map(self._spool.get, random.permutation(self._keys)), size)
        if self.data.is_stream:
            return _cut(self.data, self.data.epoch(random), size)
        (arrays,) = self.data.epoch()
        order = random.permutation(len(arrays))
        starts = range(0, len(order), size)
        return (self.data.prepare(arrays[np.sort(order[i : i + size])]) for i in starts)

    def forever(self, size: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield shuffled epochs without end."""
        return itertools.chain.from_iterable(self.shuffled(size, random) for _ in itertools.count())
