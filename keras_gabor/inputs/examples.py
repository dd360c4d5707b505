"""Examples that can be read again in any order, with little memory."""

import dataclasses
import math
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from keras_gabor.inputs.batches import Batch, Data, concatenate

MAX_BYTES_IN_MEMORY = 2**28  # Small beside a back end's own memory.
# Every step of a sampler runs all of the data, so more than this would take days.
MAX_WHOLE_EXAMPLES = 500_000
MAX_WHOLE_VALUES = 2**29

type Rows = slice | list[int] | np.ndarray


class Spool:
    """Numbered batches: in memory while they are few, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: list[tuple[int, int]] = []  # Each batch's offset and size.
        self._free: dict[int, list[int]] = {}  # The offsets of discarded batches, by size.
        self.num_bytes = 0

    def __len__(self) -> int:
        return len(self._spans)

    def put(self, batch: Batch) -> int:
        """Store a batch, and return its index."""
        content = pickle.dumps(batch)
        free = self._free.get(len(content))
        offset = free.pop() if free else self.num_bytes
        self._file.seek(offset)
        self._file.write(content)
        self._spans.append((offset, len(content)))
        self.num_bytes = max(self.num_bytes, offset + len(content))
        return len(self) - 1

    def get(self, index: int) -> Batch:
        offset, size = self._spans[index]
        self._file.seek(offset)
        return pickle.loads(self._file.read(size))

    def discard(self, index: int) -> None:
        offset, size = self._spans[index]
        self._free.setdefault(size, []).append(offset)


class Keeper:
    """Keeps chosen rows of the data. Rows of arrays are only noted, and a stream's are spooled."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._spool = Spool()
        self._distinct_shapes: dict[object, int] = {}
        self._shapes: list[int] = []

    def keep(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        """Return a key for each row."""
        if not self._data.is_stream:
            return rows
        shape = self._distinct_shapes.setdefault(batch.shapes, len(self._distinct_shapes))
        self._shapes += [shape] * len(rows)
        return np.array([self._spool.put(batch[row : row + 1]) for row in rows], "int64")

    def discard(self, keys: np.ndarray) -> None:
        for key in keys if self._data.is_stream else ():
            self._spool.discard(key)

    def _fetch(self, keys: np.ndarray) -> Batch:
        if self._data.is_stream:
            return self._data.prepare(concatenate([self._spool.get(key) for key in keys]))
        (arrays,) = self._data.epoch()
        return self._data.prepare(arrays[keys])

    def examples(self, keys: np.ndarray) -> "Examples":
        shapes = np.array(self._shapes)[keys] if self._data.is_stream else np.zeros_like(keys)
        return Examples(self._fetch, keys, shapes)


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

    def __getitem__(self, rows: Rows) -> "Examples":
        return Examples(self.fetch, self.keys[rows], self.shapes[rows])

    def split(self, size: int) -> Iterator[np.ndarray]:
        """Yield the rows of batches of one shape each, and of nearly equal sizes up to `size`."""
        for shape in np.unique(self.shapes):
            rows = np.flatnonzero(self.shapes == shape)
            yield from np.array_split(rows, math.ceil(len(rows) / size))

    def read(self, rows: Rows) -> Batch:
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
