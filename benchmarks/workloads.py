"""Seven networks of the kinds that people train, each with its data set and its recipe."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import layers


def batch_norm(x: Any) -> Any:
    # At the default momentum, the moving statistics lag for hundreds of steps.
    return layers.BatchNormalization(momentum=0.9)(x)


def normalized_conv(x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
    convolution = layers.Conv2D(
        filters, size, stride, padding="same", use_bias=False, kernel_initializer="he_normal"
    )
    return batch_norm(convolution(x))


def conv_block(x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
    return layers.ReLU()(normalized_conv(x, filters, size, stride))


def pooled_head(x: Any, num_outputs: int) -> Any:
    pooling = layers.GlobalAveragePooling2D if x.ndim == 4 else layers.GlobalAveragePooling1D
    return layers.Dense(num_outputs)(pooling()(x))


def resnet(images: Any, num_outputs: int = 10) -> Any:
    x = layers.MaxPooling2D()(conv_block(images, 16))
    for filters in (16, 16, 32, 32, 64, 64):
        stride = 1 if filters == x.shape[-1] else 2
        residual = normalized_conv(conv_block(x, filters, stride=stride), filters)
        shortcut = x if stride == 1 else normalized_conv(x, filters, size=1, stride=stride)
        x = layers.ReLU()(residual + shortcut)
    return pooled_head(x, num_outputs)


def plain(images: Any, num_outputs: int = 10) -> Any:
    x = images
    for filters in (16, 32, 64):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Dense(128, activation="relu")(layers.Flatten()(x))
    return layers.Dense(num_outputs)(x)


def mixer(images: Any, num_outputs: int = 10) -> Any:
    x = batch_norm(layers.Conv2D(64, 4, strides=4, activation="relu")(images))
    for _ in range(4):
        spatial = layers.DepthwiseConv2D(5, padding="same", activation="relu")
        x = x + batch_norm(spatial(x))
        x = batch_norm(layers.Conv2D(64, 1, activation="relu")(x))
    return pooled_head(x, num_outputs)


def inverted(images: Any, num_outputs: int = 10) -> Any:
    """MobileNetV2's inverted residual blocks. No default was tuned on it."""
    x = conv_block(images, 16, stride=2)
    for filters, stride in [(16, 1), (32, 2), (32, 1), (48, 2), (48, 1)]:
        wide = conv_block(x, 3 * x.shape[-1], size=1)
        wide = layers.DepthwiseConv2D(3, stride, padding="same", use_bias=False)(wide)
        narrow = normalized_conv(layers.ReLU()(batch_norm(wide)), filters, size=1)
        x = x + narrow if stride == 1 else narrow
    return pooled_head(conv_block(x, 128, size=1), num_outputs)


class Positions(layers.Layer):
    """Adds a trainable vector to each token."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        noise = keras.initializers.RandomNormal(stddev=0.02)
        self.table = self.add_weight(name="table", shape=input_shape[1:], initializer=noise)

    def call(self, tokens: Any) -> Any:
        return tokens + self.table


def transformer(images: Any, num_outputs: int = 10) -> Any:
    width = 48
    patches = layers.Conv2D(width, 4, strides=4)(images)
    x = Positions()(layers.Reshape((-1, width))(patches))
    for _ in range(3):
        normalized = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(num_heads=2, key_dim=24)(normalized, normalized)
        hidden = layers.Dense(2 * width, activation="relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    return pooled_head(layers.LayerNormalization()(x), num_outputs)


def photos(images: Any, num_outputs: int = 5) -> Any:
    x = layers.MaxPooling2D()(conv_block(images, 24, size=7, stride=3))
    x = conv_block(x, 32)
    x = conv_block(x, 48, stride=2)
    x = conv_block(x, 64, stride=2)
    return pooled_head(conv_block(x, 64), num_outputs)


def waveform(signals: Any, num_outputs: int = 10, stem: Any = None) -> Any:
    """`stem` is a layer to use in place of the first convolution."""
    stem = stem or layers.Conv1D(32, 80, strides=8, padding="same", use_bias=False)
    later = [layers.Conv1D(n, 3, padding="same", use_bias=False) for n in (32, 64, 64)]
    x = signals
    for convolution in [stem, *later]:
        x = layers.MaxPooling1D(4)(layers.ReLU()(batch_norm(convolution(x))))
    return pooled_head(x, num_outputs)


def unet(images: Any, num_outputs: int = 12) -> Any:
    x, skips = conv_block(images, 16), []
    for filters in (16, 32):
        x = conv_block(layers.MaxPooling2D()(x), filters)
        skips.append(x)
    x = conv_block(conv_block(layers.MaxPooling2D()(x), 48), 32)
    while skips:
        x = conv_block(layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()]), 16)
    return layers.UpSampling2D(interpolation="bilinear")(layers.Conv2D(num_outputs, 1)(x))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network that outputs logits, and how it is trained.

    Attributes:
        num_steps: The budget, T.
        rate: The peak learning rate, before tuning.
        augment: Whether to mirror half of the images, and shift each by up to 2 pixels.
        sgd: Whether to use Nesterov's SGD, or else AdamW.
        num_examples: How many training examples to use, if not all.
    """

    network: Callable[[Any], Any]
    data: str
    num_steps: int
    batch_size: int
    rate: float
    augment: bool = True
    sgd: bool = False
    num_examples: int | None = None

    def build(self, shape: tuple[int, ...]) -> keras.Model:
        inputs = keras.Input(shape)
        return keras.Model(inputs, self.network(inputs))

    def optimizer(self, rate: float, num_steps: int) -> keras.optimizers.Optimizer:
        """The rate rises for a tenth of the steps, and then falls along a cosine."""
        num_warmup = num_steps // 10
        schedule = keras.optimizers.schedules.CosineDecay(
            rate / 25, num_steps - num_warmup, warmup_target=rate, warmup_steps=num_warmup
        )
        if self.sgd:
            return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True, weight_decay=5e-3)
        return keras.optimizers.AdamW(schedule, weight_decay=0.01)


WORKLOADS = {
    "resnet": Workload(resnet, "cifar10", 1500, 64, 0.2, sgd=True),
    "plain": Workload(plain, "cifar10", 1500, 64, 3e-3),
    "mixer": Workload(mixer, "cifar10", 1500, 64, 1e-2),
    "transformer": Workload(transformer, "cifar10", 1500, 64, 3e-3),
    "inverted": Workload(inverted, "cifar10", 1000, 64, 1e-2),
    "photos": Workload(photos, "flowers", 1200, 32, 3e-3),
    "waveform": Workload(waveform, "spoken_digits", 600, 32, 3e-3, augment=False),
    "waveform_300": Workload(
        waveform, "spoken_digits", 500, 32, 3e-3, augment=False, num_examples=300
    ),
    "unet": Workload(unet, "camvid", 400, 8, 5e-3, augment=False),
}
