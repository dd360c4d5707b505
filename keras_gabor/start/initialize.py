"""Setting a whole model's weights from a plan."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import gather_workers, to_numpy
from keras_gabor.checks import check_choice
from keras_gabor.inputs.batches import Data
from keras_gabor.network.marks import marked
from keras_gabor.network.slots import Kernels, check_built
from keras_gabor.network.structure import Structure
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.draft import Draft
from keras_gabor.start.drafting import choose_priors, draw_kernels
from keras_gabor.start.plan import Plan, Priors, as_plan
from keras_gabor.start.reading import find_tasks, sample_for
from keras_gabor.start.records import record
from keras_gabor.start.report import Start
from keras_gabor.start.steps.head import FitHead


def make_draft(
    kernels: Kernels,
    data: Data | None,
    priors: Priors,
    random: np.random.Generator,
    *,
    restart: bool | None = None,
    stem: Any = None,
    head: Any = None,
) -> Draft:
    """Return the weights that `initialize` would set."""
    draft, plan = choose_priors(kernels, priors, random, restart, stem), as_plan(priors)
    draw_kernels(draft)
    steps = plan.all_steps() if plan else []
    if steps and data is not None:
        draft.tasks = find_tasks(draft.structure, data, head)
        draft.sample = sample_for(draft.structure, data, draft.tasks)
    for step in steps:
        step.apply(draft)
    return draft


def _commit(draft: Draft) -> None:
    """Give the model the draft's values: all of them, even if the user interrupts."""
    changes = []
    for weight in draft.kernels.model.weights:
        if id(weight) in draft.values:
            # Workers must agree to the last bit, so all take the first one's.
            value = gather_workers(to_numpy(draft.values[id(weight)])[None], weight)[0]
            value = marked(value, weight.dtype) if id(weight) in draft.ours else value
            changes.append((weight, ops.convert_to_tensor(value, weight.dtype)))

    def assign_all() -> None:
        for weight, value in changes:
            weight.assign(value)
        for slot, prior in draft.priors.items():
            record(slot, prior)

    try:
        assign_all()
    except BaseException:
        assign_all()
        raise


def _remarks(draft: Draft, plan: Plan, data: Data | None, stem: Any, head: Any) -> list[str]:
    remarks = []
    if plan.stem is not None and stem is not False and not draft.structure.stems(stem):
        remarks.append(
            "No stem was found: no free kernel wider than 1×1 reads the input. See `stem=`."
        )
    if draft.sample is None:
        return remarks + ["No data was given, so nothing was fitted."] * (data is None)
    wants_head = head is not False and any(isinstance(s, FitHead) for s in plan.all_steps())
    if wants_head and not draft.tasks:
        remarks.append(
            "No head was fitted. That takes targets, and a Dense layer or a convolution that "
            "alone leads to an output."
        )
    part = "" if draft.sample.is_whole else "the first "
    remarks.append(f"Sampled from {part}{draft.sample.counts.sum():,} examples.")
    return remarks


def initialize(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    class_weight: dict[int, float] | None = None,
    priors: Priors = "gabor",
    restart: bool = False,
    seed: Seed = None,
    stem: Any = None,
    head: Any = None,
) -> Start:
    """Give a built model's fresh layers a structured start, in place.

    Trained weights are kept, and so is any start that the model's author chose: only white noise
    is replaced. With inputs, the default plan calibrates the stem and sets batch norm's
    statistics. With targets too, it fits some hidden layers and each head. After an error, no
    weight has changed.

    Args:
        model: A Sequential, Functional or subclassed model. If it is compiled, its loss says what
            the task is.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        y: Targets as `fit` would get them, if `x` is an array.
        sample_weight: As in `fit`.
        class_weight: As in `fit`.
        priors: `"gabor"`, `"paper"`, `"he"`, `"glorot"` or a `Plan`. One prior or TFP
            distribution serves every fresh kernel. A mapping from layer name to prior draws just
            those layers, trained or not.
        restart: Whether to also draw the layers that hold trained weights. Frozen ones stay.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        stem: The stem's name, a list of names, or False for none. By default it is found.
        head: A head's name, a list of names, or False to ignore the targets. By default each
            output's head is found.

    Returns:
        A `Start`: the prior of each kernel that was set, for use as `priors=`. Print it to see
        what was drawn, fitted and kept.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1), num_classes=10)
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> print(kg.initialize(model, x / 255, y, seed=0))
        layer  action  why
        stem   fitted  the stem, calibrated on the inputs
        head   fitted  the head, for 10 classes, on 3,000 examples
        Sampled from 3,000 examples.
    """
    check_built(model)
    check_choice("restart", restart, [True, False])
    plan = as_plan(priors)
    has_data = any(part is not None for part in (x, y, sample_weight))
    data = Data(model, x, y, sample_weight, class_weight) if has_data else None
    has_structure = plan is not None and bool(plan.stem or plan.all_steps())
    if has_structure:
        kernels: Kernels = Structure(model, data and data.first().x)
    else:
        kernels = Kernels(model)
    if not model.trainable_weights:
        raise ValueError("The model has no trainable weights, so there is nothing to initialize.")
    # Workers must agree, so all take the first one's seed.
    seeds = gather_workers(make_generator(seed).integers(2**52, size=1), model.weights[0])
    random = np.random.default_rng(seeds[0])
    draft = make_draft(kernels, data, priors, random, restart=restart, stem=stem, head=head)
    names = [n for n in (*kernels.layers, *kernels.slots) if n in draft.notes]
    start = Start(
        {slot.name: prior for slot, prior in draft.priors.items()},
        {name: draft.notes[name] for name in names},
        _remarks(draft, plan, data, stem, head) if plan and has_structure else [],
    )
    _commit(draft)
    return start
