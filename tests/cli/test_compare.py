"""The `compare` command: what it feeds the model, what it concludes, and what it writes."""

import itertools
import json

import keras
import numpy as np
import pytest
from helpers import stack
from keras import layers
from PIL import Image
from scipy import stats
from scipy.io import wavfile

import keras_gabor as kg
from keras_gabor.cli import models, report
from keras_gabor.cli.budget import Budget, Costs, choose_budget
from keras_gabor.cli.history import History
from keras_gabor.cli.main import main
from keras_gabor.cli.ranges import choose_range
from keras_gabor.cli.runs import Bench, Timing
from keras_gabor.cli.trials import BASELINE, OURS, run_all
from keras_gabor.cli.verdict import Gain, conclude
from keras_gabor.cli.waveforms import FramedConv1D
from keras_gabor.data.dataset import Dataset, Notes
from keras_gabor.inputs.batches import Batch
from keras_gabor.network.structure import Structure

QUICK = ["--runs", "2", "--steps", "2", "--draws", "3"]


def test_a_folder_of_sounds_gets_a_report_that_is_not_a_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, frequency in (("[b]high$", 1.5), ("low", 0.3)):
        (tmp_path / name).mkdir()
        for index in range(10):
            wavfile.write(f"{name}/{index}.wav", 8000, np.sin(frequency * np.arange(256) + index))
    main(["compare", "--data", ".", *QUICK])
    said = capsys.readouterr().out
    assert "20 signals of 256 samples" in said
    assert "samples from -1 to 1" in said
    assert "\x1b" not in said
    out = tmp_path / "keras-gabor-report"
    results = json.loads((out / "results.json").read_text())
    assert results["classes"] == {"[b]high$": [8, 2], "low": [8, 2]}
    assert said.splitlines()[-1] == results["sentence"]
    assert list(results["starts"]) == ["as given", "head alone", "initialize"]
    assert list(results["baseline_by_steps"]) == ["2", "4", "8"]
    assert results["starts"]["initialize"]["curves"]["mean"][0] == 1
    for name in ("curves", "filters", "predictions", "correlations", "scales"):
        with Image.open(out / f"{name}.png") as image:
            assert np.ptp(image) > 0
    assert set(kg.data.load(".")[0][1]) == {0, 1}
    report.write_report(out, {}, {})
    assert [path.name for path in out.iterdir()] == ["results.json"]


def test_a_trained_model_is_its_own_baseline(fashion, tmp_path, capsys):
    (x, y), (x_test, y_test) = fashion
    model = stack(layers.Flatten(), layers.Dense(10, "softmax"))
    model.compile(keras.optimizers.Adam(0.01), "categorical_crossentropy")
    model.fit(x * 2 - 1, np.eye(10)[y], batch_size=100, epochs=8, verbose=0)
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "d.npz", x=x, y=y, x_test=x_test, y_test=y_test)
    files = ["--data", tmp_path / "d.npz", "--model", tmp_path / "m.keras", "--out", tmp_path]
    main(["compare", *map(str, files), *QUICK])
    results = json.loads((tmp_path / "results.json").read_text())
    low, high = results["input_range"]
    assert low == -high  # Of the ranges that were tried, the centred ones suit it.
    outputs = keras.ops.convert_to_numpy(model(low + (high - low) * x_test))
    accuracy = np.mean(outputs.argmax(axis=1) == y_test)
    assert results["starts"]["as given"]["curves"]["mean"][0] == pytest.approx(accuracy)
    assert results["starts"]["own initializers"]["gain"]["mean"] < -0.1
    assert "restart=True" in results["sentence"]
    assert "is not certain" in " ".join(capsys.readouterr().out.split())
    more = ["--restart", "--plans", "he", "--input-range", "-1", "1"]
    main(["compare", *map(str, files), *QUICK, *more])
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["starts"]) == ["as given", "he", "head alone", "initialize"]
    assert results["starts"]["as given"]["curves"]["mean"][0] < 0.3
    assert "the model from scratch" in results["sentence"]
    assert "restart=True" in results["call"]


def indices_in_disguise(targets, predictions):
    return keras.losses.sparse_categorical_crossentropy(targets, predictions)


