"""The default method: the best of the linear space, the kernel space and their concatenation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from comodal.compute.linalg import normalize_rows
from comodal.compute.threads import run_concurrently
from comodal.fitting.methods.kernel import KernelSearch
from comodal.fitting.methods.linear import select_linear
from comodal.fitting.model_selection import (
    FEW_ITEMS_Z_SCORE,
    HUB_GRID,
    SCORE_TOLERANCE,
    CoordinateSearch,
    FitCandidate,
    Hyperparameters,
    ViewParts,
    estimate_score_noise,
    get_hub_parameters,
    has_few_items,
)
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, ViewVectors, score_folds
from comodal.fitting.training_set import TrainingSet

CONCATENATED_METHOD = "linear+kernel"
_KERNEL_WEIGHTS = (0.15, 0.3, 0.5, 0.7, 0.85)
_PROBE_KERNEL_WEIGHT = 0.3
# Up to this item count the full kernel search is cheap, so a weaker probe justifies it.
_MAX_CHEAP_KERNEL_ITEMS = 30_000


def select_auto(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    # Covariates are regressed out of the columns, so kernel features would still reveal a batch's variance.
    if options.updatable or folds[0].has_few_classes or training_set.provenance.covariates:
        return select_linear(training_set, folds, options)
    kernel_search = KernelSearch(training_set, folds, options)
    _ = folds[0].moments  # both searches need them, and would each compute them
    linear, _ = run_concurrently(
        partial(select_linear, training_set, folds, options), lambda: kernel_search.best_probe
    )
    if not _is_kernel_promising(kernel_search, linear, folds[0]):
        return replace(
            linear, description={**linear.description, "kernel": "skipped, as a probe showed no gain"}
        )
    kernel = kernel_search.select_candidate()
    min_gain = FEW_ITEMS_Z_SCORE * estimate_score_noise(folds, linear.score)
    is_inconclusive = has_few_items(training_set) and kernel.score < linear.score + min_gain
    alternatives = [] if is_inconclusive else [kernel]
    if not options.dim:  # a concatenation would exceed a requested dimension
        alternatives.append(concatenate_candidates(linear, kernel, folds))
    best = linear
    for candidate in alternatives:
        if candidate.score > best.score + SCORE_TOLERANCE:
            best = candidate
    return best


def _is_kernel_promising(kernel_search: KernelSearch, linear: FitCandidate, fold: Fold) -> bool:
    """Return whether the probe improves on the linear space or, on a small training set, approaches it."""
    linear_score = score_folds([fold], linear.fold_vectors[:1], linear.hubs)
    if linear_score >= 1:  # every partner already ranks first
        return False
    probe = kernel_search.best_probe
    concatenated = _concatenate_vectors(linear.fold_vectors[0], probe.vectors, _PROBE_KERNEL_WEIGHT)
    if max(probe.score, score_folds([fold], [concatenated], linear.hubs)) > linear_score:
        return True
    return probe.score > 0.8 * linear_score and fold.training_set.item_count <= _MAX_CHEAP_KERNEL_ITEMS


def _concatenate_vectors(linear: ViewVectors, kernel: ViewVectors, kernel_weight: float) -> ViewVectors:
    linear_length, kernel_length = (1 - kernel_weight) ** 0.5, kernel_weight**0.5
    return {
        view: np.hstack(
            [linear_length * normalize_rows(linear[view]), kernel_length * normalize_rows(kernel[view])]
        )
        for view in linear
    }


def concatenate_candidates(linear: FitCandidate, kernel: FitCandidate, folds: Sequence[Fold]) -> FitCandidate:
    """Return the concatenation of both spaces, in which a cosine is a weighted mean of their cosines."""

    def project_folds(parameters: Hyperparameters) -> list[ViewVectors]:
        fold_pairs = zip(linear.fold_vectors, kernel.fold_vectors, strict=True)
        return [_concatenate_vectors(left, right, parameters["kernel_weight"]) for left, right in fold_pairs]

    search = CoordinateSearch(
        folds,
        lambda parameters: score_folds(folds, project_folds(parameters), get_hub_parameters(parameters)),
    )
    best = search.maximize(
        {"kernel_weight": 0.5, "sharpness": kernel.hubs.sharpness, "strength": kernel.hubs.strength},
        {"kernel_weight": _KERNEL_WEIGHTS, **HUB_GRID},
    )
    kernel_weight = best["kernel_weight"]

    def refit() -> ViewParts:
        linear_parts, kernel_parts = run_concurrently(linear.refit, kernel.refit)
        return {
            view: (
                *(
                    replace(part, length=(part.length or 1) * (1 - kernel_weight) ** 0.5)
                    for part in linear_parts[view]
                ),
                replace(kernel_parts[view][0], length=kernel_weight**0.5),
            )
            for view in linear_parts
        }

    description = {
        f"{candidate.method} {name}": value
        for candidate in (linear, kernel)
        for name, value in {"dimension": candidate.dim, **candidate.description}.items()
    }
    return FitCandidate(
        method=CONCATENATED_METHOD,
        score=search.compute_score(best),
        fold_vectors=project_folds(best),
        hubs=get_hub_parameters(best),
        refit=refit,
        description={**description, f"{kernel.method} share": kernel_weight},
        dimension_scores=max(linear, kernel, key=lambda candidate: candidate.score).dimension_scores,
    )
