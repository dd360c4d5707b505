import numpy as np
import pytest
from bayes.common import EXACT, normal, with_ones
from helpers import stack
from keras import layers
from scipy import stats

import keras_gabor as kg
from keras_gabor.bayes.laplace.normal_priors import normal_form


def test_a_correlated_prior_on_a_convolution_has_the_exact_evidence():
    x, y, prior = normal(30, 4, 2), normal(30, 2, 1, seed=1), kg.CorrelatedPrior(2.0)
    design = with_ones(np.stack([x[:, :3], x[:, 1:]], axis=1).reshape(60, 6))
    covariance = np.eye(7)
    covariance[:6, :6] = (
        np.kron(np.exp(-np.abs(np.subtract.outer(*[range(3)] * 2)) / 2), np.eye(2)) / 3
    )
    mean = np.linalg.solve(design.T @ design + np.linalg.inv(covariance), design.T @ y.ravel())
    model = stack(layers.Conv1D(1, 3, name="head"), shape=(4, 2))
    model.set_weights([mean[:6].reshape(3, 2, 1), mean[6:]])
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors={"head": prior}, likelihood=kg.bayes.Gaussian(1.0), **EXACT
    )
    marginal = stats.multivariate_normal(cov=design @ covariance @ design.T + np.eye(60))
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(y.ravel()), abs=0.1)


def test_the_gaussian_form_of_a_gabor_prior_has_its_moments():
    shape, prior, random = (5, 5, 1, 16), kg.GaborPrior(), np.random.default_rng(1)
    filters = np.hstack([prior.draw(shape, random, np).reshape(25, 16) for _ in range(500)])
    root = normal_form(prior, shape).root
    np.testing.assert_allclose(root @ root.T, np.cov(filters), atol=0.15 * filters.var())
