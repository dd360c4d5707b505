"""The one training loop, and a model that trains copies of another's weights."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_gabor.backend import Tensor, tensor_of
from keras_gabor.network.hooks import Hooks, hooked
from keras_gabor.network.structure import Structure


def training_loop(model: keras.Model) -> Callable[..., None]:
    """Return a function that trains a compiled model on each of a stack of batches.

    It takes stacks of inputs, of targets and, optionally, of sample weights. Outside PyTorch,
    each `train_on_batch` would cost more than a small network's step.
    """
    name = keras.backend.backend()
    module = importlib.import_module(name)

    def batch(stacks: Any, index: Any) -> Any:
        return tree.map_structure(lambda stack: stack[index], stacks)

    def one_by_one(*stacks: Any) -> None:
        for index in range(tree.flatten(stacks)[0].shape[0]):
            model.train_on_batch(*batch(stacks, index))

    def in_graph(*stacks: Any) -> None:
        def step(index: Tensor) -> list[Tensor]:
            model.train_step(batch(stacks, index))
            return [index + 1]

        count = module.shape(tree.flatten(stacks)[0])[0]
        module.while_loop(lambda index: index < count, step, [0], parallel_iterations=1)

    if name == "tensorflow":
        return module.function(functools.partial(in_graph), autograph=False, reduce_retracing=True)
    if name == "torch":
        return one_by_one
    # Not `lax.scan`: on a CPU, XLA's convolutions are far slower inside a loop.
    advance = module.jit(lambda state, data, i: model.train_step(state, batch(data, i))[1])

    def stateless(*stacks: Any) -> None:
        weights = model.trainable_variables, model.non_trainable_variables
        variables = (*weights, model.optimizer.variables, model.metrics_variables)
        state = tuple([variable.value for variable in group] for group in variables)
        for index in range(tree.flatten(stacks)[0].shape[0]):
            state = advance(state, stacks, index)
        for variable, value in zip(tree.flatten(variables), tree.flatten(state), strict=True):
            variable.assign(value)

    return stateless


def _copy(variable: keras.Variable, index: int) -> keras.Variable:
    # It keeps its name, by which an optimizer may exclude it, and needs a path of its own.
    with keras.name_scope(f"copy_{index}"):
        copy = keras.Variable(
            ops.convert_to_numpy(variable),
            dtype=variable.dtype,
            trainable=variable.trainable,
            autocast=False,
            name=variable.name,
        )
    copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
    return copy


class Twin(keras.Model):
    """Runs a model's layers on variables of its own, so that training it leaves the model alone.

    Args:
        on_logits: Whether to output a list of logits, and not the model's own outputs.

    Attributes:
        copies: One for each of the model's variables.
    """

    def __init__(self, structure: Structure, on_logits: bool) -> None:
        super().__init__(autocast=False, name="twin")
        originals = structure.model.variables
        self.copies = [_copy(variable, index) for index, variable in enumerate(originals)]

        # In a closure, or Keras would take the model's variables for ours too.
        def forward(values: list[Tensor], x: Any, training: bool) -> tuple[Any, Any, Any]:
            def call_model(hooks: Hooks) -> Any:
                with hooked(hooks):
                    return structure.model(x, training=training)

            state = list(zip(originals, values, strict=True))
            with keras.StatelessScope(state, collect_losses=True) as scope:
                before = list(map(scope.get_current_value, originals))
                outputs = structure.all_logits(call_model) if on_logits else call_model([])
            after = zip(before, map(scope.get_current_value, originals), strict=True)
            return outputs, [None if new is old else new for old, new in after], scope.losses

        self._forward = forward
        self.build(None)

    def build(self, input_shape: Any) -> None:
        """There is nothing to make, but only this call shows PyTorch the variables."""

    def call(self, x: Any, training: bool = False) -> Any:
        outputs, updates, losses = self._forward(list(map(tensor_of, self.copies)), x, training)
        for copy, new in zip(self.copies, updates, strict=True):
            if new is not None:
                copy.assign(ops.stop_gradient(new) if "float" in copy.dtype else new)
        for loss in losses:
            self.add_loss(loss)
        return outputs


def copy_optimizer(model: keras.Model, twin: Twin) -> keras.optimizers.Optimizer:
    """Return a new optimizer like the model's, or else Adam, for the twin's variables."""
    own = getattr(model, "optimizer", None)
    if own is None:
        return keras.optimizers.Adam()
    optimizer = type(own).from_config(own.get_config())
    # A config leaves out which variables are spared weight decay.
    own, new = (getattr(o, "inner_optimizer", o) for o in (own, optimizer))
    spared = getattr(own, "_exclude_from_weight_decay", ())
    pattern = getattr(own, "_exclude_from_weight_decay_pattern", None)
    pairs = zip(model.variables, twin.copies, strict=True)
    copies = [copy for variable, copy in pairs if own._var_key(variable) in spared]
    new.exclude_from_weight_decay(copies, pattern and [pattern.pattern])
    return optimizer
