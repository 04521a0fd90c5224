"""Scoring each row against its partners, in a small linear space that was fitted without its group.

The spaces are refitted with each row weighted by its probability of being correct, which sharpens the scores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from comodal.compute.devices import CPU
from comodal.compute.linalg import (
    approximate_top_eigenpairs,
    compute_inverse_root,
    compute_top_eigenpairs,
    normalize_rows,
)
from comodal.fitting.items import ItemSet, RowIndices, RowVectors, concatenate_items, mix_bits
from comodal.fitting.methods.cca import combine_rows
from comodal.fitting.mismatch_detection.mixture import (
    compute_mismatch_probabilities,
    compute_p_values,
    estimate_mismatches,
)
from comodal.fitting.moments import compute_item_means
from comodal.fitting.training_set import MemoryReader, ScaledViewReader, TrainingSet

_FOLD_COUNT = 5
_ROUND_COUNT = 4
# The principal axes of all views together: of two, and of more. Few items support, and get, fewer.
_MAX_PAIR_AXES = 512
_MAX_JOINT_AXES = 384
_AXES_PER_ITEM = 0.3
_MIN_TOTAL_AXES = 96
_MIN_VIEW_AXES = 8
_SHARED_AXES = 96
# Shared axes are weighted by their correlation to one of these powers.
_POWERS = (0.5, 0.85, 1.3, 2.0)
# Added to the diagonal of a sum of products of rows whose mean squared norm is 1.
_RIDGES = (125.0, 25.0, 5.0, 1.0, 0.2)
_MIN_WEIGHT = 1e-3
_MAX_SAMPLE_ROWS = 1 << 15
_READ_ROWS = 2048
_SCORE_ROWS = 1 << 14

# By view, one value a row.
type RowValues = dict[str, np.ndarray]
# By view, the weights (principal axes, shared axes) into one space.
type ViewMaps = dict[str, np.ndarray]
type Reader = ScaledViewReader | MemoryReader


class _FoldSpaces(NamedTuple):
    """Each fold's space and p-values, and the sum of their `compute_losses`."""

    spaces: list[ViewMaps]
    p_values: list[RowValues]
    loss: float


def list_tested_views[Values: np.ndarray](items: ItemSet[Values]) -> list[str]:
    """Return the views whose rows get a score. Of two, those with several vectors an item, or else one."""
    views = list(items.rows)
    if len(views) > 2:
        return views
    varying_views = [
        view
        for view, rows in items.rows.items()
        if np.any((np.diff(rows.item_indices) == 0) & (np.diff(rows.hashes) != 0))
    ]
    return varying_views or views[:1]


def weight_items[Values: np.ndarray](
    items: ItemSet[Values], probabilities: Mapping[str, np.ndarray]
) -> ItemSet[Values]:
    """Apply each row's probability of being correct, which is 1 in a view that `probabilities` lacks.

    An item needs correct rows in two views, so its weight is multiplied by the second highest of its views'
    mean probabilities. A view whose rows are all below half of that leaves the item.
    """
    row_factors = {
        view: np.maximum(probabilities.get(view, np.ones(len(rows.values))), _MIN_WEIGHT)
        for view, rows in items.rows.items()
    }
    mean_factors = {
        view: np.bincount(rows.item_indices, rows.weights * row_factors[view], len(items))
        for view, rows in items.rows.items()
    }
    item_factors = np.sort(list(mean_factors.values()), axis=0)[-2]
    weighted_rows = {}
    for view, rows in items.rows.items():
        weights = rows.weights * row_factors[view] / mean_factors[view][rows.item_indices]
        is_credible = row_factors[view] >= item_factors[rows.item_indices] / 2
        is_retained = np.isin(rows.item_indices, rows.item_indices[is_credible])
        weighted_rows[view] = rows._replace(weights=weights.astype(np.float32)).select(is_retained)
    return replace(items, rows=weighted_rows, weights=items.weights * item_factors)


