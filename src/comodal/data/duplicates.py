"""Finding rows and items that are exact or near duplicates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse
from comodal.compute.threads import map_in_threads
from comodal.data.view import View

MAX_DUPLICATES = 50
SKETCH_WIDTH = 8
# With more rows than this, one near duplicate is too small a part of the data for a fit to memorise.
MAX_SKETCHED_ROWS = 100_000
# Above this item count a fit memorises little, so the search radius shrinks in proportion.
_MAX_FULL_RADIUS_ITEMS = 10_000
# The distance between two near-duplicate rows, in standard deviations of their whitened sketches.
_MAX_ROW_DISTANCE = 0.1
# How often an item without a duplicate may appear to have one. More would make updates differ from one fit.
_FALSE_POSITIVE_RATE = 1e-7


class RowScan(NamedTuple):
    """One entry for each row of a view.

    Attributes:
        is_present: the row is not missing.
        hashes: of the row's content.
        sketches: a short random projection.
        order_keys: see `compute_order_keys`.
    """

    is_present: np.ndarray
    hashes: np.ndarray
    sketches: np.ndarray
    order_keys: np.ndarray


def concatenate_scans(*scans: RowScan) -> RowScan:
    return RowScan(*map(np.concatenate, zip(*scans, strict=True)))


def scan_rows(view: View, row_slice: slice, sketch_width: int = SKETCH_WIDTH) -> RowScan:
    """Validate, hash and sketch a range of rows. A very long view gets sketches of width 0."""
    sketch_width = sketch_width if len(view) <= MAX_SKETCHED_ROWS else 0
    directions = np.random.default_rng(0).standard_normal((view.width, sketch_width), np.float32)
    block_rows = max(1, BLOCK_VALUES // view.width)

    def scan_block(start: int) -> RowScan:
        block, is_present = view.read_rows(slice(start, min(start + block_rows, row_slice.stop)))
        sketches = np.asarray(block @ directions, np.float64)
        return RowScan(is_present, hash_rows(block), sketches, compute_order_keys(block))

    return concatenate_scans(*map_in_threads(scan_block, range(row_slice.start, row_slice.stop, block_rows)))


def hash_rows(block: Matrix) -> np.ndarray:
    """Return a uint64 hash of each row's values, which does not depend on their dtype."""
    rows: Iterable[np.ndarray]
    if is_sparse(block):
        block = block.sorted_indices()
        entries = np.column_stack([block.indices, block.data]).astype(np.float64)
        rows = np.split(entries, block.indptr[1:-1])
    elif block.dtype == np.float32:
        rows = np.ascontiguousarray(block)
    else:
        with np.errstate(over="ignore"):
            float32_rows = block.astype(np.float32, order="C")
        float64_rows = block.astype(np.float64, order="C")
        is_lossless = (float32_rows == block).all(axis=1)
        rows = ((float32_rows if is_lossless[row] else float64_rows)[row] for row in range(len(block)))
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, block.shape[0])


def compute_order_keys(block: Matrix) -> np.ndarray:
    """Return a uint64 hash of each row's sorted values, which does not depend on the order of the columns.

    A binary row gets 0: its sorted values are only a count, and a split by that would be biased.
    """
    if is_sparse(block):
        rows = [np.sort(row[row != 0]) for row in np.split(block.data.astype(np.float64), block.indptr[1:-1])]
        hashes = (xxh3_64_intdigest(row) if len(row) and row[0] != row[-1] else 0 for row in rows)
        return np.fromiter(hashes, np.uint64, block.shape[0])
    values = np.add(block, 0, dtype=np.result_type(block, np.float32), order="C")  # -0.0 becomes 0.0
    values.sort(axis=1)
    keys = hash_rows(values)
    if values.shape[1] > 2:
        is_extreme = (values[:, 1] == values[:, 0]) | (values[:, 1] == values[:, -1])
        candidates = values[is_extreme]
        is_binary = ((candidates == candidates[:, :1]) | (candidates == candidates[:, -1:])).all(axis=1)
        keys[np.flatnonzero(is_extreme)[is_binary]] = 0
    return keys


