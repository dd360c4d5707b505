"""Every run of a comparison, and what each start gains over the baseline."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from keras_gabor.cli.budget import BUDGETS, Budget
from keras_gabor.cli.runs import Bench
from keras_gabor.cli.verdict import Gain, Outcome, has_learned
from keras_gabor.diagnostics.curves import Curves
from keras_gabor.diagnostics.savings import training_saved
from keras_gabor.progress import progress
from keras_gabor.start.draft import Draft
from keras_gabor.start.plan import Priors

BASELINE, HEAD, OURS, REDRAWN = "as given", "head alone", "initialize", "own initializers"
type Starts = dict[str, Priors | None]


@dataclasses.dataclass(frozen=True)
class Results:
    """What the runs gave.

    Attributes:
        longer: The baseline's accuracy in each run, by the number of steps.
        training_seconds: The time of one run's steps.
        from_scratch: For a model that is all trained, the gain over its own initializers.
    """

    outcomes: dict[str, Outcome]
    longer: dict[int, np.ndarray]
    training_seconds: float
    from_scratch: Gain | None


def _baseline_scores(
    bench: Bench, start: Draft, run: int, marks: list[int]
) -> Iterator[list[float]]:
    """Yield the scores at each mark, and then at the end of each longer run."""
    steps = marks[-1]
    if not bench.has_schedule:  # At a constant rate, a short run is the start of a long one.
        yield from bench.train(start, run, marks + [n * steps for n in BUDGETS[1:]], steps)
        return
    yield from bench.train(start, run, marks, steps)
    for budget in BUDGETS[1:]:
        yield from bench.train(start, run, [budget * steps], steps, budget)


def run_all(
    bench: Bench, starts: Starts, budget: Budget, labels: np.ndarray, first_seconds: float
) -> Results:
    """Train from each start. `first_seconds` is the time of the first `initialize` of all."""
    marks = budget.marks(len(labels))
    scores: dict[str, list[list[list[float]]]] = {name: [] for name in starts}
    seconds: dict[str, list[float]] = {name: [] for name in starts}
    runs = list(itertools.product(range(budget.runs), starts))
    for run, name in progress(runs, len(runs), "run", verbose=True):
        start, start_seconds = bench.start(starts[name], run)
        seconds[name].append(start_seconds)
        if name == BASELINE:
            points = _baseline_scores(bench, start, run, marks)
        else:
            points = bench.train(start, run, marks, budget.steps)
        scores[name].append(list(points))
    seconds[OURS][0] = first_seconds
    step_seconds = float(np.median(bench.step_seconds))
    training_seconds = budget.steps * step_seconds
    last = len(marks) - 1
    accuracies = {
        name: np.average(s, axis=2, weights=bench.part_sizes) for name, s in scores.items()
    }
    longer = accuracies[BASELINE][:, last:]

    def gain(name: str, over: str) -> Gain | None:
        """None if it would be a gain over a start that did not train."""
        ours, baseline = (np.array(scores[key])[:, last] for key in (name, over))
        found = Gain.between(ours, baseline, bench.part_sizes)
        finals = [accuracies[key][:, last].mean() for key in (over, name)]
        return found if found.word == "worse" or has_learned(finals[0], finals[1], labels) else None

    def outcome(name: str) -> Outcome:
        values, times = accuracies[name][:, : last + 1], np.array(seconds[name])
        curves = Curves(values, np.array(marks), start_seconds=times, step_seconds=step_seconds)
        accuracy, seconds_of_first = float(curves.mean[-1]), float(times[0])
        found = None if name == BASELINE else gain(name, BASELINE)
        if found is None or found.word != "better":
            return Outcome(curves, seconds_of_first, found)
        overhead = seconds_of_first / training_seconds
        saving = training_saved(BUDGETS, longer.mean(axis=0).tolist(), accuracy, overhead)
        return Outcome(curves, seconds_of_first, found, saving)

    return Results(
        {name: outcome(name) for name in starts},
        {n * budget.steps: values for n, values in zip(BUDGETS, longer.T, strict=True)},
        training_seconds,
        gain(OURS, REDRAWN) if REDRAWN in starts else None,
    )
