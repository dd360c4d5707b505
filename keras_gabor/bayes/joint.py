"""A model's weights and labels, as one TFP joint distribution."""

import keras
import numpy as np

from keras_gabor.backend import Tensor, as_tensors
from keras_gabor.bayes.likelihoods import Choice
from keras_gabor.bayes.network import Network, identifier
from keras_gabor.bayes.problem import Node, Problem, log_noise_prior
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import read_all
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.priors.marginal import map_batch
from keras_gabor.start.plan import Priors
from keras_gabor.tfp import tf, tfd, tfp


def _prior_of(node: Node) -> tfd.Distribution:
    """A weight's prior, in the layer's own axis order."""
    marginal, rank = node.prior.marginal(node.shape), len(node.shape)
    match node.layout:
        case "transposed":
            return tfp.bijectors.Transpose([*range(rank - 2), rank - 1, rank - 2])(marginal)
        case "depthwise":
            return tfp.bijectors.Reshape(list(node.variable.shape), list(node.shape))(marginal)
    return marginal


def _labels_of(
    likelihood: Likelihood, parameters: Tensor, noise: Tensor | None, mask: np.ndarray
) -> tfd.Distribution:
    """The distribution of one output's targets, for all of the examples."""
    if likelihood.family is CATEGORICAL:
        each = tfd.Categorical(logits=parameters)
    elif likelihood.family is BERNOULLI:
        each, mask = tfd.Bernoulli(logits=parameters), mask[..., None]
    else:
        noise = tf.cast(likelihood.stddev if noise is None else noise, tf.float32)
        by_channel = noise[(..., *[None] * mask.ndim, slice(None))]
        each, mask = tfd.Normal(parameters, by_channel), mask[..., None]
    return tfd.Independent(each if mask.all() else tfd.Masked(each, mask > 0), mask.ndim)


def _masks(network: Network, whole: Batch) -> list[np.ndarray]:
    """Each output's mask, which depends on the inputs alone."""
    size = network.batch_size
    batches = (as_tensors(whole[start : start + size].x) for start in range(0, len(whole), size))
    parts = [network.run(network.weights, x)[0].masks for x in batches]
    return [np.concatenate(masks) for masks in zip(*parts, strict=True)]


def joint_distribution(
    model: keras.Model, x: object, *, priors: Priors | None = None, likelihood: Choice = None
) -> tfd.JointDistributionNamed:
    """Make one distribution of the model's weights, and its labels for `x`.

    A bias is normal about its start, with a standard deviation of 1. Categorical labels are class
    indices; others have the shape of the model's output, with channels last. Masked steps add
    nothing to the density, and an output with no loss has no labels.

    Args:
        model: A Keras model, which is not changed.
        x: Inputs, or a data set. They are held in memory.
        priors: As in `fit_laplace`. A mapping also chooses the layers; otherwise all are inferred.
        likelihood: As in `fit_laplace`.

    Returns:
        A distribution whose parts are `"<layer>_kernel"`, `"<layer>_bias"` and `"labels"`, and
        `"noise"` for a Gaussian likelihood whose `stddev` is not given. With several outputs,
        `"labels"` is a dict by name, and a noise is `"<output>_noise"`.

    Raises:
        ValueError: If no kernel takes a prior, or the data is too large.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> joint = kg.bayes.joint_distribution(kg.data.paper_cnn((28, 28, 1)), x[:8] / 255)
        >>> sorted(joint.sample(seed=(0, 0)))
        ['head_bias', 'head_kernel', 'labels', 'stem_bias', 'stem_kernel']
        >>> posterior_density = joint.experimental_pin(labels=y[:8])
    """
    data = Data(model, x, may_use_up=True)
    problem = Problem(model, Batch(data.first().x), priors, likelihood)
    nodes, network, whole = problem.nodes, problem.network, Batch(read_all(data).x)
    inputs, masks = as_tensors(whole.x), _masks(network, whole)
    names = [identifier(each.output.name) for each in network.likelihoods]
    noise_names = [f"{name}_noise" for name in names] if len(names) > 1 else ["noise"]

    def labels(**given: Tensor) -> tfd.Distribution:
        values = [tf.convert_to_tensor(given[name], tf.float32) for name in nodes]
        ranks = [len(node.shape) for node in nodes.values()]
        pairs = list(zip(values, ranks, strict=True))
        if any(len(value.shape) > rank for value, rank in pairs):
            # Pinned weights lack the batch axes of the others.
            batch: Tensor = sum(tf.zeros(tf.shape(value)[:-rank]) for value, rank in pairs)
            values = [value + batch[(..., *[None] * rank)] for value, rank in pairs]

        def of_output(each: Likelihood) -> tfd.Distribution:
            def run(*weights: Tensor) -> Tensor:
                outputs, _ = network.run(network.with_inferred(weights), inputs)
                return tf.cast(outputs.parameters[each.index], tf.float32)

            parameters = map_batch(run, values, ranks[0])
            noise = given.get(noise_names[each.index])
            return _labels_of(each, parameters, noise, masks[each.index])

        if len(names) == 1:
            return of_output(network.likelihoods[0])
        by_name = {names[each.index]: of_output(each) for each in network.observed}
        return tfd.JointDistributionNamed(by_name)

    parts = {name: _prior_of(node) for name, node in nodes.items()}
    for each in network.likelihoods:
        if each.is_regression and each.stddev is None:
            parts[noise_names[each.index]] = tfp.bijectors.Exp()(log_noise_prior(each.width))
    return tfd.JointDistributionNamed({**parts, "labels": labels})
