"""Running a model with other values in place of its weights."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, compiled, to_numpy, widen
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.inputs.batches import Batch, as_tensors
from keras_gabor.network.hooks import Hooks, run
from keras_gabor.network.structure import Structure

# A small network runs faster on larger batches, while they hold no more activations than this.
CACHED_ACTIVATIONS = 2**22
MAX_BATCH_SIZE = 1024
MAX_PADDING = 4  # Up to this many times the work is cheaper than compiling for a new size.


def _as_it_is_now(layer: Any) -> Callable[..., Tensor]:
    """A hook for `Normalization`, which reads a cache that `adapt` replaces, not its weights."""
    twin = object.__new__(type(layer))
    # Copied, since on PyTorch the cache is a view of weights that are assigned in place.
    cache = {name: ops.copy(getattr(layer, name)) for name in ("mean", "variance")}
    vars(twin).update(vars(layer), **cache)
    return lambda layer, call, inputs, **kwargs: type(layer).call(twin, inputs)


class Network:
    """A model as it was at one moment, with the likelihood of each output.

    Attributes:
        variables: The inferred weights, by name.
        values: The value of every weight. Later training of the model does not alter them.
    """

    def __init__(
        self, structure: Structure, likelihoods: list[Likelihood], variables: dict[str, Any]
    ) -> None:
        self.structure, self.likelihoods, self.variables = structure, likelihoods, variables
        self.model = structure.model
        self._weights = list(self.model.weights)
        self._places = {id(weight): place for place, weight in enumerate(self._weights)}
        self.values = [np.array(ops.convert_to_numpy(weight)) for weight in self._weights]
        self.tensors = [ops.convert_to_tensor(value) for value in self.values]
        self.sizes = [math.prod(variable.shape) for variable in variables.values()]
        layers = structure.layers.values()
        caching = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
        self._caches = [(layer, _as_it_is_now(layer)) for layer in caching if layer.built]

    @property
    def batch_size(self) -> int:
        roomy = min(CACHED_ACTIVATIONS // max(self.structure.activation_size, 1), MAX_BATCH_SIZE)
        return 2 ** int(math.log2(max(self.structure.batch_size, roomy)))

    @property
    def places(self) -> list[int]:
        """Where each inferred weight stands among the model's."""
        return [self._places[id(variable)] for variable in self.variables.values()]

    def value_of(self, variable: Any) -> np.ndarray:
        return self.values[self._places[id(variable)]].astype("float32")

    def assign(self, variable: Any, value: np.ndarray) -> None:
        """Change a weight here, and not in the model."""
        place = self._places[id(variable)]
        self.values[place] = np.array(value, self.values[place].dtype)
        self.tensors[place] = ops.convert_to_tensor(self.values[place])

    @property
    def flat(self) -> np.ndarray:
        """The inferred weights, as one vector."""
        return join(map(self.value_of, self.variables.values()))

    def split(self, flat: Tensor, xp: Any = np) -> list[Tensor]:
        """Split the last axis into the inferred weights' own shapes. `xp` is NumPy or `ops`."""
        parts = xp.split(flat, np.cumsum(self.sizes)[:-1].tolist(), axis=-1)
        pairs = zip(parts, self.variables.values(), strict=True)
        return [xp.reshape(part, (*flat.shape[:-1], *variable.shape)) for part, variable in pairs]

    def with_inferred(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Return a tensor for every weight, with these values for the inferred ones."""
        tensors = list(self.tensors)
        for place, value in zip(self.places, values, strict=True):
            tensors[place] = ops.cast(ops.convert_to_tensor(value), self._weights[place].dtype)
        return tensors

    def parameters(
        self,
        tensors: Sequence[Tensor],
        x: Any,
        hooks: Hooks = (),
        seeds: Sequence[tuple[Any, Tensor]] = (),
    ) -> list[Tensor]:
        """Return each output's logits or means, with channels last.

        Args:
            tensors: A value for every weight.
            seeds: States for the layers' seed generators. Given any, dropout and the like act.
        """
        outputs = []

        def call_model(head_hooks: Hooks) -> Any:
            every_hook = [*self._caches, *hooks, *head_hooks]
            outputs.extend(tree.flatten(run(self.model, x, every_hook, noise=bool(seeds))))
            return outputs

        with keras.StatelessScope([*zip(self._weights, tensors, strict=True), *seeds]):
            parameters = self.structure.all_logits(call_model)
        for index, likelihood in enumerate(self.likelihoods):
            # A regression's mean is the output itself, whatever link leads to it.
            if likelihood.is_regression and likelihood.output.link != "linear":
                mean = widen(outputs[index])
                mean = ops.moveaxis(mean, 1, -1) if likelihood.output.is_channels_first else mean
                parameters[index] = ops.reshape(mean, ops.shape(parameters[index]))
        return parameters

    @functools.cached_property
    def forward(self) -> "Compiled":
        """`parameters`, compiled. Call it with the tensors and a batch of inputs."""
        return Compiled(self.parameters, self.batch_size)


def join(values: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(value) for value in values]).astype("float32")


class Compiled:
    """A function of the weights' tensors and a batch, which takes and returns NumPy batches.

    Each batch size needs a compilation of its own, so batches are padded to a few sizes.
    """

    def __init__(self, function: Callable[..., Any], usual_size: int) -> None:
        self._function = compiled(function)
        self._sizes = {usual_size}

    def _padded_size(self, count: int) -> int:
        if keras.backend.backend() == "torch":  # It compiles nothing.
            return count
        known = [size for size in self._sizes if count <= size <= MAX_PADDING * count]
        size = min(known, default=2 ** math.ceil(math.log2(count)))
        self._sizes.add(size)
        return size

    def __call__(self, tensors: Sequence[Tensor], *arrays: Any) -> Any:
        count = len(Batch(arrays))
        size = self._padded_size(count)

        # A layer inside `TimeDistributed` has several rows for each example, hence the ratios.
        def pad(array: np.ndarray) -> np.ndarray:
            return np.resize(array, (len(array) * size // count, *array.shape[1:]))

        def trim(tensor: Tensor) -> np.ndarray:
            return to_numpy(tensor)[: tensor.shape[0] * count // size]

        padded = arrays if size == count else tree.map_structure(pad, arrays)
        return tree.map_structure(trim, self._function(list(tensors), *as_tensors(padded)))
