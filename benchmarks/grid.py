"""Is the start ever worse than Keras's, at any optimizer and rate? `python -m benchmarks.grid`."""

from typing import Any

import keras
import numpy as np
from keras import layers

import keras_gabor as kg
from benchmarks.harness import Harness, table
from benchmarks.workloads import batch_norm
from keras_gabor.diagnostics.runner import train
from keras_gabor.inputs.batches import Batch

SEEDS = range(3)
NUM_STEPS, BATCH_SIZE = 400, 32
RATES = {"SGD": (0.01, 0.05, 0.1, 0.2), "Adam": (0.0003, 0.003, 0.02)}


def network(head: str, has_batch_norm: bool) -> keras.Model:
    def convolve(x: Any, filters: int, size: int, stride: int) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=not has_batch_norm)(x)
        return layers.ReLU()(batch_norm(x) if has_batch_norm else x)

    images = keras.Input((28, 28, 1))
    x = convolve(layers.MaxPooling2D()(convolve(images, 24, 5, 2)), 32, 3, 1)
    if head == "pooled":
        x = layers.GlobalAveragePooling2D()(x)
    else:
        x = layers.Flatten()(layers.MaxPooling2D()(x))
    if head == "hidden":
        x = layers.Dense(96, activation="relu")(x)
    return keras.Model(images, layers.Dense(10)(x))


def accuracies(head: str, has_batch_norm: bool) -> dict[str, list[list[float]]]:
    """For each optimizer and rate, each seed's accuracy from Keras's start and from ours."""
    (x, y), (x_test, y_test) = kg.data.load_sample()
    x, x_test = x / np.float32(255), x_test / np.float32(255)
    starts = []
    for seed in SEEDS:
        keras.utils.set_random_seed(seed)
        model = network(head, has_batch_norm)
        own = model.get_weights()
        kg.initialize(model, x, y, seed=seed)  # Before `compile`, so it knows no optimizer.
        starts.append((own, model.get_weights()))

    results: dict[str, list[list[float]]] = {}
    for name, rates in RATES.items():
        optimizer = keras.optimizers.SGD(momentum=0.9) if name == "SGD" else keras.optimizers.Adam()
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        optimizer.build(model.trainable_variables)
        unused = [variable.numpy() for variable in optimizer.variables]

        def final(weights: list[np.ndarray], rate: float, seed: int) -> float:
            model.set_weights(weights)
            model.optimizer.learning_rate = rate
            batches = np.random.default_rng(seed).integers(len(x), size=(NUM_STEPS, BATCH_SIZE))
            train(model, (Batch(x[rows], y[rows].astype("int32")) for rows in batches))
            return 100 * float(np.mean(model.predict_on_batch(x_test).argmax(axis=1) == y_test))

        for rate in rates:
            for seed, pair in zip(SEEDS, starts, strict=True):
                scores = []
                for weights in pair:
                    optimizer.set_weights(unused)
                    scores.append(final(weights, rate, seed))
                results.setdefault(f"{name} {rate}", []).append(scores)
    return results


def main() -> None:
    harness = Harness(__doc__)
    rows = []
    for has_batch_norm in (False, True):
        for head in ("pooled", "flattened", "hidden"):
            name = f"{head}, batch norm" if has_batch_norm else head
            if results := harness.job(f"grid/{name}", accuracies, head, has_batch_norm):
                means = (np.mean(scores, axis=0) for scores in results.values())
                rows.append([name, *(f"{own:.0f} → {ours:.0f}" for own, ours in means)])
    columns = [f"{name} {rate}" for name, rates in RATES.items() for rate in rates]
    table("Accuracy from Keras's start → from `initialize`", ["Head", *columns], rows)


if __name__ == "__main__":
    main()
