"""Figures of filters and of the diagnostics. Each function returns a matplotlib `Figure`.

The figures are not registered with pyplot: save one with `savefig`, or end a notebook cell with it.
"""

import io
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from matplotlib import figure
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine

from keras_gabor.backend import Tensor
from keras_gabor.checks import check_count, check_number
from keras_gabor.diagnostics import Correlation, Curves, Entropy, Scales
from keras_gabor.network.slots import read_kernel
from keras_gabor.priors.gabor.explain import Explanation
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.spatial import frequency_response

__all__ = [
    "correlation_matrix",
    "correlation_scatter",
    "curves",
    "filter_fits",
    "filters",
    "prediction_histograms",
    "scales",
]
MAX_FILTERS = 1024  # A mosaic of 32 by 32.
MAX_WAVEFORMS = 16  # More would be too flat to read.
DECIBEL_RANGE = 50  # Below that, a response is mostly ripple from the filter's ends.
MAX_CLASS_TICKS, MAX_LAYER_TICKS = 10, 20  # More labels would overlap.

type Filters = Tensor | keras.layers.Layer


class Figure(figure.Figure):
    """Shows itself in a notebook, even where pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=72)
        return buffer.getvalue()


def _panels(
    rows: int, columns: int, size: tuple[float, float], **shared: Any
) -> tuple[Figure, np.ndarray]:
    layout = ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.15)
    page = Figure(figsize=(columns * size[0], rows * size[1]), layout=layout)
    return page, page.subplots(rows, columns, squeeze=False, **shared)


def _named(items: Any) -> dict[str, Any]:
    """Give one item or a mapping of them as a mapping. Names stay text, and never become maths."""
    if isinstance(items, Scales) or not isinstance(items, Mapping):
        return {"": items}
    return {str(name).replace("$", r"\$"): item for name, item in items.items()}


def _read_filters(source: Filters) -> np.ndarray:
    kernel = read_kernel(source)
    if kernel.ndim not in (3, 4, 5):
        raise ValueError(f"Expected a convolution kernel. Received: shape={kernel.shape}")
    return kernel[..., :MAX_FILTERS]


def _strongest_channels(kernel: np.ndarray) -> np.ndarray:
    """The index of each filter's channel of most power."""
    return np.sum(kernel.reshape(-1, *kernel.shape[-2:]) ** 2, axis=0).argmax(axis=0)


