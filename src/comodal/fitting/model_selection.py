"""What every fitting method returns, and the hyperparameter search that the methods share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pkgutil import resolve_name
from typing import Any

import numpy as np

from comodal.compute.linalg import EPSILON
from comodal.fitting.methods.registry import METHODS
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, HubParameters, ViewVectors, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.projection import ProjectionPart
from comodal.storage import JsonObject

# A hyperparameter's name, or (name, view) for one that each view has. In a grid, (name, view, view, ...)
# steps several views together.
type ParameterKey = str | tuple[str, ...]
type Hyperparameters = dict[ParameterKey, Any]
type ParameterGrid = dict[ParameterKey, Sequence[float]]
type ViewParts = dict[str, tuple[ProjectionPart, ...]]

# Smaller improvements of the score are ignored.
SCORE_TOLERANCE = 5e-4
HUB_GRID: ParameterGrid = {"sharpness": (5.0, 8.0, 13.0, 20.0, 32.0, 50.0), "strength": (0.0, 0.5, 0.85, 1.0)}
DEFAULT_HUB_PARAMETERS: Hyperparameters = dict(zip(HUB_GRID, HubParameters(), strict=True))
# One view among many moves the score by less than its noise, so those are searched in groups.
MAX_SEPARATE_VIEWS = 8
_VIEW_GROUP_COUNT = 4
# With fewer items a fold's gallery has under 25, in which poor settings rank partners as well as good ones.
_MIN_RELIABLE_ITEMS = 125
# There, a narrower or a kernel space must gain this many times the score's noise.
FEW_ITEMS_Z_SCORE = 4.0
# Columns whose deviations differ by more than this factor are taken to have unlike units.
_MAX_SCALE_RATIO = 30
_MIN_DEVIATION_Z_SCORE = 2.0


@dataclass(eq=False, kw_only=True)
class FitCandidate:
    """A method's best hyperparameters on the folds, and how to fit them to every item.

    Attributes:
        method: the name that the space records.
        score: the result of `score_folds`.
        fold_vectors: for each fold, `fold.vectors` in a space fitted without its validation items.
        refit: fits every item, and returns each view's parts. They take the training set's vectors.
        description: the selected hyperparameters, for the space's record.
        dimension_scores: the score of each dimension that was tried.
        target_view: the view that stays unchanged, if any. Such a space has no hub correction.
        min_rank_fraction: the space has collapsed below this fraction of the views' effective rank.
        aligned_views: the views that a test on all the pairs, with nothing fitted, has shown to align.
    """

    method: str
    score: float
    fold_vectors: Sequence[ViewVectors]
    hubs: HubParameters
    refit: Callable[[], ViewParts]
    description: JsonObject
    dimension_scores: list[JsonObject] = field(default_factory=list)
    target_view: str | None = None
    min_rank_fraction: float = 0.05
    aligned_views: Sequence[str] = ()

    @property
    def dim(self) -> int:
        return int(next(iter(self.fold_vectors[0].values())).shape[1])


def estimate_score_noise(folds: Sequence[Fold], score: float) -> float:
    """Approximate the standard error of the difference between two similar spaces' scores."""
    pair_count = sum(len(fold.linked_rows[pair][0]) for fold in folds for pair in fold.scored_pairs)
    return max(SCORE_TOLERANCE, 0.125 * (max(score * (1 - score), 0) / pair_count) ** 0.5)


def has_few_items(training_set: TrainingSet) -> bool:
    return training_set.item_count < _MIN_RELIABLE_ITEMS


def has_unlike_units(training_set: TrainingSet, view: str) -> bool:
    column_scales = training_set.scalers[view].scale
    return bool(column_scales.max() > _MAX_SCALE_RATIO * column_scales.min())


def _are_deviations_informative(training_set: TrainingSet, view: str) -> bool:
    """Return whether the view's columns of larger deviation share significantly more with the other views."""
    moments = training_set.moments
    variances = moments.compute_variances(view)
    is_varying = variances > EPSILON
    other_views = [other for other in training_set.view_names if other != view]
    shared_scatter = sum(np.square(moments.compute_scatter(view, other)).sum(axis=1) for other in other_views)
    features = np.stack([shared_scatter / (variances + EPSILON), -np.log(training_set.scalers[view].scale)])
    if is_varying.sum() < 2 or not np.ptp(features[:, is_varying], axis=1).all():
        return False
    correlation = np.corrcoef(features[:, is_varying])[0, 1]
    return bool(correlation * is_varying.sum() ** 0.5 > _MIN_DEVIATION_Z_SCORE)


