"""Where a TFP distribution has a density, and how a penalty stays finite everywhere else."""

import dataclasses

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, dtype_of, to_numpy
from keras_gabor.priors.distributions.nodes import innermost
from keras_gabor.priors.distributions.sources import Bijector, Distribution
from keras_gabor.tfp import tfd

FAR = 1e30  # Stands for infinity, which a bijector may turn into NaN.
NUM_DRAWS = 64  # Enough for a rough spread.
MARGIN = 1e-6  # How near a weight may come to a bound or a pole, in interquartile ranges.
ROUNDING = 5e-7  # A few roundings of float32.


def default_bijector(distribution: Distribution) -> Bijector | None:
    """Return TFP's map from all real values to the support, or None if it has none."""
    try:
        return distribution.experimental_default_event_space_bijector()
    except (NotImplementedError, TypeError):  # With a recent NumPy, TFP cannot make a simplex's.
        return None


def find_ends(distribution: Distribution, draws: np.ndarray) -> np.ndarray | None:
    """Return where the support of each number starts and ends, or None if it is no interval."""
    ends = ends_by_bijector(distribution)
    return _ends_by_trial(distribution, draws) if ends is None else ends


def ends_by_bijector(distribution: Distribution) -> np.ndarray | None:
    """Return the ends if TFP maps each number on to an interval of its own."""
    shape = (*distribution.batch_shape, *distribution.event_shape)
    if isinstance(distribution, tfd.Independent | tfd.Sample | tfd.BatchBroadcast):
        inner = distribution.distribution
        if (ends := ends_by_bijector(inner)) is None:
            return None
        # A `Sample` puts its own axes between the inner batch and event.
        is_sample = isinstance(distribution, tfd.Sample)
        first = len(inner.batch_shape) if is_sample else 0
        new_axes = range(1 + first, 1 + first + len(shape) - (ends.ndim - 1))
        return np.broadcast_to(np.expand_dims(ends, tuple(new_axes)), (2, *shape))
    bijector = default_bijector(distribution)
    if bijector is None or bijector.forward_min_event_ndims:
        return None
    far = [np.full(shape, end, dtype_of(distribution)) for end in (-FAR, FAR)]
    ends = np.sort([to_numpy(bijector.forward(end)) for end in far], axis=0)
    return np.where(np.abs(ends) > FAR / 1e10, np.copysign(np.inf, ends), ends)


def _ends_by_trial(distribution: Distribution, draws: np.ndarray) -> np.ndarray | None:
    """Look for a line or a half line: far along one, the density is small but not zero."""
    if (draws == np.round(draws)).all():
        return None
    reach = 100 * _spread(draws) + 0.5
    best = to_numpy(distribution.log_prob(draws)).max(axis=0)
    far = (to_numpy(distribution.log_prob(draws[0] + step)) for step in (-reach, reach))
    below, above = ((np.isfinite(logs) & (logs < best)).all() for logs in far)
    # A positive vector may be bound further, as a simplex is, and TFP's formulas do not check.
    is_positive_number = innermost(distribution).event_shape == () and (draws > 0).all()
    if not (above and (below or is_positive_number)):
        return None
    return np.stack([np.full_like(draws[0], end) for end in (-np.inf if below else 0, np.inf)])


def _spread(draws: np.ndarray) -> np.ndarray:
    return np.subtract(*np.quantile(draws, [0.75, 0.25], axis=0)).astype(draws.dtype)


@dataclasses.dataclass(frozen=True)
class Support:
    """The weights at which a penalty may read a density.

    Attributes:
        ends: Each weight's least and greatest value, or None if there is no bound.
        has_pole: Whether the density is infinite at zero, as the horseshoe's is.
    """

    ends: np.ndarray | None
    spread: np.ndarray
    has_pole: bool

    def inside(self, kernel: Tensor) -> Tensor:
        """Return the nearest kernel that has a finite density."""
        dtype = dtype_of(kernel)
        margin = MARGIN * self.spread
        if self.has_pole:
            least = ops.array(margin, dtype)
            kernel = ops.where(ops.abs(kernel) < least, least, kernel)
        if self.ends is None:
            return kernel
        low, high = np.clip(self.ends, -FAR, FAR)
        low = ops.array(low + margin + ROUNDING * np.abs(low), dtype)
        high = ops.array(high - margin - ROUNDING * np.abs(high), dtype)
        return ops.minimum(ops.maximum(kernel, low), high)

    def pull(self, kernel: Tensor, inside: Tensor) -> Tensor:
        """Return the penalty that brings weights back from beyond the ends."""
        if self.ends is None:
            return 0.0
        # No steeper than the prior itself, or an optimizer that suits the prior could diverge.
        excess = ops.abs(kernel - inside) / ops.array(self.spread, dtype_of(kernel))
        return ops.sum(excess + ops.square(excess) / 2)


def find_support(distribution: Distribution, draws: np.ndarray) -> Support:
    """Refuses a distribution whose support training would leave at once."""
    ends, spread = find_ends(distribution, draws), _spread(draws)
    if ends is None or not spread.all():
        raise ValueError(
            f"The support of a {type(distribution).__name__} is not an interval for each weight, "
            "so training would leave it at once, and it cannot be a penalty."
        )
    has_pole = np.isposinf(to_numpy(distribution.log_prob(np.zeros_like(draws[0])))).any()
    return Support(ends if np.isfinite(ends).any() else None, spread, bool(has_pole))
