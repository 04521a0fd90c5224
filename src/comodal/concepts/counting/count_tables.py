"""The count tables of a graph: their axes, their sum and their serialization.

`CountTables` maps each of AXIS_NAMES to its sorted vocabulary, and each key of TABLE_AXES to its counts.
Sparse tables are canonical (sorted indices, no duplicate, no stored zero), so equal counts are equal arrays.
They hold int32 counts until those could overflow, which saves a third of the memory.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse

from comodal.lazy_mapping import LazyMapping
from comodal.storage import ModelFile, pack_strings, unpack_strings

# An int, a list of strings, an array or a CSR matrix, depending on the table's name.
type CountTable = Any
type CountTables = Mapping[str, CountTable]

AXIS_NAMES = ("labels", "words", "bigrams")
TABLE_AXES: dict[str, tuple[str, ...]] = {
    "scenes": (),
    "texts": (),
    "label_windows": ("labels",),
    "label_texts": ("labels",),
    "label_scenes": ("labels",),
    "word_windows": ("words",),
    "word_occurrences": ("words",),
    "word_texts": ("words",),
    "bigram_texts": ("bigrams",),
    "label_label": ("labels", "labels"),
    "text_label_label": ("labels", "labels"),
    "scene_label_label": ("labels", "labels"),
    "word_word": ("words", "words"),
    "label_word": ("labels", "words"),
    "text_label_word": ("labels", "words"),
    "label_bigram": ("labels", "bigrams"),
}
TABLE_NAMES = (*AXIS_NAMES, *TABLE_AXES)
# These are stored as upper triangles, which halves their memory and the cost of adding them.
SYMMETRIC_TABLES = frozenset({"label_label", "text_label_label", "scene_label_label", "word_word"})


@cache
def get_empty_tables() -> CountTables:
    empty_by_axis_count = (0, np.zeros(0, np.int64), csr_array((0, 0), dtype=np.int32))
    vocabularies = {"labels": [], "words": [], "bigrams": np.zeros((0, 2), np.int32)}
    return vocabularies | {name: empty_by_axis_count[len(axes)] for name, axes in TABLE_AXES.items()}


def mirror_triangle(upper: csr_array) -> csr_array:
    """Return the symmetric matrix whose upper triangle is `upper`."""
    lower = upper.T.tocsr()
    diagonal_rows = np.flatnonzero(upper.diagonal())
    lower.data[lower.indptr[diagonal_rows + 1] - 1] = 0
    return upper + lower


def wrap_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a matrix that holds `values` (nnz,) and shares the index arrays of `matrix`."""
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def to_int64(matrix: csr_array) -> csr_array:
    """Convert int32 counts to int64. A matrix of any other dtype is returned unchanged."""
    return wrap_values(matrix, matrix.data.astype(np.int64)) if matrix.dtype == np.int32 else matrix


