"""Fitting a head that is yet to be made, to what a backbone outputs."""

from typing import Any

import numpy as np

from keras_gabor.checks import check_choice
from keras_gabor.inputs.batches import Data
from keras_gabor.network.freshness import layer_states
from keras_gabor.network.structure import Structure
from keras_gabor.priors.feature_specific import FeatureSpecificPrior
from keras_gabor.start.draft import Draft
from keras_gabor.start.features import Target, collect_rows
from keras_gabor.start.heads.closed_form import head_sample
from keras_gabor.start.reading import sample_for
from keras_gabor.start.solvers.head_priors import (
    PRESETS,
    likelihood_without_a_head,
    prior_from_rows,
)
from keras_gabor.start.steps.batch_norm import SetBatchNorm
from keras_gabor.start.steps.head import FitHead, most_examples


def fit_to_backbone(
    data: Data, preset: str, num_outputs: int | None, loss: Any
) -> FeatureSpecificPrior:
    """See `FeatureSpecificInitializer.from_data`."""
    check_choice("preset", preset, PRESETS)
    first = data.first()
    structure = Structure(data.model, first.x)
    shapes = [output.shape[1:] for output in structure.trace.outputs]
    if len(shapes) != 1 or not shapes[0]:
        raise ValueError(
            "Expected a backbone with one output, whose last axis holds the features. Received "
            f"outputs whose shapes after the batch are {shapes}."
        )
    *positions, num_features = shapes[0]
    if first.y is not None and np.ndim(first.y) <= len(positions):
        raise ValueError(
            f"The backbone outputs a map of shape {shapes[0]}, but the targets have no positions. "
            "End it with Flatten or a global pooling."
        )
    # Arrays may be sorted by class, so all of their labels are needed to count the classes.
    targets = first.y if data.is_stream else next(data.epoch()).y
    likelihood = likelihood_without_a_head(targets, tuple(positions), num_outputs, loss)
    has_indices = likelihood.read(first)[0].shape[-1] != likelihood.width
    if num_outputs is None and has_indices and data.is_stream:
        # The first batch may lack the last classes, so the sample must show how many there are.
        sample = sample_for(structure, data, [])
        labels = [batch.y for _, batch in sample.examples.batches(structure.batch_size)]
        likelihood = likelihood_without_a_head(np.concatenate(labels), tuple(positions), None, loss)
    else:
        sample = sample_for(structure, data, [likelihood])

    draft = Draft(structure, np.random.default_rng(0))
    draft.sample = sample
    # A fresh batch norm's moving statistics will soon be the data's.
    states = layer_states(structure)
    draft.fresh = {layer for layer, state in states.items() if state.is_fresh}
    SetBatchNorm().apply(draft)
    most = most_examples(FitHead(preset), likelihood)
    sample = head_sample(sample, likelihood, num_features, most)
    return prior_from_rows(collect_rows(draft, [Target(None, likelihood)], sample)[0], preset)
