"""Keras's seeds, turned into NumPy generators."""

import random
from collections.abc import Callable

import keras
import numpy as np

from keras_gabor.backend import Tensor, outside_trace, to_numpy
from keras_gabor.checks import invalid

type Seed = int | keras.random.SeedGenerator | np.random.Generator | None


def default_seed() -> int:
    """Draw from Python's generator, so that `keras.utils.set_random_seed` governs it."""
    return random.randint(1, 10**9)


def make_generator(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    if isinstance(seed, keras.random.SeedGenerator):
        with outside_trace():
            state = keras.ops.convert_to_numpy(seed.next())
        return np.random.default_rng([int(word) % 2**32 for word in state])
    if seed is not None and not isinstance(seed, int | np.integer):
        raise invalid("seed", "an integer, a `keras.random.SeedGenerator` or None", seed)
    return np.random.default_rng(default_seed() if seed is None else int(seed) % 2**64)


def sample_on_host(sample: Callable[..., Tensor], generator: np.random.Generator) -> np.ndarray:
    """Call a TFP `sample` method, with a seed from `generator`."""
    seed = generator.integers(2**31, size=2, dtype="int32")
    with outside_trace():
        return to_numpy(sample(seed=keras.ops.convert_to_tensor(seed)))
