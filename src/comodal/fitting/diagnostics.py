"""A fit's validation metrics: its recall, whether it beats chance, and whether it collapsed."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from comodal.compute.linalg import normalize_rows
from comodal.fitting.model_selection import FitCandidate
from comodal.fitting.splits import Fold, FoldRetrieval
from comodal.metrics.geometry import compute_effective_rank
from comodal.metrics.retrieval import summarize_ranks
from comodal.storage import JsonObject

# This is high because the hyperparameters were selected on the same items.
_MIN_ALIGNED_Z_SCORE = 3.5
# Selection gains more on large groups, which are few: 40 unrelated ones score 0.8 on average.
_MIN_GROUPED_Z_SCORE = 4.2
# With fewer items, selection lifts the z-score of unrelated views to about 1.8, and a categorical view's few
# rows cap that of related ones. The axes' permutation test then decides the scores in between.
_MAX_SMALL_SAMPLE_ITEMS = 100
_AMBIGUOUS_Z_SCORES = (2.0, 5.0)
# With fewer, even a perfect ranking has a z-score among the ambiguous ones.
_MIN_CONCLUSIVE_ITEMS = 20
_COLLAPSE_SAMPLE_ROWS = 256
_MAX_MEAN_COSINE = 0.9


def evaluate_candidate(
    candidate: FitCandidate, folds: Sequence[Fold], p_values: Sequence[float | None] = ()
) -> JsonObject:
    """Return the `held_out` entry of a space's record: retrieval over all folds, and the two checks.

    `p_values` are those of the space's axes.
    """
    results: dict[tuple[str, str], list[FoldRetrieval]] = defaultdict(list)
    for fold, projected in zip(folds, candidate.fold_vectors, strict=True):
        for direction, result in fold.evaluate_retrieval(projected, candidate.hubs).items():
            results[direction].append(result)
    directions = [{"from": a, "to": b, **_summarize_folds(results[a, b])} for a, b in results]
    z_scores = {direction: _compute_z_score(fold_results) for direction, fold_results in results.items()}
    group_keys = np.concatenate([fold.validation_items.group_keys for fold in folds])
    has_groups = len(group_keys) >= 2 * len(np.unique(group_keys))
    min_z_score = _MIN_GROUPED_Z_SCORE if has_groups else _MIN_ALIGNED_Z_SCORE
    p_value = min(filter(None, p_values), default=None)
    is_small_pair = len(results) == 2 and len(group_keys) < _MAX_SMALL_SAMPLE_ITEMS
    aligned_views = set(candidate.aligned_views)
    for a, b in dict.fromkeys(pair for fold in folds for pair in fold.linked_rows):
        z_score = (z_scores[a, b] + z_scores[b, a]) / 2
        is_aligned = z_score > min_z_score
        if is_small_pair and p_value and _AMBIGUOUS_Z_SCORES[0] < z_score < _AMBIGUOUS_Z_SCORES[1]:
            is_aligned = p_value < (0.05 if is_aligned else 0.0025)
        if is_aligned or _compute_within_group_z_score(candidate, folds, a, b) > _MIN_ALIGNED_Z_SCORE:
            aligned_views |= {a, b}
    return {
        "items": sum(len(fold.validation_items) for fold in folds),
        "folds": len(folds),
        "mean_recall": float(np.mean([row["mean_recall"] for row in directions])),
        "chance": float(np.mean([row["chance"] for row in directions])),
        "aligned": bool(aligned_views),
        "unaligned": list(dict.fromkeys(a for a, _ in results if a not in aligned_views)),
        "collapsed": _describe_collapse(candidate, folds[0]),
        "directions": directions,
    }


def _summarize_folds(results: Sequence[FoldRetrieval]) -> JsonObject:
    query_counts = [len(result.ranks) for result in results]
    gallery_size = np.average([result.gallery_size for result in results], weights=query_counts)
    ranks = np.concatenate([result.ranks for result in results])
    partner_counts = np.concatenate([result.partner_counts for result in results])
    return summarize_ranks(ranks, partner_counts, round(gallery_size))


def _compute_z_score(results: Sequence[FoldRetrieval]) -> float:
    """Return how many standard errors one direction's ranks are better than chance.

    Under chance, each query's p-value is uniform, with mean 1/2 and variance 1/12. A group's queries
    may all succeed or fail together, so each group is one observation: the mean of its p-values.
    """
    p_values = np.concatenate(
        [1 - (1 - (result.ranks - 0.5) / result.gallery_size) ** result.partner_counts for result in results]
    )
    _, groups = np.unique(np.concatenate([result.group_keys for result in results]), return_inverse=True)
    group_means = np.bincount(groups, p_values) / np.bincount(groups)
    return float(np.sum(0.5 - group_means) / np.sqrt(len(group_means) / 12))


def _compute_within_group_z_score(candidate: FitCandidate, folds: Sequence[Fold], a: str, b: str) -> float:
    """Return by how many standard errors partners outscore the other items of their own group.

    What a group's items have in common cancels here, so this finds alignment with few groups too.
    """
    comparisons = [
        fold.compare_within_groups(projected, a, b)
        for fold, projected in zip(folds, candidate.fold_vectors, strict=True)
        if (a, b) in fold.linked_rows
    ]
    signs, group_keys = map(np.concatenate, zip(*comparisons, strict=True))
    _, groups = np.unique(group_keys, return_inverse=True)
    clustered_variance = np.sum(np.bincount(groups, signs - signs.mean()) ** 2)
    # In a group of two items both signs may be the same comparison, which doubles the variance.
    return float(signs.sum() / np.sqrt(max(2 * np.sum(signs**2), clustered_variance, 1)))


def _describe_collapse(candidate: FitCandidate, fold: Fold) -> str | None:
    """Return how the space lost its views' effective rank, or None if it did not."""
    input_rank = min(compute_effective_rank(rows[:_COLLAPSE_SAMPLE_ROWS]) for rows in fold.vectors.values())
    if input_rank < 4:
        return None
    min_rank = max(1.5, candidate.min_rank_fraction * min(input_rank, candidate.dim))
    for view, vectors in candidate.fold_vectors[0].items():
        normalized = normalize_rows(vectors[:_COLLAPSE_SAMPLE_ROWS])
        mean_cosine = float(np.sum(normalized.mean(axis=0) ** 2))
        # A space that is one view's own inherits that view's mean cosine.
        if mean_cosine > _MAX_MEAN_COSINE and candidate.target_view is None:
            return f"all of {view!r} points one way, with a mean cosine of {mean_cosine:.2f} between items"
        if candidate.dim >= 8 and (rank := compute_effective_rank(normalized)) < min_rank:
            return f"{view!r} has an effective rank of {rank:.1f} in {candidate.dim} dimensions"
    return None


def list_warnings(held_out: JsonObject) -> list[str]:
    """Return the warnings for a result of `evaluate_candidate`."""
    warnings = []
    if held_out["collapsed"]:
        warnings.append(f"the fit collapsed: {held_out['collapsed']}")
    if not held_out["aligned"]:
        hint = "check that the rows are paired correctly, or add pairs"
        if held_out["items"] < _MIN_CONCLUSIVE_ITEMS:
            hint = f"add pairs, as {held_out['items']} held-out items can be too few to show an alignment"
        warnings.append(
            f"these views do not align: held-out mean recall is {held_out['mean_recall']:.1f}, "
            f"no better than chance ({held_out['chance']:.1f}); {hint}"
        )
    elif held_out["unaligned"]:
        view_names = ", ".join(map(repr, held_out["unaligned"]))
        warnings.append(f"no better than chance, so not aligned with the other views: {view_names}")
    return warnings
