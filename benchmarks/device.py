"""Check and time every feature on the default device, against NumPy and SciPy in float64.

It needs no data and no download. A check's time includes its tracing, compiling and reference.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import keras
import numpy as np
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import ndimage, optimize, spatial, special, stats

import keras_gabor as kg

FLOAT32 = 1e-4  # The tolerance where the device multiplies no matrices.
TF32 = 5e-3  # A GPU rounds the factors of a product to ten bits, which is one part in 2,000.
NUM_CLASSES = 4
STANDARD_NORMAL = kg.VarianceScalingPrior(1.0, "none")
PLAIN_GABOR = kg.GaborPrior(lowpass=0, falloff=0)  # Its filters are the textbook function.

type Shape = tuple[int, ...]
type Measure = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Check:
    """`measure` returns an error, which is relative unless it says otherwise."""

    feature: str
    tolerance: float
    measure: Measure
    needs_tensorflow: bool = False


CHECKS: list[Check] = []


def check(
    feature: str, tolerance: float, needs_tensorflow: bool = False
) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        CHECKS.append(Check(feature, tolerance, measure, needs_tensorflow))
        return measure

    return register


# Data, and the NumPy side of a model.


def host(tensor: ArrayLike) -> np.ndarray:
    return np.array(ops.convert_to_numpy(tensor), "float64")


def worst(*errors: float) -> float:
    return float(np.max(errors))  # Python's `max` can drop a NaN.


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    difference = np.ravel(found) - np.ravel(expected)
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def images(count: int, side: int = 16) -> tuple[np.ndarray, np.ndarray]:
    """Noisy copies of one smooth pattern for each class, with pixels near a half."""
    labels = np.arange(count, dtype="int32") % NUM_CLASSES
    patterns = ndimage.gaussian_filter(normal(NUM_CLASSES, side, side, 3, seed=1), (0, 1, 1, 0))
    return 0.5 + 0.5 * patterns[labels] + 0.2 * normal(count, side, side, 3), labels


def with_ones(x: np.ndarray) -> np.ndarray:
    return np.column_stack([x, np.ones(len(x))])


def stack(input_shape: Shape, *parts: keras.Layer) -> keras.Model:
    return keras.Sequential([keras.Input(input_shape), *parts])


def convolve(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """A convolution of any rank, or a Dense layer, with no stride and no padding."""
    rank = kernel.ndim - 2
    patches = sliding_window_view(x, kernel.shape[:rank], tuple(range(1, rank + 1)))
    return np.tensordot(patches, np.moveaxis(kernel, rank, 0), rank + 1)


def forward(parts: list[keras.Layer], x: np.ndarray) -> np.ndarray:
    """Run Keras layers in NumPy, as in inference."""
    x = x.astype("float64")
    for layer in parts:
        if isinstance(layer, layers.Flatten):
            x = x.reshape(len(x), -1)
        elif isinstance(layer, layers.ReLU):
            x = np.maximum(x, 0)
        elif isinstance(layer, layers.BatchNormalization):
            gamma, beta, mean, variance = map(host, layer.weights)
            x = (x - mean) / np.sqrt(variance + layer.epsilon) * gamma + beta
        else:
            x = convolve(x, host(layer.kernel)) + host(layer.bias)
    return x


def pixel_grid(size: Shape) -> np.ndarray:
    """Centred coordinates, `(pixels, axes)`, with the last axis first as x."""
    return np.array(list(np.ndindex(size)))[:, ::-1] - (np.array(size[::-1]) - 1) / 2


def gabor_kernel(size: Shape, latents: dict[str, np.ndarray]) -> np.ndarray:
    """The Gabor function, with He's variance for each filter, times its amplitude."""
    grid = pixel_grid(size)
    zeros = np.zeros_like(latents["sigma"])
    turn, tilt = latents.get("orientation", zeros), latents.get("tilt", zeros)
    direction = [np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)]
    along = grid @ direction[: len(size)]
    across_squared = np.sum(grid**2, axis=1, keepdims=True) - along**2
    distance = along**2 + latents.get("aspect", zeros) * across_squared
    envelope = np.exp(-distance / (2 * latents["sigma"] ** 2))
    wave = np.cos(2 * np.pi * along / latents["wavelength"] + latents["phase"])
    filters = (envelope * wave)[:, None] * latents["colour"]
    filters *= latents["amplitude"] * np.sqrt(2 / np.sum(filters**2, axis=(0, 1)))
    return filters.reshape(*size, *filters.shape[1:])


