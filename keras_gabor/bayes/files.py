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
from keras_gabor.bayes.laplace.kronecker import Factors
from keras_gabor.bayes.laplace.linearized import Laplace
from keras_gabor.bayes.likelihoods import with_noise
from keras_gabor.bayes.network import Network
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL, FAMILIES, GAUSSIAN
from keras_gabor.likelihoods.likelihood import Likelihood
from keras_gabor.likelihoods.objective import PLACEHOLDER, Objective
from keras_gabor.network.clones import clone
from keras_gabor.network.structure import Structure

FORMAT = 2
MAX_BYTES = 2**33
APPROXIMATIONS: dict[str, Any] = {kind.name: kind for kind in (Draws, DiagonalPlusLowRank, Laplace)}
SAVED_NAMES = {CATEGORICAL: "categorical", BERNOULLI: "binary", GAUSSIAN: "regression"}


def _encode(value: Any, name: str, file: zipfile.ZipFile) -> Any:
    """Return a value as JSON. Each array in it goes to the file, and its name stands for it."""
    if isinstance(value, np.ndarray):
        with file.open(f"{name}.npy", "w", force_zip64=True) as entry:
            np.save(entry, value)
        return {"array": f"{name}.npy"}
    if isinstance(value, list):
        return [_encode(part, f"{name}.{index}", file) for index, part in enumerate(value)]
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
        "family": SAVED_NAMES[likelihood.family],
        "stddev": None if likelihood.stddev is None else likelihood.stddev.tolist(),
        "ignored": [int(label) for label in likelihood.ignored],
        "is_observed": bool(likelihood.loss_weight),
    }


def save(path: Path, approximation: Approximation, diagnostics: dict[str, Any]) -> None:
    network = approximation.network
    indices = {id(weight): index for index, (weight, _) in enumerate(network.weights)}
    # Written beside the target and then moved, so that a failure leaves an old file whole.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        clone(network.structure, network.weights, silenced=True).save(folder / "model.keras")
        with zipfile.ZipFile(folder / "posterior.zip", "w") as file:
            file.write(folder / "model.keras", "model.keras")
            settings: dict[str, Any] = {
                "format": FORMAT,
                "weights": {name: indices[id(w)] for name, w in network.variables.items()},
                "likelihoods": [_describe(likelihood) for likelihood in network.likelihoods],
                "approximation": approximation.name,
                "fields": _encode(approximation, approximation.name, file),
                "diagnostics": diagnostics,
            }
            if isinstance(approximation, Laplace):
                # By index, since a subclassed model's layers may get other names when it is loaded.
                names = list(network.structure.slots)
                for layer in settings["fields"]["layers"]:
                    layer["layer"] = names.index(layer["layer"])
            file.writestr("posterior.json", json.dumps(settings))
        (folder / "posterior.zip").replace(path)


def _from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held draws, and the likelihood of one output."""
    is_gaussian = settings["likelihood"] == "gaussian"
    likelihood: dict[str, Any] = {
        "family": SAVED_NAMES[FAMILIES[settings["likelihood"]]],
        "stddev": settings["stddev"] if is_gaussian else None,
        "ignored": [],
        "is_observed": True,
    }
    fields = {"draws": {"array": "draws.npy"}}
    return {**settings, "likelihoods": [likelihood], "approximation": "draws", "fields": fields}


def _objective(structure: Structure, observed: list[bool]) -> Objective:
    """The saved model is not compiled, so this says which of its outputs need no targets."""
    if all(observed):
        return Objective.of(structure)
    prediction = structure.trace.prediction
    losses = [PLACEHOLDER if is_observed else None for is_observed in observed]
    loss = keras.tree.pack_sequence_as(prediction, losses)
    names = getattr(structure.model, "output_names", None)
    return Objective(structure.outputs, prediction, loss, output_names=names)


def _network(model: keras.Model, settings: dict[str, Any]) -> Network:
    structure, likelihoods = Structure(model), []
    objective = _objective(structure, [saved["is_observed"] for saved in settings["likelihoods"]])
    families = {name: family for family, name in SAVED_NAMES.items()}
    for index, saved in enumerate(settings["likelihoods"]):
        output, family = structure.outputs[index], families[saved["family"]]
        loss_weight = float(saved["is_observed"])
        found = Likelihood(objective, output, family, tuple(saved["ignored"]), loss_weight)
        likelihoods.append(found if saved["stddev"] is None else with_noise(found, saved["stddev"]))
    variables = {name: model.weights[index] for name, index in settings["weights"].items()}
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
