"""Exact search in bounded memory: tiles of queries against tiles of the gallery."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from numbers import Integral

import numpy as np
import polars as pl

from comodal.compute.arrays import DeviceArray, split_range
from comodal.compute.threads import map_in_threads
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.progress import track_progress
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.roles import GALLERY, QUERY_FORMAT, VectorFormat
from comodal.spaces.top_k import Candidates, TopK

# A tile of scores, 8 MB, stays in the processor's cache between the product and the comparison.
QUERY_TILE_SIZE = 1024
GALLERY_TILE_SIZE = 2048
# The gallery is read once for each batch of queries, so a batch is as large as these limits allow.
_MAX_BATCH_VALUES = 1 << 24
_MAX_BATCH_RESULTS = 1 << 21

RESULT_SCHEMA = pl.Schema(
    {"query": pl.Int64, "rank": pl.Int64, "item": pl.String, "score": pl.Float32, "row": pl.Int64}
)


def validate_k(k: object) -> int:
    if not isinstance(k, Integral):
        raise ComodalError(f"k must be an integer, got {k!r}")
    check_minimum("k", int(k), 1)
    return int(k)


def find_item_rows(view: ProjectedView, items: str | Iterable[object] | None) -> np.ndarray:
    """Return the indices of the rows whose ids are `items`, in that order, or of all rows for None."""
    if items is None:
        return np.arange(len(view))
    item_list = [items] if isinstance(items, str | Integral) else items
    requested_ids = pl.Series(list(map(str, item_list)), dtype=pl.String)
    if requested_ids.is_empty():
        raise ComodalError("items is empty; give at least one id, or omit it to use every query")
    ids = view.data.get_ids()
    unknown_ids = requested_ids.filter(~requested_ids.is_in(ids.implode()))
    if len(unknown_ids):
        raise UnknownNameError(f"{view.name} item", unknown_ids[0], ids.unique(maintain_order=True))
    return view.data.find_rows(requested_ids.to_list())


def iter_query_batches(
    queries: ProjectedView, rows: np.ndarray, k: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the `rows` that are present, each with its vectors in the query role."""
    batch_size = max(1, min(_MAX_BATCH_VALUES // queries.space.dim, _MAX_BATCH_RESULTS // k))
    for row_slice in split_range(len(rows), batch_size):
        batch_rows = rows[row_slice]
        vectors = queries.read_vectors(QUERY_FORMAT, batch_rows)
        is_present = ~np.isnan(vectors[:, 0])
        if is_present.all():
            yield batch_rows, vectors
        elif is_present.any():
            yield batch_rows[is_present], vectors[is_present]


def split_queries(query_count: int) -> Iterator[slice]:
    return split_range(query_count, QUERY_TILE_SIZE)


def map_gallery_tiles[T](
    function: Callable[[DeviceArray, np.ndarray], T],
    gallery: ProjectedView,
    query_view: str | None,
    query_count: int,
) -> Generator[T]:
    """Yield `function(vectors, row indices)` for the present rows of each gallery tile that has some.

    The vectors are in the gallery role, with the hub penalties for `query_view`.
    """

    def process_tile(tile: slice) -> T | None:
        vectors, is_present = gallery.read_block(tile, VectorFormat(GALLERY, query_view))
        rows = np.arange(tile.start, tile.stop)
        if not is_present.all():
            rows, vectors = rows[is_present], vectors[gallery.device.from_numpy(is_present)]
        return function(vectors, rows) if len(rows) else None

    tile_multiple = int(np.clip(QUERY_TILE_SIZE // query_count, 1, gallery.max_tile_multiple))
    tile_multiple *= gallery.device.block_multiple
    tiles = list(split_range(len(gallery), min(GALLERY_TILE_SIZE * tile_multiple, gallery.block_size)))
    with closing(map_in_threads(process_tile, tiles)) as outputs:
        yield from (output for output in outputs if output is not None)


def find_nearest(
    queries: ProjectedView, gallery: ProjectedView, rows: np.ndarray, k: int, hub_correction: bool
) -> Iterator[pl.DataFrame]:
    """Yield tables of RESULT_SCHEMA for batches of the queries in `rows`. Query and row are row indices."""
    k = min(k, len(gallery))
    query_view = queries.name if hub_correction else None
    query_count = 0
    with track_progress("Searching", total=len(rows) * len(gallery), unit="scores") as progress_bar:
        for batch_rows, vectors in iter_query_batches(queries, rows, k):
            selectors, present_count = _scan_gallery(vectors, gallery, query_view, k, progress_bar.update)
            if not query_count:
                gallery.report_missing_rows(len(gallery) - present_count)
            query_count += len(batch_rows)
            results = Candidates.concatenate([selector.merge_candidates() for selector in selectors])
            results_per_query = len(results.rows) // len(batch_rows)
            yield pl.DataFrame(
                {
                    "query": np.repeat(batch_rows, results_per_query),
                    "rank": np.tile(np.arange(1, results_per_query + 1), len(batch_rows)),
                    "item": gallery.get_ids(results.rows),
                    "score": results.scores,
                    "row": results.rows,
                }
            )
    if not query_count:
        raise ComodalError(f"the queries in {queries.data.name} are all missing (all-NaN); give vectors")
    queries.report_missing_rows(len(rows) - query_count)


def _scan_gallery(
    queries: np.ndarray,
    gallery: ProjectedView,
    query_view: str | None,
    k: int,
    update_progress: Callable[[int], object],
) -> tuple[list[TopK], int]:
    """Return a filled `TopK` for each tile of `queries`, and the number of gallery rows that are present."""
    queries = gallery.adapt_queries(queries, query_view)
    selectors = [TopK(queries[tile], gallery, k) for tile in split_queries(len(queries))]

    def filter_tile(vectors: DeviceArray, rows: np.ndarray) -> tuple[int, list[Candidates]]:
        return len(rows), [selector.filter_candidates(vectors, rows) for selector in selectors]

    present_count = 0
    # Closing the generator restores BLAS's thread limit after an interrupt.
    with closing(map_gallery_tiles(filter_tile, gallery, query_view, len(queries))) as tiles:
        for row_count, tile_candidates in tiles:
            for selector, candidates in zip(selectors, tile_candidates, strict=True):
                selector.add_candidates(candidates)
            present_count += row_count
            update_progress(len(queries) * row_count)
    return selectors, present_count
