"""A progress bar that short calls never show."""

import math
import sys
import threading
from collections.abc import Iterable, Iterator

from tqdm import tqdm

QUIET_SECONDS = 2.0  # A call that ends sooner has kept nobody waiting.
MAX_LOG_UPDATES = 10  # A file keeps every redraw of the bar.


class _Bar(tqdm):
    monitor_interval = 0  # The monitoring thread would redraw a slow call's bar for every item.


_Bar.set_lock(threading.RLock())  # The default lock starts a process to clean up after it.


def _is_screen() -> bool:
    is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stdout, "isatty") and sys.stdout.isatty())


def progress[Item](
    items: Iterable[Item], total: int, unit: str, verbose: bool | None
) -> Iterator[Item]:
    """Yield `items`. Progress shows always if `verbose`, never if False, and if None, when slow."""
    if not verbose and verbose is not None:
        yield from items
        return
    yield from _Bar(
        items,
        total=total,
        unit=unit,
        file=sys.stdout,  # Where Keras's bar goes.
        delay=0 if verbose else QUIET_SECONDS,
        miniters=1 if _is_screen() else math.ceil(total / MAX_LOG_UPDATES),
    )
