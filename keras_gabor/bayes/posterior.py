"""A posterior over a model's weights, and what it predicts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import keras
import numpy as np
from keras import tree

from keras_gabor.bayes import files
from keras_gabor.bayes.approximations import Approximation, check_size
from keras_gabor.bayes.copies import copy_model
from keras_gabor.bayes.scores import Scores
from keras_gabor.bayes.streams import read_once
from keras_gabor.checks import check_count
from keras_gabor.inputs.batches import Data


class Posterior:
    """What `fit_laplace`, `fit_variational` and `sample_posterior` return.

    It keeps the values that the model's weights had, so later training does not alter it. For a
    model with several outputs, each result is a dict by output name.

    Attributes:
        diagnostics: The sampler's or the fit's report, as plain data.
    """

    def __init__(self, approximation: Approximation, diagnostics: dict[str, Any]) -> None:
        self._approximation, self._network = approximation, approximation.network
        self.diagnostics = diagnostics

    def __len__(self) -> int:
        return len(self._approximation)

    @override
    def __repr__(self) -> str:
        count, summary = sum(self._network.sizes), self.diagnostics.get("summary", "")
        return f"Posterior of {count:,} weights, in {len(self)} draws. {summary}"

    @property
    def log_evidence(self) -> float | None:
        """The log marginal likelihood of the training data, if `fit_laplace` made the posterior.

        Higher is better. It is taken at the given `prior_scale` or else at the best one, so neither
        validation data nor the temperature alters it.
        """
        return self.diagnostics.get("log_evidence")

    @property
    def noise(self) -> Any:
        """A regression's noise, as a deviation for each channel. None for a classifier."""
        return self._by_output([likelihood.stddev for likelihood in self._network.likelihoods])

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each inferred weight's draws, `(draws, *shape)`, named as in `joint_distribution`."""
        check_size(len(self), self._network)
        draws = np.stack([self._approximation.draw(index) for index in range(len(self))])
        return dict(zip(self._network.variables, self._network.split(draws), strict=True))

    def _by_output(self, results: list[Any]) -> Any:
        names = [output.name for output in self._network.structure.outputs]
        return results[0] if len(names) == 1 else dict(zip(names, results, strict=True))

    def _collect(self, x: Any, size: int, function: Callable[[Any], Any], axis: int = 0) -> Any:
        """Apply a function to each batch of inputs, and join its results along an axis."""
        data = Data(self._network.model, x, may_use_up=True)
        parts = [function(batch.x) for batch in read_once(data, size)]
        return tree.map_structure(lambda *arrays: np.concatenate(arrays, axis), *parts)

    def _in_model_layout(self, results: list[np.ndarray], axis: int) -> Any:
        pairs = zip(self._network.structure.outputs, results, strict=True)
        return self._by_output(
            [np.moveaxis(r, -1, axis) if o.is_channels_first else r for o, r in pairs]
        )

    def parameters(self, x: Any) -> Any:
        """Return every draw's logits, or Gaussian means: `(draws, examples, outputs)`."""
        source = self._approximation
        results = self._collect(x, source.batch_size_for_draws, source.parameters, axis=1)
        return self._in_model_layout(results, 2)

    def predict(self, x: Any) -> Any:
        """Return the mean class probabilities, or the mean output in regression."""

        def means(inputs: Any) -> list[np.ndarray]:
            return [forecast.mean for forecast in self._approximation.forecasts(inputs)]

        return self._in_model_layout(self._collect(x, self._approximation.batch_size, means), 1)

    def uncertainty(self, x: Any) -> dict[str, Any]:
        """Return the `"total"` uncertainty, with its `"aleatoric"` and `"epistemic"` parts.

        Each example has one of each, or each position if the output has positions. They are
        entropies in nats, or in regression variances summed over the channels.
        """

        def parts(inputs: Any) -> list[dict[str, np.ndarray]]:
            return [forecast.uncertainty() for forecast in self._approximation.forecasts(inputs)]

        return self._by_output(self._collect(x, self._approximation.batch_size, parts))

    def evaluate(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Return the mean `"log_likelihood"`, with `"accuracy"` and `"calibration_error"`.

        The last is the expected calibration error over 15 bins. Regression gets `"rmse"` instead.
        """
        data = Data(self._network.model, x, y, sample_weight, may_use_up=True)
        scores = [Scores(each) if each.is_observed else None for each in self._network.likelihoods]
        for batch in read_once(data, self._approximation.batch_size):
            for score, forecast in zip(scores, self._approximation.forecasts(batch.x), strict=True):
                if score is not None:
                    score.add(batch, forecast)
        return self._by_output([{} if score is None else score.result() for score in scores])

    def to_model(self, index: int = -1) -> keras.Model:
        """Return one draw as a new, plain Keras model."""
        index = check_count("index", index, -len(self), len(self) - 1) % len(self)
        network, values = self._network, list(self._network.values)
        parts = network.split(self._approximation.draw(index))
        for place, part in zip(network.places, parts, strict=True):
            values[place] = part
        return copy_model(network.structure, values)

    def save(self, path: str | Path) -> None:
        """Write one zip file, of a `.keras` model, `.npy` arrays and JSON. It holds no pickle."""
        files.save(Path(path), self._approximation, self.diagnostics)


def load_posterior(path: str | Path, custom_objects: dict[str, Any] | None = None) -> Posterior:
    """Read what `Posterior.save` wrote. `custom_objects` is as in `keras.saving.load_model`."""
    return Posterior(*files.load(Path(path), custom_objects))