def mask_first_occurrences(sorted_values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that differ from their predecessor."""
    is_first = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_first[1:])
    return is_first


def count_stored_entries(tables: CountTables) -> int:
    """Return the total nnz of the sparse tables, which determines their memory and the cost of a sum."""
    return sum(tables[name].nnz for name, axes in TABLE_AXES.items() if len(axes) == 2)


def are_tables_equal(left: CountTable, right: CountTable) -> bool:
    if isinstance(left, list):
        return left == right
    if issparse(left):
        return left.shape == right.shape and (left != right).nnz == 0
    return np.array_equal(left, right)


def add_tables(left: CountTables, right: CountTables) -> CountTables:
    """Return the sum over the union of the vocabularies. Their order is preserved, so no table is sorted."""
    if not (left["scenes"] and right["scenes"]):
        return left if left["scenes"] else right
    total: dict[str, CountTable] = {}
    left_indices, right_indices = {}, {}
    for axis in ("labels", "words"):
        total[axis], left_indices[axis], right_indices[axis] = _merge_vocabularies(left[axis], right[axis])
    total["bigrams"], left_indices["bigrams"], right_indices["bigrams"] = _merge_bigrams(
        left_indices["words"][left["bigrams"]], right_indices["words"][right["bigrams"]]
    )
    for name, axes in TABLE_AXES.items():
        shape = tuple(len(total[axis]) for axis in axes)
        left_table = _reindex_table(left[name], [left_indices[axis] for axis in axes], shape)
        right_table = _reindex_table(right[name], [right_indices[axis] for axis in axes], shape)
        if len(axes) == 2 and _may_overflow_int32(total):
            left_table = to_int64(left_table)
        total[name] = left_table + right_table
    return total


def subtract_tables(total: CountTables, part: CountTables) -> CountTables:
    """Return `total` without `part`, whose scenes it must include. The vocabularies do not shrink."""
    return add_tables(total, {**part, **{name: -part[name] for name in TABLE_AXES}})


def _may_overflow_int32(tables: CountTables) -> bool:
    # A pair's count is at most the number of windows that contain its label or word.
    return max(tables["label_windows"].max(initial=0), tables["word_windows"].max(initial=0)) >= 2**31


def _merge_vocabularies(left: list[str], right: list[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the sorted union, and the index in it of each name of `left` and of `right`."""
    names = left + right
    indices = pl.Series(names, dtype=pl.String).rank("dense").to_numpy().astype(np.int32) - 1
    union = np.empty(indices.max(initial=-1) + 1, object)
    union[indices] = names
    return union.tolist(), indices[: len(left)], indices[len(left) :]


def _merge_bigrams(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do as `_merge_vocabularies` for two sorted arrays of word indices, each of shape (bigrams, 2)."""
    bigrams = np.concatenate([left, right])
    keys = bigrams[:, 0].astype(np.int64) << 32 | bigrams[:, 1]
    order = keys.argsort(kind="stable")  # timsort merges the two sorted halves in one pass
    is_first = mask_first_occurrences(keys[order])
    indices = np.empty(len(keys), np.int32)
    indices[order] = is_first.cumsum() - 1
    return bigrams.take(order[is_first], axis=0), indices[: len(left)], indices[len(left) :]


def _reindex_table(table: CountTable, indices: list[np.ndarray], shape: tuple[int, ...]) -> CountTable:
    """Return a table of `shape` with the entries of `table` at the ascending `indices` of each axis."""
    if np.shape(table) == shape:
        return table
    if len(shape) == 1:
        vector = np.zeros(shape, np.int64)
        vector[indices[0]] = table
        return vector
    row_lengths = np.zeros(shape[0] + 1, table.indptr.dtype)
    row_lengths[indices[0] + 1] = np.diff(table.indptr)
    columns = table.indices if table.shape[1] == shape[1] else indices[1].take(table.indices)
    return csr_array((table.data, columns, row_lengths.cumsum(dtype=row_lengths.dtype)), shape)


def pack_tables(tables: CountTables) -> dict[str, np.ndarray]:
    """Return the arrays of a model file, each in the narrowest dtype that holds it."""
    arrays = {"bigrams": _downcast(tables["bigrams"])}
    arrays |= {name: pack_strings(tables[name]) for name in ("labels", "words")}
    for name, axes in TABLE_AXES.items():
        if len(axes) < 2:
            arrays[name] = _downcast(np.atleast_1d(tables[name]))
        else:
            arrays |= _pack_matrix(name, tables[name])
    return arrays


def _pack_matrix(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    # Nearly all counts fit in a byte. A zero in "small" stands for the next value of "large".
    return {
        f"{name}.shape": np.array(matrix.shape, np.int64),
        f"{name}.starts": _downcast(matrix.indptr),
        f"{name}.columns": _downcast(matrix.indices),
        f"{name}.small": matrix.data.astype(np.uint8) * (matrix.data < 256),
        f"{name}.large": _downcast(matrix.data[matrix.data >= 256]),
    }


def _downcast(array: np.ndarray) -> np.ndarray:
    maximum = array.max(initial=0)
    dtypes = (np.uint8, np.uint16, np.int32, np.int64)
    return array.astype(next(dtype for dtype in dtypes if maximum <= np.iinfo(dtype).max), copy=False)


def unpack_tables(file: ModelFile) -> CountTables:
    """Return the tables in a model file. Each is read at its first use."""
    return LazyMapping(TABLE_NAMES, partial(_unpack_table, file))


def _unpack_table(file: ModelFile, name: str) -> CountTable:
    if name == "bigrams":
        return file[name].astype(np.int32, copy=False)
    if name in AXIS_NAMES:
        return unpack_strings(file[name])
    if len(TABLE_AXES[name]) < 2:
        return file[name].astype(np.int64) if TABLE_AXES[name] else file[name].item()
    small_values = file[f"{name}.small"]
    values = small_values.astype(np.int64)
    values[small_values == 0] = file[f"{name}.large"]
    index_dtype = np.int32 if len(values) < 2**31 else np.int64
    columns = file[f"{name}.columns"].astype(index_dtype, copy=False)
    indptr = file[f"{name}.starts"].astype(index_dtype, copy=False)
    return csr_array((values, columns, indptr), tuple(file[f"{name}.shape"].tolist()))
