"""Workloads with few examples, and their runs, for the benchmarks of penalties and layers."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks import workloads
from benchmarks.harness import Harness, summary
from benchmarks.runs import Start, load, run
from benchmarks.workloads import WORKLOADS, Workload

SEEDS = (0, 1, 2)


def one_layer(images: Any, stem: Any = None) -> Any:
    stem = stem or layers.Conv2D(16, 11, strides=2, padding="same", activation="relu")
    return layers.Dense(10)(layers.Flatten()(layers.MaxPooling2D()(stem(images))))


def batch_norm_net(images: Any) -> Any:
    x = workloads.conv_block(images, 32, size=5, stride=2)
    x = workloads.conv_block(x, 48, stride=2)
    x = workloads.conv_block(x, 64, stride=2)
    return workloads.pooled_head(workloads.conv_block(x, 96), 10)


def cifar(network: Callable[[Any], Any], num_examples: int, augment: bool = False) -> Workload:
    return Workload(network, "cifar10", 600, 32, 3e-3, augment, num_examples=num_examples)


def with_stem(workload: Workload, make_stem: Callable[[], Any]) -> Workload:
    return dataclasses.replace(workload, network=lambda x: workload.network(x, stem=make_stem()))


SMALL_DATA = {
    "waveform_300": WORKLOADS["waveform_300"],
    "wide_stem_1000": cifar(one_layer, 1000),
    "plain_1000": cifar(workloads.plain, 1000),
    "batch_norm_2000": cifar(batch_norm_net, 2000, augment=True),
}


def as_written(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    """Keras's start."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """One workload from one start. `name` is the prefix of its jobs' names."""

    name: str
    workload: Workload
    start: Start = as_written
    rate_factor: float = 1.0

    def result(self, harness: Harness, seed: int) -> dict[str, float] | None:
        def train() -> dict[str, float]:
            splits = load(harness.options.data, self.workload.data, self.workload.num_examples)
            return run(self.workload, splits, self.start, seed, self.rate_factor)

        return harness.job(f"{self.name}/seed_{seed}", train)

    def cell(self, harness: Harness, seeds: Iterable[int] = SEEDS) -> str:
        """The mean test score of the seeds that have run."""
        results = [self.result(harness, seed) for seed in seeds]
        return summary([result["test"] for result in results if result] or None, scale=1)


def best_cell(harness: Harness, trials: Mapping[Any, Trial]) -> str:
    """Pick a trial by one seed's validation score, and report it with its key."""
    results = {key: trial.result(harness, SEEDS[0]) for key, trial in trials.items()}
    if not all(results.values()):
        return ""
    best = list(trials)[np.argmax([result["validation"] for result in results.values()])]
    return f"{trials[best].cell(harness)} ({best})"
