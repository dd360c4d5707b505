import keras
import numpy as np
import pytest
from bayes.common import normal, set_head
from helpers import assert_same, stack, value
from keras import layers
from scipy import special

import keras_gabor as kg
from keras_gabor.inputs import replay


def test_the_evidence_picks_the_scale_at_which_it_peaks(regression):
    model, x, y, priors, mean, _ = regression
    set_head(model, mean)
    best = kg.bayes.fit_laplace(model, x, y, priors=priors)
    scale = best.diagnostics["prior_scale"]["line"]
    lower, same, higher = (
        kg.bayes.fit_laplace(model, x, y, priors=priors, prior_scale=scale * f).log_evidence
        for f in (0.8, 1, 1.25)
    )
    assert max(lower, higher) < same == pytest.approx(best.log_evidence)


class Batches(keras.utils.PyDataset):
    def __init__(self, *arrays):
        super().__init__()
        self.arrays = arrays

    def __len__(self):
        return -(-len(self.arrays[0]) // 16)

    def __getitem__(self, index):
        return tuple(array[16 * index : 16 * index + 16] for array in self.arrays)


def test_every_form_of_the_data_gives_one_posterior(overfitted):
    model, (x, y), (x_test, _) = overfitted
    counts = 1 + (y == 2)
    batches = Batches(x, y, counts)
    forms = [
        {"x": np.repeat(x, counts, axis=0), "y": np.repeat(y, counts)},
        {"x": x, "y": np.eye(3)[y], "sample_weight": counts},
        {"x": x.astype("float64"), "y": y[:, None], "class_weight": {2: 2}},
        {"x": batches},
        {"x": (batches[index] for index in range(len(batches)))},
    ]
    first, *others = (kg.bayes.fit_laplace(model, **form) for form in forms)
    for other in others:
        assert other.log_evidence == pytest.approx(first.log_evidence, abs=1e-3)
        np.testing.assert_allclose(other.predict(x_test[:9]), first.predict(x_test[:9]), atol=2e-3)
    assert first.evaluate(batches) == pytest.approx(first.evaluate(**forms[0]), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "needs targets"),
        ({"y": np.full(60, 7)}, "out of range"),
        ({"sample_weight": np.zeros(60)}, "weight above zero"),
        ({"layers": ["neck"]}, "no Dense or convolution kernel named"),
        ({"layers": 3}, "`layers` must be"),
        ({"likelihood": "gaussian"}, "likelihood="),
        ({"temperature": 0}, "`temperature` must be"),
        ({"validation_data": (np.zeros((2, 20)),)}, "`validation_data` must be"),
    ],
)
def test_bad_arguments_are_named(options, message, overfitted):
    model, (x, y), _ = overfitted
    with pytest.raises(ValueError, match=message):
        kg.bayes.fit_laplace(model, **{"x": x, "y": y, **options})


def test_endless_data_is_refused(overfitted, monkeypatch):
    model, train, _ = overfitted
    monkeypatch.setattr(replay, "MAX_UNCOUNTED_EXAMPLES", 1000)
    with pytest.raises(ValueError, match="no end"):
        kg.bayes.fit_laplace(model, iter(lambda: train, None))


@pytest.mark.tensorflow
def test_a_repeated_data_set_is_refused_at_once(overfitted):
    import tensorflow as tf

    model, train, _ = overfitted
    with pytest.raises(ValueError, match="no end"):
        kg.bayes.fit_laplace(model, tf.data.Dataset.from_tensor_slices(train).batch(8).repeat())


def stateful():
    inputs = keras.Input(batch_shape=(4, 5, 2))
    return keras.Model(inputs, layers.Dense(2)(layers.GRU(3, stateful=True)(inputs)))


def layer_as_activation():
    model = stack(layers.Dense(3, layers.PReLU()), layers.Flatten(), layers.Dense(2), shape=(5, 2))
    model(normal(1, 5, 2))  # Only a call builds the activation.
    return model


def parallel_stems():
    inputs = keras.Input((5, 2))
    maps = layers.Concatenate()([layers.Conv1D(2, n, padding="same")(inputs) for n in (3, 5)])
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(maps)))


def shared_over_time():
    shared = layers.TimeDistributed(layers.Dense(2, "tanh"))
    inputs = keras.Input((5, 2))
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(shared(shared(inputs)))))


@pytest.mark.parametrize("make", [stateful, layer_as_activation, parallel_stems, shared_over_time])
def test_any_model_that_fit_trains_is_fitted_throughout(make):
    model, x = make(), normal(10, 5, 2)
    before = [value(variable) for variable in model.variables]
    posterior = kg.bayes.fit_laplace(model, x, np.arange(10) % 2, layers="all", temperature=1e-6)
    assert_same(before, model.variables)
    expected = special.softmax(value(model(x[:4])), axis=1)
    np.testing.assert_allclose(posterior.predict(x)[:4], expected, atol=1e-3)
    assert posterior.uncertainty(x)["epistemic"].min() > 0
    assert_same([posterior.to_model(0)(x[:4])], [posterior.parameters(x[:4])[0]], 1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize("chosen", ["last", "all"])
def test_text_is_taken_as_strings(chosen, tmp_path):
    x, y = np.array(["a good film", "bad", "good", "a bad film"] * 3, object), np.tile([1, 0], 6)
    words = layers.TextVectorization()
    words.adapt(x)
    body = [layers.Embedding(8, 3), layers.Dense(3, "tanh"), layers.GlobalMaxPooling1D()]
    model = keras.Sequential([keras.Input((), dtype="string"), words, *body, layers.Dense(2)])
    kg.bayes.fit_laplace(model, x, y, layers=chosen, temperature=1e-6).save(tmp_path / "p.zip")
    found = kg.bayes.load_posterior(tmp_path / "p.zip").predict(x)
    np.testing.assert_allclose(found, special.softmax(model.predict(x, verbose=0), 1), atol=1e-3)
