"""The settings of a Gabor prior, and their checks."""

import dataclasses
import math

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.checks import check_choice, check_number, check_shape, invalid
from keras_gabor.priors.configs import settle
from keras_gabor.priors.gabor.colour import GaborColour
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.ranges import Length, Range, check_length, check_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaborSettings:
    """The fields of `GaborPrior`, which describes them. Samplers and solvers read them."""

    orientation: Range = (0.0, math.pi)
    sigma: Range = ("0.3w", "0.45w")
    wavelength: Range = (2.5, "3w")
    phase: Range = (-math.pi, math.pi)
    aspect: Range = (0.5, 1.5)
    offset: Length = 0.0
    log_wavelength: bool = True
    lowpass: Length = "2.7w"
    colour: GaborColour = dataclasses.field(default_factory=GaborColour)
    noise: float = 0.0
    quasi_random: bool = True
    per_filter: bool = True
    falloff: float = 1.0
    scale: float | tuple[float, ...] = 2.0
    image_shape: Shape | None = None
    density: GaborDensity = dataclasses.field(default_factory=GaborDensity)

    def __post_init__(self) -> None:
        for name in ("log_wavelength", "quasi_random", "per_filter"):
            check_choice(name, getattr(self, name), [True, False])
        for name, kind in (("colour", GaborColour), ("density", GaborDensity)):
            value = getattr(self, name)
            if not isinstance(value, dict | kind):
                raise invalid(name, f"a {kind.__name__} or a dict", value)
            settle(self, **{name: kind(**value) if isinstance(value, dict) else value})
        if self.image_shape is not None:
            image = check_shape(self.image_shape, "image_shape")
            settle(self, image_shape=(*image, 1) if len(image) == 2 else image)
        scales = [check_number("scale", item, 0, above=True) for item in np.ravel(self.scale)]
        settle(
            self,
            orientation=check_range("orientation", self.orientation),
            sigma=check_range("sigma", self.sigma, 0, above=True),
            wavelength=check_range("wavelength", self.wavelength, 0, above=True),
            phase=check_range("phase", self.phase),
            aspect=check_range("aspect", self.aspect, 0),
            offset=check_length("offset", self.offset, 0),
            lowpass=check_length("lowpass", self.lowpass, 0),
            falloff=check_number("falloff", self.falloff, 0, 4),
            noise=check_number("noise", self.noise, 0),
            scale=tuple(scales) if np.ndim(self.scale) else scales[0],
        )
