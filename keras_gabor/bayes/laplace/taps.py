"""Reading the inputs of some layers, and the gradients at their responses."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy
from keras import ops, tree

from keras_gabor.backend import Tensor, compiled, dtype_of, pullback
from keras_gabor.bayes.network import Network, Outputs, Padded, on_host
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.network.hooks import channels_last
from keras_gabor.network.patches import Patches
from keras_gabor.network.slots import Slot
from keras_gabor.network.weights import Weights

# For each layer, a tensor for each of its calls, with channels last. It is of the kind of `xp`.
type ByLayer = list[list[Tensor]]

TOLERANCE = 0.05  # As a share of the outputs' range. Loose enough for bfloat16.
MAX_LOGIT = 10.0  # A larger one cannot be read back from a probability in 32 bits.


def is_on_accelerator(tensor: Tensor) -> bool:
    return "cpu" not in str(tensor.device).lower()


class Tapped(NamedTuple):
    """What a network did with one batch. `maps` holds the layers' inputs."""

    inputs: Padded
    outputs: Outputs
    maps: ByLayer


class Taps:
    """Runs a network while it watches some Dense and convolution layers.

    Attributes:
        xp: What computes with the layers' tensors. On an accelerator it is `keras.ops`, so that
            they stay there. On a CPU it is NumPy, which is as fast and needs no compiling.
    """

    def __init__(self, network: Network, slots: Sequence[Slot]) -> None:
        self.network, self.slots = network, list(slots)
        self._layers = [slot.layer for slot in slots]
        self.xp = ops if is_on_accelerator(network.weights[slots[0].kernel]) else np
        self._forward = network.compiled(self._watch)
        self._backward = network.compiled(self._differentiate)

    def compiled[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        return function if self.xp is np else compiled(function, self.network.jit_compile)

    def placed[Arrays](self, arrays: Arrays) -> Arrays:
        """Make arrays or tensors fit for `xp`."""
        return tree.map_structure(on_host if self.xp is np else ops.convert_to_tensor, arrays)

    def forward(self, x: Any) -> Tapped:
        inputs = self.network.padded(x)
        outputs, maps = self._forward(self.network.weights, inputs.x)
        return Tapped(inputs, Outputs(*map(inputs.to_host, outputs)), self.placed(maps))

    def backward(self, inputs: Padded, directions: list[np.ndarray]) -> ByLayer:
        """Return the gradients of `sum(parameters * directions)`. Those of padding are zero."""
        rows = np.hstack([part.reshape(inputs.count, -1) for part in directions], dtype="float32")
        rows = np.pad(rows, [(0, inputs.size - inputs.count), (0, 0)])
        gradients = self._backward(self.network.weights, inputs.x, ops.convert_to_tensor(rows))
        return self.placed(gradients)

    def _watch(self, weights: Weights, x: Tensor) -> tuple[Outputs, ByLayer]:
        outputs, result = self.network.run(weights, x, watch=self._layers)
        return outputs, [
            [ops.cast(channels_last(layer, call.inputs), "float32") for call in result.calls[layer]]
            for layer in self._layers
        ]

    def _differentiate(self, weights: Weights, x: Tensor, directions: Tensor) -> ByLayer:
        """The gradient at a response is that of a shift which is added to it."""
        calls = self.network.run(weights, x, watch=self._layers)[1].calls
        owners = [layer for layer in self._layers for _ in calls[layer]]
        responses = [call.response for layer in self._layers for call in calls[layer]]

        def by_layer(tensors: list[Tensor]) -> dict[keras.Layer, list[Tensor]]:
            pairs = list(zip(owners, tensors, strict=True))
            return {layer: [t for owner, t in pairs if owner is layer] for layer in self._layers}

        def shifted_outputs(shifts: list[Tensor]) -> Tensor:
            remaining = by_layer(shifts)

            def shift(layer: keras.Layer, response: Tensor) -> Tensor:
                if layer not in remaining:  # A head, which is watched for its logits.
                    return response
                return response + ops.cast(remaining[layer].pop(0), dtype_of(response))

            outputs, _ = self.network.run(weights, x, watch=self._layers, edit=shift)
            rows = [ops.reshape(part, (directions.shape[0], -1)) for part in outputs.parameters]
            return ops.cast(ops.concatenate(rows, axis=1), "float32")

        zeros = [ops.zeros_like(response, "float32") for response in responses]
        _, backward = pullback(shifted_outputs, zeros)
        gradients = by_layer(backward(directions))
        return [[channels_last(layer, part) for part in gradients[layer]] for layer in self._layers]

    def head_patches(self, tapped: Tapped, layer_index: int, output_index: int) -> np.ndarray:
        """Return what a head multiplies by its kernel, with a row for each row of its output."""
        (maps,) = tapped.inputs.to_host(tapped.maps[layer_index])
        if maps.ndim == 2:
            return maps
        patches = Patches(self._layers[layer_index], maps)
        is_pooled = math.prod(tapped.outputs.parameters[output_index].shape[:-1]) == len(maps)
        return patches.pooled() if is_pooled else patches.take(np.arange(len(patches)))

    def linear_heads(self, x: Any) -> dict[int, int]:
        """Map an output's index to its head's among the layers, if it is linear in that head.

        A gain, an offset and average pooling may stand between them. The batch shows if they do.
        """
        tapped = self.forward(x)
        found: dict[int, int] = {}
        for likelihood in self.network.likelihoods:
            head = likelihood.output.head
            if head is None or head.layer not in self._layers:
                continue
            index = self._layers.index(head.layer)
            is_its_own = len(tapped.maps[index]) == 1 and index not in found.values()
            if is_its_own and self._is_linear(tapped, index, likelihood):
                found[likelihood.index] = index
        return found

    def _is_linear(self, tapped: Tapped, layer_index: int, likelihood: Likelihood) -> bool:
        slot, tail = self.slots[layer_index], likelihood.output.tail
        if tail is None or tail.link == "other" or likelihood.output.norms:
            return False
        kernel = self.network.value_of(slot.kernel).reshape(slot.fan_in, -1)
        bias = 0 if slot.bias is None else self.network.value_of(slot.bias)
        patches = self.head_patches(tapped, layer_index, likelihood.index)
        linear = tail.gain * (patches @ kernel + bias) + tail.offset
        parameters = tapped.outputs.parameters[likelihood.index]
        if linear.size != parameters.size:
            return False
        found = _comparable(likelihood, parameters.reshape(linear.shape))
        error = np.abs(found - _comparable(likelihood, linear)).max()
        return bool(error <= TOLERANCE * np.ptp(found))


def gain_of(likelihood: Likelihood) -> np.ndarray:
    """The factor between each channel of a linear head and the output's logits or means."""
    assert likelihood.output.tail is not None
    return likelihood.output.tail.gain


def _comparable(likelihood: Likelihood, parameters: np.ndarray) -> np.ndarray:
    if likelihood.is_regression:
        return parameters
    if likelihood.family.is_coupled:
        parameters = scipy.special.log_softmax(parameters, axis=-1)
    return np.clip(parameters, -MAX_LOGIT, MAX_LOGIT)
