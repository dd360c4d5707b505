"""The Gauss-Newton curvature of the likelihood, as Kronecker factors, in one pass over the data.

A layer's curvature is the sum over examples and positions of `kron(a aᵀ, B)`, for an input `a` and
the curvature `B` at the layer's output. It is approximated by `kron(Σ tr(B) a aᵀ, Σ B / Σ tr(B))`,
which is exact for one output, and wherever the `B` differ only in size.

A hidden layer with many positions has its patches and their products made where the model runs.
Heads, and layers with one row an example, send their inputs to the host, where the products have 64
bits: the curvature of a precise regression spans more than 32 can hold.
"""

import dataclasses
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.bayes.forecasts import Normal, noise_variance
from keras_gabor.bayes.laplace.kronecker import Factors, Gram, design, patches_of
from keras_gabor.bayes.laplace.taps import Tapped, Taps, gain_of
from keras_gabor.bayes.network import on_host
from keras_gabor.inputs.batches import Batch
from keras_gabor.network.slots import Slot

# Up to this many outputs get a backward pass each. More share one, along a random direction.
MAX_EXACT_OUTPUTS = 4

# For each observed output, by its index: each row's mean, and each row's weight.
type _Fits = dict[int, tuple[np.ndarray, np.ndarray]]


class _Sums:
    """The running factors of one layer."""

    def __init__(self, taps: Taps, slot: Slot, root: np.ndarray, is_diagonal: bool) -> None:
        self._xp, self._slot, self._root = taps.xp, slot, root
        self._inputs = Gram(slot.fan_in + (slot.bias is not None))
        self.outputs = Gram(slot.shape[-1], 1 if is_diagonal else None)
        self.diagonal: np.ndarray | None = None  # If set, the factor is this less `outputs`.
        self._trace = 0.0
        self._products = taps.compiled(self._multiply)

    def design(self, patches: Tensor, xp: ModuleType = np) -> Tensor:
        return design(patches, self._root, self._slot.bias is not None, xp)

    def add_inputs(self, rows: np.ndarray, traces: np.ndarray) -> None:
        self._inputs.add(rows * np.sqrt(traces)[:, None].astype("float32"))
        self._trace += float(traces.sum(dtype="float64"))

    def add_call(self, maps: Tensor, gradients: list[Tensor]) -> None:
        """Add one call of the layer, given the gradient at its response for each direction."""
        if len(maps.shape) == 2:
            stacked = np.stack([on_host(part) for part in gradients])
            self.outputs.add(stacked.reshape(-1, stacked.shape[-1]))
            self.add_inputs(self.design(on_host(maps)), np.sum(stacked**2, axis=(0, 2)))
            return
        inputs, outputs, trace = self._products(maps, gradients)
        self._inputs.add_product(inputs)
        self.outputs.add_product(outputs)
        self._trace += float(on_host(trace))

    def _multiply(self, maps: Tensor, gradients: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        xp, width = self._xp, self._slot.shape[-1]
        stacked = xp.reshape(xp.stack(gradients), (len(gradients), -1, width))
        traces = xp.sum(xp.square(stacked), axis=(0, 2))
        rows = self.design(patches_of(self._slot.layer, maps, xp), xp)
        inputs = self._inputs.product(rows * xp.sqrt(traces)[:, None], xp)
        return inputs, self.outputs.product(xp.reshape(stacked, (-1, width)), xp), xp.sum(traces)

    def factors(self) -> Factors:
        values, basis = self.outputs.decompose(self.diagonal)
        values = values / (self._trace or 1.0)
        return Factors(self._slot.name, self._root, *self._inputs.decompose(), values, basis)


@dataclasses.dataclass
class Totals:
    """Weighted sums over the training data, at the model's own weights.

    Attributes:
        excess_loss: The classifiers' loss less their entropy. It is above zero if they are
            overconfident.
        weights: The sum of each output's weights.
    """

    weights: np.ndarray
    log_likelihood: float = 0.0
    excess_loss: float = 0.0


class Curvature:
    """Adds up the factors of the tapped layers.

    Args:
        roots: Each layer's `prior_root`.
        linear: What `linear_heads` returned. If all the layers are such heads, their curvature
            needs no backward pass.

    Attributes:
        gradients: For each classifier with a linear head, that of the log likelihood in the head.
    """

    def __init__(
        self,
        taps: Taps,
        roots: list[np.ndarray],
        linear: dict[int, int],
        random: np.random.Generator,
    ) -> None:
        self._taps, self._linear, self._random = taps, linear, random
        self._has_only_heads = len(linear) == len(taps.slots)
        self._likelihoods = taps.network.likelihoods
        uncoupled = [linear[i] for i in linear if not self._likelihoods[i].family.is_coupled]
        self._sums = [
            _Sums(taps, slot, root, is_diagonal=self._has_only_heads and index in uncoupled)
            for index, (slot, root) in enumerate(zip(taps.slots, roots, strict=True))
        ]
        self.gradients: dict[int, np.ndarray] = {}
        self.totals = Totals(np.zeros(len(self._likelihoods)))

    def factors(self) -> list[Factors]:
        if not self.totals.weights.any():
            raise ValueError("No target has a weight above zero, so there is nothing to fit.")
        return [sums.factors() for sums in self._sums]

    def add(self, batch: Batch) -> None:
        tapped = self._taps.forward(batch.x)
        fits: _Fits = {}
        for likelihood in self._taps.network.observed:
            parameters, targets, weights = tapped.outputs.rows(likelihood, batch)
            forecast = Normal(likelihood, parameters.astype("float64"))
            fits[likelihood.index] = forecast.mean, weights
            self._add_totals(forecast, targets, weights)
            if likelihood.index in self._linear:
                self._add_head(tapped, forecast, targets, weights)
        if not self._has_only_heads:
            self._add_layers(tapped, fits)

    def _add_totals(self, forecast: Normal, targets: np.ndarray, weights: np.ndarray) -> None:
        log_likelihood = weights @ forecast.log_prob(targets)
        self.totals.weights[forecast.likelihood.index] += weights.sum(dtype="float64")
        self.totals.log_likelihood += log_likelihood
        if not forecast.likelihood.is_regression:
            self.totals.excess_loss -= log_likelihood + weights @ forecast.entropy()

    def _add_head(
        self, tapped: Tapped, forecast: Normal, targets: np.ndarray, weights: np.ndarray
    ) -> None:
        """Add a linear head's gradient and, if no backward pass will, its curvature."""
        likelihood, means, index = forecast.likelihood, forecast.mean, forecast.likelihood.index
        sums, gain = self._sums[self._linear[index]], gain_of(likelihood)
        rows = sums.design(self._taps.head_patches(tapped, self._linear[index], index))
        if not likelihood.is_regression:
            residuals = (gain * weights[:, None] * (targets - means)).astype("float32")
            self.gradients[index] = rows.T @ residuals + self.gradients.get(index, 0)
        if not self._has_only_heads:
            return
        curvatures = likelihood.family.curvatures(means) / noise_variance(likelihood)
        diagonals = weights[:, None] * gain**2 * curvatures
        traces = diagonals.sum(axis=1)
        sums.diagonal = diagonals.sum(axis=0) + (0 if sums.diagonal is None else sums.diagonal)
        if likelihood.family.is_coupled:
            coupling = np.sqrt(weights)[:, None] * gain * means
            sums.outputs.add(coupling)
            traces = np.maximum(traces - np.sum(coupling**2, axis=1), 0)
        sums.add_inputs(rows, traces)

    def _add_layers(self, tapped: Tapped, fits: _Fits) -> None:
        directions = self._directions(tapped.outputs.parameters, fits)
        passes = [self._taps.backward(tapped.inputs, each) for each in directions]
        for sums, calls, *gradients in zip(self._sums, tapped.maps, *passes, strict=True):
            for maps, *of_call in zip(calls, *gradients, strict=True):
                sums.add_call(maps, of_call)

    def _directions(self, parameters: list[np.ndarray], fits: _Fits) -> Iterator[list[np.ndarray]]:
        """Yield directions whose outer products sum to the curvature, exactly or on average."""
        sizes = [part[0].size for part in parameters]
        count, total = len(parameters[0]), sum(sizes)
        probes: np.ndarray
        if total <= MAX_EXACT_OUTPUTS:
            probes = np.broadcast_to(np.eye(total)[:, None], (total, count, total))
        else:
            probes = self._random.choice([-1.0, 1.0], (1, count, total))
        for probe in probes:
            parts = np.split(probe, np.cumsum(sizes)[:-1], axis=1)
            directions = [np.zeros_like(part) for part in parameters]
            for index, (means, weights) in fits.items():
                likelihood = self._likelihoods[index]
                scales = np.sqrt(weights[:, None] / noise_variance(likelihood))
                rows = parts[index].reshape(means.shape)
                directions[index] = scales * likelihood.family.times_curvature_root(means, rows)
            yield directions