def _tiles(kernel: np.ndarray) -> np.ndarray:
    """Return `(filters, height, width, 3)` in [0, 1], with zero as mid grey."""
    if kernel.ndim == 5:
        kernel = kernel[len(kernel) // 2]
    tiles = np.moveaxis(kernel, -1, 0)
    if tiles.shape[-1] != 3:
        strongest = _strongest_channels(kernel).reshape(-1, 1, 1, 1)
        tiles = np.take_along_axis(tiles, strongest, axis=-1).repeat(3, axis=-1)
    return 0.5 + tiles / np.maximum(2 * np.abs(tiles).max(axis=(1, 2, 3), keepdims=True), 1e-30)


def _mosaic(axes: Axes, tiles: np.ndarray, columns: int, title: str) -> None:
    rows = math.ceil(len(tiles) / columns)
    margins = [(0, rows * columns - len(tiles)), (0, 1), (0, 1), (0, 0)]
    tiles = np.pad(tiles, margins, constant_values=1)
    image = tiles.reshape(rows, columns, *tiles.shape[1:]).swapaxes(1, 2)
    axes.imshow(image.reshape(rows * tiles.shape[1], -1, 3)[:-1, :-1], interpolation="nearest")
    axes.set_title(title)
    axes.set_axis_off()


def _decibels(gains: np.ndarray, peak: np.ndarray) -> np.ndarray:
    ratios = gains / np.maximum(peak, 1e-30)
    return 20 * np.log10(np.maximum(ratios, 10 ** (-DECIBEL_RANGE / 20)))


def _frequency_axis(sample_rate: float | None) -> tuple[float, str]:
    """The factor from cycles a sample to the axis's unit, and its label."""
    if sample_rate is None:
        return 1.0, "frequency (cycles a sample)"
    return check_number("sample_rate", sample_rate, 0, above=True), "frequency (Hz)"


def _signal_bank(
    panels: np.ndarray, kernel: np.ndarray, title: str, sample_rate: float | None
) -> None:
    """Draw some of the waveforms in one panel and all of the responses in another."""
    rate, label = _frequency_axis(sample_rate)
    gains = frequency_response(kernel)[1]
    order = np.argsort(gains.argmax(axis=0), kind="stable")
    channels = _strongest_channels(kernel)
    stride = math.ceil(len(order) / MAX_WAVEFORMS)
    for row in range(0, len(order), stride):
        wave = kernel[:, channels[order[row]], order[row]]
        panels[0].plot(row + 0.5 * stride * wave / (np.abs(wave).max() or 1), "C0", linewidth=0.8)
    panels[0].set(title=title, xlabel="sample", ylabel="filter, by peak frequency")
    image = panels[1].imshow(
        _decibels(gains, gains.max(axis=0))[:, order].T,
        extent=(0, rate / 2, -0.5, len(order) - 0.5),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        vmin=-DECIBEL_RANGE,
        vmax=0,
    )
    panels[1].set(xlabel=label, ylabel="filter, by peak frequency")
    panels[1].figure.colorbar(image, ax=panels[1], label="gain (dB)")


def filters(source: Filters | Mapping[str, Filters], *, sample_rate: float | None = None) -> Figure:
    """Draw a layer's filters, each scaled on its own: the paper's figure 2.

    Three channels are drawn as colour. Otherwise each filter shows its strongest channel. A 3D
    filter shows its middle plane. 1D filters are drawn as waveforms, above their frequency
    responses.

    Args:
        source: A convolution layer or kernel, or a mapping from title to one.
        sample_rate: For 1D filters, the samples a second, to label the frequencies in hertz.

    Returns:
        A figure with a column for each source. It shows at most 1,024 filters of each.

    Raises:
        ValueError: If a kernel is not a convolution's or is not finite, or `sample_rate` is not
            positive.

    Example:
        >>> figure = kg.plot.filters(kg.GaborPrior().sample((7, 7, 3, 64), seed=0))
        >>> figure = kg.plot.filters(kg.GaborPrior().sample((80, 1, 32)), sample_rate=8000)
    """
    kernels = {title: _read_filters(item) for title, item in _named(source).items()}
    if any(kernel.ndim == 3 for kernel in kernels.values()):
        page, axes = _panels(2, len(kernels), (4.0, 3.0))
    else:
        page, axes = _panels(1, len(kernels), (3.2, 3.6))
    for column, (title, kernel) in zip(axes.T, kernels.items(), strict=True):
        if kernel.ndim == 3:
            _signal_bank(column, kernel, title, sample_rate)
        else:
            column[-1].set_axis_off()
            _mosaic(column[0], _tiles(kernel), math.ceil(math.sqrt(kernel.shape[-1])), title)
    return page


def _image_fits(kernel: np.ndarray, fit: Explanation) -> Figure:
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


def _signal_fits(kernel: np.ndarray, fit: Explanation, sample_rate: float | None) -> Figure:
    rate, label = _frequency_axis(sample_rate)
    count = kernel.shape[-1]
    page, axes = _panels(math.ceil(count / 2), 2 * min(count, 2), (2.6, 1.6))
    pairs = axes.reshape(-1, 2)
    for panel in pairs[count:].flat:
        panel.set_axis_off()
    frequencies, own_gains = frequency_response(kernel)
    fitted_gains = frequency_response(fit.kernel)[1]
    for i, channel in enumerate(_strongest_channels(kernel)):
        waves, spectra = pairs[i]
        for taps, gains in ((kernel, own_gains), (fit.kernel, fitted_gains)):
            waves.plot(taps[:, channel, i], linewidth=0.8)
            levels = _decibels(gains[:, i], own_gains[:, i].max())
            spectra.plot(rate * frequencies, levels, linewidth=0.8)
        title = f"λ {fit.wavelength[i]:.1f}  σ {fit.sigma[i]:.1f}  {fit.explained[i]:.0%} explained"
        waves.set_title(title, fontsize=9)
        spectra.set_title(f"dB by {label}", fontsize=9)
    page.legend(pairs[0, 0].lines, ["filter", "Gabor"], loc="outside lower center", ncols=2)
    return page


def filter_fits(
    source: Filters,
    prior: GaborPrior | None = None,
    num_filters: int = 16,
    *,
    sample_rate: float | None = None,
) -> Figure:
    """Draw each of a layer's first filters (left) beside its most likely Gabor (right).

    A 1D filter and its Gabor are drawn together, beside their frequency responses.

    Args:
        source: A convolution layer or kernel.
        prior: Its `explain` finds the Gabors. By default, `GaborPrior()`.
        num_filters: The most filters to draw.
        sample_rate: As in `filters`.

    Returns:
        A figure with each Gabor's parameters in its title.

    Raises:
        ValueError: As `filters` does, or if `num_filters` is not a positive integer.

    Example:
        >>> kernel = kg.GaborPrior(noise=0.1).sample((7, 7, 3, 2), seed=0)
        >>> figure = kg.plot.filter_fits(kernel)
    """
    kernel = _read_filters(source)[..., : check_count("num_filters", num_filters)]
    fit = (prior or GaborPrior()).explain(kernel)
    return _signal_fits(kernel, fit, sample_rate) if kernel.ndim == 3 else _image_fits(kernel, fit)


def prediction_histograms(results: Entropy | Mapping[str, Entropy], num_draws: int = 5) -> Figure:
    """Draw the predicted classes of a few draws: the paper's figure 3.

    Args:
        results: What `diagnostics.predictive_entropy` returned, or a mapping from name to that.
        num_draws: The most draws to show.

    Returns:
        A figure with a row for each result, and a column for each draw.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> result = kg.diagnostics.predictive_entropy(model, x[:50], num_draws=3)
        >>> figure = kg.plot.prediction_histograms(result)
    """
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
    """Draw one logit for four pairs of examples, a point for each draw: the paper's figure 4.

    Args:
        results: What `diagnostics.activation_correlation` returned, or a mapping from name to that.

    Returns:
        A figure with a row for each result: two pairs within a class, and two across classes.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> result = kg.diagnostics.activation_correlation(model, x[:50], y[:50], num_draws=5)
        >>> figure = kg.plot.correlation_scatter(result)
    """
    named = _named(results)
    page, axes = _panels(len(named), 4, (2.4, 2.4))
    pairs = [(0, 0), (1, 1), (0, 1), (1, -1)]
    for row, (name, result) in zip(axes, named.items(), strict=True):
        for panel, (a, b) in zip(row, pairs, strict=True):
            first, second = result.examples[:, a, 0], result.examples[:, b, 1]
            panel.scatter(first, second, s=6, alpha=0.6)
            correlation = np.corrcoef(first, second)[0, 1]
            panel.set_title(f"{name} r = {correlation:.2f}".strip(), fontsize=10)
            panel.set(xlabel=f"class {result.classes[a]}", ylabel=f"class {result.classes[b]}")
    return page


def correlation_matrix(results: Correlation | Mapping[str, Correlation]) -> Figure:
    """Draw the mean correlation for each pair of classes.

    Args:
        results: What `diagnostics.activation_correlation` returned, or a mapping from name to that.

    Returns:
        A figure with a matrix for each result, all on one colour scale.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> result = kg.diagnostics.activation_correlation(model, x[:50], y[:50], num_draws=5)
        >>> figure = kg.plot.correlation_matrix(result)
    """
    named = _named(results)
    page, axes = _panels(1, len(named), (3.8, 3.4))
    low = min(np.nanmin(result.matrix) for result in named.values())
    for panel, (name, result) in zip(axes.flat, named.items(), strict=True):
        image = panel.imshow(result.matrix, vmin=low, vmax=1)
        ticks = np.arange(0, len(result.classes), math.ceil(len(result.classes) / MAX_CLASS_TICKS))
        panel.set(title=name, xlabel="class", ylabel="class")
        panel.set_xticks(ticks, result.classes[ticks])
        panel.set_yticks(ticks, result.classes[ticks])
    page.colorbar(image, ax=axes, label="correlation")
    return page


def scales(results: Scales | Mapping[str, Scales]) -> Figure:
    """Draw the standard deviation of each layer's output, on a logarithmic axis.

    Args:
        results: What `diagnostics.activation_scales` returned, or a mapping from name to that.

    Returns:
        A figure with a line for each result, and bars of two standard errors.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> result = kg.diagnostics.activation_scales(model, x[:50], num_draws=2)
        >>> figure = kg.plot.scales(result)
    """
    named = _named(results)
    page, [[panel]] = _panels(1, 1, (6.0, 3.8))
    for result in named.values():
        stds, errors = np.transpose([(s.std, s.stderr) for s in result.values()])
        panel.errorbar(list(_named(dict(result))), stds, 2 * errors, marker="o", markersize=4)
    panel.set(yscale="log", ylabel="output standard deviation")
    panel.set_xticks(panel.get_xticks()[:: math.ceil(len(stds) / MAX_LAYER_TICKS)])
    panel.tick_params(axis="x", labelrotation=90)
    if any(named):
        panel.legend(panel.containers, named)
    return page


def curves(results: Curves | Mapping[str, Curves], title: str = "") -> Figure:
    """Draw the validation score in training: the paper's figures 5 and 6.

    Args:
        results: What `diagnostics.training_curves` returned, or a mapping from name to that.
        title: The figure's title.

    Returns:
        A figure with a line for each result, and bands of two standard errors.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> result = kg.diagnostics.training_curves(
        ...     model, x, y, validation_data=(x[:50], y[:50]), priors="he", num_runs=2, num_steps=4
        ... )
        >>> figure = kg.plot.curves(result)
    """
    named = _named(results)
    page, [[panel]] = _panels(1, 1, (6.0, 3.8))
    for result in named.values():
        mean, margin = 100 * result.mean, 200 * result.stderr
        panel.plot(result.steps, mean)
        panel.fill_between(result.steps, mean - margin, mean + margin, alpha=0.2, linewidth=0)
    # A start at chance would squeeze the rest of the curves into a line.
    trained = 100 * np.concatenate([result.mean[1:] for result in named.values()])
    padding = 0.1 * np.ptp(trained) + 1
    panel.set_ylim(trained.min() - padding, trained.max() + padding)
    panel.set(xlabel="training steps", ylabel=f"{result.metric} (%)")
    panel.set_title(title, parse_math=False)
    panel.grid(alpha=0.3)
    if any(named):
        panel.legend(panel.lines, named, loc="lower right")
    return page
