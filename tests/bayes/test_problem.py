import numpy as np
import pytest
from bayes.common import normal, padded_sequences
from helpers import stack
from keras import layers

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize("method", ["fit_variational", "sample_posterior"])
def test_noise_is_learned(method, regression):
    model, x, y, *_ = regression
    y = y / 20  # Its noise is now 0.05.
    options = {
        "fit_variational": {"num_steps": 600},
        "sample_posterior": {"num_chains": 2, "method": "hmc", "max_leapfrog_steps": 8},
    }
    posterior = getattr(kg.bayes, method)(model, x, y, seed=0, **options[method])
    np.testing.assert_allclose(posterior.noise, 0.05, rtol=0.2)


def test_the_default_prior_makes_room_for_large_trained_weights(regression):
    model, x, y, _, mean, _ = regression
    model.set_weights([1000 * mean[:3, None], 1000 * mean[3:]])
    plain = np.sqrt(np.mean((model(x) - 1000 * y) ** 2))
    posterior = kg.bayes.fit_variational(model, x, 1000 * y, num_steps=400, seed=0)
    assert posterior.evaluate(x, 1000 * y)["rmse"] < 1.01 * plain


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("method", ["fit_variational", "sample_posterior"])
def test_masked_steps_and_held_out_rows_are_left_out(method):
    model, x, is_real = padded_sequences()
    y = x[..., :1] + 0.1 * normal(32, 6, 1, seed=1)
    y[~is_real] = y[24:] = 50
    options = {
        "fit_variational": {"num_steps": 600},
        "sample_posterior": {"num_chains": 1, "method": "hmc", "max_leapfrog_steps": 8},
    }
    infer = getattr(kg.bayes, method)
    posterior = infer(model, x, y, validation_split=0.25, priors="he", seed=0, **options[method])
    assert posterior.noise < 0.2
    assert posterior.evaluate(x[:24], y[:24])["rmse"] < 0.15


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_xla_is_used_where_fit_would_use_it(jit_compile):
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

    from keras_gabor.tfp import tf

    seen = set()

    class Witness(layers.Layer):
        def call(self, x):
            if tf.inside_function():
                seen.add(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))
            return x

    body = [layers.Conv1D(2, 3), Witness(), layers.Dropout(0.1), layers.Flatten()]
    model, x = stack(*body, layers.Dense(2, "softmax"), shape=(4, 1)), normal(8, 4, 1)
    model.compile(loss="sparse_categorical_crossentropy", jit_compile=jit_compile)
    short = {"num_draws": 4, "num_warmup": 20, "num_chains": 1, "method": "hmc"}
    for infer, options in [
        (kg.bayes.fit_laplace, {"layers": "all"}),
        (kg.bayes.fit_variational, {"num_steps": 2}),
        (kg.bayes.sample_posterior, {**short, "max_leapfrog_steps": 2}),
    ]:
        seen.clear()
        infer(model, x, np.arange(8) % 2, **options)
        assert any(seen) == jit_compile
