"""Choosing the space to refit: the method's own, or a discounted, self-trained or identity one.

Each addition is kept only if it wins on the same held-out items.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from comodal.fitting.methods.comparison import compare_methods
from comodal.fitting.methods.shared_columns import (
    allows_identity,
    find_corresponding_views,
    is_significantly_better,
    select_identity,
)
from comodal.fitting.mismatch_detection.discounting import (
    Selection,
    select_with_discounting,
    summarize_mismatches,
)
from comodal.fitting.model_selection import FitCandidate, select_candidate
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import project_onto_row_spans
from comodal.fitting.self_training.selection import SELF_TRAINED_METHOD, try_self_training
from comodal.fitting.splits import Fold, HubParameters, Validation, make_folds, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.progress import log, track_progress
from comodal.spaces.evaluation.retrieval import disable_logging
from comodal.storage import JsonObject

# Penalties from fewer rows are mostly noise, which a fold's small gallery cannot show.
_MIN_HUB_REFERENCE_ROWS = 100


class FinalSelection(NamedTuple):
    """The winning candidate, the set and folds that it was scored on, and its entries for the record."""

    training_set: TrainingSet
    folds: Sequence[Fold]
    candidate: FitCandidate
    record_entries: JsonObject


def select_final_candidate(
    original_set: TrainingSet, options: FitOptions, validation: Validation, max_dim: int | None
) -> FinalSelection:
    """Split `original_set`, and return the best candidate of at most `max_dim` dimensions."""
    uses_identity = allows_identity(options) or options.method == "map"
    shared_views = find_corresponding_views(original_set) if uses_identity else []
    self_training = try_self_training(original_set, options, validation)
    projected_set = original_set
    if not (shared_views and options.into):  # a map's identity prior needs the views' own columns
        projected_set = project_onto_row_spans(original_set, self_training.read_distractors(original_set))
    paired_folds = make_folds(projected_set, validation, self_training.read_distractors(projected_set))
    paired = _limit_hub_correction(_select_from_pairs(projected_set, paired_folds, options, max_dim))
    training_set, folds, candidate = self_training.select_better(
        paired.training_set, paired.folds, paired.candidate
    )
    if shared_views and not options.into:
        identity_folds = folds
        if training_set is not original_set:
            with disable_logging():  # the first folds gave the same warnings
                distractors = self_training.read_distractors(original_set)
                identity_folds = make_folds(original_set, validation, distractors)
        identity = select_identity(original_set, identity_folds, shared_views, max_dim)
        if not is_significantly_better(candidate, folds, identity, identity_folds):
            training_set, folds, candidate = original_set, identity_folds, identity
    candidate = self_training.record_usage(candidate, paired.candidate)

    entries: JsonObject = {"mismatches": summarize_mismatches(candidate, folds, paired.training_estimates)}
    if options.compare and candidate.method == SELF_TRAINED_METHOD:
        entries["comparison"] = compare_methods(paired.training_set, paired.folds, options, paired.candidate)
    elif options.compare:
        entries["comparison"] = compare_methods(training_set, folds, options, candidate)
    return FinalSelection(training_set, folds, candidate, entries)


def _select_from_pairs(
    training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions, max_dim: int | None
) -> Selection:
    """Run the method that `options` names, with mismatched pairs discounted if that helps."""
    with track_progress("Choosing settings", unit="trials") as progress_bar:
        progress_bar.unit_scale, progress_bar.miniters = False, 1  # trials are few, and vary in duration
        folds[0].on_score = progress_bar.update
        select = partial(select_candidate, options=options)
        selection = select_with_discounting(training_set, folds, options, select)
        new_dim = selection.candidate.dim
        if not max_dim or new_dim <= max_dim:
            return selection
        log.info(
            f"the space keeps its {max_dim} dimensions, where a new fit would have {new_dim}; "
            f"--dim {new_dim} widens it, and all vectors must then be transformed again"
        )
        candidate = select_candidate(selection.training_set, selection.folds, replace(options, dim=max_dim))
        return selection._replace(candidate=candidate)


def _limit_hub_correction(selection: Selection) -> Selection:
    """Return `selection` without hub correction if no view has enough paired rows to estimate it."""
    candidate = selection.candidate
    row_count = max(len(rows.values) for rows in selection.training_set.items.rows.values())
    if row_count >= _MIN_HUB_REFERENCE_ROWS or not candidate.hubs.strength:
        return selection
    hubs = HubParameters(strength=0.0)
    score = score_folds(selection.folds, candidate.fold_vectors, hubs)
    return selection._replace(candidate=replace(candidate, hubs=hubs, score=score))
