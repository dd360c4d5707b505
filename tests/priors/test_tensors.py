"""Constants stay on the device, and a GPU's rounded products do not reach the Gabor density."""

import gc
import importlib
import pickle
import weakref

import keras
import numpy as np
import pytest
from helpers import gradient, value
from keras import ops

import keras_gabor as kg
from keras_gabor.priors.tensors import constant

BACKEND = keras.backend.backend()
backend = importlib.import_module(BACKEND)
torch_only = pytest.mark.skipif(BACKEND != "torch", reason="needs the PyTorch back end")

COLOUR, WIDE = (5, 5, 3, 4), (3, 3, 8, 4)  # A wide kernel takes the path through Gram matrices.
PRIORS = {
    "polar": lambda shape: kg.GaborPrior(),
    "mixture": lambda shape: kg.GaborPrior(density={"length": 1.0}),
    "correlated": lambda shape: kg.CorrelatedPrior(),
    "positions": lambda shape: kg.PositionPrior((3, 3)),
    "head": lambda shape: kg.FeatureSpecificPrior(np.ones(shape).reshape(-1, 4), 0.5),
}


@pytest.fixture
def uploads(monkeypatch):
    """The shape of each array that becomes a PyTorch tensor."""
    shapes, as_tensor = [], backend.as_tensor

    def recorded(data, *args, **kwargs):
        if isinstance(data, np.ndarray):
            shapes.append(data.shape)
        return as_tensor(data, *args, **kwargs)

    monkeypatch.setattr(backend, "as_tensor", recorded)
    return shapes


@torch_only
@pytest.mark.parametrize("shape", [COLOUR, WIDE])
@pytest.mark.parametrize("name", PRIORS)
def test_a_penalty_uploads_its_constants_once(name, shape, uploads):
    penalty, kernel = kg.PriorRegularizer(PRIORS[name](shape)), ops.ones(shape)
    first = penalty(kernel)
    assert uploads
    uploads.clear()
    assert penalty(kernel) == first
    assert uploads == []


@torch_only
@pytest.mark.parametrize("kind", [kg.GaborConv1D, kg.GaborConv2D, kg.GaborConv3D])
def test_a_layer_uploads_its_constants_once(kind, uploads):
    layer = kind(4, 3, kernel_regularizer=kg.GaborRegularizer())
    x = ops.ones((1, *[5] * layer.rank, 3))
    layer(x)
    assert uploads
    uploads.clear()
    layer(x)
    assert uploads == []


@torch_only
@pytest.mark.parametrize("first_use", ["inference", "meta", "float64", "transform"])
def test_constants_made_in_another_mode_do_not_spoil_training(first_use):
    prior = kg.GaborPrior()
    kernel = prior.sample(COLOUR, seed=0)
    if first_use == "inference":
        with backend.inference_mode():
            prior.energy(ops.array(kernel))
    elif first_use == "meta":
        with keras.device("meta"):
            assert prior.energy(ops.array(kernel)).is_meta
    elif first_use == "float64":
        prior.energy(ops.array(kernel, "float64"))
    else:
        backend.func.grad(prior.energy)(ops.array(kernel))
    expected = gradient(kg.GaborPrior().energy, kernel)
    np.testing.assert_array_equal(gradient(prior.energy, kernel), expected)


@torch_only
def test_a_constant_is_freed_with_its_array():
    array = np.ones(3, "float32")
    tensor = weakref.ref(constant(ops, array, ops.ones(1)))
    assert tensor() is not None
    del array
    gc.collect()
    assert tensor() is None


@pytest.mark.parametrize("name", PRIORS)
def test_a_used_prior_pickles_without_its_constants(name):
    prior = PRIORS[name](COLOUR)
    unused = pickle.dumps(prior)
    prior.log_prob(np.ones(COLOUR, "float32"))
    assert pickle.dumps(prior) == unused


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch does not trace")
@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_serves_one_trace_after_another(name):
    prior, kernel = PRIORS[name](COLOUR), ops.ones(COLOUR)
    trace = backend.jit if BACKEND == "jax" else backend.function
    once = trace(lambda kernel: prior.energy(kernel))(kernel)
    twice = trace(lambda kernel: 2 * prior.energy(kernel))(kernel)
    assert value(twice) == pytest.approx(2 * value(once), rel=1e-5)


def to_tf32(tensor):
    """Keep ten bits after the leading one, and pass the gradient through."""
    mantissa, exponent = np.frexp(value(tensor))
    error = np.ldexp(np.round(mantissa * 2**11), exponent - 11) - value(tensor)
    return tensor + ops.array(error, "float32")


@pytest.fixture
def allow_tf32(monkeypatch):
    """A switch that makes the back end report what it would on a GPU with TF32."""
    if BACKEND == "torch":
        settings = backend.backends.cuda.matmul
        before = settings.fp32_precision
        yield lambda: setattr(settings, "fp32_precision", "tf32")
        settings.fp32_precision = before
    else:
        yield lambda: monkeypatch.setattr(backend.config, "get_visible_devices", lambda _: ["GPU"])


narrow_densities = pytest.mark.parametrize(
    "density", [{"slack": [0.001]}, {"slack": [0.001], "length": 1.0}], ids=["polar", "mixture"]
)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX sets the precision of each product")
@narrow_densities
@pytest.mark.parametrize("shape", [COLOUR, WIDE])
def test_tf32_does_not_reach_a_narrow_density(density, shape, allow_tf32, monkeypatch):
    prior = kg.GaborPrior(density=density)
    kernel = prior.draw(shape, np.random.default_rng(0), np).astype("float32")
    exact, matmul = gradient(prior.energy, kernel), ops.matmul

    def error():
        return np.linalg.norm(gradient(prior.energy, kernel) - exact) / np.linalg.norm(exact)

    monkeypatch.setattr(ops, "matmul", lambda left, right: matmul(to_tf32(left), to_tf32(right)))
    if BACKEND == "tensorflow":
        monkeypatch.setattr(backend.config, "get_visible_devices", lambda _: [])
    assert error() > 3e-3
    allow_tf32()
    assert error() < 3e-4


@pytest.mark.skipif(BACKEND != "jax", reason="needs the JAX back end")
@narrow_densities
@pytest.mark.parametrize("shape", [COLOUR, WIDE])
def test_jax_multiplies_at_full_precision_in_the_gradient_too(density, shape):
    function = backend.value_and_grad(kg.GaborPrior(density=density).energy)
    program = backend.jit(function).lower(ops.ones(shape)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 2
    assert all("HIGHEST" in line for line in products)
