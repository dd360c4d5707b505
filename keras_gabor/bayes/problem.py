"""A model's priors and likelihood as TensorFlow densities, for the methods that use TFP."""

import dataclasses
import math
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, as_tensors
from keras_gabor.bayes.likelihoods import Choice, find_likelihoods
from keras_gabor.bayes.network import Network, named_variables
from keras_gabor.inputs.batches import Batch
from keras_gabor.network.freshness import State, layer_states
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import prior_shape, relayout
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.assignment import assign_priors
from keras_gabor.start.penalties import bias_prior
from keras_gabor.start.plan import Priors
from keras_gabor.tfp import tf, tfd

MEDIAN_DIFFERENCE = 0.954  # The median distance between two standard normal draws.

# A network's true posterior predicts worse than the trained network does, and a colder one better
# (Wenzel et al., 2020).
COLD_TEMPERATURE = 0.1

# A default prior is widened until the trained weights' size is at most this many spreads.
MAX_TRAINED_SIZE = 2.0

# A prior about zero makes a trained layer learn again from the data at hand. That needs data and
# steps enough. Short of them, the default prior is centred on the trained weights.
MAX_WEIGHTS_PER_EXAMPLE = 200
MIN_EXAMPLES = 2000
MIN_EPOCHS = 10
ANCHORED_WIDTH = 0.1  # That prior's standard deviation, as a share of the weights' size.

LOG_NOISE_SPREAD = 5.0  # So broad that the targets' unit hardly matters.

HAS_LEARNED = {State.TRAINED, State.SET, State.BENEATH, State.STARTED}

# A batch's inputs, and the targets and weights of each observed output, by its index.
type Tensors = tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]


def log_noise_prior(width: int) -> tfd.Distribution:
    """The prior of the logarithm of each channel's noise."""
    return tfd.Sample(tfd.Normal(0.0, LOG_NOISE_SPREAD), width)


@dataclasses.dataclass(frozen=True)
class Node:
    """One inferred weight. It is `centre + width * draw`, for a draw from `prior`."""

    variable: keras.Variable
    prior: Prior
    layout: str
    centre: np.ndarray | float = 0.0
    width: float = 1.0

    @property
    def shape(self) -> Shape:
        return prior_shape(tuple(self.variable.shape), self.layout)

    def log_prob(self, value: Tensor) -> Tensor:
        standard = relayout(ops, (value - self.centre) / self.width, self.layout, self.shape)
        return self.prior.log_prob(standard) - math.prod(self.shape) * math.log(self.width)

    def draw(self, random: np.random.Generator) -> np.ndarray:
        kernel = self.prior.draw(self.shape, random, np)
        return self.centre + self.width * relayout(np, kernel, self.layout, self.variable.shape)

    def spread(self) -> float:
        """A weight's rough standard deviation, from a median: a heavy tail may have none."""
        random = np.random.default_rng(0)
        count = 2 + 256 // math.prod(self.shape)  # Enough for a median, however few the weights.
        draws = np.stack([self.draw(random) for _ in range(count)])
        return float(np.median(np.abs(np.diff(draws, axis=0)))) / MEDIAN_DIFFERENCE

    def widened_to(self, value: np.ndarray) -> Self:
        width = _size(value) / (MAX_TRAINED_SIZE * self.spread())
        is_centred = isinstance(self.prior, FeatureSpecificPrior)  # A bias, about its start.
        return self if is_centred else dataclasses.replace(self, width=max(width, 1.0))

    def anchored_at(self, value: np.ndarray) -> "Node":
        width = ANCHORED_WIDTH * (_size(value) or self.spread())
        return Node(self.variable, VarianceScalingPrior(1.0, "none"), self.layout, value, width)


def _size(value: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(value, dtype="float64"))))


