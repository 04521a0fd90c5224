"""Combine the classifier's score and the count model's into a probability.

One logistic regression combines them, and a second bends its log-odds, which are too high in the middle of
their range. All labels share the few coefficients, so some hundreds of held-out scenes determine them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import apply_logistic
from comodal.compute.logistic import fit_logistic

_COMPETITOR_SHARPNESS = 5
_COMPETITOR_SCORE_RANGE = (-3, 1.5)  # keeps the float32 difference of exponentials accurate
_PROBABILITY_RANGE = (1e-6, 0.998)
_LINK_KNOT = 2.5
_MIN_SLOPE = 0.01  # breaks ties
_TOLERANCE = 1e-6
# Nearly all pairs of a scene and a label are clear negatives. About this many of those are fitted.
_MAX_CLEAR_NEGATIVES = 20_000
_CLEAR_SCORE = -0.7
_CLEAR_PROBABILITY = 0.05


class _Prior(NamedTuple):
    """A regression's coefficients without data, their L2 penalty, and how many of the first are slopes."""

    coefficients: tuple[float, ...]
    penalty: float
    slope_count: int


_COMBINATION_PRIOR = _Prior((1, 1, 0, 0, 0, 0, 0, 0, 0, 0), 0.5, 6)  # the count model alone
_LINK_PRIOR = _Prior((1, 1, 1, 1, 0), 10, 4)  # the identity


class Evidence(NamedTuple):
    """The classifier's scores and the count model's probabilities (scenes, labels), and priors (labels,)."""

    scores: np.ndarray
    count_probabilities: np.ndarray
    priors: np.ndarray


def compute_probabilities(evidence: Evidence, coefficients: np.ndarray) -> np.ndarray:
    """Return calibrated probabilities, shape (scenes, labels)."""
    combination, link = np.split(coefficients, [len(_COMBINATION_PRIOR.coefficients)])
    log_odds = _sum_products(combination, _generate_inputs(evidence))
    return apply_logistic(_sum_products(link, _generate_link_inputs(log_odds)))


def fit_coefficients(evidence: Evidence, targets: np.ndarray) -> np.ndarray:
    """Return the coefficients that best predict the boolean `targets` from held-out `evidence`."""
    is_clear = (
        ~targets & (evidence.scores < _CLEAR_SCORE) & (evidence.count_probabilities < _CLEAR_PROBABILITY)
    )
    clear_weight = max(1, is_clear.sum() / _MAX_CLEAR_NEGATIVES)
    mask = ~is_clear | (np.random.default_rng(0).random(targets.shape, np.float32) < 1 / clear_weight)
    weights = np.where(is_clear[mask], clear_weight, 1)
    columns = [np.broadcast_to(values, mask.shape)[mask] for values in _generate_inputs(evidence)]
    inputs = np.array(columns, np.float64)
    combination = _fit_monotone_regression(inputs, targets[mask], weights, _COMBINATION_PRIOR)
    link_inputs = np.array(np.broadcast_arrays(*_generate_link_inputs(combination @ inputs)))
    link = _fit_monotone_regression(link_inputs, targets[mask], weights, _LINK_PRIOR)
    return np.concatenate([combination, link], dtype=np.float32)


def _sum_products(coefficients: np.ndarray, inputs: Iterable[np.ndarray]) -> np.ndarray:
    products = (coefficient * values for coefficient, values in zip(coefficients, inputs, strict=True))
    total = next(products)
    for product in products:
        total += product
    return total


def _generate_inputs(evidence: Evidence) -> Iterator[np.ndarray]:
    """Yield the regression's inputs, which broadcast to (scenes, labels). It is piecewise linear in each."""
    scores = evidence.scores
    probabilities = np.clip(evidence.count_probabilities, *_PROBABILITY_RANGE)
    count_log_odds = np.log(probabilities / (1 - probabilities))
    log_priors = np.log(np.maximum(evidence.priors, _PROBABILITY_RANGE[0])).astype(np.float32)
    rarities = log_priors.max() - log_priors
    # A soft maximum of the scene's other labels' scores. If labels exclude each other, this gives a softmax.
    exponentials = np.exp(_COMPETITOR_SHARPNESS * np.clip(scores, *_COMPETITOR_SCORE_RANGE))
    other_sums = exponentials.sum(axis=1, keepdims=True) - exponentials
    other_sums += np.float32(np.exp(-_COMPETITOR_SHARPNESS))
    competitor_scores = np.log(other_sums) / _COMPETITOR_SHARPNESS
    yield from (np.minimum(count_log_odds, 0), np.maximum(count_log_odds, 0))
    yield from (np.minimum(scores + 1, 0), np.clip(scores, -1, 0), np.maximum(scores, 0), rarities * scores)
    yield from (competitor_scores, np.maximum(competitor_scores, 0), rarities, np.ones(1, np.float32))


def _generate_link_inputs(log_odds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield four segments that add up to `log_odds`, and a constant."""
    yield from (np.minimum(log_odds + _LINK_KNOT, 0), np.clip(log_odds, -_LINK_KNOT, 0))
    yield from (np.clip(log_odds, 0, _LINK_KNOT), np.maximum(log_odds - _LINK_KNOT, 0))
    yield np.ones(1, np.float32)


def _fit_monotone_regression(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, prior: _Prior
) -> np.ndarray:
    """Fit without negative slopes, by fixing them at zero in turn. A higher score then never lowers a tag."""
    is_free = np.ones(len(inputs), bool)
    signed_inputs, prior_coefficients = inputs * np.where(targets, 1, -1), np.array(prior.coefficients, float)
    while True:
        coefficients = np.zeros(len(inputs))
        coefficients[is_free] = fit_logistic(
            signed_inputs[is_free], weights / prior.penalty, prior_coefficients[is_free], tolerance=_TOLERANCE
        )
        slopes = coefficients[: prior.slope_count]
        if not (slopes < 0).any():
            np.maximum(slopes, _MIN_SLOPE, out=slopes)
            return coefficients
        is_free[slopes.argmin()] = False
