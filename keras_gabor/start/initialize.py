"""Setting a whole model's weights from a plan."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gabor.backend import gather_workers, to_numpy
from keras_gabor.checks import check_choice, invalid
from keras_gabor.inputs.batches import Data
from keras_gabor.network.freshness import checksum, remember_start
from keras_gabor.network.optimizers import unused_optimizer_state
from keras_gabor.network.slots import check_model, own_weights
from keras_gabor.network.structure import Choice, Structure
from keras_gabor.network.weights import Weights
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.draft import Draft
from keras_gabor.start.drafting import NothingFresh, make_draft
from keras_gabor.start.leaks import CANNOT_REDO, Guard, fingerprints, remove_guard
from keras_gabor.start.penalties import attach, recentred, record
from keras_gabor.start.plan import Plan, Priors, as_plan
from keras_gabor.start.report import Start
from keras_gabor.start.steps.head import FitHead


def _started_layers(draft: Draft) -> list[keras.Layer]:
    """The layers that the draft changes, and that are then left with nothing learned."""
    started = []
    for layer in [*draft.structure.layers.values(), draft.structure.model]:
        are_set = [weight in draft.weights for weight in own_weights(layer)]
        if any(are_set) and (layer in draft.fresh or all(are_set)):
            started.append(layer)
    return started


def _commit(draft: Draft, optimizer_state: Weights, recentres: bool) -> None:
    """Give the model the draft's values: all of them, even if the user interrupts."""
    model, changes = draft.structure.model, list(optimizer_state)
    for weight in filter(draft.weights.__contains__, model.weights):
        # Workers must agree to the last bit, so all take the first one's.
        value = gather_workers(to_numpy(draft.weights[weight])[None], weight)[0]
        changes.append((weight, ops.convert_to_tensor(value.copy(), weight.dtype)))

    def assign_all() -> None:
        for variable, value in changes:
            variable.assign(value)
        for layer in _started_layers(draft):
            remember_start(layer)
        for slot, prior in draft.priors.items():
            record(slot, prior, draft.errors.get(slot))
        pairs = draft.priors.items() if recentres else ()
        attach(model, [penalty for slot, prior in pairs for penalty in recentred(slot, prior)])

    try:
        assign_all()
    except BaseException:
        assign_all()
        raise


@dataclasses.dataclass(frozen=True)
class _Request:
    """One call of `initialize`, which can be made again on other data."""

    model: keras.Model
    priors: Plan | Mapping[str, Any]
    seed: int
    stem: Choice
    head: Choice
    start: Start = dataclasses.field(default_factory=Start)

    def draft(self, structure: Structure, data: Data | None, restart: bool) -> Draft:
        random = np.random.default_rng(self.seed)
        choices: dict[str, Any] = {"restart": restart, "stem": self.stem, "head": self.head}
        return make_draft(structure, data, self.priors, random, **choices)

    def apply(self, draft: Draft, data: Data | None, restart: bool) -> None:
        model, is_plan = self.model, isinstance(self.priors, Plan)
        optimizer_state = unused_optimizer_state(model) if restart else Weights()
        hashes = set()
        if data is not None and draft.sample and draft.heads and hasattr(model, "fit"):
            hashes = fingerprints(data, draft.sample)
        self._report(draft, data)
        _commit(draft, optimizer_state, recentres=restart or is_plan)
        if hashes:
            checksums = {layer: checksum(layer) for layer in _started_layers(draft)}
            Guard(model, hashes, checksums, self._redo).install()
        elif is_plan:  # It has drawn every started layer again.
            remove_guard(model)

    def _redo(self, data: Data) -> None:
        # Never a restart, since trained layers may have been unfrozen meanwhile.
        structure = Structure(self.model, data.first().x)
        try:
            draft = self.draft(structure, data, restart=False)
        except NothingFresh:
            raise ValueError(CANNOT_REDO) from None
        if not {slot.name for slot in draft.priors}.issuperset(self.start):
            raise ValueError(CANNOT_REDO)
        self.apply(draft, data, restart=False)

    def _report(self, draft: Draft, data: Data | None) -> None:
        start, structure = self.start, draft.structure
        start.clear()
        start.update({slot.name: prior for slot, prior in draft.priors.items()})
        # A slot has its layer's name, and its note takes the place of the layer's.
        named = [(structure.model.name, structure.model), *structure.layers.items()]
        named += structure.slots.items()
        start.layers = {name: draft.notes[each] for name, each in named if each in draft.notes}
        start.remarks = []
        if not isinstance(self.priors, Plan):
            return
        steps = self.priors.all_steps()
        if draft.sample is not None:
            part = "" if draft.sample.is_whole else "the first "
            start.remarks.append(f"Sampled from {part}{draft.sample.counts.sum():,} examples.")
        elif steps and data is None:
            start.remarks.append("No data was given, so nothing was fitted.")
        has_filters = any(slot.num_pixels > 1 for slot in structure.slots.values())
        wants_stem = self.priors.stem is not None and self.stem is not False and has_filters
        if wants_stem and not structure.stems(self.stem):
            start.remarks.append("No stem was found: no filter reads the input. See `stem=`.")
        wants_head = self.head is not False and any(isinstance(step, FitHead) for step in steps)
        if wants_head and draft.sample is not None and not draft.heads:
            start.remarks.append(
                "No head was fitted. That takes targets, and a Dense layer or a convolution that "
                "alone leads to an output."
            )


