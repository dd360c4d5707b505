"""Filters made from the statistics of a layer's inputs."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_gabor.model.slots import Slot

MAX_PATCHES = 15_000
NOISE = 0.2  # Without it, a filter and its negative could stay tied under a symmetric activation.


def covariance(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=0)
    return (centred.T @ centred).astype("float64") / len(rows)


def decorrelate(outputs: np.ndarray) -> np.ndarray:
    """Return the least mixing of the filters that whitens this covariance, up to a floor."""
    values, vectors = np.linalg.eigh(outputs)
    mixing = vectors / np.sqrt(np.abs(values) + 0.05 * values.mean()) @ vectors.T
    variances = np.sum(mixing * (outputs @ mixing), axis=0)
    return mixing / np.sqrt(np.maximum(variances, 0.1 * variances.mean()))


def _patches(layer: Any, maps: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A bounded sample of the patches that a convolution sees, as rows."""
    spans = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
    margins = [(0, 0) if layer.padding == "valid" else (s // 2, (s - 1) // 2) for s in spans]
    axes: Any = tuple(range(1, 1 + len(spans)))
    windows = sliding_window_view(np.pad(maps, [(0, 0), *margins, (0, 0)]), spans, axes)
    windows = np.moveaxis(windows, len(spans) + 1, -1)
    taps: Any = (..., *(slice(None, None, d) for d in layer.dilation_rate), slice(None))
    windows = windows[taps]
    places = windows.shape[: len(spans) + 1]
    chosen = random.choice(math.prod(places), min(math.prod(places), MAX_PATCHES), replace=False)
    return windows[np.unravel_index(np.sort(chosen), places)].reshape(len(chosen), -1)


def hidden_filters(
    slot: Slot, maps: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a hidden convolution's kernel, and which filters' outputs should be centred.

    Up to half of the filters pass a channel on. The rest are the patch directions in which the
    classes' mean maps differ most, each with its negative, so that a ReLU loses nothing.
    """
    from keras_gabor.priors.discriminant import class_sums, discriminant_directions

    *size, channels, count = slot.shape
    labels = np.unique(labels, return_inverse=True)[1]
    means = class_sums(maps.reshape(len(maps), -1), labels) / np.bincount(labels)[:, None]
    means = (means - means.mean(axis=0)).astype(maps.dtype).reshape(-1, *maps.shape[1:])
    total = covariance(_patches(slot.layer, maps, random))
    # Once the classes' directions run out, the principal ones follow.
    between = covariance(_patches(slot.layer, means, random)) + 0.003 * total
    num_passed = min(channels, count // 2)
    vectors = discriminant_directions(
        total, between, min((count - num_passed + 1) // 2, len(total))
    )
    vectors /= np.sqrt(np.sum(vectors * (total @ vectors), axis=0).mean())
    pairs = np.stack([vectors, -vectors], axis=-1).reshape(len(total), -1)

    taps = np.ravel_multi_index([k // 2 for k in size], size) * channels + np.arange(num_passed)
    variances = np.diag(total)[taps] + 0.01 * np.diag(total).mean()
    chosen = np.hstack([(np.arange(len(total))[:, None] == taps) / np.sqrt(variances), pairs])
    chosen = chosen[:, :count] / np.sqrt(np.mean(chosen**2))
    kernel = random.standard_normal((len(total), count))
    kernel[:, : chosen.shape[1]] = chosen + NOISE * kernel[:, : chosen.shape[1]]
    return kernel.reshape(slot.shape) / np.sqrt(len(total)), np.arange(count) >= num_passed
