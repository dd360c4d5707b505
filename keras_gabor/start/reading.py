"""Reading the tasks and the sample that a start is fitted to."""

import dataclasses
from typing import Any

import numpy as np
from keras import tree

from keras_gabor.backend import gather_workers, has_workers
from keras_gabor.inputs.batches import Data, scale_rows
from keras_gabor.likelihoods.tasks import Task, find_task
from keras_gabor.network.structure import Structure
from keras_gabor.start.sampling import Sample, read_sample

MAX_EXAMPLES = 16_000
MAX_SAMPLE_VALUES = 2**30  # A stream's sample takes up to four times this in a temporary file.
MAX_POOLED_VALUES = 2**26  # Workers exchange their samples in memory.


def find_tasks(structure: Structure, data: Data, head: Any = None) -> list[Task]:
    """Return the task of each output that has both targets and a head."""
    first = data.first()
    if first.y is None or head is False:
        return []
    chosen = {output.path: output for output in structure.outputs_with_heads(head)}
    outputs = [chosen.get(output.path, output) for output in structure.outputs]
    loss = getattr(structure.model, "loss", None)
    tasks = (find_task(outputs, i, first, loss) for i, o in enumerate(outputs) if o.path in chosen)
    return [task for task in tasks if task is not None]


def sample_for(structure: Structure, data: Data, tasks: list[Task]) -> Sample:
    """Return a sample of the data, or of all of its shards if there are several workers."""
    task = tasks[0] if tasks else None
    size = data.first().example_size
    anchor = next(iter(structure.model.weights), None)
    if anchor is None or not has_workers(anchor):
        return read_sample(data, min(MAX_EXAMPLES, MAX_SAMPLE_VALUES // size), task)
    budget = min(MAX_EXAMPLES, MAX_POOLED_VALUES // size)
    own = read_sample(data, budget, task)
    batch = own.examples.read(slice(None))
    weight = np.ones(len(batch)) if batch.weight is None else batch.weight
    weight = tree.map_structure(lambda part: scale_rows(part, own.importance), weight)
    batch = dataclasses.replace(batch, weight=weight).map(lambda a: gather_workers(a, anchor))
    return read_sample(Data(None, *batch.parts), budget, task)
