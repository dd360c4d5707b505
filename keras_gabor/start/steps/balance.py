"""Making a start last through the first steps of gradient descent.

Descent with momentum `m` diverges where the loss's curvature is above `2 (1 + m) / rate`. A fitted
network is far more curved than white noise is, and most of all along the changes to its weights
that move every example's outputs the same way.
"""

import dataclasses
import math
from typing import override

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, as_tensors, eager, pullback, to_numpy
from keras_gabor.checks import check_number
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.families import BERNOULLI, GAUSSIAN, Family
from keras_gabor.network.forward import forward
from keras_gabor.network.hooks import channels_last
from keras_gabor.network.optimizers import is_adaptive
from keras_gabor.network.slots import Slot
from keras_gabor.network.weights import Weights
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.start.draft import Draft, Stage, Step

NUM_DIRECTIONS = 3
MAX_ACTIVATIONS = 2**24
MIN_EXAMPLES, MAX_EXAMPLES = 2, 64


@dataclasses.dataclass(frozen=True)
class Balance(Step):
    """Bounds the curvature, and changes no decision.

    In a plain chain of ReLU layers, scale can move from one layer to another with no change to
    the outputs. It is spread so that the layers are equally curved. If their sum is still too
    large, the logits are scaled down.

    Args:
        curvature: The most that the layers' curvatures may sum to. The default holds for SGD up to
            a rate of 0.2, with a momentum of 0.9.
        stem_weight: How many times over the stem's curvature counts. Its filters are the best
            part of the start, and the slowest to learn again.
        dense_margin: How many times lower the bound is for a chain that has a hidden Dense layer.
            Its fitted units move as one, so its curvature soars in the first steps.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.Balance(curvature=30))
    """

    stage = Stage.WHOLE
    curvature: float = 10.0
    stem_weight: float = 8.0
    dense_margin: float = 10.0

    def __post_init__(self) -> None:
        check_number("curvature", self.curvature, 0, above=True)
        check_number("dense_margin", self.dense_margin, 0, above=True)
        check_number("stem_weight", self.stem_weight, 0, above=True)

    @override
    def apply(self, draft: Draft) -> None:
        if draft.sample is None:
            return
        structure = draft.structure
        outputs = [likelihood.output for likelihood in draft.likelihoods] or structure.outputs
        heads = [o.head for o in outputs if o.head and o.head in draft.priors and not o.norms]
        heads = [head for head in heads if not draft.is_constrained(head.kernel)]
        below = set(map(id, structure.model.trainable_weights)) - _weights_of(heads)
        if not heads or not below or is_adaptive(structure.model):
            return
        count = np.clip(MAX_ACTIVATIONS // structure.activation_size, MIN_EXAMPLES, MAX_EXAMPLES)
        _, batch = next(draft.sample.natural(count).examples.batches(count))
        curvatures = _curvatures(draft, draft.weights, batch)
        features = _features(draft, heads, batch)

        chain = [slot for slot in structure.called if slot in draft.priors and slot not in heads]
        groups = [*([slot] for slot in chain), heads]
        totals = np.array([sum(curvatures[key] for key in _weights_of(group)) for group in groups])
        if below == _weights_of(chain) and totals.min() > 0:
            totals[0] *= self.stem_weight if chain[0] in draft.stems else 1
            has_dense = any(s.kind.name == "dense" and s not in draft.stems for s in chain)
            factors = _factors(totals, self.curvature / (self.dense_margin if has_dense else 1))
            if _rescale_chain(draft, chain, factors[:-1], heads, features, batch):
                _rescale_heads(draft, heads, features, factors[-1], math.prod(factors))
                return

        total = sum(curvatures[key] for key in below)
        if total > self.curvature:
            # Some networks are more curved than that from the outset, and need a low rate anyway.
            unfitted = _curvatures(draft, draft.drawn, batch)
            allowed = max(self.curvature, sum(unfitted[key] for key in below))
            temperature = min(math.sqrt(allowed / total), 1.0)
            _rescale_heads(draft, heads, features, temperature, temperature)


def _factors(curvatures: np.ndarray, bound: float) -> np.ndarray:
    """Return each layer's factor. A layer's curvature goes as the others' product squared."""
    count, level = len(curvatures), np.exp(np.log(curvatures).mean())
    shrinkage = min(1.0, bound / (count * level)) ** (1 / (2 * count - 2))
    return np.sqrt(curvatures / level) * shrinkage


def _weights_of(slots: list[Slot]) -> set[int]:
    return {id(w) for slot in slots for w in (slot.kernel, slot.bias) if w is not None}


def _curvatures(draft: Draft, weights: Weights, batch: Batch) -> dict[int, float]:
    """Return each trainable weight's curvature along the batch's mean output, by its `id`."""
    structure, x = draft.structure, as_tensors(batch.x)
    trainable = structure.model.trainable_weights
    families = {likelihood.index: likelihood.family for likelihood in draft.likelihoods}
    loss_weights = np.ones(len(structure.outputs))
    if draft.likelihoods:
        terms = draft.likelihoods[0].objective.terms(batch)
        loss_weights[:] = [
            terms[i].loss_weight if i in terms else 0 for i in range(len(loss_weights))
        ]

    def mean_outputs(values: list[Tensor]) -> Tensor:
        changed = weights.updated(trainable, values)
        outputs, _ = structure.logits(x, changed, batch_norms=structure.batch_norms)
        parts = [_loss_root(output, families.get(index)) for index, output in enumerate(outputs)]
        return ops.cast(ops.concatenate(parts), "float32")

    widths = [output.shape[-1] for output in structure.outputs]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (NUM_DIRECTIONS, sum(widths)))
    directions = signs * np.sqrt(np.repeat(np.abs(loss_weights) / widths, widths))
    _, gradients = pullback(mean_outputs, [weights[weight] for weight in trainable])
    squares = [
        [np.sum(np.square(to_numpy(part)), dtype="float64") for part in gradients(direction)]
        for direction in ops.unstack(ops.array(directions, "float32"))
    ]
    return dict(zip(map(id, trainable), np.mean(squares, axis=0), strict=True))


