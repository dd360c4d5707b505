"""Plans: which priors a model's kernels are drawn from, and the steps that then fit them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from keras_gabor.checks import check_choice, check_count, invalid
from keras_gabor.priors.base import Prior
from keras_gabor.priors.distributions.prior import is_prior_like, to_prior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.solvers.head_priors import PRESETS as HEAD_PRESETS
from keras_gabor.steps import (
    Balance,
    CalibrateStem,
    DrawDepthwise,
    DrawPositions,
    FitHead,
    FitHiddenDense,
    FitHiddenFilters,
    MimicAttention,
    PassChannels,
    SetBatchNorm,
    Step,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A rule for a whole model: priors to draw from, and steps that fit the draw to the data.

    Args:
        rest: The prior of every kernel that has no other. With None, each layer keeps the
            variance of its own initializer.
        stem: The prior of the first convolution.
        head: The preset of the feature-specific head, used where there are targets.
        calibrate: Whether data sets the stem's scales and biases.
        decorrelate: Whether it also mixes the stem's filters, so that their outputs differ.
        num_hidden: How many hidden convolutions the targets turn into discriminant filters.
        steps: Further steps, from `kg.steps` or of your own. One of the same class as
            a step that the settings above ask for takes that step's place.

    Example:
        >>> plan = kg.Plan.from_preset("gabor", num_hidden=0)  # The default, but for one setting.
        >>> priors = kg.initialize(kg.data.paper_cnn((28, 28, 1)), priors=plan)
    """

    rest: Prior | None = dataclasses.field(default_factory=VarianceScalingPrior)
    stem: GaborPrior | None = None
    head: str | None = None
    calibrate: bool = False
    decorrelate: bool = False
    num_hidden: int = 0
    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        for name in ("rest", "stem"):
            prior = getattr(self, name)
            if is_prior_like(prior):
                object.__setattr__(self, name, to_prior(prior))
            elif prior is not None:
                raise invalid(name, "a prior, a TFP distribution or None", prior)
        check_choice("head", self.head, [*HEAD_PRESETS, None])
        check_choice("calibrate", self.calibrate, [True, False])
        check_choice("decorrelate", self.decorrelate, [True, False])
        check_count("num_hidden", self.num_hidden, low=0)
        is_sequence = isinstance(self.steps, list | tuple)
        if not is_sequence or not all(isinstance(step, Step) for step in self.steps):
            raise invalid("steps", "a sequence of steps", self.steps)
        object.__setattr__(self, "steps", tuple(self.steps))

    @classmethod
    def from_preset(cls, name: str = "gabor", **changes: Any) -> "Plan":
        """Return the `"gabor"`, `"paper"`, `"he"` or `"glorot"` plan, with any settings changed."""
        return PLANS[check_choice("name", name, PLANS)].replace(**changes)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def with_steps(self, *steps: Step) -> Self:
        """Return a copy with these steps, each in place of any other of its class."""
        return self.replace(steps=(*self.steps, *steps))

    def without_steps(self, *classes: type[Step]) -> "Plan":
        """Return a copy that leaves out the steps of these classes."""
        kept = [step for step in self.all_steps() if not isinstance(step, classes)]
        return Plan(self.rest, self.stem, steps=tuple(kept))

    def all_steps(self) -> list[Step]:
        """Return the steps that `initialize` applies, in their order."""
        wanted = [
            (self.calibrate, CalibrateStem(self.decorrelate)),
            (self.num_hidden, FitHiddenFilters(self.num_hidden)),
            (self.head or self.calibrate, SetBatchNorm()),
            (self.head, FitHead(self.head or "default")),
        ]
        by_class = {type(step): step for is_wanted, step in wanted if is_wanted}
        by_class.update({type(step): step for step in self.steps})
        return sorted(by_class.values(), key=lambda step: step.stage)


PLANS = {
    "gabor": Plan(
        rest=None,
        stem=GaborPrior(),
        head="default",
        calibrate=True,
        decorrelate=True,
        num_hidden=3,
        steps=(
            DrawDepthwise(),
            PassChannels(),
            MimicAttention(),
            DrawPositions(),
            FitHiddenDense(),
            Balance(),
        ),
    ),
    "paper": Plan(stem=GaborPrior.from_preset("paper"), head="paper"),
    "he": Plan(),
    "glorot": Plan(VarianceScalingPrior.from_preset("glorot")),
}
type Priors = str | Plan | Prior | Mapping[str, Any]


def as_plan(priors: Priors) -> Plan | None:
    """Return the plan that `priors` names, or None for a mapping."""
    if isinstance(priors, Mapping):
        return None
    if is_prior_like(priors):
        return Plan(rest=to_prior(priors))
    plan = PLANS.get(priors) if isinstance(priors, str) else priors
    if not isinstance(plan, Plan):
        expected = f"one of {list(PLANS)}, a plan, a prior, or a mapping from layer to prior"
        raise invalid("priors", expected, priors)
    return plan
