"""A prior as a Keras regularizer: its negative log density."""

from collections.abc import Sequence
from typing import Any, override

import keras
from keras import ops

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.checks import check_choice, check_count, check_number, invalid
from keras_gabor.internals import is_layers_weight
from keras_gabor.priors.base import as_prior, check_saveable, register, serialize_prior
from keras_gabor.priors.distributions.prior import PriorLike, to_prior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.prior import GaborPrior, as_gabor_prior
from keras_gabor.priors.kernels import LAYOUTS, prior_shape, relayout

DEFAULT_STRENGTH = 1e-5  # Exact MAP for 100,000 examples.
# A random filter's misfit is near 1, so this is a little above a classifier's first loss. At 1,
# half of the gain from a random start is lost.
DEFAULT_SHAPE_STRENGTH = 6.0
# Denoisers and other networks with a tiny loss have filters of up to 25 taps, or 9 pixels a side,
# which the full pull would freeze. Larger ones gain from the penalty only at its full pull.
DEFAULT_GENTLE_PIXELS = (25, 9**2, 9**3)
# Saved models rely on these two, which keep a denoiser's error within a sixth of its own.
GENTLE_SHARE, FREE_MISFIT = 1 / 6, 0.3


@register
class PriorRegularizer(keras.regularizers.Regularizer):
    """The penalty `strength * (log_peak - log_prob(kernel))`.

    It is never negative, except for a TFP distribution with no known mode, whose `log_peak` is 0.

    Args:
        prior: As in `PriorInitializer`. A joint distribution's latents are integrated out.
        strength: `1 / num_examples` is exact MAP, if the loss is a mean negative log likelihood.
        layout: As in `PriorInitializer`.
        saveable: Whether to refuse a prior that cannot be saved. `model.save` would only find
            that out after it has emptied its target file.
        in_loss: Whether the penalty counts in `loss` and `val_loss`. If not, it adds 0 to them and
            keeps its gradient, so training is the same and early stopping sees the data's loss.
            Called on an array, it still returns its value.

    Raises:
        ValueError: If an argument is invalid, or `saveable` is true and the prior cannot be saved.
            When called, if the prior does not describe the kernel's shape.

    Example:
        >>> penalty = kg.PriorRegularizer(kg.VarianceScalingPrior(), strength=0.5)
        >>> float(penalty(np.ones((2, 3))))
        1.5
    """

    def __init__(
        self,
        prior: PriorLike,
        strength: float = DEFAULT_STRENGTH,
        *,
        layout: str = "conv",
        saveable: bool = True,
        in_loss: bool = True,
    ) -> None:
        self.prior = to_prior(prior)
        self.in_loss = check_choice("in_loss", in_loss, [True, False])
        if saveable:
            check_saveable(self.prior)
        self.strength = check_number("strength", strength, 0)
        self.layout = check_choice("layout", layout, LAYOUTS)

    def __call__(self, x: Tensor) -> Tensor:
        kernel = widen(x)
        kernel = relayout(ops, kernel, self.layout, prior_shape(tuple(kernel.shape), self.layout))
        penalty = self._penalty(kernel)
        if not self.in_loss and is_layers_weight(x):
            penalty = penalty - ops.stop_gradient(penalty)
        return ops.cast(penalty, keras.config.floatx())

    def _penalty(self, kernel: Tensor) -> Tensor:
        return self.strength * self.prior.energy(kernel)

    def get_config(self) -> dict[str, Any]:
        prior = serialize_prior(self.prior)
        settings = {name: getattr(self, name) for name in ("strength", "layout", "in_loss")}
        return {"prior": prior, **settings}


