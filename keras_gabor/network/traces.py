"""Running one example with chosen values in place of each kernel layer's output.

A subclassed model has no graph to read. But if one layer's value is changed between two such runs,
whatever else changes depends on that layer, with no other kernel in between.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Shape, Tensor, dtype_of, eager, to_numpy
from keras_gabor.network.hooks import leaves, run
from keras_gabor.network.kinds import is_channels_first, kind_of


@dataclasses.dataclass
class Trace:
    """What one run saw. Layers are keyed by their `id`, in the order of their first calls.

    Attributes:
        inputs: A checksum of the input of each kernel layer and each batch norm.
        first_channels: Each batch norm's input at its first position.
        input_shapes: The shape of every layer's input, after the batch.
        sizes_before: How many activations the model has made when each layer returns.
        flattened: The shape that was flattened on the way to a kernel layer or, under None, to
            the output.
        in_training: The layers that were told that they are training.
        last: The kernel layer that was called last.
    """

    inputs: dict[int, int] = dataclasses.field(default_factory=dict)
    first_channels: dict[int, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    input_shapes: dict[int, Shape] = dataclasses.field(default_factory=dict)
    sizes_before: dict[int, int] = dataclasses.field(default_factory=dict)
    flattened: dict[int | None, Shape] = dataclasses.field(default_factory=dict)
    in_training: set[int] = dataclasses.field(default_factory=set)
    last: int | None = None
    size: int = 0
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    paths: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


def same(first: Any, second: Any) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def _has_kernel(layer: Any) -> bool:
    # By attribute, so that layers of users' own classes count too.
    names = ("kernel", "depthwise_kernel", "embeddings")
    return kind_of(layer).is_loop or any(name in dir(layer) for name in names)


class Tracer:
    """Makes traces of one model on one example."""

    def __init__(self, model: Any, example: Any) -> None:
        self._model, self._example = model, example
        self._leaves = list(leaves(model).values())
        self._kernel_layers = {id(layer) for layer in self._leaves if _has_kernel(layer)}
        # A layer's real output for each shape of input. Later runs need only its shape and type.
        self._outputs: dict[tuple[int, Shape], Any] = {}
        self.output_shapes: dict[int, Shape] = {}

    def __call__(
        self,
        changed: Iterable[int] = (),
        given: Mapping[int, np.ndarray] | None = None,
        *,
        skipped: Iterable[Any] = (),
        silenced: Iterable[Any] = (),
        training: bool = False,
        example: Any = None,
    ) -> Trace:
        """Run the model. Each kernel layer outputs noise, which is the same in every run.

        Args:
            changed: The layers that output other noise.
            given: Values in place of some layers' noise: one for each channel, or all of them.
            skipped: Layers that should pass their inputs on.
            silenced: Layers that should output zeros.
            training: Whether to run as in training, but for batch norm.
            example: Another input of the same shape, in place of the tracer's own.
        """
        trace, changed, given = Trace(), set(changed), given or {}

        example = self._example if example is None else example

        def stand_in(layer: Any, output: Tensor) -> Tensor:
            shape = tuple(output.shape)
            self.output_shapes[id(layer)] = shape
            if id(layer) in given:
                values = given[id(layer)]
                if is_channels_first(layer) and values.ndim == 1:
                    values = values.reshape(-1, *[1] * (len(shape) - 2))
                values = np.broadcast_to(values, shape)
            else:
                seed = (list(trace.inputs).index(id(layer)), id(layer) in changed)
                # Mostly positive, so that it passes through a ReLU.
                values = 4 * np.random.default_rng(seed).random(shape, "float32") - 1
            tensor = ops.cast(ops.convert_to_tensor(np.array(values, "float32")), dtype_of(output))
            return (getattr(layer, "activation", None) or keras.activations.linear)(tensor)

        def hook(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first = tree.flatten((args, kwargs))[0]
            shape = tuple(getattr(first, "shape", ()))
            trace.input_shapes.setdefault(id(layer), shape[1:])
            kind = kind_of(layer).name
            if kwargs.get("training"):
                trace.in_training.add(id(layer))
            if kind == "flatten":
                image = shape[1:]
                trace.flattened[None] = image[1:] + image[:1] if is_channels_first(layer) else image
            if kind == "batch_norm" or id(layer) in self._kernel_layers:
                values = to_numpy(first)
                trace.inputs.setdefault(id(layer), zlib.crc32(values.tobytes()))
            if kind == "batch_norm":
                channels = np.moveaxis(values, layer.axis, -1)[(0,) * (values.ndim - 1)]
                trace.first_channels.setdefault(id(layer), tuple(channels.tolist()))
            if id(layer) in self._kernel_layers:
                trace.flattened[id(layer)] = trace.flattened.pop(None, ())
                trace.last = id(layer)
                if (id(layer), shape) not in self._outputs:
                    self._outputs[id(layer), shape] = call(*args, **kwargs)
                real = self._outputs[id(layer), shape]
                outputs = tree.map_structure(lambda output: stand_in(layer, output), real)
            else:
                outputs = call(*args, **kwargs)
            tensors = filter(ops.is_tensor, tree.flatten(outputs))
            trace.size += sum(math.prod(tensor.shape) for tensor in tensors)
            trace.sizes_before.setdefault(id(layer), trace.size)
            return outputs

        hooks = [(layer, lambda layer, call, inputs, **kwargs: inputs) for layer in skipped]
        hooks += [(layer, lambda layer, call, inputs, **kwargs: 0 * inputs) for layer in silenced]
        hooks += [(layer, hook) for layer in self._leaves]
        with keras.StatelessScope():
            outputs = eager(run)(self._model, example, hooks, noise=training)
        if self._leaves and not trace.input_shapes:
            raise RuntimeError(
                f"No hook fired on the layers of {self._model.name!r}, so it cannot be read. "
                f"Either Keras {keras.__version__} calls layers in a new way, or the model's "
                "`call` is already compiled: remove any `tf.function` or `jax.jit` from it."
            )
        for path, output in tree.flatten_with_path(outputs):
            trace.paths.append(tuple(path))
            trace.outputs.append(to_numpy(output))
        return trace
