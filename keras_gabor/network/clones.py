"""The one way to copy a model."""

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import keras

from keras_gabor.backend import eager, strategy_scope
from keras_gabor.internals import altered, copy_path, sublayers
from keras_gabor.network.forward import forward
from keras_gabor.network.hooks import leaves, replaced
from keras_gabor.network.slots import own_weights
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights

_CONFIGURED = (keras.Initializer, keras.Regularizer, keras.constraints.Constraint)


def clone(
    structure: Structure, weights: Weights | None = None, *, silenced: bool = False
) -> keras.Model:
    """Return a built, uncompiled copy of a model, which shares no variable with it.

    Args:
        weights: Values in place of the model's own.
        silenced: Whether to turn off the layers that are wired with `training=True`. Otherwise
            the copy trains and predicts as the model would.
    """
    source = structure.model
    config = _config(source)
    with strategy_scope(source):
        model = keras.saving.deserialize_keras_object(
            _unwired(config) if silenced else config,
            custom_objects=_custom_objects(source),
            safe_mode=False,  # The config comes from the live model, not from a file.
        )
        _copy_assets(source, model)
        if not model.built or len(model.weights) != len(source.weights):
            model(structure.example)
    for old, new in zip(_all_layers(source), _all_layers(model), strict=True):
        _copy_settings(old, new)
        _copy_weights(old, new, weights or Weights())
    _refresh_caches(model)
    if silenced:
        _silence(model, structure.example)
    return model


def _all_layers(model: keras.Model) -> list[keras.Layer]:
    """Parents come before their children."""
    return [model, *sublayers(model, recursive=True)]


def _config(model: keras.Model) -> dict[str, Any]:
    """Leave out the regularizers, which may have no config. The copy gets the very same ones."""
    with contextlib.ExitStack() as stack:
        for layer in _all_layers(model):
            names = [name for name, value in vars(layer).items() if _is_penalty(name, value)]
            if names:
                twin = altered(layer, dict.fromkeys(names))
                stack.enter_context(replaced(layer, "get_config", twin.get_config))
        # Nor may an optimizer or a loss have one.
        stack.enter_context(replaced(model, "get_compile_config", lambda: None))
        return keras.saving.serialize_keras_object(model)


def _is_penalty(name: str, value: object) -> bool:
    return name.endswith("_regularizer") and value is not None


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """The classes and functions that a model's config names, whether registered or not."""
    found: list[Any] = []
    for layer in _all_layers(model):
        found.append(type(layer))
        for value in vars(layer).values():
            if isinstance(value, _CONFIGURED):
                found.append(type(value))
            elif inspect.isfunction(value):
                found.append(value)
    custom = [item for item in found if not item.__module__.startswith("keras.")]
    return {keras.saving.get_registered_name(item): item for item in custom}


def _copy_assets(source: keras.Model, target: keras.Model) -> None:
    """Copy what is neither config nor weights, such as an adapted vocabulary."""
    for old, new in zip(_all_layers(source), _all_layers(target), strict=False):
        if hasattr(old, "save_assets") and hasattr(new, "load_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)


def _copy_settings(old: keras.Layer, new: keras.Layer) -> None:
    """Copy what a config loses when a subclassed model makes its own layers."""
    new.name = old.name
    new.trainable = old.trainable
    for name, value in vars(old).items():
        if name.endswith(("_regularizer", "_constraint")):
            setattr(new, name, value)


def _copy_weights(old: keras.Layer, new: keras.Layer, weights: Weights) -> None:
    for source, target in zip(own_weights(old), own_weights(new), strict=True):
        target.assign(weights[source])
        target.trainable = source.trainable
        target.regularizer = source.regularizer
        target.constraint = source.constraint
        copy_path(source, target)


def _refresh_caches(model: keras.Model) -> None:
    """Let each layer load its own weights, which is when it rebuilds what it derives from them."""
    for layer in leaves(model).values():
        if layer.weights and not getattr(layer, "lora_enabled", False):  # Saving merges LoRA.
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            layer.load_own_variables(store)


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


def _silence(model: keras.Model, example: Any) -> None:
    """Turn off the layers that a subclassed model calls with `training=True`, even in inference."""
    noisy = set()

    def watch(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            noisy.add(layer)
        return call(*args, **kwargs)

    eager(forward)(model, example, hooks=[(layer, watch) for layer in leaves(model).values()])
    for layer in noisy:
        _keep_in_inference(layer)


def _keep_in_inference(layer: keras.Layer) -> None:
    call = layer.call

    @functools.wraps(call)
    def in_inference(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **{**kwargs, "training": False})

    vars(layer)["call"] = in_inference  # Through `vars`, or Keras would track the function.
