import keras
import numpy as np
import pytest
from keras import layers

import keras_gabor as kg
from keras_gabor.backend import to_numpy
from keras_gabor.network.clones import clone
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights

X = np.random.default_rng(0).normal(3, 2, size=(16, 4)).astype("float32")
Y = X[:, :2]


class Doubled(layers.Layer):
    def call(self, x):
        return 2 * x


class Unsaveable(keras.Regularizer):
    def __call__(self, x):
        return keras.ops.sum(x**2)


def bent(x):
    return x + keras.ops.tanh(x)


def stack():
    normalization = layers.Normalization()
    normalization.adapt(X)
    hidden = [layers.Dense(5, bent), layers.BatchNormalization(), Doubled(), layers.Dense(3)]
    return [normalization, *hidden, layers.Dense(2, bias_regularizer=Unsaveable())]


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = stack()

    def call(self, x):
        for layer in self.parts:
            x = layer(x)
        return x


def sequential():
    return keras.Sequential([keras.Input((4,)), *stack()])


def functional():
    x = inputs = keras.Input((4,))
    for layer in stack():
        x = layer(x)
    return keras.Model(inputs, x)


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_a_clone_trains_as_the_model_would(make):
    model = make()
    structure = Structure(model, X)
    first, frozen, last = structure.of_kind("dense")
    frozen.trainable = False
    last.kernel.constraint = keras.constraints.MaxNorm(0.1)
    priors = {first.name: kg.VarianceScalingPrior(0.1)}
    kg.regularize(model, priors, num_examples=4, saveable=False)
    before = model.get_weights()

    copy = clone(structure)
    assert not copy.compiled
    assert list(Structure(copy, X).layers) == list(structure.layers)
    assert [weight.path for weight in copy.weights] == [weight.path for weight in model.weights]
    copy.compile("sgd", "mse")
    copy.fit(X, Y, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    model.compile("sgd", "mse")
    model.fit(X, Y, shuffle=False, verbose=0)
    for ours, theirs in zip(copy.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_clone_takes_other_weights():
    model = sequential()
    head = model.layers[-1]
    copy = clone(Structure(model), Weights([(head.bias, np.float32([1, 2]))]))
    np.testing.assert_allclose(to_numpy(copy(X) - model(X)), np.tile([1, 2], (16, 1)), atol=1e-4)


class AlwaysDropping(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dropout, self.head = layers.Dropout(0.5), layers.Dense(2)

    def call(self, x):
        return self.head(self.dropout(x, training=True))


def wired():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(2)(layers.Dropout(0.5)(inputs, training=True)))


@pytest.mark.parametrize("make", [wired, AlwaysDropping])
@pytest.mark.parametrize("silenced", [False, True])
def test_wired_noise_stays_unless_silenced(make, silenced):
    copy = clone(Structure(make(), X), silenced=silenced)
    assert np.array_equal(to_numpy(copy(X)), to_numpy(copy(X))) == silenced


@pytest.mark.tensorflow
def test_a_clone_keeps_an_adapted_vocabulary():
    text = np.array(["a cat", "a dog", "the cat"], object)
    vectorizer = layers.TextVectorization(output_mode="multi_hot")
    vectorizer.adapt(text)
    model = keras.Sequential([keras.Input((), dtype="string"), vectorizer, layers.Dense(2)])
    copy = clone(Structure(model))
    np.testing.assert_equal(copy.predict(text, verbose=0), model.predict(text, verbose=0))