def pixel_correlation(size: Shape) -> np.ndarray:
    return np.exp(-spatial.distance.cdist(pixel_grid(size), pixel_grid(size)))


# Initializers.


@check("GaborInitializer", FLOAT32)
def gabor_initializer() -> float:
    settings = {"orientation": 0.6, "sigma": 2.0, "wavelength": 4.0, "phase": 0.3, "aspect": 0.8}
    found = host(kg.GaborInitializer(PLAIN_GABOR.replace(**settings))((7, 7, 1, 1)))
    latents = {name: np.array([value]) for name, value in settings.items()}
    expected = gabor_kernel((7, 7), {**latents, "colour": np.ones((1, 1)), "amplitude": np.ones(1)})
    return relative_error(found * np.sign(np.vdot(found, expected)), expected)


@check("PriorInitializer, Laplace weights", 0.01)  # Chance gives 0.003 with so many weights.
def variance_scaling_initializer() -> float:
    """The Kolmogorov-Smirnov distance."""
    kernel = host(kg.PriorInitializer(kg.VarianceScalingPrior(family="laplace"))((400, 250)))
    return stats.kstest(kernel.ravel(), stats.laplace(scale=400**-0.5).cdf).statistic


@check("PriorInitializer, correlated filters", 0.03)  # Chance gives 0.01.
def correlated_initializer() -> float:
    kernel = host(kg.PriorInitializer(kg.CorrelatedPrior())((3, 3, 256, 256)))
    return relative_error(np.cov(kernel.reshape(9, -1)), 2 / (9 * 256) * pixel_correlation((3, 3)))


@check("PriorInitializer, positions", FLOAT32)
def position_initializer() -> float:
    table = host(kg.PriorInitializer(kg.PositionPrior((50,), stddev=1e-6))((50, 16)))
    angles = np.outer(range(50), 10_000.0 ** -(np.arange(8) / 8))
    return relative_error(table, np.stack([np.sin(angles), np.cos(angles)], axis=-1))


@check("PriorInitializer, TFP", 0.01, needs_tensorflow=True)  # Chance gives 0.003.
def tfp_initializer() -> float:
    """The Kolmogorov-Smirnov distance."""
    from tensorflow_probability import distributions

    kernel = host(kg.PriorInitializer(distributions.Logistic(0.0, 0.05))((400, 250)))
    return stats.kstest(kernel.ravel(), stats.logistic(scale=0.05).cdf).statistic


# Penalties.


@dataclasses.dataclass(frozen=True)
class Penalty:
    """A regularizer, the same function in NumPy, and a kernel to try them on."""

    regularizer: keras.Regularizer
    reference: Callable[[np.ndarray], float]
    kernel: np.ndarray

    def value_error(self) -> float:
        found = host(self.regularizer(ops.convert_to_tensor(self.kernel)))
        return relative_error(found, self.reference(self.kernel.astype("float64")))

    def gradient_error(self, jit_compile: bool | str = "auto") -> float:
        """On inputs of zero, a step of SGD at a rate of 1 is the penalty's gradient alone."""
        *size, channels, filters = shape = self.kernel.shape
        options = {"use_bias": False, "kernel_regularizer": self.regularizer}
        layer = (
            layers.Conv2D(filters, size, **options) if size else layers.Dense(filters, **options)
        )
        model = stack((*size, channels), layer, layers.Flatten())
        model.set_weights([self.kernel])
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
        x, y = np.zeros((1, *size, channels), "float32"), np.zeros((1, filters), "float32")
        model.fit(x, y, verbose=0)
        start = self.kernel.astype("float64").ravel()
        expected = optimize.approx_fprime(start, lambda flat: self.reference(flat.reshape(shape)))
        return relative_error(self.kernel - host(layer.kernel), expected)


def gabor_planes(prior: kg.GaborPrior, shape: Shape) -> np.ndarray:
    """Orthonormal bases, `(planes, pixels, 2)`. No public call lists a density's Gabors."""
    return np.linalg.qr(prior.sampler(shape).pairs)[0]


