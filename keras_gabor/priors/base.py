"""What every prior is."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, override

import keras
import numpy as np

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.checks import check_shape, invalid
from keras_gabor.priors.configs import encode
from keras_gabor.priors.distributions.sources import Distribution, Origin, is_source
from keras_gabor.seeds import Seed, make_generator

if TYPE_CHECKING:
    from keras_gabor.priors.marginal import TensorRandom

type Random = np.random.Generator | TensorRandom

register = keras.saving.register_keras_serializable(package="keras_gabor")


def per_shape[Owner, Result](
    method: Callable[[Owner, Shape], Result],
) -> Callable[[Owner, Shape], Result]:
    """Make a prior's method check its shape, and keep its result for as long as the prior lives."""

    @functools.wraps(method)
    def cached(self: Owner, shape: Shape) -> Result:
        shape = check_shape(shape)
        results = vars(self).setdefault("_per_shape", {})
        key = (method.__name__, shape)
        if key not in results:
            results[key] = method(self, shape)
        return results[key]

    return cached


@dataclasses.dataclass(frozen=True, eq=False)
class Prior(abc.ABC):
    """An immutable distribution over one layer's weights, shaped `(*size, inputs, outputs)`.

    A subclass is a frozen dataclass that defines `draw`, `energy` and `log_peak`. Its fields
    are its config. Each method raises a `ValueError` for a shape that the prior does not describe.

    Example:
        >>> prior: kg.Prior = kg.VarianceScalingPrior().replace(scale=1.0)
        >>> round(float(prior.log_prob(np.zeros((1, 1)))), 3)
        -0.919
    """

    @abc.abstractmethod
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        """Draw from the density.

        Args:
            shape: The kernel's shape.
            random: Has NumPy's `random`, `standard_normal`, `standard_t` and `laplace` methods.
            xp: The array namespace to compute with: NumPy or `keras.ops`.

        Returns:
            A kernel, as an array of `xp`.
        """

    @abc.abstractmethod
    def energy(self, kernel: Tensor) -> Tensor:
        """Compute the penalty of a kernel, in `keras.ops`.

        Args:
            kernel: A tensor of 32 bits or more.

        Returns:
            The scalar `log_peak - log_prob`.
        """

    @abc.abstractmethod
    def log_peak(self, shape: Shape) -> float:
        """Find the highest log density of any kernel.

        Args:
            shape: The kernel's shape.

        Returns:
            That density, or a bound above it. It is 0 for a TFP distribution that has no known
            mode, and only then can `energy` be negative.
        """

    def sample(self, shape: Shape, *, seed: Seed = None) -> np.ndarray:
        """Draw a kernel to start training from.

        Args:
            shape: The kernel's shape.
            seed: An integer, a Keras or NumPy generator, or None. It acts alike on every back end.

        Returns:
            A float32 array.

        Raises:
            ValueError: If the shape or the seed is invalid.
        """
        return np.asarray(self.draw(check_shape(shape), make_generator(seed), np), "float32")

    def log_prob(self, kernel: Tensor) -> Tensor:
        """Compute the normalized log density.

        Args:
            kernel: An array or a tensor.

        Returns:
            A differentiable scalar, for the whole kernel.
        """
        kernel = widen(kernel)
        return self.log_peak(tuple(kernel.shape)) - self.energy(kernel)

    def marginal(self, shape: Shape) -> Distribution:
        """Make the TFP distribution over the kernel alone.

        Args:
            shape: The kernel's shape.

        Returns:
            A `tfd.Distribution` whose density is `log_prob`.

        Raises:
            RuntimeError: If the back end is not TensorFlow.
        """
        from keras_gabor.priors.marginal import Marginal

        return Marginal(self, check_shape(shape))

    def distribution(self, shape: Shape) -> Distribution:
        """Make the TFP distribution over the kernel and the prior's latents, if it has any.

        Args:
            shape: The kernel's shape.

        Returns:
            A `tfd.JointDistribution` whose node `"kernel"` is the weights.

        Raises:
            RuntimeError: If the back end is not TensorFlow.
        """
        shape = check_shape(shape)
        joint = self._joint(shape)
        joint.origin = Origin(self, "distribution", shape)
        return joint

    def _joint(self, shape: Shape) -> Distribution:
        from keras_gabor.tfp import tfd

        return tfd.JointDistributionNamed({"kernel": self.marginal(shape)})

    def replace(self, **changes: Any) -> Self:
        """Change some settings.

        Args:
            **changes: New values, by the names of the constructor's arguments.

        Returns:
            A new prior.
        """
        return dataclasses.replace(self, **changes)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_per_shape"}

    def get_config(self) -> dict[str, Any]:
        """Describe the prior for saving.

        Returns:
            Its settings, as JSON types.

        Raises:
            ValueError: If it holds a TFP distribution or a function that cannot be saved.
        """
        return encode(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuild a saved prior.

        Args:
            config: What `get_config` returned.

        Returns:
            An equal prior.

        Raises:
            ValueError: If the config is damaged, or is from a later version.
        """
        try:
            return cls(**config)
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"The config of a {cls.__name__} is damaged, or is from a later version of "
                f"keras_gabor: {error}"
            ) from error


def serialize_prior(prior: Prior) -> dict[str, Any]:
    return {"name": keras.saving.get_registered_name(type(prior)), "settings": prior.get_config()}


def check_saveable(prior: Prior) -> None:
    """Refuse a prior that holds a TFP distribution which cannot be saved."""
    try:
        for field in dataclasses.fields(prior):
            if is_source(value := getattr(prior, field.name)):
                encode(value)
    except ValueError as error:
        remedy = "Or pass `saveable=False`, if you will save only the model's weights."
        raise ValueError(f"{error} {remedy}") from error


def as_prior(value: object, kind: type[Prior] = Prior) -> Any:
    """Return a prior of the class `kind`, given one or what `serialize_prior` wrote."""
    if isinstance(value, dict):
        # Only a registered prior can be named, so a file cannot import or call anything else.
        cls = keras.saving.get_registered_object(str(value.get("name")))
        if not (isinstance(cls, type) and issubclass(cls, Prior)):
            raise invalid("prior", "the name of a registered prior", value.get("name"))
        value = cls.from_config(value.get("settings"))  # type: ignore[arg-type]
    if not isinstance(value, kind):
        others = ", a TFP distribution or a function of a shape" if kind is Prior else ""
        raise invalid("prior", f"a {kind.__name__}{others}", value)
    return value
