"""Labelled examples as they were read, with an account of the reading."""

import dataclasses
from collections.abc import Iterable

import numpy as np

type Split = tuple[np.ndarray, np.ndarray]
type Range = tuple[float, float]
MAX_BYTES = 2**32  # All examples are held in memory at once.
MAX_LISTED = 5  # Keeps a message to a line or two.
# The values of white in images of 8, 10, 12, 14 and 16 bits.
WHITES = (255, 1023, 4095, 16383, 65535)


@dataclasses.dataclass
class Notes:
    """What the user should know about the reading.

    Attributes:
        warnings: What was left out or had to be guessed, and may be a mistake.
        remarks: Routine conversions.
    """

    warnings: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Images of shape `(height, width, channels)`, or signals of shape `(samples, channels)`.

    Attributes:
        splits: The inputs and the class indices of the training split, and of any test split.
        split_names: Where each split came from.
        class_names: The name of each class index that occurs.
        full_range: The values of black and white, or of a sound's full swing. None if the values
            have no customary range, as when they are standardized.
        stored_range: What those two values are in the files, where that differs.
    """

    splits: list[Split]
    split_names: list[str]
    class_names: dict[int, str]
    full_range: Range | None
    notes: Notes
    stored_range: Range | None = None

    @property
    def is_images(self) -> bool:
        return self.splits[0][0].ndim == 4


def listed(names: Iterable[object]) -> str:
    """Quote the first few names, and count the others."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - MAX_LISTED:,} more" if len(quoted) > MAX_LISTED else ""
    return ", ".join(quoted[:MAX_LISTED]) + rest


def check_size(num_bytes: int, what: str) -> None:
    if num_bytes > MAX_BYTES:
        raise ValueError(f"{what} would take more than {MAX_BYTES >> 30} GiB. Use a subset.")


def pixel_range(low: float, high: float, is_pixel_type: bool) -> Range | None:
    """Return black and white for pixels with these extremes, or None if no custom fits them."""
    if low < 0:
        return None
    if high <= 1:
        return 0, 1
    white = next((white for white in WHITES if high <= white), None)
    # Pixels are often stored in a wider type, but values far below a white may be anything.
    if white is None or (not is_pixel_type and high < white / 4):
        return None
    return 0, white
