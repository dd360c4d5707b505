"""A comparison from start to end: read, estimate, train, diagnose, report and conclude."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gabor import diagnostics
from keras_gabor.cli import models, report, text
from keras_gabor.cli.budget import (
    BUDGETS,
    LADDER,
    NUM_DIAGNOSTIC_EXAMPLES,
    Budget,
    Costs,
    choose_budget,
)
from keras_gabor.cli.history import History
from keras_gabor.cli.ranges import InputRange, choose_range
from keras_gabor.cli.runs import BATCH_SIZE, Bench
from keras_gabor.cli.text import say
from keras_gabor.cli.trials import BASELINE, HEAD, OURS, REDRAWN, Starts, run_all
from keras_gabor.cli.verdict import conclude
from keras_gabor.data import loading
from keras_gabor.data.dataset import Dataset, Range, listed
from keras_gabor.diagnostics.curves import OWN_INITIALIZERS
from keras_gabor.inputs.batches import Data
from keras_gabor.network.structure import Structure
from keras_gabor.start.initialize import initialize
from keras_gabor.start.plan import Plan, Priors
from keras_gabor.start.sampling import ranks_in_group

SAMPLE_NAME = "a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf)"
SAMPLE_CLASSES = (
    *("T-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The command's options. `budget` has those of runs, steps and draws that were given."""

    data: Path | None
    model: Path | None
    out: Path
    budget: dict[str, int]
    seed: int
    input_range: Range | None
    sample_rate: int | None
    restart: bool
    plans: list[str]


def _read_data(options: Options, model: keras.Model | None) -> Dataset:
    shape = None if model is None else models.input_shape(model)
    dataset = loading.read(options.data or loading.SAMPLE, shape, options.sample_rate)
    if repeats := models.count_repeats(*dataset.splits):
        dataset.notes.warnings.append(
            f"{repeats:,} test examples are also training examples, which flatters every start."
        )
    if options.data is None:
        return dataclasses.replace(dataset, class_names=dict(enumerate(SAMPLE_CLASSES)))
    return dataset


