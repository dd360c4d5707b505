"""Making a start without changing the model: what to keep, what to draw, and the steps."""

from collections.abc import Mapping

import numpy as np
from keras import Layer

from keras_gabor.inputs.batches import Data
from keras_gabor.network.freshness import State, layer_states
from keras_gabor.network.initializers import constant_start
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.resets import own_start
from keras_gabor.network.slots import Slot, own_weights
from keras_gabor.network.structure import Choice, Structure
from keras_gabor.network.weights import Weights
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.kernels import sample_kernel
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.assignment import assign_priors, own_prior
from keras_gabor.start.draft import Draft
from keras_gabor.start.plan import Plan, Priors, as_plan
from keras_gabor.start.reading import find_heads, sample_for


class NothingFresh(ValueError):
    """Every kernel must be kept."""


def _is_trainable(structure: Structure, layer: Layer, restart: bool | None) -> bool:
    """False if frozen or quantized, or if it holds only what `adapt` computed."""
    if getattr(layer, "lora_enabled", False):
        return bool(restart) and layer.trainable
    if not layer.trainable or getattr(layer, "quantization_mode", None):
        return False
    # A pass of ours leaves these two alone, though one of training changes them.
    if kind_of(layer).name == "batch_norm" or getattr(layer, "stateful", False):
        return True
    if any(weight.trainable for weight in own_weights(layer)):
        return True
    return bool(restart) and structure.updates_itself(layer)


def _is_drawn_whole(slot: Slot) -> bool:
    """Whether a plan gives every weight of the slot's layer a new value."""
    if slot.owner is not slot.layer or own_prior(slot) is None:
        return False
    if slot.bias is None or slot.has_free_bias:
        return True
    return constant_start(slot.owner, slot.bias) is not None


def _reset(draft: Draft, layer: Layer, is_required: bool) -> None:
    """Take a layer back to what its own initializers give."""
    starts = own_start(layer, int(draft.random.integers(2**31)))
    if starts is None and is_required:
        raise ValueError(
            f"`restart=True` cannot draw the weights of {layer.name!r} again, since it cannot be "
            "built again. Give it a `get_config` that holds its arguments, freeze it to keep its "
            "weights, or make the model anew."
        )
    if starts is None:
        draft.note(layer, "kept", "it cannot be built again from its config")
        return
    for weight, start in starts:
        draft.assign(weight, start)
    draft.fresh.add(layer)
    draft.note(layer, "drawn", "from its own initializers")


def _choose_layers(draft: Draft, restart: bool | None) -> bool:
    """Decide which layers may change, and clear them. Return whether trained ones may."""
    states = layer_states(draft.structure)
    slots = [slot for slot in draft.structure.slots.values() if slot.trainable]
    kept_states = {state for state in states.values() if not state.is_fresh}
    has_history = bool(kept_states)
    is_all_kept = has_history and not any(states[slot.owner].is_fresh for slot in slots)
    if is_all_kept and restart is False:
        raise NothingFresh(
            "Nothing in this model is fresh: every kernel holds trained or loaded weights, or lies "
            "beneath one that does, and `initialize` keeps those. Add a new head, or pass "
            "`restart=True` to draw them all again."
        )
    shows_no_training = kept_states == {State.UNSURE}
    redraws = (is_all_kept or shows_no_training) if restart is None else restart
    drawn_in_part = {slot.owner for slot in slots if not _is_drawn_whole(slot)}
    drawn_whole = {slot.owner for slot in slots} - drawn_in_part
    for layer, state in states.items():
        is_untouched = state is State.FRESH or (state is State.UNKNOWN and not redraws)
        if not _is_trainable(draft.structure, layer, restart):
            draft.note(layer, "kept", "it does not train")
        elif not (state.is_fresh or redraws):
            draft.note(layer, "kept", state)
        elif is_untouched or layer in drawn_whole:
            draft.fresh.add(layer)
            draft.note(layer, "kept", "its own start")
        else:
            _reset(draft, layer, is_required=bool(restart) and has_history)
    return redraws


def _plan_priors(draft: Draft, plan: Plan, restart: bool | None, stem: Choice) -> None:
    structure, slots = draft.structure, []
    redraws = _choose_layers(draft, restart)
    for slot in structure.slots.values():
        if not slot.trainable or slot.owner not in draft.fresh:
            draft.notes[slot] = draft.notes[slot.owner]
        elif own_prior(slot):
            slots.append(slot)
        elif slot.kernel not in draft.weights:
            draft.note(slot, "kept", f"the author's start, {type(slot.initializer).__name__}")
    draft.priors = assign_priors(structure, plan, slots, stem)
    for slot, prior in draft.priors.items():
        # A head's own initializer holds an earlier fit, to the features of the weights of then.
        is_earlier_fit = isinstance(prior, FeatureSpecificPrior) and prior is own_prior(slot)
        if is_earlier_fit and (redraws or len(slots) > 1):
            draft.priors[slot] = VarianceScalingPrior.from_preset("glorot")
    if plan.stem is not None or plan.all_steps():
        draft.stems = [slot for slot in structure.stems(stem) if slot in draft.priors]


def _start_bias(draft: Draft, slot: Slot, prior: Prior) -> None:
    if (start := constant_start(slot.owner, slot.bias)) is not None:
        draft.assign(slot.bias, start)
    elif slot.has_free_bias:  # Its own initializer holds an earlier fit.
        draft.set_bias(slot, np.zeros(slot.shape[-1]))
    if isinstance(prior, FeatureSpecificPrior):
        draft.set_bias(slot, prior.bias)


def choose_priors(
    structure: Structure,
    priors: Priors,
    random: np.random.Generator,
    restart: bool | None = None,
    stem: Choice = None,
) -> Draft:
    """Return a draft that has its priors and its biases, but no kernels yet.

    Args:
        restart: Whether to draw trained layers too. None is for a start that the model will not
            get: they are then drawn if no kernel is fresh, or if no layer shows any training.
    """
    # Two streams, so that the draw does not depend on how many layers had to be reset.
    for_resets, for_draws = random.spawn(2)
    draft = Draft(structure, for_resets)
    if isinstance(priors, Mapping):
        draft.priors = assign_priors(structure, priors)
        for layer in filter(own_weights, structure.layers.values()):
            draft.note(layer, "kept", "not in the mapping")
    else:
        _plan_priors(draft, as_plan(priors), restart, stem)
    draft.random = for_draws
    for slot, prior in draft.priors.items():
        if slot.bias is not None:
            _start_bias(draft, slot, prior)
        role = "the stem, " if slot in draft.stems else ""
        draft.note(slot, "drawn", f"{role}from a {type(prior).__name__}")
    return draft


def make_draft(
    structure: Structure,
    data: Data | None,
    priors: Priors,
    random: np.random.Generator,
    *,
    restart: bool | None = None,
    stem: Choice = None,
    head: Choice = None,
) -> Draft:
    """Return the weights that `initialize` would set."""
    draft = choose_priors(structure, priors, random, restart, stem)
    for slot, prior in draft.priors.items():
        shape = tuple(slot.kernel.shape)
        draft.assign(slot.kernel, sample_kernel(prior, shape, slot.layout, draft.random))
    draft.drawn = Weights(draft.weights)
    steps = [] if isinstance(priors, Mapping) else as_plan(priors).all_steps()
    if steps and data is not None:
        draft.heads = find_heads(structure, data, head)
        draft.sample = sample_for(structure, data, draft.likelihoods)
    for step in steps:
        step.apply(draft)
    return draft
