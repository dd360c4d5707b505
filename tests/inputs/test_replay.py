"""Data that is read again: whole for inference, and the same for every prior in training."""

import gc
import itertools
import weakref

import numpy as np
import pytest

from keras_gabor.inputs import replay
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.replay import Replay, as_validation_data, read_once

X = np.arange(10, dtype="float32")[:, None]
Y = np.arange(10) % 2


def rows(batches, count=None):
    return [batch.x[:, 0].astype(int).tolist() for batch in itertools.islice(batches, count)]


def refilled():
    buffer = np.empty((2, 1), "float32")
    for start in range(0, 10, 2):
        buffer[:] = X[start : start + 2]
        yield buffer, Y[start : start + 2]


class Augmented:
    """Never gives a batch twice, and does not state its length."""

    def __init__(self, epoch_length=None):
        self.epoch_length = epoch_length
        self.counter = itertools.count()

    def __iter__(self):
        for index in itertools.islice(self.counter, self.epoch_length):
            yield np.full((2, 1), index, "float32"), Y[:2]


def training(source, count, start=0, **options):
    again = Replay(Data(None, source, **options), num_training_batches=start + count)
    return list(itertools.islice(again.training_batches(64, None, start), count))


def test_arrays_come_in_order_or_shuffled_by_the_seed():
    again = Replay(Data(None, X, Y))
    assert again.num_examples == 10
    assert rows(again.batches(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    order = np.random.default_rng(0).permutation(10)
    expected = [sorted(order[start : start + 4]) for start in (0, 4, 8)]
    assert rows(again.shuffled(4, np.random.default_rng(0))) == expected


def test_a_generator_is_recorded_with_its_class_weights_applied_once():
    again = Replay(Data(None, refilled(), class_weight={1: 3.0}, may_use_up=True))
    assert again.num_examples == 10
    for _ in range(2):
        assert rows(again.batches(4)) == X.reshape(5, 2).tolist()
    order = np.random.default_rng(0).permutation(5)
    assert rows(again.forever(4, np.random.default_rng(0)), 5) == X.reshape(5, 2)[order].tolist()
    assert next(again.batches(4)).weight.tolist() == [1, 3]


@pytest.mark.parametrize("form", [iter, lambda source: source], ids=["generator", "iterable"])
def test_inference_refuses_endless_data(form, monkeypatch):
    monkeypatch.setattr(replay, "MAX_UNCOUNTED_EXAMPLES", 100)
    with pytest.raises(ValueError, match="no end"):
        Replay(Data(None, form(Augmented())))
    with pytest.raises(ValueError, match="no end"):
        list(read_once(Data(None, form(Augmented())), 8))
    assert Replay(Data(None, np.zeros((101, 1)), np.zeros(101))).num_examples == 101


def test_an_endless_generator_does_not_fill_the_disk(monkeypatch):
    monkeypatch.setattr(replay, "MAX_UNCOUNTED_BYTES", 10_000)
    source = Augmented()
    with pytest.raises(ValueError, match="no end"):
        Replay(Data(None, iter(source)))
    assert next(source.counter) < 100


def test_training_batches_of_arrays_are_whole():
    again = Replay(Data(None, X, Y), num_training_batches=4)
    random = np.random.default_rng(0)
    orders = [random.permutation(10) for _ in range(2)]
    expected = [sorted(order[start : start + 4]) for order in orders for start in (0, 4)]
    assert rows(again.training_batches(4, np.random.default_rng(0)), 4) == expected
    assert rows(again.training_batches(64, random), 2) == [list(range(10))] * 2


@pytest.mark.parametrize("epoch_length", [3, None])
def test_every_call_trains_on_the_same_batches(epoch_length, monkeypatch):
    monkeypatch.setattr(replay, "MIN_TRAINING_EXAMPLES", 8)
    source = Augmented(epoch_length)
    expected = [[index, index] for index in range(20)]
    assert rows(training(source, 7)) == expected[:7]
    assert rows(training(source, 20)) == expected
    assert rows(training(source, 5, start=10)) == expected[10:15]


def test_class_weights_belong_to_a_call_and_not_to_the_recording():
    source = Augmented(3)
    weighted = Replay(Data(None, source, class_weight={1: 3.0}), num_training_batches=6)
    assert [batch.weight.tolist() for batch in weighted.data] == [[1, 3]] * 3
    assert next(weighted.training_batches(64, None, 4)).weight.tolist() == [1, 3]
    assert training(source, 1)[0].weight is None


def test_a_full_recording_is_repeated(monkeypatch):
    monkeypatch.setattr(replay, "MAX_TRAINING_BYTES", 1)
    assert rows(training(Augmented(), 3)) == [[0, 0]] * 3


def test_a_recording_is_freed_with_its_data_set():
    source = Augmented(3)
    training(source, 3)
    recording = weakref.ref(replay._RECORDINGS[source])
    del source
    gc.collect()
    assert recording() is None


def test_validation_data_takes_the_forms_of_fit():
    assert as_validation_data(None, [X, Y, Y + 1]).first().weight.tolist() == (Y + 1).tolist()
    assert rows(as_validation_data(None, refilled())) == X.reshape(5, 2).tolist()
    with pytest.raises(ValueError, match="`validation_data` must be"):
        as_validation_data(None, (X,))


def test_bad_data_is_named():
    with pytest.raises(ValueError, match="needs targets"):
        Replay(Data(None, X))
    with pytest.raises(ValueError, match="read more than once"):
        Replay(Data(None, refilled()), num_training_batches=1)
