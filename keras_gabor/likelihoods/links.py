"""The link and the loss of each task. They are all that the head's solver knows of a task."""

import abc
from typing import override

import numpy as np
import scipy


class Link(abc.ABC):
    """Relates logits to targets, both of shape `(rows, outputs)`."""

    negligible = 0.01  # A gain in loss that is too small to act on.

    @abc.abstractmethod
    def mean(self, logits: np.ndarray) -> np.ndarray:
        """The expected targets. Less the real ones, they are the gradient of the loss."""

    @abc.abstractmethod
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each row's negative log likelihood, up to a constant."""

    @abc.abstractmethod
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        """The logits that give the mean target of `count` rows."""

    @abc.abstractmethod
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        """Move targets towards chance by Laplace's rule, so that their logits are finite."""

    def slopes(self, means: np.ndarray) -> np.ndarray:
        """How fast each logit changes with its mean, up to a factor that all share."""
        return np.ones_like(means)


def _unseen(shares: np.ndarray, count: int) -> float:
    """The share of a label that never occurs: half an example, and less than any that does."""
    return 0.5 * float(shares.min(where=shares > 0, initial=1 / count))


class Softmax(Link):
    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits, axis=-1)

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -np.sum(targets * scipy.special.log_softmax(logits, axis=-1), axis=-1)

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        logs = np.log(np.where(means > 0, means, _unseen(means, count)))
        return logs - logs.mean()

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets + (1 / targets.shape[-1] - targets) / (count + 2)


class Sigmoid(Link):
    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(logits)

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.sum(np.logaddexp(0, logits) - targets * logits, axis=-1)

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        unseen = _unseen(np.minimum(means, 1 - means), count)
        return scipy.special.logit(np.clip(means.astype("float64"), unseen, 1 - unseen))

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets + (0.5 - targets) / (count + 2)

    @override
    def slopes(self, means: np.ndarray) -> np.ndarray:
        # Rare labels would otherwise get slopes so steep that one example could swing them.
        return 0.25 / np.maximum(means * (1 - means), 0.02)


class Identity(Link):
    negligible = 0.0  # A squared error can be tiny, and still fall a hundredfold.

    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return logits

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.sum((logits - targets) ** 2, axis=-1) / 2

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        return means

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets


LINKS = {"categorical": Softmax(), "binary": Sigmoid(), "regression": Identity()}
