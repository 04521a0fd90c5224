"""Classifiers of fused vectors, and their splits.

The small network of AlignXpert's section 3.2 predicts items with the views that it was trained on. It fits
those views' own noise, so labels transfer to other views by a vote of nearest neighbours.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, split_range
from comodal.compute.linalg import normalize_rows
from comodal.compute.top_k import select_top_k
from comodal.progress import track_progress

if TYPE_CHECKING:
    from sklearn.neural_network import MLPClassifier

_HIDDEN_UNITS = 256
# The RMS norm of each view's features. With a variance of 1 in every column, one epoch already overfits.
_FEATURE_NORM = 3
_VALIDATION_FRACTION = 0.1
_MAX_ROUNDS = 200
_EARLY_STOPPING_ROUNDS = 8
_MIN_LOSS_DECREASE = 1e-3
# Validating after this many rows, not after each epoch, lets a large training set stop within a few epochs.
_ROWS_PER_ROUND = 20_000
# The network predicts an item if this fraction of its training items has exactly that item's views.
_MIN_PATTERN_FRACTION = 0.1


@dataclass(eq=False)
class FusedClassifier:
    """Predicts `classes` (items,), which are indices from 0, from `vectors` (items, views, dim).

    A missing view is zeros. `groups` (items,) is equal for duplicates. Predicting adds to `used_models`.
    """

    views: Sequence[str]
    vectors: np.ndarray
    classes: np.ndarray
    class_count: int
    groups: np.ndarray
    seed: int
    used_models: set[str]

    @cached_property
    def _head(self) -> Callable[[np.ndarray], np.ndarray]:
        standardize = fit_standardizer(self.vectors)
        network = train_head(standardize(self.vectors), self.classes, self.groups, self.seed)
        return lambda block: network.predict_proba(standardize(block))

    @cached_property
    def _has_view(self) -> np.ndarray:
        return self.vectors.any(axis=2)

    def compute_probabilities(self, block: np.ndarray, views: Sequence[str]) -> np.ndarray:
        """Return the probabilities (items, classes) of `block` (items, views, dim), in any of the views."""
        trained_views = np.zeros((len(block), *self.vectors.shape[1:]), np.float32)
        for index, view in enumerate(views):
            if view in self.views:
                trained_views[:, self.views.index(view)] = block[:, index]
        patterns, pattern_indices = np.unique(trained_views.any(axis=2), axis=0, return_inverse=True)
        probabilities = np.zeros((len(block), self.class_count), np.float32)
        for index, pattern in enumerate(patterns):
            rows = np.flatnonzero(pattern_indices == index)
            if (self._has_view == pattern).all(axis=1).mean() >= _MIN_PATTERN_FRACTION:
                self.used_models.add("head")
                probabilities[np.ix_(rows, np.unique(self.classes))] = self._head(trained_views[rows])
            else:
                self.used_models.add("neighbours")
                probabilities[rows] = self._vote(normalize_rows(block[rows].sum(axis=1)))
        return probabilities

    def _vote(self, queries: np.ndarray) -> np.ndarray:
        """Return each class's fraction of the votes of the nearest items, which are weighted by rank."""
        references = normalize_rows(self.vectors.sum(axis=1))
        k = int(min(len(references) ** 0.5 / 2, np.median(np.bincount(self.classes)))) + 1
        votes = np.zeros((len(queries), self.class_count), np.float32)
        for rows in split_range(len(queries), max(1, BLOCK_VALUES // len(references))):
            nearest = select_top_k(queries[rows] @ references.T + 2, k)  # it selects only positive scores
            np.add.at(votes[rows], (nearest.rows, self.classes[nearest.columns]), 2 * k - nearest.ranks)
        return votes / votes.sum(axis=1, keepdims=True)


def _order_groups(
    classes: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shuffle the groups within each class. Return each row's group's position, and the classes' ranges."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    group_classes = classes[first_rows].astype(np.int64)
    group_classes[group_of_row[classes != group_classes[group_of_row]]] = -1  # mixed groups are one stratum
    order = rng.permutation(len(first_rows))
    order = order[np.argsort(group_classes[order], kind="stable")]
    _, class_starts, class_sizes = np.unique(group_classes[order], return_index=True, return_counts=True)
    return np.argsort(order)[group_of_row], class_starts, class_sizes


def assign_folds(
    classes: np.ndarray, groups: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's stratified fold. Groups stay whole, and a class's only group gets -1."""
    positions, _, class_sizes = _order_groups(classes, groups, rng)
    return np.where(np.repeat(class_sizes, class_sizes)[positions] > 1, positions % fold_count, -1)


def sample_stratified(
    classes: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of about `fraction` of each class. Groups stay whole; each class keeps one unselected."""
    positions, class_starts, class_sizes = _order_groups(classes, groups, rng)
    # Rounding the cumulative count, not each class's, gives the right total for many small classes.
    sample_sizes = np.diff(np.round(np.cumsum(class_sizes) * fraction), prepend=0)
    sample_sizes = np.minimum(sample_sizes, class_sizes - 1)
    return positions < np.repeat(class_starts + sample_sizes, class_sizes)[positions]


def fit_standardizer(vectors: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a map from unit vectors (items, views, dim) to the network's input (items, views * dim).

    It centres each view and scales it to `_FEATURE_NORM`. A missing view is zeros before and after.
    """
    item_counts = np.maximum(vectors.any(axis=2).sum(axis=0), 1).astype(np.float32)[:, None]
    means = vectors.sum(axis=0, dtype=np.float64).astype(np.float32) / item_counts
    variances = 1 - np.square(means).sum(axis=1, keepdims=True)  # the vectors have norm 1
    scales = _FEATURE_NORM / np.sqrt(np.maximum(variances, 1e-6))

    def standardize_block(block: np.ndarray) -> np.ndarray:
        has_view = block.any(axis=2, keepdims=True)
        return ((block - means) * scales * has_view).reshape(len(block), -1)

    return standardize_block


def train_head(features: np.ndarray, classes: np.ndarray, groups: np.ndarray, seed: int) -> MLPClassifier:
    """Train with early stopping, and return the network of the round with the lowest validation loss."""
    from sklearn.neural_network import MLPClassifier

    rng = np.random.default_rng(seed)
    is_validation = sample_stratified(classes, groups, _VALIDATION_FRACTION, rng)
    training_rows = np.flatnonzero(~is_validation)
    validation_rows = np.flatnonzero(is_validation) if is_validation.any() else training_rows
    validation_rows = rng.permutation(validation_rows)[:_ROWS_PER_ROUND]
    distinct_classes = np.unique(classes)
    true_columns = np.searchsorted(distinct_classes, classes[validation_rows])
    batch_size = int(np.clip(len(training_rows) // 16, 1, 256))
    network = MLPClassifier((_HIDDEN_UNITS,), batch_size=batch_size, random_state=seed)
    best_network, best_loss, stalled_rounds = network, np.inf, 0
    for _ in track_progress("Training", range(_MAX_ROUNDS), unit="rounds"):
        rows = rng.choice(training_rows, min(len(training_rows), _ROWS_PER_ROUND), replace=False)
        network.partial_fit(features[rows], classes[rows], classes=distinct_classes)
        probabilities = network.predict_proba(features[validation_rows])
        likelihoods = probabilities[np.arange(len(true_columns)), true_columns]
        loss = -np.log(np.maximum(likelihoods, 1e-12)).mean()
        stalled_rounds = 0 if loss < best_loss - _MIN_LOSS_DECREASE else stalled_rounds + 1
        if loss < best_loss:
            best_network, best_loss = copy.deepcopy(network), loss
        if stalled_rounds == _EARLY_STOPPING_ROUNDS:
            break
    return best_network
