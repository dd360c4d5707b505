import dataclasses
import itertools
import json

import numpy as np
import pytest
from helpers import Subclassed, assert_same, stack
from keras import layers
from scipy import stats

import keras_gabor as kg
from keras_gabor import diagnostics


@pytest.fixture
def recorded():
    """A linear model, and a prior that keeps its draws for a direct calculation."""
    kernels = []

    @dataclasses.dataclass(frozen=True)
    class Recording(kg.VarianceScalingPrior):
        def sample(self, shape, *, seed=None):
            kernels.append(super().sample(shape, seed=seed))
            return kernels[-1]

    x = np.random.default_rng(0).normal(0.5, 1, (30, 6)).astype("float32")
    model = stack(layers.Dense(4, "softmax", name="d"), shape=(6,))
    return model, x, {"priors": {"d": Recording()}, "num_draws": 12}, lambda: x @ np.array(kernels)


def test_entropy_matches_a_direct_calculation(recorded):
    model, x, options, logits = recorded
    result = diagnostics.predictive_entropy(model, x, **options)
    expected = [stats.entropy(np.bincount(draw.argmax(axis=1))) for draw in logits()]
    np.testing.assert_allclose(sorted(result.values), sorted(expected))
    assert result.stderr == pytest.approx(stats.sem(expected))


@pytest.mark.parametrize("classes", [(1, 3), (0, 1, 2)])
def test_cappa_matches_a_search_over_assignments(recorded, classes):
    model, x, options, logits = recorded
    y = np.resize(classes, 30)
    result = diagnostics.cappa(model, x, y, **options)
    expected = [
        max(
            np.mean(np.array(order)[draw[:, : len(classes)].argmax(1)] == y)
            for order in itertools.permutations(classes)
        )
        for draw in logits()
    ]
    np.testing.assert_allclose(sorted(result.values), sorted(expected))


def test_correlation_matches_all_pairs(recorded):
    model, x, options, logits = recorded
    y = np.minimum(np.arange(30) % 4, 2)
    result = diagnostics.activation_correlation(model, x, y, **options)
    pairs = np.corrcoef(logits()[..., 0].T)
    np.fill_diagonal(pairs, np.nan)
    assert result.same_class.mean == pytest.approx(np.nanmean(pairs[y[:, None] == y]), abs=1e-4)
    assert result.different_class.mean == pytest.approx(pairs[y[:, None] != y].mean(), abs=1e-4)
    expected = [[np.nanmean(pairs[y == a][:, y == b]) for a in range(3)] for b in range(3)]
    np.testing.assert_allclose(result.matrix, expected, atol=1e-4)


def test_correlation_in_blocks_reaches_the_cosine_of_the_inputs():
    x = np.array([[1, 0], [1, 1], [0, 1], [0, 2]], "float32")
    model = stack(layers.Dense(2), shape=(2,))
    result = diagnostics.activation_correlation(model, x, [0, 0, 1, 1], num_draws=1001, seed=0)
    assert len(result.values) == 1001
    assert result.same_class.mean == pytest.approx(
        (0.5**0.5 + 1) / 2, abs=4 * result.same_class.stderr
    )
    assert result.same_class.stderr == pytest.approx(0.25 / 1001**0.5, rel=0.2)


UNIT = kg.VarianceScalingPrior(1.0, "none")
GLOROT, LECUN = map(kg.VarianceScalingPrior.from_preset, ("glorot", "lecun"))


