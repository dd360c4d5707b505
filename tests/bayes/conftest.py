import numpy as np
import pytest
from bayes.common import normal, set_head, with_ones
from helpers import stack
from keras import layers
from scipy import special


@pytest.fixture
def overfitted():
    """A softmax regression that separates its noisy training labels, and held-out data."""
    x = normal(1060, 20)
    y = np.argmax(x[:, :3] + normal(1060, 3, seed=1), axis=1)
    design, onehot, weights = with_ones(x[:60]), np.eye(3)[y[:60]], np.zeros((21, 3))
    for _ in range(300):
        weights += design.T @ (onehot - special.softmax(design @ weights, axis=1)) / 60
    model = stack(layers.Dense(3, name="head"), shape=(20,))
    set_head(model, weights)
    return model, (x[:60], y[:60]), (x[60:], y[60:])
