"""The time and the peak memory of each public call, alone or against another checkout.

Every call runs once in a fresh process, so its tracing is counted, as it is for a user. Importing
Keras and making the model and the data are not timed, but are part of the peak memory. Run it on an
idle machine.
"""

import argparse
import functools
import importlib
import json
import math
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

ROOT = Path(__file__).resolve().parents[1]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SHAPE = (28, 28, 1)  # That of the built-in sample.
NEED_TENSORFLOW = "tf_data|fit_variational|sample_posterior"

type Call = Callable[[], object]


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float


def package() -> ModuleType:
    """Imported late, so that the import can be timed, and only from the checkout under test."""
    return importlib.import_module("keras_gabor")


def sample(count: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    (x, y), _ = package().data.load_sample()
    return x[:count] / np.float32(255), y[:count]


def compiled(model: keras.Model, loss: keras.Loss | str = LOSS) -> keras.Model:
    model.compile("adam", loss)
    return model


def tiny_cnn() -> keras.Model:
    return compiled(package().data.paper_cnn(SHAPE))


def trained_cnn() -> keras.Model:
    model = compiled(package().data.paper_cnn(SHAPE, depth=2))
    model.fit(*sample(), batch_size=100, verbose=0)
    return model


def workload(name: str) -> keras.Model:
    # By its path, since `benchmarks` would be the other checkout's, whose networks may differ.
    network = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))[name]
    images = keras.Input(SHAPE)
    return compiled(keras.Model(images, network(images)))


# Each function below prepares a call, and returns it.


def initialize(make_model: Callable[[], keras.Model]) -> Call:
    return functools.partial(package().initialize, make_model(), *sample())


def initialize_one_hot() -> Call:
    x, y = sample()
    model = compiled(tiny_cnn(), keras.losses.CategoricalCrossentropy(from_logits=True))
    return functools.partial(package().initialize, model, x, np.eye(10, dtype="float32")[y])


def initialize_regression() -> Call:
    x = np.random.default_rng(0).standard_normal((10_000, 32), "float32")
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    hidden = [layers.Dense(128, "relu") for _ in range(2)]
    model = compiled(keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(1)]), "mse")
    return functools.partial(package().initialize, model, x, y)


def initialize_stream() -> Call:
    import tensorflow as tf

    stream = tf.data.Dataset.from_tensor_slices(sample()).batch(32)
    return functools.partial(package().initialize, tiny_cnn(), stream)


def initialize_application(is_frozen: bool) -> Call:
    x, y = sample(500)
    x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, axis=-1)
    backbone = keras.applications.MobileNetV2(x.shape[1:], 0.35, include_top=False, weights=None)
    if is_frozen:
        # Under its first statistics the signal dies, and no head could be fitted to it.
        for layer in backbone.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.momentum = 0.0
        backbone(x[:64], training=True)
        backbone.trainable = False
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    model = compiled(keras.Sequential([keras.Input(x.shape[1:]), backbone, *head]))
    return functools.partial(package().initialize, model, x, y)


def regularize(make_model: Callable[[], keras.Model]) -> Call:
    return functools.partial(package().regularize, make_model(), num_examples=3000)


def from_data() -> Call:
    backbone = keras.Sequential([keras.Input(SHAPE), *tiny_cnn().layers[:-1]])
    return functools.partial(package().FeatureSpecificInitializer.from_data, backbone, *sample())


def diagnostic(name: str, takes_labels: bool) -> Call:
    x, y = sample(500)
    data = (x, y) if takes_labels else (x,)
    function = getattr(package().diagnostics, name)
    return functools.partial(function, tiny_cnn(), *data, num_draws=200, verbose=False)


def training_curves() -> Call:
    return functools.partial(
        package().diagnostics.training_curves,
        tiny_cnn(),
        *sample(),
        validation_data=sample(500),
        num_runs=2,
        num_steps=300,
        verbose=False,
    )


def fit_laplace(which: str) -> Call:
    return functools.partial(package().bayes.fit_laplace, trained_cnn(), *sample(), layers=which)


def laplace_predict(which: str) -> Call:
    posterior = package().bayes.fit_laplace(trained_cnn(), *sample(500), layers=which)
    return functools.partial(posterior.predict, sample(1000)[0])


def fit_variational() -> Call:
    function = package().bayes.fit_variational
    return functools.partial(function, trained_cnn(), *sample(), num_steps=300, verbose=False)


def sample_posterior() -> Call:
    kg = package()
    return functools.partial(
        kg.bayes.sample_posterior,
        tiny_cnn(),
        *sample(50),
        priors={"head": kg.VarianceScalingPrior()},
        method="hmc",
        num_draws=30,
        num_warmup=30,
        num_chains=2,
        max_leapfrog_steps=16,
        verbose=False,
    )


