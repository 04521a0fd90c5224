"""Recognizing the tables that comodal's commands write, so that a directory of scenes can hold them too."""

from pathlib import Path

from comodal.errors import ComodalError
from comodal.io.files import read_head
from comodal.io.tables.json_records import JSON_ERRORS, RECORD_DECODER
from comodal.io.tables.reader import is_text_file, open_table

# `detect` is absent: its output is meant as input.
_COLUMNS_BY_COMMAND = [
    ("audit", {"id", "suspicion", "flagged"}),
    ("audit --summary", {"label", "flagged", "missing", "unsupported"}),
    ("audit --fixes", {"id", "action", "label", "new_label", "accept"}),
    ("audit --duplicates", {"group", "id", "labels", "conflict", "text"}),
    ("audit --confusions", {"label", "other_label", "score"}),
    ("words", {"label", "rank", "word", "probability"}),
    ("relations", {"label", "relation", "rank", "name", "score"}),
    ("search", {"query", "rank", "item", "score"}),
]
# These names are common in users' tables too, so the table must have no others.
_EXACT_COLUMNS_BY_COMMAND = [
    ("tag", {"id", "label", "score"}),
    ("related", {"rank", "name", "weight"}),
    ("match", {"label", "word", "score"}),
    ("export", {"id", "label", "kind", "count"}),
    ("export", {"source", "target", "weight", "kind", "type"}),
]


def find_writing_command(path: Path) -> str | None:
    """Return the command whose output has the columns of the file `path`, or None."""
    columns = _read_column_names(path) - {"file"}
    commands = [command for command, names in _COLUMNS_BY_COMMAND if names <= columns]
    commands += [command for command, names in _EXACT_COLUMNS_BY_COMMAND if names == columns]
    return commands[0] if commands else None


def _read_column_names(path: Path) -> set[str]:
    """Return the header, or the keys of the first JSON line. The scene reader reports an invalid file."""
    try:
        head = read_head(path) if is_text_file(path) else b""
        if head.startswith((b"{", b"[")):
            return set(RECORD_DECODER.decode(head.partition(b"\n")[0]))
        return set(open_table(path).columns)
    except (ComodalError, *JSON_ERRORS):
        return set()
