"""A prior as a Keras initializer: one draw."""

from typing import Any, Self

import keras
import numpy as np

from keras_gabor.backend import Shape, Tensor
from keras_gabor.checks import check_choice, check_shape, invalid
from keras_gabor.inputs.batches import Data
from keras_gabor.priors.base import as_prior, check_saveable, register, serialize_prior
from keras_gabor.priors.distributions.prior import PriorLike, to_prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.kernels import LAYOUTS, sample_kernel
from keras_gabor.seeds import default_seed
from keras_gabor.start.backbone import fit_to_backbone


@register
class PriorInitializer(keras.initializers.Initializer):
    """Draws a layer's weights from any prior.

    Args:
        prior: A `Prior`, any TFP distribution, or a function from the kernel's shape to one. Of a
            joint distribution, the node `"kernel"` is drawn, or else the last one.
        seed: As for Keras's initializers. With an integer or None, one instance repeats its draw.
            A `keras.random.SeedGenerator` advances.
        layout: `"depthwise"` for a depthwise kernel and `"transposed"` for a transposed
            convolution's, since Keras does not tell an initializer what it is for.
        saveable: Whether to refuse a prior that cannot be saved, such as a subclass of TFP's. Keras
            empties a file before it finds that out. Pass False if you will save only weights.

    Raises:
        ValueError: If an argument is invalid, or `saveable` is true and the prior cannot be saved.
            When called, if the prior does not describe the shape, or the type is not a float.

    Example:
        >>> initializer = kg.PriorInitializer(kg.CorrelatedPrior(), layout="depthwise")
        >>> layer = keras.layers.DepthwiseConv2D(3, depthwise_initializer=initializer)
    """

    def __init__(
        self,
        prior: PriorLike,
        seed: int | keras.random.SeedGenerator | None = None,
        *,
        layout: str = "conv",
        saveable: bool = True,
    ) -> None:
        if isinstance(seed, dict) and seed.get("class_name") == "SeedGenerator":
            seed = keras.random.SeedGenerator.from_config(seed["config"])
        if isinstance(seed, np.integer):
            seed = int(seed)
        if not isinstance(seed, int | keras.random.SeedGenerator | None):
            raise invalid("seed", "an integer, a `keras.random.SeedGenerator` or None", seed)
        self.prior = to_prior(prior)
        self.layout = check_choice("layout", layout, LAYOUTS)
        self._given_seed = seed
        self.seed = default_seed() if seed is None else seed
        if saveable:
            check_saveable(self.prior)

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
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
        saveable: As in `PriorInitializer`.

    Raises:
        ValueError: As in `PriorInitializer`.

    Example:
        >>> layer = keras.layers.Conv2D(32, 5, kernel_initializer=kg.GaborInitializer())
    """

    def __init__(
        self,
        prior: str | GaborPrior = "default",
        seed: int | keras.random.SeedGenerator | None = None,
        *,
        layout: str = "conv",
        image_shape: Shape | None = None,
        saveable: bool = True,
    ) -> None:
        super().__init__(as_gabor_prior(prior, image_shape), seed, layout=layout, saveable=saveable)


@register
class FeatureSpecificInitializer(PriorInitializer):
    """Starts a model's last layer from a `FeatureSpecificPrior`: its kernel, and its bias.

    The fit holds only for the weights that the layers below had then. `clone_model` draws those
    anew and keeps this fit, so call `initialize` on a clone, or give it the model's weights.

    Args:
        prior: The fit. `from_data` makes one.
        seed: As in `PriorInitializer`.
        layout: As in `PriorInitializer`.

    Raises:
        ValueError: If the prior is of another kind.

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
        backbone: keras.Model,
        x: Any,
        y: Any = None,
        *,
        preset: str = "default",
        num_outputs: int | None = None,
        seed: Any = None,
        loss: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        validation_split: float = 0.0,
    ) -> Self:
        """Fit the prior to what `backbone` outputs in training. The backbone is left as it is.

        Args:
            backbone: The model below the head. If it outputs a map or a sequence, the head
                is a Dense layer or a 1×1 convolution with a target for each position.
            x: Inputs, or a data set that yields inputs and targets.
            y: The targets, if `x` is an array.
            preset: `"default"` or `"paper"`, as in `FeatureSpecificPrior.from_features`.
            num_outputs: The head's width. By default the targets give it. 1 is a binary head.
            seed: For the draw.
            loss: The Keras loss that training will use. Pass it to regress whole numbers, which
                are otherwise taken as classes.
            sample_weight: As in `fit`.
            class_weight: As in `fit`.
            validation_split: As in `fit`: this share of the rows, at the end, is left out. Pass the
                same to both, or the validation score will count labels that the head has seen.

        Returns:
            The initializer. The fit is its `prior`.

        Raises:
            ValueError: If the backbone has several outputs, or the targets do not fit its output.
        """
        data, _ = Data(backbone, x, y, sample_weight, class_weight).split(validation_split)
        return cls(fit_to_backbone(data, preset, num_outputs, loss), seed)
