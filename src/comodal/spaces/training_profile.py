"""What a space's public file records about each view's training rows: hashes, sketches and a distribution.

A fit sets `space.profiles[name] = build_view_profile(...)` for every view. An update or a merge sets it to
`merge_view_profiles(old.profiles.get(name), new_profile)`, and omits the view if that is None.
"""

from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.data.view import View

MAX_HASHES = 8192
MAX_SUMMARY_ROWS = 2048
_MAX_AXES = 32
_MAX_AXIS_VALUES = 1 << 18
_HASHED_COLUMN_COUNT = 64
_MIN_DISTINCT_VALUES = 8
_MAX_SKETCH_WIDTH = 9


class ViewProfile(NamedTuple):
    """One view's training rows, summarised. The field names are stored keys.

    Attributes:
        hashes: the smallest MAX_HASHES distinct values of `hash_rows`, sorted. Fewer means all of them.
        row_count: a 0-D array.
        mean, variances: of the rows at unit norm, shape (width,). Empty for a sparse view.
        factors: their top principal axes, each times its standard deviation, shape (axes, width).
        min_norm, max_norm: 0-D arrays, the least and greatest norm of the sampled rows.
        sketches: `sketch_rows` of the row behind each of `hashes`.
        output_sketches: `sketch_rows` of a sample of the rows' unit vectors in the space.
    """

    hashes: np.ndarray
    row_count: np.ndarray
    mean: np.ndarray
    variances: np.ndarray
    factors: np.ndarray
    min_norm: np.ndarray
    max_norm: np.ndarray
    sketches: np.ndarray
    output_sketches: np.ndarray = np.empty((0, 0), np.float32)


