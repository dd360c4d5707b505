"""Which layers are fresh, and which must be kept.

Keras has no flag for it, so each weight is compared with what its initializer would have made.
"""

import enum
import functools
import itertools
import weakref
import zlib
from collections.abc import Sequence

import numpy as np
from keras import Layer, tree

from keras_gabor.backend import eager, to_numpy
from keras_gabor.network.flow import Flow
from keras_gabor.network.forward import forward
from keras_gabor.network.kinds import kind_of
from keras_gabor.network.optimizers import has_stepped
from keras_gabor.network.signs import Sign, sign_of
from keras_gabor.network.slots import float_weights, named_layers, own_weights, parameters
from keras_gabor.network.traces import culprits
from keras_gabor.network.weights import Weights

ROUNDING = 1e-4  # As a share of an output's size. Two passes on a GPU may differ by this much.

# A checksum of each layer that `initialize` set in this program. Nothing is put in the model.
_STARTED: weakref.WeakKeyDictionary[Layer, int] = weakref.WeakKeyDictionary()


class State(enum.StrEnum):
    FRESH = "as its own initializers left it"
    STARTED = "as `initialize` left it"
    UNKNOWN = "its own start"  # The layer does not say what its initializers are.
    UNSURE = "loaded, and not surely untrained"
    SET = "set by hand"
    TRAINED = "trained or loaded"
    BENEATH = "a trained layer depends on it"

    @property
    def is_fresh(self) -> bool:
        """Whether a new start would erase nothing."""
        return self in (State.FRESH, State.STARTED, State.UNKNOWN)


def checksum(layer: Layer) -> int:
    arrays = (np.ascontiguousarray(to_numpy(weight)) for weight in parameters(layer))
    return hash(tuple(zlib.crc32(array.data) for array in arrays))


def remember_start(layer: Layer) -> None:
    """Take a layer as fresh for as long as it holds its present weights."""
    _STARTED[layer] = checksum(layer)


def _is_as_started(layer: Layer) -> bool:
    return layer in _STARTED and _STARTED[layer] == checksum(layer)


def _state(signs: set[Sign], has_witness: bool, was_built_here: bool, stepped: bool) -> State:
    """Return a layer's state, from the signs of its weights.

    Args:
        has_witness: Whether a constant that would have trained along with it is at its start.
        was_built_here: Whether other layers hold draws of this program, so that this one was not
            loaded along with them.
        stepped: Whether the model's optimizer has taken a step.
    """
    is_drawn = not signs.isdisjoint([Sign.DRAW, Sign.SEEDED_DRAW])
    if Sign.MOVED in signs:
        # Training would have moved the kernel too.
        return State.SET if is_drawn and not stepped else State.TRAINED
    if Sign.PATTERN in signs:
        return State.SET
    if signs.isdisjoint([Sign.NOISE, Sign.FOREIGN]):
        if is_drawn or has_witness:
            return State.FRESH
        return State.TRAINED if stepped else State.UNKNOWN
    if stepped or (was_built_here and not has_witness):
        return State.TRAINED
    is_sure = has_witness and not was_built_here and Sign.FOREIGN not in signs
    return State.FRESH if is_sure else State.UNSURE


def _beneath(flow: Flow, fresh: list[Layer], trained: list[Layer]) -> list[Layer]:
    """Return the fresh layers whose weights have an effect on a trained one."""
    callers = dict(named_layers(flow.model).values())
    watched = {callers.get(layer, layer) for layer in trained}
    order = flow.trace.order
    if watched.issubset(order):  # A layer that is called after them all need not be tried.
        end = max(index for index, layer in enumerate(order) if layer in watched)
        later = set(order[end:]).difference(order[:end])
        fresh = [layer for layer in fresh if callers.get(layer) not in later]
    random = np.random.default_rng(0)

    def responses(disturbed: Sequence[Layer]) -> list[np.ndarray]:
        weights = Weights()
        for weight in (weight for layer in disturbed for weight in float_weights(layer)):
            factors, shifts = random.uniform(0.5, 1.5, (2, *weight.shape)).astype("float32")
            weights[weight] = to_numpy(weight) * factors + shifts / 10
        calls = eager(forward)(flow.model, flow.example, weights, watch=watched).calls
        found = [call.response for layer_calls in calls.values() for call in layer_calls]
        return [to_numpy(part) for part in tree.flatten(found) if part is not None]

    undisturbed = functools.cache(lambda: responses([]))

    def has_effect(layers: Sequence[Layer]) -> bool:
        return not all(
            np.abs(new - old).max() <= ROUNDING * np.abs(old).max()
            for old, new in zip(undisturbed(), responses(layers), strict=True)
        )

    return culprits(fresh, has_effect)


def layer_states(flow: Flow) -> dict[Layer, State]:
    """Return the state of each layer that has weights of its own. The model may be one of them."""
    layers = [layer for layer in [*flow.layers.values(), flow.model] if own_weights(layer)]
    signs = {
        layer: {sign_of(layer, weight) for weight in parameters(layer)}
        for layer in layers
        if not _is_as_started(layer)
    }
    was_built_here = any(Sign.DRAW in found for found in signs.values())
    stepped = has_stepped(flow.model)
    states = dict.fromkeys(layers, State.STARTED)
    for layer, following in itertools.pairwise([*layers, None]):
        if layer not in signs:
            continue
        # A normalization trains along with the kernel before it.
        is_normalized = kind_of(following).name in ("batch_norm", "normalization")
        has_witness = Sign.CONSTANT in signs[layer] or not parameters(layer)
        has_witness |= is_normalized and signs.get(following) == {Sign.CONSTANT}
        states[layer] = _state(signs[layer], has_witness, was_built_here, stepped)

    trained = [layer for layer in layers if states[layer] is State.TRAINED]
    fresh = [layer for layer in layers if states[layer].is_fresh]
    if trained and fresh:
        states.update(dict.fromkeys(_beneath(flow, fresh, trained), State.BENEATH))
    return states
