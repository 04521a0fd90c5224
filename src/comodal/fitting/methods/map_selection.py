"""The method behind `--into`: the map whose searches best reproduce the new encoder's nearest neighbours.

Retrieval of partners cannot select such a map, because a document finds itself under every setting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Literal

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.compute.linalg import normalize_rows
from comodal.compute.top_k import find_kth_largest
from comodal.data.duplicates import scan_rows
from comodal.fitting.methods.view_mapping import OriginalColumns, check_shared_items
from comodal.fitting.migration.affine_map import MapSettings, MapSolver, sort_encoders
from comodal.fitting.model_selection import FitCandidate, ViewParts, has_unlike_units
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, HubParameters, score_folds
from comodal.fitting.training_set import ScaledViewReader, TrainingSet
from comodal.spaces.projection import ProjectionPart

_SHRINKAGES: tuple[float | Literal["unlimited"], ...] = (4.0, "unlimited", 1.0, 0.25)
_QUERY_GAINS = (1.4, 1.0, 2.0, 3.0)
_DOCUMENT_GAIN_RANGE = (0.25, 4.0)
_BISECTION_STEPS = 9
_MIN_GAIN_Z_SCORE = 2.0
_MAX_QUERIES = 256
# A search returns the top of a large index, so neighbours are this fraction of a fold, and at most ten.
_NEIGHBOUR_FRACTION = 0.02
_MAX_NEIGHBOURS = 10
_NO_HUB_CORRECTION = HubParameters(strength=0.0)


class _MapFitter:
    """Fits the map from `source` to the original columns of `target`, on the items behind `moments`."""

    def __init__(
        self, training_set: TrainingSet, moments: Moments, source: str, target: OriginalColumns
    ) -> None:
        self._training_set, self._moments, self._source, self._target = training_set, moments, source, target
        self.source_mean = moments.compute_mean(source, target.view).astype(np.float32)
        self.target_mean = target.restore_rows(moments.compute_mean(target.view, source))
        self._get_solver = cache(self._build_solver)

    def _compute_covariance(self, a: str, b: str) -> np.ndarray:
        return self._moments.compute_scatter(a, b) / (self._moments.get_weight(a, b) or 1)

    def _build_solver(self, standardize: bool) -> MapSolver:
        source, target = self._source, self._target
        target_covariance = self._compute_covariance(target.view, target.view)
        target_axes = target.unscale(np.eye(len(target_covariance)))
        return MapSolver(
            self._compute_covariance(source, source),
            target.unscale(self._compute_covariance(source, target.view)),
            self.target_mean,
            float(np.sum(target_axes.astype(np.float64) * target.unscale(target_covariance))),
            self._training_set.compute_column_scales(
                source, self._moments.compute_variances(source), standardize
            ),
            len(self._training_set.scalers[source].centre),
        )

    def compute_weights(self, settings: MapSettings) -> np.ndarray:
        return self._get_solver(settings.standardize).compute_weights(settings)

    def fit_part(self, settings: MapSettings) -> ProjectionPart:
        """Return the map. If the target's rows have norm 1, so do its outputs, for inner-product indexes."""
        weights = self.compute_weights(settings)
        length = 1.0 if self._get_solver(settings.standardize).has_unit_target else None
        return ProjectionPart(weights, self.target_mean - self.source_mean @ weights, length)


