"""Linear discriminants in closed form: for a head, and for a hidden layer's filters."""

from typing import Any

import numpy as np
from scipy import linalg, optimize, sparse, special

from keras_gabor.checks import invalid

RIDGE = 0.4  # In units of the mean eigenvalue.
NUM_HELD_OUT = 500
MAX_SYSTEM = 16384


def class_sums(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    ones = np.ones(len(labels), values.dtype)
    return sparse.csr_array((ones, (labels, np.arange(len(labels))))) @ values


def _ridge(
    features: np.ndarray, labels: np.ndarray, shares: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Regress one-hot labels, less `shares`, on the features. Also return the leverage of `rows`."""
    wide = features.shape[1] > len(features)
    # Solve in the smaller of the two spaces.
    gram = features @ features.T if wide else features.T @ features
    penalty = max(RIDGE * np.trace(gram) / features.shape[1], 1e-4 * np.trace(gram) / len(gram))
    gram[np.diag_indices_from(gram)] += penalty
    factor = linalg.cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
    probes = np.eye(len(gram), dtype="float32")[:, rows] if wide else features[rows].T
    reach = np.sum(linalg.solve_triangular(factor, probes, lower=True, check_finite=False) ** 2, 0)
    if wide:
        targets = (labels[:, None] == np.arange(len(shares))) - shares
        dual = linalg.cho_solve((factor, True), targets, check_finite=False)
        return features.T @ dual, 1 - penalty * reach
    moments = class_sums(features, labels).T - np.outer(features.sum(axis=0), shares)
    return linalg.cho_solve((factor, True), moments, check_finite=False), reach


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
    features: np.ndarray, labels: np.ndarray, class_counts: Any, use_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and bias of a ridge classifier, scaled by leave-one-out cross-entropy."""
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
    features *= scale
    if not use_bias:  # Keep the kernel blind to the mean feature, which no bias would cancel.
        direction = centre * scale / (np.linalg.norm(centre * scale) + 1e-20)
        features -= np.outer(features @ direction, direction)
    rows = np.linspace(0, len(labels) - 1, min(len(labels), NUM_HELD_OUT)).astype(int)
    kernel, leverage = _ridge(features, labels, shares, rows)
    targets = (labels[rows, None] == np.arange(len(shares))) - shares
    leverage = np.clip(leverage, 0, 1 - 1e-6)[:, None]
    held_out = (features[rows] @ kernel - leverage * targets) / (1 - leverage)
    kernel *= scale[:, None] * _sharpness(held_out, labels[rows], shares)
    return kernel, (log_prior - centre @ kernel) * use_bias


def discriminant_directions(total: np.ndarray, between: np.ndarray, count: int) -> np.ndarray:
    """Return the unit vectors along which `between` is largest against a shrunk `total`."""
    shrunk = total + np.trace(total) / len(total) * np.eye(len(total))
    leading = (len(total) - count, len(total) - 1)
    vectors = linalg.eigh(between, shrunk, subset_by_index=leading)[1][:, ::-1]
    # An eigenvector's sign is arbitrary. Fix it, so that machines agree.
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    return vectors / np.linalg.norm(vectors, axis=0)
