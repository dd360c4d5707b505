import numpy as np
import pytest

pytestmark = pytest.mark.tensorflow  # ArviZ is installed along with TFP.


def test_r_hat_sees_chains_of_unequal_spread():
    from keras_gabor.bayes.mixing import mixing_report

    draws = np.random.default_rng(0).normal(size=(4, 200, 2))
    assert mixing_report(draws, draws, 0)["mixed"]
    assert mixing_report(draws[:1], draws[:1], 0)["mixed"]
    assert not mixing_report(0 * draws, draws, 0)["mixed"]
    draws[:2] *= 10
    assert mixing_report(draws, draws, 0)["r_hat"] > 1.3
