"""Reading folders and `.npz` files as people keep them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

import keras_gabor as kg
from keras_gabor.data.loading import read

PETS = ("cat", "dog", "eel")


def fill(root, pattern, count=5, names=PETS):
    """Write images whose brightness tells their class. `pattern` has a {} for the class."""
    for label, name in enumerate(names):
        folder = root / pattern.format(name)
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("L", (8, 8), 50 * label + index).save(folder / f"{index}.png")
    return root


def assert_classes(dataset, num_train, num_test, names=PETS):
    assert tuple(dataset.class_names.values()) == names
    for (x, y), count in zip(dataset.splits, (num_train, num_test), strict=True):
        assert np.bincount(y).tolist() == [count] * len(names)
        np.testing.assert_array_equal(x[:, 0, 0, 0] // 50, y)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("archive/top/Train/{}", "archive/top/val/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train/images/{}", "extra/holdout/{}"),
        ("{}/train", "{}/test"),
        ("{}/TrainImages/more", "{}/ValImages"),
        ("train/{}", "other/{}"),
        ("rest/{}", "test/{}"),
    ],
)
def test_splits_are_found_at_any_depth(train, test, tmp_path):
    # The test split is the larger, so that only its name can tell.
    dataset = read(fill(fill(tmp_path, train, 2), test, 3))
    assert_classes(dataset, 2, 3)
    assert not dataset.notes.warnings


@pytest.mark.parametrize("names", [PETS, PETS[:2]])
def test_splits_with_any_names_are_found_by_structure(names, tmp_path):
    fill(fill(tmp_path, "essai/{}", 2, names), "apprentissage/{}", 5, names)
    assert_classes(read(tmp_path), 5, 2, names)
    with pytest.warns(UserWarning, match="inner ones were taken as the classes"):
        kg.data.load(tmp_path)


@pytest.mark.parametrize(
    "names", [("bus", "car", "train"), ("car", "train"), ("a", "test", "train")]
)
def test_a_class_may_have_the_name_of_a_split(names, tmp_path):
    assert_classes(read(fill(tmp_path, "{}", 5, names)), 4, 1, names)


@pytest.mark.parametrize("inner", [("{0}/2020", "{0}/2021"), ("{0}/old_{0}", "{0}/new_{0}")])
def test_folders_inside_classes_are_not_classes(inner, tmp_path):
    assert_classes(read(fill(fill(tmp_path, inner[0]), inner[1])), 8, 2)


def test_an_ambiguous_grid_is_refused(tmp_path):
    fill(fill(tmp_path, "{}/day", 3, PETS[:2]), "{}/night", 3, PETS[:2])
    with pytest.raises(ValueError, match="could be the folders 'cat', 'dog', or .*'day'"):
        read(tmp_path)


def test_splits_without_class_folders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="look like splits"):
        read(fill(tmp_path, "{}", 5, ("train", "test")))


def test_folds_are_not_mixed(tmp_path):
    for pattern, count in {"a/train": 6, "a/val": 2, "b/train": 5, "b/test": 3}.items():
        fill(tmp_path, pattern + "/{}", count)
    assert_classes(read(tmp_path), 6, 2)


def test_whatever_is_left_out_is_named(tmp_path):
    root = tmp_path / "data"
    fill(fill(fill(root, "train/{}", 5, PETS[:2]), "test/{}", 2), "val/{}", 1)
    fill(root, "{}", 4, ["pred"])
    (root / "train/eel").symlink_to(fill(tmp_path, "elsewhere/{}") / "elsewhere/eel")
    (root / "train/fox").mkdir()
    (root / "train/gone").symlink_to(tmp_path / "missing")
    (root / "train/cat/loop").symlink_to(root)
    (root / "train/cat/broken.png").write_text("x")
    (root / "train/dog/photo.heic").write_text("x")
    Image.new("L", (8, 8)).save(root / "train/stray.png")
    dataset = read(root)
    assert_classes(dataset, 5, 2)
    said = " ".join(dataset.notes.warnings)
    for name in ("'val'", "'pred'", "fox", "gone", "loop", "broken.png", ".heic", "stray.png"):
        assert name in said


def test_an_empty_test_split_inside_an_archive_is_named(tmp_path):
    (fill(tmp_path, "top/train/{}") / "top/test/cat").mkdir(parents=True)
    with pytest.warns(UserWarning, match="top/test"):
        kg.data.load(tmp_path)


def test_flat_rows_keep_their_order_and_their_range_for_a_model(colour, tmp_path):
    x, y = np.moveaxis(colour[0], -1, 1) / 255, colour[1]
    rows = x.reshape(12, -1)
    np.savez(tmp_path / "d.npz", x=rows, y=y, x_test=rows, y_test=y)
    dataset = read(tmp_path / "d.npz", rows.shape[1:])
    assert dataset.full_range == (0, 1)
    np.testing.assert_array_equal(dataset.splits[0][0].reshape(12, -1), rows)
    np.testing.assert_array_equal(
        read(tmp_path / "d.npz", x.shape[1:]).splits[0][0] * 255, colour[0]
    )


def test_a_test_split_may_lack_a_class_but_not_add_one(tmp_path):
    fill(fill(tmp_path, "train/{}"), "val/{}", 2, ["DOG"])
    assert kg.data.load(tmp_path, (8, 9, 1))[1][1].tolist() == [1, 1]
    with pytest.raises(ValueError, match="'fox' of 'val' have nothing to train on"):
        read(fill(tmp_path, "val/{}", 2, ["fox"]))


def test_untidy_images_load(tmp_path):
    files = {"a.JPG": "RGB", "b.png": "RGBA", "c.png": "L", "d.gif": "P", "more/e.jpeg": "CMYK"}
    for name, level in (("dark", 40), ("light", 200)):
        (tmp_path / name / "more").mkdir(parents=True)
        for i, (file, mode) in enumerate(files.items()):
            pixels = level + np.random.default_rng(i).integers(-20, 20, (20 + i, 30 - i, 3))
            Image.fromarray(pixels.astype("uint8")).convert(mode).save(tmp_path / name / file)
        Image.fromarray(np.full((20, 20), level * 257, "uint16")).save(tmp_path / name / "f.png")
        for stray in ("notes.txt", ".DS_Store", "._a.JPG"):
            (tmp_path / name / stray).write_text("x")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (x, y), (x_test, y_test) = kg.data.load(tmp_path)
    assert (len(x), len(x_test), x.shape[-1]) == (10, 2, 3)
    np.testing.assert_allclose(x.mean(axis=(1, 2, 3)), np.where(y, 200, 40), atol=6)
    assert sorted(y_test) == [0, 1]


def save_deep_colour(path, pixels):
    """Pillow cannot write 16-bit colour, so this follows the PNG specification."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"])))


