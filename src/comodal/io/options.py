"""The options for reading inputs, shared by the library and the commands. It imports no NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from comodal.errors import ComodalError

LABEL_SEPARATOR = "|"
MIN_CONFIDENCE = 0.5


@dataclass(frozen=True, kw_only=True)
class TableReadOptions:
    """How to read any table.

    Attributes:
        id_column: A table's column of ids, if it has no conventional name.
        no_header: The table has no header row. Its columns are then named by their number, from 1.
        sheet: The sheet of a workbook to read.
    """

    id_column: str | None = None
    no_header: bool = False
    sheet: str | None = None


@dataclass(frozen=True, kw_only=True)
class SceneReadOptions(TableReadOptions):
    """How to read scenes. Every call that takes scenes takes these as keywords.

    Attributes:
        label_column: A table's column of labels.
        text_column: A table's column of text. Repeat it, or give a list, for several texts a row.
        label_separator: What separates the labels in one cell.
        names: The file of class names for Open Images, YOLO or COCO results.
        min_confidence: Leave out labels whose confidence is below this. Confidence 0 is never a label.
    """

    label_column: str | None = None
    text_column: Sequence[str] | None = None
    label_separator: str = LABEL_SEPARATOR
    names: Path | None = None
    min_confidence: float = MIN_CONFIDENCE

    def __post_init__(self) -> None:
        if not 0 <= self.min_confidence <= 1:
            raise ComodalError(f"min_confidence must be from 0 to 1, got {self.min_confidence}")
        if not self.label_separator:
            raise ComodalError("label_separator must be at least one character, such as '|'")
        if self.names is not None:
            object.__setattr__(self, "names", Path(self.names).expanduser().absolute())

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (self.text_column,) if isinstance(self.text_column, str) else tuple(self.text_column or ())

    @property
    def columns(self) -> list[str]:
        """Every column that the options name."""
        return [name for name in (self.id_column, self.label_column, *self.text_columns) if name]
