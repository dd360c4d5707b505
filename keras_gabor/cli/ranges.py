"""The range of values that a model should get. A model file does not say, so we ask the model."""

import dataclasses
from typing import override

import numpy as np

from keras_gabor.backend import as_tensors, eager, to_numpy
from keras_gabor.data.dataset import Dataset, Range
from keras_gabor.inputs.batches import Batch, Data
from keras_gabor.network.forward import forward
from keras_gabor.network.structure import Structure

PIXEL_RANGES: list[Range] = [(0, 1), (0, 255), (-1, 1)]
# About what the "torch" and "caffe" modes of Keras's `preprocess_input` make of black and white.
IMAGENET_RANGES = [(-2.0, 2.4), (-115, 140)]
SOUND_RANGES: list[Range] = [(-1, 1), (-(2**15), 2**15)]
NUM_PROBES = 16
USUAL_SPREAD = 0.5  # Between that of pixels from 0 to 1, and that of standardized ones.
MIN_EVIDENCE = 1.5  # In units of misfit. A model that gets its pixels divided twice shows over 5.
MAX_PLAIN_VALUE = 16  # Standardized data stays below this, and raw measurements seldom do.


@dataclasses.dataclass(frozen=True)
class InputRange:
    """A linear map from the values as they were read to those that the model gets.

    Attributes:
        reason: Why it was chosen, as the end of a sentence.
        rivals: If it is only a first guess, the targets that training should decide between.
    """

    source: Range
    target: Range
    reason: str = ""
    rivals: tuple[Range, ...] = ()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        gain = (self.target[1] - self.target[0]) / (self.source[1] - self.source[0])
        scaled = np.multiply(x, gain, dtype="float32")
        scaled += np.float32(self.target[0] - gain * self.source[0])
        return scaled

    @override
    def __str__(self) -> str:
        return f"{self.target[0]:g} to {self.target[1]:g}"


def _preprocessed(structure: Structure, x: np.ndarray) -> np.ndarray:
    """Return what the model's first kernel gets, after any layers and operations before it."""
    first = structure.called[0].caller
    inputs = as_tensors(Data(structure.model, x).prepare(Batch(x)).x)
    result = eager(forward)(structure.model, inputs, watch=[first], stop_at=first)
    return to_numpy(result.calls[first][0].inputs)


def _has_preprocessing(structure: Structure, x: np.ndarray) -> bool:
    """Whether the model changes its input's values, and does not just move or pad them."""
    seen = _preprocessed(structure, np.full_like(x[:1], 0.5, dtype="float32"))
    return not np.isclose(seen, 0.5, rtol=0.01).any()


def _misfit(values: np.ndarray) -> float:
    """How far preprocessed values are from the centre and the spread that preprocessing aims at."""
    spread = float(values.std(axis=0).mean()) + 1e-12
    offset = abs(float(values.mean())) / spread
    # The centre counts double, since ResNet's preprocessing centres pixels and leaves them large.
    return abs(np.log(spread / USUAL_SPREAD)) + 2 * np.log1p(offset)


def choose_range(
    dataset: Dataset, x: np.ndarray, structure: Structure, is_trained: bool, given: Range | None
) -> InputRange:
    """Return the range for the examples `x`. `is_trained` is of the model's first kernel."""
    source = dataset.full_range or (float(x.min()), float(x.max()))
    if source[0] == source[1]:
        raise ValueError(f"Every value in the examples is {source[0]:g}.")
    if given is not None:
        return InputRange(source, given, "as --input-range asks")
    # At random, since the file may be sorted by class.
    probes = x[np.random.default_rng(0).permutation(len(x))[:NUM_PROBES]]
    has_preprocessing = _has_preprocessing(structure, probes)
    if dataset.full_range is None:
        peak = max(map(abs, source))
        if has_preprocessing or is_trained or peak <= MAX_PLAIN_VALUE:
            return InputRange(source, source, "as they are stored")
        target = (source[0] / peak, source[1] / peak)
        return InputRange(source, target, "by assumption, as the stored values are large")
    usual = PIXEL_RANGES if dataset.is_images else SOUND_RANGES
    targets = list(dict.fromkeys([*usual, dataset.stored_range or source]))
    if has_preprocessing:
        misfits = [
            _misfit(_preprocessed(structure, InputRange(source, t)(probes))) for t in targets
        ]
        best = int(np.argmin(misfits)) if misfits[0] - min(misfits) > MIN_EVIDENCE else 0
        return InputRange(source, targets[best], "which suits the model's own preprocessing")
    if is_trained:
        rivals = (*targets, *IMAGENET_RANGES) if dataset.is_images else tuple(targets)
        return InputRange(source, targets[0], "on which the model as given trains best", rivals)
    return InputRange(source, targets[0], "by assumption, as the model does no scaling of its own")
