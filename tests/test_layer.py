import keras
import numpy as np
import pytest
from helpers import assert_same, assert_true_gradient, fixed_images, penalty, stack, value
from keras import layers, ops

import keras_gabor as kg


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_starts_as_the_priors_draw(preset):
    layer = kg.GaborConv2D(8, 7, prior=preset, seed=3)
    layer.build((None, 9, 9, 3))
    assert_same(
        [layer.kernel], [kg.GaborPrior.from_preset(preset).sample((7, 7, 3, 8), seed=3)], 1e-3
    )


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "same", "activation": "relu"},
        {"dilation_rate": 2, "use_bias": False},
        {"groups": 3},
    ],
)
def test_converts_to_an_equal_conv2d(options):
    layer = kg.GaborConv2D(6, (3, 5), bias_initializer="ones", **options)
    outputs = layer(fixed_images())
    plain = layer.to_conv2d()
    assert type(plain) is layers.Conv2D
    assert_same([plain(fixed_images())], [outputs], 1e-5)


def test_every_parameter_gets_its_true_gradient():
    layer, x = kg.GaborConv2D(4, 5, use_bias=False, seed=0), ops.convert_to_tensor(fixed_images())
    layer.build(x.shape)
    for weight in layer.weights:

        def loss(tensor, weight=weight):
            with keras.StatelessScope([(weight, tensor)]):
                return ops.sum(layer.kernel * x[0, :5, :5, :, None])

        assert_true_gradient(loss, value(weight).astype("float32"), 2e-3)


def test_parameters_stay_valid_whatever_the_weights():
    layer = kg.GaborConv2D(4, 4)
    layer.build((None, 9, 9, 3))
    for size in (-1e4, 1e4):
        layer.set_weights([np.full_like(weight, size) for weight in layer.get_weights()])
        assert all(
            value(layer.latents[name]).min() > 0 for name in ("sigma", "wavelength", "aspect")
        )
        assert np.isfinite(value(layer.kernel)).all()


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
