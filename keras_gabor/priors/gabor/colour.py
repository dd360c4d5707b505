"""How a Gabor filter is spread over its input channels."""

import dataclasses

import numpy as np

from keras_gabor.checks import check_choice, check_number
from keras_gabor.priors.configs import settle
from keras_gabor.priors.gabor.ranges import Length, bounds, check_length, check_range

MAX_COLOUR_CHANNELS = 4  # RGBA.


@dataclasses.dataclass(frozen=True)
class GaborColour:
    """The colours of a `GaborPrior`. Each filter is grey or coloured.

    Args:
        scheme: `"opponent"` gives a coloured filter a hue, with gains that sum to zero. Above
            four channels, it gives every channel a normal gain and a phase of its own.
            `"independent"` does that for any number of channels, as suits separate sensors.
            `"gains"` is the paper's Algorithm 1, a uniform gain for each channel.
        share: The probability that a filter is coloured.
        wavelength: `share` holds from this wavelength up, and falls to 0 at two thirds of it.
        grey_gains: For `"gains"`, the range of a grey filter's gains.
        colour_gains: For `"gains"`, the range of a coloured filter's gains.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> grey_filters = kg.GaborPrior(colour=kg.GaborColour(share=0.0))
    """

    scheme: str = "opponent"
    share: float = 0.6
    wavelength: Length = "1.8w"
    grey_gains: tuple[float, float] = (0.8, 1.0)
    colour_gains: tuple[float, float] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        check_choice("scheme", self.scheme, ["opponent", "independent", "gains"])
        settle(
            self,
            share=check_number("share", self.share, 0, 1),
            wavelength=check_length("wavelength", self.wavelength, 0),
            grey_gains=bounds(check_range("grey_gains", self.grey_gains), 1),
            colour_gains=bounds(check_range("colour_gains", self.colour_gains), 1),
        )

    def is_free(self, num_pixels: int, channels: int) -> bool:
        """Tell features from colours.

        Args:
            num_pixels: Of one filter.
            channels: The number of input channels.

        Returns:
            Whether the channels are features, and so independent.
        """
        if self.scheme == "independent":
            return True
        return self.scheme == "opponent" and (channels > MAX_COLOUR_CHANNELS or num_pixels == 1)

    def gains(
        self, coloured: np.ndarray, hue: np.ndarray, channels: int, random: np.random.Generator
    ) -> np.ndarray:
        """Give each filter a gain for each channel.

        Args:
            coloured: Whether each filter is coloured.
            hue: Of each filter, in turns.
            channels: The number of input channels.
            random: Draws the gains of the `"gains"` scheme.

        Returns:
            An array of shape `(channels, filters)`.
        """
        if channels == 1:
            return np.ones((1, len(hue)))
        if self.scheme == "opponent":
            wheel = np.cos(2 * np.pi * (hue + np.arange(channels)[:, None] / channels))
            return np.where(coloured, np.sqrt(2) * wheel, 1.0)
        low, high = np.where(coloured[:, None], self.colour_gains, self.grey_gains).T
        return low + (high - low) * random.random((channels, len(hue)))

    def powers(self, channels: int) -> np.ndarray:
        """Compute the mean square gains.

        Args:
            channels: The number of input channels.

        Returns:
            A row for grey filters and one for coloured ones: on the grey axis, and off it.
        """
        if channels == 1:
            return np.array([[1.0, 0.0], [1.0, 0.0]])
        if self.scheme == "opponent":
            return np.array([[0.98, 0.02], [0.1, 0.9]])  # Trained filters are never pure.
        ranges = np.array([self.grey_gains, self.colour_gains])
        mean, variance = ranges.mean(axis=1), np.ptp(ranges, axis=1) ** 2 / 12
        return np.stack([mean**2 + variance / channels, variance * (1 - 1 / channels)], axis=1)