@pytest.mark.parametrize(
    ("black", "white", "dtype", "suffix", "channels"),
    [
        (0, 1, "float32", "tif", 1),
        (0, 1023, "uint16", "png", 1),
        (0, 4095, "uint16", "tif", 1),
        (0, 65535, "uint16", "png", 1),
        (-1000, 3000, "int32", "tif", 1),
        (0, 4095, "uint16", "png", 3),
    ],
)
def test_deep_images_keep_every_level(black, white, dtype, suffix, channels, tmp_path):
    ramp = np.linspace(0, 1, 32 * 32 * channels).reshape(32, 32, channels)
    stored = (black + (white - black) * np.stack([ramp / 8, ramp])).astype(dtype)
    for split in ("train", "test"):
        for name, pixels in zip(("dark", "light"), stored, strict=True):
            path = tmp_path / split / name / f"0.{suffix}"
            path.parent.mkdir(parents=True)
            if channels == 3:
                save_deep_colour(path, pixels)
            else:
                Image.fromarray(pixels[..., 0]).save(path)
    (x, _), _ = kg.data.load(tmp_path)
    np.testing.assert_allclose(x, 255 * (stored.astype(float) - black) / (white - black), atol=1e-3)


def test_forms_of_a_wav_file_give_one_signal(tmp_path):
    def tone(hertz, rate=8000, seconds=0.1):
        return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)

    for name, hertz in (("high", 900), ("low", 300)):
        (tmp_path / name).mkdir()
        wave = tone(hertz)
        forms = [
            (8000, (wave * 2**15).astype("int16")),
            (8000, (wave * 2**31).astype("int32")),
            (8000, (wave * 128 + 128).round().astype("uint8")),
            (8000, np.stack([1.5 * wave, 0.5 * wave], axis=1).astype("float32")),
            (44100, tone(hertz, 44100)),
            (8000, np.r_[np.zeros(500), wave, np.zeros(300)]),
            (8000, wave[:780]),
        ]
        for index, form in enumerate(forms):
            wavfile.write(tmp_path / name / f"{index}.WAV", *form)
    (tmp_path / "low/broken.wav").write_bytes(b"RIFF\x04\0\0\0WAVE")
    with pytest.warns(UserWarning, match="broken.wav"):
        splits = kg.data.load(tmp_path, (800, 1))
    x, y = (np.concatenate(parts) for parts in zip(*splits, strict=True))
    assert x.shape == (14, 800, 1)
    expected = np.stack([tone(900), tone(300)])[y]
    np.testing.assert_allclose(x[:, 20:780, 0], expected[:, 20:780], atol=0.01)
    assert read(tmp_path, sample_rate=4000).splits[0][0].shape[1:] == (800, 1)


