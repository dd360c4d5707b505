"""A user's own TFP distribution, as a prior."""

import dataclasses
import functools
from typing import Any, override

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, dtype_of, outside_trace, to_numpy, widen
from keras_gabor.priors.base import Prior, register
from keras_gabor.priors.configs import as_distribution, settle

NUM_DRAWS = 64  # Enough for a rough spread.
FAR = 1e30  # Stands for infinity, which a bijector may turn into NaN.


def sample_on_host(distribution: Any, shape: Shape, random: np.random.Generator) -> np.ndarray:
    seed = random.integers(2**31, size=2, dtype="int32")
    with outside_trace():
        return to_numpy(distribution.sample(shape, seed=ops.convert_to_tensor(seed)))


def _ends(distribution: Any, example: np.ndarray) -> np.ndarray | None:
    """Return where the support of each weight starts and ends, if it is an interval."""
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except (NotImplementedError, TypeError):  # With a recent NumPy, TFP cannot make a simplex's.
        return None
    if bijector is None or bijector.forward_min_event_ndims:
        return None
    ends = [to_numpy(bijector.forward(np.full_like(example, far))) for far in (-FAR, FAR)]
    return np.clip(np.sort(ends, axis=0), -FAR, FAR)


@register
@dataclasses.dataclass(frozen=True)
class DistributionPrior(Prior):
    """Weights drawn from a TFP distribution, repeated over the kernel's leading axes.

    It can be saved if `source` is made of TFP's own distributions and bijectors. It can be a
    penalty if `source` has a mode of finite density. Training may carry a weight out of a bounded
    support, where `log_prob` is not finite. The penalty stays finite, and pulls the weight back.

    Args:
        source: A float32 `tfd.Distribution`, of one weight or of the kernel's trailing axes.

    Example:
        >>> import tensorflow_probability as tfp
        >>> prior = kg.DistributionPrior(tfp.distributions.Logistic(0.0, 0.05))
        >>> prior.sample((8, 4), seed=0).shape
        (8, 4)
    """

    source: Any

    def __post_init__(self) -> None:
        settle(self, source=as_distribution(self.source))

    def _repeats(self, shape: Shape) -> Shape:
        own = (*self.source.batch_shape, *self.source.event_shape)
        split = len(shape) - len(own)
        if tuple(shape[split:]) != own:
            raise ValueError(
                f"The distribution has the shape {own}, so the weights' shape must end in that. "
                f"Received: shape={tuple(shape)}"
            )
        return tuple(shape[:split])

    @override
    def draw(self, shape: Shape, random: Any, xp: Any) -> Tensor:
        if xp is np:
            return sample_on_host(self.source, self._repeats(shape), random)
        return random.sample(self.source, self._repeats(shape))

    @override
    def log_prob(self, kernel: Tensor) -> Tensor:
        kernel = widen(kernel)
        self._repeats(tuple(kernel.shape))
        values = self.source.log_prob(ops.cast(kernel, dtype_of(self.source)))
        return ops.cast(ops.sum(values), dtype_of(kernel))

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        peak = self.log_peak(tuple(kernel.shape))
        if self._support is None:
            return ops.relu(peak - self.log_prob(kernel))
        low, high, spread = (ops.array(part, dtype_of(kernel)) for part in self._support)
        inside = ops.minimum(ops.maximum(kernel, low), high)
        # No steeper than the prior itself, or an optimizer that suits the prior could diverge.
        excess = ops.abs(kernel - inside) / spread
        return ops.relu(peak - self.log_prob(inside)) + ops.sum(excess + ops.square(excess) / 2)

    @functools.cached_property
    def _support(self) -> tuple[np.ndarray, ...] | None:
        """Each weight's least and greatest value and its spread, or None if there is no bound."""
        draws = sample_on_host(self.source, (NUM_DRAWS,), np.random.default_rng(0))
        spread = np.subtract(*np.quantile(draws, [0.75, 0.25], axis=0))
        with outside_trace():
            ends = _ends(self.source, draws[0])
            if ends is None or not spread.all():
                # Seen from a draw, the whole space has a density and a simplex or a lattice not.
                probes = [draws[0] + side * (100 * spread + 0.5) for side in (-1, 1)]
                if np.isfinite([to_numpy(self.source.log_prob(probe)) for probe in probes]).all():
                    return None
                raise ValueError(
                    f"The support of a {type(self.source).__name__} is not an interval for each "
                    "weight, so training would leave it at once, and it cannot be a penalty."
                )
        if (np.abs(ends) > FAR / 1e10).all():
            return None
        # At the very end, a density may be zero. The second term is a few roundings of float32.
        margins = 1e-6 * spread + 5e-7 * np.abs(ends)
        return ends[0] + margins[0], ends[1] - margins[1], spread

    @override
    def log_peak(self, shape: Shape) -> float:
        with outside_trace():
            try:
                peak = float(ops.sum(self.source.log_prob(self.source.mode())))
            except NotImplementedError:
                peak = np.nan
        if not np.isfinite(peak):
            raise ValueError(
                f"A {type(self.source).__name__} has no mode of finite density, so it cannot be "
                "a penalty. It can still initialize a layer, or be a prior in `keras_gabor.bayes`."
            )
        _ = self._support  # Refuses the other sort that cannot be a penalty.
        return peak * float(np.prod(self._repeats(shape)))

    @override
    def marginal(self, shape: Shape) -> Any:
        from keras_gabor.tfp import tfd

        whole = tfd.Independent(self.source, len(self.source.batch_shape))
        return tfd.Sample(whole, self._repeats(shape))
