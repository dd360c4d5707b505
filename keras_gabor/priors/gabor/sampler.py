"""A Gabor prior's settings, applied to one kernel shape."""

import functools
import math
from types import ModuleType

import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.gabor.density import count_components
from keras_gabor.priors.gabor.function import Latents, gabor_filters, gabor_pair, ramp, rescale
from keras_gabor.priors.gabor.mixture import Mixture
from keras_gabor.priors.gabor.planes import prefers_gram
from keras_gabor.priors.gabor.polar import PolarMixture
from keras_gabor.priors.gabor.ranges import pixels, quantile
from keras_gabor.priors.gabor.settings import GaborSettings
from keras_gabor.priors.spatial import split_shape
from keras_gabor.priors.tensors import constant

MAX_DENSITY_SIZE = 2**26  # Numbers in one array: half a gigabyte of float64.
# Steps of a Kronecker sequence. Saved penalties depend on these points, so they cannot come from
# a library that may change its own.
STEPS = np.array([0, (5**0.5 - 1) / 2, *np.sqrt([2, 3, 7, 11, 13, 19, 23, 29, 43])]) % 1
# The dimension of the unit cube that each latent reads. The offset takes one for each axis.
WAVELENGTH, ORIENTATION, PHASE, IS_COLOURED, HUE, SIGMA, ASPECT, TILT, OFFSET = range(9)


def spread(count: int, shift: np.ndarray) -> np.ndarray:
    """Return evenly spread points in the unit cube, `(dimensions, count)`."""
    index = np.arange(count)
    points = (shift[:, None] + STEPS[:, None] * index) % 1
    points[0] = (index + shift[0]) / count
    return points


