import numpy as np
import pytest
from bayes.common import log_likelihood, normal, set_head, with_ones
from helpers import assert_same, stack, value
from keras import layers
from scipy import optimize, special

import keras_gabor as kg


def test_the_default_gains_likelihood_and_keeps_every_class(overfitted):
    model, train, (x, y) = overfitted
    before, logits = model.get_weights(), value(model(x))
    posterior = kg.bayes.fit_laplace(model, *train)
    np.testing.assert_array_equal(posterior.predict(x).argmax(axis=1), logits.argmax(axis=1))
    assert posterior.evaluate(x, y)["log_likelihood"] > log_likelihood(logits, y) + 0.1
    assert (
        posterior.uncertainty(5 * x)["epistemic"].mean()
        > posterior.uncertainty(x)["epistemic"].mean()
    )
    assert_same(before, model.get_weights())


def test_the_default_does_not_soften_a_timid_model(overfitted):
    model, _, (x, y) = overfitted
    set_head(model, 0.4 * np.eye(21, 3))
    train, test = (x[:300], y[:300]), (x[300:], y[300:])
    plain = log_likelihood(value(model(test[0])), test[1])
    default, untempered = (
        kg.bayes.fit_laplace(model, *train, temperature=t).evaluate(*test)["log_likelihood"]
        for t in (None, 1)
    )
    assert untempered < plain - 1e-3
    assert default == pytest.approx(plain, abs=1e-4)


def test_the_default_does_not_soften_a_wide_head_that_stopped_early(fashion):
    """It could fit far more parameters than it has."""
    (x, y), (x_test, y_test) = fashion
    design, weights = with_ones(x.reshape(300, -1)), np.zeros((197, 10))
    weights[:-1] = 0.1 * normal(196, 10)
    for _ in range(100):
        weights += design.T @ (np.eye(10)[y] - special.softmax(design @ weights, axis=1)) / 1500
    model = stack(layers.Flatten(), layers.Dense(10))
    set_head(model, weights)
    found = kg.bayes.fit_laplace(model, x, y).evaluate(x_test, y_test)["log_likelihood"]
    assert found > log_likelihood(value(model(x_test)), y_test) - 1e-3


@pytest.mark.parametrize("shrink", [1, 0.05])
def test_validation_data_matches_temperature_scaling(shrink, overfitted):
    model, train, (x, y) = overfitted
    model.set_weights([shrink * weight for weight in model.get_weights()])
    logits = value(model(x))
    best = optimize.minimize_scalar(lambda g: -log_likelihood(g * logits, y), bounds=(0, 20))
    posterior = kg.bayes.fit_laplace(model, *train, validation_data=(x, y))
    assert posterior.evaluate(x, y)["log_likelihood"] > -best.fun - 0.003
    gain = posterior.diagnostics["gain"][0]
    np.testing.assert_allclose(posterior.parameters(x).mean(axis=0), gain * logits, atol=0.01)
    assert posterior.log_evidence == kg.bayes.fit_laplace(model, *train).log_evidence


@pytest.mark.parametrize("validated", [False, True])
def test_noise_is_learned_for_each_channel(validated):
    x, noise = normal(800, 2), np.array([0.01, 300.0])
    y = x * [1, 1000] + noise * normal(800, 2, seed=1)
    model = stack(layers.Dense(2), shape=(2,))
    set_head(model, [[1, 0], [0, 1000], [0, 0]])
    validation = (x[400:], y[400:]) if validated else None
    posterior = kg.bayes.fit_laplace(model, x[:400], y[:400], validation)
    np.testing.assert_allclose(posterior.noise, noise, rtol=0.12)


def test_validation_split_holds_out_the_last_rows(overfitted):
    model, _, (x, y) = overfitted
    train, held_out = (x[:80], y[:80]), (x[80:100], y[80:100])
    expected = kg.bayes.fit_laplace(model, *train, held_out, class_weight={0: 3}).diagnostics
    split = kg.bayes.fit_laplace(model, x[:100], y[:100], validation_split=0.2, class_weight={0: 3})
    assert split.diagnostics == expected
    both = kg.bayes.fit_laplace(model, *train, held_out, validation_split=0.5, class_weight={0: 3})
    assert both.diagnostics == expected
    with pytest.raises(ValueError, match="needs arrays"):
        kg.bayes.fit_laplace(model, iter([train]), validation_split=0.2)
