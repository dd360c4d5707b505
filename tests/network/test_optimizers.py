import keras
import pytest
from helpers import stack
from keras import layers, optimizers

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
