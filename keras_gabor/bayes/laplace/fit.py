"""The Laplace approximation: a normal posterior about a trained model's weights."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import scipy

from keras_gabor.bayes.forecasts import noise_variance
from keras_gabor.bayes.laplace.calibration import (
    Calibration,
    Rows,
    calibrate,
    cautious_temperature,
    sample_rows,
)
from keras_gabor.bayes.laplace.curvature import Curvature, Totals
from keras_gabor.bayes.laplace.kronecker import Factors
from keras_gabor.bayes.laplace.linearized import Laplace, batch_size_of, moments_of, slot_with_bias
from keras_gabor.bayes.laplace.normal_priors import normal_form
from keras_gabor.bayes.laplace.taps import Taps
from keras_gabor.bayes.likelihoods import Choice, find_likelihoods
from keras_gabor.bayes.network import MAX_PADDING, Network, join, named_variables
from keras_gabor.bayes.posterior import Posterior
from keras_gabor.checks import check_count, check_number, invalid
from keras_gabor.inputs.batches import Data
from keras_gabor.inputs.replay import Replay, as_validation_data
from keras_gabor.network.slots import Slot
from keras_gabor.network.structure import Structure
from keras_gabor.priors.base import Prior
from keras_gabor.priors.variance_scaling import VarianceScalingPrior
from keras_gabor.seeds import Seed, make_generator
from keras_gabor.start.assignment import assign_priors
from keras_gabor.start.penalties import bias_start
from keras_gabor.start.plan import Priors

MAX_LOG_SCALE = 30.0
NUM_SAMPLED_EXAMPLES = 256  # The training examples on which the entropy's rise is measured.
MAX_NOISE_RATIO = 10  # The residuals of a model that interpolates bound no noise, so stop here.

# The head's gradient cannot show how far the layers below it have overfitted. A model this many
# times its head's size is taken to have fitted as much as the head could, up to this share of
# the number of labels.
MIN_BODY_RATIO = 10
MAX_BODY_SHARE = 0.1

# Validation data chooses among these multiples of the evidence's scale. Draws of hidden layers
# stray from the linear model under a wide prior, so theirs may only narrow.
HEAD_SCALES = (0.01, 1.0, 100.0, 10_000.0)
HIDDEN_SCALES = (0.01, 0.1, 1.0)


def _can_fit(slot: Slot) -> bool:
    return slot.is_plain and "float" in slot.kernel.dtype and "8" not in slot.kernel.dtype


def _choose_slots(
    structure: Structure, layers: str | Sequence[str] | None, priors: Priors | None
) -> list[Slot]:
    eligible = [slot.name for slot in structure.called if _can_fit(slot)]
    if layers is None and isinstance(priors, Mapping):
        names = list(priors)
    elif layers is None or layers == "last":
        heads = [output.head.name for output in structure.outputs if output.head]
        names = [name for name in heads if name in eligible]
        names += eligible[-1:] if len(names) < len(structure.outputs) else []
    elif layers == "all":
        names = eligible
    elif isinstance(layers, str | list | tuple):
        names = [layers] if isinstance(layers, str) else list(layers)
    else:
        raise invalid("layers", "'last', 'all' or a list of layers' names", layers)
    chosen = {structure.slot(name).name for name in names}
    if others := sorted(chosen.difference(eligible)):
        raise ValueError(
            f"`fit_laplace` takes Dense layers and plain convolutions that the model calls, and "
            f"that are not quantized. Received: {others}. Choose others with `layers=`."
        )
    if not chosen:
        raise ValueError("`fit_laplace` needs a Dense layer or a plain convolution, and has none.")
    return [slot_with_bias(structure, name) for name in eligible if name in chosen]


def _choose_priors(structure: Structure, slots: list[Slot], priors: Priors | None) -> list[Prior]:
    originals = [structure.slots[slot.name] for slot in slots]
    assigned = assign_priors(structure, priors, originals)
    return [assigned.get(slot, VarianceScalingPrior()) for slot in originals]


def _scaled_by_evidence(
    factors: Factors, squared_distance: float, scale: float | None
) -> tuple[Factors, float]:
    """Return the factors with their prior's scale, and the layer's Occam term in the evidence."""
    curvatures = factors.curvatures

    def penalty(log_scale: float) -> float:
        volume = np.log1p(math.exp(log_scale) * curvatures).sum()
        return (squared_distance * math.exp(-log_scale) + volume) / 2

    if scale is None:  # The penalty is convex in the scale's logarithm.
        bounds = (-MAX_LOG_SCALE, MAX_LOG_SCALE)
        best = scipy.optimize.minimize_scalar(penalty, bounds=bounds, options={"xatol": 1e-3})
        scale = math.exp(best.x)
    return dataclasses.replace(factors, prior_scale=scale), -float(penalty(math.log(scale)))


class _Fit:
    """The steps of `fit_laplace`, which share the network and what is known of it so far."""

    layers: list[Factors]
    totals: Totals
    gradients: dict[int, np.ndarray]

    def __init__(self, network: Network, slots: list[Slot], replay: Replay, seed: Seed) -> None:
        self.network, self.slots, self.replay = network, slots, replay
        self.random = make_generator(seed)
        self.taps = Taps(network, slots)
        # The fewest examples that need no compilation of their own.
        probe = replay.first[: network.batch_size // MAX_PADDING]
        self.linear = self.taps.linear_heads(probe.x)
        self.heads = self.linear if len(self.linear) == len(slots) else None
        self.batch_size = batch_size_of(network, self.heads)
        self.learned_noise = network.residual_stddevs(replay.batches(network.batch_size))
        network.set_noise(self.learned_noise)

    def fit_curvature(self, priors: list[Prior], scale: float | None) -> float:
        """Find each layer's factors and the scale of its prior, and return the log evidence."""
        forms = [normal_form(prior, s.shape) for prior, s in zip(priors, self.slots, strict=True)]
        curvature = Curvature(self.taps, [form.root for form in forms], self.linear, self.random)
        for batch in self.replay.batches(self.batch_size):
            curvature.add(batch)
        self.totals, self.gradients, self.layers = curvature.totals, curvature.gradients, []
        log_evidence = self.totals.log_likelihood
        for slot, prior, form, factors in zip(
            self.slots, priors, forms, curvature.factors(), strict=True
        ):
            distance = form.squared_distance(self.network.value_of(slot.kernel))
            if slot.bias is not None:
                shift = self.network.value_of(slot.bias) - bias_start(slot, prior)
                distance += np.sum(shift**2)
            factors, occam = _scaled_by_evidence(factors, float(distance), scale)
            self.layers.append(factors)
            log_evidence += occam
        return float(log_evidence)

    def _head_of(self, index: int) -> Factors:
        """The factors of an output's head, or else of the last layer."""
        return self.layers[self.linear.get(index, -1)]

    def _num_fitted(self, index: int) -> float:
        """A low estimate of how many parameters training has fitted to one classifier's labels."""
        head = self._head_of(index)
        in_head = head.num_fitted(self.gradients[index]) if index in self.gradients else 0.0
        num_trained = sum(math.prod(w.shape) for w in self.network.model.trainable_weights)
        head_size = math.prod(self.network.structure.slots[head.layer].shape)
        if num_trained < MIN_BODY_RATIO * head_size:
            return in_head
        in_body = min(head.num_effective, MAX_BODY_SHARE * self.totals.weights[index])
        return max(in_head, in_body)

    def correct_noise(self) -> None:
        """Residuals understate the noise, by the degrees of freedom that fitting used up."""
        for index, stddev in self.learned_noise.items():
            count = max(self.totals.weights[index], 1) * len(stddev)
            free_share = max(1 - self._head_of(index).num_effective / count, MAX_NOISE_RATIO**-2)
            self.network.set_noise({index: stddev / math.sqrt(free_share)})

    def temper(self, temperature: float | None) -> Calibration:
        observed = self.network.observed
        classifiers = [each.index for each in observed if not each.is_regression]
        if temperature is None and classifiers:
            moments = moments_of(self.taps, [self.layers], self.heads)
            batches = self.replay.shuffled(min(self.batch_size, NUM_SAMPLED_EXAMPLES), self.random)
            sample = sample_rows(observed, moments, batches, self.random, NUM_SAMPLED_EXAMPLES)
            num_fitted = sum(map(self._num_fitted, classifiers))
            temperature = cautious_temperature(sample, self.totals, num_fitted)
        return Calibration(0, temperature or 1.0, {}, math.nan)

    def _takes_gain(self, index: int) -> bool:
        """Whether multiplying an output's head multiplies its logits."""
        likelihood = self.network.likelihoods[index]
        if likelihood.is_regression:
            return index in self.learned_noise
        tail = likelihood.output.tail
        return index in self.linear and tail is not None and not tail.offset.any()

    def validate(self, validation: Replay, temperature: float | None, rescale: bool) -> Calibration:
        multiples = (HIDDEN_SCALES if self.heads is None else HEAD_SCALES) if rescale else (1.0,)
        candidates = [
            [dataclasses.replace(f, prior_scale=f.prior_scale * multiple) for f in self.layers]
            for multiple in multiples
        ]
        moments = moments_of(self.taps, candidates, self.heads)
        batches = validation.shuffled(self.batch_size, self.random)
        sample = sample_rows(self.network.observed, moments, batches, self.random)
        sample = [self._with_held_out_noise(rows) for rows in sample]
        adjustable = list(filter(self._takes_gain, range(len(self.network.likelihoods))))
        best = calibrate(sample, temperature, adjustable)
        self.layers = candidates[best.candidate]
        return best

    def _with_held_out_noise(self, rows: Rows) -> Rows:
        index = rows.likelihood.index
        if index not in self.learned_noise:
            return rows
        variance = np.average((rows.targets - rows.parameters) ** 2, 0, rows.weights)
        variance = np.where(variance, variance, noise_variance(rows.likelihood))
        self.network.set_noise({index: np.sqrt(variance)})
        return dataclasses.replace(rows, likelihood=self.network.likelihoods[index])

    def apply(self, calibration: Calibration) -> None:
        """Put each gain into its head's weights, so that the draws have it too."""
        network, gains = self.network, [1.0] * len(self.slots)
        for index, gain in calibration.gains.items():
            stddev = network.likelihoods[index].stddev
            if stddev is None:
                gains[self.linear[index]] = gain
            else:
                network.set_noise({index: gain * stddev})
        values = []
        for index, (slot, gain) in enumerate(zip(self.slots, gains, strict=True)):
            values += [gain * network.value_of(w) for w in named_variables([slot]).values()]
            temperature = calibration.temperature * gain**2
            self.layers[index] = dataclasses.replace(self.layers[index], temperature=temperature)
        if any(gain != 1 for gain in gains):
            network.assign(join(values))

    def approximation(self, num_draws: int) -> Laplace:
        heads = None if self.heads is None else sorted(self.heads, key=self.heads.__getitem__)
        seed = int(self.random.integers(2**32))
        laplace = Laplace(self.network, num_draws, seed, self.layers, heads)
        laplace.taps = self.taps  # They are already compiled.
        return laplace


