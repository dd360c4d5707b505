"""What `initialize` sets is what training sees, and training ends the better for it."""

import threading

import keras
import numpy as np
import pytest
from helpers import LOSS, accuracy, assert_same, stack, trained, value
from keras import constraints, layers
from scipy import special

import keras_gabor as kg


def conv(**options):
    return layers.Conv2D(16, 5, 2, activation="relu", **options)


def with_top(*top, **options):
    return stack(conv(**options), layers.Flatten(), *top)


def per_frame(*body):
    frames = [layers.Reshape((2, 7, 14, 1)), *map(layers.TimeDistributed, body)]
    return stack(*frames, layers.Flatten(), layers.Dense(10))


def normalized(**options):
    stages = [[layers.Conv2D(n, 3, 2), layers.BatchNormalization(**options)] for n in (8, 16)]
    return stack(*stages[0], layers.ReLU(), *stages[1], layers.Flatten(), layers.Dense(10))


MODELS = {
    "max_norm": lambda: with_top(layers.Dense(10, kernel_constraint=constraints.MaxNorm(0.25))),
    "unit_norm": lambda: with_top(layers.Dense(10, kernel_constraint="unit_norm")),
    "non_negative": lambda: with_top(layers.Dense(10, kernel_constraint="non_neg")),
    "stem_constraint": lambda: with_top(
        layers.Dense(10), kernel_constraint=constraints.MaxNorm(0.5, axis=[0, 1, 2])
    ),
    "spectral": lambda: stack(
        layers.SpectralNormalization(conv()),
        layers.Flatten(),
        layers.SpectralNormalization(layers.Dense(10)),
    ),
    "norm_after_head": lambda: with_top(layers.Dense(10), layers.BatchNormalization(momentum=0.5)),
    "scaled_head": lambda: with_top(layers.Dense(10), layers.Rescaling(-20, 3), layers.Softmax()),
    "no_bias": lambda: with_top(layers.Dense(10, use_bias=False)),
    "hidden_dense": lambda: with_top(layers.Dense(32, "relu"), layers.Dense(10)),
    "batch_norm": lambda: normalized(momentum=0.5),
    "renorm": lambda: normalized(momentum=0.5, renorm=True),
    "per_frame": lambda: per_frame(layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.5)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_at_a_rate_of_zero_changes_little(name, fashion):
    (x, y), test = fashion
    if name == "renorm" and not hasattr(layers.BatchNormalization(), "renorm"):
        pytest.skip("this Keras has no renorm")
    model = MODELS[name]()
    kg.initialize(model, x, y, seed=0)
    before = value(model(test[0])).argmax(axis=1)
    assert np.mean(before == test[1]) > 0.65
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.train_on_batch(x, np.eye(10)[y])
    assert np.mean(value(model(test[0])).argmax(axis=1) == before) > 0.95


class OwnNoise(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds) if training else x


@pytest.mark.parametrize(
    "noise", [layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, lambda _: OwnNoise()]
)
def test_the_head_is_calibrated_under_any_noise(noise):
    random, labels = np.random.default_rng(0), np.arange(3600) % 3
    x = (3 + 0.6 * random.normal(size=(3, 20))[labels] + random.normal(size=(3600, 20))).astype(
        "f4"
    )
    model = stack(noise(0.5), layers.Dense(3), shape=(20,))
    kg.initialize(model, x[:600], labels[:600], seed=0)
    chances = special.softmax(value(model(x[600:], training=True)), axis=1)
    hits = np.mean(chances.argmax(axis=1) == labels[600:])
    assert hits > 0.42
    assert chances.max(axis=1).mean() == pytest.approx(hits, abs=0.06)
    assert accuracy(model, x[600:], labels[600:]) > 0.85


def test_a_scaling_after_the_head_gives_the_same_logits(fashion):
    outputs = []
    for tail in ([], [layers.Rescaling(0.05, 2.0)]):
        model = stack(layers.Flatten(), layers.Dense(10), *tail)
        kg.initialize(model, *fashion[0], seed=0)
        outputs.append(model(fashion[1][0]))
    assert_same(outputs[:1], outputs[1:], 0.1)


HEADS = {
    "pooled": lambda: [layers.GlobalAveragePooling2D()],
    "hidden": lambda: [layers.Flatten(), layers.Dense(32, "relu")],
}


@pytest.mark.parametrize("optimizer", [lambda: keras.optimizers.SGD(0.1, 0.9), lambda: "adam"])
@pytest.mark.parametrize("head", HEADS)
def test_the_start_helps_after_training(head, optimizer, fashion):
    scores = []
    for is_structured in (False, True):
        keras.utils.set_random_seed(0)
        second = layers.Conv2D(32, 3, activation="relu")
        model = stack(conv(), second, *HEADS[head](), layers.Dense(10))
        if is_structured:
            kg.initialize(model, *fashion[0], seed=0)
        scores.append(accuracy(trained(model, *fashion[0], optimizer(), epochs=4), *fashion[1]))
    assert scores[1] > scores[0] + 0.03


def test_a_hidden_dense_layer_keeps_what_a_linear_head_would_know(fashion):
    scores = []
    for hidden in ([], [layers.Dense(64, "relu")]):
        model = with_top(*hidden, layers.Dense(10))
        kg.initialize(model, *fashion[0], seed=0)
        scores.append(accuracy(model, *fashion[1]))
    assert scores[1] > scores[0] - 0.02


def test_balance_changes_no_decision_and_steps_aside_for_adam(fashion):
    logits, widths = [], []
    for optimizer in ("sgd", "adam"):
        model = stack(conv(), layers.GlobalAveragePooling2D(), layers.Dense(10))
        model.compile(optimizer, LOSS)
        plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHead(max_norm=None))
        prior = kg.initialize(model, *fashion[0], priors=plan, seed=0)[model.layers[-1].name]
        widths.append(prior.stddev / np.sqrt(np.mean(prior.mean**2)))
        logits.append(value(model(fashion[1][0])))
    factor = logits[0].std() / logits[1].std()
    assert factor < 0.8
    assert widths == pytest.approx([1 / factor, 1], rel=1e-2)  # The head may grow back.
    assert_same([logits[0] / factor], [logits[1]], 1e-3)


