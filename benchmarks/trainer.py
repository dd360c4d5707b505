"""Keras's training step in a TensorFlow loop, for several seeds side by side.

`fit` spends longer between these small steps than in them, and cannot stop on a mean over seeds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from benchmarks.harness import SEEDS, Split

BATCH_SIZE = 64
CHUNK = 50
Start = Callable[[keras.Model, np.ndarray, np.ndarray, int], Any]


class HeldThenLinear(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that is held for half of the run, and then falls to 0."""

    def __init__(self, rate: float, num_steps: int) -> None:
        self.rate, self.num_steps = rate, num_steps

    def __call__(self, step: Any) -> Any:
        return self.rate * ops.minimum(1.0, 2 - 2 * ops.cast(step, "float32") / self.num_steps)


def step_loop(model: keras.Model, optimizer: Any) -> Callable[..., None]:
    """Return a function that takes one step for each row of example indices."""

    @tf.function
    def run(x: Any, y: Any, batches: Any) -> None:
        for rows in batches:
            with tf.GradientTape() as tape:
                logits = model(tf.gather(x, rows), training=True)
                losses = ops.sparse_categorical_crossentropy(tf.gather(y, rows), logits, True)
                loss = sum(model.losses, ops.mean(losses))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))

    return run


def train(
    model: keras.Model,
    start: Start,
    data: Split | Callable[[int], Split],
    test: Split,
    steps: Sequence[int],
    optimizer: Any = None,
    target: float = 1.1,
    seeds: Sequence[int] = SEEDS,
) -> np.ndarray:
    """Return the accuracy, `(seeds, steps)`, cut short once the seeds' mean reaches `target`."""
    optimizer = optimizer or keras.optimizers.Adam(1e-3)
    optimizer.build(model.trainable_variables)
    variables = [*model.variables, *optimizer.variables]
    shared = None if callable(data) else [tf.constant(part) for part in data]
    states, runs, loop = [], [], None
    for seed in seeds:
        x, y = data(seed) if callable(data) else data
        start(model, x, y, seed)
        states.append([variable.numpy() for variable in variables])
        inputs = shared or [tf.constant(x), tf.constant(y)]
        random, count = np.random.default_rng(1000 + seed), steps[-1] * BATCH_SIZE
        order = np.concatenate([random.permutation(len(y)) for _ in range(count // len(y) + 1)])
        # A start may attach penalties of its own, which must be traced before the next seed's.
        if loop is None or any(weight.regularizer for weight in model.weights):
            rows = tf.TensorSpec((None, BATCH_SIZE), "int64")
            loop = step_loop(model, optimizer).get_concrete_function(*inputs, rows)
        runs.append((loop, inputs, order[:count].reshape(-1, BATCH_SIZE)))

    predict = tf.function(lambda x: tf.argmax(model(x), axis=1))
    parts = [tf.constant(test[0][i : i + 200]) for i in range(0, len(test[1]), 200)]
    curve: list[list[float]] = []
    for begin, end in zip([0, *steps], steps, strict=False):
        curve.append([])
        for index, (loop, inputs, order) in enumerate(runs):
            for variable, value in zip(variables, states[index], strict=True):
                variable.assign(value)
            loop(*inputs, tf.constant(order[begin:end]))
            states[index] = [variable.numpy() for variable in variables]
            curve[-1].append(np.mean(np.concatenate([predict(part) for part in parts]) == test[1]))
        if np.mean(curve[-1]) >= target:
            break
    return np.transpose(curve)
