"""Every private name of Keras that we use. Each answers a question that no public one does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.initializers.random_initializers import compute_fans
from keras.src.layers.core.einsum_dense import _analyze_einsum_string
from keras.src.trainers.compile_utils import CompileLoss
from keras.src.trainers.data_adapters.array_slicing import train_validation_split

__all__ = ["compute_fans", "train_validation_split"]


def altered[Item](item: Item, changes: Mapping[str, Any]) -> Item:
    """A shallow copy in which some attributes differ. `copy.copy` would save and load it."""
    twin = object.__new__(type(item))
    vars(twin).update(vars(item), **changes)
    return twin


def sublayers(layer: keras.Layer, *, recursive: bool = False) -> list[keras.Layer]:
    """The layers that a layer holds. Only a model has a public list of them."""
    children = layer._flatten_layers(include_self=False, recursive=recursive)
    return [child for child in children if not isinstance(child, keras.layers.InputLayer)]


def is_layers_weight(value: Any) -> bool:
    """Whether a regularizer's argument comes from `Layer.losses`, as in `fit` and `evaluate`."""
    return isinstance(value, keras.Variable) or in_stateless_scope()


def takes_training(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def attention_projections(layer: keras.Layer) -> list[keras.layers.EinsumDense | None]:
    """The query, key, value and output layers. Grouped attention does not publish them."""
    return [getattr(layer, f"_{name}_dense", None) for name in ("query", "key", "value", "output")]


def einsum_initializer(layer: keras.layers.EinsumDense) -> keras.Initializer:
    """The kernel's initializer as `build` used it, with the fan axes of the layer's equation."""
    initializer = layer.kernel_initializer
    if not isinstance(initializer, keras.initializers.VarianceScaling):
        return initializer
    if initializer.input_axes is not None and initializer.output_axes is not None:
        return initializer
    shape = layer.get_build_config()["input_shape"]
    found = _analyze_einsum_string(layer.equation, None, shape, layer.partial_output_shape)
    return layer._update_kernel_initializer(*found[-2:])


def chosen_optimizer(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Optimizer:
    """The optimizer that steps a variable, where one chooses among others."""
    chooses = isinstance(optimizer, keras.optimizers.MultiOptimizer)
    return optimizer._optimizer_map(variable) if chooses else optimizer


def rate_argument(optimizer: keras.Optimizer) -> Any:
    """The learning rate as a constructor takes it: a number, or the schedule itself."""
    rate = optimizer._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """A config that holds a schedule as it is, since a user's own may have no config."""
    config = altered(optimizer, {"_learning_rate": None}).get_config()
    return config | {"learning_rate": rate_argument(optimizer)}


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that an optimizer was built for, which may since have been frozen."""
    return optimizer._trainable_variables


def copy_path(source: keras.Variable, target: keras.Variable) -> None:
    """Give a variable another's path, by which some optimizers choose how to treat it."""
    target._path = source.path


def loss_arguments(model: keras.Model) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` that a model was compiled with, or else two Nones."""
    loss = getattr(model, "_compile_loss", None)
    return (None, None) if loss is None else (loss._user_loss, loss._user_loss_weights)


class LossCall(NamedTuple):
    """One call of one loss in a training step, with the very objects that it is given."""

    loss: keras.losses.Loss
    loss_weight: float | None
    targets: Any
    predictions: Any
    sample_weight: Any


def loss_calls(
    loss: Any, loss_weights: Any, output_names: Sequence[str] | None, *arguments: Any
) -> list[LossCall]:
    """The calls that `fit` would make, given `y`, the predictions and `sample_weight`."""
    seen = []

    def record(function: keras.losses.Loss, *given: Any) -> Any:
        seen.append(given[:3])
        return keras.ops.zeros(())

    compiled = CompileLoss(loss, loss_weights, output_names=output_names)
    compiled._call_loss = record
    compiled(*arguments)
    pairs = zip(compiled._flat_losses, seen, strict=True)
    return [LossCall(flat.loss, flat.loss_weights, *given) for flat, given in pairs]


def is_spared_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether `exclude_from_weight_decay` has named a variable. No config says."""
    return optimizer._is_excluded_from_weight_decay(variable)
