"""Detect vectors that cannot come from the encoder that a view was fitted on.

A change of domain moves an encoder's vectors, but keeps at least one of three signatures: the mean direction,
the principal subspace, or the columns' magnitudes. Rows are refused only if they keep none, and the training
rows had a signature to lose. docs/results.md gives the measured error rates.
"""

from itertools import pairwise

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.training_profile import MAX_SUMMARY_ROWS, ViewProfile, to_directions

_MAX_INSPECTED_ROWS = 128
_MIN_TRAINING_ROWS = 30
_MIN_WIDTH = 6
# Fewer distinct rows than this are judged only against training rows in a narrow cone.
_MIN_INSPECTED_ROWS = 8
# Norms of the mean of unit rows: from the first it is a signature, and from the second a cone is narrow.
_MIN_MEAN_NORM, _NARROW_MEAN_NORM = 0.5, 0.85
# The principal subspace is a signature if its fraction of the variance exceeds chance by this much.
_MIN_SUBSPACE_EXCESS = 0.15
# What rows must keep of each signature. Related encoders of one width reached 0.77, 0.5, 2.6 and 0.2.
_MIN_MEAN_RETENTION = 0.8
_MIN_SUBSPACE_RETENTION = 0.55
_MIN_SUBSPACE_RATIO = 3.2
_MIN_MAGNITUDE_CORRELATION = 0.35
# Rows whose mean cosine to a narrow cone's axis is below this are far outside it.
_MIN_CONE_COSINE = 0.35
_FLOAT16_TOLERANCE = 2e-3
# Norms this many times beyond the training rows' range are in another unit.
_MAX_NORM_RATIO = 10


def check_distribution(space: FittedSpace, name: str, data: View) -> None:
    """Raise ComodalError if any shard of raw `data` is unlike the training rows of the view `name`.

    An encoder's record outranks this check, so data that has one is accepted here if the view has one too.
    """
    if space.projections[name].scaler.counts is not None:
        _check_counts(space, name, data)
        return
    profile = space.profiles.get(name)
    if profile is None or not profile.mean.size or profile.row_count < _MIN_TRAINING_ROWS:
        return
    is_recorded = name in space.encoders and not space.encoders[name].get("declared")
    if is_sparse(data.vectors) or not len(data) or (data.effective_encoder and is_recorded):
        return
    shards = [*(data.shard_starts or [(data.name, 0)]), ("", len(data))]
    for (shard_name, start), (_, stop) in pairwise(shards):
        rows = _read_sample(data, start, stop)
        if _has_unexpected_unit_norms(space, name, rows):
            problem = (
                f"has only rows of norm 1, unlike those that {name!r} was fitted on, so it was normalised"
            )
        elif ratio := _find_norm_mismatch(space, name, rows):
            problem = (
                f"has rows of {ratio:.3g} times the {'largest' if ratio > 1 else 'smallest'} norm that "
                f"{name!r} was fitted on, so it was rescaled"
            )
        elif len(rows) and is_out_of_distribution(profile, to_directions(rows)):
            problem = f"is unlike the vectors that {name!r} was fitted on, so it may be from another encoder"
        else:
            continue
        if data.width == space.dim:
            problem += " or already transformed (for a gallery, pass --prepared)"
        raise ComodalError(
            f"{shard_name} {problem}; give that encoder's own vectors, "
            "or go on with --no-check-inputs (check_inputs=False)"
        )


def _check_counts(space: FittedSpace, name: str, data: View) -> None:
    """Refuse negative values. Warn of fractional ones, which may be means of counts or normalised counts."""
    block, _ = data.read_rows(slice(0, _MAX_INSPECTED_ROWS))
    values = block.data if is_sparse(block) else block
    scaling = space.record["settings"]["scaling"]
    is_requested = (scaling if isinstance(scaling, str) else scaling.get(name)) == "counts"
    if (values < 0).any():
        raise ComodalError(
            f"{data.name} has negative values, but {name!r} was fitted on raw counts; "
            "give those, or go on with --no-check-inputs (check_inputs=False)"
        )
    if not is_requested and values.dtype.kind == "f" and (values != values.round()).any():
        log.warning(
            f"{data.name} has fractional values, but {name!r} was fitted on raw counts; "
            "means of counts are valid, and normalised counts are not"
        )


def is_near_training_mean(space: FittedSpace, name: str, row: np.ndarray, squared_norm: float) -> bool:
    """Return True if one finite row (width,) is certain to pass `check_distribution`."""
    profile = space.profiles.get(name)
    if profile is not None and not space.projections[name].scaler.normalize:
        min_norm, max_norm = _get_norm_limits(profile)
        if not min_norm <= squared_norm**0.5 <= max_norm:
            return False
    if profile is None or float(profile.mean @ profile.mean) < _NARROW_MEAN_NORM**2:
        return True
    return float(row @ profile.mean) > _MIN_CONE_COSINE * squared_norm**0.5


