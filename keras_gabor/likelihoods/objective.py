"""Which targets, weights and loss go with each output, as Keras itself deals them out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import tree

from keras_gabor.inputs.batches import Batch
from keras_gabor.internals import loss_arguments, loss_calls
from keras_gabor.network.outputs import Output
from keras_gabor.network.structure import Structure

# Stands in where there is no loss, so that Keras still deals out the targets.
PLACEHOLDER = "mean_squared_error"


@dataclasses.dataclass(frozen=True)
class Term:
    """One output's part of the training loss.

    Attributes:
        loss: None if the model was not compiled with one.
        target_index, weight_index: Where its arrays stand among a batch's flattened ones.
    """

    loss: keras.losses.Loss | None
    loss_weight: float
    target_index: int
    weight_index: int | None

    def arrays(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the output's targets and sample weights."""
        weights = (
            None if self.weight_index is None else tree.flatten(batch.weight)[self.weight_index]
        )
        return tree.flatten(batch.y)[self.target_index], weights


def _index(array: object, arrays: Any) -> int | None:
    found = (index for index, each in enumerate(tree.flatten(arrays)) if each is array)
    return None if array is None else next(found, None)


class Objective:
    """A model's outputs, with the arguments that it was compiled with.

    Args:
        prediction: An example of what the model returns, in NumPy.
        output_names: The model's own, if it has them.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        prediction: Any,
        loss: Any = None,
        loss_weights: Any = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        self.outputs, self._prediction = tuple(outputs), prediction
        self._loss, self._loss_weights, self._output_names = loss, loss_weights, output_names
        self._terms: dict[str, dict[int, Term]] = {}

    @classmethod
    def of(cls, structure: Structure) -> Self:
        model = structure.model
        names = getattr(model, "output_names", None)
        return cls(structure.outputs, structure.trace.prediction, *loss_arguments(model), names)

    def shape_of(self, output: Output) -> tuple[int, ...]:
        """An output's shape after the batch, as the model returns it."""
        return tree.flatten(self._prediction)[output.index].shape[1:]

    def terms(self, batch: Batch) -> dict[int, Term]:
        """Return the term of each output that has targets and counts, by the output's index."""
        if batch.y is None:
            return {}
        # The answer depends only on how the arrays are nested, and on their ranks.
        form = repr(tree.map_structure(np.ndim, (batch.y, batch.weight)))
        if form not in self._terms:
            self._terms[form] = self._ask_keras(batch[:1])
        return self._terms[form]

    def _nested_as_outputs(self, arrays: Any) -> Any:
        """Give a dict by the outputs' names an entry for each, nested as the outputs are."""
        names = [output.name for output in self.outputs]
        if not isinstance(arrays, Mapping) or not set(arrays).issubset(names):
            return arrays
        return tree.pack_sequence_as(self._prediction, [arrays.get(name) for name in names])

    def _ask_keras(self, batch: Batch) -> dict[int, Term]:
        y, weight = map(self._nested_as_outputs, (batch.y, batch.weight))
        loss = PLACEHOLDER if self._loss is None else self._loss
        if self._loss is None and any(part is None for part in tree.flatten(y)):
            loss = tree.map_structure(lambda part: None if part is None else PLACEHOLDER, y)
        arguments = y, self._prediction, weight
        try:
            calls = loss_calls(loss, self._loss_weights, self._output_names, *arguments)
        except (ValueError, KeyError, IndexError, TypeError) as error:
            names = [output.name for output in self.outputs]
            raise ValueError(
                f"Keras cannot match `y`, `sample_weight` and the loss to the outputs {names}. "
                "Pass them as `fit` takes them: as a list in that order, or as a dict by those "
                f"names. Keras says: {error}"
            ) from error
        terms: dict[int, Term] = {}
        for call in calls:
            index, target_index = (
                _index(call.predictions, self._prediction),
                _index(call.targets, batch.y),
            )
            # A loss may take several outputs at once, and is then of no family that we know.
            if index is None or target_index is None or call.loss_weight == 0:
                continue
            term = Term(
                None if self._loss is None else call.loss,
                1.0 if call.loss_weight is None else float(call.loss_weight),
                target_index,
                _index(call.sample_weight, batch.weight),
            )
            terms.setdefault(index, term)
        return terms
