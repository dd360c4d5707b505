"""A prior as a TFP distribution. Importing this module loads TFP."""

from collections.abc import Callable
from typing import Any

import keras

from keras_gabor.backend import Shape, Tensor
from keras_gabor.priors.base import Prior
from keras_gabor.priors.distributions.sources import Bijector, Distribution, Origin
from keras_gabor.tfp import tf, tfd, tfp


def map_batch(function: Callable[..., Tensor], values: list[Tensor], rank: int) -> Tensor:
    """Apply `function` across the axes that precede the last `rank` axes of `values[0]`.

    This is a loop: `tf.vectorized_map` of a convolution has no gradient under XLA.
    """
    num_axes = len(values[0].shape) - rank
    if num_axes == 0:
        return function(*values)
    batch = tf.shape(values[0])[:num_axes]
    rows = [tf.reshape(value, [-1, *value.shape[num_axes:]]) for value in values]
    count = rows[0].shape[0]
    if count is not None and 0 < count <= 4:  # Few enough to unroll, which runs faster.
        results = tf.stack([function(*row) for row in zip(*map(tf.unstack, rows), strict=True)])
    else:
        body = tf.autograph.experimental.do_not_convert(lambda row: function(*row))
        results = tf.map_fn(body, rows, fn_output_signature=tf.float32)
    mapped = tf.reshape(results, tf.concat([batch, tf.shape(results)[1:]], 0))
    return tf.ensure_shape(mapped, [*values[0].shape[:num_axes], *results.shape[1:]])


class TensorRandom:
    """The methods of a NumPy `Generator` that priors use, on a TFP seed."""

    def __init__(self, seed: Tensor) -> None:
        self._seed = seed

    def next_seed(self) -> Tensor:
        self._seed, seed = tfp.random.split_seed(self._seed)
        return seed

    def sample(self, distribution: Distribution, size: Shape) -> Tensor:
        return distribution.sample(size, seed=self.next_seed())

    def random(self, size: Shape) -> Tensor:
        return self.sample(tfd.Uniform(), size)

    def standard_normal(self, size: Shape, dtype: str = "float32") -> Tensor:
        return self.sample(tfd.Normal(0.0, 1.0), size)

    def standard_t(self, df: float, size: Shape) -> Tensor:
        return self.sample(tfd.StudentT(df, 0.0, 1.0), size)

    def laplace(self, size: Shape) -> Tensor:
        return self.sample(tfd.Laplace(0.0, 1.0), size)


class Marginal(tfd.Distribution):  # type: ignore[name-defined]
    """The density of a prior over kernels of one shape."""

    def __init__(self, prior: Prior, shape: Shape, name: str = "Marginal") -> None:
        prior.log_peak(shape)  # Refuses a shape that the prior does not describe.
        self._prior, self._shape = prior, tuple(shape)
        self.origin = Origin(prior, "marginal", tuple(shape))
        super().__init__(
            dtype=tf.float32,
            reparameterization_type=tfd.NOT_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters={"prior": prior, "shape": shape, "name": name},
            name=name,
        )

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, Any]:
        return {}

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._shape)

    def _event_shape_tensor(self) -> Tensor:
        return tf.constant(self._shape, tf.int32)

    def _default_event_space_bijector(self) -> Bijector:
        return tfp.bijectors.Identity()

    def _log_prob(self, kernels: Tensor) -> Tensor:
        return map_batch(self._prior.log_prob, [kernels], len(self._shape))

    def _sample_n(self, n: Tensor, seed: Tensor = None) -> Tensor:
        def draw(seed: Tensor) -> Tensor:
            return self._prior.draw(tuple(self._shape), TensorRandom(seed), keras.ops)

        seeds = tf.convert_to_tensor(tfp.random.split_seed(seed, n=tf.convert_to_tensor(n)))
        count = tf.get_static_value(n)
        seeds = tf.ensure_shape(seeds, [None if count is None else int(count), 2])
        return map_batch(draw, [seeds], 1)
