from helpers import stack
from keras import layers

import keras_gabor as kg


def test_the_report_opens_with_a_summary_and_groups_like_layers():
    blocks = [
        layer
        for index in range(5)
        for layer in (
            layers.Dense(4, name=f"d{index}"),
            layers.LayerNormalization(name=f"n{index}"),
        )
    ]
    model = stack(*blocks, layers.Dense(2, trainable=False, name="last"), shape=(3,))
    assert str(kg.initialize(model)).splitlines() == [
        "11 layers: 6 kept, 5 drawn. No data was given, so nothing was fitted.",
        "layer          action  why",
        "d0 and 4 more  drawn   from a VarianceScalingPrior",
        "n0 and 4 more  kept    its own start",
        "last           kept    it does not train",
    ]


def test_the_report_says_if_no_filter_reads_the_input():
    model = stack(layers.Conv2D(4, 1), layers.Conv2D(4, 3))
    assert "No stem was found" in str(kg.initialize(model))
