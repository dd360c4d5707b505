"""A prior in Gaussian form: the normal distribution that has its mean and covariance."""

import dataclasses
import math

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.bayes.laplace.kronecker import apply_root
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior

# The moments are taken from draws. These many keep their error in the evidence under 0.1 nats
# for a filter of 5×5×3.
NUM_VALUES = 2**21
MIN_DRAWS, MAX_DRAWS = 8, 2048
MAX_JOINT_WEIGHTS = 1024  # A Gabor filter up to this size gets one covariance over all its weights.
MAX_REACH = 100  # Draws are clipped at this many spreads, since a tail may have no variance.


@dataclasses.dataclass(frozen=True)
class NormalPrior:
    """Independent filters, each with the covariance `kron(root @ root.T, I)`.

    Attributes:
        mean: Of shape `(fan_in, outputs)`, or a number.
    """

    mean: np.ndarray | float
    root: np.ndarray

    def squared_distance(self, kernel: np.ndarray) -> float:
        """The Mahalanobis distance of a kernel from the mean, squared."""
        filters = (kernel.reshape(-1, kernel.shape[-1]) - self.mean).T
        whitened = apply_root(filters, np.linalg.inv(self.root.astype("float64")).T)
        return float(np.sum(whitened**2))


def _white(mean: np.ndarray | float, stddev: float) -> NormalPrior:
    return NormalPrior(mean, np.full((1, 1), stddev, "float32"))


def _mean_of(draws: np.ndarray) -> np.ndarray | float:
    """Each weight's mean or, if those differ no more than by chance, the mean of all."""
    means = draws.mean(axis=0)
    sampling_variance = draws.var(axis=0, ddof=1).mean() / len(draws)
    return means if means.var() > 2 * sampling_variance else float(means.mean())


def _from_draws(prior: Prior, shape: Shape) -> NormalPrior:
    random = np.random.default_rng(0)  # Fixed, so that a prior has one form.
    count = int(np.clip(NUM_VALUES // math.prod(shape), MIN_DRAWS, MAX_DRAWS))
    draws = np.stack([prior.draw(shape, random, np) for _ in range(count)])
    draws = draws.reshape(count, -1, shape[-1])
    centre = np.median(draws, axis=0)
    reach = MAX_REACH * np.quantile(np.abs(draws - centre), 0.9)
    draws = np.clip(draws, centre - reach, centre + reach)
    mean, fan_in = _mean_of(draws), draws.shape[1]
    is_joint = isinstance(prior, GaborPrior) and fan_in <= MAX_JOINT_WEIGHTS
    size = fan_in if is_joint else math.prod(shape[:-2])
    rows = np.moveaxis((draws - mean).reshape(count, size, -1), 1, -1).reshape(-1, size)
    covariance = rows.T.astype("float64") @ rows / len(rows)
    # With fewer rows than its size the estimate is singular, so it is shrunk towards white noise.
    white = np.eye(size) * np.trace(covariance) / size
    covariance += (white - covariance) * size / (size + len(rows))
    return NormalPrior(mean, np.linalg.cholesky(covariance).astype("float32"))


def normal_form(prior: Prior, shape: Shape) -> NormalPrior:
    """Return the Gaussian form of a prior over kernels of this shape."""
    if isinstance(prior, VarianceScalingPrior):
        return _white(0.0, math.sqrt(prior.variance(shape)))
    if isinstance(prior, FeatureSpecificPrior):
        prior.log_peak(shape)  # Refuses a shape that the prior was not fitted for.
        return _white(prior.mean, prior.stddev)
    return _from_draws(prior, shape)
