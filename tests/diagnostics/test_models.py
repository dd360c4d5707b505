"""Every diagnostic takes the models that `fit` takes."""

import keras
import numpy as np
import pytest
from helpers import stack
from keras import layers

from keras_gabor import diagnostics

LABELS = np.arange(24) % 3
NOISE = np.random.default_rng(0).normal(size=(27, 8, 8, 1)).astype("float32")
IMAGES = NOISE[LABELS] + NOISE[3:] / 2  # Each class has a pattern, since a head fits no mere noise.


def unbuilt():
    return keras.Sequential([layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(3)]), IMAGES


def with_layers_as_activations():
    stem = layers.Conv2D(4, 3, activation=layers.PReLU())
    head = layers.Dense(3, activation=layers.Softmax())
    return stack(stem, layers.Flatten(), head, shape=(8, 8, 1)), IMAGES


def with_parallel_stems():
    inputs = keras.Input((8, 8, 1))
    stems = [layers.Conv2D(2, size, padding="same")(inputs) for size in (3, 5)]
    features = layers.Flatten()(layers.Concatenate()(stems))
    return keras.Model(inputs, layers.Dense(3)(features)), IMAGES


def stateful():
    recurrent = layers.GRU(4, stateful=True)
    body = [keras.Input(batch_shape=(6, 8, 8)), layers.Dense(4), recurrent, layers.Dense(3)]
    return keras.Sequential(body), IMAGES[..., 0]


def on_text():
    words = np.array(["red", "green", "blue"])
    texts = np.array([f"{words[label]} thing{index}" for index, label in enumerate(LABELS)], object)
    tokens = layers.TextVectorization(output_sequence_length=3)
    tokens.adapt(texts)
    body = [tokens, layers.Embedding(40, 8), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((), dtype="string"), *body]), texts


@pytest.mark.parametrize(
    "make",
    [
        unbuilt,
        with_layers_as_activations,
        with_parallel_stems,
        stateful,
        pytest.param(on_text, marks=pytest.mark.tensorflow),
    ],
)
def test_every_diagnostic_runs(make):
    options = {"num_draws": 4, "seed": 0}
    assert 0 < diagnostics.predictive_entropy(*make(), **options).mean < np.log(3)
    assert diagnostics.cappa(*make(), LABELS, **options).mean > 1 / 3
    assert np.isfinite(diagnostics.activation_correlation(*make(), LABELS, **options).matrix).all()
    model, x = make()
    scales = diagnostics.activation_scales(model, x, **options)
    assert np.ptp(scales[model.layers[-1].name].values) > 0
    assert scales[model.layers[-1].name].mean != pytest.approx(1 / 3)  # That of a softmax.
    brief = {"num_runs": 1, "num_steps": 2, "num_points": 1, "batch_size": 6, "seed": 0}
    curves = diagnostics.training_curves(*make(), LABELS, validation_data=(x, LABELS), **brief)
    assert curves.values.min() > 1 / 3
