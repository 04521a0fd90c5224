"""Spaces for views whose columns already correspond, such as the two sides of CLIP.

CCA forgets that correspondence, and needs thousands of pairs to learn it again. The candidates here start
from the identity, which is the plain cosine, and depart from it only for a significant held-out gain.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON, compute_inverse_root, normalize_rows
from comodal.fitting.methods.cca import CcaSolver, Whitening
from comodal.fitting.model_selection import (
    HUB_GRID,
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    get_hub_parameters,
    project_fold,
)
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, HubParameters, ViewVectors, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.projection import ProjectionPart

_PROBE_ITEMS = 256
# A partner must outscore this fraction of the other items, and by this many standard errors above chance.
_MIN_PROBE_AUROC = 0.75
_MIN_PROBE_Z_SCORE = 4.0
# Or else this fraction of the correct partners, and far more than chance, must rank in the top fraction.
_MIN_TOP_RECALL = 0.5
_TOP_FRACTION = 0.02
_MIN_TOP_Z_SCORE = 5.0
# A candidate replaces a simpler one if its reciprocal ranks are higher by this many standard errors.
_MIN_GAIN_Z_SCORE = 2.0
_MIN_GALLERY_SIZE = 256
# With fewer items, no gallery is large enough for ranks to show that centring helps, so margins decide.
_MIN_RANK_TEST_ITEMS = 100
# Centring also widens the margins of jointly trained views, whose recall it lowers, but by less than this.
_MIN_CENTRING_MARGIN_RATIO = 1.15
_CENTRING_FRACTIONS = (0.0, 0.5, 1.0)
# Relative to the mean eigenvalue of the differences between partners. None is the identity.
_SHRINKAGES = (None, 30.0, 10.0, 3.0)
_NO_HUB_CORRECTION = HubParameters(strength=0.0)


def find_corresponding_views(training_set: TrainingSet) -> list[str]:
    """Return the largest set of views among which the plain cosine finds partners, or an empty list."""
    widths = {view: width for view, width in training_set.widths.items() if view not in training_set.bases}
    view_pairs = [(a, b) for a, b in combinations(widths, 2) if widths[a] == widths[b]]
    if not view_pairs:
        return []
    items = training_set.load_items(training_set.hash_order[:_PROBE_ITEMS])
    item_indices, vectors = {}, {}
    for view in widths:
        item_indices[view], first_rows = np.unique(items.rows[view].item_indices, return_index=True)
        scaler = training_set.scalers[view]
        rows = items.rows[view].values[first_rows] / scaler.scale + scaler.centre
        vectors[view] = normalize_rows(rows / (np.abs(rows).max(initial=0) or 1)).astype(np.float32)
    components = {view: {view} for view in widths}
    for a, b in view_pairs:
        _, left_rows, right_rows = np.intersect1d(item_indices[a], item_indices[b], return_indices=True)
        if len(left_rows) > 1 and _finds_partners(vectors[a][left_rows] @ vectors[b][right_rows].T):
            merged = components[a] | components[b]
            components |= dict.fromkeys(merged, merged)
    largest = max(components.values(), key=len)
    return [view for view in widths if view in largest] if len(largest) > 1 else []


def _finds_partners(cosines: np.ndarray) -> bool:
    """Return whether the diagonal of `cosines` (n, n) ranks far above chance in its rows and columns.

    Mismatched pairs lower the AUROC, so it also suffices that the correct ones stand apart from them.
    """
    count, diagonal = len(cosines), np.diag(cosines)
    sign_sums = np.sign(diagonal[:, None] - cosines).sum(axis=1) + np.sign(diagonal - cosines).sum(axis=0)
    p_values = 0.5 - sign_sums / (4 * (count - 1))
    auroc = 1 - p_values.mean()
    if auroc > _MIN_PROBE_AUROC and (auroc - 0.5) * (12 * count) ** 0.5 > _MIN_PROBE_Z_SCORE:
        return True
    top_count = int((p_values < _TOP_FRACTION).sum())
    chance_count = _TOP_FRACTION * count + 1
    correct_count = 2 * (auroc - 0.5) * count
    min_excess = max(_MIN_TOP_RECALL * correct_count, _MIN_TOP_Z_SCORE * chance_count**0.5)
    return bool(top_count - chance_count > min_excess)


class _Correction(NamedTuple):
    """A departure from the identity: the fraction of each view's mean to subtract, and a shrinkage."""

    centring: float = 0.0
    shrinkage: float | None = None


