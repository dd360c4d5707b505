"""The `keras-gabor` command."""

import argparse
import io
import sys
from pathlib import Path

from keras_gabor import __version__
from keras_gabor.checks import check_count, check_number, invalid
from keras_gabor.cli.budget import LADDER
from keras_gabor.cli.command import Options, compare

LEAST = {"runs": 1, "steps": 1, "draws": 3}
MAX_SAMPLE_RATE = 1_000_000
INTERRUPTED = 130  # The shell's code for Ctrl-C.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "keras-gabor", description="Structured weight priors for Keras."
    )
    parser.add_argument("--version", action="version", version=__version__)
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "compare",
        help="see whether keras_gabor.initialize helps on your data",
        description="Train a classifier as it is given and after keras_gabor.initialize, and say "
        "which does better. Where the model is slow to train, the defaults of --runs, --steps and "
        "--draws are lowered.",
    )
    add, full = command.add_argument, LADDER[0]
    add(
        "--data",
        type=Path,
        help="an .npz file, or a folder of class folders of images or WAVs (default: a sample)",
    )
    add("--model", type=Path, help="a .keras file, which is not changed (default: a small CNN)")
    add("--out", type=Path, default="keras-gabor-report", help="a folder (default: %(default)s)")
    add(
        "--input-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values that the model expects for black and white, such as 0 255 or -1 1, or "
        "for a sound's full swing (default: found from the model)",
    )
    add("--sample-rate", type=int, metavar="HZ", help="for WAV files (default: their usual rate)")
    add("--restart", action="store_true", help="drop the model's trained weights, unless frozen")
    add(
        "--plans",
        nargs="+",
        default=[],
        choices=["he", "glorot", "paper"],
        help="further starts to train from",
    )
    add("--runs", type=int, help=f"training runs for each start (default: {full.runs})")
    add("--steps", type=int, help=f"batches of 64 in a run (default: {full.steps})")
    add("--draws", type=int, help=f"draws for each diagnostic (default: {full.draws})")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    return parser


def _options(arguments: argparse.Namespace) -> Options:
    input_range = None
    if arguments.input_range is not None:
        low, high = (check_number("--input-range", value) for value in arguments.input_range)
        if low >= high:
            raise invalid("--input-range", "a low value and then a higher one", (low, high))
        input_range = low, high
    if arguments.sample_rate is not None:
        check_count("--sample-rate", arguments.sample_rate, high=MAX_SAMPLE_RATE)
    given = {name: getattr(arguments, name) for name in LEAST}
    return Options(
        data=arguments.data,
        model=arguments.model,
        out=arguments.out.expanduser(),
        budget={
            name: check_count(f"--{name}", value, low=LEAST[name])
            for name, value in given.items()
            if value is not None
        },
        seed=check_count("--seed", arguments.seed, low=0),
        input_range=input_range,
        sample_rate=arguments.sample_rate,
        restart=arguments.restart,
        plans=list(dict.fromkeys(arguments.plans)),
    )


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may not fit a log's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        compare(_options(parser.parse_args(argv)))
    except (ValueError, OSError) as error:
        parser.exit(2, f"keras-gabor: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(INTERRUPTED, "\nkeras-gabor: interrupted\n")
