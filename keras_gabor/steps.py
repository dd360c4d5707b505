"""The steps of a `Plan`, and what a step of your own needs. Each step is immutable."""

from keras_gabor.network.slots import Slot
from keras_gabor.start.draft import Draft, Stage, Step
from keras_gabor.start.passes import activations
from keras_gabor.start.solvers.ridge import Ridge
from keras_gabor.start.steps.attention import MimicAttention
from keras_gabor.start.steps.balance import Balance
from keras_gabor.start.steps.batch_norm import SetBatchNorm
from keras_gabor.start.steps.dense import FitHiddenDense
from keras_gabor.start.steps.depth import ShiftBatchNorm
from keras_gabor.start.steps.depthwise import DrawDepthwise, PassChannels
from keras_gabor.start.steps.embeddings import FitEmbeddings
from keras_gabor.start.steps.head import FitHead
from keras_gabor.start.steps.hidden import FitHiddenFilters
from keras_gabor.start.steps.positions import DrawPositions
from keras_gabor.start.steps.stem import CalibrateStem
from keras_gabor.start.steps.tables import CalibrateDense

__all__ = [
    "Balance",
    "CalibrateDense",
    "CalibrateStem",
    "Draft",
    "DrawDepthwise",
    "DrawPositions",
    "FitEmbeddings",
    "FitHead",
    "FitHiddenDense",
    "FitHiddenFilters",
    "MimicAttention",
    "PassChannels",
    "Ridge",
    "SetBatchNorm",
    "ShiftBatchNorm",
    "Slot",
    "Stage",
    "Step",
    "activations",
]
