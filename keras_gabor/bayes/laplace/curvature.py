"""The Gauss-Newton curvature of the likelihood, as Kronecker factors, in one pass over the data.

A layer's curvature is the sum over examples and positions of `kron(a aᵀ, B)`, for an input `a` and
the curvature `B` at the layer's output. It is approximated by `kron(Σ tr(B) a aᵀ, Σ B / Σ tr(B))`,
which is exact for one output, and wherever the `B` differ only in size.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from keras_gabor.bayes.forecasts import entropy
from keras_gabor.bayes.laplace.kronecker import Factors, Gram, design, patches_of
from keras_gabor.bayes.laplace.taps import ByLayer, Taps, head_patches
from keras_gabor.bayes.likelihoods import Likelihood
from keras_gabor.inputs.batches import Batch
from keras_gabor.network.slots import Slot

# Up to this many outputs get a backward pass each. More share one, along a random direction.
MAX_EXACT_OUTPUTS = 4
MAX_PATCH_VALUES = 2**24


class _Sums:
    """The running factors of one layer."""

    def __init__(self, slot: Slot, root: np.ndarray, is_diagonal: bool) -> None:
        self.slot, self._root = slot, root
        self._inputs = Gram(slot.fan_in + (slot.bias is not None))
        self.outputs = Gram(slot.shape[-1], 1 if is_diagonal else None)
        self.diagonal: np.ndarray | None = None  # If set, the factor is this less `outputs`.
        self._trace = 0.0

    def design(self, patches: np.ndarray) -> np.ndarray:
        return design(patches, self._root, self.slot.bias is not None)

    def add_inputs(self, patches: np.ndarray, traces: np.ndarray) -> None:
        self._inputs.add(self.design(patches) * np.sqrt(traces)[:, None].astype("float32"))
        self._trace += float(traces.sum(dtype="float64"))

    def factors(self) -> Factors:
        values, basis = self.outputs.decompose(self.diagonal)
        values = values / (self._trace or 1.0)
        return Factors(self.slot.name, self._root, *self._inputs.decompose(), values, basis)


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


def _precisions(likelihood: Likelihood, means: np.ndarray) -> np.ndarray:
    """The diagonal of the loss's curvature in the parameters. A softmax takes `p pᵀ` from it."""
    if likelihood.is_regression:
        return np.broadcast_to(likelihood.stddev**-2.0, means.shape)
    return means * (1 - means) if likelihood.family == "binary" else means


class Curvature:
    """Adds up the factors of the tapped layers.

    Args:
        roots: Each layer's `prior_root`.
        linear: What `linear_heads` returned. If all the layers are such heads, their curvature
            needs no backward pass.

    Attributes:
        slopes: For each classifier with a linear head, the log likelihood's gradient in that head.
    """

    def __init__(
        self,
        taps: Taps,
        roots: list[np.ndarray],
        linear: dict[int, int],
        random: np.random.Generator,
    ) -> None:
        self._taps, self._linear, self._random = taps, linear, random
        self._heads = heads = linear if len(linear) == len(taps.slots) else None
        self.slopes: dict[int, np.ndarray] = {}
        self._likelihoods = likelihoods = taps.network.likelihoods
        separate = [p for i, p in (heads or {}).items() if likelihoods[i].family != "categorical"]
        self._sums = [
            _Sums(slot, root, place in separate)
            for place, (slot, root) in enumerate(zip(taps.slots, roots, strict=True))
        ]
        self.totals = Totals(np.zeros(len(likelihoods)))

    def factors(self) -> list[Factors]:
        if not self.totals.weights.any():
            raise ValueError("No target has a weight above zero, so there is nothing to fit.")
        return [sums.factors() for sums in self._sums]

    def add(self, batch: Batch) -> None:
        parameters, inputs = self._taps.forward(batch.x)
        fits = {
            index: self._score(likelihood, batch, parameters[index], inputs)
            for index, likelihood in enumerate(self._likelihoods)
            if likelihood.is_observed
        }
        if self._heads is None:
            directions = self._directions(parameters, fits)
            self._add_gradients(inputs, [self._taps.backward(batch.x, d) for d in directions])
            return
        for index in self._heads.keys() & fits.keys():
            sums = self._sums[self._heads[index]]
            patches = head_patches(sums.slot, inputs[self._heads[index]][0], parameters[index])
            self._add_head(sums, self._likelihoods[index], patches, *fits[index])

    def _score(
        self, likelihood: Likelihood, batch: Batch, output: np.ndarray, inputs: ByLayer
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add to the totals, and return each row's mean and weight."""
        targets, weights = likelihood.rows(batch, output)
        parameters = output.reshape(targets.shape).astype("float64")
        means = likelihood.mean(parameters)
        log_likelihood = weights @ likelihood.log_prob(parameters, targets)
        self.totals.weights[likelihood.index] += weights.sum(dtype="float64")
        self.totals.log_likelihood += log_likelihood
        if not likelihood.is_regression:
            self.totals.excess_loss -= log_likelihood + weights @ entropy(likelihood, means)
        if not likelihood.is_regression and likelihood.index in self._linear:
            self._add_slope(likelihood, output, inputs, weights[:, None] * (targets - means))
        return means, weights

    def _add_slope(
        self, likelihood: Likelihood, output: np.ndarray, inputs: ByLayer, residuals: np.ndarray
    ) -> None:
        assert likelihood.output.tail is not None
        place = self._linear[likelihood.index]
        sums = self._sums[place]
        rows = sums.design(head_patches(sums.slot, inputs[place][0], output))
        slope = rows.T @ (likelihood.output.tail.gain * residuals).astype("float32")
        self.slopes[likelihood.index] = slope + self.slopes.get(likelihood.index, 0)

    def _add_head(
        self,
        sums: _Sums,
        likelihood: Likelihood,
        patches: np.ndarray,
        means: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        assert likelihood.output.tail is not None
        gain = likelihood.output.tail.gain
        diagonals = weights[:, None] * gain**2 * _precisions(likelihood, means)
        traces = diagonals.sum(axis=1)
        sums.diagonal = diagonals.sum(axis=0) + (0 if sums.diagonal is None else sums.diagonal)
        if likelihood.family == "categorical":
            rows = np.sqrt(weights)[:, None] * gain * means
            sums.outputs.add(rows)
            traces = np.maximum(traces - np.sum(rows**2, axis=1), 0)
        sums.add_inputs(patches, traces)

    def _directions(
        self, parameters: list[np.ndarray], fits: dict[int, tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[list[np.ndarray]]:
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
                rows = np.sqrt(_precisions(likelihood, means)) * parts[index].reshape(means.shape)
                if likelihood.family == "categorical":
                    rows -= means * rows.sum(axis=1, keepdims=True)
                rows *= np.sqrt(weights)[:, None]
                directions[index] = rows.reshape(parameters[index].shape)
            yield directions

    def _add_gradients(self, inputs: ByLayer, passes: list[ByLayer]) -> None:
        for place, sums in enumerate(self._sums):
            for call, maps in enumerate(inputs[place]):
                gradients = np.stack([gradients[place][call] for gradients in passes])
                num_positions = gradients[0, 0].size // gradients.shape[-1]
                step = max(MAX_PATCH_VALUES // (num_positions * sums.slot.fan_in), 1)
                for start in range(0, len(maps), step):
                    part = gradients[:, start : start + step]
                    sums.outputs.add(part.reshape(-1, part.shape[-1]))
                    patches = patches_of(sums.slot.layer, maps[start : start + step])
                    sums.add_inputs(patches, np.sum(part**2, axis=(0, -1)).ravel())
