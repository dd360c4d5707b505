"""Variational inference over a model's weights, on minibatches."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, to_numpy
from keras_gabor.bayes.approximations import DiagonalPlusLowRank
from keras_gabor.bayes.likelihoods import Choice
from keras_gabor.bayes.posterior import Posterior
from keras_gabor.bayes.problem import Problem, Tensors
from keras_gabor.checks import check_choice, check_count, check_number
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.replay import Replay
from keras_gabor.progress import progress
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.plan import Priors
from keras_gabor.tfp import tf, tfd, tfp

RANKS = {"mean_field": 0, "low_rank": 8}
START_SPREAD = 0.03  # Of the prior's. A wider start drowns the first gradients in noise.
STEPS_PER_REPORT = 20
NUM_NOISE_BATCHES = 8  # Their residuals give a learned noise its start.


class _Surrogate:
    """The variables of a TFP normal. Their unit is the prior's spread, so one rate suits all."""

    def __init__(self, size: int, rank: int, random: np.random.Generator) -> None:
        self._rank = rank
        self.shift = keras.Variable(np.zeros(size, "float32"))
        self._log_spread = keras.Variable(np.full(size, math.log(START_SPREAD), "float32"))
        # Small, but not zero, where it would have no gradient.
        factor = 0.1 * random.standard_normal((size, rank), "float32") / size**0.5
        self._factor = keras.Variable(factor)
        self.variables = [self.shift, self._log_spread, *([self._factor] if rank else [])]

    @property
    def spread(self) -> Tensor:
        return tf.exp(self._log_spread.value)

    @property
    def directions(self) -> Tensor:
        # Slowed, since the noise in each of its columns adds to every weight's variance.
        return self.spread[:, None] * self._factor.value / math.sqrt(max(self._rank, 1))

    def draw_and_entropy(self, seed: Tensor) -> tuple[Tensor, Tensor]:
        mean = tf.convert_to_tensor(self.shift.value)
        if not self._rank:
            normal = tfd.Normal(mean, self.spread)
            return normal.sample(seed=seed), tf.reduce_sum(normal.entropy())
        normal = tfd.MultivariateNormalDiagPlusLowRankCovariance(
            mean, self.spread**2, self.directions
        )
        # It has no `entropy`, but that of any normal follows from its density at its mean.
        return normal.sample(seed=seed), mean.shape[0] / 2 - normal.log_prob(mean)


class _Trainer:
    """Lowers the variational loss, a batch at a time.

    Args:
        noise: Where each learned noise starts.
        kl_weight: The weight of the KL divergence beside a batch's mean loss.
    """

    def __init__(
        self,
        problem: Problem,
        rank: int,
        noise: dict[int, np.ndarray],
        kl_weight: float,
        optimizer: keras.Optimizer,
        random: np.random.Generator,
    ) -> None:
        self._problem, self._kl_weight = problem, kl_weight
        self._optimizer, self._random = optimizer, random
        self._start, self._scale = problem.network.flat, problem.scale()
        self._surrogate = _Surrogate(len(self._start), rank, random)
        self._log_noise = {i: keras.Variable(np.log(d), dtype="float32") for i, d in noise.items()}
        self._variables = [*self._surrogate.variables, *self._log_noise.values()]
        optimizer.build(self._variables)
        model = problem.network.model
        self._seed_states = [v for v in model.variables if v.name == "seed_generator_state"]
        # As a partial, or TensorFlow would warn of retracing on each new fit.
        step, use_xla = functools.partial(self._step), problem.network.jit_compile or None
        self._run = tf.function(step, autograph=False, reduce_retracing=True, jit_compile=use_xla)

    def _step(self, batch: Tensors, seed: Tensor) -> Tensor:
        problem = self._problem
        seed, *others = tfp.random.split_seed(seed, 1 + len(self._seed_states))
        # Dropout and augmentation act, as in `fit`. Without them, these steps would overfit.
        seeds = [tf.cast(s, v.dtype) for v, s in zip(self._seed_states, others, strict=True)]
        size = tf.cast(tf.shape(keras.tree.flatten(batch[0])[0])[0], tf.float32)
        with tf.GradientTape() as tape:
            shift, entropy = self._surrogate.draw_and_entropy(seed)
            values = problem.network.split(self._start + self._scale * shift, ops)
            divergence = -entropy - np.log(self._scale).sum() - problem.log_prior(values)
            weights = problem.network.with_inferred(values).updated(self._seed_states, seeds)
            log_noise = {index: part.value for index, part in self._log_noise.items()}
            log_likelihood = problem.log_likelihood(weights, log_noise, batch, noise=bool(seeds))
            loss = self._kl_weight * divergence - log_likelihood / size
        self._optimizer.apply(tape.gradient(loss, self._variables))
        return loss

    def train(self, batches: Iterable[Batch]) -> float:
        """Take a step on each batch, and return the mean loss."""
        losses = []
        for batch in batches:
            seed = tf.constant(self._random.integers(2**31, size=2, dtype="int32"))
            losses.append(self._run(self._problem.read(batch), seed))
        loss = float(np.mean(losses))
        if not math.isfinite(loss):
            raise ValueError(
                "The variational loss is not finite. Lower `learning_rate`, scale the inputs, or "
                "use priors whose support is unbounded."
            )
        return loss

    def approximation(self, num_draws: int) -> DiagonalPlusLowRank:
        network, surrogate, scale = self._problem.network, self._surrogate, self._scale
        network.assign(self._start + scale * to_numpy(surrogate.shift))
        network.set_noise({i: np.exp(to_numpy(part)) for i, part in self._log_noise.items()})
        stddev, directions = to_numpy(surrogate.spread), to_numpy(surrogate.directions).T
        seed = int(self._random.integers(2**32))
        return DiagonalPlusLowRank(network, num_draws, seed, scale * stddev, scale * directions)


