"""Gabor parameters as free numbers, in which an optimizer can take steps of any size."""

import math
from types import ModuleType

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.priors.gabor.function import Latents
from keras_gabor.priors.gabor.sampler import Sampler

# What a trained parameter may reach. The upper lengths are in filter widths. Saved layers depend
# on these numbers.
LIMITS = {"sigma": (0.3, 20.0), "wavelength": (0.9, 20.0), "aspect": (1e-4, 20.0)}
# How far a unit step of one weight moves its filter. For a plain kernel that is 1. SGD's
# effective rate grows as its square, and Adam's in proportion to it. At 3, SGD fails before
# it does on a plain kernel.
SENSITIVITY = 1.5
MAX_STEP_SIZE = 10.0  # For a parameter that barely matters at the start, but may come to.


def _log_limits(name: str, sampler: Sampler) -> tuple[float, float]:
    low, high = LIMITS[name]
    width = 1 if name == "aspect" else max(sampler.size)
    return math.log(low), math.log(high * width)


def to_free(sampler: Sampler, latents: Latents) -> dict[str, np.ndarray]:
    """Replace each bounded parameter with the logit of its position between its limits."""
    free = {name: np.asarray(value, "float64") for name, value in latents.items()}
    for name in LIMITS.keys() & free.keys():
        low, high = _log_limits(name, sampler)
        position = (np.log(free[name] + 1e-9) - low) / (high - low)
        position = np.clip(position, 1e-4, 1 - 1e-4)
        free[name] = np.log(position / (1 - position))
    return free


def from_free(xp: ModuleType, sampler: Sampler, free: Latents) -> dict[str, Tensor]:
    """Undo `to_free`."""
    latents = dict(free)
    for name in sorted(LIMITS.keys() & free.keys()):
        low, high = _log_limits(name, sampler)
        position = 0.5 + 0.5 * xp.tanh(0.5 * free[name])  # The sigmoid, which NumPy lacks.
        latents[name] = xp.exp(low + (high - low) * position)
    return latents


def render(xp: ModuleType, sampler: Sampler, latents: Latents) -> Tensor:
    """Return `(pixels, channels, filters)`, with each filter times its amplitude."""
    return sampler.render(xp, latents) * latents["amplitude"]


def step_sizes(sampler: Sampler, free: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return, for each parameter and filter, the step that moves the filter by `SENSITIVITY`.

    The parameters differ a hundredfold in their effect: a slight change of wavelength turns a long,
    fine filter into another. With one step size for all, SGD would diverge or Adam would stall.
    """

    def filters(free: Latents) -> np.ndarray:
        return render(np, sampler, from_free(np, sampler, free)).reshape(-1, sampler.count)

    step = 1e-4  # Of a finite difference, in float64.
    random = np.random.default_rng(0)
    start = filters(free)
    norms = np.linalg.norm(start, axis=0)
    # A weak filter may grow to the usual size, and must be stable there too.
    growth = np.maximum(np.sqrt(np.mean(norms**2)) / (norms + 1e-12), 1)
    result = {}
    for name, value in free.items():
        # Random signs measure all of a filter's channels at once.
        direction = random.choice([-1, 1], value.shape) / math.sqrt(value.size / sampler.count)
        moved = filters({**free, name: value + step * direction})
        sensitivities = np.linalg.norm(moved - start, axis=0) / step
        if name != "amplitude":
            sensitivities = sensitivities * growth
        result[name] = SENSITIVITY / np.maximum(sensitivities, SENSITIVITY / MAX_STEP_SIZE)
    return result
