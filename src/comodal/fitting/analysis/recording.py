"""Filling `space.statistics` and `space.record["axes"]` at the end of a fit."""

from collections.abc import Sequence

import numpy as np

from comodal.compute.arrays import Matrix, is_sparse
from comodal.compute.linalg import normalize_rows
from comodal.fitting.analysis.regression import ViewSample, fit_regressions
from comodal.fitting.items import ItemSet, RowIndices
from comodal.fitting.model_selection import FitCandidate
from comodal.fitting.splits import Fold, ViewVectors
from comodal.fitting.training_set import TrainingSet
from comodal.metrics.association import (
    CROSS_VALIDATION_VARIANCE_FACTOR,
    MIN_PERMUTED_GROUPS,
    average_rows,
    index_by_first_occurrence,
    measure_association,
)
from comodal.spaces.analysis.loadings import RECORDED_FEATURE_COUNT, compute_loadings
from comodal.spaces.analysis.prediction import compute_log_depths, get_source_scaler, has_additive_covariates
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.training_profile import hash_rows
from comodal.storage import JsonObject

_MAX_ITEMS = 8192
_MIN_ITEMS = 256
_MAX_SAMPLE_VALUES = 1 << 25
_MAX_LOADING_ROWS = 2048
_MAX_COMPONENTS = 256
_MIN_COMPONENTS = 32
# The number of a view's columns times that of its components.
_MAX_COEFFICIENTS = 1 << 20
# Wider views without column names are embeddings. Their fits must stay fast and their files small, and
# single columns mean little, so the limits on values above are divided by this factor.
_MAX_UNNAMED_WIDTH = 256
_EMBEDDING_REDUCTION = 16


def measure_axes(candidate: FitCandidate, folds: Sequence[Fold]) -> JsonObject:
    """Return the `axes` entry of a space's record. Each fold's k-th axis stands for the space's k-th."""
    fold_coordinates = [
        _get_item_coordinates(fold, vectors)
        for fold, vectors in zip(folds, candidate.fold_vectors, strict=True)
    ]
    coordinates = [np.vstack(blocks) for blocks in zip(*fold_coordinates, strict=True)]
    items = [fold.validation_items for fold in folds]
    groups = _index_groups(items)
    correlations, p_values = measure_association(coordinates, groups, CROSS_VALIDATION_VARIANCE_FACTOR)
    return {
        "items": len(groups),
        "grouped": any((part.initial_keys != part.compute_order_keys()).any() for part in items),
        "correlations": [None if np.isnan(value) else round(value, 4) for value in correlations.tolist()],
        "p_values": [None if np.isnan(value) else value for value in p_values.tolist()],
    }


def _index_groups[Values: np.ndarray](item_sets: Sequence[ItemSet[Values]]) -> np.ndarray:
    """Return an index for each item of `item_sets` that is equal for items that are not independent."""
    keys = np.concatenate([items.group_keys for items in item_sets])
    if len(np.unique(keys)) < MIN_PERMUTED_GROUPS:  # rows repeat in one view, as categories or classes do
        keys = np.concatenate([items.initial_keys for items in item_sets])
    return index_by_first_occurrence(keys)


def _get_item_coordinates(fold: Fold, projected: ViewVectors) -> list[np.ndarray]:
    """Return each view's centred unit vectors (validation items, dim), with NaN for a missing item."""
    coordinates = []
    for view, rows in fold.validation_items.rows.items():
        vectors = normalize_rows(projected[view])
        # The folds' axes have arbitrary signs, so each is centred before the folds are pooled.
        vectors -= vectors.mean(axis=0)
        index_by_hash = {key: index for index, key in enumerate(hash_rows(fold.vectors[view]).tolist())}
        indices = np.array([index_by_hash.get(key, -1) for key in hash_rows(rows.values).tolist()], np.int64)
        is_projected = indices >= 0
        item_indices = rows.item_indices[is_projected]
        coordinates.append(
            average_rows(vectors[indices[is_projected]], item_indices, len(fold.validation_items))
        )
    return coordinates


