"""What every step must do, and what must hold for every kind of layer."""

import dataclasses

import keras
import numpy as np
import pytest
import scipy
from helpers import assert_same, stack, trained, value
from keras import layers
from numpy.testing import assert_allclose

import keras_gabor as kg
from keras_gabor import steps
from keras_gabor.network.kinds import KINDS, kind_of
from keras_gabor.network.patches import Patches

DEFAULT = kg.Plan.from_preset("gabor")


class AddPositions(layers.Layer):
    def __init__(self, initializer="random_normal", **kwargs):
        super().__init__(**kwargs)
        self.start = initializer

    def build(self, shape):
        self.table = self.add_weight((1, *shape[1:]), self.start)

    def call(self, x):
        return x + self.table


class EmbedPositions(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.Embedding(49, 8, name="positions")

    def build(self, shape):
        self.inner.build((49,))

    def call(self, x):
        return x + self.inner(keras.ops.arange(49))


def everything():
    """A model in which each step has something to do."""
    images = keras.Input((14, 14, 1))
    x = layers.Conv2D(8, 2, 2, activation="relu")(images)
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", activation="relu")(x))
    x = layers.Conv2D(8, 1, activation="relu")(layers.DepthwiseConv2D(3, padding="same")(x))
    x = AddPositions()(layers.Reshape((49, 8))(x))
    x = x + layers.MultiHeadAttention(2, 4)(x, x)
    x = layers.Dense(24, "relu")(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(10)(x))


def table_network():
    body = [layers.Embedding(10, 4), layers.Flatten(), layers.Dense(16, "relu")]
    return stack(*body, layers.Dense(10), shape=(1,))


def deep_network():
    blocks = [(layers.Dense(32), layers.BatchNormalization(), layers.ReLU()) for _ in range(20)]
    return stack(layers.Flatten(), *keras.tree.flatten(blocks), layers.Dense(10))


@pytest.fixture(params=DEFAULT.all_steps(), ids=lambda step: type(step).__name__)
def step(request):
    return request.param


def only(step):
    # Balance acts on a large head.
    others = [steps.FitHead(max_norm=None)] if isinstance(step, steps.Balance) else []
    return kg.Plan(rest=None, stem=kg.GaborPrior(), steps=[*others, step])


def test_every_exported_step_is_in_the_default_plan():
    exported = {getattr(steps, name) for name in steps.__all__}
    exported = {
        kind for kind in exported if isinstance(kind, type) and issubclass(kind, steps.Step)
    } - {steps.Step}
    assert exported == {type(step) for step in DEFAULT.all_steps()}


def test_a_step_is_immutable_and_checks_each_setting(step):
    for field in dataclasses.fields(step):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(step, field.name, 1)
        with pytest.raises(ValueError, match=field.name):
            dataclasses.replace(step, **{field.name: "wrong"})


def test_a_step_acts_follows_the_seed_and_reports(step, fashion, monkeypatch):
    model, results = everything(), []
    x, y = (part[:100] for part in fashion[0])
    if isinstance(step, steps.FitEmbeddings | steps.CalibrateDense):
        model, x = table_network(), y[:, None].astype("int32")
    if isinstance(step, steps.ShiftBatchNorm):
        model = deep_network()
    for is_off in (False, False, True):
        if is_off:
            monkeypatch.setattr(type(step), "apply", lambda self, draft: None)
        report = str(kg.initialize(model, x, y, priors=only(step), seed=0))
        results.append((report, np.concatenate(model.get_weights(), axis=None)))
    assert np.isfinite(results[0][1]).all()
    assert_same([results[0][1]], [results[1][1]], 1e-5)
    assert not np.allclose(results[0][1], results[2][1], 1e-3)
    assert results[0][0] != results[2][0]


def test_a_step_needs_no_data_and_keeps_frozen_layers(step, fashion):
    backbone = everything()
    backbone.trainable, before = False, backbone.get_weights()
    model = stack(backbone, layers.Dense(10))
    for data in ((), (fashion[0][0][:50], fashion[0][1][:50])):
        kg.initialize(model, *data, priors=only(step))
        assert_same(before, backbone.get_weights())


def test_no_step_touches_trained_layers(fashion):
    x, y = (part[:64] for part in fashion[0])
    backbone = trained(everything(), x, y)
    before = backbone.get_weights()
    kg.initialize(stack(backbone, layers.Dense(10)), x, y)
    assert_same(before, backbone.get_weights())


class SelfAttention(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.MultiHeadAttention(2, 3)

    def build(self, shape):
        self.inner.build(shape, shape)

    def call(self, x):
        return self.inner(x, x)


EXAMPLES = {
    "dense": lambda: (layers.Dense(4), (5,)),
    "convolution": lambda: (layers.Conv3D(4, 2), (3, 3, 3, 2)),
    "depthwise": lambda: (layers.DepthwiseConv1D(3, depth_multiplier=2), (6, 2)),
    "separable": lambda: (layers.SeparableConv2D(4, 3), (5, 5, 2)),
    "transposed": lambda: (layers.Conv2DTranspose(4, 3, 2), (3, 3, 2)),
    "convolutional_lstm": lambda: (layers.ConvLSTM1D(3, 3), (2, 6, 2)),
    "recurrent": lambda: (layers.Bidirectional(layers.LSTM(3)), (4, 2)),
    "time_distributed": lambda: (layers.TimeDistributed(layers.Conv1D(3, 3)), (2, 6, 2)),
    "spectral_normalization": lambda: (layers.SpectralNormalization(layers.Dense(4)), (5,)),
    "batch_norm": lambda: (layers.BatchNormalization(), (5,)),
    "normalization": lambda: (layers.LayerNormalization(), (5,)),
    "attention": lambda: (SelfAttention(), (4, 6)),
    "einsum": lambda: (layers.EinsumDense("ab,bcd->acd", (2, 3), bias_axes="d"), (5,)),
    "embedding": lambda: (layers.Embedding(7, 3), (4,)),
    "flatten": lambda: (layers.Flatten(), (3, 2)),
}


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_kind_of_layer_is_started_and_then_kept(kind):
    layer, shape = EXAMPLES[kind.name]()
    assert kind_of(getattr(layer, "inner", layer)) is kind
    model = stack(layer, layers.Flatten(), layers.Dense(2, name="head"), shape=shape)
    x = np.random.default_rng(0).integers(7, size=(64, *shape)).astype("float32")
    y = np.arange(64) % 2
    x[y == 1] //= 3
    x = x if kind.name == "embedding" else x / 6
    start = kg.initialize(model, x, y)
    assert {layer.name + part.suffix for part in kind.parts} <= set(start)
    assert not any("trained" in note.reason for note in start.layers.values())
    assert np.mean(value(model(x)).argmax(axis=1) == y) > 0.6

    before = trained(model, x, y).get_weights()[:-2]
    new = stack(layer, layers.Flatten(), layers.Dense(2, name="head"), shape=shape)
    assert list(kg.initialize(new, x, y)) == ["head"]
    assert_same(before, layer.get_weights())


@pytest.mark.parametrize("size", [5, 41])
def test_a_signals_stem_sees_what_differs_between_its_channels(size):
    stem = layers.Conv1D(32, size)
    kg.initialize(stack(stem, layers.Flatten(), layers.Dense(2), shape=(64, 3)), seed=0)
    spectra = np.fft.rfft(value(stem.kernel), 64, axis=0)[16:]  # The upper half of the band.
    differences = spectra - spectra.mean(axis=1, keepdims=True)
    share = np.sum(np.abs(differences) ** 2) / np.sum(np.abs(spectra) ** 2)
    assert 0.45 < share < 0.85  # That of white noise is two thirds.


@pytest.mark.parametrize(("loss", "stddev"), [("mse", 0.16), ("binary_crossentropy", 0.4)])
def test_a_recurrent_regression_starts_with_small_features(loss, stddev):
    x = np.random.default_rng(0).standard_normal((300, 12, 1)).astype("float32")
    stem = layers.Conv1D(4, 5)
    model = stack(stem, layers.GRU(4), layers.Dense(1, "sigmoid"), shape=(12, 1))
    model.compile("adam", loss)
    y = scipy.special.expit(x[:, -1]) if loss == "mse" else x[:, -1] > 0
    kg.initialize(model, x, y.astype("float32"), seed=0)
    assert value(stem(x)).std() == pytest.approx(stddev, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "same"},
        {"strides": 3},
        {"dilation_rate": 2, "padding": "same"},
        {"dilation_rate": 2, "padding": "causal"},
    ],
)
def test_patches_times_the_kernel_are_the_convolution(options):
    x = np.random.default_rng(0).normal(size=(2, 11, 3)).astype("float32")
    layer = layers.Conv1D(5, 4, use_bias=False, **options)
    expected, patches = value(layer(x)), Patches(layer, x)
    found = patches.take(np.arange(len(patches))) @ value(layer.kernel).reshape(-1, 5)
    assert_allclose(found.reshape(*patches.positions, 5), expected, atol=1e-5)


