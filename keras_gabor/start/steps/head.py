"""Fitting each head to the features that reach it in training."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.checks import check_choice, check_count, check_number, invalid
from keras_gabor.inputs.batches import Batch
from keras_gabor.internals import sublayers
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.likelihoods.losses import is_embedding, probed_rows
from keras_gabor.network.slots import Slot
from keras_gabor.start.draft import Draft, Head, Stage, Step
from keras_gabor.start.features import Target, collect_rows
from keras_gabor.start.heads.closed_form import (
    head_sample,
    solve_by_ridge,
    suits_ridge,
)
from keras_gabor.start.heads.descent import descend
from keras_gabor.start.heads.loss import HeadLoss, least_loss, loss_of_solution
from keras_gabor.start.heads.setting import pass_through, set_head
from keras_gabor.start.solvers.head_priors import PAPER_EXAMPLES_PER_CLASS, PRESETS, paper_prior
from keras_gabor.start.solvers.ridge import Ridge, Solution
from keras_gabor.start.solvers.rows import NoSignal, Rows

NUM_TEST_ROWS = 500
IDLE_SHARE = 0.1  # Of a drawn kernel that would only add noise to the best constant.
USUAL_STDDEV = 4.0  # Outputs that spread wider need a head larger than Keras's, from any start.


@dataclasses.dataclass(frozen=True)
class _Fit:
    """A solution, with some of the rows that it acts on and a few words on how it was found."""

    solution: Solution
    features: np.ndarray
    method: str


@dataclasses.dataclass(frozen=True)
class FitHead(Step):
    """Fits each head by its own loss, and gives it a `FeatureSpecificPrior` about that fit.

    A fit that does not beat the best constant on unseen rows sets only the bias.

    Args:
        preset: `"default"`, or `"paper"` for the paper's class means.
        ridge: The solver for a cross-entropy or a squared error.
        num_examples: The most examples to fit to.
        max_norm: Where the layer below is fresh, the kernel is scaled down to this multiple of its
            drawn norm, or that layer would stop learning. None keeps every fit at full strength.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHead(max_norm=None))
    """

    stage = Stage.HEAD
    preset: str = "default"
    ridge: Ridge = dataclasses.field(default_factory=Ridge)
    num_examples: int = 16_000
    max_norm: float | None = 1.0

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        if not isinstance(self.ridge, Ridge):
            raise invalid("ridge", "a `Ridge`", self.ridge)
        check_count("num_examples", self.num_examples)
        if self.max_norm is not None:
            check_number("max_norm", self.max_norm, 0, above=True)

    @override
    def apply(self, draft: Draft) -> None:
        heads = [head for head in draft.heads if head.slot in draft.priors]
        if not heads:
            return
        assert draft.sample is not None
        count = draft.structure.batch_size
        batch = probed_rows(next(draft.sample.natural(count).examples.batches(count))[1])
        if self.preset == "paper":
            by_rows = [head for head in heads if head.output.tail is not None]
        else:
            by_rows = [head for head in heads if suits_ridge(head, batch, len(draft.sample))]
        rows = self._rows(draft, by_rows)
        for head in heads:
            try:
                if self.preset == "paper":
                    _set_paper_head(draft, head, rows.get(head.slot))
                else:
                    fit = self._fit(draft, head, rows.get(head.slot), batch)
                    self._set(draft, head, fit, batch)
            except NoSignal as error:
                draft.note(head.slot, "drawn", f"the head was not fitted. {error}")

    def _rows(self, draft: Draft, heads: list[Head]) -> dict[Slot, Rows]:
        """Collect the rows of several heads in one pass."""
        likelihoods = {head.slot: head.likelihood for head in heads if head.likelihood}
        if not likelihoods:
            return {}
        assert draft.sample is not None
        samples = [
            head_sample(draft.sample, likelihood, slot.fan_in, most_examples(self, likelihood))
            for slot, likelihood in likelihoods.items()
        ]
        targets = [Target(*pair) for pair in likelihoods.items()]
        try:
            all_rows = collect_rows(draft, targets, min(samples, key=len))
        except NoSignal:  # Descent may yet read what the ridge cannot.
            return {}
        return dict(zip(likelihoods, all_rows, strict=True))

    def _fit(self, draft: Draft, head: Head, rows: Rows | None, batch: Batch) -> _Fit:
        slot, trace = head.slot, draft.structure.trace
        if rows is not None:
            features = rows.features[:NUM_TEST_ROWS].reshape(-1, slot.fan_in).copy()
            solution = solve_by_ridge(draft, head, self.ridge, rows)
            return _Fit(solution, features, _for_task(head, rows))
        if trace.order.count(slot.layer) > 1:
            raise NoSignal("It is called more than once.")
        if is_embedding(head.term, batch, trace.outputs[head.output.index].shape[1:]):
            raise NoSignal("Its loss compares the outputs with one another.")
        loss = HeadLoss(draft, head, self.num_examples)
        solution = descend(loss, draft.kernel(slot), draft.bias(slot), slot.has_free_bias)
        method = f"by its own loss, on {loss.num_examples:,} examples"
        return _Fit(solution, loss.patches[:NUM_TEST_ROWS], method)

    def _set(self, draft: Draft, head: Head, fit: _Fit, batch: Batch) -> None:
        slot, solution = head.slot, fit.solution
        if head.is_regression:
            excess = loss_of_solution(draft, head, batch, solution) - least_loss(draft, head, batch)
            draft.errors[slot] = max(excess, 0.0)
        if solution.beats_constant:
            factor = self._factor(draft, head, fit)
            set_head(draft, head, solution, factor, fit.features)
            scaled = f", scaled by {factor:.2g}" if factor < 1 else ""
            draft.note(slot, "fitted", f"the head, {fit.method}{scaled}")
        elif slot.has_free_bias:
            if not _is_over_fresh_layer(draft, slot):  # No layer needs its gradient to start.
                draft.set_kernel(slot, IDLE_SHARE * draft.kernel(slot))
            draft.set_bias(slot, solution.constant - solution.mean @ draft.kernel(slot))
            draft.note(
                slot, "fitted", "the head's bias only: no fit beat a constant on unseen rows"
            )
        else:
            raise NoSignal("No fit beat a constant on unseen rows.")
        for layer in head.output.norms:
            pass_through(draft, layer)

    def _factor(self, draft: Draft, head: Head, fit: _Fit) -> float:
        """How far to scale a fit down, so that the fresh layers below it still learn."""
        if self.max_norm is None or not _is_over_fresh_layer(draft, head.slot):
            return 1.0
        allowed = self.max_norm * np.linalg.norm(draft.kernel(head.slot))
        if head.likelihood is None or head.likelihood.is_regression:
            stddev = np.std(fit.features @ fit.solution.kernel, axis=0).mean()
            allowed *= max(1.0, stddev / USUAL_STDDEV)
        return float(allowed / max(allowed, np.linalg.norm(fit.solution.kernel)))


def most_examples(step: FitHead, likelihood: Likelihood) -> int:
    if step.preset == "paper":
        return PAPER_EXAMPLES_PER_CLASS * max(likelihood.width, 2)
    return step.num_examples


def _for_task(head: Head, rows: Rows) -> str:
    return f"for {head.likelihood}, on {rows.num_examples:,} examples"


def _set_paper_head(draft: Draft, head: Head, rows: Rows | None) -> None:
    if rows is None:
        raise NoSignal("The paper's head needs one class for each example.")
    slot = head.slot
    draft.priors[slot] = paper_prior(rows)
    draft.set_kernel(slot, draft.priors[slot].sample(slot.shape, seed=draft.random))
    draft.note(slot, "fitted", f"the head, {_for_task(head, rows)}")


def _is_over_fresh_layer(draft: Draft, slot: Slot) -> bool:
    """Whether the last layer with a kernel before a head, other than another head, is fresh."""
    others = {*draft.structure.of_kind("batch_norm"), *(head.slot.layer for head in draft.heads)}
    order = list(draft.structure.trace.inputs)
    before = [layer for layer in order[: order.index(slot.caller)] if layer not in others]
    if not before:
        return False
    return not draft.fresh.isdisjoint([before[-1], *sublayers(before[-1], recursive=True)])
