"""Bringing an array of examples to channels last, from the shapes that people save."""

import math

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.data.dataset import Notes

MAX_COLOURS = 4  # RGBA.
MAX_SIGNAL_CHANNELS = 16  # A twelve-lead ECG is a signal, and 40 mel bands are an image.
MIN_SIGNAL_ASPECT = 10  # Samples for each channel.
MIN_FLAT_SIDE = 7  # A shorter row is more likely a table of features.
NUM_MEASURED = 200  # How many rows are read to tell images from signals.


def _difference(rows: np.ndarray, lag: int) -> float:
    return float(np.mean(np.abs(rows[:, lag:] - rows[:, :-lag])))


def _sample(x: np.ndarray) -> np.ndarray:
    return x[:: math.ceil(len(x) / NUM_MEASURED)].astype("float32")


def _is_planar(rows: np.ndarray, shape: Shape) -> bool:
    """Whether each row holds one whole channel after another, as CIFAR's files do."""

    def roughness(images: np.ndarray) -> float:
        return sum(float(np.mean(np.abs(np.diff(images, axis=axis)))) for axis in (1, 2))

    planes = np.moveaxis(rows.reshape(-1, shape[2], *shape[:2]), 1, -1)
    # Noise is equally rough both ways, and then stays as NumPy flattens it.
    return roughness(planes) < 0.9 * roughness(rows.reshape(-1, *shape))


def _square_image(rows: np.ndarray) -> Shape | None:
    """Return the square image that each row holds, or None if the rows are signals."""
    for channels in (1, 3):
        side = math.isqrt(rows.shape[1] // channels)
        if side < MIN_FLAT_SIDE or side * side * channels != rows.shape[1]:
            continue
        # A pixel is more like the one below it than like one half a line away.
        lines = {side, side * channels}
        lines_up = any(_difference(rows, n) < 0.8 * _difference(rows, n // 2) for n in lines)
        if lines_up or rows.min() >= 0:
            return side, side, channels
    return None


def _unflattened(arrays: list[np.ndarray], wanted: Shape | None, notes: Notes) -> list[np.ndarray]:
    rows = _sample(arrays[0])
    size = rows.shape[1]
    if wanted is not None and len(wanted) == 1:  # The model takes the rows in their own order.
        image = _square_image(rows) or (size, 1)
        return [x.reshape(-1, *image) for x in arrays]
    if wanted is not None and None not in wanted and math.prod(wanted) == size:
        if len(wanted) != 3 or wanted[2] > MAX_COLOURS:
            return channels_last([x.reshape(-1, *wanted) for x in arrays], None, notes)
        shape: Shape | None = wanted
    else:
        shape = _square_image(rows)
    if shape is None and arrays[0].dtype == "uint8":
        raise ValueError(
            f"Rows of {size:,} pixels hold no square image. Reshape them to (count, height, "
            "width, channels), or to (count, samples, 1) if they are signals."
        )
    if shape is None:
        notes.remarks.append(f"Each row of {size:,} values was read as a signal.")
        return [x[..., None] for x in arrays]
    notes.remarks.append(f"Each row of {size:,} values was read as an image of shape {shape}.")
    if _is_planar(rows, shape):
        return [np.moveaxis(x.reshape(-1, shape[2], *shape[:2]), 1, -1) for x in arrays]
    return [x.reshape(-1, *shape) for x in arrays]


def channels_last(arrays: list[np.ndarray], wanted: Shape | None, notes: Notes) -> list[np.ndarray]:
    """Return each split as images or as signals. `wanted` is the model's input, if it is known."""
    shape = arrays[0].shape[1:]
    if len(shape) == 1:
        return _unflattened(arrays, wanted, notes)
    if len(shape) == 2:
        short, long = sorted(shape)
        is_signal = short <= MAX_SIGNAL_CHANNELS and long >= MIN_SIGNAL_ASPECT * short
        if not is_signal:
            return [x[..., None] for x in arrays]
        is_first = shape[0] < shape[1]
    else:
        is_first = shape[0] <= MAX_COLOURS < shape[2] or shape[0] < shape[1] == shape[2]
    if not is_first:
        return arrays
    notes.remarks.append(f"The examples, of shape {shape}, were read as having channels first.")
    return [np.moveaxis(x, 1, -1) for x in arrays]
