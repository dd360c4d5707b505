"""The `keras-gabor` command."""

import argparse
from pathlib import Path

from rich.console import Console

from keras_gabor import __version__, compare
from keras_gabor.checks import check_count
from keras_gabor.model.initialize import initialize


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "keras-gabor", description="Structured weight priors for Keras."
    )
    parser.add_argument("--version", action="version", version=__version__)
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "compare",
        help="see whether a prior helps on your data",
        description="Train one network from the He, paper and default (gabor) plans, and report.",
    )
    add = command.add_argument
    add("--data", type=Path, help="an .npz file or a folder of class folders (default: a sample)")
    add("--model", type=Path, help="a .keras file, which is not changed (default: the paper's CNN)")
    add("--out", type=Path, default="keras-gabor-report", help="a folder (default: %(default)s)")
    add("--runs", type=int, default=5, help="training runs for each plan (default: %(default)s)")
    add("--steps", type=int, default=600, help="batches of 64 in a run (default: %(default)s)")
    add("--draws", type=int, default=200, help="draws for each diagnostic (default: %(default)s)")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    return parser


def _compare(arguments: argparse.Namespace) -> None:
    settings = {
        "num_runs": check_count("--runs", arguments.runs),
        "num_steps": check_count("--steps", arguments.steps),
        "num_draws": check_count("--draws", arguments.draws, low=3),
        "seed": arguments.seed,
    }
    model, train, test = compare.prepare(arguments.data, arguments.model)
    initialize(
        model, *train, seed=0
    )  # What the last plan would refuse is refused before the first.
    arguments.out.mkdir(parents=True, exist_ok=True)
    source = arguments.data or "Fashion-MNIST (Xiao, Rasul and Vollgraf), a sample"
    print(f"{source}: {len(train[0]):,} training and {len(test[0]):,} test images")
    results = {}
    for plan in compare.PLANS:
        print(f"Plan {plan!r}: {arguments.runs} runs of {arguments.steps} steps")
        results[plan] = compare.measure(model, train, test, plan, settings)
    print()
    Console(markup=False, emoji=False, highlight=False).print(compare.table(results))
    compare.write_report(arguments.out, model, train, results, settings)
    print(f"\nWrote results.json and the figures to {arguments.out}")


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    try:
        _compare(parser.parse_args(argv))
    except (ValueError, OSError) as error:
        parser.exit(2, f"keras-gabor: error: {error}\n")
