"""Setting a whole model's weights from a plan."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_gabor.backend import gather_workers, to_numpy
from keras_gabor.model.calibration import batch_size, calibrate
from keras_gabor.model.head import fit_head, read_head_sample
from keras_gabor.model.plans import Plan, Priors, as_plan, assign_priors, bias_start, fixed_starts
from keras_gabor.model.reading import Sample, batches, peek, read_first
from keras_gabor.model.slots import Kernels, Slot
from keras_gabor.model.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.kernels import sample_kernel
from keras_gabor.priors.labels import check_every_class
from keras_gabor.seeds import Seed, make_generator


def _pooled(sample: Sample, variable: keras.Variable) -> Sample:
    """Join the samples of all workers, each of which may have read its own shard."""
    x = tree.map_structure(lambda array: gather_workers(array, variable), sample.x)
    if sample.labels is None or sample.counts is None:
        return Sample(x)
    counts = gather_workers(sample.counts, variable).reshape(-1, len(sample.counts))
    pooled = Sample(x, gather_workers(sample.labels, variable), counts.sum(axis=0))
    check_every_class(counts.sum(axis=0), " If a long data set is sorted by class, shuffle it.")
    return pooled.in_turn() if len(counts) > 1 else pooled


def _draw(slot: Slot, prior: Prior, random: np.random.Generator) -> None:
    slot.kernel.assign(sample_kernel(prior, tuple(slot.kernel.shape), slot.layout, random))


def initialize(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    priors: Priors = "gabor",
    seed: Seed = None,
    stem: Any = None,
    head: Any = None,
) -> dict[str, Prior]:
    """Draw new weights for a built model, in place. After an error, no weight has changed.

    A plan restarts every trainable Dense, convolution and normalization layer. Frozen layers stay
    as they are, so freeze a pretrained backbone first. With images, the default plan calibrates
    the stem and sets batch norm's statistics. With labels too, it fits the first hidden
    convolutions and the head.

    Args:
        model: A Sequential, Functional or subclassed model.
        x: Inputs as `fit` would get them: arrays, or a data set of batches. Only a part is read.
        y: Class labels, if `x` is an array: integers, a column or one-hot rows.
        priors: `"gabor"`, `"paper"`, `"he"` or `"glorot"`; or a mapping from layer name to prior,
            which draws those layers alone.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        stem: The stem's name, a list of names, or False for none. By default it is found.
        head: The head's name, or False to ignore the labels. By default it is found.

    Returns:
        The prior of each layer that was set, at the scale it was given, for use as `priors=`.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1), num_classes=10)
        >>> priors = kg.initialize(model, x / 255, y, seed=0)
        >>> [type(prior).__name__ for prior in priors.values()]
        ['GaborPrior', 'FeatureSpecificPrior']
    """
    kernels, plan = Kernels(model), as_plan(priors) or Plan()
    structure = head_slot = sample = None
    if x is not None or y is not None:
        example, labels, source = peek(batches(model, x, y))
        structure = Structure(model, example)
    chosen = assign_priors(structure or kernels, priors, stem)
    anchor = next(iter(chosen)).kernel
    if structure and plan.head and labels is not None and head is not False:
        head_slot = structure.head(head)
        num_features, num_outputs = head_slot.shape[-2:]
        sample = _pooled(
            read_head_sample(source, example, num_features, num_outputs, plan.head), anchor
        )
    elif structure:
        sample = _pooled(Sample(read_first(source, batch_size(structure))[0]), anchor)
    # Workers must agree, so all take the first one's seed and, at the end, its weights.
    shared_seed = gather_workers(make_generator(seed).integers(2**52, size=1), anchor)[0]
    random = np.random.default_rng(shared_seed)

    # Assignments inside the scope are only staged.
    with keras.StatelessScope() as scope:
        for slot, prior in chosen.items():
            _draw(slot, prior, random)
        for weight, value in fixed_starts(model, priors, chosen):
            weight.assign(value)
        if structure and sample and (plan.stem or plan.head or as_plan(priors) is None):
            calibrate(structure, plan, chosen, sample, random)
            if plan.head and head_slot in chosen:
                chosen[head_slot] = fit_head(structure, head_slot, sample, plan.head)
                _draw(head_slot, chosen[head_slot], random)
                if head_slot.bias is not None:
                    head_slot.bias.assign(bias_start(head_slot, chosen[head_slot]))
    staged = [(weight, scope.get_current_value(weight)) for weight in model.weights]
    values = [(weight, to_numpy(value)) for weight, value in staged if value is not None]
    for weight, value in values:
        if not np.isfinite(value).all():
            raise ValueError(
                f"The new {weight.path} holds NaN or infinity: the model's activations overflow on "
                "this data. Scale the inputs, and check any frozen weights."
            )
    for weight, value in values:
        weight.assign(ops.convert_to_tensor(gather_workers(value[None], anchor)[0]))
    return {slot.name: prior for slot, prior in chosen.items()}
