import keras
import numpy as np
import pytest
from bayes.common import assert_matches, flat
from helpers import assert_same, stack
from keras import layers
from scipy import special, stats

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize("family", ["mean_field", "low_rank"])
def test_vi_recovers_the_analytic_posterior(family, regression):
    model, x, y, priors, mean, covariance = regression
    posterior = kg.bayes.fit_variational(
        model,
        x,
        y,
        priors=priors,
        likelihood=kg.bayes.Gaussian(1.0),
        family=family,
        batch_size=128,
        num_draws=2000,
        seed=0,
    )
    best = covariance if family == "low_rank" else np.diag(1 / np.diag(np.linalg.inv(covariance)))
    assert_matches(flat(posterior), mean, best)
    design = np.hstack([x, np.ones((128, 1))])
    variance = 1 + np.sum(design @ best * design, axis=1)
    np.testing.assert_allclose(posterior.uncertainty(x)["total"], variance, atol=0.03)
    expected = stats.norm(design @ mean, np.sqrt(variance)).logpdf(y[:, 0]).mean()
    assert posterior.evaluate(x, y)["log_likelihood"] == pytest.approx(expected, abs=0.01)


def test_last_layer_posterior_predicts_saves_and_outlives_the_model(cnn, fashion, tmp_path):
    train, (x, y) = fashion
    priors = kg.initialize(cnn, *train)
    posterior = kg.bayes.fit_variational(
        cnn, *train, priors={"head": priors["head"]}, num_steps=90, num_draws=5
    )
    assert list(posterior.samples) == ["head_kernel", "head_bias"]
    probabilities = special.softmax([posterior.to_model(i)(x) for i in range(5)], axis=-1)
    mean = probabilities.mean(axis=0)
    cnn.set_weights([2 * weight for weight in cnn.get_weights()])
    posterior.save(tmp_path / "posterior.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "posterior.zip")
    assert_same([posterior.predict(x), loaded.predict(x)], [mean, mean], 1e-4)
    expected = stats.entropy(mean, axis=-1) - stats.entropy(probabilities, axis=-1).mean(axis=0)
    np.testing.assert_allclose(loaded.uncertainty(x)["epistemic"], expected, atol=1e-4)
    hits, bins = mean.argmax(axis=1) == y, np.minimum(mean.max(axis=1) * 15, 14).astype(int)
    assert hits.mean() > 0.55
    assert loaded.evaluate(x, y) == pytest.approx(
        {
            "accuracy": hits.mean(),
            "log_likelihood": np.log(mean[np.arange(len(y)), y]).mean(),
            "calibration_error": np.abs(np.bincount(bins, hits - mean.max(axis=1))).sum() / len(y),
        },
        abs=1e-3,
    )


def test_bernoulli_likelihood_with_a_users_distribution(regression):
    import tensorflow_probability as tfp

    _, x, y, *_ = regression
    model = stack(layers.Dense(1, "sigmoid", name="line"), shape=(3,))
    priors = {"line": tfp.distributions.Cauchy(0.0, 1.0)}
    labels = x[:, 0] > 0
    posterior = kg.bayes.fit_variational(
        model, x, labels, priors=priors, num_steps=300, num_draws=20, seed=0
    )
    assert posterior.evaluate(x, labels)["accuracy"] > 0.9
    with pytest.raises(ValueError, match="likelihood="):
        kg.bayes.fit_variational(model, x, y, priors=priors, likelihood="bernoulli")


def test_vi_counts_the_weights_of_a_stream(regression):
    """Half of the examples at twice the weight, beside junk at none."""
    model, x, y, priors, *_ = regression
    y, weights = np.vstack([y[:64], y[64:] + 50]), np.repeat([2.0, 0.0], 64)
    batches = ((x[rows], y[rows], weights[rows]) for rows in np.arange(128).reshape(-1, 2).T)
    posterior = kg.bayes.fit_variational(
        model, batches, priors=priors, likelihood=kg.bayes.Gaussian(1.0), num_draws=2000, seed=0
    )
    design = np.hstack([x[:64], np.ones((64, 1))])
    precision = 2 * design.T @ design + np.diag([20, 20, 20, 1])
    mean = np.linalg.solve(precision, 2 * design.T @ y[:64, 0])
    assert_matches(flat(posterior), mean, np.diag(1 / np.diag(precision)))


@pytest.mark.parametrize(("count", "is_anchored"), [(2000, False), (300, True)])
def test_the_default_vi_does_no_harm_and_saves_small(count, is_anchored, tmp_path):
    images, labels = kg.data.load_sample()[0]
    images = images[:, ::2, ::2] / np.float32(255)
    x, y, x_test, y_test = images[:count], labels[:count], images[2000:], labels[2000:]
    model = stack(layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10))
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(x, y, batch_size=count // 10, epochs=30, verbose=0)
    logs = special.log_softmax(model(x_test), axis=1)
    posterior = kg.bayes.fit_variational(model, x, y, num_steps=500, seed=0)
    scores = posterior.evaluate(x_test, y_test)
    assert posterior.diagnostics["anchored"] == is_anchored
    assert scores["log_likelihood"] > logs[np.arange(1000), y_test].mean()
    assert scores["accuracy"] > np.mean(logs.argmax(axis=1) == y_test) - 0.01
    posterior.save(tmp_path / "p.zip")
    assert (tmp_path / "p.zip").stat().st_size < 4 * sum(w.nbytes for w in model.get_weights())
    assert kg.bayes.load_posterior(tmp_path / "p.zip").evaluate(x_test, y_test) == scores
