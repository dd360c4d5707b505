"""Small trained CNNs and their data, for the benchmarks of `keras_gabor.bayes`."""

import dataclasses
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image

import keras_gabor as kg
from benchmarks.harness import Harness

type Split = tuple[np.ndarray, np.ndarray]

# Each data set, and the one whose images are out of its distribution.
UNFAMILIAR = {"fashion_mnist": "mnist", "mnist": "fashion_mnist", "cifar10": "flowers"}
NUM_TRAINING, NUM_VALIDATION, NUM_TEST, NUM_UNFAMILIAR = 4000, 1000, 4000, 1000
SEEDS = range(3)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a network is built and trained."""

    batch_norm: bool = False
    dropout: float = 0.0
    label_smoothing: float = 0.0
    epochs: int = 20
    gabor_start: bool = False


RECIPES = {"plain": Recipe(), "batch norm": Recipe(batch_norm=True)}
# Models that are not overconfident, so that a posterior could easily make them worse.
CAUTIOUS_RECIPES = {
    "two epochs": Recipe(epochs=2),
    "dropout": Recipe(dropout=0.5),
    "label smoothing": Recipe(label_smoothing=0.1),
}
GABOR_RECIPES = {"Gabor start": Recipe(gabor_start=True)}


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Split
    validation: Split
    test: Split
    unfamiliar: np.ndarray


def load(harness: Harness, name: str) -> Splits:
    """With `--tune`, other training images stand in for both kinds of test image."""

    def read(name: str, part: str, rows: slice) -> Split:
        with np.load(harness.options.data / f"{name}.npz") as file:
            x, y = file[f"x_{part}"][rows], file[f"y_{part}"][rows]
        if name == "flowers":
            x = np.stack([Image.fromarray(image).resize((32, 32)) for image in x])
        return x.reshape(*x.shape[:3], -1) / np.float32(255), y.ravel().astype("int32")

    end = NUM_TRAINING + NUM_VALIDATION
    x, y = read(name, "train", slice(end + NUM_TEST))
    tune = harness.options.tune
    return Splits(
        (x[:NUM_TRAINING], y[:NUM_TRAINING]),
        (x[NUM_TRAINING:end], y[NUM_TRAINING:end]),
        (x[end:], y[end:]) if tune else read(name, "test", slice(NUM_TEST)),
        read(UNFAMILIAR[name], "train" if tune else "test", slice(NUM_UNFAMILIAR))[0],
    )


def network(shape: tuple[int, ...], recipe: Recipe) -> keras.Model:
    def stage(layer: keras.Layer) -> list[keras.Layer]:
        norms = [layers.BatchNormalization(momentum=0.9)] if recipe.batch_norm else []
        return [layer, *norms, layers.ReLU()]

    start = kg.GaborInitializer() if recipe.gabor_start else "glorot_uniform"
    return keras.Sequential(
        [
            keras.Input(shape),
            *stage(layers.Conv2D(16, 5, 2, kernel_initializer=start, name="stem")),
            *stage(layers.Conv2D(32, 3, 2, name="middle")),
            layers.Flatten(),
            *stage(layers.Dense(64, name="hidden")),
            *([layers.Dropout(recipe.dropout)] if recipe.dropout else []),
            layers.Dense(10, name="head"),
        ]
    )


def train(data: Split, recipe: Recipe, seed: int) -> tuple[keras.Model, float]:
    """Return a model that Adam has trained at Keras's defaults, and the seconds of CPU time."""
    keras.utils.set_random_seed(seed)
    start = time.process_time()
    model = network(data[0].shape[1:], recipe)
    loss = keras.losses.CategoricalCrossentropy(True, recipe.label_smoothing)
    model.compile("adam", loss)
    model.fit(data[0], np.eye(10, dtype="float32")[data[1]], epochs=recipe.epochs, verbose=0)
    return model, time.process_time() - start


def trained(harness: Harness, name: str, data: Split, label: str, seed: int) -> keras.Model:
    """Return a trained model. Its weights are kept, for the next job that needs it."""
    recipe = {**RECIPES, **CAUTIOUS_RECIPES, **GABOR_RECIPES}[label]
    path = Path(harness.options.out) / f"weights.{name}.{label}.{seed}.npz"
    if not path.exists():
        np.savez(path, *train(data, recipe, seed)[0].get_weights())
    model = network(data[0].shape[1:], recipe)
    with np.load(path) as file:
        model.set_weights(list(file.values()))
    return model
