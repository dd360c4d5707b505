"""What each output of a model is trained to do, from its loss, its link and its targets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, override

import keras
import numpy as np
from keras import tree

from keras_gabor.inputs.batches import Batch
from keras_gabor.inputs.labels import as_numbers, check_finite_targets, class_indices, sums_to_one
from keras_gabor.network.outputs import Output

# The first word that is part of a loss's name gives its family.
FAMILIES = {
    "categorical": "categorical",
    "kl_divergence": "categorical",
    "binary": "binary",
    "hinge": "binary",
    "dice": "binary",
    "tversky": "binary",
    "error": "regression",
    "huber": "regression",
    "log_cosh": "regression",
    "cosine": "regression",
    "poisson": "regression",
}
# By custom these mark a pixel or a token that has no label.
UNLABELLED = (-1, -100, 255)


def select(values: Any, outputs: Sequence[Output], index: int, name: str) -> Any:
    """Return the targets, the weights or the loss of one output, or None if it has none."""
    if not isinstance(values, Mapping | list | tuple):
        if name == "y" and values is not None and len(outputs) > 1:
            raise ValueError(
                f"The model has the outputs {[output.name for output in outputs]}. Pass `y` as a "
                "list in that order, or as a dict by those names."
            )
        return values
    if isinstance(values, Mapping) and not any(tree.is_nested(v) for v in values.values()):
        names = [output.name for output in outputs]
        if len(values) == len(outputs) == 1:
            return next(iter(values.values()))
        if unknown := [key for key in values if key not in names]:
            raise ValueError(f"`{name}` has the keys {unknown}, but the outputs are {names}.")
        return values.get(names[index])
    flat = tree.flatten(values)
    if len(flat) != len(outputs):
        raise ValueError(f"`{name}` has {len(flat)} parts, but there are {len(outputs)} outputs.")
    return flat[index]


def family_of_loss(loss: Any) -> str | None:
    """Return the family of one of Keras's own losses. That of any other is not known."""
    if loss is None:
        return None
    loss = keras.losses.get(loss)
    function = getattr(loss, "fn", loss)
    if not getattr(function, "__module__", "").startswith("keras.src."):
        return None
    name = getattr(function, "__name__", "")
    return next((family for word, family in FAMILIES.items() if word in name), None)


