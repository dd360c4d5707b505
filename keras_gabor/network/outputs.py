"""A model's outputs: their shapes and links, and what lies between each and its head."""

import dataclasses
import math

import numpy as np
from keras import Layer, ops, tree

from keras_gabor.backend import Shape, Tensor, widen
from keras_gabor.network.flow import Flow
from keras_gabor.network.forward import Pass
from keras_gabor.network.kinds import is_channels_first
from keras_gabor.network.patches import nearest
from keras_gabor.network.slots import Slot
from keras_gabor.network.tails import Response, Tail, measure_tail
from keras_gabor.network.traces import Trace

MIN_LIKENESS = 0.7  # Bilinear resizing keeps more of a random pattern's correlation than this.


@dataclasses.dataclass(frozen=True)
class Output:
    """One of a model's outputs.

    Attributes:
        index: Where it stands among the model's flattened outputs.
        shape: Its shape after the batch, with channels last.
        is_channels_first: Whether the model gives it with channels first.
        link: `"softmax"`, `"sigmoid"` or `"linear"`.
        head: The layer that alone leads to it, if there is one.
        tail: What follows that layer, or None if its units are not the output's channels.
        norms: The batch norm layers in the tail, which `tail` leaves out.
        has_skip: Whether the model's input reaches it past every kernel, as in a denoiser.
        mixes_positions: Whether the tail does more to the head's positions than to resize them or
            to take their mean.
    """

    name: str
    index: int
    shape: Shape
    is_channels_first: bool = False
    link: str = "linear"
    head: Slot | None = None
    tail: Tail | None = None
    norms: tuple[Layer, ...] = ()
    has_skip: bool = False
    mixes_positions: bool = False

    @property
    def is_bare_link(self) -> bool:
        """Whether it is one row an example, with only a softmax or a sigmoid after its head."""
        is_plain = self.tail is not None and self.tail.is_bare and not (self.norms or self.has_skip)
        return is_plain and self.link != "linear" and len(self.shape) == 1

    def arranged(self, values: Tensor) -> Tensor:
        """Give the model's values of this output their channels last, even if they have none."""
        values = ops.moveaxis(values, 1, -1) if self.is_channels_first else values
        return values if len(values.shape) > len(self.shape) else values[..., None]


def _name(flow: Flow, index: int) -> str:
    """An output goes by its key in a dict, or else by its layer's name, as in `compile`."""
    path, _ = tree.flatten_with_path(flow.trace.prediction)[index]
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
    shape = flow.trace.output_shapes[head.caller]
    channel_axis = 1 if is_channels_first(head.layer) else len(shape) - 1
    ripple = np.random.default_rng(0).standard_normal(shape)
    ripple -= ripple.mean(tuple(np.delete(range(len(shape)), channel_axis)), keepdims=True)
    flat = respond(np.zeros(head.shape[-1]))
    return not np.allclose(respond(ripple), flat, rtol=0.02, atol=0.02)


def _moves_positions(head: Slot, shape: Shape, outputs_for: Response) -> bool:
    """Whether a pattern in the head's first channel is lost, as after a transpose or a crop."""
    given = np.zeros(shape)
    pattern = given[:, 0] if is_channels_first(head.layer) else given[..., 0]
    pattern[:] = np.random.default_rng(0).uniform(-1, 1, pattern.shape)
    found = outputs_for(given)[..., 0]
    sources = nearest(np.arange(found.size), found.shape, pattern.shape)
    if sources is None:
        return True
    with np.errstate(all="ignore"):
        return not abs(np.corrcoef(pattern.ravel()[sources], found.ravel())[0, 1]) > MIN_LIKENESS


def describe_output(flow: Flow, index: int, head: Slot | None) -> Output:
    is_first = _has_channels_first(flow, flow.trace.outputs[index].shape, head)

    def arranged(trace: Trace) -> np.ndarray:
        values = np.moveaxis(trace.outputs[index], 1, -1) if is_first else trace.outputs[index]
        is_squeezed = values.ndim == 1 or (head is not None and values.shape[-1] != head.shape[-1])
        return values[..., None] if is_squeezed else values

    values = arranged(flow.trace)
    link = _link_by_range(values)
    output = Output(_name(flow, index), index, values.shape[1:], is_first, link)
    if head is None:
        return output
    norms, width = flow.norms_after(head), head.shape[-1]

    def outputs_for(given: np.ndarray) -> np.ndarray:
        return arranged(flow.tracer(given={head.caller: given}, skipped=norms))

    def respond(given: np.ndarray) -> np.ndarray:
        return outputs_for(given).reshape(-1, width).mean(axis=0)

    tail = measure_tail(respond, width)
    if tail.link in ("softmax", "sigmoid"):
        link = tail.link
    elif (tail.link, link) != ("other", "softmax"):  # A softmax shows, whatever precedes it.
        link = "linear"
    head_shape = flow.trace.output_shapes[head.caller]
    if values.size > width:
        mixes_positions = _moves_positions(head, head_shape, outputs_for)
    else:
        mixes_positions = math.prod(head_shape) > width and _pools_unevenly(flow, head, respond)
    return dataclasses.replace(
        output,
        link=link,
        head=head,
        tail=tail,
        norms=norms,
        has_skip=flow.has_skip(index),
        mixes_positions=mixes_positions,
    )


def read_logits(output: Output, values: Tensor, result: Pass) -> Tensor:
    """Return an output as it was before its softmax or sigmoid, with channels last."""
    # A link rounds large logits away, so read them at the head where nothing else follows it.
    if output.head and output.is_bare_link:
        response = result.calls[output.head.layer][-1].response
        if all(side == 1 for side in response.shape[1:-1]):
            return ops.reshape(widen(response), (-1, *output.shape))
    return output.arranged(_undo_link(output.link, widen(values)))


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
