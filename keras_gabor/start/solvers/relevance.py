"""How much each column of a table says about the targets, in any smooth way.

A kernel regression is fitted, each column is scaled by the size of the fit's gradient along it, and
that is repeated. The first layer of a trained network has columns of about those sizes.

Source: Radhakrishnan, Beaglehole, Pandit and Belkin, "Mechanism for feature learning in neural
networks and backpropagation-free machine learning models" (2024).
"""

import numpy as np
import scipy

NUM_ROUNDS = 3  # More changed no loss.
RIDGE = 0.1  # Against a kernel whose diagonal is 1.
BANDWIDTH = 2.0  # In median distances.
MAX_TARGETS = 8  # Each costs a product of the kernel matrix with the table.
FLOOR = 0.02  # The least variance, so that training can still find a column that this missed.


def ranked(targets: np.ndarray) -> np.ndarray:
    """Return each column's centred ranks, so that an outlier counts as any large value does."""
    return scipy.stats.rankdata(targets, axis=0) - (len(targets) + 1) / 2


def relevance(table: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a scale for each column, with a mean square of 1."""
    stddevs = table.std(axis=0, dtype="float64")
    table = (table - table.mean(axis=0)) / np.where(stddevs > 0, stddevs, np.inf)
    axes, sizes, _ = np.linalg.svd(ranked(targets), full_matrices=False)
    targets = (axes * sizes)[:, :MAX_TARGETS]
    scales = np.ones(table.shape[1])
    if not table.any() or not targets.any():
        return scales
    for _ in range(NUM_ROUNDS):
        points = table * scales
        norms = np.sum(points**2, axis=1)
        distances = np.sqrt(np.maximum(norms[:, None] + norms - 2 * points @ points.T, 0))
        is_apart = distances > 1e-4 * distances.max()  # At a point itself the kernel has a corner.
        kernel = np.exp(-distances / (BANDWIDTH * np.median(distances[is_apart])))
        weights = scipy.linalg.solve(kernel + RIDGE * np.eye(len(kernel)), targets, assume_a="pos")
        pulls = kernel / np.where(is_apart, distances, np.inf)
        power = np.zeros(len(scales))
        pulls, points, weights = (array.astype("float32") for array in (pulls, points, weights))
        for column in weights.T:
            gradients = pulls @ (column[:, None] * points) - (pulls @ column)[:, None] * points
            power += np.sum((gradients * scales) ** 2, axis=0)
        if not power.any():
            break
        scales = np.sqrt(power / power.mean())
    return np.sqrt(FLOOR + (1 - FLOOR) * scales**2)
