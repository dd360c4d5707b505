"""A Laplace posterior, which predicts with the model made linear in the inferred weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.bayes.approximations import NormalWeights
from keras_gabor.bayes.forecasts import Forecast, Normal
from keras_gabor.bayes.laplace.kronecker import Factors, design, patches_of, rotate
from keras_gabor.bayes.laplace.taps import ByLayer, Taps, gain_of
from keras_gabor.bayes.network import Network, Outputs, join, on_host
from keras_gabor.network.slots import Kernels, Slot

# Up to this many outputs get a backward pass each. The variance of more is estimated from draws.
MAX_EXACT_OUTPUTS = 32
NUM_PROBES = 16
# In standard deviations at a temperature of 1: short enough to be linear, and long enough for the
# ten bits of TF32 and of 16-bit floats. A step that shrank with the temperature would be rounded.
PROBE_STEP = 0.1
MAX_JACOBIAN_VALUES = 2**24

# Takes a batch of inputs. Returns the outputs, and the variances of each with a first axis for the
# candidate posteriors.
type Moments = Callable[[Any], tuple[Outputs, list[np.ndarray]]]


def slot_with_bias(kernels: Kernels, name: str) -> Slot:
    """A Laplace fit trains nothing, so it takes the bias of a frozen layer too."""
    slot = kernels.slot(name)
    return dataclasses.replace(slot, bias=slot.layer.bias) if slot.is_plain else slot


def _offset(
    slots: list[Slot], layers: Sequence[Factors], random: np.random.RandomState
) -> np.ndarray:
    pairs = zip(slots, layers, strict=True)
    return join(part for slot, factors in pairs for part in factors.offsets(random, slot))


class _AtHeads:
    """The moments of outputs that are linear in their heads, for one product of matrices more.

    It is on the host, since TF32 would leak the inputs into directions that no data has bounded.
    """

    def __init__(self, taps: Taps, candidates: list[list[Factors]], heads: dict[int, int]) -> None:
        self._taps, self._heads, self._layers = taps, heads, candidates[0]
        self._count = len(candidates)
        self._mixers = {
            index: np.stack([self._mixer(index, layers[head]) for layers in candidates])
            for index, head in heads.items()
        }

    def _mixer(self, index: int, factors: Factors) -> np.ndarray:
        """The matrix that maps the squares of rotated inputs to the output's variance."""
        likelihood = self._taps.network.likelihoods[index]
        gains = (gain_of(likelihood) ** 2).astype("float32")
        if not likelihood.family.is_coupled:  # Its outputs' basis is the identity.
            return factors.variances * gains
        unit = np.full((1, likelihood.width), likelihood.width**-0.5, "float32")
        visible = np.maximum(1 - rotate(unit, factors.output_basis) ** 2, 0)
        # No data bounds a shift of all the logits, so its rounding error alone would be large.
        visible[visible < 1e-4] = 0
        total = np.sum(factors.variances * visible, axis=-1, keepdims=True)
        return total * (2 / (likelihood.width - 1)) * gains[0]  # As in `shared_variance`.

    def __call__(self, x: Any) -> tuple[Outputs, list[np.ndarray]]:
        tapped = self._taps.forward(x)
        shapes = [(self._count, *part.shape[:-1]) for part in tapped.outputs.parameters]
        variances = [np.zeros((*shape, 1), "float32") for shape in shapes]
        for index, head in self._heads.items():
            factors, has_bias = self._layers[head], self._taps.slots[head].bias is not None
            patches = self._taps.head_patches(tapped, head, index)
            rotated = rotate(design(patches, factors.prior_root, has_bias), factors.input_basis)
            variances[index] = (rotated**2 @ self._mixers[index]).reshape(*shapes[index], -1)
        return tapped.outputs, variances


