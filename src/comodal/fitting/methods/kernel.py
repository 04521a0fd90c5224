"""The kernel method: ridge CCA on Nystrom features of an RBF kernel, which is scalable kernel CCA.

With every row as a landmark, the features span the kernel's feature space over the data, and the result is
exact kernel CCA (AlignXpert paper, section 3.1).
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from comodal.compute.threads import map_in_threads
from comodal.fitting.methods.cca import MAX_JOINT_AXES, MIN_VIEW_AXES, CcaSolver
from comodal.fitting.methods.cca_search import CALIBRATION_ROWS, CcaSearch
from comodal.fitting.methods.nystrom import (
    MAX_INPUT_AXES,
    ROWS_PER_LANDMARK,
    NystromMapper,
    RbfKernel,
    compose_parts,
)
from comodal.fitting.model_selection import (
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    ViewParts,
    build_view_grid,
    list_standardized_views,
)
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.scaling import compute_column_scales
from comodal.fitting.splits import Fold, ViewVectors
from comodal.fitting.training_set import FeatureMaps, TrainingSet, apply_part

_TOTAL_LANDMARKS = 2048
_MIN_VIEW_LANDMARKS = 384
_TOTAL_PROBE_LANDMARKS = 384
_MAX_PROBE_ITEMS = 4096
# A view's features in a search that solves every trial on several folds.
_MIN_SEARCH_FEATURES = 320
# The final space of three or more views gets this many times the search's features.
_FINAL_FEATURE_MULTIPLE = 2
# With this many, landmarks cover a view so densely that the rows behind them are represented no better than
# others. In a wider view they are, and landmarks from held-out rows would inflate the held-out score.
_MIN_SHARED_LANDMARKS_PER_COLUMN = 8
_GAMMAS = (1 / 4, 1.0, 4.0, 16.0, 64.0)


def _count_landmarks(training_set: TrainingSet) -> int:
    """Return each view's default landmark count.

    Beyond one for every two items they are midpoints, which add little to a view that is densely covered.
    """
    dense_count = 2 * _MIN_SHARED_LANDMARKS_PER_COLUMN * max(training_set.widths.values())
    useful_count = max(training_set.item_count // 2, dense_count)
    return max(min(_TOTAL_LANDMARKS // len(training_set.view_names), useful_count), _MIN_VIEW_LANDMARKS)


class KernelProbe(NamedTuple):
    """A fit with few landmarks on the first fold. The full search starts from its `parameters`."""

    kernel: RbfKernel
    score: float
    vectors: ViewVectors
    parameters: Hyperparameters


class KernelSearch:
    """Kernel CCA on the folds: cheap probes that select the kernel, then the full search."""

    def __init__(self, training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> None:
        self._training_set = training_set
        self._folds = folds
        self._options = options
        self._mapper = NystromMapper(training_set, options.landmarks)
        self._get_maps = cache(self._fit_maps)
        self._landmark_count = options.landmarks or _count_landmarks(training_set)

    def _count_features(self) -> tuple[int, int]:
        """Return each view's feature count in the search, and in the final space."""
        widths = self._training_set.widths.values()
        # A wide kernel's leading axes are linear, so it takes more features than input axes to add anything.
        min_count = 3 * min(max(widths), MAX_INPUT_AXES) // 2
        if len(widths) > 2:
            search_count = max(MAX_JOINT_AXES // len(widths), min(min_count, MIN_VIEW_AXES))
            final_count = _FINAL_FEATURE_MULTIPLE * search_count
        else:
            final_count = self._landmark_count
            search_count = max(min_count, _MIN_SEARCH_FEATURES) if len(self._folds) > 1 else final_count
        dim = self._options.dim or 0
        return min(max(search_count, dim), self._landmark_count), min(
            max(final_count, dim), self._landmark_count
        )

    def _build_solver(self, moments: Moments) -> CcaSolver:
        def compute_scales(_view: str, variances: np.ndarray, _standardize: bool) -> np.ndarray:
            return compute_column_scales(None, variances, standardize=False)

        return CcaSolver(moments, compute_scales, self._training_set.device, max_joint_axes=None)

    def _map_vectors(self, vectors: ViewVectors, feature_maps: FeatureMaps) -> ViewVectors:
        device = self._training_set.device
        return {view: apply_part(part, vectors[view], device) for view, part in feature_maps.items()}

    def _run_probe(self, kernel: RbfKernel, fixed_parameters: Hyperparameters | None) -> KernelProbe:
        """Score `kernel` under `fixed_parameters`, or else under the result of a coarse search."""
        fold = self._folds[0]
        landmark_count = _TOTAL_PROBE_LANDMARKS // min(len(self._training_set.view_names), 3)
        feature_maps = self._mapper.fit_maps(kernel, landmark_count, self._count_features()[0], fold)
        item_indices = fold.training_items[:_MAX_PROBE_ITEMS]
        moments = fold.training_set.compute_moments(item_indices, feature_maps)
        features = self._map_vectors(fold.vectors, feature_maps)
        search = CcaSearch(
            [fold], [self._build_solver(moments)], [features], len(item_indices), self._options
        )
        parameters = search.build_initial_parameters(overrides=fixed_parameters)
        if fixed_parameters is None:
            parameters = search.search_coarsely(parameters)
        return KernelProbe(
            kernel,
            search.compute_score(parameters),
            search.project_folds(parameters)[0],
            {name: parameters[name] for name in ("shrinkage_factor", "power", "lift")},
        )

    @cached_property
    def best_probe(self) -> KernelProbe:
        """The best probe over gamma, and over standardising each view whose scaling is "auto"."""
        views = self._training_set.view_names
        standardized_views = frozenset(list_standardized_views(self._training_set, self._options))
        initial_kernel = RbfKernel(self._options.gamma or _GAMMAS[0], standardized_views)
        probes = {initial_kernel: self._run_probe(initial_kernel, None)}

        def get_probe(parameters: Hyperparameters) -> KernelProbe:
            selected_views = frozenset(view for view in views if parameters["standardize", view])
            kernel = RbfKernel(parameters["gamma"], selected_views)
            if kernel not in probes:
                has_initial_gamma = kernel.gamma == initial_kernel.gamma
                fixed_parameters = probes[initial_kernel].parameters if has_initial_gamma else None
                probes[kernel] = self._run_probe(kernel, fixed_parameters)
            return probes[kernel]

        initial: Hyperparameters = {("standardize", view): view in standardized_views for view in views}
        initial["gamma"] = initial_kernel.gamma
        auto_scaled_views = [
            view
            for view in views
            if self._training_set.is_standardized(view) and self._options.get_scaling(view) == "auto"
        ]
        grid = build_view_grid("standardize", auto_scaled_views, (False, True))
        if not self._options.gamma:
            grid["gamma"] = _GAMMAS
        search = CoordinateSearch(self._folds[:1], lambda parameters: get_probe(parameters).score)
        return get_probe(search.maximize(initial, grid))

    def _find_source_fold(self, fold: Fold | None) -> Fold | None:
        """Return the fold whose training items give `fold`, or the refit, its landmarks; or None for all."""
        max_width = max(self._training_set.widths.values())
        is_sparsely_covered = _MIN_SHARED_LANDMARKS_PER_COLUMN * max_width > self._landmark_count
        # Distractors are never landmarks, so held-out rows that were would stand out among them.
        if fold and (is_sparsely_covered or fold.distractors):
            return fold
        has_enough_rows = len(self._folds[0].training_items) >= ROWS_PER_LANDMARK * self._landmark_count
        return self._folds[0] if has_enough_rows else None

    def fit_feature_maps(self, feature_count: int | None = None, fold: Fold | None = None) -> FeatureMaps:
        """Return each view's Nystrom map of the best probe's kernel, for `fold` or for the refit."""
        return self._get_maps(feature_count, self._find_source_fold(fold))

    def _fit_maps(self, feature_count: int | None, source_fold: Fold | None) -> FeatureMaps:
        return self._mapper.fit_maps(self.best_probe.kernel, self._landmark_count, feature_count, source_fold)

    def select_candidate(self) -> FitCandidate:
        """Run the full search with the best probe's kernel."""
        training_set, folds, kernel = self._training_set, self._folds, self.best_probe.kernel
        search_count, final_count = self._count_features()
        first_maps = self.fit_feature_maps(search_count, folds[0])
        is_shared = self._find_source_fold(folds[0]) is self._find_source_fold(None)
        shared_moments = training_set.compute_moments(None, first_maps) if is_shared else None

        def prepare_fold(fold: Fold) -> tuple[CcaSolver, ViewVectors]:
            maps = self.fit_feature_maps(search_count, fold)
            # With mismatches discounted, each fold has a training set of its own weights.
            if shared_moments is None or maps is not first_maps or fold.training_set is not training_set:
                moments = fold.training_set.compute_moments(fold.training_items, maps)
            elif len(fold.excluded_items):
                moments = shared_moments - training_set.compute_moments(fold.excluded_items, maps)
            else:
                moments = shared_moments
            return self._build_solver(moments), self._map_vectors(fold.vectors, maps)

        solvers, fold_features = zip(*map_in_threads(prepare_fold, folds), strict=True)
        final_widths = {view: min(len(part.landmarks), final_count) for view, part in first_maps.items()}
        item_count = len(folds[0].training_items)
        search = CcaSearch(folds, solvers, fold_features, item_count, self._options, final_widths)
        initial = search.build_initial_parameters(overrides=self.best_probe.parameters)
        best, dimension_scores = search.search_fully(initial)

        final_moments = shared_moments if final_count == search_count else None

        def refit() -> ViewParts:
            feature_maps = self.fit_feature_maps(final_count)
            moments = final_moments
            if moments is None:
                moments = training_set.compute_moments(None, feature_maps)
            sample = {view: training_set.sample_vectors(view, CALIBRATION_ROWS) for view in feature_maps}
            features = self._map_vectors(sample, feature_maps)
            parts = search.fit_parts(best, self._build_solver(moments), training_set.item_count, features)
            return {view: (compose_parts(feature_maps[view], part),) for view, part in parts.items()}

        description = {
            "scaling": training_set.describe_scalings(kernel.standardized_views),
            "gamma": kernel.gamma,
            **search.describe_parameters(best, training_set.item_count),
        }
        return search.build_candidate("kernel", best, refit, description, dimension_scores)


def select_kernel(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    return KernelSearch(training_set, folds, options).select_candidate()
