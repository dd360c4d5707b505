"""A head whose weights follow what its features say of the targets."""

import dataclasses
import math
from collections.abc import Callable
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from keras_gabor.backend import Shape, Tensor
from keras_gabor.checks import check_choice, check_number, invalid
from keras_gabor.priors.arrays import as_array
from keras_gabor.priors.base import per_shape, register
from keras_gabor.priors.configs import settle
from keras_gabor.priors.normal import NormalPrior
from keras_gabor.seeds import Seed, make_generator


@register
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureSpecificPrior(NormalPrior):
    """A Gaussian over a model's last layer, centred on what each feature says of each target.

    Build one with `from_features`. It holds statistics, never examples. A shape of rank 1 refers
    to the bias, which is drawn without noise and has a variance of 1 in the density.

    Args:
        mean: The kernel's mean, `(features, outputs)`.
        stddev: The standard deviation of each weight in the density.
        bias: The bias's mean, `(outputs,)`. Zero if None.
        noise: The standard deviation that `sample` uses, as a share of `stddev`.
        rescale: Whether `sample` gives the kernel a mean of 0 and a variance of `2 / features`.

    Raises:
        ValueError: If an array has the wrong shape or is not finite, or a number is out of range.

    Example:
        >>> features = np.array([[2.0, 0.0], [3.0, 1.0], [0.0, 2.0], [1.0, 3.0]])
        >>> prior = kg.FeatureSpecificPrior.from_features(features, [0, 0, 1, 1])
        >>> (features @ prior.mean + prior.bias).argmax(axis=1)
        array([0, 0, 1, 1])

    Source: Pearce, Foong and Brintrup (2020), section 3 and Algorithm 2.
    """

    mean: np.ndarray
    stddev: float
    bias: np.ndarray = None  # type: ignore[assignment]
    noise: float = 1.0
    rescale: bool = False

    def __post_init__(self) -> None:
        mean = as_array("mean", self.mean)
        if mean.ndim != 2:
            raise invalid("mean.shape", "(features, outputs)", mean.shape)
        bias = as_array("bias", np.zeros(mean.shape[1]) if self.bias is None else self.bias)
        if bias.shape != mean.shape[1:]:
            raise invalid("bias.shape", str(mean.shape[1:]), bias.shape)
        settle(
            self,
            mean=mean,
            bias=bias,
            stddev=check_number("stddev", self.stddev, 0, above=True),
            noise=check_number("noise", self.noise, 0),
            rescale=check_choice("rescale", self.rescale, [True, False]),
        )

    @classmethod
    def from_features(
        cls,
        features: ArrayLike,
        labels: ArrayLike,
        *,
        preset: str = "default",
        num_outputs: int | None = None,
        class_counts: ArrayLike | None = None,
        use_bias: bool = True,
        dropout: float = 0.0,
        loss: str | Callable[..., Tensor] | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> "FeatureSpecificPrior":
        """Fit the prior to the head's inputs.

        Args:
            features: `(examples, features)`, or the maps `(examples, *size, channels)` that the
                head sees flattened.
            labels: Class indices, one-hot or soft rows, rows of 0 and 1, or values to regress.
            preset: `"default"` is a calibrated ridge regression with its bias. `"paper"` is
                Algorithm 2, the centred class means of the first 20 examples of each class.
            num_outputs: The head's width, by default the number of classes. 1 is a binary head.
            class_counts: How common each class is in training, if not as in `labels`.
            use_bias: False for a head that has no bias.
            dropout: The share of the features that training will drop.
            loss: The Keras loss that training will use. Pass it to regress whole numbers, which
                are otherwise taken as classes.
            sample_weight: A weight for each example.

        Returns:
            The fitted prior.

        Raises:
            ValueError: If the features, labels and weights do not match, or the `"paper"` preset
                is given anything but one class for each example.
        """
        from keras_gabor.start.solvers.head_priors import prior_from_features

        options = (preset, num_outputs, class_counts, use_bias, dropout, loss, sample_weight)
        return prior_from_features(features, labels, *options)

    @override
    @per_shape
    def _moments(self, shape: Shape) -> tuple[np.ndarray, float]:
        if shape == self.bias.shape:
            return self.bias, 1.0
        if shape[-1] != self.mean.shape[1] or math.prod(shape) != self.mean.size:
            raise ValueError(
                f"This head prior was fitted for a kernel of shape {self.mean.shape} and a bias of "
                f"shape {self.bias.shape}. Received: shape={shape}. Fit it to this layer's "
                "inputs and classes. For LoRA, first set the layer's `kernel_regularizer` to None."
            )
        return self.mean.reshape(shape), self.stddev

    @override
    def sample(self, shape: Shape, *, seed: Seed = None) -> np.ndarray:
        mean, stddev = self._moments(shape)
        if mean.ndim == 1:
            return mean.copy()
        noise = make_generator(seed).standard_normal(shape, "float32")
        kernel = mean + self.noise * stddev * noise
        if self.rescale and kernel.size > 1:
            kernel = (kernel - kernel.mean()) * (math.sqrt(2 / len(self.mean)) / kernel.std())
        return kernel

    @property
    def _key(self) -> tuple[object, ...]:
        arrays = (self.mean.shape, self.mean.tobytes(), self.bias.tobytes())
        return (*arrays, self.stddev, self.noise, self.rescale)

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureSpecificPrior) and self._key == other._key

    @override
    def __hash__(self) -> int:
        return hash(self._key)

    @override
    def __repr__(self) -> str:
        return f"FeatureSpecificPrior(shape={self.mean.shape}, stddev={self.stddev:.3g})"
