"""Starting attention as it ends up in trained vision transformers."""

import dataclasses
import math
from typing import override

import numpy as np
from keras import Layer

from keras_gabor.checks import check_number
from keras_gabor.internals import attention_projections
from keras_gabor.network.initializers import white_noise
from keras_gabor.start.draft import Draft, Step


def _orthonormal(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    """A random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    tall = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))[0]
    return tall if rows >= columns else tall.T


@dataclasses.dataclass(frozen=True)
class MimicAttention(Step):
    """Makes tokens attend to those like themselves, and subtract what they find there.

    In each head, query times key is near a multiple of the identity on a random subspace. Value
    times output is near a negative multiple. It applies to models that have a stem.

    Args:
        likeness: The multiple in query times key.
        contrast: The negative of that in value times output.
        noise: How much of each product is noise, against its multiple of the identity.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset("gabor").with_steps(kg.steps.MimicAttention(noise=0.5))

    Source: Trockman and Kolter, "Mimetic Initialization of Self-Attention Layers" (2023).
    """

    likeness: float = 1.0
    contrast: float = 0.4
    noise: float = 0.7

    def __post_init__(self) -> None:
        for name in ("likeness", "contrast", "noise"):
            check_number(name, getattr(self, name), 0)

    @override
    def apply(self, draft: Draft) -> None:
        for layer in draft.structure.of_kind("attention") if draft.stems else ():
            parts = attention_projections(layer)
            if all(_is_replaceable(draft, part) for part in parts):
                self._set(draft, *parts)

    def _paired(self, basis: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return basis + self.noise * basis.std() * random.standard_normal(basis.shape)

    def _set(self, draft: Draft, *parts: Layer) -> None:
        query, key, value, output = (part.kernel for part in parts)
        width, num_heads, depth = query.shape
        if key.shape[0] != width or value.shape[0] != width or output.shape[2:] != (width,):
            return  # It attends to other things than its own tokens.
        random = draft.random
        group = num_heads // key.shape[1]  # In grouped attention, several heads share a key.
        keys = np.stack([_orthonormal(width, depth, random) for _ in range(key.shape[1])], axis=1)
        values = _orthonormal(width, math.prod(value.shape[1:]), random).reshape(value.shape)
        outputs = np.moveaxis(values.repeat(group, axis=1), 0, -1) / group
        draft.assign(key, math.sqrt(self.likeness) * keys)
        draft.assign(query, math.sqrt(self.likeness) * self._paired(keys.repeat(group, 1), random))
        draft.assign(value, math.sqrt(self.contrast) * values)
        draft.assign(output, -math.sqrt(self.contrast) * self._paired(outputs, random))
        for part in parts:
            draft.note(part, "drawn", "attention near the identity")


def _is_replaceable(draft: Draft, part: Layer) -> bool:
    is_fresh = part in draft.fresh
    return is_fresh and white_noise(part.kernel_initializer, part.kernel.shape) is not None
