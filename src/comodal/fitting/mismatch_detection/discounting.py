"""A fit's step that estimates the mismatched fraction, and selects again with those pairs discounted.

Validation items are never weighted, and a fold's training weights come from its training items alone.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.linalg import normalize_rows
from comodal.fitting.mismatch_detection.detector import (
    MismatchDetector,
    RowValues,
    ViewMaps,
    compute_losses,
    list_tested_views,
    weight_items,
)
from comodal.fitting.mismatch_detection.mixture import (
    MismatchEstimate,
    compute_mismatch_probabilities,
    compute_p_values,
    estimate_mismatches,
)
from comodal.fitting.model_selection import FitCandidate
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import MAX_SAMPLE_ITEMS, TrainingSet
from comodal.storage import JsonObject

# With fewer, the scoring spaces learn too little to weight anything.
_MIN_ITEMS = 100
_MIN_GAIN_Z_SCORE = 2.0

type Estimates = dict[str, MismatchEstimate]
type CandidateSelector = Callable[[TrainingSet, Sequence[Fold]], FitCandidate]


class Selection(NamedTuple):
    """A candidate, and the training set and folds that it was selected on.

    `training_estimates` are by view, and only for validation items from other files, which say nothing of
    the training pairs.
    """

    training_set: TrainingSet
    folds: Sequence[Fold]
    candidate: FitCandidate
    training_estimates: Estimates | None = None


def select_with_discounting(
    training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions, select: CandidateSelector
) -> Selection:
    """Run `select`, and run it again on weighted pairs if its held-out scores show mismatches."""
    candidate = select(training_set, folds)
    plain = Selection(training_set, folds, candidate)
    is_requested = options.discount_mismatches and options.method != "ridge"  # the paper's plain baseline
    is_discountable = is_requested and len(training_set.items) >= _MIN_ITEMS
    is_external = not len(folds[0].excluded_items)
    if not (is_external or (is_discountable and _has_mismatches(_estimate_on_folds(candidate, folds)))):
        return plain
    # Only its sample is at hand when a space is updated or merged, and every route must give one result.
    eligible_items = training_set.hash_order[: MAX_SAMPLE_ITEMS if options.updatable else None]
    detector = MismatchDetector(training_set)
    fold_items = [eligible_items[~np.isin(eligible_items, fold.excluded_items)] for fold in folds]
    if not all(map(len, fold_items)):
        return plain
    fold_spaces = [detector.fit_spaces(detector.read_sample(item_indices)) for item_indices in fold_items]
    estimates, has_gain = _evaluate_detector(detector, folds, fold_spaces)
    if is_external:
        items = training_set.items[eligible_items[:MAX_SAMPLE_ITEMS]]
        p_values = detector.score_items(items, training_set.reader, fold_spaces[0][1])
        estimates = {view: estimate_mismatches(values) for view, values in p_values.items()}
        plain = plain._replace(training_estimates=estimates)
    is_distinguishable = any(
        estimate.is_substantial and estimate.is_distinguishable for estimate in estimates.values()
    )
    if not (is_discountable and _has_mismatches(estimates) and (is_distinguishable or has_gain)):
        return plain
    weighted_folds = [
        fold.replace_training_set(_weight_set(training_set, detector, spaces, item_indices))
        for fold, (_, spaces), item_indices in zip(folds, fold_spaces, fold_items, strict=True)
    ]
    _, spaces = detector.fit_spaces(detector.read_sample(eligible_items))
    weighted_set = _weight_set(training_set, detector, spaces, eligible_items)
    weighted = select(weighted_set, weighted_folds)
    # A few mismatches cost less than the score's noise, so distinguishable ones need only show no clear loss.
    item_count = sum(len(fold.validation_items) for fold in folds)
    score_noise = 0.5 * (max(candidate.score * (1 - candidate.score), 1e-3) / item_count) ** 0.5
    if weighted.score < candidate.score + (-score_noise if is_distinguishable else score_noise / 2):
        return plain
    return Selection(weighted_set, weighted_folds, weighted, plain.training_estimates)


def _has_mismatches(estimates: Estimates) -> bool:
    return any(estimate.is_substantial for estimate in estimates.values())


def _estimate_on_folds(candidate: FitCandidate, folds: Sequence[Fold]) -> Estimates:
    """Estimate each tested view's mismatched fraction from the candidate's vectors of validation items."""
    views = list_tested_views(folds[0].training_set.items)
    p_values = {view: [np.zeros(0)] for view in views}
    for fold, projected in zip(folds, candidate.fold_vectors, strict=True):
        links = defaultdict(list)
        for (a, b), (a_rows, b_rows) in fold.linked_rows.items():
            links[a].append((b, a_rows, b_rows))
            links[b].append((a, b_rows, a_rows))
        offsets = dict(zip(projected, np.cumsum([0, *map(len, projected.values())]), strict=False))
        vectors = normalize_rows(np.concatenate(list(projected.values())))
        for view in links.keys() & views:
            rows = np.concatenate([own_rows + offsets[view] for _, own_rows, _ in links[view]])
            partners = np.concatenate([other_rows + offsets[other] for other, _, other_rows in links[view]])
            rows, first_links, row_indices = np.unique(rows, return_index=True, return_inverse=True)
            shape = (len(rows), len(vectors))
            adjacency = csr_array((np.ones(len(partners), np.float32), (row_indices, partners)), shape)
            # Rows that share their first partner are of one item.
            p_values[view].append(compute_p_values(vectors[rows], adjacency @ vectors, partners[first_links]))
    return {view: estimate_mismatches(np.concatenate(values)) for view, values in p_values.items()}


def _evaluate_detector(
    detector: MismatchDetector,
    folds: Sequence[Fold],
    fold_spaces: Sequence[tuple[list[ViewMaps], list[ViewMaps]]],
) -> tuple[Estimates, bool]:
    """Return the estimates on the validation items, and whether the reweighting improves their scores."""
    before, after = [], []
    for fold, (initial_spaces, final_spaces) in zip(folds, fold_spaces, strict=True):
        items = detector.project_items(fold.validation_items)
        before.append(detector.score_rows(items, initial_spaces[0]))
        after.append(detector.score_rows(items, final_spaces[0]))
    estimates = {
        view: estimate_mismatches(np.concatenate([p_values[view] for p_values in after]))
        for view in detector.views
    }
    gains = np.nan_to_num(compute_losses(before) - compute_losses(after))
    has_gain = gains.sum() > _MIN_GAIN_Z_SCORE * np.linalg.norm(gains)
    return estimates, bool(has_gain)


def _weight_set(
    training_set: TrainingSet, detector: MismatchDetector, spaces: list[ViewMaps], item_indices: np.ndarray
) -> TrainingSet:
    """Return the set with the rows of `item_indices` weighted by their probabilities of being correct."""
    item_indices = np.sort(item_indices)
    items = training_set.items
    probabilities: RowValues = {}
    for view, p_values in detector.score_items(items[item_indices], training_set.reader, spaces).items():
        probabilities[view] = np.ones(len(items.rows[view].values))
        if estimate_mismatches(p_values).is_substantial:
            is_scored = np.isin(items.rows[view].item_indices, item_indices)
            probabilities[view][is_scored] -= np.nan_to_num(compute_mismatch_probabilities(p_values))
    weighted_set = replace(
        training_set, items=weight_items(items, probabilities), stored_moments=None, is_discounted=True
    )
    if training_set.item_count == len(items):
        return weighted_set
    unsampled_moments = training_set.moments - training_set.compute_moments()
    return replace(weighted_set, stored_moments=unsampled_moments + weighted_set.moments)


def summarize_mismatches(
    candidate: FitCandidate, folds: Sequence[Fold], training_estimates: Estimates | None
) -> JsonObject:
    """Return a record's `mismatches`: the worst view's estimate, preferring a distinguishable one."""
    estimates = training_estimates or _estimate_on_folds(candidate, folds)

    def get_severity(view: str) -> tuple[bool, bool, float]:
        estimate = estimates[view]
        return (
            estimate.pair_count > 0,
            estimate.is_substantial and estimate.is_distinguishable,
            estimate.fraction,
        )

    view = max(estimates, key=get_severity)
    return {
        "fraction": estimates[view].fraction,
        "distinguishable": estimates[view].is_distinguishable,
        "pairs": estimates[view].pair_count,
        "view": view if len(estimates) > 2 else None,
        "discounted": folds[0].training_set.is_discounted,
    }


def describe_mismatches(mismatches: JsonObject) -> str:
    """Return a record's `mismatches` as a clause."""
    estimate = MismatchEstimate(mismatches["fraction"], mismatches["distinguishable"], mismatches["pairs"])
    clause = estimate.describe(f"the rows of {mismatches['view']!r}" if mismatches["view"] else "the pairs")
    if mismatches["discounted"]:
        return f"{clause}; the fit discounts them, but its held-out recall still counts them"
    return clause
