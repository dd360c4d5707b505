"""The training that each start saves on the workloads: `python -m benchmarks.starts --data DIR`."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_gabor as kg
from benchmarks import rivals, runs
from benchmarks.harness import Harness, summary, table
from benchmarks.workloads import WORKLOADS
from keras_gabor.diagnostics.savings import training_saved

SEEDS = range(3)
RATE_FACTORS = (0.5, 1, 2)
BUDGETS = (1, 2, 4)
HEADLINE = ("resnet", "plain", "mixer", "transformer")
# Keras's own runs take hours and never change, so their scores are kept in the repository.
BASELINES = json.loads(Path(__file__).with_name("baselines.json").read_text(encoding="utf-8"))


def from_plan(plan: kg.Plan) -> runs.Start:
    return lambda model, x, y, seed: kg.initialize(model, x, y, priors=plan, seed=seed)


STARTS = {
    "keras": rivals.own,
    "whitening": rivals.whitening,
    "whitening_and_identity": rivals.whitening_and_identity,
    "mimetic": rivals.mimetic,
    "bare": rivals.bare,
    "head_alone": from_plan(kg.Plan(rest=None, head="default")),
    "initialize": from_plan(kg.Plan.from_preset("gabor")),
}
RIVALS = {"resnet": "whitening_and_identity", "transformer": "mimetic"}  # Otherwise, whitening.


class Results:
    """Each run is a job. One that `--only` leaves out, and that has not been run, is missing."""

    def __init__(self, harness: Harness, starts: dict[str, runs.Start] = STARTS) -> None:
        self._harness, self._starts = harness, starts

    def _train(self, name: str, start: str, *settings: Any) -> dict[str, float]:
        workload = WORKLOADS[name]
        splits = runs.load(self._harness.options.data, workload.data, workload.num_examples)
        keras.backend.clear_session()
        return runs.run(workload, splits, self._starts[start], *settings)

    def run(self, name: str, start: str, seed: int, rate: float, budget: int = 1) -> Any:
        key = f"{name}/{start}/budget_{budget}/rate_{rate}/seed_{seed}"
        if key in BASELINES:
            return BASELINES[key]
        return self._harness.job(key, self._train, name, start, seed, rate, budget)

    def best_rate(self, name: str, start: str) -> float | None:
        """The rate factor of the best validation score at T, with the first seed."""
        results = {rate: self.run(name, start, 0, rate) for rate in RATE_FACTORS}
        if not all(results.values()):
            return None
        return max(results, key=lambda rate: results[rate]["validation"])

    def of(self, name: str, start: str, budget: int = 1, rate_of: str | None = None) -> list[Any]:
        rate = self.best_rate(name, rate_of or start)
        results = [self.run(name, start, seed, rate, budget) for seed in SEEDS] if rate else []
        return [result for result in results if result]

    def scores(self, *args: Any, **kwargs: Any) -> list[float] | None:
        return [result["test"] for result in self.of(*args, **kwargs)] or None

    def saving(self, name: str, start: str) -> Any:
        ours, baselines = self.of(name, start), [self.scores(name, "keras", b) for b in BUDGETS]
        if not ours or not all(baselines):
            return None
        overhead = np.mean([run["start_seconds"] / run["training_seconds"] for run in ours])
        score = np.mean([run["test"] for run in ours])
        return training_saved(BUDGETS, np.mean(baselines, axis=1), score, overhead)


def draw(results: Results, path: Path) -> None:
    figure = kg.plot.Figure(figsize=(10, 2.8), layout="constrained")
    for panel, name in zip(figure.subplots(1, len(HEADLINE)), HEADLINE, strict=True):
        baseline = [np.mean(results.scores(name, "keras", budget)) for budget in BUDGETS]
        panel.plot(BUDGETS, baseline, "o-", color="grey", label="Keras's start")
        panel.plot(
            1, np.mean(results.scores(name, RIVALS.get(name, "whitening"))), "s", label="rival"
        )
        ours = np.mean(results.scores(name, "initialize"))
        panel.plot([1, 4], [ours] * 2, ":", color="C1")
        panel.plot(1, ours, "*", color="C1", markersize=13, label="kg.initialize")
        panel.set(xscale="log", title=name, xlabel="training steps")
        panel.set_xticks(BUDGETS, [f"{b * WORKLOADS[name].num_steps:,}" for b in BUDGETS])
        panel.minorticks_off()
    figure.axes[0].set_ylabel("CIFAR-10 test accuracy (%)")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    harness = Harness(__doc__)
    results, rows, others = Results(harness), [], []
    for name in WORKLOADS:
        is_headline = name in HEADLINE
        baselines = [
            results.scores(name, "keras", b) if b == 1 or is_headline else None for b in BUDGETS
        ]
        rival = results.scores(name, RIVALS.get(name, "whitening")) if is_headline else None
        scores = [*baselines, rival, results.scores(name, "initialize")]
        saving = results.saving(name, "initialize") if is_headline else None
        rows.append([name, *(summary(s, 1) for s in scores), saving])
        parts = [results.scores(name, start, rate_of="keras") for start in ("bare", "head_alone")]
        long = results.scores(name, "initialize", 4) if name in ("resnet", "plain") else None
        others.append([name, *(summary(s, 1) for s in (*parts, long))])
    header = [
        "Workload",
        "Keras at T",
        "at 2T",
        "at 4T",
        "Rival at T",
        "`initialize` at T",
        "Saved",
    ]
    table("Training saved", header, rows)
    table("Other starts", ["Workload", "Bare", "Head alone", "`initialize` at 4T"], others)
    if all(row[4] and row[-1] for row in rows[: len(HEADLINE)]):
        factors = [row[-1].factor for row in rows[: len(HEADLINE)]]
        print(f"\nGeometric mean: {np.exp(np.log(factors).mean()):.2f}")
        draw(results, harness.out / "saved.png")


if __name__ == "__main__":
    main()
