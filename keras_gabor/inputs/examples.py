"""Examples that can be read again in any order, with little memory."""

import dataclasses
import math
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_gabor.inputs.batches import Batch, Data, concatenate

MAX_BYTES_IN_MEMORY = 2**28
MAX_WHOLE_EXAMPLES = 500_000
MAX_WHOLE_VALUES = 2**29


class Spool:
    """Keeps batches from a stream: in memory while they are few, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._sizes: dict[int, int] = {}
        self._free: dict[int, list[int]] = {}
        self.num_bytes = 0

    def put(self, batch: Batch) -> int:
        """Store a batch, and return its key."""
        content = pickle.dumps(batch)
        free = self._free.get(len(content))
        key = free.pop() if free else self.num_bytes
        self._file.seek(key)
        self._file.write(content)
        self._sizes[key] = len(content)
        self.num_bytes = max(self.num_bytes, key + len(content))
        return key

    def get(self, key: int) -> Batch:
        self._file.seek(key)
        return pickle.loads(self._file.read(self._sizes[key]))

    def discard(self, key: int) -> None:
        self._free.setdefault(self._sizes.pop(key), []).append(key)

    def __getitem__(self, keys: np.ndarray) -> Batch:
        return concatenate([self.get(key) for key in keys])


class Keeper:
    """Keeps chosen rows of the data. Rows of arrays are only noted, and a stream's are spooled."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._store: Any = Spool() if data.is_stream else None
        self._shapes: dict[Any, int] = {}
        self._shape_of_key: dict[int, int] = {}

    def keep(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        """Return a key for each row."""
        if not self._data.is_stream:
            self._store = batch
            return rows
        keys = [self._store.put(batch[row : row + 1]) for row in rows]
        shape = self._shapes.setdefault(batch.shapes, len(self._shapes))
        self._shape_of_key.update(dict.fromkeys(keys, shape))
        return np.array(keys, "int64")

    def discard(self, keys: np.ndarray) -> None:
        for key in keys if self._data.is_stream else ():
            self._store.discard(key)

    def examples(self, keys: np.ndarray) -> "Examples":
        store, prepare = self._store, self._data.prepare
        shapes = np.array([self._shape_of_key.get(key, 0) for key in keys.tolist()])
        return Examples(lambda chosen: prepare(store[chosen]), keys, shapes)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Some examples, in order.

    Attributes:
        fetch: Returns the batch of some keys, as the model takes it.
        shapes: A number for each example, which is the same for those of one shape.
    """

    fetch: Callable[[np.ndarray], Batch]
    keys: np.ndarray
    shapes: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Any) -> "Examples":
        return Examples(self.fetch, self.keys[rows], self.shapes[rows])

    def split(self, size: int) -> Iterator[np.ndarray]:
        """Yield the rows of batches of one shape each, and of nearly equal sizes up to `size`."""
        for shape in np.unique(self.shapes):
            rows = np.flatnonzero(self.shapes == shape)
            yield from np.array_split(rows, math.ceil(len(rows) / size))

    def read(self, rows: Any) -> Batch:
        return self.fetch(self.keys[rows])

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield each batch with its rows."""
        return ((rows, self.read(rows)) for rows in self.split(size))


def read_first(data: Data, limit: int) -> Examples:
    """Return the first `limit` examples."""
    keeper, keys = Keeper(data), []
    for batch in data:
        keys.append(keeper.keep(batch, np.arange(min(len(batch), limit))))
        limit -= len(batch)
        if limit <= 0:
            break
    return keeper.examples(np.concatenate(keys))


def read_all(data: Data) -> Batch:
    """Return all of the data as one batch, or refuse data that is too large or has no end."""
    limit = min(MAX_WHOLE_EXAMPLES, MAX_WHOLE_VALUES // Batch(data.first().x).example_size)
    examples = read_first(data, limit + 1)
    if len(examples) > limit:
        raise ValueError(
            f"This call holds all the data in memory, and is limited to {limit:,} such examples. "
            "Pass fewer, or drop the `repeat()` of an endless data set."
        )
    if examples.shapes.any():
        raise ValueError("This call needs examples of one shape. Pad or resize them.")
    return examples.read(slice(None))
