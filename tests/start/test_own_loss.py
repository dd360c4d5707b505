"""Heads that no closed form fits, against SciPy's optimum of the same loss or a known answer."""

import keras
import numpy as np
import pytest
from helpers import LOSS, assert_same, stack, value
from keras import layers, ops
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import keras_gabor as kg


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


X, NOISE = normal(2000, 4), normal(2000, 1, seed=1)
LINE = X[:, :1] - 0.5 * X[:, 1:2]


def started(*body, loss, x=X, y, **options):
    """Return the model, and what the table says of its last layer with weights."""
    model = stack(*body, shape=x.shape[1:])
    model.compile("adam", loss)
    start = kg.initialize(model, x, y, seed=0, **options)
    return model, list(start.layers.values())[-1].reason


def test_counts_get_the_poisson_regression():
    counts = np.random.default_rng(2).poisson(np.exp(0.7 * LINE - 2)).astype("float32")
    model, reason = started(layers.Dense(1, "exponential"), loss="poisson", y=counts)

    def deviance(weights):
        logs = X @ weights[:4] + weights[4]
        return np.mean(np.exp(logs) - counts[:, 0] * logs)

    best = optimize.minimize(deviance, np.zeros(5))
    assert deviance(np.concatenate(model.get_weights(), axis=None)) < best.fun + 0.003
    assert "by its own loss" in reason


@pytest.mark.parametrize("loss", ["mae", "huber", "log_cosh"])
@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_a_robust_loss_ignores_outliers(loss, scale):
    y = scale * (5 + LINE + 0.3 * NOISE)
    y[::100] = scale * 9999
    model, _ = started(layers.Dense(1), loss=loss, y=y)
    assert_allclose(value(model(X)) / scale, 5 + LINE, atol=0.3)


def test_quantiles_cover():
    levels = np.float32([0.1, 0.5, 0.9])

    def pinball(y, quantiles):
        errors, at = y - quantiles, ops.array(levels)
        return ops.mean(ops.maximum(at * errors, (at - 1) * errors), axis=-1)

    model, _ = started(layers.Dense(3), loss=pinball, y=LINE + NOISE)
    assert_allclose(value(model(X)).mean(axis=0), stats.norm.ppf(levels), atol=0.15)
    assert_allclose(np.mean(value(model(X)) > LINE + NOISE, axis=0), levels, atol=0.04)


def test_a_mean_with_a_variance():
    def gaussian(y, output):
        return output[:, 1] + 0.5 * ((y[:, 0] - output[:, 0]) * ops.exp(-output[:, 1])) ** 2

    y = LINE + np.exp(0.5 * X[:, 2:3] - 1) * NOISE
    kernel, bias = started(layers.Dense(2), loss=gaussian, y=y)[0].get_weights()
    assert_allclose(kernel, [[1, 0], [-0.5, 0], [0, 0.5], [0, 0]], atol=0.1)
    assert_allclose(bias, [0, -1], atol=0.1)


@pytest.mark.parametrize("missing", [-1.0, np.nan])
def test_labels_that_the_loss_masks(missing):
    def masked(y, probabilities):
        is_known = y >= 0
        losses = ops.binary_crossentropy(ops.where(is_known, y, 0.0), probabilities)
        return ops.mean(ops.cast(is_known, "float32") * losses, axis=-1)

    y = np.where(normal(2000, 3, seed=2) < 0.3, missing, X[:, :3] > 0).astype("float32")
    model, _ = started(layers.Dense(3, "sigmoid"), loss=masked, y=y)
    assert np.mean((value(model(X)) > 0.5) == (X[:, :3] > 0)) > 0.95


def test_a_weighted_loss_moves_the_decision_as_bayes_says():
    def weighted(y, logits):
        return ops.mean((1 + 8 * y) * ops.binary_crossentropy(y, logits, from_logits=True), axis=-1)

    y = (np.random.default_rng(2).random((2000, 1)) < special.expit(LINE - 1)).astype("float32")
    _, bias = started(layers.Dense(1), loss=weighted, y=y)[0].get_weights()
    assert bias == pytest.approx(np.log(9) - 1, abs=0.25)


def test_sample_weights_count_under_any_loss():
    y, weights = (
        np.where(np.arange(2000)[:, None] % 3, -LINE, LINE),
        9.0 ** (np.arange(2000) % 3 < 1),
    )
    model, _ = started(layers.Dense(1), loss="mae", y=y, sample_weight=weights)
    assert_allclose(value(model(X)), LINE, atol=0.2)


MAPS = normal(200, 6, 6, 4)
SHUFFLE = [layers.Reshape((6, 6, 2, 2)), layers.Permute((1, 3, 2, 4)), layers.Reshape((12, 12, 1))]


