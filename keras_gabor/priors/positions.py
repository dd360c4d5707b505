"""A transformer's table of positions."""

import dataclasses
import math
from typing import override

import numpy as np

from keras_gabor.backend import Shape
from keras_gabor.checks import check_number, check_shape
from keras_gabor.priors.base import per_shape, register
from keras_gabor.priors.configs import settle
from keras_gabor.priors.normal import NormalPrior


@register
@dataclasses.dataclass(frozen=True)
class PositionPrior(NormalPrior):
    """A Gaussian over a table of positions, `(..., tokens, width)`, centred on sinusoids.

    Nearby tokens then start with like vectors. The last tokens fill the grid, row by row. Any
    before them, such as a class token, are centred on zero.

    Args:
        grid: How many tokens lie along each axis, such as `(14, 14)` for the patches of an image.
        amplitude: Of the sinusoids. It should be near the tokens' own standard deviation.
        stddev: Each weight's standard deviation about its sinusoid, as a share of `amplitude`.
        base: Frequencies fall from one radian a token to about `1 / base`.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> start = kg.PriorInitializer(kg.PositionPrior((8, 8)))
        >>> positions = keras.layers.Embedding(64, 48, embeddings_initializer=start)

    Source: Vaswani et al., "Attention Is All You Need" (2017).
    """

    grid: Shape
    amplitude: float = 1.0
    stddev: float = 0.1
    base: float = 10_000.0

    def __post_init__(self) -> None:
        settle(
            self,
            grid=check_shape(self.grid, "grid"),
            amplitude=check_number("amplitude", self.amplitude, 0, above=True),
            stddev=check_number("stddev", self.stddev, 0, above=True),
            base=check_number("base", self.base, 1),
        )

    def mean(self, shape: Shape) -> np.ndarray:
        """Compute the sinusoids.

        Args:
            shape: The table's shape.

        Returns:
            A float32 array of that shape.

        Raises:
            ValueError: If the table has fewer tokens than the grid.
        """
        count, num_cells = math.prod(shape[:-1]), math.prod(self.grid)
        if count < num_cells:
            raise ValueError(
                f"A grid of {self.grid} needs a table of at least {num_cells} tokens. "
                f"Received: shape={tuple(shape)}"
            )
        cells = np.indices(self.grid).reshape(len(self.grid), -1).T
        # The columns go through sine and cosine, then the axes, and then the frequencies.
        waves, is_cosine = np.divmod(np.arange(shape[-1]), 2)
        levels, axes = np.divmod(waves, len(self.grid))
        frequencies = self.base ** (-levels / (levels[-1] + 1))
        table = np.zeros((count, shape[-1]), "float32")
        table[-num_cells:] = np.sin(cells[:, axes] * frequencies + is_cosine * math.pi / 2)
        return self.amplitude * table.reshape(shape)

    @override
    @per_shape
    def _moments(self, shape: Shape) -> tuple[np.ndarray, float]:
        return self.mean(shape), self.stddev * self.amplitude
