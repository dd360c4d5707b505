"""Maximum likelihood for a Gabor prior, on trained filters."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize, special

from keras_gabor.network.slots import read_kernel
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.mixture import Mixture
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.priors.gabor.settings import GaborSettings

NUM_COMPONENTS = 2048  # Trained filters vary in offset and envelope too, so they need many.
MAX_KINDS, FILTERS_PER_KIND = 8, 6  # A kind has five numbers to fit.
START_SLACK = (0.1, 0.6)  # Noise levels for the first guess: clean Gabors, and rough ones.
MAX_FILTERS = 192  # Bounds the time, which grows with the number of filters.
NUM_ROUNDS, NUM_EM_STEPS = 4, 15  # Each round but the first also fits the geometry.
MIN_SHARE = 1e-4  # Stops a kind from collapsing on to one filter.
# Each geometric setting: its start and its bounds. Lengths are logarithms, in widths.
GEOMETRY = np.array([
    (-2.0, -3.5, 0.5),  # the least sigma
    (-0.8, -3.5, 1.0),  # the greatest sigma
    (0.9, 0.3, 3.0),  # the least wavelength, in pixels
    (1.0, -1.5, 3.0),  # the greatest wavelength
    (0.3, 0.0, 3.0),  # the least aspect
    (1.2, 0.0, 3.0),  # the greatest aspect
    (0.1, 0.0, 0.5),  # the offset
    (0.5, 0.01, 5.0),  # the residual's correlation length
    (1.0, 0.0, 8.0),  # the residual's taper
])  # fmt: skip


def _living_filters(kernels: Any) -> np.ndarray:
    sources = kernels if isinstance(kernels, list | tuple) else [kernels]
    arrays = [read_kernel(source) for source in sources]
    shapes = {array.shape[:-1] for array in arrays}
    if len(shapes) != 1:
        raise ValueError(f"Expected kernels with one filter shape. Received: {sorted(shapes)}")
    kernel = np.concatenate(arrays, axis=-1).astype("float64")
    norms = np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0)
    alive = np.flatnonzero(norms > 0.1 * np.median(norms))
    if len(alive) < 2:
        raise ValueError(f"Expected two or more filters that are not zero. Received: {len(alive)}")
    return kernel[..., np.random.default_rng(0).permutation(alive)[:MAX_FILTERS]]


def _with_geometry[Settings: GaborSettings](prior: Settings, values: np.ndarray) -> Settings:
    low, high = np.exp(np.sort(values[:2]))
    return replace(
        prior,
        sigma=(f"{low:.9g}w", f"{high:.9g}w"),
        wavelength=(np.exp(values[2]), f"{np.exp(values[3]):.9g}w"),
        aspect=tuple(np.sort(values[4:6])),
        offset=f"{values[6]:.9g}w",
        density=GaborDensity(NUM_COMPONENTS, START_SLACK, length=values[7], taper=values[8]),
    )


def _posterior(mixture: Mixture, powers: tuple[np.ndarray, ...]) -> tuple[float, np.ndarray]:
    """The mean log density of a filter, and the probability of each `(kind, filter, plane)`."""
    by_plane, by_kind = mixture.log_terms(np, *powers)
    terms = by_plane + by_kind[..., None]
    probabilities = special.softmax(terms, axis=(0, 2))
    log_total = terms.max(axis=(0, 2)) - np.log(probabilities.max(axis=(0, 2)))
    return mixture.log_peak + log_total.mean(), probabilities


def _best_kinds(
    mixture: Mixture, powers: tuple[np.ndarray, ...], probabilities: np.ndarray
) -> np.ndarray:
    """One step of expectation maximization."""
    planes, whole = powers
    members = probabilities.sum(axis=2)
    counts = members.sum(axis=1, keepdims=True) + 1e-9
    inside = np.tensordot(probabilities, planes, ((1, 2), (1, 2))) / counts
    total = members @ whole[..., 0].T / counts
    noise = (total - inside) / max(mixture.num_pixels - mixture.rank, 1) / mixture.channels
    signal = total / (mixture.num_pixels * mixture.channels) - noise
    if mixture.channels == 1:  # Stored as for RGB, so that the prior serves colour layers too.
        signal, noise = signal * [1, 0], noise * [1 / 3, 2 / 3]
    return np.maximum(np.hstack([counts / counts.sum(), signal, noise]), MIN_SHARE)


def _first_kinds(mixture: Mixture, powers: tuple[np.ndarray, ...]) -> np.ndarray:
    """Start each kind on filters of like colour, or with one channel, of like closeness."""
    planes, whole = powers[0], powers[1][..., 0]
    scores = whole[0] / whole.sum(axis=0) if len(whole) > 1 else planes[0].max(axis=1)
    ranks = np.argsort(np.argsort(scores))
    num_kinds = int(np.clip(len(ranks) // FILTERS_PER_KIND, 1, MAX_KINDS))
    members = np.arange(num_kinds)[:, None] == ranks * num_kinds // len(ranks)
    by_plane = _posterior(mixture, powers)[1].sum(axis=0)
    return _best_kinds(mixture, powers, members[..., None] * by_plane)


def fit_prior[Settings: GaborSettings](start: Settings, kernels: Any) -> Settings:
    """Alternate expectation maximization of the kinds with L-BFGS on the geometry."""
    kernel = _living_filters(kernels)
    start = replace(start, falloff=0, scale=float(np.sum(kernel**2) / kernel.shape[-1]))
    filters = Sampler(start, kernel.shape).standardize(np, kernel)

    def prepare(values: np.ndarray) -> tuple[Mixture, tuple[np.ndarray, ...]]:
        mixture = Sampler(_with_geometry(start, values), kernel.shape).mixture
        return mixture, mixture.powers(np, filters)

    def loss(values: np.ndarray, kinds: np.ndarray) -> float:
        mixture, powers = prepare(values)
        mixture.set_kinds(kinds)
        return -_posterior(mixture, powers)[0] / filters[0].size

    values = GEOMETRY[:, 0]
    mixture, powers = prepare(values)
    kinds = _first_kinds(mixture, powers)
    for turn in range(NUM_ROUNDS):
        if turn:
            values = optimize.minimize(
                loss,
                values,
                args=(kinds,),
                method="L-BFGS-B",
                bounds=GEOMETRY[:, 1:],
                options={"maxfun": 100, "eps": 1e-4},
            ).x
            mixture, powers = prepare(values)
        for _ in range(NUM_EM_STEPS):
            mixture.set_kinds(kinds)
            kinds = _best_kinds(mixture, powers, _posterior(mixture, powers)[1])

    prior = _with_geometry(start, values)
    colour, sampler = prior.colour, Sampler(prior, kernel.shape)
    if sampler.channels > 1 and not sampler.free:
        coarse = sampler.colour_probability(np, sampler.components["wavelength"]) / colour.share
        coloured = kinds[kinds[:, 2] > kinds[:, 1], 0].sum()
        colour = type(colour)(share=min(1.0, coloured / max(coarse.mean(), 1e-9)))
    density = GaborDensity(NUM_COMPONENTS, length=values[7], taper=values[8], kinds=kinds.tolist())
    return replace(prior, colour=colour, density=density)
