"""The starts of Dense layers and embeddings, for tables and text."""

import keras
import numpy as np
import pytest
import scipy
from helpers import stack, value
from keras import layers
from numpy.testing import assert_allclose

import keras_gabor as kg
from keras_gabor.start.solvers.relevance import relevance
from keras_gabor.start.steps.embeddings import token_effects

X = np.random.default_rng(0).standard_normal((400, 8)).astype("float32")
PRODUCT = X[:, :1] * X[:, 1:2]  # No linear fit sees either column.


def test_relevance_finds_columns_that_no_linear_fit_would():
    scales = relevance(X, PRODUCT)
    assert scales[:2].min() > 5 * scales[2:].max()
    assert np.mean(scales**2) == pytest.approx(1)


def test_relevance_ignores_units_outliers_and_constant_columns():
    wild = np.where(PRODUCT.max() == PRODUCT, 1e9, PRODUCT)
    assert_allclose(
        relevance(7 + X * np.geomspace(0.01, 1e4, 8), wild), relevance(X, PRODUCT), 0.01
    )
    assert relevance(np.c_[X, np.ones(400)], PRODUCT)[-1] < 0.2
    assert_allclose(relevance(X, np.ones((400, 1))), 1)
    assert_allclose(relevance(np.ones((400, 3)), PRODUCT), 1)


def test_each_unit_bends_among_data_that_is_far_from_zero():
    first = layers.Dense(64, "relu")
    model = stack(first, layers.Dense(64, "relu"), layers.Dense(1), shape=(8,))
    kg.initialize(model, X + 20, PRODUCT, seed=0)
    active = np.mean(value(first(X + 20)) > 0, axis=0)
    assert 0.01 < active.min() < active.max() < 0.99
    norms = np.linalg.norm(value(first.kernel), axis=1)
    assert norms[:2].min() > 3 * norms[2:].max()


def test_a_table_with_no_linear_signal_ends_better_than_from_keras():
    losses = []
    for is_structured in (False, True):
        keras.utils.set_random_seed(0)
        model = stack(layers.Dense(32, "relu"), layers.Dense(1), shape=(8,))
        model.compile(keras.optimizers.Adam(0.01), "mse")
        if is_structured:
            kg.initialize(model, X[:200], PRODUCT[:200], seed=0)
        model.fit(X[:200], PRODUCT[:200], 50, epochs=30, verbose=0)
        losses.append(model.evaluate(X[200:], PRODUCT[200:], verbose=0))
    assert losses[1] < 0.7 * losses[0]


def sentences(count=400):
    """Tokens 1 to 10 are likelier in class 1, and 11 to 20 in class 0. The rest say nothing."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    tokens = random.integers(21, 50, (count, 8))
    tokens[:, 0] = random.integers(1, 11, count) + 10 * (1 - labels)
    return tokens.astype("int32"), labels


def test_token_effects_are_shrunk_means():
    tokens, labels = sentences()
    holds = (tokens[:, :, None] == np.arange(50)).any(axis=1)
    effects = token_effects(scipy.sparse.csr_array(holds * 1.0), labels[:, None] - 0.5, 5)
    for token in (3, 15, 40):
        assert effects[token] == pytest.approx(np.mean([*labels[holds[:, token]] - 0.5, *[0] * 5]))


def test_an_embedding_separates_the_tokens_of_two_classes():
    table = layers.Embedding(50, 8, mask_zero=True)
    model = stack(table, layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid"), shape=(8,))
    kg.initialize(model, *sentences(), seed=0)
    vectors = value(table.embeddings)
    side = vectors @ (vectors[1:11].mean(axis=0) - vectors[11:21].mean(axis=0))
    assert side[1:11].min() > side[21:].max() > side[21:].min() > side[11:21].max()


@pytest.mark.parametrize("repeats", [1, 2])
def test_serial_numbers_do_not_memorize_the_labels(repeats):
    table = layers.Embedding(400, 4, name="table")
    model = stack(table, layers.Flatten(), layers.Dense(1, "sigmoid"), shape=(1,))
    labels, before = np.random.default_rng(0).integers(2, size=400), value(table.embeddings)
    start = kg.initialize(model, np.arange(400)[:, None] // repeats, labels, seed=0)
    assert start.layers["table"].action == "kept"
    assert_allclose(value(table.embeddings), before)
