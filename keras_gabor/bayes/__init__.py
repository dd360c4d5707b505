"""Bayesian inference on an ordinary Keras model, which is never changed.

`fit_laplace`, `Posterior` and `load_posterior` work on every back end. The other functions use
TensorFlow Probability, and need the TensorFlow back end.

The chosen layers' kernels and biases are inferred, and every other weight keeps its value. A
posterior runs the model as in inference, so dropout is off and batch norm uses its moving
statistics.
"""

import importlib
from typing import Any

from keras_gabor.bayes.laplace.fit import fit_laplace
from keras_gabor.bayes.likelihoods import Gaussian
from keras_gabor.bayes.posterior import Posterior, load_posterior

__all__ = [
    "Gaussian",
    "Posterior",
    "fit_laplace",
    "fit_variational",
    "joint_distribution",
    "load_posterior",
    "sample_posterior",
]

_NEED_TFP = {
    "fit_variational": "variational",
    "joint_distribution": "joint",
    "sample_posterior": "mcmc",
}


def __getattr__(name: str) -> Any:
    # On first use, since TFP takes seconds to load and the other back ends do not have it.
    if name in _NEED_TFP:
        importlib.import_module("keras_gabor.tfp")  # First, since its error says what to install.
        return getattr(importlib.import_module(f"{__name__}.{_NEED_TFP[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
