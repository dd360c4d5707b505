"""Putting a solution in its head, within any constraint and through any batch norm."""

import dataclasses
import math

import numpy as np
from keras import Layer

from keras_gabor.likelihoods.families import CATEGORICAL, GAUSSIAN, Family
from keras_gabor.network.initializers import has_default_start
from keras_gabor.network.slots import Slot
from keras_gabor.start.draft import Draft, Head
from keras_gabor.start.solvers.head_priors import prior_about, rounded
from keras_gabor.start.solvers.ridge import Solution
from keras_gabor.start.steps.batch_norm import SetBatchNorm, set_statistics


def set_head(
    draft: Draft, head: Head, solution: Solution, factor: float, features: np.ndarray
) -> None:
    """Give the head a solution, with its outputs `factor` times as far from the best constant."""
    slot = head.slot
    intercept = solution.constant + factor * (solution.intercept - solution.constant)
    solution = dataclasses.replace(solution, kernel=factor * solution.kernel, intercept=intercept)
    solution = rounded(solution)
    if draft.is_constrained(slot.kernel):
        family = head.likelihood.family if head.likelihood else GAUSSIAN
        solution = _within_constraint(draft, slot, family, solution, features)
    draft.set_kernel(slot, solution.kernel)
    draft.set_bias(slot, solution.bias)
    prior = prior_about(draft.kernel(slot), None if slot.layer.bias is None else draft.bias(slot))
    # As a penalty or in inference, the prior must let the head grow back to its fit.
    draft.priors[slot] = prior.replace(stddev=prior.stddev / factor)


def _within_constraint(
    draft: Draft, slot: Slot, family: Family, solution: Solution, features: np.ndarray
) -> Solution:
    """Return the kernel that the constraint allows whose logits are most like the fitted ones."""
    features = features - solution.mean
    is_softmax = family is CATEGORICAL

    def logits(kernel: np.ndarray) -> np.ndarray:
        return family.centred(features @ kernel)

    wanted = logits(solution.kernel)
    # A softmax ignores what all classes share, so a kernel can be raised to zero at no cost.
    floors = [0, solution.kernel.min(axis=1, keepdims=True)] if is_softmax else [0]
    options: list[tuple[float, Solution]] = []
    for floor in floors:
        for factor in 2.0 ** -np.arange(0, 10, 0.5):
            proposal = (factor * (solution.kernel - floor)).reshape(slot.kernel.shape)
            kernel = draft.constrained(slot.kernel, proposal).reshape(solution.kernel.shape)
            found = logits(kernel)
            gain = np.vdot(found, wanted) / (np.vdot(wanted, wanted) + 1e-30)
            if family is GAUSSIAN:
                error, intercept = np.mean((found - wanted) ** 2), solution.intercept
            else:  # Decisions matter more than confidence, which only breaks ties.
                cosine = np.vdot(found, wanted) / (np.linalg.norm(found) * np.linalg.norm(wanted))
                error = -np.nan_to_num(cosine) + 0.002 * abs(math.log(max(gain, 1e-9)))
                intercept = gain * solution.intercept
            option = dataclasses.replace(solution, kernel=kernel, intercept=intercept)
            options.append((error, option))
    return min(options, key=lambda option: option[0])[1]


def pass_through(draft: Draft, layer: Layer) -> None:
    """Make a batch norm after the head give the head's logits back, in training too."""
    if layer not in draft.fresh:
        return
    set_statistics(draft, [layer], SetBatchNorm.num_examples)
    stddev = np.sqrt(draft.value(layer.moving_variance) + layer.epsilon)
    for name, value in (("gamma", stddev), ("beta", draft.value(layer.moving_mean))):
        weight = getattr(layer, name, None)
        if weight is not None and has_default_start(layer, weight):
            draft.assign(weight, value)
    draft.note(layer, "fitted", "passes the head's outputs on")
