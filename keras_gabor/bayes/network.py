"""A model as it was at one moment, which runs with other values in place of its weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, as_tensors, tensor_of, to_numpy, widen
from keras_gabor.bayes.likelihoods import read_rows, with_noise
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.network.forward import Pass
from keras_gabor.network.hooks import Hook, call_altered
from keras_gabor.network.slots import Slot
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights, compiled_for

# A small network runs faster on larger batches, while they hold no more activations than this.
CACHED_ACTIVATIONS = 2**22
MAX_BATCH_SIZE = 1024
MAX_PADDING = 4  # Up to this many times the work is cheaper than compiling for a new size.
RESOLUTION = 1e-6  # Of 32-bit targets, as a share of their size. No noise is taken to be smaller.


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)  # TFP's names must be identifiers.


def named_variables(slots: Iterable[Slot]) -> dict[str, keras.Variable]:
    """Return each kernel and then its bias, as `"<layer>_kernel"` and `"<layer>_bias"`."""
    variables = {}
    for slot in slots:
        name = identifier(slot.name)
        if f"{name}_kernel" in variables:
            raise ValueError(f"Two layers' names both become {name!r}. Rename one of them.")
        variables[f"{name}_kernel"] = slot.kernel
        if slot.bias is not None:
            variables[f"{name}_bias"] = slot.bias
    return variables


def join(values: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(value) for value in values]).astype("float32")


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else to_numpy(tensor)


def _as_it_is_now(layer: keras.layers.Normalization) -> Hook:
    """The layer reads a cache that `adapt` replaces, and not its weights."""
    # Copied, since on PyTorch the cache is a view of weights that are assigned in place.
    cache = {name: ops.copy(getattr(layer, name)) for name in ("mean", "variance")}
    return lambda layer, call, inputs, **kwargs: call_altered(layer, cache, inputs)


class Outputs(NamedTuple):
    """For each output, its logits or means with channels last, and 1 at each unmasked position."""

    parameters: list[Tensor]
    masks: list[Tensor]

    def rows(self, likelihood: Likelihood, batch: Batch) -> tuple[np.ndarray, ...]:
        """Return one output's parameters, targets and weights, with a row for each position."""
        targets, weights = read_rows(likelihood, batch, self.masks[likelihood.index])
        return self.parameters[likelihood.index].reshape(targets.shape), targets, weights


