"""Which prior each kernel gets, before any data is seen."""

from collections.abc import Collection, Mapping
from typing import Any

from keras_gabor.initializers import PriorInitializer
from keras_gabor.network.initializers import white_noise
from keras_gabor.network.slots import Kernels, Slot
from keras_gabor.network.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.distributions.prior import to_prior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.plan import Plan, Priors, as_plan

MIN_SIGNAL_TAPS = 32
# A long 1D filter is a band of frequencies. An envelope that the filter's ends cut off would leak
# into other bands. Only the longest few waves keep their mean.
SIGNAL_PRIOR = GaborPrior(
    sigma=("0.12w", "0.2w"), wavelength=(2.2, "1.3w"), lowpass="1.2w", falloff=0
)


def own_prior(slot: Slot) -> Prior | None:
    """The prior that a layer's own initializer stands for, if it is white noise or one of ours."""
    if isinstance(slot.initializer, PriorInitializer):
        return slot.initializer.prior
    noise = white_noise(slot.initializer, tuple(slot.kernel.shape))
    return None if noise is None else VarianceScalingPrior(noise.deviation**2 * slot.fan_in)


def mapped_priors(kernels: Kernels, mapping: Mapping[str, Any]) -> dict[Slot, Prior]:
    chosen: dict[Slot, Prior] = {}
    for name, prior in mapping.items():
        slot = kernels.slot(name)
        if not slot.trainable:
            raise ValueError(
                f"The kernel of {slot.name!r} is frozen, quantized or under LoRA, so a prior "
                "would have no effect. Leave it out of `priors`, or make it trainable."
            )
        chosen[slot] = to_prior(prior)
    if not chosen:
        raise ValueError("The mapping `priors` is empty, so no kernel was chosen to take a prior.")
    # In the model's order, so that a draw does not depend on the mapping's.
    return {slot: chosen[slot] for slot in kernels.slots.values() if slot in chosen}


def find_stems(structure: Structure, eligible: Collection[Slot], choice: Any = None) -> list[Slot]:
    """Return the stems among the slots that may be changed."""
    stems = [slot for slot in structure.stems(choice) if slot in eligible]
    if choice is None and len(stems) > 1:
        raise ValueError(
            f"The stem is ambiguous: {[slot.name for slot in stems]} all read the input. Choose "
            "one or several with `initialize(..., stem=)`, whose result you can pass as `priors=` "
            "elsewhere."
        )
    return stems


def stem_prior(structure: Structure, slot: Slot, plan: Plan) -> Prior:
    assert plan.stem is not None
    is_signal = len(slot.shape) == 3 and slot.num_pixels >= MIN_SIGNAL_TAPS
    if is_signal and plan.stem == GaborPrior():
        return SIGNAL_PRIOR
    if isinstance(plan.stem, GaborPrior):
        return plan.stem.replace(image_shape=structure.image_shape(slot))
    return plan.stem


def assign_priors(kernels: Kernels, priors: Priors) -> dict[Slot, Prior]:
    """Return the priors for a penalty or for inference, which hold for trained kernels too."""
    plan = as_plan(priors)
    if plan is None:
        return mapped_priors(kernels, priors)  # type: ignore[arg-type]
    # Keras's default variance suits a start, but as a penalty it is too tight. He's is not.
    rest = plan.rest or VarianceScalingPrior()
    chosen = {slot: rest for slot in kernels.slots.values() if slot.trainable}
    if not chosen:
        raise ValueError("No trainable Dense or convolution kernel was chosen to take a prior.")
    if plan.stem is not None:  # Only this needs the model to be run.
        structure = kernels if isinstance(kernels, Structure) else Structure(kernels.model)
        eligible = [structure.slots[slot.name] for slot in chosen]
        for slot in find_stems(structure, eligible):
            chosen[kernels.slots[slot.name]] = stem_prior(structure, slot, plan)
    return chosen
