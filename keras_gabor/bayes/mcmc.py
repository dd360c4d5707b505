"""Hamiltonian Monte Carlo over a model's weights."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.bayes.joint import Problem
from keras_gabor.bayes.likelihoods import Gaussian
from keras_gabor.bayes.mixing import mixing_report
from keras_gabor.bayes.posterior import Posterior, check_size
from keras_gabor.checks import check_choice, check_count
from keras_gabor.inputs.batches import Data, as_tensors
from keras_gabor.inputs.examples import read_all
from keras_gabor.model.plans import Priors
from keras_gabor.priors.marginal import map_batch
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.tfp import tf, tfp

# The scales are re-estimated after these shares of the warm-up, from the draws since the last.
WINDOWS = (0.15, 0.3, 0.5, 0.8)
DIVERGENCE = 1000.0


class _Chains:
    """Several chains of one adaptive TFP kernel, which moves in units of `scale`."""

    def __init__(
        self,
        log_density: Any,
        method: str,
        max_steps: int,
        jit_compile: bool,
        random: np.random.Generator,
    ) -> None:
        # As a function of its own, the model is traced once for all chains and call sites.
        self._log_density = tf.function(functools.partial(log_density), autograph=False)
        self._method, self._max_steps, self._random = method, max_steps, random
        self._step = tf.function(self._one_step, autograph=False, jit_compile=jit_compile)
        self._step_size = tf.constant(0.01)

    def _kernel(self, scale: Tensor, num_adapted: Tensor, step_size: Tensor) -> Any:
        def target(state: Tensor) -> Tensor:
            return map_batch(self._log_density, [state * scale], 1)

        if self._method == "nuts":
            depth = max(self._max_steps.bit_length() - 1, 1)
            inner = tfp.mcmc.NoUTurnSampler(target, step_size, depth, DIVERGENCE)
        else:
            inner = tfp.mcmc.HamiltonianMonteCarlo(target, step_size, self._max_steps)
        return tfp.mcmc.DualAveragingStepSizeAdaptation(inner, num_adapted, target_accept_prob=0.8)

    def _one_step(self, state: Tensor, results: Any, settings: Any, seed: Tensor) -> Any:
        return self._kernel(*settings).one_step(state, results, seed=seed)

    def restart(self, position: np.ndarray, scale: np.ndarray, num_adapted: int) -> None:
        self._settings = (tf.constant(scale), tf.constant(num_adapted), self._step_size)
        self._state = tf.constant(position / scale)
        self._results = self._kernel(*self._settings).bootstrap_results(self._state)

    def advance(self) -> tuple[np.ndarray, int]:
        """Return each chain's next position, and how many of the paths diverged."""
        results = self._results
        if self._method == "hmc":  # A fixed length can resonate with the posterior's own period.
            length = tf.constant(
                self._random.integers(self._max_steps // 2, self._max_steps) + 1, "int32"
            )
            inner = results.inner_results
            accepted = inner.accepted_results._replace(num_leapfrog_steps=length)
            results = results._replace(inner_results=inner._replace(accepted_results=accepted))
        seed = tf.constant(self._random.integers(2**31, size=2, dtype="int32"))
        self._state, self._results = self._step(self._state, results, self._settings, seed)
        self._step_size, inner = self._results.new_step_size, self._results.inner_results
        nuts = self._method == "nuts"
        diverged = inner.has_divergence if nuts else ~(inner.log_accept_ratio > -DIVERGENCE)
        return (self._state * self._settings[0]).numpy(), int(np.sum(diverged))


def _run(
    chains: _Chains, position: np.ndarray, scale: np.ndarray, num_warmup: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield draws without end, the warm-up's included."""
    ends = [int(share * num_warmup) for share in WINDOWS]
    for begin, end in zip([0, *ends], ends, strict=False):
        chains.restart(position, scale, num_warmup)
        moments = tfp.experimental.stats.RunningVariance.from_shape(position.shape)
        for _ in range(begin, end):
            position, diverged = chains.advance()
            moments = moments.update(position)
            yield position, diverged
        if begin:  # The first window is spent finding the posterior.
            # Within chains, since they may sit in different modes; shrunk, since they are short.
            variance, trust = moments.variance().numpy().mean(axis=0), (end - begin) * len(position)
            ratio = np.log(variance / scale**2 + 1e-12)
            scale = scale * np.exp((ratio - ratio.mean()) * trust / (trust + 20) / 2)
    chains.restart(position, scale, num_warmup - ends[-1])
    while True:
        yield chains.advance()


def sample_posterior(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    priors: Priors = "gabor",
    likelihood: str | Gaussian | None = None,
    num_draws: int = 200,
    num_warmup: int = 200,
    num_chains: int = 4,
    method: str = "nuts",
    max_leapfrog_steps: int = 64,
    jit_compile: bool = False,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Posterior:
    """Sample the posterior by NUTS or HMC, on all of the data at each step.

    Each chain starts from its own draw of the prior. The warm-up adapts the step size and a scale
    for each weight. The result's `diagnostics` has R-hat, the effective sample size and the
    divergences, and a warning says so if the chains have not mixed.

    Args:
        num_draws: The draws kept from each chain.
        num_warmup: The draws discarded first.
        method: `"nuts"`, or `"hmc"`, whose paths have random lengths.
        max_leapfrog_steps: The most gradients that one draw may cost each chain.
        jit_compile: Whether to use XLA besides `tf.function`. On a CPU it speeds up Dense layers
            and slows convolutions.
    """
    check_choice("method", method, ["nuts", "hmc"])
    check_count("num_draws", num_draws, low=4)
    check_count("num_warmup", num_warmup, low=20)
    check_count("max_leapfrog_steps", max_leapfrog_steps, high=4096)
    data = Data(model, x, y)
    problem = Problem(model, data.first().x, priors, likelihood)
    weights = problem.weights
    check_size(check_count("num_chains", num_chains) * num_draws, weights)
    whole = read_all(data)
    inputs, targets = as_tensors(whole.x), tf.constant(problem.likelihood.targets(whole.y))

    def log_density(flat: Tensor) -> Tensor:
        values = weights.split(flat)
        return problem.log_prior(values) + weights.log_likelihood(values, inputs, targets)

    random = np.random.default_rng(make_generator(seed).integers(2**63))
    chains = _Chains(log_density, method, int(max_leapfrog_steps), jit_compile, random)
    starts = np.stack([weights.join(problem.draw(random)) for _ in range(num_chains)])
    total, divergences = num_warmup + num_draws, 0
    stream = itertools.islice(_run(chains, starts, problem.scale(), num_warmup), total)
    draws = np.empty((num_chains, num_draws, starts.shape[1]), "float32")
    for index, (position, diverged) in enumerate(
        progress(stream, total, "draw", verbose), -num_warmup
    ):
        if index >= 0:
            draws[:, index], divergences = position, divergences + diverged

    posterior = Posterior(weights, draws.reshape(-1, starts.shape[1]), {})
    outputs = posterior.parameters(whole[:50].x).reshape(num_chains, num_draws, -1)
    posterior.diagnostics.update(mixing_report(draws, outputs, divergences))
    if not posterior.diagnostics["mixed"]:
        warnings.warn(posterior.diagnostics["summary"], stacklevel=2)
    return posterior
