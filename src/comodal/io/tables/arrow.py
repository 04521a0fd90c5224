"""Arrow IPC files and streams, as Feather and Hugging Face's `save_to_disk` write them, as tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from comodal.io.tables.frames import parse_pandas_metadata
from comodal.io.tables.parquet import convert_record_batches, translate_arrow_errors
from comodal.io.tables.table import EMPTY_NAME_REPLACEMENT, Table

if TYPE_CHECKING:
    from arro3.core import RecordBatchReader

_FILE_SIGNATURE = b"ARROW1"
_STREAM_SIGNATURE = b"\xff\xff\xff\xff"


def is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE_SIGNATURE, _STREAM_SIGNATURE))


class ArrowTable(Table):
    """An Arrow file, read one record batch at a time."""

    format_name = "Arrow"

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.is_stream = file.read(len(_STREAM_SIGNATURE)) == _STREAM_SIGNATURE
        with translate_arrow_errors(path, "Arrow file"):
            schema = self.open_reader().schema
            names = [EMPTY_NAME_REPLACEMENT.get(name, name) for name in schema.names]
            self.schema = pl.Schema(zip(names, pl.Schema(schema).dtypes(), strict=True))
            self.metadata = {key.decode(): value for key, value in schema.metadata.items()}
            named_columns, _ = parse_pandas_metadata(self.metadata.get("pandas"))
        self.named_index_columns = tuple(column for column in named_columns if column in self.schema)

    def open_reader(self) -> RecordBatchReader:
        from arro3.io import read_ipc, read_ipc_stream

        return read_ipc_stream(self.path) if self.is_stream else read_ipc(self.path)

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        with translate_arrow_errors(self.path, "Arrow file"):
            yield from convert_record_batches(self.open_reader(), columns)
