import keras
import numpy as np
import pytest
from helpers import Subclassed, assert_same, stack, value
from keras import layers
from scipy import integrate, optimize, special, stats

import keras_gabor as kg
from keras_gabor.bayes.laplace import kronecker
from keras_gabor.bayes.laplace.normal_priors import normal_form
from keras_gabor.inputs import replay

EXACT = {"prior_scale": 1.0, "temperature": 1.0}
UNIT = kg.VarianceScalingPrior(1.0, "none")


def with_ones(x):
    return np.hstack([x, np.ones((len(x), 1))])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def set_head(model, matrix):
    matrix = np.reshape(matrix, (len(matrix), -1))
    model.layers[-1].set_weights([matrix[:-1], matrix[-1]])


def jacobian(model, x, names):
    """Of the model's outputs in some layers' weights, by central differences."""
    columns = []
    for weight in (w for name in names for w in model.get_layer(name).weights):
        start = value(weight)
        for step in 0.01 * np.eye(start.size):
            ends = []
            for sign in (1, -1):
                weight.assign(start + sign * step.reshape(start.shape))
                ends.append(value(model(x)))
            columns.append((ends[0] - ends[1]) / 0.02)
        weight.assign(start)
    return np.stack(columns, axis=-1)


@pytest.fixture
def overfitted():
    """A softmax regression that separates its noisy training labels, and held-out data."""
    x = normal(1060, 20)
    y = np.argmax(x[:, :3] + normal(1060, 3, seed=1), axis=1)
    design, onehot, weights = with_ones(x[:60]), np.eye(3)[y[:60]], np.zeros((21, 3))
    for _ in range(300):
        weights += design.T @ (onehot - special.softmax(design @ weights, axis=1)) / 60
    model = stack(layers.Dense(3, name="head"), shape=(20,))
    set_head(model, weights)
    return model, (x[:60], y[:60]), (x[60:], y[60:])


def log_likelihood(logits, y):
    return special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()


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


def test_the_evidence_picks_the_scale_at_which_it_peaks(regression):
    model, x, y, priors, mean, _ = regression
    set_head(model, mean)
    best = kg.bayes.fit_laplace(model, x, y, priors=priors)
    scale = best.diagnostics["prior_scale"]["line"]
    lower, same, higher = (
        kg.bayes.fit_laplace(model, x, y, priors=priors, prior_scale=scale * f).log_evidence
        for f in (0.8, 1, 1.25)
    )
    assert max(lower, higher) < same == pytest.approx(best.log_evidence)


def test_a_correlated_prior_on_a_convolution_has_the_exact_evidence():
    x, y, prior = normal(30, 4, 2), normal(30, 2, 1, seed=1), kg.CorrelatedPrior(2.0)
    design = with_ones(np.stack([x[:, :3], x[:, 1:]], axis=1).reshape(60, 6))
    covariance = np.eye(7)
    covariance[:6, :6] = (
        np.kron(np.exp(-np.abs(np.subtract.outer(*[range(3)] * 2)) / 2), np.eye(2)) / 3
    )
    mean = np.linalg.solve(design.T @ design + np.linalg.inv(covariance), design.T @ y.ravel())
    model = stack(layers.Conv1D(1, 3, name="head"), shape=(4, 2))
    model.set_weights([mean[:6].reshape(3, 2, 1), mean[6:]])
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors={"head": prior}, likelihood=kg.bayes.Gaussian(1.0), **EXACT
    )
    marginal = stats.multivariate_normal(cov=design @ covariance @ design.T + np.eye(60))
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(y.ravel()), abs=0.1)


def test_the_gaussian_form_of_a_gabor_prior_has_its_moments():
    shape, prior, random = (5, 5, 1, 16), kg.GaborPrior(), np.random.default_rng(1)
    filters = np.hstack([prior.draw(shape, random, np).reshape(25, 16) for _ in range(500)])
    root = normal_form(prior, shape).root
    np.testing.assert_allclose(root @ root.T, np.cov(filters), atol=0.15 * filters.var())


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_logistic_regression_has_its_hessian_and_its_integrals(activation):
    x = normal(12, 2)
    y = (x[:, 0] + normal(12, seed=1) > 0).astype(int)
    model = stack(layers.Dense(1, activation, name="head"), shape=(2,))
    set_head(model, [1.0, -0.5, 0.2])
    posterior = kg.bayes.fit_laplace(model, x, y, priors={"head": UNIT}, **EXACT)
    design, far = with_ones(x), with_ones(3 * x[:4])
    slopes = stats.logistic.pdf(design @ [1.0, -0.5, 0.2])
    covariance = np.linalg.inv(design.T * slopes @ design + np.eye(3))
    means, variances = far @ [1.0, -0.5, 0.2], np.sum(far @ covariance * far, axis=1)
    chances, parts = posterior.predict(3 * x[:4])[:, 0], posterior.uncertainty(3 * x[:4])
    np.testing.assert_allclose(
        chances, special.expit(means / np.sqrt(1 + np.pi * variances / 8)), 1e-4
    )
    grid = np.linspace(-30, 30, 2001)[:, None]
    density = stats.norm(means, np.sqrt(variances)).pdf(grid)
    entropies = stats.bernoulli(special.expit(grid)).entropy()
    expected = integrate.trapezoid(density * entropies, grid, axis=0)
    np.testing.assert_allclose(parts["aleatoric"], expected, atol=0.03)


