"""What a loss does on the real targets, and the loss of a model that was compiled with none."""

import math

import keras
import numpy as np
from keras import losses, ops

from keras_gabor.backend import Tensor, as_tensors, to_numpy
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.families import BERNOULLI, BY_LINK
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.likelihoods.objective import Term
from keras_gabor.likelihoods.probes import ROUNDING

MAX_PROBED_VALUES = 2**18
# The sizes of the made-up logits. The largest is past Huber's bend, and short of any clipping.
PROBE_SIZES = (0.0, 0.5, 1.0, 2.0)
AGREEMENT = 1e-3  # As a share of the probed losses' range.
NUM_EMBEDDING_PROBES = 4  # Any loss may pass one by chance.


class DefaultLoss(keras.Loss):
    """Cross-entropy or squared error, for targets as `Likelihood.read` gives them."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__(name=f"loss_{likelihood.index}")
        self._likelihood = likelihood

    def call(self, targets: Tensor, values: Tensor) -> Tensor:
        likelihood, output = self._likelihood, self._likelihood.output
        values, from_logits = output.arranged(values), output.link == "linear"
        if likelihood.is_regression:
            return losses.mean_squared_error(targets, values)
        if likelihood.family is BERNOULLI:
            return losses.binary_crossentropy(targets, values, from_logits)
        # On PyTorch, the sparse loss has no gradient for a convolution that ends in a softmax.
        if targets.shape[-1] != likelihood.width:
            targets = ops.one_hot(ops.cast(targets[..., 0], "int32"), likelihood.width)
        return losses.categorical_crossentropy(targets, values, from_logits)


def probed_rows(batch: Batch) -> Batch:
    """As many of a batch's rows as are cheap to call a loss on."""
    return batch[: max(MAX_PROBED_VALUES // batch.example_size, 2)]


def loss_value(term: Term, batch: Batch, predictions: np.ndarray) -> float:
    assert term.loss is not None
    targets, weights = term.arrays(batch)
    return float(to_numpy(term.loss(*as_tensors((targets, predictions, weights)))).mean())


def has_closed_form(likelihood: Likelihood, batch: Batch) -> bool:
    """Whether the compiled loss is the family's own on these targets, up to a scale and a shift."""
    objective, output = likelihood.objective, likelihood.output
    term = objective.terms(batch)[likelihood.index]
    if term.loss is None:
        return True
    targets, weights = likelihood.read(batch)
    targets = likelihood.dense(targets)
    noise = np.random.default_rng(0).standard_normal(targets.shape)
    if likelihood.is_regression:
        centre, noise = targets, noise * max(1, np.abs(targets).max())
    else:
        centre = np.zeros_like(targets)
    own, closed = [], []
    for size in PROBE_SIZES:
        logits = centre + size * noise
        values = BY_LINK[output.link].mean(logits) if output.link in BY_LINK else logits
        values = np.moveaxis(values, -1, 1) if output.is_channels_first else values
        own.append(loss_value(term, batch, values.reshape(-1, *objective.shape_of(output))))
        closed.append(np.sum(weights * likelihood.family.losses(logits, targets)))
    if not np.isfinite(own).all() or not np.ptp(own) or not np.ptp(closed):
        return False
    own, closed = ((np.array(values) - values[0]) / np.ptp(values) for values in (own, closed))
    return bool(np.allclose(own, closed, rtol=0, atol=AGREEMENT))


def is_embedding(term: Term, batch: Batch, shape: tuple[int, ...]) -> bool:
    """Whether the loss compares outputs only with one another, so that their order is free."""
    if term.loss is None or len(shape) != 1 or shape[0] < 2:
        return False
    return all(
        math.isclose(
            loss_value(term, batch, points),
            loss_value(term, batch, np.roll(points, 1, axis=-1)),
            rel_tol=ROUNDING,
        )
        for points in np.random.default_rng(0).random((NUM_EMBEDDING_PROBES, len(batch), *shape))
    )
