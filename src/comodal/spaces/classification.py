"""Classify items in a space: from class prompts in another view, or from labelled examples."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import BLOCK_VALUES, split_range
from comodal.compute.threads import limit_blas_threads
from comodal.data.class_labels import DEFAULT_INDEX_COLUMN
from comodal.data.duplicates import find_components, group_near_duplicate_items
from comodal.data.ids import normalize_ids
from comodal.errors import ComodalError, check_minimum
from comodal.metrics.classification import (
    compute_accuracy,
    compute_auroc,
    compute_effective_count,
    compute_f1_scores,
    compute_wilson_interval,
)
from comodal.progress import log
from comodal.spaces.classifier_head import FusedClassifier, assign_folds, sample_stratified
from comodal.spaces.fitted_space import compute_hub_penalties
from comodal.spaces.fused_items import FusedItems, fuse_views
from comodal.spaces.hubness import DEFAULT_SHARPNESS
from comodal.spaces.projected_view import ProjectedView

_MAX_CLASSES = 10_000
_FOLD_COUNT = 5
# Below this, a single split would score fewer than 100 independent items.
_MIN_SINGLE_SPLIT_ITEMS = 500
_MIN_SAME_ITEM_COSINE = 0.999

type _Views = Mapping[str, ProjectedView]
# Maps a range of items to scores and probabilities, both (items, classes).
type _Scorer = Callable[[slice], tuple[np.ndarray, np.ndarray]]


class Classification(NamedTuple):
    """The result of `Space.classify`.

    Attributes:
        predictions: id, label, score and, given labels, truth, from a classifier not trained on that item.
        metrics: accuracy, micro and macro F1, AUROC and the accuracy's 95% interval (low, high) on the
            labelled items, and the same for the majority-class baseline. None without labels. A column
            `training_items` counts the scored items that the space recognises from its fit, if any.
    """

    predictions: pl.DataFrame
    metrics: pl.DataFrame | None


def classify_zero_shot(
    views: _Views, prompts: ProjectedView, labels: pl.DataFrame | None, hub_correction: bool
) -> Classification:
    """Predict the class whose mean prompt has the best search score, averaged over an item's views."""
    classes, class_vectors = prompts.pool_by_id()
    _check_class_count(classes, f"the prompts in {prompts.data.name}")
    items = fuse_views(views, labels)
    query_views = [name if hub_correction else None for name in views]
    penalties = np.array(
        [compute_hub_penalties(prompts.space, name, prompts.name, class_vectors) for name in query_views]
    )

    def score_block(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        block = items.vectors[rows]
        has_view = block.any(axis=2)
        score_sums = block.sum(axis=1) @ class_vectors.T - has_view @ penalties
        scores = score_sums / np.maximum(has_view.sum(axis=1), 1)[:, None]
        exponentials = np.exp(DEFAULT_SHARPNESS * scores)
        return scores, exponentials / exponentials.sum(axis=1, keepdims=True)

    known_labels = items.labels.drop_nulls()
    if labels is not None and not known_labels.is_in(classes.implode()).any():
        raise ComodalError(
            f"no label, such as {known_labels.first()!r}, is the name of a prompt's class, such as "
            f"{classes[0]!r}; give the prompts their classes as ids"
        )
    return _predict_classes({"zero-shot"}, items, classes, score_block, known_labels)


@limit_blas_threads()
def classify_supervised(
    views: _Views,
    labels: pl.DataFrame | None,
    test_views: _Views | None,
    test_labels: pl.DataFrame | None,
    test_fraction: float | None,
    groups: pl.DataFrame | None,
    seed: int,
) -> Classification:
    """Train on labelled items, and predict the test items, each with a classifier that has not seen it."""
    if labels is None:
        raise ComodalError("give class prompts, or labels to train on")
    if test_views is None and test_labels is not None:
        raise ComodalError("test labels require test views; add --test NAME=FILE")
    check_minimum("seed", seed, 0)
    if not 0 <= (test_fraction or 0) < 1:
        raise ComodalError(f"test_share must be at least 0 and below 1, got {test_fraction}")
    if test_views is not None and not _are_other_views_of_same_items(views, test_views):
        if groups is not None:
            raise ComodalError(
                "groups split the labelled items, and other test items need no split; omit --groups"
            )
        training, test = _separate_test_items(views, labels, test_views, test_labels)
        training_folds, test_folds = np.full(len(training.ids), -1), np.zeros(len(test.ids), int)
    else:
        if groups is None and next(iter(views.values())).space.record.get("axes", {}).get("grouped"):
            log.warning("the space was fitted with groups, so the metrics may be too high; give --groups")
        items = fuse_views({**views, **(test_views or {})}, labels, groups)
        folds = _split_items(items, test_fraction, seed)
        # Without cross-validation, the one classifier does not train on the held-out items.
        is_training = items.is_labelled & ((folds != 0) | (folds.max() > 0))
        training, is_present = items.select_views(list(views))
        training, training_folds = training.filter(is_training & is_present), folds[is_training & is_present]
        test, is_present = items.select_views(list(test_views or views))
        test, test_folds = test.filter(is_present & (folds >= 0)), folds[is_present & (folds >= 0)]
    if not len(test.ids):
        raise ComodalError("no item is left to predict; give more items, a larger test_share, or test views")
    classes = training.labels.unique().sort()
    _check_class_count(classes, "the training labels")
    codes = _encode_labels(training.labels, classes)
    is_cross_validated = (training_folds >= 0).any()
    action = "cross-validating" if is_cross_validated else "training"
    log.info(f"{action} on {len(training.ids):,} items of {len(classes):,} classes")
    used_models: set[str] = set()

    @cache
    def build_classifier(fold: int) -> FusedClassifier:
        rows = training_folds != fold if is_cross_validated else slice(None)
        vectors, hashes = training.vectors[rows], training.hashes[rows]
        return FusedClassifier(training.views, vectors, codes[rows], len(classes), hashes, seed, used_models)

    def score_block(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        probabilities = np.empty((rows.stop - rows.start, len(classes)), np.float32)
        for fold in np.unique(test_folds[rows]).tolist():
            is_in_fold = test_folds[rows] == fold
            vectors = test.vectors[rows][is_in_fold]
            probabilities[is_in_fold] = build_classifier(fold).compute_probabilities(vectors, test.views)
        return probabilities, probabilities

    return _predict_classes(used_models, test, classes, score_block, training.labels)


def _are_other_views_of_same_items(views: _Views, test_views: _Views) -> bool:
    """Return whether no test view is a training view, and every training id is among the test ids."""
    if views.keys() & test_views.keys() or any(
        view.data.ids is None for view in (*views.values(), *test_views.values())
    ):
        return False
    ids, test_ids = (
        pl.concat(view.data.get_ids() for view in group.values()) for group in (views, test_views)
    )
    return ids.is_in(test_ids.implode()).all()


def _split_items(items: FusedItems, test_fraction: float | None, seed: int) -> np.ndarray:
    """Return the fold that predicts each item, or -1 if none does. Groups and near duplicates stay whole.

    A single split has the fold 0. In cross-validation, unlabelled items have a last fold of their own.
    """
    is_labelled, rng = items.is_labelled, np.random.default_rng(seed)
    class_codes = items.labels.drop_nulls().rank("dense").to_numpy()
    groups = group_near_duplicate_items(items.hashes[is_labelled], items.sketches[is_labelled])
    groups = _merge_groups(groups, items.groups[is_labelled])
    if test_fraction is None and len(np.unique(items.groups[is_labelled])) < _MIN_SINGLE_SPLIT_ITEMS:
        folds = np.full(len(is_labelled), _FOLD_COUNT)
        folds[is_labelled] = assign_folds(class_codes, groups, _FOLD_COUNT, rng)
        return folds
    folds = np.zeros(len(is_labelled), int)
    fraction = 1 / _FOLD_COUNT if test_fraction is None else test_fraction
    folds[is_labelled] = np.where(sample_stratified(class_codes, groups, fraction, rng), 0, -1)
    return folds


def _merge_groups(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Return `keys` (items,), made equal for items that are linked by equal values of `other_keys`."""
    distinct_keys, indices = np.unique(keys, return_inverse=True)
    _, first_items, other_indices = np.unique(other_keys, return_index=True, return_inverse=True)
    return find_components(indices, indices[first_items[other_indices]], len(distinct_keys))[indices]


def _separate_test_items(
    views: _Views, labels: pl.DataFrame, test_views: _Views, test_labels: pl.DataFrame | None
) -> tuple[FusedItems, FusedItems]:
    """Return the labelled items of `views` that are not labelled test items, and those of `test_views`."""
    items = fuse_views(views, labels)
    # An id identifies one item across both sets only if they share a table of labels by id.
    all_have_ids = all(view.data.ids is not None for view in (*views.values(), *test_views.values()))
    shares_ids = test_labels is None and all_have_ids
    test_ids = next(iter(test_views.values())).data.get_ids()
    if shares_ids and DEFAULT_INDEX_COLUMN in labels.columns:
        are_disjoint = not test_ids.is_in(items.ids.implode()).any()
        if (
            are_disjoint
            and pl.concat([items.ids, test_ids]).is_in(labels[DEFAULT_INDEX_COLUMN].implode()).all()
        ):
            labels = labels.rename({DEFAULT_INDEX_COLUMN: "id"})
    shares_ids = shares_ids and "id" in labels.columns
    if shares_ids and any(_has_labelled_id(view, labels["id"]) for view in test_views.values()):
        test_labels = labels
    test = fuse_views(
        {name: test_views[name] for name in (*views, *test_views) if name in test_views}, test_labels
    )
    if shares_ids and test_labels is not None and _has_restarted_ids(items, test):
        raise ComodalError(
            f"{next(iter(test_views.values())).data.name} reuses training ids for other vectors, "
            "so --labels does not label it; pass --test-labels FILE, or give it other ids"
        )
    shared_views = [view for view in items.views if view in test.views]
    hashes, test_hashes = (part.select_views(shared_views)[0].hashes for part in (items, test))
    is_leaked = np.isin(hashes, test_hashes[test.is_labelled]) & (hashes != 0)
    if shares_ids:
        is_leaked |= items.ids.is_in(test.ids.filter(test.is_labelled).implode()).to_numpy()
    if is_leaked.all():
        raise ComodalError("every training item is also a test item; give other test views, or none")
    if is_leaked.any():
        log.warning(f"{is_leaked.sum():,} training items are also test items, and are left out of training")
    return items.filter(items.is_labelled & ~is_leaked), test


def _has_restarted_ids(items: FusedItems, test: FusedItems) -> bool:
    """Return whether most labelled test items have the id of a training item, but not its vectors."""
    shared_views = [view for view in items.views if view in test.views]
    if not shared_views:
        return False
    items, test = (
        items.select_views(shared_views)[0],
        test.select_views(shared_views)[0].filter(test.is_labelled),
    )
    test_ids = normalize_ids(test.ids, items.ids).to_frame("id").with_row_index("test")
    shared = test_ids.join(items.ids.to_frame("id").with_row_index("training"), "id")
    cosines = np.vecdot(test.vectors[shared["test"].to_numpy()], items.vectors[shared["training"].to_numpy()])
    return bool(2 * np.count_nonzero(cosines.max(axis=1) < _MIN_SAME_ITEM_COSINE) > len(test.ids))


def _has_labelled_id(view: ProjectedView, labelled_ids: pl.Series) -> bool:
    return normalize_ids(view.data.get_ids(), labelled_ids).is_in(labelled_ids.implode()).any()


def _check_class_count(classes: pl.Series, source: str) -> None:
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise ComodalError(f"{source} have {len(classes):,} classes; classify takes 2 to {_MAX_CLASSES:,}")


def _encode_labels(labels: pl.Series, classes: pl.Series) -> np.ndarray:
    """Return each label's index in `classes`."""
    return labels.replace_strict(classes, range(len(classes)), return_dtype=pl.Int64).to_numpy()


def _predict_classes(
    models: set[str], items: FusedItems, classes: pl.Series, score_block: _Scorer, baseline_labels: pl.Series
) -> Classification:
    """Predict `items` and score the labelled ones. The baseline predicts the mode of `baseline_labels`.

    `models` names the models that `score_block` has used.
    """
    block_size = max(1, BLOCK_VALUES // max(len(classes), items.vectors[0].size))
    is_labelled = items.is_labelled
    predicted = np.empty(len(items.ids), np.int64)
    best_scores = np.empty(len(items.ids), np.float32)
    labelled_probabilities = []
    for row_slice in split_range(len(items.ids), block_size):
        scores, probabilities = score_block(row_slice)
        predicted[row_slice] = scores.argmax(axis=1)
        best_scores[row_slice] = scores.max(axis=1)
        labelled_probabilities.append(probabilities[is_labelled[row_slice]])
    predictions = pl.DataFrame({"id": items.ids, "label": classes[predicted], "score": best_scores})
    if not is_labelled.any():
        return Classification(predictions, None)

    true_labels = items.labels.drop_nulls()
    unknown_labels = true_labels.filter(~true_labels.is_in(classes.implode()))
    if len(unknown_labels):
        log.warning(
            f"{len(unknown_labels):,} items have a class that cannot be predicted, "
            f"such as {unknown_labels[0]!r}"
        )
    classes = pl.concat([classes, unknown_labels.unique().sort()])
    truth = _encode_labels(true_labels, classes)
    majority_class = np.bincount(_encode_labels(baseline_labels, classes)).argmax()
    auroc = compute_auroc(truth, np.concatenate(labelled_probabilities))
    baseline_auroc = None if auroc is None else 0.5
    groups = items.groups[is_labelled]
    rows = [
        _compute_metrics("+".join(sorted(models)), truth, predicted[is_labelled], groups, auroc),
        _compute_metrics(
            "majority class", truth, np.full(len(truth), majority_class), groups, baseline_auroc
        ),
    ]
    metrics = pl.DataFrame(rows, schema_overrides={"auroc": pl.Float64})
    if trained_count := int(np.count_nonzero(items.is_trained & is_labelled)):
        log.warning(
            f"the space was fitted on at least {trained_count:,} of the {len(truth):,} scored items, so the "
            "metrics may be too high; give other items for a test"
        )
        metrics = metrics.with_columns(training_items=trained_count)
    return Classification(predictions.with_columns(truth=items.labels), metrics)


def _compute_metrics(
    model_name: str, truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray, auroc: float | None
) -> dict[str, object]:
    accuracy = compute_accuracy(truth, predicted)
    low, high = compute_wilson_interval(accuracy, compute_effective_count(truth == predicted, groups))
    micro_f1, macro_f1 = compute_f1_scores(truth, predicted)
    return {
        "model": model_name,
        "items": len(truth),
        "accuracy": 100 * accuracy,
        "micro_f1": 100 * micro_f1,
        "macro_f1": 100 * macro_f1,
        "auroc": auroc,
        "low": 100 * max(low, 0.0),
        "high": 100 * min(high, 1.0),
    }
