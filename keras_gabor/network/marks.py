"""A mark in the last bits of the weights that `initialize` sets.

It survives saving, copying and a change of back end, and any training erases it. So a layer that
only `initialize` has set can be told from a trained one, with nothing added to the model.
"""

import numpy as np

MAX_CHECKED = 4096  # Training moves nearly every weight, so the first ones are enough.


def _bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the values' bits, the pattern that their last ones should have, and its width."""
    bits = values.reshape(-1).view(f"uint{8 * values.itemsize}")
    # Four bits move a float32 by two parts in a million. A 16-bit float can spare only one.
    width = 4 if values.itemsize > 2 else 1
    cycle = np.array([9, 4, 15, 3, 6, 12, 1], bits.dtype) % (1 << width)
    return bits, np.tile(cycle, len(bits) // len(cycle) + 1)[: len(bits)], width


def marked(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return a marked copy of `values`, in a variable's `dtype`. Zeros stay zero."""
    values = np.array(values, dtype, order="C")
    bits, pattern, width = _bits(values)
    np.copyto(bits, (bits >> width << width) | pattern, where=values.reshape(-1) != 0)
    return values


def marked_bits(values: np.ndarray) -> int:
    """Return how many bits bear the mark out, or 0 if any contradicts it."""
    values = np.ascontiguousarray(values.reshape(-1)[:MAX_CHECKED])
    bits, pattern, width = _bits(values)
    matches = (bits % (1 << width) == pattern)[values != 0]
    return width * len(matches) if matches.all() else 0
