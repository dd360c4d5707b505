"""One training run of a workload, from any start."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.workloads import Workload
from keras_gabor.diagnostics.runner import train
from keras_gabor.inputs.batches import Batch

type Split = tuple[np.ndarray, np.ndarray]
type Start = Callable[[keras.Model, np.ndarray, np.ndarray, int], Any]

UNLABELLED = 11  # CamVid's label for pixels of no class.
MAX_SHIFT = 2
STEPS_PER_DRAW = 25  # The batches that are augmented together, which fixes the random numbers.


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Split
    validation: Split
    test: Split


@functools.lru_cache(maxsize=2)
def load(folder: Path, name: str, num_examples: int | None = None) -> Splits:
    """Read `NAME.npz`, hold out a tenth for validation, and standardize the inputs."""
    with np.load(folder / f"{name}.npz") as file:
        x, y, x_test, y_test = (file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    mean, stddev = np.float32(x[::7].mean()), np.float32(x[::7].std())

    def prepare(x: np.ndarray, y: np.ndarray) -> Split:
        has_channels = x.ndim == 4 or x.shape[-1] == 1
        x = (x.astype("float32") - mean) / stddev
        y = y.ravel() if y.size == len(y) else y
        return x if has_channels else x[..., None], y.astype("int32")

    order = np.random.default_rng(0).permutation(len(y))
    held_out, kept = np.split(order, [len(y) // 10])
    kept = kept[:num_examples]
    return Splits(
        prepare(x[kept], y[kept]), prepare(x[held_out], y[held_out]), prepare(x_test, y_test)
    )


def augment(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    margin = (MAX_SHIFT, MAX_SHIFT)
    padded = np.pad(images, [(0, 0), margin, margin, (0, 0)], "reflect")
    crops = sliding_window_view(padded, images.shape[1:], (1, 2, 3))
    top, left = random.integers(2 * MAX_SHIFT + 1, size=(2, len(images)))
    shifted = crops[np.arange(len(images)), top, left, 0]
    mirrored = random.random(len(images)) < 0.5
    shifted[mirrored] = shifted[mirrored, :, ::-1]
    return shifted


def batches(workload: Workload, split: Split, num_steps: int, seed: int) -> Iterator[Batch]:
    """Yield the batches of a run. They depend on the seed alone."""
    x, y = split
    random = np.random.default_rng(1000 + seed)
    count = num_steps * workload.batch_size
    epochs = [random.permutation(len(x)) for _ in range(count // len(x) + 1)]
    order = np.concatenate(epochs)[:count].reshape(num_steps, -1)
    for first in range(0, num_steps, STEPS_PER_DRAW):
        rows = order[first : first + STEPS_PER_DRAW]
        inputs = x[rows.ravel()]
        if workload.augment:
            inputs = augment(inputs, random)
        yield from map(Batch, inputs.reshape(*rows.shape, *x.shape[1:]), y[rows])


def score(model: keras.Model, split: Split) -> float:
    """The accuracy in percent or, with a label for each pixel, the mean IoU."""
    x, y = split
    predicted = model.predict(x, batch_size=100, verbose=0).argmax(axis=-1)
    if y.ndim == 1:
        return 100 * float(np.mean(predicted == y))
    predicted, y = predicted[y != UNLABELLED], y[y != UNLABELLED]
    ratios = [
        np.sum((predicted == c) & (y == c)) / np.sum((predicted == c) | (y == c))
        for c in np.unique(y)
    ]
    return 100 * float(np.mean(ratios))


def run(
    workload: Workload,
    splits: Splits,
    start: Start,
    seed: int = 0,
    rate_factor: float = 1.0,
    budget: float = 1.0,
) -> dict[str, float]:
    """Train for `budget` times T steps. Times are CPU seconds, which other jobs barely move."""
    keras.utils.set_random_seed(seed)
    model = workload.build(splits.train[0].shape[1:])
    num_steps = round(budget * workload.num_steps)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(workload.optimizer(rate_factor * workload.rate, num_steps), loss)

    began = time.process_time()
    start(model, *splits.train, seed)
    started = time.process_time()
    train(model, batches(workload, splits.train, num_steps, seed))
    trained = time.process_time()
    return {
        "validation": score(model, splits.validation),
        "test": score(model, splits.test),
        "start_seconds": started - began,
        "training_seconds": trained - started,
    }
