"""Posteriors that earlier releases saved. Never write these files again."""

import json
import zipfile

import numpy as np
import pytest
from helpers import ROOT

import keras_gabor as kg

SAVED = ROOT / "tests" / "saved"
X = np.sin(np.arange(120, dtype="float32") ** 2).reshape(40, 3)
Y = np.column_stack([X[:, 0] - X[:, 1], X[:, 2]])


def test_format_1_opens_and_can_be_saved_again(tmp_path):
    kg.bayes.load_posterior(SAVED / "posterior_format_1.zip").save(tmp_path / "again.zip")
    posterior = kg.bayes.load_posterior(tmp_path / "again.zip")
    # As release 0.1.0 gave them.
    expected = [[-0.985415, -0.916584], [0.884107, -0.137353]]
    np.testing.assert_allclose(posterior.predict(X[:2]), expected, atol=1e-4)
    np.testing.assert_allclose(posterior.uncertainty(X[:2])["total"], [0.57734, 0.54581], atol=1e-4)
    scores = {"log_likelihood": -0.62399, "rmse": 0.115456}
    assert posterior.evaluate(X, Y) == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("kind", ["laplace", "low_rank"])
def test_format_2_opens_with_the_same_draws(kind):
    posterior = kg.bayes.load_posterior(SAVED / f"posterior_format_2_{kind}.zip")
    expected = json.loads((SAVED / "posterior_format_2.json").read_text())[kind]
    np.testing.assert_allclose(posterior.parameters(X[:2]), expected["parameters"], atol=1e-4)
    assert posterior.evaluate(X, Y) == pytest.approx(expected["scores"], abs=1e-4)


def test_a_damaged_or_later_file_is_refused(tmp_path):
    path = tmp_path / "posterior.zip"
    path.write_text("not a zip")
    with pytest.raises(ValueError, match="damaged"):
        kg.bayes.load_posterior(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("posterior.json", '{"format": 3}')
    with pytest.raises(ValueError, match="later version"):
        kg.bayes.load_posterior(path)


def test_what_is_written_is_format_2_as_it_was(tmp_path):
    def settings(path):
        with zipfile.ZipFile(path) as file:
            return json.loads(file.read("posterior.json"))

    for kind in ("laplace", "low_rank"):
        path = SAVED / f"posterior_format_2_{kind}.zip"
        kg.bayes.load_posterior(path).save(tmp_path / "again.zip")
        assert settings(tmp_path / "again.zip") == settings(path)
