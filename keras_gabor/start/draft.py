"""A start in the making, and the steps that work on it."""

import abc
import dataclasses
import enum
from typing import ClassVar

import numpy as np
from keras import Layer, Variable, ops

from keras_gabor.backend import to_numpy
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.likelihoods.objective import Term
from keras_gabor.network.outputs import Output
from keras_gabor.network.slots import Slot
from keras_gabor.network.structure import Structure
from keras_gabor.network.weights import Weights
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import relayout
from keras_gabor.start.sampling import Sample


@dataclasses.dataclass(frozen=True)
class Note:
    """What happened to a layer: it was `"drawn"`, `"fitted"` or `"kept"`, and why."""

    action: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Head:
    """The layer that alone leads to an output, with what that output is trained on.

    Attributes:
        likelihood: None if only the loss itself can read the targets.
        is_regression: Whether the loss measures errors in the targets' units, even after a link.
    """

    output: Output
    term: Term
    likelihood: Likelihood | None
    is_regression: bool

    @property
    def slot(self) -> Slot:
        assert self.output.head is not None
        return self.output.head


class Draft:
    """New values for a model's weights, which each step gets in turn. The model is not changed.

    Args:
        structure: The model, with its layers by name in `structure.layers`.
        random: The source of every random number, so that a start follows its seed.

    Attributes:
        priors: The prior of each `Slot` that is drawn or fitted. A step may change only these,
            and the layers in `fresh`.
        fresh: The trainable layers that hold nothing learned.
        stems: The slots that read the input.
        heads: For each output that has targets, its `slot` and its `output`.
        likelihoods: Those of the heads whose targets are classes, labels or values.
        sample: The data, or None if there is none.
        weights: The new values.
        drawn: The values as they were before any step.
        notes: What happened to each slot or layer.
        errors: For each fitted head of a regression, its loss above that of perfect outputs.

    Example:
        >>> class Halve(kg.steps.Step):
        ...     def apply(self, draft):
        ...         for slot in draft.stems:
        ...             draft.set_kernel(slot, draft.kernel(slot) / 2)
        ...             draft.note(slot, "drawn", "halved")
        >>> plan = kg.Plan.from_preset("gabor").with_steps(Halve())
        >>> kg.initialize(kg.data.paper_cnn((28, 28, 1)), priors=plan).layers["stem"].reason
        'halved'
    """

    def __init__(self, structure: Structure, random: np.random.Generator) -> None:
        self.structure, self.random = structure, random
        self.priors: dict[Slot, Prior] = {}
        self.fresh: set[Layer] = set()
        self.stems: list[Slot] = []
        self.heads: list[Head] = []
        self.sample: Sample | None = None
        self.weights = Weights()
        self.drawn = Weights()
        self.notes: dict[Slot | Layer, Note] = {}
        self.errors: dict[Slot, float] = {}
        self._spectral_norms = structure.of_kind("spectral_normalization")

    @property
    def likelihoods(self) -> list[Likelihood]:
        return [head.likelihood for head in self.heads if head.likelihood is not None]

    def note(self, subject: Slot | Layer, action: str, reason: str) -> None:
        """Say what happened to a slot or a layer, for the report.

        Args:
            subject: The slot or the layer.
            action: `"drawn"`, `"fitted"` or `"kept"`.
            reason: A few words.
        """
        self.notes[subject] = Note(action, reason)

    def value(self, weight: Variable) -> np.ndarray:
        """Read any of the model's weights.

        Args:
            weight: The variable.

        Returns:
            Its value in the draft.
        """
        return to_numpy(self.weights[weight])

    def _spectral_norm(self, weight: Variable) -> Layer | None:
        wrappers = (layer for layer in self._spectral_norms if layer.built)
        return next((layer for layer in wrappers if layer.kernel is weight), None)

    def is_constrained(self, weight: Variable) -> bool:
        """Find whether `constrained` may change a value.

        Args:
            weight: The variable.

        Returns:
            Whether it has a constraint, or is under spectral normalization.
        """
        return weight.constraint is not None or self._spectral_norm(weight) is not None

    def constrained(self, weight: Variable, value: np.ndarray) -> np.ndarray:
        """Apply a weight's constraint, as the first step of training would even at a rate of 0.

        Args:
            weight: The variable.
            value: An array of its shape.

        Returns:
            The value that training would keep.
        """
        value = np.asarray(value, "float32")
        if weight.constraint is not None:
            value = to_numpy(weight.constraint(ops.convert_to_tensor(value.copy())))
        if self._spectral_norm(weight) and value.any():
            value = value / np.linalg.norm(value.reshape(-1, value.shape[-1]), 2)
        return value

    def assign(self, weight: Variable, value: np.ndarray) -> None:
        """Give any of the model's weights a new value, within its constraint.

        Args:
            weight: The variable.
            value: An array of its shape.

        Raises:
            ValueError: If the value is not finite.
        """
        value = np.array(self.constrained(weight, value), order="C")
        if not np.isfinite(value).all():
            raise ValueError(
                f"The new {weight.path} holds NaN or infinity: the model's activations overflow on "
                "this data. Scale the inputs, and check any frozen weights."
            )
        if value.shape != tuple(weight.shape):
            raise ValueError(f"{weight.path} has the shape {weight.shape}. Received: {value.shape}")
        self.weights[weight] = ops.cast(ops.convert_to_tensor(value), weight.dtype)
        if wrapper := self._spectral_norm(weight):
            # Its power iteration starts from the answer, so that it rescales nothing.
            vectors = np.linalg.svd(value.reshape(-1, value.shape[-1]), full_matrices=False)[2]
            self.assign(wrapper.vector_u, vectors[:1])

    def kernel(self, slot: Slot) -> np.ndarray:
        """Read a slot's kernel, whatever its layer's order of axes.

        Args:
            slot: The slot.

        Returns:
            A matrix with a column for each filter.
        """
        kernel = relayout(np, self.value(slot.kernel), slot.layout, slot.shape)
        return kernel.reshape(slot.fan_in, -1)

    def bias(self, slot: Slot) -> np.ndarray:
        """Read what a slot's layer adds to its filters' outputs.

        Args:
            slot: The slot.

        Returns:
            A value for each filter, which is zero if the layer has no bias.
        """
        bias = getattr(slot.layer, "bias", None)
        return np.zeros(slot.shape[-1], "float32") if bias is None else self.value(bias)

    def set_kernel(self, slot: Slot, matrix: np.ndarray) -> None:
        """Give a slot a new kernel.

        Args:
            slot: The slot.
            matrix: In the form that `kernel` returns.
        """
        shape = tuple(slot.kernel.shape)
        self.assign(slot.kernel, relayout(np, matrix.reshape(slot.shape), slot.layout, shape))

    def set_bias(self, slot: Slot, bias: np.ndarray) -> None:
        """Give a slot a new bias, unless it has none or the model's author chose its start.

        Args:
            slot: The slot.
            bias: A value for each filter.
        """
        if slot.has_free_bias:
            self.assign(slot.bias, bias)

    def rescale(
        self, slot: Slot, factor: float, bias_factor: float, shift: np.ndarray | float = 0.0
    ) -> None:
        """Multiply a kernel and its bias, and keep the slot's prior true to them.

        Args:
            slot: The slot.
            factor: On the kernel.
            bias_factor: On the bias.
            shift: It is then added to the bias.
        """
        self.set_kernel(slot, factor * self.kernel(slot))
        if slot.has_free_bias:
            self.set_bias(slot, bias_factor * self.value(slot.bias) + shift)
        prior = self.priors[slot]
        if isinstance(prior, FeatureSpecificPrior):
            bias = prior.bias if slot.bias is None else self.value(slot.bias)
            changes = {"mean": factor * prior.mean, "stddev": factor * prior.stddev, "bias": bias}
            self.priors[slot] = prior.replace(**changes)
        elif hasattr(prior, "scale"):
            self.priors[slot] = prior.replace(scale=factor**2 * np.asarray(prior.scale)[()])


