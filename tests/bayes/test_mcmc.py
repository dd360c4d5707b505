import pytest
from bayes.common import assert_matches, flat
from helpers import assert_same

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize("method", ["nuts", "hmc"])
def test_mcmc_recovers_the_analytic_posterior(method, regression):
    model, x, y, priors, mean, covariance = regression
    before = model.get_weights()
    posterior = kg.bayes.sample_posterior(
        model,
        x,
        y,
        priors=priors,
        likelihood=kg.bayes.Gaussian(1.0),
        method=method,
        max_leapfrog_steps=8,
        num_draws=500,
        seed=0,
    )
    assert_matches(flat(posterior), mean, covariance)
    assert posterior.diagnostics["mixed"]
    assert_same(before, model.get_weights())


def test_short_chains_of_a_cnn_say_that_they_have_not_mixed(cnn, fashion):
    x, y = (part[:20] for part in fashion[0])
    with pytest.warns(UserWarning, match="have not mixed"):
        posterior = kg.bayes.sample_posterior(
            cnn, x, y, num_draws=6, num_warmup=20, num_chains=2, max_leapfrog_steps=4, seed=0
        )
    assert posterior.diagnostics["r_hat"] > 1.1
    assert posterior.samples["stem_kernel"].shape == (12, 5, 5, 1, 16)
