"""Which prior each kernel gets, before any data is seen. Every call reads `priors=` here."""

from collections.abc import Collection, Mapping

from keras_gabor.network.initializers import prior_of, white_noise
from keras_gabor.network.slots import Slot
from keras_gabor.network.structure import Choice, Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.distributions.prior import PriorLike, to_prior
from keras_gabor.priors.gabor.colour import MAX_COLOUR_CHANNELS, GaborColour
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.plan import PLANS, Priors, as_plan
from keras_gabor.start.steps.stem import MIN_SIGNAL_TAPS

# A long 1D filter is a band of frequencies. An envelope that the filter's ends cut off would leak
# into other bands. Only the longest few waves keep their mean.
SIGNAL_PRIOR = GaborPrior(
    sigma=("0.12w", "0.2w"), wavelength=(2.2, "1.3w"), lowpass="1.2w", falloff=0
)
# Keras's default variance suits a start, but is too tight for trained weights. He's is not.
WIDE_PLAN = PLANS["gabor"].replace(rest=VarianceScalingPrior())


def own_prior(slot: Slot) -> Prior | None:
    """The prior that a layer's own initializer stands for, if it is white noise or one of ours."""
    noise = white_noise(slot.initializer, tuple(slot.kernel.shape))
    if noise is None:
        return prior_of(slot.initializer)
    return VarianceScalingPrior(noise.stddev**2 * slot.fan_in)


def _mapped_priors(structure: Structure, mapping: Mapping[str, PriorLike]) -> dict[Slot, Prior]:
    chosen: dict[Slot, Prior] = {}
    for name, prior in mapping.items():
        slot = structure.slot(name)
        if not slot.trainable:
            raise ValueError(
                f"The kernel of {slot.name!r} is frozen, quantized or under LoRA, so a prior "
                "would have no effect. Leave it out of `priors`, or make it trainable."
            )
        chosen[slot] = to_prior(prior)
    if not chosen:
        raise ValueError("The mapping `priors` is empty, so no kernel was chosen to take a prior.")
    # In the model's order, so that a draw does not depend on the mapping's.
    return {slot: chosen[slot] for slot in structure.slots.values() if slot in chosen}


def _stem_prior(structure: Structure, slot: Slot, prior: Prior) -> Prior:
    if len(slot.shape) == 3 and prior == GaborPrior():
        prior = SIGNAL_PRIOR if slot.num_pixels >= MIN_SIGNAL_TAPS else GaborPrior()
        # A signal's channels are sensors. Taken for colours, they would mostly be summed.
        has_sensors = 1 < slot.shape[-2] <= MAX_COLOUR_CHANNELS
        return prior.replace(colour=GaborColour("independent")) if has_sensors else prior
    if isinstance(prior, GaborPrior):
        return prior.replace(image_shape=structure.image_shape(slot))
    return prior


def assign_priors(
    structure: Structure,
    priors: Priors | None,
    slots: Collection[Slot] | None = None,
    stem: Choice = None,
) -> dict[Slot, Prior]:
    """Return each kernel's prior.

    Args:
        priors: As in `initialize`. None is `WIDE_PLAN`, the default of penalties and inference.
        slots: Those to which a plan applies. By default, all that train.
    """
    priors = WIDE_PLAN if priors is None else priors
    if isinstance(priors, Mapping):
        return _mapped_priors(structure, priors)
    plan = as_plan(priors)
    if slots is None:
        slots = [slot for slot in structure.slots.values() if slot.trainable]
        if not slots:
            raise ValueError("No trainable Dense or convolution kernel was chosen to take a prior.")
    chosen = {slot: plan.rest or own_prior(slot) or VarianceScalingPrior() for slot in slots}
    if plan.stem is None:
        return chosen
    for slot in structure.stems(stem):
        is_authors_choice = plan.rest is None and prior_of(slot.initializer) is not None
        if slot in chosen and not is_authors_choice:
            chosen[slot] = _stem_prior(structure, slot, plan.stem)
    return chosen
