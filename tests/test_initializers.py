"""The initializers and regularizers in Keras's own layers."""

import keras
import numpy as np
import pytest
from helpers import assert_same, penalty, stack, value
from keras import layers

import keras_gabor as kg

SHAPE = (5, 5, 3, 8)
# The layer, its input, the prefix of its arguments, our options, and the true fan-in.
LAYERS = {
    "conv1d": (lambda **k: layers.Conv1D(16, 7, **k), (12, 3), "kernel", {}, 21),
    "conv3d": (lambda **k: layers.Conv3D(16, 3, **k), (4, 4, 4, 2), "kernel", {}, 54),
    "rectangle": (lambda **k: layers.Conv2D(16, (3, 5), **k), (8, 8, 5), "kernel", {}, 75),
    "pointwise": (lambda **k: layers.Conv2D(16, 1, **k), (4, 4, 8), "kernel", {}, 8),
    "grouped": (lambda **k: layers.Conv2D(16, 3, groups=2, **k), (6, 6, 8), "kernel", {}, 36),
    "dilated": (lambda **k: layers.Conv2D(16, 3, dilation_rate=2, **k), (8, 8, 1), "kernel", {}, 9),
    "patches": (lambda **k: layers.Conv2D(16, 16, 16, **k), (32, 32, 3), "kernel", {}, 768),
    "spectral": (lambda **k: layers.Conv2D(16, 3, **k), (4, 4, 200), "kernel", {}, 1800),
    "first": (
        lambda **k: layers.Conv2D(16, 3, data_format="channels_first", **k),
        (3, 6, 6),
        "kernel",
        {},
        27,
    ),
    "lstm": (lambda **k: layers.ConvLSTM2D(4, 3, **k), (2, 6, 6, 3), "kernel", {}, 27),
    "depthwise": (
        lambda **k: layers.DepthwiseConv2D(5, depth_multiplier=2, **k),
        (6, 6, 8),
        "depthwise",
        {"layout": "depthwise"},
        25,
    ),
    "separable": (
        lambda **k: layers.SeparableConv2D(4, 3, **k),
        (6, 6, 16),
        "depthwise",
        {"layout": "depthwise"},
        9,
    ),
    "transposed": (
        lambda **k: layers.Conv2DTranspose(16, 4, 2, **k),
        (4, 4, 3),
        "kernel",
        {"layout": "transposed"},
        48,
    ),
}


def assert_varied_with_he_variance(layer, fan_in):
    from keras_gabor.network.slots import read_kernel

    kernel = read_kernel(layer)
    assert np.mean(kernel**2) == pytest.approx(2 / fan_in, rel=1e-3)
    spectrum = np.linalg.svd(kernel.reshape(fan_in, -1), compute_uv=False)
    assert spectrum[6] > 0.01 * spectrum[0]


@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_trains_from_gabor_filters(name):
    make, shape, prefix, options, fan_in = LAYERS[name]
    layer = make(
        **{
            f"{prefix}_initializer": kg.GaborInitializer(**options),
            f"{prefix}_regularizer": kg.GaborRegularizer(shape_strength=6, **options),
        }
    )
    model = stack(layer, layers.Flatten(), layers.Dense(2), shape=shape)
    assert_varied_with_he_variance(layer, fan_in)
    assert (penalty(model) > 1e-4) == (name != "pointwise")  # One weight has no shape.
    x, y = np.random.default_rng(0).random((4, *shape), "float32"), np.array([0, 1, 0, 1])
    if name != "pointwise":  # A 1×1 layer is no stem.
        assert isinstance(kg.initialize(model)[layer.name], kg.GaborPrior)
        assert_varied_with_he_variance(layer, fan_in)
    kg.regularize(model, kg.initialize(model, x, y), num_examples=4)
    model.compile("sgd", "mse")
    assert np.isfinite(model.train_on_batch(x, np.eye(2)[y]))


