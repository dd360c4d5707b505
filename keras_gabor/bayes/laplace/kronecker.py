"""A normal distribution over one layer's weights, whose curvature is a Kronecker product.

The weights are a matrix with a row for each input, the bias last, and a column for each output.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_gabor.network.patches import Patches

# A wider factor takes minutes to decompose, so it is cut into blocks along its diagonal.
MAX_WHOLE_WIDTH = 4097
BLOCK_WIDTH = 512
MEDIAN_SQUARE = 0.455  # Of a standard normal.
MIN_BUFFERED_ROWS = 1024  # Adding fewer rows to a wide factor is bound by memory, not arithmetic.


def _in_blocks(rows: np.ndarray, num_blocks: int, size: int) -> np.ndarray:
    """Return `(blocks, rows, size)`, with zeros to fill the last block."""
    if missing := num_blocks * size - rows.shape[1]:
        rows = np.pad(rows, [(0, 0), (0, missing)])
    return rows.reshape(len(rows), num_blocks, size).swapaxes(0, 1)


def rotate(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Multiply rows by a block-diagonal matrix, which is given as `(blocks, size, size)`."""
    rotated = _in_blocks(rows, *basis.shape[:2]) @ basis
    return rotated.swapaxes(0, 1).reshape(len(rows), -1)


class Gram:
    """A running sum of rows' outer products, or of its blocks on the diagonal."""

    def __init__(self, width: int, block_width: int | None = None) -> None:
        size = block_width or (width if width <= MAX_WHOLE_WIDTH else BLOCK_WIDTH)
        self._blocks = np.zeros((math.ceil(width / size), size, size))
        self._buffer: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        self._buffer.append(rows)
        if sum(map(len, self._buffer)) >= MIN_BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> None:
        if not self._buffer:
            return
        rows, self._buffer = np.concatenate(self._buffer), []
        # In 64 bits, since it is the smallest eigenvalues that give the largest variances.
        for block, part in zip(
            self._blocks, _in_blocks(rows, *self._blocks.shape[:2]), strict=True
        ):
            part = part.astype("float64")
            block += part.T @ part

    def decompose(self, diagonal: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and the eigenvectors: of the sum, or of a diagonal less it."""
        self._flush()
        blocks = self._blocks
        if diagonal is not None:
            blocks = (
                _in_blocks(diagonal[None], *blocks.shape[:2]) * np.eye(blocks.shape[1]) - blocks
            )
        if not np.isfinite(blocks).all():
            raise ValueError(
                "The model's activations are not finite. Check its weights and inputs."
            )
        values, vectors = np.linalg.eigh(blocks)
        return np.maximum(values.ravel(), 0), vectors.astype("float32")


def apply_root(rows: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Multiply rows by `kron(root, I)`, where the identity is as large as their width needs."""
    if root.size == 1:
        return rows * root[0]
    parts = rows.reshape(len(rows), len(root), -1)
    return np.tensordot(parts, root, (1, 0)).swapaxes(1, 2).reshape(len(rows), -1)


def patches_of(layer: Any, maps: np.ndarray, *, pooled: bool = False) -> np.ndarray:
    """Return what a layer multiplies by its kernel: a row for each position, or each example."""
    patches = Patches(layer, maps)
    if pooled:
        return patches.pooled()
    return maps if maps.ndim == 2 else patches.take(np.arange(len(patches)))


def design(patches: np.ndarray, root: np.ndarray, has_bias: bool) -> np.ndarray:
    """Return the inputs of weights whose prior is a standard normal."""
    rows = apply_root(patches, root)
    return np.hstack([rows, np.ones((len(rows), 1), rows.dtype)]) if has_bias else rows


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """One layer's posterior covariance.

    Attributes:
        layer: The layer's name.
        prior_root: A square root of the prior's covariance within a filter, as `apply_root` takes.
        input_values, input_basis: The eigenvalues and eigenvectors of the inputs' factor.
        output_values, output_basis: Those of the outputs' factor.
        prior_scale: The factor on the prior's variance.
        temperature: The factor on the posterior's.
    """

    layer: str
    prior_root: np.ndarray
    input_values: np.ndarray
    input_basis: np.ndarray
    output_values: np.ndarray
    output_basis: np.ndarray
    prior_scale: float = 1.0
    temperature: float = 1.0

    @property
    def curvatures(self) -> np.ndarray:
        """The eigenvalues of the likelihood's curvature, `(inputs, outputs)`."""
        return np.outer(self.input_values, self.output_values)

    @property
    def variances(self) -> np.ndarray:
        """The posterior's variance along each of those eigenvectors."""
        return (self.temperature / (self.curvatures + 1 / self.prior_scale)).astype("float32")

    @property
    def num_effective(self) -> float:
        """How many directions the data determines more than the prior does (MacKay's γ)."""
        ratios = self.prior_scale * self.curvatures
        return float(np.sum(ratios / (1 + ratios)))

    def num_fitted(self, slope: np.ndarray) -> float:
        """How many of those directions training has really fitted, given the gradient it left.

        On data that the weights have not seen, a direction's squared slope is about its curvature.
        Fitting a share of it takes that share from the slope.
        """
        rotated = rotate(rotate(slope, self.output_basis).T, self.input_basis).T
        curvatures = self.curvatures.ravel()
        shares = curvatures / (curvatures + 1 / self.prior_scale)
        ratios = rotated.ravel() ** 2 / np.maximum(curvatures, 1e-30)
        # A weighted median, since the last steps of SGD leave large slopes in a few directions.
        order = np.argsort(ratios)
        totals = np.cumsum(shares[order])
        median = ratios[order[np.searchsorted(totals, totals[-1] / 2)]]
        return float(totals[-1] * max(1 - math.sqrt(median / MEDIAN_SQUARE), 0))

    def rotated_inputs(self, patches: np.ndarray, has_bias: bool) -> np.ndarray:
        return rotate(design(patches, self.prior_root, has_bias), self.input_basis)

    def deviation(self, random: Any, fan_in: int, width: int, has_bias: bool) -> list[np.ndarray]:
        """Draw the kernel, and the bias if there is one, less their means."""
        variances = self.variances
        noise = np.sqrt(variances) * random.standard_normal(variances.shape).astype("float32")
        noise = rotate(noise, self.output_basis.swapaxes(1, 2))[:, :width]
        filters = rotate(noise.T, self.input_basis.swapaxes(1, 2))
        kernel = apply_root(filters[:, :fan_in], self.prior_root.T).T
        return [kernel, filters[:, fan_in]] if has_bias else [kernel]
