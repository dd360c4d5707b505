"""A head for every task."""

import keras
import numpy as np
import pytest
from helpers import assert_same, stack, value
from keras import layers
from scipy import special

import keras_gabor as kg

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2000, 6)).astype("float32")
WEIGHTS = RANDOM.normal(size=(6, 3))
LOGITS = X @ WEIGHTS + [1.0, -2.0, 0.0]


def linear(*top):
    return stack(*top, shape=(6,))


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e5])
def test_regression_is_least_squares_at_any_scale(scale):
    y = scale * (LOGITS + 50 + 0.3 * np.random.default_rng(1).normal(size=LOGITS.shape))
    model = linear(layers.Dense(3))
    kg.initialize(model, X, y)
    design = np.hstack([X, np.ones((len(X), 1))])
    expected = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    np.testing.assert_allclose(value(model(X)) / scale, expected / scale, atol=0.06)


@pytest.mark.parametrize("activation", ["relu", "tanh", "softplus", "exponential"])
def test_regression_through_an_activation(activation):
    z = 0.3 * LOGITS[:, :1].astype("float32") + (activation == "relu")
    y = value(keras.activations.get(activation)(z))
    model = linear(layers.Dense(1, activation))
    kg.initialize(model, X, y[:, 0])
    assert np.var(value(model(X)) - y) < 0.05 * y.var()


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_several_sigmoids_recover_the_true_chances(activation):
    y = np.random.default_rng(1).random(LOGITS.shape) < special.expit(LOGITS)
    model = linear(layers.Dense(3, activation))
    kg.initialize(model, X, y)
    chances = value(model(X)) if activation else special.expit(value(model(X)))
    assert np.abs(chances - special.expit(LOGITS)).mean() < 0.03


def test_soft_labels_are_not_rounded():
    y = special.softmax(0.3 * LOGITS, axis=1)
    model = linear(layers.Dense(3, "softmax"))
    kg.initialize(model, X, y)
    assert np.abs(value(model(X)) - y).mean() < 0.015


def test_the_compiled_loss_settles_the_task():
    y = (LOGITS[:, :1] > 0).astype("float32")
    spreads = []
    for loss in ("mse", keras.losses.BinaryCrossentropy(from_logits=True)):
        model = linear(layers.Dense(1))
        model.compile("adam", loss)
        kg.initialize(model, X, y)
        spreads.append(value(model(X)).std())
    assert spreads[0] < 0.5 < 3 < spreads[1]


def test_class_weights_move_the_odds():
    y = np.random.default_rng(1).random(len(X)) < special.expit(LOGITS[:, 2])
    odds = []
    for options in ({}, {"class_weight": {0: 1, 1: 9}}, {"sample_weight": 1 + 8 * y}):
        model = linear(layers.Dense(1))
        kg.initialize(model, X, y, **options)
        odds.append(value(model(X)))
    assert_same(odds[1:], [odds[0] + np.log(9)] * 2, 0.01)


def test_a_class_with_no_example_is_never_predicted():
    model = linear(layers.Dense(4))
    kg.initialize(model, X, LOGITS.argmax(axis=1) + 1)
    assert np.mean(value(model(X)).argmax(axis=1) == LOGITS.argmax(axis=1) + 1) > 0.95
    assert special.softmax(value(model(X)), axis=1)[:, 0].max() < 0.01


@pytest.mark.parametrize("form", ["list", "dict", "names"])
def test_each_output_gets_its_head(form):
    inputs = keras.Input((6,))
    outputs = {
        "kind": layers.Dense(3, name="kind")(inputs),
        "size": layers.Dense(3, name="size")(inputs),
    }
    targets = {"kind": LOGITS.argmax(axis=1), "size": 100 * LOGITS}
    model = keras.Model(inputs, outputs if form == "dict" else list(outputs.values()))
    kg.initialize(model, X, list(targets.values()) if form == "list" else targets)
    kind, size = map(value, keras.tree.flatten(model(X)))
    assert np.mean(kind.argmax(axis=1) == targets["kind"]) > 0.95
    assert_same([size / 100], [LOGITS], 0.05)
    with pytest.raises(ValueError, match="as a dict by those names"):
        kg.initialize(model, X, targets["kind"])


@pytest.fixture(scope="module")
def scenes():
    """Blocks of 2×2 pixels, each of one of three noisy colours."""
    random = np.random.default_rng(0)
    labels = random.integers(3, size=(40, 4, 5)).repeat(2, axis=1).repeat(2, axis=2)
    return (np.eye(3)[labels] + 0.2 * random.normal(size=(40, 8, 10, 3))).astype("float32"), labels


