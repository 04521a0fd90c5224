"""Recognising raw counts, such as reads of genes or occurrences of words, and fitting their normalisation."""

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.spaces.projection import CountNormalizer

# In fewer columns, a row's total is more likely a measurement than a sequencing depth.
_MIN_WIDTH = 32
_MAX_BINARY_DENSITY = 0.05
_MAX_SATURATED_FRACTION = 0.01
_MIN_SKEWNESS = 0.4
_MAX_SAMPLE_ROWS = 32_768
# The pseudo-count of a column's frequency, relative to the mean frequency. It bounds rare columns' weights.
_FREQUENCY_SMOOTHING = 0.25


def holds_counts(sample: Matrix) -> bool:
    """Return whether `sample` holds non-negative integers that are distributed as counts.

    Counts have no upper limit, and a long right tail, unlike pixels, ratings and genotypes. Counts that are
    mostly 0 or 1 may have been clipped, so for them it suffices that the rows' totals vary.
    """
    values = sample.data if is_sparse(sample) else sample
    if sample.shape[1] < _MIN_WIDTH or not values.any():
        return False
    if any((part != np.abs(part.round())).any() for part in (values[:1], values)):  # one row usually decides
        return False
    values, totals = values[values > 0], np.asarray(sample.sum(axis=1)).ravel()
    if not np.ptp(totals) or values.max() > 2**32:
        return False
    if len(values) < _MAX_BINARY_DENSITY * np.prod(sample.shape) and np.median(values) == 1:
        return True
    if np.mean(values == values.max()) > _MAX_SATURATED_FRACTION:
        return False
    if is_sparse(sample):
        sample = sample[:, :: -(-np.prod(sample.shape) // BLOCK_VALUES)].toarray()
    deviations = sample - sample.mean(axis=0)
    deviations = deviations[:, deviations.any(axis=0)]
    skewnesses = (deviations**3).mean(axis=0) / deviations.std(axis=0) ** 3
    return len(skewnesses) > 0 and bool(np.median(skewnesses) > _MIN_SKEWNESS)


def fit_count_normalizer(view: View, row_indices: np.ndarray) -> CountNormalizer:
    """Return the median total of the first `row_indices`, and each column's root inverse frequency there."""
    row_indices = np.sort(row_indices[:_MAX_SAMPLE_ROWS])
    totals, frequencies = [], np.zeros(view.width)
    block_rows = _MAX_SAMPLE_ROWS if is_sparse(view.vectors) else max(1, BLOCK_VALUES // view.width)
    for part in split_range(len(row_indices), block_rows):
        block, _ = view.read_rows(row_indices[part])
        if block.min() < 0:
            raise ComodalError(f"{view.name} has negative values, so not counts; give another --scaling")
        totals.append(np.asarray(block.sum(axis=1, dtype=np.float64)).ravel())
        frequencies += np.asarray((block > 0).sum(axis=0)).ravel()
    weights = (frequencies / (frequencies.mean() or 1) + _FREQUENCY_SMOOTHING) ** -0.5
    return CountNormalizer(np.array(np.median(np.concatenate(totals)) or 1.0), weights.astype(np.float32))