class MismatchDetector:
    """Fits and applies the scoring spaces of one training set.

    Attributes:
        views: the result of `list_tested_views`.
    """

    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        self.views = list_tested_views(training_set.items)
        # A few large groups can fill one fold, and leave its space nothing to learn from.
        fold_sizes = np.bincount(_hash_into_folds(training_set.items.group_keys))
        self._splits_groups = bool(fold_sizes.max() > len(training_set.items) / 2)
        view_count = len(training_set.view_names)
        total_axes = min(
            _MAX_PAIR_AXES if view_count == 2 else _MAX_JOINT_AXES,
            max(int(_AXES_PER_ITEM * training_set.item_count), _MIN_TOTAL_AXES),
        )
        axis_count = max(total_axes // view_count, _MIN_VIEW_AXES)
        self._axes = {
            view: self._compute_principal_axes(view, axis_count) for view in training_set.view_names
        }
        offsets = accumulate((axes.shape[1] for axes in self._axes.values()), initial=0)
        self._slices = {
            view: slice(*bounds) for view, bounds in zip(self._axes, pairwise(offsets), strict=True)
        }

    def _assign_folds[Values: np.ndarray](self, items: ItemSet[Values]) -> np.ndarray:
        """Return each item's fold index, which is the same for equal items and usually for a group."""
        return _hash_into_folds(items.compute_order_keys() if self._splits_groups else items.group_keys)

    def _compute_principal_axes(self, view: str, axis_count: int) -> np.ndarray:
        """Return a view's scaled axes (width, k). They do not depend on which rows are paired."""
        training_set, moments = self._training_set, self._training_set.moments
        standardize = training_set.is_standardized(view)
        scales = training_set.compute_column_scales(view, moments.compute_variances(view), standardize)
        scales = scales.astype(np.float32)
        if not scales.any():  # a constant view
            return scales[:, None]
        covariance = moments.compute_scatter(view, view).astype(np.float32) * scales * scales[:, None]
        covariance /= moments.get_weight(view, view)

        def draw_start(count: int) -> np.ndarray:
            return combine_rows(training_set.sample_vectors(view, 2 * count) * scales, count)

        _, axes = approximate_top_eigenpairs(covariance, axis_count, 1e-6, CPU, draw_start=draw_start)
        return scales[:, None] * axes

    def project_items(self, items: ItemSet[RowVectors]) -> ItemSet[RowVectors]:
        """Return `items` on each view's centred principal axes."""

        def project(view: str, vectors: RowVectors) -> RowVectors:
            mean = self._training_set.moments.compute_mean(view).astype(np.float32)
            return RowVectors((vectors - mean) @ self._axes[view])

        return items.map_values(project)

    def _read_items(self, items: ItemSet[RowIndices], reader: Reader) -> ItemSet[RowVectors]:
        """Read and project `items` a block at a time."""
        blocks = (block.map_values(reader.read_vectors) for block in items.split_blocks(_READ_ROWS))
        projected_blocks = map(self.project_items, blocks)
        projected = next(projected_blocks)
        for block in projected_blocks:
            projected = concatenate_items(projected, block)
        return projected

    def read_sample(self, item_indices: np.ndarray) -> ItemSet[RowVectors]:
        """Return the first of the training set's `item_indices`, projected, up to a bounded row count."""
        items = self._training_set.items
        row_ends = np.cumsum(items.count_rows().max(axis=0)[item_indices])
        item_count = np.searchsorted(row_ends, _MAX_SAMPLE_ROWS) + 1
        return self._read_items(items[item_indices[:item_count]], self._training_set.reader)

    def fit_spaces(self, sample: ItemSet[RowVectors]) -> tuple[list[ViewMaps], list[ViewMaps]]:
        """Return each fold's space with all of `sample` at full weight, and after the last reweighting."""
        fold_indices = self._assign_folds(sample)
        folds = [sample[np.flatnonzero(fold_indices == index)] for index in range(_FOLD_COUNT)]
        weights = [{view: np.ones(len(fold.rows[view].values)) for view in self.views} for fold in folds]
        round_spaces, ridge_index, power_index = [], 0, 0
        for _ in range(_ROUND_COUNT):
            products = [_compute_products(fold) for fold in map(weight_items, folds, weights, strict=True)]
            total = sum(products)
            fit = partial(self._fit_folds, folds, [total - product for product in products])
            best = fit(_RIDGES[ridge_index], _POWERS[power_index])
            # Cleaner weights need less shrinkage, so the search runs one way.
            for ridge in _RIDGES[ridge_index + 1 :]:
                if (trial := fit(ridge, _POWERS[power_index])).loss >= best.loss:
                    break
                best, ridge_index = trial, ridge_index + 1
            for power in _POWERS[power_index + 1 :]:
                if (trial := fit(_RIDGES[ridge_index], power)).loss >= best.loss:
                    break
                best, power_index = trial, power_index + 1
            spaces, p_values, _ = best
            round_spaces.append(spaces)
            pooled = {view: np.concatenate([values[view] for values in p_values]) for view in self.views}
            if not any(0 < estimate_mismatches(values).fraction < 1 for values in pooled.values()):
                break
            for view, values in pooled.items():
                row_ends = np.cumsum([len(fold.rows[view].values) for fold in folds])
                correct_probabilities = 1 - np.nan_to_num(compute_mismatch_probabilities(values))
                for index, fold_values in enumerate(np.split(correct_probabilities, row_ends[:-1])):
                    weights[index][view] = fold_values
        return round_spaces[0], round_spaces[-1]

    def _fit_folds(
        self,
        folds: Sequence[ItemSet[RowVectors]],
        training_products: Sequence[np.ndarray],
        ridge: float,
        power: float,
    ) -> _FoldSpaces:
        spaces = [self._solve_space(products, ridge, power) for products in training_products]
        p_values = list(map(self.score_rows, folds, spaces, strict=True))
        return _FoldSpaces(spaces, p_values, float(np.nansum(compute_losses(p_values))))

    def _solve_space(self, products: np.ndarray, ridge: float, power: float) -> ViewMaps:
        """Solve ridge CCA from a result of `_compute_products`."""
        whiteners = {}
        for view, view_slice in self._slices.items():
            scatter = products[view_slice, view_slice]
            # The floor outweighs the rounding error of float32 sums.
            whiteners[view] = compute_inverse_root(scatter, max(ridge, 1e-5 * float(np.trace(scatter))))
        if len(whiteners) == 2:  # the same axes as below, from an eigenproblem of half the size
            a, b = whiteners
            cross = whiteners[a].T @ products[self._slices[a], self._slices[b]] @ whiteners[b]
            squares, right_axes = compute_top_eigenpairs(cross.T @ cross, _SHARED_AXES)
            correlations = np.sqrt(squares)
            axes = np.vstack([cross @ right_axes / correlations, right_axes])
        else:
            joint = products.copy()
            for view, view_slice in self._slices.items():
                joint[view_slice] = whiteners[view].T @ joint[view_slice]
                joint[:, view_slice] = joint[:, view_slice] @ whiteners[view]
                joint[view_slice, view_slice] = 0
            correlations, axes = compute_top_eigenpairs(joint, _SHARED_AXES, 1e-3)
        axes = axes * (correlations / correlations[:1]) ** power
        return {view: whiteners[view] @ axes[view_slice] for view, view_slice in self._slices.items()}

    def score_rows(self, items: ItemSet[RowVectors], space: ViewMaps) -> RowValues:
        """Return the p-value of each row of the projected `items`, against its item's other views."""
        items = items.map_values(lambda view, vectors: RowVectors(normalize_rows(vectors @ space[view])))
        means = {view: compute_item_means(rows, len(items)) for view, rows in items.rows.items()}
        total = np.sum(list(means.values()), axis=0)
        p_values = {}
        for view in self.views:
            rows = items.rows[view]
            partners = (total - means[view])[rows.item_indices]
            p_values[view] = compute_p_values(rows.values, partners, rows.item_indices)
        return p_values

    def score_items(
        self, items: ItemSet[RowIndices], reader: Reader, spaces: Sequence[ViewMaps]
    ) -> RowValues:
        """Return the p-value of each row of `items`, in the space that excludes its fold."""
        p_values = {view: np.full(len(items.rows[view].values), np.nan) for view in self.views}
        row_positions = items.map_values(lambda _, row_indices: np.arange(len(row_indices)))
        hash_order = items.compute_hash_order(seed=0)
        fold_indices, row_counts = self._assign_folds(items), items.count_rows().max(axis=0)
        for fold_index in np.unique(fold_indices):
            item_indices = hash_order[fold_indices[hash_order] == fold_index]
            # Blocks are of equal size, because each provides its own random pairs.
            block_count = min(row_counts[item_indices].sum() // _SCORE_ROWS + 1, len(item_indices))
            for block in np.array_split(item_indices, block_count):
                block_values = self.score_rows(self._read_items(items[block], reader), spaces[fold_index])
                block_positions = row_positions[block].rows
                for view, values in block_values.items():
                    p_values[view][block_positions[view].values] = values
        return p_values


def compute_losses(p_values: Sequence[RowValues]) -> np.ndarray:
    """Return the logarithms of all `p_values`, flat. The offset is about the smallest that is resolved."""
    return np.log(np.concatenate([values for by_view in p_values for values in by_view.values()]) + 1e-3)


def _hash_into_folds(keys: np.ndarray) -> np.ndarray:
    return (mix_bits(~keys) % _FOLD_COUNT).astype(np.int64)


def _compute_products(items: ItemSet[RowVectors]) -> np.ndarray:
    """Return the weighted products (axes, axes) of the items' means, concatenated over all views."""
    means = [compute_item_means(rows, len(items)) for rows in items.rows.values()]
    weighted = np.hstack(means) * np.sqrt(items.weights, dtype=np.float32)[:, None]
    return weighted.T @ weighted