class Cut(layers.Layer):
    def call(self, images):
        return keras.ops.reshape(keras.ops.image.extract_patches(images, 2), (-1, 49, 4))


def test_a_transformer_with_a_dense_stem_and_an_embedding_of_positions(fashion):
    attention = SelfAttention()
    body = [Cut(), layers.Dense(8, name="stem"), EmbedPositions(), attention, layers.Flatten()]
    start = kg.initialize(stack(*body, layers.Dense(10)), *fashion[0])
    assert isinstance(start["stem"], kg.GaborPrior)
    table = value(body[2].inner.embeddings).reshape(7, 7, 8)
    assert np.std(table[:, 1:] - table[:, :-1]) < 0.7 * table.std()
    query, key, values, output = map(value, attention.weights[::2])
    assert np.einsum("whd,whd->h", query, key).min() > 1
    assert np.einsum("whd,hdw->", values, output) < -1


@pytest.mark.parametrize(("has_skip", "deviation"), [(False, 3), (True, 1)])
def test_a_stem_is_larger_only_if_batch_norm_hides_all_of_it(has_skip, deviation, fashion):
    images, stem = keras.Input((14, 14, 1)), layers.Conv2D(4, 3)
    x = stem(images)
    normalized = layers.BatchNormalization()(x)
    kg.initialize(keras.Model(images, normalized + x if has_skip else normalized), fashion[0][0])
    assert value(stem(fashion[0][0])).std() == pytest.approx(deviation, rel=0.03)


def test_a_table_of_positions_that_the_author_zeroed_is_kept():
    positions = AddPositions("zeros")
    kg.initialize(stack(layers.Conv2D(8, 2, 2), layers.Reshape((49, 8)), positions))
    assert not value(positions.table).any()


@pytest.mark.parametrize(
    "settings", [{"head": "gabor"}, {"rest": "he"}, {"num_hidden": -1}, {"steps": [len]}]
)
def test_a_plan_checks_its_arguments(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kg.Plan(**settings)


def test_one_setting_of_the_default_plan_can_be_changed():
    changed = DEFAULT.with_steps(steps.Balance(curvature=3)).all_steps()
    assert set(changed) - set(DEFAULT.all_steps()) == {steps.Balance(curvature=3)}
    assert len(changed) == len(DEFAULT.all_steps())
    for plan in (DEFAULT.replace(num_hidden=0), DEFAULT.without_steps(steps.FitHiddenFilters)):
        assert set(DEFAULT.all_steps()) - set(plan.all_steps()) == {steps.FitHiddenFilters()}
