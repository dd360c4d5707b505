"""How good are the default posteriors, and does the evidence prefer the structured prior?"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, special, stats

import keras_gabor as kg
from benchmarks import trained
from benchmarks.harness import Harness, summary, table
from benchmarks.trained import CAUTIOUS_RECIPES, GABOR_RECIPES, RECIPES, SEEDS, UNFAMILIAR, Splits

type Scores = dict[str, float]


def auroc(familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
    return stats.mannwhitneyu(unfamiliar, familiar).statistic / (len(familiar) * len(unfamiliar))


def logits_of(model: Any, x: np.ndarray) -> np.ndarray:
    parts = [model(x[start : start + 500]) for start in range(0, len(x), 500)]
    return np.concatenate(parts).astype("float64")


def score_logits(logits: np.ndarray, y: np.ndarray) -> Scores:
    logs = special.log_softmax(logits, axis=1)
    return {"nll": -logs[np.arange(len(y)), y].mean(), "accuracy": np.mean(logs.argmax(1) == y)}


def score_posterior(posterior: Any, splits: Splits) -> Scores:
    scores = posterior.evaluate(*splits.test)
    doubts = (posterior.uncertainty(x)["epistemic"] for x in (splits.test[0], splits.unfamiliar))
    return {
        "nll": -scores["log_likelihood"],
        "accuracy": scores["accuracy"],
        "auroc": auroc(*doubts),
    }


def one_model(model: Any, splits: Splits) -> dict[str, Scores]:
    """The model as it is, with temperature scaling, and with both kinds of Laplace fit."""
    held_out, logits = (logits_of(model, x) for x, _ in (splits.validation, splits.test))
    gain = optimize.minimize_scalar(
        lambda gain: score_logits(gain * held_out, splits.validation[1])["nll"], bounds=(0.01, 10)
    ).x
    return {
        "plain": score_logits(logits, splits.test[1]),
        "scaled": score_logits(gain * logits, splits.test[1]),
        "laplace": score_posterior(kg.bayes.fit_laplace(model, *splits.train), splits),
        "validated": score_posterior(
            kg.bayes.fit_laplace(model, *splits.train, splits.validation), splits
        ),
    }


def ensemble(models: list[Any], splits: Splits) -> Scores:
    """Its doubt is the mutual information of the label and the member."""
    chances = [
        special.softmax([logits_of(model, x) for model in models], axis=-1)
        for x in (splits.test[0], splits.unfamiliar)
    ]
    doubts = (
        stats.entropy(p.mean(0), axis=-1) - stats.entropy(p, axis=-1).mean(0) for p in chances
    )
    return {
        **score_logits(np.log(chances[0].mean(axis=0)), splits.test[1]),
        "auroc": auroc(*doubts),
    }


def variational(model: Any, splits: Splits, label: str) -> Scores:
    """The default fit. Its time is set against twice that of one training, run just after it."""
    start = time.process_time()
    posterior = kg.bayes.fit_variational(model, *splits.train, seed=0, verbose=False)
    seconds = time.process_time() - start
    scores = score_posterior(posterior, splits)
    if label in RECIPES:
        scores["time"] = seconds / (2 * trained.train(splits.train, RECIPES[label], 1)[1])
        with tempfile.TemporaryDirectory() as folder:
            posterior.save(path := Path(folder) / "posterior.zip")
            scores["size"] = path.stat().st_size / sum(w.nbytes for w in model.get_weights())
    return scores


def evidence(model: Any, splits: Splits) -> dict[str, list[float]]:
    """Under each prior for the stem: the log evidence, and the test log likelihood."""
    x, y = (part[:1000] for part in splits.test)
    results = {}
    for name, priors in {"he": "he", "gabor": None}.items():
        posterior = kg.bayes.fit_laplace(model, *splits.train, layers="all", priors=priors)
        results[name] = [posterior.log_evidence, posterior.evaluate(x, y)["log_likelihood"]]
    return results


def run_case(harness: Harness, name: str, splits: Splits, label: str) -> dict[str, Any]:
    def model(seed: int) -> Any:
        return trained.trained(harness, name, splits.train, label, seed)

    def for_seeds(job: str, function: Any, seeds: Any) -> list[Any]:
        runs = [
            harness.job(f"{job}/{name}/{label}/{seed}", lambda s: function(model(s), splits), seed)
            for seed in seeds
        ]
        return [run for run in runs if run]

    if label in GABOR_RECIPES:
        return {"single": [], "variational": [], "evidence": for_seeds("evidence", evidence, [0])}
    results = {"single": for_seeds("laplace", one_model, SEEDS if label in RECIPES else [0])}
    results["variational"] = for_seeds("variational", lambda *args: variational(*args, label), [0])
    if label in RECIPES:
        results["evidence"] = for_seeds("evidence", evidence, [0])
        results["ensemble"] = harness.job(
            f"ensemble/{name}/{label}", lambda: ensemble([model(seed) for seed in SEEDS], splits)
        )
    return results


def print_tables(cases: dict[str, dict[str, Any]]) -> None:
    methods = ("plain", "laplace", "scaled", "validated")
    forms = {"nll": (1, 3), "accuracy": (100, 1), "auroc": (1, 3), "time": (1, 2), "size": (1, 2)}
    for key, form in forms.items():
        rows = []
        for title, case in cases.items():
            columns = [[run[method] for run in case["single"]] for method in methods]
            columns += [[case.get("ensemble") or {}], case["variational"]]
            values = ([run[key] for run in runs if key in run] or None for runs in columns)
            rows.append([title, *(summary(column, *form) for column in values)])
        table(key, ["Case", *methods, "ensemble", "variational"], rows)
    rows = []
    for title, case in cases.items():
        if runs := case.get("evidence"):
            gains = np.array([np.subtract(run["gabor"], run["he"]) for run in runs])
            agreed = np.sum(np.sign(gains[:, 0]) == np.sign(gains[:, 1]))
            rows.append([title, summary(gains[:, 0], 1, 0), summary(gains[:, 1], 1, 4), agreed])
    table("Gabor less He", ["Case", "Log evidence", "Test log likelihood", "Seeds agreeing"], rows)


def main() -> None:
    harness, cases = Harness(__doc__), {}
    for name in UNFAMILIAR:
        splits = trained.load(harness, name)
        others = [*CAUTIOUS_RECIPES, *GABOR_RECIPES] if name == "fashion_mnist" else []
        for label in [*RECIPES, *others]:
            cases[f"{name}, {label}"] = run_case(harness, name, splits, label)
    print_tables(cases)


if __name__ == "__main__":
    main()
