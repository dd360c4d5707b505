"""Images in class folders, as people keep them."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from keras_gabor.backend import Shape

Split = tuple[np.ndarray, np.ndarray]
MAX_BYTES = 2**32
MAX_SIDE = 64
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def _classes(root: Path) -> dict[str, list[Path]]:
    """The image files of each folder that has any, at any depth."""
    classes = {
        folder.name: sorted(
            path
            for path in folder.rglob("*")
            if path.suffix.lower() in SUFFIXES
            and path.is_file()
            and not _is_hidden(path.relative_to(root))
        )
        for folder in root.iterdir()
        if folder.is_dir()
    }
    return {name: files for name, files in classes.items() if files}


def _open(path: Path, side: int) -> Image.Image | None:
    """Return the upright 8-bit image, or None if the file is damaged."""
    try:
        with Image.open(path) as file:
            file.draft(None, (side, side))  # A large JPEG then decodes at a fraction of its size.
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype("uint8"))
    return image


def _pixels(path: Path, shape: Shape) -> np.ndarray | None:
    image = _open(path, max(shape))
    if image is None:
        return None
    if image.has_transparency_data and shape[2] != 4:  # Hidden pixels may hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(MODES[shape[2]]).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def _usual_shape(files: list[Path]) -> Shape:
    images = (_open(path, MAX_SIDE) for path in files[:: math.ceil(len(files) / 100)])
    sizes = [image.size[::-1] for image in images if image is not None] or [(1, 1)]
    size = np.median(sizes, axis=0)
    height, width = np.maximum(size * min(1, MAX_SIDE / size.max()), 8).round().astype(int)
    return int(height), int(width), 3


def _read(classes: dict[str, list[Path]], names: list[str], shape: Shape) -> Split:
    files = [(path, names.index(name)) for name in classes for path in classes[name]]
    files.sort(key=lambda item: item[1])
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(lambda item: _pixels(item[0], shape), files))
    if damaged := [str(path) for (path, _), x in zip(files, images, strict=True) if x is None]:
        warnings.warn(f"Left out {len(damaged)} unreadable images: {damaged[:5]}", stacklevel=2)
    labels = [label for (_, label), x in zip(files, images, strict=True) if x is not None]
    if empty := [name for name in classes if names.index(name) not in labels]:
        raise ValueError(f"The class folders {empty} hold no readable image.")
    return np.stack([image for image in images if image is not None]), np.array(labels)


def read_folders(root: Path, image_shape: Shape | None) -> list[Split]:
    """Return the one or two splits under `root`. Classes are numbered in order of name."""
    classes = _classes(root)
    folders = {name.lower(): root / name for name in classes}
    splits = [classes]
    for train in {"train", "training"} & set(folders):
        tests = [n for n in ("test", "testing", "val", "valid", "validation") if n in folders]
        labelled = [split for name in tests if (split := _classes(folders[name]))]
        splits = [_classes(folders[train]), *labelled[:1]]
    if len(classes) == 1 and len(splits[0]) == 1 and _classes(top := root / min(classes)):
        return read_folders(top, image_shape)  # An archive's own top folder.
    # Keras numbers class folders in this order too, so a model's outputs match.
    names = sorted(splits[0])
    if len(names) < 2:
        raise ValueError(
            f"Expected two or more class folders with images in {root}. Received: {names}. "
            f"Images end in {', '.join(sorted(SUFFIXES))}."
        )
    if unknown := sorted(set(splits[-1]) - set(names)):
        raise ValueError(f"The test classes {unknown} have no training images in {root}.")
    if lone := [name for name, files in splits[0].items() if len(files) + len(splits) < 3]:
        raise ValueError(
            f"The classes {lone} have one image. Each needs one to train and one to test."
        )
    files = [path for split in splits for name in sorted(split) for path in split[name]]
    shape = image_shape or _usual_shape(files)
    if len(shape) != 3 or shape[2] not in MODES:
        raise ValueError(f"A folder gives images of 1, 3 or 4 channels. Received: shape={shape}")
    if len(files) * math.prod(shape) > MAX_BYTES:
        raise ValueError(
            f"{len(files)} images of {shape} pass {MAX_BYTES >> 30} GiB. Use a subset."
        )
    arrays = [_read(split, names, shape) for split in splits]
    if image_shape is None and all((x == x[..., :1]).all() for x, _ in arrays):
        return [(x[..., :1].copy(), y) for x, y in arrays]
    return arrays
