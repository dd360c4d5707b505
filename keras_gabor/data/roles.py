"""What the name of a folder or of an array hints at."""

import re

_ENDING = "(set|data|images|imgs|labels|split|x|y)?"
_WORDS = {
    "train": "train|training|trainval|trn|tr",
    "test": "test|testing|tst|te|ts|holdout|heldout|eval|evaluation",
    "validation": "val|valid|validate|validation|va|dev",
    "unlabelled": "unlabell?ed|pred|predict|predictions?|submission",
}


def words(name: str) -> list[str]:
    """Split a name such as `trainImages` or `X_test2` into words of lower case."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def role_of(name: str) -> str | None:
    """Return `"train"`, `"test"`, `"validation"`, `"unlabelled"` or None. The last word wins."""
    for word in reversed(words(name)):
        for role, pattern in _WORDS.items():
            if re.fullmatch(f"[xy]?({pattern}){_ENDING}", word):
                return role
    return None
