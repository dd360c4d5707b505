"""Images or sounds in class folders, as people keep them."""

import collections
from pathlib import Path

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.data import images, sounds
from keras_gabor.data.dataset import Dataset, Notes, listed
from keras_gabor.data.layout import find_layout
from keras_gabor.data.tree import Folder, scan

# These are examples too, so leaving them out deserves a warning.
UNREAD_MEDIA = {".aiff", ".dcm", ".flac", ".heic", ".m4a", ".mp3", ".npy", ".ogg", ".opus"}


def _choose_kind(tree: Folder, shape: Shape | None, notes: Notes) -> frozenset[str]:
    """Return the suffixes of images or of sounds, and note the files of other kinds."""
    counts = collections.Counter(path.suffix.lower() for path in tree.all_files)
    num_images, num_sounds = (sum(counts[s] for s in kind.SUFFIXES) for kind in (images, sounds))
    if num_images and num_sounds and shape is not None:
        is_sounds = len(shape) < 3
    else:
        is_sounds = num_sounds > num_images
    chosen = sounds.SUFFIXES if is_sounds else images.SUFFIXES
    if others := sorted(set(counts) - chosen):
        is_media = set(others) & (UNREAD_MEDIA | images.SUFFIXES | sounds.SUFFIXES)
        kinds = listed(f"{counts[suffix]} {suffix or 'with no suffix'}" for suffix in others)
        note = f"Left out the files that are not {'WAV files' if is_sounds else 'images'}: {kinds}."
        (notes.warnings if is_media else notes.remarks).append(note)
    return chosen


def _labels(splits: list[Folder]) -> list[dict[str, int]]:
    """Number each split's class folders in order of name, as Keras does."""
    exact = {name: label for label, name in enumerate(splits[0].children)}
    any_case = {name.casefold(): label for name, label in exact.items()}
    test_names = splits[-1].children
    if unknown := [name for name in test_names if name.casefold() not in any_case]:
        raise ValueError(
            f"The classes {listed(unknown)} of {splits[-1].name!r} have nothing to train on in "
            f"{splits[0].name!r}."
        )
    tested = {name: exact.get(name, any_case[name.casefold()]) for name in test_names}
    return [exact, tested][: len(splits)]


def read_folders(root: Path, shape: Shape | None, sample_rate: int | None) -> Dataset:
    """Return the one or two splits under `root`."""
    notes = Notes()
    tree = scan(root, notes)
    suffixes = _choose_kind(tree, shape, notes)
    splits = find_layout(tree.only(suffixes), notes)
    names = list(splits[0].children)
    if len(names) < 2:
        raise ValueError(
            f"Expected two or more class folders with images or WAV files. Received: {names}. "
            + " ".join([*notes.warnings, *notes.remarks])
        )
    entries = [
        (path, index, labels[name])
        for index, (split, labels) in enumerate(zip(splits, _labels(splits), strict=True))
        for name, folder in split.children.items()
        for path in folder.all_files
    ]
    files = [path for path, _, _ in entries]
    if suffixes == sounds.SUFFIXES:
        examples = sounds.read_sounds(files, shape, sample_rate, notes)
        full_range, stored_range = (-1, 1), None
    else:
        examples, stored_range = images.read_images(files, shape, notes)
        full_range = (0, 255)
    if damaged := [path for path, x in zip(files, examples, strict=True) if x is None]:
        notes.warnings.append(f"Left out {len(damaged):,} unreadable files: {listed(damaged)}.")
    read = [(x, *entry[1:]) for x, entry in zip(examples, entries, strict=True) if x is not None]
    dtype = np.result_type("uint8", *{x.dtype for x, _, _ in read})
    arrays = []
    for index, split in enumerate(splits):
        y = np.array([label for _, split_index, label in read if split_index == index])
        if len(set(y)) < len(split.children):
            raise ValueError(
                f"A class in {split.name!r} holds no readable file. These cannot be read: "
                f"{listed(damaged)}."
            )
        arrays.append(
            (np.stack([x for x, split_index, _ in read if split_index == index], dtype=dtype), y)
        )
    split_names = [f"the folder {split.name!r}" for split in splits]
    return Dataset(arrays, split_names, dict(enumerate(names)), full_range, notes, stored_range)