@pytest.mark.parametrize("identity_on_top", [False, True])
def test_softmax_variance_where_the_curvature_is_one_product(identity_on_top):
    """With a zero kernel all examples share one curvature, so the Kronecker form is exact."""
    x, y, bias = normal(20, 2), np.arange(20) % 3, np.array([1.0, 0.0, -1.0])
    top = [layers.Dense(3, use_bias=False, kernel_initializer="identity")] * identity_on_top
    model = stack(layers.Dense(3, name="head"), *top, shape=(2,))
    model.layers[0].set_weights([np.zeros((2, 3)), bias])
    posterior = kg.bayes.fit_laplace(model, x, y, priors={"head": UNIT}, **EXACT)
    p, design = special.softmax(bias), with_ones(x)
    precision = np.kron(design.T @ design, np.diag(p) - np.outer(p, p)) + np.eye(9)
    contrasts = np.array([[1, -1, 0], [1, 0, -1], [0, 1, -1]])
    rows = np.kron(design, contrasts)
    variance = np.sum(rows @ np.linalg.inv(precision) * rows, axis=1).reshape(20, 3).mean(axis=1)
    expected = special.softmax(bias / np.sqrt(1 + np.pi / 8 * variance)[:, None], axis=1)
    np.testing.assert_allclose(posterior.predict(x), expected, atol=1e-5)
    evidence = np.log(p[y]).sum() - bias @ bias / 2 - np.linalg.slogdet(precision)[1] / 2
    assert posterior.log_evidence == pytest.approx(evidence, abs=1e-3)


def test_hidden_layers_predict_the_variance_of_their_linearized_draws():
    body = [layers.Conv1D(2, 2, activation="tanh", name="a"), layers.Flatten()]
    model = stack(*body, layers.Dense(1, name="b"), shape=(4, 1))
    x, y = normal(16, 4, 1), normal(16, 1, seed=1)
    posterior = kg.bayes.fit_laplace(model, x, y, layers="all", num_draws=3000, **EXACT)
    draws = np.hstack([part.reshape(3000, -1) for part in posterior.samples.values()])
    expected = np.var(draws @ jacobian(model, x, "ab")[:, 0].T, axis=0)
    np.testing.assert_allclose(posterior.uncertainty(x)["epistemic"], expected, rtol=0.12)


def test_a_tail_that_is_not_linear_is_differentiated():
    model = stack(layers.Dense(1, "softplus", name="a"), shape=(2,))
    x, y = normal(16, 2), np.abs(normal(16, 1, seed=1))
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors={"a": UNIT}, likelihood=kg.bayes.Gaussian(0.5), **EXACT
    )
    rows = jacobian(model, x, "a")[:, 0]
    expected = np.sum(rows @ np.linalg.inv(4 * rows.T @ rows + np.eye(3)) * rows, axis=1)
    np.testing.assert_allclose(posterior.uncertainty(x)["epistemic"], expected, rtol=0.01)


def test_many_outputs_get_their_variance_from_draws():
    x, y = normal(6, 20, 3), normal(6, 40, 1, seed=1)
    head = layers.Conv1D(1, 1, name="head")
    model = stack(head, layers.UpSampling1D(2), shape=(20, 3))
    posterior = kg.bayes.fit_laplace(
        model, x, y, priors={"head": UNIT}, likelihood=kg.bayes.Gaussian(1.0), **EXACT
    )
    design = with_ones(np.repeat(x, 2, axis=1).reshape(-1, 3))
    expected = np.sum(design @ np.linalg.inv(design.T @ design + np.eye(4)) * design, axis=1)
    assert posterior.uncertainty(x)["epistemic"].mean() == pytest.approx(expected.mean(), rel=0.4)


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


