"""Does a prior suit a network and its data? These give numbers; `keras_gabor.plot` draws them.

Every call leaves the model as it was. `priors` is a plan's name, one prior for every kernel, or a
mapping from layer name to prior; layers outside a mapping keep their weights. Dropout is off, and
batch norm uses each batch's statistics, as in training.
"""

from keras_gabor.diagnostics.correlation import Correlation, activation_correlation
from keras_gabor.diagnostics.curves import Curves, training_curves
from keras_gabor.diagnostics.predictions import Entropy, cappa, predictive_entropy
from keras_gabor.diagnostics.results import Estimate
from keras_gabor.diagnostics.scales import LayerScale, Scales, activation_scales

__all__ = [
    "Correlation",
    "Curves",
    "Entropy",
    "Estimate",
    "LayerScale",
    "Scales",
    "activation_correlation",
    "activation_scales",
    "cappa",
    "predictive_entropy",
    "training_curves",
]
