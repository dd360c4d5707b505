"""What `initialize` returns."""

import itertools
from typing import override

from keras_gabor.priors.base import Prior
from keras_gabor.start.draft import Note

MAX_LISTED_RUN = 6  # A longer run of layers that fared alike gets one row.


class Start(dict[str, Prior]):
    """A mapping from layer name to the prior that was set, at the scale that it was given.

    Printing it gives a table of every layer that has weights, and what happened to it.

    Attributes:
        layers: For each layer's name, its `action` (`"drawn"`, `"fitted"` or `"kept"`) and the
            `reason`.
        remarks: What was read, and what was looked for but not found.
    """

    def __init__(
        self, priors: dict[str, Prior], layers: dict[str, Note], remarks: list[str]
    ) -> None:
        super().__init__(priors)
        self.layers, self.remarks = layers, remarks

    @override
    def __repr__(self) -> str:
        rows = [("layer", "action", "why")]
        for note, run in itertools.groupby(self.layers, self.layers.__getitem__):
            names = list(run)
            if len(names) > MAX_LISTED_RUN:
                names = [f"{names[0]} to {names[-1]} ({len(names)} layers)"]
            rows += [(name, note.action, note.reason) for name in names]
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:{width}}  {action:6}  {reason}" for name, action, reason in rows]
        return "\n".join([*lines, *self.remarks])
