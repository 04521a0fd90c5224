"""Sketching a space's own training vectors, so that `evaluate` recognises the output of `transform`."""

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, is_sparse, split_range
from comodal.fitting.items import ItemSet, RowIndices
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.training_profile import sketch_rows

# Projecting a row through a kernel is costly, and this many rows reveal an overlap of 1%.
_MAX_ROWS = 1024


def record_output_sketches(space: FittedSpace, training_set: TrainingSet) -> None:
    """Set `output_sketches` in each profile of `space`, from the same items in every view."""
    items = training_set.source_items[0] if training_set.source_items else training_set.items
    items = items[np.argsort(items.compute_order_keys(), kind="stable")[: 2 * _MAX_ROWS]]
    for view, profile in space.profiles.items():
        if len(row_indices := _select_distinct_rows(items, view)):
            vectors = _project_rows(space, training_set, view, row_indices)
            space.profiles[view] = profile._replace(output_sketches=sketch_rows(vectors, include_norm=False))


def _select_distinct_rows(items: ItemSet[RowIndices], view: str) -> RowIndices:
    rows = items.rows[view]
    _, first_occurrences = np.unique(rows.hashes, return_index=True)
    return RowIndices(rows.values[np.sort(first_occurrences)[:_MAX_ROWS]])


def _project_rows(
    space: FittedSpace, training_set: TrainingSet, view: str, row_indices: RowIndices
) -> np.ndarray:
    """Return the vectors (rows, dim) of rows of the user's view or, after an update, of the sample."""
    projection = space.projections[view]
    if training_set.source_items:
        data = training_set.source_views[view]
        is_densified = not is_sparse(data.vectors) or projection.scaler.centre.any()
        parts = split_range(
            len(row_indices), max(1, BLOCK_VALUES // data.width) if is_densified else _MAX_ROWS
        )
        return np.vstack([projection(data.read_rows(np.sort(row_indices[part]))[0]) for part in parts])
    scaler = training_set.scalers[view]  # a frozen view's projection has an earlier one
    centred = training_set.reader.read_vectors(view, row_indices) / scaler.scale
    rows = (centred + (scaler.centre - projection.scaler.centre)) * projection.scaler.scale
    return np.hstack([part(rows.astype(np.float32)) for part in projection.parts])
