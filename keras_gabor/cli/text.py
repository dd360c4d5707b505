"""What the command prints."""

import math
import textwrap

import keras
import numpy as np

from keras_gabor.cli.history import History
from keras_gabor.cli.trials import Results
from keras_gabor.data.dataset import Dataset, listed
from keras_gabor.diagnostics import Estimate, Scales

type Diagnosis = dict[str, Estimate | Scales]  # By the keys of `TITLES`.

WIDTH = 100
MAX_CLASSES_SHOWN = 30
TITLES = {
    "entropy": "Entropy (nats)",
    "cappa": "CAPPA",
    "correlation": "Correlation gap",
    "scales": "Signal",
}
MEANINGS = {
    "entropy": "how evenly a draw spreads its predictions over the classes. Higher is better",
    "cappa": "a draw's accuracy once its outputs are matched to the classes. Higher is better",
    "correlation": "how much more alike outputs are within a class than across. Higher is better",
    "scales": "whether the activations keep their size from layer to layer",
}


def say(text: str = "") -> None:
    """Print a paragraph at once, even to a log file."""
    print(textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False), flush=True)


def print_table(rows: list[list[str]]) -> None:
    """Print names to the left, and the other columns to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        print("  ".join(["", name.ljust(widths[0]), *padded]).rstrip(), flush=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{10 * math.ceil(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes"


def class_counts(dataset: Dataset) -> dict[str, list[int]]:
    """Return each class's number of training and of test examples."""
    size = max(dataset.class_names) + 1
    counts = np.stack([np.bincount(y, minlength=size) for _, y in dataset.splits], axis=1)
    return {name: counts[label].tolist() for label, name in dataset.class_names.items()}


def print_data(source: str, dataset: Dataset) -> None:
    (x, y), (_, y_test) = dataset.splits
    size = "×".join(map(str, x.shape[1:-1]))
    kind = f"images of {size} pixels" if dataset.is_images else f"signals of {size} samples"
    channels = f"{x.shape[-1]} channel{'s' * (x.shape[-1] > 1)}"
    counts = class_counts(dataset)
    say(f"Data: {source}")
    say(f"{len(y) + len(y_test):,} {kind} and {channels}, in {len(counts)} classes:")
    rows = [
        [name if name.isprintable() else repr(name), *(f"{count:,}" for count in pair)]
        for name, pair in counts.items()
    ]
    print_table([["class", "training", "test"], *rows[:MAX_CLASSES_SHOWN]])
    if len(rows) > MAX_CLASSES_SHOWN:
        say(f"  and {len(rows) - MAX_CLASSES_SHOWN:,} more, which results.json lists.")
    train_name, test_name = dataset.split_names
    say(f"Training on {train_name} ({len(y):,}). Testing on {test_name} ({len(y_test):,}).")
    for remark in dataset.notes.remarks:
        say(remark)
    for warning in dataset.notes.warnings:
        say(f"Warning: {warning}")


def print_model(name: str, model: keras.Model, history: History) -> None:
    optimizer = getattr(model, "optimizer", None)
    training = f"its own {type(optimizer).__name__}" if optimizer else "Adam at a rate of 0.001"
    say(f"Model: {name}, with {model.count_params():,} weights, trained by {training}.")
    if not history.fresh:
        say(
            "Every layer that trains is already trained or initialized, so initialize can only "
            "erase it (restart=True). That is compared with training on from the given weights, "
            "which may have seen the test split. To judge the network from scratch, pass --restart."
        )
    elif history.kept:
        say(f"Every start keeps the trained or hand-set layers {listed(history.kept)}.")
    if history.presumed:
        say(f"These show no sign of training, and count as untrained: {listed(history.presumed)}.")


def _percent(values: np.ndarray) -> str:
    return f"{100 * values.mean():.1f}"


def print_results(results: Results) -> None:
    steps, *longer_steps = results.longer
    rows = [
        ["start", "its time", "accuracy at first", f"after {steps:,} steps", "gain", "speed-up"]
    ]
    for name, outcome in results.outcomes.items():
        first, last = (_percent(outcome.curves.values[:, index]) for index in (0, -1))
        gain = "" if outcome.gain is None else str(outcome.gain)
        saving = "" if outcome.gain is None else str(outcome.saving or "none shown")
        rows.append([name, f"{outcome.seconds:.2f} s", f"{first}%", f"{last}%", gain, saving])
    print_table(rows)
    longer = " and ".join(f"{_percent(results.longer[n])}% after {n:,}" for n in longer_steps)
    say(
        f"Trained for longer, the model as given scores {longer} steps. A run of {steps:,} steps "
        f"takes {results.training_seconds:.2f} s. The gain is in points, with a 95% interval for "
        "the luck of the runs and of the test split. The speed-up is the time that the model as "
        "given needs to match a start, over that start's time and its training's. The head alone "
        "is the model's own start with only its last layer fitted."
    )
    if results.from_scratch is not None:
        say(
            "From scratch, initialize against the model's own initializers gives "
            f"{results.from_scratch} points: {results.from_scratch.word}."
        )


def _cell(result: Estimate | Scales) -> str:
    if isinstance(result, Estimate):
        return f"{result.mean:.3f} ± {result.stderr:.3f}"
    if result.explodes:
        return f"explodes at {result.explodes}"
    return f"dies at {result.dies}" if result.dies else "steady"


def print_diagnostics(diagnoses: dict[str, Diagnosis]) -> None:
    say(
        "The diagnostics show random draws from each prior before it is fitted to the data, with "
        "standard errors. They do not enter the verdict."
    )
    rows = [[name, *(_cell(found[key]) for key in TITLES)] for name, found in diagnoses.items()]
    print_table([["prior", *TITLES.values()], *rows])
    for key, title in TITLES.items():
        say(f"{title}: {MEANINGS[key]}.")
