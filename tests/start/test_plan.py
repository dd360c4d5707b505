import dataclasses

import numpy as np
import pytest
from helpers import stack, value
from keras import layers

import keras_gabor as kg
from keras_gabor.steps import Balance, CalibrateStem, FitHead, FitHiddenFilters, SetBatchNorm

DEFAULT = kg.Plan.from_preset("gabor")


def step_of(plan, kind):
    return next((step for step in plan.all_steps() if isinstance(step, kind)), None)


def test_a_setting_acts_after_steps_are_left_out():
    plan = DEFAULT.without_steps(Balance, SetBatchNorm).replace(num_hidden=0)
    assert not any(step_of(plan, kind) for kind in (Balance, SetBatchNorm, FitHiddenFilters))
    assert len(plan.all_steps()) == len(DEFAULT.all_steps()) - 3


def test_a_setting_overrules_what_was_done_to_its_own_step():
    assert step_of(DEFAULT.without_steps(FitHead).replace(head="paper"), FitHead).preset == "paper"
    plan = DEFAULT.with_steps(FitHiddenFilters(noise=0.5), CalibrateStem(floor=0.5))
    changed = plan.replace(num_hidden=1, decorrelate=False)
    assert step_of(changed, FitHiddenFilters) == FitHiddenFilters(1, noise=0.5)
    assert step_of(changed, CalibrateStem) == CalibrateStem(False, floor=0.5)
    assert step_of(plan.replace(calibrate=False), CalibrateStem) is None


def test_the_last_word_on_a_step_counts():
    plan = DEFAULT.without_steps(FitHead).with_steps(FitHead("paper"))
    assert step_of(plan, FitHead) == FitHead("paper")
    assert step_of(plan.without_steps(FitHead), FitHead) is None
    with pytest.raises(ValueError, match="classes of steps"):
        DEFAULT.without_steps(Balance())


@pytest.mark.parametrize("priors", ["gabor", "paper", "glorot", kg.VarianceScalingPrior(3.0)])
def test_priors_means_the_same_for_a_start_and_a_penalty(priors):
    upright = kg.GaborInitializer(kg.GaborPrior(orientation=0.0))
    body = [layers.Conv2D(4, 5, kernel_initializer=upright), layers.Flatten()]
    model = stack(*body, layers.Dense(8, kernel_initializer="lecun_normal"), layers.Dense(2))
    kg.regularize(model, priors, num_examples=10)
    dense_and_conv = [layer for layer in model.layers if layer.weights]
    penalized = {layer.name: layer.kernel_regularizer.prior for layer in dense_and_conv}
    assert kg.initialize(model, priors=priors) == penalized


def test_a_step_of_your_own_needs_only_public_names(fashion):
    @dataclasses.dataclass(frozen=True)
    class Standardize(kg.steps.Step):
        stage = kg.steps.Stage.WHOLE

        def apply(self, draft: kg.steps.Draft):
            examples = draft.sample.natural(300).examples
            for slot in draft.priors:
                seen = kg.steps.activations(draft, slot, examples)
                stddev = np.concatenate([each.responses for each in seen]).std()
                draft.set_kernel(slot, draft.kernel(slot) / stddev)

    model = stack(layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(10))
    kg.initialize(model, fashion[0][0], priors=kg.Plan(steps=[Standardize()]))
    assert value(model(fashion[0][0])).std() == pytest.approx(1, rel=1e-3)
