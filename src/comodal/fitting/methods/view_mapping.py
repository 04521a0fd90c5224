"""The AlignXpert paper's baseline: ridge regression of every other view into one view's own space."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from comodal.errors import ComodalError
from comodal.fitting.methods.cca import CcaSolver, Whitening
from comodal.fitting.methods.cca_search import SHRINKAGE_FACTORS
from comodal.fitting.model_selection import (
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    ParameterGrid,
    ViewParts,
    project_fold,
)
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, HubParameters, ViewVectors, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.projection import ProjectionPart

# Regression shrinks predictions towards the mean, where they all resemble the same items. A gain undoes that.
_GAIN_GRID: ParameterGrid = {"gain": (1.0, 1.5, 2.0, 3.0, 5.0, 8.0)}
# An existing index must rank as `search` does.
_NO_HUB_CORRECTION = HubParameters(strength=0.0)


class OriginalColumns:
    """Converts the vectors that methods see back to one view's own columns."""

    def __init__(self, training_set: TrainingSet, view: str) -> None:
        self.view = view
        self._scaler = training_set.scalers[view]
        self._inverse_basis = None
        if (basis := training_set.bases.get(view)) is not None:
            self._inverse_basis = np.linalg.pinv(basis * self._scaler.scale[:, None].astype(np.float32))

    def unscale(self, vectors: np.ndarray) -> np.ndarray:
        """Undo the view's basis and scale, but not its centring."""
        if self._inverse_basis is None:
            return (vectors / self._scaler.scale).astype(np.float32)
        return (vectors @ self._inverse_basis).astype(np.float32)

    def restore_rows(self, vectors: np.ndarray) -> np.ndarray:
        return self.unscale(vectors) + self._scaler.centre.astype(np.float32)


def check_shared_items(training_set: TrainingSet, target_view: str) -> None:
    for view in training_set.view_names:
        if not training_set.has_shared_items(view, target_view):
            raise ComodalError(
                f"{view!r} shares no item with {target_view!r}, so it cannot be regressed into it"
            )


class _ViewRegression:
    """Ridge regression from the other views into the original coordinates of `target_view`."""

    def __init__(self, training_set: TrainingSet, target_view: str, fold_count: int) -> None:
        self._training_set = training_set
        self._target_view = target_view
        self.source_views = [view for view in training_set.view_names if view != target_view]
        self._scaler = training_set.scalers[target_view]
        self._target = OriginalColumns(training_set, target_view)
        self._get_weights = lru_cache(2 * len(self.source_views) * fold_count)(self._compute_weights)

    def build_solver(self, moments: Moments) -> CcaSolver:
        training_set = self._training_set
        return CcaSolver(
            moments, training_set.compute_column_scales, training_set.device, max_joint_axes=None
        )

    def _compute_weights(self, solver: CcaSolver, view: str, shrinkage: float) -> np.ndarray:
        """Return the regression coefficients (source width, target width)."""
        moments, device = solver.moments, solver.device
        whitener = solver.get_whitener(view, Whitening(shrinkage, self._training_set.is_standardized(view)))
        # The whitener covers all of the view's items, and the cross scatter only the shared ones.
        weight_ratio = moments.get_weight(view, view) / (moments.get_weight(view, self._target_view) or 1)
        cross_scatter = weight_ratio * moments.compute_scatter(view, self._target_view)
        whitened_cross = whitener.T @ device.from_numpy(cross_scatter.astype(solver.dtype))
        return self._target.unscale(device.to_numpy(whitener @ whitened_cross))

    def fit_parts(self, solver: CcaSolver, parameters: Hyperparameters) -> dict[str, ProjectionPart]:
        """Return the map of each source view."""
        parts = {}
        for view in self.source_views:
            weights = parameters["gain"] * self._get_weights(solver, view, parameters["shrinkage", view])
            target_offset = self._target.unscale(solver.moments.compute_mean(self._target_view, view))
            source_mean = solver.moments.compute_mean(view, self._target_view)
            bias = target_offset + self._scaler.centre - source_mean @ weights
            parts[view] = ProjectionPart(weights, bias.astype(np.float32), length=None)
        return parts

    def project_fold(self, fold: Fold, solver: CcaSolver, parameters: Hyperparameters) -> ViewVectors:
        targets = self._target.restore_rows(fold.vectors[self._target_view])
        return {self._target_view: targets, **project_fold(fold, self.fit_parts(solver, parameters))}


def select_ridge(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    """Select each view's shrinkage and one gain. The view `options.into` gets no parts, and is unchanged."""
    target_view = options.into
    assert target_view is not None
    regression = _ViewRegression(training_set, target_view, len(folds))
    source_views = regression.source_views
    check_shared_items(training_set, target_view)
    solvers = {fold: regression.build_solver(fold.moments) for fold in folds}

    def project_folds(parameters: Hyperparameters) -> list[ViewVectors]:
        return [regression.project_fold(fold, solver, parameters) for fold, solver in solvers.items()]

    search = CoordinateSearch(
        folds, lambda parameters: score_folds(folds, project_folds(parameters), _NO_HUB_CORRECTION)
    )
    best: Hyperparameters = {"gain": 1.0}
    shrinkage_grid: ParameterGrid = {}
    for view in source_views:
        best["shrinkage", view] = 1.0 if options.shrinkage is None else options.shrinkage
        if options.shrinkage is None:
            shrinkage_grid["shrinkage", view] = SHRINKAGE_FACTORS
    for grid in (_GAIN_GRID, shrinkage_grid, _GAIN_GRID):
        best = search.maximize(best, grid)
    best = search.refine(best, shrinkage_grid | _GAIN_GRID)

    def refit() -> ViewParts:
        parts = regression.fit_parts(regression.build_solver(training_set.moments), best)
        return {view: (part,) for view, part in parts.items()}

    return FitCandidate(
        method="ridge",
        score=search.compute_score(best),
        fold_vectors=project_folds(best),
        hubs=_NO_HUB_CORRECTION,
        refit=refit,
        description={
            "into": target_view,
            "scaling": {view: training_set.scalings[view] for view in source_views},
            "shrinkage": {view: float(f"{best['shrinkage', view]:.3g}") for view in source_views},
            "gain": round(best["gain"], 2),
        },
        target_view=target_view,
    )
