"""What the diagnostics return."""

import dataclasses
import math
from typing import Any, override

import numpy as np


def standard_error(values: np.ndarray) -> np.ndarray:
    """Over the first axis. NaN for a single value, which says nothing of the spread."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)[()]
    return values.std(axis=0, ddof=1) / np.sqrt(len(values))


def plain(value: object) -> Any:
    """Return JSON's types. It has no NaN or infinity, so those become None."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A mean over draws.

    Attributes:
        values: One value for each draw.
        mean: Their mean.
        stderr: The standard error of that mean.

    Example:
        >>> kg.diagnostics.Estimate(np.array([1.0, 3.0]))
        2.000 ± 1.000 (2 draws)
    """

    values: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(axis=0)

    @property
    def stderr(self) -> np.ndarray:
        return standard_error(self.values)

    def __float__(self) -> float:
        return float(self.mean)

    @override
    def __repr__(self) -> str:
        return f"{self.mean:.3f} ± {self.stderr:.3f} ({len(self.values)} draws)"

    def to_dict(self) -> dict[str, Any]:
        """Export the result.

        Returns:
            Plain data, ready for `json.dump`.
        """
        return plain({"mean": self.mean, "stderr": self.stderr, **vars(self)})