@register
class GaborRegularizer(PriorRegularizer):
    """Pulls each filter of a convolution towards the nearest Gabor.

    The penalty is `shape_strength * prior.misfit(kernel)`, which ignores the filters' sizes and
    so works under batch norm too. Given a `strength`, it is that of `PriorRegularizer` instead:
    the whole density, of shape and size. Given both, it is their sum. Given neither, it is gentle
    on small filters and is left out of the reported loss.

    Args:
        prior: A preset's name or a `GaborPrior`.
        strength: `1 / num_examples` is exact MAP, if the loss is a mean negative log likelihood.
        shape_strength: 6 by default, which suits a loss that starts near 1, as cross-entropy does.
        layout: As in `PriorInitializer`.
        image_shape: As in `GaborInitializer`.
        saveable: As in `PriorRegularizer`.
        in_loss: As in `PriorRegularizer`. By default it is true only if you pass a strength.
        gentle_pixels: Filters of at most this many pixels get a weak pull, which stops at a misfit
            of 0.3 and so suits a small loss. One number, or one each for 1D, 2D and 3D filters. By
            default it is `(25, 81, 729)`, or 0 if you pass a strength.

    Raises:
        ValueError: As in `PriorRegularizer`.

    Example:
        >>> layer = keras.layers.Conv1D(32, 80, kernel_regularizer=kg.GaborRegularizer())
    """

    prior: GaborPrior

    def __init__(
        self,
        prior: str | GaborPrior = "default",
        strength: float | None = None,
        *,
        shape_strength: float | None = None,
        layout: str = "conv",
        image_shape: Shape | None = None,
        saveable: bool = True,
        in_loss: bool | None = None,
        gentle_pixels: int | Sequence[int] | None = None,
    ) -> None:
        is_default = strength is None and shape_strength is None
        in_loss = not is_default if in_loss is None else in_loss
        if gentle_pixels is None:
            gentle_pixels = DEFAULT_GENTLE_PIXELS if is_default else 0
        if shape_strength is None:
            shape_strength = DEFAULT_SHAPE_STRENGTH if strength is None else 0.0
        prior = as_gabor_prior(prior, image_shape)
        strength = 0.0 if strength is None else strength
        super().__init__(prior, strength, layout=layout, saveable=saveable, in_loss=in_loss)
        limits = gentle_pixels if isinstance(gentle_pixels, Sequence) else [gentle_pixels] * 3
        if len(limits) != 3:
            raise invalid("gentle_pixels", "one number or three", gentle_pixels)
        self.gentle_pixels = [check_count("gentle_pixels", limit, low=0) for limit in limits]
        self.shape_strength = check_number("shape_strength", shape_strength, 0)

    @override
    def _penalty(self, kernel: Tensor) -> Tensor:
        if not self.shape_strength:
            return super()._penalty(kernel)
        misfit = self.prior.misfit(kernel)
        sampler = self.prior.sampler(tuple(kernel.shape))
        if sampler.num_pixels <= self.gentle_pixels[len(sampler.size) - 1]:
            # Squared, so that a loss of any size meets a pull that starts from nothing.
            misfit = GENTLE_SHARE * ops.square(ops.relu(misfit - FREE_MISFIT))
        penalty = self.shape_strength * misfit
        return penalty + super()._penalty(kernel) if self.strength else penalty

    @override
    def get_config(self) -> dict[str, Any]:
        shape = {"shape_strength": self.shape_strength, "gentle_pixels": self.gentle_pixels}
        return {**super().get_config(), **shape}


@register
class FeatureSpecificRegularizer(PriorRegularizer):
    """Pulls a classifier's last layer towards the mean of a `FeatureSpecificPrior`.

    Args:
        prior: The head's prior, such as a `FeatureSpecificInitializer`'s `prior`.
        strength: As in `PriorRegularizer`.
        layout: As in `PriorInitializer`.
        in_loss: As in `PriorRegularizer`.

    Raises:
        ValueError: If `prior` is of another class, or as in `PriorRegularizer`.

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
        in_loss: bool = True,
    ) -> None:
        prior = as_prior(prior, FeatureSpecificPrior)
        super().__init__(prior, strength, layout=layout, in_loss=in_loss)
