"""Keeping the labels that `fit` validates on out of a start.

A callback never sees the data. So until its first `fit` has run, a started model has a `fit` of
its own, which looks at the arguments and then calls Keras's.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_gabor.backend import is_float
from keras_gabor.inputs.batches import Batch, Data, is_stream
from keras_gabor.network.freshness import checksum
from keras_gabor.network.optimizers import has_stepped
from keras_gabor.start.sampling import Sample

# Evenly spaced and ending on the last row, so they find any split, and any other run of held-out
# rows that is over 0.4% of the data.
NUM_FINGERPRINTS = 256
MAX_HASHED_VALUES = 2**22  # At a time, and in all for the fingerprints of large examples.
MIN_FINGERPRINTS = 32  # These still find a run of 3%.
CANNOT_REDO = (
    "`initialize` was fitted to examples that this `fit` validates on, so the scores would be too "
    "high. The start cannot be made again, since some of its layers have been changed or must now "
    "be kept. Pass `initialize` the same `validation_split`, or only the training rows."
)


def _hashes(x: Any) -> set[int]:
    """A number for each example, which is the same whatever the type of its numbers."""

    def column(array: np.ndarray) -> list[bytes | tuple[Any, ...]]:
        if array.dtype.kind in "biu" or is_float(array):
            return [row.tobytes() for row in array.astype("float32", copy=False)]
        return [tuple(np.ravel(row)) for row in array]

    return set(map(hash, zip(*map(column, tree.flatten(x)), strict=True)))


def fingerprints(data: Data, sample: Sample) -> set[int]:
    """Return the hashes of some of the examples that a start was fitted to."""
    count = np.clip(
        MAX_HASHED_VALUES // data.first().example_size, MIN_FINGERPRINTS, NUM_FINGERPRINTS
    )
    if data.is_stream:
        batches = [batch for _, batch in sample.balanced(count).examples.batches(count)]
    else:
        arrays = Batch(next(data.epoch()).x)
        batches = [arrays[np.unique(np.linspace(0, len(arrays) - 1, count, dtype="int64"))]]
    return set().union(*(_hashes(batch.x) for batch in batches))


def _found_in(data: Data, hashes: set[int]) -> set[int]:
    arrays = Batch(next(data.epoch()).x)
    size = MAX_HASHED_VALUES // arrays.example_size + 1
    parts = (arrays[start : start + size] for start in range(0, len(arrays), size))
    return set().union(*(hashes & _hashes(part.x) for part in parts))


def _split(model: keras.Model, arguments: Mapping[str, Any]) -> tuple[Data, Data] | None:
    """Return the training and the validation data of a call of `fit`, if both are arrays."""
    x, y, held_out = (arguments.get(name) for name in ("x", "y", "validation_data"))
    share = arguments.get("validation_split") or 0.0
    has_arrays = isinstance(held_out, tuple | list) or (held_out is None and share)
    if y is None or is_stream(x) or not has_arrays:
        return None
    data = Data(model, x, y, arguments.get("sample_weight"), arguments.get("class_weight"))
    if held_out is not None:
        return data, Data(model, held_out[0])
    training, validation = data.split(share)
    assert validation is not None
    return training, validation


@dataclasses.dataclass(eq=False)
class Guard:
    """Stands in for a model's `fit`.

    Attributes:
        hashes: The start's `fingerprints`.
        checksums: Those of the layers that the start set.
        redo: Makes the same start again, from other data.
    """

    model: keras.Model
    hashes: set[int]
    checksums: Mapping[keras.Layer, int]
    redo: Callable[[Data], None]

    def install(self) -> None:
        functools.update_wrapper(self, type(self.model).fit.__get__(self.model))
        vars(self.model)["fit"] = self  # Through `vars`, or Keras would track it as a part.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fit = type(self.model).fit
        names = list(inspect.signature(fit).parameters)[1:]
        if "x" not in names:  # A subclass passes its `*args` on.
            names = list(inspect.signature(keras.Model.fit).parameters)[1:]
        self._check(dict(zip(names, args, strict=False)) | kwargs)
        history = fit(self.model, *args, **kwargs)
        remove_guard(self.model)
        return history

    def _check(self, arguments: Mapping[str, Any]) -> None:
        if has_stepped(self.model) or (split := _split(self.model, arguments)) is None:
            return
        training, validation = split
        held_out = _found_in(validation, self.hashes)
        # An example that also trains is no leak of ours.
        if not held_out or held_out == _found_in(training, held_out):
            return
        are_unchanged = [checksum(layer) == old for layer, old in self.checksums.items()]
        if not any(are_unchanged):  # Other weights have been loaded.
            return
        if not all(are_unchanged):
            raise ValueError(CANNOT_REDO)
        self.redo(training)
        if arguments.get("verbose", "auto"):
            print(
                "keras_gabor: `initialize` had seen the validation examples, so it ran again on "
                "the training rows. Pass it `validation_split` to save that time."
            )


def remove_guard(model: keras.Model) -> None:
    if isinstance(vars(model).get("fit"), Guard):
        del vars(model)["fit"]
