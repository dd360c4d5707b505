"""The table of layer kinds. To support a new kind of layer, add a row to `KINDS`."""

import dataclasses

from keras import layers


@dataclasses.dataclass(frozen=True)
class Part:
    """One kernel of a layer that can take a prior.

    Attributes:
        weight: The variable's name.
        prefix: How the names of the layer's `..._initializer` and `..._regularizer` begin.
        layout: The order of its axes: `"conv"`, `"depthwise"` or `"transposed"`.
        has_bias: Whether the layer's bias is added to this kernel's output.
        suffix: What follows the layer's name in a mapping of priors.
    """

    weight: str = "kernel"
    prefix: str = "kernel"
    layout: str = "conv"
    has_bias: bool = True
    suffix: str = ""


@dataclasses.dataclass(frozen=True)
class Kind:
    """What the package needs to know about some classes of layer.

    Attributes:
        parts: The kernels that can take a prior.
        is_direct: Whether each output channel is the response of one filter of the kernel.
        is_plain: Whether that response is also a patch of the whole input times the filter.
        is_loop: Whether it calls its inner layers in a loop, where hooks can observe nothing.
    """

    name: str
    classes: tuple[type, ...]
    parts: tuple[Part, ...] = ()
    is_direct: bool = False
    is_plain: bool = False
    is_loop: bool = False


# The first row that matches a layer is its kind.
KINDS = (
    Kind("dense", (layers.Dense,), (Part(),), is_direct=True, is_plain=True),
    Kind(
        "convolution",
        (layers.Conv1D, layers.Conv2D, layers.Conv3D),
        (Part(),),
        is_direct=True,
        is_plain=True,
    ),
    Kind(
        "depthwise",
        (layers.DepthwiseConv1D, layers.DepthwiseConv2D),
        (Part(prefix="depthwise", layout="depthwise"),),
        is_direct=True,
    ),
    Kind(
        "separable",
        (layers.SeparableConv1D, layers.SeparableConv2D),
        (
            Part("depthwise_kernel", "depthwise", "depthwise", has_bias=False),
            Part("pointwise_kernel", "pointwise", suffix="/pointwise"),
        ),
    ),
    Kind(
        "transposed",
        (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
        (Part(layout="transposed"),),
        is_direct=True,
    ),
    Kind(
        "convolutional_lstm",
        (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D),
        (Part(has_bias=False),),  # Its bias holds the forget gate's start, and stays.
        is_loop=True,
    ),
    Kind("recurrent", (layers.RNN, layers.Bidirectional), is_loop=True),
    Kind("time_distributed", (layers.TimeDistributed,)),
    Kind("spectral_normalization", (layers.SpectralNormalization,)),
    Kind("batch_norm", (layers.BatchNormalization,)),
    Kind("normalization", (layers.LayerNormalization, layers.GroupNormalization)),
    Kind("attention", (layers.MultiHeadAttention, layers.GroupQueryAttention)),
    Kind("einsum", (layers.EinsumDense,)),
    Kind("embedding", (layers.Embedding,)),
    Kind("flatten", (layers.Flatten,)),
)
OTHER = Kind("other", ())


def kind_of(layer: layers.Layer | None) -> Kind:
    return next((kind for kind in KINDS if isinstance(layer, kind.classes)), OTHER)


def is_channels_first(layer: layers.Layer) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"
