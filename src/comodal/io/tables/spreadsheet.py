"""What CSV files and Excel sheets share: empty rows, repeated headers and totals."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import filterfalse

import polars as pl

from comodal.errors import ComodalError
from comodal.io.tables.header import UNNAMED_PREFIX
from comodal.io.tables.table import ROW_NUMBER, Table, select_columns
from comodal.progress import log

_TOTAL_TITLE = re.compile(
    r"((grand |sub ?)?totals?|sum|summe|gesamt(ergebnis)?|ergebnis|totale|totaal"
    r"|итого?|合计|总计|合計|集計) ?:?",
    re.IGNORECASE,
)
_AMOUNT = re.compile(r"(?i:[\W\d]|(?<=\d)e)*")


class SpreadsheetTable(Table):
    """A table of text cells, without empty rows, repeated headers, or a row of totals that ends a section."""

    _last_logged_total = -1

    @abstractmethod
    def _read_parts(self) -> Iterator[Iterator[pl.DataFrame]]:
        """For each sheet, yield the rows below the header, with every column trimmed, and `ROW_NUMBER`."""

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        pending_total = None
        for batch in self._split_sections():
            if batch is None:
                if pending_total is not None:
                    self._log_total(pending_total[ROW_NUMBER].item())
                pending_total = None
            elif batch.height:
                if pending_total is not None:  # more rows follow it, so it is data
                    yield select_columns(pending_total, columns)
                has_total = self.has_header and len(self.schema) > 1 and _ends_with_total(batch)
                pending_total = batch[-1:] if has_total else None
                yield select_columns(batch[:-1] if has_total else batch, columns)

    def _log_total(self, row_number: int) -> None:
        if row_number > self._last_logged_total:
            log.warning(f"{self.format_location(row_number)}: skipped the last row, which is a total")
            self._last_logged_total = row_number

    def _split_sections(self) -> Iterator[pl.DataFrame | None]:
        """Yield batches of rows, and None at the end of each section. Record `section_starts`."""
        for part in self._read_parts():
            for batch in map(_drop_empty_rows, part):
                start = 0
                if header_indices := self._find_repeated_headers(batch):
                    row_numbers = batch[ROW_NUMBER].gather(header_indices)
                    self.section_starts = tuple(sorted({*self.section_starts, *row_numbers}))
                for header_index in header_indices:
                    yield from (batch[start:header_index], None)
                    start = header_index + 1
                yield batch[start:]
            yield None

    def _find_repeated_headers(self, batch: pl.DataFrame) -> list[int]:
        """Return the indices of the rows that repeat the header. One that changes it is an error."""
        columns = [column for column in self.columns if not column.startswith(UNNAMED_PREFIX)]
        if not (self.has_header and columns and len(self.schema) > 1):
            return []
        # A concatenated file may keep its byte-order mark, which also keeps the first name in its quotes.
        spellings = [
            spelling
            for name in columns
            for spelling in (
                name,
                name.lower(),
                name.upper(),
                name.title(),
                f"\ufeff{name}",
                f'\ufeff"{name}"',
            )
        ]
        is_candidate = batch[columns[0]].is_in(spellings)
        names = [column.casefold() for column in columns]
        has_numbered_names = all(map(str.isdigit, names))
        if not is_candidate.any() or (
            has_numbered_names and batch[columns[0]].str.contains(r"^-?\d+$").all()
        ):
            return []  # among integers, a row that equals a numbered header is data
        header_indices = []
        for index, row in zip(
            is_candidate.arg_true(), batch.filter(is_candidate)[columns].iter_rows(), strict=True
        ):
            cells = [(cell or "").strip('\ufeff"').casefold() for cell in row]
            if cells == names:
                header_indices.append(index)
            elif not has_numbered_names and 2 * len(set(filterfalse(str.isdigit, cells)) & set(names)) > len(
                names
            ):
                raise ComodalError(
                    f"{self.format_location(batch[ROW_NUMBER][index])} is a second header, with other "
                    "columns or another order; save each table as its own file"
                )
        return header_indices


def _drop_empty_rows(batch: pl.DataFrame) -> pl.DataFrame:
    if not batch.to_series().has_nulls():
        return batch
    return batch.filter(pl.any_horizontal(pl.col(pl.String).is_not_null()))


def _ends_with_total(batch: pl.DataFrame) -> bool:
    """Return whether the last row is a title such as "Total", followed only by amounts."""
    title, *amounts = filter(None, batch.drop(ROW_NUMBER).row(-1))
    # Spreadsheets capitalize the title. In lower case it is more likely a label or a word.
    is_title = bool(_TOTAL_TITLE.fullmatch(title)) and not title.islower()
    return is_title and all(map(_AMOUNT.fullmatch, amounts))
