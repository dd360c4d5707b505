"""The tables and figures of Pearce, Foong and Brintrup (2020), beside the published numbers."""

from typing import Any

import numpy as np

import keras_gabor as kg
from benchmarks.harness import Harness, per_class, summary, table
from keras_gabor.diagnostics import Curves

NAMES = ("mnist", "fashion_mnist", "cifar10")
DEPTHS = (1, 2, 3)
MODELS = {
    "fc": (kg.data.paper_mlp, "he"),
    "iid": (kg.data.paper_cnn, "he"),
    "gabor": (kg.data.paper_cnn, "paper"),
    "default": (kg.data.paper_cnn, "gabor"),
}
CAPPA_CLASSES = {"mnist": (0, 1), "fashion_mnist": (0, 1), "cifar10": (1, 2)}
# By depth, and then in the order of MODELS.
TABLE_1 = {
    "mnist": [(1.24, 1.40), (1.12, 1.29), (1.01, 1.14)],
    "fashion_mnist": [(1.04, 1.34), (0.94, 1.19), (0.87, 1.08)],
    "cifar10": [(0.75, 1.05), (0.73, 0.93), (0.69, 0.89)],
}
TABLE_3 = {
    "mnist": [(0.612, 0.620, 0.623), (0.591, 0.608, 0.612), (0.585, 0.587, 0.593)],
    "fashion_mnist": [(0.574, 0.582, 0.593), (0.566, 0.565, 0.592), (0.563, 0.562, 0.581)],
    "cifar10": [(0.522, 0.523, 0.528), (0.520, 0.521, 0.525), (0.517, 0.520, 0.522)],
}
ABLATIONS = ("iid", "gabor", "stem_only", "head_only", "noisy_stem")


def diagnostic(harness: Harness, test: str, name: str, depth: int, label: str) -> Any:
    (x, y), held_out = harness.data(name)
    network, priors = MODELS[label]
    model = network(x.shape[1:], depth=depth)
    options: dict[str, Any] = {"priors": priors, "seed": 0, "verbose": False}
    if test == "entropy":
        return kg.diagnostics.predictive_entropy(model, held_out[0][:500], **options).values
    if test == "cappa":
        rows = np.concatenate([np.flatnonzero(y == c)[:1000] for c in CAPPA_CLASSES[name]])
        return kg.diagnostics.cappa(model, x[rows], y[rows], **options).values
    sample = per_class((x, y), 50, 0)
    result = kg.diagnostics.activation_correlation(model, *sample, num_draws=200, **options)
    return [result.same_class.mean, result.different_class.mean]


def compared(harness: Harness, test: str, labels: list[str], published: Any, digits: int) -> None:
    rows, worst = [], 0.0
    for name in NAMES:
        for depth in DEPTHS:
            rows.append([f"{name}, {depth}"])
            for label, theirs in zip(labels, [*published[name][depth - 1], None], strict=True):
                job = (test, name, depth, label)
                values = harness.job("/".join(map(str, job)), diagnostic, harness, *job)
                rows[-1].append(
                    summary(values, 1, digits) + (f" ({theirs:.{digits}f})" if theirs else "")
                )
                worst = max(worst, abs(np.mean(values) - theirs)) if values and theirs else worst
    table(
        f"{test}: ours (published); the largest gap is {worst:.3f}", ["Data, depth", *labels], rows
    )


def training(harness: Harness, name: str, depth: int, label: str) -> Any:
    (x, y), test = harness.data(name)
    stem = kg.GaborPrior.from_preset("paper")
    network, priors = MODELS.get(label) or (
        kg.data.paper_cnn,
        {
            "stem_only": kg.Plan(stem=stem),
            "head_only": kg.Plan(head="paper"),
            "noisy_stem": kg.Plan(stem=stem.replace(noise=0.5), head="paper"),
        }[label],
    )
    epochs = 10 if name == "mnist" else 15
    return kg.diagnostics.training_curves(
        network(x.shape[1:], depth=depth),
        x,
        y,
        validation_data=test,
        priors=priors,
        num_runs=10 if harness.options.full else 3,
        num_steps=epochs * (len(x) // 64),
        num_points=epochs,
        seed=0,
        verbose=False,
    )


def figure(harness: Harness, name: str, depth: int, labels: Any, file: str) -> list[list[Any]]:
    curves = {}
    for label in labels:
        job = f"curves{'-full' * harness.options.full}/{name}/{depth}/{label}"
        if result := harness.job(job, training, harness, name, depth, label):
            curves[label] = Curves(np.array(result["values"]), np.array(result["steps"]))
    if curves:
        kg.plot.curves(curves, f"{name}, depth {depth}").savefig(harness.out / file, dpi=80)
    return [
        [
            f"{name}, {depth}",
            label,
            summary(c.values[:, 1], digits=2),
            summary(c.values[:, -1], digits=2),
        ]
        for label, c in curves.items()
    ]


def main() -> None:
    harness = Harness(__doc__)
    compared(harness, "entropy", list(MODELS)[1:], TABLE_1, 2)
    compared(harness, "cappa", list(MODELS), TABLE_3, 3)
    rows = []
    for name in NAMES:
        for depth in DEPTHS:
            jobs = [("correlation", name, depth, label) for label in list(MODELS)[1:]]
            pairs = [
                harness.job("/".join(map(str, job)), diagnostic, harness, *job) for job in jobs
            ]
            rows.append([f"{name}, {depth}", *(p and f"{p[0]:.2f} / {p[1]:.2f}" for p in pairs)])
    table("correlation: same class / different class", ["Data, depth", *list(MODELS)[1:]], rows)

    full, rows = harness.options.full, []
    for name in NAMES:
        for depth in DEPTHS if full else (1, 3) if name == "cifar10" else (1,):
            labels = ["fc", "iid", "gabor"] if full else ["iid", "gabor"]
            rows += figure(harness, name, depth, labels, f"figure_5_{name}_{depth}.png")
    header = ["Data, depth", "Start", "After one epoch", "At the end"]
    table("Figure 5: test accuracy (%)", header, rows)
    table(
        "Figure 6: test accuracy (%)",
        header,
        figure(harness, "mnist", 1, ABLATIONS, "figure_6.png"),
    )


if __name__ == "__main__":
    main()
