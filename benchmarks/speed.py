"""Times, as ratios to a plain Keras baseline measured in turn. Run it on an idle machine."""

import functools
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_gabor as kg
from benchmarks import networks
from benchmarks.harness import DATA_SETS, Harness, table, time_in_turn
from keras_gabor.backend import compiled

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def images(count: int, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).random((count, side, side, 3), "float32"), np.arange(count) % 10


def ratio(ours: Callable[[], Any], base: Callable[[], Any], rounds: int = 5) -> list[float]:
    """The baseline's seconds, and our time over that."""
    times = time_in_turn({"ours": ours, "base": base}, rounds)
    return [times["base"], times["ours"] / times["base"]]


def initializer(shape: tuple[int, ...]) -> list[float]:
    def draw(kind: Any) -> Callable[[], Any]:
        return lambda: ops.convert_to_numpy(kind()(shape))

    return ratio(draw(kg.GaborInitializer), draw(keras.initializers.HeNormal), 101)


def diagnostic(
    network: Callable[[], keras.Model], count: int, rebuild: bool = False, training: bool = False
) -> list[float]:
    model, x = network(), images(count)[0]
    tensor = ops.convert_to_tensor(x)

    @compiled
    def forward(x: Any) -> Any:
        with keras.StatelessScope():
            return model(x, training=training)

    forward(tensor)

    def base() -> None:
        if rebuild:  # As the authors do; ten draws stand for 500.
            for _ in range(10):
                network().predict(x, verbose=0)
        else:
            for _ in range(500):
                ops.convert_to_numpy(forward(tensor))

    seconds, relative = ratio(
        lambda: kg.diagnostics.predictive_entropy(model, x, verbose=False), base, 3
    )
    return [50 * seconds, relative / 50] if rebuild else [seconds, relative]


def fit_steps(model: keras.Model, num_steps: int = 50) -> Callable[[], Any]:
    """A warmed-up call that trains for `num_steps`, with little of `fit`'s own overhead."""
    side = model.input_shape[1]
    x, y = images(num_steps * (64 if side == 32 else 8), side)
    model.compile(
        "adam", LOSS, steps_per_execution=1 if keras.backend.backend() == "torch" else num_steps
    )
    call = functools.partial(model.fit, x, y, len(x) // num_steps, verbose=0)
    call()
    return call


def stem_net(
    filters: int, size: int, side: int = 32, kind: Any = layers.Conv2D, **options: Any
) -> Any:
    stem = kind(filters, size, 2, activation="relu", **options)
    body = [stem, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(10)]
    return keras.Sequential([keras.Input((side, side, 3)), *body])


def penalty(*shape: int) -> list[float]:
    ours, base = (stem_net(*shape, kernel_regularizer=r) for r in (kg.GaborRegularizer(), "l2"))
    return ratio(fit_steps(ours), fit_steps(base), 11)


def gabor_layer() -> list[float]:
    return ratio(fit_steps(stem_net(16, 7, kind=kg.GaborConv2D)), fit_steps(stem_net(16, 7)), 11)


def joint_gradient() -> list[float]:
    import tensorflow as tf

    model, (x, y) = kg.data.paper_cnn(networks.CIFAR), images(1000)
    pinned = kg.bayes.joint_distribution(model, x).experimental_pin(labels=y)

    def differentiated(function: Callable[..., Any], weights: Any) -> Callable[[], Any]:
        @tf.function(autograph=False)
        def gradient(weights: Any, x: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                result = function(weights, x)
            return tape.gradient(result, weights)

        return functools.partial(gradient, weights, tf.constant(x))

    ours = differentiated(lambda w, x: pinned.log_prob(w), pinned.sample_unpinned(seed=(0, 0)))
    base = differentiated(lambda w, x: LOSS(y, model(x)), [v.value for v in model.weights])
    return ratio(ours, base, 51)


def variational_step(family: str) -> list[float]:
    """Per step, from the difference between a long and a short call, which cancels the tracing."""
    model, (x, y) = kg.data.paper_cnn(networks.CIFAR, depth=3), images(3200)
    fit = functools.partial(
        kg.bayes.fit_variational, model, x, y, family=family, num_draws=1, verbose=False
    )
    calls = {
        "short": lambda: fit(num_steps=20),
        "long": lambda: fit(num_steps=520),
        "base": fit_steps(model),
    }
    times = time_in_turn(calls, 3)
    return [times["base"] / 50, (times["long"] - times["short"]) / 10 / times["base"]]


def wall_clock(harness: Harness, name: str, depth: int) -> list[float]:
    """`initialize` and a plain `fit` to the target, each method for the steps that it needed."""
    from benchmarks import starts
    from benchmarks.baselines import METHODS

    (x, y), goal = harness.data(name)[0], starts.target(harness, name, depth)
    seconds = {}
    for label in ("he", "gabor"):
        steps = starts.steps_to(starts.curve(harness, name, depth, label, METHODS[label]), goal)
        model, rows = (
            kg.data.paper_cnn(x.shape[1:], depth=depth),
            np.arange(64 * int(steps)) % len(x),
        )
        data = x[rows], y[rows]
        model.compile("adam", LOSS)
        start = time.perf_counter()
        METHODS[label](model, x, y, 0)
        model.fit(*data, 64, verbose=0)
        seconds[label] = time.perf_counter() - start
    return [seconds["he"], seconds["gabor"] / seconds["he"]]


def main() -> None:
    harness = Harness(__doc__)
    paper = functools.partial(kg.data.paper_cnn, networks.CIFAR)
    jobs: dict[str, tuple[Any, ...]] = {
        "initializer/5x5x1x16": (initializer, (5, 5, 1, 16)),
        "initializer/7x7x3x64": (initializer, (7, 7, 3, 64)),
        "initializer/16x16x3x768": (initializer, (16, 16, 3, 768)),
        "initializer/3x3x256x256": (initializer, (3, 3, 256, 256)),
        "diagnostic/depth_1": (diagnostic, paper, 500),
        "diagnostic/depth_3": (diagnostic, functools.partial(paper, depth=3), 500),
        "diagnostic/resnet": (diagnostic, networks.small_resnet, 100),
        "diagnostic/resnet_batch_statistics": (diagnostic, networks.small_resnet, 100, False, True),
        "diagnostic/rebuilding": (diagnostic, paper, 500, True),
        "penalty/paper_cnn": (penalty, 16, 5),
        "penalty/7x7x3x64": (penalty, 64, 7),
        "penalty/7x7x3x64_at_224": (penalty, 64, 7, 224),
        "gabor_layer": (gabor_layer,),
    }
    if keras.backend.backend() == "tensorflow":
        jobs["joint_gradient"] = (joint_gradient,)
        jobs |= {f"variational/{k}": (variational_step, k) for k in ("mean_field", "low_rank")}
        jobs |= {
            f"to_target/{n}/{d}": (wall_clock, harness, n, d) for n in DATA_SETS for d in (1, 3)
        }
    rows = [
        [name, f"{1000 * result[0]:.3g}", f"{result[1]:.3g}"]
        for name, job in jobs.items()
        if (result := harness.job(f"speed/{keras.backend.backend()}/{name}", *job))
    ]
    table("Time", ["Work", "Baseline (ms)", "Ours over the baseline"], rows)


if __name__ == "__main__":
    main()
