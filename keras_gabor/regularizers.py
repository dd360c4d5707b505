"""A prior as a Keras regularizer: its negative log density."""

from typing import Any

import keras
from keras import ops

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.checks import check_choice, check_number
from keras_gabor.priors.base import Prior, as_prior, register, serialize_prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.kernels import LAYOUTS, prior_shape, relayout

DEFAULT_STRENGTH = 1e-5


@register
class PriorRegularizer(keras.regularizers.Regularizer):
    """The penalty `strength * (log_peak - log_prob(kernel))`, which is never negative.

    Args:
        prior: A `Prior`.
        strength: `1 / num_examples` is exact MAP, if the loss is a mean negative log likelihood.
        layout: As in `PriorInitializer`.

    Example:
        >>> penalty = kg.PriorRegularizer(kg.VarianceScalingPrior(), strength=0.5)
        >>> float(penalty(np.ones((2, 3))))
        1.5
    """

    def __init__(
        self, prior: Prior, strength: float = DEFAULT_STRENGTH, *, layout: str = "conv"
    ) -> None:
        self.prior = as_prior(prior)
        self.strength = check_number("strength", strength, 0)
        self.layout = check_choice("layout", layout, LAYOUTS)

    def __call__(self, x: Tensor) -> Tensor:
        kernel = widen(x)
        kernel = relayout(ops, kernel, self.layout, prior_shape(tuple(kernel.shape), self.layout))
        return ops.cast(self.strength * self.prior.energy(kernel), keras.config.floatx())

    def get_config(self) -> dict[str, Any]:
        prior = serialize_prior(self.prior)
        return {"prior": prior, "strength": self.strength, "layout": self.layout}


@register
class GaborRegularizer(PriorRegularizer):
    """Pulls each filter of a convolution towards the nearest Gabor.

    Args:
        prior: `"default"`, `"paper"` or a `GaborPrior`.
        strength: As in `PriorRegularizer`.
        layout: As in `PriorInitializer`.
        image_shape: As in `GaborInitializer`.

    Example:
        >>> layer = keras.layers.Conv2D(32, 7, kernel_regularizer=kg.GaborRegularizer())
    """

    def __init__(
        self,
        prior: str | GaborPrior = "default",
        strength: float = DEFAULT_STRENGTH,
        *,
        layout: str = "conv",
        image_shape: Shape | None = None,
    ) -> None:
        super().__init__(as_gabor_prior(prior, image_shape), strength, layout=layout)


@register
class FeatureSpecificRegularizer(PriorRegularizer):
    """Pulls a classifier's last layer towards the mean of a `FeatureSpecificPrior`.

    Example:
        >>> prior = kg.FeatureSpecificPrior.from_features(np.eye(4), [0, 0, 1, 1])
        >>> float(kg.FeatureSpecificRegularizer(prior)(prior.mean.copy()))
        0.0
    """

    def __init__(
        self,
        prior: FeatureSpecificPrior,
        strength: float = DEFAULT_STRENGTH,
        *,
        layout: str = "conv",
    ) -> None:
        super().__init__(as_prior(prior, FeatureSpecificPrior), strength, layout=layout)
