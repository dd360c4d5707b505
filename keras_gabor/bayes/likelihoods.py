"""How a model's outputs explain the targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import tree

from keras_gabor.backend import Tensor, widen
from keras_gabor.checks import check_choice, check_number
from keras_gabor.graph.structure import Structure
from keras_gabor.inputs.labels import read_labels
from keras_gabor.tfp import tf, tfd


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The likelihood for regression: normal noise on each output.

    Args:
        stddev: The noise's deviation.
    """

    stddev: float = 1.0

    def __post_init__(self) -> None:
        check_number("stddev", self.stddev, 0, above=True)


class Likelihood:
    """A likelihood, applied to one model."""

    def __init__(self, structure: Structure, choice: str | Gaussian | None) -> None:
        self.structure, self.num_outputs = structure, structure.num_outputs
        self.stddev = float(choice.stddev) if isinstance(choice, Gaussian) else 1.0
        name = "gaussian" if isinstance(choice, Gaussian) else choice
        name = name or ("bernoulli" if self.num_outputs == 1 else "categorical")
        self.name = check_choice("likelihood", name, ["categorical", "bernoulli", "gaussian"])
        if self.name == "categorical" and self.num_outputs == 1:
            raise ValueError("A categorical likelihood needs two or more outputs. Use 'bernoulli'.")

    def parameters(self, call_model: Callable[[Any], Any]) -> Tensor:
        """The logits, or the means."""
        if self.name == "gaussian":
            return widen(tree.flatten(call_model([]))[0])
        return self.structure.logits(call_model)

    def distribution(self, parameters: Tensor) -> Any:
        """The distribution of each example's target."""
        parameters = tf.cast(parameters, tf.float32)
        if self.name == "categorical":
            return tfd.Categorical(logits=parameters)
        if self.name == "bernoulli":
            return tfd.Independent(tfd.Bernoulli(logits=parameters), 1)
        return tfd.Independent(tfd.Normal(parameters, self.stddev), 1)

    def targets(self, y: Any) -> np.ndarray:
        """Check the targets, and give them the shape and type of `distribution`'s draws."""
        if y is None:
            raise ValueError("Inference needs targets. Pass `y`, or a data set that yields them.")
        y = np.asarray(y)
        try:
            if self.name == "categorical":
                return read_labels(y, self.num_outputs)[0].astype("int32")
            if y.size != len(y) * self.num_outputs or not np.isfinite(y).all():
                raise ValueError(
                    f"Expected finite targets of shape ({len(y)}, {self.num_outputs}). "
                    f"Received the shape {y.shape}."
                )
            if self.name == "bernoulli":
                y = read_labels(y.ravel(), 2)[0]
        except ValueError as error:
            raise ValueError(
                f"{error} The likelihood is {self.name}; choose another with `likelihood=`."
            ) from None
        return y.reshape(-1, self.num_outputs).astype(
            "float32" if self.name == "gaussian" else "int32"
        )