class Problem:
    """The weights to infer, their priors, and the likelihood. `first` holds a few examples.

    Attributes:
        improves_a_start: Whether hidden layers are inferred in a model that has learned something.
    """

    def __init__(
        self, model: keras.Model, first: Batch, priors: Priors | None, likelihood: Choice
    ) -> None:
        structure = Structure(model, first.x)
        chosen = assign_priors(structure, priors)
        states = layer_states(structure)
        nodes, self._trained = [], set()
        for slot, prior in chosen.items():
            nodes.append(Node(slot.kernel, prior, slot.layout))
            if slot.bias is not None:
                nodes.append(Node(slot.bias, bias_prior(slot, prior), "conv"))
            if states.get(slot.owner) in (State.TRAINED, State.SET):
                self._trained |= {id(slot.kernel), id(slot.bias)}
        variables = named_variables(chosen)
        self.nodes = dict(zip(variables, nodes, strict=True))
        likelihoods = find_likelihoods(structure, first, likelihood)
        self.network = Network(structure, likelihoods, variables)
        heads = [output.head for output in structure.outputs]
        self._has_hidden_layers = any(slot not in heads for slot in chosen)
        is_fresh = HAS_LEARNED.isdisjoint(states.values())
        self.improves_a_start = self._has_hidden_layers and not is_fresh
        is_regression = all(likelihood.is_regression for likelihood in likelihoods)
        is_linear_regression = is_regression and not self._has_hidden_layers
        self._is_cold = not (is_fresh or is_linear_regression)

    def temperature(self, given: float | None) -> float:
        if given is not None:
            return given
        return COLD_TEMPERATURE if self._is_cold else 1.0

    def respect_training(self, num_examples: int, num_epochs: float = math.inf) -> bool:
        """Fit the default priors to the trained layers. Return whether they are now anchored."""
        needed = max(sum(self.network.sizes) / MAX_WEIGHTS_PER_EXAMPLE, MIN_EXAMPLES)
        has_data = num_examples >= needed
        anchors = self._has_hidden_layers and not (has_data and num_epochs >= MIN_EPOCHS)
        for name, node in self.nodes.items():
            if id(node.variable) in self._trained:
                value = self.network.value_of(node.variable)
                self.nodes[name] = node.anchored_at(value) if anchors else node.widened_to(value)
        return anchors and bool(self._trained)

    def scale(self) -> np.ndarray:
        """Each weight's rough size under its prior: the unit in which the samplers move."""
        spreads = [node.spread() for node in self.nodes.values()]
        return np.repeat(spreads, self.network.sizes).astype("float32")

    def log_prior(self, values: list[Tensor]) -> Tensor:
        return tf.add_n([n.log_prob(v) for n, v in zip(self.nodes.values(), values, strict=True)])

    def read(self, batch: Batch) -> Tensors:
        labels = {}
        for likelihood in self.network.observed:
            targets, weights = likelihood.read(batch)
            labels[likelihood.index] = likelihood.dense(targets), weights
        return as_tensors((batch.x, labels))

    def log_likelihood(
        self, weights: Weights, log_noise: dict[int, Tensor], batch: Tensors, noise: bool = False
    ) -> Tensor:
        """The weighted sum over a batch that `read` returned.

        Args:
            log_noise: The logarithm of each learned noise, by its output's index.
            noise: Whether dropout and augmentation act.
        """
        x, labels = batch
        outputs, _ = self.network.run(weights, x, noise=noise)
        total = 0.0
        for index, label in labels.items():
            likelihood = self.network.likelihoods[index]
            parts = (outputs.parameters[index], *label)
            found, targets, row_weights = (tf.cast(part, tf.float32) for part in parts)
            if likelihood.is_regression:
                stddev = tf.exp(log_noise[index]) if index in log_noise else likelihood.stddev
                normal = tfd.Normal(found, tf.cast(stddev, tf.float32))
                logs = tf.reduce_sum(normal.log_prob(targets), axis=-1)
            else:
                logs = -likelihood.family.tensor_losses(found, targets)
            total += tf.reduce_sum(row_weights * outputs.masks[index] * logs)
        return total
