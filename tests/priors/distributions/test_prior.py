"""A user's own TFP distribution, as a penalty and in a saved model."""

import json

import keras
import numpy as np
import pytest
from helpers import gradient, stack, value
from keras import layers
from scipy import stats

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def tfp():
    return pytest.importorskip("tensorflow_probability")


def make(tfp, source):
    return source(tfp.distributions, tfp.bijectors)


BOUNDED = {
    "half normal": (lambda d, b: d.HalfNormal(0.5), stats.halfnorm(scale=0.5), 0),
    "gamma": (lambda d, b: d.Gamma(3.0, 4.0), stats.gamma(3, scale=0.25), 0.5),
    "log normal": (lambda d, b: d.LogNormal(0.0, 1.0), stats.lognorm(1), np.exp(-1)),
    "beta": (lambda d, b: d.Beta(2.0, 2.0), stats.beta(2, 2), 0.5),
    "truncated": (lambda d, b: d.TruncatedNormal(0.0, 1.0, -0.5, 1.0), stats.truncnorm(-0.5, 1), 0),
    "independent": (
        lambda d, b: d.Independent(d.Gamma([3.0, 3.0], 4.0), 1),
        stats.gamma(3, scale=0.25),
        0.5,
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_bounded_penalty_is_exact_inside_and_pulls_back_from_outside(name, tfp):
    source, reference, mode = BOUNDED[name]
    penalty = kg.PriorRegularizer(kg.DistributionPrior(make(tfp, source)), strength=1)
    inside = np.array([[0.1, 0.9], [0.4, 0.01]], "float32")
    expected = np.sum(reference.logpdf(mode) - reference.logpdf(inside))
    assert value(penalty(inside)) == pytest.approx(expected, rel=1e-4)

    outside = np.array([[-2, 0], [1, 30]], "float32")
    assert expected < value(penalty(outside)) < np.inf
    gradients = gradient(penalty, outside)
    assert np.isfinite(gradients).all()
    assert gradients[0, 0] < 0 < gradients[1, 1]


def test_fit_stays_finite_when_the_data_pushes_weights_out_of_the_support(tfp):
    penalty = kg.PriorRegularizer(kg.DistributionPrior(tfp.distributions.HalfNormal(0.5)), 1)
    model = stack(layers.Dense(1, kernel_regularizer=penalty), shape=(2,))
    x = np.random.default_rng(0).normal(size=(256, 2))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    losses = model.fit(x, x @ [1, -1], batch_size=8, epochs=5, verbose=0).history["loss"]
    assert np.isfinite(losses).all()
    np.testing.assert_allclose(model.get_weights()[0][:, 0], [1 / 3, 0], atol=0.12)


@pytest.mark.parametrize(
    "source",
    [
        lambda d, b: d.Dirichlet([2.0, 3.0]),
        lambda d, b: d.Dirichlet([0.5, 0.5]),
        lambda d, b: d.VonMisesFisher([0.6, 0.8], 2.0),
        lambda d, b: d.WishartTriL(3.0, np.eye(2, dtype="float32")),
        lambda d, b: d.Poisson(3.0),
    ],
)
def test_what_cannot_be_a_penalty_says_so(source, tfp):
    with pytest.raises(ValueError, match="cannot be a penalty"):
        kg.PriorRegularizer(kg.DistributionPrior(make(tfp, source)))(np.full((2, 2), 0.5))


def test_a_uniform_penalty_is_flat_inside_and_pulls_back_from_outside(tfp):
    penalty = kg.PriorRegularizer(tfp.distributions.Uniform(-1.0, 1.0), strength=1)
    gradients = gradient(penalty, np.float32([-3, -0.5, 0.9, 2]))
    np.testing.assert_array_equal(np.sign(gradients), [-1, 0, 0, 1])


def test_a_penalty_needs_no_mode(tfp):
    source = make(tfp, SAVEABLE["mixture"])
    kernel = np.float32([0.0, 0.02, -1.5])
    density = 0.2 * stats.norm.pdf(kernel) + 0.8 * stats.norm.pdf(kernel, scale=0.01)
    penalty = kg.PriorRegularizer(source, strength=1)
    assert value(penalty(kernel)) == pytest.approx(-np.log(density).sum(), rel=1e-4)


def test_a_pole_at_zero_gives_a_finite_penalty(tfp):
    penalty = kg.PriorRegularizer(tfp.distributions.Horseshoe(0.1), strength=1)
    kernel = np.float32([0.0, 0.3])
    assert np.isfinite(value(penalty(kernel)))
    np.testing.assert_array_equal(np.sign(gradient(penalty, kernel)), [0, 1])


def test_a_multivariate_normal_is_a_penalty(tfp):
    source = tfp.distributions.MultivariateNormalTriL([0.0, 0.0], [[1.0, 0.0], [-1.0, 1.0]])
    penalty = kg.PriorRegularizer(kg.DistributionPrior(source), strength=1)
    assert value(penalty(np.array([[1.0, 2.0]], "float32"))) == pytest.approx(5)


SAVEABLE = {
    "flag": lambda d, b: d.Exponential(2.0, force_probs_to_zero_outside_support=True),
    "checked": lambda d, b: d.Normal(0.0, 1.0, validate_args=True),
    "infinite": lambda d, b: d.TruncatedNormal(0.0, 1.0, 0.0, np.inf),
    "infinite array": lambda d, b: d.TruncatedNormal(0.0, 1.0, 0.0, np.float32([1, np.inf])),
    "float64": lambda d, b: d.Normal(np.float64(0.1), np.float64(0.3)),
    "dtype": lambda d, b: d.Bernoulli(probs=0.3, dtype=np.float32),
    "event rank": lambda d, b: d.Empirical(np.float32([[0, 1], [2, 3], [4, 5]]), event_ndims=1),
    "repeated": lambda d, b: d.Sample(d.Laplace(0.0, 1.0), 2),
    "transformed": lambda d, b: b.Chain([b.Shift(0.25), b.Scale(0.5)])(d.Normal(0.0, 1.0)),
    "mixture": lambda d, b: d.MixtureSameFamily(
        d.Categorical(probs=[0.2, 0.8]), d.Normal(0.0, [1.0, 0.01])
    ),
}


@pytest.mark.parametrize("name", SAVEABLE)
def test_a_saved_distribution_comes_back_whole(name, tfp):
    prior = kg.DistributionPrior(make(tfp, SAVEABLE[name]))
    copy = kg.DistributionPrior.from_config(
        json.loads(json.dumps(prior.get_config(), allow_nan=False))
    )
    assert str(copy.source) == str(prior.source)  # Its class, shapes and dtype.
    assert copy.source.validate_args == prior.source.validate_args
    draw = prior.sample((3, 2), seed=0)
    np.testing.assert_array_equal(copy.sample((3, 2), seed=0), draw)
    for kernel in (draw, draw - 10):
        np.testing.assert_array_equal(copy.source.log_prob(kernel), prior.source.log_prob(kernel))


@pytest.fixture
def unsaveable(tfp):
    class Normal(tfp.distributions.Normal):
        pass

    return Normal(0.0, 1.0)


def test_a_subclass_is_refused_before_a_save_can_empty_its_file(unsaveable, tmp_path):
    model, path = stack(layers.Conv1D(2, 3, name="stem"), shape=(5, 1)), tmp_path / "model.keras"
    model.save(path)
    gabor = kg.GaborPrior(phase=unsaveable)
    attempts = [
        lambda: kg.PriorRegularizer(kg.DistributionPrior(unsaveable)),
        lambda: kg.GaborRegularizer(gabor),
        lambda: kg.GaborConv1D(2, 3, prior=gabor),
        lambda: kg.regularize(model, {"stem": unsaveable}, num_examples=1),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"cannot be saved.*saveable=False"):
            attempt()
    model.save(path)
    assert not keras.saving.load_model(path).losses


def test_a_subclass_works_where_it_need_not_be_saved(unsaveable):
    model = stack(layers.Dense(2, use_bias=False, kernel_initializer="ones", name="a"), shape=(2,))
    kg.regularize(model, {"a": unsaveable}, num_examples=1, temperature=1, saveable=False)
    assert value(model.losses[0]) == pytest.approx(2)
    layer = kg.GaborConv2D(2, 3, prior=kg.GaborPrior(phase=unsaveable), saveable=False)
    assert layer(np.ones((1, 3, 3, 1))).shape == (1, 1, 1, 2)
    with pytest.raises(ValueError, match="cannot be saved"):
        layer.get_config()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"distribution": "kl_divergence", "parameters": {}}, "a TFP distribution"),
        ({"distribution": "Normal"}, "damaged"),
        ({"distribution": "Normal", "parameters": {"colour": 1}}, "damaged"),
    ],
)
def test_a_damaged_distribution_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        kg.DistributionPrior.from_config({"source": source})
