import json

import numpy as np
import pytest
from helpers import stack
from keras import layers
from PIL import Image

import keras_gabor as kg
from keras_gabor.cli import main

QUICK = ["--runs", "2", "--steps", "3", "--draws", "3"]


@pytest.fixture
def folder(tmp_path):
    """Dark and light images, kept untidily."""
    root, random = tmp_path / "photos", np.random.default_rng(0)
    for name, level in (("dark", 40), ("light", 200)):
        (root / name / "more").mkdir(parents=True)
        for i, (file, mode) in enumerate(
            [
                ("a.JPG", "RGB"),
                ("b.png", "RGBA"),
                ("c.png", "L"),
                ("d.gif", "P"),
                ("more/e.jpeg", "CMYK"),
            ]
        ):
            pixels = level + random.integers(-20, 20, (20 + i, 30 - i, 3))
            Image.fromarray(pixels.astype("uint8")).convert(mode).save(root / name / file)
        Image.fromarray(np.full((20, 20), level * 257, "uint16")).save(root / name / "f.png")
        for stray in ("notes.txt", ".DS_Store", "._a.JPG"):
            (root / name / stray).write_text("x")
    (root / ".ipynb_checkpoints").mkdir()
    (root / "README").write_text("x")
    return root


def test_untidy_folders_load(folder):
    (folder / "dark" / "broken.png").write_text("x")
    with pytest.warns(UserWarning, match="broken.png"):
        (x, y), (x_test, y_test) = kg.data.load(folder)
    assert (len(x), len(x_test), x.shape[-1]) == (10, 2, 3)
    np.testing.assert_allclose(x.mean(axis=(1, 2, 3)), np.where(y, 200, 40), atol=6)
    assert sorted(y_test) == [0, 1]


def test_train_and_test_folders_stay_apart(folder, tmp_path):
    import shutil

    for split in ("Train", "val"):
        shutil.copytree(folder, tmp_path / "archive" / "top" / split)
    shutil.rmtree(tmp_path / "archive" / "top" / "val" / "dark")
    (x, _), (_, y_test) = kg.data.load(tmp_path / "archive", (8, 9, 1))
    assert x.shape == (12, 8, 9, 1)
    assert list(y_test) == [1] * 6


def test_compare_reports_on_a_folder_and_a_model(folder, tmp_path, capsys):
    body = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3),
        layers.Flatten(),
        layers.Dense(1, "sigmoid"),
    ]
    stack(*body, shape=(12, 10, 3)).save(tmp_path / "m.keras")
    out = tmp_path / "new" / "report"
    main(
        [
            "compare",
            "--data",
            str(folder),
            "--model",
            str(tmp_path / "m.keras"),
            "--out",
            str(out),
            *QUICK,
        ]
    )
    assert "Steps to He's" in capsys.readouterr().out
    plans = json.loads((out / "results.json").read_text())["plans"]
    assert list(plans) == ["he", "paper", "gabor"]
    assert plans["gabor"]["curves"]["steps"] == [0, 1, 2, 3]
    assert plans["gabor"]["curves"]["mean"][0] > plans["he"]["curves"]["mean"][0]
    for name in ("curves", "filters", "predictions", "correlations", "scales"):
        with Image.open(out / f"{name}.png") as image:
            assert np.ptp(image) > 0


def test_forms_of_an_npz_prepare_alike(tmp_path):
    from keras_gabor.compare import prepare

    x, y = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype="uint8"), np.arange(20) % 2
    results = []
    for arrays in (
        {"x": x, "y": y},
        {"X_train": x[..., None].astype("float64"), "Y_train": np.eye(2)[y]},
        {"images": x[:, None] / 255, "labels": np.array(["a", "b"])[y]},
        {"x": x, "y": y[:, None] + 1},
    ):
        np.savez(tmp_path / "data.npz", **arrays)
        results.append(prepare(tmp_path / "data.npz", None)[1])
        np.testing.assert_allclose(results[-1][0], results[0][0], atol=1e-6)
        np.testing.assert_array_equal(results[-1][1], results[0][1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing"], "no file or folder"),
        (["--data", "photos/dark"], "two or more class folders"),
        (["--data", "photos/README"], "Expected an .npz"),
        (["--data", "odd.npz"], "x_train and y_train"),
        (["--model", "odd.npz"], ".keras file"),
        (["--runs", "0"], "--runs"),
    ],
)
def test_bad_arguments_get_one_clear_line(arguments, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    np.savez("odd.npz", pictures=np.zeros(3))
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err
    assert not (folder.parent / "keras-gabor-report").exists()
