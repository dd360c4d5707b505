"""The Gabor prior's generative story, as a TFP joint distribution."""

import numpy as np
from keras import ops

from keras_gabor.backend import Tensor
from keras_gabor.priors.distributions.sources import Bijector, Distribution
from keras_gabor.priors.gabor.ranges import Range, bounds
from keras_gabor.priors.gabor.sampler import Sampler
from keras_gabor.tfp import tf, tfd, tfp


class _Colours(tfd.Mixture):  # type: ignore[name-defined]
    """Grey or coloured gains. TFP gives a mixture no default bijector, so this adds one."""

    def _default_event_space_bijector(self) -> Bijector:
        if not isinstance(self.components[0], tfd.Independent):
            return tfp.bijectors.Identity()
        grey, coloured = (component.distribution for component in self.components)
        low, high = tf.minimum(grey.low, coloured.low), tf.maximum(grey.high, coloured.high)
        return tfp.bijectors.Sigmoid(tf.reduce_min(low), tf.reduce_max(high))


def _latent(value: Range, width: float, log: bool = False) -> Distribution:
    if not isinstance(value, tuple):
        return value
    low, high = np.array(bounds(value, width), "float32")
    if low == high:
        return tfd.Deterministic(low)
    if log:
        return tfd.TransformedDistribution(tfd.Uniform(*np.log([low, high])), tfp.bijectors.Exp())
    return tfd.Uniform(low, high)


def _colour(sampler: Sampler, wavelength: Tensor) -> Distribution:
    """The gains, `(filters, channels)`. Coarse filters are the coloured ones."""
    colour, channels = sampler.prior.colour, sampler.channels
    zeros = tf.zeros_like(wavelength)[..., None] + tf.zeros(channels)
    if colour.scheme == "gains":
        parts = [
            tfd.Independent(tfd.Uniform(zeros + low, zeros + max(high, low + 1e-4)), 1)
            for low, high in (colour.grey_gains, colour.colour_gains)
        ]
    else:  # The sampler's grey point and hue circle, blurred so that they have a density.
        wheel = np.cos(2 * np.pi * np.subtract.outer(range(channels), range(channels)) / channels)
        blur = 0.01 * np.eye(channels)
        parts = [
            tfd.MultivariateNormalTriL(zeros + mean, np.linalg.cholesky(spread).astype("float32"))
            for mean, spread in ((1.0, blur), (0.0, wheel + blur))
        ]
    probability = tf.clip_by_value(sampler.colour_probability(ops, wavelength), 1e-6, 1 - 1e-6)
    kinds = tfd.Categorical(probs=tf.stack([1 - probability, probability], axis=-1))
    return tfd.Independent(_Colours(kinds, parts), 1)


def joint_distribution(sampler: Sampler) -> Distribution:
    prior, width, count = sampler.prior, sampler.width, sampler.count
    slices = [count, sampler.channels]
    model = {
        "orientation": tfd.Sample(_latent(prior.orientation, width), count),
        "sigma": tfd.Sample(_latent(prior.sigma, width), count),
        "wavelength": tfd.Sample(_latent(prior.wavelength, width, prior.log_wavelength), count),
        "phase": tfd.Sample(_latent(prior.phase, width), slices if sampler.free else count),
        "aspect": tfd.Sample(_latent(prior.aspect, width), count),
    }
    if sampler.free:
        model["colour"] = tfd.Sample(tfd.Normal(0.0, 1.0), slices)
    elif sampler.channels > 1:
        model["colour"] = lambda wavelength: _colour(sampler, wavelength)
    if len(sampler.size) == 3:
        arcsine = tfp.bijectors.Inline(
            tf.asin, tf.sin, lambda y: tf.math.log(tf.cos(y)), forward_min_event_ndims=0
        )
        model["tilt"] = tfd.Sample(arcsine(tfd.Uniform(-1.0, 1.0)), count)
    if sampler.reach.any():
        reach = np.maximum(sampler.reach, 1e-3).astype("float32")
        model["offset"] = tfd.Sample(tfd.Independent(tfd.Uniform(-reach, reach), 1), count)

    share = min(sampler.noise_shares())
    stddev = (np.sqrt(share) * sampler.stddev).astype("float32")
    matrices = ("colour", "offset", "phase") if sampler.free else ("colour", "offset")

    def kernel(**values: Tensor) -> Distribution:
        latents = {name: tf.convert_to_tensor(value, tf.float32) for name, value in values.items()}
        for name in matrices:
            if name in latents:  # The formula has the filters last.
                latents[name] = tf.linalg.matrix_transpose(latents[name])
        # The formula tells the two sorts of phase apart by rank, so match the batch axes.
        rows = tf.zeros_like(latents["phase"] if sampler.free else latents["phase"][..., None, :])
        latents["colour"] = latents.get("colour", 1.0) + rows
        if not sampler.free:
            latents["phase"] = latents["phase"] + 0 * latents["colour"][..., 0, :]
        mean = (1 - share) ** 0.5 * sampler.render(ops, latents)
        mean = tf.reshape(mean, tf.concat([tf.shape(mean)[:-3], sampler.shape], 0))
        return tfd.Independent(tfd.Normal(mean, stddev), len(sampler.shape))

    return tfd.JointDistributionNamed({**model, "kernel": kernel})
