"""Labelled images from an `.npz` file or a folder."""

import zipfile
from pathlib import Path

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.data.folders import MAX_BYTES, Split, read_folders
from keras_gabor.inputs.batches import check_finite
from keras_gabor.inputs.labels import read_labels

TEST_SHARE = 0.2


def _read_npz(path: Path) -> list[Split]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"Expected an .npz file or a folder of class folders. Received: {path}")
    with np.load(path) as file:
        if sum(entry.file_size for entry in file.zip.infolist()) > MAX_BYTES:
            raise ValueError(f"{path} unpacks to more than {MAX_BYTES >> 30} GiB. Use a subset.")
        keys = {key.lower(): key for key in file.files}

        def first(*pairs: tuple[str, str]) -> list[Split]:
            found = [(x, y) for x, y in pairs if x in keys and y in keys]
            return [(file[keys[x]], file[keys[y]]) for x, y in found[:1]]

        train = first(("x_train", "y_train"), ("x", "y"), ("images", "labels"))
        if not train:
            raise ValueError(
                "Expected the arrays x_train and y_train (with x_test and y_test if you have "
                f"them), or x and y. Received: {file.files} in {path}"
            )
        return train + first(("x_test", "y_test"), ("x_val", "y_val"))


def _images(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.ndim not in (3, 4) or x.dtype.kind not in "biuf" or not x.size:
        raise ValueError(
            "Expected images of shape (count, height, width) or (count, height, width, channels). "
            f"Received: shape={x.shape}, dtype={x.dtype}"
        )
    if len(x) != len(y):
        raise ValueError(f"The lengths differ: {len(x)} images and {len(y)} labels.")
    check_finite(x)
    if x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]:  # Channels first, as PyTorch keeps them.
        return np.moveaxis(x, 1, -1)
    return x[..., None] if x.ndim == 3 else x


def _hold_out(x: np.ndarray, y: np.ndarray) -> list[Split]:
    random, test = np.random.default_rng(0), np.zeros(len(y), bool)
    for label in np.unique(y):
        rows = random.permutation(np.flatnonzero(y == label))
        if len(rows) < 2:
            raise ValueError(f"Class {label} has one image. It needs one to train and one to test.")
        test[rows[: max(1, round(TEST_SHARE * len(rows)))]] = True
    return [(x[~test], y[~test]), (x[test], y[test])]


def load(path: str | Path, image_shape: Shape | None = None) -> tuple[Split, Split]:
    """Return `(x_train, y_train), (x_test, y_test)`: images with channels last, and class indices.

    Without a test split, a fixed fifth of each class is held out. Pixel values are not rescaled.

    Args:
        path: An `.npz` file with `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`. Or a
            folder of class folders, or one whose `train` and `test` (or `val`) folders hold those.
        image_shape: The `(height, width, channels)` that a folder's images are brought to. By
            default it is their median size, reduced to at most 64 pixels a side.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}")
    splits = read_folders(path, image_shape) if path.is_dir() else _read_npz(path)
    images = [_images(x, y) for x, y in splits]
    if len({x.shape[1:] for x in images}) > 1:
        raise ValueError(
            f"The training and test images differ in shape: {[x.shape for x in images]}"
        )
    labels = np.concatenate([y for _, y in splits])
    if labels.dtype.kind in "SU":
        labels = np.unique(labels.ravel(), return_inverse=True)[1]
    parts = np.split(read_labels(labels)[0], [len(images[0])])
    splits = list(zip(images, parts, strict=False))
    train, test = splits if len(splits) == 2 else _hold_out(*splits[0])
    return train, test


def load_sample() -> tuple[Split, Split]:
    """Return 3,000 training and 1,000 test images of Fashion-MNIST, as uint8, with no download.

    Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando SE, 2017), under the MIT licence.
    """
    return load(Path(__file__).with_name("fashion_mnist_sample.npz"))
