"""Many kinds of model, trained to their best: `python -m benchmarks.zoo --data FOLDER`."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.stats import gmean

import keras_gabor as kg
from benchmarks import zoo_data as data
from benchmarks import zoo_models as models
from benchmarks.harness import Harness, table
from keras_gabor.diagnostics.results import standard_error

SEEDS = range(3)
ALLOWED_SHARE, ALLOWED_SECONDS = 0.05, 3.0  # `initialize` may take the greater of the two.

type Start = Callable[[keras.Model, Any, Any, int], Any]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model with its data and its arguments of `fit`.

    Attributes:
        measure: What it is judged by: its `"loss"`, or its `"error"` in percent.
    """

    network: Callable[[Any, Any], keras.Model]
    splits: Callable[[Path], data.Splits]
    measure: str
    epochs: int
    patience: int
    batch_size: int = 32


def _table(network: Any, splits: Any) -> Entry:
    return Entry(network, splits, "loss", epochs=200, patience=10)


def _text(network: Any, *source: Any) -> Entry:
    return Entry(network, partial(data.text, *source), "error", epochs=20, patience=2)


def _series(name: str) -> Entry:
    return Entry(models.series_convolutions, partial(data.series, name), "error", 150, 30, 16)


TABLES = {
    "sphere": _table(models.dense_classifier, data.sphere),
    "friedman": _table(models.dense_regressor, data.friedman),
    "churn": _table(
        models.table_classifier, partial(data.table, "modeldata", "mlc_churn", "churn", 2400)
    ),
    "diamonds": _table(
        models.table_regressor, partial(data.table, "ggplot2", "diamonds", "price", 2400)
    ),
}
SERIES = {
    name: _series(name)
    for name in (
        "ACSF1",
        "ArrowHead",
        "GunPoint",
        "ItalyPowerDemand",
        "JapaneseVowels",
        "PickupGestureWiimoteZ",
    )
}
OTHERS = {
    "text_convolutions": _text(models.text_convolutions, "sentence_polarity", 40, 4000),
    "text_recurrent": _text(models.text_recurrent, "subjectivity", 40, 3000),
    "text_transformer": _text(models.text_transformer, "reuters", 64, 2000),
    "dense_autoencoder": Entry(models.dense_autoencoder, data.flat_copies, "loss", 100, 5, 64),
    "denoiser": Entry(models.denoising_autoencoder, data.noisy_digits, "loss", 40, 4),
    "super_resolution": Entry(models.super_resolution, data.halved_photos, "loss", 40, 4, 8),
    "siamese": Entry(models.siamese, data.digit_pairs, "loss", 30, 3),
    "segmentation": Entry(models.segmentation, data.road_scenes, "error", 30, 4, 8),
    "fine_tuning": Entry(models.fine_tuning, data.few_flowers, "error", 12, 2),
    "mobilenet": Entry(models.mobilenet, partial(data.images, "cifar10", 3000), "error", 20, 3),
    "convnext": Entry(models.convnext, partial(data.images, "cifar10", 3000), "error", 20, 3),
    "forecaster": Entry(models.forecaster, data.ridership, "loss", 100, 5),
}
# No default was tuned to these.
UNSEEN = {
    "visits": _table(
        models.count_regressor, partial(data.table, "AER", "NMES1988", "visits", 2000)
    ),
    "price_quantiles": _table(
        models.quantile_regressor, partial(data.table, "Ecdat", "Computers", "price", 1500)
    ),
    "xception": Entry(models.xception, data.one_hot_clothes, "error", 50, 5),
    "weather": Entry(models.lstm_forecaster, data.weather, "loss", 100, 5),
    "deep_resnet": Entry(
        models.deep_resnet, partial(data.images, "fashion_mnist", 1500), "error", 20, 3
    ),
}
ZOO = TABLES | SERIES | OTHERS | UNSEEN
STARTS: dict[str, Start] = {
    "keras": lambda model, x, y, seed: None,
    "initialize": lambda model, x, y, seed: kg.initialize(model, x, y, seed=seed),
}


def run(entry: Entry, folder: Path, start: Start, seed: int) -> dict[str, Any]:
    """Train with early stopping. Times are CPU seconds, which other jobs barely move."""
    train, validation, test = entry.splits(folder)
    keras.utils.set_random_seed(seed)
    model = entry.network(*train)
    if keras.backend.backend() == "tensorflow":
        model.steps_per_execution = 64  # It changes nothing but the time.
    began = time.process_time()
    start(model, *train, seed)
    started = time.process_time()
    stop = keras.callbacks.EarlyStopping(patience=entry.patience, restore_best_weights=True)
    options = {"validation_data": validation, "callbacks": [stop], "verbose": 0}
    model.fit(*train, entry.batch_size, entry.epochs, **options)
    result = {
        "start_seconds": started - began,
        "training_seconds": time.process_time() - started,
        "best_epoch": stop.best_epoch + 1,
    }
    for name, split in {"validation": validation, "test": test}.items():
        logs = model.evaluate(*split, verbose=0, return_dict=True)
        result[name] = {"loss": logs["loss"], "error": 100 * (1 - logs.get("accuracy", 1))}
    return result


def _row(name: str, runs: dict[str, list[dict[str, Any]]], split: str) -> dict[str, Any]:
    measure = ZOO[name].measure
    theirs, ours = (np.array([run[split][measure] for run in runs[start]]) for start in STARTS)
    error = np.hypot(standard_error(theirs), standard_error(ours))
    change = ours.mean() - theirs.mean()
    verdict = "better" if change < 0 else "worse"
    seconds = np.mean([run["start_seconds"] for run in runs["initialize"]])
    training = np.mean([run["training_seconds"] for run in runs["initialize"]])
    return {
        "Model": name,
        "Measure": measure,
        "Keras": f"{theirs.mean():.4g} ± {standard_error(theirs):.2g}",
        "`initialize`": f"{ours.mean():.4g} ± {standard_error(ours):.2g}",
        "Ratio": round(ours.mean() / theirs.mean(), 2),
        "Verdict": verdict if abs(change) > 2 * error else "level",
        "Seconds": round(seconds, 1),
        "In time": seconds <= max(ALLOWED_SECONDS, ALLOWED_SHARE * training),
    }


def main() -> None:
    harness = Harness(__doc__)
    split, rows = "validation" if harness.options.tune else "test", {}
    for name, entry in ZOO.items():
        train = partial(run, entry, harness.options.data)
        runs = {
            label: [harness.job(f"zoo/{name}/{label}/{seed}", train, start, seed) for seed in SEEDS]
            for label, start in STARTS.items()
        }
        if all(map(all, runs.values())):
            rows[name] = _row(name, runs, split)
    if not rows:
        return
    table("Lower is better", next(iter(rows.values())), (row.values() for row in rows.values()))
    for title, group in {"tables": TABLES, "time series": SERIES}.items():
        if group.keys() <= rows.keys():
            ratio = gmean([rows[name]["Ratio"] for name in group])
            print(f"Geometric mean on {title}: {ratio:.2f}")


if __name__ == "__main__":
    main()
