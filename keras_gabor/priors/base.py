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
from keras_gabor.priors.distributions.sources import Origin, is_source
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
    are its config.
    """

    @abc.abstractmethod
    def draw(self, shape: Shape, random: Random, xp: ModuleType) -> Tensor:
        """Draw from the density, with the array namespace `xp` (NumPy or `keras.ops`).

        `random` has `random`, `standard_normal`, `standard_t` and `laplace`, as a NumPy
        `Generator` does.
        """

    @abc.abstractmethod
    def energy(self, kernel: Tensor) -> Tensor:
        """Return `log_peak - log_prob` of a tensor, in `keras.ops`."""

    @abc.abstractmethod
    def log_peak(self, shape: Shape) -> float:
        """Return the highest log density of any kernel of this shape, or a bound above it.

        It is 0 for a TFP distribution that has no known mode. Only then can `energy` be negative.
        """

    def sample(self, shape: Shape, *, seed: Seed = None) -> np.ndarray:
        """Return a float32 array. A seed gives the same draw on every back end."""
        return np.asarray(self.draw(check_shape(shape), make_generator(seed), np), "float32")

    def log_prob(self, kernel: Tensor) -> Tensor:
        """Return the normalized log density of a whole kernel, as a differentiable scalar."""
        kernel = widen(kernel)
        return self.log_peak(tuple(kernel.shape)) - self.energy(kernel)

    def marginal(self, shape: Shape) -> Any:
        """Return the TFP distribution over the kernel alone. Its density is `log_prob`."""
        from keras_gabor.priors.marginal import Marginal

        return Marginal(self, check_shape(shape))

    def distribution(self, shape: Shape) -> Any:
        """Return a `tfd.JointDistribution` of the prior's latents, if any, and `"kernel"`."""
        shape = check_shape(shape)
        joint = self._joint(shape)
        joint.origin = Origin(self, "distribution", shape)
        return joint

    def _joint(self, shape: Shape) -> Any:
        from keras_gabor.tfp import tfd

        return tfd.JointDistributionNamed({"kernel": self.marginal(shape)})

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_per_shape"}

    def get_config(self) -> dict[str, Any]:
        return encode(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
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


def as_prior(value: Any, kind: type[Prior] = Prior) -> Any:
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
