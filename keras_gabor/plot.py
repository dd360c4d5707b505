"""Figures of filters and of the diagnostics. Each function returns a matplotlib `Figure`.

The figures are not registered with pyplot: save one with `savefig`, or end a notebook cell with it.
"""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from keras_gabor.diagnostics import Correlation, Curves, Entropy, Scales
from keras_gabor.graph.slots import read_kernel
from keras_gabor.priors.gabor.prior import GaborPrior

__all__ = [
    "correlation_matrix",
    "correlation_scatter",
    "curves",
    "filter_fits",
    "filters",
    "prediction_histograms",
    "scales",
]
MAX_FILTERS = 1024


class Figure(figure.Figure):
    """Shows itself in a notebook, even where pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=72)
        return buffer.getvalue()


def _panels(rows: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Any, Any]:
    layout = ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.15)
    page = Figure(figsize=(columns * size[0], rows * size[1]), layout=layout)
    return page, page.subplots(rows, columns, squeeze=False, **shared)


def _named(items: Any, kind: Any = ()) -> dict[str, Any]:
    """Give one item or a mapping of them as a mapping. Names stay text, and never become maths."""
    if isinstance(items, kind) or not isinstance(items, Mapping):
        return {"": items}
    return {str(name).replace("$", r"\$"): item for name, item in items.items()}


def _tiles(kernel: np.ndarray) -> np.ndarray:
    """Return `(filters, height, width, 3)` in [0, 1], with zero as mid grey."""
    if kernel.ndim not in (3, 4, 5):
        raise ValueError(f"Expected a convolution kernel. Received: shape={kernel.shape}")
    # A 1D filter is a strip, and a 3D one shows its middle plane.
    kernel = (
        kernel[None]
        if kernel.ndim == 3
        else kernel[len(kernel) // 2]
        if kernel.ndim == 5
        else kernel
    )
    tiles = np.moveaxis(kernel, -1, 0)[:MAX_FILTERS]
    if tiles.shape[-1] != 3:
        strongest = np.sum(tiles**2, axis=(1, 2), keepdims=True).argmax(axis=-1, keepdims=True)
        tiles = np.take_along_axis(tiles, strongest, axis=-1).repeat(3, axis=-1)
    return 0.5 + tiles / np.maximum(2 * np.abs(tiles).max(axis=(1, 2, 3), keepdims=True), 1e-30)


def _mosaic(axes: Any, tiles: np.ndarray, columns: int, title: str) -> None:
    rows = math.ceil(len(tiles) / columns)
    margins = [(0, rows * columns - len(tiles)), (0, 1), (0, 1), (0, 0)]
    tiles = np.pad(tiles, margins, constant_values=1)
    image = tiles.reshape(rows, columns, *tiles.shape[1:]).swapaxes(1, 2)
    axes.imshow(image.reshape(rows * tiles.shape[1], -1, 3)[:-1, :-1], interpolation="nearest")
    axes.set_title(title)
    axes.set_axis_off()


def filters(source: Any) -> Figure:
    """Draw a grid of filters, each scaled on its own: the paper's figure 2.

    Three channels are drawn as colour. Otherwise each filter shows its strongest channel.

    Args:
        source: A convolution layer or kernel, or a mapping from title to one.

    Example:
        >>> figure = kg.plot.filters(kg.GaborPrior().sample((7, 7, 3, 64), seed=0))
    """
    named = _named(source)
    page, axes = _panels(1, len(named), (3.2, 3.6))
    for panel, (title, item) in zip(axes.flat, named.items(), strict=True):
        tiles = _tiles(read_kernel(item))
        _mosaic(panel, tiles, math.ceil(math.sqrt(len(tiles))), title)
    return page


def filter_fits(source: Any, prior: GaborPrior | None = None, num_filters: int = 16) -> Figure:
    """Draw each of a layer's first filters (left) beside its most likely Gabor (right)."""
    kernel = read_kernel(source)[..., :num_filters]
    fit = (prior or GaborPrior()).explain(kernel)
    count = kernel.shape[-1]
    page, axes = _panels(math.ceil(count / 4), min(count, 4), (2.4, 1.5))
    for panel in axes.flat:
        panel.set_axis_off()
    for i, pair in enumerate(np.stack([_tiles(kernel), _tiles(fit.kernel)], axis=1)):
        angles = np.degrees([fit.orientation[i], fit.phase[i]])
        title = f"θ {angles[0]:.0f}°  λ {fit.wavelength[i]:.1f}  ψ {angles[1]:.0f}°"
        _mosaic(axes.flat[i], pair, 2, title)
        axes.flat[i].title.set_fontsize(9)
    return page


