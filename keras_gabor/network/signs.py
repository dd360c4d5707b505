"""What one weight shows of its past, when it is compared with its initializer."""

import enum
import math

import numpy as np
from keras import Layer, Variable

from keras_gabor.backend import to_numpy
from keras_gabor.network.initializers import (
    WhiteNoise,
    constant_start,
    initializer_of,
    is_built_in,
    prior_of,
    white_noise,
)

UNLIKE_NOISE = 6.0  # A z-score that white noise passes all but once in a billion times.
LIKE_NOISE = 4.0  # Between the two, values are neither surely trained nor surely noise.
MIN_TESTED = 64  # Fewer values would pass for noise, whatever they were.
MAX_TESTED = 2**18  # More would add time, and show little else.
MAX_COSINE = 0.95  # A few values can be this near to their own draw only if they began there.
MIN_DISTINCT_SHARE = 0.7  # Of 64 values of noise, even in bfloat16, nine in ten differ in size.


class Sign(enum.Enum):
    CONSTANT = "It holds its constant start."
    DRAW = "It holds the draw that its initializer made in this program."
    SEEDED_DRAW = "It holds its initializer's draw, which is the same in every program."
    NOISE = "It is not its initializer's draw, but it passes for another."
    FOREIGN = "It is not its initializer's draw, and no test can say more."
    PATTERN = "Its values repeat, as those of a designed filter do."
    MOVED = "It has left its start."
    NONE = "Nothing is known of its start."


def z_score(noise: WhiteNoise, values: np.ndarray) -> float:
    """The worst test of the values' range, mean and variance, and of their rows' correlation."""
    rows = values.reshape(-1, values.shape[-1]) / noise.stddev
    rows = rows[: MAX_TESTED // rows.shape[1] + 2]
    # PyTorch's truncated normal lets a rare value through, and 16-bit floats round outwards.
    outliers = np.sum(np.abs(rows) > 1.004 * noise.limit / noise.stddev)
    is_uniform = noise.limit < 2 * noise.stddev
    if outliers > (0 if is_uniform else 1 + 1e-4 * rows.size):
        return math.inf
    lag = values.shape[-2] if values.ndim > 2 else 1  # The next pixel of the same filter.
    products = rows[lag:] * rows[:-lag]
    scores = [
        rows.mean() * math.sqrt(rows.size),
        (np.mean(rows**2) - 1) * math.sqrt(rows.size / 2),
        products.sum() / math.sqrt(products.size + 1),
    ]
    return float(np.nan_to_num(np.abs(scores).max(), nan=math.inf))


def _repeats(values: np.ndarray) -> bool:
    # One filter after another. Zeros say nothing, since a trained kernel may have been pruned.
    sizes = np.abs(values.T.flat[: 16 * MIN_TESTED])
    sizes = sizes[sizes > 0][:MIN_TESTED]
    return len(np.unique(sizes)) <= MIN_DISTINCT_SHARE * len(sizes)


def _is_near(values: np.ndarray, draw: np.ndarray) -> bool:
    cosine = np.vdot(values, draw) / (np.linalg.norm(values) * np.linalg.norm(draw) + 1e-30)
    return cosine > min(UNLIKE_NOISE / math.sqrt(values.size), MAX_COSINE)


def sign_of(layer: Layer, weight: Variable) -> Sign:
    if (start := constant_start(layer, weight)) is not None:
        return Sign.CONSTANT if np.array_equal(to_numpy(weight), start) else Sign.MOVED
    initializer = initializer_of(layer, weight)
    if not (is_built_in(initializer) or prior_of(initializer)):
        return Sign.NONE
    values, noise = to_numpy(weight), white_noise(initializer, tuple(weight.shape))
    score = 0.0 if noise is None else z_score(noise, values)
    # It repeats its draw, until the model is loaded anew.
    can_repeat = isinstance(getattr(initializer, "seed", None), int)
    if can_repeat and score < UNLIKE_NOISE:
        draw = to_numpy(initializer(values.shape, dtype=weight.dtype))
        if np.array_equal(values, draw):
            return Sign.DRAW if initializer.get_config()["seed"] is None else Sign.SEEDED_DRAW
        # A fitted head's draws all lie near its mean, so nearness shows nothing of them.
        if noise is not None and _is_near(values, draw):
            return Sign.MOVED
    if _repeats(values):
        return Sign.PATTERN
    if score >= UNLIKE_NOISE:
        return Sign.MOVED
    if noise is None or score > LIKE_NOISE or values.size < MIN_TESTED:
        return Sign.FOREIGN
    # A seed generator has moved on, so that passing for its draw is all that a weight can do.
    return Sign.NOISE if can_repeat else Sign.NONE
