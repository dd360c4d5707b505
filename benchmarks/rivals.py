"""Other ways to start a network, each written from its published description."""

from typing import Any

import keras
import numpy as np

import keras_gabor as kg
from benchmarks.workloads import Positions
from keras_gabor.network.patches import Patches


def own(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """The model as it was written."""


def _convolutions(model: keras.Model) -> list[Any]:
    kinds = (keras.layers.Conv1D, keras.layers.Conv2D)
    return [layer for layer in model.layers if isinstance(layer, kinds)]


def bare(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """`GaborInitializer()` on the stem. It sees no data."""
    kernel = _convolutions(model)[0].kernel
    kernel.assign(kg.GaborInitializer(seed=seed)(kernel.shape))


def whitening(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """The stem of Keller Jordan's cifar10-airbench, with a centring bias, and left trainable."""
    stem, random = _convolutions(model)[0], np.random.default_rng(seed)
    patches = Patches(stem, x[:500]).sample(100_000, random)
    values, vectors = np.linalg.eigh(patches.T @ patches / len(patches))
    leading = (vectors / np.sqrt(values + 0.0005))[:, ::-1][:, : stem.filters // 2]
    kernel = np.hstack([leading, -leading])
    stem.kernel.assign(kernel.reshape(stem.kernel.shape))
    if stem.use_bias:
        stem.bias.assign(-patches.mean(axis=0) @ kernel)


def whitening_and_identity(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """As in airbench, the first filters of each later convolution also pass its inputs on."""
    whitening(model, x, y, seed)
    for layer in _convolutions(model)[1:]:
        kernel = np.array(layer.kernel.numpy())
        height, width, channels, filters = kernel.shape
        count = min(channels, filters)
        kernel[..., :count] = 0
        kernel[height // 2, width // 2, :count, :count] = np.eye(count)
        layer.kernel.assign(kernel)


def mimetic(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """Trockman and Kolter (2023): attention near the identity, and sinusoidal positions."""
    random = np.random.default_rng(seed)

    def factors(share: float, diagonal: float, width: int, rank: int) -> list[np.ndarray]:
        noise = random.standard_normal((width, width)) / np.sqrt(width)
        left, values, right = np.linalg.svd(share * noise + diagonal * np.eye(width))
        return [side[:, :rank] * np.sqrt(values[:rank]) for side in (left, right.T)]

    for layer in model.layers:
        if isinstance(layer, keras.layers.MultiHeadAttention):
            width, num_heads, depth = layer.query_dense.kernel.shape
            query, key = np.stack([factors(0.7, 0.7, width, depth) for _ in range(num_heads)], 2)
            value, output = factors(0.4, -0.4, width, num_heads * depth)
            layer.query_dense.kernel.assign(query)
            layer.key_dense.kernel.assign(key)
            layer.value_dense.kernel.assign(value.reshape(width, num_heads, depth))
            layer.output_dense.kernel.assign(output.T.reshape(num_heads, depth, width))
        if isinstance(layer, Positions):
            count, width = layer.table.shape
            cells = np.indices((int(np.sqrt(count)),) * 2).reshape(2, -1).T
            frequencies = 1e4 ** -np.linspace(0, 1, width // 4, endpoint=False)
            angles = np.multiply.outer(cells, frequencies).reshape(count, -1)
            layer.table.assign(np.hstack([np.sin(angles), np.cos(angles)]))