class _IdentitySolver:
    """The maps near the identity for one set of `moments`, where `views` have corresponding columns."""

    def __init__(
        self, training_set: TrainingSet, moments: Moments, views: Sequence[str], dim: int | None
    ) -> None:
        self._training_set, self._moments, self._views = training_set, moments, views
        self._width = training_set.widths[views[0]]
        self._dim = dim or self._width
        # A scaled row times `_factors`, plus `_shifts`, is the original row at a mean squared norm of 1.
        self._factors, self._shifts, self._means = {}, {}, {}
        for view in views:
            scaler = training_set.scalers[view]
            mean = moments.compute_mean(view) / scaler.scale + scaler.centre
            deviations = np.sqrt(moments.compute_variances(view)) / scaler.scale
            norm = np.hypot.reduce(np.hypot(mean, deviations)) or 1
            self._factors[view], self._shifts[view] = 1 / scaler.scale / norm, scaler.centre / norm
            self._means[view] = mean / norm
        self._get_scatter = cache(self._compute_scatter)
        self._get_matrix = cache(self._compute_matrix)
        self._get_regression = cache(self._compute_regression)

    def _compute_scatter(self, cross_sign: int) -> np.ndarray:
        """Return the scatter (width, width) of the partners' sums (`cross_sign` 1) or differences (-1)."""
        scatter, own_trace = np.zeros((self._width, self._width)), 0.0
        for a, b in product(self._views, repeat=2):
            block = self._moments.compute_scatter(a, b) * np.outer(self._factors[a], self._factors[b])
            scatter += block if a == b else cross_sign * block
            own_trace += float(np.trace(block)) if a == b else 0
        # The differences of nearly equal views are rounding errors, which must stay small beside a shrinkage.
        trace = max(float(np.trace(scatter)), 1e-6 * own_trace * self._width, EPSILON)
        return (scatter * (self._width / trace)).astype(np.float32)

    def _compute_matrix(self, shrinkage: float | None) -> np.ndarray:
        """Return the matrix (width, dim) that all the corresponding views are multiplied by.

        It attenuates the directions in which partners differ: those where the cross-covariance falls short
        of the views' own covariances. `shrinkage` pulls it towards the identity.
        """
        matrix = np.eye(self._width, dtype=np.float32)
        if shrinkage is not None:
            matrix = shrinkage**0.5 * compute_inverse_root(self._get_scatter(-1), shrinkage)
        if self._dim >= self._width:
            return np.pad(matrix, [(0, 0), (0, self._dim - self._width)])
        scatter = self._get_scatter(1)
        # With fewer rows than columns, the added diagonal orders the axes outside the rows' span.
        scatter = scatter + 0.01 * np.diag(np.diag(scatter))
        _, axes = np.linalg.eigh(-matrix.T @ scatter @ matrix)
        return matrix @ axes[:, : self._dim]

    def _compute_regression(self, view: str) -> np.ndarray:
        """Return ridge coefficients (view's width, width) from another view to the corresponding ones."""
        training_set, moments = self._training_set, self._moments
        solver = CcaSolver(moments, training_set.compute_column_scales, training_set.device, None)
        shrinkage = 5 * training_set.widths[view] / training_set.item_count
        whitening = Whitening(shrinkage, training_set.is_standardized(view))
        whitener = training_set.device.to_numpy(solver.get_whitener(view, whitening))
        cross = sum(moments.compute_scatter(view, target) * self._factors[target] for target in self._views)
        return whitener @ (whitener.T @ np.asarray(cross, whitener.dtype))

    def fit_parts(self, correction: _Correction) -> dict[str, ProjectionPart]:
        matrix = self._get_matrix(correction.shrinkage)
        parts = {}
        for view in self._training_set.view_names:
            if view in self._views:
                weights = self._factors[view][:, None] * matrix
                bias = (self._shifts[view] - correction.centring * self._means[view]) @ matrix
            else:
                weights = self._get_regression(view) @ matrix
                bias = -self._moments.compute_mean(view) @ weights
            parts[view] = ProjectionPart(weights.astype(np.float32), bias.astype(np.float32))
        return parts


class _QueryScores(NamedTuple):
    """The reciprocal rank and the group key of every held-out query."""

    reciprocal_ranks: np.ndarray
    group_keys: np.ndarray

    def is_significantly_above(self, baseline: _QueryScores) -> bool:
        """Apply a paired test, in which the queries of one group are one observation."""
        _, groups = np.unique(self.group_keys, return_inverse=True)
        gains = np.bincount(groups, self.reciprocal_ranks - baseline.reciprocal_ranks)
        return bool(gains.sum() > _MIN_GAIN_Z_SCORE * np.linalg.norm(gains))


def _score_queries(
    folds: Sequence[Fold], fold_vectors: Sequence[ViewVectors], hubs: HubParameters
) -> _QueryScores:
    folds[0].on_score()
    results = [
        result
        for fold, projected in zip(folds, fold_vectors, strict=True)
        for result in fold.evaluate_retrieval(projected, hubs, with_distractors=True).values()
    ]
    ranks = np.concatenate([result.ranks for result in results])
    return _QueryScores(1 / ranks, np.concatenate([result.group_keys for result in results]))


