"""Which kernels batch norm follows, so that their size has no effect on the model's output."""

import numpy as np

from keras_gabor.network.kinds import is_channels_first
from keras_gabor.network.slots import Kernels
from keras_gabor.network.structure import Structure


def normalized_kernels(kernels: Kernels) -> set[str]:
    """Return the names of the kernels whose output reaches a batch norm at its own scale.

    Each layer is made to output a code of its own, a positive number for each channel. ReLU,
    pooling and dropout pass a code on unchanged, and a sum or a tanh does not.
    """
    if not any(layer.trainable for layer in kernels.of_kind("batch_norm")):
        return set()
    try:
        structure = Structure(kernels.model)
    except ValueError:  # The model cannot be run without data, so nothing is known of it.
        return set()
    random, codes = np.random.default_rng(0), {}
    slots = [slot for slot in structure.called if slot.caller is slot.layer]
    for slot in slots:
        shape = structure.tracer.output_shapes[id(slot.layer)]
        width = shape[1 if is_channels_first(slot.layer) else -1]
        codes[id(slot.layer)] = random.integers(1, 256, width)  # Exact even in bfloat16.
    trace = structure.tracer(given=codes)
    seen = {trace.first_channels[id(norm)] for norm in structure.batch_norms}
    return {slot.name for slot in slots if tuple(codes[id(slot.layer)]) in seen}
