"""Fitting the layers below the head to a batch of data, in one forward pass.

Each hook sets its layer's weights just before the layer runs, so the next layer sees the result.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, eager, to_numpy
from keras_gabor.model.filters import covariance, decorrelate, hidden_filters
from keras_gabor.model.hooks import Hook, batch_norms, linear_call, run
from keras_gabor.model.plans import Plan
from keras_gabor.model.reading import Sample, as_tensors
from keras_gabor.model.slots import RECURRENT, SEPARABLE, Slot
from keras_gabor.model.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.kernels import read_kernel, relayout
from keras_gabor.priors.variance_scaling import VarianceScalingPrior

MAX_EXAMPLES = 1000
MAX_ACTIVATIONS = 2**28  # An eager pass keeps every layer's output.
MAX_PATCH_SIZE = 1200
MAX_OUTPUTS = 100_000


def batch_size(structure: Structure) -> int:
    return int(np.clip(MAX_ACTIVATIONS // max(structure.activation_size, 1), 8, MAX_EXAMPLES))


def _channels_last(layer: Any, tensor: Tensor) -> np.ndarray:
    array = to_numpy(tensor)
    return (
        np.moveaxis(array, 1, -1)
        if getattr(layer, "data_format", "") == "channels_first"
        else array
    )


def _set_moving_statistics(layer: Any, call: Callable[..., Any], inputs: Tensor, **kw: Any) -> Any:
    outputs = call(inputs, **kw)
    if kw.get("training"):
        axes = [axis for axis in range(len(inputs.shape)) if axis != layer.axis % len(inputs.shape)]
        mean, variance = ops.moments(ops.cast(inputs, "float32"), axes)
        layer.moving_mean.assign(mean)
        layer.moving_variance.assign(ops.relu(variance))
    return outputs


@dataclasses.dataclass
class _Calibration:
    plan: Plan
    labels: np.ndarray | None
    priors: dict[Slot, Prior]
    random: np.random.Generator
    base: float
    input_scale: float = 1.0

    @property
    def target(self) -> float:
        """The deviation of each fitted layer's output."""
        return self.base * self.input_scale

    def once(self, slot: Slot, fit: Callable[..., None]) -> tuple[Any, Hook]:
        pending = [fit]  # A shared layer is fitted at its first call.

        def hook(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
            def respond() -> np.ndarray:
                outputs = _channels_last(layer, linear_call(layer, call, inputs, **kwargs))
                rows = outputs.reshape(-1, outputs.shape[-1])
                return rows[:: len(rows) // MAX_OUTPUTS | 1].astype("float64")

            if pending:
                pending.pop()(slot, _channels_last(layer, inputs), respond)
            return call(inputs, **kwargs)

        return slot.layer, hook

    def _set(self, slot: Slot, kernel: np.ndarray, means: np.ndarray) -> None:
        slot.kernel.assign(relayout(np, kernel, slot.layout, slot.kernel.shape).copy())
        if slot.bias is not None:
            slot.bias.assign(-means)

    def stem(self, slot: Slot, maps: np.ndarray, respond: Callable[[], np.ndarray]) -> None:
        """Give each filter's output a mean of zero and an equal deviation, and decorrelate them."""
        # Tiny weights would not survive the optimizer's first steps, so raw pixels stay large.
        self.input_scale = max(1.0, float(maps.std()))
        kernel = read_kernel(slot.layer)
        norms = np.linalg.norm(kernel.reshape(-1, kernel.shape[-1]), axis=0) + 1e-20
        kernel, outputs = kernel / norms, respond() / norms
        deviations = outputs.std(axis=0)
        if not deviations.max() > 1e-6 * np.abs(outputs).max():
            raise ValueError(f"The input of {slot.name!r} is the same everywhere. Check `x`.")
        # The floor spares a colour filter on grey images from amplifying rounding errors.
        gains = 1 / np.maximum(deviations, 0.1 * np.sqrt(np.mean(deviations**2)))
        kernel, means = kernel * gains, outputs.mean(axis=0) * gains
        if self.plan.decorrelate and slot.is_plain:
            mixing = decorrelate(covariance(outputs * gains))
            kernel, means = kernel @ mixing, means @ mixing
        kernel = self.target * kernel
        self._set(slot, kernel, self.target * means)
        scales = np.sum(kernel.reshape(-1, len(gains)) ** 2, axis=0)
        self.priors[slot] = self.priors[slot].replace(scale=scales, falloff=0)

    def hidden(self, slot: Slot, maps: np.ndarray, respond: Callable[[], np.ndarray]) -> None:
        assert self.labels is not None
        # The model may have folded another axis into the batch, or the maps may be dead.
        if len(maps) != len(self.labels) or not np.ptp(maps, axis=0).any():
            return
        kernel, centred = hidden_filters(slot, maps, self.labels, self.random)
        slot.kernel.assign(kernel)
        outputs = respond()
        if deviation := np.sqrt(outputs.var(axis=0).mean()):
            gain = self.target / deviation
            self._set(slot, gain * kernel, gain * centred * outputs.mean(axis=0))
            self.priors[slot] = VarianceScalingPrior(np.sum((gain * kernel) ** 2) / slot.shape[-1])


def calibrate(
    structure: Structure,
    plan: Plan,
    priors: dict[Slot, Prior],
    sample: Sample,
    random: np.random.Generator,
) -> None:
    """Fit the stem, the first hidden convolutions and batch norm, and update `priors` to match.

    Call it inside a `keras.StatelessScope`, with the biases at zero.
    """
    # Small features make a large head, which an optimizer's fixed steps overfit more slowly.
    base = 1.0 if sample.labels is None else float(np.clip(np.sqrt(len(sample) / 8000), 0.4, 1))
    sample = sample[: batch_size(structure)]
    steps = _Calibration(plan, sample.labels, priors, random, base)
    hooks = [(layer, _set_moving_statistics) for layer in batch_norms(structure.model)]
    slots = [slot for slot in structure.called if slot in priors and slot.caller is slot.layer]
    stems = [slot for slot in slots if isinstance(priors[slot], GaborPrior)]
    if plan.calibrate:
        # The other layers' outputs are not those of the kernel's own filters.
        direct = [slot for slot in stems if not isinstance(slot.layer, SEPARABLE + RECURRENT)]
        hooks += [steps.once(slot, steps.stem) for slot in direct]
    if sample.labels is not None:
        hidden = [slot for slot in slots if slot not in stems and slot.num_pixels > 1]
        hooks += [
            steps.once(slot, steps.hidden)
            for slot in hidden[: plan.num_hidden]
            if slot.is_plain and np.prod(slot.shape[:-1]) <= MAX_PATCH_SIZE
        ]
    if hooks:
        eager(run)(structure.model, as_tensors(sample.x), hooks, batch_statistics=True)
