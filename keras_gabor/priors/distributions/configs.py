"""TFP distributions as plain JSON. A file holds names and numbers, and never code."""

import inspect
import math
from typing import Any

import keras
import numpy as np

from keras_gabor.checks import check_choice, check_shape, invalid
from keras_gabor.priors.arrays import as_array, encode_array
from keras_gabor.priors.distributions.sources import (
    Bijector,
    Distribution,
    Origin,
    ShapeFunction,
    inherits_from_tfp,
    is_function,
    is_source,
    is_tfp_distribution,
    origin_of,
)

REGISTER = (
    "Write a function that makes it from the kernel's shape, decorate that with "
    "`@keras.saving.register_keras_serializable()`, and pass the function itself."
)


def _tfp_class(kind: str, name: object) -> type:
    """Return TFP's own `"distribution"` or `"bijector"` of this name. A file can name no other."""
    from keras_gabor.tfp import tfd, tfp

    module = tfd if kind == "distribution" else tfp.bijectors
    found = getattr(module, str(name), None)
    if not (isinstance(found, type) and issubclass(found, getattr(module, kind.title()))):
        raise invalid(kind, f"a TFP {kind}", name)
    return found


def _arguments(made: Distribution | Bijector) -> dict[str, Any]:
    """The arguments that made a distribution or a bijector, less its default functions."""
    defaults = [item.default for item in inspect.signature(type(made).__init__).parameters.values()]
    return {
        key: item
        for key, item in made.parameters.items()
        if not (inspect.isfunction(item) and item in defaults)
    }


def _encode_origin(origin: Origin) -> dict[str, Any]:
    from keras_gabor.priors.base import serialize_prior

    prior = serialize_prior(origin.prior)
    return {"prior": prior, "method": origin.method, "shape": list(origin.shape)}


def _decode_origin(config: dict[str, Any]) -> Distribution:
    from keras_gabor.priors.base import as_prior

    method = check_choice("method", config["method"], ["distribution", "marginal"])
    return getattr(as_prior(config["prior"]), method)(check_shape(config["shape"]))


def _encode_argument(value: Any) -> Any:
    """Encode a distribution or a bijector with every argument that made it, or one of those."""
    from keras_gabor.tfp import tf

    if origin := origin_of(value):
        return _encode_origin(origin)
    for kind in ("distribution", "bijector"):
        if inherits_from_tfp(value, kind.title()):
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
    if "prior" in value:
        return _decode_origin(value)
    if "float" in value:
        return float(value["float"])
    if "values" in value:
        return np.array(value["values"]).astype(tf.as_dtype(value["dtype"]).as_numpy_dtype)
    return tf.as_dtype(value["dtype"]) if "dtype" in value else as_array("parameters", value)


def encode_source(source: Distribution | ShapeFunction) -> dict[str, Any]:
    """Encode a TFP distribution or a `ShapeFunction`."""
    if isinstance(source, ShapeFunction):
        if source.name is None:
            raise ValueError(
                f"The prior {source!r} cannot be saved: it is not registered. {REGISTER}"
            )
        return {"function": source.name}
    try:
        config = _encode_argument(source)
        as_distribution(config)  # What cannot be read back must not be written.
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The distribution {type(source).__name__} cannot be saved as it is, since it is a "
            f"subclass or holds a function or a linear operator. {REGISTER}"
        ) from error
    return config


def as_distribution(value: object) -> Distribution:
    """Return a TFP distribution, given one or its encoding."""
    if is_tfp_distribution(value):
        return value
    if not (isinstance(value, dict) and ("distribution" in value or "prior" in value)):
        raise invalid("distribution", "a TFP distribution", value)
    try:
        return _decode_argument(value)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"The saved distribution is damaged: {error}") from error


def _registered_function(name: str) -> ShapeFunction:
    """Only what the program has registered can be named, so a file cannot import anything."""
    function = keras.saving.get_registered_object(name)
    if not is_function(function):
        raise ValueError(
            f"The model's prior comes from the function {name!r}, which is not registered. Import "
            "the module that defines it before you load, or pass it in `custom_objects`."
        )
    return ShapeFunction(function, name)


def as_source(value: Any) -> Distribution | ShapeFunction:
    """Return a TFP distribution or a `ShapeFunction`, given one, a function or an encoding."""
    if is_source(value):
        return value
    if is_function(value):
        return ShapeFunction(value)
    if isinstance(value, dict) and "function" in value:
        return _registered_function(str(value["function"]))
    return as_distribution(value)
