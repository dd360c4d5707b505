"""What ties a start to its penalties: the priors that it set, and where its biases began."""

import dataclasses
import weakref
from collections.abc import Iterator

import keras
import numpy as np

from keras_gabor.backend import to_numpy
from keras_gabor.internals import sublayers
from keras_gabor.network.initializers import constant_start, prior_of
from keras_gabor.network.slots import Kernels, Slot
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.regularizers import PriorRegularizer


@dataclasses.dataclass(frozen=True)
class _Record:
    prior: Prior
    bias: np.ndarray | None
    error: float | None


# Kept beside the layers and not on them, so that nothing of it is saved or pickled with a model.
_RECORDS: weakref.WeakKeyDictionary[keras.Layer, dict[str, _Record]] = weakref.WeakKeyDictionary()


def record(slot: Slot, prior: Prior, error: float | None) -> None:
    """Remember a slot's prior, its bias as it is now and, for a regression's head, its error."""
    bias = None if slot.bias is None else np.array(to_numpy(slot.bias))
    _RECORDS.setdefault(slot.layer, {})[slot.part.weight] = _Record(prior, bias, error)


def _record_of(slot: Slot) -> _Record | None:
    return _RECORDS.get(slot.layer, {}).get(slot.part.weight)


def recorded_priors(kernels: Kernels) -> dict[str, Prior]:
    records = {name: _record_of(slot) for name, slot in kernels.slots.items() if slot.trainable}
    return {name: found.prior for name, found in records.items() if found is not None}


def recorded_errors(kernels: Kernels) -> list[float]:
    records = filter(None, map(_record_of, kernels.slots.values()))
    return [found.error for found in records if found.error is not None]


def bias_start(slot: Slot, prior: Prior) -> np.ndarray:
    """Where a bias began, if its kernel began from this prior."""
    found = _record_of(slot)
    if found is not None and found.bias is not None and found.prior == prior:
        return found.bias
    if isinstance(prior, FeatureSpecificPrior):
        return prior.bias
    start = constant_start(slot.owner, slot.bias)
    return np.zeros(slot.shape[-1]) if start is None else start


def bias_prior(slot: Slot, prior: Prior) -> Prior:
    """A bias is normal about its start, with a standard deviation of 1."""
    start = bias_start(slot, prior)
    if start.any():
        return FeatureSpecificPrior(np.zeros((1, len(start))), 1.0, start)
    return VarianceScalingPrior(1.0, "none")


@dataclasses.dataclass(frozen=True)
class Penalty:
    """A regularizer for a slot's kernel or its bias."""

    slot: Slot
    weight: keras.Variable
    regularizer: PriorRegularizer

    @property
    def attribute(self) -> str:
        return self.slot.regularizer if self.weight is self.slot.kernel else "bias_regularizer"


def attach(model: keras.Model, penalties: list[Penalty]) -> None:
    for penalty in penalties:
        penalty.weight.regularizer = penalty.regularizer  # This one acts.
        setattr(penalty.slot.owner, penalty.attribute, penalty.regularizer)  # This one is saved.
    for layer in [model, *sublayers(model, recursive=True)] if penalties else ():
        if isinstance(layer, keras.Model):  # A traced step would go on with the old penalties.
            layer.train_function = layer.test_function = None


def recentred(slot: Slot, prior: Prior) -> Iterator[Penalty]:
    """Replace the penalties that are centred on an earlier fit, and so hold its labels."""
    for weight in (slot.kernel, slot.bias):
        old = None if weight is None else weight.regularizer
        if isinstance(old, PriorRegularizer) and isinstance(prior_of(old), FeatureSpecificPrior):
            new = prior if weight is slot.kernel else bias_prior(slot, prior)
            regularizer = PriorRegularizer(
                new, old.strength, layout=old.layout, saveable=False, in_loss=old.in_loss
            )
            yield Penalty(slot, weight, regularizer)
