"""How a model's outputs explain the targets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_gabor.checks import check_choice, check_number
from keras_gabor.inputs.batches import Batch
from keras_gabor.inputs.labels import as_numbers
from keras_gabor.likelihoods.links import LINKS
from keras_gabor.likelihoods.tasks import Task, family_of_loss, find_task, select
from keras_gabor.network.structure import Output

FAMILIES = {"categorical": "categorical", "bernoulli": "binary", "gaussian": "regression"}


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The likelihood for regression: normal noise on each output.

    Args:
        stddev: The noise's deviation. If None, one is learned for each channel of the output.
    """

    stddev: float | None = None

    def __post_init__(self) -> None:
        if self.stddev is not None:
            check_number("stddev", self.stddev, 0, above=True)


type Choice = str | Gaussian | Sequence[Any] | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The likelihood of one output. Its parameters are logits or means, with channels last.

    Attributes:
        family: `"categorical"`, `"binary"` or `"regression"`.
        stddev: In regression, the noise in each channel, or None while it is to be learned.
        ignored: The class indices that mean "no label".
        is_observed: Whether the output has targets. One that has none is a noiseless regression.
    """

    outputs: tuple[Output, ...]
    index: int
    family: str
    stddev: Any = None
    ignored: tuple[int, ...] = ()
    is_observed: bool = True

    @property
    def output(self) -> Output:
        return self.outputs[self.index]

    @property
    def width(self) -> int:
        return self.output.shape[-1]

    @property
    def is_regression(self) -> bool:
        return self.family == "regression"

    @property
    def learns_noise(self) -> bool:
        return self.is_regression and self.stddev is None

    def with_noise(self, stddev: Any) -> Self:
        return dataclasses.replace(self, stddev=np.full(self.width, stddev, "float64"))

    def _holds_indices(self, targets: np.ndarray) -> bool:
        if self.family != "categorical":
            return False
        if math.prod(self.output.shape[:-1]) == 1:
            return targets.size == len(targets)
        channels = targets.shape[1 if self.output.is_channels_first else -1]
        return targets.ndim <= len(self.output.shape) or channels == 1

    def read(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return targets with a value for each channel, and a weight for each position."""
        given = select(batch.y, self.outputs, self.index, "y")
        if given is None:
            raise ValueError("Inference needs targets. Pass `y`, or a data set that yields them.")
        is_sparse = self._holds_indices(as_numbers(given))
        task = Task(self.family, self.outputs, self.index, is_sparse, self.ignored)
        try:
            targets, weights = task.read(batch)
            if is_sparse:
                targets = (targets[..., None] == np.arange(self.width)).astype("float32")
            if targets.shape[-1] != self.width:
                raise ValueError(f"Expected targets for {task}. Received: shape={np.shape(given)}.")
        except ValueError as error:
            name = next(name for name, family in FAMILIES.items() if family == self.family)
            raise ValueError(
                f"{error} The likelihood is {name}; choose another with `likelihood=`."
            ) from None
        return targets, weights

    def rows(self, batch: Batch, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what `read` does, with one row for each row of the parameters."""
        targets, weights = self.read(batch)
        if targets.size != parameters.size:
            raise ValueError(
                f"The targets have the shape {targets.shape}, which does not fit the output's, "
                f"{parameters.shape}."
            )
        return targets.reshape(-1, self.width), weights.ravel()

    def mean(self, parameters: np.ndarray) -> np.ndarray:
        return LINKS[self.family].mean(parameters)

    def log_prob(
        self, parameters: np.ndarray, targets: np.ndarray, variance: Any = 0.0
    ) -> np.ndarray:
        """Each row's log likelihood. In regression, `variance` adds to that of the noise."""
        if not self.is_regression:
            return -LINKS[self.family].losses(parameters, targets)
        variance = variance + self.stddev**2
        terms = (targets - parameters) ** 2 / variance + np.log(2 * np.pi * variance)
        return -terms.sum(axis=-1) / 2


def _family_without_targets(output: Output, loss: Any) -> str:
    by_width = "binary" if output.shape[-1] == 1 else "categorical"
    by_link = {"softmax": "categorical", "sigmoid": "binary"}.get(output.link)
    return family_of_loss(loss) or by_link or by_width


def _find(outputs: tuple[Output, ...], index: int, batch: Batch, loss: Any, choice: Any) -> Any:
    own_loss = select(loss, outputs, index, "loss")
    family, ignored = _family_without_targets(outputs[index], own_loss), ()
    if batch.y is not None:
        task = find_task(outputs, index, batch, loss)
        if task is None:
            return Likelihood(outputs, index, "regression", is_observed=False).with_noise(0)
        # A squared error stands for normal noise, even on an output that a sigmoid bounds.
        is_regression = family_of_loss(own_loss) == "regression" and not task.is_sparse
        family, ignored = "regression" if is_regression else task.family, task.ignored  # type: ignore[assignment]
    if isinstance(choice, Gaussian):
        likelihood = Likelihood(outputs, index, "regression")
        return likelihood if choice.stddev is None else likelihood.with_noise(choice.stddev)
    if choice is not None:
        family = FAMILIES[check_choice("likelihood", choice, FAMILIES)]
    if family == "categorical" and outputs[index].shape[-1] == 1:
        raise ValueError("A categorical likelihood needs two or more outputs. Use 'bernoulli'.")
    return Likelihood(outputs, index, family, ignored=ignored)


def find_likelihoods(
    model: Any, outputs: Sequence[Output], batch: Batch, choice: Choice
) -> list[Likelihood]:
    """Return each output's likelihood: the chosen one, or else that of its task."""
    loss = getattr(model, "loss", None)
    likelihoods = [
        _find(tuple(outputs), index, batch, loss, select(choice, outputs, index, "likelihood"))
        for index in range(len(outputs))
    ]
    if not any(likelihood.is_observed for likelihood in likelihoods):
        raise ValueError("Inference needs an output that has both targets and a loss.")
    return likelihoods
