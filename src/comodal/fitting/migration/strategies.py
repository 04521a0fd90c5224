"""Simulating each way to change encoders on one index: what each query would retrieve."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import normalize_rows
from comodal.fitting.migration.affine_map import MapSettings, MapSolver
from comodal.fitting.mismatch_detection.mixture import compute_mismatch_probabilities, compute_p_values
from comodal.fitting.scaling import compute_column_scales
from comodal.spaces.projection import Projection, ProjectionPart
from comodal.spaces.space import Space

OLD_ENCODER = "old encoder"
MAPPED_QUERIES = "mapped queries"
MAPPED_INDEX = "mapped index"
HALF_INDEX = "half re-embedded index"
RERANKED = "mapped queries, re-ranked"
NEW_ENCODER = "new encoder"
RESULT_COUNT = 10
_FOLD_COUNT = 5
_MIN_PAIR_WEIGHT = 1e-3


class EncoderMap(NamedTuple):
    """The map of the view `source` in a `space` that `select_map` fitted."""

    space: Space
    source: str

    def compute_pair_weights(self, source_rows: np.ndarray, target_rows: np.ndarray) -> np.ndarray:
        """Return each pair's probability (n,) of being correct if the fit discounted mismatches, or ones."""
        if not self.space.record["mismatches"]["discounted"]:
            return np.ones(len(source_rows), np.float32)
        mapped_rows = self.space.projections[self.source](source_rows)
        p_values = compute_p_values(
            mapped_rows - mapped_rows.mean(axis=0),
            target_rows - target_rows.mean(axis=0),
            np.arange(len(source_rows)),
        )
        return np.maximum(1 - compute_mismatch_probabilities(p_values), _MIN_PAIR_WEIGHT).astype(np.float32)

    def refit(self, source_rows: np.ndarray, target_rows: np.ndarray, pair_weights: np.ndarray) -> Projection:
        """Return the map with the same settings, fitted to other pairs of raw rows with `pair_weights`."""
        description = self.space.record["chosen"]
        settings = MapSettings(*(description[name][self.source] for name in MapSettings._fields))
        scaler = self.space.projections[self.source].scaler
        scaled = scaler(source_rows)
        source_mean = np.average(scaled, axis=0, weights=pair_weights)
        target_mean = np.average(target_rows, axis=0, weights=pair_weights)
        row_scales = np.sqrt(pair_weights / pair_weights.sum())[:, None]
        source_deviations = row_scales * (scaled - source_mean)
        target_deviations = row_scales * (target_rows - target_mean)
        source_variances = np.square(source_deviations, dtype=np.float64).sum(axis=0)
        solver = MapSolver(
            source_deviations.T @ source_deviations,
            source_deviations.T @ target_deviations,
            target_mean,
            float(np.square(target_deviations, dtype=np.float64).sum()),
            compute_column_scales(scaler, source_variances, settings.standardize),
            len(scaler.centre),
        )
        weights = solver.compute_weights(settings)
        return Projection(scaler, (ProjectionPart(weights, target_mean - source_mean @ weights),))


@dataclass(frozen=True, eq=False)
class DocumentIndex:
    """Raw vectors of documents in random order.

    Attributes:
        rows: each document's row in the old view.
        old, new: shape (documents, width). `new` is valid only where `has_new`.
        is_training: the maps were fitted on this document.
    """

    rows: np.ndarray
    old: np.ndarray
    new: np.ndarray
    has_new: np.ndarray
    is_training: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: slice | np.ndarray) -> DocumentIndex:
        return DocumentIndex(*(array[key] for array in vars(self).values()))


class EncoderMaps(NamedTuple):
    """The maps in both directions: `queries` from new to old, and `documents` from old to new."""

    queries: EncoderMap
    documents: EncoderMap

    def iterate_projections(
        self, index: DocumentIndex
    ) -> Iterator[tuple[np.ndarray, Projection, Projection]]:
        """Yield a mask of documents, with the query map and the document map that score them.

        A map flatters its training pairs. If those are most of `index`, it stands in for a larger one, so
        each fifth of it is scored by maps that are refitted without it.
        """
        if index.is_training.mean() <= 0.5:
            query_map, document_map = (side.space.projections[side.source] for side in self)
            yield np.ones(len(index), bool), query_map, document_map
            return
        fold_indices = np.arange(len(index)) % _FOLD_COUNT
        pairs = index[index.is_training]
        query_weights = self.queries.compute_pair_weights(pairs.new, pairs.old)
        document_weights = self.documents.compute_pair_weights(pairs.old, pairs.new)
        for fold_index in range(_FOLD_COUNT):
            is_included = fold_indices[index.is_training] != fold_index
            old_rows, new_rows = pairs.old[is_included], pairs.new[is_included]
            yield (
                fold_indices == fold_index,
                self.queries.refit(new_rows, old_rows, query_weights[is_included]),
                self.documents.refit(old_rows, new_rows, document_weights[is_included]),
            )


def find_top_columns(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the columns (rows, k) of each row's `k` largest scores, best first; all, if there are fewer."""
    k = min(k, scores.shape[1])
    columns = np.argpartition(scores, -k)[:, -k:]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns, 1)), 1)


def mask_reembedded(columns: np.ndarray) -> np.ndarray:
    """Return which of the documents at `columns` are re-embedded in the half re-embedded index."""
    return columns % 2 == 0


def _compute_cosines(queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
    return normalize_rows(queries) @ normalize_rows(documents).T


def run_strategies(
    index: DocumentIndex,
    maps: EncoderMaps,
    old_queries: np.ndarray | None,
    new_queries: np.ndarray,
    rerank_count: int,
) -> dict[str, np.ndarray]:
    """Return the top ten columns (queries, 10) of `index` under each strategy that the vectors allow."""
    query_scores, index_scores = np.empty((2, len(new_queries), len(index)), np.float32)
    for mask, query_map, document_map in maps.iterate_projections(index):
        query_scores[:, mask] = _compute_cosines(query_map(new_queries), index.old[mask])
        index_scores[:, mask] = _compute_cosines(new_queries, document_map(index.old[mask]))
    results = {}
    if old_queries is not None:
        results[OLD_ENCODER] = find_top_columns(_compute_cosines(old_queries, index.old), RESULT_COUNT)
    candidates = find_top_columns(query_scores, rerank_count)
    results[MAPPED_QUERIES] = candidates[:, :RESULT_COUNT]
    results[MAPPED_INDEX] = find_top_columns(index_scores, RESULT_COUNT)
    if index.has_new.all():
        new_scores = _compute_cosines(new_queries, index.new)
        np.copyto(index_scores, new_scores, where=mask_reembedded(np.arange(len(index))))
        results[HALF_INDEX] = find_top_columns(index_scores, RESULT_COUNT)
        order = find_top_columns(np.take_along_axis(new_scores, candidates, 1), RESULT_COUNT)
        results[RERANKED] = np.take_along_axis(candidates, order, 1)
        results[NEW_ENCODER] = find_top_columns(new_scores, RESULT_COUNT)
    return results
