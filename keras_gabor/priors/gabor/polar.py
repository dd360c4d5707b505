"""The Gabor prior's default density, in which a filter's shape and size are independent.

The shape is the filter over its norm. Its density on the sphere is a mixture of Bingham
distributions, `mean(exp(-concentration * off)) / Z`, where `off` is the share of the power that
lies off each Gabor plane. The size is the norm, and has a chi distribution.
"""

import functools
import math
from types import ModuleType

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor
from keras_gabor.priors.base import Random
from keras_gabor.priors.gabor.planes import Planes, choose
from keras_gabor.priors.tensors import constant

# Added to a filter's mean square, since a filter of zeros has no shape.
EPSILON = 1e-8
LEAST_FLOOR = 1e-18  # A gradient holds its inverse square, which must fit in float32.


def _squared_norms(kernel: Tensor) -> Tensor:
    return ops.sum(ops.square(ops.reshape(kernel, (-1, kernel.shape[-1]))), axis=0)


class PolarMixture:
    """The density of filters of one size. `log_peak` and `draw` are for a variance of 1."""

    def __init__(
        self, pairs: np.ndarray, channels: int, slack: float, variances: np.ndarray
    ) -> None:
        """`slack` is the typical share off the plane. `variances` has one for each filter."""
        self.channels, self.num_filters = channels, len(variances)
        _, num_pixels, _ = pairs.shape
        self.num_weights = num_pixels * channels
        self.num_inside = min(num_pixels, 2) * channels
        self.num_outside = self.num_weights - self.num_inside
        self.concentration = self.num_outside / (2 * slack)
        self._sharpness = max(self.concentration, 1.0)  # Any will do if nothing lies off the plane.
        self.planes = Planes(pairs, self._sharpness)
        self._floors = np.maximum(EPSILON * self.num_weights * variances, LEAST_FLOOR)
        self._half_precisions = 0.5 / variances

    @functools.cached_property
    def _off_shares(self) -> tuple[np.ndarray, np.ndarray]:
        """A grid of values of `off` for one component, and the log of each one's mass in Z.

        On the bare sphere `off` has a beta distribution. The grid is even in the logit, where
        the integrand is smooth and dies away at both ends, so a plain sum is accurate.
        """
        if not self.num_outside:  # One plane holds every filter of two pixels.
            return np.zeros(1), np.zeros(1)
        logits, step = np.linspace(-50, 30, 2**16, retstep=True)
        log_off, log_on = -np.logaddexp(0, -logits), -np.logaddexp(0, logits)
        a, b = self.num_outside / 2, self.num_inside / 2
        log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
        off = np.exp(log_off)
        log_masses = a * log_off + b * log_on - log_beta - self.concentration * off
        matters = log_masses > log_masses.max() - 40  # The rest is below float64's rounding.
        return off[matters], log_masses[matters] + math.log(step)

    @functools.cached_property
    def log_peak(self) -> float:
        """The log density of one filter where both parts of its energy are zero."""
        log_z = float(np.logaddexp.reduce(self._off_shares[1]))
        return -self.num_weights / 2 * math.log(2 * math.pi) - log_z

    def misfit(self, kernel: Tensor) -> Tensor:
        """Return the mean over the filters of a soft minimum of `off`, from 0 to 1.

        On a small stem the time goes to the number of operations, so constants are folded in
        NumPy and the kernel is not rescaled.
        """
        count, sharpness = self.num_filters, self._sharpness
        totals = _squared_norms(kernel) + constant(ops, self._floors, kernel)
        filters = ops.reshape(kernel, (-1, self.channels, count))
        logits = self.planes.powers(ops, filters) * ops.reciprocal(totals)
        # By hand: the library's logsumexp also guards infinities, at twice the operations.
        top = ops.stop_gradient(ops.max(logits, axis=0))
        soft_top = top + ops.log(ops.sum(ops.exp(logits - top), axis=0))
        worst = 1 + math.log(self.planes.count) / sharpness
        return ops.relu(worst - ops.sum(soft_top) * (1 / (sharpness * count)))

    def energy(self, kernel: Tensor) -> Tensor:
        shape = self.concentration * self.num_filters * self.misfit(kernel)
        size = ops.sum(_squared_norms(kernel) * constant(ops, self._half_precisions, kernel))
        return shape + size

    def draw(self, count: int, random: Random, xp: ModuleType) -> Tensor:
        """Return `(filters, channels, pixels)`."""

        def norms(filters: Tensor) -> Tensor:
            return xp.sqrt(xp.sum(xp.square(filters), axis=(1, 2), keepdims=True))

        shape = (count, self.channels, self.planes.num_pixels)
        noise = random.standard_normal(shape, dtype="float32")
        if not self.num_outside:
            return noise
        # The norm of white noise, and its directions in and off a plane, are all independent.
        bases = self.planes.choose(count, random, xp)
        inside = xp.matmul(xp.matmul(noise, xp.transpose(bases, (0, 2, 1))), bases)
        outside = noise - inside
        grid, log_masses = self._off_shares
        masses = np.exp(log_masses - log_masses.max())
        off = choose(grid[:, None, None], masses, count, random, xp)
        shapes = xp.sqrt(1 - off) * inside / norms(inside) + xp.sqrt(off) * outside / norms(outside)
        return norms(noise) * shapes
