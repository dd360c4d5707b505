"""Targets, weights and losses mean what they mean to `fit`."""

import functools

import keras
import numpy as np
import pytest
from helpers import assert_same, stack, value
from keras import layers, losses, ops

import keras_gabor as kg
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL, GAUSSIAN
from keras_gabor.likelihoods.probes import family_of_loss
from keras_gabor.network.outputs import Output

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 6)).astype("float32")
LABELS, SIZES = X[:, :3].argmax(axis=1), 10 * X[:, 3:4]


def misleading_name_binary_categorical(targets, predictions):
    return ops.mean(ops.abs(targets - predictions), axis=-1)


FAMILIES = {
    GAUSSIAN: [
        *map(losses.get, ["mse", "mae", "mape", "msle", "huber", "log_cosh", "poisson"]),
        losses.CosineSimilarity(),
        misleading_name_binary_categorical,
        lambda targets, predictions: ops.square(targets - ops.clip(predictions, 0, 1)),
    ],
    BERNOULLI: [
        losses.BinaryCrossentropy(from_logits=True),
        losses.BinaryFocalCrossentropy(from_logits=True),
        losses.Hinge(),
        losses.SquaredHinge(),
        losses.Dice(),
        functools.partial(ops.binary_crossentropy, from_logits=True),
    ],
    CATEGORICAL: [
        losses.CategoricalCrossentropy(),
        losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        losses.CategoricalFocalCrossentropy(from_logits=True),
        losses.CategoricalHinge(),
        losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
    ],
    None: [lambda targets, predictions: ops.sum(0 * predictions), losses.CTC()],
}


@pytest.mark.parametrize("shape", [(2,), (4, 3)])
@pytest.mark.parametrize("family", FAMILIES, ids=range(4))
def test_a_loss_is_known_by_what_it_does(family, shape):
    found = [family_of_loss(loss, Output("head", 0, shape)) for loss in FAMILIES[family]]
    assert found == [family] * len(found)


@pytest.mark.parametrize(("link", "family"), [("sigmoid", BERNOULLI), ("linear", GAUSSIAN)])
def test_a_loss_of_probabilities_takes_logits_only_through_a_link(link, family):
    assert family_of_loss(losses.BinaryCrossentropy(), Output("head", 0, (3,), link=link)) is family


@pytest.mark.parametrize("loss", ["crossentropy", "ce", ["sparse_categorical_crossentropy"]])
def test_every_spelling_of_a_loss_gives_the_same_start(loss):
    models = [stack(layers.Dense(3, "softmax"), shape=(6,)) for _ in range(2)]
    for model, each in zip(models, (loss, losses.SparseCategoricalCrossentropy()), strict=True):
        model.compile("adam", each)
        kg.initialize(model, X, LABELS, seed=0)
    assert_same(*(model.get_weights() for model in models))


def two_outputs(as_dict=False):
    inputs = keras.Input((6,))
    outputs = {
        "size": layers.Dense(1, name="size")(inputs),
        "kind": layers.Dense(3, "softmax", name="kind")(inputs),
    }
    return keras.Model(inputs, outputs if as_dict else list(outputs.values()))


SPARSE = "sparse_categorical_crossentropy"
UNUSED = {
    "no_loss": (False, {"loss": [None, SPARSE]}, [SIZES, LABELS]),
    "no_target": (False, {"loss": [None, SPARSE]}, [LABELS]),
    "none_as_target": (False, {"loss": [None, SPARSE]}, [None, LABELS]),
    "no_key": (True, {"loss": {"kind": SPARSE}}, {"kind": LABELS}),
    "zero_weight": (False, {"loss": ["mse", SPARSE], "loss_weights": [0, 1]}, [SIZES, LABELS]),
    "zero_weight_by_name": (
        False,
        {"loss": {"kind": SPARSE, "size": "mse"}, "loss_weights": {"kind": 2.0, "size": 0.0}},
        {"kind": LABELS, "size": SIZES},
    ),
    "uncompiled_list": (False, None, [None, LABELS]),
    "uncompiled_names": (False, None, {"kind": LABELS}),
    "uncompiled_dict": (True, None, {"kind": LABELS}),
}


@pytest.mark.parametrize("name", UNUSED)
def test_only_the_outputs_that_count_are_fitted(name):
    as_dict, arguments, y = UNUSED[name]
    model = two_outputs(as_dict)
    if arguments:
        model.compile("adam", **arguments)
    start = kg.initialize(model, X, y)
    assert (start.layers["size"].action, start.layers["kind"].action) == ("drawn", "fitted")
    assert np.mean(value(model.get_layer("kind")(X)).argmax(axis=1) == LABELS) > 0.9


@pytest.mark.parametrize("form", ["list", "dict", "names"])
def test_each_output_gets_its_own_sample_weights(form):
    is_good = np.arange(len(X)) % 2 == 0
    y = {"size": np.where(is_good[:, None], SIZES, 99), "kind": np.where(is_good, 0, LABELS)}
    weights = {"size": 1.0 * is_good, "kind": 1.0 - is_good}
    if form == "list":
        y, weights = list(y.values()), list(weights.values())
    model = two_outputs(as_dict=form == "dict")
    kg.initialize(model, X, y, sample_weight=weights)
    assert_same([model.get_layer("size")(X)], [SIZES], 0.2)
    assert np.mean(value(model.get_layer("kind")(X)).argmax(axis=1) == LABELS) > 0.9


def test_a_lone_output_takes_its_targets_by_name():
    model = stack(layers.Dense(3, name="kind"), shape=(6,))
    model = keras.Model(model.inputs[0], model.outputs[0])
    assert kg.initialize(model, X, {"kind": LABELS}).layers["kind"].action == "fitted"


def test_class_weights_take_the_last_axis_of_one_hot_pixels():
    x, classes = RANDOM.normal(size=(64, 4, 4, 2)), RANDOM.integers(3, size=(64, 4, 4))
    model = stack(layers.Conv2D(3, 1, activation="softmax"), shape=(4, 4, 2))
    model.compile("adam", "categorical_crossentropy")
    kg.initialize(model, x, np.eye(3)[classes], class_weight={2: 20.0})
    assert value(model(x))[..., 2].mean() == pytest.approx(20 / 22, abs=0.03)
