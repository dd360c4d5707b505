"""The default network for signals."""

import keras
from keras import layers, ops

from keras_gabor.backend import Shape, Tensor

MAX_STRIDE = 16
STRIDES_IN_A_FILTER = 5  # At the largest stride, a filter then spans 5 ms at 16 kHz.
MIN_POSITIONS = 128  # So that two positions are left after the three pools.


class FramedConv1D(layers.Conv1D):
    """A `Conv1D` without padding or bias, whose width is a multiple of its stride.

    It gives the same result by a narrow convolution over frames of one stride each. TensorFlow's
    oneDNN kernels take forty times as long over the gradient of a wide filter.
    """

    def call(self, inputs: Tensor) -> Tensor:
        [stride], (_, length, channels) = self.strides, inputs.shape
        count = length // stride
        frames = ops.reshape(inputs[:, : count * stride], (-1, count, stride * channels))
        kernel = ops.reshape(self.kernel, (-1, stride * channels, self.filters))
        return self.activation(ops.conv(frames, kernel))


def waveform_cnn(signal_shape: Shape, num_classes: int) -> keras.Model:
    """Return a 1D CNN for `(samples, channels)`: a wide stem, two narrow layers and a mean."""
    stride = min(max(signal_shape[0] // MIN_POSITIONS, 1), MAX_STRIDE)
    convolutions = [
        FramedConv1D(32, STRIDES_IN_A_FILTER * stride, stride, use_bias=False, name="stem"),
        layers.Conv1D(32, 3, padding="same", use_bias=False, name="conv_2"),
        layers.Conv1D(64, 3, padding="same", use_bias=False, name="conv_3"),
    ]
    body = []
    for layer in convolutions:
        body += [
            layer,
            layers.MaxPooling1D(4, padding="same", name=f"{layer.name}_pool"),
            # At Keras's momentum of 0.99, the statistics would lag for hundreds of steps.
            layers.BatchNormalization(momentum=0.9, name=f"{layer.name}_norm"),
            layers.ReLU(name=f"{layer.name}_relu"),
        ]
    top = [layers.GlobalAveragePooling1D(name="mean"), layers.Dense(num_classes, name="head")]
    return keras.Sequential([keras.Input(signal_shape), *body, *top])
