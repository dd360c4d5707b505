"""The density of a joint distribution's kernel, with the latents taken out."""

import functools
import math

import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.distributions.choice import choose_integrated, choose_num_pairs
from keras_gabor.priors.distributions.dependence import (
    Owners,
    find_owners,
    is_separable,
    summed_owners,
    without,
)
from keras_gabor.priors.distributions.integration import LogTerms, integrated, num_points, total
from keras_gabor.priors.distributions.latents import Latent, find_latents, is_deterministic
from keras_gabor.priors.distributions.nodes import Nodes, Terms, Values, array_terms, split_log_prob
from keras_gabor.priors.distributions.optimization import averaged, optimized
from keras_gabor.priors.distributions.support import ends_by_bijector
from keras_gabor.tfp import tf


class JointDensity:
    """The log density of the kernel alone. Make it eagerly, with no graph or tape about it.

    Args:
        num_repeats: The kernel is this many draws of its node, each with latents of its own.

    Attributes:
        conditional: The node's distribution, given typical latents.
    """

    def __init__(self, nodes: Nodes, num_repeats: int) -> None:
        self._nodes, self._num_repeats = nodes, num_repeats
        self._latents, self._constants = find_latents(nodes)
        distributions, values = nodes.given(self._values(self._typical()))
        self.conditional, self._example = distributions[nodes.kernel], values[nodes.kernel]
        self._check_kernel()
        self._plan(self._drop_unrelated(find_owners(self._latents, self._probe)))

        # Traced apart from XLA: under it, `vectorized_map` would compile anew for each kernel.
        function = tf.function(functools.partial(self._log_prob_and_gradient), autograph=False)
        kernels = tf.TensorSpec((num_repeats, *self._example.shape), self._example.dtype)
        traced = function.get_concrete_function(kernels)
        self._compiled = tf.function(traced, autograph=False, jit_compile=True)
        try:
            self._compiled(tf.zeros(kernels.shape, kernels.dtype))
        except tf.errors.InvalidArgumentError:  # XLA cannot batch a branch, as in `validate_args`.
            self._compiled = traced

    def _typical(self, shift: float = 0.0) -> Values:
        return {
            latent.name: latent.typical if latent.is_discrete else latent.typical + shift
            for latent in self._latents
        }

    def _values(self, free: Values) -> Values:
        values = {latent.name: latent.value(free[latent.name]) for latent in self._latents}
        return {**self._constants, **values}

    def _check_kernel(self) -> None:
        name = self._nodes.kernel
        if is_deterministic(self.conditional):
            raise ValueError(
                f"The node {name!r} is deterministic, so it has no density. Draw it from its "
                "parents instead: `Normal(0, scale)`, and not `Deterministic(scale * noise)`."
            )
        other = self._nodes.given(self._values(self._typical(shift=1.0)))[0][name]
        if np.any(ends_by_bijector(self.conditional) != ends_by_bijector(other)):
            raise ValueError(
                f"The support of the node {name!r} moves with its latents, so its density has no "
                "gradient that training could follow. Give it a fixed support, as a Normal has."
            )

    def _terms(self, free: Values, kernel: Tensor) -> list[Terms]:
        name = self._nodes.kernel
        distributions, values = self._nodes.given({**self._values(free), name: kernel})
        terms = list(split_log_prob(name, distributions[name], kernel))
        for latent in self._latents:
            terms += split_log_prob(latent.name, distributions[latent.name], values[latent.name])
            terms.append(array_terms(latent.name, latent.log_jacobian(free[latent.name])))
        return terms

    def _probe(self, free: Values) -> list[np.ndarray]:
        return [np.asarray(each.summed(())) for each in self._terms(free, self._example)]

    def _drop_unrelated(self, owners: list[Owners]) -> list[Owners]:
        """Fix the latents that are no ancestors of the kernel, and return the others' owners."""
        terms = self._terms(self._typical(), self._example)
        related = {self._nodes.kernel}
        for name in reversed(self._nodes.names):
            for each, owner in zip(terms, owners, strict=True):
                if each.node == name and name in related:
                    related |= owner.keys()
        typical = self._values(self._typical())
        self._constants = {name: value for name, value in typical.items() if name not in related}
        self._latents = [latent for latent in self._latents if latent.name in related]
        return [owner for each, owner in zip(terms, owners, strict=True) if each.node in related]

    def _plan(self, owners: list[Owners]) -> None:
        terms = self._terms(self._typical(), self._example)
        work = self._num_repeats * sum(each.cost for each in terms)
        chosen = choose_integrated(self._latents, owners, math.prod(self._example.shape), work)
        self._integrated: list[Latent] = chosen
        self._optimized = [latent for latent in self._latents if latent not in chosen]
        left_owners = owners
        for latent in chosen:
            left_owners = without(latent, left_owners)
        self._is_coupled = len(self._optimized) > 1 or not all(
            is_separable(latent, left_owners) for latent in self._optimized
        )
        work *= math.prod(map(num_points, chosen))
        self._num_pairs = choose_num_pairs(self._optimized, work) if self._is_coupled else 1
        self._latents = [each.for_grid() if each in chosen else each for each in self._latents]
        self._axes: list[Shape] = []
        self._owners: list[Owners] = []
        for each, owner in zip(terms, owners, strict=True):
            axes, left = summed_owners(owner, chosen, len(each.summed(()).shape))
            self._axes.append(axes)
            self._owners.append(left)

    def _log_prob_and_gradient(self, kernels: Tensor) -> tuple[Tensor, Tensor]:
        name = self._nodes.kernel

        def of_one(values: Values) -> list[Tensor]:
            terms = self._terms(values, values.get(name, kernels[0]))
            pairs = zip(terms, self._axes, strict=True)
            return [tf.cast(each.summed(axes), "float32") for each, axes in pairs]

        log_terms: LogTerms = functools.partial(tf.vectorized_map, of_one)
        if self._optimized:
            log_terms = averaged(log_terms, self._optimized)
        owners = self._owners
        for latent in self._integrated:
            log_terms, owners = integrated(log_terms, latent, owners), without(latent, owners)
        if self._optimized:
            log_terms = optimized(log_terms, self._optimized, self._is_coupled, self._num_pairs)
        # A lone kernel stays out of the batch, so that what depends on it alone is computed once.
        is_lone = self._num_repeats == 1 and bool(self._latents)
        log_prob = tf.reduce_sum(total(log_terms, {} if is_lone else {name: kernels}))
        gradient = tf.gradients(log_prob, kernels, unconnected_gradients="zero")[0]
        # Weights of exactly zero may be a pole, where the scales underflow.
        return log_prob, tf.where(tf.math.is_finite(gradient), gradient, 0)

    def log_prob(self, kernel: Tensor) -> Tensor:
        """It has a first derivative, and no higher ones."""
        kernels = tf.reshape(kernel, (self._num_repeats, *self._example.shape))
        constant = tf.stop_gradient(kernels)
        log_prob, gradient = map(tf.stop_gradient, self._compiled(constant))
        return tf.cast(log_prob, kernel.dtype) + tf.reduce_sum(gradient * (kernels - constant))