class Stage(enum.IntEnum):
    """When a step runs, so that each sees the layers below its own as they will stay.

    Example:
        >>> [stage.name for stage in kg.steps.Stage]
        ['STEM', 'BODY', 'HIDDEN', 'LAST_HIDDEN', 'STATISTICS', 'HEAD', 'WHOLE']
    """

    STEM = enum.auto()
    BODY = enum.auto()
    HIDDEN = enum.auto()
    LAST_HIDDEN = enum.auto()
    STATISTICS = enum.auto()
    HEAD = enum.auto()
    WHOLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """One part of a start. A subclass is a frozen dataclass, whose fields are its settings.

    Attributes:
        stage: When it runs. By default, that is just after the stem.

    Example:
        >>> class Look(kg.steps.Step):
        ...     stage = kg.steps.Stage.WHOLE
        ...
        ...     def apply(self, draft):
        ...         print([slot.name for slot in draft.priors])
        >>> _ = kg.initialize(kg.data.paper_cnn((28, 28, 1)), priors=kg.Plan(steps=[Look()]))
        ['stem', 'head']
    """

    stage: ClassVar[Stage] = Stage.BODY

    @abc.abstractmethod
    def apply(self, draft: Draft) -> None:
        """Change the draft's values, and note what was done. Do nothing where it does not apply.

        Args:
            draft: The start so far.
        """
