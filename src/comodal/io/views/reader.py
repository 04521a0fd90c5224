"""Converting a file, a glob of shards or an object in memory to a view.

The table modules are imported where they are used: polars is slow to import, and arrays do not need it.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.data.imputation import impute_view
from comodal.data.view import View, concatenate_views, to_matrix
from comodal.errors import ComodalError
from comodal.io.files import HEAD_BYTES, expand_glob, hash_file, read_byte_chunks
from comodal.io.measurements.single_cell import convert_annotated_data, is_annotated_data
from comodal.io.views.disk_arrays import DiskArray, StackedArray, fits_in_memory
from comodal.io.views.formats import ViewRequest, read_view_file
from comodal.outputs import StrPath
from comodal.progress import log
from comodal.storage import SourceFile

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame, IntoSeries
    from numpy.typing import ArrayLike

    from comodal.compute.arrays import Matrix

type ViewLike = View | StrPath | IntoFrame | IntoSeries | ArrayLike | Matrix | Mapping[str, ArrayLike]

_MIN_SINGLE_ITEM_ROWS = 10


def read_view(path: ViewLike, *, name: str = View.name, **read_options: Any) -> View:
    """Read one encoder's vectors. Files over 64 MB stay on disk, and are read as they are used.

    Args:
        path: a .npy, .npz, safetensors, Parquet, Arrow, CSV, JSON Lines, Excel, Matrix Market, word2vec,
            GloVe, .h5ad or .h5mu file, or a glob of such shards in natural order; or a frame, series, array,
            tensor, sparse matrix, AnnData, MuData, dict of vectors by id, or View.
        name: what error messages call vectors that have no file name.
        read_options: the fields of `ViewReadOptions`, such as `id_column`, `vector_column` and `ids`.
    """
    options = ViewRequest(**read_options)
    view = _read_with_ids(path, name, options)
    if view.role is not None:  # a space has applied the other options already
        return view
    if options.exclude_column is not None:
        from comodal.io.views.layout import exclude_columns

        view = exclude_columns(view, options.exclude_column)
    if options.covariates is not None:
        from comodal.io.measurements.covariates import attach_covariates

        view = attach_covariates(view, options.covariates, options.covariate_column, options.id_column)
    return impute_view(view) if options.impute else view


def _read_with_ids(path: ViewLike, name: str, options: ViewRequest) -> View:
    ids = options.ids
    request = options if ids is None else replace(options, id_column=None)
    if is_path(path):
        view = _read_shards(path, request)
    else:
        view = _apply_layout(_convert_object(path, name, request), request)
    if ids is None:
        if options.id_column is None and not isinstance(path, View):
            _check_several_items(view)
        return view
    view = replace(view, ids_from_index=False, candidate_ids={}, origin=replace(view.origin, id_column=None))
    if not (is_path(ids) or _is_frame(ids)):
        return replace(view, ids=ids)  # type: ignore[arg-type]  # View converts them
    from comodal.io.views.id_files import attach_id_files, read_id_column

    if is_path(ids):
        return attach_id_files(view, ids, options.id_column)
    return replace(view, ids=read_id_column(ids, "the frame of ids", options.id_column, len(view)))


def _apply_layout(view: View, request: ViewRequest) -> View:
    if request.layout != "transposed" or view.role or view.encoder:  # comodal writes one item a row
        return view
    from comodal.io.views.reshaping import transpose_view

    return transpose_view(view)


def _check_several_items(view: View) -> None:
    """Raise ComodalError if a column that the user did not name makes many rows a single item."""
    if view.ids is None or view.origin.id_column is None or view.role or view.encoder:
        return
    if len(view) >= _MIN_SINGLE_ITEM_ROWS and (view.ids == view.ids[0]).all():
        raise ComodalError(
            f"{view.name}: all {len(view):,} rows have {view.ids[0]!r} in the column "
            f"{view.origin.id_column!r}, so they would be one item; "
            "remove it, or name the ids with --id-column"
        )


def convert_to_view(data: ViewLike, name: str, **read_options: Any) -> View:
    """Call `read_view` for the view called `name`."""
    read_options["modality"] = read_options.get("modality") or name
    return read_view(data, name=f"view {name!r}", **read_options)


def is_path(data: object) -> TypeIs[StrPath]:
    return isinstance(data, str | os.PathLike)


def _is_frame(data: object) -> TypeIs[IntoFrame]:
    if not hasattr(type(data), "columns"):
        return False
    from comodal.io.tables.frames import is_frame

    return is_frame(data)


def _convert_object(data: Any, name: str, request: ViewRequest) -> View:
    if isinstance(data, View):
        return replace(data, name=name) if data.name == View.name else data
    if is_annotated_data(data):
        return convert_annotated_data(data, name, request)
    if isinstance(data, Mapping) and not is_sparse(data):  # SciPy's DOK arrays are dicts
        return View(list(data.values()), list(data), name)  # type: ignore[arg-type]
    if hasattr(type(data), "to_frame"):  # a pandas or polars series
        data = data.to_frame()
    elif hasattr(data, "to_pylist") and not _is_frame(data):  # an Arrow array
        import polars as pl

        data = pl.Series("vector", data).to_frame()
    if not _is_frame(data):
        return View(to_matrix(data, name), name=name)
    from comodal.io.tables.frames import FrameTable
    from comodal.io.views.table import convert_table

    return convert_table(FrameTable(data, name), name, request)


def _read_shards(pattern: StrPath, request: ViewRequest) -> View:
    """Read a file, or a glob's files as one view. Shards with ids lose the rows that repeat earlier ones."""
    paths = expand_glob(pattern)
    all_paths = tuple(path.absolute() for path in paths)
    shards = [_apply_layout(read_view_file(path, request), request) for path in paths]
    originals = _find_original_files(paths)
    # Without ids a copy still occupies row indices, and only pairing can tell whether it is intended.
    if request.ids is None and all(shard.ids is not None for shard in shards):
        for index, original in enumerate(originals):
            if original != index:
                log.warning(f"skipped {paths[index]}, a copy of {paths[original]}")
        distinct = sorted(set(originals))
        paths = [paths[index] for index in distinct]
        shards = [shards[index] for index in distinct]
        originals = list(range(len(shards)))

    view = shards[0] if len(shards) == 1 else concatenate_views(shards, str(pattern), StackedArray)
    if len(set(originals)) < len(shards):
        starts = np.cumsum([0, *map(len, shards)])
        original_rows = [np.arange(starts[original], starts[original + 1]) for original in originals]
        view = replace(view, original_rows=np.concatenate(original_rows))
    if request.ids is None and view.ids is not None and view.shard_starts:
        from comodal.io.views.shards import drop_repeated_rows

        view = drop_repeated_rows(view, view.shard_starts)
    vectors = view.vectors
    if isinstance(vectors, DiskArray) and fits_in_memory(len(view) * view.width * vectors.dtype.itemsize):
        vectors = vectors[:]
    hash_sources = partial(_hash_files, [path.absolute() for path in paths])
    return replace(view, vectors=vectors, hash_sources=hash_sources, paths=all_paths)


def _find_original_files(paths: Sequence[Path]) -> list[int]:
    """Return, for each file, the index of the first with the same content."""
    head_hashes = [hash(next(read_byte_chunks(path, HEAD_BYTES), b"")) for path in paths]
    head_counts = Counter(head_hashes)
    first_indices: dict[int | str, int] = {}
    originals = []
    for index, (path, head_hash) in enumerate(zip(paths, head_hashes, strict=True)):
        # Only files that start with the same bytes are hashed in full.
        content_key = hash_file(path).digest if head_counts[head_hash] > 1 else head_hash
        originals.append(first_indices.setdefault(content_key, index))
    return originals


def _hash_files(paths: Sequence[Path]) -> tuple[SourceFile, ...]:
    return tuple(map(hash_file, paths))
