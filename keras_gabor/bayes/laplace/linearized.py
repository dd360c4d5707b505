"""A Laplace posterior, which predicts with the model made linear in the inferred weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import numpy as np

from keras_gabor.bayes.approximations import NormalWeights
from keras_gabor.bayes.forecasts import Forecast, Normal
from keras_gabor.bayes.laplace.kronecker import Factors, patches_of, rotate
from keras_gabor.bayes.laplace.taps import ByLayer, Taps, head_patches
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.bayes.network import Network, join
from keras_gabor.network.slots import Kernels, Slot

# Up to this many outputs get a backward pass each. The variance of more is estimated from draws.
MAX_EXACT_OUTPUTS = 32
NUM_PROBES = 16
PROBE_STEP = 0.1  # In deviations: short enough to be linear, and long enough for 16-bit floats.
MAX_JACOBIAN_VALUES = 2**24

# Takes a batch of inputs. Returns each output's parameters, and its variances with a first axis
# for the candidate posteriors.
type Moments = Callable[[Any], tuple[list[np.ndarray], list[np.ndarray]]]


def slot_with_bias(kernels: Kernels, name: Any) -> Slot:
    """A Laplace fit trains nothing, so it takes the bias of a frozen layer too."""
    slot = kernels.slot(name)
    return dataclasses.replace(slot, bias=slot.layer.bias) if slot.is_plain else slot


def _shared(likelihood: Likelihood, squares: np.ndarray) -> np.ndarray:
    """Turn the variances of centred logits into the mean variance of a difference of two."""
    if likelihood.family != "categorical":
        return squares
    return squares.sum(axis=-1, keepdims=True) * (2 / (likelihood.width - 1))


def _centred(likelihood: Likelihood, values: np.ndarray) -> np.ndarray:
    """Remove what a softmax cannot see."""
    is_softmax = likelihood.family == "categorical"
    return values - values.mean(axis=-1, keepdims=True) if is_softmax else values


def _deviation(slots: list[Slot], layers: Sequence[Factors], random: Any) -> np.ndarray:
    return join(
        part
        for slot, factors in zip(slots, layers, strict=True)
        for part in factors.deviation(random, slot.fan_in, slot.shape[-1], slot.bias is not None)
    )


class _AtHeads:
    """The moments of outputs that are linear in their heads, for one product of matrices more."""

    def __init__(self, taps: Taps, candidates: list[list[Factors]], heads: dict[int, int]) -> None:
        self._taps, self._heads, self._layers = taps, heads, candidates[0]
        self._count = len(candidates)
        self._mixers = {
            index: np.stack([self._mixer(index, layers[place]) for layers in candidates])
            for index, place in heads.items()
        }

    def _mixer(self, index: int, factors: Factors) -> np.ndarray:
        """The matrix that maps the squares of rotated inputs to the output's variance."""
        likelihood = self._taps.network.likelihoods[index]
        assert likelihood.output.tail is not None
        gains = (likelihood.output.tail.gain**2).astype("float32")
        if likelihood.family != "categorical":  # Its outputs' basis is the identity.
            return factors.variances * gains
        unit = np.full((1, likelihood.width), likelihood.width**-0.5, "float32")
        visible = np.maximum(1 - rotate(unit, factors.output_basis) ** 2, 0)
        # No data bounds a shift of all the logits, so its rounding error alone would be large.
        visible[visible < 1e-4] = 0
        return _shared(likelihood, factors.variances * visible) * gains[0]

    def __call__(self, x: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        parameters, inputs = self._taps.forward(x)
        variances = [np.zeros((self._count, *part.shape[:-1], 1), "float32") for part in parameters]
        for index, place in self._heads.items():
            slot = self._taps.slots[place]
            patches = head_patches(slot, inputs[place][0], parameters[index])
            rotated = self._layers[place].rotated_inputs(patches, slot.bias is not None)
            rows = rotated**2 @ self._mixers[index]
            variances[index] = rows.reshape(self._count, *parameters[index].shape[:-1], -1)
        return parameters, variances


class _ByJacobians:
    """The moments of a few outputs, from a backward pass for each."""

    def __init__(self, taps: Taps, candidates: list[list[Factors]]) -> None:
        self._taps, self._layers = taps, candidates[0]
        self._variances = [
            np.stack([factors.variances for factors in layer])
            for layer in zip(*candidates, strict=True)
        ]

    def _passes(self, x: Any, parameters: list[np.ndarray], index: int) -> Iterator[ByLayer]:
        shape, likelihood = parameters[index].shape, self._taps.network.likelihoods[index]
        for unit in np.eye(parameters[index][0].size):
            directions = [np.zeros_like(part) for part in parameters]
            directions[index] += _centred(likelihood, unit.reshape(shape[1:]))
            yield self._taps.backward(x, directions)

    def _rotated_inputs(self, place: int, calls: list[np.ndarray], count: int) -> np.ndarray:
        slot = self._taps.slots[place]
        parts = [patches_of(slot.layer, maps) for maps in calls]
        parts = [self._layers[place].rotated_inputs(part, slot.bias is not None) for part in parts]
        return np.hstack([part.reshape(count, -1, part.shape[1]) for part in parts])

    def _variance(self, place: int, inputs: np.ndarray, calls: list[np.ndarray]) -> np.ndarray:
        """One layer's share of one output's variance, `(candidates, examples)`."""
        basis, variances = self._layers[place].output_basis, self._variances[place]
        parts = [rotate(part.reshape(-1, part.shape[-1]), basis) for part in calls]
        gradients = np.hstack([part.reshape(len(inputs), -1, part.shape[1]) for part in parts])
        if inputs.shape[1] == 1:  # The Jacobian is an outer product, and need not be formed.
            return np.sum((inputs[:, 0] ** 2 @ variances) * gradients[:, 0] ** 2, axis=-1)
        step, shares = max(MAX_JACOBIAN_VALUES // variances[0].size, 1), []
        for start in range(0, len(inputs), step):
            rows = slice(start, start + step)
            jacobians = inputs[rows].swapaxes(1, 2) @ gradients[rows]
            shares.append(np.tensordot(variances, jacobians**2, ((1, 2), (1, 2))))
        return np.hstack(shares)

    def __call__(self, x: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        parameters, inputs = self._taps.forward(x)
        count, places = len(parameters[0]), range(len(inputs))
        rotated = [self._rotated_inputs(place, inputs[place], count) for place in places]
        variances = []
        for index, likelihood in enumerate(self._taps.network.likelihoods):
            columns = [
                sum(self._variance(place, rotated[place], gradients[place]) for place in places)
                for gradients in self._passes(x, parameters, index)
            ]
            squares = np.stack(columns, axis=-1).reshape(-1, *parameters[index].shape)
            variances.append(_shared(likelihood, squares))
        return parameters, variances


class _ByDifferences:
    """The moments of many outputs, from short steps along fixed draws of the weights."""

    def __init__(self, taps: Taps, candidates: list[list[Factors]]) -> None:
        self._network = network = taps.network
        self._probes = []
        for layers in candidates:
            random = np.random.RandomState(0)
            steps = (PROBE_STEP * _deviation(taps.slots, layers, random) for _ in range(NUM_PROBES))
            self._probes.append(
                [network.with_inferred(network.split(network.flat + s)) for s in steps]
            )

    def __call__(self, x: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        network = self._network
        parameters = network.forward(network.tensors, x)
        squares = [np.zeros((len(self._probes), *part.shape), "float32") for part in parameters]
        for candidate, probes in enumerate(self._probes):
            for tensors in probes:
                for index, moved in enumerate(network.forward(tensors, x)):
                    slope = (moved - parameters[index]) / PROBE_STEP
                    squares[index][candidate] += _centred(network.likelihoods[index], slope) ** 2
        pairs = zip(network.likelihoods, squares, strict=True)
        return parameters, [_shared(likelihood, total / NUM_PROBES) for likelihood, total in pairs]


def moments_of(
    taps: Taps, candidates: list[list[Factors]], heads: dict[int, int] | None
) -> Moments:
    """Return the quickest way to the moments. Candidates differ only in their two scalars."""
    if heads is not None:
        return _AtHeads(taps, candidates, heads)
    size = sum(np.prod(likelihood.output.shape) for likelihood in taps.network.likelihoods)
    return (_ByJacobians if size <= MAX_EXACT_OUTPUTS else _ByDifferences)(taps, candidates)


def batch_size_of(network: Network, heads: dict[int, int] | None) -> int:
    """Patches take many times the memory of their maps, so layers but heads get smaller batches."""
    return network.batch_size if heads is not None else max(network.batch_size // 8, 1)


@dataclasses.dataclass(eq=False)
class Laplace(NormalWeights):
    """Layers that are independent, each with its Kronecker factors.

    Attributes:
        heads: For each layer, the output that is linear in it. None unless every layer has one.
    """

    name = "laplace"
    layers: list[Factors]
    heads: list[int] | None

    @functools.cached_property
    def taps(self) -> Taps:
        slots = [slot_with_bias(self.network.structure, factors.layer) for factors in self.layers]
        return Taps(self.network, slots)

    @property
    def _places(self) -> dict[int, int] | None:
        return None if self.heads is None else {i: place for place, i in enumerate(self.heads)}

    @functools.cached_property
    def _moments(self) -> Moments:
        return moments_of(self.taps, [self.layers], self._places)

    @property
    @override
    def batch_size(self) -> int:
        return batch_size_of(self.network, self._places)

    @override
    def _deviation(self, random: np.random.RandomState) -> np.ndarray:
        return _deviation(self.taps.slots, self.layers, random)

    @override
    def forecasts(self, x: Any) -> list[Forecast]:
        parts = zip(self.network.likelihoods, *self._moments(x), strict=True)
        return [Normal(likelihood, mean, variances[0]) for likelihood, mean, variances in parts]