def _read_sample(data: View, start: int, stop: int) -> np.ndarray:
    """Return some non-zero rows from `start` to `stop`: evenly spaced, or the first if a file is decoded."""
    step = -((start - stop) // _MAX_INSPECTED_ROWS) if isinstance(data.vectors, np.ndarray) else 1
    if step > 1:
        block, is_present = data.read_rows(np.arange(start, stop, step))
    else:
        block, is_present = data.read_rows(slice(start, min(stop, start + _MAX_INSPECTED_ROWS)))
    return block[is_present & block.any(axis=1)]


def _get_norm_limits(profile: ViewProfile) -> tuple[float, float]:
    return float(profile.min_norm) / _MAX_NORM_RATIO, float(profile.max_norm) * _MAX_NORM_RATIO


def _find_norm_mismatch(space: FittedSpace, name: str, rows: np.ndarray) -> float | None:
    """Return the median norm of `rows` over the nearest training norm, if it is far off and that matters."""
    profile, projection = space.profiles[name], space.projections[name]
    if not len(rows) or projection.scaler.normalize or projection.parts[0].weights is None:
        return None
    # Where norms vary widely, a few rows can be outliers in the same unit.
    if len(rows) < _MIN_INSPECTED_ROWS and profile.max_norm > _MAX_NORM_RATIO * profile.min_norm:
        return None
    with np.errstate(over="ignore"):
        median_norm = float(np.median(np.vecdot(to_directions(rows), rows)))
    min_norm, max_norm = _get_norm_limits(profile)
    if not max_norm:
        return None
    if median_norm > max_norm:
        return median_norm / float(profile.max_norm)
    return median_norm / float(profile.min_norm) if median_norm < min_norm else None


def _has_unexpected_unit_norms(space: FittedSpace, name: str, rows: np.ndarray) -> bool:
    """Return whether `rows` have norm 1 where that changes their vectors or suggests a transform."""
    projection = space.projections[name]
    is_identity = projection.parts[0].weights is None
    is_harmless = projection.scaler.normalize and projection.width != space.dim
    had_unit_norms = abs(float(space.profiles[name].max_norm) - 1) < 0.01
    if len(rows) < _MIN_INSPECTED_ROWS or is_identity or is_harmless or had_unit_norms:
        return False
    if rows.dtype.kind != "f" or np.count_nonzero(rows) <= len(rows):  # one-hot rows have norm 1 as they are
        return False
    with np.errstate(over="ignore", under="ignore"):
        return bool((np.abs(np.linalg.norm(rows, axis=1) - 1) < _FLOAT16_TOLERANCE).all())


def is_out_of_distribution(profile: ViewProfile, rows: np.ndarray) -> bool:
    """Return whether unit `rows` (n, width) have lost every signature of `profile`."""
    width = rows.shape[1]
    mean_norm = float(np.linalg.norm(profile.mean))
    if width < _MIN_WIDTH or mean_norm == 0:
        return False
    direction = profile.mean / mean_norm
    cosines = rows @ direction
    mean_cosine = float(cosines.mean())
    if mean_norm >= 0.2 and mean_cosine >= _MIN_MEAN_RETENTION * mean_norm:
        return False
    is_outside_cone = mean_norm >= _NARROW_MEAN_NORM and mean_cosine < _MIN_CONE_COSINE
    if len(np.unique(cosines.round(9))) < _MIN_INSPECTED_ROWS and not is_outside_cone:
        return False
    if _correlate_magnitudes(profile, rows) >= max(_MIN_MAGNITUDE_CORRELATION, 3 / np.sqrt(width)):
        return False
    if is_outside_cone:
        return True
    observed, expected, chance = _measure_subspace(profile, rows, direction)
    if observed >= _MIN_SUBSPACE_RATIO * chance:
        return False
    # A single class is in effect one direction, whose fraction by chance has this standard deviation.
    chance_deviation = np.sqrt(2 * chance * (1 - chance) / width)
    if expected - chance >= max(_MIN_SUBSPACE_EXCESS, 2 * chance_deviation):
        return observed - chance < _MIN_SUBSPACE_RETENTION * (expected - chance)
    return mean_norm >= _MIN_MEAN_NORM and mean_cosine < _MIN_CONE_COSINE * mean_norm


def _correlate_magnitudes(profile: ViewProfile, rows: np.ndarray) -> float:
    """Return the correlation of the columns' log mean squares in `rows` with those in training."""
    mean_squares = np.stack([np.square(rows).mean(axis=0), profile.variances + profile.mean**2])
    logs = np.log(mean_squares + 1e-12)
    observed, expected = logs - logs.mean(axis=1, keepdims=True)
    return float(observed @ expected / (np.linalg.norm(observed) * np.linalg.norm(expected) + 1e-12))


def _measure_subspace(
    profile: ViewProfile, rows: np.ndarray, direction: np.ndarray
) -> tuple[float, float, float]:
    """Return the fraction of the energy across `direction` that lies on the principal axes.

    The three values are for `rows`, for new rows of the training distribution, and for a random direction.
    """
    width, factors = rows.shape[1], profile.factors
    axis_deviations = np.linalg.norm(factors, axis=1)
    is_significant = axis_deviations > 1e-4 * axis_deviations.max(initial=0)
    axes = factors[is_significant] / axis_deviations[is_significant, None]
    remainder = direction - (axes @ direction) @ axes
    remainder /= max(float(np.linalg.norm(remainder)), 1e-3)
    energy_along = np.square(rows @ direction).sum()
    energy_within = np.square(rows @ axes.T).sum() + np.square(rows @ remainder).sum()
    observed = (energy_within - energy_along) / max(len(rows) - energy_along, 1e-12)
    chance = len(axes) / (width - 1)
    variance_along = np.square(factors @ direction).sum()
    in_sample = (np.square(factors).sum() - variance_along) / max(
        profile.variances.sum() - variance_along, 1e-30
    )
    # Axes also fit noise, whose sample variances reach (1 + sqrt(width / rows))^2 (Marchenko and Pastur).
    inflation = (1 + np.sqrt(width / min(int(profile.row_count), MAX_SUMMARY_ROWS))) ** 2 - 1
    noise_fraction = (1 - in_sample) / (1 - chance)
    return float(observed), float(in_sample - noise_fraction * chance * inflation), chance
