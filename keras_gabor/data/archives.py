"""Labelled examples in an `.npz` file, whatever its arrays are called."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.data.dataset import Dataset, Notes, Range, check_size, listed, pixel_range
from keras_gabor.data.roles import role_of, words
from keras_gabor.data.shapes import channels_last
from keras_gabor.inputs.batches import check_finite
from keras_gabor.inputs.labels import read_labels, sums_to_one

type Arrays = dict[str, np.ndarray]
INPUT_WORDS = ("x", "im", "data", "feature", "input", "signal", "audio", "wave", "sample")
LABEL_WORDS = ("y", "label", "lbl", "target", "class", "categor")
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, tokenize.TokenError)


def _open(path: Path) -> tuple[Arrays, list[str]]:
    """Return the arrays, and the names of those that hold Python objects."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("Expected an .npz file or a folder of class folders.")
        file.seek(0)
        arrays, pickled = {}, []
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                entries = zipfile.ZipFile(file).infolist()
                check_size(sum(entry.file_size for entry in entries), "Its arrays")
                for key in archive.files:
                    try:
                        arrays[key] = np.asarray(archive[key])
                    except ValueError as error:
                        if "allow_pickle" not in str(error):
                            raise EOFError(error) from error
                        pickled.append(key)  # Unpickling could run any code.
        except DAMAGE as error:
            raise ValueError(f"The file is damaged ({error}). Save or copy it again.") from error
    return arrays, pickled


def _is_labels(array: np.ndarray) -> bool:
    if array.ndim == 1 or (array.ndim == 2 and 1 in array.shape):
        return True
    return array.ndim == 2 and array.dtype.kind in "biuf" and bool(sums_to_one(array).all())


def _count(labels: np.ndarray) -> int:
    return labels.size if 1 in labels.shape else len(labels)


def _hinted(keys: list[str], hints: tuple[str, ...]) -> list[str]:
    """Narrow the keys to those with a telling word, if there are any."""
    telling = [key for key in keys if any(word.startswith(hints) for word in words(key))]
    return telling or keys


def _pairs(arrays: Arrays) -> list[tuple[str, str]]:
    """Match inputs with labels of their length, the largest inputs first."""
    labels = [key for key, array in arrays.items() if _is_labels(array)]
    numeric = [
        key for key, array in arrays.items() if array.ndim > 1 and array.dtype.kind in "biuf"
    ]
    inputs = _hinted([key for key in numeric if key not in labels], INPUT_WORDS)
    pairs = []
    for key in sorted(inputs, key=lambda key: -arrays[key].size):
        x = arrays[key]
        # MATLAB's files have the examples on the last axis.
        matches = [y for y in labels if _count(arrays[y]) == len(x)] or [
            y for y in labels if _count(arrays[y]) == x.shape[-1]
        ]
        matches = _hinted(matches, LABEL_WORDS)
        matches = [y for y in matches if not {"name", "names"} & set(words(y))] or matches
        num_alike = sum(arrays[other].shape == x.shape for other in inputs)
        if len(matches) > num_alike:
            raise ValueError(
                f"The labels of {key!r} could be any of {listed(matches)}. Save only one of them."
            )
        if matches:
            pairs.append((key, matches[0]))
            labels.remove(matches[0])
    return pairs


def _choose(arrays: Arrays) -> list[tuple[str, str]]:
    """Return the keys of the training split, and of any test split."""
    found = {
        role: _pairs({key: array for key, array in arrays.items() if role_of(key) == role})
        for role in ("train", "test", "validation", None)
    }
    held_out = found["test"] + found["validation"]
    if found["train"]:
        return found["train"][:1] + held_out[:1]
    if found[None]:
        return found[None][:1] + (held_out + found[None][1:])[:1]
    return held_out[:2]


def _class_indices(
    parts: list[np.ndarray], unused: Arrays
) -> tuple[list[np.ndarray], dict[int, str]]:
    """Return each split's class indices, and the classes' names."""
    parts = [y.ravel() if 1 in y.shape else y for y in parts]
    parts = [read_labels(y)[0] if y.ndim == 2 else y for y in parts]
    labels = np.concatenate(parts)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U" or (labels.dtype.kind in "if" and set(labels) == {-1, 1}):
        values, indices = np.unique(labels, return_inverse=True)
        names = dict(enumerate(map(str, values)))
    else:
        indices, count = read_labels(labels)
        lists = [a for a in unused.values() if a.dtype.kind == "U" and a.shape == (count,)]
        names = {int(i): str(lists[0][i] if lists else i) for i in np.unique(indices)}
    return np.split(indices, [len(parts[0])])[: len(parts)], names


def _full_range(inputs: list[np.ndarray]) -> Range | None:
    low, high = min(float(x.min()) for x in inputs), max(float(x.max()) for x in inputs)
    if inputs[0].ndim == 3:
        return (-(2**15), 2**15) if inputs[0].dtype == "int16" else None
    return pixel_range(low, high, is_pixel_type=inputs[0].dtype == "uint8")


def read_archive(path: Path, shape: Shape | None) -> Dataset:
    """Return the one or two splits of an `.npz` file."""
    arrays, pickled = _open(path)
    notes, keys = Notes(), _choose(arrays)
    objects = (
        f"The arrays {listed(pickled)} hold Python objects, which are unsafe to read. Save "
        "numbers or text, as `labels.astype(str)` gives."
    )
    if not keys:
        shapes = {key: array.shape for key, array in arrays.items()}
        raise ValueError(
            "Expected examples and class labels of one length, such as the arrays x_train and "
            f"y_train, or x and y. Received: {shapes}. " + (objects if pickled else "")
        )
    unused = {key: array for key, array in arrays.items() if not any(key in pair for pair in keys)}
    if len(keys) == 1 and any(role_of(key) == "test" for key in pickled):
        raise ValueError(objects)
    if left := [*unused, *pickled]:
        is_split = any(role_of(key) or arrays.get(key, np.zeros(0)).ndim > 1 for key in left)
        note = f"These arrays were not used as examples or labels: {listed(left)}."
        (notes.warnings if is_split else notes.remarks).append(note)
    labels, names = _class_indices([arrays[y] for _, y in keys], unused)
    inputs = [
        arrays[x] if len(arrays[x]) == len(y) else np.moveaxis(arrays[x], -1, 0)
        for (x, _), y in zip(keys, labels, strict=True)
    ]
    if any(x.ndim > 4 or not x.size for x in inputs) or len({x.shape[1:] for x in inputs}) > 1:
        raise ValueError(
            "Expected images, signals or flat rows, of one shape in both splits. Received: "
            f"{[x.shape for x in inputs]}"
        )
    check_finite(inputs, "examples")
    inputs = channels_last(inputs, shape, notes)
    ranges = [_full_range([x]) for x in inputs]
    if len({extremes == (0, 1) for extremes in ranges if extremes}) > 1:
        raise ValueError(
            f"The values of {keys[0][0]!r} reach {inputs[0].max():g}, and those of {keys[1][0]!r} "
            f"reach {inputs[1].max():g}. Scale both splits alike."
        )
    splits = list(zip(inputs, labels, strict=True))
    split_names = [f"the arrays {listed(pair)}" for pair in keys]
    return Dataset(splits, split_names, names, _full_range(inputs), notes)
