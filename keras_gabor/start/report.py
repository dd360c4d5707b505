"""What `initialize` returns."""

import collections
from typing import override

from keras_gabor.priors.base import Prior
from keras_gabor.start.draft import Note

MAX_LISTED = 3  # More layers than this that fared alike get one row.


class Start(dict[str, Prior]):
    """A mapping from layer name to the prior that was set, at the scale that it was given.

    Printing it gives a summary, and a table of what happened to the layers that have weights.

    Attributes:
        layers: For each layer's name, its `action` (`"drawn"`, `"fitted"` or `"kept"`) and the
            `reason`.
        remarks: What was read, and what was looked for but not found.

    Example:
        >>> start = kg.initialize(kg.data.paper_cnn((28, 28, 1)))
        >>> type(start["stem"]).__name__, start.layers["stem"].action
        ('GaborPrior', 'drawn')
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[str, Note] = {}
        self.remarks: list[str] = []

    def _summary(self) -> str:
        counts = collections.Counter(note.action for note in self.layers.values())
        parts = [f"{count} {action}" for action, count in counts.most_common()]
        noun = "layer" if len(self.layers) == 1 else "layers"
        return " ".join([f"{len(self.layers)} {noun}: {', '.join(parts)}.", *self.remarks])

    @override
    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for name, note in self.layers.items():
            groups[note].append(name)
        rows = [("layer", "action", "why")]
        for name, note in self.layers.items():
            alike = groups[note]
            if len(alike) <= MAX_LISTED:
                rows.append((name, note.action, note.reason))
            elif name == alike[0]:
                rows.append((f"{name} and {len(alike) - 1} more", note.action, note.reason))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:{width}}  {action:6}  {reason}" for name, action, reason in rows]
        return "\n".join([self._summary(), *lines])