def compare() -> Call:
    sys.argv = ["keras-gabor", "compare", "--runs", "2", "--steps", "50", "--draws", "20"]
    return functools.partial(runpy.run_module, "keras_gabor", run_name="__main__")


CALLS: dict[str, Callable[[], Call]] = {
    "import": lambda: package,
    "initialize/sparse_labels": lambda: initialize(tiny_cnn),
    "initialize/one_hot_labels": initialize_one_hot,
    "initialize/mlp_regression": initialize_regression,
    "initialize/resnet": lambda: initialize(lambda: workload("resnet")),
    "initialize/transformer": lambda: initialize(lambda: workload("transformer")),
    "initialize/tf_data": initialize_stream,
    "initialize/mobilenet": lambda: initialize_application(is_frozen=False),
    "initialize/frozen_mobilenet": lambda: initialize_application(is_frozen=True),
    "regularize/plain": lambda: regularize(lambda: workload("plain")),
    "regularize/batch_norm": lambda: regularize(lambda: workload("resnet")),
    "from_data": from_data,
    "predictive_entropy": lambda: diagnostic("predictive_entropy", takes_labels=False),
    "activation_scales": lambda: diagnostic("activation_scales", takes_labels=False),
    "activation_correlation": lambda: diagnostic("activation_correlation", takes_labels=True),
    "cappa": lambda: diagnostic("cappa", takes_labels=True),
    "training_curves": training_curves,
    "fit_laplace/last": lambda: fit_laplace("last"),
    "fit_laplace/last/predict": lambda: laplace_predict("last"),
    "fit_laplace/all": lambda: fit_laplace("all"),
    "fit_laplace/all/predict": lambda: laplace_predict("all"),
    "fit_variational": fit_variational,
    "sample_posterior": sample_posterior,
    "compare": compare,
}


def measure_here(name: str, root: Path) -> Cost:
    keras.utils.set_random_seed(0)
    call = CALLS[name]()
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    call()
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    if root not in Path(package().__file__).parents:
        raise RuntimeError(f"The package came from {package().__file__}, and not from {root}.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return Cost(cpu_seconds, wall_seconds, peak / 1e6)


def measure(name: str, root: Path) -> Cost:
    """Run one call in a fresh process. If it fails, show why and return NaNs."""
    command = [sys.executable, "-P", __file__, str(root), "--child", name]
    with tempfile.TemporaryDirectory() as folder:  # `compare` writes a report.
        environment = {**os.environ, "PYTHONPATH": str(root)}
        child = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if child.returncode:
        print(f"{name} failed in {root}:\n{child.stderr[-1000:]}", file=sys.stderr)
        return Cost(math.nan, math.nan, math.nan)
    return Cost(*json.loads(child.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("other", nargs="?", type=Path, help="the root of a checkout to compare this one with")
    add("--only", default="", help="run just the calls whose names match this expression")
    add("--rounds", type=int, default=1, help="take the least of so many runs of each call")
    add("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(f"\n{json.dumps(measure_here(options.child, options.other))}")
        return
    if options.other and not (options.other / "keras_gabor").is_dir():
        parser.error(f"{options.other} has no folder keras_gabor")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = [name for name in CALLS if re.search(options.only, name)]
    if keras.backend.backend() != "tensorflow":
        names = [name for name in names if not re.search(NEED_TENSORFLOW, name)]
    if not names:
        parser.error(f"no call matches {options.only!r}")
    roots = [ROOT, options.other.resolve()] if options.other else [ROOT]
    if options.other:
        print(f"Each cell is this checkout's figure / that of {options.other} = their ratio.\n")
    print("| Call | CPU (s) | Wall (s) | Peak memory (MB) |\n| --- | --- | --- | --- |", flush=True)
    has_failed = False
    for name in names:
        # The checkouts take turns, so that drift affects both alike.
        rounds = [[measure(name, root) for root in roots] for _ in range(options.rounds)]
        least = np.min(rounds, axis=0)  # Other work on the machine only ever adds time.
        has_failed |= bool(np.isnan(least).any())
        cells = map(format_cell, least.T, [2, 2, 0])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if has_failed:
        sys.exit("Some calls failed.")


def format_cell(figures: np.ndarray, digits: int) -> str:
    cell = " / ".join(f"{figure:.{digits}f}" for figure in figures)
    return cell if len(figures) == 1 else f"{cell} = {figures[0] / figures[1]:.2f}"


if __name__ == "__main__":
    main()
