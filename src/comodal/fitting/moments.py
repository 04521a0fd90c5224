"""Sums and cross-products of paired rows. They add, so one accumulator serves batches, streams and merges."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.arrays import DeviceArray, split_range
from comodal.compute.devices import CPU, Device
from comodal.compute.linalg import compute_gram, multiply
from comodal.fitting.items import ItemRows, ItemSet, RowVectors

# Up to this width, float64 products cost little more than float32 ones.
MAX_FLOAT64_WIDTH = 256
# The float64 temporaries of this many rows stay in the CPU cache.
_CACHED_ROWS = 64


@dataclass(frozen=True, eq=False)
class Moments:
    """For each pair of views (a, b), including a = b: the weighted sum of [x_a, 1]' [x_b, 1], in float64.

    A block has shape (width_a + 1, width_b + 1). Its last row and column hold the sums, and its last entry
    the total weight. An item in k views gives each of them its weight once, and each of its pairs
    1 / (k - 1) of it, so cross-products stay bounded by the views' own, whichever rows are missing.
    """

    blocks: dict[tuple[str, str], np.ndarray]

    @classmethod
    def from_items(cls, items: ItemSet[RowVectors], device: Device = CPU) -> Moments:
        """Compute the moments of `items`. An item's several rows in a view pair through their mean.

        The blocks stay on `device`, where they can be added, until `to_numpy` is called.
        """
        if max(rows.values.shape[1] for rows in items.rows.values()) <= MAX_FLOAT64_WIDTH:
            items = items.map_values(lambda _, vectors: RowVectors(vectors.astype(np.float64)))
        blocks = {}
        for view, rows in items.rows.items():
            row_weights = items.weights[rows.item_indices] * rows.weights
            blocks[view, view] = _compute_block(rows.values, rows.values, row_weights, device)
        presence = items.count_rows() > 0
        pair_weights = items.weights / np.maximum(presence.sum(axis=0) - 1, 1)
        means = {view: compute_item_means(rows, len(items)) for view, rows in items.rows.items()}
        for (a, is_in_a), (b, is_in_b) in combinations(zip(items.rows, presence, strict=True), 2):
            blocks[a, b] = _compute_block(means[a], means[b], pair_weights * (is_in_a & is_in_b), device)
        return cls(blocks)

    def to_numpy(self, device: Device) -> Moments:
        return Moments({pair: device.to_numpy(block) for pair, block in self.blocks.items()})

    def __add__(self, other: Moments) -> Moments:
        return Moments({pair: block + other.get_block(*pair) for pair, block in self.blocks.items()})

    def __sub__(self, other: Moments) -> Moments:
        return Moments({pair: block - other.get_block(*pair) for pair, block in self.blocks.items()})

    @property
    def widths(self) -> dict[str, int]:
        return {a: len(block) - 1 for (a, b), block in self.blocks.items() if a == b}

    def get_block(self, a: str, b: str) -> np.ndarray:
        return self.blocks[a, b] if (a, b) in self.blocks else self.blocks[b, a].T

    def get_weight(self, a: str, b: str) -> float:
        """Return the total weight of the items that are in both views."""
        return float(self.get_block(a, b)[-1, -1])

    def compute_mean(self, view: str, partner: str | None = None) -> np.ndarray:
        """Return a view's mean (width,), over all its items or over those shared with the view `partner`."""
        block = self.get_block(view, partner or view)
        return block[:-1, -1] / (block[-1, -1] or 1)

    @cached_property
    def pair_weights(self) -> np.ndarray:
        """`get_weight` for every two views, shape (views, views)."""
        views = list(self.widths)
        return np.array([[self.get_weight(a, b) for b in views] for a in views])

    @cached_property
    def mean_offsets(self) -> dict[str, np.ndarray]:
        """By view, its mean over the items shared with each view, less its own mean: shape (views, width)."""
        views = list(self.widths)
        return {a: np.stack([self.compute_mean(a, b) for b in views]) - self.compute_mean(a) for a in views}

    def compute_scatter(self, a: str, b: str, dtype: type[np.floating] = np.float64) -> np.ndarray:
        """Return the centred sum of products (width_a, width_b), over the items that are in both views."""
        block, mean = self.get_block(a, b), self.compute_mean(a, b)
        scatter = np.empty((len(mean), block.shape[1] - 1), dtype)
        for rows in split_range(len(mean), _CACHED_ROWS):
            scatter[rows] = block[rows, :-1] - np.outer(mean[rows], block[-1, :-1])
        return scatter

    def compute_variances(self, view: str) -> np.ndarray:
        """Return each column's variance (width,), which is exactly 0 for a constant column."""
        mean_squares = np.diag(self.get_block(view, view))[:-1] / (self.get_weight(view, view) or 1)
        variances = mean_squares - self.compute_mean(view) ** 2
        # Subtracting the mean, or a fold's moments, leaves rounding errors up to this size.
        rounding_error = np.maximum(1e-6 * mean_squares, 1e-9 * variances.max())
        return np.where(variances > rounding_error, variances, 0)

    def apply_affine(self, transforms: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Moments:
        """Return the moments of x * factor + shift, where `transforms` holds each view's (factor, shift)."""

        def transform_rows(block: np.ndarray, view: str) -> np.ndarray:
            factor, shift = transforms[view]
            return np.vstack([block[:-1] * factor[:, None] + np.outer(shift, block[-1]), block[-1]])

        return Moments(
            {(a, b): transform_rows(transform_rows(block.T, b).T, a) for (a, b), block in self.blocks.items()}
        )


def compute_item_means(rows: ItemRows[RowVectors], item_count: int) -> np.ndarray:
    """Return each item's weighted mean vector (items, width), or zeros for an item without rows."""
    row_count = len(rows.item_indices)
    if row_count == item_count and (rows.weights == 1).all():
        return rows.values
    averaging = csr_array((rows.weights, (rows.item_indices, np.arange(row_count))), (item_count, row_count))
    return averaging.astype(rows.values.dtype) @ rows.values


def _compute_block(left: np.ndarray, right: np.ndarray, weights: np.ndarray, device: Device) -> DeviceArray:
    """Return [left, 1]' diag(weights) [right, 1]. BLAS does half the work when `left` is `right`."""
    is_uniform = len(weights) > 0 and weights.min() == weights.max()
    root_weights = np.ones_like(weights) if is_uniform else np.sqrt(weights)
    device_roots = device.from_numpy(root_weights.astype(left.dtype))

    def weight_rows(vectors: np.ndarray) -> DeviceArray:
        device_vectors = device.from_numpy(vectors)
        return device_vectors if is_uniform else device_vectors * device_roots[:, None]

    weighted_left = weight_rows(left)
    weighted_right = weighted_left if left is right else weight_rows(right)
    product = compute_gram(weighted_left) if left is right else multiply(weighted_left.T, weighted_right)
    xp = device.xp
    block = xp.empty((left.shape[1] + 1, right.shape[1] + 1), dtype=xp.float64, device=device_roots.device)
    block[:-1, :-1] = product
    block[:-1, -1] = device_roots @ weighted_left
    block[-1, :-1] = device_roots @ weighted_right
    block[-1, -1] = 0
    if is_uniform and weights[0] != 1:
        block *= float(weights[0])
    block[-1, -1] = float(weights.sum(dtype=np.float64))
    return block
