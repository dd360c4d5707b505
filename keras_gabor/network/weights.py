"""Values that stand in for a model's variables."""

from collections.abc import Iterable, Iterator

import keras

from keras_gabor.backend import Tensor, tensor_of


class Weights:
    """A mapping from variable to tensor. A variable that is not in it stands for itself.

    It is not a dict, since Keras's variables cannot be hashed.
    """

    def __init__(self, pairs: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        self._pairs = {id(variable): (variable, value) for variable, value in pairs}

    def __contains__(self, variable: keras.Variable) -> bool:
        return id(variable) in self._pairs

    def __getitem__(self, variable: keras.Variable) -> Tensor:
        return self._pairs[id(variable)][1] if variable in self else tensor_of(variable)

    def __setitem__(self, variable: keras.Variable, value: Tensor) -> None:
        self._pairs[id(variable)] = (variable, value)

    def __iter__(self) -> Iterator[tuple[keras.Variable, Tensor]]:
        return iter(self._pairs.values())

    def updated(self, variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> "Weights":
        """Return a copy in which some variables have other values."""
        return Weights([*self, *zip(variables, values, strict=True)])
