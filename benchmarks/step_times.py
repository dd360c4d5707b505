"""The time of a training step with the Gabor penalty against L2, and with a Gabor layer."""

import functools
import time
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import keras_gabor as kg
from benchmarks.harness import Harness, table
from keras_gabor.diagnostics.runner import train
from keras_gabor.inputs.batches import Batch

# The input's shape, the batch size, and the stem's filters, size and stride.
CASES = {
    "1d/small": ((1000, 1), 32, 16, 31, 2),
    "1d/large": ((16000, 1), 32, 64, 251, 8),
    "2d/small": ((32, 32, 3), 64, 16, 5, 2),
    "2d/medium": ((32, 32, 3), 64, 64, 7, 2),
    "2d/large": ((224, 224, 3), 8, 64, 7, 2),
    "3d/small": ((16, 16, 16, 1), 8, 8, 3, 1),
    "3d/large": ((16, 56, 56, 3), 4, 32, 7, 2),
}
NUM_ROUNDS = 21
ROUND_SECONDS = 0.25  # Long beside the few milliseconds that a call of `fit` takes.


def seconds(function: Callable[[], object]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def network(stem: keras.Layer, shape: tuple[int, ...]) -> keras.Model:
    """The stem has only a pool and a head after it, so its cost is not hidden by other layers."""
    pool = getattr(layers, f"MaxPooling{len(shape) - 1}D")()
    body = [stem, layers.ReLU(), pool, layers.Flatten(), layers.Dense(10)]
    model = keras.Sequential([keras.Input(shape), *body])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def ratios(shape: tuple[int, ...], batch_size: int, *stem: int) -> dict[str, float]:
    """Each ratio is the median over rounds in which the models take turns."""
    plain = getattr(layers, f"Conv{len(shape) - 1}D")
    stems = {
        "l2": plain(*stem, kernel_regularizer="l2"),
        "penalty": plain(*stem, kernel_regularizer=kg.GaborRegularizer()),
        "layer": getattr(kg, f"Gabor{plain.__name__}")(*stem),
    }
    models = {name: network(layer, shape) for name, layer in stems.items()}

    def rounds(num_steps: int) -> dict[str, Callable[[], object]]:
        random = np.random.default_rng(0)
        x = random.standard_normal((num_steps, batch_size, *shape), "float32")
        batches = list(map(Batch, x, random.integers(10, size=(num_steps, batch_size))))
        calls = {name: functools.partial(train, model, batches) for name, model in models.items()}
        for call in calls.values():
            call()  # Traces it.
        return calls

    num_steps = max(1, round(4 * ROUND_SECONDS / seconds(rounds(4)["l2"])))
    calls = rounds(num_steps)
    times = np.array([[seconds(call) for call in calls.values()] for _ in range(NUM_ROUNDS)])
    _, penalty, layer = np.median(times / times[:, :1], axis=0)
    return {"step": np.median(times[:, 0]) / num_steps, "penalty": penalty, "layer": layer}


def main() -> None:
    harness, rows = Harness(__doc__), []
    for name, (shape, batch_size, *stem) in CASES.items():
        if found := harness.job(f"step/{name}", ratios, shape, batch_size, *stem):
            times = [
                f"{1000 * found['step']:.1f}",
                f"{found['penalty']:.3f}",
                f"{found['layer']:.2f}",
            ]
            rows.append([name, (batch_size, *shape), tuple(stem), *times])
    header = ["Case", "Batch", "Filters, size, stride", "L2 (ms)", "Penalty", "Gabor layer"]
    table("A training step, over one with L2", header, rows)


if __name__ == "__main__":
    main()
