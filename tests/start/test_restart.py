"""`restart=True` forgets all that was learned."""

import copy

import keras
import numpy as np
import pytest
from helpers import LOSS, accuracy, assert_same, stack, trained, value
from keras import initializers, layers, optimizers

import keras_gabor as kg

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(200, 400)).astype("float32"), RANDOM.integers(2, size=200)


def test_restart_forgets_all_that_was_learned(fashion):
    x, y = fashion[0]
    rare = initializers.Constant(-2.0)
    body = [
        layers.Conv2D(4, 3, 2),
        layers.BatchNormalization(),
        layers.Reshape((-1, 4)),
        layers.LSTM(8),
        layers.Dense(10, kernel_initializer="zeros", bias_initializer=rare),
    ]
    model = trained(stack(*body), x, y)
    other = trained(copy.deepcopy(model), x, 9 - y)
    for each in (model, other):
        kg.initialize(each, x, restart=True, seed=0)
    assert_same(model.get_weights(), other.get_weights(), 1e-5)
    assert_same(body[-1].get_weights(), [np.zeros((8, 10)), np.full(10, -2.0)])


def test_restart_spares_frozen_layers(cnn, fashion):
    stem = trained(cnn, *fashion[0]).get_layer("stem")
    stem.trainable, before = False, stem.get_weights()
    assert list(kg.initialize(cnn, *fashion[0], restart=True)) == ["head"]
    assert_same(before, stem.get_weights())


@pytest.mark.parametrize("uses_lora", [False, True])
def test_restart_spares_a_frozen_kernel_and_forgets_what_trained_beside_it(uses_lora):
    model = stack(layers.Dense(2), shape=(400,))
    layer = model.layers[0]
    before = value(model(X))
    if uses_lora:
        layer.enable_lora(1)
    else:
        layer.kernel.trainable = False
    trained(model, X, Y, optimizers.Adam(0.1))
    kg.initialize(model, X, Y, restart=True)
    assert_same([model(X)], [before], 1e-6)


class Memory(layers.Layer):
    def build(self, shape):
        self.total = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.total.assign_add(keras.ops.sum(x, axis=0))
        return x


def test_restart_forgets_what_training_assigned_but_not_what_adapt_did():
    adapted, memory = layers.Normalization(), Memory()
    adapted.adapt(X + 1)
    model = trained(stack(adapted, memory, layers.Dense(2), shape=(400,)), X, Y)
    before = adapted.get_weights()
    assert value(memory.total).any()
    kg.initialize(model, X, Y, restart=True)
    assert not value(memory.total).any()
    assert_same(before, adapted.get_weights())


class OwnWeight(keras.Model):
    def build(self, shape):
        self.own, self.head = self.add_weight((400, 2), "glorot_uniform"), layers.Dense(2)

    def call(self, x):
        return self.head(x[:, :4]) + keras.ops.matmul(x, self.own)


def regularized():
    model = stack(layers.Dense(2), shape=(400,))
    kg.regularize(model, kg.initialize(model, X, Y), num_examples=100)
    return model


def fitted_initializer():
    backbone = stack(layers.Identity(), shape=(400,))
    head = kg.FeatureSpecificInitializer.from_data(backbone, X, Y)
    penalty = kg.FeatureSpecificRegularizer(head.prior, 0.01)
    options = {"kernel_initializer": head, "bias_initializer": head, "kernel_regularizer": penalty}
    return stack(layers.Dense(2, **options), shape=(400,))


REUSES = {
    "the_same": lambda model: model,
    "copied": copy.deepcopy,
    "cloned": keras.models.clone_model,
}


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    ("make", "reuse"),
    [(OwnWeight, "the_same")]
    + [(make, reuse) for make in (regularized, fitted_initializer) for reuse in REUSES],
)
def test_random_labels_score_chance_in_a_later_fold(make, reuse, has_labels):
    model = trained(make(), X, Y, optimizers.Adam(0.01), epochs=8)
    assert accuracy(model, X[100:], Y[100:]) > 0.9
    model = REUSES[reuse](model)
    kg.initialize(model, X[:100], Y[:100] if has_labels else None, restart=True)
    trained(model, X[:100], Y[:100], optimizers.Adam(0.01), epochs=30)
    assert accuracy(model, X[100:], Y[100:]) < 0.68