def sparse_in_name_only(targets, predictions):
    return keras.losses.categorical_crossentropy(targets, predictions)


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (None, (3,)),
        ("crossentropy", (3,)),
        (indices_in_disguise, (3,)),
        ({"head": "sparse_categorical_crossentropy"}, (3,)),
        (sparse_in_name_only, (3, 3)),
        ("mse", (3, 3)),
        (keras.losses.CategoricalFocalCrossentropy(), (3, 3)),
    ],
)
def test_labels_take_the_form_that_the_loss_accepts(loss, shape):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(3, "softmax", name="head")(inputs))
    model.compile(loss=loss)
    assert models.as_targets(np.arange(3), Structure(model)).shape == shape


def normalization(white):
    return layers.Normalization(mean=0.3 * white, variance=(0.3 * white) ** 2)


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (keras.applications.resnet50.preprocess_input, (0, 255)),
        (keras.applications.mobilenet_v2.preprocess_input, (0, 255)),
        (keras.applications.densenet.preprocess_input, (0, 255)),
        (lambda x: x / 255, (0, 255)),
        (lambda x: layers.ZeroPadding2D(3)(layers.Rescaling(1 / 255)(x)), (0, 255)),
        (lambda x: layers.Rescaling(1 / 4095)(x), (0, 4095)),
        (lambda x: layers.Rescaling(2, -1)(x), (0, 1)),
        (lambda x: normalization(255)(x), (0, 255)),
        (lambda x: normalization(1)(x), (0, 1)),
        (lambda x: layers.RandomFlip()(x), (0, 1)),
    ],
)
def test_the_pixel_range_suits_the_models_preprocessing(preprocess, expected, fashion):
    x, y = 255 * fashion[0][0].repeat(3, axis=-1), fashion[0][1]
    inputs = keras.Input(x.shape[1:])
    model = keras.Model(inputs, layers.Dense(10)(layers.Flatten()(preprocess(inputs))))
    dataset = Dataset([(x, y)], [], {}, (0, 255), Notes(), stored_range=(0, 4095))
    structure = Structure(model, x)
    chosen = choose_range(dataset, x, structure, False, None)
    assert (chosen(x).min(), chosen(x).max()) == pytest.approx(expected)
    asked = choose_range(dataset, x, structure, False, (-1, 1))
    np.testing.assert_allclose(asked(x), x / 127.5 - 1, atol=1e-6)


class Scripted:
    """Stands for a `Bench` whose starts score given accuracies. A step takes 0.01 s."""

    has_schedule = False
    part_sizes = np.full(20, 100)
    step_seconds = (0.01,)

    def __init__(self, scores):
        self.scores = scores

    def start(self, priors, run):
        return priors, 0.0

    def train(self, priors, run, marks, num_steps):
        return (np.full(20, self.scores[priors].get(mark, 0.1)) for mark in marks)


@pytest.mark.parametrize(
    ("baseline", "ours", "runs", "word", "phrase"),
    [
        # Halfway from 2 to 4 in log steps is 2.83, and the start adds a quarter to the time.
        ((0.6, 0.7, 0.8), 0.75, 3, "better", "takes 2.3 times as long"),
        ((0.6, 0.7, 0.8), 0.9, 3, "better", "takes over 3.2 times as long"),
        ((0.6, 0.8, 0.9), 0.62, 3, "better", "saves no time"),
        ((0.6, 0.6, 0.6), 0.601, 3, "no different", "no time is shown to be saved"),
        ((0.6, 0.7, 0.8), 0.5, 3, "worse", "do not add `the_call()`"),
        ((0.11, 0.5, 0.8), 0.8, 3, "none", "did not train"),
        ((0.25, 0.3, 0.3), 0.8, 3, "none", "did not train"),
        ((0.6, 0.7, 0.8), 0.9, 1, "none", "raise --runs"),
    ],
)
def test_verdicts(baseline, ours, runs, word, phrase):
    bench = Scripted(
        {None: dict(zip((100, 200, 400), baseline, strict=True)), "gabor": {100: ours}}
    )
    labels = np.arange(2000) % 10
    results = run_all(bench, {BASELINE: None, OURS: "gabor"}, Budget(runs, 100, 3), labels, 0.25)
    found, sentence = conclude(*results.outcomes.values(), labels, "the_call()")
    assert found == word
    assert phrase in sentence


