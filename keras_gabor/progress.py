"""A progress bar that short calls never show."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import keras

Item = TypeVar("Item")
QUIET_SECONDS = 2.0


def progress(items: Iterable[Item], total: int, unit: str, verbose: bool | None) -> Iterator[Item]:
    """Yield `items`. The bar shows always if `verbose`, never if False, and if None, when slow."""
    bar = keras.utils.Progbar(total, interval=1.0, unit_name=unit)
    start = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if verbose or (verbose is None and time.monotonic() - start > QUIET_SECONDS):
            bar.update(done)
