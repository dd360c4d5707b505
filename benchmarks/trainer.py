"""Keras's training step in a compiled loop, for several seeds side by side.

`fit` spends longer between these small steps than in them, and cannot stop on a mean over seeds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from benchmarks.harness import SEEDS, Split
from keras_gabor.backend import compiled

BATCH_SIZE = 64
CHUNK = 50
Start = Callable[[keras.Model, np.ndarray, np.ndarray, int], Any]


class HeldThenLinear(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that is held for half of the run, and then falls to 0."""

    def __init__(self, rate: float, num_steps: int) -> None:
        self.rate, self.num_steps = rate, num_steps

    def __call__(self, step: Any) -> Any:
        return self.rate * ops.minimum(1.0, 2 - 2 * ops.cast(step, "float32") / self.num_steps)


def _loss(logits: Any, y: Any, penalties: list[Any]) -> Any:
    return sum(penalties, ops.mean(ops.sparse_categorical_crossentropy(y, logits, True)))


def _variables(model: keras.Model, optimizer: Any) -> tuple[list[Any], ...]:
    return model.trainable_variables, model.non_trainable_variables, optimizer.variables


def _assign(variables: Any, state: Any) -> None:
    for variable, value in zip(tree.flatten(variables), tree.flatten(state), strict=True):
        variable.assign(value)


def _jax_loop(model: keras.Model, optimizer: Any) -> Callable[..., Any]:
    import jax

    def loss(weights: Any, statistics: Any, x: Any, y: Any) -> Any:
        logits, statistics, penalties = model.stateless_call(
            weights, statistics, x, training=True, return_losses=True
        )
        return _loss(logits, y, penalties), statistics

    def run(state: Any, x: Any, y: Any, batches: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            gradients, statistics = jax.grad(loss, has_aux=True)(*state[:2], x[rows], y[rows])
            weights, moments = optimizer.stateless_apply(state[2], gradients, state[0])
            return (weights, statistics, moments), None

        return jax.lax.scan(step, state, batches)[0]

    return jax.jit(run)


def _tensorflow_loop(model: keras.Model, optimizer: Any) -> Callable[..., Any]:
    import tensorflow as tf

    variables = _variables(model, optimizer)

    def run(state: Any, x: Any, y: Any, batches: Any) -> Any:
        _assign(variables, state)  # This back end's optimizers have no stateless form.
        for rows in batches:
            with tf.GradientTape() as tape:
                loss = _loss(
                    model(tf.gather(x, rows), training=True), tf.gather(y, rows), model.losses
                )
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return tree.map_structure(ops.convert_to_tensor, variables)

    return tf.function(run)


# Each makes a function that advances a state by one step for each row of example indices.
LOOPS = {"jax": _jax_loop, "tensorflow": _tensorflow_loop}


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
    """Return the accuracy, `(seeds, steps)`, cut short once the seeds' mean reaches `target`.

    The steps are multiples of CHUNK. The model is left as the last seed trained it.
    """
    optimizer = optimizer or keras.optimizers.Adam(1e-3)
    optimizer.build(model.trainable_variables)
    variables = _variables(model, optimizer)
    unused = [variable.numpy() for variable in optimizer.variables]
    shared = None if callable(data) else [ops.array(part) for part in data]
    states, runs, loop = [], [], None
    for seed in seeds:
        x, y = data(seed) if callable(data) else data
        start(model, x, y, seed)
        _assign(optimizer.variables, unused)
        states.append(tuple([ops.array(v.numpy()) for v in group] for group in variables))
        inputs = shared or [ops.array(x), ops.array(y)]
        random, count = np.random.default_rng(1000 + seed), steps[-1] * BATCH_SIZE
        order = np.concatenate([random.permutation(len(y)) for _ in range(count // len(y) + 1)])
        chunks = order[:count].astype("int32").reshape(-1, CHUNK, BATCH_SIZE)
        # A start may attach penalties of its own, which must be traced before the next seed's.
        if count and (loop is None or any(weight.regularizer for weight in model.weights)):
            loop = LOOPS[keras.backend.backend()](model, optimizer)
            loop(states[-1], *inputs, chunks[0])
        runs.append((loop, inputs, chunks))

    predict = compiled(lambda state, x: ops.argmax(model.stateless_call(*state[:2], x)[0], axis=1))
    parts = [ops.array(test[0][i : i + 200]) for i in range(0, len(test[1]), 200)]
    curve: list[list[float]] = []
    for begin, end in zip([0, *steps], steps, strict=False):
        curve.append([])
        for index, (loop, inputs, chunks) in enumerate(runs):
            for rows in chunks[begin // CHUNK : end // CHUNK]:
                states[index] = loop(states[index], *inputs, rows)
            classes = ops.concatenate([predict(states[index], part) for part in parts])
            curve[-1].append(np.mean(ops.convert_to_numpy(classes) == test[1]))
        if np.mean(curve[-1]) >= target:
            break
    _assign(variables, states[-1])
    return np.transpose(curve)