def initialize(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | None = None,
    validation_split: float = 0.0,
    priors: Priors = "gabor",
    restart: bool = False,
    seed: Seed = None,
    stem: Choice = None,
    head: Choice = None,
) -> Start:
    """Give a model's fresh layers a structured start, in place.

    Trained weights are kept, with every layer beneath them, and so is any start that the model's
    author chose: only white noise is replaced. With inputs, the default plan calibrates the stem
    and sets batch norm's statistics. With targets too, it fits some hidden layers, and each head
    by its loss.
    If `fit` then validates on some of these examples, the start is first made again without them.

    Args:
        model: A Sequential, Functional or subclassed model. If it is compiled, its loss says what
            the task is. If it is not built, `x` builds it.
        x: Inputs as `fit` would get them: arrays, or a data set of batches.
        y: Targets as `fit` would get them, if `x` is an array.
        sample_weight: As in `fit`.
        class_weight: As in `fit`.
        validation_split: As in `fit`: this share of the rows, at the end, is left out.
        priors: `"gabor"`, `"paper"`, `"he"`, `"glorot"` or a `Plan`. One prior or TFP
            distribution serves every fresh kernel. A mapping from layer name to prior draws just
            those layers, trained or not.
        restart: Whether to forget all training: every weight that is not frozen is drawn again,
            and the optimizer loses its state.
        seed: An integer, a `keras.random.SeedGenerator` or None.
        stem: The stem's name, a list of names, or False for none. By default all are found.
        head: A head's name, a list of names, or False to ignore the targets. By default each
            output's head is found.

    Returns:
        A `Start`: the prior of each kernel that was set, for use as `priors=`. Print it to see
        what was drawn, fitted and kept.

    Raises:
        ValueError: If no kernel is fresh and `restart` is False, if several layers could be one
            output's head, or if the data does not fit the model. No weight has then changed.

    Example:
        >>> (x, y), _ = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1), num_classes=10)
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> print(kg.initialize(model, x / 255, y, validation_split=0.2, seed=0))
        2 layers: 2 fitted. Sampled from 2,400 examples.
        layer  action  why
        stem   fitted  the stem, calibrated on the inputs
        head   fitted  the head, for 10 classes, on 2,400 examples
    """
    check_model(model)
    check_choice("restart", restart, [True, False])
    chosen = priors if isinstance(priors, Mapping) else as_plan(priors)
    data = None
    if any(part is not None for part in (x, y, sample_weight)):
        data, _ = Data(model, x, y, sample_weight, class_weight).split(validation_split)
    elif validation_split:
        raise invalid("validation_split", "0 where there is no data", validation_split)
    structure = Structure(model, None if data is None else data.first().x)
    if not model.trainable_weights:
        raise ValueError("The model has no trainable weights, so there is nothing to initialize.")
    # Workers must agree, so all take the first one's seed.
    seeds = gather_workers(make_generator(seed).integers(2**52, size=1), model.weights[0])
    request = _Request(model, chosen, int(seeds[0]), stem, head)
    request.apply(request.draft(structure, data, restart), data, restart)
    return request.start
