import keras
import numpy as np
import pytest
from helpers import LOSS, Subclassed, assert_same, penalty, stack, value
from keras import layers

import keras_gabor as kg


def test_penalty_is_the_negative_log_density_over_the_example_count(cnn):
    priors = kg.initialize(cnn)
    kg.regularize(cnn, priors, num_examples=50, temperature=1)
    kernels = {name: cnn.get_layer(name).kernel for name in priors}
    energies = [
        p.log_peak(kernels[n].shape) - value(p.log_prob(kernels[n])) for n, p in priors.items()
    ]
    assert penalty(cnn) == pytest.approx(sum(energies) / 50, rel=1e-4)


def test_defaults_to_the_priors_that_initialize_set(cnn, fashion):
    priors = kg.initialize(cnn, *fashion[0], seed=0)
    kg.regularize(cnn, num_examples=300)
    for name, prior in priors.items():
        assert cnn.get_layer(name).kernel_regularizer.prior == prior
    assert isinstance(priors["head"], kg.FeatureSpecificPrior)


@pytest.mark.parametrize("fitted", [False, True])
def test_a_bias_is_pulled_towards_its_start(fitted, fashion):
    stem = layers.Conv2D(4, 3, bias_initializer=keras.initializers.Constant(-3))
    model = stack(stem, layers.Flatten(), layers.Dense(10, bias_initializer="ones"))
    if fitted:
        kg.initialize(model, *fashion[0], seed=0)
    kg.regularize(model, num_examples=1, temperature=1)
    for layer in (stem, model.layers[-1]):
        start = value(layer.bias).astype("float32")
        assert start.any()
        assert value(layer.bias_regularizer(start)) == pytest.approx(0, abs=1e-6)
        assert value(layer.bias_regularizer(start + 2)) == pytest.approx(2 * len(start), rel=1e-4)


def normalized_net(dtype=None):
    def conv(name, size=3, **options):
        return layers.Conv2D(4, size, padding="same", name=name, dtype=dtype, **options)

    def norm(x, **options):
        return layers.BatchNormalization(dtype=dtype, **options)(x)

    inputs = keras.Input((8, 8, 1))
    x = norm(conv("stem", 5)(inputs))
    x = norm(layers.MaxPooling2D(dtype=dtype)(conv("pooled", activation="relu")(x)))
    x = norm(conv("squashed", activation="tanh")(x))
    x = norm(conv("summed")(x) + x)
    x = norm(conv("before_frozen")(x), trainable=False)
    return keras.Model(inputs, layers.Dense(2, name="head")(layers.Flatten()(x)))


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_by_default_size_counts_for_less_where_batch_norm_removes_it(dtype):
    model = normalized_net(dtype)
    kg.regularize(model, num_examples=30)
    strengths = {
        name: model.get_layer(name).kernel_regularizer.strength
        for name in ("stem", "pooled", "squashed", "summed", "before_frozen", "head")
    }
    assert list(strengths.values()) == pytest.approx([0, 0.001, 0.01, 0.01, 0.01, 0.01])

    # The stem keeps the shape's part of its density: the whole, less He's normal.
    stem = model.get_layer("stem")
    kernel = value(stem.kernel).astype("float32")
    shape_energy = kg.GaborPrior().energy(kernel) - kg.VarianceScalingPrior().energy(kernel)
    assert value(stem.kernel_regularizer(kernel)) == pytest.approx(value(shape_energy) / 100, 1e-3)


def test_a_given_temperature_is_exact_under_batch_norm_too():
    model = normalized_net()
    kg.regularize(model, num_examples=50, temperature=1)
    strengths = {weight.regularizer.strength for weight in model.weights if weight.regularizer}
    assert strengths == {1 / 50}


