import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_gabor as kg

ROOT = Path(__file__).parents[1]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def value(tensor):
    return np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def penalty(model):
    return sum(float(value(loss)) for loss in model.losses)


def accuracy(model, x, y):
    return np.mean(value(model(x)).argmax(axis=1) == y)


def trained(model, x, y, optimizer="adam", epochs=1):
    model.compile(optimizer, LOSS)
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def gradient(function, array):
    tensor = ops.convert_to_tensor(np.array(array))
    if keras.backend.backend() == "jax":
        import jax

        return value(jax.grad(function)(tensor))
    if keras.backend.backend() == "torch":
        function(tensor.requires_grad_()).backward()
        return value(tensor.grad)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensor)
        result = function(tensor)
    return value(tape.gradient(result, tensor))


def assert_true_gradient(function, array, step):
    """Compare with a central difference along the gradient itself, blended with noise."""
    slope = gradient(function, array)
    noise = np.random.default_rng(0).normal(size=slope.shape)
    direction = slope / np.linalg.norm(slope) + 0.5 * noise / np.linalg.norm(noise)
    ends = [(array + sign * step * direction).astype("float32") for sign in (1, -1)]
    high, low = (value(function(ops.convert_to_tensor(end))) for end in ends)
    np.testing.assert_allclose((high - low) / (2 * step), np.sum(slope * direction), rtol=0.03)


def assert_same(first, second, tolerance=0.0):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(value(a), value(b), rtol=tolerance, atol=tolerance)


def stack(*body, shape=(14, 14, 1)):
    return keras.Sequential([keras.Input(shape), *body])


def command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def in_new_process(code, *arguments, **environment):
    result = subprocess.run(
        command(code, *arguments),
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


class Subclassed(keras.Model):
    """Its layers are made in another order than they are called in."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.last = layers.Dense(10, name="head")
        self.first = layers.Conv2D(16, 5, strides=2, name="stem")

    def call(self, x):
        features = ops.relu(self.first(2 * x - 1))
        return ops.softmax(self.last(ops.reshape(features, (-1, 400))))


def model_of_every_class():
    head = kg.FeatureSpecificPrior.from_features(np.eye(6, 4), [0, 1, 2, 0, 1, 2])
    start = kg.FeatureSpecificInitializer(head, seed=1)
    fitted = kg.GaborPrior(
        offset="0.1w",
        density={"length": 1.0, "taper": 1.0, "kinds": [[1, 0.6, 0.2, 0.1, 0.1]]},
        scale=[1.0, 2.0, 3.0, 4.0],
    )
    return stack(
        layers.Conv2D(
            4,
            5,
            kernel_initializer=kg.GaborInitializer(seed=keras.random.SeedGenerator(0)),
            kernel_regularizer=kg.GaborRegularizer(fitted, 0.01),
            bias_regularizer=kg.PriorRegularizer(kg.VarianceScalingPrior(family="student_t"), 0.1),
            bias_initializer=kg.PriorInitializer(kg.VarianceScalingPrior(family="laplace")),
        ),
        layers.DepthwiseConv2D(
            3,
            depthwise_initializer=kg.GaborInitializer("paper", layout="depthwise"),
            depthwise_regularizer=kg.PriorRegularizer(
                kg.CorrelatedPrior(), 0.01, layout="depthwise"
            ),
        ),
        layers.Conv2D(3, 3, kernel_regularizer=kg.GaborRegularizer("paper", 0.01)),
        kg.GaborConv2D(
            4, 3, activation="tanh", kernel_regularizer=kg.GaborRegularizer(strength=0.01)
        ),
        layers.GlobalAveragePooling2D(),
        layers.Dense(
            3,
            kernel_initializer=start,
            bias_initializer=start,
            kernel_regularizer=kg.FeatureSpecificRegularizer(head, 100.0),
        ),
        shape=(12, 12, 3),
    )


def fixed_images():
    return np.sin(np.arange(2 * 12 * 12 * 3, dtype="float32")).reshape(2, 12, 12, 3)
