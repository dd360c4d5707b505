import base64
import copy
import json
import pickle
import zipfile
import zlib

import keras
import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_same,
    fixed_images,
    in_new_process,
    model_of_every_class,
    penalty,
    stack,
    value,
)
from keras import layers

import keras_gabor as kg

SAVED = ROOT / "tests" / "saved"
REGISTERED = {
    k: v for k, v in keras.saving.get_custom_objects().items() if k.startswith("keras_gabor>")
}


def behaviour(model):
    return [value(model(fixed_images())), penalty(model)]


@pytest.mark.parametrize("route", ["keras", "h5", "pickle", "deepcopy", "custom_objects"])
def test_round_trips(route, tmp_path):
    model = model_of_every_class()
    if route in ("pickle", "deepcopy"):
        loaded = pickle.loads(pickle.dumps(model)) if route == "pickle" else copy.deepcopy(model)
    else:
        path = tmp_path / ("model.h5" if route == "h5" else "model.keras")
        model.save(path)
        loaded = keras.saving.load_model(path, REGISTERED if route == "custom_objects" else None)
    assert_same(behaviour(loaded), behaviour(model), 1e-6)
    assert loaded.layers[-1].kernel_initializer.prior == model.layers[-1].kernel_initializer.prior


@pytest.mark.parametrize("name", ["format_1.keras", "format_1.h5"])
def test_released_files_open_unchanged(name):
    """Written by earlier commits of this package. Never write them again: add new ones."""
    expected = json.loads((SAVED / "format_1.json").read_text())
    model = keras.saving.load_model(SAVED / name)
    assert_same(behaviour(model), [np.array(expected["outputs"]), expected["penalty"]], 1e-3)
    draw = model.layers[0].kernel_initializer.prior.sample((3, 3, 3, 2), seed=0)
    np.testing.assert_allclose(draw, expected["draw"], atol=1e-5)


@pytest.mark.tensorflow
def test_released_file_of_a_tfp_prior_opens_unchanged():
    from scipy import stats

    model = keras.saving.load_model(SAVED / "format_1_tfp.keras")
    reference = stats.laplace(0, 0.5)
    expected = np.sum(reference.logpdf(0) - reference.logpdf(model.get_weights()[0]))
    assert penalty(model) == pytest.approx(expected, rel=1e-5)


def test_released_weights_load_into_a_new_gabor_layer():
    expected = json.loads((SAVED / "format_1_layer.json").read_text())
    loaded = stack(kg.GaborConv2D(4, 5), shape=(12, 12, 3))
    loaded.load_weights(SAVED / "format_1_layer.weights.h5")
    np.testing.assert_allclose(value(loaded(fixed_images()))[0, 0], expected, atol=1e-4)


def test_a_format_1_density_stays_a_mixture_of_gaussians():
    config = kg.GaborPrior(density={"num_components": 256}).get_config()
    assert kg.GaborPrior.from_config(config).density.family == "polar"
    del config["density"]["family"]
    assert kg.GaborPrior.from_config(config).density.family == "gaussian"


def test_a_format_1_model_is_the_same_after_another_save(tmp_path):
    model = keras.saving.load_model(SAVED / "format_1.keras")
    model.save(tmp_path / "again.keras")
    assert_same(behaviour(keras.saving.load_model(tmp_path / "again.keras")), behaviour(model))


@pytest.mark.parametrize("name", ["format_2.keras", "format_2.h5", "format_2_sized.keras"])
def test_format_2_files_open_unchanged(name):
    """They hold each Gabor layer, and polar densities of a given count and of one by their size."""
    expected = json.loads((SAVED / name).with_suffix(".json").read_text())
    model = keras.saving.load_model(SAVED / name)
    assert_same(behaviour(model), [np.array(expected["outputs"]), expected["penalty"]], 1e-3)


def test_format_3_penalties_stay_out_of_the_loss_and_gentle_on_small_filters():
    model = keras.saving.load_model(SAVED / "format_3_penalties.keras")
    stem = model.layers[0]
    misfit = value(kg.GaborPrior().misfit(stem.get_weights()[0]))
    found = value(stem.kernel_regularizer(stem.get_weights()[0]))
    assert found == pytest.approx((misfit - 0.3) ** 2, rel=1e-4)
    assert [value(loss) for loss in model.losses] == [0, 0]


@pytest.mark.tensorflow
def test_format_2_file_of_a_nested_tfp_prior_opens_unchanged():
    from scipy import stats

    model = keras.saving.load_model(SAVED / "format_2_tfp.keras")
    reference = stats.norm(0.25, 0.5)
    expected = np.sum(reference.logpdf(0.25) - reference.logpdf(model.get_weights()[0]))
    assert penalty(model) == pytest.approx(expected, rel=1e-5)


def test_released_files_hold_every_registered_class():
    configs = b"".join(zipfile.ZipFile(path).read("config.json") for path in SAVED.glob("*.keras"))
    assert len(REGISTERED) == 15
    assert [name for name in REGISTERED if name.encode() not in configs] == []


def test_a_new_process_needs_only_the_import():
    output = in_new_process(
        """
        import sys, json, keras
        before = set(sys.modules)
        import keras_gabor as kg
        heavy = ("tensorflow_probability", "tf_keras", "scipy", "matplotlib")
        assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
        keras.saving.load_model(sys.argv[1])
        print(json.dumps(kg.GaborInitializer(seed=5).prior.sample((5, 5, 3, 4), seed=5).tolist()))
        """,
        SAVED / "format_1.keras",
    )
    np.testing.assert_array_equal(json.loads(output), kg.GaborPrior().sample((5, 5, 3, 4), seed=5))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_large_head_is_exact_and_compact(suffix, tmp_path):
    mean = np.random.default_rng(0).normal(size=(2048, 1000)).astype("float32")
    start = kg.FeatureSpecificInitializer(kg.FeatureSpecificPrior(mean, 0.1))
    stack(layers.Dense(1000, kernel_initializer=start), shape=(2048,)).save(
        tmp_path / f"m.{suffix}"
    )
    assert (tmp_path / f"m.{suffix}").stat().st_size - mean.nbytes < 15e6
    loaded = keras.saving.load_model(tmp_path / f"m.{suffix}")
    np.testing.assert_array_equal(loaded.layers[0].kernel_initializer.prior.mean, mean)


BOMB = base64.b64encode(zlib.compress(bytes(10**7))).decode()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("os>system", {}, "registered prior"),
        ("keras_gabor>GaborConv2D", {}, "registered prior"),
        ("keras_gabor>GaborPrior", {"new_setting": 1}, "later version"),
        ("keras_gabor>GaborPrior", None, "damaged"),
        ("keras_gabor>GaborPrior", {"image_shape": [10**6, 10**6, 3]}, "limit"),
        (
            "keras_gabor>FeatureSpecificPrior",
            {"mean": {"shape": [2, 2], "float32": "?"}, "stddev": 1},
            "damaged",
        ),
        (
            "keras_gabor>FeatureSpecificPrior",
            {"mean": {"shape": [2, 2], "float32": BOMB}, "stddev": 1},
            "damaged",
        ),
        (
            "keras_gabor>FeatureSpecificPrior",
            {"mean": {"shape": [10**9, 9], "float32": ""}, "stddev": 1},
            "limit",
        ),
    ],
    ids=range(8),
)
def test_damaged_configs_are_refused(name, settings, message):
    with pytest.raises(ValueError, match=message):
        kg.PriorInitializer.from_config({"prior": {"name": name, "settings": settings}})
