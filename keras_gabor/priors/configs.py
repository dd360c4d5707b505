"""Settings as plain JSON, which every Keras file format carries unchanged."""

import dataclasses
from typing import Any

import numpy as np

from keras_gabor.priors.arrays import encode_array
from keras_gabor.priors.distributions.configs import encode_source
from keras_gabor.priors.distributions.sources import is_source


def encode(value: Any) -> Any:
    """Turn settings into JSON types. Constructors accept what this returns."""
    if isinstance(value, np.ndarray):
        return encode_array(value)
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if is_source(value):
        return encode_source(value)
    return value


def settle(settings: object, **values: object) -> None:
    """Store checked values on a frozen dataclass, from its `__post_init__`."""
    vars(settings).update(values)
