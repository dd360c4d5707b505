"""The networks of Pearce, Foong and Brintrup (2020). They output logits."""

import keras
from keras import layers

from keras_gabor.backend import Shape
from keras_gabor.checks import check_count


def paper_cnn(image_shape: Shape, num_classes: int = 10, depth: int = 1) -> keras.Model:
    """Make the paper's CNN, with layers named `stem`, `conv_2`, `conv_3` and `head`.

    The stem has 16 filters of 5×5 at stride 2, and a 2×2 max-pool. Each further layer doubles the
    filters, at 3×3.

    Args:
        image_shape: `(height, width, channels)`.
        num_classes: The number of logits.
        depth: The number of convolutions.

    Returns:
        A built model that is not compiled.

    Raises:
        ValueError: If `depth` is not a positive integer, or the images are too small for the stem.

    Example:
        >>> kg.data.paper_cnn((28, 28, 1)).output_shape
        (None, 10)
    """
    hidden = [
        layers.Conv2D(16 * 2**i, 3, padding="same", activation="relu", name=f"conv_{i + 1}")
        for i in range(1, check_count("depth", depth))
    ]
    stem = layers.Conv2D(16, 5, strides=2, activation="relu", name="stem")
    top = [layers.Flatten(name="flatten"), layers.Dense(num_classes, name="head")]
    pool = layers.MaxPooling2D(name="pool")
    return keras.Sequential([keras.Input(image_shape), stem, pool, *hidden, *top])


def paper_mlp(image_shape: Shape, num_classes: int = 10, depth: int = 1) -> keras.Model:
    """Make the paper's fully connected network.

    Args:
        image_shape: `(height, width, channels)`.
        num_classes: The number of logits.
        depth: The number of hidden layers, each of 1,024 units.

    Returns:
        A built model that is not compiled.

    Raises:
        ValueError: If `depth` is not a positive integer.

    Example:
        >>> kg.data.paper_mlp((8, 8, 1), num_classes=3).output_shape
        (None, 3)
    """
    hidden = [layers.Dense(1024, activation="relu") for _ in range(check_count("depth", depth))]
    head = layers.Dense(num_classes, name="head")
    return keras.Sequential([keras.Input(image_shape), layers.Flatten(), *hidden, head])