@dataclass(eq=False)
class _NeighbourTrial:
    """One fold's held-out documents, searched by the new encoder's queries.

    Attributes:
        source_rows: the centred rows that the map is applied to: the queries if `maps_queries`, or else the
            documents.
        target_rows: the other side of the search, as unit vectors in the target's columns.
        reference_scores: the new encoder's own cosines, shape (queries, documents).
        self_mask: 0, or -inf where the query is that document.
    """

    fitter: _MapFitter
    maps_queries: bool
    source_rows: np.ndarray
    target_rows: np.ndarray
    reference_scores: np.ndarray
    self_mask: np.ndarray

    @property
    def _k(self) -> int:
        return int(np.clip(_NEIGHBOUR_FRACTION * self.self_mask.shape[1], 1, _MAX_NEIGHBOURS))

    @cached_property
    def _is_neighbour(self) -> np.ndarray:
        return self.reference_scores >= find_kth_largest(self.reference_scores, self._k)[:, None]

    def compute_scores(self, deviations: np.ndarray) -> np.ndarray:
        """Return the cosines (queries, documents), given `source_rows` times the map's weights."""
        scores = normalize_rows(deviations + self.fitter.target_mean) @ self.target_rows.T
        return (scores if self.maps_queries else scores.T) + self.self_mask

    def compute_overlaps(self, deviations: np.ndarray) -> np.ndarray:
        """Return, for each query, the fraction of its results that the new encoder returns too."""
        scores = self.compute_scores(deviations)
        is_result = scores >= find_kth_largest(scores, self._k)[:, None]
        return (is_result & self._is_neighbour).sum(axis=1) / is_result.sum(axis=1)

    def compute_mapped_fractions(self, deviations: np.ndarray) -> np.ndarray:
        """Return each query's fraction of mapped results, in an index that holds each document both ways."""
        scores = np.hstack([self.compute_scores(deviations), self.reference_scores])
        is_result = scores >= find_kth_largest(scores, max(2, self._k // 2))[:, None]
        return is_result[:, : len(deviations)].sum(axis=1) / is_result.sum(axis=1)


def _read_queries(training_set: TrainingSet, view: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a sample of the view's real queries as methods see them, and in their original columns."""
    if view not in training_set.queries:
        return None
    queries = training_set.queries[view]
    scan = scan_rows(queries, slice(0, len(queries)), sketch_width=0)
    present_rows = np.flatnonzero(scan.is_present)
    if not len(present_rows):
        return None
    rows = present_rows[np.argsort(scan.order_keys[present_rows], kind="stable")[: 4 * _MAX_QUERIES]]
    scaled = ScaledViewReader(training_set.queries, training_set.scalers).read_scaled(view, np.sort(rows))
    scaled = scaled.toarray() if is_sparse(scaled) else scaled
    scaler, basis = training_set.scalers[view], training_set.bases.get(view)
    return scaled if basis is None else scaled @ basis, (scaled / scaler.scale + scaler.centre).astype(
        np.float32
    )


def _build_trials(
    training_set: TrainingSet, fitters: dict[Fold, _MapFitter], source: str, target: OriginalColumns
) -> list[_NeighbourTrial]:
    """Return a trial for each fold that holds two documents or more. Without queries, documents stand in."""
    _, new_view = sort_encoders(source, target.view, list(training_set.source_views))
    maps_queries = new_view == source
    new_columns = OriginalColumns(training_set, source) if maps_queries else target
    real_queries = _read_queries(training_set, new_view)
    # One large column would decide the cosines of such a view, so its neighbours come from scaled columns.
    uses_scaled_rows = (
        maps_queries
        and has_unlike_units(training_set, source)
        and training_set.scalings[source] == "standard"
    )
    trials = []
    for fold, fitter in fitters.items():
        view_pair = (
            (source, target.view) if (source, target.view) in fold.linked_rows else (target.view, source)
        )
        if view_pair not in fold.linked_rows:
            continue
        links = np.stack(fold.linked_rows[view_pair])
        for side in (0, 1):  # a row with several partners counts once
            links = links[:, np.unique(links[side], return_index=True)[1]]
        if links.shape[1] < 2:
            continue
        rows = {view: fold.vectors[view][indices] for view, indices in zip(view_pair, links, strict=True)}
        new_documents = new_columns.restore_rows(rows[new_view])
        queries, new_queries = real_queries or (rows[new_view][:_MAX_QUERIES], new_documents[:_MAX_QUERIES])
        if uses_scaled_rows:
            new_queries, new_documents = queries, rows[source]
        self_mask = np.zeros((len(queries), len(new_documents)), np.float32)
        if real_queries is None:
            np.fill_diagonal(self_mask, -np.inf)
        trials.append(
            _NeighbourTrial(
                fitter,
                maps_queries,
                (queries if maps_queries else rows[source]) - fitter.source_mean,
                normalize_rows(target.restore_rows(rows[target.view]) if maps_queries else new_queries),
                normalize_rows(new_queries) @ normalize_rows(new_documents).T + self_mask,
                self_mask,
            )
        )
    return trials


def _balance_gain(trials: Sequence[_NeighbourTrial], deviations: Sequence[np.ndarray]) -> float:
    """Return the gain at which mapped and re-embedded documents are retrieved equally often, by bisection.

    The gain is 1 if none in the range does that, as when the target's mean is zero.
    """

    def favours_mapped(gain: float) -> bool:
        pairs = zip(trials, deviations, strict=True)
        fractions = [trial.compute_mapped_fractions(gain * rows) for trial, rows in pairs]
        return bool(np.concatenate(fractions).mean() > 0.5)

    # A larger gain moves mapped documents away from the mean, which every query is close to.
    low, high = _DOCUMENT_GAIN_RANGE
    if not favours_mapped(low) or favours_mapped(high):
        return 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if favours_mapped(middle) else (low, middle)
    return round((low * high) ** 0.5, 3)


def _evaluate_settings(
    trials: Sequence[_NeighbourTrial], settings: MapSettings
) -> tuple[MapSettings, np.ndarray]:
    """Return `settings` with its gain, and each query's overlap with the new encoder's neighbours."""
    deviations = [trial.source_rows @ trial.fitter.compute_weights(settings) for trial in trials]
    gains = _QUERY_GAINS if trials[0].maps_queries else (_balance_gain(trials, deviations),)
    results = []
    for gain in gains:
        pairs = zip(trials, deviations, strict=True)
        overlaps = np.concatenate([trial.compute_overlaps(gain * rows) for trial, rows in pairs])
        results.append((settings._replace(gain=gain), overlaps))
    return _select_result(results)


def _select_result(results: Sequence[tuple[MapSettings, np.ndarray]]) -> tuple[MapSettings, np.ndarray]:
    """Return the result with the highest overlap, or the first if that is within the noise."""
    best = max(results, key=lambda result: result[1].mean())
    gains = best[1] - results[0][1]
    return best if gains.sum() > _MIN_GAIN_Z_SCORE * np.linalg.norm(gains) else results[0]


def _list_settings(
    training_set: TrainingSet, source: str, target: str, options: FitOptions
) -> list[MapSettings]:
    """Return the candidates, of which the first is the default, and close to a scaled rotation."""
    priors = ["rotation", "zero"]
    if training_set.widths[source] == training_set.widths[target] and not {source, target} & {
        *training_set.bases
    }:
        priors.append("identity")
    standardize_values = [training_set.is_standardized(source)]
    if standardize_values[0] and options.get_scaling(source) == "auto":
        standardize_values.insert(0, False)
    # A smaller ridge is below float32's rounding error.
    shrinkages = _SHRINKAGES if options.shrinkage is None else (max(options.shrinkage, 1e-3),)
    return [
        MapSettings(prior, shrinkage, standardize)
        for standardize, prior, shrinkage in product(standardize_values, priors, shrinkages)
        if (prior, shrinkage) != ("zero", "unlimited") and (prior, standardize) != ("identity", True)
    ]


def select_map(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    """Select each other view's map into the view `options.into`, which gets no parts and is unchanged."""
    assert options.into is not None
    check_shared_items(training_set, options.into)
    target = OriginalColumns(training_set, options.into)
    fold_vectors = [{target.view: target.restore_rows(fold.vectors[target.view])} for fold in folds]
    selected: dict[str, MapSettings] = {}
    for source in (view for view in training_set.view_names if view != target.view):
        fitters = {fold: _MapFitter(training_set, fold.moments, source, target) for fold in folds}
        candidates = _list_settings(training_set, source, target.view, options)
        selected[source] = candidates[0]
        if trials := _build_trials(training_set, fitters, source, target):
            results = []
            for settings in candidates:
                folds[0].on_score()
                results.append(_evaluate_settings(trials, settings))
            selected[source], _ = _select_result(results)
        for vectors, (fold, fitter) in zip(fold_vectors, fitters.items(), strict=True):
            vectors[source] = fitter.fit_part(selected[source])(fold.vectors[source])

    def refit() -> ViewParts:
        return {
            source: (_MapFitter(training_set, training_set.moments, source, target).fit_part(settings),)
            for source, settings in selected.items()
        }

    description = {
        name: {source: getattr(settings, name) for source, settings in selected.items()}
        for name in MapSettings._fields
    }
    for source in selected.keys() & training_set.bases.keys():  # a basis includes its view's scaling
        description["standardize"][source] = training_set.scalings[source] == "standard"
    return FitCandidate(
        method="map",
        score=score_folds(folds, fold_vectors, _NO_HUB_CORRECTION),
        fold_vectors=fold_vectors,
        hubs=_NO_HUB_CORRECTION,
        refit=refit,
        description={"into": target.view, **description},
        target_view=target.view,
    )
