"""Fitting each head to the features that reach it in training."""

import dataclasses
import math
from typing import override

import numpy as np
from keras import Layer

from keras_gabor.checks import check_choice, check_count, invalid
from keras_gabor.likelihoods.families import CATEGORICAL
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.network.initializers import has_default_start
from keras_gabor.network.slots import Slot
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.features import Target, collect_rows
from keras_gabor.start.sampling import Sample
from keras_gabor.start.solvers.head_priors import (
    PAPER_EXAMPLES_PER_CLASS,
    PRESETS,
    paper_prior,
    prior_about,
    rounded,
    without_bias,
)
from keras_gabor.start.solvers.ridge import Ridge, Solution, solve
from keras_gabor.start.solvers.rows import NoSignal, Rows
from keras_gabor.start.steps.batch_norm import SetBatchNorm, set_statistics

MIN_EXAMPLES = 4000
EXAMPLES_PER_FEATURE = 16  # Beyond this, more examples barely move a linear fit.
MAX_FEATURE_VALUES = 2**27
MAX_PRODUCTS = 1.6e11  # In the Gram matrix: a second or two on a CPU.
NUM_PER_POSITION_EXAMPLES = 256  # Each gives many rows.
NUM_TEST_ROWS = 500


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


@dataclasses.dataclass(frozen=True)
class FitHead(Step):
    """Gives each head a `FeatureSpecificPrior`, and starts it at that prior's mean.

    Args:
        preset: `"default"` for `ridge`, or `"paper"` for the paper's class means.
        ridge: The solver.
        num_examples: The most examples to fit to.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHead(num_examples=4000))
    """

    stage = Stage.HEAD
    preset: str = "default"
    ridge: Ridge = dataclasses.field(default_factory=Ridge)
    num_examples: int = 16_000

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        if not isinstance(self.ridge, Ridge):
            raise invalid("ridge", "a `Ridge`", self.ridge)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        targets = [Target(each.output.head, each) for each in draft.likelihoods]
        targets = [target for target in targets if target.slot in draft.priors]
        if not targets:
            return
        assert draft.sample is not None
        most = most_examples(self, targets[0].likelihood)
        samples = [
            head_sample(draft.sample, t.likelihood, t.slot.fan_in, most) for t in targets if t.slot
        ]
        sample = min(samples, key=len)
        try:
            all_rows = collect_rows(draft, targets, sample)
        except NoSignal as error:
            for target in targets:
                draft.note(target.slot, "drawn", f"the head was not fitted. {error}")
            return
        for target, rows in zip(targets, all_rows, strict=True):
            assert target.slot is not None
            try:
                self._fit(draft, target.slot, target.likelihood, rows)
            except NoSignal as error:
                draft.note(target.slot, "drawn", f"the head was not fitted. {error}")
            else:
                reason = f"the head, for {target.likelihood}, on {len(sample):,} examples"
                draft.note(target.slot, "fitted", reason)

    def _fit(self, draft: Draft, slot: Slot, likelihood: Likelihood, rows: Rows) -> None:
        if self.preset == "paper":
            draft.priors[slot] = paper_prior(rows)
            draft.set_kernel(slot, draft.priors[slot].sample(slot.shape, seed=draft.random))
            return
        tail = likelihood.output.tail
        assert tail is not None
        if not tail.keeps_order or likelihood.output.pools_unevenly:
            raise NoSignal("It is followed by more than a link, a scaling, a mean or a resizing.")
        if likelihood.output.has_skip:
            if tail.link != "linear" or not likelihood.is_regression:
                raise NoSignal("The input also reaches the output by another path.")
            tail = dataclasses.replace(tail, offset=0 * tail.offset)  # The rows allow for it.
        if tail.link == "other" and likelihood.is_regression:
            rows = dataclasses.replace(rows, targets=tail.invert(rows.targets))
        test_features = rows.features[:NUM_TEST_ROWS].reshape(-1, slot.fan_in).copy()
        solution = solve(self.ridge, rows)
        solution = Solution(
            solution.kernel / tail.gain,
            solution.mean,
            (solution.intercept - tail.offset) / tail.gain,
        )
        if not rows.use_bias:
            own_bias = 0 if slot.layer.bias is None else draft.value(slot.layer.bias)
            solution = dataclasses.replace(solution, intercept=solution.intercept - own_bias)
            solution = without_bias(solution, likelihood.family)
        solution = rounded(solution)
        if draft.is_constrained(slot.kernel):
            solution = _within_constraint(draft, slot, likelihood, solution, test_features)
        draft.set_kernel(slot, solution.kernel)
        draft.set_bias(slot, solution.bias)
        bias = None if slot.layer.bias is None else draft.value(slot.layer.bias)
        draft.priors[slot] = prior_about(draft.kernel(slot), bias)
        for layer in likelihood.output.norms:
            _pass_through(draft, layer)


def most_examples(step: FitHead, likelihood: Likelihood) -> int:
    if step.preset == "paper":
        return PAPER_EXAMPLES_PER_CLASS * max(likelihood.width, 2)
    return step.num_examples


def _within_constraint(
    draft: Draft, slot: Slot, likelihood: Likelihood, solution: Solution, features: np.ndarray
) -> Solution:
    """Return the kernel that the constraint allows whose logits are most like the fitted ones."""
    features = features - solution.mean
    is_softmax = likelihood.family is CATEGORICAL

    def logits(kernel: np.ndarray) -> np.ndarray:
        return likelihood.family.centred(features @ kernel)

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
            if likelihood.is_regression:
                error, intercept = np.mean((found - wanted) ** 2), solution.intercept
            else:  # Decisions matter more than confidence, which only breaks ties.
                cosine = np.vdot(found, wanted) / (np.linalg.norm(found) * np.linalg.norm(wanted))
                error = -np.nan_to_num(cosine) + 0.002 * abs(math.log(max(gain, 1e-9)))
                intercept = gain * solution.intercept
            options.append((error, Solution(kernel, solution.mean, intercept)))
    return min(options, key=lambda option: option[0])[1]


def _pass_through(draft: Draft, layer: Layer) -> None:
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
