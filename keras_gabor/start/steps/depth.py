"""Keeping a deep network with batch norm from starting as a chaotic function of its input."""

import dataclasses
from typing import Any, override

import numpy as np
from keras import Layer, ops

from keras_gabor.backend import Shape, Tensor, as_tensors, eager, is_float, to_numpy
from keras_gabor.checks import check_number
from keras_gabor.network.flow import MAX_BATCH_ACTIVATIONS
from keras_gabor.network.forward import Pass, forward
from keras_gabor.network.initializers import has_default_start
from keras_gabor.start.draft import Draft, Note, Step

RELU_GAIN = 1.21  # How much batch norm and a ReLU amplify a small change: √(π / (π − 1)).
NUDGE = 0.03  # Above the rounding of 16-bit floats, and small enough to grow thirtyfold.
MIN_EXAMPLES, MAX_EXAMPLES = 2, 16  # Large images have many positions, so two are enough.
DIVIDING_SLOPE = 0.5  # A rectifier is flatter than this below zero, and steeper above.
MAX_MISFIT = 0.05  # Of the variance. Two straight lines fit SiLU and GELU closer than this.
NUM_COMPARED = 2048  # Values, which give a slope to within a few hundredths.
SHIFTED = Note("drawn", "a higher beta, since the network was chaotic")


@dataclasses.dataclass(frozen=True)
class ShiftBatchNorm(Step):
    """Raises the beta of each batch norm before a rectifier, if the network starts chaotic.

    Each such pair amplifies the differences between inputs. After thirty, like inputs have unlike
    features, and gradients are mostly noise. A higher beta makes each pair nearly linear.

    Args:
        beta: The new beta. The last such layer keeps its own, since it feeds the head.
        max_gain: Nothing is done unless the network amplifies a small change by more than this.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.ShiftBatchNorm(beta=0.5))

    Source for the measure: Philipp and Carbonell (2018).
    """

    beta: float = 1.0
    max_gain: float = 10.0

    def __post_init__(self) -> None:
        check_number("beta", self.beta)
        check_number("max_gain", self.max_gain, 1)

    @override
    def apply(self, draft: Draft) -> None:
        norms = _shiftable(draft) if draft.sample is not None else []
        if len(norms) * np.log(RELU_GAIN) <= np.log(self.max_gain):  # Too few, which saves a run.
            return
        result = _run_twins(draft, norms[0])
        # Some may not have been called, since the path may depend on the data.
        outputs = {norm: result.calls[norm][0].outputs for norm in norms if norm in result.calls}
        rectified = _rectified(result, outputs)
        gain = max((_gain(outputs[norm]) for norm in rectified), default=0.0)
        if gain > self.max_gain:
            for norm in rectified[:-1]:
                draft.assign(norm.beta, np.full(norm.beta.shape, self.beta))
                draft.notes[norm] = SHIFTED


def _shiftable(draft: Draft) -> list[Layer]:
    """The fresh batch norm layers whose beta and gamma are Keras's defaults, in their order."""
    norms = draft.fresh.intersection(draft.structure.batch_norms)
    return [
        layer
        for layer in draft.structure.trace.inputs
        if layer in norms
        and getattr(layer, "beta", None) is not None
        and all(has_default_start(layer, weight) for weight in layer.trainable_weights)
    ]


def _run_twins(draft: Draft, first: Layer) -> Pass:
    """Run each example twice. From `first` on, the second is nudged towards another example."""
    assert draft.sample is not None
    structure = draft.structure
    affordable = MAX_BATCH_ACTIVATIONS // (2 * structure.activation_size)
    count = int(np.clip(affordable, MIN_EXAMPLES, MAX_EXAMPLES))
    examples = draft.sample.natural(count).examples
    batch = examples.read(np.tile(next(iter(examples.split(count))), 2))

    def nudged(layer: Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        outputs = call(*args, **kwargs)
        half = outputs.shape[0] // 2
        change = NUDGE / 2**0.5 * (ops.roll(outputs, 1, axis=0) - outputs)
        return ops.concatenate([outputs[:half], (outputs + change)[half:]])

    return eager(forward)(
        structure.model,
        as_tensors(batch.x),
        draft.weights,
        batch_norms=structure.batch_norms,
        watch=structure.trace.order,
        hooks=[(first, nudged)],
    )


def _gain(outputs: Tensor) -> float:
    """How far apart a batch norm's outputs for the twins are, as a multiple of the nudge."""
    values = to_numpy(outputs)
    half = len(values) // 2
    return float(np.sqrt(np.mean((values[:half] - values[-half:]) ** 2)) / NUDGE)


def _rectified(result: Pass, outputs: dict[Layer, Tensor]) -> list[Layer]:
    """The batch norms whose outputs reach some layer through a ReLU, or a function like it."""
    seen: dict[Shape, list[tuple[Layer, np.ndarray]]] = {
        tuple(tensor.shape): [] for tensor in outputs.values()
    }
    for layer, calls in result.calls.items():
        for inputs in (call.inputs for call in calls if ops.is_tensor(call.inputs)):
            if tuple(inputs.shape) in seen and is_float(inputs):
                seen[tuple(inputs.shape)].append((layer, _some_values(inputs)))

    def is_rectified(norm: Layer) -> bool:
        values = _some_values(outputs[norm])
        others = (found for layer, found in seen[tuple(outputs[norm].shape)] if layer is not norm)
        return any(_is_rectifier(values, found) for found in others)

    return list(filter(is_rectified, outputs))


def _some_values(tensor: Tensor) -> np.ndarray:
    """The same places of any tensor of this shape."""
    values = to_numpy(tensor).ravel()
    return values[np.random.default_rng(0).integers(values.size, size=NUM_COMPARED)]


def _is_rectifier(inputs: np.ndarray, outputs: np.ndarray) -> bool:
    sides = np.stack([np.minimum(inputs, 0), np.maximum(inputs, 0)])
    below, above = slopes = sides @ outputs / (np.sum(sides**2, axis=1) + 1e-20)
    is_close = np.var(outputs - slopes @ sides) < MAX_MISFIT * np.var(outputs)
    return bool(is_close and below < DIVIDING_SLOPE < above)
