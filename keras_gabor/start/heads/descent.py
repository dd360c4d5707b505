"""Fitting a head by its model's own loss, with L-BFGS steps that stop at the best held-out loss."""

from collections.abc import Callable

import numpy as np
import scipy

from keras_gabor.start.heads.loss import Evaluation, HeadLoss
from keras_gabor.start.solvers.ridge import Solution
from keras_gabor.start.solvers.rows import NoSignal

NUM_EVALUATIONS = 40  # For the bias, and again for the kernel. Whitened, a head needs few.
FIRST_BIAS = 0.1  # A ReLU has no gradient at 0.
MIN_RIDGE = 0.003  # As a share of the mean eigenvalue. Quieter directions are mostly rounding.
MIN_SLOPE = 0.02  # As a share of the drawn head's. Below it a unit is saturated, and barely learns.
MAX_SATURATED_SHARE = 0.25  # Some units may rightly be so, such as an image's black corners.
MIN_PROGRESS = 1e-4  # As a share of the loss, or of the gain so far. Less ends the descent.
MAX_DISTANCE = 1e9  # Nearly the longest step that L-BFGS takes.

type Function = Callable[[np.ndarray], tuple[float, np.ndarray]]


def _iterates(function: Function, start: np.ndarray) -> list[np.ndarray]:
    """Return the start, and the point after each step of L-BFGS."""
    first, first_gradient = function(start)
    if not np.isfinite(first):
        raise NoSignal("Its loss is not finite.")
    unit = abs(first) or 1.0
    points, values = [start], [first / unit]

    def finite(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(flat.reshape(start.shape))
        if np.isfinite(value) and np.isfinite(gradient).all():
            return value / unit, gradient.ravel() / unit
        return first / unit + 1, np.zeros_like(flat)  # The line search then steps back.

    def keep(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        points.append(intermediate_result.x.reshape(start.shape).copy())
        values.append(intermediate_result.fun)
        # Outliers may keep the loss large, and a first guess that is far off makes the gain so.
        if values[-2] - values[-1] < MIN_PROGRESS * min(abs(values[-1]), values[0] - values[-1]):
            raise StopIteration

    result = scipy.optimize.minimize(
        finite,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        callback=keep,
        options={"maxfun": NUM_EVALUATIONS, "gtol": 0, "ftol": 0},
    )
    still_falls = np.linalg.norm(result.jac) * unit > np.linalg.norm(first_gradient) / 2
    if still_falls and np.linalg.norm(points[-1] - start) > MAX_DISTANCE:
        raise NoSignal("Its loss falls without end, as a critic's does.")
    return points


class _Whitening:
    """Coordinates in which the first step is the ridge regression of the loss's gradient."""

    def __init__(self, centred: np.ndarray, num_rows: int) -> None:
        variance = np.mean(centred**2, axis=0)
        if not variance.any():
            raise NoSignal("The head's input features are the same for every example.")
        self._scale = 1 / np.sqrt(variance + variance.mean())[:, None]
        _, values, self._axes = np.linalg.svd(centred * self._scale.T, full_matrices=False)
        eigenvalues = values**2 / len(centred)
        ridge = eigenvalues.sum() * (1 / num_rows + MIN_RIDGE / len(variance))
        self._floor = ridge**-0.5
        self._gains = (eigenvalues + ridge)[:, None] ** -0.5 - self._floor

    def _whiten(self, matrix: np.ndarray) -> np.ndarray:
        return self._floor * matrix + self._axes.T @ (self._gains * (self._axes @ matrix))

    def kernel(self, coordinates: np.ndarray) -> np.ndarray:
        return self._scale * self._whiten(coordinates.astype("float32"))

    def gradient(self, of_kernel: np.ndarray) -> np.ndarray:
        return self._whiten(self._scale * of_kernel)


def descend(loss: HeadLoss, kernel: np.ndarray, bias: np.ndarray, is_bias_free: bool) -> Solution:
    """Find the best constant, and then the kernel that does best on the held-out examples.

    Args:
        kernel, bias: The head as it was drawn.
    """
    mean, zeros = loss.patches.mean(axis=0), np.zeros_like(kernel)
    drawn_slopes = loss.held_out(kernel, bias).slopes

    def is_saturated(found: Evaluation) -> np.ndarray:
        return found.slopes < MIN_SLOPE * drawn_slopes

    def of_bias(bias: np.ndarray) -> tuple[float, np.ndarray]:
        found = loss.training(zeros, bias)
        return found.value, found.bias_gradient

    constant = _iterates(of_bias, bias + FIRST_BIAS)[-1] if is_bias_free else bias
    to_beat = loss.held_out(zeros, constant)
    if is_bias_free:
        constant = np.where(is_saturated(to_beat), bias + FIRST_BIAS, constant)

    centre = mean * is_bias_free
    whitening = _Whitening(loss.patches - centre, loss.num_rows)

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kernel = whitening.kernel(point[:-1])
        return kernel, constant + point[-1] - centre @ kernel

    def of_both(point: np.ndarray) -> tuple[float, np.ndarray]:
        found = loss.training(*unpack(point))
        of_kernel = found.kernel_gradient - np.outer(centre, found.bias_gradient)
        parts = [whitening.gradient(of_kernel), found.bias_gradient * is_bias_free]
        return found.value, np.vstack(parts)

    points = _iterates(of_both, np.zeros((len(kernel) + 1, len(bias))))
    found = [loss.held_out(*unpack(point)) for point in points]
    # Saturated units may have the least loss, as under an absolute error, but could not train on.
    is_stuck = [is_saturated(each).mean() > MAX_SATURATED_SHARE for each in found]
    values = np.array([each.value for each in found])
    values[np.isnan(values) | is_stuck] = np.inf
    best = values.argmin()
    kernel, bias = unpack(points[best])
    beats_constant = bool(best > 0 and values[best] < to_beat.value)
    return Solution(kernel, mean, bias + mean @ kernel, constant, beats_constant)
