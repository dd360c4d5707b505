"""What `initialize` leaves alone: trained weights, and starts that the author chose."""

import copy

import keras
import numpy as np
import pytest
from helpers import assert_same, stack, trained, value
from keras import initializers, layers

import keras_gabor as kg

BACKBONES = {
    "biased": lambda: [layers.Conv2D(8, 3, 2, activation="relu")],
    "normalized": lambda: [layers.Conv2D(8, 3, 2, use_bias=False), layers.BatchNormalization()],
    "bare": lambda: [layers.Conv2D(8, 5, 2, use_bias=False), layers.Conv2D(8, 3, use_bias=False)],
}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize("route", ["here", "loaded", "weights"])
@pytest.mark.parametrize("kind", BACKBONES)
def test_a_trained_backbone_gets_just_a_head(kind, route, fashion, tmp_path):
    x, y = fashion[0]
    backbone = stack(*BACKBONES[kind](), layers.Flatten())
    trained(stack(backbone, layers.Dense(10)), x, y)
    before = backbone.get_weights()
    if route == "loaded":
        backbone = reloaded(backbone, tmp_path)
    if route == "weights":
        backbone = stack(*BACKBONES[kind](), layers.Flatten())
        backbone.set_weights(before)
    model = stack(backbone, layers.Dense(2, name="head"))
    start = kg.initialize(model, x, y % 2)
    assert list(start) == ["head"]
    assert "trained" in start.layers[backbone.layers[0].name].reason
    assert_same(before, backbone.get_weights())
    for training in (False, True):
        assert np.mean(value(model(x, training=training)).argmax(axis=1) == y % 2) > 0.8


@pytest.mark.parametrize("is_initialized", [False, True])
@pytest.mark.parametrize("kind", BACKBONES)
def test_a_model_saved_before_training_is_fresh(kind, is_initialized, fashion, tmp_path):
    model = stack(*BACKBONES[kind](), layers.Flatten(), layers.Dense(10))
    if is_initialized:
        kg.initialize(model, *fashion[0], seed=1)
    loaded = reloaded(model, tmp_path)
    for each in (model, loaded):
        kg.initialize(each, *fashion[0], seed=0)
    assert_same(model.get_weights(), loaded.get_weights(), 1e-5)


def test_one_step_after_initialize_counts_as_training(cnn, fashion):
    x, y = fashion[0]
    kg.initialize(cnn, x, y)
    before = trained(cnn, x[:32], y[:32], keras.optimizers.SGD(1e-3)).get_weights()
    with pytest.raises(ValueError, match=r"Nothing in this model is fresh.*restart=True"):
        kg.initialize(cnn, x, y)
    assert_same(before, cnn.get_weights())


def test_restart_forgets_all_that_was_learned(fashion):
    x, y = fashion[0]
    rare = initializers.Constant(-2.0)
    body = [
        layers.Conv2D(4, 3, 2),
        layers.BatchNormalization(),
        layers.Reshape((-1, 4)),
        layers.LSTM(8),
        layers.Dense(10, kernel_initializer="zeros", bias_initializer=rare),
    ]
    model = trained(stack(*body), x, y)
    other = trained(copy.deepcopy(model), x, 9 - y)
    for each in (model, other):
        kg.initialize(each, x, restart=True, seed=0)
    assert_same(model.get_weights(), other.get_weights(), 1e-5)
    assert_same(body[-1].get_weights(), [np.zeros((8, 10)), np.full(10, -2.0)])


def test_restart_spares_frozen_layers(cnn, fashion):
    stem = trained(cnn, *fashion[0]).get_layer("stem")
    stem.trainable, before = False, stem.get_weights()
    assert list(kg.initialize(cnn, *fashion[0], restart=True)) == ["head"]
    assert_same(before, stem.get_weights())


def test_filters_set_by_hand_are_kept(cnn):
    stem = cnn.get_layer("stem")
    stem.kernel.assign(np.resize(np.float32([1, 0, -1]), stem.kernel.shape))
    assert list(kg.initialize(cnn)) == ["head"]


class Own(initializers.RandomNormal):
    def __call__(self, shape, dtype=None):
        return abs(super().__call__(shape, dtype))


