"""MAP training: what the regularizers, `regularize` and GaborConv2D gain on CIFAR-10."""

import functools
from typing import Any

import keras

import keras_gabor as kg
from benchmarks import networks
from benchmarks.baselines import bare, he
from benchmarks.harness import Harness, per_class, summary, table
from benchmarks.trainer import HeldThenLinear, Start, train

L2_RATES = (0.003, 0.03, 0.1)


def run(harness: Harness, model: keras.Model, start: Start, count: int | None, steps: int) -> Any:
    """Final accuracies on `count` images a class, or on all of them."""
    data, (x, y) = harness.data("cifar10")
    source = data if count is None else functools.partial(per_class, data, count)
    optimizer = keras.optimizers.Adam(HeldThenLinear(2e-3, steps))
    return train(model, start, source, (x, y), [steps], optimizer)[:, -1]


def penalized(start: Start, stem: Any = None, head: Any = None) -> Start:
    """`head` may be a function of the head's prior."""

    def attach(model: keras.Model, x: Any, y: Any, seed: int) -> None:
        priors = start(model, x, y, seed)
        model.get_layer("stem").kernel.regularizer = stem
        made = head(priors["head"]) if isinstance(head, type | functools.partial) else head
        model.get_layer("head").kernel.regularizer = made

    return attach


def default(model: keras.Model, x: Any, y: Any, seed: int) -> Any:
    return kg.initialize(model, x, y, seed=seed)


def regularized(plan: str = "gabor", **options: Any) -> Start:
    def start(model: keras.Model, x: Any, y: Any, seed: int) -> None:
        priors = kg.initialize(model, x, y, priors=plan, seed=seed)
        kg.regularize(model, priors, num_examples=len(x), **options)

    return start


def learnable(model: keras.Model, x: Any, y: Any, seed: int) -> None:
    he(model, x, y, seed)
    stem = model.get_layer("stem")
    fresh = kg.GaborConv2D.from_config({**stem.get_config(), "seed": seed})
    fresh.build(stem.input.shape)
    stem.set_weights(fresh.get_weights())


def main() -> None:
    harness, l2 = Harness(__doc__), keras.regularizers.L2

    def cell(
        name: str, start: Start, count: int | None = 100, steps: int = 1200, **net: Any
    ) -> str:
        return summary(
            harness.job(
                name, lambda: run(harness, networks.one_layer_net(**net), start, count, steps)
            )
        )

    rows = [["He", "none", cell("C2/he", he)]]
    for rate in L2_RATES:
        rows.append(
            ["He", f"L2 {rate}", cell(f"C2/he-l2-{rate}", penalized(he, l2(rate), l2(rate)))]
        )
    stems = {"none": None, "L2 0.03": l2(0.03)}
    stems |= {f"Gabor {s}": kg.GaborRegularizer(strength=s) for s in (1e-5, 3e-4, 1e-3)}
    for label, stem in stems.items():
        job = f"C2/gabor-{label.replace(' ', '-')}"
        rows.append(["Gabor", label, cell(job, penalized(bare(), stem, l2(0.03)))])
    for label, start in (("none", default), ("regularize", regularized())):
        rows.append(["initialize", label, cell(f"C2/default-{label}", start)])
    table("C2. An 11×11 stem on 1,000 images", ["Start", "The stem's penalty", "Accuracy"], rows)

    starts = {
        "none": default,
        "stem": penalized(default, stem=kg.GaborRegularizer()),
        "head": penalized(default, head=kg.FeatureSpecificRegularizer),
        "regularize": regularized(),
    }
    rows = [
        [count or "all", norm]
        + [
            cell(f"safe/{count}/{norm}/{k}", v, count, size=5, batch_norm=norm)
            for k, v in starts.items()
        ]
        for count in (100, None)
        for norm in (False, True)
    ]
    table("Each penalty at its default", ["Images a class", "Batch norm", *starts], rows)

    cases = (("gabor", 1), ("he", 1), ("gabor", 3))
    rows = []
    for t in (0, 0.1, 0.3, 1):
        rows.append([t])
        for plan, depth in cases:
            model, start = (
                kg.data.paper_cnn(networks.CIFAR, depth=depth),
                regularized(plan, temperature=t),
            )
            job = f"temperature/{plan}/{depth}/{t}"
            rows[-1].append(summary(harness.job(job, run, harness, model, start, 100, 600)))
    table(
        "`regularize` on 1,000 images",
        ["Temperature", *(f"{p}, depth {d}" for p, d in cases)],
        rows,
    )

    rows = []
    for count in (5, 20, 100):
        heads = {f"L2 {rate}": l2(rate) for rate in L2_RATES[:2]}
        heads["prior"] = functools.partial(kg.FeatureSpecificRegularizer, strength=0.1 / count)
        rows.append([count])
        for label, head in {"none": None, **heads}.items():
            job = f"head/{count}/{label.replace(' ', '-')}"
            rows[-1].append(cell(job, penalized(default, head=head), count, 400, size=5))
    table("The head's penalty", ["Images a class", "none", *heads], rows)

    rows = [
        [count or "all"]
        + [
            cell(f"layer/{count}/{k}", start, count, size=7, kind=kind)
            for k, start, kind in (
                ("he", he, keras.layers.Conv2D),
                ("bare", bare(), keras.layers.Conv2D),
                ("gabor", learnable, kg.GaborConv2D),
            )
        ]
        for count in (100, None)
    ]
    table(
        "A 7×7 stem", ["Images a class", "Conv2D, He", "Conv2D, Gabor start", "GaborConv2D"], rows
    )


if __name__ == "__main__":
    main()
