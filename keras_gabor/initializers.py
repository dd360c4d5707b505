"""A prior as a Keras initializer: one draw."""

from typing import Any

import keras
import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.checks import check_choice, check_shape, invalid
from keras_gabor.priors.base import Prior, as_prior, register, serialize_prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.kernels import LAYOUTS, sample_kernel
from keras_gabor.seeds import default_seed


@register
class PriorInitializer(keras.initializers.Initializer):
    """Draws a layer's weights from any prior.

    Args:
        prior: A `Prior`.
        seed: As for Keras's initializers. With an integer or None, one instance repeats its draw.
            A `keras.random.SeedGenerator` advances.
        layout: `"depthwise"` for a depthwise kernel and `"transposed"` for a transposed
            convolution's, since Keras does not tell an initializer what it is for.

    Example:
        >>> initializer = kg.PriorInitializer(kg.CorrelatedPrior(), layout="depthwise")
        >>> layer = keras.layers.DepthwiseConv2D(3, depthwise_initializer=initializer)
    """

    def __init__(self, prior: Prior, seed: Any = None, *, layout: str = "conv") -> None:
        if isinstance(seed, dict) and seed.get("class_name") == "SeedGenerator":
            seed = keras.random.SeedGenerator.from_config(seed["config"])
        if isinstance(seed, np.integer):
            seed = int(seed)
        if not isinstance(seed, int | keras.random.SeedGenerator | None):
            raise invalid("seed", "an integer, a `keras.random.SeedGenerator` or None", seed)
        self.prior = as_prior(prior)
        self.layout = check_choice("layout", layout, LAYOUTS)
        self._given_seed = seed
        self.seed = default_seed() if seed is None else seed

    def __call__(self, shape: Shape, dtype: Any = None) -> Tensor:
        dtype = keras.backend.standardize_dtype(dtype)
        if "float" not in dtype:
            raise invalid("dtype", "a floating-point type", dtype)
        kernel = sample_kernel(self.prior, check_shape(shape), self.layout, self.seed)
        tensor = keras.ops.convert_to_tensor(kernel)
        return tensor if dtype == "float32" else keras.ops.cast(tensor, dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            "prior": serialize_prior(self.prior),
            "seed": keras.saving.serialize_keras_object(self._given_seed),
            "layout": self.layout,
        }


@register
class GaborInitializer(PriorInitializer):
    """Starts a convolution from random Gabor filters, at the variance of `he_normal`.

    Args:
        prior: `"default"`, `"paper"` or a `GaborPrior`.
        seed: As in `PriorInitializer`.
        layout: As in `PriorInitializer`.
        image_shape: For a Dense layer on flattened images, their `(height, width, channels)`.

    Example:
        >>> layer = keras.layers.Conv2D(32, 5, kernel_initializer=kg.GaborInitializer())
    """

    def __init__(
        self,
        prior: str | GaborPrior = "default",
        seed: Any = None,
        *,
        layout: str = "conv",
        image_shape: Shape | None = None,
    ) -> None:
        super().__init__(as_gabor_prior(prior, image_shape), seed, layout=layout)


@register
class FeatureSpecificInitializer(PriorInitializer):
    """Starts a classifier's last layer from a `FeatureSpecificPrior`: its kernel, and its bias.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> backbone = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten()])
        >>> head = kg.FeatureSpecificInitializer.from_data(backbone, x[:200], y[:200])
        >>> layer = keras.layers.Dense(10, kernel_initializer=head, bias_initializer=head)
    """

    def __init__(
        self, prior: FeatureSpecificPrior, seed: Any = None, *, layout: str = "conv"
    ) -> None:
        super().__init__(as_prior(prior, FeatureSpecificPrior), seed, layout=layout)

    @classmethod
    def from_data(
        cls,
        backbone: Any,
        x: Any,
        y: Any = None,
        *,
        preset: str = "default",
        num_outputs: int | None = None,
        seed: Any = None,
    ) -> "FeatureSpecificInitializer":
        """Fit the prior to what `backbone` outputs in training. The backbone is left as it is.

        Args:
            backbone: The built model below the head.
            x: Images, or a data set that yields images and labels.
            y: The labels, if `x` is an array.
            preset: `"default"` or `"paper"`, as in `FeatureSpecificPrior.from_features`.
            num_outputs: The head's width, by default the number of classes. 1 is a binary head.
            seed: For the draw.
        """
        from keras_gabor.model.head import fit_to_backbone

        return cls(fit_to_backbone(backbone, x, y, preset, num_outputs), seed)
