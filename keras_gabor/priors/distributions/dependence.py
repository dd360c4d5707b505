"""Which number of each latent each term of a log density depends on, found by changing them."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.priors.distributions.latents import Latent

NONE, SEVERAL = -1, -2
STEP = 0.25  # Far above rounding, and too small to reach a value that overflows.

# For one array of terms, by latent: each term's index into that latent, or NONE or SEVERAL.
type Owners = dict[str, np.ndarray]
type Free = dict[str, np.ndarray]


def _settings(latents: list[Latent]) -> Iterator[Free]:
    """Yield points to start from.

    A discrete latent may switch another off, so it takes each of its outcomes. And a step may
    leave a term the same by accident, so the others take two values.
    """
    discrete = {each.name: each.outcomes for each in latents if each.outcomes is not None}
    for shift, *outcomes in itertools.product((0, -STEP), *discrete.values()):
        free = {latent.name: latent.typical + np.float32(shift) for latent in latents}
        for name, outcome in zip(discrete, outcomes, strict=True):
            free[name] = np.full_like(free[name], outcome)
        yield free


def _halves(latent: Latent) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each bit of an index into the latent, and which of its numbers have that bit."""
    indices = np.arange(latent.size).reshape(latent.shape)
    for index in range(max((latent.size - 1).bit_length(), 1)):
        bit = 1 << index
        yield bit, (indices & bit) > 0


def _owners_in(
    latent: Latent,
    evaluate: Callable[[Free], list[np.ndarray]],
    settings: list[Free],
    before: list[list[np.ndarray]],
) -> list[np.ndarray]:
    """A term of one number changes with just one half at each bit, which spells its index."""
    ones = [np.zeros(array.shape, "int64") for array in before[0]]
    zeros = [np.zeros(array.shape, "int64") for array in before[0]]
    for free, arrays in zip(settings, before, strict=True):
        old = free[latent.name]
        new = old + STEP if latent.outcomes is None else np.full_like(old, latent.outcomes[0])
        for bit, has_bit in _halves(latent):
            for seen, half in ((ones, has_bit), (zeros, ~has_bit)):
                after = evaluate({**free, latent.name: np.where(half, new, old)})
                for bits, first, second in zip(seen, arrays, after, strict=True):
                    bits |= bit * (first != second)
    return [
        np.select([(one & zero) > 0, (one | zero) == 0], [SEVERAL, NONE], one)
        for one, zero in zip(ones, zeros, strict=True)
    ]


def find_owners(
    latents: list[Latent], evaluate: Callable[[Free], list[np.ndarray]]
) -> list[Owners]:
    """Return the owners of each array that `evaluate` returns. Unrelated latents are left out."""
    settings = list(_settings(latents))
    before = [evaluate(free) for free in settings]
    owners: list[Owners] = [{} for _ in before[0]]
    for latent in latents:
        found = _owners_in(latent, evaluate, settings, before)
        for owner, indices in zip(owners, found, strict=True):
            if (indices != NONE).any():
                owner[latent.name] = indices
    return owners


def summed_owners(owner: Owners, latents: list[Latent], rank: int) -> tuple[Shape, Owners]:
    """Return the axes that an array can be summed over at once, and its owners after that.

    Along those, all of the terms depend on the same numbers of these latents.
    """
    kept = {latent.name: owner[latent.name] for latent in latents if latent.name in owner}
    axes = tuple(
        axis
        for axis in range(rank)
        if not any(np.diff(indices, axis=axis).any() for indices in kept.values())
    )
    first = tuple(0 if axis in axes else slice(None) for axis in range(rank))
    return axes, {name: np.asarray(indices[first]) for name, indices in kept.items()}


def is_separable(latent: Latent, owners: list[Owners]) -> bool:
    """Whether the latent's numbers can each be integrated out alone."""
    return not any((each[latent.name] == SEVERAL).any() for each in owners if latent.name in each)


def without(latent: Latent, owners: list[Owners]) -> list[Owners]:
    """Return the owners once a separable latent is integrated out.

    The arrays that depended on it become the first, with a term for each of its numbers.
    """
    merged: Owners = {}
    dependent = [each for each in owners if latent.name in each]
    for name in {name for each in dependent for name in each} - {latent.name}:
        least = np.full(latent.size, np.iinfo("int64").max)
        most = np.full(latent.size, NONE)
        for each in dependent:
            if name in each:
                related = each[name] != NONE
                numbers = np.maximum(each[latent.name], 0)[related]
                np.minimum.at(least, numbers, each[name][related])
                np.maximum.at(most, numbers, each[name][related])
        merged[name] = np.where(least < most, SEVERAL, most)
    return [merged, *(each for each in owners if latent.name not in each)]
