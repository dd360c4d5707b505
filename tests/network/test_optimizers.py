import keras
import pytest
from helpers import assert_same, stack, trained, value
from keras import layers, optimizers

import keras_gabor as kg
from keras_gabor.network.optimizers import is_adaptive

# Every optimizer that this Keras has, but for the base class and those that wrap others.
PLAIN = [
    name
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer)
    if name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


class Signs(optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(keras.ops.sign(gradient), variable, learning_rate)


def adapts(optimizer):
    model = stack(layers.Dense(2), shape=(3,))
    model.compile(optimizer, "mse")
    return is_adaptive(model)


@pytest.mark.parametrize("name", PLAIN)
def test_only_sgd_steps_in_proportion_to_the_gradient(name):
    assert adapts(getattr(optimizers, name)()) == (name != "SGD")


def test_an_optimizer_is_known_by_its_steps():
    warm_up = optimizers.schedules.CosineDecay(0.0, 100, warmup_target=0.1, warmup_steps=10)
    assert adapts(Signs())
    assert not adapts(optimizers.SGD(warm_up, 0.9, clipnorm=1.0, gradient_accumulation_steps=2))
    assert adapts(optimizers.LossScaleOptimizer(optimizers.Lion(warm_up)))
    for other, expected in ((optimizers.SGD(), False), (optimizers.Muon(), True)):
        chosen = optimizers.OptimizerMap(optimizers.Adam(), {".*kernel": other})
        assert adapts(optimizers.MultiOptimizer(chosen)) == expected


def test_a_function_that_chooses_optimizers_is_asked():
    for inner, expected in ((optimizers.SGD(), False), (optimizers.Adam(), True)):
        assert adapts(optimizers.MultiOptimizer(lambda _, inner=inner: inner)) == expected


class Falling(optimizers.schedules.LearningRateSchedule):
    """Like most schedules that users write, it has no config."""

    def __call__(self, step):
        return 0.01 / (1 + keras.ops.cast(step, "float32"))


def test_a_schedule_needs_no_config(cnn, fashion):
    x, y = fashion[0]
    assert adapts(optimizers.Adam(Falling()))
    trained(cnn, x, y, optimizers.Adam(Falling()))
    options = {"validation_split": 0.2, "num_runs": 2, "num_steps": 2, "num_points": 1}
    assert kg.diagnostics.training_curves(cnn, x, y, **options).mean[-1] > 0.4
    kg.initialize(cnn, x, y, restart=True)
    assert value(cnn.optimizer.learning_rate) == pytest.approx(0.01)


def test_an_optimizer_with_no_whole_config_is_started_safely_and_cannot_be_reset(cnn, fashion):
    class Own(optimizers.Adam):
        def __init__(self, secret):
            super().__init__()

    assert not adapts(Own(1))
    before = trained(cnn, *fashion[0], Own(1)).get_weights()
    with pytest.raises(ValueError, match=r"new Own cannot be made.*get_config"):
        kg.initialize(cnn, restart=True)
    assert_same(before, cnn.get_weights())
