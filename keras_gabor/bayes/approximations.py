"""The forms that a posterior over the inferred weights can take."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, override

import numpy as np

from keras_gabor.bayes.forecasts import Forecast, Mixture
from keras_gabor.bayes.network import Network, Outputs
from keras_gabor.network.weights import Weights

MAX_DRAWN_VALUES = 2**30
MAX_CACHED_VALUES = 2**26  # Draws of up to 256 MiB are kept, and others are made anew.
MAX_BATCH_PARAMETERS = 2**24


def check_size(num_draws: int, network: Network) -> None:
    if num_draws * sum(network.sizes) > MAX_DRAWN_VALUES:
        raise ValueError(
            f"{num_draws} draws of {sum(network.sizes):,} weights pass the limit of 4 GiB. Lower "
            "`num_draws`, or infer fewer layers."
        )


@dataclasses.dataclass(eq=False)
class Approximation(abc.ABC):
    """A distribution over a network's inferred weights. Its other fields are what a file holds."""

    name: ClassVar[str]
    network: Network

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of draws."""

    @abc.abstractmethod
    def draw(self, index: int) -> np.ndarray:
        """Return one draw as a vector. It is the same at every call."""

    @functools.cached_property
    def _cached_weights(self) -> list[Weights]:
        return list(map(self.weights, range(len(self))))

    def weights(self, index: int) -> Weights:
        """Return every weight of the model, as one draw has them."""
        return self.network.with_inferred(self.network.split(self.draw(index)))

    @property
    def batch_size_for_draws(self) -> int:
        most = max(MAX_BATCH_PARAMETERS // (len(self) * self.network.output_size), 1)
        return min(self.network.batch_size, most)

    @property
    def batch_size(self) -> int:
        """How many examples `forecasts` should take at once."""
        return self.batch_size_for_draws

    def outputs(self, x: Any) -> Outputs:
        """Run every draw. The parameters have the draws on a new first axis."""
        is_small = len(self) * sum(self.network.sizes) <= MAX_CACHED_VALUES
        draws = self._cached_weights if is_small else map(self.weights, range(len(self)))
        inputs, results = self.network.padded(x), []
        for weights in draws:
            parameters, masks = self.network.forward(inputs, weights)
            results.append(parameters)
        return Outputs([np.stack(parts) for parts in zip(*results, strict=True)], masks)

    def forecasts(self, x: Any) -> tuple[list[Forecast], list[np.ndarray]]:
        """Return each output's forecast, and each one's mask."""
        parameters, masks = self.outputs(x)
        return list(map(Mixture, self.network.likelihoods, parameters)), masks


@dataclasses.dataclass(eq=False)
class Draws(Approximation):
    """A sampler's draws, of shape `(draws, weights)`."""

    name = "draws"
    draws: np.ndarray

    @override
    def __len__(self) -> int:
        return len(self.draws)

    @override
    def draw(self, index: int) -> np.ndarray:
        return self.draws[index]


@dataclasses.dataclass(eq=False)
class NormalWeights(Approximation):
    """A normal distribution about the network's values, with draws that follow from a seed."""

    num_draws: int
    seed: int

    @override
    def __len__(self) -> int:
        return self.num_draws

    @abc.abstractmethod
    def _offset(self, random: np.random.RandomState) -> np.ndarray:
        """Draw the weights less their mean."""

    @override
    def draw(self, index: int) -> np.ndarray:
        # Draws come in mirrored pairs, whose first-order errors cancel in a mean.
        pair, is_mirrored = divmod(index, 2)
        # NumPy promises never to change the stream of this generator, so a file's draws stay.
        offset = self._offset(np.random.RandomState([self.seed, pair]))
        return (self.network.flat + (-offset if is_mirrored else offset)).astype("float32")


@dataclasses.dataclass(eq=False)
class DiagonalPlusLowRank(NormalWeights):
    """The covariance is `diag(stddev²) + directionsᵀ directions`. A mean field has none."""

    name = "diagonal_plus_low_rank"
    stddev: np.ndarray
    directions: np.ndarray

    @override
    def _offset(self, random: np.random.RandomState) -> np.ndarray:
        alone = self.stddev * random.standard_normal(len(self.stddev))
        return alone + random.standard_normal(len(self.directions)) @ self.directions
