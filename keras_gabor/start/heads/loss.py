"""One output's loss as a function of its head's weights, through whatever follows the head."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import Layer, Loss, ops, tree

from keras_gabor.backend import Tensor, as_tensors, eager, pullback, to_numpy, widen
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.losses import DefaultLoss, loss_value
from keras_gabor.network.forward import forward
from keras_gabor.network.hooks import Hook, channels_last
from keras_gabor.network.patches import Patches
from keras_gabor.network.weights import Weights, compiled_for
from keras_gabor.start.draft import Draft, Head
from keras_gabor.start.features import batch_norm_modes
from keras_gabor.start.passes import measure
from keras_gabor.start.solvers.ridge import Solution
from keras_gabor.start.solvers.rows import NoSignal

MIN_EXAMPLES, MAX_EXAMPLES = 40, 2560
MAX_PRODUCTS = 3 * 10**7  # In the head, for each of some sixty evaluations: a second on a CPU.
MAX_HELD_VALUES = 2**26
MAX_PATCHES = 4096
MAX_WHITENED_PRODUCTS = 2**30
HELD_OUT_PERIOD = 5  # Every fifth batch is held out.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The mean loss of some batches.

    Attributes:
        slopes: For each of the head's units, how strongly the output answers it.
    """

    value: float
    kernel_gradient: np.ndarray
    bias_gradient: np.ndarray
    slopes: np.ndarray


