import numpy as np
import pytest
from bayes.common import EXACT, UNIT, normal, set_head, with_ones
from helpers import stack, value
from keras import layers, ops
from scipy import integrate, special, stats

import keras_gabor as kg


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


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_logistic_regression_has_its_hessian_and_its_integrals(activation):
    x = normal(12, 2)
    y = (x[:, 0] + normal(12, seed=1) > 0).astype(int)
    model = stack(layers.Dense(1, activation, name="head"), shape=(2,))
    set_head(model, [1.0, -0.5, 0.2])
    posterior = kg.bayes.fit_laplace(model, x, y, priors={"head": UNIT}, **EXACT)
    design, far = with_ones(x), with_ones(3 * x[:4])
    curvatures = stats.logistic.pdf(design @ [1.0, -0.5, 0.2])
    covariance = np.linalg.inv(design.T * curvatures @ design + np.eye(3))
    means, variances = far @ [1.0, -0.5, 0.2], np.sum(far @ covariance * far, axis=1)
    probabilities, parts = posterior.predict(3 * x[:4])[:, 0], posterior.uncertainty(3 * x[:4])
    np.testing.assert_allclose(
        probabilities, special.expit(means / np.sqrt(1 + np.pi * variances / 8)), 1e-4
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


@pytest.mark.parametrize("pool", [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])
def test_the_link_is_found_behind_pooling(pool):
    top = [layers.Conv1D(1, 1), pool(), layers.Rescaling(2.0), layers.Activation("sigmoid")]
    model, x = stack(*top, shape=(5, 2)), normal(30, 5, 2)
    posterior = kg.bayes.fit_laplace(model, x, x[:, 0, 0] > 0, temperature=1e-6)
    np.testing.assert_allclose(posterior.predict(x), value(model(x)), atol=1e-4)


def ten_bits(tensor):
    """Round as TF32 does, and let gradients pass."""
    unit = 2 ** (ops.floor(ops.log2(ops.abs(tensor) + 1e-20)) - 10)
    return tensor + ops.stop_gradient(ops.round(tensor / unit) * unit - tensor)


class RoundingDense(layers.Dense):
    def call(self, inputs):
        kernel = ten_bits(ops.convert_to_tensor(self.kernel))
        return self.activation(ops.matmul(ten_bits(inputs), kernel) + self.bias)


def test_cold_differences_survive_products_of_ten_bits():
    exact, rounding = (
        stack(dense(8, "tanh"), dense(40), shape=(4,)) for dense in (layers.Dense, RoundingDense)
    )
    rounding.set_weights(exact.get_weights())
    x = normal(512, 4)
    y = value(exact(x)) + 0.3 * normal(512, 40, seed=1)
    expected, found = (
        kg.bayes.fit_laplace(model, x, y, layers="all", temperature=0.001).uncertainty(x[:32])
        for model in (exact, rounding)
    )
    assert found["epistemic"].mean() == pytest.approx(expected["epistemic"].mean(), rel=0.2)
