"""Which layers of a saved model are untrained.

`initialize` keeps a loaded layer unless it is surely fresh, since an error would erase training.
The command changes no file, so it can afford to go by what is likely.
"""

import dataclasses
from typing import Self

import keras

from keras_gabor.network.freshness import State, layer_states, remember_start
from keras_gabor.network.structure import Structure


def _likely_fresh(structure: Structure) -> list[keras.Layer]:
    """The layers that only the program which built them can know to be untrained."""
    states = layer_states(structure)
    unsure = [layer for layer in states if states[layer] is State.UNSURE and layer.trainable]
    if State.TRAINED not in states.values():
        return unsure
    # Training would have moved a bias. Without one, only a head is likely to be new.
    heads = [output.head.owner for output in structure.outputs if output.head]
    return [layer for layer in unsure if layer in heads or getattr(layer, "bias", None) is not None]


@dataclasses.dataclass(frozen=True)
class History:
    """The names of a model's Dense and convolution layers that train, by what they hold.

    Attributes:
        kept: Those that are trained or set by hand, or lie beneath a trained one.
        fresh: Those that hold nothing learned.
        presumed: Those of the fresh that `initialize` would keep, if it got the loaded model.
        first_is_fresh: Whether the first layer, frozen or not, suits any range of inputs.
    """

    kept: list[str]
    fresh: list[str]
    presumed: list[str]
    first_is_fresh: bool

    @classmethod
    def settle(cls, structure: Structure) -> Self:
        """Judge each layer, so that every later start treats it as its own program would."""
        slots = [slot for slot in structure.called if slot.trainable]
        if not slots:
            raise ValueError("The model has no Dense or convolution layer that trains.")
        likely = _likely_fresh(structure)
        for layer in likely:
            remember_start(layer)
        states = layer_states(structure)  # It still keeps those that a trained layer depends on.
        fresh = [slot for slot in slots if states[slot.owner].is_fresh]
        return cls(
            kept=[slot.name for slot in slots if slot not in fresh],
            fresh=[slot.name for slot in fresh],
            presumed=[slot.name for slot in fresh if slot.owner in likely],
            first_is_fresh=states[structure.called[0].owner].is_fresh,
        )

    @property
    def needs_restart(self) -> bool:
        """Whether `initialize` needs `restart=True` to give the loaded model our start."""
        return not self.fresh or bool(self.presumed and not self.kept)
