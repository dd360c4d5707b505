"""TensorFlow and TensorFlow Probability. Importing this module loads both, which takes seconds."""

import keras

if keras.backend.backend() != "tensorflow":
    raise RuntimeError(
        "This feature uses TensorFlow Probability, so it needs Keras's TensorFlow back "
        f"end. Received the back end {keras.backend.backend()!r}. Install tensorflow and "
        "'tensorflow-probability[tf]', and set KERAS_BACKEND=tensorflow."
    )

import tensorflow as tf
import tensorflow_probability as tfp

tfd = tfp.distributions

__all__ = ["tf", "tfd", "tfp"]
