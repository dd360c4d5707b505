"""Settings as plain JSON, which every Keras file format carries unchanged."""

import base64
import dataclasses
import inspect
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


def _inherits_from_tfp(value: Any, name: str) -> bool:
    # By name, so that the question does not load TFP.
    return any(
        base.__name__ == name and base.__module__.startswith("tensorflow_probability")
        for base in type(value).__mro__
    )


def is_tfp_distribution(value: Any) -> bool:
    return _inherits_from_tfp(value, "Distribution")


def _tfp_class(kind: str, name: Any) -> Any:
    """Return TFP's own `"distribution"` or `"bijector"` of this name. A file can name no other."""
    from keras_gabor.tfp import tfd, tfp

    module = tfd if kind == "distribution" else tfp.bijectors
    found = getattr(module, str(name), None)
    if not (isinstance(found, type) and issubclass(found, getattr(module, kind.title()))):
        raise invalid(kind, f"a TFP {kind}", name)
    return found


def _arguments(made: Any) -> dict[str, Any]:
    """The arguments that made a distribution or a bijector, less its default functions."""
    defaults = [item.default for item in inspect.signature(type(made).__init__).parameters.values()]
    return {
        key: item
        for key, item in made.parameters.items()
        if not (inspect.isfunction(item) and item in defaults)
    }


def _encode_argument(value: Any) -> Any:
    """Encode a distribution or a bijector with every argument that made it, or one of those."""
    from keras_gabor.tfp import tf

    for kind in ("distribution", "bijector"):
        if _inherits_from_tfp(value, kind.title()):
            name = type(value).__name__
            if _tfp_class(kind, name) is not type(value):
                raise TypeError(f"{name} is not one of TFP's own classes")
            arguments = {key: _encode_argument(item) for key, item in _arguments(value).items()}
            return {kind: name, "parameters": arguments}
    if type(value) is float and not math.isfinite(value):  # JSON has no infinity.
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list):
        return [_encode_argument(item) for item in value]
    if isinstance(value, tf.DType | np.dtype | type):
        return {"dtype": tf.as_dtype(value).name}
    array = np.asarray(tf.convert_to_tensor(value))
    if array.dtype == "float32" and array.size and np.isfinite(array).all():
        return encode_array(array)
    values = array.astype(str) if array.dtype.kind == "f" else array
    return {"values": values.tolist(), "dtype": array.dtype.name}


def _decode_argument(value: Any) -> Any:
    from keras_gabor.tfp import tf

    if isinstance(value, list):
        return [_decode_argument(item) for item in value]
    if not isinstance(value, dict):
        return value
    for kind in ("distribution", "bijector"):
        if kind in value:
            arguments = {key: _decode_argument(item) for key, item in value["parameters"].items()}
            return _tfp_class(kind, value[kind])(**arguments)
    if "float" in value:
        return float(value["float"])
    if "values" in value:
        return np.array(value["values"]).astype(tf.as_dtype(value["dtype"]).as_numpy_dtype)
    return tf.as_dtype(value["dtype"]) if "dtype" in value else as_array("parameters", value)


def _encode_distribution(distribution: Any) -> dict[str, Any]:
    try:
        config = _encode_argument(distribution)
        as_distribution(config)  # What cannot be read back must not be written.
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The distribution {type(distribution).__name__} cannot be saved. Only TFP's own "
            "distributions and bijectors can, whose arguments are numbers or more of the same. "
            "Subclasses, functions and linear operators cannot."
        ) from error
    return config


def as_distribution(value: Any) -> Any:
    """Return a TFP distribution, given one or its encoding."""
    if is_tfp_distribution(value):
        return value
    if not (isinstance(value, dict) and "distribution" in value):
        raise invalid("distribution", "a TFP distribution", value)
    try:
        return _decode_argument(value)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"The saved distribution is damaged: {error}") from error
