"""Checks on arguments. Each error says what was expected and what was received."""

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from keras_gabor.backend import Shape

MAX_WEIGHTS = 2**28  # A gigabyte of float32, so that a damaged file cannot exhaust the memory.
MAX_NUMBER = 1e30  # Leaves room below float32's limit.


def invalid(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"`{name}` must be {expected}. Received: {name}={reprlib.repr(value)}")


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Return a finite number in `[low, high]`, or in `(low, high]` if `above`."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_valid = is_real and abs(value) < MAX_NUMBER and low <= value <= high
    if not is_valid or (above and value == low):
        limits = [f" {'above' if above else 'of at least'} {low:g}"] if low > -math.inf else []
        limits += [f" at most {high:g}"] if high < math.inf else []
        raise invalid(name, "a finite number" + " and".join(limits), value)
    return float(value)


def check_count(name: str, value: Any, low: int = 1, high: int = 2**31) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def check_choice[Value](name: str, value: Value, choices: Collection[object]) -> Value:
    if value not in list(choices):
        raise invalid(name, f"one of {list(choices)}", value)
    return value


def check_shape(shape: Iterable[Any], name: str = "shape") -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
    if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
        raise invalid(name, "a sequence of positive integers", shape)
    sizes = tuple(int(size) for size in sizes)
    if math.prod(sizes) > MAX_WEIGHTS:
        raise invalid(name, f"within the limit of {MAX_WEIGHTS:,} weights", shape)
    return sizes
