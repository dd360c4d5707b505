"""Making a start without changing the model: what to keep, what to draw, and the steps."""

from typing import Any

import numpy as np

from keras_gabor.initializers import FeatureSpecificInitializer, PriorInitializer
from keras_gabor.network.freshness import State, layer_states
from keras_gabor.network.initializers import constant_start, has_default_start, own_start
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.slots import Kernels, Slot, own_weights
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import sample_kernel
from keras_gabor.start.assignment import find_stems, mapped_priors, own_prior, stem_prior
from keras_gabor.start.draft import Draft
from keras_gabor.start.plan import Plan, Priors, as_plan


def draw_kernels(draft: Draft) -> None:
    for slot, prior in draft.priors.items():
        shape = tuple(slot.kernel.shape)
        draft.assign(slot.kernel, sample_kernel(prior, shape, slot.layout, draft.random))
    draft.unfitted = dict(draft.values)


def _start_bias(draft: Draft, slot: Slot, prior: Prior) -> None:
    initializer = slot.owner.bias_initializer
    is_ours = isinstance(initializer, FeatureSpecificInitializer)
    if not (is_ours or has_default_start(slot.owner, slot.bias)):
        draft.fixed_biases.add(slot)
    if isinstance(prior, FeatureSpecificPrior) and draft.has_free_bias(slot):
        draft.set_bias(slot, prior.bias)
    elif (start := constant_start(slot.owner, slot.bias)) is not None:
        draft.assign(slot.bias, start, is_ours=False)


def _is_trainable(layer: Any) -> bool:
    """False if frozen, quantized or under LoRA, or if it holds only what `adapt` computed."""
    if getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None):
        return False
    if kind_of(layer).name == "batch_norm":  # It may have neither a gamma nor a beta.
        return layer.trainable
    return any(weight.trainable for weight in own_weights(layer))


def _is_drawn_whole(slot: Slot) -> bool:
    """Whether a plan gives every weight of the slot's layer a new value."""
    has_known_bias = slot.bias is None or constant_start(slot.owner, slot.bias) is not None
    return slot.owner is slot.layer and own_prior(slot) is not None and has_known_bias


def _reset(draft: Draft, layer: Any) -> None:
    """Take a layer back to what its own initializers give."""
    starts = own_start(layer, int(draft.random.integers(2**31)))
    if starts is None:
        draft.note(layer, "kept", "it cannot be built again from its config")
        return
    for weight, start in zip(own_weights(layer), starts, strict=True):
        draft.assign(weight, start, is_ours=False)
    draft.fresh.add(id(layer))
    draft.note(layer, "drawn", "from its own initializers")


def _choose_layers(draft: Draft, restart: bool | None) -> None:
    """Decide which layers may change, and clear them of any earlier start or training."""
    states = layer_states(draft.kernels)
    slots = [slot for slot in draft.kernels.slots.values() if slot.trainable]
    is_all_trained = all(states[id(slot.owner)] is State.TRAINED for slot in slots)
    if is_all_trained and restart is False and State.TRAINED in states.values():
        raise ValueError(
            "Nothing in this model is fresh: every kernel holds trained or loaded weights, which "
            "`initialize` keeps. Add a new head, or pass `restart=True` to draw them all again."
        )
    restart = is_all_trained if restart is None else restart
    in_part = {id(slot.owner) for slot in slots if not _is_drawn_whole(slot)}
    drawn_whole = {id(slot.owner) for slot in slots} - in_part
    for layer in filter(own_weights, draft.kernels.layers.values()):
        state = states[id(layer)]
        if not _is_trainable(layer):
            draft.note(layer, "kept", "it does not train")
        elif state is State.TRAINED and not restart:
            draft.note(layer, "kept", state)
        elif state is State.FRESH or id(layer) in drawn_whole:
            draft.fresh.add(id(layer))
            draft.note(layer, "kept", "its own start")
        else:
            _reset(draft, layer)


def _plan_priors(draft: Draft, plan: Plan, stem: Any) -> None:
    for slot in draft.kernels.slots.values():
        if not slot.trainable or id(slot.owner) not in draft.fresh:
            if note := draft.notes.get(draft.name_of(slot.owner)):
                draft.note(slot, note.action, note.reason)
        elif prior := own_prior(slot):
            draft.priors[slot] = plan.rest or prior
        elif id(slot.kernel) not in draft.values:
            draft.note(slot, "kept", f"the author's start, {type(slot.initializer).__name__}")
    if plan.stem is not None or plan.all_steps():
        # With no prior for a stem there is nothing to choose, so several are no error.
        choice = draft.structure.stems() if plan.stem is None and stem is None else stem
        draft.stems = find_stems(draft.structure, draft.priors, choice)
    for slot in draft.stems if plan.stem is not None else ():
        if plan.rest is not None or not isinstance(slot.initializer, PriorInitializer):
            draft.priors[slot] = stem_prior(draft.structure, slot, plan)


def choose_priors(
    kernels: Kernels,
    priors: Priors,
    random: np.random.Generator,
    restart: bool | None = None,
    stem: Any = None,
) -> Draft:
    """Return a draft that has its priors and its biases, but no kernels yet.

    Args:
        restart: Whether to draw trained layers too. With None, only if no kernel is fresh.
    """
    # Two streams, so that the draw does not depend on how many layers had to be reset.
    for_resets, for_draws = random.spawn(2)
    draft, plan = Draft(kernels, for_resets), as_plan(priors)
    if plan is None:
        draft.priors = mapped_priors(kernels, priors)  # type: ignore[arg-type]
        for layer in filter(own_weights, kernels.layers.values()):
            draft.note(layer, "kept", "not in the mapping")
    else:
        _choose_layers(draft, restart)
        _plan_priors(draft, plan, stem)
    draft.random = for_draws
    for slot, prior in draft.priors.items():
        if slot.bias is not None:
            _start_bias(draft, slot, prior)
        role = "the stem, " if slot in draft.stems else ""
        draft.note(slot, "drawn", f"{role}from a {type(prior).__name__}")
    return draft
