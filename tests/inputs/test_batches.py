"""Data as `fit` takes it."""

import itertools
import tracemalloc

import keras
import numpy as np
import pytest
from helpers import accuracy, assert_same, stack
from keras import layers
from scipy import special

import keras_gabor as kg
from keras_gabor.inputs import examples


class Stream(keras.utils.PyDataset):
    """Refills one buffer, and shuffles when an epoch ends."""

    def __init__(self, *arrays, size=50, shuffle=False):
        super().__init__()
        self.arrays, self.size, self.shuffle = arrays, size, shuffle
        self.buffers = [np.empty_like(array[:size]) for array in arrays]
        self.order = None

    def __len__(self):
        return len(self.arrays[0]) // self.size

    def on_epoch_begin(self):
        self.order = np.arange(len(self.arrays[0])) if self.order is None else self.order

    def on_epoch_end(self):
        if self.shuffle:
            self.order = np.random.default_rng().permutation(self.order)

    def __getitem__(self, index):
        for buffer, array in zip(self.buffers, self.arrays, strict=True):
            buffer[:] = array[self.order[index * self.size : (index + 1) * self.size]]
        return tuple(self.buffers)


def weights_after(model, *data, **options):
    kg.initialize(model, *data, seed=0, **options)
    return model.get_weights()


def test_rows_of_weight_zero_are_as_good_as_absent(cnn, fashion):
    x, y = fashion[0]
    is_real = np.arange(len(y)) % 3 > 0
    expected = weights_after(cnn, x[is_real], y[is_real])
    spoiled = np.where(is_real, y, 99)
    assert_same(weights_after(cnn, x, spoiled, sample_weight=is_real), expected, 1e-5)
    assert_same(weights_after(cnn, Stream(x, spoiled, is_real.astype("float32"))), expected, 1e-5)


def test_arrays_and_streams_agree_on_data_that_drifts():
    count = 60_000
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 2)).astype("float32")
    y = random.random(count) < np.where(np.arange(count) < 40_000, 0.5, 0.02)
    model = stack(layers.Dense(1), shape=(2,))
    expected = weights_after(model, x, y)
    assert special.expit(expected[1][0]) == pytest.approx(y.mean(), abs=0.01)
    assert_same(weights_after(model, Stream(x, y, size=1000)), expected, 1e-5)


def test_batches_of_unlike_sizes(fashion):
    (x, y), test = fashion
    body = [layers.Conv2D(32, 3), layers.BatchNormalization(), layers.ReLU()]
    model = stack(*body, layers.GlobalAveragePooling2D(), layers.Dense(10), shape=(None, None, 1))
    batches = [(x[i::3, : 14 - i], y[i::3]) for i in range(3)]
    kg.initialize(model, iter(batches))
    assert accuracy(model, *test) > 0.4
    assert kg.diagnostics.predictive_entropy(model, iter(batches), num_draws=2).mean > 0


def test_integers_reach_the_model_as_they_are(fashion):
    seen = set()

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(10)

        def call(self, x):
            seen.add(keras.backend.standardize_dtype(x.dtype))
            return self.head(keras.ops.reshape(keras.ops.cast(x, "float32") / 255, (-1, 196)))

    model, x = Model(), (255 * fashion[0][0]).astype("uint8")
    model(x[:1])
    kg.initialize(model, x, fashion[0][1])
    assert seen == {"uint8"}
    assert accuracy(model, x, fashion[0][1]) > 0.7


def test_bfloat16_batches(cnn, fashion):
    x, y = fashion[0]
    kg.initialize(cnn, iter([(keras.ops.cast(x, "bfloat16"), y)]))
    assert accuracy(cnn, *fashion[1]) > 0.65


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # `warns` would pass on PyTorch's.
def test_a_generator_is_never_emptied_or_closed_in_silence(cnn, fashion):
    with pytest.warns(UserWarning, match="now empty"):
        kg.initialize(cnn, (batch for batch in [fashion[0]]))
    endless = (batch for batch in itertools.repeat(fashion[0]))
    kg.initialize(cnn, endless, priors="paper")
    assert len(next(endless)[0]) == 300


def test_a_streams_sample_goes_to_disk_and_not_to_memory(monkeypatch):
    monkeypatch.setattr(examples, "MAX_BYTES_IN_MEMORY", 2**20)
    model = stack(layers.GlobalAveragePooling2D(), layers.Dense(500), shape=(128, 128, 3))
    random = np.random.default_rng(0)
    batches = (
        (random.random((10, 128, 128, 3), "float32"), np.arange(i, i + 10) // 2)
        for i in range(0, 1000, 10)
    )
    tracemalloc.start()
    kg.initialize(model, map(tuple, batches))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 1000 * 128 * 128 * 3 * 4


def test_a_long_signal_takes_little_memory():
    model = stack(layers.Conv1D(2, 9), layers.Flatten(), layers.Dense(2), shape=(24_000, 1))
    x = np.random.default_rng(0).normal(size=(20, 24_000, 1))
    tracemalloc.start()
    kg.initialize(model, x, np.arange(20) % 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27
