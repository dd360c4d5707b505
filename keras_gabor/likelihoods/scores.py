"""The scores of one output's predictions, added up a batch at a time."""

import numpy as np

from keras_gabor.likelihoods.families import CATEGORICAL, GAUSSIAN, Family

NUM_BINS = 15  # As in Guo et al. (2017), whose figures most others follow.


class Scores:
    """Weighted means over the examples, or the positions, of one output."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._weight = self._hits = 0.0
        self._gaps = np.zeros(NUM_BINS)  # Hits less confidence, in each bin of confidence.
        # For each channel of a regression, the sums of targets, their squares and squared errors.
        self._targets = self._squares = self._errors = np.zeros(1)

    def add(self, means: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add predicted means or probabilities, with targets of their size and a weight a row."""
        weights = weights.ravel().astype("float64")
        means = means.reshape(len(weights), -1)
        targets = targets.reshape(means.shape)
        self._weight += weights.sum()
        if self._family is GAUSSIAN:
            targets = targets.astype("float64")
            self._targets = self._targets + weights @ targets
            self._squares = self._squares + weights @ targets**2
            self._errors = self._errors + weights @ (means - targets) ** 2
            return
        if self._family is CATEGORICAL:
            hits = means.argmax(axis=1) == targets.argmax(axis=1)
            confidence = means.max(axis=1)
        else:
            hits = np.ravel((means > 0.5) == (targets > 0.5))
            confidence = np.maximum(means, 1 - means).ravel()
            weights = np.repeat(weights / means.shape[1], means.shape[1])
        self._hits += weights @ hits
        # A run that has diverged predicts NaN.
        confidence = np.nan_to_num(confidence)
        bins = np.minimum(confidence * NUM_BINS, NUM_BINS - 1).astype("int64")
        self._gaps += np.bincount(bins, weights * (hits - confidence), NUM_BINS)

    @property
    def weight(self) -> float:
        if not self._weight:
            raise ValueError("No target has a weight above zero, so there is nothing to score.")
        return self._weight

    @property
    def accuracy(self) -> float:
        return float(self._hits / self.weight)

    @property
    def calibration_error(self) -> float:
        return float(np.abs(self._gaps).sum() / self.weight)

    @property
    def rmse(self) -> float:
        return float(np.sqrt(self._errors.mean() / self.weight))

    @property
    def r_squared(self) -> float:
        spread = self._squares - self._targets**2 / self.weight
        return float(1 - self._errors.sum() / spread.sum())

    def summary(self) -> dict[str, float]:
        """The scores that suit the family, by name."""
        if self._family is GAUSSIAN:
            return {"rmse": self.rmse}
        return {"accuracy": self.accuracy, "calibration_error": self.calibration_error}
