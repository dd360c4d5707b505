"""Linear discriminants: for a head, and for a hidden layer's filters."""

import functools
import math
from typing import Any

import numpy as np
from scipy import linalg, ndimage, optimize, sparse, special

from keras_gabor.checks import invalid

RIDGE = 0.4  # In units of the mean eigenvalue, and more where features outnumber examples.
LOGISTIC_RIDGE = 0.01
BLUR = 0.6  # In cells of the feature map.
MAX_LOGISTIC_SIZE = 2e9
SPARE = 3  # Examples for each feature.
NUM_HELD_OUT = 500
MAX_SYSTEM = 16384


def class_sums(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    ones = np.ones(len(labels), values.dtype)
    return sparse.csr_array((ones, (labels, np.arange(len(labels))))) @ values


def _blurred(maps: np.ndarray) -> np.ndarray:
    """Smooth `(rows, *size, channels)` along each spatial axis, and flatten each row."""
    shape = maps.shape
    for axis in range(1, len(shape) - 1):
        blur = ndimage.gaussian_filter1d(np.eye(shape[axis], dtype="float32"), BLUR)
        maps = blur @ maps.reshape(math.prod(shape[:axis]), shape[axis], -1)
    return maps.reshape(shape[0], -1)


def _ridge(
    features: np.ndarray, labels: np.ndarray, shares: np.ndarray, rows: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress one-hot labels, less `shares`, on the features.

    Return the kernel, the leverage of `rows`, and the system's Cholesky factor.
    """
    wide = features.shape[1] > len(features)
    # Solve in the smaller of the two spaces.
    gram = features @ features.T if wide else features.T @ features
    gram[np.diag_indices_from(gram)] += penalty
    factor = linalg.cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
    probes = (np.arange(len(gram))[:, None] == rows).astype("float32") if wide else features[rows].T
    reach = np.sum(linalg.solve_triangular(factor, probes, lower=True, check_finite=False) ** 2, 0)
    if wide:
        targets = (labels[:, None] == np.arange(len(shares))) - shares
        dual = linalg.cho_solve((factor, True), targets, check_finite=False)
        return features.T @ dual, 1 - penalty * reach, factor
    moments = class_sums(features, labels).T - np.outer(features.sum(axis=0), shares)
    return linalg.cho_solve((factor, True), moments, check_finite=False), reach, factor


def _logistic(
    features: np.ndarray, labels: np.ndarray, kernel: np.ndarray, factor: np.ndarray, use_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Move `kernel` to the least penalized cross-entropy. Also return the change to the bias."""
    shares = np.bincount(labels) / len(labels)
    penalty = LOGISTIC_RIDGE * np.vdot(features, features) / features.shape[1]
    # In whitened coordinates a dozen steps are enough. The last row is the bias.
    whiten = functools.partial(linalg.solve_triangular, factor, lower=True, check_finite=False)
    pace = use_bias / np.sqrt(len(labels))

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step = flat.reshape(-1, len(shares)).astype("float32")
        return kernel + whiten(step[:-1], trans=1), pace * step[-1]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = unpack(flat)
        logs = special.log_softmax(features @ weights + bias + np.log(shares), axis=1)
        errors = np.exp(logs).astype("float32")
        errors[np.arange(len(labels)), labels] -= 1
        gradient = whiten((errors.T @ features).T + penalty * weights)
        value = penalty * np.sum(weights**2) / 2 - logs[np.arange(len(labels)), labels].sum()
        return value, np.append(gradient, pace * errors.sum(axis=0)).astype("float64")

    start = np.zeros(kernel.size + len(shares))
    return unpack(
        optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxfun": 15}).x
    )


def _sharpness(scores: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> float:
    """The factor that turns held-out scores into the logits of the least cross-entropy."""
    # Laplace's rule keeps the factor finite where the examples are separable.
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * (labels[:, None] == np.arange(len(shares))) + doubt / len(shares)

    def loss(log_factor: float) -> float:
        logits = np.exp(log_factor) * scores + np.log(shares)
        return -float(np.sum(targets * special.log_softmax(logits, axis=1)))

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(0, 8), options={"xatol": 0.01}).x))


