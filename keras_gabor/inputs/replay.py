"""Reading data a batch at a time, and as many times as inference or training needs."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np

from keras_gabor.checks import invalid
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import Spool

# Data that does not state its length is read up to a limit, and is then taken to be endless.
MAX_UNCOUNTED_EXAMPLES = 5_000_000  # Inference then refuses it, so this is generous.
MAX_UNCOUNTED_BYTES = 2**34  # Large examples would fill the disk before they reached that count.
MIN_TRAINING_EXAMPLES = 50_000  # Training needs only its batches, and this many for the start.
MAX_TRAINING_BYTES = 2**32  # Training can repeat what it has recorded, so it stops sooner.

INFINITE_CARDINALITY = -1  # Of `tf.data`.
ENDLESS = (
    "The data set seems to have no end, and inference counts each example once. Drop its "
    "`repeat()`, `take` one epoch, or state its length with `assert_cardinality` or a `PyDataset`."
)


def _seems_endless(data: Data, num_read: int, limit: int) -> bool:
    return num_read > limit and data.num_batches is None


def _whole_epoch(data: Data) -> Iterator[Batch]:
    source = data.source
    if hasattr(source, "cardinality") and int(source.cardinality()) == INFINITE_CARDINALITY:
        raise ValueError(ENDLESS)
    num_read = 0
    for batch in data:
        num_read += len(batch)
        if _seems_endless(data, num_read, MAX_UNCOUNTED_EXAMPLES):
            raise ValueError(ENDLESS)
        yield batch


def _cut(data: Data, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    for batch in batches:
        for start in range(0, len(batch), size):
            yield data.prepare(batch[start : start + size])


def read_once(data: Data, size: int) -> Iterator[Batch]:
    """Yield every example in order, as the model takes it, in batches of up to `size`."""
    return _cut(data, _whole_epoch(data), size)


def as_validation_data(model: keras.Model, validation_data: object) -> Data:
    """Read an argument that is as the `validation_data` of `fit`."""
    if not isinstance(validation_data, list | tuple):
        return Data(model, validation_data, may_use_up=True)
    if len(validation_data) not in (2, 3):
        expected = "(x, y), (x, y, sample_weight) or a data set"
        raise invalid("validation_data", expected, validation_data)
    return Data(model, *validation_data, may_use_up=True)


class _Recording(Spool):
    """Batches in the order in which they came, epoch after epoch."""

    epoch_length = 0

    def extend(self, data: Data, num_batches: int) -> None:
        """Record epochs until there are enough batches, or no room for more."""
        while len(self) < num_batches and self.num_bytes <= MAX_TRAINING_BYTES:
            num_read = 0
            for batch in data.epoch(np.random.default_rng(len(self))):
                self.put(batch[:])
                num_read += len(batch)
                is_endless = _seems_endless(data, num_read, MIN_TRAINING_EXAMPLES)
                if (is_endless and len(self) >= num_batches) or self.num_bytes > MAX_TRAINING_BYTES:
                    break
            self.epoch_length = self.epoch_length or len(self)


class _Playback(keras.utils.PyDataset):
    def __init__(self, read: Callable[[int], Batch], length: int) -> None:
        super().__init__()
        self._read = read
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[object, object, object]:
        return self._read(index).parts


# A data set that shuffles or augments never repeats itself, so all calls share one recording.
_RECORDINGS: weakref.WeakKeyDictionary[object, _Recording] = weakref.WeakKeyDictionary()


class Replay:
    """Labelled data that can be read again. Every batch comes as the model takes it.

    `Replay(data)` is for inference, which counts each example once. It records a generator (make
    its `Data` with `may_use_up=True`), and refuses endless data before the model has run.

    Args:
        num_training_batches: How many of `training_batches` all runs need together. A data set,
            endless or not, is then recorded, and later calls on the same object replay it.

    Attributes:
        data: One epoch, to be read in place of the `Data` that was given.
        first: The first few examples.
    """

    def __init__(self, data: Data, num_training_batches: int = 0) -> None:
        self.data = data
        is_generator = isinstance(data.source, Iterator)
        if num_training_batches and is_generator:
            raise invalid("x", "arrays, or a data set that can be read more than once", data.source)
        if num_training_batches and data.is_stream:
            self._record_for_training(data, num_training_batches)
        self.first = self.data.first()
        if self.first.y is None:
            raise ValueError("This call needs targets. Pass `y`, or a data set that yields them.")
        if is_generator:
            self._record_generator(data)
        elif self.data.num_batches is None:
            self.num_examples = self._count()  # Only counting shows whether it has an end.

    def _record_generator(self, data: Data) -> None:
        spool = Spool()
        for batch in _whole_epoch(data):
            spool.put(batch)
            if spool.num_bytes > MAX_UNCOUNTED_BYTES:
                raise ValueError(ENDLESS)
        self.data = Data(data.model, _Playback(spool.get, len(spool)))

    def _record_for_training(self, data: Data, num_batches: int) -> None:
        recording = _RECORDINGS.setdefault(data.source, _Recording())
        # It holds no class weights, since they may differ between calls.
        recording.extend(Data(data.model, data.source), num_batches)
        self._read = lambda index: data.with_class_weights(recording.get(index % len(recording)))
        self.data = Data(data.model, _Playback(self._read, recording.epoch_length))

    def _count(self) -> int:
        return sum(map(len, _whole_epoch(self.data)))

    @functools.cached_property
    def num_examples(self) -> int:
        return self._count()

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield one epoch in order, in batches of up to `size`."""
        return read_once(self.data, size)

    def shuffled(self, size: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch in random order, as far as the form of the data allows."""
        if self.data.is_stream:
            return _cut(self.data, self.data.epoch(random), size)
        (arrays,) = self.data.epoch()
        order = random.permutation(len(arrays))
        starts = range(0, len(order), size)
        return (self.data.prepare(arrays[np.sort(order[i : i + size])]) for i in starts)

    def forever(self, size: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield shuffled epochs without end."""
        while True:
            yield from self.shuffled(size, random)

    def training_batches(
        self, size: int, random: np.random.Generator, start: int = 0
    ) -> Iterator[Batch]:
        """Yield whole batches without end, so that one trace serves.

        Arrays are shuffled by `random` and cut to `size`. A data set needs `num_training_batches`,
        and gives its own batches from the index `start` on, such as `run * num_steps`.
        """
        if self.data.is_stream:
            return (self.data.prepare(self._read(index)) for index in itertools.count(start))
        size = min(size, self.num_examples)
        return (batch for batch in self.forever(size, random) if len(batch) == size)
