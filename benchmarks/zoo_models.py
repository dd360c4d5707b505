"""The zoo's networks, in the manner of the examples on keras.io. Each takes its training data."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.workloads import batch_norm, conv_block, normalized_conv
from benchmarks.zoo_data import VOCABULARY

SPARSE, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"


def compiled(inputs: Any, outputs: Any, loss: Any, optimizer: Any = "adam") -> keras.Model:
    model = keras.Model(inputs, outputs)
    model.compile(optimizer, loss, metrics=["accuracy"] if loss == SPARSE else None)
    return model


def classifier(inputs: Any, features: Any, y: np.ndarray, optimizer: Any = "adam") -> keras.Model:
    count = int(y.max()) + 1
    if count > 2:
        return compiled(inputs, layers.Dense(count, "softmax")(features), SPARSE, optimizer)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(features))
    model.compile(optimizer, BINARY, metrics=["accuracy"])
    return model


def normalized(inputs: Any, values: np.ndarray) -> Any:
    return layers.Normalization(mean=values.mean(axis=0), variance=values.var(axis=0))(inputs)


def _two_dense_layers(x: Any) -> Any:
    return layers.Dense(64, "relu")(layers.Dense(64, "relu")(x))


def dense_classifier(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:])
    return classifier(inputs, _two_dense_layers(normalized(inputs, x)), y)


def dense_regressor(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:])
    return compiled(inputs, layers.Dense(1)(_two_dense_layers(normalized(inputs, x))), "mse")


def encoded_columns(x: dict[str, np.ndarray]) -> tuple[dict[str, Any], Any]:
    """Return a table's inputs, and its normalized numbers beside an embedding of each category."""
    inputs = {name: keras.Input(v.shape[1:], dtype=v.dtype, name=name) for name, v in x.items()}
    parts = [normalized(inputs["numbers"], x["numbers"])]
    for name in sorted(x.keys() - {"numbers"}):
        count = int(x[name].max()) + 1
        parts.append(layers.Embedding(count, int(np.sqrt(count)) + 1)(inputs[name]))
    return inputs, layers.Concatenate()(parts)


def table_classifier(x: dict[str, np.ndarray], y: np.ndarray) -> keras.Model:
    inputs, features = encoded_columns(x)
    for units in (32, 32):
        features = layers.ReLU()(batch_norm(layers.Dense(units)(features)))
        features = layers.Dropout(0.1)(features)
    return classifier(inputs, features, y)


def table_regressor(x: dict[str, np.ndarray], y: np.ndarray) -> keras.Model:
    inputs, features = encoded_columns(x)
    outputs = layers.Dense(1)(_two_dense_layers(features))
    # The output is in the targets' own units, or Keras's start would take hours to reach them.
    return compiled(inputs, layers.Rescaling(float(y.std()), float(y.mean()))(outputs), "mae")


def text_convolutions(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:], dtype="int32")
    h = layers.Dropout(0.5)(layers.Embedding(VOCABULARY, 32)(inputs))
    h = layers.GlobalMaxPooling1D()(layers.Conv1D(64, 5, activation="relu")(h))
    return classifier(inputs, layers.Dropout(0.5)(layers.Dense(64, "relu")(h)), y)


def text_recurrent(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:], dtype="int32")
    h = layers.Bidirectional(layers.LSTM(32))(layers.Embedding(VOCABULARY, 32)(inputs))
    return classifier(inputs, h, y)


class TokensAndPositions(layers.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens = layers.Embedding(VOCABULARY, width)
        self.positions = layers.Embedding(length, width)

    def call(self, indices: Any) -> Any:
        return self.tokens(indices) + self.positions(ops.arange(ops.shape(indices)[-1]))


def text_transformer(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:], dtype="int32")
    h = TokensAndPositions(x.shape[1], 32)(inputs)
    attended = layers.MultiHeadAttention(num_heads=2, key_dim=32)(h, h)
    h = layers.LayerNormalization(epsilon=1e-6)(h + layers.Dropout(0.1)(attended))
    mixed = layers.Dense(32)(layers.Dense(32, "relu")(h))
    h = layers.LayerNormalization(epsilon=1e-6)(h + layers.Dropout(0.1)(mixed))
    h = layers.Dense(20, "relu")(layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(h)))
    return classifier(inputs, layers.Dropout(0.1)(h), y)


