"""Converting the cells of a scene table to ids, labels and texts."""

from collections.abc import Iterator

import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.data.scenes import check_scene_limits
from comodal.errors import ComodalError
from comodal.io.options import LABEL_SEPARATOR
from comodal.io.scenes.base import (
    REJECTED_PREFIX,
    SceneInput,
    build_batch,
    is_confident,
)
from comodal.io.scenes.labels import (
    LabelDecoder,
    find_distinct_labels,
    find_label_separator,
)
from comodal.io.scenes.tabular.columns import (
    BOOLEAN_VERDICTS,
    ONE_HOT_VALUES,
    VERDICTS,
    SceneColumns,
)
from comodal.io.scenes.tabular.ids import (
    MISSING_ID_MARKERS,
    parse_ids,
)
from comodal.io.tables.cells import (
    MISSING_MARKERS,
    build_cell_error,
    parse_numbers,
    parse_string_lists,
    parse_strings,
)
from comodal.io.tables.nested_columns import read_nested_batches
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.progress import log

# A column whose largest confidence is above 1 and at most this may be a rating, and not a percentage.
_MAX_RATING = 10
_NO_LABEL_MARKERS = [*MISSING_MARKERS, "character(0)", "integer(0)"]  # as R prints an empty vector


class RowReader:
    """One pass over a scene table. Its first rows decide the label separator and the unit of confidence."""

    def __init__(
        self,
        source: SceneInput,
        table: Table,
        columns: SceneColumns,
        class_names: dict[str, list[str]],
        *,
        mark_rejected: bool,
    ) -> None:
        self._source = source
        self._table, self._columns, self._options = table, columns, source.options
        self._mark_rejected = mark_rejected
        self.separator = self._options.label_separator
        self._is_separator_known = self.separator != LABEL_SEPARATOR
        self.confidence_scale: int | None = None
        self._unconfident_count = self._rejected_count = 0
        self._missing_ids: set[str] = set()
        own_names = class_names.get(self._columns.labels[0], []) if self._columns.labels else []
        names_path = self._options.names if source.uses_names else None
        self.decoder = LabelDecoder(source.path, self._read_all_labels, names_path, own_names)

    def convert_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return a frame of `INPUT_SCHEMA` with the height of `rows`."""
        columns, fields = self._columns, {}
        is_accepted = self._parse_verdicts(rows, columns.verdict) if columns.verdict else None
        if columns.texts:
            first, *others = (parse_string_lists(self._table, rows, name) for name in columns.texts)
            fields["texts"] = first.list.concat(others) if others else first
        if columns.labels or columns.one_hot:
            fields["labels"] = self._convert_labels(rows, is_accepted)
        elif is_accepted is not None:
            fields["texts"] = _select_lists(is_accepted, fields["texts"])
        if columns.id:
            fields["id"] = parse_ids(self._table, rows, columns.id, columns.qualifier)
        if columns.file:
            fields["file"] = parse_strings(self._table, rows, columns.file)
        batch = build_batch(**fields)
        check_scene_limits(batch, lambda row_index: self._table.format_location(rows[ROW_NUMBER][row_index]))
        if columns.id:
            self._check_ids(batch, rows, columns.id)
        return batch

    def finish(self) -> None:
        self._source.log_rejected_labels(self._unconfident_count)
        if self._rejected_count:
            log.info(
                f"{self._source.path.name}: left out {self._rejected_count:,} annotations that the column "
                f"{self._columns.verdict!r} rejects or ignores"
            )
        self.decoder.check_labels()

    def _convert_labels(self, rows: pl.DataFrame, is_accepted: pl.Series | None) -> pl.Series:
        all_labels = labels = self._parse_labels(rows) if self._columns.labels else self.parse_one_hot(rows)
        if self._columns.confidence:
            labels = self._select_confident_labels(rows, self._columns.confidence, labels)
            self._unconfident_count += int((all_labels.list.len() - labels.list.len()).sum())
        if is_accepted is not None:
            labels = _select_lists(is_accepted, labels)
        is_rejected = (labels.list.len() == 0) & (all_labels.list.len() == 1)
        if self._columns.labels:
            labels = self.decoder.decode(labels)
        if self._mark_rejected:
            labels = all_labels.list.eval(REJECTED_PREFIX + pl.element()).zip_with(is_rejected, labels)
        return labels

    def _read_all_labels(self) -> Iterator[pl.Series]:
        return map(self._parse_labels, read_nested_batches(self._table, self._columns.labels))

    def parse_label_columns(self, rows: pl.DataFrame) -> list[pl.Series]:
        """Return the lists of each label column, as the file spells them."""
        text_columns = [rows[column] for column in self._columns.labels if rows[column].dtype == pl.String]
        rows = rows.with_columns(
            cells.clone().set(cells.is_in(_NO_LABEL_MARKERS), None) for cells in text_columns
        )
        return [parse_string_lists(self._table, rows, name, self.separator) for name in self._columns.labels]

    def _parse_labels(self, rows: pl.DataFrame) -> pl.Series:
        first, *others = self.parse_label_columns(rows)
        labels = first.list.concat(others) if others else first
        if self._is_separator_known or not (max_length := first.list.len().max()):
            return labels
        self._is_separator_known = True
        if max_length == 1 and any(rows[column].dtype == pl.String for column in self._columns.labels):
            separator = find_label_separator(set(find_distinct_labels(labels)), self._source.path)
            if separator:
                self.separator = separator
                return self._parse_labels(rows)
        return labels

    def parse_one_hot(self, rows: pl.DataFrame) -> pl.Series:
        names = []
        for column in self._columns.one_hot:
            values = parse_strings(self._table, rows, column).str.to_lowercase()
            for row_index in (~values.is_in(ONE_HOT_VALUES)).arg_true().head(1):
                raise build_cell_error(
                    self._table, rows, column, row_index, "is not 0 or 1, as one-hot cells are"
                )
            names.append(pl.when(values.is_in(["1", "1.0", "true"])).then(pl.lit(column)))
        return pl.select(pl.concat_list(names).list.drop_nulls()).to_series()

    def _parse_verdicts(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """Return the mask of accepted rows. A row without a verdict is kept."""
        values = parse_strings(self._table, rows, column).str.to_lowercase()
        verdicts = values.replace_strict(VERDICTS | BOOLEAN_VERDICTS, default=None, return_dtype=pl.Boolean)
        for row_index in (verdicts.is_null() & values.is_not_null()).arg_true().head(1):
            raise build_cell_error(
                self._table, rows, column, row_index, "is not a verdict; write accept or reject"
            )
        self._rejected_count += int((~verdicts).sum())
        return verdicts.fill_null(True)

    def _select_confident_labels(self, rows: pl.DataFrame, column: str, labels: pl.Series) -> pl.Series:
        """Apply `min_confidence` to a column of one number a row, or of one list with a number a label."""
        cells = rows[column]
        is_text = cells.dtype == pl.String
        if not (cells.dtype.is_nested() or (is_text and cells.str.contains(r"^\[|\|").any())):
            if normalize_column_name(column) == "scores":  # one number under this name may be anything
                return labels
            return _select_lists(self._parse_confidences(rows, column), labels)
        scores = parse_string_lists(self._table, rows, column, LABEL_SEPARATOR)
        no_scores = labels.list.eval(pl.when(pl.element().is_null()).then(pl.element()))
        scores = scores.zip_with(cells.is_not_null(), no_scores)
        for row_index in (scores.list.len() != labels.list.len()).arg_true().head(1):
            problem = "is not one confidence for each label; fix it, or rename the column"
            raise build_cell_error(self._table, rows, column, row_index, problem)
        pairs = pl.DataFrame({ROW_NUMBER: rows[ROW_NUMBER], column: scores, "\0label": labels})
        pairs = pairs.explode(column, "\0label", empty_as_null=True)
        accepted = pl.col("\0label").filter("\0accepted").drop_nulls()
        pairs = pairs.with_columns(self._parse_confidences(pairs, column).alias("\0accepted"))
        return pairs.group_by(ROW_NUMBER, maintain_order=True).agg(accepted)["\0label"]

    def _parse_confidences(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """Return the mask of confident rows. The column holds fractions, or percentages throughout."""
        has_percent_sign = "%" in column
        if rows[column].dtype == pl.String and rows[column].str.ends_with("%").any():
            has_percent_sign = True
            rows = rows.with_columns(rows[column].str.strip_chars_end("% "))
        confidence = pl.Series(parse_numbers(self._table, rows, [column])[:, 0], nan_to_null=True)
        if self.confidence_scale is None and (confidence > 0).any():
            self.confidence_scale = 100 if has_percent_sign or (confidence > _MAX_RATING).any() else 1
        scale = self.confidence_scale or 1
        for row_index in (confidence > scale).arg_true().head(1):
            problem = "is not a confidence from 0 to 1 or in percent; rescale the column, or rename it"
            raise build_cell_error(self._table, rows, column, row_index, problem)
        return is_confident(confidence / scale, self._options.min_confidence)

    def _check_ids(self, batch: pl.DataFrame, rows: pl.DataFrame, column: str) -> None:
        """Raise ComodalError for a row with content but no id. One "NA" may be a name; two would fuse."""
        ids = parse_strings(self._table, rows, column) if self._columns.qualifier else batch["id"]
        is_missing = ids.is_null()
        for row_index in ids.is_in(MISSING_ID_MARKERS).arg_true().head(2 * len(MISSING_ID_MARKERS)):
            if ids[row_index] in self._missing_ids and column not in self._columns.texts:
                problem = "marks a missing id, and would fuse unrelated rows; give each row an id"
                raise build_cell_error(self._table, rows, column, row_index, problem)
            self._missing_ids.add(ids[row_index])
        if is_missing.any():
            has_content = (batch["labels"].list.len() > 0) | (batch["texts"].list.len() > 0)
            for row_number in rows[ROW_NUMBER].filter(is_missing & has_content):
                location = self._table.format_location(row_number)
                raise ComodalError(f"{location} has no id in the column {column!r}; add one")


def _select_lists(mask: pl.Series, lists: pl.Series) -> pl.Series:
    """Return `lists`, with an empty one where `mask` is false."""
    return pl.select(pl.when(mask).then(lists).otherwise([])).to_series()
