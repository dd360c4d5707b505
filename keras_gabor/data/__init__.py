"""Images and sounds to try a prior on, and the paper's networks."""

from keras_gabor.data.loading import load, load_sample
from keras_gabor.data.networks import paper_cnn, paper_mlp

__all__ = ["load", "load_sample", "paper_cnn", "paper_mlp"]
