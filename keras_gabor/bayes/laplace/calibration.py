"""Choosing how wide a Laplace posterior is: on validation data, or else with caution."""

import dataclasses
import math
from collections.abc import Collection, Iterable

import numpy as np
import scipy

from keras_gabor.bayes.forecasts import Normal, noise_variance
from keras_gabor.bayes.laplace.curvature import Totals
from keras_gabor.bayes.laplace.linearized import Moments
from keras_gabor.bayes.likelihoods import with_noise
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.likelihood import Likelihood

MAX_VALUES = 2**21  # Of each output, over all the rows kept. A few numbers need no more.
MIN_BATCHES = 16  # An output with many positions gets rows from at least this many batches.

# Akaike: the held-out loss exceeds the training loss by the number of fitted parameters. Were that
# count exact, widening by as much would be best, and by twice as much would gain nothing. It is
# nearly always too low, so the choice lies between.
OPTIMISM = 1.5
MIN_TEMPERATURE = 1e-3  # So low that predictions are the model's, but inputs are still ranked.

# On validation data, a wider prior is taken unless a narrower one is better by this many nats in
# all. Familiar inputs say little of the prior, and a wide one flags more of the unfamiliar.
INDIFFERENCE = 2.0
MAX_LOG_TEMPERATURE = 16.0
MAX_LOG_GAIN = 5.0


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of one output. `variances` has a first axis for the candidate posteriors."""

    likelihood: Likelihood
    parameters: np.ndarray
    variances: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def forecast(self, candidate: int, temperature: float, gain: float = 1.0) -> Normal:
        """`gain` multiplies a classifier's logits, or a regression's noise."""
        likelihood, variance = self.likelihood, temperature * self.variances[candidate]
        if likelihood.is_regression:
            noisy = with_noise(likelihood, gain * np.sqrt(noise_variance(likelihood)))
            return Normal(noisy, self.parameters, variance)
        return Normal(likelihood, gain * self.parameters, gain**2 * variance)


def sample_rows(
    observed: list[Likelihood],
    moments: Moments,
    batches: Iterable[Batch],
    random: np.random.Generator,
    max_examples: float = math.inf,
) -> list[Rows]:
    """Run the posteriors on batches until there are rows enough, or no more."""
    kept: dict[int, list[tuple[np.ndarray, ...]]] = {each.index: [] for each in observed}
    num_values, num_examples = 0, 0
    for batch in batches:
        outputs, variances = moments(batch.x)
        for likelihood in observed:
            index = likelihood.index
            parameters, targets, weights = outputs.rows(likelihood, batch)
            rows = np.flatnonzero(weights)
            most = max(MAX_VALUES // (MIN_BATCHES * likelihood.width), len(batch))
            rows = random.choice(rows, most, replace=False) if len(rows) > most else rows
            variance = variances[index].reshape(len(variances[index]), len(targets), -1)
            parts = (parameters, variance.swapaxes(0, 1), targets, weights)
            kept[index].append(tuple(part[rows] for part in parts))
            num_values += len(rows) * likelihood.width
        num_examples += len(batch)
        is_full = num_values >= MAX_VALUES * len(observed)
        if is_full or (num_values and num_examples >= max_examples):
            break
    if not num_values:
        raise ValueError("No validation target has a weight above zero.")
    found = []
    for likelihood in observed:
        columns = zip(*kept[likelihood.index], strict=True)
        means, variance, targets, weights = (np.concatenate(c, dtype="float64") for c in columns)
        if len(weights):
            found.append(Rows(likelihood, means, variance.swapaxes(0, 1), targets, weights))
    return found


def cautious_temperature(sample: list[Rows], totals: Totals, num_fitted: float) -> float:
    """Return the highest temperature, up to 1, that leaves a classifier confident enough.

    A calibrated classifier's entropy equals its held-out loss. So the posterior's entropy on the
    training inputs may rise to an estimate of that loss, and no further.
    """
    classifiers = [rows for rows in sample if not rows.likelihood.is_regression]

    def total_entropy(temperature: float) -> float:
        total = 0.0
        for rows in classifiers:
            mean = np.average(rows.forecast(0, temperature).entropy(), weights=rows.weights)
            total += mean * totals.weights[rows.likelihood.index]
        return total

    allowed = total_entropy(0) + totals.excess_loss + OPTIMISM * num_fitted
    if not classifiers or total_entropy(1) <= allowed:
        return 1.0
    if total_entropy(MIN_TEMPERATURE) >= allowed:
        return MIN_TEMPERATURE
    return scipy.optimize.brentq(
        lambda t: total_entropy(t) - allowed, MIN_TEMPERATURE, 1, rtol=0.01
    )


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The best settings of one candidate. `gains` maps an output's index to its gain."""

    candidate: int
    temperature: float
    gains: dict[int, float]
    loss: float


def _calibrate(
    sample: list[Rows], candidate: int, temperature: float | None, adjustable: Collection[int]
) -> Calibration:
    indices = [rows.likelihood.index for rows in sample if rows.likelihood.index in adjustable]
    total_weight = sum(rows.weights.sum() for rows in sample)
    num_rows = sum(len(rows.weights) for rows in sample)

    def settings(logs: np.ndarray) -> tuple[float, dict[int, float]]:
        return math.exp(logs[0]), dict(zip(indices, np.exp(logs[1:]).tolist(), strict=True))

    def mean_loss(logs: np.ndarray) -> float:
        trial_temperature, gains = settings(logs)
        total = 0.0
        for rows in sample:
            gain = gains.get(rows.likelihood.index, 1.0)
            forecast = rows.forecast(candidate, trial_temperature, gain)
            total -= rows.weights @ forecast.log_prob(rows.targets)
        # Standard normal priors about the start. Without them, a few examples that are all
        # classified rightly would send the gain to its bound, and the temperature to zero.
        return total / total_weight + np.sum((logs - start) ** 2) / (2 * num_rows)

    start = np.zeros(1 + len(indices))
    if temperature is None:
        # Begin where the typical variance is at most that of the noise, or 1 in logits.
        spread = max(
            np.median(rows.variances[candidate]) / np.mean(noise_variance(rows.likelihood))
            for rows in sample
        )
        start[0] = -math.log(max(spread, 1))
        bounds = [(start[0] - MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)]
    else:
        start[0] = math.log(temperature)
        bounds = [(start[0], start[0])]
    bounds += [(-MAX_LOG_GAIN, MAX_LOG_GAIN)] * len(indices)
    best = scipy.optimize.minimize(mean_loss, start, bounds=bounds, options={"ftol": 1e-6})
    return Calibration(candidate, *settings(best.x), best.fun * num_rows)


def calibrate(
    sample: list[Rows], temperature: float | None, adjustable: Collection[int]
) -> Calibration:
    """Return the best candidate and its settings, on validation rows.

    Args:
        temperature: None if it is to be chosen too.
        adjustable: The outputs that may take a gain.
    """
    candidates = range(len(sample[0].variances))
    fits = [_calibrate(sample, candidate, temperature, adjustable) for candidate in candidates]
    best = min(fit.loss for fit in fits)
    return [fit for fit in fits if fit.loss <= best + INDIFFERENCE][-1]  # The widest comes last.
