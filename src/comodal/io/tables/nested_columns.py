"""Fields inside a column, named like "objects.category", and Hugging Face's names for class numbers."""

import ast
import json
from collections.abc import Iterator, Sequence

import polars as pl

from comodal.errors import ComodalError, UnknownNameError
from comodal.io.tables.cells import build_cell_error
from comodal.io.tables.table import Table


def find_nested_names(columns: Sequence[str], requested: Sequence[str]) -> list[str]:
    """Return the `requested` names that are not columns, but start with a column's name and a dot."""
    return [name for name in requested if name not in columns and name.partition(".")[0] in columns]


def read_nested_batches(table: Table, names: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Like `table.batches`, but each of `names` may be a dotted name. It becomes a column of that name."""
    nested_names = find_nested_names(table.columns, names)
    columns = [name.partition(".")[0] if name in nested_names else name for name in names]
    for batch in table.batches(columns):
        yield batch.with_columns(_extract_field(table, batch, name).alias(name) for name in nested_names)


def _extract_field(table: Table, batch: pl.DataFrame, name: str) -> pl.Series:
    column, *keys = name.split(".")
    values = batch[column]
    if values.dtype in (pl.String, pl.List(pl.String)):
        return _extract_from_text(table, batch, column, keys)
    for key in keys:
        is_list = isinstance(values.dtype, pl.List)
        dtype = values.dtype.inner if isinstance(values.dtype, pl.List) else values.dtype
        field_names = [field.name for field in dtype.fields] if isinstance(dtype, pl.Struct) else []
        if key not in field_names:
            raise ComodalError(
                f"{table.name}, column {column!r}: {UnknownNameError('field', key, field_names)}"
            )
        field = pl.element().struct.field(key).explode(empty_as_null=False)
        values = values.list.eval(field) if is_list else values.struct.field(key)
    return values


def _extract_from_text(table: Table, batch: pl.DataFrame, column: str, keys: list[str]) -> pl.Series:
    """Return the field of cells that are JSON or Python literals, as the text that a CSV cell would hold."""
    cells: list[str | None] = []
    for row_index, cell in enumerate(batch[column].to_list()):
        try:
            value = list(map(_decode_literal, cell)) if isinstance(cell, list) else _decode_literal(cell)
            field = _select_field(value, keys)
        except (KeyError, TypeError, ValueError, SyntaxError, RecursionError) as error:
            problem = f"has no field {'.'.join(keys)!r}; check the dotted name"
            raise build_cell_error(table, batch, column, row_index, problem) from error
        cells.append(field if isinstance(field, str | None) else json.dumps(field))
    return pl.Series(cells, dtype=pl.String)


def _decode_literal(text: str | None) -> object:
    if text is None:
        return None
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return ast.literal_eval(text)


def _select_field(value: object, keys: list[str]) -> object:
    """Follow `keys` through dicts. A list gives the flattened fields of its elements."""
    if not keys or value is None or value == {}:
        return value if not keys else None
    if isinstance(value, list):
        fields = [_select_field(element, keys) for element in value]
        return [item for field in fields for item in (field if isinstance(field, list) else [field])]
    if not isinstance(value, dict):
        raise TypeError("expected an object")
    return _select_field(value[keys[0]], keys[1:])


def parse_class_names(metadata: str | bytes | None) -> dict[str, list[str]]:
    """Return the names of each ClassLabel feature, by dotted name, from the metadata "huggingface"."""
    try:
        features = json.loads(metadata or "{}").get("info", {}).get("features")
    except ValueError, AttributeError:
        return {}
    return dict(_find_class_labels(features, ()))


def _find_class_labels(feature: object, keys: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        for element in feature:
            yield from _find_class_labels(element, keys)
    elif isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            yield ".".join(keys), list(map(str, feature["names"]))
        elif "_type" in feature:  # a Sequence or a List holds its elements' type
            yield from _find_class_labels(feature.get("feature"), keys)
        else:
            for key, child in feature.items():
                yield from _find_class_labels(child, (*keys, key))
