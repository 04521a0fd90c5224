"""A training set in each view's principal axes, with a bounded sample of its unpaired rows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from comodal.compute.arrays import Matrix, is_sparse
from comodal.compute.cluster import map_reduce_locally
from comodal.compute.linalg import EPSILON, compute_top_eigenpairs, orthonormalize
from comodal.fitting.items import RowIndices, RowVectors, mix_bits
from comodal.fitting.scaling import compute_column_scales
from comodal.fitting.training_set import ScaledViewReader, TrainingSet, index_vectors

_MAX_UNPAIRED_ROWS = 32_768
_MAX_AXES = 160
_MAX_JOINT_AXES = 640
_MAX_AXIS_SAMPLE_ROWS = 4096
_MAX_AXIS_SAMPLE_VALUES = 1 << 25
_SUBSPACE_ITERATIONS = 3


@dataclass(eq=False, kw_only=True)
class SemiPairedSet(TrainingSet):
    """A training set whose `bases` are whitened principal axes of paired and unpaired rows alike.

    Attributes:
        unpaired_vectors: by view, shape (rows, axes), in the order of `select_unpaired_rows`.
        means, variances: by view, of each axis over both kinds of rows.
    """

    unpaired_vectors: Mapping[str, RowVectors]
    means: Mapping[str, np.ndarray]
    variances: Mapping[str, np.ndarray]

    def sample_vectors(
        self, view: str, max_count: int, excluded_items: np.ndarray | None = None
    ) -> RowVectors:
        """Fill the sample with the last unpaired rows, because hub correction needs more than a few pairs."""
        paired = super().sample_vectors(view, max_count, excluded_items)
        unpaired = self.unpaired_vectors[view]
        count = min(max_count - len(paired), len(unpaired) - count_distractors(len(unpaired)))
        return RowVectors(np.concatenate([paired, unpaired[len(unpaired) - count :]]))


def count_distractors(unpaired_count: int) -> int:
    """Return how many of a view's first unpaired rows join the folds' galleries, and not their training."""
    return min(256, unpaired_count // 4)


def select_unpaired_rows(training_set: TrainingSet, view: str, seed: int) -> RowIndices:
    """Return source indices of distinct unpaired rows that equal no paired row, ordered by a content hash."""
    scan, row_indices = training_set.source_scans[view], training_set.unpaired_rows[view]
    hashes, first_occurrences = np.unique(scan.hashes[row_indices], return_index=True)
    row_indices = row_indices[first_occurrences[~np.isin(hashes, training_set.items.rows[view].hashes)]]
    order_keys = scan.order_keys[row_indices]
    keys = np.where(order_keys == 0, scan.hashes[row_indices], order_keys)
    order = np.argsort(mix_bits(keys + np.uint64(seed)), kind="stable")
    return RowIndices(row_indices[order[:_MAX_UNPAIRED_ROWS]])


def build_semi_paired_set(
    training_set: TrainingSet, unpaired_rows: Mapping[str, RowIndices], shrinkage: float
) -> SemiPairedSet:
    """Read the paired items and `unpaired_rows` from the source views, in new axes.

    The bases of `training_set` cannot serve, because they may span only its paired rows.
    """
    items = training_set.items.map_values(lambda view, _: _find_source_rows(training_set, view))
    ordered_items = items[training_set.hash_order]
    axis_count = min(_MAX_AXES, _MAX_JOINT_AXES // len(items.rows))
    reader = ScaledViewReader(training_set.source_views, training_set.scalers)
    bases, means, variances = {}, {}, {}
    for view, rows in ordered_items.rows.items():
        source = training_set.source_views[view]
        max_rows = _MAX_AXIS_SAMPLE_ROWS
        if not is_sparse(source.vectors) or source.covariate_effects:
            max_rows = int(np.clip(_MAX_AXIS_SAMPLE_VALUES // source.width, 256, max_rows))
        row_indices = np.concatenate([rows.values[: max_rows // 2], unpaired_rows[view]])[:max_rows]
        sample = reader.read_scaled(view, row_indices)
        standardize = training_set.scalings[view] == "standard"
        scales = compute_column_scales(reader.scalers[view], _compute_variances(sample), standardize)
        bases[view] = _compute_whitened_axes(sample, scales.astype(np.float32), axis_count, shrinkage)
        coordinates = sample @ bases[view]
        means[view], variances[view] = coordinates.mean(axis=0), coordinates.var(axis=0)
    reader = ScaledViewReader(training_set.source_views, training_set.scalers, bases)
    indexed_items, memory_reader = index_vectors(items.map_values(reader.read_vectors))
    attributes = {field.name: getattr(training_set, field.name) for field in fields(TrainingSet)}
    attributes |= {"items": indexed_items, "reader": memory_reader, "bases": bases, "stored_moments": None}
    attributes["map_reduce"] = map_reduce_locally
    unpaired_vectors = {view: reader.read_vectors(view, unpaired_rows[view]) for view in bases}
    return SemiPairedSet(**attributes, unpaired_vectors=unpaired_vectors, means=means, variances=variances)


def _find_source_rows(training_set: TrainingSet, view: str) -> RowIndices:
    """Return, for each paired row, the index of a source row with the same content."""
    hashes, first_occurrences = np.unique(training_set.source_scans[view].hashes, return_index=True)
    return RowIndices(first_occurrences[np.searchsorted(hashes, training_set.items.rows[view].hashes)])


def _compute_variances(sample: Matrix) -> np.ndarray:
    if is_sparse(sample):
        return np.asarray(sample.power(2).mean(axis=0) - sample.mean(axis=0) ** 2, np.float64)
    return (sample - sample[0]).var(axis=0).astype(np.float64)


def _compute_whitened_axes(sample: Matrix, scales: np.ndarray, count: int, shrinkage: float) -> np.ndarray:
    """Return at most `count` principal axes (width, k) of `sample * scales`, to apply to unscaled rows.

    Each is divided by the root of its variance plus `shrinkage` times the axes' mean variance. The subspace
    iteration (Halko et al. 2011) starts from combinations of rows, so the column order has no effect.
    """
    row_count, width = sample.shape
    scales = scales[:, None]
    start_shape = row_count, min(count + count // 4, 2 * width)
    coordinates = np.random.default_rng(0).standard_normal(start_shape, np.float32)
    coordinates -= coordinates.mean(axis=0)
    for _ in range(_SUBSPACE_ITERATIONS):
        product = (sample.T @ coordinates * scales).astype(np.float64)
        product /= np.linalg.norm(product, axis=0) + EPSILON
        basis = orthonormalize(product).astype(np.float32) * scales
        coordinates = sample @ basis
        coordinates -= coordinates.mean(axis=0)
    covariance = (coordinates.T @ coordinates).astype(np.float64) / row_count
    variances, axes = compute_top_eigenpairs(covariance, count)
    if not len(variances):  # a constant view
        return np.zeros((width, 1), np.float32)
    whitener = axes / np.sqrt(variances + shrinkage * variances.mean())
    return basis @ whitener.astype(np.float32)
