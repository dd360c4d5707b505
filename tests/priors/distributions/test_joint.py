"""Joint distributions in a model: training, inference and saving."""

import json
import pickle

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_same, in_new_process, penalty, stack, value
from keras import layers
from scipy import stats

import keras_gabor as kg

if keras.backend.backend() != "tensorflow":
    pytest.skip("needs the TensorFlow back end", allow_module_level=True)

from keras_gabor.tfp import tf, tfd

X = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")
Y = np.tanh(X[:, :2] - X[:, 2:4])


@keras.saving.register_keras_serializable("tests")
def unit_variances(shape):
    def kernel(variance):
        return tfd.Independent(tfd.Normal(tf.zeros(shape), tf.sqrt(variance)), len(shape))

    variance = tfd.Sample(tfd.InverseGamma(3.0, 0.1), shape[-1])
    return tfd.JointDistributionNamedAutoBatched({"variance": variance, "kernel": kernel})


def closed_form(kernel):
    """The penalty of `unit_variances`, up to a constant."""
    halves = tf.reduce_sum(kernel**2, axis=0) / 2
    return (3 + kernel.shape[0] / 2) * tf.reduce_sum(tf.math.log(0.1 + halves))


def line(regularizer=None, **options):
    start = kg.PriorInitializer(unit_variances, seed=0)
    layer = layers.Dense(2, kernel_initializer=start, kernel_regularizer=regularizer, **options)
    return stack(layer, shape=(6,))


def fitted(model, **options):
    model.compile(keras.optimizers.SGD(0.02), "mse", **options)
    model.fit(X, Y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_follows_the_closed_form(jit_compile):
    ours = fitted(line(kg.PriorRegularizer(unit_variances, 0.05)), jit_compile=jit_compile)
    assert_same(ours, fitted(line(lambda kernel: 0.05 * closed_form(kernel))), 1e-3)
    assert np.abs(ours[0] - fitted(line())[0]).max() > 0.05


def test_two_replicas_give_the_weights_of_one():
    code = """
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    from test_joint import assert_same, fitted, kg, line, unit_variances

    def train():
        return fitted(line(kg.PriorRegularizer(unit_variances, 0.05)))

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = train()
    assert_same(mirrored, train(), 1e-4)
    """
    in_new_process(code, PYTHONPATH=f"{ROOT}:{ROOT}/tests:{ROOT}/tests/priors/distributions")


def test_one_prior_serves_every_kernel_of_a_model():
    model = stack(layers.Dense(3, use_bias=False), layers.Dense(2, use_bias=False), shape=(6,))
    kg.initialize(model, priors=unit_variances, seed=0)
    kg.regularize(model, num_examples=1, temperature=1)
    units = [unit for kernel in model.get_weights() for unit in kernel.T]
    densities = [stats.multivariate_t(shape=np.eye(len(unit)) / 30, df=6) for unit in units]
    expected = -sum(each.logpdf(unit) for each, unit in zip(densities, units, strict=True))
    assert penalty(model) == pytest.approx(expected, abs=0.05)


def test_a_refused_joint_leaves_the_model_as_it_was():
    noise = tfd.Sample(tfd.Normal(0.0, 1.0), (3, 2))
    joint = tfd.JointDistributionSequential([noise, lambda noise: tfd.Deterministic(noise)])
    model = stack(layers.Dense(3, name="a"), layers.Dense(2, name="b"), shape=(6,))
    priors = {"a": tfd.Normal(0.0, 1.0), "b": joint}
    with pytest.raises(ValueError, match="deterministic"):
        kg.regularize(model, priors, num_examples=1, saveable=False)
    assert not model.losses


def test_inference_takes_a_joint(regression):
    """The fixture's normal prior, written as a mean and noise about it."""
    model, x, y, _, mean, _ = regression
    nodes = [tfd.Normal(0.0, 0.2), lambda centre: tfd.Normal(centre, 0.1)]
    joint = tfd.JointDistributionSequential(nodes)
    noise = kg.bayes.Gaussian(1.0)
    posterior = kg.bayes.fit_variational(
        model, x, y, priors=joint, likelihood=noise, temperature=1, seed=0, verbose=False
    )
    expected = np.hstack([x, np.ones((len(x), 1))]) @ mean
    np.testing.assert_allclose(posterior.predict(x)[:, 0], expected, atol=0.1)


def test_a_registered_function_saves_with_the_model(tmp_path):
    model = line(kg.PriorRegularizer(unit_variances, 0.05))
    model.save(tmp_path / "model.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert penalty(copy) == pytest.approx(penalty(model))
        assert_same([copy.layers[0].kernel_initializer((6, 2))], model.get_weights()[:1])


@pytest.mark.parametrize("method", ["distribution", "marginal"])
def test_our_own_distributions_save_and_keep_their_priors_penalty(method):
    prior, shape = kg.GaborPrior(wavelength=(3, 5)), (5, 5, 1, 4)
    config = kg.PriorRegularizer(getattr(prior, method)(shape), 1).get_config()
    copy = kg.PriorRegularizer.from_config(json.loads(json.dumps(config)))
    kernel = prior.sample(shape, seed=0)
    assert value(copy(kernel)) == pytest.approx(value(kg.PriorRegularizer(prior, 1)(kernel)))


@pytest.mark.parametrize("source", [lambda shape: unit_variances(shape), unit_variances((6, 2))])
def test_what_holds_code_is_refused_with_the_remedy(source):
    with pytest.raises(ValueError, match="cannot be saved.*register_keras_serializable"):
        kg.PriorInitializer(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"function": "tests>unknown"}, "not registered"),
        ({"function": "os.getcwd"}, "not registered"),
        ({"function": "keras_gabor>GaborPrior"}, "not registered"),
        ({"prior": {}, "method": "sample", "shape": [3]}, "method"),
        ({"prior": {}}, "damaged"),
    ],
)
def test_a_file_can_name_only_what_the_program_registered(source, message):
    with pytest.raises(ValueError, match=message):
        kg.DistributionPrior.from_config({"source": source})


def test_the_format_3_file_opens_unchanged():
    model = keras.saving.load_model(ROOT / "tests" / "saved" / "format_3_joint.keras")
    expected = json.loads((ROOT / "tests" / "saved" / "format_3_joint.json").read_text())
    x = np.sin(np.arange(64, dtype="float32")).reshape(1, 8, 8, 1)
    np.testing.assert_allclose(value(model(x)), expected["outputs"], atol=1e-5)
    np.testing.assert_allclose(list(map(value, model.losses)), expected["losses"], rtol=1e-3)
