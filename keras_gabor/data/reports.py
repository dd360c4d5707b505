"""Telling the files of our own reports from the user's files."""

import json
from pathlib import Path

from PIL import Image

SIGNATURE = "keras-gabor compare"
RESULTS = "results.json"
FIGURES = ("curves.png", "filters.png", "predictions.png", "correlations.png", "scales.png")
# Version 0.1.0 signed no file. Its results had exactly these keys.
UNSIGNED_KEYS = {"settings", "target_accuracy", "plans"}


def _results(folder: Path) -> dict[str, object]:
    try:
        content = json.loads((folder / RESULTS).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def is_ours(path: Path) -> bool:
    """Whether `keras-gabor compare` wrote this file."""
    if path.name not in (RESULTS, *FIGURES) or not path.is_file():
        return False
    results = _results(path.parent)
    if path.name == RESULTS:
        return results.get("written_by") == SIGNATURE or set(results) == UNSIGNED_KEYS
    try:
        with Image.open(path) as image:
            software = str(image.info.get("Software"))
    except OSError:
        return False
    return software == SIGNATURE or (set(results) == UNSIGNED_KEYS and "Matplotlib" in software)
