"""Text columns of a table as categories, each encoded as an indicator column named COLUMN=CATEGORY."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from comodal.data.ids import to_strings
from comodal.errors import ComodalError
from comodal.io.tables.cells import MISSING_MARKERS
from comodal.progress import log

MAX_INDICATOR_VALUES = 1 << 27
_MIN_IDENTIFIER_ROWS = 10
_MAX_DISTINCT_FRACTION = 0.9
_MAX_MEAN_SPACES = 2
# These are missing among ids and numbers, but common as categories, such as a treatment or a strand.
_VALID_CATEGORIES = ("None", "-")


def is_text_type(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum)


def to_categories(cells: pl.Series) -> pl.Series:
    """Return `cells` as strings, with null for a missing value. Warn if two may be one, misspelled."""
    markers = [marker for marker in MISSING_MARKERS if marker not in _VALID_CATEGORIES]
    categories = to_strings(cells).str.normalize("NFC").replace(markers, None)
    distinct = categories.drop_nulls().unique().sort()
    spellings = distinct.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")
    for spelling in spellings.filter(spellings.is_duplicated()).head(1):
        similar = distinct.filter(spellings == spelling)
        log.warning(
            f"the column {cells.name!r} has both {similar[0]!r} and {similar[1]!r}, as two categories"
        )
    return categories


def is_categorical(cells: pl.Series) -> bool:
    """Return whether the result of `to_categories` holds categories, and not identifiers or sentences."""
    values = cells.drop_nulls()
    if values.n_unique() <= _MAX_DISTINCT_FRACTION * len(values):
        return len(values) > 0 and (2 * values.n_unique() <= len(values) or not _has_sentences(values))
    return len(values) < _MIN_IDENTIFIER_ROWS and not _has_sentences(values)


def _has_sentences(values: pl.Series) -> bool:
    return values.str.count_matches(" ").sum() > _MAX_MEAN_SPACES * len(values)


def encode_categories(columns: Sequence[pl.Series], name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the indicators (rows, categories) of `columns`, NaN where a cell is missing, and their names."""
    blocks, indicator_names = [], []
    for cells in columns:
        categories = cells.drop_nulls().unique().sort()
        indicator_names += [f"{cells.name}={category}" for category in categories]
        if len(cells) * len(indicator_names) > MAX_INDICATOR_VALUES:
            raise ComodalError(
                f"{name}: the column {cells.name!r} has {len(categories):,} categories, too many for "
                f"{len(cells):,} rows; merge the rare ones, or pass --exclude-column {cells.name!r}"
            )
        codes = cells.cast(pl.Enum(categories)).to_physical().fill_null(0).to_numpy()
        block = (codes[:, None] == np.arange(len(categories))).astype(np.float32)
        block[cells.is_null().to_numpy()] = np.nan
        blocks.append(block)
    return np.hstack(blocks), tuple(indicator_names)
