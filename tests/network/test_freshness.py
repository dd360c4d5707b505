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


@pytest.mark.parametrize("kind", ["biased", "normalized"])
def test_a_model_saved_before_training_is_fresh(kind, fashion, tmp_path):
    model = stack(*BACKBONES[kind](), layers.Flatten(), layers.Dense(10))
    loaded = reloaded(model, tmp_path)
    for each in (model, loaded):
        kg.initialize(each, *fashion[0], seed=0)
    assert_same(model.get_weights(), loaded.get_weights(), 1e-5)


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_start_is_fresh_only_in_the_program_that_made_it(kind, fashion, tmp_path):
    model = stack(*BACKBONES[kind](), layers.Flatten(), layers.Dense(10))
    kg.initialize(model, *fashion[0], seed=1)
    loaded = reloaded(model, tmp_path)
    with pytest.raises(ValueError, match="restart=True"):
        kg.initialize(loaded, *fashion[0])
    kg.initialize(loaded, *fashion[0], seed=0, restart=True)
    kg.initialize(model, *fashion[0], seed=0)
    assert_same(model.get_weights(), loaded.get_weights(), 1e-5)


def test_nothing_is_stored_in_the_weights(cnn):
    prior = kg.FeatureSpecificPrior(np.full(cnn.layers[-1].kernel.shape, 0.5), 1.0, noise=0)
    kg.initialize(cnn, priors={"head": prior})
    assert np.all(value(cnn.layers[-1].kernel) == 0.5)


