"""Collecting the rows that a layer is fitted to: its inputs in training, beside the targets."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import Layer

from keras_gabor.backend import widen
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.network.forward import forward
from keras_gabor.network.hooks import channels_last
from keras_gabor.network.patches import Patches, nearest
from keras_gabor.network.slots import Slot
from keras_gabor.network.weights import Weights
from keras_gabor.start.draft import Draft
from keras_gabor.start.passes import measure
from keras_gabor.start.sampling import Sample
from keras_gabor.start.solvers.rows import Noise, NoSignal, Rows, target_matrix

MAX_POSITIONS = 60_000
MAX_POSITION_VALUES = 2**24
# Noise is measured on an eighth of the sample, or on more where that costs next to nothing.
MIN_NOISY_EXAMPLES, MAX_NOISY_EXAMPLES = 16, 512
CHEAP_ACTIVATIONS = 2**23

# Some examples, by their indices, and the layers that use the batch's statistics on them.
type Mode = tuple[np.ndarray, Sequence[Layer]]


@dataclasses.dataclass(frozen=True)
class Target:
    """A layer to be fitted to a task. A slot of None is a head that will follow the model."""

    slot: Slot | None
    likelihood: Likelihood


class _Collector:
    """Gathers one target's rows, batch by batch."""

    def __init__(self, target: Target, num_examples: int) -> None:
        self._slot, self._likelihood = target.slot, target.likelihood
        self._num_examples = num_examples
        self._random = np.random.default_rng(0)
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._features = np.empty((0, 0), "float32")
        self._count = 0

    def add(self, rows: np.ndarray, batch: Batch, maps: np.ndarray, mask: np.ndarray) -> None:
        targets, weights = self._likelihood.read(batch, mask)
        weights[len(np.unique(rows)) :] = 0  # Repeats that only fill the batch.
        patches = Patches(self._slot and self._slot.layer, maps)
        chosen = np.flatnonzero(weights)
        if not len(chosen):
            return
        if self._likelihood.is_per_position:
            width = self._slot.fan_in if self._slot else maps.shape[-1]
            budget = min(MAX_POSITIONS, MAX_POSITION_VALUES // width)
            share = math.ceil(budget * len(rows) / self._num_examples)
            # Each chosen position stands for the labelled ones that were passed over.
            weights = weights * max(len(chosen) / share, 1)
            chosen = np.sort(self._random.permutation(chosen)[:share])
            sources = nearest(chosen, weights.shape, patches.positions)
            if sources is None:
                raise NoSignal(f"Its positions do not map to the targets' {weights.shape[1:]}.")
            features = patches.take(sources)
        else:  # A layer that runs at each position, and is then pooled, acts on the mean patch.
            pooled = patches.pooled()
            features = pooled.reshape(len(rows), -1, pooled.shape[1]).mean(axis=1)[chosen]
        targets = targets.reshape(weights.size, -1)[chosen]
        examples = rows[chosen // weights[0].size]
        self._parts.append((targets, weights.ravel()[chosen], examples))
        self._append(features, expected=len(features) * self._num_examples // len(rows))

    def _append(self, features: np.ndarray, expected: int) -> None:
        """Fill one array, since joining many would need twice the memory."""
        end = self._count + len(features)
        if end > len(self._features):
            size = max(end, expected, 2 * self._count)
            size = size if self._likelihood.is_per_position else self._num_examples
            grown = np.empty((size, features.shape[1]), "float32")
            grown[: self._count] = self._features[: self._count].reshape(-1, features.shape[1])
            self._features = grown
        self._features[self._count : end] = features
        self._count = end

    @property
    def features(self) -> np.ndarray:
        return self._features[: self._count]

    def rows(self, sample: Sample) -> Rows:
        if not self._parts:
            raise NoSignal("No target has a weight above zero.")
        likelihood = self._likelihood
        targets, weights, examples = map(np.concatenate, zip(*self._parts, strict=True))
        targets = target_matrix(targets, likelihood.width, likelihood.family)
        real_weights = weights * sample.importance[examples]
        strata = sample.strata[examples]
        if not likelihood.has_one_class or likelihood.index != sample.output:
            return Rows(self.features, targets, real_weights, likelihood.family)
        # Rare classes are learned best from a balanced sample. The bias makes up for the balance.
        balanced = weights * np.bincount(strata)[strata] / np.bincount(strata, weights)[strata]
        frequencies = targets.T @ real_weights / real_weights.sum()
        return Rows(self.features, targets, balanced, likelihood.family, frequencies)


def _features(
    draft: Draft, targets: Sequence[Target], batch_norms: Sequence[Layer], noise: bool
) -> Callable[[Weights, Any], Any]:
    """Return a function for `measure`: each target's inputs, and the outputs' masks."""
    layers = [target.slot and target.slot.layer for target in targets]
    options: dict[str, Any] = {"batch_norms": batch_norms, "noise": noise}

    def function(weights: Weights, x: Any) -> Any:
        result = forward(draft.structure.model, x, weights, watch=filter(None, layers), **options)
        inputs = [
            channels_last(layer, result.calls[layer][-1].inputs) if layer else result.outputs[0]
            for layer in layers
        ]
        return list(map(widen, inputs)), result.masks

    return function


def batch_norm_modes(draft: Draft, count: int) -> list[Mode]:
    """Deal examples out to the modes in which a head will get its features.

    Trained batch norm keeps its moving statistics, though training will use each batch's. A quarter
    of the examples get the former, so that the head suits both, and the drift between them.
    """
    notes = {layer: draft.notes.get(layer) for layer in draft.structure.batch_norms}
    unset = [layer for layer, note in notes.items() if not note or note.action != "fitted"]
    rows = np.arange(count)
    if not unset or count < 4:
        return [(rows, [])]
    return [(rows[: count // 4], []), (rows[count // 4 :], unset)]


def _collect(
    draft: Draft, targets: Sequence[Target], sample: Sample, modes: Sequence[Mode], noise: bool
) -> list[_Collector]:
    collectors = [_Collector(target, len(sample)) for target in targets]
    for part, batch_norms in modes:
        function = _features(draft, targets, batch_norms, noise)
        for rows, batch, (inputs, masks) in measure(draft, sample.examples[part], function):
            for collector, target, maps in zip(collectors, targets, inputs, strict=True):
                collector.add(part[rows], batch, maps, masks[target.likelihood.index])
    return collectors


def _noises(
    draft: Draft, targets: Sequence[Target], sample: Sample, batch_norms: Sequence[Layer]
) -> list[Noise | None]:
    """Run some examples with and without the noise of training, and compare the features."""
    if not draft.structure.has_noise:
        return [None] * len(targets)
    count = max(len(sample) // 8, CHEAP_ACTIVATIONS // draft.structure.activation_size)
    few = sample.balanced(np.clip(count, MIN_NOISY_EXAMPLES, MAX_NOISY_EXAMPLES))
    modes = [(np.arange(len(few)), batch_norms)]
    clean, noisy = (
        [collector.features for collector in _collect(draft, targets, few, modes, noise)]
        for noise in (False, True)
    )
    return [Noise.measure(*pair) for pair in zip(clean, noisy, strict=True)]


def collect_rows(
    draft: Draft, targets: Sequence[Target], sample: Sample, *, exact: bool = True
) -> list[Rows]:
    """Return each target's rows, with the noise that training will add to them.

    Args:
        exact: False if fresh batch norm does not have its moving statistics yet.
    """
    structure = draft.structure
    modes = batch_norm_modes(draft, len(sample))
    if not exact:
        modes = [(np.arange(len(sample)), structure.batch_norms)]
    collectors = _collect(draft, targets, sample, modes, noise=False)
    noises = _noises(draft, targets, sample, modes[0][1])
    results = []
    for target, collector, noise in zip(targets, collectors, noises, strict=True):
        rows = collector.rows(sample)
        map_shape = structure.unflattened(target.slot, rows.features.shape[1])
        features = rows.features.reshape(-1, *map_shape)
        use_bias = target.slot is None or target.slot.has_free_bias
        rows = dataclasses.replace(rows, features=features, use_bias=use_bias, noise=noise)
        results.append(dataclasses.replace(rows, num_examples=len(sample)))
    return results