@pytest.mark.parametrize(
    ("prior", "kind", "expected"),
    [
        (UNIT, "dense", [31.6, 1000]),
        (GLOROT, "dense", [1, 1]),
        (LECUN, "dense", [1, 1]),
        (UNIT, "padded", [14.8]),
        (GLOROT, "conv", [0.83]),
        (LECUN, "conv", [1]),
    ],
)
def test_the_borch_tutorials_deviations(prior, kind, expected):
    body = {
        "dense": [layers.Dense(1000), layers.Dense(1000)],
        # A stride would only thin out the positions, and Keras allows none with dilation.
        "padded": [layers.ZeroPadding2D((4, 2)), layers.Conv2D(33, (3, 5), dilation_rate=(3, 1))],
        "conv": [layers.Conv2D(33, (3, 5))],
    }[kind]
    x = np.random.default_rng(0).normal(size=(50, 1000) if kind == "dense" else (2, 50, 100, 16))
    priors = {layer.name: prior for layer in body[-len(expected) :]}
    scales = diagnostics.activation_scales(
        stack(*body, shape=x.shape[1:]), x, priors=priors, num_draws=3
    )
    assert [scales[name].std for name in priors] == pytest.approx(expected, rel=0.05)
    assert scales.explodes == (next(iter(priors)) if prior is UNIT else None)
    assert scales.dies is None


def test_scales_name_the_layer_where_the_signal_dies():
    model = stack(*(layers.Dense(50, name=name) for name in "abc"), shape=(50,))
    priors = dict.fromkeys("abc", kg.VarianceScalingPrior(0.0025))
    scales = diagnostics.activation_scales(
        model, np.random.default_rng(0).normal(size=(20, 50)), priors=priors
    )
    assert scales.dies == "b"
    assert "dies here" in repr(scales).splitlines()[2]


@pytest.mark.parametrize("subclassed", [False, True])
def test_results_repeat_export_plot_and_leave_the_model(subclassed, fashion):
    (x, y), test = fashion
    body = [layers.Conv2D(4, 5), layers.BatchNormalization(), layers.Dropout(0.1), layers.Flatten()]
    model = Subclassed() if subclassed else stack(*body, layers.Dense(10, "softmax"))
    model(x[:1])
    before, options = model.get_weights(), {"num_draws": 6, "seed": 0}
    entropy = diagnostics.predictive_entropy(model, x, **options)
    again = diagnostics.predictive_entropy(
        model, iter([(x[:100], y[:100]), (x[100:], y[100:])]), **options
    )
    np.testing.assert_array_equal(entropy.values, again.values)
    assert len(set(entropy.values)) > 3
    correlation = diagnostics.activation_correlation(model, x, y, **options)
    scales = diagnostics.activation_scales(model, x, **options)
    curves = diagnostics.training_curves(
        model, x, y, validation_data=test, num_runs=2, num_steps=4, seed=0
    )
    assert_same(before, model.get_weights())
    assert not model.compiled
    for result, draw in [
        (entropy, kg.plot.prediction_histograms),
        (correlation, kg.plot.correlation_scatter),
        (correlation, kg.plot.correlation_matrix),
        (scales, kg.plot.scales),
        (curves, kg.plot.curves),
    ]:
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
        assert "±" in repr(result)
        assert draw(result).axes[0].has_data()
    assert kg.plot.curves({r"$\oops$": curves, "_b": curves})._repr_png_().startswith(b"\x89PNG")


def test_a_progress_bar_shows_when_asked(cnn, fashion, capsys):
    diagnostics.predictive_entropy(cnn, fashion[0][0], num_draws=3, verbose=True)
    assert "3/3" in capsys.readouterr().out


@pytest.mark.parametrize("shape", [(5, 5, 3, 5), (5, 5, 1, 5), (5, 5, 8, 5)])
def test_filter_grids_show_each_filter(shape):
    kernel = kg.GaborPrior().sample(shape, seed=0)
    image = kg.plot.filters(kernel).axes[0].images[0].get_array()
    assert image.shape == (11, 17, 3)
    if shape[2] <= 3:
        expected = 0.5 + kernel[..., 1] / (2 * np.abs(kernel[..., 1]).max())
        np.testing.assert_allclose(image[:5, 6:11], np.broadcast_to(expected, (5, 5, 3)), atol=1e-6)
    assert "λ" in kg.plot.filter_fits(kernel, num_filters=2).axes[1].get_title()
