"""A new model that predicts as a posterior's draw does."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_gabor.backend import eager
from keras_gabor.network.hooks import hooked, leaves
from keras_gabor.network.structure import Structure


def _unwired(config: Any) -> Any:
    """Remove `training=True` from the calls that a functional model's config records."""
    if isinstance(config, list):
        return [_unwired(part) for part in config]
    if not isinstance(config, dict):
        return config
    config = {key: _unwired(part) for key, part in config.items()}
    if config.keys() == {"args", "kwargs"}:
        config["kwargs"].pop("training", None)
    return config


def _copy_assets(source: Any, target: Any) -> None:
    """Copy what is neither config nor weights, such as an adapted vocabulary."""
    for old, new in zip(source._flatten_layers(), target._flatten_layers(), strict=False):
        if hasattr(old, "save_assets") and hasattr(new, "load_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)


def _refresh_caches(model: Any) -> None:
    """Let each layer load its own weights, which is when it rebuilds what it derives from them."""
    for layer in leaves(model).values():
        if layer.weights:
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            layer.load_own_variables(store)


def _keep_in_inference(layer: Any) -> None:
    call = layer.call

    @functools.wraps(call)
    def in_inference(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **{**kwargs, "training": False})

    vars(layer)["call"] = in_inference  # Through `vars`, or Keras would track the function.


def _silence(model: Any, example: Any) -> None:
    """Turn off the layers that a subclassed model calls with `training=True`, even in inference."""
    noisy = {}

    def watch(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            noisy[id(layer)] = layer
        return call(*args, **kwargs)

    with keras.StatelessScope(), hooked([(layer, watch) for layer in leaves(model).values()]):
        eager(model)(example, training=False)
    for layer in noisy.values():
        _keep_in_inference(layer)


def copy_model(structure: Structure, values: Sequence[np.ndarray]) -> Any:
    """Return an uncompiled copy of the model, with these values for its weights."""
    source = structure.model
    config = {**keras.saving.serialize_keras_object(source), "compile_config": None}
    model = keras.saving.deserialize_keras_object(
        _unwired(config),
        custom_objects={type(layer).__name__: type(layer) for layer in source._flatten_layers()},
        safe_mode=False,  # The config comes from the live model, not from a file.
    )
    _copy_assets(source, model)
    if len(model.weights) != len(values):
        model(structure.example)
    model.set_weights(values)
    _refresh_caches(model)
    _silence(model, structure.example)
    return model