def _compute_mean_margin(
    folds: Sequence[Fold], fold_vectors: Sequence[ViewVectors], views: Sequence[str]
) -> float:
    """Return how far a held-out query's partner scores above the other rows, in standard deviations."""
    margins = [np.zeros(0)]
    for fold, projected in zip(folds, fold_vectors, strict=True):
        for view_pair, rows in fold.linked_rows.items():
            if not set(view_pair) <= set(views):
                continue
            for (source, queries), (target, partners) in permutations(zip(view_pair, rows, strict=True)):
                cosines = normalize_rows(projected[source][queries]) @ normalize_rows(projected[target]).T
                is_other = np.arange(cosines.shape[1]) != partners[:, None]
                excesses = cosines[~is_other] - cosines.mean(axis=1, where=is_other)
                margins.append(excesses / (cosines.std(axis=1, where=is_other) + EPSILON))
    all_margins = np.concatenate(margins)
    return float(all_margins.mean()) if len(all_margins) else 0.0


def _enlarge_galleries(fold: Fold, views: Sequence[str]) -> Fold:
    """Return `fold` with training rows as distractors, if its galleries are too small to show a gain.

    That suits maps near the identity, which barely depend on those rows. It would not suit CCA.
    """
    row_count = _MIN_GALLERY_SIZE - len(fold.validation_items)
    if fold.distractors or row_count <= 0:
        return fold
    distractors = {
        view: fold.training_set.sample_vectors(view, row_count, fold.excluded_items) for view in views
    }
    enlarged_fold = Fold(fold.training_set, fold.validation_items, fold.excluded_items, distractors)
    enlarged_fold.on_score = fold.on_score
    return enlarged_fold


def select_identity(
    training_set: TrainingSet, folds: Sequence[Fold], views: Sequence[str], dim: int | None
) -> FitCandidate:
    """Return the identity on the corresponding `views`, or a significantly better correction of it.

    Any other view is regressed onto them. `training_set` must hold `views` in their own columns.
    """
    build_solver = partial(_IdentitySolver, training_set, views=views, dim=dim)
    solvers = [build_solver(fold.moments) for fold in folds]

    def project_folds(correction: _Correction, scored_folds: Sequence[Fold] = folds) -> list[ViewVectors]:
        fold_solvers = zip(scored_folds, solvers, strict=True)
        return [project_fold(fold, solver.fit_parts(correction)) for fold, solver in fold_solvers]

    enlarged_folds = [_enlarge_galleries(fold, views) for fold in folds]
    scores = {
        correction: _score_queries(
            enlarged_folds, project_folds(correction, enlarged_folds), _NO_HUB_CORRECTION
        )
        for correction in map(_Correction._make, product(_CENTRING_FRACTIONS, _SHRINKAGES))
    }
    correction = max(scores, key=lambda correction: scores[correction].reciprocal_ranks.mean())
    if not scores[correction].is_significantly_above(scores[_Correction()]):
        correction = _Correction()
    if training_set.item_count < _MIN_RANK_TEST_ITEMS:
        plain_margin, centred_margin = (
            _compute_mean_margin(folds, project_folds(_Correction(centring)), views)
            for centring in (0.0, 1.0)
        )
        if centred_margin > _MIN_CENTRING_MARGIN_RATIO * abs(plain_margin):
            correction = correction._replace(centring=1.0)
    fold_vectors = project_folds(correction)

    def score_hubs(parameters: Hyperparameters) -> float:
        hubs = get_hub_parameters(parameters)
        return float(_score_queries(folds, fold_vectors, hubs).reciprocal_ranks.mean())

    initial: Hyperparameters = {"sharpness": _NO_HUB_CORRECTION.sharpness, "strength": 0.5}
    hubs = get_hub_parameters(CoordinateSearch(folds, score_hubs).maximize(initial, HUB_GRID))
    uncorrected_scores = _score_queries(folds, fold_vectors, _NO_HUB_CORRECTION)
    if not _score_queries(folds, fold_vectors, hubs).is_significantly_above(uncorrected_scores):
        hubs = _NO_HUB_CORRECTION
    return FitCandidate(
        method="linear",
        score=score_folds(folds, fold_vectors, hubs),
        fold_vectors=fold_vectors,
        hubs=hubs,
        refit=lambda: {
            view: (part,) for view, part in build_solver(training_set.moments).fit_parts(correction).items()
        },
        description={
            "start": "the identity, as the views already share a space",
            "centring": correction.centring,
            "shrinkage to the identity": correction.shrinkage or "unlimited",
        },
        aligned_views=views,
    )


def allows_identity(options: FitOptions) -> bool:
    """Return whether `options` leave the kind of linear map open. A fixed hyperparameter requests CCA."""
    fixed_values = (options.into, options.shrinkage, options.power, options.landmarks, options.gamma)
    return options.method in ("auto", "linear", "contrastive") and all(
        value is None for value in fixed_values
    )


def is_significantly_better(
    candidate: FitCandidate, folds: Sequence[Fold], baseline: FitCandidate, baseline_folds: Sequence[Fold]
) -> bool:
    """Compare two candidates whose folds hold the same items, possibly in different coordinates."""
    baseline_scores = _score_queries(baseline_folds, baseline.fold_vectors, baseline.hubs)
    scores = _score_queries(folds, candidate.fold_vectors, candidate.hubs)
    return scores.is_significantly_above(baseline_scores)