def noisy_gabors(shape: Shape) -> np.ndarray:
    kernel = kg.GaborPrior().sample(shape, seed=0)
    return kernel + 0.5 * kernel.std() * normal(*shape)


def polar_penalty(shape: Shape, is_whole: bool) -> Penalty:
    """The default Gabor density as a whole, or its misfit alone."""
    prior, (*_, channels, count) = kg.GaborPrior(), shape
    planes, fan_in = gabor_planes(prior, shape), math.prod(shape[:-1])
    concentration = (fan_in - 2 * channels) / (2 * prior.density.slack[0])

    def reference(kernel: np.ndarray) -> float:
        inside = np.tensordot(planes, kernel.reshape(-1, channels, count), (1, 0))
        powers = np.sum(kernel.reshape(fan_in, count) ** 2, axis=0)
        off_plane = 1 - np.sum(inside**2, axis=(1, 2)) / powers
        energies = np.log(len(planes)) - special.logsumexp(-concentration * off_plane, axis=0)
        if is_whole:
            return energies.sum() + powers.sum() * fan_in / 4
        return energies.mean() / concentration

    strengths = {"strength": 1.0} if is_whole else {"shape_strength": 1.0}
    return Penalty(kg.GaborRegularizer(prior, **strengths), reference, noisy_gabors(shape))


def gaussian_mixture_penalty() -> Penalty:
    shape, num_pixels, slack = (5, 5, 1, 16), 25, 0.3
    prior = kg.GaborPrior(density=kg.GaborDensity(32, slack=(slack,), family="gaussian"))
    planes = gabor_planes(prior, shape)
    signals = (1 - slack) * num_pixels / 2 * planes @ planes.swapaxes(1, 2)
    covariances = (signals + slack * np.eye(num_pixels)) * 2 / num_pixels
    components = [stats.multivariate_normal(cov=covariance) for covariance in covariances]

    def log_density(kernel: np.ndarray) -> float:
        filters = kernel.reshape(num_pixels, -1).T
        return special.logsumexp([part.logpdf(filters) for part in components], axis=0).sum()

    peak = log_density(np.zeros(shape))
    regularizer = kg.GaborRegularizer(prior, 1.0)
    return Penalty(regularizer, lambda kernel: peak - log_density(kernel), noisy_gabors(shape))


def correlated_penalty() -> Penalty:
    precision = np.linalg.inv(2 / (9 * 8) * pixel_correlation((3, 3)))

    def reference(kernel: np.ndarray) -> float:
        slices = kernel.reshape(9, -1)
        return np.vdot(slices, precision @ slices) / 2

    regularizer = kg.PriorRegularizer(kg.CorrelatedPrior(), 1.0)
    return Penalty(regularizer, reference, 0.1 * normal(3, 3, 8, 16))


def independent_penalty(prior: object, density: stats.rv_continuous) -> Penalty:
    def reference(kernel: np.ndarray) -> float:
        return np.sum(density.logpdf(0) - density.logpdf(kernel))

    return Penalty(kg.PriorRegularizer(prior, 1.0), reference, normal(32, 16))


def student_penalty() -> Penalty:
    prior = kg.VarianceScalingPrior(1.0, "none", "student_t", degrees_of_freedom=5.0)
    return independent_penalty(prior, stats.t(5, scale=math.sqrt(3 / 5)))


def feature_specific_penalty() -> Penalty:
    mean = normal(32, 16, seed=1)
    regularizer = kg.FeatureSpecificRegularizer(kg.FeatureSpecificPrior(mean, 0.5), 1.0)
    return Penalty(regularizer, lambda kernel: 2 * np.sum((kernel - mean) ** 2), normal(32, 16))


def tfp_penalty() -> Penalty:
    from tensorflow_probability import distributions

    return independent_penalty(distributions.Logistic(0.0, 0.5), stats.logistic(scale=0.5))


def joint_penalty() -> Penalty:
    """A gamma prior on each unit's precision makes its weights a multivariate Student-t."""
    from tensorflow_probability import distributions

    nodes = {
        "precision": distributions.Sample(distributions.Gamma(3.0, 3.0), 16),
        "kernel": lambda precision: distributions.Normal(ops.zeros((32, 16)), precision**-0.5),
    }
    joint = distributions.JointDistributionNamed(nodes)
    marginal = stats.multivariate_t(np.zeros(32), df=6)
    regularizer = kg.PriorRegularizer(joint, 1.0, saveable=False)
    return Penalty(regularizer, lambda kernel: -marginal.logpdf(kernel.T).sum(), normal(32, 16))


