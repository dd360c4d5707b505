import keras
import numpy as np
import pytest
from bayes.common import normal
from helpers import Subclassed, assert_same
from keras import layers

import keras_gabor as kg


class AlwaysDropping(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.drop, self.last = layers.Dropout(0.5), layers.Dense(2)

    def call(self, x):
        return self.last(self.drop(x, training=True))


@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_a_draw_predicts_as_the_posterior_does(kind, tmp_path):
    x, y, scaling = 100 + 30 * normal(20, 3), np.arange(20) % 2, layers.Normalization()
    scaling.adapt(x)
    if kind == "functional":
        inputs = keras.Input((3,))
        noisy = layers.GaussianNoise(1.0)(scaling(inputs), training=True)
        model = keras.Model(
            inputs, layers.Dense(2)(layers.BatchNormalization()(noisy, training=True))
        )
    else:
        model, x = AlwaysDropping(), x / 100
    model(x)
    posterior = kg.bayes.fit_laplace(model, x, y, num_draws=2, temperature=1)
    scaling.adapt(2 * x)  # Nothing that befalls the model may reach the posterior.
    model.set_weights([2 * weight for weight in model.get_weights()])
    posterior.save(tmp_path / "p.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "p.zip", {"AlwaysDropping": AlwaysDropping})
    expected = posterior.parameters(x)[1]
    assert_same([posterior.to_model(1)(x), loaded.parameters(x)[1]], [expected] * 2, 1e-4)


@pytest.mark.tensorflow
def test_a_draw_keeps_an_adapted_vocabulary():
    x, lookup = np.arange(20)[:, None] % 4 * 7, layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(x)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(2)])
    posterior = kg.bayes.fit_laplace(model, x, x[:, 0] % 2, num_draws=1)
    assert_same([posterior.to_model()(x)], posterior.parameters(x), 1e-5)


def test_a_frozen_subclassed_cnn_is_fitted_throughout_and_saved(fashion, tmp_path):
    (x, y), model = (part[:16] for part in fashion[0]), Subclassed()
    model(x)
    model.trainable = False
    posterior = kg.bayes.fit_laplace(model, x, y, layers="all", num_draws=2)
    assert list(posterior.samples) == ["stem_kernel", "stem_bias", "head_kernel", "head_bias"]
    posterior.save(tmp_path / "p.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "p.zip", {"Subclassed": Subclassed})
    assert_same(loaded.uncertainty(x).values(), posterior.uncertainty(x).values(), 1e-6)
