import keras
import numpy as np
import pytest

import keras_gabor as kg


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and keras.backend.backend() != "tensorflow":
        pytest.skip("needs the TensorFlow back end")
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def fashion():
    """300 training and 300 test images, halved in size to keep the tests quick."""
    return [(x[:300, ::2, ::2] / np.float32(255), y[:300].copy()) for x, y in kg.data.load_sample()]


@pytest.fixture
def cnn():
    return kg.data.paper_cnn((14, 14, 1))


@pytest.fixture
def regression():
    """A linear model with unit noise, its data and priors, and the posterior's closed form."""
    random = np.random.default_rng(0)
    x = random.normal(size=(128, 3)) @ [[1, 0.7, 0], [0, 0.7, 0], [0, 0, 1]]
    y = x @ [[1.0], [-1.0], [0.5]] + 0.3 + random.normal(size=(128, 1))
    design = np.hstack([x, np.ones((128, 1))])
    covariance = np.linalg.inv(design.T @ design + np.diag([20, 20, 20, 1]))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="line")])
    priors = {"line": kg.VarianceScalingPrior(0.05, "none")}
    mean = covariance @ design.T @ y[:, 0]
    return model, x.astype("float32"), y.astype("float32"), priors, mean, covariance