def check_penalty(
    feature: str,
    make: Callable[[], Penalty],
    gradient_tolerance: float = TF32,
    needs_tensorflow: bool = False,
) -> None:
    check(feature, TF32, needs_tensorflow)(lambda: make().value_error())
    gradient = check(f"{feature}: gradient", gradient_tolerance, needs_tensorflow)
    gradient(lambda: make().gradient_error())


# A sharp soft minimum turns a rounding error into another mixture of the two nearest planes.
SOFT_MINIMUM = 0.02
stem_misfit = functools.partial(polar_penalty, (7, 7, 3, 16), is_whole=False)
hidden_density = functools.partial(polar_penalty, (3, 3, 16, 8), is_whole=True)
check_penalty("GaborRegularizer, misfit", stem_misfit, SOFT_MINIMUM)
check_penalty("GaborRegularizer, polar", hidden_density, SOFT_MINIMUM)
check_penalty("GaborRegularizer, Gaussian", gaussian_mixture_penalty, SOFT_MINIMUM)
check_penalty("PriorRegularizer, correlated", correlated_penalty)
check_penalty("PriorRegularizer, Student-t", student_penalty)
check_penalty("FeatureSpecificRegularizer", feature_specific_penalty)
check_penalty("PriorRegularizer, TFP", tfp_penalty, needs_tensorflow=True)
check_penalty("PriorRegularizer, TFP joint", joint_penalty, needs_tensorflow=True)


# Gabor layers.


def gabor_model(size: Shape, **options: object) -> tuple[keras.Model, np.ndarray]:
    kind = {1: kg.GaborConv1D, 2: kg.GaborConv2D, 3: kg.GaborConv3D}[len(size)]
    x = normal(8, *(2 * side for side in size), 3)
    return stack(x.shape[1:], kind(16, size, prior=PLAIN_GABOR, use_bias=False, **options)), x


def gabor_outputs(model: keras.Model, x: np.ndarray) -> np.ndarray:
    (layer,) = model.layers
    latents = {name: host(value) for name, value in layer.latents.items()}
    return convolve(x, gabor_kernel(layer.kernel_size, latents))


def gabor_output_error(size: Shape) -> float:
    model, x = gabor_model(size)
    return relative_error(model.predict(x, verbose=0), gabor_outputs(model, x))


def gabor_gradient_error(size: Shape, jit_compile: bool | str = "auto") -> float:
    """A short step of SGD lowers the loss by the step's squared length over the rate."""
    model, x = gabor_model(size)
    rate, y = 0.01, normal(len(x), *model.output_shape[1:], seed=1)
    loss_before = np.mean((gabor_outputs(model, x) - y) ** 2)
    starts = [host(weight) for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(rate), "mse", jit_compile=jit_compile)
    model.fit(x, y, verbose=0)
    pairs = zip(model.trainable_weights, starts, strict=True)
    squared_steps = [np.sum((host(weight) - start) ** 2) for weight, start in pairs]
    if not all(squared_steps):
        raise ValueError("A Gabor parameter got no gradient.")
    fall = loss_before - np.mean((gabor_outputs(model, x) - y) ** 2)
    return relative_error(sum(squared_steps) / rate, fall)


CURVATURE = 0.02  # The loss is not quite linear along even a short step.
for size in [(31,), (7, 7), (5, 5, 5)]:
    name = f"GaborConv{len(size)}D"
    check(name, TF32)(functools.partial(gabor_output_error, size))
    check(f"{name}: gradient", CURVATURE)(functools.partial(gabor_gradient_error, size))


@check("Saving and loading a model", TF32)
def saving() -> float:
    model, x = gabor_model((7, 7), kernel_regularizer=kg.GaborRegularizer())
    for weight in model.trainable_weights:  # A layer that was only built again would lack this.
        weight.assign(0.1 * normal(*weight.shape))
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        loaded = keras.saving.load_model(Path(folder, "model.keras"))
    return relative_error(loaded.predict(x, verbose=0), gabor_outputs(model, x))


