"""`--compare`: every registered method on the same folds, and the selected one on fewer pairs."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from time import perf_counter

import numpy as np

from comodal.fitting.diagnostics import evaluate_candidate
from comodal.fitting.methods.auto import CONCATENATED_METHOD, concatenate_candidates
from comodal.fitting.methods.registry import METHODS
from comodal.fitting.model_selection import FitCandidate, select_candidate
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import TrainingSet
from comodal.progress import log, track_progress
from comodal.storage import JsonObject

_METRICS = ("R@1", "R@5", "R@10", "mean_recall", "mrr")
_TRAINING_FRACTIONS = (0.5, 0.25)


def compare_methods(
    training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions, selected: FitCandidate
) -> list[JsonObject]:
    """Return a row for each method, then for the `selected` one on a half and a quarter of the items."""
    fraction_folds = {1.0: folds}
    for fraction in _TRAINING_FRACTIONS:
        fraction_folds[fraction] = [fold.subsample_training(fraction) for fold in folds]
    results: dict[tuple[str, str | None, float], tuple[FitCandidate, float]] = {}

    def run_method(method: str, into: str | None, fraction: float) -> tuple[FitCandidate, float]:
        """Return the candidate and the seconds that it took, including those of its components."""
        if (method, into, fraction) in results:
            return results[method, into, fraction]
        if method == CONCATENATED_METHOD:
            linear, linear_seconds = run_method("linear", None, fraction)
            kernel, kernel_seconds = run_method("kernel", None, fraction)
            start_time = perf_counter() - linear_seconds - kernel_seconds
            candidate = concatenate_candidates(linear, kernel, fraction_folds[fraction])
        else:
            dim = None if into else options.dim
            method_options = replace(options, method=method, into=into, dim=dim, updatable=False)
            start_time = perf_counter()
            candidate = select_candidate(training_set, fraction_folds[fraction], method_options)
        results[method, into, fraction] = candidate, perf_counter() - start_time
        return results[method, into, fraction]

    trials = [(method, into, 1.0) for method, into in _list_methods(training_set)]
    trials += [(selected.method, selected.target_view, fraction) for fraction in _TRAINING_FRACTIONS]
    rows = []
    for method, into, fraction in track_progress("Comparing", trials, unit="fits"):
        candidate, seconds = run_method(method, into, fraction)
        directions = evaluate_candidate(candidate, fraction_folds[fraction])["directions"]
        rows.append(
            {
                "method": f"{method} into {into}" if into else method,
                "pairs": fraction_folds[fraction][0].training_item_count,
                **{metric: float(np.mean([row[metric] for row in directions])) for metric in _METRICS},
                "dim": candidate.dim,
                "seconds": seconds,
            }
        )
    return rows


def _list_methods(training_set: TrainingSet) -> list[tuple[str, str | None]]:
    """Return each (method, target view) that can run. The concatenation stands in for "auto"."""
    views = training_set.view_names
    target_views = [a for a in views if all(training_set.has_shared_items(a, b) for b in views)]
    methods: list[tuple[str, str | None]] = []
    for method, entry in METHODS.items():
        if entry.extra and not find_spec(entry.extra):
            log.warning(f"{method} is left out of the comparison, as it needs the {entry.extra!r} extra")
        elif entry.maps_into_view:
            methods += [(method, view) for view in target_views]
        elif method != "auto":
            methods.append((method, None))
        if method == "kernel":
            methods.append((CONCATENATED_METHOD, None))
    return methods
