"""Structured weight priors for Keras 3: initializers, MAP regularizers and TFP distributions."""

import importlib
from types import ModuleType

from keras_gabor import steps as steps
from keras_gabor.initializers import FeatureSpecificInitializer, GaborInitializer, PriorInitializer
from keras_gabor.layers import GaborConv1D, GaborConv2D, GaborConv3D
from keras_gabor.priors.base import Prior
from keras_gabor.priors.correlated import CorrelatedPrior
from keras_gabor.priors.distributions.prior import DistributionPrior
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.priors.gabor.colour import GaborColour
from keras_gabor.priors.gabor.density import GaborDensity
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.priors.positions import PositionPrior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.regularize import regularize
from keras_gabor.regularizers import FeatureSpecificRegularizer, GaborRegularizer, PriorRegularizer
from keras_gabor.start.initialize import initialize
from keras_gabor.start.plan import Plan
from keras_gabor.start.report import Start

__version__ = "0.1.0"
__all__ = [
    "CorrelatedPrior",
    "DistributionPrior",
    "FeatureSpecificInitializer",
    "FeatureSpecificPrior",
    "FeatureSpecificRegularizer",
    "GaborColour",
    "GaborConv1D",
    "GaborConv2D",
    "GaborConv3D",
    "GaborDensity",
    "GaborInitializer",
    "GaborPrior",
    "GaborRegularizer",
    "Plan",
    "PositionPrior",
    "Prior",
    "PriorInitializer",
    "PriorRegularizer",
    "Start",
    "VarianceScalingPrior",
    "initialize",
    "regularize",
]


def __getattr__(name: str) -> ModuleType:
    # On first use, since these load TFP, matplotlib or SciPy.
    if name in ("bayes", "data", "diagnostics", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
