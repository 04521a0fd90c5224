"""The contrastive method: a trained head for each view, concatenated with the default space if that helps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from comodal.errors import import_optional
from comodal.fitting.methods.auto import concatenate_candidates, select_auto
from comodal.fitting.model_selection import SCORE_TOLERANCE, FitCandidate, build_candidate
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold, score_folds
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.projection import ProjectionPart

_METHOD = "contrastive"
_SHARE_KEY = "contrastive share"
# The hidden width is the item count divided by the first, within the other two.
_ITEMS_PER_HIDDEN_UNIT, _MIN_HIDDEN_WIDTH, _MAX_HIDDEN_WIDTH = 4, 64, 1024
_HIDDEN_UNITS_PER_DIMENSION = 4
# The fields of `Regularization`. The first suits noisy views, and the second those whose relation has no
# linear part, since it keeps axes of no correlation.
_REGULARIZATIONS = {"strong": (0.5, 0.5, 0.3), "weak": (0.0, 0.2, 0.1)}


def select_contrastive(training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> FitCandidate:
    """Return the best on the folds of the default space, the heads and their concatenation."""
    import_optional("torch", "torch")
    from comodal.fitting.methods.contrastive_heads import Regularization, train_heads

    baseline = select_auto(training_set, folds, options)
    hidden_width = training_set.item_count // _ITEMS_PER_HIDDEN_UNIT
    hidden_width = min(max(hidden_width, _MIN_HIDDEN_WIDTH), _MAX_HIDDEN_WIDTH)
    head_dim = hidden_width // _HIDDEN_UNITS_PER_DIMENSION
    # A requested dimension is split between the two only if the default space keeps at least half of it.
    if options.dim and options.dim < 2 * head_dim:
        head_dim = options.dim

    @cache
    def fit_heads(values: tuple[float, ...], fold: Fold | None) -> dict[str, ProjectionPart]:
        return train_heads(training_set, fold, options, hidden_width, head_dim, Regularization(*values))

    first_baseline = replace(baseline, fold_vectors=baseline.fold_vectors[:1])
    probe_scores = {}
    for name, values in _REGULARIZATIONS.items():
        probe = build_candidate(_METHOD, folds[:1], partial(fit_heads, values))
        probe_scores[name] = max(probe.score, concatenate_candidates(first_baseline, probe, folds[:1]).score)
    name = max(probe_scores, key=probe_scores.__getitem__)
    best = _record_share(replace(baseline, method=_METHOD), 0.0)
    if (
        probe_scores[name]
        <= score_folds(folds[:1], first_baseline.fold_vectors, baseline.hubs) + SCORE_TOLERANCE
    ):
        return best
    description = {"hidden width": hidden_width, "regularization": name}
    heads = build_candidate(_METHOD, folds, partial(fit_heads, _REGULARIZATIONS[name]), description)
    if options.dim == head_dim:
        alternatives = [_record_share(heads, 1.0)]
    elif options.dim:
        narrower = select_auto(training_set, folds, replace(options, dim=options.dim - head_dim))
        alternatives = [concatenate_candidates(narrower, heads, folds)]
    else:
        alternatives = [_record_share(heads, 1.0), concatenate_candidates(baseline, heads, folds)]
    for candidate in alternatives:
        if candidate.score > best.score + SCORE_TOLERANCE:
            best = candidate
    return replace(best, method=_METHOD)


def _record_share(candidate: FitCandidate, share: float) -> FitCandidate:
    return replace(candidate, description={**candidate.description, _SHARE_KEY: share})
