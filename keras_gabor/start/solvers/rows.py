"""The rows that a head is fitted to, and their change into the solver's coordinates."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy

from keras_gabor.likelihoods.families import CATEGORICAL, Family

MAX_SYSTEM = 16384
# As a share of a typical feature's. A quiet feature is more often weak than merely small.
VARIANCE_FLOOR = 1.0
# As a share of the features' spread. Two passes on a GPU need not agree to the last bit.
ROUNDING = 0.01


class NoSignal(ValueError):
    """The features or the targets are the same in every row."""


@dataclasses.dataclass(frozen=True)
class Noise:
    """Training changes centred features `f` into `gain * f + shift + residual`.

    Attributes:
        residuals: Some residuals, one a row.
        variance: Each feature's residual variance.
    """

    residuals: np.ndarray
    variance: np.ndarray
    gain: float = 1.0
    shift: np.ndarray | None = None

    @classmethod
    def measure(cls, clean: np.ndarray, noisy: np.ndarray) -> Self | None:
        """Return None if the two differ by no more than rounding."""
        clean, noisy = (rows.reshape(len(rows), -1) for rows in (clean, noisy))
        if np.linalg.norm(noisy - clean) <= ROUNDING * np.linalg.norm(clean - clean.mean(axis=0)):
            return None
        shift = noisy.mean(axis=0) - clean.mean(axis=0)
        random_shift = np.sum(np.var(noisy - clean, axis=0)) / len(clean)
        clean, noisy = clean - clean.mean(axis=0), noisy - noisy.mean(axis=0)
        gain = float(np.clip(np.vdot(clean, noisy) / (np.vdot(clean, clean) + 1e-30), 0.1, 10))
        residuals = noisy - gain * clean
        is_real = shift @ shift > 3**2 * random_shift
        return cls(residuals, residuals.var(axis=0), gain, shift if is_real else None)

    @classmethod
    def of_dropout(cls, features: np.ndarray, rate: float) -> Self:
        flat = features.reshape(len(features), -1)
        variance = np.einsum("nf,nf->f", flat, flat) / len(flat) * rate / (1 - rate)
        draws = np.random.default_rng(0).standard_normal((256, len(variance)), "float32")
        return cls(draws * np.sqrt(variance), variance)


@dataclasses.dataclass(frozen=True)
class Rows:
    """What a linear layer should learn.

    Attributes:
        features: `(rows, *size, channels)` in float32. The solver overwrites them.
        targets: `(rows, outputs)`, dense or sparse.
        frequencies: The targets' mean in training, where the rows have other classes' shares.
        num_examples: How many examples the rows came from, if that is known.
    """

    features: np.ndarray
    targets: Any
    weights: np.ndarray
    family: Family
    frequencies: np.ndarray | None = None
    use_bias: bool = True
    noise: Noise | None = None
    num_examples: int = 0

    def dense_targets(self, rows: Any = slice(None)) -> np.ndarray:
        part = self.targets[rows]
        return part.toarray() if scipy.sparse.issparse(part) else part


def one_hot(labels: np.ndarray, num_classes: int) -> Any:
    """Sparse, so that memory does not grow with the number of classes."""
    entries = (np.ones(len(labels), "float32"), (np.arange(len(labels)), labels))
    return scipy.sparse.csr_array(entries, shape=(len(labels), num_classes))


def target_matrix(targets: np.ndarray, width: int, family: Family) -> Any:
    """Return `(rows, width)` targets, given those or class indices."""
    targets = targets.reshape(len(targets), -1)
    if targets.shape[1] != width:
        return one_hot(targets[:, 0], width)
    is_one_hot = family is CATEGORICAL and np.isin(targets, (0, 1)).all()
    return scipy.sparse.csr_array(targets) if is_one_hot else targets


def blur(maps: np.ndarray, stddev: float) -> np.ndarray:
    """Smooth `(rows, *size, channels)` in place along each spatial axis, and flatten each row."""
    for axis in range(1, maps.ndim - 1) if stddev else ():
        scipy.ndimage.gaussian_filter1d(maps, stddev, axis, output=maps)
    return maps.reshape(len(maps), -1)


class Design:
    """The features blurred, centred, scaled alike, and times the root of each row's weight.

    Attributes:
        matrix: Those features, `(rows, features)`.
        weights: The rows' weights, with a mean of 1.
        unit_penalty: The mean eigenvalue of the Gram matrix, raised where features outnumber rows.
    """

    def __init__(self, rows: Rows, smoothing: float, penalty: float) -> None:
        self._map_shape, self._smoothing = rows.features.shape[1:], smoothing
        count, width = len(rows.features), rows.features[0].size
        if min(count, width) > MAX_SYSTEM:
            raise ValueError(
                f"A head is limited to {MAX_SYSTEM} examples or {MAX_SYSTEM} features, whichever "
                f"are fewer. Received: {(count, width)}. Use fewer examples."
            )
        self.weights = (rows.weights / rows.weights.mean()).astype("float32")
        self.mean = self.weights @ rows.features.reshape(count, -1) / count
        if not np.isfinite(self.mean).all():
            raise ValueError("The head's input features hold NaN or infinity.")
        rows.features[:] -= self.mean.reshape(self._map_shape)
        self.matrix = blur(rows.features, smoothing)
        self.matrix *= np.sqrt(self.weights)[:, None]
        variance = np.einsum("nf,nf->f", self.matrix, self.matrix) / count
        is_alive = variance > (3e-6 * self.mean) ** 2  # Beyond the rounding of the mean.
        if not is_alive.any():
            raise NoSignal(
                "The head's input features are the same for every example, so they say nothing of "
                "the targets. Check that the inputs differ and that the network's units are alive."
            )
        # The lesser of the two, so that one column in large units cannot drown the rest.
        typical = min(variance.mean(), 10 * np.median(variance[is_alive]))
        self._scale = is_alive / np.sqrt(variance + VARIANCE_FLOOR * typical)
        self.unit_penalty = float(variance @ self._scale**2) * (1 + count / width)
        if rows.noise:  # On average noise is a further ridge, which shrinking each feature imposes.
            power = count * rows.noise.variance / rows.noise.gain**2 * self._scale**2
            self._scale /= np.sqrt(1 + power / (penalty * self.unit_penalty))
        self.matrix *= self._scale
        # No bias would cancel these offsets of the features, so the kernel must not see them.
        offsets = [] if rows.use_bias or not self.mean.any() else [self.mean]
        if rows.noise and rows.noise.shift is not None:
            offsets.append(rows.noise.shift)
        self._hidden = np.zeros((width, 0), "float32")
        if offsets:
            self._hidden = np.linalg.qr(self.transform(np.array(offsets)).T)[0]
            self.matrix -= self.matrix @ self._hidden @ self._hidden.T

    def transform(self, changes: np.ndarray) -> np.ndarray:
        """Bring rows of changes to the features into these coordinates."""
        maps = changes.reshape(-1, *self._map_shape).astype("float32")
        return blur(maps, self._smoothing) * self._scale

    def kernel(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the kernel on the real features that acts as `coefficients` do on `matrix`."""
        coefficients = coefficients - self._hidden @ (self._hidden.T @ coefficients)
        maps = (coefficients.T * self._scale).reshape(-1, *self._map_shape)
        return blur(maps, self._smoothing).T  # The blur is its own transpose.
