"""Ways to start a network. Each is called as `start(model, x, y, seed)`."""

from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

import keras_gabor as kg
from benchmarks.trainer import Start


def plan(priors: Any, **options: Any) -> Start:
    return lambda model, x, y, seed: kg.initialize(model, x, y, priors=priors, seed=seed, **options)


def he(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    kg.initialize(model, priors="he", seed=seed)


def _kernel_layers(model: keras.Model) -> list[Any]:
    return [layer for layer in model.layers if hasattr(layer, "kernel")]


def glorot(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """Keras's defaults."""
    he(model, x, y, seed)
    for index, layer in enumerate(_kernel_layers(model)):
        layer.kernel.assign(
            keras.initializers.GlorotUniform(100 * seed + index)(layer.kernel.shape)
        )


def whitening(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """The stem of Keller Jordan's cifar10-airbench, with a centring bias, and left trainable."""
    he(model, x, y, seed)
    stem = model.get_layer("stem")
    images = x[np.random.default_rng(seed).choice(len(x), min(len(x), 500), replace=False)]
    patches = np.moveaxis(sliding_window_view(images, stem.kernel_size, (1, 2)), 3, -1)
    patches = patches.reshape(-1, np.prod(stem.kernel.shape[:3]))
    values, vectors = np.linalg.eigh(patches.T @ patches / len(patches))
    leading = (vectors / np.sqrt(values + 0.0005))[:, ::-1][:, : stem.filters // 2]
    pairs = np.hstack([leading, -leading])
    kernel = ops.convert_to_numpy(stem.kernel).reshape(len(pairs), -1).copy()
    kernel[:, : pairs.shape[1]] = pairs  # Any filters beyond the patch's size stay as He's.
    stem.kernel.assign(kernel.reshape(stem.kernel.shape))
    if stem.use_bias:
        stem.bias.assign(-patches.mean(axis=0) @ kernel)


def lsuv(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """Orthogonal kernels, each rescaled to unit output variance. For a Sequential model."""
    he(model, x, y, seed)
    batch = ops.convert_to_tensor(
        x[np.random.default_rng(seed).choice(len(x), min(len(x), 256), replace=False)]
    )
    for index, layer in enumerate(model.layers):
        if hasattr(layer, "kernel"):
            kernel = keras.initializers.Orthogonal(seed=100 * seed + index)(layer.kernel.shape)
            outputs = layer.convolution_op(batch, kernel) if kernel.ndim > 2 else batch @ kernel
            layer.kernel.assign(kernel / ops.std(outputs))
        with keras.StatelessScope():
            batch = layer(batch, training=True)


def bare(prior: Any = "default", everywhere: bool = False) -> Start:
    """He, but for a `GaborInitializer` on the stem or on every convolution. It sees no data."""

    def start(model: keras.Model, x: Any, y: Any, seed: int) -> None:
        he(model, x, y, seed)
        for index, layer in enumerate(_kernel_layers(model)[: -1 if everywhere else 1]):
            layer.kernel.assign(kg.GaborInitializer(prior, 100 * seed + index)(layer.kernel.shape))

    return start


BASELINES = {
    "he": he,
    "glorot": glorot,
    "paper": plan("paper"),
    "whitening": whitening,
    "lsuv": lsuv,
}
METHODS = {**BASELINES, "bare": bare(), "gabor": plan("gabor")}