def test_dense_on_flattened_images_gets_local_fields():
    bare = value(kg.GaborInitializer(image_shape=(28, 28, 1))((784, 64)))
    model = stack(layers.Flatten(), layers.Dense(64), layers.Dense(10), shape=(28, 28))
    kg.initialize(model)
    for kernel in (bare, value(model.layers[1].kernel)):
        assert np.mean(kernel**2) == pytest.approx(2 / 784, rel=1e-3)
        assert (
            np.sort(kernel**2, axis=0)[-200:].sum(axis=0) > 0.95 * np.sum(kernel**2, axis=0)
        ).all()
        assert np.ptp(np.abs(kernel).argmax(axis=0) // 28) > 20


@pytest.mark.parametrize("shape", [(8,), (8, 4)])
def test_shapes_with_no_gabor_meaning_say_what_to_use(shape):
    with pytest.raises(ValueError, match=r"image_shape.*he_normal"):
        kg.GaborInitializer()(shape)


@pytest.mark.parametrize("seed", range(40))
def test_random_settings_give_finite_values_of_the_right_variance(seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(1, 8, random.integers(1, 4)), *random.choice([1, 2, 3, 5, 17], 2))
    prior = kg.GaborPrior.from_preset(
        random.choice(["default", "paper"]),
        noise=random.choice([0, 0.2]),
        offset=random.choice([0, 1]),
        scale=random.uniform(0.1, 5),
    )
    dtype = random.choice(["float16", "bfloat16", "float32"])
    kernel = kg.GaborInitializer(prior, seed)(shape, dtype=str(dtype))
    assert keras.backend.standardize_dtype(kernel.dtype) == dtype
    assert np.mean(value(kernel) ** 2) * np.prod(shape[:-1]) == pytest.approx(prior.scale, rel=0.02)
    assert 0 <= value(kg.GaborRegularizer(prior)(kernel)) < np.inf


def test_seeds_behave_as_in_keras():
    for seed, repeats in ((None, True), (7, True), (keras.random.SeedGenerator(7), False)):
        initializer = kg.GaborInitializer(seed=seed)
        assert np.array_equal(value(initializer(SHAPE)), value(initializer(SHAPE))) == repeats
    assert kg.GaborInitializer().get_config()["seed"] is None
    draws = []
    for seed in (1, 1, 2):
        keras.utils.set_random_seed(seed)
        draws.append(value(kg.GaborInitializer()(SHAPE)))
    assert [np.array_equal(draws[0], draw) for draw in draws] == [True, True, False]


@pytest.mark.parametrize("seed", [None, 3])
def test_clone_model_repeats_only_seeded_filters(seed):
    model = stack(layers.Conv2D(4, 5, kernel_initializer=kg.GaborInitializer(seed=seed)))
    clone = keras.models.clone_model(model)
    assert np.array_equal(clone.get_weights()[0], model.get_weights()[0]) == (seed is not None)


@pytest.mark.parametrize(
    "policy", ["float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16"]
)
def test_every_dtype_policy(policy, fashion):
    if policy == "float64" and keras.backend.backend() != "tensorflow":
        pytest.skip("Keras's own Conv2D has no float64 on this back end")
    options = {"dtype": policy, "kernel_regularizer": kg.GaborRegularizer()}
    stem = layers.Conv2D(4, 5, kernel_initializer=kg.GaborInitializer(), **options)
    model = stack(
        stem,
        kg.GaborConv2D(4, 3, **options),
        layers.Flatten(dtype=policy),
        layers.Dense(10, dtype=policy),
    )
    x, y = (part[:100] for part in fashion[0])
    kg.initialize(model, x, y)
    assert stem.kernel.dtype == stem.variable_dtype
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert np.isfinite(model.fit(x, y, batch_size=50, verbose=0).history["loss"]).all()


@pytest.mark.parametrize("options", [{"jit_compile": True}, {"steps_per_execution": 2}])
def test_first_built_inside_fit(options, fashion):
    if keras.backend.backend() == "torch":
        pytest.skip("these options belong to the graph back ends")
    weights = []
    for settings in ({"run_eagerly": True}, options):
        start = kg.GaborInitializer(seed=keras.random.SeedGenerator(0))
        stem = layers.Conv2D(
            4, 5, kernel_initializer=start, kernel_regularizer=kg.GaborRegularizer(strength=0.01)
        )
        model = keras.Sequential([stem, layers.GlobalAveragePooling2D()])
        model.compile("sgd", "mse", **settings)
        model.fit(fashion[0][0][:16], np.ones((16, 4)), batch_size=4, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_same(*weights, 1e-4)


@pytest.mark.tensorflow
def test_first_built_inside_a_trace():
    import tensorflow as tf

    for seed in (lambda: 0, lambda: keras.random.SeedGenerator(0)):
        layer = layers.Conv2D(8, 5, kernel_initializer=kg.GaborInitializer(seed=seed()))
        tf.function(layer)(tf.ones((1, 6, 6, 3)))
        assert_same([layer.kernel], [kg.GaborInitializer(seed=seed())(SHAPE)])


def test_lora_and_quantization(cnn, fashion):
    kg.initialize(cnn, *fashion[0])
    x = fashion[0][0][:20]
    before = value(cnn(x))
    cnn.get_layer("stem").enable_lora(2)
    cnn.get_layer("head").quantize("int8")
    assert np.mean(value(cnn(x)).argmax(axis=1) == before.argmax(axis=1)) >= 0.9
    for name in ("stem", "head"):
        with pytest.raises(ValueError, match="frozen, quantized or under LoRA"):
            kg.regularize(cnn, {name: kg.VarianceScalingPrior()}, num_examples=10)
    model = stack(layers.Conv2D(4, 3, kernel_regularizer=kg.GaborRegularizer(), lora_rank=2))
    with pytest.raises(ValueError, match="before `enable_lora`"):
        penalty(model)
