"""Random Gabor filters, as a prior."""

import dataclasses
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, override

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.checks import check_choice
from keras_gabor.priors.base import Prior, Random, as_prior, per_shape, register
from keras_gabor.priors.distributions.sources import Distribution
from keras_gabor.priors.gabor.colour import GaborColour
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.priors.gabor.settings import GaborSettings
from keras_gabor.seeds import Seed, make_generator

if TYPE_CHECKING:
    from keras_gabor.priors.gabor.explain import Explanation

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "sigma": (2, 10),
        "wavelength": (1, "1w"),
        "aspect": (0, 1.5),
        "log_wavelength": False,
        "lowpass": 0,
        "colour": GaborColour("gains", share=0.7, wavelength=0),
        "quasi_random": False,
        "per_filter": False,
        "falloff": 0,
        "density": GaborDensity(slack=(0.1, 0.6), family="gaussian"),
    },
}


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class GaborPrior(GaborSettings, Prior):
    """Convolution filters that are random Gabor functions.

    A filter is `exp(-(x² + aspect·y²) / (2·sigma²)) · cos(2π·x / wavelength + phase)` on a centred
    grid turned by `orientation`, times a gain for each channel. `sample` draws such filters.
    `log_prob` and `marginal` allow for noise around them (see `GaborDensity`).

    Each of the first five arguments is a uniform `(low, high)` range, one fixed value, or a TFP
    distribution. A length is in pixels, or in filter widths if written like `"0.5w"`.

    Args:
        orientation: The direction of the wave, in radians from the x axis.
        sigma: The envelope's standard deviation along the wave, a length.
        wavelength: A length.
        phase: In radians.
        aspect: How much faster the envelope falls across the wave than along it.
        offset: How far the centre may stray along each axis, a length.
        log_wavelength: Whether the wavelength is uniform in its logarithm.
        lowpass: Filters keep their mean from this wavelength up, and sum to zero under two
            thirds of it. With 0, all keep their mean.
        colour: A `GaborColour`, or a dict of its arguments.
        noise: The standard deviation of noise added before rescaling, the paper's σ_g.
        quasi_random: Whether a layer's filters are spread evenly over the ranges.
        per_filter: Whether each filter is rescaled, or else the centred layer as a whole.
        falloff: With `per_filter`, norms fall as the wavelength to this power. Images have most
            of their power at long wavelengths, whose filters would otherwise drown the rest.
        scale: The variance times the fan-in: one number, or one for each filter.
        image_shape: For a Dense layer on flattened images, their `(height, width, channels)`.
        density: A `GaborDensity`, or a dict of its arguments.

    Raises:
        ValueError: If a setting is out of its range, or a range's ends are reversed.

    Example:
        >>> prior = kg.GaborPrior(wavelength=(3, "2w"))
        >>> kernel = prior.sample((5, 5, 3, 16), seed=0)
        >>> noise = kg.VarianceScalingPrior().sample((5, 5, 3, 16), seed=0)
        >>> bool(prior.log_prob(kernel) > prior.log_prob(noise))
        True

    Source: Pearce, Foong and Brintrup (2020), section 2 and Algorithm 1.
    """

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> Self:
        """Make a named prior.

        Args:
            name: `"default"` or `"paper"`.
            **changes: Settings that replace the preset's.

        Returns:
            The prior.

        Raises:
            ValueError: If the name is unknown, or a setting is invalid.
        """
        return cls(**{**PRESETS[check_choice("name", name, PRESETS)], **changes})

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        if isinstance(config, dict) and isinstance(config.get("density"), dict):
            # Format 1 names no family, since it had only this one.
            config = {**config, "density": {"family": "gaussian", **config["density"]}}
        return super().from_config(config)

    @classmethod
    def fit(cls, kernels: Tensor | keras.layers.Layer | list[Tensor | keras.layers.Layer]) -> Self:
        """Fit a prior to trained filters.

        Args:
            kernels: A kernel or a convolution layer, or a list of them with one filter shape.
                Filters under a tenth of the median norm are dead, and are left out.

        Returns:
            The prior under which the filters are most likely.

        Raises:
            ValueError: If the filters differ in shape or are not finite, or fewer than two live.
        """
        from keras_gabor.priors.gabor.fit import fit_prior

        return fit_prior(cls(), kernels)

    def explain(self, kernel: Tensor | keras.layers.Layer) -> "Explanation":
        """Find the most likely Gabor for each filter.

        Args:
            kernel: A convolution's kernel, or the built layer.

        Returns:
            Arrays with the filters on the last axis: `orientation`, `wavelength`, `phase`, `sigma`,
            `aspect`, `tilt` and `offset`, the Gabors as a `kernel`, and the share of each filter's
            power that is `explained`. For 1D filters, also their `response` at `frequencies`.

        Raises:
            ValueError: If the kernel is not a convolution's, or is not finite.
        """
        from keras_gabor.priors.gabor.explain import explain

        return explain(self, kernel)

    @per_shape
    def sampler(self, shape: Shape) -> Sampler:
        """Apply the settings to one shape.

        Args:
            shape: The kernel's shape.

        Returns:
            The object that draws and scores such kernels. Its members may change in any release.
        """
        return Sampler(self, shape)

    @override
    def sample(self, shape: Shape, *, seed: Seed = None) -> np.ndarray:
        return self.sampler(shape).sample(make_generator(seed))

    @override
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        sampler = self.sampler(shape)
        filters = xp.transpose(sampler.density.draw(sampler.count, random, xp), (2, 1, 0))
        return xp.reshape(filters * xp.array(sampler.stddev, "float32"), shape)

    @override
    def energy(self, kernel: Tensor) -> Tensor:
        sampler = self.sampler(tuple(kernel.shape))
        if self.density.family == "polar":
            return sampler.polar.energy(kernel)
        return sampler.mixture.energy(sampler.standardize(ops, kernel))

    def misfit(self, kernel: Tensor) -> Tensor:
        """Measure how far the filters are from Gabors, whatever their sizes.

        Args:
            kernel: An array or a tensor.

        Returns:
            The mean share of a filter's power that lies off its nearest Gabor, from 0 to 1.
            "Nearest" is a soft minimum, so this is differentiable.
        """
        kernel = widen(kernel)
        return self.sampler(tuple(kernel.shape)).polar.misfit(kernel)

    @override
    def log_peak(self, shape: Shape) -> float:
        sampler = self.sampler(shape)
        log_volume = sampler.num_pixels * sampler.channels * np.log(sampler.stddev).sum()
        return sampler.count * sampler.density.log_peak - float(log_volume)

    @override
    def _joint(self, shape: Shape) -> Distribution:
        from keras_gabor.priors.gabor.joint import joint_distribution

        return joint_distribution(self.sampler(shape))


def as_gabor_prior(value: object, image_shape: Shape | None = None) -> GaborPrior:
    """Return a `GaborPrior`, given one, its saved form or a preset's name."""
    prior = GaborPrior.from_preset(value) if isinstance(value, str) else as_prior(value, GaborPrior)
    return prior if image_shape is None else prior.replace(image_shape=image_shape)
