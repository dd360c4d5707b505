"""The Gabor layers, against plain convolutions and a SincNet stem."""

import dataclasses
import functools
from typing import Any

from keras import layers

import keras_gabor as kg
from benchmarks.harness import Harness, table
from benchmarks.sinc import SincConv1D
from benchmarks.small_data import Trial, best_cell, cifar, one_layer, with_stem
from benchmarks.workloads import WORKLOADS

# The unit of SincNet's weights, in cycles a sample, sets how fast Adam moves its bands.
SINC_UNITS = {"Hz": 1 / 8000, "kHz": 1 / 8, "cycles": 1.0}
SIGNAL_CASES = (("waveform_300", 80, 8), ("waveform_300", 251, 16), ("waveform", 80, 8))


def signal_row(harness: Harness, name: str, size: int, stride: int) -> list[Any]:
    def trial(label: str, kind: Any, **options: Any) -> Trial:
        workload = with_stem(WORKLOADS[name], functools.partial(kind, 32, size, stride, **options))
        return Trial(f"layer/{name}/{size}/{label}", workload)

    options = {"padding": "same", "use_bias": False}
    sincs = {key: trial(f"sinc_{key}", SincConv1D, unit=unit) for key, unit in SINC_UNITS.items()}
    plain = trial("plain", layers.Conv1D, **options).cell(harness)
    ours = trial("gabor", kg.GaborConv1D, **options).cell(harness)
    return [name, size, stride, plain, best_cell(harness, sincs), ours]


def image_rows(harness: Harness) -> list[list[Any]]:
    rows = []
    for count, sgd, rate in ((1000, False, 3e-3), (45000, False, 3e-3), (45000, True, 0.03)):
        workload = dataclasses.replace(cifar(one_layer, count), sgd=sgd, rate=rate)
        rows.append([count, "SGD" if sgd else "AdamW"])
        for kind in (layers.Conv2D, kg.GaborConv2D):
            stem = functools.partial(kind, 16, 7, 2, "same", activation="relu")
            name = f"layer/images/{count}/{rows[-1][1]}/{kind.__name__}"
            rows[-1].append(Trial(name, with_stem(workload, stem)).cell(harness))
    return rows


def main() -> None:
    harness = Harness(__doc__)
    header = ["Workload", "Length", "Stride", "Conv1D", "SincNet", "GaborConv1D"]
    table("1D stems", header, [signal_row(harness, *case) for case in SIGNAL_CASES])
    table("A 7×7 stem", ["Images", "Optimizer", "Conv2D", "GaborConv2D"], image_rows(harness))


if __name__ == "__main__":
    main()
