"""Attaching a plan's penalties to a built model."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_gabor.backend import Shape
from keras_gabor.checks import check_count, check_number
from keras_gabor.inputs.batches import Batch
from keras_gabor.likelihoods.families import BY_LINK, CATEGORICAL, GAUSSIAN
from keras_gabor.likelihoods.objective import Objective
from keras_gabor.likelihoods.probes import family_of_loss
from keras_gabor.network.slots import Slot
from keras_gabor.network.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.gabor.prior import GaborPrior
from keras_gabor.regularizers import GaborRegularizer, PriorRegularizer
from keras_gabor.start.assignment import assign_priors
from keras_gabor.start.penalties import (
    Penalty,
    attach,
    bias_prior,
    recorded_errors,
    recorded_priors,
)
from keras_gabor.start.plan import Priors

DEFAULT_TEMPERATURE = 0.3  # Exact MAP, at 1, underfits small data sets.
# Before batch norm, shrinking a kernel constrains nothing and only raises its effective learning
# rate. At the full temperature that rate grows so high that it costs points.
NORMALIZED_SHARE = 0.1
NOISE_SHARE = 0.2  # Of a fitted head's error. Training removes most of the rest.
UNKNOWN_NOISE = 1e-3  # About a good denoiser's squared error. Too weak a penalty does no harm.
UNKNOWN_NOISE_WARNING = (
    "`regularize` does not know how small this model's loss will become, so its penalties are "
    "weak. For a regression, call `initialize` with the data first. Or pass a `temperature`."
)


def _saved_names(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and "bias_regularizer" in config:
        yield config["name"]
    elif isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _saved_names(item)


def _check_saved(model: keras.Model, slots: list[Slot]) -> None:
    try:
        saved = set(_saved_names(model.get_config()))
    except NotImplementedError:
        saved = set()
    if lost := [slot.name for slot in slots if slot.layer.name not in saved]:
        raise ValueError(
            f"The penalties on {lost[:5]} would be lost on loading, since a subclassed model or "
            "layer makes those layers anew in its own code. Pass them a `kernel_regularizer` "
            "there. Or pass `saveable=False`, and call `regularize` again after each load."
        )


def _loss_scale(structure: Structure, is_noise_known: bool) -> float:
    """The size of the loss, as a multiple of one example's negative log likelihood.

    Keras averages a loss over positions and channels, where a likelihood sums.
    """
    prediction = structure.trace.prediction  # It has the form of the targets.
    terms = Objective.of(structure).terms(Batch(prediction, prediction))
    scales = []
    for index, term in terms.items():
        output = structure.outputs[index]
        family = BY_LINK.get(output.link, CATEGORICAL)
        if term.loss is not None:
            family = family_of_loss(term.loss, output) or GAUSSIAN
        scale = 1 / math.prod(output.shape[:-1] if family.is_coupled else output.shape)
        if family is GAUSSIAN and not is_noise_known:
            warnings.warn(UNKNOWN_NOISE_WARNING, stacklevel=3)
            scale *= UNKNOWN_NOISE
        scales.append(scale)
    return min(scales, default=1.0)


def _normalized_penalty(
    prior: Prior, strength: float, shape: Shape, **options: Any
) -> PriorRegularizer:
    """The penalty of a kernel of which only the shape matters."""
    if not isinstance(prior, GaborPrior):
        return PriorRegularizer(prior, NORMALIZED_SHARE * strength, **options)
    sampler = prior.sampler(shape)
    # The factor by which the misfit enters the density.
    shape_strength = strength * sampler.polar.concentration * sampler.count
    return GaborRegularizer(prior, shape_strength=shape_strength, **options)


def regularize(
    model: keras.Model,
    priors: Priors | None = None,
    *,
    num_examples: int,
    temperature: float | None = None,
    overwrite: bool = False,
    saveable: bool = True,
    in_loss: bool | None = None,
) -> None:
    """Add each prior's negative log density to the training loss, in place.

    Each penalty has the strength `temperature / num_examples`, and saves with the model. A bias
    gets a normal prior of standard deviation 1 about its start. A second call replaces the
    first's penalties. Call it on the model that you train: one that holds it is not retraced.

    Args:
        model: A built model, compiled or not.
        priors: A plan, a plan's name, one prior or TFP distribution for every kernel, or a mapping
            from layer name to prior. By default, the priors that `initialize` set in this program,
            or else the `"gabor"` plan's at He's variance.
        num_examples: The size of the training set.
        temperature: 1 is exact MAP, if the loss is a mean negative log likelihood. That can
            underfit, so the default is 0.3, with less on the size of a kernel that batch norm
            follows: none under a Gabor prior, and a tenth under any other. The default also
            shrinks to suit a loss that averages over many outputs, or a regression's small error.
        overwrite: Whether to replace other regularizers, such as L2. Otherwise they are an error.
        saveable: Whether to refuse a prior that cannot be saved, and layers that a subclassed
            model would rebuild without their penalties.
        in_loss: Whether the penalties count in `loss` and `val_loss`. Training is the same either
            way. By default they do only if you pass a `temperature`, so that early stopping sees
            the data's loss alone.

    Raises:
        ValueError: If a layer has another regularizer, if a penalty would be lost on loading, or if
            a prior does not fit its kernel. The model is then as it was.

    Example:
        >>> model = kg.data.paper_cnn((28, 28, 1), num_classes=10)
        >>> kg.regularize(model, kg.initialize(model), num_examples=1000)
        >>> len(model.losses)
        4
    """
    is_default = temperature is None
    in_loss = not is_default if in_loss is None else in_loss
    strength = DEFAULT_TEMPERATURE if is_default else check_number("temperature", temperature, 0)
    strength /= check_count("num_examples", num_examples)
    structure = Structure(model)
    if priors is None:
        priors = recorded_priors(structure) or None
    chosen = assign_priors(structure, priors)
    if saveable:
        _check_saved(model, list(chosen))
    normalized: set[Slot] = set()
    if is_default:
        if errors := recorded_errors(structure):  # A regression's loss is in its noise's units.
            strength *= min(NOISE_SHARE * min(errors), 1.0)
        # A model that cannot be run without data shows nothing of its batch norm or its loss.
        with contextlib.suppress(ValueError):
            normalized = structure.normalized(chosen)
            strength *= _loss_scale(structure, is_noise_known=bool(errors))
    penalties = []
    for slot, prior in chosen.items():
        prior.energy(keras.ops.zeros(slot.shape))  # So that any refusal comes now, not in `fit`.
        options: dict[str, Any] = {"layout": slot.layout, "saveable": saveable, "in_loss": in_loss}
        if slot in normalized:
            regularizer = _normalized_penalty(prior, strength, slot.shape, **options)
        else:
            regularizer = PriorRegularizer(prior, strength, **options)
        penalties.append(Penalty(slot, slot.kernel, regularizer))
        if slot.bias is not None:
            regularizer = PriorRegularizer(bias_prior(slot, prior), strength, in_loss=in_loss)
            penalties.append(Penalty(slot, slot.bias, regularizer))
    for penalty in penalties:
        if not (overwrite or isinstance(penalty.weight.regularizer, PriorRegularizer | None)):
            raise ValueError(
                f"The layer {penalty.slot.name!r} has a {penalty.attribute} already, and two "
                "priors would count twice. Pass `overwrite=True` to replace it, or leave the layer "
                "out of `priors`."
            )
    attach(model, penalties)
