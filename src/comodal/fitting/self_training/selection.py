"""Whether rows without partners are used: a self-trained space must win on the held-out pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from comodal.fitting.items import RowIndices
from comodal.fitting.mismatch_detection.discounting import Selection, select_with_discounting
from comodal.fitting.model_selection import SCORE_TOLERANCE, FitCandidate, build_candidate, project_fold
from comodal.fitting.options import FitOptions
from comodal.fitting.self_training.iteration import (
    DEFAULT_POWER,
    CrossMoments,
    Schedule,
    SelfTrainer,
    solve_shared_axes,
)
from comodal.fitting.self_training.unpaired_sample import (
    SemiPairedSet,
    build_semi_paired_set,
    count_distractors,
    select_unpaired_rows,
)
from comodal.fitting.splits import Fold, HubParameters, Validation, make_folds, score_folds
from comodal.fitting.training_set import ScaledViewReader, TrainingSet
from comodal.progress import track_progress
from comodal.spaces.evaluation.retrieval import disable_logging
from comodal.spaces.projection import ProjectionPart

SELF_TRAINED_METHOD = "self-trained"
_RECORD_KEY = "unpaired rows"
_MIN_UNPAIRED_ROWS = 100
# Above this the pairs have over 90% of the weight, so the plan changes little.
_MAX_ITEMS = 5000
# The time grows with the square of the number of views that are matched.
_MAX_MATCHED_VIEWS = 6
_DEFAULT_SHRINKAGE = 1.5
_FOLD_SCHEDULE = Schedule(round_count=8, row_count=2048, batch_rows=1024)
_REFIT_SCHEDULE = Schedule(round_count=14, row_count=8192, batch_rows=4096)


@dataclass(frozen=True, eq=False)
class SelfTrainedFit:
    """A self-trained candidate, with the set and the folds that it belongs to.

    `distractor_rows` holds the indices of the unpaired rows in those folds' galleries.
    """

    selection: Selection
    distractor_rows: Mapping[str, RowIndices]


@dataclass(frozen=True, eq=False)
class SelfTrainingTrial:
    """The result of `try_self_training`: a `fit`, or the `skip_reason`, or neither if all rows are paired."""

    fit: SelfTrainedFit | None = None
    skip_reason: str | None = None

    def read_distractors(self, training_set: TrainingSet) -> Mapping[str, np.ndarray]:
        """The rows that a competing candidate's folds need, for its score to be comparable."""
        return _read_rows(training_set, self.fit.distractor_rows) if self.fit else {}

    def select_better(
        self, training_set: TrainingSet, folds: Sequence[Fold], paired_candidate: FitCandidate
    ) -> tuple[TrainingSet, Sequence[Fold], FitCandidate]:
        """Return the set, folds and candidate of the self-trained fit if it wins, and else the arguments."""
        if not self.fit or self.fit.selection.candidate.score <= paired_candidate.score + SCORE_TOLERANCE:
            return training_set, folds, paired_candidate
        selection = self.fit.selection
        return selection.training_set, selection.folds, selection.candidate

    def record_usage(self, selected: FitCandidate, paired_candidate: FitCandidate) -> FitCandidate:
        """Add to the description of `selected` how many unpaired rows it used, or why it used none."""
        if self.fit:
            score = self.fit.selection.candidate.score
            scores = f"held-out score {score:.3f} with them, {paired_candidate.score:.3f} without"
            if selected is self.fit.selection.candidate:
                usage = f"{selected.description[_RECORD_KEY]} used ({scores})"
            elif selected is paired_candidate:
                usage = f"not used, as they did not help ({scores})"
            else:
                usage = "not used, as the views' columns already correspond"
        elif self.skip_reason:
            usage = f"not used, as {self.skip_reason}"
        else:
            return selected
        return replace(selected, description={**selected.description, _RECORD_KEY: usage})


