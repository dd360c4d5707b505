"""What `priors=` means: which prior each kernel gets."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.checks import invalid
from keras_gabor.model.slots import Kernels, Slot, named_layers
from keras_gabor.model.structure import Structure
from keras_gabor.priors.base import Prior, as_prior
from keras_gabor.priors.configs import is_tfp_distribution
from keras_gabor.priors.custom import DistributionPrior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior


@dataclasses.dataclass(frozen=True)
class Plan:
    """A rule for a whole model.

    Attributes:
        rest: The prior of every trainable kernel that has no other.
        stem: The prior of the first convolution.
        head: The preset of the feature-specific head, used where there are labels.
        calibrate: Whether data sets the stem's scales and biases.
        decorrelate: Whether it also mixes the stem's filters, so that their outputs differ.
        num_hidden: How many hidden convolutions labels turn into discriminant filters.
    """

    rest: Prior = dataclasses.field(default_factory=VarianceScalingPrior)
    stem: GaborPrior | None = None
    head: str | None = None
    calibrate: bool = False
    decorrelate: bool = False
    num_hidden: int = 0


PLANS = {
    "gabor": Plan(
        stem=GaborPrior(), head="default", calibrate=True, decorrelate=True, num_hidden=3
    ),
    "paper": Plan(stem=GaborPrior.from_preset("paper"), head="paper"),
    "he": Plan(),
    "glorot": Plan(VarianceScalingPrior.from_preset("glorot")),
}
Priors = str | Plan | Mapping[str, Any]


def as_plan(priors: Priors) -> Plan | None:
    """Return the plan that `priors` names, or None for a mapping."""
    if isinstance(priors, Mapping):
        return None
    plan = PLANS.get(priors) if isinstance(priors, str) else priors
    if not isinstance(plan, Plan):
        raise invalid("priors", f"one of {list(PLANS)}, or a mapping from layer to prior", priors)
    return plan


def assign_priors(kernels: Kernels, priors: Priors, stem: Any = None) -> dict[Slot, Prior]:
    """Return the prior of each chosen kernel, before any data is seen."""
    chosen: dict[Slot, Prior] = {}
    plan = as_plan(priors)
    if plan is not None:
        chosen = {slot: plan.rest for slot in kernels.slots.values() if slot.trainable}
        if plan.stem is not None:  # Only this needs the model to be run.
            structure = kernels if isinstance(kernels, Structure) else Structure(kernels.model)
            for slot in structure.stems(stem):
                chosen[kernels.slots[slot.name]] = plan.stem.replace(
                    image_shape=structure.image_shape(slot)
                )
    elif isinstance(priors, Mapping):
        for name, prior in priors.items():
            slot = kernels.slot(name)
            if not slot.trainable:
                raise ValueError(
                    f"The kernel of {slot.name!r} is frozen, quantized or under LoRA, so a prior "
                    "would have no effect. Leave it out of `priors`, or make it trainable."
                )
            chosen[slot] = (
                DistributionPrior(prior) if is_tfp_distribution(prior) else as_prior(prior)
            )
    if not chosen:
        raise ValueError("No trainable Dense or convolution kernel was chosen to take a prior.")
    # In the model's order, so that a draw does not depend on the mapping's.
    return {slot: chosen[slot] for slot in kernels.slots.values() if slot in chosen}


def bias_start(slot: Slot, prior: Prior) -> np.ndarray:
    return (
        prior.bias.copy() if isinstance(prior, FeatureSpecificPrior) else np.zeros(slot.bias.shape)
    )


def bias_prior(slot: Slot, prior: Prior) -> Prior:
    """A bias is normal about its start, with a deviation of 1."""
    start = bias_start(slot, prior)
    if start.any():
        return FeatureSpecificPrior(np.zeros((1, len(start))), 1.0, start)
    return VarianceScalingPrior(1.0, "none")


def fixed_starts(
    model: Any, priors: Priors, chosen: dict[Slot, Prior]
) -> Iterator[tuple[Any, Tensor]]:
    """Yield the starts that are not random: biases and, under a plan, normalization weights."""
    for slot, prior in chosen.items():
        if slot.bias is not None:
            yield slot.bias, bias_start(slot, prior)
    if as_plan(priors) is None:
        return
    for layer, _ in named_layers(model).values():
        for name in ("gamma", "beta", "moving_mean", "moving_variance"):
            weight, start = getattr(layer, name, None), getattr(layer, f"{name}_initializer", None)
            if layer.trainable and weight is not None and start is not None:
                yield weight, start(weight.shape, dtype=weight.dtype)
