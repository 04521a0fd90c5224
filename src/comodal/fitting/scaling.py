"""How a view's rows are normalised before any method sees them."""

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.fitting.measurements.counts import fit_count_normalizer, holds_counts
from comodal.spaces.projection import Scaler

# Each scaling's transform of a single row, as (exponent, whether to normalise to unit length).
_ROW_TRANSFORMS = {
    "raw": (1.0, False),
    "standard": (1.0, False),
    "unit": (1.0, True),
    "root": (0.7, True),
    "counts": (1.0, True),  # after a CountNormalizer
}
_MIN_SAMPLE_ROWS = 256
_MIN_EMBEDDING_WIDTH = 128


def _compute_deviations(vectors: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, without overflow, and exactly 0 for a constant column."""
    ranges = np.ptp(vectors, axis=0)
    deviations = vectors - vectors[0]
    deviations /= np.where(ranges > 0, ranges, 1)
    deviations -= deviations.mean(axis=0)
    return ranges * np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / len(vectors))


def _infer_scaling(vectors: Matrix) -> str:
    """Return "unit" or "root" for encoder embeddings, and "standard" for measurements in unlike units.

    An embedding is wide, its columns have similar deviations, and it has no large offset. An exponent
    below 1 reduces the heavy tails of non-negative embeddings, such as pooled ReLU features.
    """
    if is_sparse(vectors):
        return "unit"
    all_deviations = _compute_deviations(vectors)
    deviations = all_deviations[all_deviations > 0]
    if len(deviations) < _MIN_EMBEDDING_WIDTH:
        return "standard"
    median = np.median(deviations)
    has_unlike_units = deviations.max() > 30 * median or median > 10 * np.quantile(deviations, 0.05)
    offsets = np.abs(vectors.mean(axis=0)[all_deviations > 0])
    if has_unlike_units or offsets.mean() > 3 * deviations.mean():
        return "standard"
    return "root" if vectors.min() >= 0 else "unit"


def fit_scaler(
    view: View, row_indices: np.ndarray, scaling: str, *, updatable: bool = False
) -> tuple[Scaler, str]:
    """Fit a Scaler to a sample of `row_indices`, and return it with `scaling`, where "auto" is resolved.

    Its centre and scale only condition the arithmetic: methods centre and scale exactly, from the moments.
    An `updatable` space needs a row transform that does not depend on the batch, as that of counts does.
    """
    if scaling not in ("auto", *_ROW_TRANSFORMS):
        raise UnknownNameError("scaling", scaling, ("auto", *_ROW_TRANSFORMS))
    if scaling == "counts" and updatable:
        raise ComodalError("the scaling 'counts' needs all the rows at once; omit --updatable, or use 'root'")
    sample_size = min(len(row_indices), max(_MIN_SAMPLE_ROWS, BLOCK_VALUES // view.width))
    positions = np.linspace(0, len(row_indices) - 1, sample_size).astype(int)
    sample = view.read_rows(np.sort(row_indices[positions]))[0].astype(np.float64)
    if scaling == "auto" and holds_counts(sample):
        scaling = "root" if updatable else "counts"
    elif scaling == "auto" and view.covariates is not None:  # normalising rows would make effects nonlinear
        scaling = "raw" if is_sparse(sample) else "standard"
    elif scaling == "auto":
        scaling = _infer_scaling(sample)
    counts = fit_count_normalizer(view, row_indices) if scaling == "counts" else None
    exponent, normalize = _ROW_TRANSFORMS[scaling]
    zeros = np.zeros(view.width)
    if is_sparse(sample):
        factor = 1 if normalize else 1 / (abs(sample).max() or 1)
        return Scaler(zeros, np.full(view.width, factor), exponent, normalize, counts), scaling
    if normalize:
        sample = Scaler(zeros, np.ones(view.width), exponent, normalize, counts)(sample).astype(np.float64)
    deviations = _compute_deviations(sample)
    scale = 1 / np.where(deviations > 0, deviations, deviations.max() or 1)
    centre = sample[0] + (sample - sample[0]).mean(axis=0)
    if not (np.isfinite(centre).all() and np.isfinite(scale).all()):
        raise ComodalError(f"{view.name} holds values too large or small for float64 sums; rescale it")
    # A centre that float32 holds exactly lets float32 rows be scaled without a slower float64 copy.
    with np.errstate(over="ignore"):
        float32_centre = centre.astype(np.float32)
    centre = np.where(np.abs(float32_centre - centre) * scale < 1e-3, float32_centre, centre)
    return Scaler(centre, scale, exponent, normalize, counts), scaling


def compute_column_scales(scaler: Scaler | None, variances: np.ndarray, standardize: bool) -> np.ndarray:
    """Return factors (width,) that give columns with these `variances` a total variance of 1.

    With `standardize` the columns get equal variances. Otherwise they get back the relative sizes that they
    had before `scaler`, if there is one. A constant column gets the factor 0.
    """
    is_varying = variances > 1e-9 * variances.max()
    scales = is_varying.astype(np.float64)
    if standardize:
        scales /= np.sqrt(np.where(is_varying, variances, 1))
    elif scaler and is_varying.any():
        scales *= scaler.scale[is_varying].min() / scaler.scale
    return scales / (np.sqrt(scales**2 @ variances) or 1)