def prediction_histograms(results: Entropy | Mapping[str, Entropy], num_draws: int = 5) -> Figure:
    """Draw the predicted classes of a few draws, a row for each prior: the paper's figure 3."""
    named = _named(results)
    count = min(num_draws, *(len(result.histograms) for result in named.values()))
    page, axes = _panels(len(named), count, (2.0, 1.9), sharex=True, sharey=True)
    for row, (name, result) in zip(axes, named.items(), strict=True):
        row[0].set_ylabel(f"{name}\nshare of predictions".strip())
        for panel, shares, entropy in zip(row, result.histograms, result.values, strict=False):
            panel.bar(range(len(shares)), shares)
            panel.set_title(f"{entropy:.2f} nats", fontsize=10)
            panel.locator_params(axis="x", integer=True)
    page.supxlabel("predicted class", fontsize=10)
    return page


def correlation_scatter(results: Correlation | Mapping[str, Correlation]) -> Figure:
    """Draw one logit for four pairs of examples, a point for each draw: the paper's figure 4."""
    named = _named(results)
    page, axes = _panels(len(named), 4, (2.4, 2.4))
    pairs = [(0, 0), (1, 1), (0, 1), (1, -1)]
    for row, (name, result) in zip(axes, named.items(), strict=True):
        for panel, (a, b) in zip(row, pairs, strict=True):
            first, second = result.examples[:, a, 0], result.examples[:, b, 1]
            panel.scatter(first, second, s=6, alpha=0.6)
            panel.set_title(
                f"{name} r = {np.corrcoef(first, second)[0, 1]:.2f}".strip(), fontsize=10
            )
            panel.set(xlabel=f"class {result.classes[a]}", ylabel=f"class {result.classes[b]}")
    return page


def correlation_matrix(results: Correlation | Mapping[str, Correlation]) -> Figure:
    """Draw the mean correlation for each pair of classes, on one colour scale."""
    named = _named(results)
    page, axes = _panels(1, len(named), (3.8, 3.4))
    low = min(np.nanmin(result.matrix) for result in named.values())
    for panel, (name, result) in zip(axes.flat, named.items(), strict=True):
        image = panel.imshow(result.matrix, vmin=low, vmax=1)
        ticks = np.arange(0, len(result.classes), math.ceil(len(result.classes) / 10))
        panel.set(title=name, xlabel="class", ylabel="class")
        panel.set_xticks(ticks, result.classes[ticks])
        panel.set_yticks(ticks, result.classes[ticks])
    page.colorbar(image, ax=axes, label="correlation")
    return page


def scales(results: Scales | Mapping[str, Scales]) -> Figure:
    """Draw each layer's output deviation, on a logarithmic axis."""
    named = _named(results, Scales)
    page, [[panel]] = _panels(1, 1, (6.0, 3.8))
    for result in named.values():
        stds, errors = np.transpose([(s.std, s.stderr) for s in result.values()])
        panel.errorbar(list(_named(result)), stds, 2 * errors, marker="o", markersize=4)
    panel.set(yscale="log", ylabel="output deviation")
    panel.set_xticks(panel.get_xticks()[:: math.ceil(len(stds) / 20)])
    panel.tick_params(axis="x", labelrotation=90)
    if any(named):
        panel.legend(panel.containers, named)
    return page


def curves(results: Curves | Mapping[str, Curves], title: str = "") -> Figure:
    """Draw accuracy in training, with bands of two standard errors: the paper's figures 5 and 6."""
    named = _named(results)
    page, [[panel]] = _panels(1, 1, (6.0, 3.8))
    for result in named.values():
        mean, margin = 100 * result.mean, 200 * result.stderr
        panel.plot(result.steps, mean)
        panel.fill_between(result.steps, mean - margin, mean + margin, alpha=0.2, linewidth=0)
    # A start at chance would squeeze the rest of the curves into a line.
    trained = 100 * np.concatenate([result.mean[1:] for result in named.values()])
    panel.set_ylim(
        trained.min() - 0.1 * np.ptp(trained) - 1, trained.max() + 0.1 * np.ptp(trained) + 1
    )
    panel.set(xlabel="training steps", ylabel="accuracy (%)")
    panel.set_title(title, parse_math=False)
    panel.grid(alpha=0.3)
    if any(named):
        panel.legend(panel.lines, named, loc="lower right")
    return page
