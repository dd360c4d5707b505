"""A bounded sample of the data, with an equal share for each class.

An example's probability depends only on its class, and on how many of that class came before it. So
arrays and streams give the same sample, sorted by class or not, and it spans data that drifts.
"""

import dataclasses
import math
from typing import Self

import numpy as np
from keras import tree

from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.inputs.examples import Examples, Keeper
from keras_gabor.likelihoods.likelihood import Likelihood

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly over the unit interval.
MIN_PER_CLASS = 2
# A long stream costs time to decode, so reading stops after this many numbers.
MAX_VALUES_READ = 2**32
# One that does not give its length may have no end, so it gets less.
MAX_VALUES_OF_UNKNOWN_LENGTH = 2**28
# The most examples that are then read, or that are read in vain for a class not yet seen.
PATIENCE = 200_000


@dataclasses.dataclass(frozen=True)
class Sample:
    """Examples drawn from the data.

    Attributes:
        strata: Each example's class. Examples that have none share the last stratum.
        ranks: Each example's index among those of its stratum.
        counts: How many examples of each stratum were read.
        output: The index of the output whose classes they are.
        is_whole: Whether all of the data was read.
    """

    examples: Examples
    strata: np.ndarray
    ranks: np.ndarray
    counts: np.ndarray
    output: int
    is_whole: bool

    def __len__(self) -> int:
        return len(self.strata)

    def _leading(self, keys: np.ndarray, count: int) -> Self:
        rows = np.lexsort((self.strata, keys))[:count]
        rows = np.random.default_rng(0).permutation(rows)  # Batch norm needs mixed batches.
        return dataclasses.replace(
            self, examples=self.examples[rows], strata=self.strata[rows], ranks=self.ranks[rows]
        )

    def balanced(self, count: int) -> Self:
        """Return at most `count` examples, taking the classes in turn."""
        return self._leading(self.ranks, count)

    def natural(self, count: int) -> Self:
        """Return at most `count` examples, with the classes as frequent as in the data."""
        return self._leading((self.ranks + 0.5) / self.counts[self.strata], count)

    @property
    def importance(self) -> np.ndarray:
        """How many examples of the data each one stands for."""
        return self.counts[self.strata] / np.bincount(self.strata)[self.strata]


def ranks_in_group(groups: np.ndarray) -> np.ndarray:
    """How many earlier items belong to the same group as each item."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _has_weight(batch: Batch) -> np.ndarray:
    weights = tree.flatten(batch.weight)
    if any(weight is None for weight in weights):
        return np.ones(len(batch), bool)
    return np.any([np.reshape(weight, (len(batch), -1)).any(axis=1) for weight in weights], axis=0)


class _Reservoir:
    """Holds the examples of the least priority numbers in each stratum, up to its quota."""

    def __init__(self, data: Data, quotas: np.ndarray) -> None:
        self._keeper, self._quotas = Keeper(data), quotas
        self.counts = np.zeros(len(quotas), "int64")
        self._cutoffs = np.ones(len(quotas))
        self._held: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._num_added = 0

    def offer(self, batch: Batch, rows: np.ndarray, strata: np.ndarray) -> None:
        indices = self.counts[strata] + ranks_in_group(strata)
        priorities = (indices * GOLDEN_RATIO) % 1
        self.counts += np.bincount(strata, minlength=len(self.counts))
        chosen = priorities < self._cutoffs[strata]
        keys = self._keeper.keep(batch, rows[chosen])
        self._held.append((keys, strata[chosen], priorities[chosen]))
        self._num_added += len(keys)
        # Sorting is slow, so it waits for a good many new examples.
        if self._num_added > self._quotas[:-1].sum() / 8 + self._quotas[-1] / 8:
            self._prune()

    def _prune(self) -> np.ndarray:
        """Drop the examples beyond each quota, and return the ranks of the rest."""
        keys, strata, priorities = map(np.concatenate, zip(*self._held, strict=True))
        order = np.lexsort((priorities, strata))
        keys, strata, priorities = keys[order], strata[order], priorities[order]
        ranks = ranks_in_group(strata)
        is_last = ranks == self._quotas[strata] - 1
        self._cutoffs[strata[is_last]] = priorities[is_last]
        kept = ranks < self._quotas[strata]
        self._keeper.discard(keys[~kept])
        self._held, self._num_added = [(keys[kept], strata[kept], priorities[kept])], 0
        return ranks[kept]

    def sample(self, output: int, is_whole: bool) -> Sample:
        ranks = self._prune()
        keys, strata, _ = self._held[0]
        if not len(keys):
            raise ValueError("Every example has a weight of zero.")
        return Sample(self._keeper.examples(keys), strata, ranks, self.counts, output, is_whole)


def read_sample(data: Data, budget: int, likelihood: Likelihood | None = None) -> Sample:
    """Return about `budget` examples, leaving out those of weight zero.

    If there are classes, their labels are checked, and each class gets an equal share.
    """
    has_classes = likelihood and not likelihood.is_regression and not likelihood.is_per_position
    num_classes = max(likelihood.width, 2) if likelihood and has_classes else 0
    quota = max(budget // max(num_classes, 1), MIN_PER_CLASS)
    reservoir = _Reservoir(data, np.array([*[quota] * num_classes, budget]))
    size = data.first().example_size
    if data.num_batches is None:
        limit = max(min(MAX_VALUES_OF_UNKNOWN_LENGTH // size, PATIENCE), budget)
    else:
        limit = max(MAX_VALUES_READ // size, budget)
    num_read = last_new_class = 0
    is_whole = True
    for batch in data:
        rows = np.flatnonzero(_has_weight(batch))
        strata = (
            likelihood.classes(batch)
            if likelihood and has_classes
            else np.zeros(len(batch), "int64")
        )
        num_read += len(batch)
        if not reservoir.counts[strata[rows]].all():
            last_new_class = num_read
        reservoir.offer(batch, rows, strata[rows])
        # The data may be sorted by class, so look on for those that are missing.
        is_complete = reservoir.counts[:-1].all() or reservoir.counts[-1]
        gave_up = num_read - last_new_class > PATIENCE
        if data.is_stream and num_read > limit and (is_complete or gave_up):
            is_whole = False
            break
    return reservoir.sample(likelihood.index if likelihood else 0, is_whole)
