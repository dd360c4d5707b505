"""Turning the first hidden convolutions into discriminant filters."""

import dataclasses
from typing import Any, override

import numpy as np
import scipy

from keras_gabor.checks import check_count, check_number
from keras_gabor.network.patches import Patches, covariance
from keras_gabor.network.slots import Slot
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import activations, affordable
from keras_gabor.start.steps.stem import centre_taps, has_few_series, output_stddev

MAX_PATCH_SIZE = 1200  # The cost of the eigenvectors grows as its cube.
MAX_PATCHES = 15_000
PRINCIPAL_SHARE = 0.003  # Once the targets' directions run out, the principal ones follow.


def discriminant_directions(total: np.ndarray, between: np.ndarray, count: int) -> np.ndarray:
    """Return the unit vectors along which `between` is largest against a shrunk `total`."""
    shrunk = total + np.trace(total) / len(total) * np.eye(len(total))
    leading = (len(total) - count, len(total) - 1)
    vectors = scipy.linalg.eigh(between, shrunk, subset_by_index=leading)[1][:, ::-1]
    # An eigenvector's sign is arbitrary. Fix it, so that machines agree.
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    return vectors / np.linalg.norm(vectors, axis=0)


@dataclasses.dataclass(frozen=True)
class FitHiddenFilters(Step):
    """Fits the convolutions that follow the stem to the targets.

    Up to half of a layer's filters pass a channel on. The rest are the patch directions in which
    the targets' mean maps differ most, each with its negative, so that a ReLU loses nothing.

    Args:
        num_layers: How many convolutions to fit.
        noise: The share of each filter that is noise. Without it, a filter and its negative
            could stay tied under a symmetric activation.
        normalized_gain: As in `CalibrateStem`.
        num_examples: The most examples to measure.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitHiddenFilters(num_layers=1))
    """

    stage = Stage.HIDDEN
    num_layers: int = 3
    noise: float = 0.2
    normalized_gain: float = 3.0
    num_examples: int = 1000

    def __post_init__(self) -> None:
        check_count("num_layers", self.num_layers, low=0)
        check_number("noise", self.noise, 0)
        check_number("normalized_gain", self.normalized_gain, 0, above=True)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        if not draft.likelihoods:
            return
        others = [*draft.stems, *(likelihood.output.head for likelihood in draft.likelihoods)]
        hidden = [s for s in draft.structure.called if s in draft.priors and s not in others]
        for slot in [slot for slot in hidden if slot.num_pixels > 1][: self.num_layers]:
            if slot.is_plain and slot.fan_in <= MAX_PATCH_SIZE and not has_few_series(draft, slot):
                self._fit(draft, slot)

    def _statistics(self, draft: Draft, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """Return some patches, and some of the maps by which each target moves the mean map."""
        assert draft.sample is not None
        examples = draft.sample.balanced(affordable(draft, slot, self.num_examples)).examples
        patches, seen = [], []
        products: Any = 0.0
        sums: Any = None
        for found in activations(draft, slot, examples):
            batch, maps = found.batch, found.inputs
            share = MAX_PATCHES * len(batch) // len(examples) + 1
            patches.append(Patches(slot.layer, maps).sample(share, draft.random))
            # The model may have folded another axis into the batch.
            maps = maps.reshape(len(batch), -1, *maps.shape[1:]).mean(axis=1)
            if sums is None:
                sums = np.zeros_like(maps[0])
            if maps.shape[1:] == sums.shape:
                seen.append(draft.likelihoods[0].columns(batch).astype("float32"))
                products += np.tensordot(seen[-1], maps, (0, 0))
                sums += maps.sum(axis=0)
        targets = np.concatenate(seen)
        covariances = (products - np.multiply.outer(targets.mean(axis=0), sums)) / len(targets)
        scales = 1 / np.maximum(targets.std(axis=0), 1e-20)
        effects = (covariances.T * scales).T * np.float32(np.sqrt(len(scales)))
        return np.concatenate(patches), Patches(slot.layer, effects).sample(
            MAX_PATCHES, draft.random
        )

    def _fit(self, draft: Draft, slot: Slot) -> None:
        patches, effects = self._statistics(draft, slot)
        total = covariance(patches)
        if not np.trace(total) > 1e-12 * np.mean(patches**2):  # The maps are dead.
            return
        channels, count = slot.shape[-2:]
        num_passed = min(channels, count // 2)
        num_pairs = min((count - num_passed + 1) // 2, slot.fan_in)
        between = covariance(effects) + PRINCIPAL_SHARE * total
        vectors = discriminant_directions(total, between, num_pairs)
        vectors /= np.sqrt(np.sum(vectors * (total @ vectors), axis=0).mean())
        pairs = np.stack([vectors, -vectors], axis=-1).reshape(slot.fan_in, -1)

        passing = centre_taps(slot)[:, :num_passed]
        passing /= np.sqrt(np.diag(total) @ passing + 0.01 * np.diag(total).mean())
        chosen = np.hstack([passing, pairs])[:, :count]
        kernel = draft.random.standard_normal((slot.fan_in, count))
        kernel[:, : chosen.shape[1]] *= self.noise
        kernel[:, : chosen.shape[1]] += chosen / np.sqrt(np.mean(chosen**2))

        stddev = np.sqrt(np.sum(kernel * (total @ kernel), axis=0).mean())
        wanted = output_stddev(draft, slot, np.sqrt(np.diag(total).mean()), self.normalized_gain)
        draft.set_kernel(slot, kernel * wanted / stddev)
        kernel = draft.kernel(slot)
        is_centred = np.arange(count) >= num_passed
        draft.set_bias(slot, -patches.mean(axis=0) @ kernel * is_centred)
        draft.priors[slot] = VarianceScalingPrior(float(np.sum(kernel**2) / count))
        draft.note(slot, "fitted", "filters that tell the targets apart")