def _adam(learning_rate: float, num_steps: int) -> keras.Optimizer:
    """Its rate holds for half of the steps, and then falls to zero."""
    falling = keras.optimizers.schedules.PolynomialDecay(2 * learning_rate, num_steps, 0.0)
    optimizer: keras.Optimizer = keras.optimizers.Adam(
        lambda: tf.minimum(falling(optimizer.iterations), learning_rate)
    )
    return optimizer


def fit_variational(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    validation_split: float = 0.0,
    priors: Priors | None = None,
    likelihood: Choice = None,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    family: str = "mean_field",
    num_steps: int = 1500,
    batch_size: int = 64,
    learning_rate: float = 0.02,
    temperature: float | None = None,
    num_draws: int = 16,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Posterior:
    """Fit a Gaussian to the posterior, starting from the model's present weights.

    Each step lowers a batch's mean negative log likelihood plus `temperature / len(x)` times the
    KL divergence from the prior. It uses XLA wherever `fit` would.

    Args:
        model: A Keras model, which is not changed.
        x: Inputs, or a data set, in any form that `fit` takes.
        y: Their targets.
        validation_split: As in `fit`: the share of the rows, from the end, to leave out.
        priors: As in `fit_laplace`. A mapping also chooses the layers; otherwise all are inferred.
            The default is widened to the size of any trained weights. If the data or the steps
            are too few to learn them again, it is centred on those weights.
        likelihood: As in `fit_laplace`.
        sample_weight: As in `fit`. A weight of 2 counts an example twice.
        class_weight: As in `fit`.
        family: `"mean_field"` for independent weights, or `"low_rank"` to add eight directions
            along which they vary together.
        num_steps: How many batches to train on.
        batch_size: The most examples in a step. A data set's smaller batches stay as they are.
        learning_rate: Adam's, in units of each layer's spread under the prior. It falls to zero
            over the second half of the steps.
        temperature: 1 targets the true posterior, and 0.1 counts each example ten times. The
            default is 0.1, but 1 for a fresh model or for the last layer of a regression.
        num_draws: How many draws a prediction averages. Each costs a forward pass.
        seed: For the batches and the draws.
        verbose: Whether to show progress. By default, only a slow call does.

    Returns:
        The posterior. Its `diagnostics["loss"]` is the loss over time.

    Raises:
        ValueError: If the targets do not fit the likelihood, the data has no end, or the loss
            does not stay finite.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
        >>> x, y = np.eye(3), np.arange(3)
        >>> kg.bayes.fit_variational(model, x, y, num_steps=20, verbose=False).predict(x).shape
        (3, 3)
    """
    rank = RANKS[check_choice("family", family, RANKS)]
    num_steps, num_draws = check_count("num_steps", num_steps), check_count("num_draws", num_draws)
    check_count("batch_size", batch_size)
    check_number("learning_rate", learning_rate, 0, above=True)
    if temperature is not None:
        temperature = check_number("temperature", temperature, 0)
    random = np.random.default_rng(make_generator(seed).integers(2**63))
    data = Data(model, x, y, sample_weight, class_weight, may_use_up=True)
    data, _ = data.split(validation_split)
    replay = Replay(data)
    problem = Problem(model, replay.first, priors, likelihood)
    temperature, count = problem.temperature(temperature), replay.num_examples
    first = list(itertools.islice(replay.shuffled(batch_size, random), NUM_NOISE_BATCHES))
    num_epochs = num_steps * len(first[0]) / count
    is_anchored = priors is None and problem.respect_training(count, num_epochs)

    noise = problem.network.residual_stddevs(first)
    optimizer = _adam(learning_rate, num_steps)
    trainer = _Trainer(problem, rank, noise, temperature / count, optimizer, random)
    batches = replay.forever(batch_size, random)
    lengths = np.diff([*range(0, num_steps, STEPS_PER_REPORT), num_steps]).tolist()
    losses = [
        trainer.train(itertools.islice(batches, length))
        for length in progress(lengths, len(lengths), "round", verbose)
    ]
    diagnostics = {
        "loss": losses,
        "temperature": temperature,
        "anchored": is_anchored,
        "summary": (
            f"A {family} fit of {num_steps} steps at a temperature of {temperature:g}, with a "
            f"final loss of {losses[-1]:.3f}."
        ),
    }
    return Posterior(trainer.approximation(num_draws), diagnostics)
