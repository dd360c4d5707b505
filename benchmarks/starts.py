"""The default plan against five baselines: steps to accuracy (A) and accuracy on a budget (B)."""

import functools
from typing import Any

import keras
import numpy as np

import keras_gabor as kg
from benchmarks import networks
from benchmarks.baselines import METHODS
from benchmarks.harness import DATA_SETS, Harness, per_class, summary, table
from benchmarks.trainer import CHUNK, HeldThenLinear, Start, train

CELLS = [(name, depth) for name in DATA_SETS for depth in (1, 3)]
STEPS = range(0, 2401, CHUNK)
NUM_SCORED = 4000  # Of the test images, at each of a curve's 49 points.


def curve(harness: Harness, name: str, depth: int, label: str, start: Start) -> Any:
    """A cell's accuracy at each step, until it reaches He's best."""

    def run() -> np.ndarray:
        data, (x, y) = harness.data(name)
        goal = 1.1 if label == "he" else target(harness, name, depth)
        model = kg.data.paper_cnn(x.shape[1:], depth=depth)
        return train(model, start, data, (x[:NUM_SCORED], y[:NUM_SCORED]), STEPS, target=goal)

    return harness.job(f"A/{name}/{depth}/{label}", run)


def target(harness: Harness, name: str, depth: int) -> float:
    values = curve(harness, name, depth, "he", METHODS["he"])
    if values is None:
        raise SystemExit(f"Run the job A/{name}/{depth}/he first: it sets the target.")
    return np.mean(values, axis=0).max() - 1e-9


def steps_to(values: Any, goal: float) -> float:
    reached = np.flatnonzero(np.mean(values, axis=0) >= goal)
    return max(STEPS[reached[0]], CHUNK) if len(reached) else np.inf


def speed_up(harness: Harness, name: str, depth: int, label: str, start: Start) -> float:
    """He's steps over the method's. 0 if it never arrives, and NaN if it has not run."""
    values = curve(harness, name, depth, label, start)
    if values is None:
        return np.nan
    goal = target(harness, name, depth)
    return steps_to(curve(harness, name, depth, "he", METHODS["he"]), goal) / steps_to(values, goal)


def steps_table(harness: Harness, title: str, methods: dict[str, Start]) -> None:
    ratios = np.array(
        [[speed_up(harness, *cell, *item) for item in methods.items()] for cell in CELLS]
    )
    # A miss counts as 1, which flatters it.
    means = np.exp(np.log(np.where(ratios == 0, 1, ratios)).mean(axis=0))
    labels = [*(f"{name}, {depth}" for name, depth in CELLS), "Geometric mean"]
    cells = [["under 1" if r == 0 else f"{r:.1f}" for r in row] for row in [*ratios, means]]
    table(title, ["Data, depth", *methods], [[a, *b] for a, b in zip(labels, cells, strict=True)])


def budget(harness: Harness, setting: str, start: Start) -> np.ndarray:
    """Each seed's final accuracy."""
    name = setting.partition("-")[2] or "cifar10"
    data, test = harness.data(name)
    shallow = functools.partial(kg.data.paper_cnn, data[0].shape[1:])
    epochs = 10 if name == "mnist" else 15
    network, count, num_steps = {
        "B1": (networks.batch_norm_net, None, 2400),
        "B2": (shallow, 100, 800),
        "B3": (networks.three_by_three_net, None, 1600),
        "B4": (shallow, None, epochs * len(data[1]) // 64 // CHUNK * CHUNK),
        "B5": (shallow, 20, 0),
    }[setting[:2]]
    optimizer = keras.optimizers.Adam(HeldThenLinear(3e-3, 2400) if setting == "B1" else 1e-3)
    source = data if count is None else functools.partial(per_class, data, count)
    return train(network(), start, source, test, [num_steps], optimizer)[:, -1]


def main() -> None:
    harness = Harness(__doc__)
    steps_table(harness, "A. Speed-up in steps over He", METHODS)
    rows = []
    for setting in ("B1", "B2", "B3", "B4", "B4-fashion_mnist", "B4-mnist", "B5"):
        results = [
            harness.job(f"{setting}/{label}", budget, harness, setting, start)
            if harness.options.full or setting[:2] != "B4" or label in ("he", "gabor")
            else None
            for label, start in METHODS.items()
        ]
        rows.append([setting, *map(summary, results)])
    table("B. Accuracy (%) on a budget", ["Setting", *METHODS], rows)


if __name__ == "__main__":
    main()
