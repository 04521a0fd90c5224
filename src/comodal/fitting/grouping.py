"""Grouping duplicate items, so that no split separates them."""

from dataclasses import replace
from functools import partial

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, Matrix, split_range
from comodal.data.duplicates import (
    MAX_SKETCHED_ROWS,
    SKETCH_WIDTH,
    RowScan,
    find_components,
    group_near_duplicate_items,
    group_near_duplicate_rows,
)
from comodal.data.view import View
from comodal.fitting.items import ItemSet, RowIndices, compute_max_duplicates, mix_bits
from comodal.fitting.training_set import MemoryReader, ScaledViewReader, TrainingSet

_MAX_GROUP_FRACTION = 0.8
_DIRECTION_SAMPLE_ROWS = 64


def group_duplicates(training_set: TrainingSet, seed: int) -> TrainingSet:
    """Give each connected component of duplicates and user-defined groups its smallest key, and reorder.

    Near duplicates are defined relative to all the items, so a sample keeps its existing groups and adds
    only exact duplicates.
    """
    items = training_set.items
    is_sample = len(items) < training_set.item_count
    keys = items.group_keys if is_sample else items.initial_keys
    training_set = _set_group_keys(training_set, keys, seed)
    item_labels = items.compute_hashes()
    row_labels = {view: items.rows[view].hashes for view in training_set.sort_views()}
    if not is_sample:
        sketches = {view: _compute_sketches(training_set, view) for view in row_labels}
        item_labels = group_near_duplicate_items(item_labels, _average_sketches(items, sketches))
        row_labels = {view: group_near_duplicate_rows(row_labels[view], sketches[view]) for view in sketches}
    item_indices = np.arange(len(items))
    item_edges = [_link_equal_labels(item_indices, keys), _link_equal_labels(item_indices, item_labels)]
    view_edges = [
        _link_equal_labels(items.rows[view].item_indices, labels, compute_max_duplicates(len(items)))
        for view, labels in row_labels.items()
    ]
    # If shared vectors connect most items, nothing could be held out: use only the widest view, then none.
    for view_count in (len(view_edges), 1, 0):
        sources, targets = np.concatenate(item_edges + view_edges[:view_count], axis=1)
        components = find_components(sources, targets, len(items))
        if np.bincount(components, minlength=1).max() <= _MAX_GROUP_FRACTION * len(items):
            break
    min_keys = np.full(len(items), np.iinfo(np.uint64).max)
    np.minimum.at(min_keys, components, keys)
    return _set_group_keys(training_set, min_keys[components], seed)


def compute_binary_order_keys(view: View, scan: RowScan) -> RowScan:
    """Give order keys to a view's binary rows, by identifying each column with its count of positive values.

    These keys depend on all the rows, so an updatable space cannot use them.
    """
    row_indices = np.flatnonzero(scan.is_present & (scan.order_keys == 0))
    block_rows = max(1, BLOCK_VALUES // view.width)
    blocks = [row_indices[rows] for rows in split_range(len(row_indices), block_rows)]

    def read_indicators(rows: np.ndarray) -> Matrix:
        return (view.read_rows(rows)[0] > 0).astype(np.uint64)

    column_counts = sum(read_indicators(rows).sum(axis=0) for rows in blocks)
    column_keys = mix_bits(np.asarray(column_counts, np.uint64).ravel())
    keys = np.concatenate([read_indicators(rows) @ column_keys for rows in blocks]) + np.uint64(1)
    if 2 * len(np.unique(keys)) < len(np.unique(scan.hashes[row_indices])):  # the columns are interchangeable
        return scan
    order_keys = scan.order_keys.copy()
    order_keys[row_indices] = keys
    return scan._replace(order_keys=order_keys)


def _set_group_keys(training_set: TrainingSet, keys: np.ndarray, seed: int) -> TrainingSet:
    items = replace(training_set.items, group_keys=keys)
    return replace(training_set, items=items, hash_order=items.compute_hash_order(seed))


def _compute_sketches(training_set: TrainingSet, view: str) -> np.ndarray:
    """Return a random projection (rows, 8) of a view's rows in its own units, or (rows, 0) for very many.

    The directions are random within the span of the first rows, so they follow a permutation of the columns.
    """
    row_indices = training_set.items.rows[view].values
    if not 0 < len(row_indices) <= MAX_SKETCHED_ROWS:
        return np.zeros((len(row_indices), 0))
    scale = training_set.scalers[view].scale
    units = np.ones(training_set.widths[view]) if view in training_set.bases else scale.min() / scale
    sample = training_set.sample_vectors(view, _DIRECTION_SAMPLE_ROWS).astype(np.float64)
    mean = sample.mean(axis=0)
    left, singular_values, right = np.linalg.svd((sample - mean) * units, full_matrices=False)
    variances = np.square(singular_values)
    noise_variance = 1e-8 * float(variances[0]) + 1e-300
    axis_weights = variances / (variances + noise_variance)
    coefficients = np.random.default_rng(0).standard_normal((len(sample), SKETCH_WIDTH))
    weighted_axes: np.ndarray = right.T * axis_weights
    combinations: np.ndarray = weighted_axes @ (left.T @ coefficients)
    directions = (units[:, None] * combinations).astype(np.float32)
    blocks = [row_indices[rows] for rows in split_range(len(row_indices), max(1, BLOCK_VALUES // len(units)))]
    project = partial(_project_rows, training_set.reader, view, directions)
    return training_set.map_reduce(project, blocks, partial(np.append, axis=0)) - mean @ directions


def _project_rows(
    reader: ScaledViewReader | MemoryReader, view: str, directions: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    return reader.read_vectors(view, RowIndices(row_indices)) @ directions


def _average_sketches(items: ItemSet[RowIndices], sketches: dict[str, np.ndarray]) -> np.ndarray:
    """Return each item's mean sketch in every view, concatenated: shape (items, total sketch width)."""
    view_means = []
    for view, row_sketches in sketches.items():
        rows = items.rows[view]
        means = np.zeros((len(items), row_sketches.shape[1]))
        np.add.at(means, rows.item_indices, row_sketches * rows.weights[:, None])
        view_means.append(means)
    return np.hstack(view_means)


def _link_equal_labels(item_indices: np.ndarray, labels: np.ndarray, max_count: float = np.inf) -> np.ndarray:
    """Return edges (2, edges) that connect the items of each label that occurs at most `max_count` times."""
    order = np.argsort(labels)
    item_indices, labels = item_indices[order], labels[order]
    repeats = np.flatnonzero(labels[1:] == labels[:-1])
    counts = np.searchsorted(labels, labels[repeats], "right") - np.searchsorted(labels, labels[repeats])
    repeats = repeats[counts <= max_count]
    return np.stack([item_indices[repeats], item_indices[repeats + 1]])
