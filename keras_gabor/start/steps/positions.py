"""Finding a transformer's table of positions, and starting it from sinusoids."""

import dataclasses
import math
from typing import override

import numpy as np
from keras import Layer, Variable

from keras_gabor.backend import Shape
from keras_gabor.checks import check_number
from keras_gabor.network.initializers import WhiteNoise, initializer_of, white_noise
from keras_gabor.network.kinds import is_channels_first, kind_of
from keras_gabor.network.signs import UNLIKE_NOISE, z_score
from keras_gabor.network.slots import Slot, own_weights
from keras_gabor.priors.positions import PositionPrior
from keras_gabor.start.draft import Draft, Step
from keras_gabor.start.passes import activations

MAX_EXTRA_TOKENS = 8  # A class token, and perhaps a few registers.
NUM_EXAMPLES = 32
UNMEASURED_STDDEV = 0.5  # Between that of a stem on standardized pixels and on those in [0, 1].


@dataclasses.dataclass(frozen=True)
class DrawPositions(Step):
    """Draws a table of positions from a `PositionPrior`.

    The table is a weight of white noise, in an `Embedding` or a layer of your own, with a row as
    wide as the stem's output for each of the stem's positions.

    Args:
        amplitude: As a multiple of the standard deviation of the stem's output.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.DrawPositions(amplitude=0.5))
    """

    amplitude: float = 1.0

    def __post_init__(self) -> None:
        check_number("amplitude", self.amplitude, 0, above=True)

    @override
    def apply(self, draft: Draft) -> None:
        layers = [layer for layer in draft.structure.layers.values() if layer in draft.fresh]
        holders = [layer for layer in layers if kind_of(layer).name in ("embedding", "other")]
        for stem in (stem for stem in draft.stems if stem.is_direct):
            grid = _grid(draft, stem)
            for layer in holders:
                for weight in own_weights(layer):
                    if _is_table(draft, layer, weight, grid, stem.shape[-1]):
                        prior = PositionPrior(grid, self.amplitude * _stddev(draft, stem))
                        draft.assign(weight, prior.sample(weight.shape, seed=draft.random))
                        draft.note(layer, "drawn", f"positions on a grid of {grid}")


def _grid(draft: Draft, stem: Slot) -> Shape:
    shape = draft.structure.trace.output_shapes[stem.layer]
    grid = shape[2:] if is_channels_first(stem.layer) else shape[1:-1]
    side = math.isqrt(math.prod(grid))
    # A Dense stem gets an image's patches in one row.
    return (side, side) if stem.kind.name == "dense" and grid == (side * side,) else grid


def _is_table(draft: Draft, layer: Layer, weight: Variable, grid: Shape, width: int) -> bool:
    shape = tuple(weight.shape)
    if len(shape) < 2 or shape[-1] != width or math.prod(grid) < 4 or not weight.trainable:
        return False
    if not 0 <= math.prod(shape[:-1]) - math.prod(grid) <= MAX_EXTRA_TOKENS:
        return False
    if (initializer := initializer_of(layer, weight)) is not None:
        return kind_of(layer).name == "embedding" and white_noise(initializer, shape) is not None
    values = draft.value(weight).reshape(-1, width)
    is_kernel = weight.name == "kernel"
    if is_kernel or not values.std():
        return False
    return z_score(WhiteNoise(values.std()), values) < UNLIKE_NOISE


def _stddev(draft: Draft, stem: Slot) -> float:
    if draft.sample is None:
        return UNMEASURED_STDDEV
    batches = activations(draft, stem, draft.sample.natural(NUM_EXAMPLES).examples)
    return float(np.mean([seen.responses.std() for seen in batches]))
