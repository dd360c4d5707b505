"""From a head's rows to its `FeatureSpecificPrior`."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_gabor.checks import check_choice, check_count, check_number, invalid
from keras_gabor.inputs.batches import Batch
from keras_gabor.inputs.labels import as_numbers, check_finite_targets, class_indices
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL, GAUSSIAN, Family
from keras_gabor.likelihoods.likelihood import UNLABELLED, Likelihood, find_likelihood
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.likelihoods.probes import family_of_loss
from keras_gabor.network.outputs import Output
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.start.solvers.ridge import Ridge, Solution, solve
from keras_gabor.start.solvers.rows import Noise, Rows, target_matrix

PRESETS = ("default", "paper")
PAPER_EXAMPLES_PER_CLASS = 20
PAPER_VARIANCE = 0.1


def paper_prior(rows: Rows) -> FeatureSpecificPrior:
    """The paper's Algorithm 2: the centred means of the first examples of each class."""
    targets = rows.dense_targets()
    is_binary = rows.family is BERNOULLI and targets.shape[1] == 1
    if rows.family is not CATEGORICAL and not is_binary:
        raise ValueError("The paper's head needs one class for each example. Use the default.")
    labels = (targets[:, 0] > 0.5).astype(int) if is_binary else targets.argmax(axis=1)
    features = rows.features.reshape(len(labels), -1)
    present = np.unique(labels)
    mean = np.zeros((features.shape[1], max(targets.shape[1], 2)))
    for label in present:
        mean[:, label] = features[labels == label][:PAPER_EXAMPLES_PER_CLASS].mean(axis=0)
    mean[:, present] -= mean[:, present].mean(axis=1, keepdims=True)
    mean = np.diff(mean) if is_binary else mean
    scale = math.sqrt(2 / len(mean) / (float(mean.var()) + PAPER_VARIANCE))
    stddev = scale * math.sqrt(PAPER_VARIANCE)
    return FeatureSpecificPrior(scale * (mean - mean.mean()), stddev, rescale=True)


def without_bias(solution: Solution, family: Family) -> Solution:
    """With no bias, a regression must reach its targets' mean through the mean feature."""
    power = solution.mean @ solution.mean
    if family is not GAUSSIAN or not power:
        return solution
    kernel = solution.kernel + np.outer(solution.mean / power, solution.intercept)
    return dataclasses.replace(solution, kernel=kernel)


def rounded(solution: Solution) -> Solution:
    """Eight bits of each weight are ample, and they make a saved prior a third the size."""
    fraction, exponent = np.frexp(solution.kernel)
    return dataclasses.replace(solution, kernel=np.ldexp(np.round(fraction * 256) / 256, exponent))


def prior_about(kernel: np.ndarray, bias: np.ndarray | None) -> FeatureSpecificPrior:
    # A few examples place the mean roughly, so training may move it by its own size.
    stddev = math.sqrt(np.mean(np.square(kernel, dtype="float64"))) or math.sqrt(2 / len(kernel))
    return FeatureSpecificPrior(kernel, stddev, bias, noise=0.0)  # type: ignore[arg-type]


def prior_from_rows(rows: Rows, preset: str) -> FeatureSpecificPrior:
    if preset == "paper":
        return paper_prior(rows)
    solution = solve(Ridge(), rows)
    solution = rounded(solution if rows.use_bias else without_bias(solution, rows.family))
    return prior_about(solution.kernel, solution.bias if rows.use_bias else None)


def likelihood_without_a_head(
    targets: Any, positions: tuple[int, ...], num_outputs: int | None, loss: Any
) -> Likelihood:
    """Return the likelihood of a head that is yet to be made. The targets give its width."""
    if targets is None:
        raise ValueError("A head needs targets. Pass `y`, or a data set that yields them.")
    targets = as_numbers(targets)
    has_channels = targets.ndim > len(positions) + 1
    if targets.ndim > len(positions):  # The head's output may be resized.
        positions = targets.shape[1 : 1 + len(positions)]

    def of_width(width: int) -> Objective:
        output = Output("head", 0, (*positions, width))
        return Objective([output], np.zeros((1, *output.shape), "float32"), loss)

    width, batch = targets.shape[-1] if has_channels else 1, Batch(targets, targets)
    if num_outputs is not None:
        width = check_count("num_outputs", num_outputs)
    elif width == 1 and _takes_indices(of_width(2), batch):
        check_finite_targets(targets)
        if not np.any(targets % 1):
            ignored = UNLABELLED if positions else ()
            labels = targets[~np.isin(targets, [*ignored, getattr(loss, "ignore_class", np.nan)])]
            width = max(int(class_indices(labels, None).max()) + 1, 2)
    objective = of_width(width)
    likelihood = find_likelihood(objective, objective.outputs[0], batch)
    if likelihood is None:
        raise ValueError(f"No head can be fitted to these targets. Received: shape={targets.shape}")
    return likelihood


def _takes_indices(objective: Objective, batch: Batch) -> bool:
    """Whether the loss leaves it open that one column of whole numbers holds classes."""
    loss = objective.terms(batch)[0].loss
    return loss is None or family_of_loss(loss, objective.outputs[0]) in (None, CATEGORICAL)


def prior_from_features(
    features: Any,
    labels: Any,
    preset: str,
    num_outputs: int | None,
    class_counts: Any,
    use_bias: bool,
    dropout: float,
    loss: Any,
    sample_weight: Any,
) -> FeatureSpecificPrior:
    """See `FeatureSpecificPrior.from_features`."""
    check_choice("preset", preset, PRESETS)
    dropout = min(check_number("dropout", dropout, 0, 1), 0.999)
    likelihood = likelihood_without_a_head(labels, (), num_outputs, loss)
    labels = as_numbers(labels)
    sample_weight = None if sample_weight is None else np.asarray(sample_weight)
    targets, weights = likelihood.read(Batch(labels, labels, sample_weight))
    features = np.asarray(features)
    if features.ndim < 2 or len(features) != len(targets):
        raise ValueError(
            f"Expected features of shape ({len(targets)}, features), a row for each label. "
            f"Received: {features.shape}"
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise invalid("sample_weight", "finite, not negative and not all zero", sample_weight)
    kept = weights > 0
    features, targets = features[kept].astype("float32", copy=False), targets[kept]
    frequencies = None
    if class_counts is not None:
        counts, num_classes = np.asarray(class_counts, "float64"), max(likelihood.width, 2)
        if counts.shape != (num_classes,) or not np.all(counts > 0):
            raise invalid("class_counts", f"{num_classes} positive numbers", class_counts)
        frequencies = (counts / counts.sum())[-likelihood.width :]
    rows = Rows(
        features,
        target_matrix(targets, likelihood.width, likelihood.family),
        weights[kept],
        likelihood.family,
        frequencies,
        use_bias,
        Noise.of_dropout(features, dropout) if dropout else None,
    )
    return prior_from_rows(rows, preset)
