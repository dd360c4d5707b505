"""Data, saved results and tables, shared by the benchmarks."""

import argparse
import functools
import json
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_gabor as kg
from keras_gabor.diagnostics.results import plain, standard_error

SEEDS = range(5)
NUM_HELD_OUT = 5000
type Split = tuple[np.ndarray, np.ndarray]


class Harness:
    """Runs named jobs and keeps each result in a file, so that a second run resumes."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        add = parser.add_argument
        add("--data", type=Path, help="a folder of NAME.npz files (default: keras.datasets)")
        add("--out", type=Path, default="benchmarks/results", help="where results are kept")
        add("--only", default="", help="run just the jobs whose names match this expression")
        add(
            "--tune",
            action="store_true",
            help="score on held-out training images, not the test set",
        )
        add("--full", action="store_true", help="add the jobs that take hours on a CPU")
        self.options = parser.parse_args()
        self.out = self.options.out / "tuning" if self.options.tune else self.options.out
        self.out.mkdir(parents=True, exist_ok=True)
        self.data = functools.cache(self._load)

    def raw(self, name: str) -> tuple[Split, Split]:
        """Return the training and the scoring split, with pixels as they are stored."""
        if self.options.data:
            splits = kg.data.load(self.options.data / f"{name}.npz")
        else:
            splits = getattr(keras.datasets, name).load_data()
        (x, y), test = ((x.reshape(*x.shape[:3], -1), y.ravel().astype("int32")) for x, y in splits)
        if not self.options.tune:
            return (x, y), test
        end = len(x) - min(NUM_HELD_OUT, len(x) // 6)
        return (x[:end], y[:end]), (x[end:], y[end:])

    def _load(self, name: str) -> list[Split]:
        """Return both splits with pixels in [0, 1]."""
        return [(x / np.float32(255), y) for x, y in self.raw(name)]

    def job(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return the job's result, or None if it has none yet and `--only` leaves it out."""
        path = self.out / f"{name.replace('/', '.')}.json"
        if not path.exists() and re.search(self.options.only, name):
            start = time.perf_counter()
            draft = path.with_suffix(".part")
            draft.write_text(json.dumps(plain(function(*args, **kwargs))))
            draft.replace(path)
            print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
        return json.loads(path.read_text()) if path.exists() else None


def per_class(split: Split, count: int, seed: int) -> Split:
    """Return `count` random examples of each class."""
    x, y = split
    order = np.random.default_rng(seed).permutation(len(y))
    rows = np.sort(np.concatenate([order[y[order] == c][:count] for c in np.unique(y)]))
    return x[rows], y[rows]


def summary(values: Any, scale: float = 100, digits: int = 1) -> str:
    """Format a mean and its standard error."""
    if values is None:
        return ""
    array = scale * np.asarray(values, "float64")
    error = f" ± {standard_error(array):.{digits}f}" if len(array) > 1 else ""
    return f"{array.mean():.{digits}f}{error}"


def table(title: str, header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> None:
    """Print a Markdown table."""
    header, body = list(header), [list(row) for row in rows]
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *body]:
        print("| " + " | ".join("" if cell is None else str(cell) for cell in row) + " |")


def time_in_turn(
    functions: dict[str, Callable[[], Any]],
    rounds: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each function's median seconds. They take turns, so drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            start = clock()
            function()
            times[name].append(clock() - start)
    return {name: float(np.median(values)) for name, values in times.items()}
