"""A SincNet stem, as a rival to `GaborConv1D`.

Source: Ravanelli and Bengio, "Speaker Recognition from Raw Waveform with SincNet" (2018).
"""

from typing import Any

import keras
import numpy as np
from keras import ops

LOWEST_HERTZ = 30


def mel_edges(count: int, sample_rate: float) -> np.ndarray:
    """Frequencies that are even on the mel scale, in cycles a sample."""
    ends = np.log1p(np.array([LOWEST_HERTZ, sample_rate / 2]) / 700)
    return 700 * np.expm1(np.linspace(*ends, count)) / sample_rate


class SincConv1D(keras.layers.Layer):
    """Band-pass filters that train only their two cut-off frequencies.

    A filter is the difference of two ideal low-pass filters, under a Hamming window. The bands
    start as a mel filter bank's do, each overlapping half of the next.

    Args:
        unit: The cycles a sample in one unit of a weight, which sets how fast the bands move.
    """

    def __init__(
        self, filters: int, size: int, strides: int, unit: float, sample_rate: float = 8000
    ) -> None:
        super().__init__()
        self.size, self.strides, self.unit = size, strides, unit
        edges = mel_edges(filters + 2, sample_rate) / unit
        self.low = self.add_weight(shape=(filters,), initializer="zeros")
        self.band = self.add_weight(shape=(filters,), initializer="zeros")
        self.low.assign(edges[:-2])
        self.band.assign(edges[2:] - edges[:-2])

    @property
    def kernel(self) -> Any:
        times = np.arange(self.size) - (self.size - 1) / 2
        # The sinc is 0 / 0 at the centre of an odd filter, and this is as good as its limit.
        times = ops.array(np.where(times == 0, 1e-3, times)[:, None], "float32")
        low = self.unit * ops.abs(self.low)
        band = self.unit * ops.abs(self.band) + 1e-6

        def low_pass(cut_off: Any) -> Any:
            return ops.sin(2 * np.pi * cut_off * times) / (np.pi * times)

        # A peak of 1, or a narrow band's output would be lost under batch norm's epsilon.
        filters = (low_pass(low + band) - low_pass(low)) / (2 * band)
        return (filters * ops.array(np.hamming(self.size)[:, None], "float32"))[:, None]

    def call(self, signals: Any) -> Any:
        return ops.conv(signals, self.kernel, self.strides, padding="same")
