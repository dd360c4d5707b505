"""A TFP distribution, repeated to fill one kernel. Importing this module loads TFP."""

import functools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, dtype_of, outside_trace
from keras_gabor.priors.distributions.joint import JointDensity
from keras_gabor.priors.distributions.nodes import Nodes
from keras_gabor.priors.distributions.sources import Distribution
from keras_gabor.priors.distributions.support import NUM_DRAWS, Support, find_support
from keras_gabor.seeds import sample_on_host
from keras_gabor.tfp import tf, tfd


class KernelDensity:
    """Make it outside any trace. What only a penalty needs is found on first use.

    Attributes:
        repeats: The kernel's leading axes, which the distribution does not cover.
        nodes: None unless the distribution is a joint one.
    """

    def __init__(self, distribution: Distribution, shape: Shape) -> None:
        self.distribution = distribution
        is_joint = isinstance(distribution, tfd.JointDistribution)
        self.nodes = Nodes(distribution) if is_joint else None
        if self.nodes is None:
            own = (*distribution.batch_shape, *distribution.event_shape)
        else:
            own = tuple(self.nodes.kernel_of(distribution.sample(seed=(0, 0))).shape)
        split = len(shape) - len(own)
        if shape[split:] != own:
            what = "The distribution" if self.nodes is None else f"The node {self.nodes.kernel!r}"
            raise ValueError(
                f"{what} has the shape {own}, so the weights' shape must end in that. "
                f"Received: shape={shape}"
            )
        self.repeats, self._shape = shape[:split], shape

    def sample(self, seed: Tensor) -> Tensor:
        # An `AutoBatched` joint advises a seed that would not repeat its draw.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Saw Tensor seed")
            draws = self.distribution.sample(self.repeats, seed=seed)
        if self.nodes is None:
            return draws
        kernel = self.nodes.kernel_of(draws)
        if tuple(kernel.shape) != self._shape:
            raise ValueError(
                f"Asked for {self.repeats} draws, the joint distribution gave weights of shape "
                f"{tuple(kernel.shape)}. Give its node {self.nodes.kernel!r} the whole shape "
                f"{self._shape}, or use one of TFP's `AutoBatched` classes."
            )
        return kernel

    @functools.cached_property
    def traced_sample(self) -> Callable[[Tensor], Tensor]:
        """`sample`, for many draws. Run op by op, a joint distribution takes 50 times as long."""
        return tf.function(functools.partial(self.sample), autograph=False)

    @functools.cached_property
    def _joint(self) -> JointDensity | None:
        if self.nodes is None:
            return None
        # A new thread has no graph. `outside_trace` would keep XLA's context, and stop all tapes.
        with ThreadPoolExecutor() as pool:
            return pool.submit(JointDensity, self.nodes, math.prod(self.repeats)).result()

    @property
    def _weights(self) -> Distribution:
        """A distribution with the weights' type and support."""
        return self.distribution if self._joint is None else self._joint.conditional

    @functools.cached_property
    def support(self) -> Support:
        sample = functools.partial(self._weights.sample, NUM_DRAWS)
        draws = sample_on_host(sample, np.random.default_rng(0))
        with outside_trace():
            return find_support(self._weights, draws)

    @functools.cached_property
    def log_peak(self) -> float | None:
        """The log density at the mode, or None if TFP knows no mode of finite density."""
        if self.nodes is not None:
            return None
        with outside_trace():
            try:
                peak = float(ops.sum(self.distribution.log_prob(self.distribution.mode())))
            except NotImplementedError:
                return None
        return peak * math.prod(self.repeats) if math.isfinite(peak) else None

    def log_prob(self, kernel: Tensor) -> Tensor:
        density = self.distribution if self._joint is None else self._joint
        values = density.log_prob(ops.cast(kernel, dtype_of(self._weights)))
        return ops.cast(ops.sum(values), dtype_of(kernel))

    def energy(self, kernel: Tensor) -> Tensor:
        inside = self.support.inside(kernel)
        energy = -self.log_prob(inside)
        if self.log_peak is not None:
            energy = ops.relu(self.log_peak + energy)
        return energy + self.support.pull(kernel, inside)
