"""The density of a joint distribution's kernel, against closed forms and SciPy's quadrature."""

import keras
import numpy as np
import pytest
from helpers import gradient, value
from scipy import integrate, special, stats

import keras_gabor as kg

if keras.backend.backend() != "tensorflow":
    pytest.skip("needs the TensorFlow back end", allow_module_level=True)

from keras_gabor.tfp import tf, tfd

SHAPE = ROWS, UNITS = 12, 5
Named = tfd.JointDistributionNamed


def normal(scale, loc=0.0):
    """A kernel whose scale broadcasts from the last axis."""
    return tfd.Independent(tfd.Normal(loc + tf.zeros(SHAPE), scale), 2)


def scale_mixture(variance):
    return Named({"variance": variance, "kernel": lambda variance: normal(tf.sqrt(variance))})


def student_t(kernel, concentration=3.0, scale=0.1):
    """Normal weights that share an inverse-gamma variance."""
    spread = np.eye(kernel.size) * scale / concentration
    return stats.multivariate_t(shape=spread, df=2 * concentration).logpdf(kernel.ravel())


def over_a_scale(prior, log_likelihood):
    logs = np.linspace(-16, 8, 1201)
    scales = np.exp(logs)
    terms = prior.logpdf(scales) + logs + log_likelihood(scales)
    return special.logsumexp(terms, axis=-1) + np.log(logs[1] - logs[0])


def unit_log_prob(kernel, scales):
    """Return `(units, scales)`."""
    return stats.norm.logpdf(kernel[..., None], scale=scales).sum(axis=0)


def layer_variance():
    return scale_mixture(tfd.InverseGamma(3.0, 0.1)), student_t


def vague_variance():
    return scale_mixture(tfd.InverseGamma(1e-3, 1e-3)), lambda w: student_t(w, 1e-3, 1e-3)


def unit_variances():
    joint = scale_mixture(tfd.Sample(tfd.InverseGamma(3.0, 0.1), UNITS))
    return joint, lambda w: sum(map(student_t, w.T))


def lasso():
    joint = scale_mixture(tfd.Sample(tfd.Exponential(8.0), SHAPE))
    return joint, lambda w: stats.laplace.logpdf(w, scale=0.25).sum()


def group_lasso():
    def reference(w):
        constant = ROWS * np.log(2) + (ROWS - 1) / 2 * np.log(np.pi) - ROWS * np.log(4)
        return -np.sum(4 * np.linalg.norm(w, axis=0) + constant + special.gammaln((ROWS + 1) / 2))

    return scale_mixture(tfd.Sample(tfd.Gamma((ROWS + 1) / 2, 8.0), UNITS)), reference


def unit_horseshoe():
    joint = Named({"scale": tfd.Sample(tfd.HalfCauchy(0.0, 0.1), UNITS), "kernel": normal})
    prior = stats.halfcauchy(scale=0.1)
    return joint, lambda w: over_a_scale(prior, lambda s: unit_log_prob(w, s)).sum()


def spike_and_slab():
    def reference(w):
        return special.logsumexp(unit_log_prob(w, [0.2, 0.5]), b=[0.7, 0.3], axis=1).sum()

    is_on = tfd.Sample(tfd.Bernoulli(probs=0.3, dtype=tf.float32), UNITS)
    return Named({"is_on": is_on, "kernel": lambda is_on: normal(0.2 + 0.3 * is_on)}), reference


def mean_and_variance():
    def reference(w):
        spread = (np.eye(w.size) + 1) * 0.1 / 3
        return stats.multivariate_t(shape=spread, df=6).logpdf(w.ravel())

    nodes = {
        "variance": tfd.InverseGamma(3.0, 0.1),
        "mean": lambda variance: tfd.Normal(0.0, tf.sqrt(variance)),
        "kernel": lambda mean, variance: normal(tf.sqrt(variance), mean),
    }
    return Named(nodes), reference


def layer_and_unit_scales():
    """A gamma rate for the layer, over an inverse-gamma variance for each unit."""

    def reference(w):
        def given(rate):
            halves = np.sum(w**2, axis=0)[:, None] / 2
            constant = special.gammaln(3 + ROWS / 2) - special.gammaln(3)
            logs = 3 * np.log(rate) - (3 + ROWS / 2) * np.log(rate + halves)
            return np.sum(logs + constant - ROWS / 2 * np.log(2 * np.pi), axis=0)

        return over_a_scale(stats.gamma(2, scale=0.1), given)

    nodes = {
        "rate": tfd.Gamma(2.0, 10.0),
        "variance": lambda rate: tfd.Sample(tfd.InverseGamma(3.0, rate), UNITS),
        "kernel": lambda variance: normal(tf.sqrt(variance)),
    }
    return Named(nodes), reference


