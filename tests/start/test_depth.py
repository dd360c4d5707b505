"""The start of a deep network with batch norm."""

import keras
import numpy as np
import pytest
from helpers import value
from keras import layers

import keras_gabor as kg

X = np.random.default_rng(0).standard_normal((128, 16)).astype("float32")
PLAN = kg.Plan(rest=None, steps=[kg.steps.ShiftBatchNorm()])


def deep(depth=24, activation="relu", skip=False, **options):
    h = inputs = keras.Input((16,))
    h = layers.Dense(64)(h)
    for _ in range(depth):
        branch = layers.BatchNormalization(**options)(layers.Dense(64, use_bias=False)(h))
        branch = (activation if callable(activation) else layers.Activation(activation))(branch)
        h = h + 0.1 * branch if skip else branch
    return keras.Model(inputs, layers.Dense(2)(h))


def betas(model):
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    return [float(value(norm.beta).mean()) for norm in norms]


def amplification(model):
    """By finite differences, on the model's own call in training."""
    nudged = X + 1e-3 * np.roll(X, 1, axis=0)
    outputs, others = np.split(value(model(np.concatenate([X, nudged]), training=True)), 2)
    return np.std(others - outputs) / outputs.std(axis=0).mean() / 1e-3


@pytest.mark.parametrize("activation", ["relu", "silu", keras.ops.relu])
def test_a_chaotic_network_starts_smooth(activation):
    model = deep(activation=activation)
    before = amplification(model)
    kg.initialize(model, X, priors=PLAN, restart=True, seed=0)
    assert betas(model) == [1] * 23 + [0]
    assert amplification(model) < min(10, before / 3)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 6},
        {"skip": True},
        {"activation": "tanh"},
        {"gamma_initializer": keras.initializers.Constant(2)},
        {"trainable": False},
    ],
)
def test_a_network_that_is_smooth_or_has_its_authors_start_keeps_its_betas(options):
    model = deep(**options)
    kg.initialize(model, X, priors=PLAN, seed=0)
    assert not any(betas(model))


def test_a_branch_that_joins_a_skip_before_its_relu_keeps_its_beta():
    def normalized(h):
        return layers.BatchNormalization()(layers.Dense(16)(h))

    h = inputs = keras.Input((16,))
    for _ in range(12):
        h = layers.ReLU()(h + normalized(layers.ReLU()(normalized(h))))
    model = keras.Model(inputs, layers.Dense(2)(h))
    plan = PLAN.with_steps(kg.steps.ShiftBatchNorm(max_gain=1))
    kg.initialize(model, X, priors=plan, seed=0)
    assert betas(model) == [1, 0] * 11 + [0, 0]


def test_the_default_plan_shifts_once_and_says_so():
    model, labels = deep(), (X[:, 0] > 0).astype("int32")
    for _ in range(2):
        start = kg.initialize(model, X, labels, seed=0)
        assert max(betas(model)) == 1
        assert "a higher beta" in str(start)
    kg.initialize(model, priors="glorot", seed=0)
    assert not any(betas(model))
