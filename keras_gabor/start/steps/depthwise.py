"""The two halves of a separable block: filters across space, and mixing across channels."""

import dataclasses
from typing import override

import keras
import numpy as np

from keras_gabor.checks import check_number
from keras_gabor.network.slots import Slot
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.draft import Draft, Step


def _white_slots(draft: Draft) -> list[Slot]:
    """The kernels that are still white noise, other than the stems and the heads."""
    ends = [*draft.stems, *(output.head for output in draft.structure.outputs)]
    slots = [slot for slot in draft.structure.called if slot not in ends]
    return [slot for slot in slots if isinstance(draft.priors.get(slot), VarianceScalingPrior)]


def _is_depthwise(slot: Slot) -> bool:
    is_grouped = getattr(slot.layer, "groups", 1) > 1 and slot.shape[-2] == 1
    return slot.num_pixels > 1 and (slot.layout == "depthwise" or is_grouped)


@dataclasses.dataclass(frozen=True)
class DrawDepthwise(Step):
    """Draws depthwise kernels as Gabors whose envelopes widen with depth, as trained ones do.

    Args:
        first_sigma: The envelope's standard deviation in the first such layer, in filter widths.
        last_sigma: That in the last.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.DrawDepthwise(last_sigma=0.3))
    """

    first_sigma: float = 0.15
    last_sigma: float = 0.5

    def __post_init__(self) -> None:
        check_number("first_sigma", self.first_sigma, 0, above=True)
        check_number("last_sigma", self.last_sigma, 0, above=True)

    @override
    def apply(self, draft: Draft) -> None:
        if not any(map(_is_depthwise, draft.priors)):
            return
        slots = list(filter(_is_depthwise, _white_slots(draft)))
        sigmas = np.linspace(self.first_sigma, self.last_sigma, len(slots))
        for slot, sigma in zip(slots, sigmas, strict=True):
            pixels = max(sigma * max(slot.shape[:-2]), 0.6)  # A narrower one is a single pixel.
            # Features are not brightness, so each filter keeps its mean and an equal norm.
            prior = GaborPrior(
                sigma=(0.7 * pixels, 1.3 * pixels),
                lowpass=0,
                falloff=0,
                scale=float(np.mean(np.sum(draft.kernel(slot) ** 2, axis=0))),
            )
            draft.priors[slot] = prior
            draft.set_kernel(slot, prior.sample(slot.shape, seed=draft.random))
            draft.note(slot, "drawn", "depthwise Gabor filters")


@dataclasses.dataclass(frozen=True)
class PassChannels(Step):
    """Starts each square 1×1 convolution after a depthwise one by passing its channels on.

    White noise and a ReLU would lose half of what reaches each block.

    Args:
        share: The share of each filter's power that is on its own channel.
        bias: For a layer with an activation, as a multiple of the filter's norm. It keeps most
            values on the activation's linear side.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.PassChannels(share=0.5))
    """

    share: float = 0.9
    bias: float = 1.0

    def __post_init__(self) -> None:
        check_number("share", self.share, 0, 1)
        check_number("bias", self.bias)

    @override
    def apply(self, draft: Draft) -> None:
        if not any(map(_is_depthwise, draft.priors)):
            return
        called, white = draft.structure.called, _white_slots(draft)
        for before, slot in zip(called, called[1:], strict=False):
            is_square = slot.num_pixels == 1 and slot.fan_in == slot.shape[-1]
            if slot in white and is_square and _is_depthwise(before):
                kernel = draft.kernel(slot)
                norm = np.sqrt(np.mean(np.sum(kernel**2, axis=0)))
                passing = norm * np.eye(slot.fan_in)
                draft.set_kernel(slot, self.share**0.5 * passing + (1 - self.share) ** 0.5 * kernel)
                if slot.layer.activation is not keras.activations.linear:
                    draft.set_bias(slot, np.full(slot.fan_in, self.bias * norm))
                draft.note(slot, "drawn", "passes its channels on")
