"""The benchmarks' networks, besides the paper's. All output logits from a layer named `head`."""

from typing import Any

import keras
from keras import layers

CIFAR = (32, 32, 3)


def _classifier(body: list[Any], shape: tuple[int, ...] = CIFAR, classes: int = 10) -> keras.Model:
    return keras.Sequential([keras.Input(shape), *body, layers.Dense(classes, name="head")])


def _normalized(filters: int, size: int, stride: int, name: str | None = None) -> list[Any]:
    convolution = layers.Conv2D(filters, size, stride, "same", use_bias=False, name=name)
    # At the default momentum, the moving statistics lag for hundreds of steps.
    return [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def batch_norm_net() -> keras.Model:
    body = _normalized(32, 5, 2, "stem") + _normalized(48, 3, 2) + _normalized(64, 3, 2)
    return _classifier([*body, *_normalized(96, 3, 1), layers.GlobalAveragePooling2D()])


def three_by_three_net() -> keras.Model:
    first, second = (layers.Conv2D(32, 3, activation="relu", name=n) for n in ("stem", "conv_2"))
    return _classifier(
        [first, layers.MaxPooling2D(), second, layers.MaxPooling2D(), layers.Flatten()]
    )


def one_layer_net(
    filters: int = 16,
    size: int = 11,
    batch_norm: bool = False,
    kind: Any = layers.Conv2D,
    **options: Any,
) -> keras.Model:
    """The paper's CNN with another stem, padded or cropped to give the same 14×14 map."""
    margin = (size - 5) // 2
    border = layers.ZeroPadding2D(margin) if margin >= 0 else layers.Cropping2D(-margin)
    stem = kind(filters, size, 2, name="stem", **options)
    norm = [layers.BatchNormalization(momentum=0.9)] if batch_norm else []
    return _classifier(
        [border, stem, *norm, layers.ReLU(), layers.MaxPooling2D(), layers.Flatten()]
    )


def small_resnet() -> keras.Model:
    """A stem and three residual blocks."""

    def apply(x: Any, stack: list[Any]) -> Any:
        for layer in stack:
            x = layer(x)
        return x

    inputs = keras.Input(CIFAR)
    x = apply(inputs, _normalized(16, 5, 2, "stem"))
    for filters in (16, 32, 64):
        stride = 1 if filters == 32 else 2
        branch = apply(x, _normalized(filters, 3, stride) + _normalized(filters, 3, 1)[:2])
        x = layers.ReLU()(branch + apply(x, _normalized(filters, 1, stride)[:2]))
    return keras.Model(inputs, layers.Dense(10, name="head")(layers.GlobalAveragePooling2D()(x)))
