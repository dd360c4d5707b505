"""Joint distributions as penalties: against their closed forms, and for pruning units."""

import functools
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_gabor as kg
from benchmarks.harness import Harness, summary, table, time_in_turn
from keras_gabor.backend import Shape, Tensor
from keras_gabor.tfp import tf, tfd

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SHAPES = [(64, 16), (784, 128)]
NUM_STEPS = 400  # In each timed round, so that the start of `fit` hardly counts.
STRENGTH = 1e-5

type Penalty = Callable[[Tensor], Tensor]
type Case = tuple[Any, Penalty]  # A joint, and its negative log density up to a constant.


def scaled(shape: Shape, latent: Any, to_scale: Penalty = tf.sqrt) -> Any:
    return tfd.JointDistributionNamed(
        {"latent": latent, "kernel": lambda latent: tfd.Normal(tf.zeros(shape), to_scale(latent))}
    )


def student_t(kernel: Tensor, axis: int | None) -> Tensor:
    halves = tf.reduce_sum(kernel**2, axis) / 2
    count = np.prod(kernel.shape) / np.prod(halves.shape)
    return (3 + count / 2) * tf.reduce_sum(tf.math.log(0.1 + halves))


def layer_variance(shape: Shape) -> Case:
    return scaled(shape, tfd.InverseGamma(3.0, 0.1)), functools.partial(student_t, axis=None)


def unit_variances(shape: Shape) -> Case:
    variances = tfd.Sample(tfd.InverseGamma(3.0, 0.1), shape[-1])
    return scaled(shape, variances), functools.partial(student_t, axis=0)


def group_lasso(shape: Shape) -> Case:
    variances = tfd.Sample(tfd.Gamma((shape[0] + 1) / 2, 8.0), shape[-1])
    return scaled(shape, variances), lambda kernel: 4 * tf.reduce_sum(tf.norm(kernel, axis=0))


def spike_and_slab(shape: Shape) -> Case:
    flags = tfd.Sample(tfd.Bernoulli(probs=0.5, dtype=tf.float32), shape[-1])

    def exact(kernel: Tensor) -> Tensor:
        logs = tf.reduce_sum(tfd.Normal(0.0, [0.01, 0.1]).log_prob(kernel[..., None]), axis=0)
        return -tf.reduce_sum(tf.reduce_logsumexp(logs, axis=1))

    return scaled(shape, flags, lambda flag: 0.01 + 0.09 * flag), exact


def lasso(shape: Shape) -> Case:
    variances = tfd.Sample(tfd.Exponential(8.0), shape)
    return scaled(shape, variances), lambda kernel: 4 * tf.reduce_sum(tf.abs(kernel))


def shared_factors(shape: Shape) -> Case:
    basis = np.random.default_rng(0).normal(0, 0.05, (shape[0], 4)).astype("float32")
    inner = tf.linalg.inv(0.05**2 * tf.eye(4) + basis.T @ basis)

    def exact(kernel: Tensor) -> Tensor:
        along = basis.T @ kernel
        return (tf.reduce_sum(kernel**2) - tf.reduce_sum(along * (inner @ along))) / (2 * 0.05**2)

    factors = tfd.Normal(tf.zeros((4, shape[1])), 1.0)
    nodes = [factors, lambda factors: tfd.Normal(basis @ factors, 0.05)]
    return tfd.JointDistributionSequential(nodes), exact


CASES = [layer_variance, unit_variances, group_lasso, spike_and_slab, lasso, shared_factors]


def gradient(penalty: Penalty, kernel: np.ndarray) -> np.ndarray:
    variable = tf.Variable(kernel)
    with tf.GradientTape() as tape:
        result = penalty(variable)
    return tape.gradient(result, variable).numpy()


def network(num_inputs: int, num_units: int, **options: Any) -> keras.Model:
    hidden = layers.Dense(num_units, "relu", **options)
    model = keras.Sequential([keras.Input((num_inputs,)), hidden, layers.Dense(10)])
    model.compile("adam", LOSS, metrics=["accuracy"], steps_per_execution=20)
    return model


