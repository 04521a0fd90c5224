"""The change to one scene's labels, and the interface of a format that can write such changes."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from comodal.errors import ComodalError

NO_BOX_REASON = "a new label needs a box"


@dataclass
class LabelEdit:
    """A change to one scene's labels, all in NFC.

    Attributes:
        replacements: the new label for each old one, or None to remove it. They apply simultaneously.
        additions: labels that the scene will not otherwise have.
    """

    replacements: dict[str, str | None] = field(default_factory=dict)
    additions: list[str] = field(default_factory=list)

    def apply(self, labels: Iterable[str]) -> list[str]:
        replaced = (self.replacements.get(label, label) for label in map(normalize_label, labels))
        return list(dict.fromkeys(filter(None, [*replaced, *self.additions])))


class LabelEditor(ABC):
    """Writes a copy of one input with edits. A scene is given by its index in the input's shard."""

    @abstractmethod
    def check_addition(self, scene_index: int) -> str | None:
        """Return why this input cannot give the scene a further label, or None if it can."""

    def rename_classes(self, renames: Mapping[str, str]) -> None:  # noqa: B027
        """Note that `write` will replace these labels in every scene, so a class list can rename them."""

    @abstractmethod
    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        """Write the file, or the directory, with `edits`. Scenes that the input lacks are ignored."""


def normalize_label(label: str) -> str:
    return unicodedata.normalize("NFC", label)


def find_class_code(label: str, names: Mapping[str, str], path: Path) -> str:
    """Return the code whose name is `label`, or raise ComodalError."""
    for code, name in names.items():
        if normalize_label(name) == label:
            return code
    raise ComodalError(
        f"{path} holds class codes, and none is named {label!r}; add or rename it in the list of names"
    )
