"""Running one example with chosen values in place of each kernel layer's output.

A subclassed model has no graph to read. But if one layer's value is changed between two such runs,
whatever else changes depends on that layer, with no other kernel in between.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import Layer, ops, tree

from keras_gabor.backend import Shape, Tensor, dtype_of, eager, to_numpy
from keras_gabor.network.forward import forward
from keras_gabor.network.hooks import leaves
from keras_gabor.network.kinds import is_channels_first, kind_of

EXACT_FACTORS = (2, 4, 8, 16, 32)  # Multiplying by these rounds nothing, even in 16 bits.


@dataclasses.dataclass
class Trace:
    """What one run saw. The layers are in the order of their first calls.

    Attributes:
        inputs: A checksum of the input of each kernel layer and each batch norm.
        input_shapes: The shape of every layer's input, after the batch.
        output_shapes: That of each kernel layer's output, with the batch.
        sizes_before: How many activations the model has made when each layer returns.
        flattened: The shape that was flattened on the way to a kernel layer or, under None, to
            the output.
        in_training: The layers that were told that they are training.
        order: Every call of a layer that holds no others.
        last: The kernel layer that was called last.
        size: How many activations the model made in all.
        prediction: What the model returned, in NumPy.
    """

    inputs: dict[Layer, int] = dataclasses.field(default_factory=dict)
    input_shapes: dict[Layer, Shape] = dataclasses.field(default_factory=dict)
    output_shapes: dict[Layer, Shape] = dataclasses.field(default_factory=dict)
    sizes_before: dict[Layer, int] = dataclasses.field(default_factory=dict)
    flattened: dict[Layer | None, Shape] = dataclasses.field(default_factory=dict)
    in_training: set[Layer] = dataclasses.field(default_factory=set)
    order: list[Layer] = dataclasses.field(default_factory=list)
    last: Layer | None = None
    size: int = 0
    prediction: Any = None

    @property
    def outputs(self) -> list[np.ndarray]:
        return tree.flatten(self.prediction)


def same(first: Any, second: Any) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def culprits[Item](
    suspects: Sequence[Item], has_effect: Callable[[Sequence[Item]], bool]
) -> list[Item]:
    """Return the suspects that have an effect. A group that has none is cleared in one test."""
    if not suspects or not has_effect(suspects):
        return []
    if len(suspects) == 1:
        return list(suspects)
    half = len(suspects) // 2
    return culprits(suspects[:half], has_effect) + culprits(suspects[half:], has_effect)


def _has_kernel(layer: Layer) -> bool:
    # By attribute, so that layers of users' own classes count too.
    names = ("kernel", "depthwise_kernel", "embeddings")
    return kind_of(layer).is_loop or any(name in dir(layer) for name in names)


def _normalize(inputs: Tensor) -> Tensor:
    return ops.divide_no_nan(inputs, ops.max(ops.abs(inputs)))


class Tracer:
    """Makes traces of one model on one example."""

    def __init__(self, model: keras.Model, example: Any) -> None:
        self._model, self._example = model, example
        self._leaves = list(leaves(model).values())
        self._kernel_layers = {layer for layer in self._leaves if _has_kernel(layer)}
        # A layer's real output for each shape of input. Later runs need only its shape and type.
        self._outputs: dict[tuple[Layer, Shape], Any] = {}
        # Batch norm's output for each input. It is the slowest layer left, and few inputs change.
        self._normalized: dict[tuple[Layer, int], Tensor] = {}

    def __call__(
        self,
        changed: Iterable[Layer] = (),
        given: Mapping[Layer, np.ndarray] | None = None,
        *,
        skipped: Iterable[Layer] = (),
        scaled: Iterable[Layer] = (),
        normalizing: Iterable[Layer] = (),
        training: bool = False,
        example: Any = None,
    ) -> Trace:
        """Run the model. Each kernel layer outputs noise, which is the same in every run.

        Args:
            changed: The layers that output other noise.
            given: Values in place of some layers' noise: one for each channel, or all of them.
            skipped: Layers that should pass their inputs on.
            scaled: The layers whose noise is multiplied, each by a power of 2 of its own.
            normalizing: Layers that should divide their inputs by the largest of them.
            training: Whether to run as in training, but for batch norm.
            example: Another input of the same shape, in place of the tracer's own.
        """
        trace, changed, given = Trace(), set(changed), given or {}
        factors = dict(zip(scaled, itertools.cycle(EXACT_FACTORS)))
        replacements = dict.fromkeys(skipped, ops.copy) | dict.fromkeys(normalizing, _normalize)
        example = self._example if example is None else example

        def stand_in(layer: Layer, output: Tensor) -> Tensor:
            shape = tuple(output.shape)
            trace.output_shapes[layer] = shape
            if layer in given:
                values = given[layer]
                if is_channels_first(layer) and values.ndim == 1:
                    values = values.reshape(-1, *[1] * (len(shape) - 2))
                values = np.broadcast_to(values, shape)
            else:
                seed = (list(trace.inputs).index(layer), layer in changed)
                # Mostly positive, so that it passes through a ReLU.
                values = 4 * np.random.default_rng(seed).random(shape, "float32") - 1
                values *= factors.get(layer, 1)
            tensor = ops.cast(ops.convert_to_tensor(np.array(values, "float32")), dtype_of(output))
            activation = getattr(layer, "activation", None)
            return activation(tensor) if callable(activation) else tensor

        def hook(layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first = tree.flatten((args, kwargs))[0]
            shape = tuple(getattr(first, "shape", ()))
            trace.input_shapes.setdefault(layer, shape[1:])
            trace.order.append(layer)
            kind = kind_of(layer).name
            if kwargs.get("training"):
                trace.in_training.add(layer)
            if kind == "flatten":
                image = shape[1:]
                trace.flattened[None] = image[1:] + image[:1] if is_channels_first(layer) else image
            if kind == "batch_norm" or layer in self._kernel_layers:
                checksum = zlib.crc32(to_numpy(first).tobytes())
                trace.inputs.setdefault(layer, checksum)
            if layer in self._kernel_layers:
                trace.flattened[layer] = trace.flattened.pop(None, ())
                trace.last = layer
                if (layer, shape) not in self._outputs:
                    self._outputs[layer, shape] = call(*args, **kwargs)
                real = self._outputs[layer, shape]
                outputs = tree.map_structure(lambda output: stand_in(layer, output), real)
            elif layer in replacements:
                outputs = replacements[layer](first)
            elif kind == "batch_norm":
                if (layer, checksum) not in self._normalized:
                    self._normalized[layer, checksum] = call(*args, **kwargs)
                outputs = self._normalized[layer, checksum]
            else:
                outputs = call(*args, **kwargs)
            tensors = filter(ops.is_tensor, tree.flatten(outputs))
            trace.size += sum(math.prod(side or 1 for side in tensor.shape) for tensor in tensors)
            trace.sizes_before.setdefault(layer, trace.size)
            return outputs

        hooks = [(layer, hook) for layer in self._leaves]
        result = eager(forward)(self._model, example, hooks=hooks, noise=training)
        if self._leaves and not trace.input_shapes:
            raise RuntimeError(
                f"No hook fired on the layers of {self._model.name!r}, so it cannot be read. "
                f"Either Keras {keras.__version__} calls layers in a new way, or the model's "
                "`call` is already compiled: remove any `tf.function` or `jax.jit` from it."
            )
        trace.prediction = tree.map_structure(to_numpy, result.prediction)
        return trace
