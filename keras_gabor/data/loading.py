"""Labelled images or signals from an `.npz` file or a folder."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.data.archives import read_archive
from keras_gabor.data.dataset import Dataset, Split, listed
from keras_gabor.data.folders import read_folders

SAMPLE = Path(__file__).with_name("fashion_mnist_sample.npz")
TEST_SHARE = 0.2


def _with_a_test_split(dataset: Dataset) -> Dataset:
    [(x, y)] = dataset.splits
    if lone := [dataset.class_names[int(i)] for i in np.flatnonzero(np.bincount(y) == 1)]:
        raise ValueError(
            f"The classes {listed(lone)} have one example. Each needs one to train and one to test."
        )
    random, is_test = np.random.default_rng(0), np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = random.permutation(np.flatnonzero(y == label))
        is_test[rows[: max(1, round(TEST_SHARE * len(rows)))]] = True
    return dataclasses.replace(
        dataset,
        splits=[(x[~is_test], y[~is_test]), (x[is_test], y[is_test])],
        split_names=["four fifths of each class", "the other fifth, as there is no test split"],
    )


def read(path: str | Path, shape: Shape | None = None, sample_rate: int | None = None) -> Dataset:
    """Return a training and a test split, with their class names and the notes on the reading."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}")
    try:
        if path.is_dir():
            dataset = read_folders(path, shape, sample_rate)
        else:
            dataset = read_archive(path, shape)
        return dataset if len(dataset.splits) == 2 else _with_a_test_split(dataset)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {str(error).strip()}") from error


def load(path: str | Path, image_shape: Shape | None = None) -> tuple[Split, Split]:
    """Read labelled images or signals from a file or a folder.

    Without a test split, a fixed fifth of each class is held out. An `.npz` file's values are
    left as they are. Image files give pixels from 0 to 255: uint8, or float32 if any image has
    more than 8 bits. WAV files give float32 from -1 to 1. A warning names whatever was left out.

    Args:
        path: An `.npz` file of examples and labels, a folder of class folders of images or WAV
            files, or a folder of splits that hold those.
        image_shape: The `(height, width, channels)` that a folder's images are brought to, or the
            `(samples, channels)` of its sounds. By default images get their median size, reduced
            to at most 64 pixels a side.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: inputs with channels last, and class indices.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        ValueError: If the data is damaged or over 4 GiB, or its classes or splits are unclear.

    Example:
        >>> from importlib import resources
        >>> path = resources.files("keras_gabor.data") / "fashion_mnist_sample.npz"
        >>> (x_train, y_train), (x_test, y_test) = kg.data.load(path)
    """
    dataset = read(path, None if image_shape is None else tuple(image_shape))
    for warning in dataset.notes.warnings:
        warnings.warn(warning, stacklevel=2)
    train, test = dataset.splits
    return train, test


def load_sample() -> tuple[Split, Split]:
    """Load 3,000 training and 1,000 test images of Fashion-MNIST, as uint8, with no download.

    Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando SE, 2017), under the MIT licence.

    Returns:
        `(x_train, y_train), (x_test, y_test)`, as `load` does.

    Example:
        >>> (x_train, y_train), (x_test, y_test) = kg.data.load_sample()
        >>> x_train.shape
        (3000, 28, 28, 1)
    """
    return load(SAMPLE)
