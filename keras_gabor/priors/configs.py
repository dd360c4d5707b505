"""Settings as plain JSON, which every Keras file format carries unchanged."""

import base64
import dataclasses
import math
import zlib
from typing import Any

import numpy as np

from keras_gabor.checks import check_shape, invalid


def encode_array(array: np.ndarray) -> dict[str, Any]:
    # Bytes of equal significance compress far better side by side.
    planes = np.ascontiguousarray(array, "<f4").reshape(-1, 1).view("uint8").T
    data = base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode("ascii")
    return {"shape": list(array.shape), "float32": data}


def as_array(name: str, value: Any) -> np.ndarray:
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


def encode(value: Any) -> Any:
    """Turn settings into JSON types. Constructors accept what this returns."""
    if isinstance(value, np.ndarray):
        return encode_array(value)
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if is_tfp_distribution(value):
        return _encode_distribution(value)
    return value


def settle(settings: Any, **values: Any) -> None:
    """Store checked values on a frozen dataclass, from its `__post_init__`."""
    vars(settings).update(values)


def is_tfp_distribution(value: Any) -> bool:
    # By name, so that the question does not load TFP.
    return any(
        base.__name__ == "Distribution" and base.__module__.startswith("tensorflow_probability")
        for base in type(value).__mro__
    )


def _encode_distribution(distribution: Any) -> dict[str, Any]:
    from keras_gabor.tfp import tfd

    name = type(distribution).__name__
    try:
        if getattr(tfd, name, None) is not type(distribution):
            raise TypeError(f"{name} is not one of TFP's own classes")
        parameters = {
            key: encode_array(np.array(distribution.parameters[key], "float32"))
            for key in distribution.parameter_properties()
            if distribution.parameters[key] is not None
        }
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"The distribution {name} cannot be saved. Only a class of `tfp.distributions` "
            "whose parameters are all numbers can, such as Normal, Laplace or Gamma."
        ) from error
    return {"distribution": name, "parameters": parameters}


def as_distribution(value: Any) -> Any:
    """Return a TFP distribution, given one or its encoding."""
    if is_tfp_distribution(value):
        return value
    from keras_gabor.tfp import tfd

    name = value.get("distribution") if isinstance(value, dict) else None
    family = getattr(tfd, str(name), None)
    if not (isinstance(family, type) and issubclass(family, tfd.Distribution)):
        raise invalid("distribution", "a TFP distribution", name or value)
    return family(**{key: as_array(key, item) for key, item in value["parameters"].items()})
