import keras
import numpy as np
import pytest
from helpers import assert_same, stack, value
from keras import layers, ops

from keras_gabor.backend import compiled, eager
from keras_gabor.network.forward import forward
from keras_gabor.network.weights import Weights

X = np.random.default_rng(0).normal(size=(6, 5, 3)).astype("float32")
X[:, 3:] = 0


@pytest.mark.parametrize("wrap", [eager, compiled])
def test_a_pass_gives_what_numpy_does_and_leaves_the_model(wrap):
    dense, norm = layers.Dense(2, "tanh"), layers.BatchNormalization(epsilon=0.0)
    model = stack(layers.Masking(), dense, norm, layers.Dropout(0.5), shape=(5, 3))
    before, kernel = model.get_weights(), np.arange(6, dtype="float32").reshape(3, 2) / 9

    def run(x):
        weights = Weights([(dense.kernel, ops.convert_to_tensor(kernel))])
        result = forward(model, x, weights, batch_norms=[norm], watch=[dense])
        response = result.calls[dense][0].response
        return response, result.state(norm.moving_mean), result.outputs[0], result.masks[0]

    hidden = np.tanh(X @ kernel)
    mean, stddev = hidden[:, :3].mean(axis=(0, 1)), hidden[:, :3].std(axis=(0, 1))
    expected = X @ kernel, mean, (hidden - mean) / stddev, X.any(axis=-1)
    assert_same(wrap(run)(ops.convert_to_tensor(X)), expected, 5e-3)
    assert_same(before, model.get_weights())


def test_an_edit_comes_before_the_activation_and_a_stop_ends_the_pass():
    first, second = layers.Dense(2, "relu"), layers.Dense(2)
    model, x = stack(first, second, shape=(5, 3)), ops.convert_to_tensor(X)
    options = {"watch": [first, second], "edit": lambda layer, response: 0 * response - 1}
    result = forward(model, x, stop_at=first, **options)
    assert list(result.calls) == [first]
    assert not value(result.calls[first][0].outputs).any()
    assert first.activation is keras.activations.relu
