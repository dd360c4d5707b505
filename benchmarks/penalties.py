"""MAP training: what `GaborRegularizer` and `regularize` gain, against none and against L2."""

import functools
from typing import Any

import keras
from keras import layers

import keras_gabor as kg
from benchmarks.harness import Harness, table
from benchmarks.runs import Start
from benchmarks.small_data import SMALL_DATA, Trial, as_written, best_cell, with_stem
from benchmarks.workloads import WORKLOADS

STEM_L2_RATES = (0.03, 0.1, 0.3, 1.0)
MODEL_L2_RATES = (0.001, 0.003, 0.01, 0.03)  # On every kernel.
# Of half, once and twice each workload's rate, the best for Keras's start on validation data.
RATE_FACTORS = {
    "resnet": 2,
    "plain": 2,
    "mixer": 2,
    "transformer": 1,
    "photos": 2,
    "waveform": 2,
    "unet": 1,
}


def kernel_layers(model: keras.Model) -> list[Any]:
    return [layer for layer in model.layers if hasattr(layer, "kernel")]


def gabor_stem(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    kernel = kernel_layers(model)[0].kernel
    kernel.assign(kg.GaborInitializer(seed=seed)(kernel.shape))


def initialized(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    kg.initialize(model, x, y, seed=seed)


def regularized(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    kg.initialize(model, x, y, seed=seed)
    kg.regularize(model, num_examples=len(x))


def penalized(start: Start, penalty: Any, num_layers: int | None = 1) -> Start:
    """Add a penalty to the first `num_layers` kernels, or with None to all."""

    def attach(model: keras.Model, x: Any, y: Any, seed: int) -> None:
        start(model, x, y, seed)
        for layer in kernel_layers(model)[:num_layers]:
            layer.kernel.regularizer = penalty

    return attach


def best_l2(harness: Harness, base: Trial, rates: Any, num_layers: int | None) -> str:
    def trial(rate: float) -> Trial:
        start = penalized(base.start, keras.regularizers.L2(rate), num_layers)
        return Trial(f"{base.name}/l2_{rate}", base.workload, start)

    return best_cell(harness, {rate: trial(rate) for rate in rates})


def with_gabor_penalty(base: Trial) -> Trial:
    start = penalized(
        base.start, kg.GaborRegularizer(shape_strength=6)
    )  # The default on a wide stem.
    return Trial(f"{base.name}/gabor_penalty", base.workload, start, base.rate_factor)


def stem_table(harness: Harness) -> None:
    rows = []
    for name in ("waveform_300", "wide_stem_1000"):
        for label, start in (("keras", as_written), ("gabor", gabor_stem)):
            base = Trial(f"stem/{name}/{label}", SMALL_DATA[name], start)
            l2 = best_l2(harness, base, STEM_L2_RATES, num_layers=1) if start is as_written else ""
            rows.append(
                [name, label, base.cell(harness), l2, with_gabor_penalty(base).cell(harness)]
            )
    # Keras's start is best at twice this workload's rate.
    base = Trial("stem/waveform_300/keras_2x", SMALL_DATA["waveform_300"], rate_factor=2)
    cells = [base.cell(harness), "", with_gabor_penalty(base).cell(harness)]
    rows.append(["waveform_300", "keras, at twice the rate", *cells])
    table("The stem's penalty", ["Workload", "Start", "None", "L2", "GaborRegularizer()"], rows)


def other_stems_table(harness: Harness) -> None:
    """Stems that the defaults were not tuned on."""
    signal = functools.partial(layers.Conv1D, padding="same", use_bias=False)
    image = functools.partial(layers.Conv2D, padding="same", activation="relu")
    stems = {
        "16x251_stride_16": ("waveform_300", lambda: signal(16, 251, strides=16)),
        "48x31_stride_12": ("waveform_300", lambda: signal(48, 31, strides=12)),
        "32x15x15_stride_4": ("wide_stem_1000", lambda: image(32, 15, strides=4)),
    }
    rows = []
    for label, (name, make_stem) in stems.items():
        base = Trial(f"other/{name}/{label}", with_stem(SMALL_DATA[name], make_stem))
        rows.append([name, label, base.cell(harness), with_gabor_penalty(base).cell(harness)])
    table("Other stems", ["Workload", "Stem", "None", "GaborRegularizer()"], rows)


def regularize_table(harness: Harness) -> None:
    rows = []
    for name, workload in SMALL_DATA.items():
        base = Trial(f"model/{name}/initialize", workload, initialized)
        ours = Trial(f"model/{name}/regularize", workload, regularized)
        rows.append(
            [
                name,
                base.cell(harness),
                best_l2(harness, base, MODEL_L2_RATES, None),
                ours.cell(harness),
            ]
        )
    table("After `initialize`", ["Workload", "None", "L2", "regularize"], rows)


def all_data_table(harness: Harness) -> None:
    rows = []
    for name, factor in RATE_FACTORS.items():
        base, start, both = (
            Trial(f"all/{name}/{label}", WORKLOADS[name], start, factor)
            for label, start in (
                ("keras", as_written),
                ("initialize", initialized),
                ("regularize", regularized),
            )
        )
        ours = [trial.cell(harness, [0]) for trial in (with_gabor_penalty(base), start, both)]
        rows.append([name, base.cell(harness), *ours])
    table(
        "All of the data",
        ["Workload", "Keras", "Gabor penalty", "initialize", "regularize"],
        rows,
    )


def main() -> None:
    harness = Harness(__doc__)
    for make_table in (stem_table, other_stems_table, regularize_table, all_data_table):
        make_table(harness)


if __name__ == "__main__":
    main()
