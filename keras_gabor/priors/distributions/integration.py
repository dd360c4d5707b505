"""Integrating a latent out of a log density, a number at a time: by a sum, or on a grid."""

from collections.abc import Callable

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.priors.distributions.dependence import Owners
from keras_gabor.priors.distributions.latents import REACH, Latent
from keras_gabor.priors.distributions.nodes import Values
from keras_gabor.tfp import tf

# On a smooth peak, an even grid's error falls faster than any power of its step. These many points
# keep it near 1% even for a horseshoe, whose scale's posterior is wide and has a sharp edge.
NUM_POINTS = 32
DEPTH = 12.0  # A point whose log density is this far under the best has 1e-5 of its weight.
MIN_POINTS_ON_PEAK = 3  # With fewer, a much higher peak may lie between them.
MAX_ROUNDS = 5  # Each narrows a grid up to 15 times, which resolves the mean of a large layer.

# From values with a batch axis to arrays of terms with that axis.
type LogTerms = Callable[[Values], list[Tensor]]


def num_points(latent: Latent) -> int:
    return NUM_POINTS if latent.outcomes is None else len(latent.outcomes)


def batch_size(values: Values) -> int:
    return max((value.shape[0] for value in values.values()), default=1)


def repeated(values: Values, count: int) -> Values:
    """Return `count` copies of the batch, one after another."""
    return {
        name: tf.tile(value, [count] + [1] * (len(value.shape) - 1))
        for name, value in values.items()
    }


def total(log_terms: LogTerms, values: Values) -> Tensor:
    """Return the log density for each row of the batch."""
    rows = [tf.reshape(terms, (terms.shape[0], -1)) for terms in log_terms(values)]
    return tf.add_n([tf.reduce_sum(row, axis=1) for row in rows])


def _sum_by_owner(terms: Tensor, owner: np.ndarray, size: int) -> Tensor:
    """Return `(batch, size)`. A term of no number of the latent goes with the first."""
    terms, owner = tf.reshape(terms, (terms.shape[0], -1)), np.maximum(owner.ravel(), 0)
    if size == 1:
        return tf.reduce_sum(terms, axis=1, keepdims=True)
    if np.array_equal(owner, np.arange(size)):
        return terms
    return tf.transpose(tf.math.unsorted_segment_sum(tf.transpose(terms), owner, size))


def _grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    step = (high - low) / (NUM_POINTS - 1)
    return low + step * np.arange(NUM_POINTS, dtype="float32")[:, None, None], step


def _find_peaks(log_density: Callable[[Tensor], Tensor], shape: tuple[int, int]) -> list[Tensor]:
    """Return an interval about each number's posterior, by narrowing a grid again and again."""

    def narrow(low: Tensor, high: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points, step = _grid(low, high)
        logs = log_density(points)
        on_peak = logs >= tf.reduce_max(logs, axis=0) - DEPTH
        first = tf.reduce_min(tf.where(on_peak, points, np.inf), axis=0)
        last = tf.reduce_max(tf.where(on_peak, points, -np.inf), axis=0)
        counts = tf.reduce_sum(tf.cast(on_peak, "int32"), axis=0)
        is_coarse = tf.reduce_any(counts < MIN_POINTS_ON_PEAK)
        return tf.maximum(first - step, low), tf.minimum(last + step, high), is_coarse

    start = (tf.fill(shape, -REACH), tf.fill(shape, REACH), tf.constant(True))
    *ends, _ = tf.while_loop(
        lambda low, high, is_coarse: is_coarse, narrow, start, maximum_iterations=MAX_ROUNDS
    )
    return [tf.stop_gradient(end) for end in ends]


def integrated(log_terms: LogTerms, latent: Latent, owners: list[Owners]) -> LogTerms:
    """Return the terms without a separable latent, in the order of `dependence.without`."""

    def evaluate(given: Values, points: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Take `(points, batch, size)`. Return the log density there, and the other arrays."""
        count, batch = points.shape[:2]
        values = repeated(given, count)
        values[latent.name] = tf.reshape(points, (count * batch, *latent.shape))
        own, others = [], []
        for terms, owner in zip(log_terms(values), owners, strict=True):
            if latent.name in owner:
                own.append(_sum_by_owner(terms, owner[latent.name], latent.size))
            else:
                others.append(terms[:batch])
        logs = tf.reshape(tf.add_n(own), points.shape)
        # Overflow, or a value outside the support.
        return tf.where(tf.math.is_finite(logs), logs, -np.inf), others

    def result(given: Values) -> list[Tensor]:
        shape = (batch_size(given), latent.size)
        if latent.outcomes is None:
            points, step = _grid(*_find_peaks(lambda grid: evaluate(given, grid)[0], shape))
        else:
            points, step = tf.zeros(shape) + latent.outcomes.astype("float32")[:, None, None], 1.0
        logs, others = evaluate(given, points)
        return [tf.reduce_logsumexp(logs, axis=0) + tf.math.log(step), *others]

    return result
