"""Each figure shows the numbers that it was given."""

import keras
import numpy as np
import pytest
from helpers import stack

import keras_gabor as kg


@pytest.mark.parametrize("channels", [1, 3, 8])
def test_a_mosaic_shows_colour_or_else_the_strongest_channel(channels):
    kernel = kg.GaborPrior().sample((5, 5, channels, 5), seed=0)
    image = kg.plot.filters(kernel).axes[0].images[0].get_array()
    second = kernel[..., 1]
    if channels != 3:
        second = second[..., [np.sum(second**2, axis=(0, 1)).argmax()] * 3]
    assert image.shape == (11, 17, 3)
    np.testing.assert_allclose(image[:5, 6:11], 0.5 + second / (2 * abs(second).max()), atol=1e-6)


def test_a_fit_is_titled_with_its_gabor():
    prior = kg.GaborPrior(orientation=np.pi / 6, wavelength=5)
    page = kg.plot.filter_fits(prior.sample((9, 9, 1, 4), seed=0), prior, num_filters=2)
    assert [panel.get_title()[:12] for panel in page.axes] == ["θ 30°  λ 5.0"] * 2


def test_1d_filters_are_drawn_with_their_responses():
    times = np.arange(64) - 31.5
    envelope = np.exp(-(times**2) / (2 * 9**2))
    waves = [envelope * np.cos(2 * np.pi * times / wavelength) for wavelength in (4, 16, 8)]
    kernel = np.stack([*waves, np.zeros(64)], axis=-1)[:, None]
    waveforms, responses = kg.plot.filters(kernel, sample_rate=8000).axes[:2]
    image = responses.images[0]
    peaks = image.get_array().argmax(axis=1) / (image.get_array().shape[1] - 1)
    assert len(waveforms.lines) == 4
    np.testing.assert_allclose(peaks * image.get_extent()[1], [0, 500, 1000, 2000], atol=20)

    page = kg.plot.filter_fits(kernel, num_filters=3, sample_rate=8000)
    assert page.axes[0].get_title().startswith("λ 4.0  σ 9.0")
    for line in page.axes[1].lines:
        assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(2000, abs=20)
    assert page._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("draw", ["filters", "filter_fits"])
@pytest.mark.parametrize(
    ("shape", "fill", "sample_rate", "message"),
    [
        ((4, 4), 1, None, "convolution kernel"),
        ((3, 3, 1, 2), np.nan, None, "NaN"),
        ((9, 1, 2), 1, 0, "sample_rate"),
    ],
)
def test_bad_filters_are_refused(draw, shape, fill, sample_rate, message):
    with pytest.raises(ValueError, match=message):
        getattr(kg.plot, draw)(np.full(shape, fill, "float32"), sample_rate=sample_rate)


def test_histograms_have_a_row_for_each_result(cnn, fashion):
    result = kg.diagnostics.predictive_entropy(cnn, fashion[0][0], priors="he", num_draws=3)
    panels = kg.plot.prediction_histograms({"first": result, "second": result}).axes
    assert len(panels) == 6
    assert panels[3].get_ylabel().startswith("second")
    np.testing.assert_allclose(
        [bar.get_height() for bar in panels[4].patches], result.histograms[1]
    )


def test_correlations_are_drawn_by_class(cnn, fashion):
    result = kg.diagnostics.activation_correlation(cnn, *fashion[0], priors="he", num_draws=5)
    image = kg.plot.correlation_matrix(result).axes[0].images[0]
    np.testing.assert_allclose(image.get_array(), result.matrix)
    points = kg.plot.correlation_scatter(result).axes[1].collections[0].get_offsets()
    np.testing.assert_allclose(points, result.examples[:, 1])


def test_scales_are_drawn_by_layer(cnn, fashion):
    result = kg.diagnostics.activation_scales(cnn, fashion[0][0], priors="he", num_draws=2)
    for results in (result, {"he": result}):
        [panel] = kg.plot.scales(results).axes
        stddevs = [scale.std for scale in result.values()]
        assert list(panel.lines[0].get_ydata()) == pytest.approx(stddevs)
        assert [label.get_text() for label in panel.get_xticklabels()] == list(result)


def test_curves_name_their_metric_and_keep_names_as_text():
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    model, y = stack(keras.layers.Dense(1), shape=(3,)), x[:, :1]
    model.compile("sgd", "mse")
    result = kg.diagnostics.training_curves(
        model, x, y, validation_data=(x, y), priors="he", num_runs=2, num_steps=4
    )
    page = kg.plot.curves({r"$\oops$": result, "other": result}, title=r"$\oops$")
    assert page.axes[0].get_ylabel() == "R² (%)"
    np.testing.assert_allclose(page.axes[0].lines[0].get_ydata(), 100 * result.mean)
    assert page._repr_png_().startswith(b"\x89PNG")
