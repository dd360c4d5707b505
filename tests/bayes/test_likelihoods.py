import functools

import keras
import numpy as np
import pytest
from bayes.common import normal, padded_sequences
from helpers import stack
from keras import layers, ops

import keras_gabor as kg


def test_masks_of_unlike_sizes_with_unlabelled_pixels():
    model = stack(layers.Conv2D(3, 3, padding="same", activation="softmax"), shape=(None, None, 2))
    random = np.random.default_rng(0)
    batches = [(normal(2, n, n, 2), random.choice([0, 1, 2, 255], (2, n, n))) for n in (4, 6)]
    posterior = kg.bayes.fit_laplace(model, iter(batches), validation_data=iter(batches))
    x, y = batches[1]
    probabilities, known = posterior.predict(x), y != 255
    assert posterior.uncertainty(x)["total"].shape == (2, 6, 6)
    expected = np.log(probabilities[known][np.arange(known.sum()), y[known]]).mean()
    assert posterior.evaluate(x, y)["log_likelihood"] == pytest.approx(expected, abs=1e-5)


def test_several_outputs_are_fitted_as_each_would_be_alone(tmp_path):
    inputs, x = keras.Input((3,)), normal(40, 3)
    heads = {"tags": layers.Dense(2, "sigmoid")(inputs), "size": layers.Dense(1)(inputs)}
    y = {"tags": (x[:, :2] > 0).astype(int), "size": 5 * x[:, 2]}
    kg.bayes.fit_laplace(keras.Model(inputs, heads), x, y, temperature=1).save(tmp_path / "p.zip")
    both = kg.bayes.load_posterior(tmp_path / "p.zip")
    alone = {
        n: kg.bayes.fit_laplace(keras.Model(inputs, heads[n]), x, y[n], temperature=1) for n in y
    }
    assert both.log_evidence == pytest.approx(sum(p.log_evidence for p in alone.values()))
    for name, posterior in alone.items():
        assert both.evaluate(x, y)[name] == pytest.approx(posterior.evaluate(x, y[name]))


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("validated", [False, True])
def test_masked_steps_count_nowhere(width, validated):
    model, x, is_real = padded_sequences(width)
    y = normal(32, 6, 1, seed=1) if width == 1 else np.arange(192).reshape(32, 6) % 3
    y[~is_real] = 2
    steps = stack(model.layers[-1], shape=(3,))
    padded, unpadded = (x, y), (x[is_real], y[is_real])
    found, expected = (
        kg.bayes.fit_laplace(each, *data, data if validated else None)
        for each, data in [(model, padded), (steps, unpadded)]
    )
    assert found.log_evidence == pytest.approx(expected.log_evidence, abs=1e-3)
    assert found.noise == pytest.approx(expected.noise, abs=1e-3)
    assert found.evaluate(*padded) == pytest.approx(expected.evaluate(*unpadded), abs=1e-3)


def test_masked_steps_add_no_curvature_to_hidden_layers():
    body = [layers.Embedding(5, 3, mask_zero=True), layers.Dense(3, "tanh"), layers.Dense(1)]
    masked = stack(*body, shape=(4,))
    unmasked = stack(layers.Embedding(5, 3), *body[1:], shape=(4,))
    unmasked.set_weights(masked.get_weights())
    x, y = np.random.default_rng(0).integers(0, 5, (24, 4)), normal(24, 4, 1)
    found = kg.bayes.fit_laplace(masked, x, y, layers="all")
    expected = kg.bayes.fit_laplace(unmasked, x, y, sample_weight=1.0 * (x > 0), layers="all")
    assert found.log_evidence == pytest.approx(expected.log_evidence, abs=1e-3)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("reason", ["no loss", "no weight"])
def test_an_output_that_does_not_count_needs_no_targets(named, reason, tmp_path):
    def packed(first, second):
        return {"kind": first, "size": second} if named else [first, second]

    inputs, x, y = keras.Input((3,)), normal(30, 3), np.arange(30) % 2
    kind, size = layers.Dense(2, "softmax", name="kind"), layers.Dense(1, name="size")
    model = keras.Model(inputs, packed(kind(inputs), size(inputs)))
    loss, without = "sparse_categorical_crossentropy", {"kind": y} if named else [y, None]
    if reason == "no loss":
        model.compile(loss=packed(loss, None))
    else:
        model.compile(loss=packed(loss, "mse"), loss_weights=packed(1.0, 0.0))
    full = packed(y, 100 * x[:, 0])
    posterior = kg.bayes.fit_laplace(model, x, without if reason == "no loss" else full)
    alone = kg.bayes.fit_laplace(stack(kind, shape=(3,)), x, y)
    expected = {"kind": pytest.approx(alone.evaluate(x, y), abs=1e-5), "size": {}}
    assert posterior.evaluate(x, full) == expected
    posterior.save(tmp_path / "p.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "p.zip")
    assert loaded.evaluate(x, without) == loaded.evaluate(x, full) == expected


def own_squared_error(targets, predictions):
    return ops.mean(ops.square(targets - predictions), axis=-1)


@pytest.mark.parametrize(
    ("loss", "activation", "family"),
    [
        ("crossentropy", "softmax", "categorical"),
        (functools.partial(keras.losses.binary_crossentropy, from_logits=True), None, "bernoulli"),
        (own_squared_error, "sigmoid", "gaussian"),
    ],
)
def test_the_likelihood_follows_any_spelling_of_the_loss(loss, activation, family):
    model, x = stack(layers.Dense(3, activation), shape=(3,)), normal(30, 3)
    y = np.eye(3)[x.argmax(axis=1)]
    expected = kg.bayes.fit_laplace(model, x, y, likelihood=family).diagnostics
    model.compile(loss=loss)
    assert kg.bayes.fit_laplace(model, x, y).diagnostics == expected


def test_a_chosen_likelihood_takes_targets_that_the_link_would_refuse():
    model, x = stack(layers.Dense(1, "sigmoid"), shape=(3,)), normal(30, 3)
    with pytest.raises(ValueError, match="likelihood="):
        kg.bayes.fit_laplace(model, x, x[:, 0])
    assert kg.bayes.fit_laplace(model, x, x[:, 0], likelihood="gaussian").noise > 0.5