def test_a_trained_layer_whose_first_inputs_are_always_zero_is_kept(fashion, tmp_path):
    x, y = fashion[0]
    x = x * (np.arange(14) >= 6)[:, None, None]
    hidden = [layers.Dense(64, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    model = stack(layers.Flatten(), *hidden, layers.Dense(10))
    kg.initialize(model, x, y)
    for each in (trained(model, x, y), reloaded(model, tmp_path)):
        with pytest.raises(ValueError, match="Nothing in this model is fresh"):
            kg.initialize(each, x, y)


class Backwards(keras.Model):
    """Its layers are made in the opposite order to their calls."""

    def __init__(self):
        super().__init__()
        self.last, self.first = layers.Dense(10), layers.Conv2D(8, 3, 2)

    def call(self, x):
        return self.last(keras.ops.reshape(keras.ops.stop_gradient(self.first(x)), (-1, 288)))


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_a_random_stem_beneath_a_trained_layer_is_kept(is_subclassed, fashion):
    x, y = fashion[0]
    body = Backwards()
    stem = body.first
    if not is_subclassed:
        body = stack(stem, layers.Flatten(), layers.Dense(10))
    stem.trainable = False
    trained(body, x, y)
    stem.trainable, before = True, stem.get_weights()
    start = kg.initialize(stack(body, layers.Dense(2, name="head")), x, y % 2)
    assert list(start) == ["head"]
    assert start.layers[stem.name].reason == "a trained layer depends on it"
    assert_same(before, stem.get_weights())


def test_the_statistics_of_a_trained_batch_norm_with_no_gamma_or_beta_are_kept(fashion):
    x, y = fashion[0]
    norm = layers.BatchNormalization(center=False, scale=False)
    body = trained(stack(norm, layers.Flatten(), layers.Dense(10)), x, y)
    before = norm.get_weights()
    kg.initialize(stack(body, layers.Dense(2)), x, y % 2)
    assert_same(before, norm.get_weights())


def test_a_fresh_tower_beside_a_trained_one_is_started(fashion):
    x, y = fashion[0]
    old = trained(stack(layers.Flatten(), layers.Dense(10)), x, y)

    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.adapter = layers.Conv2D(1, 1, name="adapter")
            self.new, self.old = layers.Conv2D(4, 7, 7, name="new"), old
            self.head = layers.Dense(10, name="head")

        def call(self, x):
            new = keras.ops.reshape(self.new(x), (-1, 16))
            return self.head(keras.ops.concatenate([new, self.old(self.adapter(x))], axis=1))

    assert list(kg.initialize(Towers(), x, y)) == ["new", "head"]


SOBEL = np.outer([1, 2, 1], [1, 0, -1]) / 8
BY_HAND = {
    "edges": np.stack([SOBEL, SOBEL.T], -1),
    "edges_in_every_direction": np.stack([np.rot90(SOBEL, k) / (1 + k // 4) for k in range(8)], -1),
    "a_few_numbers": np.random.default_rng(0).uniform(-0.4, 0.4, (3, 3, 2)),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", BY_HAND)
def test_a_small_kernel_set_by_hand_is_kept(name, is_loaded, tmp_path):
    kernel = BY_HAND[name][:, :, None]
    model = stack(
        layers.Conv2D(kernel.shape[-1], 3), layers.Flatten(), layers.Dense(9, name="head")
    )
    model.layers[0].kernel.assign(kernel)
    assert list(kg.initialize(reloaded(model, tmp_path) if is_loaded else model)) == ["head"]


def test_noise_set_by_hand_is_kept_beside_layers_that_were_built_here(cnn):
    stem = cnn.get_layer("stem")
    stem.kernel.assign(value(stem.kernel)[::-1].copy())
    assert list(kg.initialize(cnn)) == ["head"]


def test_a_fixed_blur_and_a_chosen_bias_do_not_keep_the_layers_beneath():
    blur, head = layers.DepthwiseConv2D(3, use_bias=False), layers.Dense(10)
    model = stack(layers.Conv2D(4, 3, name="stem"), blur, layers.Flatten(), head)
    blur.kernel.assign(np.tile(np.outer([1, 2, 1], [1, 2, 1])[..., None, None], (4, 1)) / 16)
    head.bias.assign(np.linspace(-1, 1, 10))
    assert list(kg.initialize(model)) == ["stem"]


def test_attention_set_by_hand_is_kept(fashion):
    inputs, attention = keras.Input((14, 14, 1)), layers.MultiHeadAttention(2, 4)
    tokens = layers.Reshape((-1, 8))(layers.Conv2D(8, 7, 7)(inputs))
    model = keras.Model(inputs, attention(tokens, tokens))
    attention.query_dense.kernel.assign(value(attention.key_dense.kernel)[::-1].copy())
    before = attention.get_weights()
    kg.initialize(model)
    assert_same(before, attention.get_weights())


def test_a_seed_generator_does_not_make_a_layer_look_loaded():
    noise = initializers.HeNormal(keras.random.SeedGenerator(0))
    model = stack(layers.Dense(30, kernel_initializer=noise), layers.Dense(3), shape=(20,))
    assert len(kg.initialize(model)) == 2


def test_a_new_head_on_a_model_whose_optimizer_has_stepped_is_fresh(cnn, fashion):
    x, y = fashion[0]
    trained(cnn, x, y).pop()
    cnn.add(layers.Dense(2, name="new"))
    assert list(kg.initialize(cnn, x, y % 2)) == ["new"]


def test_one_step_after_initialize_counts_as_training(cnn, fashion):
    x, y = fashion[0]
    kg.initialize(cnn, x, y)
    before = trained(cnn, x[:32], y[:32], keras.optimizers.SGD(1e-3)).get_weights()
    with pytest.raises(ValueError, match=r"Nothing in this model is fresh.*restart=True"):
        kg.initialize(cnn, x, y)
    assert_same(before, cnn.get_weights())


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


def test_diagnostics_draw_the_small_kernels_of_a_loaded_untrained_model(fashion, tmp_path):
    model = stack(layers.Conv2D(2, 3, name="stem"), layers.Flatten(), layers.Dense(10))
    scales = kg.diagnostics.activation_scales(reloaded(model, tmp_path), fashion[0][0], num_draws=3)
    assert np.ptp(scales["stem"].values) > 0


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