# `initialize` and `regularize`.


def classifier() -> keras.Model:
    stem = [layers.Conv2D(16, 5), layers.BatchNormalization(), layers.ReLU()]
    hidden = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    head = [layers.Dense(32), layers.ReLU(), layers.Dense(NUM_CLASSES)]
    return stack((16, 16, 3), *stem, *hidden, *head)


def frozen_features() -> tuple[keras.Model, np.ndarray, np.ndarray]:
    """A frozen backbone, its inputs, and its outputs in NumPy."""
    x = normal(1000, 8, 8, 3)
    backbone = stack(x.shape[1:], layers.Conv2D(4, 3), layers.ReLU(), layers.Flatten())
    backbone.trainable = False
    return backbone, x, forward(backbone.layers, x)


def head_plan(**settings: object) -> kg.Plan:
    return kg.Plan().with_steps(kg.steps.FitHead(ridge=kg.steps.Ridge(blur=0, **settings)))


@check("initialize, standardized stem", 0.03)  # It measures a sample of the positions.
def stem() -> float:
    x, _ = images(256)
    model = stack(x.shape[1:], layers.Conv2D(16, 5), layers.ReLU(), layers.Conv2D(4, 3))
    # `Balance` would go on to move scale between the layers.
    kg.initialize(model, x, priors=kg.Plan.from_preset().without_steps(kg.steps.Balance))
    outputs = forward(model.layers[:1], x).reshape(-1, 16)
    return worst(*np.abs(outputs.mean(axis=0)), *np.abs(outputs.std(axis=0) - 1))


@check("initialize, batch norm", TF32)
def batch_norm() -> float:
    model, (x, _) = classifier(), images(256)
    kg.initialize(model, x)
    norm, inputs = model.layers[1], forward(model.layers[:1], x).reshape(-1, 16)
    mean_errors = np.abs(host(norm.moving_mean) - inputs.mean(axis=0)) / inputs.std(axis=0)
    return worst(*mean_errors, relative_error(host(norm.moving_variance), inputs.var(axis=0)))


@check("initialize, ridge head", 2 * TF32)  # A head keeps eight bits of each weight.
def ridge_head() -> float:
    """The kernel's direction, since its length is calibrated afterwards."""
    backbone, x, features = frozen_features()
    count, width = features.shape
    y = features @ normal(width, 1) + normal(count, 1, seed=1)
    model = stack(x.shape[1:], *backbone.layers, layers.Dense(1))
    kg.initialize(model, x, y, priors=head_plan(penalty=0.4, alternatives=()))
    scales = (features.var(axis=0) + features.var(axis=0).mean()) ** -0.5
    design = (features - features.mean(axis=0)) * scales
    penalty = 0.4 * (1 + count / width) * design.var(axis=0).sum()
    expected = scales * np.linalg.solve(design.T @ design + penalty * np.eye(width), design.T @ y).T
    found = host(model.layers[-1].kernel)
    return relative_error(found / np.linalg.norm(found), expected / np.linalg.norm(expected))


@check("initialize, no noise is seen as none", 0.02)  # The least penalty is not quite zero.
def noiseless_head() -> float:
    """Under noise a head keeps its first penalty, and so cannot reach the least squares fit."""
    backbone, x, features = frozen_features()
    y = features @ normal(features.shape[1], 1)
    head, hidden = layers.Dense(1), backbone.outputs[0]
    # The model has dropout, so it is run with and without that, but none reaches this head.
    model = keras.Model(
        backbone.inputs[0], [head(hidden), layers.Dense(1)(layers.Dropout(0.5)(hidden))]
    )
    kg.initialize(model, x, [y, y], priors=head_plan())
    return float(np.sqrt(np.mean((forward([head], features) - y) ** 2)) / y.std())


@check("initialize, a whole classifier", 0.05)  # The classes barely overlap.
def whole_classifier() -> float:
    """The share of new images that it gets wrong."""
    model, (x, y) = classifier(), images(1200)
    kg.initialize(model, x[:1000], y[:1000])
    return float(np.mean(forward(model.layers, x[1000:]).argmax(axis=1) != y[1000:]))


