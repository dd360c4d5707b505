"""Whether a signal keeps its size through the network, after borch's "Setting Priors" tutorial."""

import dataclasses
from collections.abc import Callable
from typing import Any, override

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import Tensor, dtype_of
from keras_gabor.diagnostics.draws import Draws
from keras_gabor.diagnostics.results import plain, standard_error
from keras_gabor.network.hooks import leaves, linear_call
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
    """

    mean: float
    std: float
    mean_stderr: float
    stderr: float
    values: np.ndarray = dataclasses.field(repr=False)


class Scales(dict[str, LayerScale]):
    """A `LayerScale` for each layer's name, in the order of their calls.

    Attributes:
        explodes: The first layer whose deviation is over 10 times both 1 and the input's, or None.
        dies: The first whose deviation is under 0.01 times both, or None.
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
        """Return plain data, ready for `json.dump`."""
        return plain({"layers": {name: vars(scale) for name, scale in self.items()}, **vars(self)})


def activation_scales(
    model: Any,
    x: Any,
    *,
    priors: Priors = "gabor",
    num_draws: int = 20,
    seed: Seed = None,
    verbose: bool | None = None,
) -> Scales:
    """Return each layer's output mean and deviation, and name where the signal explodes or dies.

    A softmax would hide the size of the logits, so it is left out.

    Example:
        >>> model = keras.Sequential([keras.Input((400,)), keras.layers.Dense(400, name="wide")])
        >>> unit = {"wide": kg.VarianceScalingPrior(1.0, mode="none")}
        >>> x = np.random.default_rng(0).normal(size=(100, 400))
        >>> kg.diagnostics.activation_scales(model, x, priors=unit).explodes
        'wide'
    """
    draws = Draws(model, x, None, priors)
    layers = {k: v for k, v in leaves(model).items() if not isinstance(v, keras.layers.Softmax)}
    names = {id(layer): name for name, layer in layers.items()}
    order: list[str] = []

    def measure(call_model: Callable[..., Any]) -> Tensor:
        moments = {}

        def record(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            softmax = getattr(layer, "activation", None) is keras.activations.softmax
            outputs = (
                linear_call(layer, call, *args, **kwargs) if softmax else call(*args, **kwargs)
            )
            first = tree.flatten(outputs)[0]
            if "float" in dtype_of(first):
                flat = ops.reshape(ops.cast(first, "float32"), (-1,))
                mean = ops.mean(flat)
                moments[names[id(layer)]] = ops.stack([mean, ops.mean(ops.square(flat - mean))])
            return layer.activation(outputs) if softmax else outputs

        call_model([(layer, record) for layer in layers.values()])
        order[:] = moments
        return ops.stack(list(moments.values()))

    means, stds = [], []
    with np.errstate(all="ignore"):  # An overflow is a finding here.
        for results in draws.run(measure, num_draws, seed, verbose):
            shares = np.array([len(rows) for rows, _ in results]) / len(draws.sample)
            mean, variance = np.array([moments for _, moments in results], "float64").T
            means.append(mean @ shares)
            stds.append(np.sqrt((variance + (mean - means[-1][:, None]) ** 2) @ shares))
        scales = {
            name: LayerScale(
                mean.mean(), std.mean(), standard_error(mean), standard_error(std), std
            )
            for name, mean, std in zip(order, np.transpose(means), np.transpose(stds), strict=True)
        }
    return Scales(scales, float(tree.flatten(draws.first.x)[0].std()))
