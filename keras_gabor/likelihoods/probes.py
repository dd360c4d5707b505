"""Finding a loss's family by calling it, so that neither its name nor its author matters."""

import math
import warnings

import keras
import numpy as np

from keras_gabor.backend import as_tensors, to_numpy
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL, GAUSSIAN, Family
from keras_gabor.network.outputs import Output

FAR = 5.0  # A shift or a factor that takes a prediction past any hinge, and out of 0 to 1.
ROUNDING = 1e-4  # Losses that differ by less than this share are equal.


def family_of_loss(loss: keras.losses.Loss, output: Output) -> Family | None:
    """Return the family that a loss of this output behaves like, or None if there is none."""

    def value(targets: np.ndarray, predictions: np.ndarray) -> float:
        arrays = [targets, predictions]
        if output.is_channels_first:
            arrays = [np.moveaxis(a, -1, 1) if a.ndim == predictions.ndim else a for a in arrays]
        try:
            with warnings.catch_warnings(action="ignore"):
                return float(to_numpy(loss(*as_tensors(arrays))).mean())
        except Exception:  # A loss may refuse made-up targets in any way.
            return math.nan

    def is_least_at(targets: np.ndarray, step: np.ndarray) -> bool:
        least = value(targets, targets)
        least += ROUNDING * (1 + abs(least))
        return least < value(targets, targets - step) and least < value(targets, targets + step)

    # A regression's best prediction is its target, even one that is no probability. The second
    # test is for a loss that ignores size, such as a cosine.
    shape, width = (2, *output.shape), output.shape[-1]
    random = np.random.default_rng(0)
    large = 2 + random.random(shape)
    if is_least_at(large, large / 4) or is_least_at(-large, random.uniform(-1, 1, shape)):
        return GAUSSIAN

    indices = np.arange(math.prod(shape[:-1])).reshape(shape[:-1]) % 2
    labels = (indices[..., None] == np.arange(width)).astype("float32")
    right, wrong = 0.2 + 0.6 * labels, 0.8 - 0.6 * labels
    at_right = value(labels, right)
    if not at_right < value(labels, wrong):
        # It may take indices. If they are classes, it cannot matter how those are numbered.
        at_right = value(indices, right)
        renumbered = value(width - 1 - indices, right[..., ::-1].copy())
        is_symmetric = width > 1 and np.isclose(renumbered, at_right, rtol=ROUNDING)
        # A contrastive loss asks only which examples share an index, and so ignores this swap.
        is_class = at_right + ROUNDING * abs(at_right) < value(1 - indices, right)
        return CATEGORICAL if is_symmetric and is_class else None
    # Classes compete, so only the differences of logits count, or the ratios of probabilities.
    others = value(labels, right + FAR), value(labels, right * FAR)
    compete = width > 1 and np.isclose(others, at_right, rtol=ROUNDING).any()
    if compete:
        return CATEGORICAL
    # A loss that wants probabilities, where no link makes them, needs the targets' own values.
    wants_values = output.link == "linear" and is_least_at(right, np.full(shape, 0.1))
    return GAUSSIAN if wants_values else BERNOULLI
