"""A normal distribution over one layer's weights, whose curvature is a Kronecker product.

The weights are a matrix with a row for each input, the bias last, and a column for each output.
The functions that take `xp` work on the host with NumPy, and on the device with `keras.ops`.
"""

import dataclasses
import math
from types import ModuleType

import keras
import numpy as np

from keras_gabor.backend import Tensor
from keras_gabor.bayes.network import on_host
from keras_gabor.network.patches import Patches
from keras_gabor.network.slots import Slot

# A wider factor takes minutes to decompose, so it is cut into blocks along its diagonal.
MAX_WHOLE_WIDTH = 4097
BLOCK_WIDTH = 512
MEDIAN_SQUARE = 0.455  # Of a standard normal.
MIN_BUFFERED_ROWS = 1024  # Adding fewer rows to a wide factor is bound by memory, not arithmetic.
MAX_PENDING_PRODUCTS = 16  # How many products are added in 32 bits before they join the sum.


def _in_blocks(rows: Tensor, num_blocks: int, size: int, xp: ModuleType = np) -> Tensor:
    """Return `(blocks, rows, size)`, with zeros to fill the last block."""
    if missing := num_blocks * size - rows.shape[1]:
        rows = xp.pad(rows, [(0, 0), (0, missing)])
    return xp.swapaxes(xp.reshape(rows, (-1, num_blocks, size)), 0, 1)


def rotate(rows: Tensor, basis: Tensor, xp: ModuleType = np) -> Tensor:
    """Multiply rows by a block-diagonal matrix, which is given as `(blocks, size, size)`."""
    rotated = _in_blocks(rows, basis.shape[0], basis.shape[1], xp) @ basis
    return xp.reshape(xp.swapaxes(rotated, 0, 1), (rows.shape[0], -1))


class Gram:
    """A running sum of rows' outer products, or of its blocks on the diagonal."""

    def __init__(self, width: int, block_width: int | None = None) -> None:
        self._size = block_width or (width if width <= MAX_WHOLE_WIDTH else BLOCK_WIDTH)
        self._blocks = np.zeros((math.ceil(width / self._size), self._size, self._size))
        self._buffer: list[np.ndarray] = []
        self._pending: Tensor = 0.0
        self._num_pending = 0

    def product(self, rows: Tensor, xp: ModuleType) -> Tensor:
        """Return what some rows add to the sum, in 32 bits. This can be compiled."""
        blocks = _in_blocks(rows, len(self._blocks), self._size, xp)
        return xp.swapaxes(blocks, 1, 2) @ blocks

    def add_product(self, product: Tensor) -> None:
        self._pending = self._pending + product
        self._num_pending += 1
        if self._num_pending >= MAX_PENDING_PRODUCTS:
            self._flush()

    def add(self, rows: np.ndarray) -> None:
        self._buffer.append(rows)
        if sum(map(len, self._buffer)) >= MIN_BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._num_pending:
            self._blocks += on_host(self._pending)
            self._pending, self._num_pending = 0.0, 0
        if not self._buffer:
            return
        parts = _in_blocks(np.concatenate(self._buffer), len(self._blocks), self._size)
        self._buffer = []
        # In 64 bits, since it is the smallest eigenvalues that give the largest variances.
        for block, part in zip(self._blocks, parts, strict=True):
            part = part.astype("float64")
            block += part.T @ part

    def decompose(self, diagonal: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and the eigenvectors: of the sum, or of a diagonal less it."""
        self._flush()
        blocks = self._blocks
        if diagonal is not None:
            diagonals = _in_blocks(diagonal[None], len(blocks), self._size) * np.eye(self._size)
            blocks = diagonals - blocks
        if not np.isfinite(blocks).all():
            raise ValueError(
                "The model's activations are not finite. Check its weights and inputs."
            )
        values, vectors = np.linalg.eigh(blocks)
        return np.maximum(values.ravel(), 0), vectors.astype("float32")


def apply_root(rows: Tensor, root: np.ndarray, xp: ModuleType = np) -> Tensor:
    """Multiply rows by `kron(root, I)`, where the identity is as large as their width needs."""
    if root.size == 1:
        return rows * root.item()
    parts = xp.reshape(rows, (rows.shape[0], len(root), -1))
    return xp.reshape(xp.swapaxes(xp.tensordot(parts, root, (1, 0)), 1, 2), rows.shape)


def design(patches: Tensor, root: np.ndarray, has_bias: bool, xp: ModuleType = np) -> Tensor:
    """Return the inputs of weights whose prior is a standard normal."""
    rows = apply_root(patches, root, xp)
    return xp.concatenate([rows, xp.ones_like(rows[:, :1])], axis=1) if has_bias else rows


def patches_of(layer: keras.Layer, maps: Tensor, xp: ModuleType) -> Tensor:
    """Return what a layer multiplies by its kernel, with a row for each position."""
    count, *sides, channels = maps.shape
    if not hasattr(layer, "kernel_size"):
        return xp.reshape(maps, (-1, channels))
    # The patches of the pixels' own numbers say which to gather. Padding gets the number 0.
    numbers = np.arange(1, math.prod(sides) + 1, dtype="int32").reshape(1, *sides, 1)
    patches = Patches(layer, numbers)
    indices = patches.take(np.arange(len(patches)))
    pixels = xp.pad(xp.reshape(maps, (count, -1, channels)), [(0, 0), (1, 0), (0, 0)])
    return xp.reshape(xp.take(pixels, indices.ravel(), axis=1), (count * len(indices), -1))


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

    def num_fitted(self, gradient: np.ndarray) -> float:
        """How many of those directions training has really fitted, given the gradient it left.

        On data that the weights have not seen, a direction's squared gradient is about its
        curvature. Fitting a share of it takes that share from the gradient.
        """
        rotated = rotate(rotate(gradient, self.output_basis).T, self.input_basis).T
        curvatures = self.curvatures.ravel()
        shares = curvatures / (curvatures + 1 / self.prior_scale)
        ratios = rotated.ravel() ** 2 / np.maximum(curvatures, 1e-30)
        # A weighted median, since the last steps of SGD leave large gradients in a few directions.
        order = np.argsort(ratios)
        totals = np.cumsum(shares[order])
        median = ratios[order[np.searchsorted(totals, totals[-1] / 2)]]
        return float(totals[-1] * max(1 - math.sqrt(median / MEDIAN_SQUARE), 0))

    def offsets(self, random: np.random.RandomState, slot: Slot) -> list[np.ndarray]:
        """Draw the kernel, and the bias if there is one, less their means."""
        variances = self.variances
        noise = np.sqrt(variances) * random.standard_normal(variances.shape).astype("float32")
        noise = rotate(noise, self.output_basis.swapaxes(1, 2))[:, : slot.shape[-1]]
        filters = rotate(noise.T, self.input_basis.swapaxes(1, 2))
        kernel = apply_root(filters[:, : slot.fan_in], self.prior_root.T).T
        return [kernel] if slot.bias is None else [kernel, filters[:, slot.fan_in]]
