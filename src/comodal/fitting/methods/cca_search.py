"""Selecting ridge CCA's hyperparameters by retrieval on the folds, for the linear and kernel methods.

The hyperparameters are `shrinkage_factor`, overall and for each view; `standardize` for each view; the
fields of `AxisWeighting` and `HubParameters`; and `max_axes`, which is set during the coarse search.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON, multiply
from comodal.compute.threads import map_in_threads
from comodal.fitting.methods.cca import CcaSolution, CcaSolver, Whitening, combine_rows
from comodal.fitting.model_selection import (
    DEFAULT_HUB_PARAMETERS,
    FEW_ITEMS_Z_SCORE,
    HUB_GRID,
    MAX_SEPARATE_VIEWS,
    SCORE_TOLERANCE,
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    ParameterGrid,
    ViewParts,
    build_view_grid,
    get_hub_parameters,
    has_few_items,
)
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, ViewVectors, score_folds
from comodal.spaces.projection import ProjectionPart
from comodal.storage import JsonObject

SHRINKAGE_FACTORS = tuple(3.0**exponent for exponent in range(-9, 7))
# The number of training rows from which a refit estimates vector lengths and axis signs.
CALIBRATION_ROWS = 512
# The initial shrinkage is this times columns / items, because noise in the scatter grows with that ratio.
_INITIAL_SHRINKAGE = 5.0
_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0)
_LIFTS = (0.0, 0.5, 1.0, 2.0)
_MIN_LIFT_Z_SCORE = 2.0
_DIMS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
_COARSE_DIM = 128


class AxisWeighting(NamedTuple):
    """How shared axes become the coordinates of a space.

    The first `dim` axes are each weighted by their correlation to the `power`. A nonzero `lift` replaces
    the last coordinate by a constant, `lift` times the RMS vector length, so that cosine also compares
    lengths. Spaces with few strong axes need this.
    """

    dim: int
    power: float
    lift: float

    def weight_axes(self, coordinates: np.ndarray, correlations: np.ndarray) -> np.ndarray:
        """Weight the columns of `coordinates` (n, axes), and truncate or zero-pad them to (n, dim)."""
        axis_count = min(self.dim - bool(self.lift), len(correlations))
        axis_weights = (correlations[:axis_count] / correlations[:1]) ** self.power
        weighted = np.zeros((len(coordinates), self.dim), np.float32)
        weighted[:, :axis_count] = coordinates[:, :axis_count] * axis_weights
        return weighted

    def compute_vectors(self, coordinates: np.ndarray, correlations: np.ndarray) -> np.ndarray:
        """Return vectors (n, dim) in the space, from `coordinates` (n, axes) on the shared axes."""
        vectors = self.weight_axes(coordinates, correlations)
        if self.lift:
            vectors[:, -1] = self.lift * _compute_rms_length(vectors)
        return vectors

    def build_part(
        self, weights: np.ndarray, bias: np.ndarray, correlations: np.ndarray, coordinates: np.ndarray
    ) -> ProjectionPart:
        """Return `compute_vectors` as an affine map, scaled so that `coordinates` have RMS length 1."""
        length = _compute_rms_length(self.weight_axes(coordinates, correlations))
        weighted_bias = self.weight_axes(bias[None] / length, correlations)[0]
        if self.lift:
            weighted_bias[-1] = self.lift
        return ProjectionPart(self.weight_axes(weights / length, correlations), weighted_bias)


def _compute_rms_length(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.vecdot(vectors, vectors).mean())) or 1.0


def _limit_axes(solver: CcaSolver, dim: int) -> int | None:
    """Return the `max_axes` that gives an accurate space of `dim` dimensions, or None to solve exactly."""
    return 2 * max(dim, _COARSE_DIM) if solver.is_large else None


def _compute_decay_ratio(left: np.ndarray, right: np.ndarray) -> float:
    """Return how many times faster the correlations `left` fall than `right`, on a logarithmic scale."""
    count = min(len(left), len(right), _COARSE_DIM)
    left_decay, right_decay = (np.log(values[:1] / values[:count]).sum() for values in (left, right))
    return float(np.clip((left_decay + EPSILON) / (right_decay + EPSILON), 1, 2))


def _get_weighting(parameters: Hyperparameters) -> AxisWeighting:
    return AxisWeighting(parameters["dim"], parameters["power"], parameters["lift"])


class CcaSearch:
    """The search over one feature space.

    Args:
        solvers: for each fold, a solver of its training items' moments.
        fold_features: for each fold, `fold.vectors` in the solvers' feature space.
        item_count: the number of items in each solver's moments.
        final_widths: each view's width in the refit, where the solvers have only its leading axes.
    """

    def __init__(
        self,
        folds: Sequence[Fold],
        solvers: Sequence[CcaSolver],
        fold_features: Sequence[ViewVectors],
        item_count: int,
        options: FitOptions,
        final_widths: Mapping[str, int] | None = None,
    ) -> None:
        self._has_few_classes = folds[0].has_few_classes
        self._has_few_items = has_few_items(folds[0].training_set)
        # A lift compares lengths, which would match the items of batches that differ in variance.
        self._lifts = (0.0,) if folds[0].training_set.provenance.is_heteroscedastic else _LIFTS
        self._solvers = solvers
        self._fold_features = fold_features
        self._item_count = item_count
        self._options = options
        self._views = solvers[0].view_names
        self._column_counts = {
            view: np.count_nonzero(solvers[0].moments.compute_variances(view)) for view in self._views
        }
        self._final_column_counts = final_widths or self._column_counts
        self._is_truncated = final_widths not in (None, solvers[0].moments.widths)
        self._fold_correlations = np.ones(1)
        self._search = CoordinateSearch(
            folds,
            lambda parameters: score_folds(
                folds, self.project_folds(parameters), get_hub_parameters(parameters)
            ),
        )
        self.compute_score = self._search.compute_score
        self._get_combinations = cache(self._combine_fold_rows)
        self._get_solutions = lru_cache(3)(self._solve_folds)
        self._get_coordinates = lru_cache(3)(self._compute_coordinates)

    def build_initial_parameters(
        self, standardized_views: Collection[str] = (), overrides: Hyperparameters | None = None
    ) -> Hyperparameters:
        parameters = DEFAULT_HUB_PARAMETERS | {
            "shrinkage_factor": 1.0,
            "power": 1.0 if self._options.power is None else self._options.power,
            "lift": 0.0,
            "max_axes": _COARSE_DIM,
        }
        for view in self._views:
            parameters["shrinkage_factor", view] = 1.0
            parameters["standardize", view] = view in standardized_views
        parameters |= overrides or {}
        parameters["dim"] = min(
            self._options.dim or _COARSE_DIM, self._count_axes(parameters) + 1, _COARSE_DIM
        )
        return parameters

    def _build_whitenings(self, parameters: Hyperparameters, item_count: int) -> tuple[Whitening, ...]:
        """Return each view's whitening in a refit to `item_count` items."""
        whitenings = []
        for view in self._views:
            shrinkage = self._options.shrinkage
            if shrinkage is None:
                factor = parameters["shrinkage_factor"] * parameters["shrinkage_factor", view]
                shrinkage = factor * _INITIAL_SHRINKAGE * self._final_column_counts[view] / item_count
            whitenings.append(Whitening(shrinkage, parameters["standardize", view]))
        return tuple(whitenings)

    def _build_fold_whitenings(self, parameters: Hyperparameters) -> tuple[Whitening, ...]:
        """Return whitenings that give the folds' solvers the same ridge, whatever their widths."""
        whitenings = self._build_whitenings(parameters, self._item_count)
        ratios = [self._column_counts[view] / max(self._final_column_counts[view], 1) for view in self._views]
        return tuple(
            Whitening(shrinkage * ratio, standardize)
            for (shrinkage, standardize), ratio in zip(whitenings, ratios, strict=True)
        )

    def _sort_views_by_loading(self, parameters: Hyperparameters) -> list[str]:
        """Return the views by their part in the strongest shared axes, so that weak views are adjacent."""
        solution = self._get_solutions(self._build_fold_whitenings(parameters), parameters["max_axes"])[0]
        loadings = {
            view: np.square(solution.device.to_numpy(directions)).astype(float) @ solution.correlations**4
            for view, directions in solution.directions.items()
        }
        return sorted(self._views, key=lambda view: -loadings[view].sum())

    def _release_folds(self) -> None:
        """Free the folds' matrices, of which `fit_parts` needs none."""
        self._solvers, self._fold_features = (), ()
        for cached in (self._get_solutions, self._get_coordinates, self._get_combinations):
            cached.cache_clear()

    def _solve_folds(self, whitenings: tuple[Whitening, ...], max_axes: int | None) -> list[CcaSolution]:
        whitenings_by_view = dict(zip(self._views, whitenings, strict=True))

        def solve_fold(index: int) -> CcaSolution:
            return self._solvers[index].solve(
                whitenings_by_view, max_axes, partial(self._get_combinations, index)
            )

        return list(map_in_threads(solve_fold, range(len(self._solvers))))

    def _combine_fold_rows(self, fold_index: int, view: str, count: int) -> np.ndarray:
        rows = self._fold_features[fold_index][view][-CALIBRATION_ROWS:]  # the training rows come last
        return combine_rows(rows, count, seed=self._views.index(view))

    def _compute_coordinates(
        self, whitenings: tuple[Whitening, ...], max_axes: int | None, axis_count: int
    ) -> list[ViewVectors]:
        """Return each fold's rows on the first `axis_count` shared axes, unweighted."""
        solutions = self._get_solutions(whitenings, max_axes)

        def project_fold(index: int) -> ViewVectors:
            return {
                view: multiply(self._fold_features[index][view], weights) + bias.astype(weights.dtype)
                for view, (weights, bias) in solutions[index].compute_affine_maps(axis_count).items()
            }

        return list(map_in_threads(project_fold, range(len(solutions))))

    def _count_axes(self, parameters: Hyperparameters) -> int:
        whitenings = self._build_fold_whitenings(parameters)
        solutions = self._get_solutions(whitenings, parameters["max_axes"])
        return max(len(solution.correlations) for solution in solutions)

    def project_folds(self, parameters: Hyperparameters) -> list[ViewVectors]:
        """Return each fold's rows in the space that `parameters` give on that fold."""
        whitenings, max_axes = self._build_fold_whitenings(parameters), parameters["max_axes"]
        weighting = _get_weighting(parameters)
        # Projecting onto extra axes lets the dimension search reuse one cached product.
        axis_count = max_axes or max(weighting.dim, 3 * _COARSE_DIM)
        fold_coordinates = self._get_coordinates(whitenings, max_axes, axis_count)
        solutions = self._get_solutions(whitenings, max_axes)
        return [
            {
                view: weighting.compute_vectors(rows, solution.correlations)
                for view, rows in coordinates.items()
            }
            for coordinates, solution in zip(fold_coordinates, solutions, strict=True)
        ]

    def _build_weighting_grid(self, dim: int) -> ParameterGrid:
        grid: ParameterGrid = {"power": _POWERS} if self._options.power is None else {}
        grid["lift"] = self._lifts if dim > 1 else (0.0,)
        return grid

    def search_coarsely(self, parameters: Hyperparameters) -> Hyperparameters:
        """Select only the axis weighting and one shrinkage factor for all views.

        Less shrinkage and a higher power compensate for each other, so whichever moves first can leave the
        other at a local optimum. Both orders are tried.
        """
        weighting_grid = self._build_weighting_grid(parameters["dim"])
        shrinkage_grid: ParameterGrid = {"shrinkage_factor": SHRINKAGE_FACTORS}
        grids = (weighting_grid | shrinkage_grid, shrinkage_grid | weighting_grid)
        best = max((self._search.maximize(parameters, grid) for grid in grids), key=self.compute_score)
        return self._search.maximize(best, grids[0])

    def search_fully(
        self, parameters: Hyperparameters, auto_scaled_views: Collection[str] = ()
    ) -> tuple[Hyperparameters, list[JsonObject]]:
        """Return the best parameters and the dimensions' scores. `auto_scaled_views` may stay raw."""
        parameters = self.search_coarsely(parameters)
        scaled_views = [view for view in self._views if view in auto_scaled_views]
        view_grid = build_view_grid("standardize", scaled_views, (False, True))
        views = (
            self._sort_views_by_loading(parameters) if len(self._views) > MAX_SEPARATE_VIEWS else self._views
        )
        view_grid |= build_view_grid("shrinkage_factor", views, SHRINKAGE_FACTORS)
        parameters = self._search.maximize(parameters, view_grid)
        dim = self._options.dim or parameters["dim"]
        parameters |= {"max_axes": _limit_axes(self._solvers[0], dim), "dim": dim}
        parameters = self._search.maximize(
            parameters, self._build_weighting_grid(parameters["dim"]) | HUB_GRID
        )
        # A lift that is no help costs recall, and has had several trials in which to win by chance.
        unlifted = parameters | {"lift": 0.0}
        if not self._search.is_better(parameters, unlifted, _MIN_LIFT_Z_SCORE):
            parameters = unlifted
        if self._options.dim:
            return parameters, []
        scores = self._score_dimensions(parameters)
        best_dim = min(
            dim for dim, score in scores.items() if score >= max(scores.values()) - SCORE_TOLERANCE
        )
        # Real galleries are larger than a fold's and need finer distinctions, so take the next larger
        # dimension unless it scores clearly lower. The gain of a long tail of weak axes is below a fold's
        # noise, so a wide space takes two steps.
        min_score = scores[best_dim] - 10 * SCORE_TOLERANCE
        larger_dims = sorted(dim for dim in scores if dim > best_dim and scores[dim] > min_score)
        step_count = 2 if best_dim >= _COARSE_DIM else 1
        # Two dimensions can separate the few classes of a fold, but not all the classes at once.
        parameters["dim"] = (
            max(scores) if self._has_few_classes else [best_dim, *larger_dims[:step_count]][-1]
        )
        widest = parameters | {"dim": max(scores)}
        if self._has_few_items and not self._search.is_better(parameters, widest, FEW_ITEMS_Z_SCORE):
            parameters = widest
        return parameters, [{"dim": dim, "score": scores[dim]} for dim in sorted(scores)]

    def _score_dimensions(self, parameters: Hyperparameters) -> dict[int, float]:
        """Score dimensions above `_COARSE_DIM` while they improve, and the others until they clearly lose."""
        max_dim = max(self._count_axes(parameters) + bool(parameters["lift"]), 1)
        dims = [*(dim for dim in _DIMS if dim < max_dim), max_dim]
        scores: dict[int, float] = {}
        for dim in (dim for dim in dims if dim > _COARSE_DIM):
            best_score = max(scores.values(), default=0.0)
            scores[dim] = self.compute_score({**parameters, "dim": dim})
            if scores[dim] < best_score + SCORE_TOLERANCE:
                break
        for dim in (dim for dim in reversed(dims) if dim <= _COARSE_DIM):
            scores[dim] = self.compute_score({**parameters, "dim": dim})
            if scores[dim] < 0.8 * max(scores.values()):
                break
        return scores

    def fit_parts(
        self, parameters: Hyperparameters, solver: CcaSolver, item_count: int, sample: ViewVectors
    ) -> dict[str, ProjectionPart]:
        """Return each view's map, from a solver of `item_count` items and a `sample` of their features."""
        whitenings = self._build_whitenings(parameters, item_count)
        weighting = _get_weighting(parameters)
        solution = solver.solve(
            dict(zip(self._views, whitenings, strict=True)),
            _limit_axes(solver, weighting.dim),
            lambda view, count: combine_rows(sample[view], count, seed=self._views.index(view)),
        )
        if self._options.power is None and self._is_truncated:
            # More features raise every correlation, so it takes a higher power to give the selected weights.
            decay_ratio = _compute_decay_ratio(self._fold_correlations, solution.correlations)
            weighting = weighting._replace(power=weighting.power * decay_ratio)
        maps = solution.compute_affine_maps(weighting.dim)
        coordinates = {view: sample[view] @ weights + bias for view, (weights, bias) in maps.items()}
        # An eigenvector's sign is arbitrary. The sign of the skewness does not depend on the rows' order.
        third_moments = sum((rows * rows * rows).sum(axis=0) for rows in coordinates.values())
        signs = np.where(third_moments < 0, -1, 1)
        return {
            view: weighting.build_part(
                signs * weights, signs * bias, solution.correlations, coordinates[view]
            )
            for view, (weights, bias) in maps.items()
        }

    def describe_parameters(self, parameters: Hyperparameters, item_count: int) -> JsonObject:
        whitenings = self._build_whitenings(parameters, item_count)
        shrinkages = [float(f"{whitening.shrinkage:.3g}") for whitening in whitenings]
        return {
            "shrinkage": dict(zip(self._views, shrinkages, strict=True)),
            "power": parameters["power"],
            "lift": parameters["lift"],
        }

    def build_candidate(
        self,
        method: str,
        parameters: Hyperparameters,
        refit: Callable[[], ViewParts],
        description: JsonObject,
        dimension_scores: list[JsonObject],
    ) -> FitCandidate:
        """End the search, after which only `fit_parts` and `describe_parameters` may be called."""
        score, fold_vectors = self.compute_score(parameters), self.project_folds(parameters)
        solutions = self._get_solutions(self._build_fold_whitenings(parameters), parameters["max_axes"])
        self._fold_correlations = solutions[0].correlations
        self._release_folds()
        return FitCandidate(
            method=method,
            score=score,
            fold_vectors=fold_vectors,
            hubs=get_hub_parameters(parameters),
            refit=refit,
            description=description,
            dimension_scores=dimension_scores,
        )