def fit_laplace(
    model: keras.Model,
    x: object,
    y: object = None,
    validation_data: object = None,
    *,
    validation_split: float = 0.0,
    layers: str | Sequence[str] | None = None,
    priors: Priors | None = None,
    likelihood: Choice = None,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    prior_scale: float | None = None,
    temperature: float | None = None,
    num_draws: int = 32,
    seed: Seed = 0,
) -> Posterior:
    """Give a trained model uncertainty, from the curvature of its loss. Nothing is trained.

    The posterior is normal about the model's weights, and predicts in closed form. It ranks the
    classes as the model does, so its accuracy is the same.

    Args:
        model: A trained model, which is not changed.
        x: The inputs that it was trained on, or a data set, in any form that `fit` takes.
        y: Their targets.
        validation_data: Held-out data, as `fit` takes it. If given, it chooses the prior's scale,
            the temperature, a gain on the logits and a regression's noise.
        validation_split: As in `fit`: the share of the rows, from the end, to hold out as
            `validation_data`. It is ignored if that is given.
        layers: `"last"`, `"all"` for every Dense layer and plain convolution, or a list of names.
            By default it is the last layer or, if `priors` is a mapping, the layers in that.
        priors: A plan, one prior, or a mapping from layer name to prior. By default, Gabors for
            the stem and He's prior for the rest. Each is used as the normal with its moments.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"` or a `Gaussian`, or a list or dict
            of those for several outputs. By default it follows the model's loss.
        sample_weight: As in `fit`. A weight of 2 counts an example twice.
        class_weight: As in `fit`.
        prior_scale: The factor on every prior's variance. By default, the evidence chooses one for
            each layer.
        temperature: The factor on the posterior's covariance: 1 is the plain Laplace
            approximation. By default, it is lowered wherever 1 would make a classifier timid.
        num_draws: How many draws `samples`, `parameters` and `to_model` offer.
        seed: For the draws, and for the parts of the fit that are estimated at random.

    Returns:
        The posterior, with the log evidence and the chosen settings in its `diagnostics`.

    Raises:
        ValueError: If the targets do not fit the likelihood, the data has no end, or a layer is
            not a Dense layer or a plain convolution.

    Example:
        >>> (x, y), (x_test, y_test) = kg.data.load_sample()
        >>> model = kg.data.paper_cnn((28, 28, 1))
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> _ = model.fit(x / 255, y, verbose=0)
        >>> posterior = kg.bayes.fit_laplace(model, x / 255, y)
        >>> posterior.uncertainty(x_test[:5] / 255)["epistemic"].shape
        (5,)

    Sources: MacKay (1992); Ritter, Botev and Barber (2018); Immer, Korzepa and Bauer (2021).
    """
    for name, value in {"prior_scale": prior_scale, "temperature": temperature}.items():
        if value is not None:
            check_number(name, value, 0, above=True)
    num_draws = check_count("num_draws", num_draws)
    data = Data(model, x, y, sample_weight, class_weight, may_use_up=True)
    if validation_data is None:
        data, held_out = data.split(validation_split)
    else:
        held_out = as_validation_data(model, validation_data)
    replay = Replay(data)
    validation = None if held_out is None else Replay(held_out)
    structure = Structure(model, replay.first.x)
    slots = _choose_slots(structure, layers, priors)
    likelihoods = find_likelihoods(structure, replay.first, likelihood)
    fit = _Fit(Network(structure, likelihoods, named_variables(slots)), slots, replay, seed)

    log_evidence = fit.fit_curvature(_choose_priors(structure, slots, priors), prior_scale)
    num_effective = sum(factors.num_effective for factors in fit.layers)
    fit.correct_noise()
    if validation is None:
        calibration = fit.temper(temperature)
    else:
        calibration = fit.validate(validation, temperature, rescale=prior_scale is None)
    fit.apply(calibration)

    diagnostics = {
        "log_evidence": log_evidence,
        "effective_parameters": num_effective,
        "prior_scale": {factors.layer: float(factors.prior_scale) for factors in fit.layers},
        "temperature": float(calibration.temperature),
        "gain": [calibration.gains.get(index, 1.0) for index in range(len(likelihoods))],
        "summary": (
            f"A Laplace fit at a temperature of {calibration.temperature:.2g}, with a log "
            f"evidence of {log_evidence:.1f}."
        ),
    }
    return Posterior(fit.approximation(num_draws), diagnostics)