@check("FeatureSpecificInitializer.from_data", 0.02)  # The least penalty is not quite zero.
def from_data() -> float:
    backbone, x, features = frozen_features()
    backbone = stack(x.shape[1:], backbone, layers.Dense(32, trainable=False))
    features = forward(backbone.layers[1:], features)
    y = features @ normal(32, 1) + 3
    start = kg.FeatureSpecificInitializer.from_data(backbone, x, y, loss="mse")
    found = features @ host(start((32, 1))) + host(start((1,)))
    return float(np.sqrt(np.mean((found - y) ** 2)) / y.std())


class Regression:
    """A linear model with unit noise and normal priors, and its posterior in closed form."""

    def __init__(self) -> None:
        count, width, prior_variance = 128, 8, 0.05
        self.x = normal(count, width)
        self.y = self.x @ normal(width, 1, seed=1) + 0.3 + normal(count, 1, seed=2)
        self.model = stack((width,), layers.Dense(1, name="line"))
        self.priors = {"line": kg.VarianceScalingPrior(prior_variance, "none")}
        self.design = with_ones(self.x)
        self.prior_variances = np.array([prior_variance] * width + [1])
        precision = self.design.T @ self.design + np.diag(1 / self.prior_variances)
        self.covariance = np.linalg.inv(precision)
        self.mean = self.covariance @ self.design.T @ self.y[:, 0]

    @property
    def settings(self) -> dict[str, object]:
        return {"priors": self.priors, "likelihood": kg.bayes.Gaussian(1.0)}

    def laplace(self) -> "kg.bayes.Posterior":
        self.model.set_weights([self.mean[:-1, None], self.mean[-1:]])
        exact = {"prior_scale": 1.0, "temperature": 1.0}
        return kg.bayes.fit_laplace(self.model, self.x, self.y, **self.settings, **exact)

    def prediction_error(self, posterior: "kg.bayes.Posterior") -> float:
        variances = np.sum(self.design @ self.covariance * self.design, axis=1)
        return worst(
            relative_error(posterior.predict(self.x), self.design @ self.mean),
            relative_error(posterior.uncertainty(self.x)["epistemic"], variances),
        )

    def draws_error(self, posterior: "kg.bayes.Posterior") -> float:
        """Of each weight's mean and standard deviation, as a share of that standard deviation."""
        samples = posterior.samples
        draws = np.hstack([samples["line_kernel"][..., 0], samples["line_bias"]])
        scores = (draws - self.mean) / np.sqrt(np.diag(self.covariance))
        return worst(*np.abs(scores.mean(axis=0)), *np.abs(scores.std(axis=0) - 1))


@check("regularize, fit reaches the MAP", TF32)
def regularize() -> float:
    problem = Regression()
    model, count = problem.model, len(problem.x)
    model.compile(keras.optimizers.SGD(0.5), "mse", loss_weights=[0.5])
    kg.regularize(model, problem.priors, num_examples=count, temperature=1.0)
    model.fit(problem.x, problem.y, batch_size=count, epochs=30, verbose=0)
    return relative_error(np.append(*model.get_weights()), problem.mean)


# Diagnostics.

DECISIONS = 0.02  # Rounding changes the class of the few examples that are near a tie.
NUM_DRAWS = 50  # Enough to time, and few enough to be correlated in one block.


class FixedHead:
    """A classifier whose prior always draws one head, so that a diagnostic has one answer."""

    def __init__(self) -> None:
        x, self.y = images(400, side=8)
        self.x = x - 0.5
        body = [layers.Conv2D(8, 3), layers.ReLU(), layers.Flatten()]
        self.model = stack(x.shape[1:], *body, layers.Dense(NUM_CLASSES, name="head"))
        self.features = forward(body, self.x)
        kernel = normal(self.features.shape[1], NUM_CLASSES)
        # Otherwise the mean feature would send every example to one class.
        mean = self.features.mean(axis=0)
        kernel -= np.outer(mean, mean @ kernel) / (mean @ mean)
        self.logits = self.features @ kernel
        prior = kg.FeatureSpecificPrior(kernel, 1.0, noise=0.0)
        self.settings = {"priors": {"head": prior}, "num_draws": NUM_DRAWS, "verbose": False}


