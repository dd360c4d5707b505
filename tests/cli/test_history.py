"""Which layers of a saved model `compare` sets, and the call that it recommends."""

import json

import keras
import numpy as np
import pytest
from helpers import LOSS, assert_same, stack, trained
from keras import layers

import keras_gabor as kg
from keras_gabor.cli import models
from keras_gabor.cli.history import History
from keras_gabor.cli.main import main
from keras_gabor.cli.runs import Bench
from keras_gabor.network.structure import Structure

SOBEL = np.outer([1, 2, 1], [1, 0, -1]).astype("float32")


def loaded(model, folder, data):
    """Return the bench that the command makes of the model's file."""
    model.save(folder / "m.keras")
    structure = Structure(models.load_model(folder / "m.keras", seed=0), data[0])
    bench = Bench(structure, History.settle(structure), seed=0)
    bench.use(data, data)
    return bench


def actions(notes):
    changed = {key: note.action for key, note in notes.items() if note.action != "kept"}
    return {getattr(key, "name", key): action for key, action in changed.items()}


def network(use_bias=True, **stem):
    return stack(
        layers.Conv2D(4, 3, 2, activation="relu", use_bias=use_bias, name="stem", **stem),
        layers.Conv2D(8, 3, activation="relu", use_bias=use_bias, name="hidden"),
        layers.Flatten(),
        layers.Dense(10, use_bias=use_bias, name="head"),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_bias": False},
        {"kernel_initializer": kg.GaborInitializer()},
        {"kernel_initializer": kg.GaborInitializer(), "use_bias": False},
        {"kernel_initializer": "orthogonal"},
    ],
)
def test_an_untrained_model_is_started_as_in_its_own_program(options, fashion, tmp_path):
    model = network(**options)
    bench = loaded(model, tmp_path, fashion[0])
    own = kg.initialize(model, *fashion[0])
    draft, expected = bench.start("gabor", 0)[0], actions(own.layers)
    assert [slot.name for slot in draft.priors] == list(own)
    assert expected.items() <= actions(draft.notes).items()
    assert (bench.history.kept, bench.history.first_is_fresh) == ([], True)
    # The recommended call does as much to the loaded model.
    again = keras.saving.load_model(tmp_path / "m.keras")
    start = kg.initialize(again, *fashion[0], restart=bench.history.needs_restart)
    assert expected.items() <= actions(start.layers).items()


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_backbone_under_a_tiny_head_is_kept(use_bias, fashion, tmp_path):
    x, y = fashion[0]
    whole = trained(network(use_bias), x, y, keras.optimizers.Adam(0.01), epochs=2)
    top = [layers.GlobalAveragePooling2D(), layers.Dense(2, use_bias=use_bias, name="new")]
    bench = loaded(stack(*whole.layers[:2], *top), tmp_path, (x, y % 2))
    assert (bench.history.kept, bench.history.needs_restart) == (["stem", "hidden"], False)
    for priors in (None, "gabor"):
        start, _ = bench.start(priors, 1)
        assert list(actions(start.notes)) == ["new"]
        assert_same(map(start.value, bench.model.weights[:2]), whole.weights[:2])


def test_a_model_that_was_saved_after_initialize_needs_a_restart(fashion, tmp_path):
    model = network()
    kg.initialize(model, *fashion[0])
    history = loaded(model, tmp_path, fashion[0]).history
    assert (history.fresh, history.needs_restart) == ([], True)


def test_filters_set_by_hand_stay_and_the_report_says_where_to_call(fashion, tmp_path):
    model = network(use_bias=False)
    model.layers[0].kernel.assign(np.stack([SOBEL, SOBEL.T, -SOBEL, -SOBEL.T], -1)[:, :, None])
    model.compile("adam", LOSS)
    bench = loaded(model, tmp_path, fashion[0])
    assert list(actions(bench.start("gabor", 0)[0].notes)) == ["hidden", "head"]
    np.savez(tmp_path / "d.npz", x=fashion[0][0], y=fashion[0][1])
    files = ["--data", tmp_path / "d.npz", "--model", tmp_path / "m.keras", "--out", tmp_path]
    brief = ["--runs", "1", "--steps", "1", "--draws", "3", "--input-range", "0", "1"]
    main(["compare", *map(str, files), *brief])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["call"] == "keras_gabor.initialize(model, x_train, y_train)"
    assert "in the program that builds the model" in results["sentence"]
