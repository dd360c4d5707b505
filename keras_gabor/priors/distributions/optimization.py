"""Optimizing latents out of a log density, where a grid cannot serve or would cost too much.

The mode alone is biased: it leaves no room for the latents' own uncertainty, so a variance that
they share comes out too small. Their posterior is instead taken as a few points, `mean ± stddev`,
which maximize a variational bound. For normal latents, that gives the exact gradient.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import linalg

from keras_gabor.backend import Tensor
from keras_gabor.priors.distributions.integration import LogTerms, batch_size, repeated, total
from keras_gabor.priors.distributions.latents import Latent
from keras_gabor.priors.distributions.nodes import Values
from keras_gabor.tfp import tf, tfp

NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2  # At a standard deviation of 1.
START_LOG_STDDEV = -2.0  # Between a whole layer's scale and one weight's.
GROWTH, SHRINKAGE = 1.2, 0.5  # Rprop's own (Riedmiller and Braun, 1993).
MAX_STEP = 2.0  # In a logarithm, a longer one may overflow.
# In standard deviations. Along a valley, a small gradient still means a long way to go.
# Float32 cannot reach much less on a large kernel, and then every run takes all its iterations.
RPROP_TOLERANCE, LBFGS_TOLERANCE = 0.02, 1e-4
MAX_ITERATIONS, MAX_RUNS = 100, 5  # They bound a step's time.
# Each Newton step cuts the means' gradient by this factor. Float32 allows about two of them.
NEWTON_REDUCTION, NUM_NEWTON_STEPS = 1e-3, 2
MAX_CONJUGATE_DIRECTIONS = 1000  # Only strongly correlated means need many.
LOSS_ROUNDING = 1.0  # In nats, for a sum over a large kernel in float32.

# Takes `(batch, 2 * size)`: the means, and then the logarithms of the standard deviations.
type LossAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]


def _units(position: Tensor) -> Tensor:
    """Return the lengths in which the loss has a curvature near 1."""
    _, log_stddev = tf.split(position, 2, axis=1)
    return tf.concat([tf.exp(log_stddev), tf.ones_like(log_stddev)], axis=1)


def _rprop(loss_and_gradient: LossAndGradient, start: Tensor) -> Tensor:
    """Follow the gradient's signs alone. From far off, its size would break a line search."""

    def is_moving(position: Tensor, step: Tensor, last_sign: Tensor) -> Tensor:
        return tf.reduce_any(step > RPROP_TOLERANCE * _units(position))

    def move(position: Tensor, step: Tensor, last_sign: Tensor) -> tuple[Tensor, ...]:
        trial = position - last_sign * step
        gradient = loss_and_gradient(trial)[1]
        # A step that overflows is not taken, and is tried again at half its length.
        is_taken = tf.math.is_finite(gradient)
        sign = tf.where(is_taken, tf.sign(gradient), last_sign)
        grows = is_taken & (sign * last_sign > 0)
        step = tf.minimum(step * tf.where(grows, GROWTH, SHRINKAGE), MAX_STEP)
        return tf.where(is_taken, trial, position), step, sign

    state = (start, tf.fill(start.shape, MAX_STEP), tf.zeros_like(start))
    return tf.while_loop(is_moving, move, state, maximum_iterations=MAX_ITERATIONS)[0]