def series_convolutions(x: np.ndarray, y: np.ndarray) -> keras.Model:
    h = inputs = keras.Input(x.shape[1:])
    for filters, size in ((32, 8), (64, 5), (32, 3)):
        h = layers.ReLU()(batch_norm(layers.Conv1D(filters, size, padding="same")(h)))
    return classifier(inputs, layers.GlobalAveragePooling1D()(h), y, keras.optimizers.Adam(0.003))


def dense_autoencoder(x: np.ndarray, y: np.ndarray) -> keras.Model:
    h = inputs = keras.Input(x.shape[1:])
    for units in (128, 32, 128):
        h = layers.Dense(units, "relu")(h)
    return compiled(inputs, layers.Dense(x.shape[1], "sigmoid")(h), BINARY)


def denoising_autoencoder(x: np.ndarray, y: np.ndarray) -> keras.Model:
    h = inputs = keras.Input(x.shape[1:])
    for _ in range(2):
        h = layers.MaxPooling2D()(layers.Conv2D(16, 3, activation="relu", padding="same")(h))
    for _ in range(2):
        h = layers.Conv2DTranspose(16, 3, strides=2, activation="relu", padding="same")(h)
    return compiled(inputs, layers.Conv2D(1, 3, activation="sigmoid", padding="same")(h), BINARY)


def super_resolution(x: np.ndarray, y: np.ndarray) -> keras.Model:
    h = inputs = keras.Input(x.shape[1:])
    for filters, size in ((32, 5), (16, 3)):
        h = layers.Conv2D(filters, size, activation="relu", padding="same")(h)
    side = x.shape[1]
    blocks = layers.Reshape((side, side, 2, 2))(layers.Conv2D(4, 3, padding="same")(h))
    shuffled = layers.Reshape(y.shape[1:])(layers.Permute((1, 3, 2, 4))(blocks))
    return compiled(inputs, shuffled, "mse")


def contrastive(differ: Any, distances: Any) -> Any:
    return (1 - differ) * ops.square(distances) + differ * ops.square(ops.relu(1 - distances))


def siamese(x: list[np.ndarray], y: np.ndarray) -> keras.Model:
    image = keras.Input(x[0].shape[1:])
    h = batch_norm(image)
    for filters in (4, 16):
        h = layers.AveragePooling2D(2)(layers.Conv2D(filters, 5, activation="tanh")(h))
    tower = keras.Model(image, layers.Dense(10, "tanh")(batch_norm(layers.Flatten()(h))))
    inputs = [keras.Input(image.shape[1:]) for _ in x]
    squares = ops.sum(ops.square(tower(inputs[0]) - tower(inputs[1])), axis=1, keepdims=True)
    distance = batch_norm(ops.sqrt(ops.maximum(squares, 1e-7)))
    return compiled(inputs, layers.Dense(1, "sigmoid")(distance), contrastive, "rmsprop")


def segmentation(x: np.ndarray, y: np.ndarray) -> keras.Model:
    def block(h: Any, filters: int) -> Any:
        return layers.ReLU()(batch_norm(layers.Conv2D(filters, 3, padding="same")(h)))

    inputs = keras.Input(x.shape[1:])
    fine = block(inputs, 12)
    middle = block(layers.MaxPooling2D()(fine), 16)
    h = block(block(layers.MaxPooling2D()(middle), 32), 16)
    h = block(layers.Concatenate()([layers.UpSampling2D()(h), middle]), 12)
    h = layers.Conv2D(int(y.max()) + 1, 3, activation="softmax", padding="same")(
        layers.UpSampling2D()(h) + fine
    )
    return compiled(inputs, h, SPARSE, keras.optimizers.Adam(0.003))


def fine_tuning(x: np.ndarray, y: np.ndarray) -> keras.Model:
    import keras_hub  # Only this model needs it.

    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    inputs = keras.Input(x.shape[1:])
    pixels = layers.Normalization(mean=[124, 116, 104], variance=[58**2] * 3)(inputs)
    h = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(backbone(pixels)))
    return classifier(inputs, h, y, keras.optimizers.Adam(3e-4))


