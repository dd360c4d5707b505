"""What a posterior says of one output on one batch: a mixture over draws, or a closed form."""

import abc
import dataclasses
import functools
import math
from typing import override

import numpy as np
import scipy

from keras_gabor.likelihoods.likelihood import Likelihood

# With this factor on its variance, a probit is as steep as a sigmoid (MacKay, 1992).
PROBIT = math.pi / 8


def noise_variance(likelihood: Likelihood) -> np.ndarray | float:
    """A classifier's is 1, so that logits can be treated like means."""
    return 1.0 if likelihood.stddev is None else likelihood.stddev**2


@dataclasses.dataclass(frozen=True)
class Forecast(abc.ABC):
    """Arrays have the shape `(examples, *positions, channels)`, or lack the last axis."""

    likelihood: Likelihood
    parameters: np.ndarray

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

    def entropy(self) -> np.ndarray:
        return self.likelihood.family.entropies(self.mean).sum(axis=-1)

    def uncertainty(self) -> dict[str, np.ndarray]:
        epistemic = np.maximum(self._epistemic(), 0)
        if self.likelihood.is_regression:
            total = epistemic + np.sum(noise_variance(self.likelihood))
        else:
            total = self.entropy()
        return {"total": total, "aleatoric": total - epistemic, "epistemic": epistemic}


@dataclasses.dataclass(frozen=True)
class Normal(Forecast):
    """Normal logits or means. `variance` is as `Family.shared_variance` returns it."""

    variance: np.ndarray | float = 0.0

    @functools.cached_property
    def _softened(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.parameters
        return self.parameters / (1 + PROBIT * self.variance) ** 0.5

    @functools.cached_property
    @override
    def mean(self) -> np.ndarray:
        return self.likelihood.family.mean(self._softened)

    @override
    def log_prob(self, targets: np.ndarray) -> np.ndarray:
        if not self.likelihood.is_regression:
            return -self.likelihood.family.losses(self._softened, targets)
        variance = self.variance + noise_variance(self.likelihood)
        terms = (targets - self.parameters) ** 2 / variance + np.log(2 * np.pi * variance)
        return -terms.sum(axis=-1) / 2

    @override
    def _epistemic(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return np.sum(self.variance, axis=-1)
        # A sigmoid's entropy is nearly a bell curve in its logit. Averaging that over normal logits
        # shrinks the mean's entropy as much as the logits were softened. The rest is epistemic.
        share = -np.expm1(-np.log1p(PROBIT * self.variance) / 2)
        return np.sum(share * self.likelihood.family.entropies(self.mean), axis=-1)


class Mixture(Forecast):
    """An even mixture over draws, which are the first axis of `parameters`."""

    @functools.cached_property
    @override
    def mean(self) -> np.ndarray:
        return self.likelihood.family.mean(self.parameters).mean(axis=0)

    @override
    def log_prob(self, targets: np.ndarray) -> np.ndarray:
        def mixed(logs: np.ndarray) -> np.ndarray:
            return scipy.special.logsumexp(logs, axis=0) - math.log(len(logs))

        if self.likelihood.family.is_coupled:  # By class, so that soft labels count rightly.
            return np.sum(targets * mixed(scipy.special.log_softmax(self.parameters, -1)), axis=-1)
        return mixed(Normal(self.likelihood, self.parameters).log_prob(targets))

    @override
    def _epistemic(self) -> np.ndarray:
        if self.likelihood.is_regression:
            return self.parameters.var(axis=0).sum(axis=-1)
        return self.entropy() - Normal(self.likelihood, self.parameters).entropy().mean(axis=0)
