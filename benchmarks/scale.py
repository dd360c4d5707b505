"""Time and peak memory on large inputs. Each case runs in a fresh process, under a memory cap."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_gabor as kg
from benchmarks.harness import Harness, table

CAP = 12 * 2**30
type Steps = dict[str, Callable[[], Any]]


def pixels(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype="uint8")


def application(name: str, count: int) -> Steps:
    model, x = getattr(keras.applications, name)(weights=None, classes=10), pixels(count, 224)
    return {"initialize": lambda: kg.initialize(model, x, np.arange(count) % 10)}


def long_signals(length: int) -> Steps:
    body = [keras.layers.Conv1D(2, 9, activation="relu"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((length, 1)), *body, keras.layers.Dense(2)])
    x = np.random.default_rng(0).standard_normal((20, length, 1), "float32")
    return {"initialize": lambda: kg.initialize(model, x, np.arange(20) % 2)}


def stream(num_classes: int) -> Steps:
    """Four float32 images of each class, at 224×224."""
    body = [keras.layers.Conv2D(32, 7, 4, activation="relu"), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((224, 224, 3)), *body, keras.layers.Dense(num_classes)])
    images = pixels(20, 224) / np.float32(255)
    labels = np.arange(4 * num_classes).reshape(-1, 20) % num_classes
    batches = zip((images * (1 + i / 1000) for i in range(len(labels))), labels, strict=True)
    return {"initialize": lambda: kg.initialize(model, batches)}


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


def measure(make: Callable[..., Steps], *args: Any) -> dict[str, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    steps, results = make(*args), {}
    before = peak()
    for name, step in steps.items():
        start = time.process_time()
        step()
        results[name] = time.process_time() - start
    return {**results, "peak": peak(), "growth": peak() - before}


def isolated(*job: Any) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, job)


def main() -> None:
    harness = Harness(__doc__)
    jobs: dict[str, tuple[Any, ...]] = {"ResNet50/128": (application, "ResNet50", 128)}
    jobs |= {f"signals/{length}": (long_signals, length) for length in (24_000, 240_000)}
    jobs |= {f"stream/{count}": (stream, count) for count in (100, 1000)}
    jobs |= {
        "head/2048x1000": (head, 2048, 1000, 20_000),
        "head/100000x10": (head, 100_000, 10, 2000),
    }
    jobs |= {f"images/{count}": (many_images, count) for count in (50_000, 500_000)}
    jobs |= {
        f"draws/{a}x{b}": (correlation, a, b) for a, b in ((500, 200), (5000, 200), (20, 50_000))
    }
    rows = []
    for name, job in jobs.items():
        if result := harness.job(f"scale/{name}", isolated, *job):
            memory = [f"{result.pop(key):.0f}" for key in ("peak", "growth")]
            rows.append([name, "; ".join(f"{k} {v:.1f}" for k, v in result.items()), *memory])
    table("Scale", ["Case", "Seconds", "Peak (MiB)", "Growth (MiB)"], rows)


if __name__ == "__main__":
    main()
