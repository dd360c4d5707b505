"""A start in the making, and the steps that work on it."""

import abc
import dataclasses
import enum
from typing import Any, ClassVar

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, tensor_of, to_numpy
from keras_gabor.likelihoods.tasks import Task
from keras_gabor.network.slots import Kernels, Slot
from keras_gabor.network.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import relayout
from keras_gabor.start.sampling import Sample


@dataclasses.dataclass(frozen=True)
class Note:
    """What happened to a layer: it was `"drawn"`, `"fitted"` or `"kept"`, and why."""

    action: str
    reason: str


class Draft:
    """New values for a model's weights. The model itself is never changed.

    Attributes:
        kernels: The model. It is a `Structure` whenever there are steps to apply.
        priors: The prior of each kernel that is drawn or fitted. A step may change only these,
            and the layers in `fresh`.
        fresh: The `id` of each trainable layer that holds nothing learned.
        fixed_biases: The slots whose bias is the author's choice.
        tasks: Those of the outputs whose heads are to be fitted.
        sample: The data, if any was given.
    """

    def __init__(self, kernels: Kernels, random: np.random.Generator) -> None:
        self.kernels, self.random = kernels, random
        self.priors: dict[Slot, Prior] = {}
        self.fresh: set[int] = set()
        self.fixed_biases: set[Slot] = set()
        self.stems: list[Slot] = []
        self.tasks: list[Task] = []
        self.sample: Sample | None = None
        self.notes: dict[str, Note] = {}
        self.values: dict[int, Tensor] = {}
        self.unfitted: dict[int, Tensor] = {}  # The values as they were before any step.
        self.ours: set[int] = set()  # The values that are not from the layers' own initializers.
        self._names = {id(layer): name for name, layer in kernels.layers.items()}
        wrappers = kernels.of_kind("spectral_normalization")
        self._spectral_norms = {id(layer.kernel): layer for layer in wrappers if layer.built}

    @property
    def structure(self) -> Structure:
        assert isinstance(self.kernels, Structure)
        return self.kernels

    def note(self, subject: Any, action: str, reason: str) -> None:
        """Say what happened to a slot or a layer, for the report."""
        self.notes[self.name_of(subject)] = Note(action, reason)

    def name_of(self, subject: Any) -> str:
        return self._names.get(id(subject), subject.name)

    def tensor(self, variable: Any) -> Tensor:
        return self.values[id(variable)] if id(variable) in self.values else tensor_of(variable)

    def value(self, variable: Any) -> np.ndarray:
        return to_numpy(self.tensor(variable))

    def constrained(self, weight: Any, value: Any) -> np.ndarray:
        """Return what the first step of training would make of a value, even at a rate of 0."""
        value = np.asarray(value, "float32")
        if weight.constraint is not None:
            value = to_numpy(weight.constraint(ops.convert_to_tensor(value.copy())))
        if id(weight) in self._spectral_norms and value.any():
            value = value / np.linalg.norm(value.reshape(-1, value.shape[-1]), 2)
        return value

    def is_constrained(self, weight: Any) -> bool:
        return weight.constraint is not None or id(weight) in self._spectral_norms

    def assign(self, weight: Any, value: Any, *, is_ours: bool = True) -> None:
        value = np.array(self.constrained(weight, value), order="C")
        if not np.isfinite(value).all():
            raise ValueError(
                f"The new {weight.path} holds NaN or infinity: the model's activations overflow on "
                "this data. Scale the inputs, and check any frozen weights."
            )
        self.values[id(weight)] = ops.cast(ops.convert_to_tensor(value), weight.dtype)
        (self.ours.add if is_ours else self.ours.discard)(id(weight))
        if wrapper := self._spectral_norms.get(id(weight)):
            # Its power iteration starts from the answer, so that it rescales nothing.
            vectors = np.linalg.svd(value.reshape(-1, value.shape[-1]), full_matrices=False)[2]
            self.assign(wrapper.vector_u, vectors[:1])

    def kernel(self, slot: Slot) -> np.ndarray:
        """The slot's kernel as a matrix, with a column for each filter."""
        kernel = relayout(np, self.value(slot.kernel), slot.layout, slot.shape)
        return kernel.reshape(slot.fan_in, -1)

    def set_kernel(self, slot: Slot, matrix: np.ndarray) -> None:
        shape = tuple(slot.kernel.shape)
        self.assign(slot.kernel, relayout(np, matrix.reshape(slot.shape), slot.layout, shape))

    def has_free_bias(self, slot: Slot) -> bool:
        return slot.bias is not None and slot not in self.fixed_biases

    def set_bias(self, slot: Slot, bias: np.ndarray) -> None:
        if self.has_free_bias(slot):
            self.assign(slot.bias, bias)

    def rescale(self, slot: Slot, factor: float, bias_factor: float, shift: Any = 0.0) -> None:
        """Multiply a kernel and its bias, and keep the slot's prior true to them."""
        self.set_kernel(slot, factor * self.kernel(slot))
        if self.has_free_bias(slot):
            self.set_bias(slot, bias_factor * self.value(slot.bias) + shift)
        prior: Any = self.priors[slot]
        if isinstance(prior, FeatureSpecificPrior):
            bias = prior.bias if slot.bias is None else self.value(slot.bias)
            changes = {"mean": factor * prior.mean, "stddev": factor * prior.stddev, "bias": bias}
            self.priors[slot] = prior.replace(**changes)
        elif hasattr(prior, "scale"):
            self.priors[slot] = prior.replace(scale=factor**2 * np.asarray(prior.scale)[()])


class Stage(enum.IntEnum):
    """Steps run in this order, so that each sees the layers below its own as they will stay."""

    STEM = enum.auto()
    BODY = enum.auto()
    HIDDEN = enum.auto()
    LAST_HIDDEN = enum.auto()
    STATISTICS = enum.auto()
    HEAD = enum.auto()
    WHOLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """One part of a start. A subclass is a frozen dataclass, whose fields are its settings."""

    stage: ClassVar[Stage] = Stage.BODY

    @abc.abstractmethod
    def apply(self, draft: Draft) -> None:
        """Change the draft's values, and note what was done. Do nothing where it does not apply."""
