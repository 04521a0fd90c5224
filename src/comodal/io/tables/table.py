"""An open table: its columns, and its rows in batches, whatever the format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from comodal.errors import ComodalError

# Every batch has this extra column: the line or row number that an error message shows.
ROW_NUMBER = "\0row"
# pandas' own name for an unnamed index that it saves to Parquet.
PANDAS_INDEX = "__index_level_0__"
# A typed table's column without a name gets the name that it has in a CSV file.
EMPTY_NAME_REPLACEMENT = {"": "Unnamed: 0"}
BATCH_ROWS = 1 << 16

_READ_ERRORS: tuple[type[BaseException], ...] = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    OSError,
)


class Table(ABC):
    """A table in a file or in memory. It can be pickled, and read any number of times.

    Text formats give trimmed strings, null where empty, with lists as JSON text. Parquet files and frames
    keep their types. `comodal.io.tables.cells` converts either kind to numbers and lists.

    A pandas index is a column, as in a Parquet file that pandas saved. An unnamed index is the column
    `PANDAS_INDEX`, which a file omits if it is 0, 1, 2... A named index is in `named_index_columns`.

    A file may be several tables appended: sheets with the same columns, or text in which the header is
    repeated. Each is a section, and `get_section_indices` tells them apart. Ids may restart in each section,
    so treat sections like separate files.

    Attributes:
        path: the file. For a frame it is only a name for messages.
        format_name: the name of the file's format in `TABLE_FORMATS`, or "frame".
        schema: the names and types of the columns.
        section_starts: the `ROW_NUMBER` at which each section after the first starts, in ascending order.
            For text, it covers only the batches that this object has yielded.
        has_header: False if the column names were generated.
        delimiter: the delimiter of a delimited text file, and None for other formats.
        named_index_columns: the columns that hold a pandas index which the user named.
        row_unit: what `ROW_NUMBER` counts: "row", "line" or "item".
    """

    path: Path
    schema: pl.Schema
    format_name = "frame"
    section_starts: tuple[int, ...] = ()
    has_header = True
    delimiter: str | None = None
    named_index_columns: tuple[str, ...] = ()
    row_unit = "row"

    @property
    def name(self) -> str:
        """The name of the table in messages."""
        return str(self.path)

    @property
    def columns(self) -> list[str]:
        return self.schema.names()

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield `columns` (by default all) and `ROW_NUMBER`, some megabytes at a time. No batch is empty."""
        selected = self.columns if columns is None else list(dict.fromkeys(columns))
        return (batch for batch in self._batches(selected) if batch.height)

    def read(self, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Return `columns` (by default all) and `ROW_NUMBER` as one frame."""
        if batches := list(self.batches(columns)):
            return pl.concat(batches)
        schema = {column: self.schema[column] for column in columns or self.columns}
        return pl.DataFrame(schema={**schema, ROW_NUMBER: pl.Int64})

    def get_section_indices(self, batch: pl.DataFrame) -> pl.Series:
        """Return the section of each row of `batch`, from 0. One batch can span several sections."""
        return pl.Series(self.section_starts, dtype=pl.Int64).search_sorted(batch[ROW_NUMBER], side="right")

    def format_location(self, row_number: int) -> str:
        """Return the location of a value of `ROW_NUMBER` for a message, such as "a.csv, line 7"."""
        return f"{self.name}, {self.row_unit} {row_number}"

    @abstractmethod
    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        """Yield frames of `columns`, which are distinct, followed by `ROW_NUMBER`."""


@contextmanager
def translate_table_errors(path: Path, format_name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types`, polars' errors and OSError to a ComodalError about a corrupt file."""
    try:
        yield
    except error_types + _READ_ERRORS as error:
        cause = str(error).partition("\n")[0][:100]
        message = f"{path} is not a complete {format_name} ({cause}); copy it or save it again"
        raise ComodalError(message) from error


def build_text_schema(columns: Sequence[str]) -> pl.Schema:
    return pl.Schema(dict.fromkeys(columns, pl.String))


def add_row_numbers(batch: pl.DataFrame, start: int) -> pl.DataFrame:
    """Append the column `ROW_NUMBER`, counting from `start`."""
    return batch.with_columns(pl.int_range(start, start + batch.height).alias(ROW_NUMBER))


def trim_cells(batch: pl.DataFrame) -> pl.DataFrame:
    """Strip whitespace from the string cells, and replace the empty ones by null."""
    text = pl.col(pl.String).str.strip_chars()
    return batch.with_columns(pl.when(text != "").then(text))


def select_columns(batch: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Select `columns` and `ROW_NUMBER`. `DataFrame.select` would read "*" and "^a$" as patterns."""
    return pl.DataFrame({column: batch.get_column(column) for column in (*columns, ROW_NUMBER)})


def split_lines(block: bytes) -> pl.Series:
    """Split UTF-8 text into lines."""
    # The leading line feed stops polars from decompressing text that starts like a zlib stream.
    return pl.read_lines(b"\n" + block).to_series()[1:]