def list_standardized_views(training_set: TrainingSet, options: FitOptions) -> list[str]:
    """Return the views that a search starts by standardising.

    Standardising amplifies weak columns, and few items cannot show that cost on the folds. With few items,
    a view whose scaling is "auto" therefore starts raw if its columns' deviations reflect signal, not units.
    """
    return [
        view
        for view in filter(training_set.is_standardized, training_set.view_names)
        if not has_few_items(training_set)
        or options.updatable  # a frozen view keeps its first scaling, however many items follow
        or options.get_scaling(view) != "auto"
        or has_unlike_units(training_set, view)
        or not _are_deviations_informative(training_set, view)
    ]


class CoordinateSearch:
    """Maximises `score_function` on the folds, one hyperparameter at a time. Scores are cached."""

    def __init__(self, folds: Sequence[Fold], score_function: Callable[[Hyperparameters], float]) -> None:
        self._score_function = score_function
        self._scores: dict[frozenset[object], float] = {}
        self._folds = folds

    def compute_score(self, parameters: Hyperparameters) -> float:
        key = frozenset(parameters.items())
        if key not in self._scores:
            self._scores[key] = self._score_function(parameters)
        return self._scores[key]

    def is_better(self, new: Hyperparameters, old: Hyperparameters, min_z_score: float = 1.0) -> bool:
        """Return whether `new` outscores `old` by more than `min_z_score` times the noise."""
        old_score = self.compute_score(old)
        return self.compute_score(new) > old_score + min_z_score * estimate_score_noise(
            self._folds, old_score
        )

    def maximize(self, initial: Hyperparameters, grid: ParameterGrid) -> Hyperparameters:
        """Step each key of `grid` in turn up or down its values, while the score gains more than noise."""
        best = dict(initial)
        for key, values in grid.items():
            tied_keys: list[ParameterKey] = (
                [key] if isinstance(key, str) else [(key[0], view) for view in key[1:]]
            )
            initial_index = index = values.index(best[tied_keys[0]])
            for step in (1, -1):
                while 0 <= index + step < len(values):
                    neighbour = best | dict.fromkeys(tied_keys, values[index + step])
                    if not self.is_better(neighbour, best):
                        break
                    best, index = neighbour, index + step
                if index != initial_index:
                    break
        return best

    def refine(self, initial: Hyperparameters, grid: ParameterGrid) -> Hyperparameters:
        """Move each key to the peak of a parabola through its value and both neighbours, in half steps.

        Three scores locate a maximum with less noise than a comparison of two. The values must be positive.
        """
        best = dict(initial)
        for key, values in grid.items():
            index = values.index(initial[key])
            if 0 < index < len(values) - 1:
                neighbourhood = values[index - 1 : index + 2]
                scores = [self.compute_score(best | {key: value}) for value in neighbourhood]
                offsets = np.linspace(-1, 1, 5)
                parabola = np.polyval(np.polyfit([-1, 0, 1], scores, 2), offsets)
                offset = offsets[np.argmax(parabola - SCORE_TOLERANCE * np.abs(offsets) / 10)]
                if offset:
                    best[key] = float(np.exp(np.interp(offset, [-1, 0, 1], np.log(neighbourhood))))
        return best


def build_view_grid(name: str, views: Sequence[str], values: Sequence[float]) -> ParameterGrid:
    """Return a grid of the hyperparameter `name` for each of a few `views`, or for groups of many."""
    group_size = 1 if len(views) <= MAX_SEPARATE_VIEWS else -(-len(views) // _VIEW_GROUP_COUNT)
    return {(name, *group): values for group in batched(views, group_size, strict=False)}


def get_hub_parameters(parameters: Hyperparameters) -> HubParameters:
    return HubParameters(parameters["sharpness"], parameters["strength"])


def select_candidate(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    """Run the registered method that `options.method` names."""
    select = resolve_name(f"comodal.fitting.methods.{METHODS[options.method].function}")
    return select(training_set, folds, options)


def build_candidate(
    method: str,
    folds: Sequence[Fold],
    fit_parts: Callable[[Fold | None], Mapping[str, ProjectionPart]],
    description: JsonObject | None = None,
) -> FitCandidate:
    """Make the candidate of a method whose hyperparameters are fixed, and select its hub correction.

    `fit_parts(fold)` returns each view's map, fitted to `fold.training_items` or `fold.moments`.
    `fit_parts(None)` does so for the whole training set.
    """
    fold_vectors = [project_fold(fold, fit_parts(fold)) for fold in folds]
    search = CoordinateSearch(
        folds, lambda parameters: score_folds(folds, fold_vectors, get_hub_parameters(parameters))
    )
    best = search.maximize(DEFAULT_HUB_PARAMETERS, HUB_GRID)
    return FitCandidate(
        method=method,
        score=search.compute_score(best),
        fold_vectors=fold_vectors,
        hubs=get_hub_parameters(best),
        refit=lambda: {view: (part,) for view, part in fit_parts(None).items()},
        description=description or {},
    )


def project_fold(fold: Fold, parts: Mapping[str, ProjectionPart]) -> dict[str, np.ndarray]:
    return {view: part(fold.vectors[view]) for view, part in parts.items()}
