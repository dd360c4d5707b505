"""Estimating a regression's noise from the model's residuals."""

from collections.abc import Iterable

import numpy as np

from keras_gabor.bayes.network import Network
from keras_gabor.inputs.batches import Batch

RESOLUTION = 1e-6  # Of 32-bit targets, as a share of their size. No noise is taken to be smaller.


def residual_deviations(network: Network, batches: Iterable[Batch]) -> dict[int, np.ndarray]:
    """Return each channel's root mean squared residual, for the outputs that learn their noise."""
    learners = [likelihood for likelihood in network.likelihoods if likelihood.learns_noise]
    if not learners:
        return {}
    # The weighted sums of squared residuals, of squared targets, and of ones.
    sums = {likelihood.index: np.zeros((3, likelihood.width)) for likelihood in learners}
    for batch in batches:
        parameters = network.forward(network.tensors, batch.x)
        for likelihood in learners:
            targets, weights = likelihood.rows(batch, parameters[likelihood.index])
            targets = targets.astype("float64")
            residuals = targets - parameters[likelihood.index].reshape(targets.shape)
            sums[likelihood.index] += weights @ np.stack([residuals, targets, targets**0]) ** 2
    deviations = {}
    for index, (residuals, targets, weight) in sums.items():
        variance = np.maximum(residuals, RESOLUTION**2 * targets) / np.where(weight, weight, 1)
        deviations[index] = np.where(variance, np.sqrt(variance), RESOLUTION)
    return deviations


def set_noise(network: Network, deviations: dict[int, np.ndarray]) -> None:
    for index, deviation in deviations.items():
        network.likelihoods[index] = network.likelihoods[index].with_noise(deviation)
