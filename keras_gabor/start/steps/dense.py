"""Fitting the Dense layers that lie between the features and the head."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.checks import check_count, check_number
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.network.slots import Slot
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.features import Target, collect_rows
from keras_gabor.start.heads.closed_form import head_sample
from keras_gabor.start.solvers.ridge import Ridge, solve
from keras_gabor.start.solvers.rows import NoSignal, Rows

NUM_SCALING_ROWS = 1000


@dataclasses.dataclass(frozen=True)
class FitHiddenDense(Step):
    """Makes hidden Dense layers carry a linear fit to the head, where white noise would lose it.

    Some units are the linear fit's scores, each with its negative, so that a ReLU loses nothing.
    The others mix those scores with noise, and give the head something beyond a linear fit. It
    leaves the layers that `CalibrateDense` has fitted, on which it ends worse.

    Args:
        num_layers: How many layers to fit, counting back from the head.
        noise: The share of the other units' variance that is noise.
        num_examples: The most examples to fit to.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHiddenDense(num_layers=1))
    """

    stage = Stage.LAST_HIDDEN
    num_layers: int = 3
    noise: float = 0.5
    num_examples: int = 16_000

    def __post_init__(self) -> None:
        check_count("num_layers", self.num_layers, low=0)
        check_number("noise", self.noise, 0, 1)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        chains = {
            likelihood.index: self._chain(draft, likelihood) for likelihood in draft.likelihoods
        }
        for slot in draft.structure.called if draft.likelihoods else ():
            if likelihoods := [
                likelihood for likelihood in draft.likelihoods if slot in chains[likelihood.index]
            ]:
                self._fit(draft, slot, likelihoods)

    def _chain(self, draft: Draft, likelihood: Likelihood) -> list[Slot]:
        """The fresh Dense layers that lead to a head one after another, and nowhere beside it."""
        chain: list[Slot] = []
        slot = likelihood.output.head
        while (
            slot in draft.priors and len(chain) < self.num_layers and not likelihood.is_per_position
        ):
            slot = draft.structure.dense_before(slot)
            if slot not in draft.priors or slot in draft.stems:
                break
            if draft.notes[slot].action == "drawn":
                chain.append(slot)
        return chain

    def _scores(self, rows: Rows) -> np.ndarray:
        """Return the kernel of a linear fit, or no columns if there is nothing to fit."""
        try:
            return solve(Ridge(num_refinements=0), rows).kernel
        except NoSignal:
            return np.zeros((rows.features[0].size, 0), "float32")

    def _fit(self, draft: Draft, slot: Slot, likelihoods: list[Likelihood]) -> None:
        assert draft.sample is not None
        sample = head_sample(draft.sample, likelihoods[0], slot.fan_in, self.num_examples)
        all_rows = collect_rows(
            draft, [Target(slot, likelihood) for likelihood in likelihoods], sample, exact=False
        )
        features = all_rows[0].features[:NUM_SCALING_ROWS].reshape(-1, slot.fan_in).copy()
        mean = features.mean(axis=0)
        features -= mean

        def standardized(kernel: np.ndarray) -> np.ndarray:
            stddevs = (features @ kernel).std(axis=0)
            return kernel[:, stddevs > 0] / stddevs[stddevs > 0]

        scores = standardized(np.hstack(list(map(self._scores, all_rows))))
        if not scores.size:
            return
        count, random = slot.shape[-1], draft.random
        if 2 * scores.shape[1] > count:  # Keep the combinations of the scores that vary most.
            leading = np.linalg.svd(features @ scores, full_matrices=False)[2][: (count + 1) // 2]
            scores = standardized(scores @ leading.T)
        mixed = standardized(scores @ random.standard_normal((scores.shape[1], count), "float32"))
        noise = standardized(random.standard_normal((slot.fan_in, count), "float32"))
        kernel = np.sqrt(1 - self.noise) * mixed + np.sqrt(self.noise) * noise
        pairs = np.stack([scores, -scores], axis=-1).reshape(slot.fan_in, -1)[:, :count]
        kernel[:, : pairs.shape[1]] = pairs
        # Raw pixels stay large, since tiny weights would not survive the optimizer's first steps.
        draft.set_kernel(slot, kernel * max(1.0, features.std()))
        kernel = draft.kernel(slot)
        draft.set_bias(slot, -mean @ kernel)
        draft.priors[slot] = VarianceScalingPrior(float(np.sum(kernel**2) / count))
        draft.note(slot, "fitted", "carries a linear fit to the head")
