import numpy as np
import pytest
from helpers import value
from scipy import spatial, stats

import keras_gabor as kg

SHAPE = (3, 3, 20, 60)


@pytest.mark.parametrize(
    ("preset", "variance"), [("he", 2 / 180), ("lecun", 1 / 180), ("glorot", 2 / 720)]
)
@pytest.mark.parametrize(
    ("family", "unit"),
    [
        ("normal", stats.norm()),
        ("student_t", stats.t(5, scale=0.6**0.5)),
        ("laplace", stats.laplace(scale=0.5**0.5)),
    ],
)
def test_variance_scaling_matches_scipy(preset, variance, family, unit):
    prior = kg.VarianceScalingPrior.from_preset(preset, family=family)
    kernel = prior.sample(SHAPE, seed=0)
    scores = kernel.ravel() / np.sqrt(variance)
    assert stats.kstest(scores, unit.cdf).pvalue > 0.001
    expected = np.sum(unit.logpdf(scores) - np.log(variance) / 2)
    assert value(prior.log_prob(kernel)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("activation", "scale"), [("linear", 1), ("relu", 2), ("leaky_relu", 2 / 1.04)]
)
def test_gain_follows_the_activation(activation, scale):
    prior = kg.VarianceScalingPrior.from_preset("he", activation=activation)
    assert prior.scale == pytest.approx(scale, rel=1e-4)


def test_correlated_prior_matches_scipy():
    points = np.argwhere(np.ones((3, 4)))
    covariance = 2 / 120 * np.exp(-spatial.distance.cdist(points, points) / 1.5)
    prior = kg.CorrelatedPrior(1.5)
    kernel = prior.sample((3, 4, 10, 2000), seed=0)
    np.testing.assert_allclose(np.cov(kernel.reshape(12, -1)), covariance, atol=6e-4)
    expected = stats.multivariate_normal(cov=covariance).logpdf(kernel.reshape(12, -1).T).sum()
    assert value(prior.log_prob(kernel)) == pytest.approx(expected, rel=1e-4)
