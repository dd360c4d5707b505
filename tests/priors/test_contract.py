"""What every prior must do."""

import dataclasses
import json
import pickle

import keras
import numpy as np
import pytest
from helpers import assert_true_gradient, gradient, value
from keras import ops

import keras_gabor as kg

SHAPE = (1, 1, 6, 4)


def logistic(shape):
    import tensorflow_probability as tfp

    return kg.DistributionPrior(tfp.distributions.Logistic(0.1, 0.3))


def head(shape):
    return kg.FeatureSpecificPrior(
        np.linspace(-1, 1, shape[-2] * shape[-1]).reshape(shape[-2:]), 0.5
    )


FITTED = {"length": 1.0, "taper": 1.0, "kinds": [[1, 0.5, 0.2, 0.2, 0.1], [2, 0.1, 0.5, 0.1, 0.3]]}
MAKERS = {
    "gabor": lambda shape: kg.GaborPrior(),
    "paper": lambda shape: kg.GaborPrior.from_preset("paper"),
    "noisy": lambda shape: kg.GaborPrior.from_preset("paper", noise=0.3),
    "fitted": lambda shape: kg.GaborPrior(offset=0.4, density=FITTED),
    "normal": lambda shape: kg.VarianceScalingPrior(),
    "student_t": lambda shape: kg.VarianceScalingPrior(family="student_t", degrees_of_freedom=8),
    "laplace": lambda shape: kg.VarianceScalingPrior.from_preset("glorot", family="laplace"),
    "correlated": lambda shape: kg.CorrelatedPrior(),
    "head": head,
    "positions": lambda shape: kg.PositionPrior((2,), stddev=0.5),
    "logistic": logistic,
}


@pytest.fixture(
    params=[pytest.param(k, marks=[pytest.mark.tensorflow] * (k == "logistic")) for k in MAKERS]
)
def make(request):
    return MAKERS[request.param]


@pytest.fixture
def case(make):
    shape = SHAPE if make is head else (3, 3, 3, 4)
    return make(shape), shape


@pytest.mark.tensorflow
def test_every_exported_prior_is_covered():
    exported = {getattr(kg, name) for name in kg.__all__ if name.endswith("Prior")} - {kg.Prior}
    assert {type(maker(SHAPE)) for maker in MAKERS.values()} == exported


def test_draws_follow_the_seed(case):
    prior, shape = case
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    draw = prior.sample(shape, seed=0)
    assert (draw.shape, draw.dtype) == (shape, "float32")
    np.testing.assert_array_equal(draw, prior.sample(shape, seed=0))
    assert not np.array_equal(draw, prior.sample(shape, seed=1))
    assert not np.array_equal(prior.sample(shape), prior.sample(shape))
    np.testing.assert_array_equal(state, np.random.get_state()[1])  # noqa: NPY002


def test_config_and_pickle_keep_the_prior(case):
    prior, shape = case
    draw = prior.sample(shape, seed=0)
    config = json.loads(json.dumps(prior.get_config()))
    for copy in (type(prior).from_config(config), pickle.loads(pickle.dumps(prior))):
        assert copy.get_config() == config
        np.testing.assert_array_equal(copy.sample(shape, seed=0), draw)
        assert value(copy.log_prob(draw)) == value(prior.log_prob(draw))


def test_is_immutable(case):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(case[0], dataclasses.fields(case[0])[0].name, 1)


def test_density_integrates_to_one(make):
    shape = (1, 1, 2, 1) if make is head else (1, 2, 1, 1)
    prior, axis = make(shape), np.linspace(-9, 9, 181)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, *shape).astype("float32")
    logs = value(ops.vectorized_map(prior.log_prob, ops.convert_to_tensor(points)))
    assert np.exp(logs).sum() * 0.1**2 == pytest.approx(1, abs=0.01)


def test_density_is_that_of_its_draws(case):
    """Stein's identity: the mean of `w · ∇ log p(w)` under p is minus the dimension."""
    prior, shape = case
    random = np.random.default_rng(0)
    draws = np.stack([prior.draw(shape, random, np) for _ in range(400)]).astype("float32")
    gradients = gradient(lambda w: ops.sum(ops.vectorized_map(prior.log_prob, w)), draws)
    assert np.mean(draws * gradients) == pytest.approx(-1, abs=0.06)


def test_gradient_matches_finite_differences(case):
    prior, shape = case
    kernel = np.random.default_rng(0).normal(0, 0.3, shape).astype("float32")
    assert_true_gradient(prior.log_prob, kernel, 3e-3)


@pytest.mark.parametrize("scale", [0, 1, 1e12])
def test_penalty_is_the_shifted_density_with_a_finite_gradient(case, scale):
    prior, shape = case
    kernel = scale * prior.sample(shape, seed=0)
    regularizer = kg.PriorRegularizer(prior, strength=0.5)
    expected = 0.5 * (prior.log_peak(shape) - value(prior.log_prob(kernel)))
    assert 0 <= value(regularizer(kernel)) == pytest.approx(expected, rel=1e-4, abs=1e-3)
    assert np.isfinite(gradient(regularizer, kernel)).all()


def test_initializer_is_a_draw(case):
    prior, shape = case
    initializer = keras.initializers.get(
        keras.initializers.serialize(kg.PriorInitializer(prior, 3))
    )
    np.testing.assert_array_equal(value(initializer(shape)), prior.sample(shape, seed=3))


@pytest.mark.tensorflow
@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_distributions_score_batches_as_single_draws(case, batch):
    import tensorflow_probability as tfp

    prior, shape = case
    joint, marginal = prior.distribution(shape), prior.marginal(shape)
    assert isinstance(joint, tfp.distributions.JointDistribution)
    draw = joint.sample(batch, seed=(0, 1))
    assert draw["kernel"].shape == (*batch, *shape)
    last = tuple(size - 1 for size in batch)
    logs = joint.log_prob(draw)
    assert logs.shape == batch
    single = joint.log_prob({name: part[last] for name, part in draw.items()})
    np.testing.assert_allclose(logs[last], single, rtol=1e-4)
    kernels = marginal.sample(batch, seed=(0, 1))
    logs = marginal.log_prob(kernels)
    assert logs.shape == batch
    np.testing.assert_allclose(logs[last], prior.log_prob(kernels[last]), rtol=1e-4)


@pytest.mark.tensorflow
def test_distribution_compiles_with_its_bijector(case):
    import tensorflow as tf

    prior, shape = case
    joint = prior.distribution(shape)

    @tf.function(jit_compile=True, autograph=False)
    def round_trip(seed):
        draw = joint.sample(2, seed=seed)
        bijector = joint.experimental_default_event_space_bijector()
        free = tf.nest.map_structure(tf.identity, bijector.inverse(draw))
        return joint.log_prob(draw), joint.log_prob(bijector.forward(free))

    before, after = round_trip(tf.constant([0, 1]))
    assert np.isfinite(before).all()
    np.testing.assert_allclose(after, before, rtol=1e-3, atol=0.01)
