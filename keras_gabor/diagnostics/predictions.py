"""What an untrained network predicts: the paper's sections 4.1 and 4.3."""

import dataclasses

import keras
import numpy as np
from keras import ops
from scipy import optimize, special

from keras_gabor.backend import Tensor
from keras_gabor.diagnostics.draws import Draws
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.seeds import Seed
from keras_gabor.start.plan import Priors

NUM_HISTOGRAMS = 20


def decide(logits: Tensor) -> Tensor:
    """Return the predicted class. A single logit is that of class 1."""
    return ops.cast(logits[:, 0] > 0, "int32") if logits.shape[1] == 1 else ops.argmax(logits, 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Entropy(Estimate):
    """An `Estimate` in nats.

    Attributes:
        histograms: Each class's share of the predictions, for the first 20 draws.

    Example:
        >>> kg.diagnostics.Entropy(np.log([2, 2]), histograms=np.full((2, 2), 0.5))
        0.693 ± 0.000 (2 draws)
    """

    histograms: np.ndarray


def predictive_entropy(
    model: keras.Model,
    x: object,
    *,
    priors: Priors = "gabor",
    num_draws: int = 500,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Entropy:
    """Return the entropy of the histogram of predicted classes. Higher is better.

    Args:
        model: A classifier. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        priors: As in `initialize`.
        num_draws: How many times to draw the weights.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        verbose: Whether to show progress. With None, it shows after two seconds.

    Returns:
        An `Entropy`, with a value for each draw.

    Raises:
        ValueError: If the model is no classifier, or its outputs overflow.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> brief = {"num_draws": 20, "seed": 0, "verbose": False}
        >>> entropy = kg.diagnostics.predictive_entropy(model, x[:200] / 255, **brief)
        >>> bool(0 < entropy.mean < np.log(10))
        True
    """
    draws = Draws(model, x, None, priors)
    num_classes = max(draws.structure.num_outputs, 2)
    values, histograms = [], []
    for predicted in draws.per_example(decide, num_draws, seed, verbose):
        shares = np.bincount(predicted.astype(int), minlength=num_classes) / len(predicted)
        values.append(special.entr(shares).sum())
        if len(values) <= NUM_HISTOGRAMS:
            histograms.append(shares)
    return Entropy(np.array(values), np.array(histograms))


def cappa(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    priors: Priors = "gabor",
    num_draws: int = 500,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Estimate:
    """Return the class-agnostic prior predictive accuracy. Higher is better.

    With k classes in `y`, the first k logits decide, and each draw is scored under its best
    one-to-one assignment of logits to classes. For two classes this is the paper's CAPPA.

    Args:
        model: A classifier. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        y: Class labels, if `x` is an array.
        priors: As in `initialize`.
        num_draws: How many times to draw the weights.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        verbose: Whether to show progress. With None, it shows after two seconds.

    Returns:
        An `Estimate`, with an accuracy for each draw.

    Raises:
        ValueError: If the labels have only one class, or more than the model has outputs.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> brief = {"num_draws": 20, "seed": 0, "verbose": False}
        >>> result = kg.diagnostics.cappa(model, x[:200] / 255, y[:200], **brief)
        >>> bool(0.1 < result.mean < 0.5)
        True
    """
    draws = Draws(model, x, y, priors)
    classes, labels = draws.classes()
    count = len(classes)
    if count > max(draws.structure.num_outputs, 2):
        raise ValueError(
            f"The labels have {count} classes, but the model has "
            f"{draws.structure.num_outputs} outputs."
        )

    def decide_among_labels(logits: Tensor) -> Tensor:
        return decide(logits[:, :count])

    values = []
    for predicted in draws.per_example(decide_among_labels, num_draws, seed, verbose):
        counts = np.bincount(labels * count + predicted.astype(int), minlength=count**2)
        table = counts.reshape(count, count)
        values.append(table[optimize.linear_sum_assignment(table, maximize=True)].sum())
    return Estimate(np.array(values) / len(labels))
