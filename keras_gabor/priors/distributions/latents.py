"""The latents of a joint distribution, each as a function of free numbers."""

import dataclasses
import math
from typing import ClassVar, override

import numpy as np

from keras_gabor.backend import Shape, Tensor, to_numpy
from keras_gabor.priors.distributions.nodes import Nodes, Values, innermost
from keras_gabor.priors.distributions.sources import Bijector, Distribution
from keras_gabor.priors.distributions.support import default_bijector, find_ends
from keras_gabor.tfp import tf, tfd, tfp

# A grid starts with the free numbers within this of zero. So a scale or a variance may lie from
# 1e-13 to 1e13, and its square is still a float32.
REACH = 30.0
EVEN_REACH = 16.0  # On the real line, a grid is even up to here, which is past any usual weight.
NUM_DRAWS = 9  # Their median is a typical value, however heavy the tails.


@dataclasses.dataclass(frozen=True, eq=False)
class Latent:
    """A node that is not the kernel.

    Attributes:
        typical: Free numbers that give it a usual value.
        bijector: From free numbers to values. None if the latent is discrete.
        outcomes: The values of a discrete latent. They are its free numbers too.
    """

    name: str
    dtype: tf.DType
    typical: np.ndarray
    bijector: Bijector | None = None
    outcomes: np.ndarray | None = None
    is_point: ClassVar[bool] = False  # Whether an optimizer gives it no spread.

    @property
    def shape(self) -> Shape:
        return self.typical.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_discrete(self) -> bool:
        return self.outcomes is not None

    def value(self, free: Tensor) -> Tensor:
        free = tf.cast(free, self.dtype)
        return free if self.bijector is None else self.bijector.forward(free)

    def log_jacobian(self, free: Tensor) -> Tensor:
        if self.bijector is None:
            return tf.zeros(self.shape)
        shape = self.shape[: len(self.shape) - self.bijector.forward_min_event_ndims]
        log_jacobian = self.bijector.forward_log_det_jacobian(tf.cast(free, self.dtype))
        return tf.broadcast_to(log_jacobian, shape)

    def for_grid(self) -> "Latent":
        """An even grid cannot reach far along the real line, so that is stretched."""
        if not isinstance(self.bijector, tfp.bijectors.Identity):
            return self
        scale = tfp.bijectors.Scale(tf.constant(EVEN_REACH, self.dtype))
        return dataclasses.replace(self, bijector=scale(tfp.bijectors.Sinh()))


class WishartLatent(Latent):
    """A matrix, taken at its mode under the measure that no change of basis alters.

    For a normal kernel's precision, that mode is the posterior mean, so the gradient is exact.
    """

    is_point = True
    # Not TFP's default, which cannot reach a diagonal under log(2).
    root = tfp.bijectors.FillScaleTriL(tfp.bijectors.Exp(), diag_shift=None)

    @override
    def log_jacobian(self, free: Tensor) -> Tensor:
        diagonal = tf.linalg.diag_part(self.root.forward(tf.cast(free, self.dtype)))
        return (diagonal.shape[-1] + 1) * tf.reduce_sum(tf.math.log(diagonal), axis=-1)


def _outcomes(distribution: Distribution) -> np.ndarray | None:
    match innermost(distribution):
        case tfd.Bernoulli():
            return np.arange(2)
        case tfd.Categorical() as categorical:
            return np.arange(categorical.logits_parameter().shape[-1])
        case tfd.Binomial() as binomial:
            return np.arange(np.max(binomial.total_count) + 1)
        case tfd.FiniteDiscrete() as finite:
            return to_numpy(finite.outcomes)
    return None


def _bijector(distributions: list[Distribution], draws: np.ndarray) -> Bijector | None:
    """Return a map on to the support. That of a scale is `exp`, where TFP's is often softplus."""
    bijectors = tfp.bijectors
    match innermost(distributions[0]):
        case tfd.Dirichlet():
            return bijectors.IteratedSigmoidCentered()  # TFP's default fails with a recent NumPy.
        case tfd.WishartTriL(input_output_cholesky=is_root):
            root = WishartLatent.root
            return root if is_root else bijectors.CholeskyOuterProduct()(root)
    first, second = (find_ends(distribution, draws) for distribution in distributions[:2])
    if first is None or second is None:
        return default_bijector(distributions[0])
    # An end that moves with a parent bounds nothing.
    low = np.where(first[0] == second[0], first[0], -np.inf).astype(draws.dtype)
    high = np.where(first[1] == second[1], first[1], np.inf).astype(draws.dtype)
    if np.isfinite(low).all() and np.isfinite(high).all():
        return bijectors.Sigmoid(low, high)
    if np.isfinite(low).all():
        return bijectors.Shift(low)(bijectors.Exp()) if low.any() else bijectors.Exp()
    if np.isfinite(high).all():
        return bijectors.Shift(high)(bijectors.Scale(-np.ones_like(high))(bijectors.Exp()))
    return bijectors.Identity()


def _latent(name: str, distributions: list[Distribution], values: list[Tensor]) -> Latent:
    first = distributions[0]
    if isinstance(first, tfd.JointDistribution):
        raise ValueError(
            f"The node {name!r} is itself a joint distribution, so this joint has no density over "
            "the weights that can be computed. Write its parts as nodes of the outer one."
        )
    draws = np.stack(values)
    if (outcomes := _outcomes(first)) is not None:
        return Latent(name, first.dtype, draws[0].astype("float32"), outcomes=outcomes)
    with np.errstate(invalid="ignore"):  # A vague prior's draws may be infinite.
        bijector = _bijector(distributions, draws)
    if bijector is None:
        raise ValueError(
            f"The latent {name!r}, a {type(innermost(first)).__name__}, cannot be integrated out. "
            "A latent must be Bernoulli, Categorical, Binomial or FiniteDiscrete, or continuous "
            "with a default bijector."
        )
    typical = np.median(np.nan_to_num(to_numpy(bijector.inverse(draws))), axis=0)
    if not isinstance(bijector, tfp.bijectors.Identity):
        typical = np.clip(typical, -REACH / 2, REACH / 2)
    is_matrix = isinstance(innermost(first), tfd.WishartTriL) and first.event_shape[-1] > 1
    kind = WishartLatent if is_matrix else Latent
    return kind(name, first.dtype, np.asarray(typical, "float32"), bijector)


def is_deterministic(distribution: Distribution) -> bool:
    return isinstance(innermost(distribution), tfd.Deterministic | tfd.VectorDeterministic)


def find_latents(nodes: Nodes) -> tuple[list[Latent], Values]:
    """Return the random nodes before the kernel, and a value for each node after it.

    A later node integrates to 1. A deterministic one is left to follow from its parents.
    """
    distributions, values = zip(*(nodes.given({}, seed) for seed in range(NUM_DRAWS)), strict=True)
    end = nodes.names.index(nodes.kernel)
    latents = [
        _latent(name, [each[name] for each in distributions], [each[name] for each in values])
        for name in nodes.names[:end]
        if not is_deterministic(distributions[0][name])
    ]
    return latents, {name: values[0][name] for name in nodes.names[end + 1 :]}