def learned_mixture():
    def reference(w):
        narrow, wide = (stats.norm.pdf(w.ravel(), scale=scale) for scale in (0.1, 0.5))
        shares = np.linspace(0, 1, 2001)[:, None]
        likelihood = np.prod(shares * narrow + (1 - shares) * wide, axis=1)
        return np.log(integrate.simpson(likelihood * stats.beta(2, 3).pdf(shares[:, 0]), dx=5e-4))

    def kernel(shares):
        one = tfd.MixtureSameFamily(tfd.Categorical(probs=shares), tfd.Normal(0.0, [0.1, 0.5]))
        return tfd.Sample(one, SHAPE)

    return Named({"shares": tfd.Dirichlet([2.0, 3.0]), "kernel": kernel}), reference


def shared_factors():
    """Each weight depends on three numbers of the latent, so they are optimized."""
    basis = np.random.default_rng(1).normal(0, 0.2, (ROWS, 3)).astype("float32")
    nodes = {
        "factors": tfd.Sample(tfd.Normal(0.0, 1.0), (3, UNITS)),
        "kernel": lambda factors: normal(0.1, basis @ factors),
    }
    exact = stats.multivariate_normal(cov=basis @ basis.T + 0.01 * np.eye(ROWS))
    return Named(nodes), lambda w: exact.logpdf(w.T).sum()


def wishart_precision(num_rows, num_units):
    def kernel(precision):
        root = tf.linalg.cholesky(tf.linalg.inv(precision))
        return tfd.Sample(tfd.MultivariateNormalTriL(scale_tril=root), num_rows)

    precision = tfd.WishartTriL(num_units + 5.0, 2**0.5 * tf.eye(num_units))
    return Named({"precision": precision, "kernel": kernel})


def full_covariance():
    def reference(w):
        rows = np.eye(ROWS)
        return stats.matrix_t(row_spread=rows, col_spread=np.eye(UNITS) / 2, df=6).logpdf(w)

    return wishart_precision(ROWS, UNITS), reference


def mixture_of_three():
    """Each weight depends on both free numbers of the shares."""

    def reference(w):
        densities = stats.norm.pdf(w.ravel(), scale=np.array([[0.05], [0.2], [1.0]]))
        grid = [(a, b, 200 - a - b) for a in range(1, 199) for b in range(1, 200 - a)]
        shares = np.array(grid) / 200
        log_prior = np.log(shares).sum(axis=1)
        return special.logsumexp(log_prior + np.log(shares @ densities).sum(axis=1))

    def kernel(shares):
        parts = tfd.Normal(0.0, [0.05, 0.2, 1.0])
        return tfd.Sample(tfd.MixtureSameFamily(tfd.Categorical(probs=shares), parts), SHAPE)

    return Named({"shares": tfd.Dirichlet([2.0, 2.0, 2.0]), "kernel": kernel}), reference


INTEGRATED = [
    layer_variance,
    vague_variance,
    unit_variances,
    lasso,
    group_lasso,
    unit_horseshoe,
    spike_and_slab,
    mean_and_variance,
    layer_and_unit_scales,
    learned_mixture,
]
OPTIMIZED = [shared_factors, full_covariance, mixture_of_three]


def central_differences(function, kernel, step=1e-6):
    steps = step * np.eye(kernel.size).reshape(-1, *kernel.shape)
    gradients = [(function(kernel + each) - function(kernel - each)) / (2 * step) for each in steps]
    return np.reshape(gradients, kernel.shape)


def gradient_error(penalty, kernel, exact):
    error = gradient(penalty, kernel.astype("float32")) - exact
    return np.linalg.norm(error) / np.linalg.norm(exact)


@pytest.mark.parametrize("case", INTEGRATED + OPTIMIZED)
def test_the_penalty_is_that_of_the_kernel_alone(case):
    joint, reference = case()
    penalty = kg.PriorRegularizer(joint, strength=1, saveable=False)
    for seed, size in enumerate([0.03, 0.3, 1.0]):
        kernel = np.random.default_rng(seed).normal(size / 3, size, SHAPE)
        exact = -central_differences(reference, kernel)
        assert gradient_error(penalty, kernel, exact) < 0.05
        if case in INTEGRATED:
            found = value(penalty.prior.log_prob(kernel.astype("float32")))
            assert found == pytest.approx(reference(kernel), abs=0.2)


def test_the_optimizer_steps_back_from_an_overflow():
    """On the way to this optimum, the precision is too near singular for float32."""
    penalty = kg.PriorRegularizer(wishart_precision(27, 16), strength=1, saveable=False)
    kernel = np.random.default_rng(6).normal(1 / 3, 1, (27, 16))
    exact = (16 + 5 + 27) * kernel @ np.linalg.inv(np.eye(16) / 2 + kernel.T @ kernel)
    assert gradient_error(penalty, kernel, exact) < 0.05