def find_components(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component, for undirected edges from `sources` to `targets`."""
    edges = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count))
    return connected_components(edges, directed=False)[1]


def group_near_duplicate_rows(hashes: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """Return a label (rows,) that is equal for rows that differ only by rounding or an encoder's jitter."""
    _, first_occurrences, distinct_indices = np.unique(hashes, return_index=True, return_inverse=True)
    distinct_count = len(first_occurrences)
    if not sketches.shape[1] or distinct_count <= 2 * SKETCH_WIDTH:
        return hashes
    centred = sketches[first_occurrences] - sketches[first_occurrences].mean(axis=0)
    whitened, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    if singular_values[-1] <= 1e-3 * singular_values[0]:  # in fewer dimensions, rows coincide by chance
        return hashes
    from scipy.spatial import KDTree

    radius = _MAX_ROW_DISTANCE / np.sqrt(distinct_count)
    _, neighbours = KDTree(whitened).query(whitened, 6, distance_upper_bound=radius)
    rows, ranks = np.nonzero(neighbours < distinct_count)
    return find_components(rows, neighbours[rows, ranks], distinct_count)[distinct_indices]


def group_near_duplicate_items(hashes: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """Return `hashes` (items,), made equal for items that are far nearer to each other than to the rest.

    This finds augmented copies, and rounded ones in narrow views. In d dimensions, a neighbour is t times
    as far as the next one by chance with a probability of at most t^d.
    """
    distinct_hashes, first_occurrences, distinct_indices = np.unique(
        hashes, return_index=True, return_inverse=True
    )
    distinct_count = len(distinct_hashes)
    if not sketches.shape[1] or distinct_count <= 4 * SKETCH_WIDTH or not np.isfinite(sketches).all():
        return hashes
    centred = sketches[first_occurrences] - sketches[first_occurrences].mean(axis=0)
    whitened, singular_values, _ = np.linalg.svd(
        centred / (abs(centred).max(axis=0) + 1e-300), full_matrices=False
    )
    is_significant = singular_values > 1e-3 * singular_values[0]
    points = whitened[:, is_significant][:, : 2 * SKETCH_WIDTH] * np.sqrt(distinct_count)
    if not points.size:
        return hashes
    rows, neighbours = _find_neighbours(points[:, :SKETCH_WIDTH])
    distances = np.column_stack(
        [np.linalg.norm(points[column] - points[rows], axis=1) for column in neighbours.T]
    )
    sorted_distances = np.sort(distances, axis=1)
    max_ratio = _FALSE_POSITIVE_RATE ** (1 / points.shape[1])
    precedes_gap = sorted_distances[:, :-1] < max_ratio * sorted_distances[:, 1:]
    thresholds = (sorted_distances[:, :-1] * precedes_gap).max(axis=1, keepdims=True)
    positions, ranks = np.nonzero(distances <= thresholds)
    components = find_components(rows[positions], neighbours[positions, ranks], distinct_count)
    _, first_members = np.unique(components, return_index=True)
    return distinct_hashes[first_members][components][distinct_indices]


def _find_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (n,) of the points that have a close neighbour, and their neighbours (n, k).

    A k-d tree is fast only in few dimensions, and within a radius that few points share by chance.
    """
    from scipy.spatial import KDTree

    point_count, width = points.shape
    tree = KDTree(points)
    radius = 1.8 * point_count ** (-1 / width) * min(1, _MAX_FULL_RADIUS_ITEMS / point_count)
    nearest_distances, _ = tree.query(points, [2], distance_upper_bound=radius)
    rows = np.flatnonzero(np.isfinite(nearest_distances))
    _, neighbours = tree.query(points[rows], min(MAX_DUPLICATES, point_count // 2) + 1)
    return rows, neighbours
