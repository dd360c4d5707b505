"""The range of one Gabor parameter, in pixels or in filter widths."""

import functools
from typing import Any

import numpy as np

from keras_gabor.checks import check_number, invalid
from keras_gabor.priors.distributions.configs import as_distribution
from keras_gabor.priors.distributions.sources import is_tfp_distribution
from keras_gabor.seeds import sample_on_host

type Length = float | str
type Range = Any  # A `(low, high)` pair of lengths, one length, or a TFP distribution.


def pixels(length: Length, width: float) -> float:
    """Resolve a length: `"0.5w"` is half of the filter's width."""
    return float(length[:-1]) * width if isinstance(length, str) else length


def check_length(name: str, value: object, low: float = -np.inf, above: bool = False) -> Length:
    if not isinstance(value, str):
        return check_number(name, value, low, above=above)
    try:
        widths = float(value[:-1] if value.endswith("w") else "")
    except ValueError:
        raise invalid(name, "a number, or a count of filter widths like '0.5w'", value) from None
    check_number(name, widths, low, above=above)
    return value


def check_range(name: str, value: Range, low: float = -np.inf, above: bool = False) -> Range:
    if isinstance(value, dict) or is_tfp_distribution(value):
        distribution = as_distribution(value)
        if len(distribution.batch_shape) + len(distribution.event_shape):
            raise invalid(name, "a distribution over one number", value)
        return distribution
    if hasattr(value, "__array__"):  # An array or a tensor, of one number or of two.
        value = np.asarray(value).tolist()
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise invalid(name, "a (low, high) pair, a number or a TFP distribution", value)
    first, last = (check_length(name, bound, low, above) for bound in pair)
    if type(first) is type(last) and pixels(first, 1) > pixels(last, 1):
        raise invalid(name, "a (low, high) pair with low <= high", value)
    return first, last


def bounds(pair: tuple[Length, Length], width: float) -> tuple[float, float]:
    # Pixels and widths can cross on a very small filter; the pixels then hold.
    low, high = pixels(pair[0], width), pixels(pair[1], width)
    return (min(low, high), high) if isinstance(pair[0], str) else (low, max(low, high))


def quantile(value: Range, levels: np.ndarray, width: float, log: bool = False) -> np.ndarray:
    """Map numbers in [0, 1) on to the range: evenly, or evenly in the logarithm."""
    if not isinstance(value, tuple):
        # From draws, since many distributions have no quantile function.
        draws = sample_on_host(functools.partial(value.sample, 16384), np.random.default_rng(0))
        return np.quantile(draws, levels)
    low, high = bounds(value, width)
    return low * (high / low) ** levels if log else low + (high - low) * levels
