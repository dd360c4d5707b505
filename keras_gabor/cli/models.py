"""The model under test, and the data in the form that it takes."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.cli.waveforms import waveform_cnn
from keras_gabor.data.dataset import Dataset, Split
from keras_gabor.data.networks import paper_cnn
from keras_gabor.network.freshness import State, layer_states
from keras_gabor.network.slots import check_built
from keras_gabor.network.structure import Structure

MIN_SIDE = 7  # The default CNN has no output for a smaller image.
MAX_REASON_LENGTH = 300  # Keras quotes a model's whole config in some errors.


def _root_cause(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    return " ".join(str(error).split())[:MAX_REASON_LENGTH]


def load_model(path: Path) -> keras.Model:
    path = path.expanduser()
    if not path.is_file() or path.suffix != ".keras":
        raise FileNotFoundError(f"Expected a .keras file. Received: {path}")
    try:
        with warnings.catch_warnings():
            # Every run gets a new optimizer, so the saved one's state does not matter.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model = keras.saving.load_model(path)
    except Exception as error:  # Keras raises many kinds, for damage and for custom objects.
        raise ValueError(
            f"Cannot load {path}, which is damaged or needs code of your own. If that code is a "
            f"loss or a metric, save the model without it. Keras says: {_root_cause(error)}"
        ) from error
    check_built(model)
    return model


def input_shape(model: keras.Model) -> Shape | None:
    """Return the shape of one example, where None is any size, or None if it is not known."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        raise ValueError(f"Expected a model with one input. Received: {len(inputs)} inputs.")
    shape = inputs[0].shape if inputs else (model.get_build_config() or {}).get("input_shape")
    return tuple(shape[1:]) if shape else None


def default_model(dataset: Dataset) -> tuple[keras.Model, str]:
    """Return a network that suits the data, and its name."""
    shape, num_classes = dataset.splits[0][0].shape[1:], len(dataset.class_names)
    if min(shape[:-1]) < MIN_SIDE:
        raise ValueError(
            f"The default networks need {MIN_SIDE} pixels a side, or as many samples. Received: "
            f"examples of shape {shape}. Pass a network of your own with --model."
        )
    if dataset.is_images:
        return paper_cnn(shape, num_classes), "the paper's one-layer CNN"
    return waveform_cnn(shape, num_classes), "a three-layer 1D CNN"


def arranged(x: np.ndarray, wanted: Shape | None) -> np.ndarray:
    """Give examples with channels last the axes that the model takes."""
    if wanted is None:
        return x
    forms = [x, np.moveaxis(x, -1, 1), x.reshape(len(x), math.prod(x.shape[1:]))]
    forms += [x[..., 0], x[..., 0].swapaxes(1, -1)] if x.shape[-1] == 1 else []
    for form in forms:
        sizes = form.shape[1:]
        if len(sizes) == len(wanted) and all(
            size in (None, given) for size, given in zip(wanted, sizes, strict=True)
        ):
            return form
    raise ValueError(f"The model takes examples of shape {wanted}. Received: {x.shape[1:]}")


def class_indices(dataset: Dataset, structure: Structure, keep_numbers: bool) -> list[np.ndarray]:
    """Return each split's labels, numbered from 0 with no gaps where the model needs that."""
    labels, width = np.array(sorted(dataset.class_names)), structure.num_outputs
    if len(labels) > max(width, 2):
        raise ValueError(f"The data has {len(labels)} classes, but the model has {width} outputs.")
    if keep_numbers and labels[-1] < max(width, 2):
        return [y for _, y in dataset.splits]
    return [np.searchsorted(labels, y) for _, y in dataset.splits]


def as_targets(labels: np.ndarray, structure: Structure) -> np.ndarray:
    """Return labels in the form that the model's loss takes."""
    loss, width = getattr(structure.model, "loss", None), structure.num_outputs
    if width == 1:
        return labels[:, None].astype("float32")
    losses = map(keras.losses.get, keras.tree.flatten(loss)) if loss is not None else ()
    names = [getattr(getattr(one, "fn", one), "__name__", "") for one in losses]
    if all("sparse" in name for name in names):
        return labels
    return (labels[:, None] == np.arange(width)).astype("float32")


@dataclasses.dataclass(frozen=True)
class History:
    """What has been done to a model's Dense and convolution layers.

    Attributes:
        trained: The names of those that hold trained weights.
        fresh: The names of those that train and hold nothing learned.
        was_initialized: Whether `initialize` has set any of them.
        reads_with_trained: Whether the first one is trained, so that it expects one input range.
    """

    trained: list[str]
    fresh: list[str]
    was_initialized: bool
    reads_with_trained: bool

    @classmethod
    def of(cls, structure: Structure) -> Self:
        by_layer = layer_states(structure)
        states: dict[Any, State] = {slot: by_layer[id(slot.owner)] for slot in structure.called}
        if not any(slot.trainable for slot in states):
            raise ValueError("The model has no Dense or convolution layer that trains.")
        is_trained = {slot: state is State.TRAINED for slot, state in states.items()}
        return cls(
            [slot.name for slot in states if is_trained[slot]],
            [slot.name for slot in states if slot.trainable and not is_trained[slot]],
            State.SET in states.values(),
            is_trained[structure.called[0]],
        )


def count_repeats(train: Split, test: Split) -> int:
    """Return how many test examples also stand in the training split."""
    seen = {hash(example.tobytes()) for example in train[0]}
    return sum(hash(example.tobytes()) in seen for example in test[0])
