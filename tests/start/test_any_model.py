"""`initialize` takes any model that `fit` trains."""

import functools

import keras
import numpy as np
import pytest
from helpers import LOSS, Subclassed, accuracy, assert_same, stack, value
from keras import initializers, layers

import keras_gabor as kg

RANDOM = np.random.default_rng(0)


def small_cnn(activation="relu", last=None):
    return [
        layers.Conv2D(16, 5, 2, activation=activation),
        layers.Flatten(),
        layers.Dense(10, last),
    ]


class Lazy(keras.Model):
    def build(self, shape):
        self.parts = small_cnn()

    def call(self, x):
        return functools.reduce(lambda values, layer: layer(values), self.parts, x)


def parallel_stems():
    image = keras.Input((14, 14, 1))
    branches = [layers.Conv2D(8, size, 3, activation="relu")(image) for size in (3, 5)]
    features = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    return keras.Model(image, layers.Dense(10)(features))


LEAKY = functools.partial(keras.activations.relu, negative_slope=0.1)
MODELS = {
    "unbuilt": lambda: keras.Sequential(small_cnn()),
    "unbuilt_subclass": Subclassed,
    "made_in_build": Lazy,
    "layers_as_activations": lambda: stack(*small_cnn(layers.LeakyReLU(), layers.Softmax())),
    "activation_with_weights": lambda: stack(*small_cnn(layers.PReLU(shared_axes=[1, 2]))),
    "partials": lambda: stack(
        layers.Conv2D(8, 3, activation=LEAKY),
        layers.DepthwiseConv2D(3, 2),
        layers.Conv2D(8, 1, activation=LEAKY),
        layers.Flatten(),
        layers.Dense(10),
    ),
    "parallel_stems": parallel_stems,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_stems_and_the_head_are_fitted(name, fashion):
    model = MODELS[name]()
    start = kg.initialize(model, *fashion[0], seed=0)
    num_stems = sum(note.reason.startswith("the stem, cal") for note in start.layers.values())
    assert num_stems == (2 if name == "parallel_stems" else 1)
    assert accuracy(model, *fashion[1]) > 0.65
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*fashion[0], batch_size=50, verbose=0)


def test_an_unbuilt_model_is_built_for_any_batch_size(fashion):
    model = keras.Sequential(small_cnn())
    kg.initialize(model, *fashion[0])
    assert model.input_shape == (None, 14, 14, 1)


def test_an_unbuilt_model_with_no_data_says_what_it_needs():
    with pytest.raises(ValueError, match=r"not built.*pass data"):
        kg.initialize(keras.Sequential(small_cnn()))


@pytest.mark.tensorflow
@pytest.mark.parametrize("form", ["tensor", "objects", "text", "data_set"])
@pytest.mark.parametrize("is_built", [False, True])
def test_text_goes_in_as_strings(form, is_built):
    import tensorflow as tf

    y = np.arange(64) % 2
    text = [f"a {['fine', 'dull'][label]} film {index}" for index, label in enumerate(y)]
    words = layers.TextVectorization()
    words.adapt(text[:2])
    body = [words, layers.Embedding(10, 8), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((), dtype="string"), *body] if is_built else body)
    data = {
        "tensor": (tf.constant(text), y),
        "objects": (np.array(text, object), y),
        "text": (text, y),
        "data_set": (tf.data.Dataset.from_tensor_slices((text, y)).batch(4),),
    }
    kg.initialize(model, *data[form])
    assert accuracy(model, tf.constant(text), y) == 1
    model.compile("adam", LOSS)
    model.fit(tf.constant(text), y, validation_split=0.25, verbose=0)


@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.Bidirectional])
def test_a_stateful_layer_keeps_its_state_and_its_batch_size(wrap):
    x = RANDOM.normal(size=(400, 3, 2)).astype("float32")
    y = (x[..., 0].sum(axis=1) > 0).astype("int32")
    memory = layers.LSTM(16, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(8, 3, 2)), wrap(memory), layers.Dense(2)])
    before = model.layers[0].get_weights()
    kg.initialize(model, x, y)
    assert_same(before, model.layers[0].get_weights())
    # `predict` carries each batch's state into the next, which the head was not fitted to.
    assert np.mean(model.predict(x, 8, verbose=0).argmax(axis=1) == y) > 0.65
    kg.initialize(model, x, y, restart=True)
    assert not any(value(w).any() for w in model.weights if "state" in w.name)
    with pytest.raises(ValueError, match=r"stateful.*batch_shape"):
        kg.initialize(keras.Sequential([layers.LSTM(4, stateful=True), layers.Dense(2)]), x, y)


def test_batch_norm_leaves_masked_steps_out():
    x = (5 + RANDOM.normal(size=(128, 20, 4))) * (np.arange(20) < 5)[:, None]
    model = stack(layers.Masking(), layers.BatchNormalization(), layers.Dense(2), shape=(20, 4))
    kg.initialize(model, x, (x[..., 0] > 5).astype(int))
    steps = x[:, :5].reshape(-1, 4)
    assert_same(model.layers[1].get_weights()[2:], [steps.mean(axis=0), steps.var(axis=0)], 1e-3)


def test_an_initializers_own_fan_axes_set_the_variance():
    by_columns = initializers.HeNormal(input_axes=[1], output_axes=[0])
    model = stack(layers.Dense(10, kernel_initializer=by_columns), shape=(1000,))
    before = value(model.layers[0].kernel).std()
    assert list(kg.initialize(model).layers.values())[0].action == "drawn"
    assert value(model.layers[0].kernel).std() == pytest.approx(before, rel=0.05)


def test_a_model_with_no_call_names_its_parts(fashion):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic = keras.Sequential(small_cnn(), name="critic")

        def train_step(self, data):
            return {}

    pair = Pair()
    for data in ((), fashion[0]):
        with pytest.raises(ValueError, match=r"no `call`.*Its parts are: \['critic'\]"):
            kg.initialize(pair, *data)
    kg.initialize(pair.critic, *fashion[0])
    assert accuracy(pair.critic, *fashion[1]) > 0.65
