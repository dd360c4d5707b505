import numpy as np
from helpers import stack
from keras import layers
from scipy import special

import keras_gabor as kg

EXACT = {"prior_scale": 1.0, "temperature": 1.0}
UNIT = kg.VarianceScalingPrior(1.0, "none")


def with_ones(x):
    return np.hstack([x, np.ones((len(x), 1))])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def set_head(model, matrix):
    matrix = np.reshape(matrix, (len(matrix), -1))
    model.layers[-1].set_weights([matrix[:-1], matrix[-1]])


def log_likelihood(logits, y):
    return special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()


def flat(posterior):
    return np.hstack([draws.reshape(len(draws), -1) for draws in posterior.samples.values()])


def assert_matches(draws, mean, covariance):
    stddevs = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / stddevs, 0, atol=0.25)
    scale = np.outer(stddevs, stddevs)
    np.testing.assert_allclose(np.cov(draws.T) / scale, covariance / scale, atol=0.25)


def padded_sequences(width=1, activation=None):
    """A model that masks the last four of six steps, its inputs, and which steps are real."""
    is_real = np.tile(np.arange(6) < 2, (32, 1))
    body = [layers.Masking(), layers.Dense(width, activation, name="head")]
    return stack(*body, shape=(6, 3)), normal(32, 6, 3) * is_real[..., None], is_real
