"""Training curves, and the runner behind them."""

import itertools

import keras
import numpy as np
import pytest
from helpers import LOSS, assert_same, in_new_process, stack, value
from keras import layers, ops, optimizers

import keras_gabor as kg
from keras_gabor.diagnostics import training_curves
from keras_gabor.diagnostics.runner import Runner
from keras_gabor.inputs.batches import Batch
from keras_gabor.network.structure import Structure
from keras_gabor.start.draft import Draft

BRIEF = {"num_runs": 1, "num_steps": 4, "num_points": 2, "seed": 0, "verbose": False}
X = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
Y = X[:, :3].argmax(axis=1)


class Batches(keras.utils.PyDataset):
    """Gives other rows each time that a batch is asked for."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.random = x, y, np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.random.integers(len(self.x), size=50)
        return self.x[rows], self.y[rows]


def assert_trains_as_fit_does(model, batch, shares_layers=False):
    """Two runs of three steps, each taken in two parts, end where one `fit` of the model does."""
    structure = Structure(model, batch.x)
    runner, before = Runner(structure, batch), model.get_weights()
    assert (runner.copy.weights[0] is model.weights[0]) == shares_layers
    start, ends = Draft(structure, np.random.default_rng(0)), []
    for _ in range(2):
        _, end = runner.run(start, itertools.repeat(batch), [1, 3], runner.copy.get_weights)
        ends.append(end)
    assert_same(before, model.get_weights())
    assert not model.optimizer.built
    expected = []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: expected.append(model.get_weights())
    )
    options = {"sample_weight": batch.weight, "callbacks": [keep], "shuffle": False}
    model.fit(batch.x, batch.y, len(batch), epochs=3, verbose=0, **options)
    assert np.abs(expected[-1][-2] - before[-2]).max() > 1e-3
    for end in ends:
        assert_same(end, expected[-1], 1e-4)


def test_curves_train_as_fit_does(fashion):
    x, y = fashion[0]
    options = {
        "kernel_regularizer": "l2",
        "activity_regularizer": "l1",
        "bias_constraint": "non_neg",
    }
    body = [layers.Conv2D(4, 3, **options), layers.BatchNormalization(), layers.Flatten()]
    model = stack(*body, layers.Dense(10))
    optimizer = optimizers.SGD(0.01, 0.9, weight_decay=5.0)
    optimizer.exclude_from_weight_decay([model.layers[-1].kernel], ["gamma"])
    model.compile(optimizer, LOSS)
    assert_trains_as_fit_does(model, Batch(x, y, (y % 3).astype("float32")))


def by_path(model):
    chosen = {".*first/.*": optimizers.SGD(0.1, 0.9)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.01), chosen))


def by_identity(model):
    plain, decayed = optimizers.SGD(0.1), optimizers.AdamW(0.01, 5.0)
    decayed.exclude_from_weight_decay(var_names=["bias"])
    return optimizers.MultiOptimizer(lambda w: plain if w is model.weights[0] else decayed)


OPTIMIZERS = {
    "by path": by_path,
    "by identity": by_identity,
    "muon": lambda model: optimizers.Muon(0.01, exclude_layers=["first"]),
    "averaged": lambda model: optimizers.Adam(0.01, use_ema=True),
    "scaled": lambda model: optimizers.LossScaleOptimizer(by_path(model)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_copy_has_an_optimizer_like_the_models(name):
    model = stack(layers.Dense(5, "tanh", name="first"), layers.Dense(3), shape=(6,))
    model.compile(OPTIMIZERS[name](model), LOSS)
    assert_trains_as_fit_does(model, Batch(X, Y))


def test_the_copy_has_the_models_loss_weights():
    inputs = keras.Input((6,))
    hidden = layers.Dense(5)(inputs)
    outputs = [layers.Dense(3, name="kind")(hidden), layers.Dense(1, name="size")(hidden)]
    model = keras.Model(inputs, outputs)
    model.compile(optimizers.SGD(0.1), {"kind": LOSS, "size": "mse"}, {"kind": 3, "size": 0.2})
    assert_trains_as_fit_does(model, Batch(X, {"kind": Y, "size": X[:, :1]}))


class Flipped(keras.Sequential):
    """Its step changes the inputs."""

    def train_step(self, *arguments):
        *state, (x, y) = arguments
        return super().train_step(*state, (-x, y))


class Tempered(keras.Sequential):
    """Its loss needs an argument of its own `compile`."""

    def compile(self, optimizer, temperature):
        super().compile(optimizer)
        self.temperature = temperature

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return LOSS(y, y_pred / self.temperature)


class Forgetful(layers.Layer):
    """Its config leaves out its factor."""

    factor = 1.0

    def call(self, x):
        return self.factor * x


class WithoutConfig(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, layers.Dense(3)

    def call(self, x):
        return self.head(ops.matmul(x, self.table))


def test_the_copy_has_the_models_train_step():
    model = Flipped([keras.Input((6,)), layers.Dense(3)])
    model.compile(optimizers.SGD(0.1), LOSS)
    assert_trains_as_fit_does(model, Batch(X, Y))


@pytest.mark.parametrize("kind", ["own compile", "wrong config", "no config"])
def test_a_model_that_cannot_be_cloned_trains_and_is_left_as_it_was(kind):
    if kind == "own compile":
        model = Tempered([keras.Input((6,)), layers.Dense(3)])
        model.compile(optimizers.Adam(0.1), 0.5)
    else:
        scaling = Forgetful()
        scaling.factor = 3.0
        model = stack(scaling, layers.Dense(3), shape=(6,))
        model = WithoutConfig(X[:6]) if kind == "no config" else model
        model.compile(optimizers.Adam(0.1), LOSS)
    assert_trains_as_fit_does(model, Batch(X, Y), shares_layers=True)


def test_an_error_in_a_run_leaves_a_model_that_cannot_be_cloned():
    model = WithoutConfig(X[:6])
    model(X)
    before, x = model.get_weights(), np.tile(X, (2, 1))
    bad = (x, np.append(np.tile(Y, 2)[:-1], 7))
    with pytest.raises(ValueError, match="label 7"):
        training_curves(model, X, Y, validation_data=bad, **BRIEF)
    assert_same(before, model.get_weights())
    assert not model.compiled


def test_curves_learn_with_the_models_optimizer(cnn, fashion):
    options = {
        "validation_data": fashion[1],
        "priors": "he",
        "num_runs": 2,
        "num_steps": 60,
        "num_points": 3,
    }
    curves = training_curves(cnn, *fashion[0], **options)
    assert list(curves.steps) == [0, 20, 40, 60]
    assert curves.mean[-1] > curves.mean[0] + 0.2
    assert (curves.steps_to(0), curves.steps_to(1)) == (0, None)
    cnn.compile(optimizers.SGD(0.0), LOSS)
    assert not np.ptp(training_curves(cnn, *fashion[0], **options).mean)
    assert not cnn.optimizer.built


def test_curves_give_every_prior_the_same_batches_of_a_stream(cnn, fashion):
    data = Batches(*fashion[0])
    options = {"validation_data": fashion[1], "num_runs": 2, "num_steps": 9, "num_points": 3}
    first, second = (training_curves(cnn, data, priors="he", seed=0, **options) for _ in range(2))
    assert np.ptp(first.values) > 0
    np.testing.assert_array_equal(first.values, second.values)
    no_weight = dict.fromkeys(range(10), 0)
    idle = training_curves(cnn, data, priors="he", class_weight=no_weight, **options)
    assert not np.ptp(idle.values, axis=1).any()


def test_batches_may_change_their_shape():
    class Lengths(Batches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return np.repeat(x[:, None], 2 + index // 2, axis=1), y

    model = stack(layers.GlobalAveragePooling1D(), layers.Dense(3), shape=(None, 6))
    model.compile(optimizers.Adam(0.2), LOSS)
    options = BRIEF | {"num_steps": 20, "priors": "he", "validation_data": (X[:, None], Y)}
    assert training_curves(model, Lengths(X, Y), **options).mean[-1] > 0.8


def test_a_validation_split_is_the_last_rows_and_no_start_sees_it(cnn, fashion):
    x, y = fashion[0][0][:100], np.random.default_rng(0).integers(10, size=100)
    split = training_curves(cnn, x, y, validation_split=0.4, **BRIEF)
    by_hand = training_curves(cnn, x[:60], y[:60], validation_data=(x[60:], y[60:]), **BRIEF)
    np.testing.assert_array_equal(split.values, by_hand.values)
    assert split.values.max() < 0.3


def test_no_run_is_pulled_towards_a_fit_that_saw_the_validation_labels():
    x, labels = np.eye(40, dtype="float32"), np.random.default_rng(0).integers(10, size=40)
    earlier = kg.FeatureSpecificPrior(5 * np.eye(10)[labels], 1.0, np.zeros(10))
    penalty = kg.FeatureSpecificRegularizer(earlier, 1.0)
    model = stack(layers.Dense(10, kernel_regularizer=penalty), shape=(40,))
    model.compile(optimizers.Adam(0.3), LOSS)
    curves = training_curves(model, x, labels, validation_split=0.5, **BRIEF | {"num_steps": 20})
    assert curves.values.max() < 0.5
    assert model.layers[0].kernel.regularizer is penalty


@pytest.mark.parametrize("options", [{}, {"validation_split": 0.2, "validation_data": (X, Y)}])
def test_curves_need_one_kind_of_validation(options):
    with pytest.raises(ValueError, match="either `validation_data` or `validation_split`"):
        training_curves(stack(layers.Dense(3), shape=(6,)), X, Y, **options)


@pytest.mark.parametrize("loss", [None, LOSS])
def test_masked_steps_are_not_scored(loss):
    """Each token is its own label, and the padding has random ones."""
    random = np.random.default_rng(0)
    tokens = random.integers(4, size=(60, 5))
    labels = np.where(tokens > 0, tokens, random.integers(4, size=tokens.shape))
    inputs = keras.Input((5,), dtype="int32")
    model = keras.Sequential([inputs, layers.Embedding(4, 8, mask_zero=True), layers.Dense(4)])
    model.compile(optimizers.Adam(0.1), loss)
    options = BRIEF | {"num_steps": 30, "priors": None}
    assert training_curves(model, tokens, labels, validation_split=0.5, **options).mean[-1] == 1


def test_without_a_loss_each_output_with_targets_is_trained():
    inputs = keras.Input((6,))
    outputs = {
        "unused": layers.Dense(2, trainable=False)(inputs),
        "kind": layers.Dense(3, "softmax")(inputs),
        "sign": layers.Dense(1, "sigmoid")(inputs),
        "size": layers.Dense(2)(inputs),
    }
    model = keras.Model(inputs, outputs)
    y = {"kind": Y, "sign": X[:, 0] > 0, "size": 2 * X[:, :2]}
    model.compile(optimizers.Adam(0.1))
    options = BRIEF | {"num_steps": 60, "priors": None}
    curves = training_curves(model, X, y, validation_data=(X, y), **options)
    assert curves.metric == "accuracy and R²"
    assert curves.mean[0] < 0.6 < 0.95 < curves.mean[-1]


def test_a_stateful_model_needs_batches_of_its_size():
    recurrent = layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(8, 6, 1)), recurrent, layers.Dense(3)])
    x, options = X[..., None], BRIEF | {"validation_split": 0.25}
    assert training_curves(model, x, Y, batch_size=8, **options).values.shape == (1, 3)
    assert not value(recurrent.states[0]).any()
    with pytest.raises(ValueError, match="batches of 8"):
        training_curves(model, x, Y, **options)


@pytest.mark.tensorflow
def test_a_mirrored_model_with_batch_norm_trains():
    printed = in_new_process("""
        import keras, numpy as np, tensorflow as tf
        import keras_gabor as kg

        [cpu] = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        x = np.random.default_rng(0).normal(size=(80, 3))
        y = x.argmax(axis=1)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            body = [keras.layers.BatchNormalization(), keras.layers.Dense(3, "softmax")]
            model = keras.Sequential([keras.Input((3,)), *body])
            model.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy")
        brief = {"priors": None, "num_runs": 1, "num_steps": 20, "seed": 0, "verbose": False}
        curves = kg.diagnostics.training_curves(model, x, y, validation_split=0.2, **brief)
        print(curves.mean[-1])
    """)
    assert float(printed) > 0.8
