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
    joint = kg.bayes.joint_distribution(model, x, priors=priors, likelihood=kg.bayes.Gaussian(1.0))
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
        likelihood=kg.bayes.Gaussian(1.0),
        method=method,
        max_leapfrog_steps=8,
        num_draws=500,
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
    cnn.set_weights([2 * weight for weight in cnn.get_weights()])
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
        model, x, labels, priors=priors, num_steps=300, num_draws=20, seed=0
    )
    assert posterior.evaluate(x, labels)["accuracy"] > 0.9
    with pytest.raises(ValueError, match="likelihood="):
        kg.bayes.fit_variational(model, x, y, priors=priors, likelihood="bernoulli")


@pytest.mark.parametrize("method", ["fit_variational", "sample_posterior"])
def test_noise_is_learned(method, regression):
    model, x, y, *_ = regression
    y = y / 20  # Its noise is now 0.05.
    options = {
        "fit_variational": {"num_steps": 600},
        "sample_posterior": {"num_chains": 2, "method": "hmc", "max_leapfrog_steps": 8},
    }
    posterior = getattr(kg.bayes, method)(model, x, y, seed=0, **options[method])
    np.testing.assert_allclose(posterior.noise, 0.05, rtol=0.2)


def test_the_joint_distribution_of_several_outputs_has_a_noise():
    inputs, x = keras.Input((4, 2)), np.ones((3, 4, 2), "float32")
    heads = {"kind": layers.Dense(3, name="a")(inputs), "size": layers.Dense(2, name="b")(inputs)}
    joint = kg.bayes.joint_distribution(
        keras.Model(inputs, heads), x, priors="he", likelihood={"size": "gaussian"}
    )
    draw = joint.sample(seed=(0, 0))
    assert draw["labels"]["kind"].shape == (3, 4)
    means = x @ draw["b_kernel"] + draw["b_bias"]
    expected = stats.norm(means, draw["size_noise"]).logpdf(draw["labels"]["size"]).sum()
    found = joint.sample_distributions(value=draw, seed=(0, 0))[0]["labels"]
    assert float(found.log_prob_parts(draw["labels"])["size"]) == pytest.approx(expected, rel=1e-3)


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


def test_the_default_prior_makes_room_for_large_trained_weights(regression):
    model, x, y, _, mean, _ = regression
    model.set_weights([1000 * mean[:3, None], 1000 * mean[3:]])
    plain = np.sqrt(np.mean((model(x) - 1000 * y) ** 2))
    posterior = kg.bayes.fit_variational(model, x, 1000 * y, num_steps=400, seed=0)
    assert posterior.evaluate(x, 1000 * y)["rmse"] < 1.01 * plain


def test_r_hat_sees_chains_of_unequal_spread():
    from keras_gabor.bayes.mixing import mixing_report

    draws = np.random.default_rng(0).normal(size=(4, 200, 2))
    assert mixing_report(draws, draws, 0)["mixed"]
    assert mixing_report(draws[:1], draws[:1], 0)["mixed"]
    assert not mixing_report(0 * draws, draws, 0)["mixed"]
    draws[:2] *= 10
    assert mixing_report(draws, draws, 0)["r_hat"] > 1.3
