"""Pairs as a mixture: mismatched ones score like random pairs, so their p-values are uniform.

The mismatched fraction is Storey's (2002) estimate, and a pair's probability of being mismatched is its local
false discovery rate (Efron et al. 2001).
"""

from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import normalize_rows
from comodal.spaces.hubness import DEFAULT_SHARPNESS, DEFAULT_STRENGTH

_REFERENCE_ROWS = 256
# The bins of the p-values' density. They are narrow near 0, where the correct pairs are.
_BIN_EDGES = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 1])
# Mismatches are distinguishable if this fraction of the correct pairs is significant at this level.
# Uniformly weak alignment with Gaussian scores then shows as a mismatched fraction below `MIN_FRACTION`.
_MIN_POWER = 0.7
_SIGNIFICANCE_LEVEL = 0.05
# Discounting a smaller fraction changes a space by less than held-out items can measure.
MIN_FRACTION = 0.05


class MismatchEstimate(NamedTuple):
    """The mismatched fraction of `pair_count` pairs.

    If not `is_distinguishable`, many correct pairs also score like random ones, and `fraction` is only an
    upper bound.
    """

    fraction: float
    is_distinguishable: bool
    pair_count: int

    @property
    def is_substantial(self) -> bool:
        """Whether the fraction exceeds `MIN_FRACTION` by more than its standard error."""
        variance = self.fraction * (2 - self.fraction) / max(self.pair_count, 1)
        return bool(self.fraction - variance**0.5 > MIN_FRACTION)

    def describe(self, subject: str = "the pairs") -> str:
        """Return the estimate as a clause about `subject`."""
        if self.is_distinguishable and self.fraction > MIN_FRACTION and not self.is_substantial:
            return (
                f"no mismatch is evident among {subject}, but {self.pair_count:,} are too few to rule any out"
            )
        if self.is_distinguishable:
            return f"an estimated {self.fraction:.0%} of {subject} are mismatched"
        if round(self.fraction, 2) == 0:
            return f"no mismatch is evident among {subject}, but their alignment is too weak to rule any out"
        return (
            f"up to {self.fraction:.0%} of {subject} score like random pairs, "
            "but mismatches cannot be told apart from weak alignment here"
        )


def compute_p_values(rows: np.ndarray, partners: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
    """Return, for each pair of `rows` and `partners` (n, dim), the fraction of random pairs that outscore it.

    A score is the cosine less half of each side's hub penalty. Random pairs join different `item_indices`
    (n,), and without any the result (n,) is NaN.
    """
    references = np.linspace(0, len(rows) - 1, min(len(rows), _REFERENCE_ROWS)).astype(np.int64)
    is_random = item_indices[:, None] != item_indices[references]
    if not len(rows) or not is_random.any(axis=1).all():
        return np.full(len(rows), np.nan)
    rows, partners = normalize_rows(rows), normalize_rows(partners)
    row_cosines = rows @ partners[references].T
    row_penalties = _compute_half_penalties(row_cosines, is_random)
    partner_penalties = _compute_half_penalties(partners @ rows[references].T, is_random)
    scores = np.vecdot(rows, partners) - row_penalties - partner_penalties
    random_scores = row_cosines[references] - row_penalties[references, None] - partner_penalties[references]
    null_scores = np.sort(random_scores[is_random[references]])
    # Scores within rounding error tie, as those of a view of classes do, and a tie counts as a half.
    lower_counts = np.searchsorted(null_scores, scores - 1e-6) + np.searchsorted(null_scores, scores + 1e-6)
    return 1 - lower_counts / (2 * len(null_scores))


def _compute_half_penalties(cosines: np.ndarray, is_random: np.ndarray) -> np.ndarray:
    """Return half the hub penalty (n,) from `cosines` (n, references), without each row's own partners."""
    mean_exponentials = np.exp(DEFAULT_SHARPNESS * cosines).mean(axis=1, where=is_random)
    return (0.5 * DEFAULT_STRENGTH / DEFAULT_SHARPNESS) * np.log(mean_exponentials)


def estimate_mismatches(p_values: np.ndarray) -> MismatchEstimate:
    """Estimate the mismatched fraction as twice that of the `p_values` from 0.5 up. NaN is ignored."""
    p_values = p_values[~np.isnan(p_values)]
    if not len(p_values):
        return MismatchEstimate(1.0, False, 0)
    fraction = min(2 * float(np.mean(p_values >= 0.5)), 1.0)
    significant_correct_fraction = np.mean(p_values < _SIGNIFICANCE_LEVEL) - _SIGNIFICANCE_LEVEL * fraction
    # The margin keeps unrelated views, whose correct fraction is only noise, from passing.
    correct_fraction = max(1 - fraction, 3 / len(p_values) ** 0.5 if fraction > 0.5 else 0)
    is_distinguishable = significant_correct_fraction >= _MIN_POWER * correct_fraction
    # The correct pairs that are not significant must also be too few to account for the fraction.
    if fraction > MIN_FRACTION and 1 - fraction - significant_correct_fraction > fraction:
        return MismatchEstimate(fraction, False, len(p_values))
    return MismatchEstimate(fraction, bool(is_distinguishable), len(p_values))


def compute_mismatch_probabilities(p_values: np.ndarray) -> np.ndarray:
    """Return each pair's probability (n,) of being mismatched, which rises with its p-value. NaN stays."""
    from scipy.optimize import isotonic_regression  # a slow import, which a fit to clean pairs does not need

    estimate = estimate_mismatches(p_values)
    bin_widths = np.diff(_BIN_EDGES)
    counts, _ = np.histogram(p_values[~np.isnan(p_values)], _BIN_EDGES)
    densities = isotonic_regression(counts / bin_widths, weights=bin_widths, increasing=False).x
    # One pseudo-count in the last bin keeps empty bins from dividing by zero.
    null_density = estimate.fraction * estimate.pair_count + 2
    probabilities = null_density / np.maximum(densities, null_density)
    return np.interp(p_values, _BIN_EDGES[:-1] + bin_widths / 2, probabilities)
