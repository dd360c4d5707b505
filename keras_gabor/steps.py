"""The steps of a `Plan`. Each is an immutable object whose fields are its settings."""

from keras_gabor.fitting.attention import MimicAttention
from keras_gabor.fitting.balance import Balance
from keras_gabor.fitting.batch_norm import SetBatchNorm
from keras_gabor.fitting.dense import FitHiddenDense
from keras_gabor.fitting.depthwise import DrawDepthwise, PassChannels
from keras_gabor.fitting.draft import Step
from keras_gabor.fitting.head import FitHead
from keras_gabor.fitting.hidden import FitHiddenFilters
from keras_gabor.fitting.positions import DrawPositions
from keras_gabor.fitting.ridge import Ridge
from keras_gabor.fitting.stem import CalibrateStem

__all__ = [
    "Balance",
    "CalibrateStem",
    "DrawDepthwise",
    "DrawPositions",
    "FitHead",
    "FitHiddenDense",
    "FitHiddenFilters",
    "MimicAttention",
    "PassChannels",
    "Ridge",
    "SetBatchNorm",
    "Step",
]
