import itertools

import keras
import numpy as np
import pytest
from helpers import stack, value
from keras import layers, ops
from scipy import integrate, special, stats
from scipy.signal import freqz

import keras_gabor as kg

FIXED = {"orientation": 0.7, "sigma": 2.5, "wavelength": 4.0, "phase": 0.4, "aspect": 0.6}


def equations_1_to_3(height, width, orientation, sigma, wavelength, phase, aspect):
    result = np.empty((height, width))
    for row, column in itertools.product(range(height), range(width)):
        x, y = column - (width - 1) / 2, row - (height - 1) / 2
        u = x * np.cos(orientation) + y * np.sin(orientation)
        v = -x * np.sin(orientation) + y * np.cos(orientation)
        envelope = np.exp(-(u**2 + aspect * v**2) / (2 * sigma**2))
        result[row, column] = envelope * np.cos(2 * np.pi * u / wavelength + phase)
    return result


def paper(**changes):
    return kg.GaborPrior.from_preset("paper", **changes)


@pytest.mark.parametrize("size", [(5, 5), (4, 4), (3, 6)])
def test_paper_draw_matches_the_equations(size):
    expected = stats.zscore(equations_1_to_3(*size, **FIXED), axis=None) * np.sqrt(
        2 / np.prod(size)
    )
    np.testing.assert_allclose(paper(**FIXED).sample((*size, 1, 1))[..., 0, 0], expected, atol=1e-5)


def test_paper_preset_has_the_papers_ranges_and_colours():
    latents = paper().sampler((5, 5, 3, 4000)).latents(np.random.default_rng(0))
    ranges = {"orientation": (0, np.pi), "sigma": (2, 10), "wavelength": (1, 5), "aspect": (0, 1.5)}
    for name, (low, high) in {**ranges, "phase": (-np.pi, np.pi)}.items():
        assert stats.kstest(latents[name], stats.uniform(low, high - low).cdf).pvalue > 0.001
    grey = (latents["colour"] >= 0.8).all(axis=0)
    assert grey.mean() == pytest.approx(0.3, abs=0.025)
    assert (
        stats.kstest(latents["colour"][:, ~grey].ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.001
    )


def test_noise_has_the_stddev_given():
    clean = equations_1_to_3(9, 9, **FIXED)
    draw = paper(noise=0.3, **FIXED).sample((9, 9, 1, 500), seed=0)[:, :, 0]
    assert draw.std(axis=-1).mean() / draw.mean(axis=-1).std() == pytest.approx(
        0.3 / clean.std(), 0.02
    )


@pytest.mark.parametrize("size", [4, 5, 11])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_zero_phase_filters_equal_their_half_turn(size, preset):
    kernel = kg.GaborPrior.from_preset(preset, phase=0).sample((size, size, 3, 8), seed=0)
    np.testing.assert_allclose(kernel, kernel[::-1, ::-1], atol=1e-5)


def test_default_norms_fall_with_the_wavelength_and_most_filters_sum_to_zero():
    prior = kg.GaborPrior()
    kernel = prior.sample((5, 5, 1, 64), seed=0).reshape(25, 64)
    wavelengths = prior.sampler((5, 5, 1, 64)).latents(np.random.default_rng(0))["wavelength"]
    norms = np.linalg.norm(kernel, axis=0)
    assert np.mean(norms**2) == pytest.approx(2, rel=1e-4)
    assert np.ptp(norms * wavelengths) < 1e-3
    sums = kernel.sum(axis=0) / norms
    assert np.mean(np.abs(sums) < 1e-3) > 0.6
    assert sums.min() < -3 < 3 < sums.max()


@pytest.mark.parametrize("shape", [(3, 3, 3, 2), (2, 2, 6, 2), (3, 1, 2)])
def test_density_is_a_mixture_of_scipy_gaussians(shape):
    density = {
        "num_components": 5,
        "length": 0.8,
        "taper": 1.0,
        "kinds": [[1, 0.5, 0.2, 0.2, 0.1], [3, 0.1, 0.4, 0.2, 0.3]],
    }
    prior = kg.GaborPrior(density=density)
    kernel, mixture = prior.sample(shape, seed=0), prior.sampler(shape).mixture
    pixels, channels = int(np.prod(shape[:-2])), shape[-2]
    grey = np.full((channels, channels), 1 / channels)
    terms = []
    for (weight, *shares), plane in itertools.product(density["kinds"], mixture.planes.bases):
        covariance = 0
        for axes, signal, noise in ((grey, *shares[::2]), (np.eye(channels) - grey, *shares[1::2])):
            spatial = signal * pixels / 2 * plane.T @ plane + noise * np.eye(pixels)
            axes = axes * channels / max(np.trace(axes), 1) if channels > 1 else grey
            covariance = covariance + np.kron(mixture.factor @ spatial @ mixture.factor.T, axes)
        normal = stats.multivariate_normal(cov=covariance * 2 / (pixels * channels))
        terms.append(np.log(weight / 4 / 5) + normal.logpdf(kernel.reshape(-1, shape[-1]).T))
    assert value(prior.log_prob(kernel)) == pytest.approx(
        special.logsumexp(terms, 0).sum(), abs=0.01
    )


@pytest.mark.parametrize("shape", [(3, 1, 2), (5, 5, 3, 2), (2, 2, 6, 2), (3, 3, 3, 1, 2)])
def test_polar_density_is_a_normal_times_a_bingham_mixture(shape):
    prior = kg.GaborPrior(density={"num_components": 5, "slack": [0.3]})
    kernel = prior.sample(shape, seed=0) + kg.VarianceScalingPrior(0.2).sample(shape, seed=0)
    pixels, channels = int(np.prod(shape[:-2])), shape[-2]
    outside = (pixels - 2) * channels / 2
    concentration = outside / 0.3
    normalizer = special.hyp1f1(outside, pixels * channels / 2, -concentration)
    expected = stats.norm(0, np.sqrt(2 / (pixels * channels))).logpdf(kernel).sum()
    for weights in kernel.reshape(pixels, channels, -1).transpose(2, 0, 1):
        residuals = [np.linalg.lstsq(pair, weights)[1].sum() for pair in prior.sampler(shape).pairs]
        shares = np.array(residuals) / np.sum(weights**2)
        expected += np.log(np.mean(np.exp(-concentration * shares)) / normalizer)
    assert value(prior.log_prob(kernel)) == pytest.approx(expected, abs=0.01)


def test_polar_density_of_three_taps_integrates_to_one():
    prior = kg.GaborPrior()
    axis = np.linspace(-4, 4, 40, dtype="float32")
    points = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3, 1, 1)
    logs = value(ops.vectorized_map(prior.log_prob, ops.convert_to_tensor(points)))
    assert np.exp(logs).sum() * (axis[1] - axis[0]) ** 3 == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("shape", [(4, 1, 4000), (3, 3, 3, 4000)])
