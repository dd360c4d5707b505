"""A progress bar that short calls never show."""

import math
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

QUIET_SECONDS = 2.0  # A call that ends sooner has kept nobody waiting.
MAX_LOG_UPDATES = 10  # A file keeps every redraw of the bar.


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
    yield from tqdm(
        items,
        total=total,
        unit=unit,
        file=sys.stdout,  # Where Keras's bar goes.
        delay=0 if verbose else QUIET_SECONDS,
        miniters=1 if _is_screen() else math.ceil(total / MAX_LOG_UPDATES),
        maxinterval=math.inf,  # Or else a slow call would be redrawn for every item.
    )
