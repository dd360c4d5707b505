"""Any TFP distribution, as a prior."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, override

import numpy as np

from keras_gabor.backend import Shape, Tensor, outside_trace, widen
from keras_gabor.priors.base import Prior, Random, as_prior, per_shape, register
from keras_gabor.priors.configs import settle
from keras_gabor.priors.distributions.configs import as_source
from keras_gabor.priors.distributions.sources import (
    Distribution,
    ShapeFunction,
    is_function,
    is_tfp_distribution,
    origin_of,
)
from keras_gabor.seeds import Seed, make_generator, sample_on_host

if TYPE_CHECKING:
    from keras_gabor.priors.distributions.density import KernelDensity

type PriorLike = Prior | Distribution | Callable[[Shape], Distribution]


@register
@dataclasses.dataclass(frozen=True)
class DistributionPrior(Prior):
    """Weights drawn from a TFP distribution, repeated over the kernel's leading axes.

    Whatever takes a prior also takes the distribution or the function itself, and wraps it in this.

    In a joint distribution, the node `"kernel"`, or else the last one, is the weights. `log_prob`
    integrates or optimizes the others out.

    The penalty is `-log_prob`, shifted to be 0 at the mode where TFP knows one. Training may carry
    a weight out of a bounded support. The penalty stays finite, and pulls the weight back.

    Args:
        source: A float32 `tfd.Distribution`, of one weight or of the kernel's trailing axes, or a
            function from the kernel's shape to one. It can be saved if it is made of TFP's own
            classes and numbers, if a prior of ours made it, or if it is a function that is
            registered with Keras.

    Raises:
        ValueError: If `source` is neither a distribution nor a function. One that does not fit a
            kernel's shape, or has no density that training can follow, is refused on first use.

    Example:
        >>> import tensorflow_probability as tfp
        >>> prior = kg.DistributionPrior(tfp.distributions.Logistic(0.0, 0.05))
        >>> prior.sample((8, 4), seed=0).shape
        (8, 4)
    """

    source: Distribution | Callable[[Shape], Distribution]

    def __post_init__(self) -> None:
        settle(self, source=as_source(self.source))

    @per_shape
    def _density(self, shape: Shape) -> "KernelDensity":
        from keras_gabor.priors.distributions.density import KernelDensity

        with outside_trace():
            is_made = isinstance(self.source, ShapeFunction)
            return KernelDensity(self.source(shape) if is_made else self.source, shape)

    def _origin(self, shape: Shape) -> Prior | None:
        """The prior of ours that made the distribution. It has the kernel's density already."""
        origin = origin_of(self._density(shape).distribution)
        return origin.prior if origin and origin.shape == tuple(shape) else None

    @override
    def sample(self, shape: Shape, *, seed: Seed = None) -> np.ndarray:
        return sample_on_host(self._density(shape).sample, make_generator(seed)).astype("float32")

    @override
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        if origin := self._origin(shape):
            return origin.draw(shape, random, xp)
        density = self._density(shape)
        if isinstance(random, np.random.Generator):
            return sample_on_host(density.traced_sample, random)
        return density.sample(random.next_seed())

    @override
    def log_prob(self, kernel: Tensor) -> Tensor:
        kernel = widen(kernel)
        shape = tuple(kernel.shape)
        return (self._origin(shape) or self._density(shape)).log_prob(kernel)

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        shape = tuple(kernel.shape)
        return (self._origin(shape) or self._density(shape)).energy(kernel)

    @override
    def log_peak(self, shape: Shape) -> float:
        if origin := self._origin(shape):
            return origin.log_peak(shape)
        density = self._density(shape)
        return 0.0 if density.log_peak is None else density.log_peak

    @override
    def marginal(self, shape: Shape) -> Distribution:
        from keras_gabor.tfp import tfd

        density = self._density(shape)
        if density.nodes is not None:
            return super().marginal(shape)
        whole = tfd.Independent(density.distribution, len(density.distribution.batch_shape))
        return tfd.Sample(whole, density.repeats)


def is_prior_like(value: object) -> bool:
    return isinstance(value, Prior) or is_tfp_distribution(value) or is_function(value)


def to_prior(value: PriorLike) -> Prior:
    """Return a prior, given anything like one or what `serialize_prior` wrote."""
    is_bare = is_prior_like(value) and not isinstance(value, Prior)
    return DistributionPrior(value) if is_bare else as_prior(value)
