"""One view's data, validated against a space and read a block at a time as vectors in that space."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, DeviceArray, is_sparse, split_range
from comodal.compute.devices import CPU, Device
from comodal.compute.linalg import normalize_rows
from comodal.compute.threads import map_in_threads
from comodal.data.encoder_identity import format_encode_options, is_same_encoder
from comodal.data.imputation import impute_view
from comodal.data.layer_features import conform_layers
from comodal.data.named_columns import conform_columns
from comodal.data.positional_pairing import skip_duplicate_shards
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.inputs import ViewLike
from comodal.progress import log
from comodal.spaces.covariates import apply_covariates
from comodal.spaces.fitted_space import FittedSpace, compute_hub_penalties, find_reference_centroids
from comodal.spaces.input_check import check_distribution
from comodal.spaces.projection import Projection
from comodal.spaces.roles import GALLERY, QUERY_FORMAT, VectorFormat, detect_format, get_output_width

if TYPE_CHECKING:
    import polars as pl

# One view's data as {name: data}, or the name of a view whose items the space carries.
type NamedView = str | Mapping[str, ViewLike]
type RowSelection = slice | np.ndarray

# Squares of values up to this magnitude can be summed in float32.
MAX_MAGNITUDE = 1e15
_MAX_CACHED_VALUES = 1 << 25


@dataclass(frozen=True, eq=False)
class ProjectedView:
    """Made by `project_view`.

    Attributes:
        name: the view's name in the space.
        data: the rows, with the fitted columns.
        stored_format: set if `data` is already transformed.
    """

    # Few queries get gallery tiles up to this many times as long, or Python's overhead would dominate.
    max_tile_multiple: ClassVar[int] = 4

    space: FittedSpace
    name: str
    data: View
    device: Device = CPU
    stored_format: VectorFormat | None = None

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def _projection(self) -> Projection:
        return self.space.projections[self.name].to_device(self.device)

    @cached_property
    def block_size(self) -> int:
        """The number of rows that fit in a block at the widest stage of the projection."""
        widths = [self.space.dim]
        if self.stored_format is None:
            projection = self.space.projections[self.name]
            widths += [len(part.weights) for part in projection.parts if part.basis is not None]
            if (
                not is_sparse(self.data.vectors)
                or projection.scaler.centre.any()
                or self.data.covariate_effects
            ):
                widths.append(self.data.width)
        return max(1, BLOCK_VALUES // max(widths))

    @cached_property
    def item_codes(self) -> np.ndarray | None:
        """An integer for each row that is equal where ids are equal, or None if no id repeats."""
        ids = self.data.ids
        if ids is None or np.diff(np.sort(ids.hash().to_numpy())).all():  # faster than counting strings
            return None
        return ids.rank("dense").to_numpy().astype(np.int64) - 1

    @cached_property
    def max_rows_per_item(self) -> int:
        return 1 if self.item_codes is None else int(np.bincount(self.item_codes).max())

    def adapt_queries(self, vectors: np.ndarray, query_view: str | None) -> np.ndarray:
        """Return `vectors`, which are in the query role, as wide as this view's rows in the gallery role."""
        return vectors

    def split_rows(self) -> Iterator[slice]:
        return split_range(len(self), self.block_size)

    def get_ids(self, rows: np.ndarray) -> pl.Series:
        import polars as pl

        return pl.Series(rows).cast(pl.String) if self.data.ids is None else self.data.ids.gather(rows)

    def read_block(self, rows: RowSelection, vector_format: VectorFormat) -> tuple[DeviceArray, np.ndarray]:
        """Return a block of float32 vectors on the device, and a mask of the rows that are present."""
        vectors, is_present = self._project(rows)
        if vector_format.role is None or self._is_gallery_for(vector_format):
            return vectors, is_present
        if self.stored_format is not None and self.stored_format.role:
            vectors = vectors[:, : self.space.dim]
        else:
            vectors = normalize_rows(vectors, self.device.xp)
        if not self.space.reference_centroids:
            return vectors, is_present
        if vector_format.role == GALLERY:
            query_view = vector_format.query_view
            last_column = -compute_hub_penalties(self.space, query_view, self.name, vectors, self.device)
        else:
            last_column = self.device.xp.ones_like(vectors[:, 0])
        return self.device.xp.concat([vectors, last_column[:, None]], axis=1), is_present

    def _is_gallery_for(self, requested: VectorFormat) -> bool:
        """Return whether `data` is a prepared gallery that already holds the requested penalties."""
        stored = self.stored_format
        if stored is None or not stored.role == requested.role == GALLERY:
            return False
        stored_centroids = find_reference_centroids(self.space, stored.query_view, self.name)
        return stored_centroids is find_reference_centroids(self.space, requested.query_view, self.name)

    def _project(self, rows: RowSelection) -> tuple[DeviceArray, np.ndarray]:
        block, is_present = self.data.read_rows(rows)
        if self.stored_format is not None:
            return self.device.from_numpy(block.astype(np.float32, copy=False)), is_present
        with np.errstate(over="ignore", invalid="ignore"):
            vectors = self._projection(block, self.device, self.data.compute_offsets(rows))
            squared_norms = self.device.to_numpy(self.device.xp.vecdot(vectors, vectors))
        # An overflow gives NaN, or a zero vector after division by an infinite norm.
        for index in np.flatnonzero(is_present & ~(np.isfinite(squared_norms) & (squared_norms > 0))):
            if squared_norms[index] != 0 or float(abs(block[index : index + 1]).max()) > MAX_MAGNITUDE:
                location = self.data.describe_row(np.arange(len(self))[rows][index])
                raise ComodalError(f"{location} has values far too large for {self.name!r}; correct the row")
        return vectors, is_present

    def _read_host_block(self, rows: RowSelection, vector_format: VectorFormat) -> np.ndarray:
        vectors, is_present = self.read_block(rows, vector_format)
        vectors = self.device.to_numpy(vectors)
        return vectors if is_present.all() else np.where(is_present[:, None], vectors, np.float32(np.nan))

    def iter_blocks(
        self, vector_format: VectorFormat, rows: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the vectors of `rows`, all by default, as NumPy blocks. A missing row is all NaN."""
        row_slices = split_range(len(self if rows is None else rows), self.block_size)
        selections = [row_slice if rows is None else rows[row_slice] for row_slice in row_slices]
        return map_in_threads(partial(self._read_host_block, vector_format=vector_format), selections)

    def read_vectors(self, vector_format: VectorFormat, rows: np.ndarray | None = None) -> np.ndarray:
        """Return `iter_blocks` as one array, without holding the vectors twice."""
        row_count = len(self if rows is None else rows)
        vectors = np.empty((row_count, get_output_width(self.space, vector_format.role)), np.float32)
        start = 0
        for block in self.iter_blocks(vector_format, rows):
            vectors[start : start + len(block)] = block
            start += len(block)
        return vectors

    def read_unit_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of `rows` with norm 1, shape (rows, dim). A missing row is all NaN."""
        return self.read_vectors(QUERY_FORMAT, rows)[:, : self.space.dim]

    def cache_vectors(self) -> ProjectedView:
        """Return an equivalent view that holds its transformed vectors, if they fit in memory."""
        if self.stored_format is not None or len(self) * self.space.dim > _MAX_CACHED_VALUES:
            return self
        data = replace(self.data, vectors=self.read_vectors(QUERY_FORMAT))
        return replace(self, data=data, stored_format=QUERY_FORMAT)

    def compute_present_mask(self) -> np.ndarray:
        """Return a mask of the rows that are not missing."""
        return np.concatenate([self.data.read_rows(row_slice)[1] for row_slice in self.split_rows()])

    def report_missing_rows(self, missing_count: int) -> None:
        """Log a warning about skipped rows, or raise ComodalError if every row is missing."""
        if missing_count == len(self):
            raise ComodalError(f"{self.data.name} has only missing (all-NaN) rows; give vectors")
        if self.data.skip_mask is not None:  # duplicate shards have their own warning
            missing_count -= int(self.data.skip_mask.sum())
        if missing_count > 0:
            log.warning(f"{self.data.name}: skipped {missing_count:,} missing (all-NaN) rows")

    def pool_rows(
        self, items: np.ndarray, rows: np.ndarray, item_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Average the unit vectors of each item, where row `rows[i]` belongs to item `items[i]`.

        Return the normalised means (item_count, dim), and a mask of the items that have a row present.
        The other items get zeros.
        """
        vectors = self.read_unit_vectors(rows)
        is_present = ~np.isnan(vectors[:, 0])
        self.report_missing_rows(int(np.count_nonzero(~is_present)))
        if np.array_equal(items, np.arange(item_count)):
            vectors[~is_present] = 0
            return vectors, is_present
        sums = np.zeros((item_count, self.space.dim), np.float32)
        np.add.at(sums, items[is_present], vectors[is_present])
        return normalize_rows(sums), np.bincount(items[is_present], minlength=item_count) > 0

    def pool_by_id(self) -> tuple[pl.Series, np.ndarray]:
        """Return the distinct ids that have a vector, sorted so that ties break by id, and their means."""
        ids = self.data.get_ids()
        distinct_ids = ids.unique().sort()
        items = ids.rank("dense").to_numpy() - 1
        vectors, is_present = self.pool_rows(items, np.arange(len(self)), len(distinct_ids))
        return distinct_ids.filter(is_present), vectors[is_present]


def project_view(
    space: FittedSpace,
    name: str,
    data: View | None,
    device: Device = CPU,
    *,
    prepared: bool = False,
    allow_empty: bool = False,
    check_inputs: bool = True,
) -> ProjectedView:
    """Validate `data` against the view `name` of `space`.

    Args:
        data: the rows, or None for the items that the space carries.
        prepared: the rows came from `transform`, although they have no metadata that says so.
        allow_empty: accept data with no rows.
        check_inputs: refuse raw rows that are unlike the view's training rows.
    """
    if name not in space.projections:
        raise UnknownNameError("view", name, space.projections)
    if data is None:
        if name not in space.items:
            raise ComodalError(f"the space carries no {name!r} items; give their vectors, as in {name}=FILE")
        data = space.items[name]
    if not (len(data) or allow_empty):
        raise ComodalError(f"{data.name} has no rows")
    stored_format = detect_format(space, name, data, prepared)
    if stored_format is not None:
        return ProjectedView(space, name, data, device, stored_format)
    data = conform_layers(data, name, space.encoders.get(name), space.projections[name].width)
    data = conform_columns(data, name, space.columns.get(name))
    _check_width(space, name, data)
    check_encoder(space.encoders.get(name), name, data)
    if name in space.imputers:
        data = impute_view(data, space.imputers[name])
    if check_inputs:
        check_distribution(space, name, data)
    return ProjectedView(space, name, apply_covariates(data, name, space.covariates.get(name)), device)


def skip_duplicate_rows(views: Mapping[str, ProjectedView]) -> dict[str, ProjectedView]:
    """Apply `skip_duplicate_shards` to views whose rows are about to be paired."""
    deduplicated = skip_duplicate_shards({name: view.data for name, view in views.items()})
    return {name: replace(view, data=deduplicated[name]) for name, view in views.items()}


def _check_width(space: FittedSpace, name: str, data: View) -> None:
    expected_width = space.projections[name].width
    if data.width == expected_width:
        return
    same_width_views = [view for view in space.views if space.projections[view].width == data.width]
    if same_width_views:
        hint = f"did you mean the view {same_width_views[0]!r}?"
    elif name in space.columns and data.columns is None and data.width > expected_width:
        hint = (
            "fit leaves out covariates, rare categories and columns that two views both hold, "
            f"so give a table with column names, or only the columns in space.columns[{name!r}]"
        )
    elif data.width == space.dim:
        hint = "if it is a gallery that transform made, pass --prepared"
    elif data.width == get_output_width(space, GALLERY):
        hint = "if transform made it, that was with another space"
    else:
        hint = "give vectors from the encoder that the space was fitted on"
    raise ComodalError(f"{data.name} has {data.width} columns, but {name!r} has {expected_width}; {hint}")


def check_encoder(fitted_encoder: Mapping[str, object] | None, name: str, data: View) -> None:
    """Raise ComodalError if `data` records another encoder than the one that view `name` was fitted on."""
    encoder = data.effective_encoder
    if not fitted_encoder or not encoder or is_same_encoder(fitted_encoder, encoder):
        return
    fitted_model, model = fitted_encoder.get("model"), encoder.get("model")
    qualifier = "another version of " if model == fitted_model else ""
    if qualifier and encoder.get("prompts") != fitted_encoder.get("prompts"):
        qualifier = "other prompts for "
    raise ComodalError(
        f"{data.name} comes from {qualifier}the encoder {model}, "
        f"but {name!r} was fitted on {fitted_model}; "
        f"encode it with {format_encode_options(fitted_encoder, encoder)}"
    )
