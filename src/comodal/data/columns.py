"""Conventional column names, and finding a column by name."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from comodal.errors import ComodalError, UnknownNameError

# The id column of every kind of table, in order of priority. Where a table has both, as COCO's captions do,
# `image_id` identifies the item and `id` numbers the rows. Only these two outrank a named pandas index.
PRIMARY_ID_COLUMN_NAMES = ("image_id", "id")
ID_COLUMN_NAMES = (
    *PRIMARY_ID_COLUMN_NAMES,
    *("item_id", "file_name", "filename", "image", "image_name", "image_path", "file", "path", "audio"),
)
# Views and label tables also accept these names, which in a table of scenes could be content.
ITEM_ID_COLUMN_NAMES = (*ID_COLUMN_NAMES, "ids", "item", "key", "word")

LABEL_COLUMN_NAMES = ("labels", "label", "tags", "tag")
TEXT_COLUMN_NAMES = ("texts", "text", "captions", "caption", "description", "descriptions")
SCENE_COLUMN_NAMES = {"labels": LABEL_COLUMN_NAMES, "texts": TEXT_COLUMN_NAMES}
VECTOR_COLUMN_NAMES = ("vector", "vectors", "embedding", "embeddings", "features")
CLASS_COLUMN_NAMES = ("label", "class", "labels", "category", "target")
GROUP_COLUMN_NAMES = ("group", "groups", "group_id", "family", "cluster", "subject", "patient")
WEIGHT_COLUMN_NAMES = ("weight", "probability", "score")

_SAVED_INDEX_NAME = re.compile(r"|index|level_0|unnamed: 0(\.\d+)?|__index_level_\d+__|__unnamed__0")
_IGNORED_CHARACTERS = re.compile(r"[\s_-]")
_MIN_NAME_SIMILARITY = 0.8


def normalize_column_name(column: str) -> str:
    """Return `column` case-folded, without whitespace, underscores and hyphens."""
    return _IGNORED_CHARACTERS.sub("", column.casefold())


def is_index_column(column: str) -> bool:
    """Return whether `column` is a name that pandas, R or fastexcel gives to an unnamed row index."""
    return bool(_SAVED_INDEX_NAME.fullmatch(column.strip().casefold()))


def find_column(
    columns: Iterable[str], conventional_names: Sequence[str], requested: str | None = None
) -> str | None:
    """Return the `requested` column, or without a request the first of `conventional_names` that exists.

    Names match regardless of case and spacing. A `requested` column that does not exist is an error.
    """
    columns = list(columns)
    if requested in columns:
        return requested
    columns_by_name: dict[str, list[str]] = {}
    for column in columns:
        columns_by_name.setdefault(normalize_column_name(column), []).append(column)
    for name in conventional_names if requested is None else [requested]:
        matches = columns_by_name.get(normalize_column_name(name), [])
        if len(matches) > 1:
            raise ComodalError(f"the columns {matches[0]!r} and {matches[1]!r} have one name; rename one")
        if matches:
            return matches[0]
    if requested is not None:
        raise UnknownNameError("column", requested, columns)
    return None


def find_similar_column(columns: Iterable[str], conventional_names: Iterable[str]) -> str | None:
    """Return the first of `columns` that equals one of `conventional_names`, or differs by a typo."""
    normalized_names = [normalize_column_name(name) for name in conventional_names]
    for column in columns:
        normalized = normalize_column_name(column)
        candidates = [name for name in normalized_names if abs(len(name) - len(normalized)) <= 1]
        is_transposition = any(sorted(normalized) == sorted(name) for name in candidates)
        if is_transposition or get_close_matches(normalized, candidates, cutoff=_MIN_NAME_SIMILARITY):
            return column
    return None
