"""The axis orders in which layers hold kernels, and the one order that priors use."""

from types import ModuleType

import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.base import Prior
from keras_gabor.seeds import Seed

LAYOUTS = ("conv", "depthwise", "transposed")


def prior_shape(shape: Shape, layout: str) -> Shape:
    """Return the `(*size, inputs, outputs)` shape of a kernel stored in `layout`."""
    if layout == "conv" or len(shape) < 2:
        return tuple(shape)
    *size, first, second = shape
    return (*size, 1, first * second) if layout == "depthwise" else (*size, second, first)


def relayout(xp: ModuleType, kernel: Tensor, layout: str, shape: Shape) -> Tensor:
    """Move a kernel from the layer's axis order to the prior's, or back. It ends as `shape`."""
    if layout == "transposed" and len(shape) > 1:
        return xp.swapaxes(kernel, -1, -2)
    return xp.reshape(kernel, shape) if layout == "depthwise" else kernel


def sample_kernel(prior: Prior, shape: Shape, layout: str, seed: Seed) -> np.ndarray:
    """Draw a kernel of `shape`, in the layer's axis order."""
    kernel = relayout(np, prior.sample(prior_shape(shape, layout), seed=seed), layout, shape)
    return np.asarray(kernel, order="C")
