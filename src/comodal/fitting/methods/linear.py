"""The linear method: ridge CCA, with every hyperparameter selected by retrieval on held-out items."""

from collections.abc import Sequence

from comodal.fitting.methods.cca import CcaSolver
from comodal.fitting.methods.cca_search import CALIBRATION_ROWS, CcaSearch
from comodal.fitting.model_selection import FitCandidate, ViewParts, list_standardized_views
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import TrainingSet


def select_linear(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    views, device = training_set.view_names, training_set.device
    solvers = [CcaSolver(fold.moments, training_set.compute_column_scales, device) for fold in folds]
    search = CcaSearch(
        folds, solvers, [fold.vectors for fold in folds], folds[0].training_item_count, options
    )
    standardized_views = [view for view in views if training_set.is_standardized(view)]
    auto_scaled_views = [view for view in standardized_views if options.get_scaling(view) == "auto"]
    initial = search.build_initial_parameters(list_standardized_views(training_set, options))
    best, dimension_scores = search.search_fully(initial, auto_scaled_views)

    def refit() -> ViewParts:
        solver = CcaSolver(training_set.moments, training_set.compute_column_scales, device)
        sample = {view: training_set.sample_vectors(view, CALIBRATION_ROWS) for view in views}
        parts = search.fit_parts(best, solver, training_set.item_count, sample)
        return {view: (part,) for view, part in parts.items()}

    description = {
        "scaling": training_set.describe_scalings([view for view in views if best["standardize", view]]),
        **search.describe_parameters(best, training_set.item_count),
    }
    return search.build_candidate("linear", best, refit, description, dimension_scores)