def fit_discriminant(
    features: np.ndarray, labels: np.ndarray, class_counts: Any, use_bias: bool, dropout: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and bias of a ridge classifier, scaled by leave-one-out cross-entropy.

    Feature maps are blurred first, which is a prior that nearby cells have like weights.
    """
    # The variance that dropout will add to each feature.
    noise = np.einsum("n...,n...->...", features, features).ravel() / len(features)
    noise *= dropout / (1 - dropout)
    map_shape, features = features.shape[1:], _blurred(features)
    if min(features.shape) > MAX_SYSTEM:
        raise ValueError(
            f"A head is limited to {MAX_SYSTEM} examples or {MAX_SYSTEM} features, whichever are "
            f"fewer. Received: {features.shape}. Use fewer examples."
        )
    shares = (np.bincount(labels) / len(labels)).astype("float32")
    counts = shares if class_counts is None else np.asarray(class_counts, "float64")
    if counts.shape != shares.shape or not np.all(counts > 0):
        raise invalid("class_counts", f"{len(shares)} positive numbers", class_counts)
    log_prior = np.log(counts) - np.log(counts).mean()
    centre = features.mean(axis=0, dtype="float64").astype("float32")
    features = features - centre
    variance = np.einsum("nf,nf->f", features, features) / len(features)
    if not variance.max() > 1e-12 * np.max(centre**2):
        raise ValueError(
            "The head's input features are the same for every example, so they say nothing of the "
            "classes. Check that the images differ and that the network's units are alive."
        )
    scale = 1 / np.sqrt(variance + 0.1 * variance.mean())  # The floor tames dead features.
    penalty = RIDGE * float(variance @ scale**2) * (1 + len(features) / features.shape[1])
    # On average that noise is a further ridge, which shrinking each feature imposes.
    scale /= np.sqrt(1 + len(features) * noise * scale**2 / penalty)
    features *= scale
    if not use_bias:  # Keep the kernel blind to the mean feature, which no bias would cancel.
        direction = centre * scale / (np.linalg.norm(centre * scale) + 1e-20)
        features -= np.outer(features @ direction, direction)
    rows = np.linspace(0, len(labels) - 1, min(len(labels), NUM_HELD_OUT)).astype(int)
    kernel, leverage, factor = _ridge(features, labels, shares, rows, penalty)
    targets = (labels[rows, None] == np.arange(len(shares))) - shares
    leverage = np.clip(leverage, 0, 1 - 1e-6)[:, None]
    held_out = (features[rows] @ kernel - leverage * targets) / (1 - leverage)
    if dropout:
        jitter = np.random.default_rng(0).standard_normal((len(rows), len(noise)), "float32")
        held_out += jitter @ (kernel * (np.sqrt(noise) * scale)[:, None])
    kernel *= _sharpness(held_out, labels[rows], shares)
    shift = np.zeros(len(shares))
    # With examples to spare, the form of the loss matters more than the shrinkage.
    if (
        not dropout
        and len(features) >= SPARE * features.shape[1]
        and features.size * len(shares) < MAX_LOGISTIC_SIZE
    ):
        kernel, shift = _logistic(features, labels, kernel, factor, use_bias)
    kernel = kernel * scale[:, None]
    bias = (log_prior + shift - centre @ kernel) * use_bias
    return _blurred(kernel.T.reshape(-1, *map_shape)).T, bias  # The blur is its own transpose.


def discriminant_directions(total: np.ndarray, between: np.ndarray, count: int) -> np.ndarray:
    """Return the unit vectors along which `between` is largest against a shrunk `total`."""
    shrunk = total + np.trace(total) / len(total) * np.eye(len(total))
    leading = (len(total) - count, len(total) - 1)
    vectors = linalg.eigh(between, shrunk, subset_by_index=leading)[1][:, ::-1]
    # An eigenvector's sign is arbitrary. Fix it, so that machines agree.
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    return vectors / np.linalg.norm(vectors, axis=0)
