import keras
import numpy as np
import pytest
from helpers import ROOT, penalty, value
from scipy import stats

import keras_gabor as kg


def sinusoids():
    """The table of a class token and a 2×3 grid, at a base of 100."""
    rows = [
        [wave(index * rate) for rate in (1, 0.1) for index in cell for wave in (np.sin, np.cos)]
        for cell in np.ndindex(2, 3)
    ]
    return np.vstack([np.zeros(8), rows])


def test_the_density_is_normal_about_sinusoids():
    prior = kg.PositionPrior((2, 3), amplitude=0.5, stddev=0.2, base=100)
    table = prior.sample((1, 7, 8), seed=0)
    expected = stats.norm(0.5 * sinusoids(), 0.1).logpdf(table).sum()
    assert value(prior.log_prob(table)) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="at least 6 tokens"):
        prior.sample((5, 8))


def test_a_saved_table_keeps_its_penalty():
    model = keras.saving.load_model(ROOT / "tests" / "saved" / "positions.keras")
    errors = (model.get_weights()[0] - 0.5 * sinusoids()) / 0.1
    assert penalty(model) == pytest.approx(0.1 * np.sum(errors**2) / 2, rel=1e-3)
