"""The few things that Keras leaves to its back end."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

type Tensor = Any
type Shape = tuple[int, ...]

MAX_BLOCK_VALUES = 2**23


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Copy a float tensor to the host, in a type that NumPy can compute with."""
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return array if array.dtype in ("float32", "float64") else array.astype("float32")


def is_float(array: Any) -> bool:
    return "float" in str(array.dtype)  # By name, since NumPy does not count bfloat16 as one.


def as_tensors(arrays: Any) -> Any:
    """Convert as `fit` does: floats become `floatx`, and other types stay."""

    def convert(array: Any) -> Any:
        if array is None:
            return None
        array = np.asarray(array, keras.config.floatx() if is_float(array) else None)
        # PyTorch would share the memory of a read-only array, and warn of it.
        return keras.ops.convert_to_tensor(array if array.flags.writeable else array.copy())

    return keras.tree.map_structure(convert, arrays)


def widen(tensor: Tensor) -> Tensor:
    """Convert to a tensor of 32 bits or more: sums of squares overflow in 16."""
    tensor = keras.ops.convert_to_tensor(tensor)
    return keras.ops.cast(tensor, "float64" if dtype_of(tensor) == "float64" else "float32")


def tensor_of(variable: keras.Variable) -> Tensor:
    """Return a variable's value as a plain tensor, which later assignments do not change."""
    return keras.ops.copy(variable.value)


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def compiled(function: Callable[..., Any], jit_compile: bool = False) -> Callable[..., Any]:
    """Compile a function that needs no gradients, as `Model.predict` would.

    Args:
        jit_compile: Whether TensorFlow uses XLA. JAX always does, and PyTorch never.
    """
    name = keras.backend.backend()
    module = importlib.import_module(name)
    if name == "tensorflow":
        # As a partial, or TensorFlow would warn of retracing when each call makes a new closure.
        function = functools.partial(function)
        return module.function(function, autograph=False, jit_compile=jit_compile or None)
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


def pullback(
    function: Callable[[list[Tensor]], Tensor], values: list[Tensor]
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Return `function(values)`, and a map from a direction to the gradients along it."""
    name = keras.backend.backend()
    module = importlib.import_module(name)
    if name == "jax":
        output, backward = module.vjp(function, values)
        return output, lambda direction: backward(direction)[0]
    if name == "torch":
        values = [value.detach().requires_grad_() for value in values]
        with module.enable_grad():
            output = function(values)
        options = {"retain_graph": True, "materialize_grads": True}
        backward = functools.partial(module.autograd.grad, output, values, **options)
        return output.detach(), backward
    with module.GradientTape(persistent=True) as tape:
        tape.watch(values)
        output = function(values)
    # An embedding's gradient comes as slices, which the conversion makes dense.
    return output, lambda direction: [
        module.convert_to_tensor(part) for part in tape.gradient(output, values, direction, "zero")
    ]


def gram(rows: np.ndarray) -> np.ndarray:
    """Return `rows.T @ rows`, computed on the device a block of rows at a time."""
    size = max(MAX_BLOCK_VALUES // rows.shape[1], 1)
    total = 0.0
    for start in range(0, len(rows), size):
        block = keras.ops.convert_to_tensor(np.ascontiguousarray(rows[start : start + size]))
        total = total + keras.ops.matmul(keras.ops.transpose(block), block)
    return np.array(to_numpy(total))


def strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """The scope in which `fit` would make the model's variables."""
    strategy = getattr(model, "distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def has_workers(variable: keras.Variable) -> bool:
    """Whether other processes mirror `variable`."""
    strategy = getattr(variable.value, "distribute_strategy", None)
    return getattr(strategy, "cluster_resolver", None) is not None


def gather_workers(array: np.ndarray, variable: keras.Variable) -> np.ndarray:
    """Concatenate `array` over the processes that mirror `variable`, in worker order."""
    if not has_workers(variable):
        return array
    tf, strategy = importlib.import_module("tensorflow"), variable.value.distribute_strategy
    num_local = len(strategy.extended.worker_devices)
    # Only a worker's first replica contributes, and collectives carry few types.
    values = array.astype("float32" if array.dtype == "float32" else "float64")
    parts = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(
            values if replica.replica_id_in_sync_group % num_local == 0 else values[:0]
        )
    )
    return strategy.gather(parts, axis=0).numpy().astype(array.dtype)
