"""Parsing lists of strings that are written in one cell: as JSON, as Python, NumPy or R print them, or
with a separator.
"""

import ast
import json
import re
from collections.abc import Callable

import polars as pl

from comodal.errors import ComodalError

# The JSON that polars can decode without validation. Surrogate escapes are left to the `json` module.
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3})*"'
_JSON_STRING_LIST = rf"^\[ *(?:{_JSON_STRING}(?: *, *{_JSON_STRING})* *)?\]$"
_PYTHON_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# pandas writes a list with commas, and a NumPy array without them.
_PYTHON_STRING_LIST = re.compile(rf"\[\s*(?:{_PYTHON_STRING}[,\s]*)+\]")
_SCALAR = rf"{_PYTHON_STRING}|-?\d+(?:\.\d*)?(?![\d.])|True|False|None|nan"
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_SCALAR})\)")
_SCALAR_SEQUENCE = re.compile(rf"\s*(?:(?:{_SCALAR})[,\s]*)*")
# A list, tuple, set, NumPy array or R vector. One group holds the elements.
COLLECTION = re.compile(
    r"array\(\[(.*)\](?:,\s*dtype=[^()]*)?\)|\[(.*)\]|\{(.*)\}|(?:c|set)\((.*)\)|\((.*,.*|)\)", re.DOTALL
)
_TEXT_LIST_START = r"^[\[{]"
_LABEL_LIST_START = r"^(?:[\[{(]|(?:c|set|array)\()"
# Label Studio names the key after the control: choices, labels, rectanglelabels, polygonlabels...
_LABEL_STUDIO_KEY = re.compile(r"choices|taxonomy|[a-z]*labels")

# Takes a cell's row index and a description of its problem.
type CellErrorFactory = Callable[[int, str], ComodalError]


def parse_list_cells(cells: pl.Series, separator: str | None, build_error: CellErrorFactory) -> pl.Series:
    """Convert cells to lists of stripped, non-empty strings. A null cell is an empty list.

    Args:
        cells: lists of strings, or strings that are JSON lists, Python lists or single values.
        separator: if set, the cells are labels. A single value is split at `separator`, and a list may hold
            numbers or Label Studio's objects. Otherwise they are texts, where "[1]" is one text.
        build_error: returns the error for a malformed list.
    """
    lists = cells
    if cells.dtype == pl.String:
        lists = cells.str.split(separator) if separator else cells.reshape((-1, 1)).arr.to_list()
        if cells.str.contains(_LABEL_LIST_START if separator else _TEXT_LIST_START).any():
            json_lists = _convert_to_json_lists(cells, build_error, are_labels=separator is not None)
            lists = json_lists.str.json_decode(pl.List(pl.String)).zip_with(json_lists.is_not_null(), lists)
    elements = pl.element().str.strip_chars()
    return lists.list.eval(elements.filter(elements != "")).fill_null([])


def _convert_to_json_lists(cells: pl.Series, build_error: CellErrorFactory, *, are_labels: bool) -> pl.Series:
    """Return each cell as a JSON list of strings, or null if it is not a list."""
    is_json = cells.str.contains(_JSON_STRING_LIST).fill_null(False)
    json_lists = cells.clone().set(~is_json, None)
    starts_list = cells.str.contains(_LABEL_LIST_START if are_labels else _TEXT_LIST_START)
    other_indices = (starts_list & ~is_json).arg_true()
    other_cells = cells.gather(other_indices).to_list()
    converted: dict[str, str | None] = {}
    for row_index, cell in zip(other_indices, other_cells, strict=True):
        if cell in converted:
            continue
        try:
            strings = _parse_labels(cell) if are_labels else _parse_texts(cell)
            # Encoding raises ValueError for a lone surrogate.
            encoded = json.dumps(strings, ensure_ascii=False).encode().decode()
        except (ValueError, SyntaxError, RecursionError) as error:
            problem = 'is not a list of strings like ["a", "b"]'
            if re.match(r"\[?\s*\{", cell):
                problem += "; name a field inside it as COLUMN.FIELD"
            raise build_error(row_index, problem) from error
        converted[cell] = None if strings is None else encoded
    if other_cells:
        replacements = pl.Series([converted[cell] for cell in other_cells], dtype=pl.String)
        json_lists = json_lists.scatter(other_indices, replacements)
    return json_lists


def _parse_texts(cell: str) -> list[str] | None:
    """Return the texts of a list, or None for one text that merely starts with a bracket."""
    try:
        elements = json.loads(cell)
    except json.JSONDecodeError:
        if not _PYTHON_STRING_LIST.fullmatch(cell):
            return None
        return [ast.literal_eval(literal) for literal in re.findall(_PYTHON_STRING, cell)]
    if '"' not in cell:
        return None
    if isinstance(elements, dict) and elements.keys() == {"text"}:  # Label Studio's text area
        elements = elements["text"]
    if not isinstance(elements, list) or not set(map(type, elements)) <= {str, int, type(None)}:
        raise ValueError("expected a list of strings")
    return [str(element) for element in elements if element is not None]


def _parse_labels(cell: str) -> list[str] | None:
    """Return the labels of a collection, or None for one name that merely starts with a bracket."""
    try:
        return _flatten_labels(json.loads(cell))
    except json.JSONDecodeError:
        match = COLLECTION.fullmatch(_NUMPY_SCALAR.sub(r"\1", cell))
    content = match[match.lastindex or 0] if match else ""
    if match and _SCALAR_SEQUENCE.fullmatch(content):
        literals = re.findall(_SCALAR, content)
        return _flatten_labels([ast.literal_eval(literal) for literal in literals if literal != "nan"])
    if re.match(r"""[\[{][\s\[{]*["']|\[[-\d.\s]+\.\.\.""", cell):
        raise ValueError("the list is incomplete, or holds objects")
    # Spark and PostgreSQL print strings without quotes. "[unknown]" is one name.
    if (
        match
        and cell[0] in "[{"
        and ("," in content or cell[0] == "{")
        and not re.search(r"[\[\]{}]", content)
    ):
        return [part.strip(' "') for part in content.split(",")]
    return None


def _flatten_labels(value: object) -> list[str]:
    """Return the labels in a decoded cell. True and False are "1" and "0", as in a multi-hot list."""
    if isinstance(value, list):
        return [label for element in value for label in _flatten_labels(element)]
    if isinstance(value, dict):
        keys = list(filter(_LABEL_STUDIO_KEY.fullmatch, value))
        if value and not keys:
            raise ValueError("expected a list of strings")
        # A taxonomy holds paths from the root, and the label is the last name of each.
        return _flatten_labels(
            [[path[-1:] for path in value[key]] if key == "taxonomy" else value[key] for key in keys]
        )
    if value is None or value != value:
        return []
    is_integer = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return [str(int(value) if is_integer else value)]  # type: ignore[call-overload]