@pytest.mark.parametrize(
    "initializer",
    ["zeros", "identity", "orthogonal", Own(), initializers.RandomUniform(0, 1)],
    ids=range(5),
)
def test_the_authors_kernel_is_kept(initializer, fashion):
    chosen = layers.Dense(12, kernel_initializer=initializer, name="chosen")
    model = stack(layers.Conv2D(4, 3, 2), layers.Flatten(), chosen, layers.Dense(10))
    before = chosen.get_weights()
    assert kg.initialize(model, *fashion[0]).layers["chosen"].action == "kept"
    assert_same(before, chosen.get_weights())


def test_the_authors_bias_and_gamma_are_kept_beside_fitted_kernels(fashion):
    x, y = fashion[0]
    stem = layers.Conv2D(8, 3, 2, bias_initializer=initializers.Constant(0.1))
    norm = layers.BatchNormalization(gamma_initializer=initializers.Constant(0.5))
    head = layers.Dense(10, bias_initializer=initializers.Constant(-4.6))
    model = stack(stem, norm, layers.ReLU(), layers.Flatten(), head)
    kg.initialize(model, x, y)
    for weight, start in ((stem.bias, 0.1), (norm.gamma, 0.5), (head.bias, -4.6)):
        np.testing.assert_array_equal(value(weight), np.float32(start))
    assert np.mean(value(model(x)).argmax(axis=1) == y) > 0.75


def test_white_noise_keeps_its_own_variance():
    small = layers.Dense(100, kernel_initializer=initializers.RandomNormal(stddev=1e-3))
    model = stack(layers.Dense(100, name="glorot"), small, shape=(300,))
    kg.initialize(model)
    deviations = [value(layer.kernel).std() for layer in model.layers]
    assert deviations == pytest.approx([np.sqrt(2 / 400), 1e-3], rel=0.03)


def test_a_layer_with_one_of_our_initializers_is_calibrated(fashion):
    upright = kg.GaborPrior(orientation=0.0)
    model = stack(layers.Conv2D(8, 5, kernel_initializer=kg.GaborInitializer(upright), name="stem"))
    assert kg.initialize(model, fashion[0][0])["stem"].orientation == upright.orientation
    assert_same([value(model(fashion[0][0])).mean(axis=(0, 1, 2))], [np.zeros(8)], 0.02)


def test_a_mapping_leaves_batch_norm_alone(fashion):
    backbone = stack(*BACKBONES["normalized"](), layers.Flatten())
    model = trained(stack(backbone, layers.Dense(10, name="head")), *fashion[0])
    before = model.get_weights()
    kg.initialize(model, *fashion[0], priors={"head": kg.VarianceScalingPrior()})
    assert_same(before[:-2], backbone.get_weights())
    assert not np.array_equal(before[-2], model.get_weights()[-2])


def test_diagnostics_keep_trained_layers_only_beside_fresh_ones(fashion):
    x, y = fashion[0]
    backbone = stack(layers.Conv2D(4, 3, 2, name="stem"), layers.Flatten())
    whole = trained(stack(backbone, layers.Dense(10)), x, y)
    for model, is_drawn in ((whole, True), (stack(backbone, layers.Dense(10)), False)):
        scales = kg.diagnostics.activation_scales(model, x, num_draws=3)
        assert (np.ptp(scales["stem"].values) > 0) == is_drawn


def test_the_report_says_what_was_not_found():
    model = stack(layers.Dense(4, name="first"), layers.Dense(2, trainable=False), shape=(3,))
    lines = str(kg.initialize(model)).splitlines()
    assert lines[1].split()[:2] == ["first", "drawn"]
    assert lines[2].endswith("kept    it does not train")
    assert lines[3].startswith("No stem was found")


@pytest.mark.parametrize("count", [0, 2])
def test_an_interrupt_leaves_all_weights_new(count, cnn, monkeypatch):
    expected = copy.deepcopy(cnn)
    kg.initialize(expected, seed=0)
    assign, calls = keras.Variable.assign, iter(range(100))
    weights = set(map(id, cnn.weights))

    def interrupted(variable, new):
        if id(variable) in weights and next(calls) == count:
            raise KeyboardInterrupt
        return assign(variable, new)

    monkeypatch.setattr(type(cnn.weights[0]), "assign", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kg.initialize(cnn, seed=0)
    assert_same(cnn.get_weights(), expected.get_weights())