class _ByJacobians:
    """The moments of a few outputs, from a backward pass for each. Only they reach the host."""

    def __init__(self, taps: Taps, candidates: list[list[Factors]]) -> None:
        self._taps, self._layers = taps, candidates[0]
        self._input_bases = taps.placed([factors.input_basis for factors in self._layers])
        self._output_bases = taps.placed([factors.output_basis for factors in self._layers])
        by_layer = zip(*candidates, strict=True)
        self._variances = taps.placed([np.stack([f.variances for f in each]) for each in by_layer])
        self._rotated_inputs = taps.compiled(self._rotate_inputs)
        self._variance = taps.compiled(self._sum_layers)

    def _rotate_calls(self, calls: list[Tensor], basis: Tensor, count: int) -> Tensor:
        """Rotate the rows of a layer's calls, and join them as `(examples, positions, width)`."""
        xp = self._taps.xp
        parts = [rotate(xp.reshape(part, (-1, part.shape[-1])), basis, xp) for part in calls]
        return xp.concatenate([xp.reshape(part, (count, -1, part.shape[1])) for part in parts], 1)

    def _rotate_inputs(self, maps: ByLayer, bases: list[Tensor], examples: Tensor) -> list[Tensor]:
        xp, rotated = self._taps.xp, []
        for index, slot in enumerate(self._taps.slots):
            root, has_bias = self._layers[index].prior_root, slot.bias is not None
            rows = [design(patches_of(slot.layer, m, xp), root, has_bias, xp) for m in maps[index]]
            rotated.append(self._rotate_calls(rows, bases[index], examples.shape[0]))
        return rotated

    def _share(
        self, inputs: Tensor, calls: list[Tensor], basis: Tensor, variances: Tensor
    ) -> Tensor:
        """One layer's share of one output's variance, `(candidates, examples)`."""
        xp, gradients = self._taps.xp, self._rotate_calls(calls, basis, inputs.shape[0])
        if inputs.shape[1] == 1:  # The Jacobian is an outer product, and need not be formed.
            return xp.sum((xp.square(inputs[:, 0]) @ variances) * xp.square(gradients[:, 0]), -1)
        step, shares = max(MAX_JACOBIAN_VALUES // math.prod(variances.shape[1:]), 1), []
        for start in range(0, inputs.shape[0], step):
            rows = slice(start, start + step)
            jacobians = xp.swapaxes(inputs[rows], 1, 2) @ gradients[rows]
            shares.append(xp.tensordot(variances, xp.square(jacobians), ((1, 2), (1, 2))))
        return xp.concatenate(shares, axis=1)

    def _sum_layers(self, *by_layer: list[Tensor]) -> Tensor:
        return sum(map(self._share, *by_layer))

    def __call__(self, x: Any) -> tuple[Outputs, list[np.ndarray]]:
        inputs, outputs, maps = self._taps.forward(x)
        rotated = self._rotated_inputs(maps, self._input_bases, self._taps.xp.zeros((inputs.size,)))
        variances = []
        for likelihood in self._taps.network.likelihoods:
            shape, columns = outputs.parameters[likelihood.index].shape, []
            for unit in np.eye(math.prod(shape[1:])):
                directions = [np.zeros_like(part) for part in outputs.parameters]
                directions[likelihood.index] += likelihood.family.centred(unit.reshape(shape[1:]))
                gradients = self._taps.backward(inputs, directions)
                column = self._variance(rotated, gradients, self._output_bases, self._variances)
                columns.append(on_host(column)[:, : inputs.count])
            squares = np.stack(columns, axis=-1).reshape(-1, *shape)
            variances.append(likelihood.family.shared_variance(squares))
        return outputs, variances


class _ByDifferences:
    """The moments of many outputs, from short steps along fixed draws of the weights."""

    def __init__(self, taps: Taps, candidates: list[list[Factors]]) -> None:
        self._network = network = taps.network
        self._step = PROBE_STEP / math.sqrt(candidates[0][0].temperature)
        self._probes = []
        for layers in candidates:
            random = np.random.RandomState(0)
            steps = (self._step * _offset(taps.slots, layers, random) for _ in range(NUM_PROBES))
            points = (network.split(network.flat + step) for step in steps)
            self._probes.append([network.with_inferred(point) for point in points])

    def __call__(self, x: Any) -> tuple[Outputs, list[np.ndarray]]:
        network, inputs = self._network, self._network.padded(x)
        families = [likelihood.family for likelihood in network.likelihoods]
        outputs = network.forward(inputs)
        squares = [np.zeros((len(self._probes), *p.shape), "float32") for p in outputs.parameters]
        for candidate, probes in enumerate(self._probes):
            for weights in probes:
                for index, moved in enumerate(network.forward(inputs, weights).parameters):
                    derivative = (moved - outputs.parameters[index]) / self._step
                    squares[index][candidate] += families[index].centred(derivative) ** 2
        pairs = zip(families, squares, strict=True)
        return outputs, [family.shared_variance(total / NUM_PROBES) for family, total in pairs]


def moments_of(
    taps: Taps, candidates: list[list[Factors]], heads: dict[int, int] | None
) -> Moments:
    """Return the quickest way to the moments. Candidates differ only in their two scalars."""
    if heads is not None:
        return _AtHeads(taps, candidates, heads)
    is_few = taps.network.output_size <= MAX_EXACT_OUTPUTS
    return _ByJacobians(taps, candidates) if is_few else _ByDifferences(taps, candidates)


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
    def _heads(self) -> dict[int, int] | None:
        return None if self.heads is None else {out: head for head, out in enumerate(self.heads)}

    @functools.cached_property
    def _moments(self) -> Moments:
        return moments_of(self.taps, [self.layers], self._heads)

    @property
    @override
    def batch_size(self) -> int:
        return batch_size_of(self.network, self._heads)

    @override
    def _offset(self, random: np.random.RandomState) -> np.ndarray:
        return _offset(self.taps.slots, self.layers, random)

    @override
    def forecasts(self, x: Any) -> tuple[list[Forecast], list[np.ndarray]]:
        (parameters, masks), variances = self._moments(x)
        only = [candidates[0] for candidates in variances]
        return list(map(Normal, self.network.likelihoods, parameters, only)), masks