@pytest.mark.parametrize("call", ["initialize", "activation_scales", "training_curves"])
def test_another_thread_sees_the_model_as_it_is(call, fashion):
    x, y = fashion[0]
    seen, caller = [], threading.get_ident()

    class Spy(layers.Layer):
        """While our call runs the model, runs it from another thread too."""

        is_armed = False

        def call(self, inputs):
            if self.is_armed and threading.get_ident() == caller:
                thread = threading.Thread(target=lambda: seen.append(value(model(x[:4]))))
                thread.start()
                thread.join()
            return inputs

    spy = Spy()
    model = with_top(layers.BatchNormalization(), spy, layers.Dense(10, "softmax"))
    expected, spy.is_armed = value(model(x[:4])), True
    if call == "initialize":
        kg.initialize(model, x, y)
    elif call == "activation_scales":
        kg.diagnostics.activation_scales(model, x, num_draws=1)
    else:
        kg.diagnostics.training_curves(model, x, y, validation_data=(x, y), num_runs=1, num_steps=2)
    assert seen
    assert_same(seen, [expected] * len(seen), 1e-6)


def test_hooks_that_do_not_fire_are_an_error(fashion):
    class Bypassing(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(10)
            self.inner.build((None, 196))

        def call(self, x):
            return keras.ops.matmul(keras.ops.reshape(x, (-1, 196)), self.inner.kernel)

    model = Bypassing()
    model(fashion[0][0][:1])
    with pytest.raises(RuntimeError, match="No hook fired"):
        kg.initialize(model, *fashion[0])