@check("predictive_entropy", DECISIONS)
def predictive_entropy() -> float:
    case = FixedHead()
    found = kg.diagnostics.predictive_entropy(case.model, case.x, **case.settings)
    return relative_error(found.mean, stats.entropy(np.bincount(case.logits.argmax(axis=1))))


@check("cappa", DECISIONS)
def cappa() -> float:
    case = FixedHead()
    found = kg.diagnostics.cappa(case.model, case.x, case.y, **case.settings)
    predicted = case.logits.argmax(axis=1)
    namings = map(np.array, itertools.permutations(range(NUM_CLASSES)))
    return relative_error(found.mean, max(np.mean(names[predicted] == case.y) for names in namings))


@check("activation_scales", TF32)
def activation_scales() -> float:
    case = FixedHead()
    scales = kg.diagnostics.activation_scales(case.model, case.x, **case.settings)
    hidden = scales[case.model.layers[1].name]
    return worst(
        relative_error([hidden.mean, hidden.std], [case.features.mean(), case.features.std()]),
        relative_error(scales["head"].std, case.logits.std()),
    )


@check("activation_correlation", TF32)
def activation_correlation() -> float:
    case, kernels = FixedHead(), []

    class Watched(kg.VarianceScalingPrior):
        def draw(self, shape: Shape, random: np.random.Generator, xp: ModuleType) -> np.ndarray:
            kernel = super().draw(shape, random, xp)
            kernels.append(kernel)
            return kernel

    settings = {**case.settings, "priors": {"head": Watched()}}
    found = kg.diagnostics.activation_correlation(case.model, case.x, case.y, **settings)
    first_logits = case.features @ np.array(kernels[-NUM_DRAWS:])[..., 0].T
    correlations = 1 - spatial.distance.pdist(first_logits, "correlation")
    is_same = spatial.distance.pdist(case.y[:, None]) == 0
    expected = [correlations[is_same].mean(), correlations[~is_same].mean()]
    return relative_error([found.same_class.mean, found.different_class.mean], expected)


@check("training_curves", TF32)
def training_curves() -> float:
    """Each batch is the whole data set, so the curve is that of gradient descent."""
    problem, rate, num_steps = Regression(), 0.05, 10
    x, y, design = problem.x, problem.y, problem.design
    weights, expected = np.append(np.full(x.shape[1], 0.1), 0), []
    start = kg.FeatureSpecificPrior(weights[:-1, None], 1.0, noise=0.0)
    for _ in range(num_steps + 1):
        residuals = design @ weights - y[:, 0]
        expected.append(1 - np.mean(residuals**2) / y.var())
        weights = weights - rate * 2 * residuals @ design / len(x)
    problem.model.compile(keras.optimizers.SGD(rate), "mse")
    curves = kg.diagnostics.training_curves(
        problem.model,
        x,
        y,
        validation_data=(x, y),
        priors={"line": start},
        num_runs=2,
        num_steps=num_steps,
        num_points=num_steps,
        batch_size=len(x),
        verbose=False,
    )
    return relative_error(curves.values, [expected] * 2)


# Inference.


@check("fit_laplace, linear regression", TF32)
def laplace_regression() -> float:
    problem = Regression()
    posterior, design = problem.laplace(), problem.design
    covariance = design * problem.prior_variances @ design.T + np.eye(len(design))
    evidence = stats.multivariate_normal(cov=covariance).logpdf(problem.y[:, 0])
    evidence_error = relative_error(posterior.log_evidence, evidence)
    return worst(problem.prediction_error(posterior), evidence_error)


@check("Saving and loading a posterior", TF32)
def saving_a_posterior() -> float:
    problem = Regression()
    with tempfile.TemporaryDirectory() as folder:
        problem.laplace().save(Path(folder, "posterior.zip"))
        return problem.prediction_error(kg.bayes.load_posterior(Path(folder, "posterior.zip")))


