"""Draws from a posterior, and what they predict."""

import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_gabor.backend import Tensor, compiled
from keras_gabor.bayes.likelihoods import Gaussian, Likelihood
from keras_gabor.bayes.weights import Weights
from keras_gabor.checks import check_count
from keras_gabor.graph.structure import Structure
from keras_gabor.inputs.batches import Data, as_tensors
from keras_gabor.inputs.examples import read_all
from keras_gabor.tfp import tf, tfp

FORMAT = 1
MAX_VALUES = 2**30


def concatenate(parts: list[Any]) -> Any:
    return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def check_size(num_draws: int, weights: Weights) -> None:
    if num_draws * sum(weights.sizes) > MAX_VALUES:
        raise ValueError(
            f"{num_draws} draws of {sum(weights.sizes):,} weights pass the limit of 4 GiB. Lower "
            "`num_draws`, or infer fewer layers."
        )


class Posterior:
    """What `sample_posterior` and `fit_variational` return.

    It keeps the values that the model's other weights had, so later training does not alter it.

    Attributes:
        diagnostics: The sampler's or the fit's report, as plain data.
    """

    def __init__(self, weights: Weights, flat: np.ndarray, diagnostics: dict[str, Any]) -> None:
        self._weights, self._flat, self.diagnostics = weights, flat, diagnostics
        self._likelihood, self._model = weights.likelihood, weights.model
        self._snapshot = [tf.convert_to_tensor(weight.numpy()) for weight in self._model.weights]

        def forward(flat: Tensor, snapshot: list[Tensor], x: Any) -> Tensor:
            return weights.parameters(weights.split(flat), x, snapshot)

        self._forward = compiled(forward)

    def __len__(self) -> int:
        return len(self._flat)

    def __repr__(self) -> str:
        summary = self.diagnostics.get("summary", "")
        return f"Posterior of {self._flat.shape[1]:,} weights, in {len(self)} draws. {summary}"

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each inferred weight's draws, `(draws, *shape)`, named as in `joint_distribution`."""
        parts = self._weights.split(self._flat)
        return {
            name: part.numpy() for name, part in zip(self._weights.variables, parts, strict=True)
        }

    def parameters(self, x: Any) -> np.ndarray:
        """Return every draw's logits, or Gaussian means: `(draws, examples, outputs)`."""
        return np.concatenate([parameters for parameters, _ in self._by_batch(x, None)], axis=1)

    def _by_batch(self, x: Any, y: Any) -> Iterator[tuple[np.ndarray, Any]]:
        whole = read_all(Data(self._model, x, y))
        most = max(2**24 // (len(self) * self._likelihood.num_outputs), 1)
        size = min(self._likelihood.structure.batch_size, most)
        for start in range(0, len(whole), size):
            batch = whole[start : start + size]
            inputs = as_tensors(batch.x)
            parameters = np.stack(
                [self._forward(flat, self._snapshot, inputs) for flat in self._flat]
            )
            yield parameters, batch.y

    def _means(self, parameters: np.ndarray) -> np.ndarray:
        if self._likelihood.name == "categorical":
            return special.softmax(parameters, axis=-1)
        return special.expit(parameters) if self._likelihood.name == "bernoulli" else parameters

    def predict(self, x: Any) -> np.ndarray:
        """Return the mean class probabilities, or the mean output in regression."""
        return concatenate([self._means(p).mean(axis=0) for p, _ in self._by_batch(x, None)])

    def uncertainty(self, x: Any) -> dict[str, np.ndarray]:
        """Return each example's `"total"` uncertainty, with `"aleatoric"` and `"epistemic"`.

        They are entropies in nats, or in regression variances summed over the outputs.
        """

        def entropy(chances: np.ndarray) -> np.ndarray:
            others = special.entr(1 - chances) if self._likelihood.name == "bernoulli" else 0
            return np.sum(special.entr(chances) + others, axis=-1)

        parts = []
        for parameters, _ in self._by_batch(x, None):
            means = self._means(parameters)
            if self._likelihood.name == "gaussian":
                noise = np.full(means.shape[1], means.shape[2] * self._likelihood.stddev**2)
                total = noise + means.var(axis=0).sum(axis=-1)
            else:
                noise, total = entropy(means).mean(axis=0), entropy(means.mean(axis=0))
            parts.append(
                {"total": total, "aleatoric": noise, "epistemic": np.maximum(total - noise, 0)}
            )
        return concatenate(parts)

    def evaluate(self, x: Any, y: Any = None) -> dict[str, float]:
        """Return the mean `"log_likelihood"`, with `"accuracy"` and `"calibration_error"`.

        The last is the expected calibration error over 15 bins. Regression gets `"rmse"` instead.
        """
        parts = []
        for parameters, labels in self._by_batch(x, y):
            targets = self._likelihood.targets(labels)
            logs = self._likelihood.distribution(parameters).log_prob(targets).numpy()
            mixed = special.logsumexp(logs, axis=0) - np.log(len(self))
            parts.append((mixed, self._means(parameters).mean(axis=0), targets))
        logs, means, targets = concatenate(parts)
        scores = {"log_likelihood": logs.mean()}
        if self._likelihood.name == "gaussian":
            scores["rmse"] = np.sqrt(np.mean((means - targets) ** 2))
        else:
            if self._likelihood.name == "bernoulli":
                means, targets = np.stack([1 - means, means], -1).reshape(-1, 2), targets.ravel()
            scores["accuracy"] = np.mean(means.argmax(axis=1) == targets)
            logits = np.log(np.maximum(means, 1e-30))
            scores["calibration_error"] = tfp.stats.expected_calibration_error(15, logits, targets)
        return {name: float(value) for name, value in scores.items()}

    def to_model(self, index: int = -1) -> keras.Model:
        """Return one draw as a new, plain Keras model."""
        flat = self._flat[check_count("index", index, -len(self), len(self) - 1)]
        model = keras.saving.deserialize_keras_object(
            {**keras.saving.serialize_keras_object(self._model), "compile_config": None},
            custom_objects={
                type(layer).__name__: type(layer) for layer in self._model._flatten_layers()
            },
            safe_mode=False,  # The config comes from the live model, not from a file.
        )
        if len(model.weights) != len(self._snapshot):
            model(self._likelihood.structure.example)
        model.set_weights(self._snapshot)
        for place, value in zip(self._places(), self._weights.split(flat), strict=True):
            model.weights[place].assign(value)
        return model

    def _places(self) -> list[int]:
        places = {id(weight): place for place, weight in enumerate(self._model.weights)}
        return [places[id(variable)] for variable in self._weights.variables.values()]

    def save(self, path: str | Path) -> None:
        """Write one zip file, of a `.keras` model, the draws as `.npy`, and JSON. No pickle."""
        settings = {
            "format": FORMAT,
            "weights": dict(zip(self._weights.variables, self._places(), strict=True)),
            "likelihood": self._likelihood.name,
            "stddev": self._likelihood.stddev,
            "diagnostics": self.diagnostics,
        }
        # Written beside the target and then moved, so that a failure leaves an old file whole.
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as name:
            folder = Path(name)
            self.to_model().save(folder / "model.keras")
            with zipfile.ZipFile(folder / "posterior.zip", "w") as file:
                file.write(folder / "model.keras", "model.keras")
                file.writestr("posterior.json", json.dumps(settings))
                with file.open("draws.npy", "w", force_zip64=True) as entry:
                    np.save(entry, self._flat)
            (folder / "posterior.zip").replace(path)


def load_posterior(path: str | Path, custom_objects: dict[str, Any] | None = None) -> Posterior:
    """Read what `Posterior.save` wrote. `custom_objects` is as in `keras.saving.load_model`."""
    try:
        with zipfile.ZipFile(path) as file, tempfile.TemporaryDirectory() as folder:
            if sum(entry.file_size for entry in file.infolist()) > 8 * MAX_VALUES:
                raise ValueError(f"{path} unpacks to more than the limit of 8 GiB.")
            settings = json.loads(file.read("posterior.json"))
            if settings["format"] != FORMAT:
                raise ValueError(f"{path} is from a later version of keras_gabor.")
            flat = np.load(io.BytesIO(file.read("draws.npy")), allow_pickle=False)
            model = keras.saving.load_model(file.extract("model.keras", folder), custom_objects)
        name = settings["likelihood"]
        choice = Gaussian(settings["stddev"]) if name == "gaussian" else name
        variables = {name: model.weights[place] for name, place in settings["weights"].items()}
        weights = Weights(Likelihood(Structure(model), choice), variables)
        return Posterior(
            weights, flat.reshape(len(flat), sum(weights.sizes)), settings["diagnostics"]
        )
    except (KeyError, IndexError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a saved posterior, or is damaged: {error}") from error
