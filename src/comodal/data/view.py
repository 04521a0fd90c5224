"""A view: one encoder's vectors for some items, in memory or on disk, with their ids."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, is_sparse, split_range
from comodal.data.encoder_identity import is_same_encoder
from comodal.data.view_writer import write_view
from comodal.errors import ComodalError
from comodal.outputs import StrPath, to_output
from comodal.storage import JsonObject, SourceFile

if TYPE_CHECKING:
    import polars as pl
    from numpy.typing import ArrayLike, DTypeLike

MAX_WIDTH = 1 << 21

# An array, a CSR array, or an object with `shape` and `dtype` that returns one for a slice or index array.
type RowSource = Any
type RowKey = slice | ArrayLike


@dataclass(frozen=True)
class ViewOrigin:
    """How a view was read: its file's format, and which columns or arrays gave what."""

    format_name: str = "array"
    id_column: str | None = None
    vector_columns: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()


class CovariateEffects(NamedTuple):
    """What to subtract from a view's scaled rows: `design` (rows, terms) @ `coefficients` (terms, width)."""

    design: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """Vectors, one a row, with their ids and metadata: `View(vectors, ids)`, or the result of `read_view`.

    A view is a collection of rows. `len(view)` counts them, `"dog" in view` tests for an id, and
    `np.asarray(view)` loads them. `view[key]` selects some as a new view in memory: `key` is a row index, a
    slice, an index array, a boolean mask, an id or a list of ids.

    Attributes:
        vectors: shape (rows, width). A tensor or a nested list is converted to an array. Vectors that
            stay on disk take a slice or an array of row indices.
        ids: one string a row, which may repeat. Without ids, a row's id is its index.
        name: what error messages call the view: its file, or its name.
        columns: the column names, if there are any.
        encoder: the identity of the encoder that made the vectors, if it is known.

    Internal attributes:
        hash_sources: returns the hashes of the files that were read.
        shard_starts: for a view made of shards, each one's name and first row.
        role: set on vectors that a space has already transformed; see `Space.transform`.
        ids_from_index: the ids, or without any the row indices, are a frame's index.
        rows_after_empty: in a table of numbers without ids, the rows that follow an empty row.
        original_rows: if some shards repeat others, the first row of which each row is a copy, or itself.
        skip_mask: True for rows to treat as missing.
        paths: every file that was read, those of the ids included.
        candidate_ids: in a table without ids, a hash of each cell of the columns that might name its rows.
        integer_column: the one of `candidate_ids` that holds integers, which might also be a feature.
        origin: the format and the columns that were read.
        category_columns: the table's columns that became indicator columns, named COLUMN=CATEGORY.
        covariates: each row's covariates, as Float64 or String columns with null for a missing value.
        covariate_effects: set by the fit or the space that regresses `covariates` out.
    """

    vectors: RowSource
    ids: pl.Series | None = None
    name: str = "the vectors"
    columns: tuple[str, ...] | None = None
    encoder: JsonObject | None = None
    hash_sources: Callable[[], tuple[SourceFile, ...]] = tuple
    shard_starts: tuple[tuple[str, int], ...] = ()
    role: JsonObject | None = None
    ids_from_index: bool = False
    rows_after_empty: tuple[int, ...] = ()
    original_rows: np.ndarray | None = None
    skip_mask: np.ndarray | None = None
    paths: tuple[Path, ...] = ()
    candidate_ids: Mapping[str, np.ndarray] = field(default_factory=dict)
    integer_column: str | None = None
    origin: ViewOrigin = ViewOrigin()
    category_columns: tuple[str, ...] = ()
    covariates: pl.DataFrame | None = None
    covariate_effects: CovariateEffects | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.vectors, "dtype") or hasattr(self.vectors, "detach") or is_sparse(self.vectors):
            object.__setattr__(self, "vectors", to_matrix(self.vectors, self.name))
        if isinstance(self.vectors, np.ndarray) and self.vectors.ndim > 2:
            object.__setattr__(self, "vectors", self.vectors.reshape(squeeze_shape(self.vectors.shape)))
        shape = self.vectors.shape
        if len(shape) != 2:
            raise ComodalError(f"{self.name} has shape {shape}; give a 2-D array with one vector a row")
        if self.vectors.dtype.kind not in "fiub":
            raise ComodalError(f"{self.name} holds {self.vectors.dtype} values; vectors must be real numbers")
        if not 1 <= shape[1] <= MAX_WIDTH:
            raise ComodalError(f"{self.name} has {shape[1]:,} columns; a view has 1 to {MAX_WIDTH:,}")
        if self.ids is not None:
            from comodal.data.ids import to_ids  # imports polars, which a view without ids does not need

            object.__setattr__(self, "ids", to_ids(self.ids, self.name))
            if len(self.ids) != shape[0]:
                raise ComodalError(f"{self.name} has {shape[0]:,} rows but {len(self.ids):,} ids")

    def __len__(self) -> int:
        return int(self.vectors.shape[0])

    def __repr__(self) -> str:
        id_status = "no ids" if self.ids is None else "with ids"
        return f"View({self.name}: {len(self):,} x {self.width:,}, {id_status})"

    def __contains__(self, item_id: object) -> bool:
        return isinstance(item_id, str) and item_id in self.get_ids()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        vectors = self.vectors.toarray() if is_sparse(self.vectors) else self.vectors
        return np.array(vectors, dtype, copy=copy)

    def __getitem__(self, key: RowKey) -> View:
        rows = self._resolve_key(key)
        return View(
            self.vectors[rows],
            None if self.ids is None else self.ids[rows],
            self.name,
            self.columns,
            self.encoder,
            role=self.role,
            ids_from_index=self.ids_from_index,
            skip_mask=None if self.skip_mask is None else self.skip_mask[rows],
            paths=self.paths,
            candidate_ids={column: hashes[rows] for column, hashes in self.candidate_ids.items()},
            integer_column=self.integer_column,
            category_columns=self.category_columns,
            covariates=None if self.covariates is None else self.covariates[rows],
        )

    def _resolve_key(self, key: RowKey) -> slice | np.ndarray:
        """Convert any key of `view[key]` to a slice or a 1-D array of row indices."""
        if isinstance(key, tuple):
            if key[1:] != (...,):  # scikit-learn's splitters index with `[rows, ...]`
                raise IndexError("a view is indexed by rows only; index np.asarray(view) to select columns")
            key = key[0]
        if isinstance(key, slice):
            return key
        keys = np.atleast_1d(np.asarray(key))
        if not keys.size:
            return slice(0, 0)
        if keys.dtype.kind in "UOT":
            return self.find_rows(keys.tolist())
        return np.arange(len(self))[keys]

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the width."""
        return len(self), self.width

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self.vectors.shape[1])

    @property
    def effective_encoder(self) -> JsonObject | None:
        """The encoder's identity. For vectors that a space has transformed, that space is the encoder."""
        if self.role is None:
            return self.encoder
        view = self.role.get("view")
        return {"model": f"another space's view {view!r}", "fingerprint": f"{self.role.get('space')}/{view}"}

    def get_ids(self) -> pl.Series:
        """Return the ids, or without any the row indices as strings."""
        import polars as pl

        return pl.int_range(len(self), eager=True).cast(pl.String) if self.ids is None else self.ids

    def find_rows(self, ids: Sequence[str]) -> np.ndarray:
        """Return the indices of all rows of each of `ids`, in that order. An unknown id raises KeyError."""
        from comodal.data.ids import to_ids

        requested = to_ids(ids, "the key").to_frame()
        indexed_ids = self.get_ids().to_frame("id").with_row_index("row")
        matches = requested.join(indexed_ids, "id", "left", maintain_order="left_right")
        unknown_ids = matches["id"].filter(matches["row"].is_null())
        if len(unknown_ids):
            raise KeyError(f"{self.name} has no id {unknown_ids[0]!r}")
        return matches["row"].to_numpy().astype(np.int64)

    def describe_row(self, row: int) -> str:
        """Return the file, row index and id of `row`, for an error message."""
        shards = [shard for shard in self.shard_starts if shard[1] <= row]
        name, first_row = shards[-1] if shards else (self.name, 0)
        id_suffix = "" if self.ids is None else f" (id {self.ids[int(row)]!r})"
        return f"{name}, row {row - first_row}{id_suffix}"

    def describe_column(self, index: int) -> str:
        """Return the name of a column, or else its number from 1, for an error message."""
        return f"column {self.columns[index] if self.columns else int(index) + 1!r}"

    def read_rows(self, rows: slice | np.ndarray) -> tuple[RowSource, np.ndarray]:
        """Return validated vectors, shape (rows, width), and a mask of the rows that are present.

        A row that is all NaN is missing, and is returned as zeros. Any other NaN or infinity is an error.
        """
        block = self.vectors[rows]
        is_present = np.ones(block.shape[0], bool) if self.skip_mask is None else ~self.skip_mask[rows]
        if block.dtype == np.float16:
            block = block.astype(np.float32)
        if block.dtype.kind != "f" or np.isfinite(block.data if is_sparse(block) else block).all():
            return block, is_present
        if is_sparse(block):
            invalid_rows = block.tocoo().row[~np.isfinite(block.data)]
        else:
            is_present &= ~np.isnan(block).all(axis=1)
            invalid_rows = np.flatnonzero(is_present & ~np.isfinite(block).all(axis=1))
        if len(invalid_rows):
            row = np.arange(len(self))[rows][invalid_rows[0]]
            location, hint = "", "correct the row"
            if not is_sparse(block):
                column = np.isfinite(block[invalid_rows[0]]).argmin()
                location = f", in {self.describe_column(column)}"
                if np.isnan(block[invalid_rows[0], column]):
                    hint = "fill missing cells with --impute (impute=True)"
            raise ComodalError(
                f"{self.describe_row(row)} has NaN or infinity among its values{location}; "
                f"{hint}, or make the row all NaN to mark the item as missing"
            )
        return np.where(is_present[:, None], block, 0), is_present

    def compute_offsets(self, rows: slice | np.ndarray) -> np.ndarray | None:
        """Return the effects (rows, width) of the covariates on the scaled `rows`, or None without any."""
        effects = self.covariate_effects
        return None if effects is None else effects.design[rows].astype(np.float32) @ effects.coefficients

    def split_rows(self, size: int | None = None) -> Iterator[slice]:
        """Yield slices of `size` rows that cover the view. By default each is about 16 MB of float32."""
        return split_range(len(self), size or max(1, BLOCK_VALUES // self.width))

    def concatenate(self, *others: View) -> View:
        """Return the rows of this view and then of `others`, in memory.

        Their width, column names, encoder and role must agree, and either all or none have ids.
        """
        return concatenate_views([self, *others], View.name)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the vectors as float32, with the ids, encoder and role, to .parquet, .npz, .npy or .csv.

        An existing file is replaced only with `force`.
        """
        to_output(path, force=force).check_unused("force=True to replace it")
        row_slices = self.split_rows() if len(self) else [slice(0, 0)]
        blocks = (self.vectors[rows] for rows in row_slices)
        dense_blocks = (block.toarray() if is_sparse(block) else block for block in blocks)
        write_view(path, dense_blocks, ids=self.ids, encoder=self.encoder, role=self.role)


def concatenate_views(
    views: Sequence[View], name: str, stack: Callable[[list[RowSource]], RowSource] = np.concatenate
) -> View:
    """Return the rows of all `views` as one view called `name`. `stack` joins dense vectors.

    The views must agree in width, column names, encoder and role, and either all or none have ids.
    """
    for view in views[1:]:
        _check_compatible(view, views[0])
    matrices = [view.vectors for view in views]
    if any(map(is_sparse, matrices)):
        from scipy import sparse

        vectors = sparse.vstack([sparse.csr_array(matrix[:]) for matrix in matrices])
    else:
        vectors = stack(matrices)
    starts = accumulate(map(len, views), initial=0)
    return View(
        vectors,
        _concatenate_ids(views),
        name,
        views[0].columns,
        views[0].encoder,
        shard_starts=tuple((view.name, start) for view, start in zip(views, starts, strict=False)),
        role=views[0].role,
        ids_from_index=views[0].ids_from_index,
        rows_after_empty=views[0].rows_after_empty,
        paths=tuple(path for view in views for path in view.paths),
        candidate_ids={
            column: np.concatenate([view.candidate_ids[column] for view in views])
            for column in views[0].candidate_ids
            if all(column in view.candidate_ids for view in views)
        },
        integer_column=views[0].integer_column,
        origin=views[0].origin,
        category_columns=views[0].category_columns,
        covariates=_concatenate_covariates(views),
    )


def _concatenate_covariates(views: Sequence[View]) -> pl.DataFrame | None:
    tables = [view.covariates for view in views if view.covariates is not None]
    if len(tables) < len(views):
        return None
    import polars as pl

    return pl.concat(tables, how="diagonal_relaxed")


def _check_compatible(view: View, first: View) -> None:
    if view.width != first.width:
        raise ComodalError(f"{view.name} has {view.width} columns, but {first.name} has {first.width}")
    differs = {
        "columns": view.columns != first.columns,
        "encoder": not is_same_encoder(view.encoder, first.encoder),
        "role": view.role != first.role,
    }
    for attribute in filter(differs.get, differs):
        raise ComodalError(f"{view.name} and {first.name} differ in their {attribute}; use them separately")


def _concatenate_ids(views: Sequence[View]) -> pl.Series | None:
    with_ids = [view for view in views if view.ids is not None]
    if not with_ids:
        return None
    import polars as pl

    # Among slices of one pandas frame, the first has the default index, so no ids. The others continue it.
    continues_index = all(view.get_ids().str.contains(r"^[0-9]+$").all() for view in with_ids)
    for view in views[1:] if continues_index else views:
        if view.ids is None:
            raise ComodalError(f"no ids in {view.name}, unlike the other parts; give ids to all or none")
    return pl.concat(view.get_ids() for view in views)


def squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (n, d) for a shape such as (n, 1, d) or (n, d, 1, 1), and any other shape unchanged."""
    long_axes = [size for size in shape[1:] if size != 1] or [1]
    return (shape[0], *long_axes) if len(shape) > 2 and len(long_axes) == 1 else shape


def to_matrix(data: object, name: str) -> RowSource:
    """Convert a sparse matrix to CSR, and a tensor or a nested sequence to an array. `name` is for errors."""
    if is_sparse(data):
        from scipy.sparse import csr_array

        return csr_array(data)  # for the older csr_matrix, `*` would be a matrix product
    if hasattr(data, "detach"):
        tensor = data.detach().cpu()
        is_narrow_float = tensor.is_floating_point() and tensor.itemsize < 4  # NumPy lacks bfloat16
        return (tensor.float() if is_narrow_float else tensor).numpy()
    try:
        array = np.asarray(data)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise ComodalError(f"{name} has rows of different lengths; give vectors of one width") from error