class Batches(keras.utils.PyDataset):
    def __init__(self, *arrays):
        super().__init__()
        self.arrays = arrays

    def __len__(self):
        return -(-len(self.arrays[0]) // 16)

    def __getitem__(self, index):
        return tuple(array[16 * index : 16 * index + 16] for array in self.arrays)


def test_every_form_of_the_data_gives_one_posterior(overfitted):
    model, (x, y), (x_test, _) = overfitted
    counts = 1 + (y == 2)
    batches = Batches(x, y, counts)
    forms = [
        {"x": np.repeat(x, counts, axis=0), "y": np.repeat(y, counts)},
        {"x": x, "y": np.eye(3)[y], "sample_weight": counts},
        {"x": x.astype("float64"), "y": y[:, None], "class_weight": {2: 2}},
        {"x": batches},
        {"x": (batches[index] for index in range(len(batches)))},
    ]
    first, *others = (kg.bayes.fit_laplace(model, **form) for form in forms)
    for other in others:
        assert other.log_evidence == pytest.approx(first.log_evidence, abs=1e-3)
        np.testing.assert_allclose(other.predict(x_test[:9]), first.predict(x_test[:9]), atol=2e-3)
    assert first.evaluate(batches) == pytest.approx(first.evaluate(**forms[0]), abs=1e-5)


def test_masks_of_unlike_sizes_with_unlabelled_pixels():
    model = stack(layers.Conv2D(3, 3, padding="same", activation="softmax"), shape=(None, None, 2))
    random = np.random.default_rng(0)
    batches = [(normal(2, n, n, 2), random.choice([0, 1, 2, 255], (2, n, n))) for n in (4, 6)]
    posterior = kg.bayes.fit_laplace(model, iter(batches), validation_data=iter(batches))
    x, y = batches[1]
    chances, known = posterior.predict(x), y != 255
    assert posterior.uncertainty(x)["total"].shape == (2, 6, 6)
    expected = np.log(chances[known][np.arange(known.sum()), y[known]]).mean()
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


@pytest.mark.parametrize("pool", [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])
def test_the_link_is_found_behind_pooling(pool):
    top = [layers.Conv1D(1, 1), pool(), layers.Rescaling(2.0), layers.Activation("sigmoid")]
    model, x = stack(*top, shape=(5, 2)), normal(30, 5, 2)
    posterior = kg.bayes.fit_laplace(model, x, x[:, 0, 0] > 0, temperature=1e-6)
    np.testing.assert_allclose(posterior.predict(x), value(model(x)), atol=1e-4)


class AlwaysDropping(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.drop, self.last = layers.Dropout(0.5), layers.Dense(2)

    def call(self, x):
        return self.last(self.drop(x, training=True))


@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_a_draw_predicts_as_the_posterior_does(kind, tmp_path):
    x, y, scaling = 100 + 30 * normal(20, 3), np.arange(20) % 2, layers.Normalization()
    scaling.adapt(x)
    if kind == "functional":
        inputs = keras.Input((3,))
        noisy = layers.GaussianNoise(1.0)(scaling(inputs), training=True)
        model = keras.Model(
            inputs, layers.Dense(2)(layers.BatchNormalization()(noisy, training=True))
        )
    else:
        model, x = AlwaysDropping(), x / 100
    model(x)
    posterior = kg.bayes.fit_laplace(model, x, y, num_draws=2, temperature=1)
    scaling.adapt(2 * x)  # Nothing that befalls the model may reach the posterior.
    model.set_weights([2 * weight for weight in model.get_weights()])
    posterior.save(tmp_path / "p.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "p.zip", {"AlwaysDropping": AlwaysDropping})
    expected = posterior.parameters(x)[1]
    assert_same([posterior.to_model(1)(x), loaded.parameters(x)[1]], [expected] * 2, 1e-4)


@pytest.mark.tensorflow
def test_a_draw_keeps_an_adapted_vocabulary():
    x, lookup = np.arange(20)[:, None] % 4 * 7, layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(x)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(2)])
    posterior = kg.bayes.fit_laplace(model, x, x[:, 0] % 2, num_draws=1)
    assert_same([posterior.to_model()(x)], posterior.parameters(x), 1e-5)


def test_a_frozen_subclassed_cnn_is_fitted_throughout_and_saved(fashion, tmp_path):
    (x, y), model = (part[:16] for part in fashion[0]), Subclassed()
    model(x)
    model.trainable = False
    posterior = kg.bayes.fit_laplace(model, x, y, layers="all", num_draws=2)
    assert list(posterior.samples) == ["stem_kernel", "stem_bias", "head_kernel", "head_bias"]
    posterior.save(tmp_path / "p.zip")
    loaded = kg.bayes.load_posterior(tmp_path / "p.zip", {"Subclassed": Subclassed})
    assert_same(loaded.uncertainty(x).values(), posterior.uncertainty(x).values(), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "needs targets"),
        ({"y": np.full(60, 7)}, "out of range"),
        ({"sample_weight": np.zeros(60)}, "weight above zero"),
        ({"layers": ["neck"]}, "no Dense or convolution kernel named"),
        ({"layers": 3}, "`layers` must be"),
        ({"likelihood": "gaussian"}, "likelihood="),
        ({"temperature": 0}, "`temperature` must be"),
        ({"validation_data": (np.zeros((2, 20)),)}, "`validation_data` must be"),
    ],
)
def test_bad_arguments_are_named(options, message, overfitted):
    model, (x, y), _ = overfitted
    with pytest.raises(ValueError, match=message):
        kg.bayes.fit_laplace(model, **{"x": x, "y": y, **options})


def test_endless_data_is_refused(overfitted, monkeypatch):
    model, train, _ = overfitted
    monkeypatch.setattr(replay, "MAX_UNCOUNTED_EXAMPLES", 1000)
    with pytest.raises(ValueError, match="no end"):
        kg.bayes.fit_laplace(model, iter(lambda: train, None))


@pytest.mark.tensorflow
def test_a_repeated_data_set_is_refused_at_once(overfitted):
    import tensorflow as tf

    model, train, _ = overfitted
    with pytest.raises(ValueError, match="no end"):
        kg.bayes.fit_laplace(model, tf.data.Dataset.from_tensor_slices(train).batch(8).repeat())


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
