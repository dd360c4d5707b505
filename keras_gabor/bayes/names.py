"""The names of the inferred weights."""

import re
from collections.abc import Iterable
from typing import Any

from keras_gabor.network.slots import Slot


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)  # TFP's names must be identifiers.


def named_variables(slots: Iterable[Slot]) -> dict[str, Any]:
    """Return each kernel and then its bias, as `"<layer>_kernel"` and `"<layer>_bias"`."""
    variables = {}
    for slot in slots:
        name = identifier(slot.name)
        if f"{name}_kernel" in variables:
            raise ValueError(f"Two layers' names both become {name!r}. Rename one of them.")
        variables[f"{name}_kernel"] = slot.kernel
        if slot.bias is not None:
            variables[f"{name}_bias"] = slot.bias
    return variables