def test_the_interval_covers_the_luck_of_runs_and_of_the_test_split():
    random, sizes, zeros = np.random.default_rng(0), np.full(20, 10**6), np.zeros((5, 20))
    by_run = random.normal(size=(5, 1)) + zeros
    low, high = stats.ttest_1samp(by_run[:, 0], 0).confidence_interval()
    assert Gain.between(by_run, zeros, sizes).margin == pytest.approx((high - low) / 2)
    nulls = random.normal(size=(300, 5, 1)) + 3 * random.normal(size=(300, 1, 20))
    words = [Gain.between(null, zeros, sizes).word for null in nulls]
    assert 0.92 < words.count("no different") / len(words) < 1


def test_each_length_of_run_gets_a_whole_schedule():
    """Plain descent on one batch at a small rate moves the bias by the sum of the rates."""
    x, y = np.zeros((8, 2), "float32"), np.zeros(8, int)
    model = stack(layers.Dense(2), shape=(2,))
    schedule = keras.optimizers.schedules.PolynomialDecay(1e-4, 1000, 0.0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(schedule), loss)
    structure = Structure(model, x)
    bench = Bench(structure, History.settle(structure), seed=0)
    bench.use((x, y), (x, y))
    for budget in (1, 4):
        runner, batches = bench.runner(5, budget), itertools.repeat(Batch(x, y))
        start, _ = bench.start(None, 0)
        [(_, bias)] = runner.run(start, batches, [5 * budget], runner.copy.get_weights)
        rates = np.linspace(1e-4, 0, 5 * budget, endpoint=False)
        assert bias[0] == pytest.approx(0.5 * rates.sum(), rel=0.01)


def test_only_settings_that_were_not_given_are_lowered():
    quick, slow = (Costs(Timing(step, 1e-6), 1000, 1.0, 3, 3, 0) for step in (0.001, 0.1))
    assert choose_budget({}, quick, True) == choose_budget({}, slow, False) == Budget(5, 600, 200)
    assert choose_budget({}, slow, True) == Budget(3, 150, 20)
    assert choose_budget({"steps": 900}, slow, True) == Budget(3, 900, 20)


def test_examples_are_arranged_as_the_model_takes_them():
    x = np.arange(2 * 4 * 5 * 3).reshape(2, 4, 5, 3)
    np.testing.assert_array_equal(models.arranged(x, (3, 4, 5)), x.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(models.arranged(x, (60,)), x.reshape(2, 60))
    np.testing.assert_array_equal(models.arranged(x[..., :1], (None, 5)), x[..., 0])
    with pytest.raises(ValueError, match=r"shape \(5, 4, 3\)"):
        models.arranged(x, (5, 4, 3))


def test_the_framed_convolution_is_a_convolution():
    x = np.random.default_rng(0).normal(size=(2, 103, 3)).astype("float32")
    layer = FramedConv1D(4, 20, 4, use_bias=False)
    found, expected = layer(x), keras.ops.conv(x, layer.kernel, 4)
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (found, expected)), atol=1e-5)


def test_a_report_of_the_first_release_is_replaced(tmp_path):
    (tmp_path / "results.json").write_text('{"settings": {}, "target_accuracy": 1, "plans": {}}')
    kg.plot.Figure(figsize=(1, 1)).savefig(tmp_path / "curves.png")
    report.write_report(tmp_path, {}, {})
    assert not (tmp_path / "curves.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing"], "no file or folder"),
        (["--data", "mine"], "two or more class folders"),
        (["--data", "mine/results.json"], "Expected an .npz"),
        (["--data", "odd.npz"], "x_train and y_train"),
        (["--model", "odd.npz"], ".keras file"),
        (["--model", "broken.keras"], "Cannot load broken.keras"),
        (["--runs", "0"], "--runs"),
        (["--input-range", "1", "-1"], "--input-range"),
        (["--out", "mine"], "results.json, which this command did not write"),
        (["--out", "."], "curves.png, which this command did not write"),
        (["--out", "odd.npz/report"], "odd.npz is not a folder"),
    ],
)
def test_bad_arguments_get_one_clear_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("odd.npz", pictures=np.zeros(3))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.json").write_text('{"settings": "mine"}')
    (tmp_path / "broken.keras").write_text("x")
    Image.new("L", (4, 4)).save("curves.png")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