def _pass_on(layer: Layer, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
    return inputs


def _output_zeros(layer: Layer, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
    if None in inputs.shape:  # As after a tokenizer, in a trace.
        return call(inputs, **kwargs)
    return ops.zeros(layer.compute_output_shape(tuple(inputs.shape)), layer.compute_dtype)


def loss_and_reader(head: Head) -> tuple[Loss, Callable[[Batch], Any]]:
    """Return the head's loss, and a function that finds its targets and weights in a batch."""
    if head.term.loss is not None:
        return head.term.loss, head.term.arrays
    assert head.likelihood is not None
    return DefaultLoss(head.likelihood), head.likelihood.read


def loss_of_solution(draft: Draft, head: Head, batch: Batch, solution: Solution) -> float:
    """The head's loss on a batch, if it held this solution."""
    slot, (loss, read) = head.slot, loss_and_reader(head)
    changes = [(slot.kernel, solution.kernel.reshape(slot.shape))]
    if slot.has_free_bias:
        changes.append((slot.bias, solution.bias))
    weights = Weights(draft.weights)
    for variable, value in changes:
        weights[variable] = ops.cast(as_tensors(value), variable.dtype)
    hooks = [(layer, _pass_on) for layer in head.output.norms]
    result = eager(forward)(draft.structure.model, as_tensors(batch.x), weights, hooks=hooks)
    targets, sample_weight = as_tensors(read(batch))
    return float(to_numpy(loss(targets, result.outputs[head.output.index], sample_weight)).mean())


def least_loss(draft: Draft, head: Head, batch: Batch) -> float:
    """A regression's loss if its outputs were its targets. That of counts is not zero."""
    if head.term.loss is None:
        return 0.0
    shape = draft.structure.trace.outputs[head.output.index].shape[1:]
    targets = np.reshape(head.term.arrays(batch)[0], (-1, *shape)).astype("float32")
    return loss_value(head.term, batch, targets)


class HeadLoss:
    """Holds the head's inputs for a sample, so that the layers below it run only once.

    Attributes:
        patches: Some of the rows that the head multiplies by its kernel.
        num_rows: How many such rows the training batches have.
        num_examples: In the training and the held-out batches together.
    """

    def __init__(self, draft: Draft, head: Head, most: int) -> None:
        assert draft.sample is not None
        slot = head.slot
        self._structure, self._output, self._slot = draft.structure, head.output, slot
        self._loss, self._read = loss_and_reader(head)
        trace, variables = draft.structure.trace, draft.structure.model.variables
        positions = math.prod(trace.output_shapes[slot.layer]) // slot.shape[-1]
        size = math.prod(trace.input_shapes[slot.layer])
        size += draft.sample.examples.read([0]).example_size
        count = min(MAX_PRODUCTS // (positions * math.prod(slot.shape)), MAX_HELD_VALUES // size)
        sample = draft.sample.natural(min(np.clip(count, MIN_EXAMPLES, MAX_EXAMPLES), most))
        if len(sample) < HELD_OUT_PERIOD:
            raise NoSignal("There are too few examples to check a fit.")
        self.num_examples = len(sample)
        self.num_rows = positions * len(sample) * (HELD_OUT_PERIOD - 1) // HELD_OUT_PERIOD
        batch_size = min(draft.structure.batch_size, len(sample) // HELD_OUT_PERIOD)
        wanted = np.clip(MAX_WHITENED_PRODUCTS // slot.fan_in**2, MAX_PATCHES // 16, MAX_PATCHES)

        batches, patches = [], []
        for part, batch_norms in batch_norm_modes(draft, len(sample)):
            inputs = self._inputs(batch_norms)
            for _, batch, features in measure(draft, sample.examples[part], inputs, batch_size):
                batches.append(self._tensors(batch, features))
                view = Patches(slot.layer, to_numpy(channels_last(slot.layer, features)))
                patches.append(view.sample(wanted * len(batch) // len(sample) + 1, draft.random))
        self.patches = np.concatenate(patches)
        if not np.isfinite(self.patches).all():
            raise ValueError("The head's input features hold NaN or infinity.")
        self._held_out = batches[::HELD_OUT_PERIOD]
        self._training = [batch for i, batch in enumerate(batches) if i % HELD_OUT_PERIOD]
        self._weights = Weights((variable, draft.weights[variable]) for variable in variables)
        self._evaluate: Callable[..., list[Tensor]] = self._of_batch
        if not getattr(draft.structure.model, "run_eagerly", False):
            self._evaluate = compiled_for(variables, self._of_batch)

    def _inputs(self, batch_norms: Sequence[Layer]) -> Callable[[Weights, Any], Tensor]:
        model, layer = self._structure.model, self._slot.layer

        def function(weights: Weights, x: Any) -> Tensor:
            result = forward(model, x, weights, batch_norms=batch_norms, watch=[layer])
            return widen(result.calls[layer][-1].inputs)

        return function

    def _tensors(self, batch: Batch, features: np.ndarray) -> Any:
        return as_tensors((batch.x, features, *self._read(batch)))

    def _hooks(self, features: Tensor) -> list[tuple[Layer, Hook]]:
        def on_features(layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return call(ops.cast(features, layer.compute_dtype))

        # No other kernel reaches the output. A compiler drops them, but PyTorch would run them.
        others = {slot.layer for slot in self._structure.called if slot.is_plain}
        return [
            *((layer, _output_zeros) for layer in others - {self._slot.layer}),
            *((layer, _pass_on) for layer in self._output.norms),  # They will be set to do so.
            (self._slot.layer, on_features),
        ]

    def _of_batch(self, weights: Weights, kernel: Tensor, bias: Tensor, batch: Any) -> list[Tensor]:
        x, features, targets, sample_weight = batch
        slot, layer = self._slot, self._slot.layer
        shape = layer.compute_output_shape(tuple(features.shape))

        def loss_and_probe(values: list[Tensor]) -> Tensor:
            kernel, bias, nudge = values
            changed = weights.updated([slot.kernel], [ops.cast(kernel, slot.kernel.dtype)])
            if layer.bias is not None:
                changed[layer.bias] = ops.cast(bias, layer.bias.dtype)
            result = forward(
                self._structure.model,
                x,
                changed,
                watch=[layer],
                edit=lambda _, response: response + ops.cast(nudge, response.dtype),
                hooks=self._hooks(features),
            )
            output = result.outputs[self._output.index]
            loss = self._loss(targets, output, sample_weight)
            # Uneven weights, since a softmax's plain sum is constant.
            flat = ops.reshape(widen(output), (-1,))
            probe = ops.sum(flat * ops.sin(ops.cumsum(ops.ones_like(flat))))
            return ops.cast(ops.stack([widen(ops.mean(loss)), probe]), "float32")

        values, backward = pullback(loss_and_probe, [kernel, bias, ops.zeros(shape, "float32")])
        of_kernel, of_bias, _ = backward(ops.array([1, 0], "float32"))
        slopes = ops.abs(channels_last(layer, backward(ops.array([0, 1], "float32"))[-1]))
        slopes = ops.mean(ops.reshape(slopes, (-1, bias.shape[0])), axis=0)
        return [values[0], of_kernel, of_bias, slopes]

    def _mean(self, batches: list[Any], kernel: np.ndarray, bias: np.ndarray) -> Evaluation:
        arrays = (kernel.reshape(self._slot.shape), bias)
        head = [ops.convert_to_tensor(np.array(array, "float32")) for array in arrays]
        found = [self._evaluate(self._weights, *head, batch) for batch in batches]
        parts = zip(*tree.map_structure(to_numpy, found), strict=True)
        with np.errstate(invalid="ignore"):  # A long step may overflow.
            value, of_kernel, of_bias, slopes = (np.mean(p, axis=0, dtype="float64") for p in parts)
        return Evaluation(float(value), of_kernel.reshape(kernel.shape), of_bias, slopes)

    def training(self, kernel: np.ndarray, bias: np.ndarray) -> Evaluation:
        return self._mean(self._training, kernel, bias)

    def held_out(self, kernel: np.ndarray, bias: np.ndarray) -> Evaluation:
        return self._mean(self._held_out, kernel, bias)
