"""What `initialize` set on each layer, remembered for as long as the layer lives."""

import weakref
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import to_numpy
from keras_gabor.network.initializers import constant_start
from keras_gabor.network.marks import marked_bits
from keras_gabor.network.slots import Kernels, Slot
from keras_gabor.priors.base import Prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior

# Kept beside the layers and not on them, so that nothing of it is saved or pickled with a model.
_RECORDS: weakref.WeakKeyDictionary[Any, dict[str, tuple[Prior, np.ndarray | None]]] = (
    weakref.WeakKeyDictionary()
)


def record(slot: Slot, prior: Prior) -> None:
    """Remember a slot's prior, and its bias as it is now."""
    bias = None if slot.bias is None else np.array(to_numpy(slot.bias))
    _RECORDS.setdefault(slot.layer, {})[slot.part.weight] = (prior, bias)


def _recorded(slot: Slot) -> tuple[Prior | None, np.ndarray | None]:
    return _RECORDS.get(slot.layer, {}).get(slot.part.weight, (None, None))


def recorded_priors(kernels: Kernels) -> dict[str, Prior]:
    priors = {name: _recorded(slot)[0] for name, slot in kernels.slots.items() if slot.trainable}
    return {name: prior for name, prior in priors.items() if prior is not None}


def bias_start(slot: Slot, prior: Prior) -> np.ndarray:
    """Where a bias began, if its kernel began from this prior."""
    recorded, bias = _recorded(slot)
    if bias is not None and recorded == prior:
        return bias
    if isinstance(prior, FeatureSpecificPrior):
        return prior.bias
    if recorded is None and marked_bits(np.asarray(ops.convert_to_numpy(slot.bias))):
        return to_numpy(slot.bias)  # The model was initialized, saved and loaded.
    start = constant_start(slot.owner, slot.bias)
    return np.zeros(slot.bias.shape) if start is None else start


def bias_prior(slot: Slot, prior: Prior) -> Prior:
    """A bias is normal about its start, with a deviation of 1."""
    start = bias_start(slot, prior)
    if start.any():
        return FeatureSpecificPrior(np.zeros((1, len(start))), 1.0, start)
    return VarianceScalingPrior(1.0, "none")
