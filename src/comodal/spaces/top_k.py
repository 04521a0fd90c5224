"""The streaming top k of a set of queries, over blocks of a gallery.

Each query has a threshold, its k-th best score so far. One comparison with the thresholds discards nearly
all of a block, which costs far less than a selection within it.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.top_k import find_kth_largest, rank_within_rows
from comodal.metrics.retrieval import TIE_TOLERANCE
from comodal.spaces.projected_view import ProjectedView

# A tie ends at each multiple of this width, so that closely spaced scores cannot chain into one tie.
_TIE_BIN_WIDTH = 2.0**-14
# If more candidates than this pass the thresholds, a selection within the block is faster than merging them.
_MAX_CANDIDATES_PER_RESULT = 3
# With more rows an item than this, a crowded block is reduced to items before it is filtered.
_MAX_ROWS_PER_ITEM = 8


class Candidates(NamedTuple):
    """Parallel arrays of query indices, gallery row indices and their scores."""

    queries: np.ndarray
    rows: np.ndarray
    scores: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Candidates]) -> Candidates:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, selection: np.ndarray) -> Candidates:
        return Candidates(*(column[selection] for column in self))


class TopK:
    """Each query's k best items. An id with several rows gets its best row's score, and ties break by id."""

    def __init__(self, queries: np.ndarray, gallery: ProjectedView, k: int) -> None:
        self._queries = gallery.device.from_numpy(queries)
        self._gallery = gallery
        self._k = k
        self._item_codes = gallery.item_codes
        # The best k items are among this many best rows.
        max_rows_per_item = gallery.max_rows_per_item
        self._is_row_rank_sufficient = max_rows_per_item <= _MAX_ROWS_PER_ITEM
        self._row_rank = k * max_rows_per_item if self._is_row_rank_sufficient else k
        self._thresholds = np.full(len(queries), -np.inf, np.float32)
        self._candidates: list[Candidates] = []
        self._pending_count = 0

    def filter_candidates(self, vectors: DeviceArray, rows: np.ndarray) -> Candidates:
        """Return the candidates among the gallery `rows`, whose vectors are `vectors`. It is thread-safe.

        The scores stay on the device, unless so many tie or repeat an id that they cannot be filtered there.
        """
        device, xp = self._gallery.device, self._gallery.device.xp
        thresholds = self._thresholds.copy()
        max_candidates = _MAX_CANDIDATES_PER_RESULT * self._row_rank * len(thresholds)
        scores = self._queries @ vectors.T
        queries = np.flatnonzero(device.to_numpy(xp.max(scores, axis=1)) >= thresholds)
        if len(queries) < len(thresholds):
            scores = scores[device.from_numpy(queries)]
        block_thresholds = device.from_numpy(thresholds[queries, None])
        mask = scores >= block_thresholds
        is_crowded = xp.count_nonzero(mask) > max_candidates  # as in the first block
        if is_crowded and self._is_row_rank_sufficient:
            kth_bounds = _bound_kth_largest(scores, self._row_rank, xp)
            mask = scores >= xp.maximum(block_thresholds, kth_bounds - TIE_TOLERANCE)
            is_crowded = xp.count_nonzero(mask) > max_candidates
        if is_crowded:
            return self._select_on_host(device.to_numpy(scores), queries, rows, thresholds[queries, None])
        (positions,) = xp.nonzero(xp.reshape(mask, (-1,)))
        query_indices, columns = np.divmod(device.to_numpy(positions), len(rows))
        candidate_scores = device.to_numpy(xp.reshape(scores, (-1,))[positions])
        return Candidates(queries[query_indices], rows[columns], candidate_scores)

    def _select_on_host(
        self, scores: np.ndarray, queries: np.ndarray, rows: np.ndarray, thresholds: np.ndarray
    ) -> Candidates:
        """Select from `scores` (queries, rows) by item. Of many equal scores, only the first ids matter."""
        best_rows = np.broadcast_to(rows, scores.shape)
        if self._item_codes is not None:
            scores, best_rows = _reduce_to_items(scores, rows, self._item_codes[rows])
        id_order = self._gallery.get_ids(best_rows[0]).arg_sort().to_numpy()
        scores = scores.take(id_order, axis=1)
        query_indices, columns = np.nonzero(_mask_top_k(scores, self._k) & (scores >= thresholds))
        selected_rows = best_rows[query_indices, id_order[columns]]
        return Candidates(queries[query_indices], selected_rows, scores[query_indices, columns])

    def add_candidates(self, candidates: Candidates) -> None:
        self._candidates.append(candidates)
        self._pending_count += len(candidates.rows)
        if self._pending_count >= self._k * len(self._thresholds):
            self.merge_candidates()

    def merge_candidates(self) -> Candidates:
        """Return the top k so far, sorted by query and then by rank, and raise the thresholds."""
        if self._pending_count:
            merged = Candidates.concatenate(self._candidates)
            merged = merged.take(_argsort_by_query_and_score(merged))
            if self._item_codes is not None:
                query_item_keys = merged.queries * len(self._item_codes) + self._item_codes[merged.rows]
                _, first_indices = np.unique(query_item_keys, return_index=True)
                merged = merged.take(np.sort(first_indices))
            ranks = rank_within_rows(merged.queries)
            self._break_ties(merged, ranks)
            kth_best = merged.take(ranks == self._k)
            self._thresholds[kth_best.queries] = kth_best.scores - TIE_TOLERANCE
            self._candidates = [merged.take(ranks <= self._k)]
            self._pending_count = 0
        return self._candidates[0]

    def _break_ties(self, candidates: Candidates, ranks: np.ndarray) -> None:
        """In place, give each group of tied candidates its first score, and sort the group by id."""
        is_close = np.diff(candidates.scores) >= -TIE_TOLERANCE
        is_same_bin = np.diff(np.round(candidates.scores / _TIE_BIN_WIDTH)) == 0
        ties_previous = np.r_[False, is_close & is_same_bin] & (ranks > 1)
        tied = np.flatnonzero(ties_previous | np.r_[ties_previous[1:], False])
        if len(tied):
            group_starts = np.maximum.accumulate(np.where(ties_previous[tied], 0, tied))
            id_ranks = self._gallery.get_ids(candidates.rows[tied]).rank("dense").to_numpy()
            candidates.rows[tied] = candidates.rows[tied[np.lexsort((id_ranks, group_starts))]]
            candidates.scores[tied] = candidates.scores[group_starts]


def _argsort_by_query_and_score(candidates: Candidates) -> np.ndarray:
    """Return the order by query and then by descending score, from one sort of 64-bit keys."""
    bits = (0 - candidates.scores).view(np.int32)
    score_keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # the bits of negative floats sort in reverse
    return np.argsort((candidates.queries << 32) + score_keys)


def _reduce_to_items(
    scores: np.ndarray, rows: np.ndarray, items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce `scores` (queries, rows) to each item's maximum and its row, both (queries, items)."""
    order = np.argsort(items, kind="stable")
    _, starts, row_counts = np.unique(items[order], return_index=True, return_counts=True)
    scores = scores.take(order, axis=1)
    maxima = np.maximum.reduceat(scores, starts, axis=1)
    is_best = scores == np.repeat(maxima, row_counts, axis=1)
    positions = np.where(is_best, np.arange(len(rows), dtype=np.int32), len(rows))
    return maxima, rows[order][np.minimum.reduceat(positions, starts, axis=1)]


def _bound_kth_largest(scores: DeviceArray, k: int, xp: ModuleType) -> DeviceArray:
    """Return a lower bound (queries, 1) of each row's k-th largest score, from maxima of column groups."""
    group_count = max(4 * k, 128)
    group_size = scores.shape[1] // group_count
    if group_size > 1:
        groups = xp.reshape(scores[:, : group_size * group_count], (len(scores), group_size, group_count))
        scores = xp.max(groups, axis=1)
    return xp.sort(scores, axis=1, stable=False)[:, -min(k, scores.shape[1]), None]


def _mask_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return a mask of the scores above each row's k-th largest, and of the first k that tie with it."""
    kth_largest = find_kth_largest(scores, k)[:, None]
    is_larger = scores > kth_largest + TIE_TOLERANCE
    is_tied = (scores >= kth_largest - TIE_TOLERANCE) & ~is_larger
    return is_larger | (is_tied & (np.cumsum(is_tied, axis=1, dtype=np.int32) <= k))
