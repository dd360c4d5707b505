"""What a user may give in place of a prior: a TFP distribution, or a function that makes one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, override

import keras

from keras_gabor.backend import Shape

if TYPE_CHECKING:
    import tensorflow_probability as tfp

    from keras_gabor.priors.base import Prior

type Distribution = tfp.distributions.Distribution
type Bijector = tfp.bijectors.Bijector


def inherits_from_tfp(value: object, name: str) -> bool:
    # By name, so that the question does not load TFP.
    return any(
        base.__name__ == name and base.__module__.startswith("tensorflow_probability")
        for base in type(value).__mro__
    )


def is_tfp_distribution(value: object) -> bool:
    return inherits_from_tfp(value, "Distribution")


def is_function(value: object) -> bool:
    """Not any callable: a Keras initializer or regularizer is one too."""
    return inspect.isroutine(value) or isinstance(value, functools.partial)


class ShapeFunction:
    """A function from a kernel's shape to a TFP distribution.

    Attributes:
        name: Its registered name, if it has one. That is read once, since the registry may change
            before a save: a notebook defines the function again, or `load_model` ends its scope.
    """

    def __init__(self, function: Callable[[Shape], Distribution], name: str | None = None) -> None:
        self.function, self.name = function, name
        if name is None and inspect.isfunction(function):
            registered = keras.saving.get_registered_name(function)
            self.name = None if registered == function.__name__ else registered

    def __call__(self, shape: Shape) -> Distribution:
        distribution = self.function(shape)
        if not is_tfp_distribution(distribution):
            raise ValueError(
                f"As a prior, the function {self!r} must take a kernel's shape and return a TFP "
                f"distribution. It returned a {type(distribution).__name__}."
            )
        return distribution

    @override
    def __repr__(self) -> str:
        return self.name or getattr(self.function, "__name__", repr(self.function))


def is_source(value: object) -> bool:
    return isinstance(value, ShapeFunction) or is_tfp_distribution(value)


@dataclasses.dataclass(frozen=True)
class Origin:
    """How one of our own distributions was made: by `prior.<method>(shape)`."""

    prior: "Prior"
    method: str
    shape: Shape


def origin_of(distribution: object) -> Origin | None:
    origin = getattr(distribution, "origin", None)
    return origin if isinstance(origin, Origin) else None
