import numpy as np
import pytest
from bayes.common import EXACT, UNIT, normal, set_head, with_ones
from helpers import stack, value
from keras import layers, ops
from scipy import stats

import keras_gabor as kg
from keras_gabor.bayes.laplace import kronecker, taps


def test_linear_regression_is_exact(regression):
    model, x, y, priors, mean, covariance = regression
    set_head(model, mean)
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors=priors, likelihood=kg.bayes.Gaussian(1.0), num_draws=4000, **EXACT
    )
    design = with_ones(x)
    marginal = design @ np.diag([0.05, 0.05, 0.05, 1]) @ design.T + np.eye(len(x))
    assert posterior.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=marginal).logpdf(y[:, 0]), abs=1e-3
    )
    variance = np.sum(design @ covariance * design, axis=1)
    np.testing.assert_allclose(posterior.uncertainty(x)["epistemic"], variance, rtol=1e-3)
    expected = stats.norm(design @ mean, np.sqrt(1 + variance)).logpdf(y[:, 0]).mean()
    assert posterior.evaluate(x, y)["log_likelihood"] == pytest.approx(expected, abs=1e-4)
    draws = np.hstack([part.reshape(4000, -1) for part in posterior.samples.values()])
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=1e-4)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.1 * covariance.max())


def test_a_wide_head_is_cut_into_blocks(monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_WHOLE_WIDTH", 4)
    monkeypatch.setattr(kronecker, "BLOCK_WIDTH", 4)
    x, y, model = normal(30, 6), normal(30, 1, seed=1), stack(layers.Dense(1, name="a"), shape=(6,))
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors={"a": UNIT}, likelihood=kg.bayes.Gaussian(1.0), **EXACT
    )
    design, blocks = with_ones(x), np.equal.outer(*[np.arange(7) // 4] * 2)
    expected = np.sum(design @ np.linalg.inv(design.T @ design * blocks + np.eye(7)) * design, 1)
    np.testing.assert_allclose(posterior.uncertainty(x)["epistemic"], expected, rtol=1e-3)
    assert posterior.samples["a_kernel"].shape == (32, 6, 1)


@pytest.mark.parametrize("block_width", [None, 8])
def test_an_accelerator_gets_the_same_posterior_and_keeps_its_maps(block_width, monkeypatch):
    if block_width:
        monkeypatch.setattr(kronecker, "MAX_WHOLE_WIDTH", block_width)
        monkeypatch.setattr(kronecker, "BLOCK_WIDTH", block_width)
    body = [layers.Conv2D(3, 3, 2, "same", activation="tanh"), layers.Dense(4, "tanh")]
    model = stack(*body, layers.Flatten(), layers.Dense(3), shape=(8, 8, 2))
    x, y = normal(20, 8, 8, 2), np.arange(20) % 3
    on_host = kg.bayes.fit_laplace(model, x, y, layers="all", **EXACT)
    expected, ranks, convert = on_host.uncertainty(x)["epistemic"], set(), ops.convert_to_numpy

    def watched(tensor):
        if len(tensor.shape) and tensor.shape[0] >= len(x):
            ranks.add(len(tensor.shape))
        return convert(tensor)

    monkeypatch.setattr(taps, "is_on_accelerator", lambda tensor: True)
    monkeypatch.setattr(ops, "convert_to_numpy", watched)
    on_device = kg.bayes.fit_laplace(model, x, y, layers="all", **EXACT)
    np.testing.assert_allclose(on_device.uncertainty(x)["epistemic"], expected, rtol=1e-3)
    assert on_device.log_evidence == pytest.approx(on_host.log_evidence, abs=0.01)
    assert max(ranks) == 2


@pytest.mark.parametrize(
    "options", [{"strides": 2, "padding": "same"}, {"dilation_rate": 2, "padding": "causal"}, {}]
)
def test_patches_times_the_kernel_are_the_convolution(options):
    layer, x = layers.Conv1D(2, 3, use_bias=False, **options), normal(2, 8, 3)
    expected = value(layer(x)).reshape(-1, 2)
    patches = value(kronecker.patches_of(layer, ops.convert_to_tensor(x), ops))
    np.testing.assert_allclose(patches @ value(layer.kernel).reshape(9, 2), expected, atol=1e-5)


def test_a_precise_regression_leaves_unseen_directions_to_the_prior():
    """The third input is the sum of the others. Sums in 32 bits would bound their difference."""
    x = np.round(normal(4000, 2) * 1024) / 1024 @ np.float32([[1, 0, 1], [0, 1, 1]])
    model, noise = stack(layers.Dense(1, name="a"), shape=(3,)), kg.bayes.Gaussian(1e-3)
    posterior = kg.bayes.fit_laplace(
        model, x, value(model(x)), priors={"a": UNIT}, likelihood=noise, **EXACT
    )
    assert posterior.uncertainty(np.array([[1.0, 1, -1]]))["epistemic"] == pytest.approx(3, 1e-3)
