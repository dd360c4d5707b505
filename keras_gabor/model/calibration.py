"""Fitting the layers below the head to a batch of data, in one forward pass.

Each hook sets its layer's weights just before the layer runs, so the next layer sees the result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from keras_gabor.backend import Tensor, eager, to_numpy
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
MAX_PATCHES = 15_000
NOISE = 0.25  # Added to discriminant filters, so that no two stay each other's negatives.


def batch_size(structure: Structure) -> int:
    return int(np.clip(MAX_ACTIVATIONS // max(structure.activation_size, 1), 8, MAX_EXAMPLES))


def _channels_last(layer: Any, tensor: Tensor) -> np.ndarray:
    array = to_numpy(tensor)
    return np.moveaxis(array, 1, -1) if getattr(layer, "data_format", "") == "channels_first" else array


def _patches(layer: Any, maps: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A bounded sample of the patches that a convolution sees, as rows."""
    spans = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
    margins = [(0, 0) if layer.padding == "valid" else (s // 2, (s - 1) // 2) for s in spans]
    axes = tuple(range(1, 1 + len(spans)))
    windows = sliding_window_view(np.pad(maps, [(0, 0), *margins, (0, 0)]), spans, axes)  # type: ignore[call-overload]
    windows = np.moveaxis(windows, len(spans) + 1, -1)
    windows = windows[(..., *(slice(None, None, d) for d in layer.dilation_rate), slice(None))]
    places = windows.shape[: len(spans) + 1]
    chosen = random.choice(np.prod(places), min(np.prod(places), MAX_PATCHES), replace=False)
    return windows[np.unravel_index(np.sort(chosen), places)].reshape(len(chosen), -1)


def _covariance(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=0)
    return (centred.T @ centred).astype("float64") / len(rows)


def discriminant_filters(
    slot: Slot, maps: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> np.ndarray | None:
    """Return the patch directions in which the classes' mean maps differ most, and their negatives."""
    from keras_gabor.priors.discriminant import class_sums, discriminant_directions

    labels = np.unique(labels, return_inverse=True)[1]
    means = class_sums(maps.reshape(len(maps), -1), labels) / np.bincount(labels)[:, None]
    means = (means - means.mean(axis=0)).astype(maps.dtype).reshape(-1, *maps.shape[1:])
    total = _covariance(_patches(slot.layer, maps, random))
    if not np.trace(total) > 0:
        return None
    # Once the classes' directions run out, the principal ones follow.
    between = _covariance(_patches(slot.layer, means, random)) + 0.003 * total
    count = slot.shape[-1]
    vectors = discriminant_directions(total, between, min((count + 1) // 2, len(total)))
    variances = np.sum(vectors * (total @ vectors), axis=0)
    vectors /= (variances + 1e-3 * variances.mean()) ** 0.3  # Partly whitened.
    vectors /= np.sqrt(np.mean(vectors**2))
    paired = np.stack([vectors, -vectors], axis=-1).reshape(len(total), -1)[:, :count]
    kernel = random.standard_normal((len(total), count))
    kernel[:, : paired.shape[1]] = paired + NOISE * kernel[:, : paired.shape[1]]
    return kernel.reshape(slot.shape) / np.sqrt(len(total))


def _set_moving_statistics(layer: Any, call: Callable[..., Any], inputs: Tensor, **kw: Any) -> Any:
    outputs = call(inputs, **kw)
    if kw.get("training"):
        axes = [axis for axis in range(len(inputs.shape)) if axis != layer.axis % len(inputs.shape)]
        mean, variance = ops.moments(ops.cast(inputs, "float32"), axes)
        layer.moving_mean.assign(mean)
        layer.moving_variance.assign(ops.relu(variance))
    return outputs


class _Calibration:
    def __init__(self, sample: Sample, priors: dict[Slot, Prior], random: np.random.Generator) -> None:
        self.labels, self.priors, self.random = sample.labels, priors, random
        self.target = 1.0

    def once(self, slot: Slot, fit: Callable[..., None]) -> tuple[Any, Hook]:
        pending = [fit]  # A shared layer is fitted at its first call.

        def hook(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
            def respond() -> np.ndarray:
                outputs = _channels_last(layer, linear_call(layer, call, inputs, **kwargs))
                rows = outputs.reshape(-1, outputs.shape[-1])
                return rows[:: len(rows) // (8 * MAX_PATCHES) | 1].astype("float64")

            if pending:
                pending.pop()(slot, _channels_last(layer, inputs), respond)
            return call(inputs, **kwargs)

        return slot.layer, hook

    def _set(self, slot: Slot, kernel: np.ndarray, means: np.ndarray) -> None:
        slot.kernel.assign(relayout(np, kernel, slot.layout, slot.kernel.shape).copy())
        if slot.bias is not None:
            slot.bias.assign(-means)

    def stem(self, slot: Slot, maps: np.ndarray, respond: Callable[[], np.ndarray]) -> None:
        """Give each filter's output a mean of zero and an equal deviation."""
        # Tiny weights would not survive the optimizer's first steps, so raw pixels stay large.
        self.target = max(1.0, float(maps.std()))
        outputs = respond()
        deviations = outputs.std(axis=0)
        if not deviations.max() > 1e-6 * np.abs(outputs).max():
            raise ValueError(f"The input of {slot.name!r} is the same everywhere. Check `x`.")
        # The floor spares a colour filter on grey images from amplifying rounding errors.
        gains = self.target / np.maximum(deviations, 0.1 * np.sqrt(np.mean(deviations**2)))
        kernel = read_kernel(slot.layer) * gains
        self._set(slot, kernel, outputs.mean(axis=0) * gains)
        scales = np.sum(kernel.reshape(-1, len(gains)) ** 2, axis=0)
        self.priors[slot] = self.priors[slot].replace(scale=scales)

    def hidden(self, slot: Slot, maps: np.ndarray, respond: Callable[[], np.ndarray]) -> None:
        assert self.labels is not None
        if len(maps) != len(self.labels):  # The model has folded another axis into the batch.
            return
        kernel = discriminant_filters(slot, maps, self.labels, self.random)
        if kernel is not None:
            slot.kernel.assign(kernel)
            outputs = respond()
            gain = self.target / (np.sqrt(outputs.var(axis=0).mean()) or self.target)
            self._set(slot, gain * kernel, gain * outputs.mean(axis=0))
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
    sample = sample[: batch_size(structure)]
    steps = _Calibration(sample, priors, random)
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
