"""A gallery that is transformed once and held in memory, so that a search is one matrix product."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from comodal.compute.arrays import DeviceArray
from comodal.data.ids import to_ids, to_series
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.spaces.fitted_space import compute_hub_penalties
from comodal.spaces.projected_view import ProjectedView, RowSelection
from comodal.spaces.roles import GALLERY, QUERY_FORMAT, VectorFormat
from comodal.spaces.search import QUERY_TILE_SIZE

type IdsLike = str | int | Iterable[object]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Gallery(ProjectedView):
    """Made by `Space.open_gallery`. It never changes, so threads may search it at the same time.

    Attributes:
        data: the rows that are present. Each is a unit vector, then minus its penalty for each query view.
        query_views: the views whose queries get hub correction, in the order of those columns.
        source_rows: each row's index in the input.
        texts: the text of each row of the input, if any were provided.
    """

    max_tile_multiple: ClassVar[int] = QUERY_TILE_SIZE  # reading a tile costs nothing

    query_views: tuple[str, ...]
    source_rows: np.ndarray
    texts: pl.Series | None = None

    def __repr__(self) -> str:
        return f"Gallery({self.name}: {len(self):,} rows)"

    @property
    def ids(self) -> pl.Series:
        """The id of each row."""
        return self.data.get_ids()

    @cached_property
    def block_size(self) -> int:
        return max(len(self), 1)

    @cached_property
    def _device_vectors(self) -> DeviceArray:
        return self.device.from_numpy(np.asarray(self.data.vectors))

    def read_block(self, rows: RowSelection, vector_format: VectorFormat) -> tuple[DeviceArray, np.ndarray]:
        if vector_format.role != GALLERY:
            return super().read_block(rows, vector_format)
        vectors = self._device_vectors[rows]
        return vectors, np.ones(len(vectors), bool)

    def adapt_queries(self, vectors: np.ndarray, query_view: str | None) -> np.ndarray:
        """Follow each unit vector with a one-hot vector that selects the penalties for `query_view`."""
        one_hot = np.array([view == query_view for view in self.query_views], np.float32)
        return np.hstack([vectors[:, : self.space.dim], np.tile(one_hot, (len(vectors), 1))])

    def filter(self, ids: IdsLike) -> Gallery:
        """Return a gallery of the rows that have one of `ids`. An id that no row has is ignored."""
        return self.select_rows(find_rows_among(self, ids))

    def select_rows(self, rows: np.ndarray) -> Gallery:
        data = View(self.data.vectors[rows], self.get_ids(rows), self.data.name)
        return replace(self, data=data, source_rows=self.source_rows[rows])


def find_rows_among(view: ProjectedView, ids: IdsLike) -> np.ndarray:
    """Return the ascending indices of the rows that have one of `ids`."""
    values = to_series(ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [str(ids)])
    if values.dtype == pl.Boolean:
        raise ComodalError("among takes ids, not a boolean mask; give gallery.ids.filter(mask)")
    requested_ids = to_ids(values, "among")
    return np.flatnonzero(view.data.get_ids().is_in(requested_ids.implode()).to_numpy())


def build_gallery(view: ProjectedView, among: IdsLike | None = None) -> Gallery:
    """Transform the rows of `view` that are present: all of them, or those whose ids are in `among`."""
    space, device = view.space, view.device
    rows = None if among is None else find_rows_among(view, among)
    query_views = tuple(name for name in space.reference_centroids if name != view.name)
    vectors = view.read_vectors(VectorFormat(GALLERY, next(iter(query_views), None)), rows)
    source_rows = np.arange(len(view)) if rows is None else rows
    is_present = ~np.isnan(vectors[:, 0])
    if not is_present.all():
        vectors, source_rows = vectors[is_present], source_rows[is_present]
        view.report_missing_rows(int(np.count_nonzero(~is_present)))
    if len(query_views) != vectors.shape[1] - space.dim:
        vectors = np.pad(vectors[:, : space.dim], [(0, 0), (0, len(query_views))])
        for row_slice in View(vectors).split_rows():
            unit_vectors = device.from_numpy(vectors[row_slice, : space.dim])
            for column, query_view in enumerate(query_views, space.dim):
                penalties = compute_hub_penalties(space, query_view, view.name, unit_vectors, device)
                vectors[row_slice, column] = -device.to_numpy(penalties)
    data = View(vectors, view.get_ids(source_rows), view.data.name)
    return Gallery(
        space, view.name, data, device, QUERY_FORMAT, query_views=query_views, source_rows=source_rows
    )
