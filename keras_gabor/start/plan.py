"""Plans: which priors a model's kernels are drawn from, and the steps that then fit them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from keras_gabor.checks import check_choice, check_count, invalid
from keras_gabor.priors.base import Prior
from keras_gabor.priors.distributions.prior import is_prior_like, to_prior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.start.draft import Step
from keras_gabor.start.solvers.head_priors import PRESETS as HEAD_PRESETS
from keras_gabor.start.steps.attention import MimicAttention
from keras_gabor.start.steps.balance import Balance
from keras_gabor.start.steps.batch_norm import SetBatchNorm
from keras_gabor.start.steps.dense import FitHiddenDense
from keras_gabor.start.steps.depth import ShiftBatchNorm
from keras_gabor.start.steps.depthwise import DrawDepthwise, PassChannels
from keras_gabor.start.steps.embeddings import FitEmbeddings
from keras_gabor.start.steps.head import FitHead
from keras_gabor.start.steps.hidden import FitHiddenFilters
from keras_gabor.start.steps.positions import DrawPositions
from keras_gabor.start.steps.stem import CalibrateStem
from keras_gabor.start.steps.tables import CalibrateDense

# The settings of a plan that turn a step on or off.
SWITCHES = {"calibrate": CalibrateStem, "num_hidden": FitHiddenFilters, "head": FitHead}
# Those that stand for a field of a step.
FIELDS = {
    "decorrelate": (CalibrateStem, "decorrelate"),
    "num_hidden": (FitHiddenFilters, "num_layers"),
    "head": (FitHead, "preset"),
}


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
        omitted: The classes of steps to leave out, though the settings above ask for them.

    Raises:
        ValueError: If a setting is not valid.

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
    omitted: tuple[type[Step], ...] = ()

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
        if not all(isinstance(each, type) and issubclass(each, Step) for each in self.omitted):
            raise invalid("omitted", "classes of steps", self.omitted)
        object.__setattr__(self, "omitted", tuple(self.omitted))

    @classmethod
    def from_preset(cls, name: str = "gabor", **changes: Any) -> "Plan":
        """Start from a named plan.

        Args:
            name: `"gabor"`, `"paper"`, `"he"` or `"glorot"`.
            **changes: As in `replace`.

        Returns:
            The plan.

        Raises:
            ValueError: If there is no such plan, or a setting is not valid.
        """
        return PLANS[check_choice("name", name, PLANS)].replace(**changes)

    def replace(self, **changes: Any) -> Self:
        """Change some settings. Each overrules an earlier `with_steps` or `without_steps`.

        Args:
            **changes: Any of the plan's arguments.

        Returns:
            A new plan.

        Raises:
            ValueError: If a setting is not valid.
        """
        plan = dataclasses.replace(self, **changes)
        switched = {kind: changes[name] for name, kind in SWITCHES.items() if name in changes}
        omitted = [kind for kind in plan.omitted if kind not in switched]
        if "steps" in changes:
            return dataclasses.replace(plan, omitted=tuple(omitted))
        steps = []
        for step in plan.steps:
            if not switched.get(type(step), True):
                continue
            fields = {
                field: changes[name]
                for name, (kind, field) in FIELDS.items()
                if name in changes and type(step) is kind
            }
            steps.append(dataclasses.replace(step, **fields) if fields else step)
        return dataclasses.replace(plan, steps=tuple(steps), omitted=tuple(omitted))

    def with_steps(self, *steps: Step) -> Self:
        """Add steps, each in place of any other of its class.

        Args:
            *steps: From `kg.steps`, or your own.

        Returns:
            A new plan.

        Raises:
            ValueError: If one is not a step.
        """
        return self.replace(steps=(*self.steps, *steps))

    def without_steps(self, *classes: type[Step]) -> Self:
        """Leave steps out.

        Args:
            *classes: Their classes.

        Returns:
            A new plan.

        Raises:
            ValueError: If one is not a class of step.
        """
        plan = self.replace(omitted=(*self.omitted, *classes))
        return plan.replace(steps=[step for step in self.steps if not isinstance(step, classes)])

    def all_steps(self) -> list[Step]:
        """List the steps that `initialize` applies.

        Returns:
            The steps, in their order.
        """
        wanted = [
            (self.calibrate, CalibrateStem(self.decorrelate)),
            (self.num_hidden, FitHiddenFilters(self.num_hidden)),
            (self.head or self.calibrate, SetBatchNorm()),
            (self.head, FitHead(self.head or "default")),
        ]
        implied = [step for is_wanted, step in wanted if is_wanted]
        implied = [step for step in implied if not isinstance(step, self.omitted)]
        by_class = {type(step): step for step in (*implied, *self.steps)}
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
            FitEmbeddings(),
            DrawDepthwise(),
            PassChannels(),
            MimicAttention(),
            DrawPositions(),
            ShiftBatchNorm(),
            CalibrateDense(),
            FitHiddenDense(),
            Balance(),
        ),
    ),
    "paper": Plan(stem=GaborPrior.from_preset("paper"), head="paper"),
    "he": Plan(),
    "glorot": Plan(VarianceScalingPrior.from_preset("glorot")),
}
type Priors = str | Plan | Prior | Mapping[str, Any]


def as_plan(priors: Priors) -> Plan:
    """Return the plan that `priors` stands for, if it is not a mapping."""
    if is_prior_like(priors):
        return Plan(rest=to_prior(priors))
    plan = PLANS.get(priors) if isinstance(priors, str) else priors
    if not isinstance(plan, Plan):
        expected = f"one of {list(PLANS)}, a plan, a prior, or a mapping from layer to prior"
        raise invalid("priors", expected, priors)
    return plan
