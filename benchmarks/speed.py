"""Times, as ratios to a plain Keras baseline measured in turn. Run it on an idle machine."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_gabor as kg
from benchmarks.harness import Harness, table, time_in_turn
from benchmarks.workloads import WORKLOADS
from keras_gabor.backend import compiled

CIFAR = (32, 32, 3)


def images(count: int, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).random((count, side, side, 3), "float32"), np.arange(count) % 10


def ratio(ours: Callable[[], Any], base: Callable[[], Any], rounds: int = 5) -> list[float]:
    """The baseline's seconds, and our time over that."""
    times = time_in_turn({"ours": ours, "base": base}, rounds)
    return [times["base"], times["ours"] / times["base"]]


def initializer(shape: tuple[int, ...]) -> list[float]:
    def draw(kind: Any) -> Callable[[], Any]:
        return lambda: ops.convert_to_numpy(kind()(shape))

    return ratio(draw(kg.GaborInitializer), draw(keras.initializers.HeNormal), 101)


def diagnostic(
    network: Callable[[], keras.Model], count: int, rebuild: bool = False
) -> list[float]:
    model, x = network(), images(count)[0]
    tensor = ops.convert_to_tensor(x)

    @compiled
    def forward(x: Any) -> Any:
        return model(x)

    forward(tensor)

    def base() -> None:
        if rebuild:  # As the authors do; ten draws stand for 500.
            for _ in range(10):
                network().predict(x, verbose=0)
        else:
            for _ in range(500):
                ops.convert_to_numpy(forward(tensor))

    seconds, relative = ratio(
        lambda: kg.diagnostics.predictive_entropy(model, x, verbose=False), base, 3
    )
    return [50 * seconds, relative / 50] if rebuild else [seconds, relative]


def main() -> None:
    harness = Harness(__doc__)
    paper = functools.partial(kg.data.paper_cnn, CIFAR)
    jobs: dict[str, tuple[Any, ...]] = {
        "initializer/5x5x1x16": (initializer, (5, 5, 1, 16)),
        "initializer/7x7x3x64": (initializer, (7, 7, 3, 64)),
        "initializer/16x16x3x768": (initializer, (16, 16, 3, 768)),
        "initializer/3x3x256x256": (initializer, (3, 3, 256, 256)),
        "diagnostic/depth_1": (diagnostic, paper, 500),
        "diagnostic/depth_3": (diagnostic, functools.partial(paper, depth=3), 500),
        "diagnostic/resnet": (diagnostic, lambda: WORKLOADS["resnet"].build(CIFAR), 100),
        "diagnostic/rebuilding": (diagnostic, paper, 500, True),
    }
    rows = [
        [name, f"{1000 * result[0]:.3g}", f"{result[1]:.3g}"]
        for name, job in jobs.items()
        if (result := harness.job(f"speed/{keras.backend.backend()}/{name}", *job))
    ]
    table("Time", ["Work", "Baseline (ms)", "Ours over the baseline"], rows)


if __name__ == "__main__":
    main()
