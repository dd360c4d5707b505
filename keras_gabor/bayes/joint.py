"""A model's weights and labels, as one TFP joint distribution."""

from typing import Any

from keras_gabor.backend import Tensor
from keras_gabor.bayes.likelihoods import Choice, Likelihood
from keras_gabor.bayes.names import identifier
from keras_gabor.bayes.problem import Node, Problem, log_noise_prior
from keras_gabor.inputs.batches import Batch, Data, as_tensors
from keras_gabor.inputs.examples import read_all
from keras_gabor.priors.marginal import map_batch
from keras_gabor.start.plan import Priors
from keras_gabor.tfp import tf, tfd, tfp


def _prior_of(node: Node) -> Any:
    """A weight's prior, in the layer's own axis order."""
    marginal, rank = node.prior.marginal(node.shape), len(node.shape)
    match node.layout:
        case "transposed":
            return tfp.bijectors.Transpose([*range(rank - 2), rank - 1, rank - 2])(marginal)
        case "depthwise":
            return tfp.bijectors.Reshape(list(node.variable.shape), list(node.shape))(marginal)
    return marginal


def _labels_of(likelihood: Likelihood, parameters: Tensor, noise: Tensor | None) -> Any:
    """The distribution of one output's targets, for all of the examples."""
    rank = len(likelihood.output.shape) + 1
    if likelihood.family == "categorical":
        return tfd.Independent(tfd.Categorical(logits=parameters), rank - 1)
    if likelihood.family == "binary":
        return tfd.Independent(tfd.Bernoulli(logits=parameters), rank)
    noise = tf.cast(likelihood.stddev if noise is None else noise, tf.float32)
    by_channel = noise[(..., *[None] * (rank - 1), slice(None))]
    return tfd.Independent(tfd.Normal(parameters, by_channel), rank)


def joint_distribution(
    model: Any, x: Any, *, priors: Priors = "gabor", likelihood: Choice = None
) -> Any:
    """Return the `tfd.JointDistributionNamed` of the model's weights, and its labels for `x`.

    Its parts are `"<layer>_kernel"`, `"<layer>_bias"` and `"labels"`, and `"noise"` for a Gaussian
    likelihood whose deviation is not given. A bias is normal about its start, with a deviation of
    1. Categorical labels are class indices; others have the shape of the model's output, with
    channels last. With several outputs, `"labels"` is a dict by name, and a noise is
    `"<output>_noise"`.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> joint = kg.bayes.joint_distribution(kg.data.paper_cnn((28, 28, 1)), x[:8] / 255)
        >>> sorted(joint.sample(seed=(0, 0)))
        ['head_bias', 'head_kernel', 'labels', 'stem_bias', 'stem_kernel']
        >>> posterior_density = joint.experimental_pin(labels=y[:8])
    """
    data = Data(model, x, may_use_up=True)
    problem = Problem(model, Batch(data.first().x), priors, likelihood)
    inputs, nodes, network = as_tensors(read_all(data).x), problem.nodes, problem.network
    names = [identifier(each.output.name) for each in network.likelihoods]
    noise_names = [f"{name}_noise" for name in names] if len(names) > 1 else ["noise"]

    def labels(**given: Tensor) -> Any:
        values = [tf.convert_to_tensor(given[name], tf.float32) for name in nodes]
        ranks = [len(node.shape) for node in nodes.values()]
        pairs = list(zip(values, ranks, strict=True))
        if any(len(value.shape) > rank for value, rank in pairs):
            # Pinned weights lack the batch axes of the others.
            batch: Tensor = sum(tf.zeros(tf.shape(value)[:-rank]) for value, rank in pairs)
            values = [value + batch[(..., *[None] * rank)] for value, rank in pairs]

        def of_output(each: Likelihood) -> Any:
            def run(*weights: Tensor) -> Tensor:
                parameters = network.parameters(network.with_inferred(weights), inputs)
                return tf.cast(parameters[each.index], tf.float32)

            parameters = map_batch(run, values, ranks[0])
            return _labels_of(each, parameters, given.get(noise_names[each.index]))

        parts = [of_output(each) for each in network.likelihoods]
        if len(parts) == 1:
            return parts[0]
        return tfd.JointDistributionNamed(dict(zip(names, parts, strict=True)))

    parts = {name: _prior_of(node) for name, node in nodes.items()}
    for each in network.likelihoods:
        if each.learns_noise:
            parts[noise_names[each.index]] = tfp.bijectors.Exp()(log_noise_prior(each.width))
    return tfd.JointDistributionNamed({**parts, "labels": labels})