@pytest.mark.parametrize(
    ("num_rows", "num_units", "num_factors", "noise"), [(30, 8, 60, 0.05), (20, 16, 50, 0.02)]
)
def test_correlated_latents_that_outnumber_the_weights(num_rows, num_units, num_factors, noise):
    random = np.random.default_rng(1)
    sizes = np.geomspace(1, 0.02, num_factors)
    basis = (random.normal(size=(num_rows, num_factors)) * sizes).astype("float32")
    nodes = {
        "factors": tfd.Sample(tfd.Normal(0.0, 1.0), (num_factors, num_units)),
        "kernel": lambda factors: tfd.Normal(basis @ factors, noise),
    }
    penalty = kg.PriorRegularizer(Named(nodes), strength=1, saveable=False)
    for size in (0.05, 0.001):  # At the second, the gradient is near zero.
        kernel = random.normal(0, size, (num_rows, num_units))
        exact = np.linalg.solve(basis @ basis.T + noise**2 * np.eye(num_rows), kernel)
        assert gradient_error(penalty, kernel, exact) < 0.05


def by_coroutine():
    variance = yield tfd.InverseGamma(3.0, 0.1, name="variance")
    yield tfd.Sample(tfd.Normal(0.0, tf.sqrt(variance)), ROWS, name="weights")


def one_unit(variance):
    return tfd.Sample(tfd.Normal(0.0, tf.sqrt(variance)), ROWS)


VARIANCE = tfd.InverseGamma(3.0, 0.1)
STYLES = {
    "named, child first": lambda: Named({"weights": one_unit, "variance": VARIANCE}),
    "sequential": lambda: tfd.JointDistributionSequential([VARIANCE, one_unit]),
    "coroutine": lambda: tfd.JointDistributionCoroutineAutoBatched(by_coroutine),
    "a node after the kernel": lambda: Named(
        {
            "variance": VARIANCE,
            "kernel": one_unit,
            "count": lambda kernel: tfd.Poisson(tf.exp(kernel[..., 0])),
        }
    ),
    "a deterministic node": lambda: Named(
        {
            "precision": tfd.Gamma(3.0, 0.1),
            "variance": lambda precision: tfd.Deterministic(1 / precision),
            "kernel": one_unit,
        }
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_each_style_repeats_over_the_leading_axes(style):
    prior = kg.DistributionPrior(STYLES[style]())
    draws = prior.sample((2000, ROWS), seed=0)
    assert stats.kstest(draws[:, 0], stats.t(6, scale=(0.1 / 3) ** 0.5).cdf).pvalue > 0.001
    expected = sum(map(student_t, draws[:3]))
    assert value(prior.log_prob(draws[:3])) == pytest.approx(expected, abs=0.05)


def test_a_kernel_of_zeros_has_a_finite_penalty():
    penalty = kg.PriorRegularizer(unit_horseshoe()[0], strength=1, saveable=False)
    zeros = np.zeros(SHAPE, "float32")
    assert np.isfinite(value(penalty(zeros)))
    assert not gradient(penalty, zeros).any()


NOISE = tfd.Sample(tfd.Normal(0.0, 1.0), SHAPE)
REFUSED = {
    "is deterministic": {"noise": NOISE, "kernel": lambda noise: tfd.Deterministic(noise / 10)},
    "moves with its latents": {
        "end": tfd.LogNormal(0.0, 1.0),
        "kernel": lambda end: tfd.Sample(tfd.Uniform(-end, end), SHAPE),
    },
    "a Poisson, cannot be integrated": {
        "count": tfd.Poisson(3.0),
        "kernel": lambda count: normal(1 + count),
    },
    "cannot be summed out": {
        "flags": tfd.Sample(tfd.Bernoulli(probs=0.5, dtype=tf.float32), 4),
        "kernel": lambda flags: normal(1 + tf.reduce_sum(flags)),
    },
    "itself a joint": {
        "inner": Named({"scale": tfd.LogNormal(0.0, 1.0)}),
        "kernel": lambda inner: normal(inner["scale"]),
    },
    "shape must end in": {"kernel": tfd.Sample(tfd.Normal(0.0, 1.0), UNITS + 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_joint_with_no_usable_density_names_the_cause(message):
    penalty = kg.PriorRegularizer(Named(REFUSED[message]), saveable=False)
    with pytest.raises(ValueError, match=message):
        penalty(np.ones(SHAPE, "float32"))


def test_too_large_an_integral_is_refused():
    joint = Named({"scale": tfd.HalfNormal(1.0), "kernel": lambda scale: tfd.Normal(0.0, scale)})
    with pytest.raises(ValueError, match="the limit is"):
        kg.DistributionPrior(joint).log_prob(np.ones((2048, 2048), "float32"))
