"""Which folders are classes, and which are splits.

Splits are folders that repeat one set of class folders. Names only settle what structure leaves
open: which level of such a grid holds the splits, and which split is for training.
"""

import collections
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from keras_gabor.data.dataset import Notes, listed
from keras_gabor.data.roles import role_of
from keras_gabor.data.tree import Folder

MAX_UNNAMED_SPLITS = 3  # Training, validation and test.
TRAINING_RATIO = 2  # A training split is usually at least this many times as large as any other.
TEST_ORDER = ("test", "validation", None)


def _keys(folder: Folder) -> set[str]:
    return {name.casefold() for name in folder.children}


def _unwrapped(folder: Folder) -> Folder:
    """Step through folders that hold just one other, as archives make them."""
    while len(folder.children) == 1 and folder.is_nested:
        [child] = folder.children.values()
        if not child.is_nested:
            break
        folder = child
    return folder


def _holds_classes(folder: Folder) -> bool:
    return len(folder.children) > 1 and folder.is_nested


def _role(folder: Folder, parent: Folder) -> str | None:
    return role_of(str(PurePosixPath(folder.name).relative_to(parent.name)))


def _are_split_names(names: Collection[str]) -> bool:
    return 2 * sum(role_of(name) is not None for name in names) >= len(names) > 0


def _repeated(folders: list[Folder]) -> dict[str, int]:
    """Return the number of files under each inner name, if the folders share most such names."""
    holders = list(filter(_holds_classes, folders))
    counts = collections.Counter(key for folder in holders for key in _keys(folder))
    num_shared = sum(count > 1 for count in counts.values())
    if 2 * num_shared < len(counts):
        return {}
    sizes: collections.Counter[str] = collections.Counter()
    for folder in holders:
        for name, child in folder.children.items():
            sizes[name.casefold()] += child.size
    return sizes


def _has_one_large(sizes: Iterable[int]) -> bool:
    *_, second, first = sorted(sizes)
    return first >= TRAINING_RATIO * second


def _ambiguous(outer: Iterable[str], inner: Iterable[str]) -> ValueError:
    return ValueError(
        f"The classes could be the folders {listed(outer)}, or the folders {listed(inner)} inside "
        "them. If the outer ones are splits, name them train and test. If they are classes, move "
        "their files out of the inner folders."
    )


def _unnamed_splits(top: Folder, inner: dict[str, int], notes: Notes) -> bool:
    """Whether the outer level of a grid holds the splits, where no name says so."""
    outer = {name: child.size for name, child in top.children.items()}
    outer_is_uneven, inner_is_uneven = map(_has_one_large, (outer.values(), inner.values()))
    is_likely = len(inner) > len(outer) or (outer_is_uneven and not inner_is_uneven)
    are_splits = len(outer) <= MAX_UNNAMED_SPLITS and is_likely
    if not (are_splits or len(outer) > len(inner) or inner_is_uneven):
        raise _ambiguous(outer, inner)
    notes.warnings.append(
        f"The folders {listed(outer)} share the inner folders {listed(inner)}. The "
        f"{'inner' if are_splits else 'outer'} ones were taken as the classes. If that is wrong, "
        "keep the class folders in folders named train and test."
    )
    return are_splits


def _transposed(top: Folder) -> list[Folder]:
    """Turn `cat/train` and `dog/train` into one split `*/train` that holds `cat` and `dog`."""
    splits: dict[str, Folder] = {}
    for name, child in top.children.items():
        for split_name, part in _unwrapped(child).children.items():
            path = str(PurePosixPath(top.name, "*", split_name))
            splits.setdefault(split_name.casefold(), Folder(path)).children[name] = part
    return list(splits.values())


def _find_splits(top: Folder, notes: Notes) -> list[Folder]:
    """Return the splits under `top`, or none if its folders are the classes."""
    outer = list(map(_unwrapped, top.children.values()))
    # A folder of splits may stand beside other splits, as `trainval/` does beside `test/`.
    parts = []
    for folder in outer:
        inside = list(map(_unwrapped, folder.children.values()))
        is_group = _are_split_names(folder.children) and _repeated(inside)
        parts += inside if is_group else [folder]
    if len(parts) > len(outer):
        return parts
    if all(folder.is_nested and _are_split_names(folder.children) for folder in outer):
        inner_roles = {role_of(name) for folder in outer for name in folder.children}
        if len(inner_roles - {None}) > 1:
            return _transposed(top)
    holders = list(filter(_holds_classes, outer))
    inner = _repeated(outer)
    roles = [_role(folder, top) for folder in outer]
    num_named = sum(role is not None for role in roles)
    if (holders and num_named > 1) or (inner and _are_split_names(top.children)):
        return outer
    if inner:
        return outer if _unnamed_splits(top, inner, notes) else []
    if len(outer) == 2 and any(_role(folder, top) for folder in holders):
        raise _ambiguous(top.children, holders[0].children)
    if None not in roles and len(set(roles)) > 1:
        raise ValueError(
            f"The folders {listed(top.children)} look like splits, but hold no class folders. Put "
            "the files of each class in a folder of its own."
        )
    return []


def _warn_of_strays(root: Folder, settled: list[Folder], notes: Notes) -> None:
    """Name the files and the empty folders that lie outside the `settled` folders."""
    skipped = set(map(id, settled))
    outside = [root]
    for folder in outside:
        outside += [child for child in folder.children.values() if id(child) not in skipped]
    if files := [path for folder in outside for path in folder.files]:
        notes.warnings.append(f"Left out what lies in no class folder: {listed(files)}.")
    if empty := [name for folder in outside for name in folder.empty]:
        notes.warnings.append(f"Left out the folders with nothing to read: {listed(empty)}.")


def _train_and_test(top: Folder, splits: list[Folder], notes: Notes) -> list[Folder]:
    holders = list(filter(_holds_classes, splits))
    named = [split for split in holders if _role(split, top) == "train"]
    unnamed = [split for split in holders if _role(split, top) is None]
    train = max(named or unnamed or holders, key=lambda split: split.size)
    classes = _keys(train)

    def preference(split: Folder) -> tuple[bool, int, int]:
        # With several folds, another fold's test split would overlap this training split.
        is_apart = PurePosixPath(split.name).parent != PurePosixPath(train.name).parent
        is_test_apart = is_apart and len(named) > 1
        return is_test_apart, TEST_ORDER.index(_role(split, top)), -split.size

    others = [split for split in splits if split is not train]
    labelled = [split for split in others if _holds_classes(split) or _keys(split) & classes]
    tests = sorted((s for s in labelled if _role(s, top) in TEST_ORDER), key=preference)[:1]
    for split in others:
        if not any(split is test for test in tests):
            is_labelled = any(split is other for other in labelled)
            why = "one split trains and one tests" if is_labelled else "it has no class folders"
            notes.warnings.append(f"Left out the split {split.name!r}, since {why}.")
    return [train, *tests]


def find_layout(root: Folder, notes: Notes) -> list[Folder]:
    """Return the training folder and any test folder. The children of each are the classes."""
    top = _unwrapped(root)
    splits = _find_splits(top, notes) if len(top.children) > 1 else []
    chosen = _train_and_test(top, splits, notes) if splits else [top]
    unused = [split for split in splits if not any(split is used for used in chosen)]
    classes = [child for split in [*chosen, *unused] for child in split.children.values()]
    _warn_of_strays(root, [*classes, *unused], notes)
    if merged := [name for name, child in chosen[0].children.items() if _holds_classes(child)]:
        notes.remarks.append(f"The inner folders of {listed(merged)} count as part of their class.")
    return chosen
