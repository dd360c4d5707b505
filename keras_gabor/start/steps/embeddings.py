"""Starting each token's embedding from what the token says of the targets."""

import dataclasses
from typing import Any, override

import numpy as np
import scipy
from keras import Layer

from keras_gabor.checks import check_count, check_number
from keras_gabor.network.forward import forward
from keras_gabor.network.initializers import white_noise
from keras_gabor.network.weights import Weights
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import measure
from keras_gabor.start.solvers.relevance import ranked

MAX_TOKENS = 2**22
MIN_EVIDENCE = 3.0  # In standard errors. A column of serial numbers fits any labels, by chance.


def token_effects(
    holds: scipy.sparse.csr_array, targets: np.ndarray, pseudo_count: float
) -> np.ndarray | None:
    """Return the mean target of each token's examples, shrunk towards zero.

    Args:
        holds: `(examples, tokens)`, with a 1 where an example holds a token.
        targets: `(examples, columns)`, centred.

    Returns:
        None unless the effects predict the targets of examples that they did not see.
    """
    counts, sums = holds.sum(axis=0), holds.T @ targets
    shares = 1 / (np.maximum(counts - 1, 0) + pseudo_count)
    left_out = holds @ (shares[:, None] * sums) - (holds @ shares)[:, None] * targets
    agreement = np.sum(left_out * targets, axis=1)
    if not agreement.mean() > MIN_EVIDENCE * agreement.std() / np.sqrt(len(agreement)):
        return None
    # A token that occurs once would only memorize its example.
    return sums * ((counts > 1) / (counts + pseudo_count))[:, None]


@dataclasses.dataclass(frozen=True)
class FitEmbeddings(Step):
    """Places the tokens of a fresh `Embedding` by the mean targets of the examples that hold them.

    Args:
        pseudo_count: How many examples of average targets each token is taken to have as well.
        noise: The size of the noise that keeps tokens apart, as a share of the table's own draw.
        num_examples: The most examples to measure.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.FitEmbeddings(noise=1))
    """

    stage = Stage.STEM
    pseudo_count: float = 5.0
    noise: float = 0.3
    num_examples: int = 16_000

    def __post_init__(self) -> None:
        check_number("pseudo_count", self.pseudo_count, 0, above=True)
        check_number("noise", self.noise, 0)
        check_count("num_examples", self.num_examples)

    @override
    def apply(self, draft: Draft) -> None:
        likelihoods = [each for each in draft.likelihoods if not each.is_per_position]
        layers = _fresh_embeddings(draft) if likelihoods else []
        if not layers:
            return
        assert draft.sample is not None
        size = draft.sample.examples.read([0]).example_size
        examples = draft.sample.natural(min(self.num_examples, MAX_TOKENS // size + 1)).examples

        def tokens(weights: Weights, x: Any) -> list[Any]:
            result = forward(draft.structure.model, x, weights, watch=layers, stop_at=layers[-1])
            return [result.calls[layer][0].inputs for layer in layers]

        seen = list(measure(draft, examples, tokens))
        # A short batch repeats some examples, which would then seem to predict one another.
        _, distinct = np.unique(np.concatenate([rows for rows, _, _ in seen]), return_index=True)
        columns = np.block([[each.columns(batch) for each in likelihoods] for _, batch, _ in seen])
        targets = ranked(columns[distinct])
        for index, layer in enumerate(layers):
            parts = [_holds(found[index], len(rows), layer.input_dim) for rows, _, found in seen]
            self._fit(draft, layer, scipy.sparse.vstack(parts, "csr")[distinct], targets)

    def _fit(self, draft: Draft, layer: Layer, holds: Any, targets: np.ndarray) -> None:
        effects = token_effects(holds, targets, self.pseudo_count)
        if effects is None:
            return
        stddev = _own_stddev(layer)
        vectors = effects @ draft.random.standard_normal((effects.shape[1], layer.output_dim))
        power = np.average(np.mean(vectors**2, axis=1), weights=holds.sum(axis=0))
        noise = self.noise * draft.random.standard_normal(vectors.shape)
        draft.assign(layer.embeddings, stddev * (vectors / np.sqrt(power) + noise))
        draft.note(layer, "fitted", "places each token by the targets of its examples")


def _holds(tokens: np.ndarray, num_examples: int, num_tokens: int) -> scipy.sparse.csr_array:
    """Mark the tokens of each example. Positions, which all examples share, give no marks."""
    if tokens.shape[:1] != (num_examples,):
        return scipy.sparse.csr_array((num_examples, num_tokens))
    tokens = tokens.reshape(num_examples, -1).astype("int64")
    rows, places = np.nonzero((tokens >= 0) & (tokens < num_tokens))
    entries = np.ones(len(rows)), (rows, tokens[rows, places])
    return scipy.sparse.csr_array(entries, shape=(num_examples, num_tokens)).sign()


def _own_stddev(layer: Layer) -> float:
    """That of a table's initializer, or 0 if it is not white noise."""
    noise = white_noise(layer.embeddings_initializer, tuple(layer.embeddings.shape))
    return 0.0 if noise is None else noise.stddev


def _fresh_embeddings(draft: Draft) -> list[Layer]:
    """The tables of white noise in a model that has no stem, in the order of their calls."""
    tables = [] if draft.stems else draft.structure.of_kind("embedding")
    return [
        layer
        for layer in draft.structure.trace.inputs
        if layer in tables and layer in draft.fresh and _own_stddev(layer)
    ]