SEGMENTERS = {
    "pointwise": lambda: [layers.Conv2D(3, 1)],
    "wide": lambda: [layers.Conv2D(3, 3, padding="same", activation="softmax")],
    "dense": lambda: [layers.Dense(3)],
    "by_row": lambda: [layers.TimeDistributed(layers.Dense(3))],
    "upsampled": lambda: [layers.AveragePooling2D(2), layers.Conv2D(3, 1), layers.UpSampling2D()],
    "strided": lambda: [layers.Conv2D(3, 2, 2), layers.UpSampling2D(), layers.Softmax()],
}


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_label_for_each_pixel_with_some_ignored(name, scenes):
    x, y = scenes
    model = stack(*SEGMENTERS[name](), shape=x.shape[1:])
    from_logits = name not in ("wide", "strided")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits, ignore_class=7)
    spoiled = np.where(np.random.default_rng(0).random(y.shape) < 0.5, 7, y)
    with pytest.raises(ValueError, match="ignore_class"):
        kg.initialize(model, x, spoiled)
    model.compile("adam", loss)
    kg.initialize(model, x, spoiled[..., None])
    assert np.mean(value(model(x)).argmax(axis=-1) == y) > 0.98


def test_masked_time_steps_are_left_out():
    x, y = X.reshape(200, 10, 6).copy(), LOGITS.reshape(200, 10, 3).copy()
    x[:, 6:], y[:, 6:] = 0, 1000
    model = stack(layers.Masking(), layers.Dense(3), shape=(10, 6))
    kg.initialize(model, x, y)
    assert_same([value(model(x))[:, :6]], [y[:, :6]], 0.05)


def test_a_head_beside_a_skip_learns_only_the_difference():
    inputs = keras.Input((6,))
    model = keras.Model(inputs, inputs[:, :3] + layers.Dense(3)(inputs))
    kg.initialize(model, X, LOGITS)
    assert_same([model(X)], [LOGITS], 0.05)


@pytest.mark.parametrize(
    ("pooling", "method"),
    [(layers.GlobalAveragePooling1D, "for 3 values"), (layers.GlobalMaxPooling1D, "its own loss")],
)
def test_a_pooled_head_has_a_closed_form_only_under_a_mean(pooling, method):
    model = stack(layers.Dense(3, name="head"), pooling(), shape=(10, 6))
    start = kg.initialize(model, X.reshape(200, 10, 6), LOGITS.reshape(200, 10, 3).mean(axis=1))
    assert method in start.layers["head"].reason


def test_a_head_whose_positions_do_not_map_to_the_targets_is_fitted_by_its_loss(scenes):
    x, y = scenes
    images = keras.Input(x.shape[1:])
    model = keras.Model(images, keras.ops.mean(layers.Conv2D(3, 1, name="head")(images), axis=1))
    assert "by its own loss" in kg.initialize(model, x, y[:, 0]).layers["head"].reason


def test_a_loss_of_your_own_may_take_any_targets():
    model = linear(layers.Dense(2))
    model.compile("adam", lambda y, output: output[:, 1] ** 2 + (y - output[:, 0]) ** 2)
    kg.initialize(model, X, LOGITS[:, 0])
    assert np.std(value(model(X))[:, 0] - LOGITS[:, 0]) < 0.05


def test_from_data_reaches_regression_and_pixels(scenes):
    counts = np.round(10 * LOGITS[:, 0])
    head = kg.FeatureSpecificInitializer.from_data(linear(layers.Identity()), X, counts, loss="mse")
    assert np.std((X @ head.prior.mean + head.prior.bias)[:, 0] - counts) < 0.4
    x, y = scenes
    backbone = stack(layers.Identity(), shape=x.shape[1:])
    head = kg.FeatureSpecificInitializer.from_data(backbone, x, y)
    penalty = kg.FeatureSpecificRegularizer(head.prior)
    layer = layers.Conv2D(3, 1, kernel_initializer=head, bias_initializer=head)
    assert np.mean(value(layer(x)).argmax(axis=-1) == y) > 0.98
    assert value(penalty(layer.kernel)) == 0 < value(penalty(2 * layer.kernel))


def test_a_tasks_own_preprocessor_is_applied():
    class Task(keras.Sequential):
        def preprocess_samples(self, x, y=None, sample_weight=None):
            return keras.utils.pack_x_y_sample_weight((x - 100) / 50, y, sample_weight)

    model = Task([keras.Input((6,)), layers.Dense(3)])
    kg.initialize(model, 50 * X + 100, LOGITS)
    assert_same([model(X)], [LOGITS], 0.05)


def test_curves_score_each_task(scenes):
    options = {"num_runs": 1, "num_steps": 2}
    model = linear(layers.Dense(3))
    curves = kg.diagnostics.training_curves(
        model, X, LOGITS, validation_data=(X, LOGITS), **options
    )
    assert (curves.metric, curves.mean[0]) == ("R²", pytest.approx(1, abs=1e-3))
    model = stack(*SEGMENTERS["wide"](), shape=scenes[0].shape[1:])
    curves = kg.diagnostics.training_curves(model, *scenes, validation_data=scenes, **options)
    assert curves.metric == "accuracy"
    assert curves.mean.min() > 0.98