def against_closed_form(case: Callable[[Shape], Case], shape: Shape) -> dict[str, float]:
    joint, closed_form = case(shape)
    random = np.random.default_rng(0)
    kernels = [random.normal(0, size, shape).astype("float32") for size in (0.003, 0.03, 0.3, 3)]
    ours = kg.PriorRegularizer(joint, STRENGTH, saveable=False)
    began = time.perf_counter()
    ours(kernels[0])
    setup = time.perf_counter() - began

    def exact(kernel: Tensor) -> Tensor:
        return STRENGTH * closed_form(tf.convert_to_tensor(kernel))

    pairs = [(gradient(ours, kernel), gradient(exact, kernel)) for kernel in kernels]
    error = max(np.linalg.norm(found - true) / np.linalg.norm(true) for found, true in pairs)

    x = random.normal(size=(64 * NUM_STEPS, shape[0])).astype("float32")
    fits = {}
    for name, penalty in {"ours": ours, "exact": exact}.items():
        model = network(*shape, kernel_regularizer=penalty)
        fits[name] = functools.partial(model.fit, x, np.arange(len(x)) % 10, 64, verbose=0)
        fits[name]()
    steps = {name: seconds / NUM_STEPS for name, seconds in time_in_turn(fits, 3).items()}
    return {"error": error, "setup": setup, **steps}


@keras.saving.register_keras_serializable("benchmarks")
def unit_scales(shape: Shape) -> Any:
    """The README's prior."""
    return scaled(shape, tfd.Sample(tfd.LogNormal(-3.0, 0.5), shape[-1]), tf.identity)


PRUNERS = {
    "none": (128, None),
    "none, on 25 units": (25, None),
    "L2 at 0.001": (128, keras.regularizers.L2(1e-3)),
    "the joint at 0.00001": (128, kg.PriorRegularizer(unit_scales, 1e-5)),
    "the joint at 0.0001": (128, kg.PriorRegularizer(unit_scales, 1e-4)),
}


def pruned(name: str, seed: int) -> list[float]:
    """Return the units that are left, and the test accuracy without the others."""
    (x, y), (x_test, y_test) = ((x.reshape(-1, 784) / 255, y) for x, y in kg.data.load_sample())
    keras.utils.set_random_seed(seed)
    num_units, penalty = PRUNERS[name]
    model = network(784, num_units, kernel_regularizer=penalty)
    model.fit(x, y, batch_size=64, epochs=30, verbose=0)
    kernel = model.layers[0].kernel
    norms = np.linalg.norm(kernel.numpy(), axis=0)
    is_kept = norms > 0.05 * norms.max()
    kernel.assign(kernel.numpy() * is_kept)
    return [is_kept.sum(), model.evaluate(x_test, y_test, verbose=0)[1]]


def main() -> None:
    harness, rows = Harness(__doc__), []
    for case in CASES:
        for shape in SHAPES:
            name = f"joints/{case.__name__}/{shape[0]}"
            if found := harness.job(name, against_closed_form, case, shape):
                steps = [f"{1000 * found[kind]:.1f}" for kind in ("ours", "exact")]
                error, setup = f"{100 * found['error']:.2f}", f"{found['setup']:.1f}"
                rows.append([case.__name__, shape, error, setup, *steps])
    header = ["Joint", "Kernel", "Error (%)", "Setup (s)", "Step (ms)", "By hand (ms)"]
    table("Against the closed form", header, rows)

    rows = []
    for name in PRUNERS:
        runs = [harness.job(f"pruning/{name}/{seed}", pruned, name, seed) for seed in range(3)]
        if all(runs):
            units, accuracies = np.transpose(runs)
            rows.append([name, summary(units, 1, 0), summary(accuracies)])
    table("Pruning", ["Penalty", "Units left", "Accuracy"], rows)


if __name__ == "__main__":
    main()
