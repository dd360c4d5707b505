"""A model's outputs: their shapes and links, and what lies between each and its head."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.network.flow import Flow
from keras_gabor.network.hooks import Hooks, linear_call
from keras_gabor.network.kinds import is_channels_first
from keras_gabor.network.slots import Slot
from keras_gabor.network.tails import Response, Tail, measure_tail
from keras_gabor.network.traces import Trace


@dataclasses.dataclass(frozen=True)
class Output:
    """One of a model's outputs.

    Attributes:
        path: Where it stands in the model's list or dict of outputs.
        shape: Its shape after the batch, with channels last.
        is_channels_first: Whether the model gives it with channels first.
        link: `"softmax"`, `"sigmoid"` or `"linear"`.
        head: The layer that alone leads to it, if there is one.
        tail: What follows that layer.
        norms: The batch norm layers in the tail, which `tail` leaves out.
        has_skip: Whether the model's input reaches it past every kernel, as in a denoiser.
        pools_unevenly: Whether the tail pools the head's positions by other than their mean.
    """

    name: str
    path: tuple[Any, ...]
    shape: Shape
    is_channels_first: bool = False
    link: str = "linear"
    head: Slot | None = None
    tail: Tail | None = None
    norms: tuple[Any, ...] = ()
    has_skip: bool = False
    pools_unevenly: bool = False

    @property
    def is_bare_link(self) -> bool:
        """Whether it is one row an example, with only a softmax or a sigmoid after its head."""
        is_plain = self.tail is not None and self.tail.is_bare and not (self.norms or self.has_skip)
        return is_plain and self.link != "linear" and len(self.shape) == 1


def _name(flow: Flow, index: int) -> str:
    """An output goes by its key in a dict, or else by its layer's name, as in `compile`."""
    path = flow.trace.paths[index]
    names = getattr(flow.model, "output_names", None) or []
    if len(names) == len(flow.trace.outputs) and not any(isinstance(key, str) for key in path):
        return names[index]
    return "/".join(map(str, path))


def _has_channels_first(flow: Flow, shape: Shape, head: Slot | None) -> bool:
    if len(shape) <= 2:
        return False
    last_layer_has = any(is_channels_first(slot.layer) for slot in flow.called[-1:])
    if head is None:
        return last_layer_has
    width = head.shape[-1]
    return shape[1] == width and (shape[-1] != width or last_layer_has)


def _pools_unevenly(flow: Flow, head: Slot, respond: Response) -> bool:
    """Values whose mean is zero in each channel change nothing under an average."""
    shape = flow.tracer.output_shapes[id(head.caller)]
    channel_axis = 1 if is_channels_first(head.layer) else len(shape) - 1
    ripple = np.random.default_rng(0).standard_normal(shape)
    ripple -= ripple.mean(tuple(np.delete(range(len(shape)), channel_axis)), keepdims=True)
    flat = respond(np.zeros(head.shape[-1]))
    return not np.allclose(respond(ripple), flat, rtol=0.02, atol=0.02)


def describe_output(flow: Flow, index: int, head: Slot | None) -> Output:
    is_first = _has_channels_first(flow, flow.trace.outputs[index].shape, head)

    def arranged(trace: Trace) -> np.ndarray:
        values = np.moveaxis(trace.outputs[index], 1, -1) if is_first else trace.outputs[index]
        is_squeezed = values.ndim == 1 or (head is not None and values.shape[-1] != head.shape[-1])
        return values[..., None] if is_squeezed else values

    values = arranged(flow.trace)
    link = _link_by_range(values)
    output = Output(_name(flow, index), flow.trace.paths[index], values.shape[1:], is_first, link)
    if head is None:
        return output
    norms, width = flow.norms_after(head), head.shape[-1]

    def respond(given: np.ndarray) -> np.ndarray:
        trace = flow.tracer(given={id(head.caller): given}, skipped=norms)
        return arranged(trace).reshape(-1, width).mean(axis=0)

    tail = measure_tail(respond, width)
    if tail.link in ("softmax", "sigmoid"):
        link = tail.link
    elif (tail.link, link) != ("other", "softmax"):  # A softmax shows, whatever precedes it.
        link = "linear"
    is_pooled = math.prod(flow.tracer.output_shapes[id(head.caller)]) > values.size == width
    return dataclasses.replace(
        output,
        link=link,
        head=head,
        tail=tail,
        norms=norms,
        has_skip=flow.has_skip(index),
        pools_unevenly=is_pooled and _pools_unevenly(flow, head, respond),
    )


def read_logits(outputs: list[Output], call_model: Callable[[Hooks], Any]) -> list[Tensor]:
    """Return each output as it was before its softmax or sigmoid, with channels last."""
    found = {}

    def keep(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        found[id(layer)] = linear_call(layer, call, *args, **kwargs)
        return layer.activation(found[id(layer)])

    # A link rounds large logits away, so read them at the head where nothing else follows it.
    heads = [
        output.head.layer if output.head and output.is_bare_link else None for output in outputs
    ]
    values = tree.flatten(call_model([(layer, keep) for layer in heads if layer is not None]))
    results = []
    for output, head, value in zip(outputs, heads, values, strict=True):
        at_head = found.get(id(head))
        if at_head is not None and all(side == 1 for side in at_head.shape[1:-1]):
            results.append(ops.reshape(widen(at_head), (-1, *output.shape)))
            continue
        logits = _undo_link(output.link, widen(value))
        logits = ops.moveaxis(logits, 1, -1) if output.is_channels_first else logits
        results.append(logits if len(logits.shape) > len(output.shape) else logits[..., None])
    return results


def _link_by_range(values: np.ndarray) -> str:
    """Guess the link from an output. The noise that led to it spans far more than 0 to 1."""
    if values.min() < 0 or values.max() > 1:
        return "linear"
    sums_to_one = np.allclose(values.sum(axis=-1), 1, atol=0.01)
    return "softmax" if sums_to_one and values.shape[-1] > 1 else "sigmoid"


def _undo_link(link: str, values: Tensor) -> Tensor:
    if link == "linear":
        return values
    logs = ops.log(ops.maximum(values, 1e-30))
    return logs if link == "softmax" else logs - ops.log(ops.maximum(1 - values, 1e-7))
