"""Fitting a head by ridge regression, where its loss and what follows it allow that."""

import dataclasses
import math

import numpy as np

from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.likelihoods.losses import has_closed_form
from keras_gabor.start.draft import Draft, Head
from keras_gabor.start.sampling import Sample
from keras_gabor.start.solvers.head_priors import without_bias
from keras_gabor.start.solvers.ridge import Ridge, Solution, solve
from keras_gabor.start.solvers.rows import Rows

MIN_EXAMPLES = 4000
EXAMPLES_PER_FEATURE = 16  # Beyond this, more examples barely move a linear fit.
MAX_FEATURE_VALUES = 2**27
MAX_PRODUCTS = 1.6e11  # In the Gram matrix: a second or two on a CPU.
NUM_PER_POSITION_EXAMPLES = 256  # Each gives many rows.
MIN_SPLIT_EXAMPLES = 200  # Fewer cannot spare a fifth, so classes get the ridge under any loss.


def head_sample(sample: Sample, likelihood: Likelihood, num_features: int, most: int) -> Sample:
    """Return as many examples as a fit of this many features can use and afford."""
    useful = max(MIN_EXAMPLES, EXAMPLES_PER_FEATURE * max(num_features, likelihood.width))
    # The system is solved among the rows or among the features, whichever are fewer.
    solvable = max(math.sqrt(MAX_PRODUCTS / num_features), MAX_PRODUCTS / num_features**2)
    count = min(most, useful, int(solvable), MAX_FEATURE_VALUES // num_features)
    if likelihood.is_per_position:
        positions = math.prod(likelihood.output.shape[:-1])
        count = min(count, max(NUM_PER_POSITION_EXAMPLES, 16 * useful // positions))
    return sample.balanced(max(count, int(np.count_nonzero(sample.counts))))


def suits_ridge(head: Head, batch: Batch, num_examples: int) -> bool:
    output, likelihood = head.output, head.likelihood
    if likelihood is None or output.tail is None:
        return False
    if output.tail.link == "other" or output.has_skip or output.mixes_positions:
        return False
    if num_examples < MIN_SPLIT_EXAMPLES and likelihood.has_one_class:
        return True
    return has_closed_form(likelihood, batch)


def solve_by_ridge(draft: Draft, head: Head, ridge: Ridge, rows: Rows) -> Solution:
    tail = head.output.tail
    assert tail is not None
    solution = solve(ridge, rows)
    solution = dataclasses.replace(
        solution,
        kernel=solution.kernel / tail.gain,
        intercept=(solution.intercept - tail.offset) / tail.gain,
        constant=(solution.constant - tail.offset) / tail.gain,
    )
    if rows.use_bias:
        return solution
    intercept = solution.intercept - draft.bias(head.slot)
    return without_bias(dataclasses.replace(solution, intercept=intercept), rows.family)