def test_batch_norm_is_found_in_a_subclassed_model():
    class Normalized(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.first = layers.BatchNormalization(), layers.Dense(4, name="first")

        def call(self, x):
            return self.norm(keras.ops.relu(self.first(x)))

    model = Normalized()
    model(np.ones((1, 3), "float32"))
    kg.regularize(model, "he", num_examples=30, saveable=False)
    assert model.first.kernel_regularizer.strength == pytest.approx(0.001)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_attached_twice_it_counts_once_and_saves(suffix, tmp_path, fashion):
    body = stack(
        layers.SeparableConv2D(4, 3), layers.DepthwiseConv2D(3), layers.Conv2DTranspose(2, 3)
    )
    model = stack(body, layers.Flatten(), layers.Dense(10))
    priors = kg.initialize(model, *fashion[0])
    kg.regularize(model, priors, num_examples=100, in_loss=True)
    once = penalty(model)
    kg.regularize(model, priors, num_examples=100, in_loss=True)
    model.save(tmp_path / f"model.{suffix}")
    loaded = keras.saving.load_model(tmp_path / f"model.{suffix}")
    assert len(loaded.losses) == len(model.weights)
    assert penalty(model) == once == pytest.approx(penalty(loaded))


def test_acts_on_a_model_that_has_been_traced(cnn, fashion):
    x, y = (part[:8] for part in fashion[0])
    cnn.compile(
        keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )

    def losses():
        return np.array(
            [cnn.fit(x, y, verbose=0).history["loss"][0], cnn.evaluate(x, y, verbose=0)]
        )

    before = losses()
    kg.regularize(cnn, "he", num_examples=8, in_loss=True)
    np.testing.assert_allclose(losses() - before, penalty(cnn), rtol=1e-3)


def test_refuses_what_loading_would_lose():
    model = Subclassed()
    model(np.zeros((1, 14, 14, 1), "float32"))
    with pytest.raises(ValueError, match=r"lost on loading.*saveable=False"):
        kg.regularize(model, num_examples=10)
    assert not model.losses
    kg.regularize(model, num_examples=10, saveable=False)
    assert len(model.losses) == 4


def test_refuses_to_drop_the_users_own_penalty():
    model = stack(layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(2, kernel_regularizer="l2"))
    with pytest.raises(ValueError, match="overwrite=True"):
        kg.regularize(model, num_examples=10)
    assert len(model.losses) == 1
    kg.regularize(model, num_examples=10, overwrite=True)
    assert len(model.losses) == 4


def test_by_default_the_penalty_trains_but_is_no_part_of_the_loss(cnn, fashion, tmp_path):
    x, y = (part[:32] for part in fashion[0])
    start, found = cnn.get_weights(), []
    for in_loss in (True, None):
        kg.regularize(cnn, "he", num_examples=8, in_loss=in_loss)
        cnn.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
        model.compile(keras.optimizers.SGD(0.1), LOSS)
        history = model.fit(x, y, validation_data=(x, y), verbose=0).history
        found.append((history["val_loss"][0] - value(LOSS(y, model(x))), model.get_weights()))
    assert found[0][0] > 1
    assert found[1][0] == pytest.approx(0, abs=1e-3)
    assert_same(found[0][1], found[1][1], 1e-4)
    assert np.linalg.norm(found[1][1][0]) < 0.99 * np.linalg.norm(start[0])


@pytest.mark.parametrize("scale", [0.01, 0.3])
def test_the_default_strength_follows_a_regressions_error(scale, regression):
    model, x, y, *_ = regression
    model.compile("adam", "mse")
    kg.initialize(model, x, scale * y, seed=0)
    kg.regularize(model, num_examples=len(x))
    error = np.mean((value(model(x)) - scale * y) ** 2)
    strength = model.layers[0].kernel_regularizer.strength
    assert strength == pytest.approx(0.3 / len(x) * 0.2 * error, rel=0.05)


def test_a_regression_of_unknown_error_gets_a_weak_penalty_and_a_warning(regression):
    model = regression[0]
    model.compile("adam", "mse")
    with pytest.warns(UserWarning, match="call `initialize`"):
        kg.regularize(model, num_examples=100)
    assert model.layers[0].kernel_regularizer.strength == pytest.approx(3e-6)


@pytest.mark.parametrize(("activation", "count"), [("softmax", 144), ("sigmoid", 3 * 144)])
def test_the_default_strength_allows_for_a_mean_over_pixels(activation, count):
    model = stack(layers.Conv2D(3, 3, activation=activation))
    kind = "binary" if activation == "sigmoid" else "sparse_categorical"
    model.compile("adam", f"{kind}_crossentropy")
    kg.regularize(model, "he", num_examples=10)
    assert model.layers[0].kernel_regularizer.strength == pytest.approx(0.03 / count)


@pytest.mark.parametrize("batch_size", [8, 128])
def test_fit_reaches_the_closed_form_map(batch_size, regression):
    model, x, y, priors, mean, _ = regression
    kg.regularize(model, priors, num_examples=len(x), temperature=1)
    epochs = 50
    rate = keras.optimizers.schedules.CosineDecay(
        0.05 if batch_size == 8 else 0.5, epochs * 128 // batch_size
    )
    model.compile(keras.optimizers.SGD(rate), lambda a, b: (a - b) ** 2 / 2)
    copies = (np.tile(part, (epochs, 1)) for part in (x, y))
    model.fit(*copies, batch_size, shuffle=False, verbose=0)
    assert_same([np.concatenate(model.get_weights(), axis=None)], [mean], 0.01)
