"""The settings of a Gabor prior's density."""

import dataclasses
import math

from keras_gabor.backend import Shape
from keras_gabor.checks import check_choice, check_count, check_number, invalid
from keras_gabor.priors.configs import settle

MAX_KINDS = 32  # Each kind costs a pass over all components.
NUM_GAUSSIAN_COMPONENTS = 256  # Saved penalties depend on it.


@dataclasses.dataclass(frozen=True)
class GaborDensity:
    """The density of a `GaborPrior`. It does not change the prior's `sample`.

    Args:
        num_components: The number of Gabor shapes in the mixture. By default a polar density has
            from 64 to 512, more for larger filters, and a Gaussian one has 256.
        slack: The typical share of a filter's power that lies off its Gabor, one for each noise
            level. A prior whose `noise` is above zero uses that one level instead.
        length: The correlation length of what lies off the Gabor, in pixels.
        taper: How fast that residual fades from the filter's centre.
        kinds: Set by `GaborPrior.fit`, in place of `slack`. Each row is a weight and four shares
            of the power: grey signal, colour signal, grey noise and colour noise.
        family: In a `"polar"` density, a filter's shape and size are independent, so a filter
            cannot escape the penalty by shrinking. A `"gaussian"` one is a mixture of Gaussians.
            Only that has several noise levels, `length`, `taper` and `kinds`, so it is the
            default where one of those is given.

    Raises:
        ValueError: If a setting is out of its range, or is one that the `family` lacks.

    Example:
        >>> prior = kg.GaborPrior(density=kg.GaborDensity(slack=(0.05, 0.5)))
        >>> prior.density.family
        'gaussian'
    """

    num_components: int | None = None
    slack: tuple[float, ...] = (0.1,)
    length: float = 0.0
    taper: float = 0.0
    kinds: tuple[tuple[float, ...], ...] = ()
    family: str | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.slack, "__len__") and 0 < len(self.slack) <= MAX_KINDS):
            raise invalid("slack", f"a sequence of 1 to {MAX_KINDS} numbers", self.slack)
        if len(self.kinds) > MAX_KINDS or any(len(row) != 5 for row in self.kinds):
            raise invalid("kinds", f"at most {MAX_KINDS} rows of 5 numbers", self.kinds)
        settle(
            self,
            slack=tuple(check_number("slack", share, 0, 1, above=True) for share in self.slack),
            length=check_number("length", self.length, 0, 1000),
            taper=check_number("taper", self.taper, 0, 20),
            kinds=tuple(
                tuple(check_number("kinds", item, 0, above=True) for item in row)
                for row in self.kinds
            ),
        )
        needs_gaussians = len(self.slack) > 1 or self.length or self.taper or self.kinds
        if self.family is None:
            settle(self, family="gaussian" if needs_gaussians else "polar")
        check_choice("family", self.family, ["polar", "gaussian"])
        if needs_gaussians and self.family == "polar":
            expected = "'gaussian' with several noise levels, `length`, `taper` or `kinds`"
            raise invalid("family", expected, self.family)
        if self.num_components is not None:
            count = check_count("num_components", self.num_components, 1, 16384)
            settle(self, num_components=count)
        elif self.family == "gaussian":
            settle(self, num_components=NUM_GAUSSIAN_COMPONENTS)


def count_components(density: GaborDensity, size: Shape) -> int:
    """Return the number of components for filters of this size.

    A filter can tell apart about as many waves as it has pixels. A 1D one needs more components,
    since few of them are fine. Saved penalties depend on this rule.
    """
    return density.num_components or min(max(math.prod(size), 3 * max(size), 64), 512)
