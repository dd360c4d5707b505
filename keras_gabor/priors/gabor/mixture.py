"""The Gabor prior's density: a mixture of Gaussians, each of rank two plus noise.

A component is a plane and a kind. The plane is spanned by one Gabor's cosine and sine, so
Gaussian coefficients on it cover every phase and amplitude. The kind gives the variances in and
out of the plane, on the grey axis of the channels and on the other axes.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, dtype_of
from keras_gabor.checks import check_count, check_number, invalid
from keras_gabor.priors.configs import settle
from keras_gabor.priors.spatial import correlation_factor

MAX_KINDS = 32


@dataclasses.dataclass(frozen=True)
class GaborDensity:
    """The density of a `GaborPrior`. It does not change the prior's `sample`.

    Args:
        num_components: The number of Gabor shapes in the mixture.
        slack: Shares of a filter's power that may lie off the Gabor, one for each noise level.
            A prior whose `noise` is above zero uses that one level instead.
        length: The correlation length of what lies off the Gabor, in pixels.
        taper: How fast that residual fades from the filter's centre.
        kinds: Set by `GaborPrior.fit`, in place of `slack`. Each row is a weight and four shares
            of the power: grey signal, colour signal, grey noise and colour noise.
    """

    num_components: int = 256
    slack: tuple[float, ...] = (0.1, 0.6)
    length: float = 0.0
    taper: float = 0.0
    kinds: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        if not 0 < len(self.slack) <= MAX_KINDS:
            raise invalid("slack", f"1 to {MAX_KINDS} numbers", self.slack)
        if len(self.kinds) > MAX_KINDS or any(len(row) != 5 for row in self.kinds):
            raise invalid("kinds", f"at most {MAX_KINDS} rows of 5 numbers", self.kinds)
        settle(
            self,
            num_components=check_count("num_components", self.num_components, 1, 16384),
            slack=tuple(check_number("slack", share, 0, 1, above=True) for share in self.slack),
            length=check_number("length", self.length, 0, 1000),
            taper=check_number("taper", self.taper, 0, 20),
            kinds=tuple(
                tuple(check_number("kinds", item, 0, above=True) for item in row)
                for row in self.kinds
            ),
        )


class Mixture:
    """The mixture over filters of one size, in units of the layer's deviation."""

    def __init__(
        self,
        pairs: np.ndarray,
        kinds: np.ndarray,
        size: Shape,
        channels: int,
        density: GaborDensity,
    ) -> None:
        """`pairs` is `(components, pixels, 2)`. `kinds` has rows as in `GaborDensity`."""
        self.num_pixels, self.channels = math.prod(size), channels
        self.factor = self.whitener = None
        if density.length or density.taper:
            self.factor, self.whitener = correlation_factor(size, density.length, density.taper)
            pairs = self.whitener @ pairs
        self.planes = np.linalg.qr(pairs)[0].transpose(1, 2, 0)  # (pixels, rank, components)
        self.rank = self.planes.shape[1]
        # The number of channel axes that are grey, and that are not.
        self.axes = np.array([1, channels - 1][: min(channels, 2)])
        self.set_kinds(kinds)

    def set_kinds(self, kinds: np.ndarray) -> None:
        shares = kinds[:, 1:].reshape(-1, 2, 2)
        if self.channels == 1:
            shares = shares.sum(axis=2, keepdims=True)
        signal, self.noise = (shares * self.channels / self.axes).transpose(1, 0, 2)
        self.in_plane = self.noise + signal * self.num_pixels / self.rank
        self.weights = kinds[:, 0] / kinds[:, 0].sum()
        log_det = self.rank * np.log(self.in_plane / self.noise)
        log_det += self.num_pixels * np.log(2 * np.pi * self.noise)
        peaks = np.log(self.weights) - log_det @ self.axes / 2
        self.log_peak = float(np.logaddexp.reduce(peaks))
        self.offsets = peaks - self.log_peak - math.log(self.planes.shape[2])
        if self.factor is not None:
            self.log_peak -= self.channels * float(np.log(np.diag(self.factor)).sum())

    @functools.cached_property
    def _projectors(self) -> np.ndarray:
        planes = self.planes.astype("float32")
        return np.einsum("prk,qrk->pqk", planes, planes).reshape(self.num_pixels**2, -1)

    def powers(self, xp: Any, filters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the power in each plane, `(axes, filters, planes)`, and in the whole filter.

        `filters` is `(filters, channels, pixels)`. The axes are the grey one and the rest.
        """
        count, dtype = filters.shape[0], dtype_of(filters)
        if self.whitener is not None:
            filters = xp.matmul(filters, xp.array(self.whitener.T, dtype))
        if self.channels > max(self.num_pixels, 4):
            # Sum over the channels first, so that memory stays near the kernel's own.
            grey = xp.sum(filters, axis=1, keepdims=True) / math.sqrt(self.channels)
            grams = [xp.matmul(xp.transpose(part, (0, 2, 1)), part) for part in (grey, filters)]
            grams = xp.reshape(xp.stack([grams[0], grams[1] - grams[0]]), (2 * count, -1))
            planes = xp.matmul(grams, xp.array(self._projectors, dtype))
            whole = xp.matmul(grams, xp.array(np.eye(self.num_pixels).reshape(-1, 1), dtype))
            return xp.reshape(planes, (2, count, -1)), xp.reshape(whole, (2, count, 1))
        turn = np.linalg.qr(np.ones((self.channels, 1)), "complete")[0].T  # Row 0 is grey.
        rows = xp.reshape(xp.transpose(filters, (1, 0, 2)), (self.channels, -1))
        rows = xp.reshape(xp.matmul(xp.array(turn, dtype), rows), (-1, self.num_pixels))
        group = xp.array(np.repeat(np.eye(len(self.axes)), self.axes, axis=1), dtype)

        def grouped(squares: Tensor) -> Tensor:
            total = xp.matmul(group, xp.reshape(squares, (self.channels, -1)))
            return xp.reshape(total, (len(self.axes), count, -1))

        first, *rest = (
            xp.square(xp.matmul(rows, xp.array(self.planes[:, i], dtype))) for i in range(self.rank)
        )
        return grouped(sum(rest, first)), grouped(xp.sum(xp.square(rows), axis=1))

    def log_terms(self, xp: Any, planes: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        """Return each component's log density below the peak, as the sum of two parts.

        They are `(kinds, filters, planes)` and `(kinds, filters)`.
        """
        count, dtype = planes.shape[1], dtype_of(planes)
        gain = xp.array(0.5 / self.noise - 0.5 / self.in_plane, dtype)
        by_plane = xp.matmul(gain, xp.reshape(planes, (len(self.axes), -1)))
        by_kind = xp.matmul(xp.array(-0.5 / self.noise, dtype), xp.reshape(whole, (-1, count)))
        by_kind = by_kind + xp.array(self.offsets[:, None], dtype)
        return xp.reshape(by_plane, (len(self.weights), count, -1)), by_kind

    def energy(self, filters: Tensor) -> Tensor:
        by_plane, by_kind = self.log_terms(ops, *self.powers(ops, filters))
        # By hand: the library's logsumexp also guards infinities, at twice the operations.
        top = ops.stop_gradient(ops.max(by_plane, axis=2, keepdims=True))
        by_kind = by_kind + top[..., 0] + ops.log(ops.sum(ops.exp(by_plane - top), axis=2))
        return ops.relu(-ops.sum(ops.logsumexp(by_kind, axis=0)))

    def draw(self, count: int, random: Any, xp: Any) -> Tensor:
        """Return `(filters, channels, pixels)`."""

        def choose(weights: np.ndarray, table: np.ndarray) -> Tensor:
            edges = xp.array(np.cumsum(weights)[:-1] / weights.sum(), "float32")
            index = xp.sum(xp.where(random.random((count, 1)) > edges, 1, 0), axis=1)
            return xp.take(xp.array(table, "float32"), index, axis=0)

        def coloured(length: int, deviations: Tensor) -> Tensor:
            noise = random.standard_normal((count, self.channels, length), dtype="float32")
            grey = xp.mean(noise, axis=1, keepdims=True)
            return grey * deviations[:, :1, None] + (noise - grey) * deviations[:, -1:, None]

        planes = choose(np.ones(self.planes.shape[2]), self.planes.T)
        kind = choose(self.weights, np.sqrt(np.stack([self.in_plane - self.noise, self.noise], 1)))
        filters = xp.matmul(coloured(self.rank, kind[:, 0]), planes)
        filters = filters + coloured(self.num_pixels, kind[:, 1])
        if self.factor is None:
            return filters
        return xp.matmul(filters, xp.array(self.factor.T, "float32"))
