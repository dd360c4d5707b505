"""What a posterior says of one output on one batch: a mixture over draws, or a closed form."""

import abc
import dataclasses
import functools
import math
from typing import override

import numpy as np
import scipy

from keras_gabor.bayes.likelihoods import Likelihood

# With this factor on its variance, a probit has the slope of a sigmoid (MacKay, 1992).
PROBIT = math.pi / 8


def entropy(likelihood: Likelihood, chances: np.ndarray) -> np.ndarray:
    """Each row's entropy in nats, summed over the channels if each is a label of its own."""
    terms = scipy.special.entr(chances)
    if likelihood.family == "binary":
        terms = terms + scipy.special.entr(1 - chances)
    return terms.sum(axis=-1)


class Forecast(abc.ABC):
    """Arrays have the shape `(examples, *positions, channels)`, or lack the last axis."""

    likelihood: Likelihood

    @property
    @abc.abstractmethod
    def mean(self) -> np.ndarray:
        """The class probabilities, or the mean in regression."""

    @abc.abstractmethod
    def log_prob(self, targets: np.ndarray) -> np.ndarray:
        """The log likelihood of targets of the mean's shape."""

    @abc.abstractmethod
    def _epistemic(self) -> np.ndarray:
        """The mutual information of label and weights or, in regression, the mean's variance."""

    def uncertainty(self) -> dict[str, np.ndarray]:
        epistemic = np.maximum(self._epistemic(), 0)
        if self.likelihood.is_regression:
            total = epistemic + np.sum(self.likelihood.stddev**2)
        else:
            total = entropy(self.likelihood, self.mean)
        return {"total": total, "aleatoric": total - epistemic, "epistemic": epistemic}


@dataclasses.dataclass(frozen=True)
class Mixture(Forecast):
    """An even mixture over draws, which are the first axis of `parameters`."""

    likelihood: Likelihood
    parameters: np.ndarray

    @functools.cached_property
    @override
    def mean(self) -> np.ndarray:
        return self.likelihood.mean(self.parameters).mean(axis=0)

    @override
    def log_prob(self, targets: np.ndarray) -> np.ndarray:
        def mixed(logs: np.ndarray) -> np.ndarray:
            return scipy.special.logsumexp(logs, axis=0) - math.log(len(logs))

        if self.likelihood.family == "categorical":  # By class, so that soft labels count rightly.
            return np.sum(targets * mixed(scipy.special.log_softmax(self.parameters, -1)), axis=-1)
        return mixed(self.likelihood.log_prob(self.parameters, targets))

    @override
    def _epistemic(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.parameters.var(axis=0).sum(axis=-1)
        each = entropy(self.likelihood, self.likelihood.mean(self.parameters))
        return entropy(self.likelihood, self.mean) - each.mean(axis=0)


@dataclasses.dataclass(frozen=True)
class Normal(Forecast):
    """Normal logits or means.

    Attributes:
        variance: That of each channel. Classes share one, the mean variance of the difference of
            two logits, so their order never changes.
    """

    likelihood: Likelihood
    parameters: np.ndarray
    variance: np.ndarray

    @functools.cached_property
    def _shrinkage(self) -> np.ndarray:
        return 1 / np.sqrt(1 + PROBIT * self.variance)

    @functools.cached_property
    @override
    def mean(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.parameters
        return self.likelihood.mean(self.parameters * self._shrinkage)

    @override
    def log_prob(self, targets: np.ndarray) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.likelihood.log_prob(self.parameters, targets, self.variance)
        return self.likelihood.log_prob(self.parameters * self._shrinkage, targets)

    @override
    def _epistemic(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.variance.sum(axis=-1)
        # A sigmoid's entropy is nearly a bell curve in its logit. Averaging that over normal logits
        # leaves the mean's entropy times the shrinkage, and the rest is epistemic.
        share = -np.expm1(-np.log1p(PROBIT * self.variance) / 2)
        if self.likelihood.family == "binary":
            return np.sum(share * entropy(self.likelihood, self.mean[..., None]), axis=-1)
        return share[..., 0] * entropy(self.likelihood, self.mean)
