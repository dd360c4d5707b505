"""The likelihood of each output in inference: the one that is chosen, or that of its loss."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from keras import tree

from keras_gabor.checks import check_choice, check_number, invalid
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.families import BERNOULLI, BY_LINK, CATEGORICAL, FAMILIES, GAUSSIAN
from keras_gabor.likelihoods.likelihood import Likelihood, find_likelihood
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.likelihoods.probes import family_of_loss
from keras_gabor.network.outputs import Output
from keras_gabor.network.structure import Structure


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The likelihood for regression: normal noise on each output.

    Args:
        stddev: The noise's standard deviation. If None, one is learned for each channel.

    Raises:
        ValueError: If `stddev` is not above zero.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> likelihood = kg.bayes.Gaussian(0.5)
        >>> kg.bayes.fit_laplace(model, np.eye(2), np.ones(2), likelihood=likelihood).noise
        array([0.5])
    """

    stddev: float | None = None

    def __post_init__(self) -> None:
        if self.stddev is not None:
            check_number("stddev", self.stddev, 0, above=True)


type _OneChoice = str | Gaussian | None
type Choice = _OneChoice | Sequence[_OneChoice] | Mapping[str, _OneChoice]


def with_noise(likelihood: Likelihood, stddev: np.ndarray | float) -> Likelihood:
    return dataclasses.replace(likelihood, stddev=np.full(likelihood.width, stddev, "float64"))


def read_rows(
    likelihood: Likelihood, batch: Batch, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets and the weight of each row of an output's logits or means."""
    targets, weights = likelihood.read(batch, mask)
    if weights.size != mask.size:
        raise ValueError(
            f"The targets have the shape {targets.shape}, which does not fit the output's, "
            f"{(*mask.shape, likelihood.width)}."
        )
    return likelihood.dense(targets).reshape(-1, likelihood.width), weights.ravel()


def _choices(choice: Choice, outputs: list[Output]) -> list[_OneChoice]:
    names = [output.name for output in outputs]
    if not tree.is_nested(choice):
        return tree.flatten(choice) * len(names)
    if isinstance(choice, Mapping):
        if set(choice) <= set(names):
            return [choice.get(name) for name in names]
        if len(names) > 1:
            raise invalid("likelihood", f"keyed by the outputs {names}", choice)
    if len(tree.flatten(choice)) != len(names):
        raise invalid("likelihood", f"one for each of the outputs {names}", choice)
    return tree.flatten(choice)


def _without_targets(
    structure: Structure, objective: Objective, output: Output
) -> Likelihood | None:
    """The loss decides if it can, then the output's link, and then its width."""
    prediction = structure.trace.prediction
    term = objective.terms(Batch(prediction, prediction)).get(output.index)
    if term is None:
        return None
    of_loss = None if term.loss is None else family_of_loss(term.loss, output)
    by_width = BERNOULLI if output.shape[-1] == 1 else CATEGORICAL
    return Likelihood(objective, output, of_loss or BY_LINK.get(output.link, by_width))


def _find(
    structure: Structure, objective: Objective, output: Output, batch: Batch, choice: _OneChoice
) -> Likelihood:
    name = GAUSSIAN.name if isinstance(choice, Gaussian) else choice
    family = None if name is None else FAMILIES[check_choice("likelihood", name, FAMILIES)]
    if family is CATEGORICAL and output.shape[-1] == 1:
        raise ValueError("A categorical likelihood needs two or more outputs. Use 'bernoulli'.")
    if batch.y is None:
        found = _without_targets(structure, objective, output)
    else:
        try:
            found = find_likelihood(objective, output, batch, family)
        except ValueError as error:
            raise ValueError(
                f"{error} To read the targets otherwise, pass `likelihood=`."
            ) from None
    if found is None:  # It is still predicted, as a regression with no noise.
        return with_noise(Likelihood(objective, output, GAUSSIAN, loss_weight=0.0), 0.0)
    found = dataclasses.replace(found, family=family or found.family)
    if isinstance(choice, Gaussian) and choice.stddev is not None:
        return with_noise(found, choice.stddev)
    return found


def find_likelihoods(structure: Structure, batch: Batch, choice: Choice) -> list[Likelihood]:
    """Return each output's likelihood. One that does not count has a `loss_weight` of zero."""
    objective = Objective.of(structure)
    objective.terms(batch)  # No choice of likelihood would mend the errors that this raises.
    pairs = zip(structure.outputs, _choices(choice, structure.outputs), strict=True)
    likelihoods = [_find(structure, objective, output, batch, each) for output, each in pairs]
    if not any(likelihood.loss_weight for likelihood in likelihoods):
        raise ValueError(
            "Inference needs an output that has both targets and a loss. The targets must be "
            "class indices, or have the shape of the output."
        )
    return likelihoods
