"""A posterior over a model's weights, and what it predicts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import keras
import numpy as np
from keras import tree

from keras_gabor.bayes import files
from keras_gabor.bayes.approximations import Approximation, check_size
from keras_gabor.bayes.forecasts import Forecast
from keras_gabor.bayes.likelihoods import read_rows
from keras_gabor.checks import check_count
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.replay import read_once
from keras_gabor.likelihoods.scores import Scores
from keras_gabor.network.clones import clone

# One result or, for a model with several outputs, a dict of them by output name.
type ByOutput[Result] = Result | dict[str, Result]


class Posterior:
    """What `fit_laplace`, `fit_variational` and `sample_posterior` return.

    It keeps the values that the model's weights had, so later training does not alter it. For a
    model with several outputs, each result is a dict by output name.

    Attributes:
        diagnostics: The sampler's or the fit's report, as plain data.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
        >>> posterior = kg.bayes.fit_laplace(model, np.eye(3), np.arange(3))
        >>> sorted(posterior.evaluate(np.eye(3), np.arange(3)))
        ['accuracy', 'calibration_error', 'log_likelihood']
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
    def noise(self) -> ByOutput[np.ndarray | None]:
        """A regression's noise, as a standard deviation for each channel. None for a classifier."""
        return self._by_output([likelihood.stddev for likelihood in self._network.likelihoods])

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each inferred weight's draws, `(draws, *shape)`, named as in `joint_distribution`."""
        check_size(len(self), self._network)
        draws = np.stack([self._approximation.draw(index) for index in range(len(self))])
        return dict(zip(self._network.variables, self._network.split(draws), strict=True))

    def _by_output[Result](self, results: list[Result]) -> ByOutput[Result]:
        names = [output.name for output in self._network.structure.outputs]
        return results[0] if len(names) == 1 else dict(zip(names, results, strict=True))

    def _collect[Result](
        self, x: object, size: int, function: Callable[[Any], Result], axis: int = 0
    ) -> Result:
        """Apply a function to each batch of inputs, and join its results along an axis."""
        data = Data(self._network.model, x, may_use_up=True)
        parts = [function(batch.x) for batch in read_once(data, size)]
        return tree.map_structure(lambda *arrays: np.concatenate(arrays, axis), *parts)

    def _in_model_layout(self, results: list[np.ndarray], axis: int) -> ByOutput[np.ndarray]:
        pairs = zip(self._network.structure.outputs, results, strict=True)
        return self._by_output(
            [np.moveaxis(r, -1, axis) if o.is_channels_first else r for o, r in pairs]
        )

    def parameters(self, x: object) -> ByOutput[np.ndarray]:
        """Run every draw of the weights.

        Args:
            x: Inputs, or a data set.

        Returns:
            The logits, or a regression's means, of shape `(draws, examples, outputs)`.
        """
        source = self._approximation
        size = source.batch_size_for_draws
        results = self._collect(x, size, lambda inputs: source.outputs(inputs).parameters, axis=1)
        return self._in_model_layout(results, 2)

    def _summarize[Result](self, x: object, summary: Callable[[Forecast], Result]) -> list[Result]:
        def of_batch(inputs: object) -> list[Result]:
            forecasts, _ = self._approximation.forecasts(inputs)
            return list(map(summary, forecasts))

        return self._collect(x, self._approximation.batch_size, of_batch)

    def predict(self, x: object) -> ByOutput[np.ndarray]:
        """Predict with the whole posterior.

        Args:
            x: Inputs, or a data set.

        Returns:
            The mean class probabilities, or the mean output in regression.
        """
        return self._in_model_layout(self._summarize(x, lambda forecast: forecast.mean), 1)

    def uncertainty(self, x: object) -> ByOutput[dict[str, np.ndarray]]:
        """Say how uncertain each example's prediction is, or each position's.

        Args:
            x: Inputs, or a data set.

        Returns:
            The `"total"` uncertainty, with its `"aleatoric"` and `"epistemic"` parts. They are
            entropies in nats, or in regression variances summed over the channels.
        """
        parts = self._summarize(x, Forecast.uncertainty)
        return self._by_output(parts)

    def evaluate(
        self, x: object, y: object = None, sample_weight: object = None
    ) -> ByOutput[dict[str, float]]:
        """Score the predictions. Masked steps do not count, and nor does an output with no loss.

        Args:
            x: Inputs, or a data set that yields its own targets.
            y: The targets.
            sample_weight: As in `fit`.

        Returns:
            The mean `"log_likelihood"`, with `"accuracy"` and the expected `"calibration_error"`
            over 15 bins. Regression gets `"rmse"` in place of those two.

        Raises:
            ValueError: If the targets do not fit the likelihood, or none of them counts.
        """
        data = Data(self._network.model, x, y, sample_weight, may_use_up=True)
        scores = {each.index: Scores(each.family) for each in self._network.observed}
        totals = dict.fromkeys(scores, 0.0)
        for batch in read_once(data, self._approximation.batch_size):
            forecasts, masks = self._approximation.forecasts(batch.x)
            for index, score in scores.items():
                forecast = forecasts[index]
                targets, weights = read_rows(forecast.likelihood, batch, masks[index])
                score.add(forecast.mean, targets, weights)
                logs = forecast.log_prob(targets.reshape(forecast.mean.shape))
                totals[index] += float(weights.astype("float64") @ logs.ravel())
        results: list[dict[str, float]] = [{} for _ in self._network.likelihoods]
        for index, score in scores.items():
            log_likelihood = float(totals[index] / score.weight)
            results[index] = {"log_likelihood": log_likelihood, **score.summary()}
        return self._by_output(results)

    def to_model(self, index: int = -1) -> keras.Model:
        """Make a model of one draw.

        Args:
            index: Which draw. A negative one counts from the end.

        Returns:
            A new, plain, uncompiled Keras model.

        Raises:
            ValueError: If there is no such draw.
        """
        index = check_count("index", index, -len(self), len(self) - 1) % len(self)
        return clone(self._network.structure, self._approximation.weights(index), silenced=True)

    def save(self, path: str | Path) -> None:
        """Write one zip file, of a `.keras` model, `.npy` arrays and JSON. It holds no pickle.

        Args:
            path: The file. If the writing fails, an older file there stays whole.
        """
        files.save(Path(path), self._approximation, self.diagnostics)


def load_posterior(path: str | Path, custom_objects: dict[str, object] | None = None) -> Posterior:
    """Read what `Posterior.save` wrote.

    Args:
        path: The file.
        custom_objects: As in `keras.saving.load_model`.

    Returns:
        The posterior, with the same draws.

    Raises:
        ValueError: If the file is damaged, too large, or from a later version.

    Example:
        >>> import tempfile
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kg.bayes.fit_laplace(model, np.eye(2), np.ones(2)).save(f"{folder}/posterior.zip")
        ...     len(kg.bayes.load_posterior(f"{folder}/posterior.zip"))
        32
    """
    return Posterior(*files.load(Path(path), custom_objects))