def hidden_laplace_error(num_outputs: int) -> float:
    """Beneath a fixed linear layer, the curvature is exactly a Kronecker product.

    The temperature is the least that a default can be. Outputs then vary by less than TF32 rounds
    them, so a finite difference would measure only the rounding.
    """
    temperature, x = 0.001, normal(2000, 32)
    model = stack((32,), layers.Dense(16, name="hidden"), layers.Dense(num_outputs))
    posterior = kg.bayes.fit_laplace(
        model,
        x,
        forward(model.layers, x) + normal(len(x), num_outputs, seed=1),
        priors={"hidden": STANDARD_NORMAL},
        likelihood=kg.bayes.Gaussian(1.0),
        prior_scale=1.0,
        temperature=temperature,
    )
    design, top = with_ones(x), host(model.layers[1].kernel)
    curvature = np.kron(design.T @ design, top @ top.T)
    covariance = temperature * np.linalg.inv(curvature + np.eye(len(curvature)))
    jacobians = np.kron(design[:50], top.T)
    expected = np.sum(jacobians @ covariance * jacobians, axis=1).reshape(50, -1).sum(axis=1)
    return relative_error(posterior.uncertainty(x[:50])["epistemic"], expected)


RANDOM_DIRECTIONS = 0.25  # The variance of many outputs is estimated from a few. Chance gives 0.1.
check("fit_laplace, hidden, 4 outputs", TF32)(lambda: hidden_laplace_error(4))
check("fit_laplace, hidden, 64 outputs", RANDOM_DIRECTIONS)(lambda: hidden_laplace_error(64))


@check("joint_distribution", TF32, needs_tensorflow=True)
def joint_distribution() -> float:
    problem = Regression()
    joint = kg.bayes.joint_distribution(problem.model, problem.x, **problem.settings)
    weights = problem.mean.astype("float32")
    point = {"line_kernel": weights[:-1, None], "line_bias": weights[-1:], "labels": problem.y}
    log_prior = stats.norm.logpdf(weights, scale=np.sqrt(problem.prior_variances)).sum()
    log_likelihood = stats.norm.logpdf(problem.y[:, 0], problem.design @ weights).sum()
    return relative_error(host(joint.log_prob(point)), log_prior + log_likelihood)


MONTE_CARLO = 0.3  # Chance gives about a third of this, in the worst of the weights.


@check("fit_variational", MONTE_CARLO, needs_tensorflow=True)
def variational() -> float:
    problem = Regression()
    settings = {**problem.settings, "temperature": 1.0, "verbose": False}
    posterior = kg.bayes.fit_variational(
        problem.model, problem.x, problem.y, num_steps=5000, num_draws=1000, **settings
    )
    return problem.draws_error(posterior)


@check("sample_posterior", MONTE_CARLO, needs_tensorflow=True)
def mcmc() -> float:
    problem = Regression()
    settings = {**problem.settings, "temperature": 1.0, "verbose": False}
    posterior = kg.bayes.sample_posterior(problem.model, problem.x, problem.y, **settings)
    return problem.draws_error(posterior)


# These come last, since PyTorch takes a minute or so to compile each.
check("jit_compile, Gabor penalty", SOFT_MINIMUM)(lambda: stem_misfit().gradient_error(True))
check("jit_compile, GaborConv2D", CURVATURE)(lambda: gabor_gradient_error((7, 7), True))


def run(checks: list[Check]) -> list[str]:
    """Print a row for each check as it ends, and return the features that failed."""
    width, failed = max(len(item.feature) for item in checks), []
    print(f"{'feature':{width}}     error  tolerance  seconds", flush=True)
    for item in checks:
        keras.utils.set_random_seed(0)
        start = time.perf_counter()
        try:
            error = item.measure()
        except Exception:  # Time on a device is scarce, so the other checks still run.
            traceback.print_exc(limit=-3)
            error = math.nan
        seconds = time.perf_counter() - start
        row = f"{item.feature:{width}}  {error:8.1e}  {item.tolerance:9.1e}  {seconds:7.1f}"
        if not error <= item.tolerance:
            failed.append(item.feature)
            row += "  FAILED"
        print(row, flush=True)
    return failed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the checks that match this expression")
    only, backend = parser.parse_args(arguments).only, keras.backend.backend()
    checks = [item for item in CHECKS if backend == "tensorflow" or not item.needs_tensorflow]
    checks = [item for item in checks if re.search(only, item.feature)]
    if not checks:
        parser.error(f"no check on {backend} matches {only!r}")
    print(f"Keras {keras.__version__} on {backend}, device {ops.ones(1).device}\n")
    failed = run(checks)
    print(f"\n{len(checks) - len(failed)} of {len(checks)} checks passed.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
