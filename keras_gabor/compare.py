"""One network, trained from each plan: does a prior help on this data?"""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
from rich.table import Table

from keras_gabor import data, diagnostics, plot
from keras_gabor.backend import Shape
from keras_gabor.data.folders import Split
from keras_gabor.diagnostics.results import plain
from keras_gabor.graph.hooks import leaves
from keras_gabor.graph.slots import read_kernel
from keras_gabor.graph.structure import Structure
from keras_gabor.inputs.batches import Batch
from keras_gabor.inputs.sampling import places_in_group
from keras_gabor.model.initialize import initialize

PLANS = ("he", "paper", "gabor")
NUM_DIAGNOSTIC_IMAGES = 500


def _image_shape(model: keras.Model) -> Shape | None:
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        raise ValueError(f"Expected a model with one input, the image. Received {len(inputs)}.")
    shape = inputs[0].shape if inputs else (model.get_build_config() or {}).get("input_shape")
    if not shape or len(shape) < 3:
        return None
    height, width, channels = (*shape[1:], 1)[:3]
    return height or 64, width or 64, channels


def _pixel_scale(x: np.ndarray, model: keras.Model) -> float:
    """Bring 8-bit and 16-bit pixels to [0, 1], unless the model does its own scaling."""
    own = (keras.layers.Rescaling, keras.layers.Normalization)
    if any(isinstance(layer, own) for layer in leaves(model).values()):
        return 1.0
    # Judged by value, since 8-bit pixels are often stored as floats.
    high = x.max() if x.min() >= 0 else 0
    return 1 / 65535 if high > 255 else 1 / 255 if high > 16 else 1.0


def prepare(source: Path | None, model_file: Path | None) -> tuple[keras.Model, Split, Split]:
    """Return the network, and the training and test data as it takes them."""
    model = shape = None
    if model_file is not None:
        if not model_file.is_file() or model_file.suffix != ".keras":
            raise FileNotFoundError(f"Expected a .keras file. Received: {model_file}")
        model = keras.saving.load_model(model_file)
        shape = _image_shape(model)
    splits = data.load_sample() if source is None else data.load(source, shape)
    (x, y), (x_test, y_test) = splits
    if shape not in (None, x.shape[1:]):
        raise ValueError(f"The model takes images of shape {shape}. Received: {x.shape[1:]}")
    if model is None:
        if min(x.shape[1:3]) < 7:
            raise ValueError(f"The default network needs 7×7 pixels. Received: {x.shape[1:3]}")
        classes = np.unique(np.concatenate([y, y_test]))  # Labels may start at 1, or skip.
        y, y_test = np.searchsorted(classes, y), np.searchsorted(classes, y_test)
        model = data.paper_cnn(x.shape[1:], len(classes))
    scale = np.float32(_pixel_scale(x, model))
    flat = len(getattr(model, "input_shape", ())) == 2
    x, x_test = (np.multiply(a, scale, dtype="float32") for a in (x, x_test))
    x, x_test = (a.reshape(len(a), -1) if flat else a for a in (x, x_test))
    return model, (x, y), (x_test, y_test)


def measure(
    model: keras.Model, train: Split, test: Split, plan: str, settings: dict[str, int]
) -> dict[str, Any]:
    shared: dict[str, Any] = {"priors": plan, "seed": settings["seed"]}
    runs: dict[str, Any] = {name: settings[name] for name in ("num_runs", "num_steps")}
    curves = diagnostics.training_curves(
        model,
        train[0],
        train[1],
        validation_data=test,
        num_points=40,
        verbose=True,
        **runs,
        **shared,
    )
    in_turn = np.argsort(places_in_group(train[1]), kind="stable")
    few = Batch(*train)[in_turn[: max(NUM_DIAGNOSTIC_IMAGES, 2 * train[1].max() + 2)]]
    draws = {"num_draws": settings["num_draws"], **shared}
    return {
        "curves": curves,
        "entropy": diagnostics.predictive_entropy(model, few.x, **draws),
        "cappa": diagnostics.cappa(model, few.x, few.y, **draws),
        "correlation": diagnostics.activation_correlation(model, few.x, few.y, **draws),
        "scales": diagnostics.activation_scales(model, few.x, **shared),
    }


def table(results: dict[str, dict[str, Any]]) -> Table:
    target = results["he"]["curves"].mean.max()

    def column(result: dict[str, Any]) -> list[str]:
        curves, scales = result["curves"], result["scales"]
        steps = curves.steps_to(target)
        problem = scales.explodes and f"explodes at {scales.explodes}"
        return [
            *(f"{100 * curves.mean[i]:.1f} ± {100 * curves.stderr[i]:.1f}" for i in (0, -1)),
            "not reached" if steps is None else str(steps),
            *(
                f"{result[name].mean:.3f} ± {result[name].stderr:.3f}"
                for name in ("entropy", "cappa", "correlation")
            ),
            problem or (f"dies at {scales.dies}" if scales.dies else "steady"),
        ]

    names = ["Accuracy before (%)", "Accuracy after (%)", f"Steps to He's {target:.1%}"]
    names += ["Entropy (nats)", "CAPPA", "Correlation gap", "Signal"]
    grid = Table("Mean ± standard error", *results, box=None)
    for row in zip(names, *map(column, results.values()), strict=True):
        grid.add_row(*row)
    return grid


def write_report(
    out: Path,
    model: keras.Model,
    train: Split,
    results: dict[str, dict[str, Any]],
    settings: dict[str, int],
) -> None:
    target = float(results["he"]["curves"].mean.max())
    plans = {
        plan: {"steps_to_target": result["curves"].steps_to(target), **result}
        for plan, result in results.items()
    }
    report = plain({"settings": settings, "target_accuracy": target, "plans": plans})
    (out / "results.json").write_text(json.dumps(report), encoding="utf-8")

    def each(name: str) -> dict[str, Any]:
        return {plan: result[name] for plan, result in results.items()}

    figures = {
        "curves": plot.curves(each("curves")),
        "predictions": plot.prediction_histograms(each("entropy")),
        "correlations": plot.correlation_matrix(each("correlation")),
        "scales": plot.scales(each("scales")),
    }
    kernels = {}
    for stem in Structure(model, train[0]).called[:1]:
        for plan in results if stem.num_pixels > 1 else []:
            initialize(model, *train, priors=plan, seed=settings["seed"])
            kernels[plan] = read_kernel(stem.layer)
    if kernels:
        figures["filters"] = plot.filters(kernels)
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=120)
