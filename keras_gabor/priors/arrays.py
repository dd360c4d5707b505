"""Arrays in a config: exact, compressed, and plain JSON."""

import base64
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_gabor.checks import check_shape, invalid


def encode_array(array: np.ndarray) -> dict[str, Any]:
    # Bytes of equal significance compress far better side by side.
    planes = np.ascontiguousarray(array, "<f4").reshape(-1, 1).view("uint8").T
    data = base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode("ascii")
    return {"shape": list(array.shape), "float32": data}


def as_array(name: str, value: ArrayLike | dict[str, Any]) -> np.ndarray:
    """Return a finite, read-only float32 copy of an array, or of its encoding."""
    if isinstance(value, dict):
        shape = check_shape(value.get("shape", [None]), f"{name}.shape")
        try:
            # The cap stops a small file from unpacking into a huge one.
            data = zlib.decompressobj().decompress(
                base64.b64decode(value["float32"], validate=True), 4 * math.prod(shape) + 1
            )
            planes = np.frombuffer(data, "uint8").reshape(4, math.prod(shape))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise ValueError(
                f"The saved array `{name}` is damaged: it does not hold {shape} floats."
            ) from error
        value = planes.T.copy().view("<f4").reshape(shape)
    array = np.array(value, "float32")
    if not np.isfinite(array).all():
        raise invalid(name, "free of NaN and infinity", value)
    array.flags.writeable = False
    return array
