import keras
import numpy as np
import pytest
from helpers import assert_same, stack
from keras import layers
from scipy import special, stats

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


def flat(posterior):
    return np.hstack([draws.reshape(len(draws), -1) for draws in posterior.samples.values()])


def assert_matches(draws, mean, covariance):
    deviations = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / deviations, 0, atol=0.25)
    scale = np.outer(deviations, deviations)
    np.testing.assert_allclose(np.cov(draws.T) / scale, covariance / scale, atol=0.25)


def test_joint_density_peaks_at_the_map_and_has_its_curvature(regression):
    model, x, y, priors, mean, covariance = regression
    joint = kg.bayes.joint_distribution(model, x, priors=priors, likelihood="gaussian")
    points = (mean + np.random.default_rng(0).normal(0, 0.2, (6, 4))).astype("float32")
    logs = joint.experimental_pin(labels=y).log_prob(
        line_kernel=points[:, :3, None], line_bias=points[:, 3:]
    )
    assert np.ptp(logs - stats.multivariate_normal(mean, covariance).logpdf(points)) < 1e-2


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_joint_density_of_a_cnn(activation, fashion):
    import tensorflow as tf

    x, y = (part[:6] for part in fashion[0])
    body = [
        layers.DepthwiseConv2D(3, depth_multiplier=2, name="a-1"),
        layers.Conv2DTranspose(3, 2, name="b"),
    ]
    model = stack(*body, layers.Flatten(), layers.Dense(10, activation, name="c"))
    priors = kg.initialize(model)
    kg.regularize(model, priors, num_examples=1, temperature=1)
    joint = kg.bayes.joint_distribution(model, x, priors=priors)
    draw = joint.sample((2, 3), seed=(0, 0))
    assert draw["labels"].shape == (2, 3, 6)
    pinned = joint.experimental_pin(labels=y)
    weights = {name: part[0, :2] for name, part in draw.items() if name != "labels"}

    @tf.function(jit_compile=True, autograph=False)
    def density(weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logs = pinned.log_prob(weights)
        return logs, tape.gradient(logs, weights)

    logs, slopes = density(weights)
    assert all(np.isfinite(slope).all() for slope in slopes.values())
    loss = keras.losses.SparseCategoricalCrossentropy(not activation, reduction="sum")
    for chain in range(2):
        model.set_weights(
            [weights[f"{n}_{k}"][chain] for n in ("a_1", "b", "c") for k in ("kernel", "bias")]
        )
        total = float(loss(y, model(x)) + sum(model.losses))
        peak = sum(
            w.regularizer.prior.log_peak(shape)
            for w, shape in zip(
                model.weights,
                [(3, 3, 1, 2), (2,), (2, 2, 2, 3), (3,), (507, 10), (10,)],
                strict=True,
            )
        )
        assert float(logs[chain]) == pytest.approx(peak - total, rel=1e-3)


@pytest.mark.parametrize("method", ["nuts", "hmc"])
def test_mcmc_recovers_the_analytic_posterior(method, regression):
    model, x, y, priors, mean, covariance = regression
    before = model.get_weights()
    posterior = kg.bayes.sample_posterior(
        model,
        x,
        y,
        priors=priors,
        likelihood="gaussian",
        method=method,
        max_leapfrog_steps=8,
        num_draws=300,
        seed=0,
    )
    assert_matches(flat(posterior), mean, covariance)
    assert posterior.diagnostics["mixed"]
    assert_same(before, model.get_weights())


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
        batch_size=32,
        num_draws=1000,
        seed=0,
    )
    best = covariance if family == "low_rank" else np.diag(1 / np.diag(np.linalg.inv(covariance)))
    assert_matches(flat(posterior), mean, best)
    design = np.hstack([x, np.ones((128, 1))])
    variance = 1 + np.sum(design @ best * design, axis=1)
    np.testing.assert_allclose(posterior.uncertainty(x)["total"], variance, atol=0.03)
    expected = stats.norm(design @ mean, np.sqrt(variance)).logpdf(y[:, 0]).mean()
    assert posterior.evaluate(x, y)["log_likelihood"] == pytest.approx(expected, abs=0.01)


def test_short_chains_of_a_cnn_say_that_they_have_not_mixed(cnn, fashion):
    x, y = (part[:20] for part in fashion[0])
    with pytest.warns(UserWarning, match="have not mixed"):
        posterior = kg.bayes.sample_posterior(
            cnn, x, y, num_draws=6, num_warmup=20, num_chains=2, max_leapfrog_steps=4, seed=0
        )
    assert posterior.diagnostics["r_hat"] > 1.1
    assert posterior.samples["stem_kernel"].shape == (12, 5, 5, 1, 16)


def test_last_layer_posterior_predicts_saves_and_outlives_the_model(cnn, fashion, tmp_path):
    train, (x, y) = fashion
    priors = kg.initialize(cnn, *train)
    posterior = kg.bayes.fit_variational(
        cnn, *train, priors={"head": priors["head"]}, num_steps=90, num_draws=5
    )
    assert list(posterior.samples) == ["head_kernel", "head_bias"]
    chances = special.softmax([posterior.to_model(i)(x) for i in range(5)], axis=-1)
    mean = chances.mean(axis=0)
    kg.initialize(cnn, priors="he")
    posterior.save(tmp_path / "posterior.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "posterior.zip")
    assert_same([posterior.predict(x), loaded.predict(x)], [mean, mean], 1e-4)
    expected = stats.entropy(mean, axis=-1) - stats.entropy(chances, axis=-1).mean(axis=0)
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
        model, x, labels, priors=priors, num_steps=300, num_draws=20
    )
    assert posterior.evaluate(x, labels)["accuracy"] > 0.9
    with pytest.raises(ValueError, match="likelihood="):
        kg.bayes.fit_variational(model, x, y, priors=priors)


def test_a_damaged_posterior_is_refused(tmp_path):
    (tmp_path / "posterior.zip").write_text("not a zip")
    with pytest.raises(ValueError, match="damaged"):
        kg.bayes.load_posterior(tmp_path / "posterior.zip")