def _loss_root(logits: Tensor, family: Family | None) -> Tensor:
    """Return the mean output, times the root of the loss's greatest curvature."""
    width = logits.shape[-1]
    rows = ops.reshape(logits, (-1, width))
    mean = ops.mean(rows, axis=0)
    if family is GAUSSIAN:  # Targets above unit size need a lower rate from any start.
        return mean * math.sqrt(2 / width) / ops.stop_gradient(ops.maximum(ops.std(rows, 0), 1))
    if family is BERNOULLI or width == 1:
        return mean * math.sqrt(0.25 / width)
    return (mean - ops.mean(mean)) / math.sqrt(width)


def _features(draft: Draft, heads: list[Slot], batch: Batch) -> list[np.ndarray]:
    layers = [head.layer for head in heads]
    result = eager(forward)(draft.structure.model, as_tensors(batch.x), draft.weights, watch=layers)
    return [to_numpy(channels_last(layer, result.calls[layer][-1].inputs)) for layer in layers]


def _rescale_chain(
    draft: Draft,
    chain: list[Slot],
    factors: np.ndarray,
    heads: list[Slot],
    features: list[np.ndarray],
    batch: Batch,
) -> bool:
    """Scale each layer, and keep the result only if it merely scales the heads' features."""
    weights, priors = Weights(draft.weights), dict(draft.priors)
    for slot, factor, product in zip(chain, factors, np.cumprod(factors), strict=True):
        draft.rescale(slot, factor, product)
    for old, new in zip(features, _features(draft, heads, batch), strict=True):
        if np.linalg.norm(new / math.prod(factors) - old) > 0.02 * np.linalg.norm(old):
            draft.weights, draft.priors = weights, priors
            return False
    return True


def _rescale_heads(
    draft: Draft, heads: list[Slot], features: list[np.ndarray], factor: float, temperature: float
) -> None:
    """Scale each head's kernel by `factor`, and its outputs by `temperature`."""
    for head, rows in zip(heads, features, strict=True):
        is_regression = any(t.output.head is head and t.is_regression for t in draft.likelihoods)
        shift = 0.0
        if is_regression and head.has_free_bias:  # It shrinks towards its mean, not zero.
            mean = np.tile(rows.reshape(-1, rows.shape[-1]).mean(axis=0), head.num_pixels)
            shift = (1 - temperature) * (mean @ draft.kernel(head) + draft.value(head.bias))
        draft.rescale(head, factor, temperature, shift)
        prior = draft.priors[head]
        if isinstance(prior, FeatureSpecificPrior) and not prior.noise:
            # As a penalty or in inference, the prior must let the head grow back to its fit.
            draft.priors[head] = prior.replace(stddev=prior.stddev / temperature)
        if temperature < 0.99:
            note = draft.notes[head]
            reason = f"{note.reason}, and scaled by {temperature:.2f} to be safe under SGD"
            draft.note(head, note.action, reason)
