"""One score for each task, where higher is better and 1 is perfect."""

import numpy as np

from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.tasks import Task


class Score:
    """Accuracy or, for a regression, the share of the variance explained. It takes batches."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._weight = self._errors = self._sums = self._squares = 0.0

    @property
    def name(self) -> str:
        return "R²" if self._task.family == "regression" else "accuracy"

    def add(self, batch: Batch, logits: np.ndarray) -> None:
        task = self._task
        targets, weights = task.read(batch)
        logits = logits.reshape(weights.size, task.width)
        targets, weights = targets.reshape(len(logits), -1), weights.ravel().astype("float64")
        if task.family == "categorical":
            labels = targets[:, 0] if task.is_sparse else targets.argmax(axis=1)
            errors = (logits.argmax(axis=1) != labels)[:, None]
        elif task.family == "binary":
            errors = (logits > 0) != (targets > 0.5)
        else:
            errors = (logits - targets).astype("float64") ** 2
            self._sums += weights @ targets
            self._squares += weights @ targets.astype("float64") ** 2
        self._weight += weights.sum()
        self._errors += weights @ errors

    @property
    def value(self) -> float:
        if self._task.family != "regression":
            return float(1 - np.mean(self._errors) / self._weight)
        spread = self._squares - self._sums**2 / self._weight
        return float(1 - np.sum(self._errors) / np.sum(spread))
