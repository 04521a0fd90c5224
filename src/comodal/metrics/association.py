"""The correlation between views on each axis of a space, and its permutation test."""

from collections.abc import Sequence
from itertools import combinations
from math import ceil

import numpy as np

from comodal.compute.linalg import EPSILON

PERMUTATION_COUNT = 999
# With fewer groups, permuting whole groups has too little power to find even a strong correlation.
MIN_PERMUTED_GROUPS = 20
# In cross-validation each pair of items enters the statistic twice, once with each as the held-out one. That
# multiplies its null variance by 1 to 2. benchmarks/quality/analysis.py measures the level at the midpoint.
CROSS_VALIDATION_VARIANCE_FACTOR = 1.5
_BLOCK_ITEMS = 32
_MIN_BLOCK_PERMUTATIONS = 8
_MAX_PERMUTED_VALUES = 1 << 22
_MIN_DEVIATION = 1e-6


def measure_association(
    coordinates: Sequence[np.ndarray], groups: np.ndarray, variance_factor: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return each axis's mean correlation over the pairs of views, and its p-value, both of shape (axes,).

    The p-value is one-sided, and is corrected across axes by the null distribution of their maximum
    (Westfall and Young 1993). A constant axis gets NaN for both.

    Args:
        coordinates: for each view, held-out items (items, axes) in a random order. A missing row is NaN.
        groups: a key for each item. Whole groups are permuted or, if there are few, the items within each.
        variance_factor: by how much any other dependence between items multiplies the null variance.
    """
    correlations, _ = _correlate([_standardize(rows) for rows in coordinates])
    group_indices = index_by_first_occurrence(groups)
    group_count = int(group_indices.max()) + 1
    means = [average_rows(rows, group_indices, group_count) for rows in coordinates]
    if group_count >= MIN_PERMUTED_GROUPS or 2 * group_count > len(groups):
        units, strata = means, np.zeros(group_count, np.int64)
    else:
        units = [rows - mean[group_indices] for rows, mean in zip(coordinates, means, strict=True)]
        strata = group_indices
    units = [_standardize(rows) for rows in units]
    _, variance_ratios = _correlate(units)
    observed, permuted = _compute_permuted_sums(units, strata)
    statistics = observed / np.sqrt(variance_ratios * variance_factor)
    exceedance_counts = (permuted.max(axis=1)[:, None] >= statistics - 1e-4).sum(axis=0)
    p_values = (1 + exceedance_counts) / (1 + PERMUTATION_COUNT)
    return correlations, np.where(np.isnan(correlations), np.nan, p_values)


def index_by_first_occurrence(keys: np.ndarray) -> np.ndarray:
    """Replace `keys` by 0, 1, 2... in the order in which the distinct keys first occur."""
    _, first_positions, indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_positions.argsort().argsort()[indices]


def average_rows(rows: np.ndarray, items: np.ndarray, item_count: int) -> np.ndarray:
    """Return each item's mean (item_count, width), where `rows[i]` is NaN or belongs to `items[i]`.

    An item without a row gets NaN.
    """
    is_present = ~np.isnan(rows[:, 0])
    rows, items = rows[is_present], items[is_present]
    row_counts = np.bincount(items, minlength=item_count)
    means = np.zeros((item_count, rows.shape[1]), np.float32)
    means[items] = rows
    is_repeated = row_counts[items] > 1  # only these take the much slower np.add.at
    means[items[is_repeated]] = 0
    np.add.at(
        means, items[is_repeated], rows[is_repeated] / row_counts[items[is_repeated], None].astype(np.float32)
    )
    means[row_counts == 0] = np.nan
    return means


def _standardize(rows: np.ndarray) -> np.ndarray:
    """Standardise each column over the rows that are present. A constant column becomes zero."""
    present_rows = rows[~np.isnan(rows[:, 0])]
    if not len(present_rows):
        return rows
    deviations = present_rows.std(axis=0)
    return (rows - present_rows.mean(axis=0)) / np.where(deviations > _MIN_DEVIATION, deviations, np.inf)


def _correlate(views: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each axis's correlation, and its products' mean square over that of Gaussian ones, at least 1.

    That ratio exceeds 1 where an item's magnitudes agree between views although its signs may not, as they
    do once vectors are normalised. Permutations would then underestimate the statistic's variance.
    """
    product_sums, norm_products, squared_products = np.zeros((3, views[0].shape[1]))
    pair_count = 0
    for left, right in combinations(views, 2):
        is_shared = ~np.isnan(left[:, 0] + right[:, 0])
        left, right = left[is_shared], right[is_shared]
        products = left * right
        product_sums += products.sum(axis=0)
        squared_products += np.square(products).sum(axis=0)
        norm_products += np.linalg.norm(left, axis=0) * np.linalg.norm(right, axis=0)
        pair_count += len(products)
    correlations = product_sums / (norm_products + EPSILON)
    variance_ratios = squared_products / max(pair_count, 1) / (1 + 2 * correlations**2)
    return np.where(norm_products > 0, correlations.clip(-1, 1), np.nan), np.maximum(variance_ratios, 1)


def _compute_permuted_sums(views: Sequence[np.ndarray], strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of products between views (axes,), and the same under permutations within `strata`.

    Items are permuted within small blocks, and each of the `PERMUTATION_COUNT` results combines one
    permutation of every block. So a few permutations of each block give many of the whole.
    """
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    blocks = [block for items in members for block in np.array_split(items, ceil(len(items) / _BLOCK_ITEMS))]
    draw_count = int(
        np.clip(_MAX_PERMUTED_VALUES // views[0].size, _MIN_BLOCK_PERMUTATIONS, PERMUTATION_COUNT)
    )
    axis_count = views[0].shape[1]
    observed = np.zeros(axis_count, np.float32)
    permuted = np.zeros((PERMUTATION_COUNT, axis_count), np.float32)
    for block in blocks:
        totals = np.zeros((1 + draw_count, len(block), axis_count), np.float32)
        squares = np.zeros(axis_count, np.float32)
        for view_index, view in enumerate(views):
            is_present = ~np.isnan(view[block, 0])
            rows = np.where(is_present[:, None], view[block], 0)
            squares += np.square(rows).sum(axis=0)
            if view_index == 0:
                totals += rows
                continue
            orders = np.tile(np.arange(len(block)), (1 + draw_count, 1))  # the first stays the identity
            orders[1:, is_present] = rng.permuted(orders[1:, is_present], axis=1)
            totals += rows[orders]
        sums = (np.einsum("pia,pia->pa", totals, totals) - squares) / 2
        observed += sums[0]
        permuted += sums[1 + rng.permutation(PERMUTATION_COUNT) % draw_count]
    return observed, permuted