def test_polar_draws_have_the_densitys_sizes_and_shapes(shape):
    prior = kg.GaborPrior(density={"num_components": 1})
    pixels, channels = int(np.prod(shape[:-2])), shape[-2]
    draws = prior.draw(shape, np.random.default_rng(0), np).reshape(pixels, -1)
    residuals = np.linalg.lstsq(prior.sampler(shape).pairs[0], draws)[1]
    squares = np.sum(draws**2, axis=0).reshape(channels, -1).sum(axis=0)
    shares = residuals.reshape(channels, -1).sum(axis=0) / squares
    size = stats.chi2(pixels * channels, scale=2 / (pixels * channels))
    assert stats.kstest(squares, size.cdf).pvalue > 0.001

    outside, grid = (pixels - 2) * channels / 2, np.linspace(0, 1, 10_001)
    tilted = stats.beta(outside, channels).pdf(grid) * np.exp(-outside / 0.1 * grid)
    cdf = integrate.cumulative_trapezoid(tilted, grid, initial=0)
    assert stats.kstest(shares, lambda share: np.interp(share, grid, cdf / cdf[-1])).pvalue > 0.001
    assert abs(stats.spearmanr(squares, shares).statistic) < 0.05


@pytest.mark.parametrize("shape", [(80, 1, 8), (11, 11, 3, 8), (10, 10, 10, 1, 8)])
def test_default_penalty_sees_shapes_and_not_sizes(shape):
    penalty = kg.GaborRegularizer()
    noise = kg.VarianceScalingPrior().sample(shape, seed=0)
    resized = noise * np.geomspace(0.03, 1000, 8, dtype="float32")
    assert value(penalty(resized)) == pytest.approx(value(penalty(noise)), rel=1e-4)
    assert 0.7 * 6 < value(penalty(noise)) < 6
    assert value(penalty(kg.GaborPrior().sample(shape, seed=0))) < 0.25 * 6


@pytest.mark.parametrize("shape", [(25, 1, 16), (5, 5, 1, 16), (9, 9, 1, 16), (3, 3, 3, 1, 16)])
def test_the_default_penalty_is_gentle_on_small_filters_and_no_part_of_the_loss(shape):
    prior = kg.GaborPrior()
    noise, penalty = kg.VarianceScalingPrior().sample(shape, seed=0), kg.GaborRegularizer()
    assert value(penalty(noise)) == pytest.approx((value(prior.misfit(noise)) - 0.3) ** 2, rel=1e-4)
    assert value(penalty(prior.sample(shape, seed=0))) == 0
    model = stack(layers.Conv2D(4, 7, kernel_regularizer=penalty))
    assert value(model.losses[0]) == 0


