"""The patches that a Dense layer or a convolution multiplies by its kernel."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_gabor.backend import Shape, gram


class Patches:
    """A view of a layer's inputs, which have their channels last.

    Attributes:
        positions: The shape of the layer's output, without its channels.
    """

    def __init__(self, layer: Any, maps: np.ndarray) -> None:
        self._windows, self.positions = maps, maps.shape[:-1]
        if not hasattr(layer, "kernel_size"):
            return
        sizes = zip(layer.kernel_size, layer.dilation_rate, strict=True)
        spans = [(size - 1) * dilation + 1 for size, dilation in sizes]
        sides = zip(maps.shape[1:-1], spans, layer.strides, strict=True)
        margins = [_margins(layer.padding, *side) for side in sides]
        if np.any(margins):
            maps = np.pad(maps, [(0, 0), *margins, (0, 0)])
        axes: Any = tuple(range(1, 1 + len(spans)))
        windows = np.moveaxis(sliding_window_view(maps, spans, axes), len(spans) + 1, -1)
        steps = (1, *layer.strides, *layer.dilation_rate, 1)
        self._windows = windows[tuple(slice(None, None, step) for step in steps)]
        self.positions: Shape = self._windows.shape[: len(spans) + 1]  # type: ignore[no-redef]

    def __len__(self) -> int:
        return math.prod(self.positions)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the patches at some flat indices into `positions`, as rows."""
        return self._windows[np.unravel_index(indices, self.positions)].reshape(len(indices), -1)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.take(np.sort(random.choice(len(self), min(len(self), count), replace=False)))

    def pooled(self) -> np.ndarray:
        """Return the mean patch of each example."""
        mean = self._windows.mean(axis=tuple(range(1, len(self.positions))))
        return mean.reshape(len(mean), -1)


def _margins(padding: str, length: int, span: int, stride: int) -> tuple[int, int]:
    if padding != "same":
        return (span - 1 if padding == "causal" else 0), 0
    total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
    return total // 2, total - total // 2


def nearest(indices: np.ndarray, fine: Shape, coarse: Shape) -> np.ndarray | None:
    """Map flat positions of an output to those that it was resized from, if their axes match."""
    if math.prod(fine) == math.prod(coarse):
        return indices
    if len(fine) != len(coarse) or fine[0] != coarse[0]:
        return None
    axes = zip(np.unravel_index(indices, fine), fine, coarse, strict=True)
    return np.ravel_multi_index([(2 * i + 1) * new // (2 * old) for i, old, new in axes], coarse)


def covariance(rows: np.ndarray) -> np.ndarray:
    return gram(rows - rows.mean(axis=0)).astype("float64") / len(rows)
