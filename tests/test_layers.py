import keras
import numpy as np
import pytest
from helpers import accuracy, assert_same, assert_true_gradient, penalty, stack, value
from keras import layers, ops

import keras_gabor as kg

RANKS = {
    1: (kg.GaborConv1D, layers.Conv1D),
    2: (kg.GaborConv2D, layers.Conv2D),
    3: (kg.GaborConv3D, layers.Conv3D),
}
every_rank = pytest.mark.parametrize("rank", RANKS)


def inputs(rank, channels=3):
    return np.random.default_rng(0).normal(size=(2, *[9] * rank, channels)).astype("float32")


@every_rank
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("channels", [1, 3, 6])
def test_starts_as_the_priors_draw(rank, preset, channels):
    layer = RANKS[rank][0](8, 7, prior=preset, seed=3)
    layer.build(inputs(rank, channels).shape)
    draw = kg.GaborPrior.from_preset(preset).sample((*[7] * rank, channels, 8), seed=3)
    assert_same([layer.kernel], [draw], 1e-3)


@pytest.mark.parametrize(("filters", "size"), [(32, 80), (16, 401), (64, 33), (8, 5)])
def test_the_1d_bank_passes_every_frequency_and_the_mean(filters, size):
    layer = kg.GaborConv1D(filters, size)
    layer.build((None, 1000, 1))
    gains = np.abs(np.fft.rfft(value(layer.kernel)[:, 0], 2048, axis=0))
    best = (gains / gains.max(axis=0)).max(axis=1)
    assert best[0] > 0.2
    assert best[20:-20].min() > 0.4
    assert layer.get_config()["filter_bank"]


@every_rank
@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "same", "activation": "relu"},
        {"dilation_rate": 2, "use_bias": False},
        {"groups": 3},
    ],
)
def test_converts_to_an_equal_convolution(rank, options):
    kind, plain_kind = RANKS[rank]
    layer = kind(6, (3, 5, 2)[:rank], bias_initializer="ones", **options)
    outputs = layer(inputs(rank))
    plain = layer.to_conv2d() if rank == 2 else layer.to_conv()
    assert type(plain) is plain_kind
    assert_same([plain(inputs(rank))], [outputs], 1e-5)


def test_causal_padding_sees_no_future():
    layer, x = kg.GaborConv1D(4, 5, padding="causal"), inputs(1)
    changed = np.concatenate([x[:, :6], -x[:, 6:]], axis=1)
    assert_same([layer(changed)[:, :6]], [layer(x)[:, :6]], 1e-6)
    assert np.abs(value(layer(changed) - layer(x))[:, 6]).max() > 0.01


@every_rank
def test_every_parameter_gets_its_true_gradient(rank):
    layer = RANKS[rank][0](4, 5, use_bias=False, seed=0)
    layer.build(inputs(rank).shape)
    probe = np.random.default_rng(0).normal(size=layer.kernel.shape).astype("float32")
    for weight in layer.trainable_weights:

        def loss(tensor, weight=weight):
            with keras.StatelessScope([(weight, tensor)]):
                return ops.sum(layer.kernel * ops.convert_to_tensor(probe))

        assert_true_gradient(loss, value(weight).astype("float32"), 5e-3)


@pytest.mark.parametrize(("rank", "size"), [(1, 251), (2, 11), (3, 5)])
def test_no_weight_moves_the_kernel_much_more_than_a_plain_one_does(rank, size):
    """That keeps SGD stable at the rates that suit a plain convolution."""
    layer = RANKS[rank][0](16, size, use_bias=False, seed=0)
    layer.build((None, *[size] * rank, 1))
    start = value(layer.kernel)
    for weight in layer.trainable_weights:
        with keras.StatelessScope([(weight, weight + 0.01)]):
            moves = (value(layer.kernel) - start).reshape(-1, 16)
        assert np.linalg.norm(moves, axis=0).max() / 0.01 < 1.7


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0.03}, {"learning_rate": 0.05, "weight_decay": 0.05}]
)
def test_trains_under_sgd_as_a_plain_layer_does(options, fashion):
    scores = []
    for kind in RANKS[2]:
        keras.utils.set_random_seed(0)
        top = [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(10, "softmax")]
        model = stack(kind(16, 5, activation="relu"), *top)
        optimizer = keras.optimizers.SGD(momentum=0.9, **options)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        model.fit(*fashion[0], epochs=8, verbose=0)
        scores.append(accuracy(model, *fashion[1]))
    assert scores[0] > max(scores[1] - 0.03, 0.6)


@every_rank
def test_parameters_stay_valid_whatever_the_weights(rank):
    layer = RANKS[rank][0](4, 4)
    layer.build(inputs(rank).shape)
    for size in (-1e4, 1e4):
        for weight in layer.trainable_weights:
            weight.assign(np.full(weight.shape, size, "float32"))
        assert all(value(layer.latents[name]).min() > 0 for name in ("sigma", "wavelength"))
        assert np.isfinite(value(layer.kernel)).all()


@pytest.mark.parametrize("policy", ["float16", "mixed_bfloat16"])
def test_half_precision_does_not_detune_long_filters(policy):
    half, full = (kg.GaborConv1D(8, 251, seed=0, dtype=dtype) for dtype in (policy, "float32"))
    for layer in (half, full):
        layer.build((None, 300, 1))
    assert_same([ops.cast(half.kernel, "float32")], [full.kernel], 0.005)


def test_takes_a_plain_layers_place_from_its_config():
    config = layers.Conv1D(4, 9, strides=2).get_config()
    layer = kg.GaborConv1D.from_config({**config, "kernel_initializer": None})
    assert layer(inputs(1)).shape == (2, 1, 4)
    assert layer.get_config()["weight_format"] == 2


def test_trains_and_counts_its_penalty_once(fashion):
    layer = kg.GaborConv2D(8, 5, activation="relu", kernel_regularizer=keras.regularizers.L2(0.001))
    model = stack(layer, layers.Flatten(), layers.Dense(10, "softmax"))
    model(fashion[0][0][:2])
    assert penalty(model) == pytest.approx(0.001 * 2 * 8, rel=1e-3)
    before = value(layer.latents["orientation"])
    model.compile("adam", "sparse_categorical_crossentropy")
    losses = model.fit(*fashion[0], epochs=3, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert np.abs(value(layer.latents["orientation"]) - before).max() > 0.01


def test_refuses_a_kernel_initializer():
    with pytest.raises(ValueError, match="prior="):
        kg.GaborConv2D(4, 3, kernel_initializer="he_normal")
