"""A convolution that trains the parameters of its Gabor filters."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.priors.base import register, serialize_prior
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.gabor.ranges import LIMITS
from keras_gabor.seeds import default_seed, make_generator

KERNEL_ARGUMENTS = ("kernel_initializer", "kernel_constraint", "lora_rank", "lora_alpha")
# Adam moves every weight at one rate, and an angle must move further than a kernel's weight does.
PACE = 10.0


@register
class GaborConv2D(keras.layers.Conv2D):
    """A `Conv2D` whose filters are Gabor functions, with trainable parameters.

    Each filter trains its orientation, sigma, wavelength, phase and aspect, a gain for each
    channel, and an amplitude. Sigma, wavelength and aspect go through a sigmoid, so they stay
    valid. The layer starts as `prior.sample(shape, seed=seed)` would, without the prior's noise.

    Args:
        filters: As in `Conv2D`.
        kernel_size: As in `Conv2D`.
        prior: `"default"`, `"paper"` or a `GaborPrior`.
        seed: An integer, or None.
        **kwargs: Those of `Conv2D`, but for `kernel_initializer`, `kernel_constraint` and LoRA.
            A `kernel_regularizer` acts on the rendered kernel.

    Example:
        >>> layer = kg.GaborConv2D(8, 7, padding="same", activation="relu")
        >>> outputs = layer(np.ones((1, 16, 16, 3), "float32"))
        >>> layer.count_params(), layer.to_conv2d().count_params()
        (80, 1184)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | Shape,
        *args: Any,
        prior: str | GaborPrior = "default",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if given := [name for name in KERNEL_ARGUMENTS if kwargs.get(name) is not None]:
            raise ValueError(
                f"GaborConv2D computes its kernel, so it takes no `{given[0]}`. Choose its start "
                "with `prior=`, or convert it with `to_conv2d()`."
            )
        super().__init__(filters, kernel_size, *args, **kwargs)
        self.prior = as_gabor_prior(prior)
        self.seed = None if seed is None else int(seed)
        self._seed = default_seed() if seed is None else self.seed

    def build(self, input_shape: Shape) -> None:
        axis = -1 if self.data_format == "channels_last" else 1
        channels = input_shape[axis]
        if not channels or channels % self.groups:
            raise ValueError(
                f"Expected a known number of channels that is a multiple of groups={self.groups}. "
                f"Received: input_shape={input_shape}"
            )
        self.compute_output_shape(input_shape)  # Refuses an image smaller than the kernel.
        self.input_spec = keras.InputSpec(min_ndim=4, axes={axis: channels})
        self._input_shape = tuple(input_shape)
        self._kernel_shape = (*self.kernel_size, channels // self.groups, self.filters)
        latents = self.prior.sampler(self._kernel_shape).latents(make_generator(self._seed))
        latents["amplitude"] = np.ones(self.filters)
        self._raw = {}
        for name in sorted(latents):
            value = latents[name].astype("float64")
            if name in LIMITS:
                low, high = self._limits(name)
                share = np.clip((np.log(value + 1e-9) - low) / (high - low), 1e-4, 1 - 1e-4)
                value = np.log(share / (1 - share))
            self._raw[name] = self.add_weight(
                name=name,
                shape=value.shape,
                initializer=lambda shape, dtype, v=value: ops.cast(ops.array(v / PACE), dtype),
                autocast=False,
            )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.filters,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _limits(self, name: str) -> tuple[float, float]:
        low, high = LIMITS[name]
        return math.log(low), math.log(high * (1 if name == "aspect" else max(self.kernel_size)))

    @property
    def latents(self) -> dict[str, Tensor]:
        """The present parameters, by name, with the filters on the last axis."""
        if not self.built:
            raise AttributeError("Build the layer before reading its kernel or its latents.")
        latents = {name: PACE * widen(weight) for name, weight in self._raw.items()}
        for name in LIMITS:
            low, high = self._limits(name)
            latents[name] = ops.exp(low + (high - low) * ops.sigmoid(latents[name]))
        return latents

    @property
    def kernel(self) -> Tensor:
        """The rendered kernel."""
        latents = self.latents
        filters = self.prior.sampler(self._kernel_shape).render(ops, latents) * latents["amplitude"]
        return ops.cast(ops.reshape(filters, self._kernel_shape), self.compute_dtype)

    def call(self, inputs: Tensor) -> Tensor:
        if self.kernel_regularizer is not None and self.trainable:
            self.add_loss(
                ops.cast(self.kernel_regularizer(widen(self.kernel)), keras.config.floatx())
            )
        return super().call(inputs)

    def to_conv2d(self) -> keras.layers.Conv2D:
        """Return a plain, built `Conv2D` with the same outputs."""
        kernel = self.kernel
        layer = keras.layers.Conv2D.from_config(super().get_config())
        layer.build(self._input_shape)
        layer.kernel.assign(kernel)
        if self.use_bias:
            layer.bias.assign(self.bias)
        return layer

    # Conv2D would save the rendered kernel.
    save_own_variables = keras.layers.Layer.save_own_variables
    load_own_variables = keras.layers.Layer.load_own_variables

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("GaborConv2D has no free kernel to adapt. Convert it with `to_conv2d()`.")

    def get_config(self) -> dict[str, Any]:
        config = {k: v for k, v in super().get_config().items() if k not in KERNEL_ARGUMENTS}
        return {**config, "prior": serialize_prior(self.prior), "seed": self.seed}