@dataclasses.dataclass(frozen=True)
class Padded:
    """A batch of `count` inputs on the device, repeated up to `size`."""

    x: Tensor
    count: int
    size: int

    def to_host(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        # A layer inside `TimeDistributed` has several rows for each example, hence the ratio.
        return [on_host(part)[: part.shape[0] * self.count // self.size] for part in tensors]


class Network:
    """A model with the likelihood of each output. Later training of the model does not alter it.

    Attributes:
        variables: The inferred weights, by name.
        weights: The value of every weight.
        jit_compile: Whether `fit` would use XLA.
    """

    def __init__(
        self,
        structure: Structure,
        likelihoods: list[Likelihood],
        variables: dict[str, keras.Variable],
    ) -> None:
        self.structure, self.likelihoods, self.variables = structure, likelihoods, variables
        self.model = structure.model
        self.weights = Weights((w, ops.stop_gradient(tensor_of(w))) for w in self.model.weights)
        self.sizes = [math.prod(variable.shape) for variable in variables.values()]
        self.jit_compile = bool(getattr(self.model, "jit_compile", False))
        roomy = min(CACHED_ACTIVATIONS // max(structure.activation_size, 1), MAX_BATCH_SIZE)
        self.batch_size = 2 ** int(math.log2(max(structure.batch_size, roomy)))
        self._padded_sizes = {self.batch_size}
        self._caches = [
            (layer, _as_it_is_now(layer))
            for layer in structure.layers.values()
            if isinstance(layer, keras.layers.Normalization) and layer.built
        ]
        self._forward = self.compiled(lambda weights, x: self.run(weights, x)[0])

    @property
    def observed(self) -> list[Likelihood]:
        """The likelihoods of the outputs that have targets and a loss."""
        return [likelihood for likelihood in self.likelihoods if likelihood.loss_weight]

    @property
    def output_size(self) -> int:
        return sum(math.prod(output.shape) for output in self.structure.outputs)

    def value_of(self, variable: keras.Variable) -> np.ndarray:
        return to_numpy(self.weights[variable]).astype("float32")

    @functools.cached_property
    def flat(self) -> np.ndarray:
        """The inferred weights, as one vector."""
        return join(map(self.value_of, self.variables.values()))

    def assign(self, flat: np.ndarray) -> None:
        """Change the inferred weights here, and not in the model."""
        self.flat = flat.astype("float32")
        self.weights = self.with_inferred(self.split(self.flat))

    def split(self, flat: Tensor, xp: ModuleType = np) -> list[Tensor]:
        """Split the last axis into the inferred weights' own shapes. `xp` is NumPy or `ops`."""
        parts = xp.split(flat, np.cumsum(self.sizes)[:-1].tolist(), axis=-1)
        pairs = zip(parts, self.variables.values(), strict=True)
        return [xp.reshape(part, (*flat.shape[:-1], *variable.shape)) for part, variable in pairs]

    def with_inferred(self, values: Sequence[Tensor]) -> Weights:
        """Return every weight, with these values for the inferred ones."""
        pairs = zip(self.variables.values(), values, strict=True)
        tensors = [ops.cast(ops.convert_to_tensor(value), w.dtype) for w, value in pairs]
        return self.weights.updated(self.variables.values(), tensors)

    def run(self, weights: Weights, x: Tensor, **options: Any) -> tuple[Outputs, Pass]:
        """Run the model on tensors. The options are those of `forward`."""
        parameters, result = self.structure.logits(x, weights, hooks=self._caches, **options)
        masks = result.masks
        for likelihood, values in zip(self.likelihoods, result.outputs, strict=True):
            output, index = likelihood.output, likelihood.index
            if likelihood.is_regression:  # Its mean is the output itself, whatever its link.
                parameters[index] = output.arranged(widen(values))
            # Keras takes the last axis for the channels, so it masks no other kind of output.
            if output.is_channels_first or len(values.shape) <= len(output.shape):
                masks[index] = ops.ones_like(parameters[index][..., 0])
        return Outputs(parameters, masks), result

    def compiled[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Compile a function whose first argument is a value for every weight."""
        return compiled_for([variable for variable, _ in self.weights], function, self.jit_compile)

    def padded(self, x: Any) -> Padded:
        """Each batch size needs a compilation of its own, so batches are padded to a few sizes."""
        size = count = len(Batch(x))
        if keras.backend.backend() != "torch":  # It compiles nothing.
            known = [size for size in self._padded_sizes if count <= size <= MAX_PADDING * count]
            size = min(known, default=2 ** math.ceil(math.log2(count)))
            self._padded_sizes.add(size)
        if size > count:
            x = tree.map_structure(lambda array: np.resize(array, (size, *array.shape[1:])), x)
        return Padded(as_tensors(x), count, size)

    def forward(self, inputs: Padded, weights: Weights | None = None) -> Outputs:
        """`run`, compiled, with its results on the host."""
        outputs = self._forward(weights or self.weights, inputs.x)
        return Outputs(*map(inputs.to_host, outputs))

    def residual_stddevs(self, batches: Iterable[Batch]) -> dict[int, np.ndarray]:
        """Return each channel's root mean squared residual, for the outputs of unknown noise."""
        learners = [each for each in self.observed if each.is_regression and each.stddev is None]
        if not learners:
            return {}
        errors = {each.index: np.zeros(each.width) for each in learners}
        squares = {each.index: np.zeros(each.width) for each in learners}
        counts = dict.fromkeys(errors, 0.0)
        for batch in batches:
            outputs = self.forward(self.padded(batch.x))
            for likelihood in learners:
                means, targets, weights = outputs.rows(likelihood, batch)
                targets = targets.astype("float64")
                errors[likelihood.index] += weights @ (targets - means) ** 2
                squares[likelihood.index] += weights @ targets**2
                counts[likelihood.index] += weights.sum(dtype="float64")
        stddevs = {}
        for index, count in counts.items():
            variance = np.maximum(errors[index], RESOLUTION**2 * squares[index]) / (count or 1)
            stddevs[index] = np.where(variance, np.sqrt(variance), RESOLUTION)
        return stddevs

    def set_noise(self, stddevs: Mapping[int, np.ndarray]) -> None:
        for index, stddev in stddevs.items():
            self.likelihoods[index] = with_noise(self.likelihoods[index], stddev)
