"""How one output of a model explains its targets."""

import dataclasses
import math
from typing import Any, Self, override

import keras
import numpy as np

from keras_gabor.inputs.batches import Batch, scale_rows
from keras_gabor.inputs.labels import as_numbers, check_finite_targets, class_indices, sums_to_one
from keras_gabor.likelihoods.families import BERNOULLI, BY_LINK, CATEGORICAL, GAUSSIAN, Family
from keras_gabor.likelihoods.objective import Objective, Term
from keras_gabor.likelihoods.probes import family_of_loss
from keras_gabor.network.initializers import is_built_in
from keras_gabor.network.outputs import Output

# By custom these mark a pixel or a token that has no label.
UNLABELLED = (-1, -100, 255)
MAX_COLUMNS = 32  # More targets are folded into this many, to bound what is measured for each.


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The likelihood of one output. Its parameters are logits or means, with channels last.

    Attributes:
        objective: It finds the output's targets in a batch.
        ignored: The class indices that mean "no label".
        loss_weight: The output's weight in the training loss.
        stddev: In regression, the noise in each channel, or None while that is not known.
    """

    objective: Objective
    output: Output
    family: Family
    ignored: tuple[int, ...] = ()
    loss_weight: float = 1.0
    stddev: np.ndarray | None = None

    @property
    def index(self) -> int:
        return self.output.index

    @property
    def width(self) -> int:
        return self.output.shape[-1]

    @property
    def is_per_position(self) -> bool:
        return math.prod(self.output.shape[:-1]) > 1

    @property
    def is_regression(self) -> bool:
        return self.family is GAUSSIAN

    @property
    def has_one_class(self) -> bool:
        """Whether each example belongs to one class. A single yes-or-no label makes two."""
        is_class = self.family is CATEGORICAL or (self.family is BERNOULLI and self.width == 1)
        return is_class and not self.is_per_position

    @override
    def __str__(self) -> str:
        ending = "es" if self.family is CATEGORICAL else "s"
        noun = self.family.noun + (ending if self.width > 1 else "")
        return f"{self.width} {noun}{' at each position' if self.is_per_position else ''}"

    def through_link(self) -> Self:
        """Return the likelihood of the same mean whose parameters are the output's logits."""
        if not self.is_regression:
            return self
        return dataclasses.replace(self, family=BY_LINK.get(self.output.link, GAUSSIAN))

    def read(self, batch: Batch, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return checked targets, and their weights of shape `(examples, *positions)`.

        The targets add an axis for the channels, which holds one number if it is a class index.

        Args:
            mask: The output's, from `Pass.masks`.
        """
        term = self.objective.terms(batch).get(self.index)
        if term is None:
            raise ValueError("Expected targets. Pass `y`, or a data set that yields them.")
        targets, given = term.arrays(batch)
        targets = arranged(self.output, targets)
        weights = np.ones(targets.shape[:-1], "float32")
        if given is not None:
            given = np.asarray(given, "float32")
            weights = scale_rows(weights, given.mean(tuple(range(weights.ndim, given.ndim))))
        if mask is not None and mask.size == weights.size:
            weights *= mask.reshape(weights.shape)
        is_sparse = targets.shape[-1] != self.width
        if is_sparse and (self.family is not CATEGORICAL or targets.shape[-1] != 1):
            raise ValueError(f"Expected targets for {self}. Received: shape={targets.shape}.")
        if is_sparse:
            weights[np.isin(targets[..., 0], self.ignored)] = 0
        # A target that has no weight may be anything.
        targets = np.where(weights[..., None] > 0, targets, 0)
        check_finite_targets(targets)
        if is_sparse:
            remedy = " To leave it out, compile the model with that `ignore_class` in its loss."
            return class_indices(targets, self.width, remedy), weights
        if self.family is BERNOULLI and np.isin(targets, (-1, 0, 1)).all():
            targets = targets > 0  # A hinge loss takes -1 for "no".
        if not self.is_regression and (targets.min() < 0 or targets.max() > 1.001):
            raise ValueError(
                f"Expected targets from 0 to 1 for {self}. Received: {targets.min():g} to "
                f"{targets.max():g}. For regression, compile the model with its loss first."
            )
        return targets.astype("float32"), weights

    def dense(self, targets: np.ndarray) -> np.ndarray:
        """Give the targets that `read` returned a value for each channel."""
        if targets.shape[-1] == self.width:
            return targets
        return (targets == np.arange(self.width)).astype("float32")

    def columns(self, batch: Batch) -> np.ndarray:
        """Return each example's targets as a short row. Those of many positions are averaged."""
        targets, weights = self.read(batch)
        columns = np.arange(min(self.width, MAX_COLUMNS))
        if targets.shape[-1] != self.width:
            targets = targets % MAX_COLUMNS == columns
        else:
            targets = targets @ (np.arange(self.width)[:, None] % MAX_COLUMNS == columns)
        targets = targets * (weights > 0)[..., None]
        return targets.reshape(len(batch), -1, len(columns)).mean(axis=1)

    def classes(self, batch: Batch) -> np.ndarray:
        """Return each example's class. Those that have none get the number of classes."""
        targets, weights = self.read(batch)
        targets = targets.reshape(len(weights), -1)
        if targets.shape[1] == 1:
            labels = np.round(targets[:, 0]).astype("int64")
        elif self.family is CATEGORICAL:
            labels = targets.argmax(axis=1)
        else:
            labels = np.full(len(targets), self.width)
        return np.where(weights.ravel() > 0, labels, max(self.width, 2))


def arranged(output: Output, targets: Any) -> np.ndarray:
    """Give the targets the output's rank, with channels last. Class indices have one channel."""
    targets = as_numbers(targets)
    rank = len(output.shape) + 1
    if math.prod(output.shape[:-1]) == 1 and targets.size == len(targets) * targets.shape[-1]:
        return targets.reshape(len(targets), *output.shape[:-1], -1)
    if targets.ndim == rank - 1 or targets.size == len(targets):
        return targets.reshape(targets.shape + (1,) * (rank - targets.ndim))[..., :1]
    return np.moveaxis(targets, 1, -1) if output.is_channels_first else targets


def _family(output: Output, targets: np.ndarray, loss: keras.losses.Loss | None) -> Family:
    """The loss decides if it can, then the output's link, and then the targets."""
    width = output.shape[-1]
    of_loss = None if loss is None else family_of_loss(loss, output)
    takes_indices = loss is None or of_loss is CATEGORICAL
    widths = (1, width) if takes_indices else (width,)
    if targets.shape[1:-1] != output.shape[:-1] or targets.shape[-1] not in widths:
        raise ValueError(
            f"The targets do not fit the output, whose shape after the batch is {output.shape}. "
            f"Received: {targets.shape[1:-1]} positions with {targets.shape[-1]} columns. If your "
            "loss takes targets of another form, `initialize` needs `head=False`."
        )
    if targets.shape[-1] != width:
        return CATEGORICAL
    if of_loss is GAUSSIAN or (of_loss is not None and output.link != "softmax"):
        return of_loss
    if output.link in BY_LINK:
        return BY_LINK[output.link]
    if width > 1 and sums_to_one(targets).all():
        return CATEGORICAL
    return BERNOULLI if np.isin(targets, (0, 1)).all() else GAUSSIAN


def _likelihood(objective: Objective, output: Output, term: Term, family: Family) -> Likelihood:
    likelihood = Likelihood(objective, output, family, loss_weight=term.loss_weight)
    ignored = None if term.loss is None else _settings(term.loss).get("ignore_class")
    if ignored is not None:
        return dataclasses.replace(likelihood, ignored=(ignored,))
    if likelihood.is_per_position:
        customary = tuple(label for label in UNLABELLED if not 0 <= label < likelihood.width)
        return dataclasses.replace(likelihood, ignored=customary)
    return likelihood


def _is_built_in(loss: keras.losses.Loss) -> bool:
    function = getattr(loss, "fn", loss)  # Keras wraps a plain function in a class of its own.
    return is_built_in(loss) and getattr(function, "__module__", "").startswith("keras.")


def _settings(loss: keras.losses.Loss) -> dict[str, Any]:
    return vars(loss) | (loss.get_config() if _is_built_in(loss) else {})


def find_likelihood(
    objective: Objective, output: Output, batch: Batch, chosen: Family | None = None
) -> Likelihood | None:
    """Return an output's likelihood, or None if it has no loss or no targets that we can read.

    Args:
        chosen: A family in place of the one that the loss shows. The targets must fit it.
    """
    term = objective.terms(batch).get(output.index)
    if term is None:
        return None
    try:
        family = chosen or _family(output, arranged(output, term.arrays(batch)[0]), term.loss)
        likelihood = _likelihood(objective, output, term, family)
        likelihood.read(batch)
    except ValueError:
        loss = term.loss
        if chosen or loss is None or (_is_built_in(loss) and family_of_loss(loss, output)):
            raise
        return None  # A loss that we do not know may take targets of any form.
    return likelihood
