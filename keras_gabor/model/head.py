"""Fitting a feature-specific prior to the features that reach a head."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import Tensor, compiled, to_numpy, widen
from keras_gabor.checks import check_choice, check_count
from keras_gabor.model.calibration import batch_size, calibrate
from keras_gabor.model.hooks import run
from keras_gabor.model.plans import Plan
from keras_gabor.model.reading import Sample, as_tensors, batches, example_size, peek, read_classes
from keras_gabor.model.slots import Slot
from keras_gabor.model.structure import Structure
from keras_gabor.priors.feature_specific import (
    PAPER_EXAMPLES_PER_CLASS,
    PRESETS,
    FeatureSpecificPrior,
)

NUM_EXAMPLES = 16_000
MAX_VALUES = 2**27  # Of the sample's inputs, and of its features.
MAX_PRODUCTS = 1.6e11  # In the Gram matrix.


def read_head_sample(
    source: Iterator[tuple[Any, Any]],
    example: Any,
    num_features: int,
    num_outputs: int | None,
    preset: str,
) -> Sample:
    budget = min(NUM_EXAMPLES, MAX_VALUES // max(num_features, example_size(example)))
    affordable = max(math.sqrt(MAX_PRODUCTS / num_features), MAX_PRODUCTS / num_features**2)
    budget = min(budget, int(affordable))
    least = PAPER_EXAMPLES_PER_CLASS if preset == "paper" else 2
    per_class = range(least, least if preset == "paper" else budget + least)
    return read_classes(source, num_outputs and max(num_outputs, 2), budget, per_class)


def _features(structure: Structure, head: Slot | None, sample: Sample) -> np.ndarray:
    """The head's inputs, or the model's outputs, under the weights of the present scope."""
    model = structure.model

    @compiled
    def forward(values: list[Tensor], x: Any) -> Tensor:
        found = []

        def keep(layer: Any, call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
            first = getattr(layer, "data_format", "") == "channels_first"
            found.append(ops.moveaxis(inputs, 1, -1) if first else inputs)
            return call(inputs, **kwargs)

        with keras.StatelessScope(list(zip(model.weights, values, strict=True))):
            outputs = run(model, x, [(head.layer, keep)] if head else [], batch_statistics=False)
        features = widen(found[-1] if head else outputs)
        # A head that runs at each position, and is then pooled, acts on the mean feature.
        return ops.mean(ops.reshape(features, (size, -1, features.shape[-1])), axis=1)

    values = [ops.convert_to_tensor(weight) for weight in model.weights]
    size = min(len(sample), batch_size(structure), 250)
    features = None
    for start in range(0, len(sample), size):
        # The last batch overlaps the one before, so that one trace serves all.
        rows = slice(min(start, len(sample) - size), start + size)
        batch = to_numpy(forward(values, as_tensors(sample[rows].x)))
        if features is None:
            features = np.empty((len(sample), batch.shape[1]), "float32")
        features[rows] = batch
    assert features is not None
    return features.reshape(len(sample), *structure.unflattened(head, features.shape[1]))


def fit_head(structure: Structure, head: Slot, sample: Sample, preset: str) -> FeatureSpecificPrior:
    return FeatureSpecificPrior.from_features(
        _features(structure, head, sample),
        sample.labels,
        preset=preset,
        num_outputs=head.shape[-1],
        class_counts=sample.counts,
        use_bias=head.bias is not None,
        dropout=structure.dropout(head),
    )


def fit_to_backbone(
    backbone: Any, x: Any, y: Any, preset: str, num_outputs: int | None
) -> FeatureSpecificPrior:
    check_choice("preset", preset, PRESETS)
    if num_outputs is not None:
        check_count("num_outputs", num_outputs)
    example, labels, source = peek(batches(backbone, x, y))
    if labels is None:
        raise ValueError("A head needs labels. Pass `y`, or a data set that yields them.")
    structure = Structure(backbone, example)
    if [len(shape) for shape in structure.output_shapes] != [1]:
        raise ValueError(
            "Expected a backbone that outputs (batch, features). Received shapes "
            f"{structure.output_shapes} after the batch. End it with Flatten or a global pooling."
        )
    sample = read_head_sample(source, example, structure.num_outputs, num_outputs, preset)
    with keras.StatelessScope():
        calibrate(structure, Plan(), {}, sample, np.random.default_rng(0))
        features = _features(structure, None, sample)
    return FeatureSpecificPrior.from_features(
        features,
        sample.labels,
        preset=preset,
        num_outputs=num_outputs,
        class_counts=sample.counts,
        dropout=structure.dropout(None),
    )
