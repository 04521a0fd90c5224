"""A whole vector in one cell: as a list, an Arrow tensor, printed text, base64 or raw bytes."""

import json
import math
from collections.abc import Callable

import numpy as np
import polars as pl

from comodal.errors import ComodalError
from comodal.io.tables.cells import MISSING_MARKERS

# Returns the error for the cell at a row index, from the rest of a sentence that starts with its value.
type CellErrorBuilder = Callable[[int, str], ComodalError]

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_CALL_START = r"^[A-Za-z_.]*\(\s*"
_BRACKETED_VECTOR = rf"(?:^|{_CALL_START})(?:\[\s*)+(?:[+\-.0-9]|null|[Nn]a[Nn]|np\.|tensor\()"
# Without square brackets, a few numbers could be a date, an amount or a coordinate.
_LOOSE_VECTOR = rf"(?:^\{{?|{_CALL_START})\s*(?:{_NUMBER}[,;|\s]+){{MIN_COUNT,}}{_NUMBER}"
_MIN_UNNAMED_WIDTH = 4
_BASE64 = r"^(?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
# Bytes of another type, read as floats, have exponents all over the range.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-12, 1e6
_MAX_FLOAT16_MAGNITUDE = 256
_MIN_EVIDENCE_VALUES = 32


def is_printed_vector(cells: pl.Series, *, is_named: bool) -> bool:
    """Return whether most strings of `cells` are vectors. `is_named`: the column's name says they are."""
    loose_pattern = _LOOSE_VECTOR.replace("MIN_COUNT", str(1 if is_named else _MIN_UNNAMED_WIDTH - 1))
    is_loose = cells.str.contains(loose_pattern) & (cells.str.contains(r"\.[0-9]") | is_named)
    return 2 * (cells.str.contains(_BRACKETED_VECTOR) | is_loose).sum() > len(cells)


def detect_byte_dtype(cells: pl.Series) -> np.dtype | None:
    """Return float32 or float64 if `cells`, bytes or base64 without nulls, are vectors of that type."""
    if cells.dtype == pl.String:
        base64_cells = cells.filter(cells.str.contains(_BASE64))
        if 2 * len(base64_cells) <= len(cells):
            return None
        cells = base64_cells.str.decode("base64", strict=False).drop_nulls()
    if cells.is_empty():
        return None
    sizes = cells.bin.size()
    size = int(sizes.mode().max())  # type: ignore[arg-type]
    content = b"".join(cells.filter(sizes == size))
    if size % 4 or size < 4 * _MIN_UNNAMED_WIDTH or _resembles_16_bit_floats(content):
        return None
    for dtype in map(np.dtype, ("<f4", "<f8")):
        if size % dtype.itemsize == 0:
            magnitudes = np.abs(np.frombuffer(content, dtype))
            magnitudes = magnitudes[magnitudes != 0]
            if (magnitudes < _MAX_MAGNITUDE).all() and (magnitudes > _MIN_MAGNITUDE).sum() > 0.9 * len(
                magnitudes
            ):
                return dtype
    return None


def _resembles_16_bit_floats(content: bytes) -> bool:
    """Return whether the low halves of the 32-bit words are small numbers, and not random mantissa bits."""
    low_halves = np.frombuffer(content, "<f2")[::2]
    low_halves = low_halves[low_halves != 0]
    return len(low_halves) >= _MIN_EVIDENCE_VALUES and bool(
        (np.abs(low_halves) < _MAX_FLOAT16_MAGNITUDE).all()
    )


def parse_vector_cells(
    cells: pl.Series, byte_dtype: np.dtype | None, build_error: CellErrorBuilder
) -> pl.Series:
    """Convert `cells` to flat lists of numbers. `byte_dtype` is the result of `detect_byte_dtype`."""
    if cells.dtype == pl.String:
        cells = cells.replace(MISSING_MARKERS, None)
    if byte_dtype is not None:
        return _decode_bytes(cells, byte_dtype, build_error)
    return _parse_text(cells, build_error) if cells.dtype == pl.String else _flatten(cells, build_error)


def _refuse_any(is_invalid: pl.Series, problem: str, build_error: CellErrorBuilder) -> None:
    if is_invalid.any():
        raise build_error(is_invalid.arg_true()[0], problem)


def _flatten(cells: pl.Series, build_error: CellErrorBuilder) -> pl.Series:
    """Remove a tensor's type, and the outer axes of length 1 that a batch of one leaves."""
    problem = "holds several vectors; give one a row, such as their mean"
    if isinstance(cells.dtype, pl.BaseExtension):
        shape = json.loads(cells.dtype.ext_metadata() or "{}").get("shape", [1])
        if math.prod(shape) != max(shape):
            raise build_error(0, problem)
        cells = cells.ext.storage()
    while isinstance(cells.dtype, pl.List | pl.Array) and cells.dtype.inner.is_nested():
        cells = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        _refuse_any(cells.list.len() > 1, problem, build_error)
        cells = cells.list.first()
    return cells


def _decode_bytes(cells: pl.Series, dtype: np.dtype, build_error: CellErrorBuilder) -> pl.Series:
    contents = cells.str.decode("base64", strict=False) if cells.dtype == pl.String else cells
    is_invalid = (contents.bin.size() % dtype.itemsize != 0).fill_null(True) & cells.is_not_null()
    _refuse_any(is_invalid, f"is not a complete vector of {dtype.name} bytes; export it again", build_error)
    arrays = [np.frombuffer(content or b"", dtype) for content in contents]
    return pl.Series(cells.name, arrays)


def _parse_text(cells: pl.Series, build_error: CellErrorBuilder) -> pl.Series:
    """Parse JSON, pgvector's and PostgreSQL's arrays, and what Python, NumPy, torch and R print."""
    has_brackets = cells.str.starts_with("[") & cells.str.ends_with("]")
    if has_brackets.all():  # the common form needs none of the slower steps below
        vectors, is_invalid = _split_numbers(cells.str.strip_prefix("[").str.strip_suffix("]"))
        if not is_invalid.any():
            return vectors
    problem = 'was shortened with "..." when printed, so values are lost; save it again with .tolist()'
    _refuse_any(cells.str.contains(r"\.\.\.|…"), problem, build_error)
    problem = "holds several vectors; give one a row, such as their mean"
    _refuse_any(cells.str.contains(r"\][\s,]*\["), problem, build_error)
    contents = (
        cells.str.replace_all(r"(?:np\.\w+|tensor)\(([^()\[\]]*)\)", "${1}")
        .str.replace(r"(?s)^[A-Za-z_.]*\(\s*(\[.*\])[^\[\]]*\)$", "${1}")
        .str.replace(r"(?s)^(?:\[\s*)+(.*?)(?:\s*\])+$|^c?\((.*)\)$|^\{(.*)\}$", "${1}${2}${3}")
    )
    # In "0,5; 1,5" the commas are not separators.
    has_decimal_commas = contents.str.contains("[0-9],[0-9]") & contents.str.contains(r"[0-9][;|\s]+[-0-9]")
    vectors, is_invalid = _split_numbers(contents.str.replace_all("[;|]", " "))
    problem = "is not a complete list of numbers; write it like [0.5, 2]"
    _refuse_any(is_invalid | has_decimal_commas, problem, build_error)
    return vectors


def _split_numbers(contents: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the lists of numbers in `contents`, and a mask of the cells that hold anything else."""
    elements = contents.str.replace_all("null", "nan", literal=True).str.extract_all(r"[^,\s]+")
    vectors = elements.cast(pl.List(pl.Float64), strict=False)
    return vectors, vectors.list.drop_nulls().list.len() < elements.list.len()
