"""The Gabor nearest to each filter of a kernel."""

import dataclasses

import keras
import numpy as np
from scipy import optimize

from keras_gabor.backend import Tensor
from keras_gabor.network.slots import read_kernel
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.function import gabor_pair
from keras_gabor.priors.gabor.planes import Planes
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.priors.gabor.settings import GaborSettings
from keras_gabor.priors.spatial import frequency_response, grid

NUM_COMPONENTS = 2048  # Far more than a penalty uses, since the search is made once.
NUM_STARTS = 2  # Least squares finds a local optimum, so try the second nearest component too.
MAX_EVALUATIONS = 25  # Bounds the time spent on a filter that is no Gabor.
# The parameters that shape a Gabor, by its number of axes.
NAMES = {
    1: ("wavelength", "sigma"),
    2: ("wavelength", "sigma", "orientation", "aspect"),
    3: ("wavelength", "sigma", "orientation", "aspect", "tilt"),
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The Gabor nearest to each filter. The filters are on the last axis of each array.

    Attributes:
        orientation: In `[0, π)`. It is 0 for a 1D filter.
        wavelength: In pixels or samples.
        phase: In `[-π, π]`, with the sign of the strongest channel taken as positive.
        sigma: In pixels or samples.
        aspect: As in `GaborPrior`. It is 1 for a 1D filter.
        explained: The share of the filter's power that its Gabor accounts for.
        kernel: The Gabors themselves, `(*size, channels, filters)`.
        tilt: In `[-π/2, π/2]`. It is 0 unless the filter is 3D.
        offset: The Gabor's centre, `(axes, filters)`, with the kernel's last axis first. It is
            fitted for 1D filters, and where the prior has an `offset`.
        frequencies: For 1D filters, from 0 to 0.5 cycles a sample. Otherwise None.
        response: The gain of each given filter at those, `(frequencies, filters)`, or None.
    """

    orientation: np.ndarray
    wavelength: np.ndarray
    phase: np.ndarray
    sigma: np.ndarray
    aspect: np.ndarray
    explained: np.ndarray
    kernel: np.ndarray
    tilt: np.ndarray
    offset: np.ndarray
    frequencies: np.ndarray | None = None
    response: np.ndarray | None = None


def _latents(sampler: Sampler, values: np.ndarray) -> dict[str, np.ndarray]:
    """Name the rows of `(parameters, filters)`. Any rows past the shape's own are the offset."""
    names = NAMES[len(sampler.size)]
    latents = dict(zip(names, values, strict=False))
    if len(values) > len(names):
        latents["offset"] = values[len(names) :]
    return latents


def _project(sampler: Sampler, values: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fit the Gabor of these settings to a `(pixels, channels)` filter, with its coefficients."""
    latents = _latents(sampler, values[:, None])
    pair = np.hstack(gabor_pair(np, sampler.size, latents, sampler.lowpass))
    coefficients = np.linalg.lstsq(pair, target, rcond=1e-6)[0]
    return pair @ coefficients, coefficients


def _component_starts(sampler: Sampler, kernel: np.ndarray) -> np.ndarray:
    """Return `(filters, starts, parameters)`: the prior's components nearest to each filter."""
    components = sampler.components
    rows = [components[name] for name in NAMES[len(sampler.size)]]
    table = np.vstack([*rows, *components.get("offset", [])]).T
    filters = kernel.reshape(sampler.num_pixels, sampler.channels, -1)
    powers = Planes(sampler.pairs).powers(np, filters)
    return table[np.argsort(powers, axis=0)[-NUM_STARTS:].T]


def _signal_starts(kernel: np.ndarray) -> np.ndarray:
    """Return the same for 1D filters, from each one's spectrum and envelope.

    A long filter's band is so narrow that it could fall between all of the prior's components.
    """
    frequencies, gains = frequency_response(kernel)
    wavelengths = 1 / frequencies[1:][gains[1:].argmax(axis=0)]
    times = grid(kernel.shape[:1]).T
    powers = np.sum(kernel**2, axis=1) + 1e-30
    powers /= powers.sum(axis=0)
    centres = np.sum(powers * times, axis=0)
    sigmas = np.sqrt(2 * np.sum(powers * (times - centres) ** 2, axis=0))
    # Noise widens that estimate, so a narrower envelope is the second start.
    starts = [[wavelengths, sigmas / narrowing, centres] for narrowing in (1, 3)]
    return np.transpose(starts, (2, 0, 1))


def _refine(sampler: Sampler, starts: np.ndarray, target: np.ndarray) -> np.ndarray:
    width, names = sampler.width, NAMES[len(sampler.size)]
    limits = {"wavelength": (2.0, 20 * width), "sigma": (0.3, 10 * width), "aspect": (0.0, 10.0)}
    bounds = [limits.get(name, (-np.inf, np.inf)) for name in names]
    reach = max(sampler.size) / 2
    low, high = np.transpose(bounds + [(-reach, reach)] * (starts.shape[1] - len(names)))
    unit = target / (np.linalg.norm(target) or 1)

    def residual(values: np.ndarray) -> np.ndarray:
        return (_project(sampler, values, unit)[0] - unit).ravel()

    fits = [
        optimize.least_squares(
            residual, start, bounds=(low, high), x_scale="jac", max_nfev=MAX_EVALUATIONS
        )
        for start in np.clip(starts, low, high)
    ]
    return _with_least_angles(min(fits, key=lambda fit: fit.cost).x, names)


def _with_least_angles(values: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """A wave and its reverse span one plane, so half of the directions are enough."""
    values = values.copy()
    if "orientation" in names:
        index = names.index("orientation")
        half_turns, values[index] = divmod(values[index], np.pi)
        if "tilt" in names:
            index = names.index("tilt")
            values[index] = np.arctan(np.tan(values[index] * (-1) ** half_turns))
    return values


def _phase(coefficients: np.ndarray) -> float:
    """The phase that the channels share, given their `(2, channels)` cosines and sines."""
    carrier, _, gains = np.linalg.svd(coefficients, full_matrices=False)
    strongest = gains[0, np.abs(gains[0]).argmax()]
    cos, sin = carrier[:, 0] * np.sign(strongest)
    return np.arctan2(-sin, cos)


def explain(prior: GaborSettings, source: Tensor | keras.layers.Layer) -> Explanation:
    """Guess each filter's parameters, and refine them by least squares."""
    kernel = read_kernel(source).astype("float64")
    settings = dataclasses.replace(prior, scale=2.0, density=GaborDensity(NUM_COMPONENTS))
    sampler = Sampler(settings, kernel.shape)
    is_signal = len(sampler.size) == 1
    starts = _signal_starts(kernel) if is_signal else _component_starts(sampler, kernel)
    targets = kernel.reshape(sampler.num_pixels, sampler.channels, -1).transpose(2, 0, 1)

    rows, fits, phases, shares = [], [], [], []
    for guesses, target in zip(starts, targets, strict=True):
        values = _refine(sampler, guesses, target)
        fit, coefficients = _project(sampler, values, target)
        rows.append(values)
        fits.append(fit)
        phases.append(_phase(coefficients))
        shares.append(np.sum(fit**2) / (np.sum(target**2) or 1))

    count = sampler.count
    found = {
        "orientation": np.zeros(count),
        "aspect": np.ones(count),
        "tilt": np.zeros(count),
        "offset": np.zeros((len(sampler.size), count)),
        **_latents(sampler, np.transpose(rows)),
    }
    if is_signal:
        found["frequencies"], found["response"] = frequency_response(kernel)
    gabors = np.stack(fits, axis=-1).reshape(kernel.shape)
    return Explanation(phase=np.array(phases), explained=np.array(shares), kernel=gabors, **found)
