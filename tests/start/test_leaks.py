"""No label that `fit` validates on is in the start."""

import copy

import keras
import numpy as np
import pytest
from helpers import LOSS, accuracy, assert_same, stack, value
from keras import layers

import keras_gabor as kg

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(195, 400)), RANDOM.integers(2, size=195)
X += 0.07 * (
    Y[:, None] - 0.5
)  # Just enough signal that the head is fitted, and memorizes the rest.


def compiled(*hidden):
    model = stack(*hidden, layers.Dense(2, name="head"), shape=(400,))
    model.compile(keras.optimizers.Adam(0.0), LOSS, metrics=["accuracy"])
    return model


def started_on(count, **options):
    model = compiled()
    kg.initialize(model, X[:count], Y[:count], seed=0, **options)
    return model


def test_validation_split_leaves_out_the_rows_that_fit_does():
    seen = []

    class Counting(keras.Sequential):
        def evaluate(self, x, **options):
            seen.append(len(x))
            return {}

    model = Counting([layers.Dense(2)])
    model.compile("adam", LOSS)
    model.fit(X, Y, validation_split=0.3, verbose=0)
    expected = started_on(len(X) - seen[0])
    assert_same(started_on(None, validation_split=0.3).get_weights(), expected.get_weights())
    backbone = stack(layers.Identity(), shape=(400,))
    heads = [
        kg.FeatureSpecificInitializer.from_data(backbone, X, Y, validation_split=0.3),
        kg.FeatureSpecificInitializer.from_data(backbone, X[: -seen[0]], Y[: -seen[0]]),
    ]
    assert heads[0].prior == heads[1].prior


def test_a_start_on_every_row_would_leak():
    assert accuracy(started_on(None), X[136:], Y[136:]) > 0.9


FITS = {
    "by_keyword": lambda model: model.fit(X, Y, validation_split=0.3),
    "by_position": lambda model: model.fit(X, Y, 32, 1, 2, None, 0.3),
    "in_another_type": lambda model: model.fit(x=X.astype("float32"), y=Y, validation_split=0.3),
    "by_hand": lambda model: model.fit(X[:136], Y[:136], validation_data=(X[136:], Y[136:])),
}


@pytest.mark.parametrize("split", [0.0, 0.1])
@pytest.mark.parametrize("name", FITS)
def test_fit_makes_the_start_again_on_its_training_rows(name, split, capsys):
    model = started_on(None, validation_split=split)
    history = FITS[name](model).history
    assert history["val_accuracy"][0] < 0.7
    assert_same(model.get_weights(), started_on(136).get_weights(), 1e-6)
    assert "ran again on the training rows" in capsys.readouterr().out
    assert "fit" not in vars(model)


def test_a_start_from_a_data_set_is_made_again_too():
    model = compiled()
    batches = [(X[start : start + 39], Y[start : start + 39]) for start in range(0, 195, 39)]
    kg.initialize(model, iter(batches), seed=0)
    model.fit(X, Y, validation_split=0.3, verbose=0)
    assert_same(model.get_weights(), started_on(136).get_weights(), 1e-6)


def test_the_penalty_and_the_report_follow_the_new_start():
    model = compiled()
    start = kg.initialize(model, X, Y, seed=0)
    kg.regularize(model, num_examples=10)
    model.optimizer.learning_rate = 0.01
    history = model.fit(X, Y, validation_split=0.3, epochs=10, verbose=0).history
    assert history["val_accuracy"][-1] < 0.7
    assert "Sampled from 136 examples" in str(start)
    assert model.get_layer("head").kernel_regularizer.prior == start["head"]


@pytest.mark.parametrize(
    ("count", "split", "options"),
    [
        (None, 0.3, {"validation_split": 0.3}),
        (None, 0.3, {"validation_split": 0.1}),
        (100, 0.0, {"validation_split": 0.3}),
        (None, 0.0, {"validation_data": (X, Y)}),
        (None, 0.0, {"validation_data": (X + 1, Y), "validation_split": 0.3}),
        (None, 0.0, {}),
    ],
    ids=range(6),
)
def test_a_start_that_leaks_nothing_is_left_alone(count, split, options, capsys):
    model = started_on(count, validation_split=split)
    before = model.get_weights()
    model.fit(X, Y, **options)
    assert_same(before, model.get_weights())
    assert "keras_gabor" not in capsys.readouterr().out


def test_weights_loaded_after_the_start_are_left_alone():
    model, other = started_on(None), compiled().get_weights()
    model.set_weights(other)
    model.fit(X, Y, validation_split=0.3, verbose=0)
    assert_same(other, model.get_weights())


CHANGES = {
    "assigned": lambda model, layer: layer.kernel.assign(2 * value(layer.kernel)),
    "frozen": lambda model, layer: setattr(layer, "trainable", False),
    "all_frozen": lambda model, layer: setattr(model, "trainable", False),
    "drawn": lambda model, layer: kg.initialize(model, priors={layer: kg.VarianceScalingPrior()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_start_that_was_partly_changed_stops_fit(change):
    model = compiled(layers.Dense(8))
    kg.initialize(model, X, Y)
    CHANGES[change](model, model.layers[0])
    before = model.get_weights()
    with pytest.raises(ValueError, match="Pass `initialize` the same `validation_split`"):
        model.fit(X, Y, validation_split=0.3, verbose=0)
    assert_same(before, model.get_weights())


def test_making_the_start_again_spares_a_backbone_that_was_unfrozen_meanwhile():
    backbone = layers.Dense(8)
    model = compiled(backbone)
    backbone.bias.assign(np.ones(8))
    backbone.trainable, before = False, backbone.get_weights()
    kg.initialize(model, X, Y, restart=True)
    backbone.trainable = True
    model.fit(X, Y, validation_split=0.3, verbose=0)
    assert_same(before, backbone.get_weights())


def test_the_guard_is_not_saved_and_survives_a_failed_fit():
    model = started_on(None)
    model.optimizer.build(model.trainable_variables)
    assert "fit" not in vars(copy.deepcopy(model))
    with pytest.raises(TypeError):
        model.fit(X, Y, epoch=1)
    assert model.fit(X, Y, validation_split=0.3, verbose=0).history["val_accuracy"][0] < 0.7


@pytest.mark.parametrize("split", [-0.1, 1.0, 2, "a fifth"])
def test_a_bad_split_is_named(split):
    with pytest.raises(ValueError, match="validation_split"):
        started_on(None, validation_split=split)


def test_a_split_needs_arrays():
    with pytest.raises(ValueError, match="`validation_split` needs arrays"):
        kg.initialize(compiled(), iter([(X, Y)]), validation_split=0.2)
