"""What each part of the default plan is worth, and whether it holds where it was not tuned."""

import dataclasses
import functools
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_gabor as kg
from benchmarks import networks
from benchmarks.baselines import METHODS, bare, he, plan
from benchmarks.harness import SEEDS, Harness, per_class, summary, table
from benchmarks.trainer import Start, train
from keras_gabor.model.plans import PLANS
from keras_gabor.priors import discriminant


def without(**changes: Any) -> Start:
    return plan(dataclasses.replace(PLANS["gabor"], **changes))


def head_setting(name: str, value: float) -> Start:
    return mock.patch.object(discriminant, name, value)(plan("gabor"))


PARTS = {
    "all": plan("gabor"),
    "white_noise_stem": without(stem=kg.GaborPrior(noise=100.0)),
    "no_calibration": without(calibrate=False),
    "no_decorrelation": without(decorrelate=False),
    "no_hidden_filters": without(num_hidden=0),
    "no_blur": head_setting("BLUR", 0.01),
    "no_logistic_steps": head_setting("SPARE", np.inf),
}
NETWORKS = {
    "paper_cnn": functools.partial(kg.data.paper_cnn, networks.CIFAR, depth=3),
    "three_by_three": networks.three_by_three_net,
    "batch_norm": networks.batch_norm_net,
    "resnet": networks.small_resnet,
    "stem_7x7_32": functools.partial(networks.one_layer_net, 32, 7),
    "stem_3x3_8": functools.partial(networks.one_layer_net, 8, 3),
    "stem_7x7_128": functools.partial(networks.one_layer_net, 128, 7),
    "stem_11x11_32": functools.partial(networks.one_layer_net, 32, 11),
}
HELD_OUT = ("sgd", "standardized", "unbalanced", "resnet", *list(NETWORKS)[-3:])
NUM_STEPS = 300


def short_run(harness: Harness, case: str, start: Start) -> np.ndarray:
    """Accuracy on CIFAR-10 before and after a short run. `case` is a network or a change."""
    (x, y), (x_test, y_test) = harness.data("cifar10")
    if case == "standardized":
        x, x_test = ((a - x[:5000].mean((0, 1, 2))) / x[:5000].std((0, 1, 2)) for a in (x, x_test))
    if case == "unbalanced":  # The last class is 20 times rarer than the first.
        random = np.random.default_rng(0)
        kept, scored = (random.random(len(labels)) < 20 ** (-labels / 9) for labels in (y, y_test))
        x, y, x_test, y_test = x[kept], y[kept], x_test[scored], y_test[scored]
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9) if case == "sgd" else None
    model = NETWORKS.get(case, NETWORKS["paper_cnn"])()
    return train(model, start, (x, y), (x_test[:4000], y_test[:4000]), [0, NUM_STEPS], optimizer)


def frozen_backbone(harness: Harness) -> dict[str, list[float]]:
    """A backbone trained on five classes gets a head for the other five, with no training."""
    (x, y), (x_test, y_test) = harness.data("cifar10")
    model = networks.batch_norm_net()
    train(model, he, (x[y < 5], y[y < 5]), (x[:200], y[:200]), [1200], seeds=[0])
    backbone = keras.Model(model.inputs[0], model.layers[-2].output)
    backbone.trainable = False
    new = keras.Sequential([backbone, keras.layers.Dense(5)])
    features, answers = (
        backbone.predict(x_test[y_test >= 5], 500, verbose=0),
        y_test[y_test >= 5] - 5,
    )
    results: dict[str, list[float]] = {}
    for count in (5, 20, 100):
        for seed in SEEDS:
            few, labels = per_class((x[y >= 5], y[y >= 5] - 5), count, seed)
            kg.initialize(new, few, labels, seed=seed)
            units = keras.utils.normalize(np.array(backbone(few)))
            means = keras.utils.normalize(np.stack([units[labels == c].mean(0) for c in range(5)]))
            for name, scores in (
                ("ours", new.layers[-1](features)),
                ("imprinting", features @ means.T),
            ):
                results.setdefault(f"{name}, {count}", []).append(
                    np.mean(np.argmax(scores, 1) == answers)
                )
    return results


def main() -> None:
    harness = Harness(__doc__)

    def cells(case: str, label: str, start: Start) -> list[str]:
        values = harness.job(f"short/{case}/{label}", short_run, harness, case, start)
        return [summary(column) for column in np.transpose(values)] if values else ["", ""]

    rows = [[label, *cells("paper_cnn", label, start)] for label, start in PARTS.items()]
    table(
        "The default plan, less one part", ["Plan", "Before training", f"{NUM_STEPS} steps"], rows
    )
    labels = ("he", "bare", "gabor")
    rows = [
        [case, *(cells(case, label, METHODS[label])[1] for label in labels)] for case in HELD_OUT
    ]
    table(f"Held-out cases: accuracy (%) after {NUM_STEPS} steps", ["Case", *labels], rows)
    starts = {"he": he, "everywhere": bare(everywhere=True)}
    rows = [
        [case, *(cells(case, *item)[1] for item in starts.items())] for case in list(NETWORKS)[:4]
    ]
    table("A bare GaborInitializer on every convolution", ["Network", *starts], rows)
    results = harness.job("frozen", frozen_backbone, harness) or {}
    table(
        "A new head",
        ["Head, examples a class", "Accuracy"],
        [[k, summary(v)] for k, v in results.items()],
    )


if __name__ == "__main__":
    main()
