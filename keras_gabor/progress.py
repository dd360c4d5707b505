"""Progress that short calls never show: a bar on a screen, and a few plain lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator

import keras

QUIET_SECONDS = 2.0
LOG_SECONDS = 10.0  # The least time between two lines of a log.
MAX_LOG_LINES = 10


def _can_redraw() -> bool:
    """Whether the output goes to a terminal or a notebook. Keras's bar redraws in a file too."""
    is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stdout, "isatty") and sys.stdout.isatty())


def progress[Item](
    items: Iterable[Item], total: int, unit: str, verbose: bool | None
) -> Iterator[Item]:
    """Yield `items`. Progress shows always if `verbose`, never if False, and if None, when slow."""
    bar = keras.utils.Progbar(total, interval=1.0, unit_name=unit) if _can_redraw() else None
    start = time.monotonic()
    logged_count, logged_seconds = 0, 0.0
    for done, item in enumerate(items, 1):
        yield item
        seconds = time.monotonic() - start
        if not (verbose or (verbose is None and seconds > QUIET_SECONDS)):
            continue
        has_advanced = done - logged_count >= total / MAX_LOG_LINES
        if bar is not None:
            bar.update(done)
        elif done == total or (has_advanced and seconds - logged_seconds >= LOG_SECONDS):
            print(f"{done}/{total} {unit}s in {seconds:.0f} s", flush=True)
            logged_count, logged_seconds = done, seconds
