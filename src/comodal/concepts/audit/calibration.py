"""Combine the predictors' scores into the probability of a label given a scene's texts and vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.arrays import apply_logistic
from comodal.compute.logistic import fit_logistic
from comodal.concepts.audit.predictors import Prediction

_CANDIDATE_COUNT = 8
_RANDOM_LABEL_COUNT = 3
_SCORE_KNOTS = (-1, -0.6, 0, 0.6)
_SHARED_FEATURE_COUNT = 4  # those before the first score's
# With few scenes, the log-odds stay near the label's prior plus this multiple of the mean score.
_PRIOR_SLOPE, _SHARED_PENALTY = 3, 30
_LABEL_PENALTY = 10  # shrinks each label's own intercept and slope toward the shared ones


@dataclass(frozen=True)
class Candidates:
    """Pairs of a scene and a label: the scene's own labels and its likeliest ones, sorted by scene.

    Attributes:
        rows, labels: Each candidate's scene and label.
        is_present: Whether the scene has the label.
        weights: 1, or for a label drawn at random in training, the number of labels that it stands for.
        scores: The predictors' scores, shape (candidates, scores); NaN where the scene lacks their input.
        margins: Each score less that of the scene's best other label.
        lengths: The logarithm of the number of known words in the scene's texts.
        folds: The scene's fold.
    """

    rows: np.ndarray
    labels: np.ndarray
    is_present: np.ndarray
    weights: np.ndarray
    scores: np.ndarray
    margins: np.ndarray
    lengths: np.ndarray
    folds: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join blocks of scenes, and number their scenes consecutively."""
        arrays = {
            field.name: np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)
        }
        starts = np.cumulative_sum([part.scene_count for part in parts[:-1]], dtype=int, include_initial=True)
        arrays["rows"] += np.repeat(starts, [len(part.rows) for part in parts])
        return cls(**arrays)

    @property
    def scene_count(self) -> int:
        return int(self.rows[-1]) + 1

    def sum_by_scene(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows, values, self.scene_count)


def select_candidates(
    predictions: Sequence[Prediction], presence: csr_array, fold: int, rng: np.random.Generator | None = None
) -> Candidates:
    """Select for scenes of one fold. `predictions[0]` is from their texts. `rng` adds random labels."""
    scene_count, label_count = presence.shape
    sources = [
        (scores, prediction.is_available) for prediction in predictions for scores in prediction.scores
    ]
    totals = reduce(np.add, (scores * is_available[:, None] for scores, is_available in sources))
    is_present = presence.toarray() > 0
    is_selected = is_present.copy()
    # The likeliest labels, whatever the scene has, and at least three that it lacks.
    top_count = min(_CANDIDATE_COUNT, label_count)
    top_labels = np.argpartition(totals, -top_count)[:, -top_count:]
    np.put_along_axis(is_selected, top_labels, True, 1)
    crowded_rows = np.flatnonzero(np.diff(presence.indptr) > _CANDIDATE_COUNT - 3)
    if len(crowded_rows):
        absent_totals = np.where(is_present[crowded_rows], -np.inf, totals[crowded_rows])
        is_selected[crowded_rows[:, None], np.argpartition(absent_totals, -3)[:, -3:]] = True
    sampling_rate = _RANDOM_LABEL_COUNT / max(label_count, _RANDOM_LABEL_COUNT)
    is_drawn = (
        is_selected if rng is None else is_selected | (rng.random(totals.shape, np.float32) < sampling_rate)
    )
    rows, labels = np.nonzero(is_drawn)

    all_scores, all_margins = np.empty((2, len(rows), len(sources)), np.float32)
    for index, (scores, is_available) in enumerate(sources):
        # A floor stands in for the second label if there is only one.
        top_scores = np.column_stack([np.take_along_axis(scores, top_labels, 1), np.full(scene_count, -2)])
        second, best = np.sort(top_scores)[:, -2:][rows].T
        all_scores[:, index] = values = np.where(is_available[rows], scores[rows, labels], np.nan)
        all_margins[:, index] = values - np.where(values == best, second, best)
    return Candidates(
        rows,
        labels,
        is_present[rows, labels],
        np.where(is_selected[rows, labels], 1, 1 / sampling_rate).astype(np.float32),
        all_scores,
        all_margins,
        np.log1p(np.diff(predictions[0].support.indptr), dtype=np.float32)[rows],
        np.full(len(rows), fold),
    )


