"""Values that stand in for a model's variables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from keras_gabor.backend import Tensor, compiled, tensor_of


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


def compiled_for[Result](
    variables: Sequence[keras.Variable], function: Callable[..., Result], jit_compile: bool = False
) -> Callable[..., Result]:
    """Compile a function whose first argument is `Weights`.

    The variables' values are arguments of the trace, which would otherwise hold a copy of each.
    """

    def of_values(values: list[Tensor], *arguments: Any) -> Result:
        return function(Weights(zip(variables, values, strict=True)), *arguments)

    run = compiled(of_values, jit_compile)
    return lambda weights, *arguments: run([weights[each] for each in variables], *arguments)
