"""What the priors need of a device: constants that stay on it, and products that it does not round.

`xp` is an array namespace, either NumPy or `keras.ops`, so that one formula serves both.
"""

import sys
import weakref
from collections.abc import Hashable
from types import ModuleType

import keras
import numpy as np

from keras_gabor.backend import Tensor, dtype_of

# By an array's `id`, and then by type and device. An entry is dropped with its array.
_uploaded: dict[int, dict[Hashable, Tensor]] = {}


def constant(xp: ModuleType, array: np.ndarray, like: Tensor) -> Tensor:
    """Return `array` in the namespace `xp`, with the type of `like`.

    PyTorch runs op by op, so there the tensor is kept for as long as `array` lives: pass the same
    array each time, and never change it. A trace holds its own constants, and cannot use another's.
    """
    dtype = dtype_of(like)
    if xp is np or keras.backend.backend() != "torch":
        return xp.array(array, dtype)
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or not torch.is_tensor(like):
        return xp.array(array, dtype)
    if id(array) not in _uploaded:
        _uploaded[id(array)] = {}
        weakref.finalize(array, _uploaded.pop, id(array), None)
    tensors = _uploaded[id(array)]
    tensor = tensors.get((dtype, like.device))
    if tensor is None:
        with torch.inference_mode(False):  # A tensor made in that mode could never join training.
            tensor = xp.array(array, dtype)
        tensors[dtype, tensor.device] = tensor
    return tensor


def _uses_tf32(tensor: Tensor) -> bool:
    """Whether TensorFlow or PyTorch may round the factors of a matrix product to ten bits."""
    name = keras.backend.backend()
    module = sys.modules[name]
    if name == "torch":
        if module.compiler.is_compiling():  # The compiler cannot read the setting.
            return tensor.is_cuda
        is_allowed = getattr(module.backends.cuda.matmul, "fp32_precision", None) == "tf32"
        return is_allowed and not getattr(tensor, "is_mps", False)  # Apple's GPUs lack float64.
    has_gpu = bool(module.config.get_visible_devices("GPU"))
    return has_gpu and module.config.experimental.tensor_float_32_execution_enabled()


def precise_matmul(xp: ModuleType, left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices with all of their bits, in the gradient too.

    A Gabor density is a small difference between large powers. Under a GPU's TF32, that of a narrow
    prior would be off by a fifth, and its gradient by more.
    """
    if xp is np:
        return np.matmul(left, right)
    if keras.backend.backend() == "jax":
        with sys.modules["jax"].default_matmul_precision("highest"):
            return xp.matmul(left, right)
    if not _uses_tf32(left):
        return xp.matmul(left, right)
    # These two can turn TF32 off only for the whole program, but never apply it to float64.
    product = xp.cast(left, "float64") @ xp.cast(right, "float64")
    return xp.cast(product, dtype_of(left))
