"""Bayesian inference on an ordinary Keras model, with TensorFlow Probability.

`priors` is a plan's name or a mapping from layer name to prior. The chosen layers' kernels and
biases are inferred, and every other weight keeps its value. The model is never changed. It runs
as in inference, so dropout is off and batch norm uses its moving statistics.

`likelihood` is `"categorical"`, `"bernoulli"` (each output on its own), or a `Gaussian`, for which
`"gaussian"` stands with a deviation of 1. By default, one output is Bernoulli and more are
categorical.
"""

from keras_gabor.bayes.joint import joint_distribution
from keras_gabor.bayes.likelihoods import Gaussian
from keras_gabor.bayes.mcmc import sample_posterior
from keras_gabor.bayes.posterior import Posterior, load_posterior
from keras_gabor.bayes.variational import fit_variational

__all__ = [
    "Gaussian",
    "Posterior",
    "fit_variational",
    "joint_distribution",
    "load_posterior",
    "sample_posterior",
]
