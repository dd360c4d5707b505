"""The closed forms: a softmax or a sigmoid with its cross-entropy, and a squared error."""

import abc
from typing import ClassVar, override

import numpy as np
import scipy
from keras import ops

from keras_gabor.backend import Tensor


class Family(abc.ABC):
    """Relates logits to targets. Both have their channels last.

    Attributes:
        name: The name by which a user chooses it.
        noun: What a channel of the output is.
        negligible: A gain in loss that is too small to act on.
        is_coupled: Whether the channels compete. The loss's curvature in the logits is then
            `diag(curvatures)` less the outer product of the means with themselves.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    negligible = 0.01
    is_coupled = False

    @abc.abstractmethod
    def mean(self, logits: np.ndarray) -> np.ndarray:
        """The expected targets. Less the real ones, they are the gradient of the loss."""

    @abc.abstractmethod
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each row's negative log likelihood, up to a constant."""

    @abc.abstractmethod
    def tensor_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`losses`, on the back end's tensors."""

    @abc.abstractmethod
    def entropies(self, means: np.ndarray) -> np.ndarray:
        """Each channel's share of the loss that is expected if the means are right."""

    @abc.abstractmethod
    def curvatures(self, means: np.ndarray) -> np.ndarray:
        """The diagonal part of the loss's curvature in the logits."""

    @abc.abstractmethod
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        """The logits that give the mean target of `count` rows."""

    @abc.abstractmethod
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        """Move targets towards chance by Laplace's rule, so that their logits are finite."""

    def gains(self, means: np.ndarray) -> np.ndarray:
        """How fast each logit changes with its mean, up to a factor that all share."""
        return np.ones_like(means)

    def centred(self, logits: np.ndarray) -> np.ndarray:
        """Remove from the logits whatever has no effect on the mean."""
        return logits

    def times_curvature_root(self, means: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Turn rows of unit covariance into rows whose covariance is the curvature."""
        rows = np.sqrt(self.curvatures(means)) * rows
        return rows - means * rows.sum(axis=-1, keepdims=True) if self.is_coupled else rows

    def shared_variance(self, variances: np.ndarray) -> np.ndarray:
        """Turn the variances of centred logits into those that soften a prediction."""
        return variances


def _unseen(shares: np.ndarray, count: int) -> float:
    """The share of a label that never occurs: half an example, and less than any that does."""
    return 0.5 * float(shares.min(where=shares > 0, initial=1 / count))


class Categorical(Family):
    name, noun = "categorical", "class"
    is_coupled = True

    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits, axis=-1)

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -np.sum(targets * scipy.special.log_softmax(logits, axis=-1), axis=-1)

    @override
    def tensor_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -ops.sum(targets * ops.log_softmax(logits), axis=-1)

    @override
    def entropies(self, means: np.ndarray) -> np.ndarray:
        return scipy.special.entr(means)

    @override
    def curvatures(self, means: np.ndarray) -> np.ndarray:
        return means

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        return self.centred(np.log(np.where(means > 0, means, _unseen(means, count))))

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets + (1 / targets.shape[-1] - targets) / (count + 2)

    @override
    def centred(self, logits: np.ndarray) -> np.ndarray:
        return logits - logits.mean(axis=-1, keepdims=True)

    @override
    def shared_variance(self, variances: np.ndarray) -> np.ndarray:
        """All classes get the mean variance of the difference of two, so they keep their order."""
        return variances.sum(axis=-1, keepdims=True) * (2 / (variances.shape[-1] - 1))


class Bernoulli(Family):
    """Each channel is a label of its own."""

    name, noun = "bernoulli", "yes-or-no label"

    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(logits)

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))  # `logaddexp` is slow.
        return np.sum(softplus - targets * logits, axis=-1)

    @override
    def tensor_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.sum(ops.softplus(logits) - targets * logits, axis=-1)

    @override
    def entropies(self, means: np.ndarray) -> np.ndarray:
        return scipy.special.entr(means) + scipy.special.entr(1 - means)

    @override
    def curvatures(self, means: np.ndarray) -> np.ndarray:
        return means * (1 - means)

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        unseen = _unseen(np.minimum(means, 1 - means), count)
        return scipy.special.logit(np.clip(means.astype("float64"), unseen, 1 - unseen))

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets + (0.5 - targets) / (count + 2)

    @override
    def gains(self, means: np.ndarray) -> np.ndarray:
        # Rare labels would otherwise get gains so high that one example could swing them.
        return 0.25 / np.maximum(means * (1 - means), 0.02)


class Gaussian(Family):
    name, noun = "gaussian", "value"
    negligible = 0.0  # A squared error can be tiny, and still fall a hundredfold.

    @override
    def mean(self, logits: np.ndarray) -> np.ndarray:
        return logits

    @override
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.sum((logits - targets) ** 2, axis=-1) / 2

    @override
    def tensor_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ops.sum(ops.square(logits - targets), axis=-1) / 2

    @override
    def entropies(self, means: np.ndarray) -> np.ndarray:
        return np.full_like(means, 0.5)

    @override
    def curvatures(self, means: np.ndarray) -> np.ndarray:
        return np.ones_like(means)

    @override
    def baseline(self, means: np.ndarray, count: int) -> np.ndarray:
        return means

    @override
    def smoothed(self, targets: np.ndarray, count: float) -> np.ndarray:
        return targets


CATEGORICAL, BERNOULLI, GAUSSIAN = Categorical(), Bernoulli(), Gaussian()
FAMILIES = {family.name: family for family in (CATEGORICAL, BERNOULLI, GAUSSIAN)}
BY_LINK: dict[str, Family] = {"softmax": CATEGORICAL, "sigmoid": BERNOULLI}
