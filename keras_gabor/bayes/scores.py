"""The scores of a posterior's forecasts, added up a batch at a time."""

import numpy as np

from keras_gabor.bayes.forecasts import Forecast
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.inputs.batches import Batch

NUM_BINS = 15  # As in Guo et al. (2017), whose figures most others follow.


class Scores:
    """Weighted means over the examples, or the positions, of one output."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._weight = self._log_likelihood = self._squared_error = self._hits = 0.0
        self._gaps = np.zeros(NUM_BINS)  # Hits less confidence, in each bin of confidence.

    def add(self, batch: Batch, forecast: Forecast) -> None:
        targets, weights = self._likelihood.rows(batch, forecast.mean)
        weights, means = weights.astype("float64"), forecast.mean.reshape(targets.shape)
        self._weight += weights.sum()
        logs = forecast.log_prob(targets.reshape(forecast.mean.shape))
        self._log_likelihood += weights @ logs.ravel()
        if self._likelihood.is_regression:
            self._squared_error += weights @ np.mean((means - targets) ** 2, axis=1)
            return
        if self._likelihood.family == "categorical":
            hits, confidence = means.argmax(axis=1) == targets.argmax(axis=1), means.max(axis=1)
        else:
            hits = np.ravel((means > 0.5) == (targets > 0.5))
            confidence = np.maximum(means, 1 - means).ravel()
            weights = np.repeat(weights / self._likelihood.width, self._likelihood.width)
        self._hits += weights @ hits
        bins = np.minimum(confidence * NUM_BINS, NUM_BINS - 1).astype("int64")
        self._gaps += np.bincount(bins, weights * (hits - confidence), NUM_BINS)

    def result(self) -> dict[str, float]:
        if not self._weight:
            raise ValueError("No target has a weight above zero, so there is nothing to score.")
        scores = {"log_likelihood": self._log_likelihood / self._weight}
        if self._likelihood.is_regression:
            scores["rmse"] = np.sqrt(self._squared_error / self._weight)
        else:
            scores["accuracy"] = self._hits / self._weight
            scores["calibration_error"] = np.abs(self._gaps).sum() / self._weight
        return {name: float(value) for name, value in scores.items()}
