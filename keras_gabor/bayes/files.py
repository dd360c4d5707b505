"""The file that holds a posterior. docs/bayes.md describes its format."""

import dataclasses
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gabor.bayes.approximations import Approximation, DiagonalPlusLowRank, Draws
from keras_gabor.bayes.copies import copy_model
from keras_gabor.bayes.laplace.kronecker import Factors
from keras_gabor.bayes.laplace.linearized import Laplace
from keras_gabor.bayes.likelihoods import FAMILIES, Likelihood
from keras_gabor.bayes.network import Network
from keras_gabor.network.structure import Structure

FORMAT = 2
MAX_BYTES = 2**33
APPROXIMATIONS: dict[str, Any] = {kind.name: kind for kind in (Draws, DiagonalPlusLowRank, Laplace)}


def _encode(value: Any, name: str, file: zipfile.ZipFile) -> Any:
    """Return a value as JSON. Each array in it goes to the file, and its name stands for it."""
    if isinstance(value, np.ndarray):
        with file.open(f"{name}.npy", "w", force_zip64=True) as entry:
            np.save(entry, value)
        return {"array": f"{name}.npy"}
    if isinstance(value, list):
        return [_encode(part, f"{name}.{place}", file) for place, part in enumerate(value)]
    if dataclasses.is_dataclass(value):
        keys = [field.name for field in dataclasses.fields(value) if field.name != "network"]
        return {key: _encode(getattr(value, key), f"{name}.{key}", file) for key in keys}
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, file: zipfile.ZipFile) -> Any:
    match value:
        case list():
            return [_decode(part, file) for part in value]
        case {"array": name}:
            with file.open(name) as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)
        case dict():
            return {key: _decode(part, file) for key, part in value.items()}
    return value


def _describe(likelihood: Likelihood) -> dict[str, Any]:
    return {
        "family": likelihood.family,
        "stddev": None if likelihood.stddev is None else likelihood.stddev.tolist(),
        "ignored": [int(label) for label in likelihood.ignored],
        "is_observed": likelihood.is_observed,
    }


def save(path: Path, approximation: Approximation, diagnostics: dict[str, Any]) -> None:
    network = approximation.network
    # Written beside the target and then moved, so that a failure leaves an old file whole.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        copy_model(network.structure, network.values).save(folder / "model.keras")
        with zipfile.ZipFile(folder / "posterior.zip", "w") as file:
            file.write(folder / "model.keras", "model.keras")
            settings = {
                "format": FORMAT,
                "weights": dict(zip(network.variables, network.places, strict=True)),
                "likelihoods": [_describe(likelihood) for likelihood in network.likelihoods],
                "approximation": approximation.name,
                "fields": _encode(approximation, approximation.name, file),
                "diagnostics": diagnostics,
            }
            if isinstance(approximation, Laplace):
                # By place, since a subclassed model's layers may get other names when it is loaded.
                names = list(network.structure.slots)
                for layer in settings["fields"]["layers"]:  # type: ignore[index]
                    layer["layer"] = names.index(layer["layer"])
            file.writestr("posterior.json", json.dumps(settings))
        (folder / "posterior.zip").replace(path)


def _from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held draws, and the likelihood of one output."""
    is_gaussian = settings["likelihood"] == "gaussian"
    likelihood: dict[str, Any] = {
        "family": FAMILIES[settings["likelihood"]],
        "stddev": settings["stddev"] if is_gaussian else None,
        "ignored": [],
        "is_observed": True,
    }
    fields = {"draws": {"array": "draws.npy"}}
    return {**settings, "likelihoods": [likelihood], "approximation": "draws", "fields": fields}


def _network(model: Any, settings: dict[str, Any]) -> Network:
    structure, likelihoods = Structure(model), []
    outputs = tuple(structure.outputs)
    for index, saved in enumerate(settings["likelihoods"]):
        ignored, stddev = tuple(saved["ignored"]), saved["stddev"]
        found = Likelihood(outputs, index, saved["family"], None, ignored, saved["is_observed"])
        likelihoods.append(found if stddev is None else found.with_noise(stddev))
    variables = {name: model.weights[place] for name, place in settings["weights"].items()}
    return Network(structure, likelihoods, variables)


def load(path: Path, custom_objects: dict[str, Any] | None) -> tuple[Approximation, dict[str, Any]]:
    """Return the approximation and the diagnostics."""
    try:
        with zipfile.ZipFile(path) as file, tempfile.TemporaryDirectory() as folder:
            if sum(entry.file_size for entry in file.infolist()) > MAX_BYTES:
                raise ValueError(f"{path} unpacks to more than the limit of 8 GiB.")
            settings = json.loads(file.read("posterior.json"))
            if settings["format"] not in (1, FORMAT):
                raise ValueError(f"{path} is from a later version of keras_gabor.")
            settings = _from_format_1(settings) if settings["format"] == 1 else settings
            fields = _decode(settings["fields"], file)
            model = keras.saving.load_model(file.extract("model.keras", folder), custom_objects)
        network = _network(model, settings)
        kind = APPROXIMATIONS[settings["approximation"]]
        if kind is Laplace:
            names = list(network.structure.slots)
            fields["layers"] = [
                Factors(**{**f, "layer": names[f["layer"]]}) for f in fields["layers"]
            ]
        approximation = kind(network, **fields)
        if approximation.draw(0).shape != (sum(network.sizes),):
            raise IndexError("its draws do not fit its model")
        return approximation, settings["diagnostics"]
    except (KeyError, IndexError, json.JSONDecodeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a saved posterior, or is damaged: {error}") from error