def test_gentle_pixels_is_one_limit_or_one_for_each_rank():
    kernel = kg.VarianceScalingPrior().sample((40, 1, 4), seed=0)
    misfit = value(kg.GaborPrior().misfit(kernel))
    for limit, expected in [(40, (misfit - 0.3) ** 2), ((39, 99, 99), 6 * misfit)]:
        config = kg.GaborRegularizer(gentle_pixels=limit).get_config()
        found = value(kg.GaborRegularizer.from_config(config)(kernel))
        assert found == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="gentle_pixels"):
        kg.GaborRegularizer(gentle_pixels=(25, 81))


def test_a_strength_gives_the_whole_density_and_adds_to_the_shape_penalty():
    prior, shape = kg.GaborPrior(), (9, 2, 4)
    kernel = kg.VarianceScalingPrior().sample(shape, seed=0)
    whole = 0.01 * (prior.log_peak(shape) - value(prior.log_prob(kernel)))
    assert value(kg.GaborRegularizer(strength=0.01)(kernel)) == pytest.approx(whole, rel=1e-4)
    both = kg.GaborRegularizer(strength=0.01, shape_strength=2)
    assert value(both(kernel)) == pytest.approx(whole + 2 * value(prior.misfit(kernel)), rel=1e-4)


@pytest.mark.parametrize("strength", [None, 1 / 64])
def test_under_batch_norm_filters_become_gabors_and_do_not_just_shrink(strength):
    stem = layers.Conv1D(4, 31, kernel_regularizer=kg.GaborRegularizer(strength=strength))
    top = [layers.BatchNormalization(), layers.ReLU(), layers.GlobalAveragePooling1D()]
    model = stack(stem, *top, layers.Dense(1), shape=(64, 1))
    x = np.random.default_rng(0).normal(size=(64, 64, 1)).astype("float32")
    assert kg.GaborPrior().explain(stem).explained.mean() < 0.5
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(x, x.std(axis=1), batch_size=8, epochs=8, verbose=0)
    assert kg.GaborPrior().explain(stem).explained.min() > 0.9


def test_a_range_may_be_an_array_or_a_tensor():
    for pair in (np.array([3.0, 6.0]), np.array([3, 6]), ops.array([3.0, 6.0])):
        assert kg.GaborPrior(wavelength=pair) == kg.GaborPrior(wavelength=(3.0, 6.0))
    assert kg.GaborPrior(sigma=np.array(2.0)) == kg.GaborPrior(sigma=2.0)
    assert kg.GaborDensity(slack=np.array([0.25, 0.5])) == kg.GaborDensity(slack=(0.25, 0.5))


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("channels", [1, 3, 16])
def test_density_prefers_its_draws_to_their_shuffles(preset, channels):
    prior, random = kg.GaborPrior.from_preset(preset), np.random.default_rng(0)
    for seed in range(5):
        kernel = prior.sample((5, 5, channels, 4), seed=seed)
        shuffled = random.permutation(kernel.reshape(25, -1)).reshape(kernel.shape)
        assert value(prior.log_prob(kernel)) > value(prior.log_prob(shuffled))


def test_fit_finds_the_prior_behind_noisy_filters():
    truth = kg.GaborPrior(wavelength=(3, 4), sigma=(1.0, 1.3), noise=0.05, scale=5.0, falloff=0)
    kernel, held_out = (truth.sample((5, 5, 1, 30), seed=seed) for seed in (0, 1))
    dead = np.zeros((5, 5, 1, 3))
    prior = kg.GaborPrior.fit([kernel, dead])
    assert prior.scale == pytest.approx(5)
    gain = value(prior.log_prob(held_out)) - value(kg.GaborPrior(scale=5.0).log_prob(held_out))
    assert gain / held_out.size > 0.1
    assert 3 < np.median(prior.explain(prior.sample((5, 5, 1, 8), seed=0)).wavelength) < 4.2
    assert kg.GaborPrior.from_config(prior.get_config()) == prior
    assert np.isfinite(value(prior.log_prob(prior.sample((7, 7, 3, 4)))))


def test_explain_reads_a_filters_parameters():
    kernel = equations_1_to_3(9, 9, **FIXED)[..., None, None] * np.array([[1.0], [0.5], [-0.2]])
    found = paper().explain(kernel)
    for name, expected in FIXED.items():
        assert getattr(found, name)[0] == pytest.approx(expected, abs=0.02)
    np.testing.assert_allclose(found.kernel, kernel, atol=0.01)


def gabor_1d(length, wavelength, sigma, phase, offset):
    times = np.arange(length) - (length - 1) / 2 - offset
    return np.exp(-(times**2) / (2 * sigma**2)) * np.cos(2 * np.pi * times / wavelength + phase)


