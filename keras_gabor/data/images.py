"""Image files as arrays of one shape, with black at 0 and white at 255."""

import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from keras_gabor.backend import Shape
from keras_gabor.data.dataset import Notes, Range, check_size, pixel_range

SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("avif", "bmp", "gif", "jfif", "jp2", "jpe", "jpeg", "jpg", "pbm"),
        *("pgm", "png", "pnm", "ppm", "tga", "tif", "tiff", "webp"),
    )
)
MIN_SIDE, MAX_SIDE = 8, 64  # The default network needs 7 pixels, and is quick up to 64.
NUM_MEASURED = 100  # How many files are opened to find the usual size.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")  # Pillow's names for 16 bits, in each byte order.
LUMA = np.array([0.299, 0.587, 0.114], "float32")  # As in Pillow's conversion to grey.


class Deep(NamedTuple):
    """An image of more than 8 bits, resized, with the extremes that it had before."""

    pixels: np.ndarray
    low: float
    high: float
    is_whole: bool


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    with Image.open(path) as file:
        tiles = []
        for tile in file.tile:
            mode = _raw_mode(tile)
            is_little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
            swapped = mode[:-1] + ("B" if is_little else "L")
            arguments = (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped
            tiles.append(tile._replace(args=arguments))
        file.tile = tiles
        return np.asarray(ImageOps.exif_transpose(file))


def _decode(path: Path, side: int) -> Image.Image | np.ndarray | None:
    """Return an upright 8-bit image, the values of a deeper one, or None for a damaged file."""
    try:
        with Image.open(path) as file:
            modes = list(map(_raw_mode, file.tile))
            file.draft(None, (side, side))  # A large JPEG then decodes at a fraction of its size.
            image = ImageOps.exif_transpose(file)
        if modes and all(map(DEEP_COLOUR.fullmatch, modes)):
            return (256 * np.asarray(image, "uint16") + _low_bytes(path))[..., :3]
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)[..., None]
        return values if np.isfinite(values).all() else None
    return image


def _resized(image: Image.Image, shape: Shape) -> np.ndarray:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _read(path: Path, shape: Shape) -> np.ndarray | Deep | None:
    image = _decode(path, max(shape))
    if isinstance(image, np.ndarray):
        planes = np.moveaxis(image.astype("float32"), -1, 0)
        pixels = np.stack([_resized(Image.fromarray(plane), shape) for plane in planes], axis=-1)
        return Deep(pixels, float(image.min()), float(image.max()), image.dtype.kind != "f")
    if image is None:
        return None
    if image.has_transparency_data and shape[2] != 4:  # Hidden pixels may hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _resized(image.convert(MODES[shape[2]]), shape).reshape(shape)


def _usual_shape(sizes: list[Shape]) -> Shape:
    size = np.median(sizes or [(1, 1)], axis=0)
    height, width = np.maximum(size * min(1, MAX_SIDE / size.max()), MIN_SIDE).round()
    return int(height), int(width), 3


def _image_shape(wanted: Shape | None) -> Shape | None:
    """Return the image that a model's input holds, which may be flat or have channels first."""
    if wanted is None:
        return None
    if len(wanted) == 1:
        squares = [(math.isqrt((wanted[0] or 0) // c),) * 2 + (c,) for c in (1, 3)]
        return next((shape for shape in squares if math.prod(shape) == wanted[0]), None)
    shape = (*wanted, 1) if len(wanted) == 2 else wanted
    if len(shape) == 3 and shape[0] in MODES and shape[2] not in MODES:
        shape = (*shape[1:], shape[0])
    if len(shape) != 3 or shape[2] not in MODES:
        raise ValueError(f"A folder gives images of 1, 3 or 4 channels. Received: shape={wanted}")
    return shape[0] or MAX_SIDE, shape[1] or MAX_SIDE, shape[2]


def _shared_range(images: list[Deep]) -> Range:
    """Return one black and one white for all, so that a dark image stays darker than the rest."""
    low, high = min(image.low for image in images), max(image.high for image in images)
    return pixel_range(low, high, images[0].is_whole) or (min(low, 0), max(high, low + 1e-30))


def _levelled(image: Deep, stored: Range, channels: int) -> np.ndarray:
    pixels = (image.pixels - np.float32(stored[0])) * np.float32(255 / (stored[1] - stored[0]))
    if channels == 1:
        return pixels if pixels.shape[-1] == 1 else (pixels @ LUMA)[..., None]
    colour = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return np.pad(colour, [(0, 0), (0, 0), (0, channels - 3)], constant_values=255)


def read_images(
    files: list[Path], wanted: Shape | None, notes: Notes
) -> tuple[list[np.ndarray | None], Range | None]:
    """Return each file's pixels, or None if it is damaged, and the stored range of deep images.

    Pixels are uint8, or float32 for an image of more than 8 bits.
    """
    sizes, bytes_per_value = [], 1
    for path in files[:: math.ceil(len(files) / NUM_MEASURED)]:
        sample = _decode(path, MAX_SIDE)
        if isinstance(sample, np.ndarray):
            sizes.append(sample.shape[:2])
            bytes_per_value = 4
        elif sample is not None:
            sizes.append(sample.size[::-1])
    given = _image_shape(wanted)
    shape = given or _usual_shape(sizes)
    num_bytes = len(files) * math.prod(shape) * bytes_per_value
    check_size(num_bytes, f"{len(files):,} images of shape {shape}")
    if any(size != shape[:2] for size in sizes):
        notes.remarks.append(f"The images were resized to {shape[0]}×{shape[1]} pixels.")
    with ThreadPoolExecutor() as pool:
        images: list[Any] = list(pool.map(lambda path: _read(path, shape), files))
    stored = None
    for is_whole in (True, False):  # Whole numbers and floats each have their own white.
        deep = {
            i: x for i, x in enumerate(images) if isinstance(x, Deep) and x.is_whole == is_whole
        }
        if deep:
            stored = _shared_range(list(deep.values()))
            notes.remarks.append(
                f"{len(deep):,} images have more than 8 bits. All their levels were kept, with "
                f"{stored[0]:g} as black and {stored[1]:g} as white."
            )
            for index, image in deep.items():
                images[index] = _levelled(image, stored, shape[2])
    if given is None and all(x is None or (x == x[..., :1]).all() for x in images):
        images = [None if x is None else x[..., :1] for x in images]
    return images, stored
