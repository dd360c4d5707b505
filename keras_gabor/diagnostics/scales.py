"""Whether a signal keeps its size through the network, after borch's "Setting Priors" tutorial."""

import dataclasses
from typing import Any, override

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, dtype_of
from keras_gabor.diagnostics.draws import Draws
from keras_gabor.diagnostics.results import plain, standard_error
from keras_gabor.network.forward import Pass
from keras_gabor.network.hooks import leaves
from keras_gabor.seeds import Seed
from keras_gabor.start.plan import Priors

EXPLODES, DIES = 10.0, 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class LayerScale:
    """The size of one layer's output, averaged over draws.

    Attributes:
        mean: The output's mean.
        std: Its standard deviation.
        mean_stderr: The standard error of `mean`.
        stderr: That of `std`.
        values: `std` for each draw.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(2, name="only")])
        >>> kg.diagnostics.activation_scales(model, np.eye(3), verbose=False)["only"].values.shape
        (20,)
    """

    mean: float
    std: float
    mean_stderr: float
    stderr: float
    values: np.ndarray = dataclasses.field(repr=False)


class Scales(dict[str, LayerScale]):
    """A `LayerScale` for each layer's name, in the order of their calls.

    Attributes:
        explodes: The first layer whose standard deviation is over 10 times both 1 and the
            input's, or None.
        dies: The first whose standard deviation is under 0.01 times both, or None.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(2, name="only")])
        >>> tiny = kg.VarianceScalingPrior(1e-8)
        >>> kg.diagnostics.activation_scales(model, np.eye(3), priors=tiny, verbose=False).dies
        'only'
    """

    def __init__(self, scales: dict[str, LayerScale], input_std: float) -> None:
        super().__init__(scales)
        high, low = EXPLODES * max(1, input_std), DIES * min(1, input_std)
        self.explodes = next((name for name in self if not self[name].std <= high), None)
        self.dies = next((name for name in self if self[name].std < low), None)

    @override
    def __repr__(self) -> str:
        width = max(map(len, ["layer", *self]))
        notes = {self.dies: "  <- dies here", self.explodes: "  <- explodes here"}
        rows = [
            f"{name:{width}} {s.mean:10.3g} {s.std:10.3g} ± {s.stderr:.2g}{notes.get(name, '')}"
            for name, s in self.items()
        ]
        return "\n".join([f"{'layer':{width}} {'mean':>10} {'std':>10}", *rows])

    def to_dict(self) -> dict[str, Any]:
        """Export the result.

        Returns:
            Plain data, ready for `json.dump`.
        """
        return plain({"layers": {name: vars(scale) for name, scale in self.items()}, **vars(self)})


def _is_softmax(function: object) -> bool:
    return function is keras.activations.softmax or isinstance(function, keras.layers.Softmax)


def _moments(output: Tensor) -> Tensor:
    values = ops.reshape(ops.cast(output, "float32"), (-1,))
    mean = ops.mean(values)
    return ops.stack([mean, ops.mean(ops.square(values - mean))])


def _layer_scale(means: np.ndarray, stds: np.ndarray) -> LayerScale:
    errors = float(standard_error(means)), float(standard_error(stds))
    return LayerScale(means.mean(), stds.mean(), *errors, values=stds)


def activation_scales(
    model: keras.Model,
    x: object,
    *,
    priors: Priors = "gabor",
    num_draws: int = 20,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Scales:
    """Return the size of each layer's output, and name where the signal explodes or dies.

    A softmax would hide the size of the logits, so it is left out.

    Args:
        model: Any model. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        priors: As in `initialize`.
        num_draws: How many times to draw the weights.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        verbose: Whether to show progress. With None, it shows after two seconds.

    Returns:
        A `Scales`: each layer's mean and standard deviation.

    Raises:
        ValueError: If no kernel takes a prior, or the data does not fit the model.

    Example:
        >>> model = keras.Sequential([keras.Input((400,)), keras.layers.Dense(400, name="wide")])
        >>> unit = {"wide": kg.VarianceScalingPrior(1.0, mode="none")}
        >>> x = np.random.default_rng(0).normal(size=(100, 400))
        >>> kg.diagnostics.activation_scales(model, x, priors=unit, verbose=False).explodes
        'wide'
    """
    draws = Draws(model, x, None, priors)
    names = {layer: name for name, layer in leaves(model).items() if not _is_softmax(layer)}
    order: list[str] = []

    def measure(logits: list[Tensor], result: Pass) -> Tensor:
        moments = {}
        for layer, (*_, call) in result.calls.items():
            hides_size = _is_softmax(getattr(layer, "activation", None))
            output = tree.flatten(call.response if hides_size else call.outputs)[0]
            if layer in names and "float" in dtype_of(output):
                moments[names[layer]] = _moments(output)
        order[:] = moments
        return ops.stack(list(moments.values()))

    means, stds = [], []
    with np.errstate(all="ignore"):  # An overflow is a finding here.
        for results in draws.run(measure, num_draws, seed, verbose, watch=names):
            shares = np.array([len(rows) for rows, _ in results]) / len(draws.sample)
            batch_means, variances = np.array([moments for _, moments in results], "float64").T
            mean = batch_means @ shares
            between_batches = (batch_means - mean[:, None]) ** 2
            means.append(mean)
            stds.append(np.sqrt((variances + between_batches) @ shares))
        scales = map(_layer_scale, np.transpose(means), np.transpose(stds))
        by_name = dict(zip(order, scales, strict=True))
    inputs = tree.flatten(draws.first.x)[0]
    is_text = inputs.dtype.kind in "OSUT"
    return Scales(by_name, input_std=1.0 if is_text else float(inputs.std()))
