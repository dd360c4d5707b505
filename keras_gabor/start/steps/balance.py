"""Making a start last through the first steps of gradient descent.

Descent with momentum `m` diverges where the loss's curvature is above `2 (1 + m) / rate`. A fitted
network is far more curved than white noise is, and most of all along the changes to its weights
that move every example's outputs the same way.
"""

import dataclasses
import math
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, eager, pullback, tensor_of, to_numpy
from keras_gabor.checks import check_number
from keras_gabor.inputs.batches import as_tensors
from keras_gabor.network.hooks import run
from keras_gabor.network.slots import Slot
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import inputs_of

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
        if draft.sample is None or _has_adaptive_optimizer(draft.structure.model):
            return
        structure = draft.structure
        outputs = [task.output for task in draft.tasks] or structure.outputs
        heads = [o.head for o in outputs if o.head and o.head in draft.priors and not o.norms]
        heads = [head for head in heads if not draft.is_constrained(head.kernel)]
        below = set(map(id, structure.model.trainable_weights)) - _weights_of(heads)
        if not heads or not below:
            return
        count = np.clip(MAX_ACTIVATIONS // structure.activation_size, MIN_EXAMPLES, MAX_EXAMPLES)
        _, batch = next(draft.sample.natural(count).examples.batches(count))
        x = as_tensors(batch.x)
        curvatures, features = _curvatures(draft, draft.values, x), _features(draft, heads, x)

        chain = [slot for slot in structure.called if slot in draft.priors and slot not in heads]
        groups = [*([slot] for slot in chain), heads]
        totals = np.array([sum(curvatures[key] for key in _weights_of(group)) for group in groups])
        if below == _weights_of(chain) and totals.min() > 0:
            totals[0] *= self.stem_weight if chain[0] in draft.stems else 1
            has_dense = any(s.kind.name == "dense" and s not in draft.stems for s in chain)
            factors = _factors(totals, self.curvature / (self.dense_margin if has_dense else 1))
            if _rescale_chain(draft, chain, factors[:-1], heads, features, x):
                _rescale_heads(draft, heads, features, factors[-1], math.prod(factors))
                return

        total = sum(curvatures[key] for key in below)
        if total > self.curvature:
            # Some networks are more curved than that from the outset, and need a low rate anyway.
            unfitted = _curvatures(draft, draft.unfitted, x)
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


def _has_adaptive_optimizer(model: Any) -> bool:
    """Such an optimizer's steps do not grow with the gradient, so curvature cannot throw it."""
    optimizer = getattr(model, "optimizer", None)
    adaptive = (keras.optimizers.Adam, keras.optimizers.RMSprop, keras.optimizers.Nadam)
    return isinstance(getattr(optimizer, "inner_optimizer", optimizer), adaptive)


def _curvatures(draft: Draft, staged: dict[int, Tensor], x: Any) -> dict[int, float]:
    """Return each trainable weight's curvature along the batch's mean output, by its `id`."""
    structure = draft.structure
    variables, weights = structure.model.variables, structure.model.trainable_weights
    families = {task.index: task.family for task in draft.tasks}
    state = {id(variable): tensor_of(variable) for variable in variables} | staged

    def mean_outputs(values: list[Tensor]) -> Tensor:
        state.update(zip(map(id, weights), values, strict=True))
        with keras.StatelessScope([(variable, state[id(variable)]) for variable in variables]):
            outputs = structure.all_logits(
                lambda hooks: run(structure.model, x, hooks, batch_norms=structure.batch_norms)
            )
        parts = []
        for index, output in enumerate(outputs):
            rows = ops.reshape(output, (-1, output.shape[-1]))
            parts.append(_loss_root(ops.mean(rows, axis=0), rows, families.get(index)))
        return ops.cast(ops.concatenate(parts), "float32")

    widths = [output.shape[-1] for output in structure.outputs]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (NUM_DIRECTIONS, sum(widths)))
    directions = signs / np.sqrt(np.repeat(widths, widths))
    gradients = pullback(mean_outputs, [state[id(weight)] for weight in weights])
    squares = [
        [np.sum(np.square(to_numpy(part)), dtype="float64") for part in gradients(direction)]
        for direction in ops.unstack(ops.array(directions, "float32"))
    ]
    return dict(zip(map(id, weights), np.mean(squares, axis=0), strict=True))


def _loss_root(mean: Tensor, rows: Tensor, family: str | None) -> Tensor:
    """Multiply the mean output by the root of the loss's greatest curvature."""
    width = mean.shape[0]
    if family == "regression":  # Targets above unit size need a lower rate from any start.
        return mean * math.sqrt(2 / width) / ops.stop_gradient(ops.maximum(ops.std(rows, 0), 1))
    if family == "binary" or width == 1:
        return mean * math.sqrt(0.25 / width)
    return (mean - ops.mean(mean)) / math.sqrt(width)


def _features(draft: Draft, heads: list[Slot], x: Any) -> list[np.ndarray]:
    variables = draft.structure.model.variables
    with keras.StatelessScope([(variable, draft.tensor(variable)) for variable in variables]):
        return list(map(to_numpy, eager(inputs_of(draft, heads, []))(x)[0]))


def _rescale_chain(
    draft: Draft,
    chain: list[Slot],
    factors: np.ndarray,
    heads: list[Slot],
    features: list[np.ndarray],
    x: Any,
) -> bool:
    """Scale each layer, and keep the result only if it merely scales the heads' features."""
    values, priors, ours = dict(draft.values), dict(draft.priors), set(draft.ours)
    for slot, factor, product in zip(chain, factors, np.cumprod(factors), strict=True):
        draft.rescale(slot, factor, product)
    for old, new in zip(features, _features(draft, heads, x), strict=True):
        if np.linalg.norm(new / math.prod(factors) - old) > 0.02 * np.linalg.norm(old):
            draft.values, draft.priors, draft.ours = values, priors, ours
            return False
    return True


def _rescale_heads(
    draft: Draft, heads: list[Slot], features: list[np.ndarray], factor: float, temperature: float
) -> None:
    """Scale each head's kernel by `factor`, and its outputs by `temperature`."""
    for head, rows in zip(heads, features, strict=True):
        is_regression = any(t.output.head is head and t.family == "regression" for t in draft.tasks)
        shift = 0.0
        if is_regression and draft.has_free_bias(head):  # It shrinks towards its mean, not zero.
            mean = np.tile(rows.reshape(-1, rows.shape[-1]).mean(axis=0), head.num_pixels)
            shift = (1 - temperature) * (mean @ draft.kernel(head) + draft.value(head.bias))
        draft.rescale(head, factor, temperature, shift)
        prior = draft.priors[head]
        if isinstance(prior, FeatureSpecificPrior) and not prior.noise:
            # As a penalty or in inference, the prior must let the head grow back to its fit.
            draft.priors[head] = prior.replace(stddev=prior.stddev / temperature)
        if temperature < 0.99:
            note = draft.notes[head.name]
            reason = f"{note.reason}, and scaled by {temperature:.2f} to be safe under SGD"
            draft.note(head, note.action, reason)
