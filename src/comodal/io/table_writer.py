"""Writing a table, whole or as a stream of batches, to CSV, JSON Lines, Parquet or Excel."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import polars as pl

from comodal.data.formulas import escape_formulas
from comodal.data.parquet_writer import write_parquet
from comodal.errors import ComodalError
from comodal.io.excel_writer import ExcelLimitError, write_excel
from comodal.io.tables.excel import ExcelTable
from comodal.io.tables.reader import open_table
from comodal.outputs import StrPath, to_output, write_atomically, write_files_atomically

type TableWriter = Callable[[Iterable[pl.DataFrame], Path, Mapping[str, str]], None]


def _format_json(column: pl.Expr) -> pl.Expr:
    # polars encodes only structs as JSON.
    wrapped = pl.struct(column.alias("v")).struct.json_encode()
    return pl.when(column.is_not_null()).then(wrapped.str.strip_prefix('{"v":').str.strip_suffix("}"))


def _format_csv_column(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Format nested values as JSON, and escape text that a spreadsheet would evaluate."""
    if dtype.is_nested():
        return _format_json(column)
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return escape_formulas(column.cast(pl.String))
    return column


def _write_csv(batches: Iterable[pl.DataFrame], path: Path, _metadata: Mapping[str, str]) -> None:
    with path.open("wb") as file:
        for batch_index, batch in enumerate(batches):
            names = pl.select(escape_formulas(pl.lit(pl.Series(batch.columns, dtype=pl.String)))).to_series()
            columns = [
                _format_csv_column(pl.nth(index), dtype).alias(names[index])
                for index, dtype in enumerate(batch.dtypes)
            ]
            batch.select(columns).write_csv(file, include_header=batch_index == 0)


def _write_json_lines(batches: Iterable[pl.DataFrame], path: Path, _metadata: Mapping[str, str]) -> None:
    with path.open("wb") as file:
        for batch in batches:
            batch.write_ndjson(file)


def _write_excel(batches: Iterable[pl.DataFrame], path: Path, _metadata: Mapping[str, str]) -> None:
    def format_nested_columns(batch: pl.DataFrame) -> pl.DataFrame:
        return batch.with_columns(
            _format_json(pl.nth(index)).alias(name)
            for index, (name, dtype) in enumerate(batch.schema.items())
            if dtype.is_nested()
        )

    write_excel(map(format_nested_columns, batches), path)


_WRITERS: dict[str, TableWriter] = {
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".parquet": write_parquet,
    ".xlsx": _write_excel,
}


def check_table_path(path: StrPath) -> None:
    """Raise ComodalError if `write_table` would reject `path`, so that a command can fail before its work."""
    if Path(path).suffix.lower() not in _WRITERS:
        raise ComodalError(f"cannot write a table to {path}; end its name in {', '.join(_WRITERS)}")


def has_columns(columns: Sequence[str], path: Path) -> bool:
    """Return whether the file `path` is a table with exactly `columns`, as one command's outputs are."""
    try:
        table = open_table(path, expected=columns)
    except ComodalError:
        return False
    if isinstance(table, ExcelTable) and table.sheet_count > 1:  # the user has added a sheet
        return False
    return _get_fixed_columns(columns) == _get_fixed_columns(table.columns)


def _get_fixed_columns(columns: Iterable[str]) -> list[str]:
    """Return the names without what options and inputs change: numbers, as in R@5, and optional columns."""
    names = [re.sub(r"\d+", "", name) for name in columns if not re.fullmatch(r"file|cosine_\w+", name)]
    return list(dict.fromkeys(names))


def write_table(
    table: pl.DataFrame | Iterable[pl.DataFrame],
    path: StrPath,
    *,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Atomically write a frame, or a stream of frames, in the format of the suffix of `path`.

    In CSV and Excel a list is a JSON list. In CSV, text that a spreadsheet would evaluate gets a leading
    apostrophe, which `read_table` removes.
    Only Parquet stores `metadata`; values that are not strings are stored as JSON.
    An existing file is replaced only if it has the same columns, or if `path` is an OutputFile with `force`.
    """
    check_table_path(path)
    write_batches = _WRITERS[Path(path).suffix.lower()]
    batches = iter([table] if isinstance(table, pl.DataFrame) else table)
    first_batch = next(batches, pl.DataFrame())
    to_output(path).check_replaceable(partial(has_columns, first_batch.columns))
    string_metadata = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in (metadata or {}).items()
    }
    with write_atomically(path) as temporary_path:
        try:
            write_batches(chain([first_batch], batches), temporary_path, string_metadata)
        except ExcelLimitError as error:
            raise ComodalError(f"could not write {path}: {error}; write .csv or .parquet instead") from error
        except pl.exceptions.ComputeError as error:  # how polars reports a full disk
            raise ComodalError(f"could not write {path}: {str(error).splitlines()[0]}") from error


def write_tables(tables: Mapping[str, pl.DataFrame], directory: StrPath, suffix: str) -> list[Path]:
    """Write each table to NAME.`suffix` in `directory`, all or none, and return the paths."""
    by_file_name = {f"{name}.{suffix}": table for name, table in tables.items()}
    writers = {file_name: partial(write_table, table) for file_name, table in by_file_name.items()}
    return write_files_atomically(
        directory, writers, lambda path: has_columns(by_file_name[path.name].columns, path)
    )