@pytest.mark.parametrize(
    ("width", "tail"),
    [(4, SHUFFLE), (4, [layers.Flatten()]), (1, [layers.Permute((2, 1, 3))])],
    ids=["pixel_shuffle", "flatten", "transpose"],
)
def test_a_head_is_fitted_through_a_rearrangement(width, tail):
    teacher = stack(layers.Conv2D(width, 1), *tail, shape=(6, 6, 4))
    y = value(teacher(MAPS)).astype("float32")
    model, _ = started(layers.Conv2D(width, 1), *tail, loss="mse", x=MAPS, y=y)
    assert_same(model.get_weights(), teacher.get_weights(), 0.03)


def test_each_of_two_heads_gets_its_own_solver():
    inputs = keras.Input((4,))
    outputs = {"class": layers.Dense(2)(inputs), "value": layers.Dense(1)(inputs)}
    model, labels = keras.Model(inputs, outputs), (X[:, 3] > 0).astype("int32")
    model.compile("adam", {"class": LOSS, "value": "mae"})
    kg.initialize(model, X, {"class": labels, "value": LINE}, seed=0)
    assert np.mean(value(model(X)["class"]).argmax(axis=1) == labels) > 0.97
    assert_allclose(value(model(X)["value"]), LINE, atol=0.1)


def test_masked_steps_do_not_count():
    x = normal(300, 10, 3)
    y = x[..., :1].copy()
    x[:, 4:], y[:, 4:] = 0, 99
    model, _ = started(layers.Masking(), layers.Dense(1), loss="mae", x=x, y=y)
    assert_allclose(value(model(x))[:, :4], y[:, :4], atol=0.05)


@pytest.mark.tensorflow
def test_strings_under_a_loss_with_no_closed_form():
    words, y = np.array(["good film", "a bad film"] * 100, object), np.arange(200) % 2.0
    body = [layers.TextVectorization(vocabulary=["good", "bad"]), layers.Embedding(4, 4)]
    top = [layers.GlobalAveragePooling1D(), layers.Dense(8, "relu"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="string"), *body, *top])
    model.compile("adam", "mae")
    kg.initialize(model, words, y, seed=0)
    good, bad = model.predict(words[:2], verbose=0)
    assert good < bad


def test_only_the_bias_is_set_where_the_features_say_nothing():
    y = 7 + NOISE
    model, reason = started(layers.Dense(1), loss="mse", y=y)
    assert "bias only" in reason
    assert value(model(X)).mean() == pytest.approx(y.mean(), abs=0.05)
    assert value(model(X)).std() < 0.25


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_a_head_is_not_saturated_though_that_is_the_best_constant(activation):
    y = (normal(2000, 8, seed=2) > 1).astype("float32")
    model, _ = started(layers.Dense(8, activation), loss="mae", y=y)
    assert value(model(X)).mean(axis=0).min() > 0.004


def test_an_embedding_is_left_as_drawn():
    def contrastive(labels, points):
        same = ops.cast(ops.reshape(labels, (-1, 1)) == ops.reshape(labels, (1, -1)), "float32")
        scores = ops.log_softmax(points @ ops.transpose(points))
        return -ops.sum(same * scores, axis=1) / ops.sum(same, axis=1)

    model, reason = started(layers.Dense(16, "relu"), loss=contrastive, y=X.argmax(axis=1))
    assert "not fitted" in reason
    assert value(model(X)).max(axis=0).min() > 0


def test_a_loss_with_no_least_value_leaves_a_head_of_the_usual_size():
    y = np.sign(LINE)
    model, _ = started(layers.Dense(8, "relu"), layers.Dense(1), loss=lambda y, z: -y * z, y=y)
    assert np.abs(value(model(X))).max() < 10


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_a_head_is_no_larger_than_its_draw_over_a_fresh_layer_only(loss):
    y, norms = 3 * LINE, {}
    for trainable in (True, False):
        body = layers.Dense(200, "relu", kernel_initializer="random_normal", trainable=trainable)
        model, reason = started(body, layers.Dense(1), loss=loss, y=y)
        norms[trainable] = np.linalg.norm(value(model.layers[-1].kernel))
        assert ("scaled by" in reason) == trainable
        assert value(model(X)).mean() == pytest.approx(y.mean(), abs=0.2)
    assert norms[True] == pytest.approx(np.sqrt(2 * 200 / 201), rel=0.15)  # Glorot's.
    assert np.std(value(model(X)) - y) < 0.1 * y.std()


def test_large_targets_get_a_head_that_is_large_in_proportion():
    model, _ = started(layers.Dense(64, "relu"), layers.Dense(1), loss="mse", y=5000 + 1000 * LINE)
    assert np.linalg.norm(value(model.layers[-1].kernel)) > 100


def test_a_restorer_starts_as_a_good_linear_filter(fashion):
    clean = fashion[0][0]
    noisy = clean + 0.05 * normal(*clean.shape)
    body = [layers.Conv2D(n, 3, padding="same", activation="relu") for n in (8, 8)]
    plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHead(max_norm=None))
    options = {"loss": "mse", "x": noisy, "y": clean, "priors": plan}
    model, _ = started(*body, layers.Conv2D(1, 3, padding="same"), **options)
    assert np.mean((value(model(noisy)) - clean) ** 2) < 1.5 * 0.05**2