def _rescaled(
    loss_and_gradient: LossAndGradient, position: Tensor, units: Tensor
) -> LossAndGradient:
    """Return the loss of a shift from `position`, measured in `units`."""

    def in_units(shift: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = loss_and_gradient(position + units * shift)
        return loss, units * gradient

    return in_units


def _lbfgs(loss_and_gradient: LossAndGradient, start: Tensor) -> Tensor:
    """Run it a few times. The first run moves the means alone, whose loss is near quadratic."""

    def run(position: Tensor, moves_all: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        is_free = tf.repeat([True, moves_all], start.shape[1] // 2)
        units = tf.where(is_free, _units(position), 0.0)
        found = tfp.optimizer.lbfgs_minimize(
            _rescaled(loss_and_gradient, position, units),
            tf.zeros_like(start),
            tolerance=LBFGS_TOLERANCE,
            max_iterations=MAX_ITERATIONS,
            # These never hold. In float32 the loss stops changing long before its gradient does.
            f_relative_tolerance=np.nan,
            f_absolute_tolerance=np.nan,
        )
        moved = tf.ensure_shape(position + units * found.position, start.shape)
        return moved, tf.constant(True), moves_all & tf.reduce_all(found.converged)

    state = (start, tf.constant(False), tf.constant(False))
    return tf.while_loop(
        lambda position, moves_all, is_done: ~is_done, run, state, maximum_iterations=MAX_RUNS
    )[0]


def _newton_step(loss_and_gradient: LossAndGradient, start: Tensor) -> Tensor:
    """Refine the means by conjugate gradients. Rounding in the loss does not stop them."""
    _, log_stddev = tf.split(start, 2, axis=1)
    # All means share one unit. Few points fit each one's own badly, if they are correlated.
    unit = tf.exp(tf.reduce_mean(log_stddev))
    units = tf.repeat([unit, 0.0], log_stddev.shape[1])
    in_units = _rescaled(loss_and_gradient, start, units)
    loss, gradient = in_units(tf.zeros_like(start))

    def is_far(shift: Tensor, residual: Tensor, direction: Tensor) -> Tensor:
        return tf.norm(residual) > NEWTON_REDUCTION * tf.norm(gradient)

    def move(shift: Tensor, residual: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        size = tf.reduce_max(tf.abs(direction))
        curved = size * (in_units(direction / size)[1] - gradient)  # The Hessian's product.
        squares = tf.reduce_sum(residual**2)
        length = squares / tf.reduce_sum(direction * curved)
        residual -= length * curved
        next_direction = residual + tf.reduce_sum(residual**2) / squares * direction
        return shift + length * direction, residual, next_direction

    state = (tf.zeros_like(start), -gradient, -gradient)
    shift = tf.while_loop(is_far, move, state, maximum_iterations=MAX_CONJUGATE_DIRECTIONS)[0]
    new_loss, new_gradient = in_units(shift)
    # A flat tail has a small gradient too, so the loss must not have risen.
    is_better = (tf.norm(new_gradient) < tf.norm(gradient)) & (new_loss < loss + LOSS_ROUNDING)
    return tf.where(is_better[:, None], start + units * shift, start)


def averaged(log_terms: LogTerms, latents: list[Latent]) -> LogTerms:
    """Return the terms' mean over these latents' points, which lie along their second axis.

    Take it before any integral over other latents, or one of the points may run off to infinity.
    """

    def result(given: Values) -> list[Tensor]:
        count = given[latents[0].name].shape[1]
        values = repeated(given, count)
        for latent in latents:
            points_first = tf.experimental.numpy.swapaxes(given[latent.name], 0, 1)
            values[latent.name] = tf.reshape(points_first, (-1, *latent.shape))
        return [
            tf.reduce_mean(tf.reshape(terms, (count, -1, *terms.shape[1:])), axis=0)
            for terms in log_terms(values)
        ]

    return result


def _signs(num_pairs: int, size: int) -> np.ndarray:
    """Return `(points, size)` signs, in mirrored pairs, whose columns are uncorrelated.

    With more columns than pairs they must repeat. Fixed flips let those errors cancel.
    """
    random = np.random.default_rng(0)
    flips = random.choice([-1, 1], size)
    # In order, all of one unit's latents would get one column, if the units are a power of 2.
    columns = random.permutation(size) % num_pairs
    half = flips * linalg.hadamard(num_pairs)[:, columns]
    return np.concatenate([half, -half]).astype("float32")


def optimized(
    log_terms: LogTerms, latents: list[Latent], is_coupled: bool, num_pairs: int
) -> LogTerms:
    """Return the log density without these latents, as one array.

    Args:
        log_terms: They are `averaged` over the latents.
        is_coupled: Whether a latent's numbers share terms. Rprop is slow along such valleys.
        num_pairs: Half of the number of points, and a power of 2.
    """
    sizes = [latent.size for latent in latents]
    has_spread = np.repeat([not latent.is_point for latent in latents], sizes).astype("float32")
    signs = _signs(num_pairs, sum(sizes)) * has_spread

    def bound(given: Values, position: Tensor) -> Tensor:
        mean, log_stddev = tf.split(position, 2, axis=1)
        points = mean[:, None] + tf.exp(log_stddev)[:, None] * signs
        values = dict(given)
        for latent, part in zip(latents, tf.split(points, sizes, axis=2), strict=True):
            values[latent.name] = tf.reshape(part, (*points.shape[:2], *latent.shape))
        entropy = tf.reduce_sum(has_spread * (log_stddev + NORMAL_ENTROPY), axis=1)
        return total(log_terms, values) + entropy

    def result(given: Values) -> list[Tensor]:
        @tf.function(autograph=False)  # Traced once, though a line search calls it in many places.
        def loss_and_gradient(position: Tensor) -> tuple[Tensor, Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(position)
                loss = -bound(given, position)
            return loss, tape.gradient(loss, position)

        means = np.concatenate([latent.typical.ravel() for latent in latents])
        start = np.concatenate([means, np.full_like(means, START_LOG_STDDEV)])
        position = _rprop(loss_and_gradient, tf.tile(start[None], (batch_size(given), 1)))
        if is_coupled:
            position = _lbfgs(loss_and_gradient, position)
            for _ in range(NUM_NEWTON_STEPS):
                position = _newton_step(loss_and_gradient, position)
        # At an optimum, a change in the position adds nothing to the kernel's gradient.
        return [bound(given, tf.stop_gradient(position))]

    return result
