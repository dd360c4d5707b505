"""Kernels as users hold them, and the one axis order that priors use."""

from typing import Any

import numpy as np

from keras_gabor.backend import Shape, Tensor, to_numpy
from keras_gabor.priors.base import Prior
from keras_gabor.seeds import Seed

LAYOUTS = ("conv", "depthwise", "transposed")


def prior_shape(shape: Shape, layout: str) -> Shape:
    """Return the `(*size, inputs, outputs)` shape of a kernel stored in `layout`."""
    if layout == "conv" or len(shape) < 2:
        return tuple(shape)
    *size, first, second = shape
    return (*size, 1, first * second) if layout == "depthwise" else (*size, second, first)


def relayout(xp: Any, kernel: Tensor, layout: str, shape: Shape) -> Tensor:
    """Move a kernel from the layer's axis order to the prior's, or back. It ends as `shape`."""
    if layout == "transposed" and len(shape) > 1:
        return xp.swapaxes(kernel, -1, -2)
    return xp.reshape(kernel, shape) if layout == "depthwise" else kernel


def sample_kernel(prior: Prior, shape: Shape, layout: str, seed: Seed) -> np.ndarray:
    """Draw a kernel of `shape`, in the layer's axis order."""
    kernel = relayout(np, prior.sample(prior_shape(shape, layout), seed=seed), layout, shape)
    return np.asarray(kernel, order="C")


def layout_of(layer: Any) -> str:
    names = " ".join(base.__name__ for base in type(layer).__mro__)
    if "DepthwiseConv" in names or "SeparableConv" in names:
        return "depthwise"
    return "transposed" if "ConvTranspose" in names else "conv"


def read_kernel(source: Any) -> np.ndarray:
    """Return the finite kernel of an array, a tensor or a layer, in the prior's axis order."""
    layout = "conv"
    if hasattr(source, "trainable_weights"):
        layout, layer = layout_of(source), getattr(source, "cell", source)
        source = getattr(layer, "depthwise_kernel", getattr(layer, "kernel", None))
        if source is None:
            raise ValueError(f"The layer {layer.name!r} has no kernel. Is it a built convolution?")
    kernel = to_numpy(source)
    if not np.isfinite(kernel).all():
        raise ValueError("The kernel holds NaN or infinity.")
    return relayout(np, kernel, layout, prior_shape(kernel.shape, layout))
