"""Reading the inputs of some layers, and the gradients at their outputs."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import scipy
from keras import ops

from keras_gabor.backend import Tensor, dtype_of, widen
from keras_gabor.bayes.laplace.kronecker import patches_of
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.bayes.network import Compiled, Network
from keras_gabor.network.hooks import channels_last, linear_call
from keras_gabor.network.slots import Slot

# For each layer, an array for each of its calls, with channels last.
type ByLayer = list[list[np.ndarray]]

TOLERANCE = 0.05  # As a share of the outputs' range. Loose enough for bfloat16.
MAX_LOGIT = 10.0  # A larger one cannot be read back from a probability in 32 bits.


def _gradients(function: Callable[[Any], Tensor], points: list[Tensor]) -> list[Tensor]:
    """Differentiate a scalar function of a list of tensors, which Keras leaves to its back end."""
    name = keras.backend.backend()
    module = importlib.import_module(name)
    if name == "jax":
        return module.grad(function)(points)
    if name == "torch":
        with module.enable_grad():
            points = [point.requires_grad_() for point in points]
            return module.autograd.grad(function(points), points, materialize_grads=True)
    with module.GradientTape() as tape:
        tape.watch(points)
        value = function(points)
    return tape.gradient(value, points, unconnected_gradients="zero")


class Taps:
    """Runs a network while it watches some Dense and convolution layers."""

    def __init__(self, network: Network, slots: Sequence[Slot]) -> None:
        self.network, self.slots = network, list(slots)
        self._forward = Compiled(self._watch, network.batch_size)
        self._backward = Compiled(self._differentiate, network.batch_size)

    def forward(self, x: Any) -> tuple[list[np.ndarray], ByLayer]:
        """Return each output's parameters, and the layers' inputs."""
        parameters, inputs = self._forward(self.network.tensors, x)
        return parameters, inputs

    def backward(self, x: Any, directions: list[np.ndarray]) -> ByLayer:
        """Return the gradients of `sum(parameters * directions)`, before the activations."""
        return self._backward(self.network.tensors, x, directions)

    def _run(self, tensors: Any, x: Any, visit: Callable[[int, Tensor, Tensor], Tensor]) -> Any:
        """`visit` takes a layer's place, its input and its output, and returns the output."""
        places = {id(slot.layer): place for place, slot in enumerate(self.slots)}

        def hook(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
            output = linear_call(layer, call, inputs, **kwargs)
            return layer.activation(visit(places[id(layer)], inputs, output))

        return self.network.parameters(tensors, x, [(slot.layer, hook) for slot in self.slots])

    def _watch(self, tensors: Any, x: Any) -> Any:
        found: list[list[Tensor]] = [[] for _ in self.slots]

        def keep(place: int, inputs: Tensor, output: Tensor) -> Tensor:
            found[place].append(widen(channels_last(self.slots[place].layer, inputs)))
            return output

        return [self._run(tensors, x, keep), found]

    def _differentiate(self, tensors: Any, x: Any, directions: list[Tensor]) -> Any:
        places, zeros = [], []

        def note_shape(place: int, inputs: Tensor, output: Tensor) -> Tensor:
            places.append(place)
            zeros.append(ops.zeros(output.shape, "float32"))
            return output

        def projection(shifts: list[Tensor]) -> Tensor:
            remaining = iter(shifts)

            def shift(place: int, inputs: Tensor, output: Tensor) -> Tensor:
                return output + ops.cast(next(remaining), dtype_of(output))

            pairs = zip(self._run(tensors, x, shift), directions, strict=True)
            return sum(ops.sum(ops.cast(part, "float32") * direction) for part, direction in pairs)

        self._run(tensors, x, note_shape)
        found: list[list[Tensor]] = [[] for _ in self.slots]
        for place, gradient in zip(places, _gradients(projection, zeros), strict=True):
            found[place].append(channels_last(self.slots[place].layer, gradient))
        return found


def head_patches(slot: Slot, maps: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Return a head's patches, pooled if the output has one row for each example."""
    is_pooled = maps.ndim > 2 and parameters.size == len(maps) * parameters.shape[-1]
    return patches_of(slot.layer, maps, pooled=is_pooled)


def _comparable(likelihood: Likelihood, parameters: np.ndarray) -> np.ndarray:
    if likelihood.is_regression:
        return parameters
    if likelihood.family == "categorical":
        parameters = scipy.special.log_softmax(parameters, axis=-1)
    return np.clip(parameters, -MAX_LOGIT, MAX_LOGIT)


def _is_linear(
    network: Network, likelihood: Likelihood, slot: Slot, maps: np.ndarray, parameters: np.ndarray
) -> bool:
    tail = likelihood.output.tail
    assert tail is not None
    if tail.link == "other" or likelihood.output.norms:
        return False
    kernel = network.value_of(slot.kernel).reshape(slot.fan_in, -1)
    bias = 0 if slot.bias is None else network.value_of(slot.bias)
    linear = tail.gain * (head_patches(slot, maps, parameters) @ kernel + bias) + tail.offset
    if linear.size != parameters.size:
        return False
    found, expected = (
        _comparable(likelihood, p) for p in (parameters.reshape(linear.shape), linear)
    )
    return bool(np.abs(found - expected).max() <= TOLERANCE * np.ptp(found))


def linear_heads(taps: Taps, x: Any) -> dict[int, int]:
    """Map an output's index to its head's place, if the one is linear in the other.

    A gain, an offset and average pooling may stand between them. A batch `x` shows whether they do.
    """
    parameters, inputs = taps.forward(x)
    places = {slot.name: place for place, slot in enumerate(taps.slots)}
    found: dict[int, int] = {}
    for index, likelihood in enumerate(taps.network.likelihoods):
        place = places.get(getattr(likelihood.output.head, "name", ""))
        if place is None or len(inputs[place]) != 1 or place in found.values():
            continue
        slot, (maps,) = taps.slots[place], inputs[place]
        if _is_linear(taps.network, likelihood, slot, maps, parameters[index]):
            found[index] = place
    return found