@pytest.mark.parametrize("length", [64, 1001])
def test_explain_reads_1d_filters_and_their_responses(length):
    truth = np.array([[2.7, 9.0, 0.4, 0.0], [11.0, 6.0, -2.0, 7.0]])
    kernel = np.stack([gabor_1d(length, *row) for row in truth], axis=-1)[:, None]
    found = kg.GaborPrior(lowpass=0).explain(kernel)
    read = [found.wavelength, found.sigma, found.phase, found.offset[0]]
    np.testing.assert_allclose(np.transpose(read), truth, atol=0.02)
    expected = freqz(kernel[:, 0, 1], worN=found.frequencies, fs=1)[1]
    np.testing.assert_allclose(found.response[:, 1], np.abs(expected), atol=1e-4)


def test_explain_reads_3d_filters():
    prior, shape = kg.GaborPrior(wavelength=(3, 6), sigma=(1.2, 2)), (7, 7, 7, 1, 4)
    latents = prior.sampler(shape).latents(np.random.default_rng(0))
    found = prior.explain(prior.sample(shape, seed=0))
    for name in ("wavelength", "sigma", "orientation", "tilt"):
        np.testing.assert_allclose(getattr(found, name), latents[name], atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sigma": (0, 1)}, "sigma"),
        ({"sigma": (3, 2)}, "low <= high"),
        ({"wavelength": "2 widths"}, "filter widths"),
        ({"noise": float("nan")}, "noise"),
        ({"colour": {"share": 2}}, "share"),
        ({"density": {"num_components": 10**9}}, "num_components"),
        ({"density": {"family": "polar", "length": 1}}, "'gaussian' with"),
        ({"density": {"slack": 0.1}}, "sequence"),
        ({"sigma": np.ones(3)}, "pair"),
        ({"sigma": 1e-4}, "vanish"),
        ({"scale": [1, 2]}, "each of 2 filters"),
        ({"image_shape": (4, 4)}, "Dense"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        kg.GaborPrior(**settings).sample((4, 4, 3, 8))


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "shape", [(5, 5, 1, 3), (5, 4, 3, 3), (3, 3, 6, 3), (3, 3, 3, 2, 3), (7, 2, 3)]
)
def test_joint_kernel_is_the_initializers_formula(shape):
    prior = kg.GaborPrior(offset=0.5)
    latents = prior.sampler(shape).latents(np.random.default_rng(0))
    joint = prior.distribution(shape)
    given = {name: latents[name].T for name in joint.model if name != "kernel"}
    kernel = joint.sample_distributions(value=given, seed=(0, 0))[0]["kernel"].mean()
    np.testing.assert_allclose(kernel, np.sqrt(0.9) * prior.sample(shape, seed=0), atol=1e-5)


@pytest.mark.tensorflow
def test_inference_recovers_a_noisy_filters_parameters():
    import tensorflow as tf
    import tensorflow_probability as tfp

    shape = (9, 9, 1, 1)
    kernel = paper(noise=0.05, **FIXED).sample(shape, seed=0)
    pinned = (
        paper(noise=0.05, wavelength=(2, 8)).distribution(shape).experimental_pin(kernel=kernel)
    )
    starts = pinned.sample_unpinned(3000, seed=(0, 0))
    best = tf.argsort(pinned.log_prob(starts))[-4:]
    density = tf.function(
        lambda *parts: pinned.log_prob(dict(zip(FIXED, parts, strict=True))), autograph=False
    )
    hmc = tfp.mcmc.SimpleStepSizeAdaptation(
        tfp.mcmc.HamiltonianMonteCarlo(density, 0.01, 10), 300, adaptation_rate=0.1
    )
    state = [tf.gather(starts[name], best) for name in FIXED]
    chain = tf.function(tfp.mcmc.sample_chain, autograph=False)
    draws = chain(100, state, kernel=hmc, num_burnin_steps=400, trace_fn=None, seed=(0, 1))
    found = dict(zip(FIXED, map(np.median, draws), strict=True))
    for name in ("orientation", "wavelength", "phase"):
        assert found[name] == pytest.approx(FIXED[name], abs=0.1)


@pytest.mark.tensorflow
def test_a_latent_can_be_a_tfp_distribution():
    from tensorflow_probability import distributions as tfd

    prior = kg.GaborPrior.from_config(
        kg.GaborPrior(orientation=tfd.VonMises(1.0, 400.0)).get_config()
    )
    angles = prior.sampler((5, 5, 1, 200)).latents(np.random.default_rng(0))["orientation"]
    assert (angles.mean(), angles.std()) == pytest.approx((1, 0.05), abs=0.01)
    draw = prior.distribution((5, 5, 1, 200)).sample(seed=(0, 0))
    assert np.mean(draw["orientation"]) == pytest.approx(1, abs=0.02)