@dataclasses.dataclass(frozen=True)
class Task:
    """How one output's targets are to be read.

    Attributes:
        family: `"categorical"`, `"binary"` (each channel on its own) or `"regression"`.
        index: The output's place in `outputs`.
        is_sparse: Whether a target is a class index, and not a value for each channel.
        ignored: The class indices that mean "no label".
        follows_loss: Whether the compiled loss is of this family, or of none that is known.
    """

    family: str
    outputs: tuple[Output, ...]
    index: int
    is_sparse: bool
    ignored: tuple[int, ...] = ()
    follows_loss: bool = True

    @property
    def output(self) -> Output:
        return self.outputs[self.index]

    @property
    def width(self) -> int:
        return self.output.shape[-1]

    @property
    def is_per_position(self) -> bool:
        return math.prod(self.output.shape[:-1]) > 1

    @override
    def __str__(self) -> str:
        nouns = {"categorical": "classes", "binary": "yes-or-no label", "regression": "value"}
        plural = "s" if self.family != "categorical" and self.width > 1 else ""
        where = " at each position" if self.is_per_position else ""
        return f"{self.width} {nouns[self.family]}{plural}{where}"

    def read(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return checked targets, and their weights of shape `(examples, *positions)`.

        Class indices have the weights' shape. Other targets add an axis for the channels.
        """
        targets = arranged(self.output, select(batch.y, self.outputs, self.index, "y"))
        positions = targets.shape[:-1]
        weights = np.ones(positions, "float32")
        given = select(batch.weight, self.outputs, self.index, "sample_weight")
        if given is not None:
            given = np.asarray(given, "float32")
            while given.ndim > len(positions):
                given = given.mean(axis=-1)
            weights *= given.reshape(given.shape + (1,) * (len(positions) - given.ndim))
        if self.is_sparse:
            weights[np.isin(targets[..., 0], self.ignored)] = 0
        targets = np.where(
            weights[..., None] > 0, targets, 0
        )  # What has no weight may be anything.
        check_finite_targets(targets)
        if self.is_sparse:
            remedy = " To leave it out, compile the model with that `ignore_class` in its loss."
            return class_indices(targets[..., 0], self.width, remedy), weights
        if self.family == "binary" and np.isin(targets, (-1, 0, 1)).all():
            targets = targets > 0  # A hinge loss takes -1 for "no".
        is_chance = self.family != "regression"
        if is_chance and (targets.min() < 0 or targets.max() > 1.001):
            raise ValueError(
                f"Expected targets from 0 to 1 for {self}. Received: {targets.min():g} to "
                f"{targets.max():g}. For regression, compile the model with its loss first."
            )
        return targets.astype("float32"), weights

    def classes(self, batch: Batch) -> np.ndarray:
        """Return each example's class. Those that have none get the number of classes."""
        targets, weights = self.read(batch)
        targets = targets.reshape(len(weights), -1)
        if self.is_sparse or self.width == 1:
            labels = np.round(targets[:, 0]).astype("int64")
        elif self.family == "categorical":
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


def _family_of_targets(link: str, targets: np.ndarray) -> str:
    if link != "linear":
        return {"softmax": "categorical", "sigmoid": "binary"}[link]
    if targets.shape[-1] > 1 and sums_to_one(targets).all():
        return "categorical"
    return "binary" if np.isin(targets, (0, 1)).all() else "regression"


def find_task(outputs: Sequence[Output], index: int, batch: Batch, loss: Any = None) -> Task | None:
    """Return the task of one output, or None if it has none to read. `loss` is as compiled."""
    output, targets = outputs[index], select(batch.y, outputs, index, "y")
    own_loss = select(loss, outputs, index, "loss")
    if targets is None or (own_loss is None and loss is not None):
        return None
    if own_loss is None or family_of_loss(own_loss) is not None:
        return _task(outputs, index, arranged(output, targets), own_loss)
    try:
        task = _task(outputs, index, arranged(output, targets), own_loss)
        task.read(batch)
    except ValueError:
        return None  # A loss that we do not know may take targets of any form.
    return task


def _task(outputs: Sequence[Output], index: int, targets: np.ndarray, own_loss: Any) -> Task:
    output = outputs[index]
    width = output.shape[-1]
    if targets.shape[1:-1] != output.shape[:-1] or targets.shape[-1] not in (1, width):
        raise ValueError(
            f"The targets do not fit the output, whose shape after the batch is {output.shape}. "
            f"Received: {targets.shape[1:-1]} positions with {targets.shape[-1]} columns. If your "
            "loss takes targets of another form, `initialize` needs `head=False`."
        )
    stated = family_of_loss(own_loss)
    is_sparse = targets.shape[-1] != width
    if is_sparse:
        family = "categorical"
    elif stated is None or output.link == "softmax" or (stated == "categorical" and width == 1):
        family = _family_of_targets(output.link, targets)
    elif stated == "regression" and output.link == "sigmoid":
        family = "binary"  # The same mean, and its link is known.
    else:
        family = stated
    task = Task(family, tuple(outputs), index, is_sparse)
    ignored = getattr(own_loss, "ignore_class", None)
    if ignored is None and own_loss is not None and hasattr(own_loss, "get_config"):
        ignored = own_loss.get_config().get("ignore_class")
    customary = [label for label in UNLABELLED if task.is_per_position and not 0 <= label < width]
    return dataclasses.replace(
        task,
        ignored=tuple(customary if ignored is None else [ignored]),
        follows_loss=not is_sparse or stated in (None, "categorical"),
    )
