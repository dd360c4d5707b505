"""A user's own TFP distribution, as a prior."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, dtype_of, outside_trace, to_numpy, widen
from keras_gabor.priors.base import Prior, register
from keras_gabor.priors.configs import as_distribution, settle


def sample_on_host(distribution: Any, shape: Shape, random: np.random.Generator) -> np.ndarray:
    seed = random.integers(2**31, size=2, dtype="int32")
    with outside_trace():
        return to_numpy(distribution.sample(shape, seed=ops.convert_to_tensor(seed)))


@register
@dataclasses.dataclass(frozen=True)
class DistributionPrior(Prior):
    """Weights drawn from a TFP distribution, repeated over the kernel's leading axes.

    It can be saved if `source` is one of TFP's own classes and all its parameters are numbers.
    It can be a penalty if `source` has a mode of finite density.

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

    def draw(self, shape: Shape, random: Any, xp: Any) -> Tensor:
        if xp is np:
            return sample_on_host(self.source, self._repeats(shape), random)
        return random.sample(self.source, self._repeats(shape))

    def log_prob(self, kernel: Tensor) -> Tensor:
        kernel = widen(kernel)
        self._repeats(tuple(kernel.shape))
        values = self.source.log_prob(ops.cast(kernel, dtype_of(self.source)))
        return ops.cast(ops.sum(values), dtype_of(kernel))

    def energy(self, kernel: Tensor) -> Tensor:
        return ops.relu(self.log_peak(tuple(kernel.shape)) - self.log_prob(kernel))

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
        return peak * float(np.prod(self._repeats(shape)))

    def marginal(self, shape: Shape) -> Any:
        from keras_gabor.tfp import tfd

        whole = tfd.Independent(self.source, len(self.source.batch_shape))
        return tfd.Sample(whole, self._repeats(shape))
