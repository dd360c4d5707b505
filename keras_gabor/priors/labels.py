"""Class labels in the forms that Keras's losses take."""

from typing import Any

import keras
import numpy as np

MAX_CLASSES = 100_000


def read_labels(labels: Any, num_classes: int | None = None) -> tuple[np.ndarray, int]:
    """Return class indices and the class count, given integers, a column or one-hot rows."""
    array = np.asarray(
        keras.ops.convert_to_numpy(labels) if keras.ops.is_tensor(labels) else labels
    )
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            "Expected labels as integers, a column of integers or one-hot rows. Received: "
            f"dtype={array.dtype}, shape={array.shape}. To number text labels, use "
            "`np.unique(y, return_inverse=True)[1]`."
        )
    if not np.isfinite(array).all():
        raise ValueError("The labels hold NaN or infinity.")
    if array.ndim == 2 and array.shape[1] > 1:
        if num_classes not in (None, array.shape[1]):
            raise ValueError(
                f"The one-hot labels have {array.shape[1]} columns, but the model has "
                f"{num_classes} classes."
            )
        if not np.allclose(array.sum(axis=1), 1, atol=1e-2) or array.min() < 0:
            raise ValueError(
                "Expected one-hot labels, with rows that sum to 1. Multi-label and regression "
                "targets are not classes."
            )
        return array.argmax(axis=1), array.shape[1]
    array = array.reshape(-1).astype("float64")
    if np.any(array % 1):
        raise ValueError(
            f"Expected whole numbers as class labels. Received: {array[array % 1 > 0][0]:g}. "
            "Regression targets are not classes."
        )
    limit = num_classes or MAX_CLASSES
    outside = array[(array < 0) | (array >= limit)]
    if len(outside):
        raise ValueError(f"The label {outside[0]:g} is out of range: expected 0 to {limit - 1}.")
    return array.astype("int64"), num_classes or max(int(array.max()) + 1, 2)


def check_every_class(counts: np.ndarray, remedy: str = "") -> None:
    missing = np.flatnonzero(counts == 0)
    if len(missing):
        names = ", ".join(map(str, missing[:10])) + (", ..." if len(missing) > 10 else "")
        raise ValueError(
            f"There is no example of class {names} (of {len(counts)} classes). The head needs at "
            f"least one example of each.{remedy}"
        )
