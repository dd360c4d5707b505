"""Variational inference over a model's weights, on minibatches."""

import math
from typing import Any

import keras
import numpy as np

from keras_gabor.backend import Tensor, to_numpy
from keras_gabor.bayes.joint import Problem
from keras_gabor.bayes.likelihoods import Gaussian
from keras_gabor.bayes.posterior import Posterior, check_size
from keras_gabor.checks import check_choice, check_count, check_number
from keras_gabor.inputs.batches import Data, as_tensors
from keras_gabor.inputs.examples import read_all
from keras_gabor.model.plans import Priors
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.tfp import tf, tfd

RANKS = {"mean_field": 0, "low_rank": 8}
START_SPREAD = 0.03  # Of the prior's. A wider start drowns the first gradients in noise.
STEPS_PER_CALL = 20


class _Surrogate:
    """A Gaussian with covariance `D (I + F Fᵀ) D`, for a diagonal D and a thin, maybe empty, F."""

    def __init__(
        self, start: np.ndarray, scale: np.ndarray, rank: int, random: np.random.Generator
    ) -> None:
        self._start, self._scale = tf.constant(start), tf.constant(scale)
        self._constant = float(np.log(math.sqrt(2 * math.pi * math.e) * scale).sum())
        # The variables move in units of the prior's spread, so that one rate suits every layer.
        self.shift = keras.Variable(np.zeros_like(start))
        self.log_spread = keras.Variable(np.full_like(start, math.log(START_SPREAD)))
        factor = 0.1 * random.standard_normal((rank, len(start)), "float32") / len(start) ** 0.5
        self._factor = keras.Variable(factor)
        self.variables = [self.shift, self.log_spread, *[self._factor] * (rank > 0)]

    @property
    def factor(self) -> Tensor:
        # Slowed, since the noise in each of its rows adds to every weight's variance.
        return self._factor.value / math.sqrt(max(self._factor.shape[0], 1))

    def sample(self, seed: Tensor) -> Tensor:
        rank, size = self.factor.shape
        noise = tfd.Normal(0.0, 1.0).sample(size + rank, seed=seed)
        mixed = noise[:size]
        if rank:
            mixed += tf.matmul(noise[None, size:], self.factor)[0]
        return self._start + self._scale * (self.shift + tf.exp(self.log_spread.value) * mixed)

    def entropy(self) -> Tensor:
        rank = self.factor.shape[0]
        entropy = tf.reduce_sum(self.log_spread.value) + self._constant
        if rank:  # The determinant lemma: the cost is linear in the number of weights.
            gram = tf.eye(rank) + tf.matmul(self.factor, self.factor, transpose_b=True)
            entropy += tf.linalg.logdet(gram) / 2
        return entropy


def fit_variational(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    priors: Priors = "gabor",
    likelihood: str | Gaussian | None = None,
    family: str = "mean_field",
    num_steps: int = 3000,
    batch_size: int = 64,
    learning_rate: float = 0.02,
    temperature: float = 1.0,
    num_draws: int = 200,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Posterior:
    """Fit a Gaussian to the posterior, starting from the model's present weights.

    Each step lowers a batch's mean negative log likelihood plus `temperature / len(x)` times the
    KL divergence from the prior. The result's `diagnostics["loss"]` is that loss over time.

    Args:
        family: `"mean_field"` for independent weights, or `"low_rank"` to add eight directions
            along which they vary together.
        learning_rate: Adam's, in units of each layer's spread under the prior. It falls to zero
            over the second half of the steps.
        temperature: 1 targets the true posterior. Lower values weaken the KL term.
        num_draws: How many draws the result keeps.
    """
    rank = RANKS[check_choice("family", family, RANKS)]
    check_count("num_steps", num_steps)
    check_number("learning_rate", learning_rate, 0, above=True)
    data = Data(model, x, y)
    problem = Problem(model, data.first().x, priors, likelihood)
    weights = problem.weights
    check_size(check_count("num_draws", num_draws), weights)
    whole = read_all(data)
    inputs, count = as_tensors(whole.x), len(whole)
    targets = tf.constant(problem.likelihood.targets(whole.y))
    size = min(check_count("batch_size", batch_size), count)
    weight = check_number("temperature", temperature, 0) / count

    random = np.random.default_rng(make_generator(seed).integers(2**63))
    start = weights.join([to_numpy(variable) for variable in weights.variables.values()])
    surrogate = _Surrogate(start, problem.scale(), rank, random)
    falling = keras.optimizers.schedules.PolynomialDecay(2 * learning_rate, num_steps, 0.0)
    optimizer: Any = keras.optimizers.Adam(
        lambda: tf.minimum(falling(optimizer.iterations), learning_rate)
    )
    optimizer.build(surrogate.variables)

    def step(rows: Tensor, seed: Tensor) -> Tensor:
        batch = keras.tree.map_structure(lambda part: tf.gather(part, rows), (inputs, targets))
        with tf.GradientTape() as tape:
            values = weights.split(surrogate.sample(seed))
            divergence = -surrogate.entropy() - problem.log_prior(values)
            loss = weight * divergence - weights.log_likelihood(values, *batch) / size
        optimizer.apply(tape.gradient(loss, surrogate.variables))
        return loss

    def steps(rows: Tensor, seeds: Tensor) -> Tensor:
        body = tf.autograph.experimental.do_not_convert(lambda row: step(*row))
        losses = tf.map_fn(
            body,
            (rows, seeds),
            fn_output_signature=tf.float32,
            parallel_iterations=1,
        )
        return tf.reduce_mean(losses)

    signature = [tf.TensorSpec((None, size), "int64"), tf.TensorSpec((None, 2), "int32")]
    run = tf.function(steps, autograph=False).get_concrete_function(*signature)

    def seeds(count: int) -> Tensor:
        return tf.constant(random.integers(2**31, size=(count, 2), dtype="int32"))

    order, losses = np.empty(0, "int64"), []
    lengths = np.diff([*range(0, num_steps, STEPS_PER_CALL), num_steps])
    for number in progress(lengths, len(lengths), "round", verbose):
        while len(order) < number * size:
            order = np.append(order, random.permutation(count))
        rows, order = np.split(order, [number * size])
        losses.append(float(run(tf.constant(rows.reshape(number, size)), seeds(number))))
        if not math.isfinite(losses[-1]):
            raise ValueError(
                "The variational loss is not finite. Lower `learning_rate`, scale the inputs, or "
                "use priors whose support is unbounded."
            )
    draws = np.stack([surrogate.sample(key) for key in seeds(num_draws)])
    summary = f"A {family} fit of {num_steps} steps, with a final loss of {losses[-1]:.3f}."
    return Posterior(weights, draws, {"loss": losses, "summary": summary})
