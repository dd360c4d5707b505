import itertools

import keras
import numpy as np
import pytest
from helpers import Subclassed, accuracy, assert_same, stack, value
from keras import layers

import keras_gabor as kg


def conv(name="stem", **options):
    return layers.Conv2D(16, 5, 2, activation="relu", name=name, **options)


def head(units=10, **options):
    return layers.Dense(units, name="head", **options)


def residual():
    inputs = keras.Input((14, 14, 1))
    x = conv()(layers.Normalization(mean=0.3, variance=0.1)(inputs))
    x = x + layers.Conv2D(16, 3, padding="same", activation="relu")(x)
    return keras.Model(inputs, head(activation="softmax")(layers.Flatten()(x)))


def subclassed():
    model = Subclassed()
    model(np.zeros((1, 14, 14, 1), "float32"))
    return model


MODELS = {
    "deep": lambda: kg.data.paper_cnn((14, 14, 1), depth=3),
    "dressed": lambda: stack(
        layers.Rescaling(50),
        layers.RandomTranslation(0.1, 0.1),
        conv(use_bias=False),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Flatten(),
        layers.Dense(128),
        layers.BatchNormalization(),
        head(),
        layers.Softmax(),
    ),
    "nested": lambda: stack(stack(conv(), layers.Flatten()), keras.Sequential([head()])),
    "convolutional_head": lambda: stack(
        conv(), layers.Reshape((1, 1, 400)), layers.Conv2D(10, 1, name="head"), layers.Flatten()
    ),
    "residual": residual,
    "subclassed": subclassed,
}


@pytest.mark.parametrize("name", MODELS)
def test_finds_the_stem_and_the_head(name, fashion):
    model = MODELS[name]()
    assert isinstance(kg.initialize(model)["stem"], kg.GaborPrior)
    priors = kg.initialize(model, *fashion[0], seed=0)
    assert [key for key, prior in priors.items() if isinstance(prior, kg.GaborPrior)] == ["stem"]
    assert isinstance(priors["head"], kg.FeatureSpecificPrior)
    assert accuracy(lambda x: model(x, training=False), *fashion[1]) > 0.6


def test_head_suits_batch_norm_in_training(fashion):
    model = stack(conv(), layers.BatchNormalization(), layers.Flatten(), head())
    kg.initialize(model, *fashion[0], priors="paper")
    x = fashion[0][0]
    assert_same([model(x)], [model(x, training=True)], 2e-3)


def test_a_keras_application(fashion):
    model = keras.applications.MobileNet((32, 32, 1), alpha=0.25, weights=None, classes=10)
    x = np.pad(fashion[0][0], [(0, 0), (9, 9), (9, 9), (0, 0)])
    priors = kg.initialize(model, x, fashion[0][1])
    assert isinstance(priors["conv1"], kg.GaborPrior)
    assert isinstance(priors["conv_preds"], kg.FeatureSpecificPrior)
    assert accuracy(model, x, fashion[0][1]) > 0.3


def test_calibration_centres_and_scales_the_stem(fashion):
    model = stack(layers.Conv2D(8, 5))
    kg.initialize(model, fashion[0][0])
    outputs = value(model(fashion[0][0])).reshape(-1, 8)
    assert_same([outputs.mean(axis=0), outputs.std(axis=0)], [np.zeros(8), np.ones(8)], 1e-3)


def test_the_result_describes_the_weights(fashion):
    model = MODELS["deep"]()
    for name, prior in kg.initialize(model, *fashion[0]).items():
        kernel = value(model.get_layer(name).kernel)
        assert np.mean(prior.sample(kernel.shape) ** 2) == pytest.approx(
            np.mean(kernel**2), rel=0.1
        )


def test_one_seed_repeats_the_model_and_no_layer(fashion):
    model = stack(*(layers.Conv2D(1, 3) for _ in range(3)))
    kernels = []
    for seed in (0, 0, 1):
        kg.initialize(model, seed=seed)
        kernels += [kernel.tobytes() for kernel in model.get_weights()[::2]]
    assert kernels[:3] == kernels[3:6]
    assert len(set(kernels)) == 6


def test_a_frozen_backbone_gets_just_a_head(fashion):
    backbone = stack(conv(), layers.BatchNormalization(), layers.Flatten())
    backbone.trainable = False
    before, model = backbone.get_weights(), stack(backbone, head())
    assert list(kg.initialize(model, *fashion[0])) == ["head"]
    assert_same(before, backbone.get_weights())
    assert accuracy(model, *fashion[1]) > 0.6


def test_a_mapping_draws_only_its_layers(cnn):
    before = cnn.get_weights()
    kg.initialize(cnn, priors={"stem": kg.CorrelatedPrior()})
    assert [np.array_equal(*pair) for pair in zip(before, cnn.get_weights(), strict=True)] == [
        False,
        True,
        True,
        True,
    ]


