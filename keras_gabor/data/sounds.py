"""WAV files as arrays of one rate and length, with a full swing of -1 to 1."""

import math
import statistics
import warnings
from pathlib import Path

import numpy as np
from scipy import signal
from scipy.io import wavfile

from keras_gabor.backend import Shape
from keras_gabor.data.dataset import Notes, check_size

SUFFIXES = frozenset({".wav", ".wave"})
MAX_RATE = 16_000  # It holds all of speech, and keeps the default network quick.
MAX_LENGTH = 32_000  # Two seconds at that rate.
LENGTH_PERCENTILE = 95  # A few long clips should not make all the others mostly padding.
NUM_MEASURED = 200  # How many files are opened to find the usual rate and length.


def _decode(path: Path) -> tuple[int, np.ndarray] | None:
    """Return the rate and the `(samples, channels)`, or None for a damaged or compressed file."""
    try:
        with warnings.catch_warnings():
            # It warns of tags that it skips, and of the open length that recorders leave.
            warnings.simplefilter("ignore", wavfile.WavFileWarning)
            rate, stored = wavfile.read(path)
    except Exception:  # A broken header raises anything from `struct.error` to `NameError`.
        return None
    if not rate or not stored.size or not np.isfinite(stored).all():
        return None
    samples = stored.reshape(len(stored), -1).astype("float32")
    if stored.dtype.kind == "f":
        return rate, samples
    half = 2 ** (8 * stored.itemsize - 1)  # SciPy widens 24 bits to fill 32.
    return rate, (samples - half if stored.dtype.kind == "u" else samples) / half


def _loudest(samples: np.ndarray, length: int) -> np.ndarray:
    """Return the stretch with the most energy, since a clip often begins with silence."""
    energy = np.cumsum(np.r_[0, np.square(samples).sum(axis=1)], dtype="float64")
    start = int(np.argmax(energy[length:] - energy[:-length]))
    return samples[start : start + length].copy()


def _signal_shape(wanted: Shape | None) -> tuple[int | None, int]:
    """Return the length and the channels of a model's input, which may have channels first."""
    if wanted is None:
        return None, 1
    if len(wanted) > 2:
        raise ValueError(
            f"WAV files give signals of shape (samples, channels). Received: shape={wanted}"
        )
    length, channels = (*wanted, 1)[:2]
    if length is not None and (channels is None or length < channels):
        length, channels = channels, length
    return length, channels or 1


def read_sounds(
    files: list[Path], wanted: Shape | None, rate: int | None, notes: Notes
) -> list[np.ndarray | None]:
    """Return each file's samples as float32, or None if it cannot be read."""
    measured = map(_decode, files[:: math.ceil(len(files) / NUM_MEASURED)])
    sizes = [(own_rate, len(samples)) for own_rate, samples in filter(None, measured)] or [(1, 1)]
    if rate is None:
        rate = statistics.mode(own_rate for own_rate, _ in sizes)
        rate = min(rate, MAX_RATE) if wanted is None else rate
    length, channels = _signal_shape(wanted)
    if length is None:
        lengths = [count * rate / own_rate for own_rate, count in sizes]
        length = min(math.ceil(np.percentile(lengths, LENGTH_PERCENTILE)), MAX_LENGTH)
    check_size(4 * len(files) * length * channels, f"{len(files):,} sounds of {length:,} samples")
    changes = dict.fromkeys(
        ["resampled", "mixed to one channel", "cut to their loudest part", "padded with silence"], 0
    )

    def read(path: Path) -> np.ndarray | None:
        if (decoded := _decode(path)) is None:
            return None
        own_rate, samples = decoded
        if samples.shape[1] != channels:
            changes["mixed to one channel"] += samples.shape[1] > 1
            samples = samples.mean(axis=1, keepdims=True).repeat(channels, axis=1)
        if own_rate != rate:
            changes["resampled"] += 1
            samples = signal.resample_poly(samples, rate, own_rate).astype("float32")
        if len(samples) > length:
            changes["cut to their loudest part"] += 1
            return _loudest(samples, length)
        changes["padded with silence"] += len(samples) < length
        return np.pad(samples, [(0, length - len(samples)), (0, 0)])

    sounds = list(map(read, files))
    done = ", ".join(f"{count:,} were {change}" for change, count in changes.items() if count)
    summary = f"Each sound lasts {length / rate:.2f} s at {rate:,} Hz"
    notes.remarks.append(f"{summary}: {done}." if done else f"{summary}.")
    return sounds
