"""Training batches that are the same for every prior."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import Spool

MAX_TAPE_BYTES = 2**32
MIN_EXAMPLES_OF_UNKNOWN_LENGTH = 50_000  # Such a data set may have no end.


class Tape:
    """A recording of a data set's batches. One that shuffles or augments never repeats them."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._keys: list[int] = []
        self._first_epoch = 0

    def extend(self, data: Data, num_batches: int) -> None:
        """Record whole epochs until there are enough batches, or the tape is full."""
        is_endless = data.num_batches is None
        while len(self._keys) < num_batches and self._spool.num_bytes < MAX_TAPE_BYTES:
            count = 0
            for batch in data.epoch(np.random.default_rng(len(self._keys))):
                self._keys.append(self._spool.put(batch[:]))
                count += len(batch)
                is_enough = (
                    len(self._keys) >= num_batches and count > MIN_EXAMPLES_OF_UNKNOWN_LENGTH
                )
                if (is_endless and is_enough) or self._spool.num_bytes > MAX_TAPE_BYTES:
                    break
            self._first_epoch = self._first_epoch or len(self._keys)

    def batches(self, first: int) -> Iterator[Batch]:
        """Yield batches without end, from the given one on."""
        return (self._spool.get(self._keys[i % len(self._keys)]) for i in itertools.count(first))

    def __len__(self) -> int:
        return self._first_epoch

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the first epoch, as a data set does."""
        return (batch.parts for batch in itertools.islice(self.batches(0), len(self)))


_TAPES: weakref.WeakKeyDictionary[Any, Tape] = weakref.WeakKeyDictionary()


def tape_of(data: Data, num_batches: int) -> Tape:
    """Return the recording of a data set. It is shared by all calls, while the data set lives."""
    tape = _TAPES.setdefault(data.source, Tape())
    tape.extend(data, num_batches)
    return tape


def shuffled_batches(arrays: Batch, size: int, random: np.random.Generator) -> Iterator[Batch]:
    """Yield batches of arrays without end. All are whole, so that one trace serves."""
    while True:
        order = random.permutation(len(arrays))
        for start in range(0, max(len(order) - size, 0) + 1, size):
            yield arrays[np.sort(order[start : start + size])]