def test_ambiguity_names_the_candidates(fashion):
    inputs = keras.Input((14, 14, 1))
    x = layers.Flatten()(conv("left")(inputs) + conv("right")(inputs))
    model = keras.Model(inputs, layers.Dense(10, name="a")(x) + layers.Dense(10, name="b")(x))
    assert not isinstance(kg.initialize(model, stem="left")["right"], kg.GaborPrior)
    with pytest.raises(ValueError, match=r"head is ambiguous.*'a'.*'b'"):
        kg.initialize(model, *fashion[0], stem="left")
    priors = kg.initialize(model, *fashion[0], stem=["left", "right"], head="a")
    assert isinstance(priors["right"], kg.GaborPrior)
    assert isinstance(priors["a"], kg.FeatureSpecificPrior)


def test_named_inputs_and_shared_names(fashion):
    x, y = fashion[0]
    inputs = {
        "image": keras.Input((14, 14, 1), name="image"),
        "side": keras.Input((2,), name="side"),
    }
    tower = stack(conv("same"), layers.Flatten())
    joined = layers.Concatenate()([tower(inputs["image"]), inputs["side"]])
    model = keras.Model(inputs, layers.Dense(10, name="same")(joined))
    data = {"image": x, "side": np.ones((len(x), 2), "float32")}
    assert set(kg.initialize(model, data, y)) == {f"{tower.name}/same", "same"}
    assert accuracy(model, data, y) > 0.7


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 30

    def __getitem__(self, index):
        return self.x[30 * index : 30 * index + 30], self.y[30 * index : 30 * index + 30]


def tf_data(x, y):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y))


def by_class(x, y):
    order = np.argsort(y, kind="stable")
    return x[order], y[order]


FORMS = {
    "uint8": lambda x, y: (x.astype("uint8"), y.astype("uint8")),
    "column": lambda x, y: (x.astype("float64"), y[:, None].astype("float32")),
    "one_hot": lambda x, y: (x, np.eye(10)[y]),
    "lists": lambda x, y: (list(x), list(y)),
    "tensors": lambda x, y: (keras.ops.convert_to_tensor(x), keras.ops.convert_to_tensor(y)),
    "sorted": by_class,
    "py_dataset": lambda x, y: (Batches(*by_class(x, y)),),
    "tf_data": lambda x, y: (tf_data(*by_class(x, y)).batch(7),),
}


@pytest.mark.parametrize(
    "form", [pytest.param(k, marks=[pytest.mark.tensorflow] * (k == "tf_data")) for k in FORMS]
)
def test_every_form_of_the_data_gives_the_same_weights(form, cnn, fashion):
    x, y = np.round(255 * fashion[0][0]), fashion[0][1]
    kg.initialize(cnn, x, y, seed=0)
    expected = cnn.get_weights()
    kg.initialize(cnn, *FORMS[form](x, y), seed=0)
    assert_same(cnn.get_weights(), expected, 1e-5)


def test_an_endless_stream_is_read_only_in_part(cnn, fashion):
    x, y = fashion[0]
    kg.initialize(cnn, itertools.repeat(by_class(x, y)))
    assert accuracy(cnn, *fashion[1]) > 0.6
    start = kg.initialize(cnn, itertools.repeat((x[y < 9], y[y < 9])))
    assert "Sampled from the first" in str(start)
    assert value(cnn(x)).argmax(axis=1).max() == 8


def test_binary_labels_with_one_output(fashion):
    (x, y), (x_test, y_test) = fashion
    model = stack(conv(), layers.Flatten(), head(1, activation="sigmoid"))
    kg.initialize(model, x, np.isin(y, [5, 7, 9]))
    assert np.mean((value(model(x_test))[:, 0] > 0.5) == np.isin(y_test, [5, 7, 9])) > 0.95


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (np.where(x == x.max(), np.nan, x), y), "NaN"),
        (lambda x, y: (x, np.where(y == 3, np.nan, y)), "NaN"),
        (lambda x, y: (x, y + 1), "label 10 is out of range"),
        (lambda x, y: (x, y - 1), "label -1 is out of range"),
        (lambda x, y: (x, y[:-1]), "300 examples and 299 labels"),
        (lambda x, y: (x, y + 0.5), "whole numbers"),
        (lambda x, y: (x, y.astype(str)), "text labels"),
        (lambda x, y: (x, np.eye(11)[y]), "11 columns"),
        (lambda x, y: (0 * x, y), "same everywhere"),
        (lambda x, y: (x[:, :9], y), "shape"),
        (lambda x, y: (None, y), "Expected the inputs"),
        (lambda x, y: (iter([]),), "empty"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(spoil, message, cnn, fashion):
    before = cnn.get_weights()
    with pytest.raises(ValueError, match=message):
        kg.initialize(cnn, *spoil(*fashion[0]))
    assert_same(before, cnn.get_weights())


def test_bad_models_and_plans_are_named(cnn):
    for model in (keras.Sequential([conv(), head()]), Subclassed()):
        with pytest.raises(ValueError, match="not built"):
            kg.initialize(model)
    with pytest.raises(ValueError, match="one of"):
        kg.initialize(cnn, priors="xavier")
    with pytest.raises(ValueError, match="It has: stem, head"):
        kg.initialize(cnn, priors={"steam": kg.GaborPrior()})