def build_view_profile(
    view: View,
    rows: np.ndarray | None = None,
    hashes: np.ndarray | None = None,
) -> ViewProfile:
    """Profile a view's raw, unscaled rows in one pass. The result does not depend on their order.

    Args:
        view: the training data. Missing rows are skipped.
        rows: the sorted indices of the rows that are fitted on; all by default.
        hashes: `hash_rows` of `rows`, which must then all be present. It saves a pass over the view.
    """

    selections: list[slice | np.ndarray]
    if rows is None or len(rows) == len(view):
        rows, selections = np.arange(len(view)), [*view.split_rows()]
    else:
        selections = [rows[part] for part in split_range(len(rows), max(1, BLOCK_VALUES // view.width))]
    if hashes is None:
        scans = [(hash_rows(block), is_present) for block, is_present in map(view.read_rows, selections)]
        scans.append((np.empty(0, np.uint64), np.empty(0, bool)))  # there may be no rows
    else:
        scans = [(hashes, np.ones(len(hashes), bool))]
    row_hashes, is_present = map(np.concatenate, zip(*scans, strict=True))
    distinct_hashes, first_indices = np.unique(row_hashes[is_present], return_index=True)
    mean, variances, factors = np.empty(0), np.empty(0), np.empty((0, 0), np.float32)
    norms = np.zeros(1)
    if len(first_indices) and not is_sparse(view.vectors):
        sample_size = min(MAX_SUMMARY_ROWS, max(64, BLOCK_VALUES // view.width))
        sample_rows = rows[is_present][first_indices[:sample_size]]
        raw_sample = view.read_rows(np.sort(sample_rows))[0][sample_rows.argsort().argsort()]
        sample = to_directions(raw_sample)
        norms = np.vecdot(sample, raw_sample)
        mean, variances = sample.mean(axis=0), sample.var(axis=0)
        factors = _compute_factors((sample - mean) / np.sqrt(len(sample)), len(sample))
    hashed_rows = rows[is_present][first_indices[:MAX_HASHES]]
    read_order = hashed_rows.argsort()
    sketches = np.empty((len(hashed_rows), _get_sketch_width(view.width)), np.float32)
    block_rows = MAX_HASHES if is_sparse(view.vectors) else max(1, BLOCK_VALUES // view.width)
    for part in split_range(len(hashed_rows), block_rows):
        sketches[read_order[part]] = sketch_rows(view.read_rows(hashed_rows[read_order[part]])[0])
    return ViewProfile(
        distinct_hashes[:MAX_HASHES],
        np.array(len(distinct_hashes)),
        mean,
        variances,
        factors,
        np.array(norms.min()),
        np.array(norms.max()),
        sketches,
    )


def merge_view_profiles(first: ViewProfile | None, second: ViewProfile | None) -> ViewProfile | None:
    """Return the profile of both sets of rows, or None if either is None, as it is for a format-1 space."""
    if first is None or second is None:
        return None
    hashes, indices = np.unique(np.concatenate([first.hashes, second.hashes]), return_index=True)
    hashes = hashes[:MAX_HASHES]
    sketches = np.concatenate([first.sketches, second.sketches])[indices[:MAX_HASHES]]
    row_count = np.array(first.row_count + second.row_count)
    if not (first.mean.size and second.mean.size):
        return max(first, second, key=lambda part: part.mean.size)._replace(
            hashes=hashes, row_count=row_count, sketches=sketches
        )
    weight = float(second.row_count / row_count)
    shift = (second.mean - first.mean) * np.sqrt(weight * (1 - weight))
    mean = (1 - weight) * first.mean + weight * second.mean
    variances = (1 - weight) * first.variances + weight * second.variances + shift**2
    deviations = np.vstack([np.sqrt(1 - weight) * first.factors, np.sqrt(weight) * second.factors, shift])
    factors = _compute_factors(deviations, int(row_count))
    min_norm = np.array(min(first.min_norm, second.min_norm))
    max_norm = np.array(max(first.max_norm, second.max_norm))
    return ViewProfile(hashes, row_count, mean, variances, factors, min_norm, max_norm, sketches)


def _get_sketch_width(width: int) -> int:
    """Return how many values a sketch has: at most half of a row's, so that they determine no row."""
    return min(_MAX_SKETCH_WIDTH, width // 2)


def sketch_rows(block: Matrix, include_norm: bool = True) -> np.ndarray:
    """Return a few float32 values (rows, k) in [0, 1) that rounding a row changes only slightly.

    They are random projections of the row's direction, modulo 1. With `include_norm`, the first is the
    logarithm of its norm instead. Stored sketches depend on the projections, so those may not change.
    """
    width = block.shape[1]
    block = block.astype(np.result_type(block.dtype, np.float32), copy=False)
    directions = np.random.RandomState(0).standard_normal((width, _get_sketch_width(width)))
    with np.errstate(all="ignore"):
        squared_norms = block.multiply(block).sum(axis=1) if is_sparse(block) else np.vecdot(block, block)
        norms = np.sqrt(np.asarray(squared_norms, np.float64)).reshape(-1, 1)
        values = (block @ directions.astype(block.dtype)) / norms
        if include_norm:
            values[:, :1] = np.log(norms)
    fractions = np.nan_to_num(values, posinf=0, neginf=0) % 1
    return fractions.astype(np.float32) % 1  # a fraction can round up to 1


def to_directions(block: np.ndarray) -> np.ndarray:
    """Return dense rows of any magnitude at unit norm, in float64. A zero row stays zero."""
    rows = block.astype(np.float64)
    rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), np.finfo(np.float64).tiny)
    rows /= np.maximum(np.sqrt(np.vecdot(rows, rows)), 1)[:, None]
    return rows


def _compute_factors(deviations: np.ndarray, row_count: int) -> np.ndarray:
    """Return F (axes, width) with F'F close to deviations' deviations, by subspace iteration.

    There are at most a quarter as many axes as training rows, so that they determine no row.
    """
    width = deviations.shape[1]
    axis_count = min(_MAX_AXES, row_count // 4, width // 2, _MAX_AXIS_VALUES // width)
    deviations = deviations.astype(np.float32)
    basis = np.random.default_rng(0).standard_normal((width, axis_count + 8), np.float32)
    for _ in range(2):
        scores = np.linalg.qr(deviations @ basis).Q
        basis = deviations.T @ scores
    _, singular_values, axes = np.linalg.svd(basis.T, full_matrices=False)
    return (singular_values[:, None] * axes)[:axis_count]


def hash_rows(block: Matrix) -> np.ndarray:
    """Return a uint64 hash of each finite row, the same in any float type and in sparse or dense form.

    A row is known by some evenly spaced columns in float16, or if those hold too few distinct values, by all
    its columns in float32.
    """
    width = block.shape[1]
    columns = np.linspace(0, width - 1, min(width, _HASHED_COLUMN_COUNT)).astype(np.int64)
    values = block[:, columns].toarray() if is_sparse(block) else block[:, columns]
    with np.errstate(over="ignore"):
        codes = values.astype(np.float32).astype(np.float16).view(np.uint16).astype(np.uint32)
    codes[codes == 0x8000] = 0  # negative zero
    hashes = codes @ _mix_bits(np.arange(len(columns)))
    codes.sort(axis=1)
    is_ambiguous = (codes[:, 1:] != codes[:, :-1]).sum(axis=1) + 1 < _MIN_DISTINCT_VALUES
    if is_ambiguous.any():
        hashes[is_ambiguous] = _hash_whole_rows(block[np.flatnonzero(is_ambiguous)])
    return _mix_bits(hashes)


def _hash_whole_rows(block: Matrix) -> np.ndarray:
    multipliers = _mix_bits(np.arange(block.shape[1]) + _HASHED_COLUMN_COUNT)
    with np.errstate(over="ignore"):
        values = (block.data if is_sparse(block) else block).astype(np.float32) + np.float32(0)
    codes = values.view(np.uint32).astype(np.uint64)
    if is_sparse(block):
        return type(block)((codes, block.indices, block.indptr), block.shape) @ multipliers
    if block.dtype.itemsize > 4:
        # Under a large offset or an extreme unit, float32 would make different rows equal.
        exact = block.astype(np.float64) + 0.0
        peaks = np.abs(exact).max(axis=1)
        needs_float64 = (np.ptp(exact, axis=1) < 1e-4 * peaks) | (peaks < 1e-30) | (peaks > 1e30)
        needs_float64 &= (values != exact).any(axis=1)
        codes[needs_float64] = _mix_bits(exact[needs_float64].view(np.uint64))
    return codes @ multipliers


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's output function. Stored hashes depend on it, so it may not change."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
