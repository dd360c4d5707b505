"""Reading the heads and the sample that a start is fitted to."""

import dataclasses

import numpy as np
from keras import tree

from keras_gabor.backend import gather_workers, has_workers
from keras_gabor.inputs.batches import Data, scale_rows
from keras_gabor.likelihoods.likelihood import Likelihood, find_likelihood
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.network.structure import Choice, Structure
from keras_gabor.start.draft import Head
from keras_gabor.start.sampling import Sample, read_sample

MAX_EXAMPLES = 16_000
MAX_SAMPLE_VALUES = 2**30  # A stream's sample takes up to four times this in a temporary file.
MAX_POOLED_VALUES = 2**26  # Workers exchange their samples in memory.


def find_heads(structure: Structure, data: Data, choice: Choice = None) -> list[Head]:
    """Return the head of each output that has targets."""
    first = data.first()
    if first.y is None or choice is False:
        return []
    objective, heads = Objective.of(structure), []
    for output in sorted(structure.outputs_with_heads(choice), key=lambda output: output.index):
        if (term := objective.terms(first).get(output.index)) is None:
            continue
        likelihood = find_likelihood(objective, output, first)
        is_regression = likelihood is not None and likelihood.is_regression
        heads.append(Head(output, term, likelihood and likelihood.through_link(), is_regression))
    return heads


def sample_for(structure: Structure, data: Data, likelihoods: list[Likelihood]) -> Sample:
    """Return a sample of the data, or of all of its shards if there are several workers."""
    likelihood = likelihoods[0] if likelihoods else None
    size = data.first().example_size
    anchor = next(iter(structure.model.weights), None)
    if anchor is None or not has_workers(anchor):
        return read_sample(data, min(MAX_EXAMPLES, MAX_SAMPLE_VALUES // size), likelihood)
    budget = min(MAX_EXAMPLES, MAX_POOLED_VALUES // size)
    own = read_sample(data, budget, likelihood)
    batch = own.examples.read(slice(None))
    weight = np.ones(len(batch)) if batch.weight is None else batch.weight
    weight = tree.map_structure(lambda part: scale_rows(part, own.importance), weight)
    batch = dataclasses.replace(batch, weight=weight).map(lambda a: gather_workers(a, anchor))
    return read_sample(Data(None, *batch.parts), budget, likelihood)
