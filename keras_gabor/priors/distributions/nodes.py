"""The nodes of a TFP joint distribution, and its log density as many small terms."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.distributions.sources import Distribution
from keras_gabor.tfp import tf, tfd

type Values = dict[str, Tensor]  # By the node's name.


class Nodes:
    """A named, sequential or coroutine joint distribution, read by its nodes' names.

    TFP has no public way to do that for all three, so its private methods are called here alone.

    Attributes:
        names: Each parent comes before its children.
        kernel: The name of the node that is the weights.
    """

    def __init__(self, joint: Distribution) -> None:
        self._joint = joint
        self.names: list[str] = list(joint._flat_resolve_names())
        self.kernel = "kernel" if "kernel" in self.names else self._last()

    def _last(self) -> str:
        model = self._joint.parameters.get("model")
        written = model if isinstance(model, Mapping) else getattr(model, "_fields", None)
        if written is None:
            return self.names[-1]
        # TFP reorders named nodes. They may be written in any order, so a parent is passed over.
        parents = {parent for _, given in self._joint.resolve_graph() for parent in given}
        return [name for name in written if name not in parents][-1]

    def by_name(self, structure: Any) -> dict[str, Any]:
        """Take a draw, or anything else with the joint's structure."""
        return dict(zip(self.names, self._joint._model_flatten(structure), strict=True))

    def kernel_of(self, draw: Any) -> Tensor:
        kernel = self.by_name(draw)[self.kernel]
        if not tf.is_tensor(kernel):
            raise ValueError(f"The node {self.kernel!r} must be one tensor, to be the weights.")
        return kernel

    def given(self, values: Values, seed: int = 0) -> tuple[dict[str, Distribution], Values]:
        """Return each node's distribution and value. A node that `values` lacks is drawn."""
        value = self._joint._model_unflatten([values.get(name) for name in self.names])
        distributions, drawn = self._joint.sample_distributions(value=value, seed=(0, seed))
        return self.by_name(distributions), self.by_name(drawn)


@dataclasses.dataclass(frozen=True)
class Terms:
    """An array of terms of the log density.

    Attributes:
        summed: Returns the array, summed over the given axes.
        cost: About how many numbers it computes for one value of the latents.
    """

    node: str
    summed: Callable[[Shape], Tensor]
    cost: int


def array_terms(node: str, array: Tensor) -> Terms:
    return Terms(node, functools.partial(tf.reduce_sum, array), math.prod(array.shape))


def innermost(distribution: Distribution) -> Distribution:
    """Look through the wrappers that only repeat a distribution or sum its log density."""
    while isinstance(distribution, tfd.Independent | tfd.Sample | tfd.BatchBroadcast):
        distribution = distribution.distribution
    return distribution


def _repeats_first(sample: Distribution, value: Tensor) -> Tensor:
    """Move a `Sample`'s own axes before its batch, where the inner distribution broadcasts."""
    axes = list(range(len(value.shape)))
    own = len(axes) - len(sample.event_shape)
    batch = own - len(sample.batch_shape)
    inner = len(axes) - len(sample.distribution.event_shape)
    return tf.transpose(value, axes[:batch] + axes[own:inner] + axes[batch:own] + axes[inner:])


def _summed_normal(normal: Distribution, value: Tensor, axes: Shape) -> Tensor:
    """Along axes that share a mean and a scale, the values count only by their two moments.

    Those do not depend on the latents, so a grid of scales then costs no pass over the kernel.
    """

    def constant_axes(parameter: Tensor) -> list[int]:
        sizes = [1] * (len(value.shape) - len(parameter.shape)) + list(parameter.shape)
        return [axis for axis in axes if sizes[axis] == 1]

    shared = constant_axes(normal.scale)
    count = math.prod(value.shape[axis] for axis in shared)
    if count == 1:
        return tf.reduce_sum(normal.log_prob(value), axes)
    if not set(shared) <= set(constant_axes(normal.loc)):  # As with `tf.zeros(shape)`.
        normal, value = tfd.Normal(0, normal.scale), value - normal.loc
    mean, variance = tf.nn.moments(value, shared, keepdims=True)
    scatter = variance / normal.scale / normal.scale  # The square of a small scale would underflow.
    return count * tf.reduce_sum(normal.log_prob(mean) - scatter / 2, axes)


def split_log_prob(node: str, distribution: Distribution, value: Tensor) -> Iterator[Terms]:
    """Yield arrays that sum to `distribution.log_prob(value)`, as finely split as they can be."""
    match distribution:
        case tfd.Independent() | tfd.BatchBroadcast():
            yield from split_log_prob(node, distribution.distribution, value)
        case tfd.Sample():
            value = _repeats_first(distribution, value)
            yield from split_log_prob(node, distribution.distribution, value)
        case tfd.MultivariateNormalDiag():
            normal = tfd.Normal(distribution.mean(), distribution.stddev())
            yield from split_log_prob(node, normal, value)
        case _ if type(distribution) is tfd.TransformedDistribution:
            bijector = distribution.bijector
            shape = value.shape[: len(value.shape) - bijector.inverse_min_event_ndims]
            log_jacobian = tf.cast(bijector.inverse_log_det_jacobian(value), value.dtype)
            yield array_terms(node, tf.broadcast_to(log_jacobian, shape))
            yield from split_log_prob(node, distribution.distribution, bijector.inverse(value))
        case _ if type(distribution) is tfd.Normal:
            summed = functools.partial(_summed_normal, distribution, value)
            yield Terms(node, summed, math.prod(distribution.batch_shape))
        case _:
            terms = array_terms(node, distribution.log_prob(value))
            yield dataclasses.replace(terms, cost=terms.cost * math.prod(distribution.event_shape))
