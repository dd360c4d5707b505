import json

import numpy as np
import pytest
from helpers import accuracy, assert_same, stack, value
from keras import layers
from scipy import special

import keras_gabor as kg


def blobs(count, size, classes=3, gap=1.0, seed=0):
    labels = np.arange(count) % classes
    centres = gap * np.random.default_rng(99).normal(size=(classes, size))
    return 3 + centres[labels] + np.random.default_rng(seed).normal(size=(count, size)), labels


def test_paper_preset_is_algorithm_2():
    features, labels = blobs(90, 400)
    prior = kg.FeatureSpecificPrior.from_features(features, labels, preset="paper")
    means = np.stack([features[labels == c][:20].mean(axis=0) for c in range(3)], axis=1)
    means -= means.mean(axis=1, keepdims=True)
    kernel = prior.sample((400, 3), seed=0)
    assert (kernel.mean(), kernel.var()) == pytest.approx((0, 2 / 400), abs=1e-6)
    slope = np.polyfit(means.ravel(), kernel.ravel(), 1)[0]
    assert np.var(kernel / slope - means) == pytest.approx(0.1, rel=0.12)
    np.testing.assert_allclose(prior.mean / prior.stddev, means / np.sqrt(0.1), atol=1e-4)
    assert not prior.sample((3,)).any()


@pytest.mark.parametrize("size", [40, 200])
def test_default_head_is_ridge_regression(size):
    features, labels = blobs(60, size)
    scale = 1 / np.sqrt(features.var(axis=0) + features.var(axis=0).mean())
    z = (features - features.mean(axis=0)) * scale
    ridge = 0.4 * np.sum(z**2) * (1 / size + 1 / 60)
    expected = scale[:, None] * np.linalg.solve(
        z.T @ z + ridge * np.eye(size), z.T @ np.eye(3)[labels]
    )
    mean = kg.FeatureSpecificPrior.from_features(features, labels).mean
    np.testing.assert_allclose(mean / mean.std(), expected / expected.std(), atol=0.02)


@pytest.mark.parametrize(("count", "size"), [(3000, 10), (150, 300)])
def test_default_head_is_calibrated(count, size):
    prior = kg.FeatureSpecificPrior.from_features(*blobs(count, size, gap=size**-0.4))
    features, labels = blobs(3000, size, gap=size**-0.4, seed=1)
    chances = special.softmax(features @ prior.mean + prior.bias, axis=1)
    hits = np.mean(chances.argmax(axis=1) == labels)
    assert hits > 0.55
    assert chances.max(axis=1).mean() == pytest.approx(hits, abs=0.08)


def test_class_counts_move_the_bias():
    data = blobs(90, 5)
    even = kg.FeatureSpecificPrior.from_features(*data)
    skewed = kg.FeatureSpecificPrior.from_features(*data, class_counts=[100, 10, 10])
    np.testing.assert_allclose(np.diff(skewed.bias - even.bias), [-np.log(10), 0], atol=1e-4)


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("use_bias", [True, False])
def test_dead_features_and_single_examples_give_a_working_head(count, use_bias):
    features, labels = blobs(count, 30, gap=2)
    features[:, :5] = 0
    prior = kg.FeatureSpecificPrior.from_features(features, labels, use_bias=use_bias)
    assert ((features @ prior.mean + prior.bias).argmax(axis=1) == labels).all()
    assert prior.bias.any() == use_bias


def test_constant_features_are_refused():
    with pytest.raises(ValueError, match="same for every example"):
        kg.FeatureSpecificPrior.from_features(np.ones((6, 4)), [0, 1] * 3)


def test_from_data_leaves_the_backbone_and_keeps_no_examples(fashion):
    (x, y), test = fashion
    backbone = stack(
        layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()
    )
    before = backbone.get_weights()
    head = kg.FeatureSpecificInitializer.from_data(backbone, x, y)
    assert_same(before, backbone.get_weights())
    model = stack(backbone, layers.Dense(10, kernel_initializer=head, bias_initializer=head))
    assert accuracy(lambda images: model(images, training=True), *test) > 0.65
    assert len(json.dumps(head.get_config())) < 4 * model.layers[-1].count_params()
    with pytest.raises(ValueError, match="fitted for a kernel of shape"):
        head((5, 10))


def test_from_data_counts_the_classes_of_long_sorted_arrays():
    labels = np.repeat([0, 1, 2], 40)
    x = np.random.default_rng(0).normal(labels[:, None, None], size=(120, 10_000, 1))
    backbone = stack(layers.GlobalAveragePooling1D(), shape=(10_000, 1))
    assert kg.FeatureSpecificInitializer.from_data(backbone, x, labels).prior.mean.shape == (1, 3)


def test_binary_head_has_one_output():
    features, labels = blobs(40, 8, classes=2, gap=3)
    head = kg.FeatureSpecificInitializer.from_data(
        stack(layers.Identity(), shape=(8,)), features, labels, num_outputs=1
    )
    logits = features @ value(head((8, 1))) + value(head((1,)))
    np.testing.assert_array_equal(logits[:, 0] > 0, labels)


def test_dropout_is_the_ridge_that_dropped_copies_give():
    features, labels = blobs(60, 40)
    scale = 1 / np.sqrt(features.var(axis=0) + features.var(axis=0).mean())
    ridge = 0.4 * np.sum(features.var(axis=0) * scale**2) * (1 + 60 / 40)
    masks = np.random.default_rng(0).random((4000, 60, 40)) > 0.3
    z = (features * masks / 0.7 - features.mean(axis=0)).reshape(-1, 40) * scale
    targets = np.tile(np.eye(3)[labels] - 1 / 3, (4000, 1))
    expected = scale[:, None] * np.linalg.solve(z.T @ z + 4000 * ridge * np.eye(40), z.T @ targets)
    mean = kg.FeatureSpecificPrior.from_features(features, labels, dropout=0.3).mean
    np.testing.assert_allclose(mean / mean.std(), expected / expected.std(), atol=0.05)


def test_head_is_calibrated_under_the_models_dropout():
    model = stack(layers.Dropout(0.5), layers.Flatten(), layers.Dense(3), shape=(20,))
    kg.initialize(model, *blobs(600, 20), seed=0)
    features, labels = blobs(3000, 20, seed=1)
    chances = special.softmax(value(model(features, training=True)), axis=1)
    hits = np.mean(chances.argmax(axis=1) == labels)
    assert hits > 0.5
    assert chances.max(axis=1).mean() == pytest.approx(hits, abs=0.06)
