"""How a Gabor filter is spread over its input channels."""

import dataclasses

import numpy as np

from keras_gabor.checks import check_choice, check_number
from keras_gabor.priors.configs import settle
from keras_gabor.priors.gabor.ranges import Length, bounds, check_length, check_range

MAX_COLOUR_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class GaborColour:
    """The colours of a `GaborPrior`. Each filter is grey or coloured.

    Args:
        scheme: `"opponent"` gives a coloured filter a hue, with gains that sum to zero. Above
            four channels, it gives every channel a normal gain and a phase of its own.
            `"gains"` is the paper's Algorithm 1, a uniform gain for each channel.
        share: The chance that a filter is coloured.
        wavelength: The chance is in full from this wavelength up, and zero under two thirds of it.
        grey_gains: For `"gains"`, the range of a grey filter's gains.
        colour_gains: For `"gains"`, the range of a coloured filter's gains.
    """

    scheme: str = "opponent"
    share: float = 0.6
    wavelength: Length = "1.8w"
    grey_gains: tuple[float, float] = (0.8, 1.0)
    colour_gains: tuple[float, float] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        check_choice("scheme", self.scheme, ["opponent", "gains"])
        settle(
            self,
            share=check_number("share", self.share, 0, 1),
            wavelength=check_length("wavelength", self.wavelength, 0),
            grey_gains=bounds(check_range("grey_gains", self.grey_gains), 1),
            colour_gains=bounds(check_range("colour_gains", self.colour_gains), 1),
        )

    def is_free(self, num_pixels: int, channels: int) -> bool:
        """Whether the channels are features rather than colours, and so independent."""
        return self.scheme == "opponent" and (channels > MAX_COLOUR_CHANNELS or num_pixels == 1)

    def gains(
        self, coloured: np.ndarray, hue: np.ndarray, channels: int, random: np.random.Generator
    ) -> np.ndarray:
        """Return `(channels, filters)` gains. A hue is in turns."""
        if channels == 1:
            return np.ones((1, len(hue)))
        if self.scheme == "opponent":
            wheel = np.cos(2 * np.pi * (hue + np.arange(channels)[:, None] / channels))
            return np.where(coloured, np.sqrt(2) * wheel, 1.0)
        low, high = np.where(coloured[:, None], self.colour_gains, self.grey_gains).T
        return low + (high - low) * random.random((channels, len(hue)))

    def powers(self, channels: int) -> np.ndarray:
        """Return the mean square gain on and off the grey axis, for grey and coloured filters."""
        if channels == 1:
            return np.array([[1.0, 0.0], [1.0, 0.0]])
        if self.scheme == "opponent":
            return np.array([[0.98, 0.02], [0.1, 0.9]])  # Trained filters are never pure.
        ranges = np.array([self.grey_gains, self.colour_gains])
        mean, variance = ranges.mean(axis=1), np.ptp(ranges, axis=1) ** 2 / 12
        return np.stack([mean**2 + variance / channels, variance * (1 - 1 / channels)], axis=1)
