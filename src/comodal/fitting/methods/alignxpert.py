"""The AlignXpert method: the searches for its feature map, its loss weights and its dimension."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from comodal.compute.threads import map_in_threads
from comodal.fitting.methods.alignxpert_features import KernelFeatures, fit_linear_features
from comodal.fitting.methods.alignxpert_training import AlignXpertTrainer, limit_torch_threads
from comodal.fitting.model_selection import (
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    ParameterGrid,
    build_candidate,
    project_fold,
)
from comodal.fitting.options import FEATURE_MAPS, AlignXpertOptions, FitOptions
from comodal.fitting.preparation import MAX_UNREDUCED_WIDTH
from comodal.fitting.splits import Fold, HubParameters, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.projection import ProjectionPart
from comodal.storage import JsonObject

_WEIGHT_VALUES = {"stress_weight": (0.1, 0.3, 1.0, 3.0, 10.0), "regularization": (1e-5, 1e-4, 1e-3)}
_INITIAL_WEIGHTS = {"stress_weight": 1.0, "regularization": 1e-5}
_PRINTED_WEIGHTS = {"stress_weight": 0.1, "regularization": 1e-3}
_INITIAL_DIM = 64
_MIN_DIM_COUNT = 3
_MAX_SEARCH_FOLDS = 2
# AlignXpert aims to preserve every distance, where the other methods keep only what the views share.
_MIN_RANK_FRACTION = 0.25


class _AlignXpertSearch:
    """Trains and scores hyperparameters: `feature_map`, `dim` and the two loss weights."""

    def __init__(self, training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> None:
        self._training_set, self._options = training_set, options
        self._folds = folds[:_MAX_SEARCH_FOLDS]
        self.get_kernel_features = cache(partial(KernelFeatures, training_set, folds, options))
        self.coordinate_search = CoordinateSearch(folds, self._score_parameters)
        self._get_trainer = lru_cache(2 * len(self._folds))(self._build_trainer)
        self._get_parts = cache(self._train_parts)

    def _build_trainer(self, fold: Fold | None, feature_map: str) -> AlignXpertTrainer:
        if feature_map == "linear":
            features = fit_linear_features(self._training_set, fold)
        else:
            features = self.get_kernel_features().fit_features(fold)
        return AlignXpertTrainer(self._training_set, fold, features, self._options)

    def _train_parts(
        self,
        fold: Fold | None,
        feature_map: str,
        dim: int,
        stress_weight: float,
        regularization: float,
    ) -> dict[str, ProjectionPart]:
        return self._get_trainer(fold, feature_map).train_parts(dim, stress_weight, regularization)

    def fit_parts(self, fold: Fold | None, parameters: Hyperparameters) -> dict[str, ProjectionPart]:
        """Return each view's map, trained on the training items of `fold` or on all items."""
        return self._get_parts(fold, *(parameters[name] for name in ("feature_map", "dim", *_WEIGHT_VALUES)))

    def train_concurrently(self, trials: Sequence[Hyperparameters], folds: Sequence[Fold] = ()) -> None:
        """Cache the parts of each of `trials` on each of `folds`, which by default are the search's."""

        def train_fold(fold: Fold) -> None:
            list(map_in_threads(partial(self.fit_parts, fold), trials))

        list(map_in_threads(train_fold, folds or self._folds))

    def _score_parameters(self, parameters: Hyperparameters) -> float:
        self.train_concurrently([parameters])
        fold_vectors = [project_fold(fold, self.fit_parts(fold, parameters)) for fold in self._folds]
        return score_folds(self._folds, fold_vectors, HubParameters())


def _list_dimensions(training_set: TrainingSet, dim_range: tuple[int, int] | None) -> list[int]:
    """Return ascending dimensions about a factor of 2 apart, by default between the views' widths."""
    widths = [min(len(scaler.centre), MAX_UNREDUCED_WIDTH) for scaler in training_set.scalers.values()]
    min_dim, max_dim = dim_range or (min(widths), max(widths))
    dim_count = max(_MIN_DIM_COUNT, round(np.log2(max_dim / min_dim)) + 1)
    return sorted({round(dim) for dim in np.geomspace(min_dim, max_dim, dim_count)})


@limit_torch_threads()
def select_alignxpert(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    """Select the feature map and then the loss weights at one dimension, then the penalised dimension."""
    method_options = options.alignxpert or AlignXpertOptions()
    dims = [options.dim] if options.dim else _list_dimensions(training_set, method_options.dim_range)
    initial: Hyperparameters = {"dim": min(dims, key=lambda dim: abs(np.log(dim / _INITIAL_DIM)))}
    grid: ParameterGrid = {}
    for name, values in _WEIGHT_VALUES.items():
        if (requested_weight := getattr(method_options, name)) is not None:
            initial[name] = requested_weight
        elif method_options.as_printed:
            initial[name] = _PRINTED_WEIGHTS[name]
        else:
            initial[name], grid[name] = _INITIAL_WEIGHTS[name], values

    search = _AlignXpertSearch(training_set, folds, options)
    compute_score = search.coordinate_search.compute_score
    if method_options.fixed_feature_map:
        feature_map = method_options.fixed_feature_map
    elif folds[0].has_few_classes:
        feature_map = "linear"
    else:
        trials = [initial | {"feature_map": name} for name in FEATURE_MAPS]
        search.train_concurrently(trials)
        feature_map = max(trials, key=compute_score)["feature_map"]
    best = search.coordinate_search.maximize(initial | {"feature_map": feature_map}, grid)

    search.train_concurrently([best | {"dim": dim} for dim in reversed(dims)])
    dimension_scores = []
    for dim in dims:
        score = compute_score({**best, "dim": dim})
        penalty = method_options.width_penalty * dim / dims[-1]
        dimension_scores.append({"dim": dim, "score": score, "penalised": score - penalty})
    best["dim"] = max(dimension_scores, key=lambda row: row["penalised"])["dim"]
    description: JsonObject = {"feature map": feature_map, "scaling": dict(training_set.scalings)}
    if feature_map == "kernel":
        kernel = search.get_kernel_features().kernel
        scalings = training_set.describe_scalings(kernel.standardized_views)
        description |= {"scaling": scalings, "gamma": kernel.gamma}
    description |= {
        "stress weight": best["stress_weight"],
        "regularization": best["regularization"],
        "width penalty": method_options.width_penalty,
    }
    search.train_concurrently([best], folds)
    candidate = build_candidate("alignxpert", folds, lambda fold: search.fit_parts(fold, best), description)
    return replace(
        candidate,
        refit=limit_torch_threads()(candidate.refit),
        dimension_scores=dimension_scores,
        min_rank_fraction=_MIN_RANK_FRACTION,
    )
