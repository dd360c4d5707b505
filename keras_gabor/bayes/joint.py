"""A model's weights and labels, as one TFP joint distribution."""

import dataclasses
import re
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor
from keras_gabor.bayes.likelihoods import Gaussian, Likelihood
from keras_gabor.bayes.weights import Weights
from keras_gabor.graph.structure import Structure
from keras_gabor.inputs.batches import Data, as_tensors
from keras_gabor.inputs.examples import read_all
from keras_gabor.model.assignment import assign_priors
from keras_gabor.model.plans import Priors
from keras_gabor.model.records import bias_prior
from keras_gabor.priors.base import Prior
from keras_gabor.priors.kernels import prior_shape, relayout, sample_kernel
from keras_gabor.priors.marginal import map_batch
from keras_gabor.tfp import tf, tfd, tfp


@dataclasses.dataclass(frozen=True)
class Node:
    """One inferred weight."""

    variable: Any
    prior: Prior
    layout: str

    @property
    def shape(self) -> Shape:
        return prior_shape(tuple(self.variable.shape), self.layout)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(relayout(ops, value, self.layout, self.shape))

    def distribution(self) -> Any:
        """The prior, in the layer's own axis order."""
        marginal, rank = self.prior.marginal(self.shape), len(self.shape)
        if self.layout == "transposed":
            return tfp.bijectors.Transpose([*range(rank - 2), rank - 1, rank - 2])(marginal)
        if self.layout == "depthwise":
            return tfp.bijectors.Reshape(list(self.variable.shape), list(self.shape))(marginal)
        return marginal


class Problem:
    """The weights to infer, their priors, and the likelihood."""

    def __init__(self, model: Any, example: Any, priors: Priors, likelihood: Any) -> None:
        structure = Structure(model, example)
        self.nodes: dict[str, Node] = {}
        for slot, prior in assign_priors(structure, priors).items():
            name = re.sub(r"\W", "_", slot.name)  # TFP's names are identifiers.
            if f"{name}_kernel" in self.nodes:
                raise ValueError(f"Two layers' names both become {name!r}. Rename one of them.")
            self.nodes[f"{name}_kernel"] = Node(slot.kernel, prior, slot.layout)
            if slot.bias is not None:
                self.nodes[f"{name}_bias"] = Node(slot.bias, bias_prior(slot, prior), "conv")
        self.likelihood = Likelihood(structure, likelihood)
        self.weights = Weights(self.likelihood, {k: n.variable for k, n in self.nodes.items()})

    def log_prior(self, values: list[Tensor]) -> Tensor:
        return tf.add_n([n.log_prob(v) for n, v in zip(self.nodes.values(), values, strict=True)])

    def draw(self, random: np.random.Generator) -> list[np.ndarray]:
        nodes = self.nodes.values()
        return [sample_kernel(n.prior, tuple(n.variable.shape), n.layout, random) for n in nodes]

    def scale(self) -> np.ndarray:
        """Each weight's rough size under its prior: the unit in which the samplers move."""
        draws = [n.distribution().sample(8, seed=(0, 0)).numpy() for n in self.nodes.values()]
        # A median, since a heavy tail may have no deviation.
        spreads = [np.median(np.abs(np.diff(draw, axis=0))) / 0.954 for draw in draws]
        return np.repeat(spreads, self.weights.sizes).astype("float32")


def joint_distribution(
    model: Any, x: Any, *, priors: Priors = "gabor", likelihood: str | Gaussian | None = None
) -> Any:
    """Return the `tfd.JointDistributionNamed` of the model's weights, and its labels for `x`.

    Its parts are `"<layer>_kernel"`, `"<layer>_bias"` and `"labels"`. A bias is normal about its
    start, with a deviation of 1. Categorical labels are class indices; others have the shape of
    the model's output.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> joint = kg.bayes.joint_distribution(kg.data.paper_cnn((28, 28, 1)), x[:8] / 255)
        >>> sorted(joint.sample(seed=(0, 0)))
        ['head_bias', 'head_kernel', 'labels', 'stem_bias', 'stem_kernel']
        >>> posterior_density = joint.experimental_pin(labels=y[:8])
    """
    data = Data(model, x)
    problem = Problem(model, data.first().x, priors, likelihood)
    inputs, nodes = as_tensors(read_all(data).x), problem.nodes

    def labels(**given: Tensor) -> Any:
        values = [tf.convert_to_tensor(given[name], tf.float32) for name in nodes]
        ranks = [len(node.shape) for node in nodes.values()]
        if any(len(value.shape) > rank for value, rank in zip(values, ranks, strict=True)):
            # Pinned weights lack the batch axes of the others.
            batch = sum(tf.zeros(tf.shape(v)[:-r]) for v, r in zip(values, ranks, strict=True))
            values = [v + batch[(..., *[None] * r)] for v, r in zip(values, ranks, strict=True)]  # type: ignore[index]
        parameters = map_batch(
            lambda *v: problem.weights.parameters(list(v), inputs), values, ranks[0]
        )
        return tfd.Independent(problem.likelihood.distribution(parameters), 1)

    parts = {name: node.distribution() for name, node in nodes.items()}
    return tfd.JointDistributionNamed({**parts, "labels": labels})
