"""Which layers are fresh, and which hold trained weights.

Keras has no flag for it, so each weight is compared with what its initializer would have made.
"""

import enum
import math
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import to_numpy
from keras_gabor.network.initializers import WhiteNoise, constant_start, initializer_of, white_noise
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.marks import marked_bits
from keras_gabor.network.slots import Kernels, own_weights

MIN_MARKED_BITS = 16  # Trained weights match this many by chance once in 65,536 times.
MAX_Z_SCORE = 6.0  # White noise passes each test of it all but once in a billion times.
MAX_TESTED = 2**18
# A pass in training mode moves these, though nothing has been learned.
STATISTICS = ("moving_", "renorm_", "vector_u")


class State(enum.StrEnum):
    FRESH = "as its own initializers left it"
    SET = "as `initialize` left it"
    TRAINED = "trained, loaded or set by hand"


def is_unlike(noise: WhiteNoise, values: np.ndarray) -> bool:
    """Test the values' range, mean and variance, and the likeness of neighbouring rows."""
    rows = values.reshape(-1, values.shape[-1]) / noise.deviation
    rows = rows[: MAX_TESTED // rows.shape[1] + 2]
    # PyTorch's truncated normal lets a rare value through, and 16-bit floats round outwards.
    outliers = np.sum(np.abs(rows) > 1.004 * noise.limit / noise.deviation)
    is_uniform = noise.limit < 2 * noise.deviation
    if outliers > (0 if is_uniform else 1 + 1e-4 * rows.size):
        return True
    lag = values.shape[-2] if values.ndim > 2 else 1  # The next pixel of the same filter.
    products = rows[lag:] * rows[:-lag]
    scores = [
        rows.mean() * math.sqrt(rows.size),
        (np.mean(rows**2) - 1) * math.sqrt(rows.size / 2),
        products.sum() / math.sqrt(products.size + 1),
    ]
    return not np.abs(scores).max() < MAX_Z_SCORE


def _weight_state(layer: Any, weight: Any) -> State | None:
    """Return what one weight shows, or None if it could be either."""
    stored = np.asarray(ops.convert_to_numpy(weight))
    if bits := marked_bits(stored):
        return State.SET if bits >= MIN_MARKED_BITS else None
    values = to_numpy(stored)
    if (start := constant_start(layer, weight)) is not None:
        return State.FRESH if np.array_equal(values, start) else State.TRAINED
    initializer = initializer_of(layer, weight)
    noise = white_noise(initializer, values.shape)
    if noise is None:
        return None
    if is_unlike(noise, values):
        return State.TRAINED
    if isinstance(initializer.seed, int):  # It repeats its draw, until the model is loaded anew.
        start = to_numpy(initializer(values.shape, dtype=weight.dtype))
        if np.array_equal(values, start):
            return State.FRESH
        cosine = np.vdot(values, start) / (np.linalg.norm(values) * np.linalg.norm(start) + 1e-30)
        if cosine > min(MAX_Z_SCORE / math.sqrt(values.size), 0.95):
            return State.TRAINED
    return None


def _layer_state(layer: Any) -> State | None:
    states = set()
    # The smallest first, since a bias that has moved settles it.
    for weight in sorted(own_weights(layer), key=lambda weight: math.prod(weight.shape)):
        if "float" not in weight.dtype:
            continue
        state = _weight_state(layer, weight)
        if state is State.TRAINED and not weight.name.startswith(STATISTICS):
            return state
        if state is not State.TRAINED:
            states.add(state)
    return next((state for state in (State.SET, State.FRESH) if state in states), None)


def layer_states(kernels: Kernels) -> dict[int, State]:
    """Return the state of each layer that has weights of its own, by the layer's `id`.

    A loaded kernel that has no bias, and still looks like noise, goes with its neighbours.
    """
    model = kernels.model
    layers = [layer for layer in [*kernels.layers.values(), model] if own_weights(layer)]
    shown = [_layer_state(layer) for layer in layers]
    certain = [index for index, state in enumerate(shown) if state is not None]
    optimizer = getattr(model, "optimizer", None)
    has_stepped = optimizer is not None and int(to_numpy(optimizer.iterations)) > 0

    def inferred(index: int) -> State:
        before = [i for i in certain if i < index][-1:]
        after = [i for i in certain if i > index][:1]
        # A normalization trains along with the kernel before it.
        if after and kind_of(layers[after[0]]).name in ("batch_norm", "normalization"):
            before = []
        neighbours = [shown[i] for i in before + after]
        is_trained = State.TRAINED in neighbours if neighbours else has_stepped
        return State.TRAINED if is_trained else State.FRESH

    return {id(layer): shown[i] or inferred(i) for i, layer in enumerate(layers)}
