import keras
import numpy as np
import pytest
from bayes.common import normal, padded_sequences
from helpers import stack, value
from keras import layers
from scipy import stats

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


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

    logs, gradients = density(weights)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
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


def test_masked_steps_add_nothing_to_the_density():
    model, x, is_real = padded_sequences()
    model.compile(loss="mse")
    joint = kg.bayes.joint_distribution(model, x)
    draw = {**joint.sample(seed=(0, 0)), "noise": np.float32([2])}
    means = value(x @ draw["head_kernel"] + draw["head_bias"])
    draw["labels"] = normal(32, 6, 1, seed=1)
    expected = stats.norm(means, 2).logpdf(draw["labels"])[is_real].sum()
    assert float(joint.log_prob_parts(draw)["labels"]) == pytest.approx(expected, rel=1e-4)
