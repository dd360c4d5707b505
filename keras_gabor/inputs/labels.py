"""Class labels in the forms that Keras's losses take."""

from typing import Any

import keras
import numpy as np

MAX_CLASSES = 100_000


def as_numbers(targets: Any) -> np.ndarray:
    """Return targets as a numeric array."""
    is_tensor = keras.ops.is_tensor(targets)
    array = np.asarray(keras.ops.convert_to_numpy(targets) if is_tensor else targets)
    if str(array.dtype) == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(
            f"Expected numeric targets. Received: dtype={array.dtype}, shape={array.shape}. To "
            "number text labels, use `np.unique(y, return_inverse=True)[1]`."
        )
    return array


def check_finite_targets(targets: np.ndarray) -> None:
    if not np.isfinite(targets).all():
        raise ValueError("The targets `y` hold NaN or infinity.")


def sums_to_one(rows: np.ndarray) -> np.ndarray:
    """Whether each row is a distribution over classes, up to the rounding of 16-bit floats."""
    return (np.abs(rows.sum(axis=-1) - 1) < 0.02) & (rows.min(axis=-1) >= 0)


def class_indices(values: np.ndarray, num_classes: int | None, remedy: str = "") -> np.ndarray:
    """Check that the values number classes, and return them as integers."""
    values = values.astype("float64")
    if np.any(values % 1):
        raise ValueError(
            f"Expected whole numbers as class labels. Received: {values[values % 1 > 0][0]:g}. "
            "Regression targets need the shape of the model's output."
        )
    limit = num_classes or MAX_CLASSES
    outside = values[(values < 0) | (values >= limit)]
    if len(outside):
        raise ValueError(
            f"The label {outside[0]:g} is out of range: expected 0 to {limit - 1}.{remedy}"
        )
    return values.astype("int64")


def read_labels(labels: Any, num_classes: int | None = None) -> tuple[np.ndarray, int]:
    """Return class indices and the class count, given integers, a column or one-hot rows."""
    array = as_numbers(labels)
    check_finite_targets(array)
    if array.size == len(array):
        indices = class_indices(array.ravel(), num_classes)
        return indices, num_classes or max(int(indices.max()) + 1, 2)
    if array.ndim > 2 or not sums_to_one(array).all():
        raise ValueError(
            "Expected labels as integers, a column of integers or one-hot rows that sum to 1. "
            f"Received: shape={array.shape}. Multi-label and regression targets are not classes."
        )
    if num_classes not in (None, array.shape[1]):
        raise ValueError(
            f"The one-hot labels have {array.shape[1]} columns, but the model has "
            f"{num_classes} classes."
        )
    return array.argmax(axis=1), array.shape[1]
