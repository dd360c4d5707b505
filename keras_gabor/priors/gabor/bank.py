"""A bank of 1D Gabor filters that covers the whole spectrum."""

import numpy as np

# In cycles a sample. Bands are evenly spaced below this frequency, and widen in proportion above
# it. This is the mel scale's 700 Hz at a rate of 8 kHz.
KNEE = 0.0875
# A band's standard deviation, over the distance to the next. Neighbours then cross near -2 dB.
OVERLAP = 0.8
# In filter widths. The ends would cut a wider envelope off, and its band would leak.
MAX_SIGMA = 0.18
# The last filter gets this wavelength, in filter widths, which is past a prior's default `lowpass`.
# So it passes the signal's mean, which the others remove.
MEAN_WAVELENGTH = 3.0
MIN_FILTERS_FOR_MEAN = 4  # A smaller bank cannot spare one.


def filter_bank(width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the wavelengths, in rising order, and the sigmas of `count` filters."""
    edges = np.geomspace(0.5 + KNEE, KNEE, count + 2) - KNEE
    spacings = (edges[:-2] - edges[2:]) / 2
    sigmas = np.minimum(1 / (2 * np.pi * OVERLAP * spacings), MAX_SIGMA * width)
    wavelengths = 1 / edges[1:-1]
    if count >= MIN_FILTERS_FOR_MEAN:
        wavelengths[-1] = max(wavelengths[-1], MEAN_WAVELENGTH * width)
    # Under one sample, an envelope leaves too few taps to hold a wave.
    return wavelengths, np.maximum(sigmas, 1.0)
