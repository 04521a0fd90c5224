"""The rank of each query's best partner, in memory that is linear in the rows however many share an item."""

from collections.abc import Iterator

import numpy as np

from comodal.compute.arrays import DeviceArray, split_range
from comodal.data.pairs import find_linked_rows
from comodal.metrics.retrieval import count_by_row, mask_scores_at_least
from comodal.spaces.evaluation.training_items import Memberships
from comodal.spaces.fitted_space import compute_hub_penalties
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.search import iter_query_batches, map_gallery_tiles, split_queries

_PAIR_BLOCK_SIZE = 4096
# With more correct pairs than this for each membership, items are classes, and the pairs are not listed.
_MAX_LINKS_PER_MEMBERSHIP = 8


def rank_partners(
    source: ProjectedView,
    gallery: ProjectedView,
    queries: Memberships,
    partners: Memberships,
    hub_correction: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best partner's rank and the number of partners, for the distinct query rows in order.

    Every row must be present, and every query must share an item with a partner.
    """
    query_view = source.name if hub_correction else None
    link_count = np.bincount(partners.items)[queries.items].sum()
    are_classes = link_count > _MAX_LINKS_PER_MEMBERSHIP * (len(queries.rows) + len(partners.rows))
    results = []
    for rows, vectors in iter_query_batches(source, np.unique(queries.rows)):
        batch = queries.filter((queries.rows >= rows[0]) & (queries.rows <= rows[-1]))
        batch = batch._replace(rows=np.searchsorted(rows, batch.rows))
        if are_classes:
            results.append(_rank_by_class(vectors, gallery, batch, partners, query_view))
        else:
            links = find_linked_rows(batch.items, batch.rows, partners.items, partners.rows)
            ranks = 1 + _count_outranking_rows(vectors, gallery, *links, query_view)
            results.append((ranks, np.bincount(links[0])))
    ranks, partner_counts = map(np.concatenate, zip(*results, strict=True))
    return ranks, partner_counts


def _rank_by_class(
    vectors: np.ndarray,
    gallery: ProjectedView,
    queries: Memberships,
    partners: Memberships,
    query_view: str | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's best partner in one pass over the gallery, and its rank in a second."""
    from scipy.sparse import csr_array

    device, item_count = gallery.device, int(partners.items.max()) + 1
    query_vectors = device.from_numpy(vectors)
    query_items, gallery_items = (
        csr_array((np.ones(len(side.rows), bool), (side.rows, side.items)), (row_count, item_count))
        for side, row_count in ((queries, len(vectors)), (partners, len(gallery)))
    )

    def iter_tiles(
        gallery_vectors: DeviceArray, rows: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield a slice of the queries, their scores (queries, rows), and the mask of their partners."""
        tile_items = gallery_items[rows]
        used_items = np.unique(tile_items.indices)
        is_member = tile_items[:, used_items].T.toarray(order="C")
        for tile in split_queries(len(vectors)):
            scores = device.to_numpy(query_vectors[tile] @ gallery_vectors.T)
            yield tile, scores, query_items[tile][:, used_items] @ is_member

    def find_best(gallery_vectors: DeviceArray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        maxima, counts = np.empty(len(vectors), np.float32), np.empty(len(vectors), np.int64)
        for tile, scores, is_partner in iter_tiles(gallery_vectors, rows):
            maxima[tile] = np.where(is_partner, scores, -np.inf).max(axis=1)
            counts[tile] = count_by_row(is_partner)
        return maxima, counts

    best_scores, partner_counts = np.full(len(vectors), -np.inf, np.float32), np.zeros(len(vectors), np.int64)
    for maxima, counts in map_gallery_tiles(find_best, gallery, query_view, len(vectors)):
        np.maximum(best_scores, maxima, out=best_scores)
        partner_counts += counts

    def count_outranking(gallery_vectors: DeviceArray, rows: np.ndarray) -> np.ndarray:
        counts = [
            count_by_row(mask_scores_at_least(scores, best_scores[tile]) & ~is_partner)
            for tile, scores, is_partner in iter_tiles(gallery_vectors, rows)
        ]
        return np.concatenate(counts)

    tile_counts = map_gallery_tiles(count_outranking, gallery, query_view, len(vectors))
    return sum(tile_counts, np.ones(len(vectors), np.int64)), partner_counts


def _find_range(values: np.ndarray, bounds: np.ndarray) -> slice:
    """Return the slice of the sorted `values` from `bounds[0]` to `bounds[-1]`, inclusive."""
    return slice(np.searchsorted(values, bounds[0]), np.searchsorted(values, bounds[-1], "right"))


def _count_outranking_rows(
    vectors: np.ndarray,
    gallery: ProjectedView,
    queries: np.ndarray,
    partners: np.ndarray,
    query_view: str | None,
) -> np.ndarray:
    """For each query vector, count the gallery rows, partners aside, that score at least as its best partner.

    Gallery row `partners[i]` is a partner of `vectors[queries[i]]`.
    """
    device = gallery.device
    pair_scores = _score_pairs(vectors, gallery, queries, partners, query_view)
    _, query_starts = np.unique(queries, return_index=True)
    best_scores = device.from_numpy(np.maximum.reduceat(pair_scores, query_starts))
    query_vectors = device.from_numpy(vectors)
    partner_order = np.argsort(partners)
    queries, partners = queries[partner_order], partners[partner_order]

    def count_in_tile(gallery_vectors: DeviceArray, rows: np.ndarray) -> np.ndarray:
        pair_slice = _find_range(partners, rows)
        pair_queries = queries[pair_slice]
        pair_columns = np.searchsorted(rows, partners[pair_slice])
        counts = []
        for tile in split_queries(len(vectors)):
            outranks = mask_scores_at_least(query_vectors[tile] @ gallery_vectors.T, best_scores[tile])
            is_in_tile = (pair_queries >= tile.start) & (pair_queries < tile.stop)
            partner_cells = (pair_queries[is_in_tile] - tile.start, pair_columns[is_in_tile])
            outranks[tuple(map(device.from_numpy, partner_cells))] = False
            counts.append(count_by_row(outranks, device))
        return np.concatenate(counts)

    tile_counts = map_gallery_tiles(count_in_tile, gallery, query_view, len(vectors))
    return sum(tile_counts, np.zeros(len(vectors), np.int64))


def _score_pairs(
    vectors: np.ndarray,
    gallery: ProjectedView,
    queries: np.ndarray,
    partners: np.ndarray,
    query_view: str | None,
) -> np.ndarray:
    """Return the search score of gallery row `partners[i]` for the query `vectors[queries[i]]`."""
    scores = np.empty(len(queries), np.float32)
    for block in split_range(len(queries), _PAIR_BLOCK_SIZE):
        rows, inverse = np.unique_inverse(partners[block])
        partner_vectors = gallery.read_unit_vectors(rows)
        scores[block] = np.vecdot(vectors[queries[block], : gallery.space.dim], partner_vectors[inverse])
        scores[block] -= compute_hub_penalties(gallery.space, query_view, gallery.name, partner_vectors)[
            inverse
        ]
    return scores
