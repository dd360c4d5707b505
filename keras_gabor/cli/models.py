"""The model under test, and the data in the form that it takes."""

import math
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_gabor.backend import Shape, as_tensors
from keras_gabor.cli.waveforms import waveform_cnn
from keras_gabor.data.dataset import Dataset, Split
from keras_gabor.data.networks import paper_cnn
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.network.slots import check_built
from keras_gabor.network.structure import Structure

MIN_SIDE = 7  # The default CNN has no output for a smaller image.
MAX_REASON_LENGTH = 300  # Keras quotes a model's whole config in some errors.


def _root_cause(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    return " ".join(str(error).split())[:MAX_REASON_LENGTH]


def load_model(path: Path, seed: int) -> keras.Model:
    path = path.expanduser()
    if not path.is_file() or path.suffix != ".keras":
        raise FileNotFoundError(f"Expected a .keras file. Received: {path}")
    # With the seed that built the model, a few layers could get their first draw again, and the
    # others would then look trained beside them. So take one that no user would choose.
    keras.utils.set_random_seed(int(np.random.default_rng(seed).integers(2**31)))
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
    """Return labels as class indices if the model's loss takes those, and else as one-hot rows."""
    width = structure.num_outputs
    if width == 1:
        return labels[:, None].astype("float32")
    # Keras deals out the losses by the targets alone, so anything will do for the inputs.
    terms = Objective.of(structure).terms(Batch(labels, labels))
    indices = np.arange(width + 1) % width  # One more than a row's length, so nothing broadcasts.
    probabilities = np.full((width + 1, width), 1 / width)
    try:
        for term in terms.values():
            if term.loss is not None:
                term.loss(*as_tensors([indices, probabilities]))
    except Exception:  # A loss may refuse them in any way.
        return (labels[:, None] == np.arange(width)).astype("float32")
    return labels


def count_repeats(train: Split, test: Split) -> int:
    """Return how many test examples also stand in the training split."""
    seen = {hash(example.tobytes()) for example in train[0]}
    return sum(hash(example.tobytes()) in seen for example in test[0])
