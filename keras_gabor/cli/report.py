"""The files of a report. Only those of an earlier report are ever replaced."""

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_gabor import plot
from keras_gabor.cli.text import Diagnosis
from keras_gabor.cli.trials import Results
from keras_gabor.data.reports import FIGURES, RESULTS, SIGNATURE, is_ours
from keras_gabor.diagnostics.results import plain

DOTS_PER_INCH = 120


def check_folder(out: Path) -> None:
    """Refuse a folder that cannot take the report, or where it would replace a user's file."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} is not a folder that can be written. Choose another --out.")
    for path in (out / name for name in (RESULTS, *FIGURES)):
        if os.path.lexists(path) and not is_ours(path):
            raise ValueError(
                f"The report would replace {path}, which this command did not write. Move that "
                "file, or choose another folder with --out."
            )


def draw_figures(
    results: Results, diagnoses: dict[str, Diagnosis], kernels: dict[str, np.ndarray]
) -> dict[str, plot.Figure]:
    def each(key: str) -> dict[str, Any]:
        return {name: found[key] for name, found in diagnoses.items()}

    curves = {name: outcome.curves for name, outcome in results.outcomes.items()}
    figures = {"curves.png": plot.curves(curves)}
    if kernels:
        figures["filters.png"] = plot.filters(kernels)
    if diagnoses:
        figures["predictions.png"] = plot.prediction_histograms(each("entropy"))
        figures["correlations.png"] = plot.correlation_matrix(each("correlation"))
        figures["scales.png"] = plot.scales(each("scales"))
    return figures


def results_as_data(results: Results) -> dict[str, Any]:
    starts = {
        name: {
            "seconds": outcome.seconds,
            "gain": outcome.gain and vars(outcome.gain),
            "saving": outcome.saving and vars(outcome.saving),
            "curves": outcome.curves,
        }
        for name, outcome in results.outcomes.items()
    }
    return {
        "starts": starts,
        "baseline_by_steps": results.longer,
        "training_seconds": results.training_seconds,
    }


def write_report(out: Path, content: dict[str, Any], figures: dict[str, plot.Figure]) -> None:
    """Replace any earlier report as a whole, so that none of its figures stays behind."""
    files = {RESULTS: json.dumps(plain({"written_by": SIGNATURE, **content})).encode()}
    for name, figure in figures.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH, metadata={"Software": SIGNATURE})
        files[name] = buffer.getvalue()
    check_folder(out)  # Again, since the user may have saved a file there during the runs.
    out.mkdir(parents=True, exist_ok=True)
    for name in (*FIGURES, RESULTS):
        (out / name).unlink(missing_ok=True)
    for name, file_content in files.items():
        (out / name).write_bytes(file_content)
