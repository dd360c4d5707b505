"""Whether like inputs get like outputs: the paper's section 4.2."""

import dataclasses
import itertools
import math
from typing import override

import keras
import numpy as np

from keras_gabor.checks import check_count
from keras_gabor.diagnostics.draws import Draws
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.seeds import Seed
from keras_gabor.start.plan import Priors
from keras_gabor.start.solvers.rows import one_hot

MIN_BLOCK, MAX_BLOCK = 50, 500
MAX_BLOCK_VALUES = 2**22


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Correlation(Estimate):
    """An `Estimate` of the gap between same-class and different-class correlation.

    Attributes:
        same_class: The mean correlation over pairs of examples of one class.
        different_class: That over pairs of different classes.
        matrix: The mean for each pair of classes. NaN where a class has one example.
        classes: The label of each row of `matrix`.
        examples: The logit of two examples of each class, `(draws, classes, 2)`, for at most
            500 draws.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(2)])
        >>> x = np.array([[1.0, 0], [2, 0], [0, 1], [0, 2]])
        >>> result = kg.diagnostics.activation_correlation(model, x, [0, 0, 1, 1], verbose=False)
        >>> print(result.same_class)
        1.000 ± 0.000 (500 draws)
    """

    same_class: Estimate
    different_class: Estimate
    matrix: np.ndarray
    classes: np.ndarray
    examples: np.ndarray

    @override
    def __repr__(self) -> str:
        return f"same class {self.same_class}, different class {self.different_class}"


def _block(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's same-class and different-class term, and the matrix's sum over draws and pairs.

    A sum over pairs is the square of a sum, less its diagonal, so no pair is ever formed.
    """
    counts = np.bincount(labels)
    scores = (logits - logits.mean(axis=0)).astype("float64").T
    scores /= np.maximum(scores.std(axis=1, keepdims=True), 1e-30)
    sums = one_hot(labels, len(counts)).T @ scores

    def term(partners: np.ndarray, num_pairs: np.ndarray) -> np.ndarray:
        products = scores * partners / num_pairs
        # The influence function: the error of each example's scaling belongs in `stderr` too.
        return products.sum(axis=0) - products.mean(axis=1) @ (scores**2 - 1)

    same = term(sums[labels] - scores, counts @ (counts - 1))
    different = term(sums.sum(axis=0) - sums[labels], counts @ (len(labels) - counts))
    diagonal = np.bincount(labels, np.sum(scores**2, axis=1))
    return np.array([same, different]), sums @ sums.T - np.diag(diagonal)


def activation_correlation(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    priors: Priors = "gabor",
    num_draws: int = 500,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Correlation:
    """Return the correlation of the first logit across draws, for all pairs of examples.

    A good prior has a wide gap between `same_class` and `different_class`. To bound memory, the
    draws are correlated in blocks of at most 500, and the blocks are averaged.

    Args:
        model: A classifier. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        y: Class labels, if `x` is an array.
        priors: As in `initialize`.
        num_draws: How many times to draw the weights.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        verbose: Whether to show progress. With None, it shows after two seconds.

    Returns:
        A `Correlation`, whose mean is that gap.

    Raises:
        ValueError: If there is only one class, no class has two examples, or `num_draws` is
            under 3.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> brief = {"num_draws": 20, "seed": 0, "verbose": False}
        >>> result = kg.diagnostics.activation_correlation(model, x[:99] / 255, y[:99], **brief)
        >>> bool(result.same_class.mean > result.different_class.mean)
        True
    """
    check_count("num_draws", num_draws, low=3)
    draws = Draws(model, x, y, priors)
    classes, labels = draws.classes()
    counts = np.bincount(labels)
    if counts.max() < 2:
        raise ValueError("Expected two or more examples of a class, to make a same-class pair.")
    stream = draws.per_example(lambda logits: logits[:, 0], num_draws, seed, verbose)
    block_size = np.clip(MAX_BLOCK_VALUES // len(labels), MIN_BLOCK, MAX_BLOCK)
    num_blocks = math.ceil(num_draws / block_size)
    shown = [np.flatnonzero(labels == c)[[0, -1]] for c in range(len(classes))]
    terms, matrix = [], np.zeros((len(classes),) * 2)
    for index in range(num_blocks):
        logits = np.stack(list(itertools.islice(stream, (num_draws + index) // num_blocks)))
        block_terms, block_matrix = _block(logits, labels)
        terms.append(block_terms)
        matrix += block_matrix
        if not index:
            examples = logits[:, shown]
    next(stream, None)  # Lets the progress bar finish.
    same, different = np.hstack(terms)
    pairs = np.outer(counts, counts) - np.diag(counts)
    matrix /= num_draws * np.where(pairs > 0, pairs, np.nan)
    return Correlation(
        same - different, Estimate(same), Estimate(different), matrix, classes, examples
    )