def record_statistics(space: FittedSpace, training_set: TrainingSet) -> None:
    """Record each view's loadings and regressions, from a bounded sample of whole groups."""
    reductions = dict.fromkeys(space.views, 1)
    for view, projection in space.projections.items():
        if projection.width > _MAX_UNNAMED_WIDTH and view not in space.columns:
            reductions[view] = _EMBEDDING_REDUCTION
    item_cost = sum(_count_row_values(training_set, view) * reductions[view] for view in space.views)
    item_count = int(np.clip(_MAX_SAMPLE_VALUES // item_cost, _MIN_ITEMS, _MAX_ITEMS))
    items = training_set.items[training_set.hash_order[:item_count]]
    samples = {}
    for view, projection in space.projections.items():
        item_indices, first_rows = np.unique(items.rows[view].item_indices, return_index=True)
        if len(item_indices) < 2:
            continue
        rows, offsets = _read_rows(training_set, items, view, first_rows)
        head = slice(_MAX_LOADING_ROWS // min(reductions[view], 8))
        scaled_rows = projection.scaler(rows[head], None if offsets is None else offsets[head])
        features, loadings = compute_loadings(projection, scaled_rows, RECORDED_FEATURE_COUNT)
        space.statistics[view] = {"features": features, "loadings": loadings.astype(np.float16)}
        if training_set.source_items is None and projection.scaler.normalize:
            continue  # an update has only normalised rows, which are not in the view's own units
        inputs = get_source_scaler(space, view)(rows, offsets)
        log_depths = compute_log_depths(projection.scaler, rows)
        if has_additive_covariates(space, view):
            rows = rows - offsets / projection.scaler.scale
        component_count = _MAX_COEFFICIENTS // (projection.width * reductions[view])
        component_count = int(np.clip(component_count, _MIN_COMPONENTS, _MAX_COMPONENTS))
        is_present = np.isin(np.arange(len(items)), item_indices)
        samples[view] = ViewSample(
            is_present, inputs, log_depths, rows, projection.scaler.scale, component_count
        )
    for view, arrays in fit_regressions(samples, _index_groups([items]), space.views).items():
        space.statistics[view] = {**space.statistics[view], **arrays}


def _count_row_values(training_set: TrainingSet, view: str) -> int:
    """Return how many values one of a view's scaled rows stores."""
    data = training_set.source_views.get(view)
    if data is not None and is_sparse(data.vectors) and data.covariates is None:
        return 1 + data.vectors.nnz // len(data)
    return len(training_set.scalers[view].centre)


def _read_rows(
    training_set: TrainingSet, items: ItemSet[RowIndices], view: str, row_indices: np.ndarray
) -> tuple[Matrix, np.ndarray | None]:
    """Return the rows of `items.rows[view]` at `row_indices` unscaled, and any covariates' offsets."""
    if training_set.source_items is None:  # an update has only a sample of scaled rows
        scaler = training_set.scalers[view]
        scaled_rows = training_set.reader.read_vectors(view, RowIndices(items.rows[view].values[row_indices]))
        values = scaled_rows / scaler.scale + scaler.centre
        return np.copysign(np.abs(values) ** (1 / scaler.power), values), None
    source_items, data = training_set.source_items[0], training_set.source_views[view]
    keys, source_keys = _hash_item_rows(items, view)[row_indices], _hash_item_rows(source_items, view)
    order = np.argsort(source_keys)
    source_indices = source_items.rows[view].values[order[np.searchsorted(source_keys, keys, sorter=order)]]
    sorted_indices, positions = np.unique(source_indices, return_inverse=True)
    return data.read_rows(sorted_indices)[0][positions], data.compute_offsets(source_indices)


def _hash_item_rows(items: ItemSet[RowIndices], view: str) -> np.ndarray:
    """Return a hash of each of a view's rows with its item, since equal rows may have other covariates."""
    rows = items.rows[view]
    return rows.hashes + items.compute_hashes()[rows.item_indices]
