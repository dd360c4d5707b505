"""Measuring the tail: whatever lies between a head and the model's output."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

# Maps a value for each of the head's channels to the mean of each of the output's.
type Response = Callable[[np.ndarray], np.ndarray]

TOLERANCE = 0.05  # Loose enough for bfloat16.
STEEP = 30.0  # A large gain saturates a link, so a second try uses probes this much smaller.


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Tail:
    """The output is `link(gain * z + offset)`, for a head that outputs `z` before its activation.

    Attributes:
        link: `"linear"`, `"sigmoid"`, `"softmax"`, `"log_softmax"`, or `"other"` if none fits.
    """

    link: str
    gain: np.ndarray
    offset: np.ndarray

    @property
    def is_bare(self) -> bool:
        """Whether the link is all that there is."""
        return self.link != "other" and bool(np.all(self.gain == 1)) and not self.offset.any()


def _explain(link: str, probes: np.ndarray, outputs: np.ndarray) -> tuple[float, Any, Any]:
    """Return how badly `link` explains the outputs, with the best gain and offset."""
    totals = (outputs if link == "softmax" else np.exp(outputs)).sum(axis=1)
    if link.endswith("softmax") and not np.allclose(totals, 1, atol=TOLERANCE):
        return np.inf, None, None
    undo = {"sigmoid": scipy.special.logit, "softmax": np.log}.get(link, np.asarray)
    values = undo(outputs)
    if link.endswith("softmax"):  # It hides any shift that all channels share.
        probes, values = _centred(probes), _centred(values)
    offset, changes = values[0], values[1:] - values[0]
    axis = None if link.endswith("softmax") else 0
    gain = np.sum(changes * probes[1:], axis) / np.sum(probes[1:] ** 2, axis)
    error = np.max(np.abs(changes - gain * probes[1:]) / np.abs(gain * probes).max(axis))
    # Rounding errors would otherwise pass for a gain or an offset.
    gain = np.where(np.abs(gain - 1) < TOLERANCE / 2, 1.0, gain) * np.ones(len(offset))
    offset = np.where(np.abs(offset) < TOLERANCE / 5 * np.abs(gain), 0.0, offset)
    return float(np.nan_to_num(error, nan=np.inf)), gain, offset


def _best_link(respond: Response, probes: np.ndarray, links: tuple[str, ...]) -> Tail | None:
    outputs = np.array([respond(probe) for probe in probes], "float64")
    with np.errstate(all="ignore"):
        fits = {link: _explain(link, probes, outputs) for link in links}
    # Of links that fit about equally well, the first is taken.
    link = min(links, key=lambda link: max(fits[link][0], 1e-3))
    error, gain, offset = fits[link]
    return Tail(link, gain, offset) if error < TOLERANCE else None


def measure_tail(respond: Response, width: int) -> Tail:
    direction = np.linspace(1, 0.6, width) * (-1.0) ** np.arange(width)
    probes = np.outer([0, 1, -3], direction)
    if tail := _best_link(respond, probes, ("softmax", "log_softmax", "linear", "sigmoid")):
        return tail
    tail = _best_link(respond, probes / STEEP, ("softmax", "sigmoid"))
    # Any smooth function looks like a gentle link from this close.
    if tail and np.abs(tail.gain).min() > 3:
        return tail
    return Tail("other", np.ones(width), np.zeros(width))
