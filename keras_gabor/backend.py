"""The few things that Keras leaves to its back end."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

Tensor = Any
Shape = tuple[int, ...]


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Copy a float tensor to the host, in a type that NumPy can compute with."""
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return array if array.dtype in ("float32", "float64") else array.astype("float32")


def widen(tensor: Tensor) -> Tensor:
    """Convert to a tensor of 32 bits or more: sums of squares overflow in 16."""
    tensor = keras.ops.convert_to_tensor(tensor)
    return keras.ops.cast(tensor, "float64" if dtype_of(tensor) == "float64" else "float32")


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that needs no gradients, as `Model.predict` would."""
    name = keras.backend.backend()
    module = importlib.import_module(name)
    if name == "tensorflow":
        # As a partial, or TensorFlow would warn of retracing when each call makes a new closure.
        return module.function(functools.partial(function), autograph=False)
    return module.jit(function) if name == "jax" else module.no_grad()(function)


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function op by op, without the tape that PyTorch would keep."""
    return compiled(function) if keras.backend.backend() == "torch" else function


def outside_trace() -> contextlib.AbstractContextManager[Any]:
    """Step out of a trace, which is where a layer may first be built."""
    if keras.backend.backend() == "tensorflow":
        return importlib.import_module("tensorflow").init_scope()
    if keras.backend.backend() == "jax":
        return importlib.import_module("jax").ensure_compile_time_eval()
    return contextlib.nullcontext()


def training_loop(model: keras.Model) -> Callable[[Any, Tensor], None]:
    """Return a function that trains a compiled model on each of a stack of batches.

    Outside PyTorch, each `train_on_batch` would cost more than a small network's step.
    """
    name = keras.backend.backend()
    module = importlib.import_module(name)

    def batch(stacks: Any, index: Any) -> Any:
        return keras.tree.map_structure(lambda stack: stack[index], stacks)

    def one_by_one(x: Any, y: Tensor) -> None:
        for index in range(y.shape[0]):
            model.train_on_batch(*batch((x, y), index))

    def in_graph(x: Any, y: Tensor) -> None:
        def step(index: Tensor) -> list[Tensor]:
            model.train_step(batch((x, y), index))
            return [index + 1]

        module.while_loop(lambda i: i < module.shape(y)[0], step, [0], parallel_iterations=1)

    if name == "tensorflow":
        return module.function(functools.partial(in_graph), autograph=False, reduce_retracing=True)
    if name == "torch":
        return one_by_one
    # Not `lax.scan`: on a CPU, XLA's convolutions are far slower inside a loop.
    advance = module.jit(lambda state, data, i: model.train_step(state, batch(data, i))[1])

    def stateless(x: Any, y: Tensor) -> None:
        weights = model.trainable_variables, model.non_trainable_variables
        variables = (*weights, model.optimizer.variables, model.metrics_variables)
        state = tuple([variable.value for variable in group] for group in variables)
        for index in range(y.shape[0]):
            state = advance(state, (x, y), index)
        for variable, value in zip(*map(keras.tree.flatten, (variables, state)), strict=True):
            variable.assign(value)

    return stateless


def gather_workers(array: np.ndarray, variable: keras.Variable) -> np.ndarray:
    """Concatenate `array` over the processes that mirror `variable`, in worker order."""
    strategy = getattr(variable.value, "distribute_strategy", None)
    if getattr(strategy, "cluster_resolver", None) is None:
        return array
    tf = importlib.import_module("tensorflow")
    assert strategy is not None
    num_local = len(strategy.extended.worker_devices)
    # Only a worker's first replica contributes, and collectives carry few types.
    values = array.astype("float32" if array.ndim > 1 else "float64")
    parts = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(
            values if replica.replica_id_in_sync_group % num_local == 0 else values[:0]
        )
    )
    return strategy.gather(parts, axis=0).numpy().astype(array.dtype)


def require_tfp() -> None:
    """Raise unless TensorFlow Probability can run on the present back end."""
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            "This feature uses TensorFlow Probability, so it needs Keras's TensorFlow back "
            f"end. Received the back end {keras.backend.backend()!r}. Install tensorflow and "
            "'tensorflow-probability[tf]', and set KERAS_BACKEND=tensorflow."
        )