def test_a_traced_step_loses_the_old_penalty_too():
    model = trained(regularized(), X, Y, optimizers.Adam(0.01))
    kg.initialize(model, X[:100], Y[:100], restart=True)
    model.fit(X[:100], Y[:100], epochs=40, verbose=0)
    assert accuracy(model, X[100:], Y[100:]) < 0.68


def test_a_clone_of_a_fitted_head_is_started_for_its_own_backbone(fashion):
    x, y = fashion[0]
    backbone = stack(layers.Conv2D(8, 3, 2, activation="relu"), layers.Flatten())
    head = kg.FeatureSpecificInitializer.from_data(backbone, x, y)
    model = stack(backbone, layers.Dense(10, kernel_initializer=head, bias_initializer=head))
    clone = keras.models.clone_model(model)
    assert value(LOSS(y, clone(x))) > 3  # The old head, on a new backbone.
    kg.initialize(clone)
    assert value(LOSS(y, clone(x))) < 2.6
    kg.initialize(clone, x, y)
    assert accuracy(clone, *fashion[1]) > 0.65


def multi_optimizer():
    chosen = optimizers.OptimizerMap(optimizers.Adam(), {".*bias": optimizers.SGD(momentum=0.9)})
    return optimizers.MultiOptimizer(chosen)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(use_ema=True),
        lambda: optimizers.Adagrad(0.1),
        lambda: optimizers.Nadam(gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), dynamic_growth_steps=2),
        optimizers.Muon,
        multi_optimizer,
    ],
    ids=range(6),
)
def test_training_after_a_restart_is_that_of_a_new_model(make):
    used = trained(stack(layers.Dense(2), shape=(400,)), X, 1 - Y, make())
    new = stack(layers.Dense(2), shape=(400,))
    new.compile(make(), LOSS)
    for model in (used, new):
        kg.initialize(model, X, Y, restart=True, seed=0)
        model.fit(X, Y, shuffle=False, verbose=0)
    assert_same(used.get_weights(), new.get_weights(), 1e-6)
    assert_same(used.optimizer.variables, new.optimizer.variables, 1e-6)


def test_layers_with_no_usable_config_are_drawn_again():
    class Block(layers.Layer):
        def __init__(self, width):
            super().__init__()
            self.size, self.activation = width, "relu"

        def build(self, shape):
            self.kernel = self.add_weight((shape[-1], self.size), initializers.Constant(0.01))

        def call(self, x):
            return keras.ops.matmul(x, self.kernel)

    class Scaled(keras.Model):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def build(self, shape):
            self.body.build(shape)
            self.gain = self.add_weight((), "ones")

        def call(self, x):
            return self.gain * self.body(x)

    block = Block(8)
    model = trained(Scaled(keras.Sequential([block, layers.Dense(2)])), X, Y)
    variables = list(map(id, model.weights))
    kg.initialize(model, X, restart=True)
    assert_same([model.gain, block.kernel], [1.0, np.full((400, 8), 0.01)], 1e-7)
    assert list(map(id, model.weights)) == variables


def test_a_tied_weight_is_forgotten_too():
    class Tied(layers.Layer):
        def __init__(self, table):
            super().__init__()
            self.table = table

        def call(self, x):
            return keras.ops.matmul(x, keras.ops.transpose(self.table))

    words = layers.Embedding(2, 4, embeddings_initializer=initializers.Constant(0.5))
    words.build()
    model = trained(stack(words, Tied(words.embeddings), shape=()), np.zeros(64), np.ones(64))
    assert value(words.embeddings).std() > 0
    kg.initialize(model, restart=True)
    assert np.all(value(words.embeddings) == 0.5)


def test_a_weight_that_cannot_be_drawn_again_is_named():
    class Opaque(layers.Layer):
        def __init__(self, start):
            super().__init__(name="opaque")
            self.scale = self.add_weight(start.shape, lambda shape, dtype: start)

        def get_config(self):
            return {}

        def call(self, x):
            return x * self.scale

    model = trained(stack(Opaque(np.ones(400, "float32")), layers.Dense(2), shape=(400,)), X, Y)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"cannot draw the weights of 'opaque'.*get_config"):
        kg.initialize(model, X, Y, restart=True)
    assert_same(before, model.get_weights())
    assert value(model.optimizer.iterations) > 0
