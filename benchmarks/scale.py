"""Time and peak memory on large inputs. Each case runs in a fresh process, under a memory cap."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_gabor as kg
from benchmarks.harness import Harness, table

CAP = 12 * 2**30
Steps = dict[str, Callable[[], Any]]


def pixels(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype="uint8")


def application(name: str) -> Steps:
    model, x = getattr(keras.applications, name)(weights=None, classes=10), pixels(50, 224)
    folder, priors = tempfile.TemporaryDirectory(), {}
    return {
        "predict 50 images": lambda: model.predict(x, 10, verbose=0),
        "initialize": lambda: kg.initialize(model),
        "initialize on 50": lambda: priors.update(kg.initialize(model, x, np.arange(50) % 10)),
        "regularize": lambda: kg.regularize(model, priors, num_examples=50),
        "save": lambda: model.save(f"{folder.name}/model.keras"),
        "load": lambda: keras.saving.load_model(f"{folder.name}/model.keras"),
        "5 draws on 10": lambda: kg.diagnostics.predictive_entropy(
            model, x[:10], num_draws=5, verbose=False
        ),
    }


def head(num_features: int, num_classes: int, count: int) -> Steps:
    x = np.random.default_rng(0).random((count, num_features), "float32")
    model = keras.Sequential([keras.Input((num_features,)), keras.layers.Dense(num_classes)])
    return {"initialize": lambda: kg.initialize(model, x, np.arange(count) % num_classes)}


def many_images(count: int) -> Steps:
    model, x = kg.data.paper_cnn((32, 32, 3)), pixels(count, 32)
    return {"initialize": lambda: kg.initialize(model, x, np.arange(count) % 10)}


def correlation(num_draws: int, count: int) -> Steps:
    model, x, y = kg.data.paper_cnn((32, 32, 3)), pixels(count, 32), np.arange(count) % 10
    call = kg.diagnostics.activation_correlation
    return {"correlation": lambda: call(model, x, y, num_draws=num_draws, verbose=False)}


def wide_penalty() -> Steps:
    slope = ops.grad(kg.GaborRegularizer())
    slope(ops.ones((3, 3, 16, 2)))
    kernel = keras.initializers.HeNormal()((3, 3, 512, 512))
    return {"penalty and gradient": lambda: slope(kernel)}


def measure(make: Callable[..., Steps], *args: Any) -> dict[str, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    steps, results = make(*args), {}
    before = peak()
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        results[name] = time.perf_counter() - start
    return {**results, "peak": peak(), "growth": peak() - before}


def isolated(*job: Any) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, job)


def main() -> None:
    harness = Harness(__doc__)
    names = ("ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny")
    jobs: dict[str, tuple[Any, ...]] = {name: (application, name) for name in names}
    jobs |= {
        "head/2048x1000": (head, 2048, 1000, 20_000),
        "head/100000x10": (head, 100_000, 10, 2000),
    }
    jobs |= {f"images/{count}": (many_images, count) for count in (50_000, 500_000)}
    jobs |= {
        f"draws/{a}x{b}": (correlation, a, b) for a, b in ((500, 200), (5000, 200), (20, 50_000))
    }
    jobs["penalty/3x3x512x512"] = (wide_penalty,)
    rows = []
    for name, job in jobs.items():
        if result := harness.job(f"scale/{name}", isolated, *job):
            memory = [f"{result.pop(key):.0f}" for key in ("peak", "growth")]
            rows.append([name, "; ".join(f"{k} {v:.1f}" for k, v in result.items()), *memory])
    table("Scale", ["Case", "Seconds", "Peak (MiB)", "Growth (MiB)"], rows)


if __name__ == "__main__":
    main()