class Calibration:
    """A logistic regression on the scores that all labels share, and a small correction for each label.

    Attributes:
        priors: The smoothed fraction of scenes with each label.
    """

    def __init__(self, candidates: Candidates, priors: np.ndarray) -> None:
        self.priors = priors
        self._prior_log_odds = np.log(priors / (1 - priors))
        labels, weights, is_present = candidates.labels, candidates.weights, candidates.is_present
        self._is_used = ~np.isnan(candidates.scores).all(axis=0)
        self._mean_length = candidates.lengths.mean()
        features = self._build_features(candidates)
        features *= np.where(is_present, 1, -1).astype(np.float32)
        prior = np.zeros(len(features))
        prior[0] = 3  # which gives each label its prior
        score_count = int(self._is_used.sum())
        prior[_SHARED_FEATURE_COUNT :: (len(prior) - _SHARED_FEATURE_COUNT) // score_count] = (
            _PRIOR_SLOPE / score_count
        )
        self._coefficients = fit_logistic(features, weights / _SHARED_PENALTY, prior)

        self._corrections = np.zeros((len(priors), 2))
        shared_log_odds, basis = self._compute_shared(candidates)
        for _ in range(3):
            probabilities = apply_logistic(shared_log_odds + np.vecdot(basis, self._corrections[labels]))
            residuals = weights * (is_present - probabilities)
            variances = weights * probabilities * (1 - probabilities)
            descent = np.column_stack([np.bincount(labels, residuals * x, len(priors)) for x in basis.T])
            products = [np.bincount(labels, variances * x * y, len(priors)) for x in basis.T for y in basis.T]
            hessians = np.column_stack(products).reshape(-1, 2, 2) + _LABEL_PENALTY * np.eye(2)
            descent -= _LABEL_PENALTY * self._corrections
            self._corrections += np.linalg.solve(hessians, descent[..., None])[..., 0].clip(-1, 1)

    def compute_log_odds(self, candidates: Candidates) -> np.ndarray:
        shared_log_odds, basis = self._compute_shared(candidates)
        return shared_log_odds + np.vecdot(basis, self._corrections[candidates.labels])

    def _compute_shared(self, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Return the shared log-odds, and what a label's corrections multiply: (candidates, 2)."""
        log_odds = self._coefficients @ self._build_features(candidates)
        lifts = (log_odds - self._prior_log_odds[candidates.labels]) / 3
        return log_odds, np.column_stack([np.ones(len(lifts)), lifts])

    def _build_features(self, candidates: Candidates) -> np.ndarray:
        """Return (features, candidates): piecewise-linear scores, also times frequency and length."""
        frequency = (self._prior_log_odds[candidates.labels] / 3).astype(np.float32)
        length = candidates.lengths - self._mean_length
        centered_frequency = frequency + 1
        features = [frequency, np.ones_like(frequency), centered_frequency**2, length]
        all_scores, all_margins = candidates.scores.T[self._is_used], candidates.margins.T[self._is_used]
        is_available = ~np.isnan(all_scores)
        # The scores that a scene has stand in for those that it lacks.
        scales = np.float32(len(all_scores)) / np.maximum(is_available.sum(axis=0), 1).astype(np.float32)
        for scores, margins, mask in zip(all_scores, all_margins, is_available, strict=True):
            hinges = [np.maximum(scores - knot, 0) for knot in _SCORE_KNOTS]
            terms = [scores + 1, *hinges, margins, np.maximum(margins, 0)]
            terms += [
                (scores + 1) * centered_frequency,
                hinges[1] * centered_frequency,
                (scores + 1) * length,
            ]
            features += [np.where(mask, term * scales, 0) for term in terms]
        return np.stack(features)
