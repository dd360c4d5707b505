"""Tasks other than one class an image, made from CIFAR-10: `python -m benchmarks.tasks`."""

from typing import Any

import keras
import numpy as np
from keras import layers
from scipy import ndimage

import keras_gabor as kg
from benchmarks.harness import Harness, Split, summary, table
from benchmarks.workloads import WORKLOADS
from keras_gabor.diagnostics.runner import train
from keras_gabor.inputs.batches import Batch

SEEDS = range(3)
NUM_STEPS, BATCH_SIZE, RATE = 800, 64, 3e-3
NUM_TRAINING, NUM_TEST = 20_000, 4000
CROP = slice(4, 28)  # Leaves out most of the corners that a rotation empties.
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def turned(split: Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return images turned by up to 30°, their angles in degrees, and their classes."""
    x, y = split
    angles = np.random.default_rng(0).uniform(-30, 30, (len(x), 1)).astype("float32")
    images = [
        ndimage.rotate(image, angle, reshape=False, order=1, mode="reflect")[CROP, CROP]
        for image, (angle,) in zip(x, angles, strict=True)
    ]
    return np.stack(images), angles, y


def regression(split: Split) -> tuple[Any, list[np.ndarray]]:
    x, angles, _ = turned(split)
    return x, [angles]


def two_outputs(split: Split) -> tuple[Any, list[np.ndarray]]:
    x, angles, y = turned(split)
    return x, [y, angles / 30]


def multi_label(split: Split) -> tuple[Any, list[np.ndarray]]:
    """Two images side by side, tagged with the classes of both."""
    x, y = split[0][:, CROP, CROP], np.eye(10, dtype="float32")[split[1]]
    return np.concatenate([x, np.roll(x, 1, 0)], axis=2), [np.maximum(y, np.roll(y, 1, 0))]


# How each task's data is made, and each output's width and loss.
TASKS = {
    "regression": (regression, [(1, "mse")]),
    "multi-label": (multi_label, [(10, keras.losses.BinaryCrossentropy(from_logits=True))]),
    "two outputs": (two_outputs, [(10, CROSS_ENTROPY), (1, "mse")]),
}


def final_loss(heads: Any, data: Any, test: Any, ours: bool, num_steps: int, seed: int) -> float:
    keras.utils.set_random_seed(seed)
    x = images = keras.Input(data[0].shape[1:])
    for filters in (16, 32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    x = layers.Dense(64, activation="relu")(layers.Flatten()(x))
    model = keras.Model(images, [layers.Dense(width)(x) for width, _ in heads])
    model.compile(WORKLOADS["plain"].optimizer(RATE, num_steps), [loss for _, loss in heads])
    if ours:
        kg.initialize(model, *data, seed=seed)
    batches = np.random.default_rng(seed).integers(NUM_TRAINING, size=(num_steps, BATCH_SIZE))
    train(model, (Batch(*data)[rows] for rows in batches))
    return model.evaluate(*test, batch_size=200, verbose=0, return_dict=True)["loss"]


def losses(harness: Harness, name: str) -> list[list[float]]:
    (make, heads), splits = TASKS[name], harness.data("cifar10")
    sizes = (NUM_TRAINING, NUM_TEST)
    data, test = (make((x[:n] - 0.5, y[:n])) for (x, y), n in zip(splits, sizes, strict=True))
    settings = [(False, NUM_STEPS), (True, NUM_STEPS // 2), (True, NUM_STEPS)]
    return [[final_loss(heads, data, test, *each, seed) for seed in SEEDS] for each in settings]


def main() -> None:
    harness, rows = Harness(__doc__), []
    for name in TASKS:
        if results := harness.job(f"tasks/{name}", losses, harness, name):
            rows.append([name, *(summary(values, 1, 3) for values in results)])
    table("Test loss", ["Task", "Keras at T", "`initialize` at T/2", "`initialize` at T"], rows)


if __name__ == "__main__":
    main()