def try_self_training(
    training_set: TrainingSet, options: FitOptions, validation: Validation
) -> SelfTrainingTrial:
    """Self-train on each fold, and return the candidate if that improves on its own starting point."""
    # With `into`, rows without partners are the rest of an index, and need no explanation.
    if options.into is not None or not any(map(len, training_set.unpaired_rows.values())):
        return SelfTrainingTrial()
    if reason := _find_skip_reason(training_set, options):
        return SelfTrainingTrial(skip_reason=reason)
    views = training_set.view_names
    unpaired_rows = {view: select_unpaired_rows(training_set, view, options.seed) for view in views}
    min_rows = max(_MIN_UNPAIRED_ROWS, training_set.item_count // 2)
    matched_views = [view for view in views if len(unpaired_rows[view]) >= min_rows][:_MAX_MATCHED_VIEWS]
    if len(matched_views) < 2:
        return SelfTrainingTrial(skip_reason=f"two views need at least {min_rows:,} distinct ones each")
    shrinkage = _DEFAULT_SHRINKAGE if options.shrinkage is None else options.shrinkage
    semi_paired_set = build_semi_paired_set(training_set, unpaired_rows, shrinkage)
    distractor_rows = {
        view: RowIndices(unpaired_rows[view][: count_distractors(len(unpaired_rows[view]))])
        for view in matched_views
    }
    with disable_logging():  # the folds of the pairs alone give the same warnings
        folds = make_folds(semi_paired_set, validation, _read_rows(semi_paired_set, distractor_rows))
    select = partial(_select_self_trained, matched_views=matched_views, options=options)
    selection = select_with_discounting(semi_paired_set, folds, options, select)
    if _RECORD_KEY not in selection.candidate.description:
        return SelfTrainingTrial(skip_reason="a probe showed no gain on the held-out pairs")
    return SelfTrainingTrial(SelfTrainedFit(selection, distractor_rows))


def _find_skip_reason(training_set: TrainingSet, options: FitOptions) -> str | None:
    if not options.self_training:
        return "self-training is turned off"
    if options.method != "auto":
        return "only the default method learns from them"
    if options.updatable:
        return "an updatable space learns only from pairs"
    if training_set.item_count > _MAX_ITEMS:
        return f"there are more than {_MAX_ITEMS:,} paired items"
    return None


def _read_rows(training_set: TrainingSet, row_indices: Mapping[str, RowIndices]) -> dict[str, np.ndarray]:
    reader = ScaledViewReader(training_set.source_views, training_set.scalers, training_set.bases)
    return {view: reader.read_vectors(view, indices) for view, indices in row_indices.items()}


def _select_self_trained(
    semi_paired_set: TrainingSet, folds: Sequence[Fold], matched_views: Sequence[str], options: FitOptions
) -> FitCandidate:
    """Return the self-trained candidate. Its description is empty if its rounds did not raise the score."""
    assert isinstance(semi_paired_set, SemiPairedSet)
    unpaired_vectors = {view: semi_paired_set.unpaired_vectors[view] for view in matched_views}
    fold_unpaired = {view: rows[count_distractors(len(rows)) :] for view, rows in unpaired_vectors.items()}
    initial_vectors, fold_parts = [], {}
    for fold in track_progress("Learning from unpaired rows", folds, unit="folds"):
        trainer = SelfTrainer(semi_paired_set, fold.moments)
        initial_parts = _build_parts(semi_paired_set, trainer.paired_moments, options)
        initial_vectors.append(project_fold(fold, initial_parts))
        cross_moments = trainer.train(fold_unpaired, _FOLD_SCHEDULE)
        fold_parts[fold] = _build_parts(semi_paired_set, cross_moments, options)

    def fit_parts(fold: Fold | None) -> dict[str, ProjectionPart]:
        if fold is not None:
            return fold_parts[fold]
        trainer = SelfTrainer(semi_paired_set, semi_paired_set.moments)
        return _build_parts(semi_paired_set, trainer.train(unpaired_vectors, _REFIT_SCHEDULE), options)

    final_vectors = [project_fold(fold, parts) for fold, parts in fold_parts.items()]
    initial_score = score_folds(folds, initial_vectors, HubParameters())
    if score_folds(folds, final_vectors, HubParameters()) <= initial_score + SCORE_TOLERANCE:
        return build_candidate(SELF_TRAINED_METHOD, folds, fit_parts)
    description = {
        "scaling": dict(semi_paired_set.scalings),
        _RECORD_KEY: f"{sum(map(len, unpaired_vectors.values())):,}",
    }
    return build_candidate(SELF_TRAINED_METHOD, folds, fit_parts, description)


def _build_parts(
    semi_paired_set: SemiPairedSet, cross_moments: CrossMoments, options: FitOptions
) -> dict[str, ProjectionPart]:
    """Return each view's affine map to `options.dim` dimensions, or to as many as there can be axes."""
    weights = solve_shared_axes(cross_moments, DEFAULT_POWER if options.power is None else options.power)
    dim = options.dim or sorted(semi_paired_set.widths.values())[-2]
    # An eigenvector's sign is arbitrary. The sign of the skewness does not depend on the column order.
    third_moments = np.zeros(1)
    for view, view_weights in weights.items():
        rows = (semi_paired_set.unpaired_vectors[view][:512] - semi_paired_set.means[view]) @ view_weights
        third_moments = third_moments + (rows * rows * rows).sum(axis=0)
    parts = {}
    for view, view_weights in weights.items():
        padded = np.zeros((len(view_weights), dim), np.float32)
        padded[:, : view_weights.shape[1]] = (view_weights * np.where(third_moments < 0, -1, 1))[:, :dim]
        parts[view] = ProjectionPart(padded, -semi_paired_set.means[view] @ padded)
    return parts
