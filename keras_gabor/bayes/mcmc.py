"""Hamiltonian Monte Carlo over a model's weights."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor
from keras_gabor.bayes.approximations import Draws, check_size
from keras_gabor.bayes.likelihoods import Choice
from keras_gabor.bayes.mixing import mixing_report
from keras_gabor.bayes.network import join
from keras_gabor.bayes.posterior import Posterior
from keras_gabor.bayes.problem import Problem, log_noise_prior
from keras_gabor.checks import check_choice, check_count, check_number
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import read_all
from keras_gabor.priors.marginal import map_batch
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.plan import Priors
from keras_gabor.tfp import tf, tfp

# TFP's `windowed_adaptive_nuts` does the same, but a short run of it takes three times as long.
# The scales are re-estimated after these shares of the warm-up, from the draws since the last.
WINDOWS = (0.15, 0.3, 0.5, 0.8)
DIVERGENCE = 1000.0  # Stan's limit on the change in energy along a path.
JITTER = 0.05  # How far from a model's own weights each chain starts, in the prior's spreads.
NUM_JUDGED_EXAMPLES = 50
MAX_JUDGED_OUTPUTS = 1000


class _Chains:
    """Several chains of one adaptive TFP kernel, which moves in units of `scale`."""

    def __init__(
        self,
        log_density: Callable[[Tensor], Tensor],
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

    def _kernel(
        self, scale: Tensor, num_adapted: Tensor, step_size: Tensor
    ) -> tfp.mcmc.TransitionKernel:
        def target(state: Tensor) -> Tensor:
            return map_batch(self._log_density, [state * scale], 1)

        if self._method == "nuts":
            depth = max(self._max_steps.bit_length() - 1, 1)
            inner = tfp.mcmc.NoUTurnSampler(target, step_size, depth, DIVERGENCE)
        else:
            inner = tfp.mcmc.HamiltonianMonteCarlo(target, step_size, self._max_steps)
        return tfp.mcmc.DualAveragingStepSizeAdaptation(inner, num_adapted, target_accept_prob=0.8)

    def _one_step(self, state: Tensor, results: tuple, settings: tuple, seed: Tensor) -> tuple:
        return self._kernel(*settings).one_step(state, results, seed=seed)

    def restart(self, position: np.ndarray, scale: np.ndarray, num_adapted: int) -> None:
        self._settings = (tf.constant(scale), tf.constant(num_adapted), self._step_size)
        self._state = tf.constant(position / scale)
        self._results = self._kernel(*self._settings).bootstrap_results(self._state)

    def advance(self) -> tuple[np.ndarray, int]:
        """Return each chain's next position, and how many of the paths diverged."""
        results = self._results
        if self._method == "hmc":  # A fixed length can resonate with the posterior's own period.
            length = self._random.integers(self._max_steps // 2, self._max_steps) + 1
            inner = results.inner_results
            accepted = inner.accepted_results._replace(num_leapfrog_steps=tf.cast(length, "int32"))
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
            variance = moments.variance().numpy().mean(axis=0)
            count = (end - begin) * len(position)
            ratio = np.log(variance / scale**2 + 1e-12)
            scale = scale * np.exp((ratio - ratio.mean()) * count / (count + 20) / 2)
    chains.restart(position, scale, num_warmup - ends[-1])
    while True:
        yield chains.advance()


class _Target:
    """The posterior's density, over a vector of the weights and the log of any learned noise."""

    def __init__(self, problem: Problem, data: Batch, temperature: float) -> None:
        self._problem, self._temperature = problem, temperature
        self._data = problem.read(data)
        network, size = problem.network, problem.network.batch_size
        batches = (data[start : start + size] for start in range(0, len(data), size))
        self._noise = network.residual_stddevs(batches)
        self._weight_scale = problem.scale()
        self.num_weights = len(self._weight_scale)
        self.scale = join([self._weight_scale, *map(np.ones_like, self._noise.values())])

    def log_noise(self, position: Tensor) -> dict[int, Tensor]:
        parts, start = {}, self.num_weights
        for index, stddev in self._noise.items():
            parts[index] = position[..., start : start + len(stddev)]
            start += len(stddev)
        return parts

    def log_density(self, position: Tensor) -> Tensor:
        problem, log_noise = self._problem, self.log_noise(position)
        values = problem.network.split(position[: self.num_weights], ops)
        log_prior = problem.log_prior(values)
        log_prior += sum(log_noise_prior(p.shape[0]).log_prob(p) for p in log_noise.values())
        weights = problem.network.with_inferred(values)
        log_likelihood = problem.log_likelihood(weights, log_noise, self._data)
        return log_prior + log_likelihood / self._temperature

    def start(self, random: np.random.Generator) -> np.ndarray:
        problem = self._problem
        if problem.improves_a_start:
            jitter = JITTER * self._weight_scale * random.standard_normal(self.num_weights)
            weights = [problem.network.flat + jitter]
        else:
            weights = [node.draw(random) for node in problem.nodes.values()]
        return join([*weights, *map(np.log, self._noise.values())])


def _some_outputs(draws: Draws, x: object) -> np.ndarray:
    """Return `(draws, values)` of the model's outputs, evenly thinned if there are many."""
    outputs = np.hstack([part.reshape(len(part), -1) for part in draws.outputs(x).parameters])
    return outputs[:, :: math.ceil(outputs.shape[1] / MAX_JUDGED_OUTPUTS)]


def sample_posterior(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    validation_split: float = 0.0,
    priors: Priors | None = None,
    likelihood: Choice = None,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    temperature: float | None = None,
    num_draws: int = 200,
    num_warmup: int = 200,
    num_chains: int = 4,
    method: str = "nuts",
    max_leapfrog_steps: int = 64,
    jit_compile: bool | None = None,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Posterior:
    """Sample the posterior by NUTS or HMC, on all of the data at each step.

    Each chain starts from its own draw of the prior or, for the hidden layers of a trained or
    initialized model, near the model's weights. The warm-up adapts the step size and a scale for
    each weight. A warning says so if the chains have not mixed.

    Args:
        model: A Keras model, which is not changed.
        x: Inputs, or a data set. They are held in memory.
        y: Their targets.
        validation_split: As in `fit`: the share of the rows, from the end, to leave out.
        priors: As in `fit_variational`, with the same default.
        likelihood: As in `fit_laplace`.
        sample_weight: As in `fit`. A weight of 2 counts an example twice.
        class_weight: As in `fit`.
        temperature: As in `fit_variational`, with the same default.
        num_draws: The draws kept from each chain.
        num_warmup: The draws discarded first.
        num_chains: How many chains to run.
        method: `"nuts"`, or `"hmc"`, whose paths have random lengths.
        max_leapfrog_steps: The most gradients that one draw may cost each chain.
        jit_compile: Whether to use XLA. By default, wherever `fit` would. On a CPU it speeds up
            Dense layers and slows convolutions.
        seed: For the chains.
        verbose: Whether to show progress. By default, only a slow call does.

    Returns:
        The posterior. Its `diagnostics` has R-hat, the effective sample size and the divergences.

    Raises:
        ValueError: If the targets do not fit the likelihood, or the data or the draws are too many.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> x, noise = np.linspace(-1, 1, 20)[:, None], kg.bayes.Gaussian(0.5)
        >>> quick = {"num_chains": 1, "method": "hmc", "max_leapfrog_steps": 4, "verbose": False}
        >>> len(kg.bayes.sample_posterior(model, x, 2 * x, likelihood=noise, seed=0, **quick))
        200
    """
    check_choice("method", method, ["nuts", "hmc"])
    check_count("num_draws", num_draws, low=4)
    check_count("num_warmup", num_warmup, low=20)
    check_count("max_leapfrog_steps", max_leapfrog_steps, high=4096)
    if temperature is not None:
        temperature = check_number("temperature", temperature, 0, above=True)
    data = Data(model, x, y, sample_weight, class_weight, may_use_up=True)
    data, _ = data.split(validation_split)
    problem = Problem(model, data.first(), priors, likelihood)
    network, temperature = problem.network, problem.temperature(temperature)
    check_size(check_count("num_chains", num_chains) * num_draws, network)
    whole = read_all(data)
    is_anchored = priors is None and problem.respect_training(len(whole))
    target = _Target(problem, whole, temperature)

    random = np.random.default_rng(make_generator(seed).integers(2**63))
    jit_compile = network.jit_compile if jit_compile is None else jit_compile
    chains = _Chains(target.log_density, method, int(max_leapfrog_steps), jit_compile, random)
    starts = np.stack([target.start(random) for _ in range(num_chains)])
    total, divergences = num_warmup + num_draws, 0
    stream = itertools.islice(_run(chains, starts, target.scale, num_warmup), total)
    draws = np.empty((num_chains, num_draws, starts.shape[1]), "float32")
    kept = itertools.islice(progress(stream, total, "draw", verbose), num_warmup, None)
    for index, (position, diverged) in enumerate(kept):
        draws[:, index] = position
        divergences += diverged

    pooled = draws.reshape(-1, starts.shape[1])
    variances = {i: np.exp(2 * part).mean(axis=0) for i, part in target.log_noise(pooled).items()}
    network.set_noise({index: np.sqrt(variance) for index, variance in variances.items()})
    approximation = Draws(network, pooled[:, : target.num_weights])
    outputs = _some_outputs(approximation, whole[:NUM_JUDGED_EXAMPLES].x)
    report = mixing_report(draws, outputs.reshape(num_chains, num_draws, -1), divergences)
    if not report["mixed"]:
        warnings.warn(report["summary"], stacklevel=2)
    return Posterior(approximation, {**report, "temperature": temperature, "anchored": is_anchored})