class Sampler:
    """Draws latents and turns them into kernels, for one prior and one shape."""

    def __init__(self, prior: GaborSettings, shape: Shape) -> None:
        self.prior, self.shape = prior, shape
        if prior.image_shape is not None:
            if len(shape) != 2 or shape[0] != math.prod(prior.image_shape):
                raise ValueError(
                    f"With image_shape={prior.image_shape}, the kernel must be a Dense one of "
                    f"shape ({math.prod(prior.image_shape)}, units). Received: shape={shape}"
                )
            shape = (*prior.image_shape, shape[1])
        remedy = "For a Dense layer on flattened images, give the `image_shape`. "
        self.size, self.channels, self.count = split_shape(shape, "GaborPrior", remedy)
        self.num_pixels = math.prod(self.size)
        self.num_components = count_components(prior.density, self.size)
        self.width = float(max(self.size))
        half_sizes = (np.array(self.size[::-1]) - 1) / 2
        self.reach = np.minimum(pixels(prior.offset, self.width), half_sizes)
        if prior.image_shape is not None:  # Small fields, anywhere in the image.
            self.width = min(self.width, max(5.0, self.width / 4))
            self.reach = half_sizes
        self.free = prior.colour.is_free(self.num_pixels, self.channels)
        # Features are not brightness: a hidden layer must pass their means on.
        self.lowpass = 0.0 if self.free else pixels(prior.lowpass, self.width)
        if isinstance(prior.scale, tuple) and len(prior.scale) != self.count:
            raise ValueError(
                f"The prior has a scale for each of {len(prior.scale)} filters. Received a kernel "
                f"of {self.count}. Use `prior.replace(scale=2.0)` for another layer."
            )
        variance = np.broadcast_to(prior.scale, self.count) / (self.num_pixels * self.channels)
        self.stddev = np.sqrt(variance)
        self._inverse_stddev = 1 / self.stddev

    def colour_probability(self, xp: ModuleType, wavelength: Tensor) -> Tensor:
        """Return the probability that a filter of this wavelength is coloured."""
        colour = self.prior.colour
        return colour.share * ramp(xp, wavelength, pixels(colour.wavelength, self.width))

    def shapes(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Map points of the unit cube to the latents that shape the wave and its envelope."""
        prior, width = self.prior, self.width
        latents = {
            "orientation": quantile(prior.orientation, points[ORIENTATION], width),
            "sigma": quantile(prior.sigma, points[SIGMA], width),
            "wavelength": quantile(
                prior.wavelength, points[WAVELENGTH], width, prior.log_wavelength
            ),
            "aspect": quantile(prior.aspect, points[ASPECT], width),
        }
        if len(self.size) == 3:
            latents["tilt"] = np.arcsin(2 * points[TILT] - 1)  # Uniform on the sphere.
        if self.reach.any():
            levels = points[OFFSET : OFFSET + len(self.size)]
            latents["offset"] = self.reach[:, None] * (2 * levels - 1)
        return latents

    def latents(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        prior, slices = self.prior, (self.channels, self.count)
        if prior.quasi_random:
            # Shuffled, so that each group or gate of a layer gets all sorts.
            points = spread(self.count, random.random(len(STEPS)))
            points = points[:, random.permutation(self.count)]
        else:
            points = random.random((len(STEPS), self.count))
        latents = self.shapes(points)
        levels = random.random(slices) if self.free else points[PHASE]
        latents["phase"] = quantile(prior.phase, levels, self.width)
        if self.free:
            latents["colour"] = random.standard_normal(slices)
        else:
            coloured = points[IS_COLOURED] < self.colour_probability(np, latents["wavelength"])
            latents["colour"] = prior.colour.gains(coloured, points[HUE], self.channels, random)
        return {name: value.astype("float32") for name, value in latents.items()}

    def render(self, xp: ModuleType, latents: Latents, noise: Tensor = None) -> Tensor:
        """Return the kernel for these latents, with their batch axes in front."""
        filters = gabor_filters(xp, self.size, latents, self.lowpass)
        if noise is not None:
            filters = filters + noise
        stddev = constant(xp, self.stddev, filters)
        if self.prior.falloff and self.prior.per_filter and not self.free:
            gains = xp.exp(-self.prior.falloff * xp.log(latents["wavelength"]))[..., None, None, :]
            mean_square = xp.mean(xp.square(gains), axis=-1, keepdims=True)
            stddev = stddev * gains / xp.sqrt(mean_square)
        return rescale(xp, filters, stddev, self.prior.per_filter)

    def sample(self, random: np.random.Generator) -> np.ndarray:
        latents, noise = self.latents(random), None
        if self.prior.noise:
            shape = (self.num_pixels, self.channels, self.count)
            noise = self.prior.noise * random.standard_normal(shape, dtype="float32")
        with np.errstate(all="ignore"):
            kernel = self.render(np, latents, noise)
        if not np.vdot(kernel, kernel) > 0.01 * self.stddev.min() ** 2 * kernel.size:
            raise ValueError(
                f"The Gabor filters vanish on a kernel of size {self.size}: `sigma` is too small "
                f"or the wave is flat. Received: sigma={self.prior.sigma}, "
                f"wavelength={self.prior.wavelength}, phase={self.prior.phase}"
            )
        return kernel.reshape(self.shape)

    @functools.cached_property
    def components(self) -> dict[str, np.ndarray]:
        return self.shapes(spread(self.num_components, np.full(len(STEPS), 0.5)))

    @functools.cached_property
    def pairs(self) -> np.ndarray:
        """The cosine and sine Gabor of each component, `(components, pixels, 2)`."""
        gram = prefers_gram(self.num_pixels, self.channels)
        length = self.num_pixels * (self.num_pixels if gram else 2)
        if max(length, self.count) * self.num_components > MAX_DENSITY_SIZE:
            raise ValueError(
                f"The Gabor density of a {self.shape} kernel would pass its size limit. Lower "
                "`density.num_components`, or use a `VarianceScalingPrior`."
            )
        return np.stack(gabor_pair(np, self.size, self.components, self.lowpass)).T

    def _colours(self) -> tuple[np.ndarray, np.ndarray]:
        """For grey and coloured filters: the probability, and the power on and off grey."""
        if self.free or self.channels == 1:
            return np.ones(1), np.array([[1, self.channels - 1]]) / self.channels
        coloured = self.colour_probability(np, self.components["wavelength"]).mean()
        return np.clip([1 - coloured, coloured], 1e-6, 1), self.prior.colour.powers(self.channels)

    def noise_shares(self) -> tuple[float, ...]:
        """The share of the kernel's power that is noise, at each level of the density."""
        if not self.prior.noise:
            return self.prior.density.slack
        probabilities, powers = self._colours()
        power = np.mean(self.pairs**2) * (probabilities @ powers.sum(axis=1))
        return (float(self.prior.noise**2 / (self.prior.noise**2 + power)),)

    def kinds(self) -> np.ndarray:
        if self.prior.density.kinds:
            return np.array(self.prior.density.kinds)
        probabilities, powers = self._colours()
        totals = powers.sum(axis=1, keepdims=True)
        powers = powers / (totals if self.prior.per_filter else probabilities @ totals)
        white = np.array([1, self.channels - 1]) / self.channels
        return np.array([
            [probability, *(1 - share) * power, *share * white]
            for share in self.noise_shares()
            for probability, power in zip(probabilities, powers, strict=True)
        ])  # fmt: skip

    @functools.cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.pairs, self.kinds(), self.size, self.channels, self.prior.density)

    @functools.cached_property
    def polar(self) -> PolarMixture:
        return PolarMixture(self.pairs, self.channels, min(self.noise_shares()), self.stddev**2)

    @property
    def density(self) -> PolarMixture | Mixture:
        return self.polar if self.prior.density.family == "polar" else self.mixture

    def standardize(self, xp: ModuleType, kernel: Tensor) -> Tensor:
        """Return `(filters, channels, pixels)` in units of the prior's standard deviation."""
        filters = xp.reshape(kernel, (self.num_pixels, self.channels, self.count))
        return xp.transpose(filters * constant(xp, self._inverse_stddev, kernel), (2, 1, 0))