class Comparison:
    """The user's model and data, and the starts to compare. Making one prints what was read."""

    def __init__(self, options: Options) -> None:
        self.options = options
        model = options.model and models.load_model(options.model, options.seed)
        keras.utils.set_random_seed(options.seed)
        self.dataset = dataset = _read_data(options, model)
        text.print_data(str(options.data or SAMPLE_NAME), dataset)
        model, name = (model, str(options.model)) if model else models.default_model(dataset)
        self._inputs = [models.arranged(x, models.input_shape(model)) for x, _ in dataset.splits]
        structure = Structure(model, Data(model, self._inputs[0][:1].astype("float32")).first().x)
        self.labels = models.class_indices(dataset, structure, options.model is not None)
        if options.restart:
            initialize(model, priors=OWN_INITIALIZERS, restart=True, seed=options.seed)
            name += " with its trainable layers drawn again"
        history = History.settle(structure)
        say()
        text.print_model(name, model, history)
        if structure.num_outputs > len(dataset.class_names):
            say(f"Warning: It has {structure.num_outputs} outputs, more than there are classes.")
        self.bench = Bench(structure, history, options.seed)
        self.starts: Starts = {
            BASELINE: None,
            **({} if history.fresh else {REDRAWN: OWN_INITIALIZERS}),
            **dict(zip(options.plans, options.plans, strict=True)),
            HEAD: Plan(rest=None, head="default"),
            OURS: "gabor",
        }
        is_trained, asked = not history.first_is_fresh, options.input_range
        self._use(choose_range(dataset, self._inputs[0], structure, is_trained, asked))
        self._print_range()

    def _use(self, input_range: InputRange) -> None:
        self.input_range = input_range
        self.x, x_test = map(input_range, self._inputs)
        y, y_test = (models.as_targets(labels, self.bench.structure) for labels in self.labels)
        self.bench.use((self.x, y), (x_test, y_test))

    def _print_range(self) -> None:
        values = "pixels" if self.dataset.is_images else "samples"
        if self.input_range.rivals:
            say(
                f"Its first layer is trained and it does no scaling of its own, so the range of "
                f"its {values} is not certain. Set it with --input-range, or trials will choose."
            )
            return
        remedy = "" if self.options.input_range else " To change that, use --input-range LOW HIGH."
        say(f"It gets {values} from {self.input_range}, {self.input_range.reason}.{remedy}")

    def plan_budget(self, start_seconds: float) -> Budget:
        """Choose how much to train, and say how long it will take."""
        options, bench = self.options, self.bench
        costs = Costs(
            bench.time(options.budget.get("steps", LADDER[0].steps)),
            num_tests=len(self.labels[1]),
            start_seconds=start_seconds * (2 + len(options.plans)),
            num_short_runs=len(self.starts),
            num_extra_lengths=sum(BUDGETS[1:]) if bench.has_schedule else BUDGETS[-1] - 1,
            num_trials=len(self.input_range.rivals),
        )
        # The sample's result should not depend on the machine.
        budget = choose_budget(options.budget, costs, bool(options.data or options.model))
        say()
        say(
            f"Each of {len(self.starts)} starts gets {budget.runs} runs of {budget.steps:,} steps "
            f"on batches of {BATCH_SIZE}, and the model as given also gets longer runs. This will "
            f"take about {text.duration(costs.seconds(budget))}."
        )
        if budget != (full := choose_budget(options.budget, costs, may_shorten=False)):
            say(
                f"It was shortened to {budget}. For a surer verdict, {full} would take about "
                f"{text.duration(costs.seconds(full))}."
            )
            if options.model and not self.dataset.is_images:
                say("TensorFlow may train a 1D CNN ten times as fast with TF_ENABLE_ONEDNN_OPTS=0.")
        return budget

    def try_ranges(self, steps: int) -> None:
        """Settle an uncertain input range in the baseline's favour, by one run on each."""
        accuracies = {}
        for target in self.input_range.rivals:
            self._use(dataclasses.replace(self.input_range, target=target))
            [parts] = self.bench.train(self.bench.start(None, 0)[0], 0, [steps], steps)
            accuracies[self.input_range] = np.average(parts, weights=self.bench.part_sizes)
        if accuracies:
            text.print_table(
                [["input range", BASELINE], *([str(r), f"{a:.1%}"] for r, a in accuracies.items())]
            )
            self._use(dataclasses.replace(max(accuracies, key=accuracies.__getitem__), rivals=()))
            self._print_range()

    def _diagnose(self, priors: Priors, num_draws: int) -> text.Diagnosis:
        """Return each diagnostic, on a few examples that are taken from the classes in turn."""
        model, labels = self.bench.model, self.labels[0]
        in_turn = np.argsort(ranks_in_group(labels), kind="stable")
        rows = in_turn[: max(NUM_DIAGNOSTIC_EXAMPLES, 2 * len(np.unique(labels)))]
        x, labels = self.x[rows], labels[rows]
        shared: dict[str, Any] = {"priors": priors, "seed": self.options.seed, "verbose": False}
        draws = {**shared, "num_draws": num_draws}
        few_draws = {**shared, "num_draws": min(num_draws, 20)}
        return {
            "entropy": diagnostics.predictive_entropy(model, x, **draws),
            "cappa": diagnostics.cappa(model, x, labels, **draws),
            "correlation": diagnostics.activation_correlation(model, x, labels, **draws),
            "scales": diagnostics.activation_scales(model, x, **few_draws),
        }

    def diagnoses(self, num_draws: int) -> dict[str, text.Diagnosis]:
        plans = {name: name for name in self.options.plans}
        priors: dict[str, Priors] = {REDRAWN: OWN_INITIALIZERS, **plans, OURS: "gabor"}
        found = {}
        for name in priors:
            try:
                found[name] = self._diagnose(priors[name], num_draws)
            except ValueError as error:  # The runs are done, and their verdict stands without it.
                say(f"There are no diagnostics for {name}: {error}")
        return found

    def stem_kernels(self) -> dict[str, np.ndarray]:
        """Return the first layer's filters under each start that sets its own."""
        stem, kernels = self.bench.structure.called[0], {}
        for name, priors in self.starts.items():
            if stem.num_pixels > 1 and name != HEAD:
                start, _ = self.bench.start(priors, 0)
                kernels[name] = start.kernel(stem).reshape(stem.shape)
        return kernels


def compare(options: Options) -> None:
    report.check_folder(options.out)
    comparison = Comparison(options)
    bench, test_labels = comparison.bench, comparison.labels[1]
    # First, so that it pays every cost of a user's one call, and refuses what it must at once.
    _, start_seconds = bench.start(comparison.starts[OURS], 0)
    budget = comparison.plan_budget(start_seconds)
    comparison.try_ranges(budget.steps)
    results = run_all(bench, comparison.starts, budget, test_labels, start_seconds)
    say()
    if diagnoses := comparison.diagnoses(budget.draws):
        text.print_diagnostics(diagnoses)
    say()
    text.print_results(results)
    history = bench.history
    restart = ", restart=True" if options.restart or history.needs_restart else ""
    call = f"keras_gabor.initialize(model, x_train, y_train{restart})"
    rival = "the model from scratch" if options.restart else "the model as given"
    outcomes = results.outcomes
    word, sentence = conclude(outcomes[BASELINE], outcomes[OURS], test_labels, call, rival)
    if history.presumed and not restart:
        sentence += (
            " Make that call in the program that builds the model: after loading the file, it "
            f"would keep {listed(history.presumed)}."
        )
    content = {
        "verdict": word,
        "sentence": sentence,
        "call": call,
        "settings": {**vars(budget), "seed": options.seed},
        "classes": text.class_counts(comparison.dataset),
        "input_range": list(comparison.input_range.target),
        "warnings": comparison.dataset.notes.warnings,
        **report.results_as_data(results),
        "diagnostics": diagnoses,
    }
    figures = report.draw_figures(results, diagnoses, comparison.stem_kernels())
    report.write_report(options.out, content, figures)
    say()
    say(f"Wrote results.json and {len(figures)} figures to {options.out}")
    say()
    print(sentence)  # On one line, for `tail -1` and so that its code can be copied.