def mobilenet(x: np.ndarray, y: np.ndarray) -> keras.Model:
    body = keras.applications.MobileNetV2(x.shape[1:], 0.35, False, None, pooling="avg")
    for layer in body.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9  # See `batch_norm`.
    return classifier(body.input, body.output, y)


class LayerScale(layers.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.gamma = self.add_weight(input_shape[-1:], keras.initializers.Constant(1e-6))

    def call(self, maps: Any) -> Any:
        return self.gamma * maps


def convnext(x: np.ndarray, y: np.ndarray) -> keras.Model:
    """The layout of `keras.applications.ConvNeXtTiny`, with three narrow stages of one block."""
    inputs = keras.Input(x.shape[1:])
    h = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(24, 4, strides=4)(inputs))
    for width in (24, 48, 96):
        if width != h.shape[-1]:
            h = layers.Conv2D(width, 2, strides=2)(layers.LayerNormalization(epsilon=1e-6)(h))
        branch = layers.DepthwiseConv2D(7, padding="same")(h)
        branch = layers.Dense(4 * width, "gelu")(layers.LayerNormalization(epsilon=1e-6)(branch))
        h = h + LayerScale()(layers.Dense(width)(branch))
    pooled = layers.LayerNormalization(epsilon=1e-6)(layers.GlobalAveragePooling2D()(h))
    return classifier(inputs, pooled, y)


def count_regressor(x: dict[str, np.ndarray], y: np.ndarray) -> keras.Model:
    inputs, features = encoded_columns(x)
    features = layers.Dense(16, "elu")(layers.Dense(48, "elu")(features))
    return compiled(inputs, layers.Dense(1, "exponential")(features), "poisson")


def pinball(targets: Any, quantiles: Any) -> Any:
    errors, levels = ops.reshape(targets, (-1, 1)) - quantiles, ops.array([0.1, 0.5, 0.9])
    return ops.mean(ops.maximum(levels * errors, (levels - 1) * errors), axis=-1)


def quantile_regressor(x: dict[str, np.ndarray], y: np.ndarray) -> keras.Model:
    inputs, features = encoded_columns(x)
    for units in (128, 64, 32):
        features = layers.Dense(units, "gelu")(features)
    return compiled(inputs, layers.Dense(3)(features), pinball)


def forecaster(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:])
    h = layers.GRU(24)(layers.Conv1D(16, 7, 2, activation="relu")(inputs))
    return compiled(inputs, layers.Dense(y.shape[1])(h), "huber")


def lstm_forecaster(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:])
    h = layers.MaxPooling1D()(layers.Conv1D(24, 5, 2, activation="relu")(inputs))
    return compiled(inputs, layers.Dense(y.shape[1])(layers.LSTM(32)(h)), "mse")


def deep_resnet(x: np.ndarray, y: np.ndarray) -> keras.Model:
    """The sixteen bottleneck blocks of ResNet-50, at an eighth of their width, under SGD."""
    inputs = keras.Input(x.shape[1:])
    h = layers.MaxPooling2D(3, 2, "same")(conv_block(inputs, 8, size=7, stride=2))
    for width, depth in ((8, 3), (16, 4), (32, 6), (64, 3)):
        for index in range(depth):
            stride = 2 if index == 0 and width > 8 else 1
            branch = conv_block(conv_block(h, width, size=1, stride=stride), width)
            shortcut = h if index else normalized_conv(h, 4 * width, size=1, stride=stride)
            h = layers.ReLU()(shortcut + normalized_conv(branch, 4 * width, size=1))
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    return classifier(inputs, layers.GlobalAveragePooling2D()(h), y, optimizer)


def xception(x: np.ndarray, y: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:])
    h = layers.ReLU()(batch_norm(layers.Conv2D(16, 3, 2, "same")(inputs)))
    for filters in (32, 64):
        branch = batch_norm(layers.SeparableConv2D(filters, 3, padding="same")(layers.ReLU()(h)))
        h = layers.MaxPooling2D(3, 2, "same")(branch) + layers.Conv2D(filters, 1, 2, "same")(h)
    h = layers.Dropout(0.25)(layers.GlobalAveragePooling2D()(layers.ReLU()(h)))
    model = keras.Model(inputs, layers.Dense(y.shape[1])(h))
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(keras.optimizers.Adam(0.003), loss, metrics=["accuracy"])
    return model
