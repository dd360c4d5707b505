"""The images and sounds under a folder, as a tree."""

import dataclasses
import functools
from pathlib import Path

from keras_gabor.data.dataset import Notes
from keras_gabor.data.reports import is_ours

# What archives, file servers, Python and Windows leave among a user's files.
LITTER = ("__MACOSX", "@eaDir", "__pycache__", "Thumbs.db", "desktop.ini")


@dataclasses.dataclass
class Folder:
    """A folder, with what it holds.

    Attributes:
        name: Its path from the top folder.
        files: The files that lie directly in it.
        children: Its folders that hold a file at some depth, by name and in order of name.
        empty: The paths of its other folders.
    """

    name: str
    files: list[Path] = dataclasses.field(default_factory=list)
    children: dict[str, "Folder"] = dataclasses.field(default_factory=dict)
    empty: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def all_files(self) -> list[Path]:
        inner = [path for child in self.children.values() for path in child.all_files]
        return sorted([*self.files, *inner])

    @property
    def size(self) -> int:
        return len(self.all_files)

    @property
    def is_nested(self) -> bool:
        """Whether most of its files lie in further folders."""
        return len(self.files) < self.size / 2

    def only(self, suffixes: frozenset[str]) -> "Folder":
        """Return the tree of the files that have one of these suffixes."""
        children = {name: child.only(suffixes) for name, child in self.children.items()}
        return Folder(
            self.name,
            [path for path in self.files if path.suffix.lower() in suffixes],
            {name: child for name, child in children.items() if child.size},
            self.empty + [child.name for child in children.values() if not child.size],
        )


def scan(root: Path, notes: Notes) -> Folder:
    """Return the tree of all files but hidden ones and our reports. Links are followed."""

    def visit(path: Path, ancestors: frozenset[Path]) -> Folder | None:
        """Return None for a folder that holds our reports and nothing else."""
        folder, has_report = Folder(path.relative_to(root).as_posix()), False
        for entry in sorted(path.iterdir()):
            if entry.name.startswith(".") or entry.name in LITTER:
                continue
            if is_ours(entry):
                has_report = True
            elif entry.is_file():
                folder.files.append(entry)
            elif not entry.is_dir():
                notes.warnings.append(f"Left out {str(entry)!r}, which leads to no file or folder.")
            elif entry.resolve() in ancestors:
                notes.warnings.append(f"Left out {str(entry)!r}, a link to a folder above it.")
            elif (child := visit(entry, ancestors | {entry.resolve()})) is None:
                has_report = True
            elif child.size:
                folder.children[entry.name] = child
            else:
                folder.empty.append(child.name)
        return None if has_report and not folder.size else folder

    return visit(root, frozenset([root.resolve(), *root.resolve().parents])) or Folder(".")