@pytest.fixture(scope="module")
def colour():
    """Twelve colour images that are smooth, as photographs are, and their labels."""
    (x, _), _ = kg.data.load_sample()
    return np.concatenate([x[:12], x[:12] // 2, 255 - x[:12]], axis=-1), np.arange(12) % 3


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "X_Train Y_Train X_Valid Y_Valid",
        "Xtr ytr Xte yte",
        "data target val_data val_target",
        "arr_0 arr_1 arr_2 arr_3",
        "bilder klassen bilder_2 klassen_2",
    ],
)
def test_arrays_may_have_any_names(keys, colour, tmp_path):
    x, y = colour
    arrays = [x[:9], y[:9], x[9:], y[9:]]
    np.savez(tmp_path / "d.npz", **dict(zip(keys.split(), arrays, strict=True)))
    train, test = kg.data.load(tmp_path / "d.npz")
    for found, expected in zip([*train, *test], arrays, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (np.moveaxis(x, -1, 1), np.eye(3)[y]),
        lambda x, y: (x.reshape(12, -1), y[:, None].astype(float)),
        lambda x, y: (np.moveaxis(x, -1, 1).reshape(12, -1), np.array(PETS)[y]),
        lambda x, y: (np.moveaxis(x, 0, -1), y[None]),
    ],
    ids=["channels first", "flat", "flat planes", "examples last"],
)
def test_forms_of_an_array_give_the_same_images(form, colour, tmp_path):
    np.savez(tmp_path / "clean.npz", *colour)
    np.savez(tmp_path / "other.npz", *form(*colour))
    np.testing.assert_equal(*(kg.data.load(tmp_path / f"{n}.npz") for n in ("clean", "other")))


def test_flat_rows_are_images_or_signals_by_their_content(colour, tmp_path):
    x, y = colour
    sound = np.random.default_rng(0).normal(size=(12, 784))
    for rows, shape in [
        (x[..., 0].reshape(12, -1) / 127 - 1, (28, 28, 1)),
        (sound, (784, 1)),
        (sound.reshape(12, 2, -1), (392, 2)),
    ]:
        np.savez(tmp_path / "d.npz", x=rows, y=y, ids=np.arange(12), class_names=np.array(PETS))
        dataset = read(tmp_path / "d.npz")
        assert dataset.splits[0][0].shape[1:] == shape
        assert tuple(dataset.class_names.values()) == PETS


def test_an_unlabelled_test_array_is_named(colour, tmp_path):
    np.savez(tmp_path / "d.npz", x_train=colour[0], y_train=colour[1], x_test=colour[0])
    with pytest.warns(UserWarning, match="x_test"):
        kg.data.load(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (lambda x, y: {"x": x, "y": y[1:]}, "of one length"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, "Python objects"),
        (lambda x, y: {"x": x, "fine": y, "coarse": y // 2}, "any of 'fine', 'coarse'"),
        (lambda x, y: {"x": x * np.nan, "y": y}, "NaN"),
        (lambda x, y: {"x": x, "y": y, "x_test": x / 255, "y_test": y}, "Scale both splits alike"),
    ],
)
def test_bad_arrays_get_a_message(arrays, message, colour, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays(*colour))
    with pytest.raises(ValueError, match=f"d.npz.*{message}"):
        read(tmp_path / "d.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_named_or_harmless(save, colour, tmp_path):
    path = tmp_path / "d.npz"
    save(path, x=colour[0][:, :8, :8], y=colour[1])
    content, expected = path.read_bytes(), kg.data.load(path)
    damaged = [content[:size] for size in (0, 30, len(content) // 2, len(content) - 1)]
    for index in [*range(0, 200, 3), *range(200, len(content), 7)]:
        damaged.append(content[:index] + bytes([content[index] ^ 255]) + content[index + 1 :])
    messages = []
    for version in damaged:
        path.write_bytes(version)
        try:
            np.testing.assert_equal(kg.data.load(path), expected)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(damaged) / 2
    assert all("d.npz" in message for message in messages)
