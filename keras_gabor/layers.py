"""Convolutions that train the parameters of their Gabor filters."""

from collections.abc import MutableMapping
from typing import Any, Self, override

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.checks import check_choice
from keras_gabor.priors.base import check_saveable, register, serialize_prior
from keras_gabor.priors.gabor import bank, coordinates
from keras_gabor.priors.gabor.colour import GaborColour
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.seeds import default_seed, make_generator

KERNEL_ARGUMENTS = ("kernel_initializer", "kernel_constraint", "lora_rank", "lora_alpha")
FORMAT_1_SCALE = 10.0  # In format 1, a weight is its free parameter over this.
# The rest of a filter bank's settings: equal norms, and any band may contrast the channels.
BANK_PRIOR = GaborPrior(falloff=0, colour=GaborColour(wavelength=0))


class _GaborConv(keras.layers.Layer):
    """All that the three Gabor layers do. Each mixes it into Keras's convolution of its rank.

    A free parameter is `origin + step_size * weight`, and only the weight trains. The step size
    evens out the parameters' effects. The weight starts at zero, so weight decay pulls a filter
    towards its start, and not all filters towards one shape.
    """

    _plain_class: type[keras.layers.Layer]

    def __init__(
        self,
        filters: int,
        kernel_size: int | Shape,
        *args: Any,
        prior: str | GaborPrior = "default",
        seed: int | None = None,
        saveable: bool = True,
        **kwargs: Any,
    ) -> None:
        if given := [name for name in KERNEL_ARGUMENTS if kwargs.get(name) is not None]:
            raise ValueError(
                f"{type(self).__name__} computes its kernel, so it takes no `{given[0]}`. Choose "
                "its start with `prior=`, or convert it with `to_conv()`."
            )
        weight_format = check_choice("weight_format", kwargs.pop("weight_format", 2), [1, 2])
        super().__init__(filters, kernel_size, *args, **kwargs)
        self._weight_format = weight_format
        self.prior = as_gabor_prior(prior)
        if saveable:
            check_saveable(self.prior)
        self.seed = None if seed is None else int(seed)
        self._seed = default_seed() if seed is None else self.seed

    @property
    def _sampler(self) -> Sampler:
        return self.prior.sampler(self._kernel_shape)

    def build(self, input_shape: Shape) -> None:
        axis = -1 if self.data_format == "channels_last" else 1
        channels = input_shape[axis]
        if not channels or channels % self.groups:
            raise ValueError(
                f"Expected a known number of channels that is a multiple of groups={self.groups}. "
                f"Received: input_shape={input_shape}"
            )
        self.compute_output_shape(input_shape)  # Refuses an input smaller than the kernel.
        self.input_spec = keras.InputSpec(min_ndim=self.rank + 2, axes={axis: channels})
        self._input_shape = tuple(input_shape)
        self._kernel_shape = (*self.kernel_size, channels // self.groups, self.filters)

        start = coordinates.to_free(self._sampler, self._start())
        if self._weight_format == 1:
            weights = {name: value / FORMAT_1_SCALE for name, value in start.items()}
        else:
            weights = {name: np.zeros_like(value) for name, value in start.items()}
        self._moves = self._add_weights("", weights, trainable=True)
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.filters,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        if self._weight_format == 2:
            step_sizes = coordinates.step_sizes(self._sampler, start)
            self._origins = self._add_weights("_origin", start, trainable=False)
            # Saved files hold this suffix.
            self._step_sizes = self._add_weights("_pace", step_sizes, trainable=False)

    def _start(self) -> dict[str, np.ndarray]:
        """The parameters of the prior's draw."""
        latents = self._sampler.latents(make_generator(self._seed))
        return {**latents, "amplitude": np.ones(self.filters)}

    def _add_weights(
        self, suffix: str, values: dict[str, np.ndarray], trainable: bool
    ) -> dict[str, keras.Variable]:
        def add(name: str, value: np.ndarray) -> keras.Variable:
            return self.add_weight(
                name=name + suffix,
                shape=value.shape,
                initializer=lambda shape, dtype: ops.convert_to_tensor(value, dtype),
                # Half precision is too coarse for the wavelength of a long filter.
                dtype=keras.backend.result_type(self.variable_dtype, "float32"),
                trainable=trainable,
                autocast=False,
            )

        return {name: add(name, values[name]) for name in sorted(values)}

    @property
    def latents(self) -> dict[str, Tensor]:
        """The present parameters, by name, with the filters on the last axis."""
        if not self.built:
            raise AttributeError("Build the layer before reading its kernel or its latents.")
        if self._weight_format == 1:
            free = {name: FORMAT_1_SCALE * weight for name, weight in self._moves.items()}
        else:
            free = {
                name: self._origins[name] + self._step_sizes[name] * weight
                for name, weight in self._moves.items()
            }
        return coordinates.from_free(ops, self._sampler, free)

    def _render(self) -> Tensor:
        latents = self.latents  # First, since it explains an unbuilt layer.
        return ops.reshape(coordinates.render(ops, self._sampler, latents), self._kernel_shape)

    @property
    def kernel(self) -> Tensor:
        """The rendered kernel."""
        return ops.cast(self._render(), self.compute_dtype)

    def call(self, inputs: Tensor) -> Tensor:
        if self.kernel_regularizer is not None and self.trainable:
            penalty = self.kernel_regularizer(widen(self.kernel))
            self.add_loss(ops.cast(penalty, keras.config.floatx()))
        return super().call(inputs)

    def to_conv(self) -> keras.layers.Layer:
        """Render the filters into an ordinary kernel.

        Returns:
            A plain, built Keras convolution with the same outputs.

        Raises:
            AttributeError: If the layer is not built.
        """
        kernel = self._render()
        layer = self._plain_class.from_config(super().get_config())
        layer.build(self._input_shape)
        layer.kernel.assign(ops.cast(kernel, layer.kernel.dtype))
        if self.use_bias:
            layer.bias.assign(self.bias)
        return layer

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        # A convolution would save the rendered kernel.
        keras.layers.Layer.save_own_variables(self, store)

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self.built and self._weight_format == 2 and self._is_format_1(store):
            self._load_format_1(store)
        else:
            keras.layers.Layer.load_own_variables(self, store)

    def _is_format_1(self, store: MutableMapping[str, np.ndarray]) -> bool:
        return len(store.keys()) == len(self._moves) + self.use_bias

    def _load_format_1(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Make the saved parameters the origins, as when `load_weights` reads an older file."""
        saved = [np.asarray(store[str(i)], "float64") for i in range(len(store.keys()))]
        free = {name: FORMAT_1_SCALE * saved[i] for i, name in enumerate(sorted(self._moves))}
        for name, value in free.items():
            self._origins[name].assign(value)
            self._moves[name].assign(np.zeros_like(value))
        for name, step_size in coordinates.step_sizes(self._sampler, free).items():
            self._step_sizes[name].assign(step_size)
        if self.bias is not None:
            self.bias.assign(saved[-1])

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            f"{type(self).__name__} has no free kernel to adapt. Convert it with `to_conv()`."
        )

    def get_config(self) -> dict[str, Any]:
        config = {k: v for k, v in super().get_config().items() if k not in KERNEL_ARGUMENTS}
        prior = serialize_prior(self.prior)
        return {**config, "prior": prior, "seed": self.seed, "weight_format": self._weight_format}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "prior" in config:  # Or else it is a plain convolution's config.
            config = {"weight_format": 1, **config}
        return super().from_config(config)


@register
class GaborConv1D(_GaborConv, keras.layers.Conv1D):
    """A `Conv1D` whose filters are band-pass Gabor functions, with trainable parameters.

    Each filter trains its wavelength, sigma and phase, a gain for each channel, and an amplitude.
    By default the filters start as a bank whose bands cover the whole spectrum, and widen with
    their frequency as on the mel scale. The members are those of `GaborConv2D`.

    Args:
        filters: As in `Conv1D`.
        kernel_size: As in `Conv1D`.
        prior: A `GaborPrior` or a preset's name, to start from its draw in place of the bank.
        filter_bank: Whether the bank sets the wavelengths and sigmas. By default it does so
            unless there is a `prior`.
        **kwargs: As in `GaborConv2D`.

    Raises:
        ValueError: As in `GaborConv2D`.

    Example:
        >>> layer = kg.GaborConv1D(32, 129, strides=8, padding="same")
        >>> tuple(layer(np.ones((1, 800, 1), "float32")).shape)
        (1, 100, 32)
    """

    _plain_class = keras.layers.Conv1D

    def __init__(
        self,
        filters: int,
        kernel_size: int | Shape,
        *args: Any,
        prior: str | GaborPrior | None = None,
        filter_bank: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(filters, kernel_size, *args, prior=prior or BANK_PRIOR, **kwargs)
        check_choice("filter_bank", filter_bank, [True, False, None])
        self.filter_bank = prior is None if filter_bank is None else filter_bank

    @override
    def _start(self) -> dict[str, np.ndarray]:
        latents = super()._start()
        del latents["orientation"], latents["aspect"]
        if self.filter_bank:
            # In the draw's shuffled order, so that each group of filters gets all sorts.
            ranks = np.argsort(np.argsort(latents["wavelength"]))
            wavelengths, sigmas = bank.filter_bank(self.kernel_size[0], self.filters)
            latents.update(wavelength=wavelengths[ranks], sigma=sigmas[ranks])
        return latents

    @override
    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filter_bank": self.filter_bank}


@register
class GaborConv2D(_GaborConv, keras.layers.Conv2D):
    """A `Conv2D` whose filters are Gabor functions, with trainable parameters.

    Each filter trains its orientation, sigma, wavelength, phase and aspect, a gain for each
    channel, and an amplitude. Sigma, wavelength and aspect go through a sigmoid, so they stay
    valid. The layer starts as `prior.sample(shape, seed=seed)` would, without the prior's noise.

    Args:
        filters: As in `Conv2D`.
        kernel_size: As in `Conv2D`.
        prior: `"default"`, `"paper"` or a `GaborPrior`.
        seed: An integer, or None.
        saveable: As in `PriorInitializer`.
        **kwargs: Those of `Conv2D`, except `kernel_initializer`, `kernel_constraint` and LoRA.
            A `kernel_regularizer` acts on the rendered kernel.

    Raises:
        ValueError: If given one of those three, or an invalid prior. In `build`, if the number of
            channels is unknown or is not a multiple of `groups`.

    Attributes:
        latents: The present parameters, by name, with the filters on the last axis.
        kernel: The rendered kernel.
        to_conv: A method that returns a plain, built convolution with the same outputs.

    Example:
        >>> layer = kg.GaborConv2D(8, 7, padding="same", activation="relu")
        >>> outputs = layer(np.ones((1, 16, 16, 3), "float32"))
        >>> sum(int(np.prod(weight.shape)) for weight in layer.trainable_weights)
        80
        >>> layer.to_conv().count_params()
        1184
    """

    _plain_class = keras.layers.Conv2D

    def to_conv2d(self) -> keras.layers.Conv2D:
        """Do as `to_conv` does.

        Returns:
            A plain, built `Conv2D` with the same outputs.
        """
        return self.to_conv()


@register
class GaborConv3D(_GaborConv, keras.layers.Conv3D):
    """A `Conv3D` whose filters are Gabor functions, with trainable parameters.

    The members are those of `GaborConv2D`. Each filter also trains its `tilt`, the angle by which
    its wave leaves the plane of the last two axes.

    Args:
        filters: As in `Conv3D`.
        kernel_size: As in `Conv3D`.
        prior: As in `GaborConv2D`.
        seed: As in `GaborConv2D`.
        saveable: As in `GaborConv2D`.
        **kwargs: As in `GaborConv2D`.

    Raises:
        ValueError: As in `GaborConv2D`.

    Example:
        >>> layer = kg.GaborConv3D(4, 5)
        >>> tuple(layer(np.ones((1, 8, 8, 8, 1), "float32")).shape)
        (1, 4, 4, 4, 4)
    """

    _plain_class = keras.layers.Conv3D
