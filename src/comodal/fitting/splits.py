"""Validation folds: which items are held out, and how well a candidate space retrieves among them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from numbers import Real
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import multiply, normalize_rows
from comodal.compute.threads import map_in_threads
from comodal.compute.top_k import rank_within_rows
from comodal.data.pairs import find_linked_rows, pair_views
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.identity import split_classes
from comodal.fitting.items import ItemSet, RowVectors, compute_max_duplicates
from comodal.fitting.moments import Moments
from comodal.fitting.preparation import conform_views, index_paired_items, scan_views
from comodal.fitting.training_set import ScaledViewReader, TrainingSet
from comodal.metrics.retrieval import compute_partner_ranks
from comodal.progress import log
from comodal.spaces.hubness import DEFAULT_SHARPNESS, DEFAULT_STRENGTH, ReferenceCentroids

_MIN_FOLD_CLASSES = 16
_MAX_FOLDS = 5
_TARGET_VALIDATION_ITEMS = 1000
_MAX_VALIDATION_ITEMS = 2000
_MAX_VALIDATION_ROWS = 5000
_REFERENCE_ROWS = 512
_MAX_REFERENCE_STRIDE = 8
_MARGIN_QUERIES = 128
# With more pairs of views, which six views have, candidates are scored on a sample of them.
_MAX_SCORED_PAIRS = 15

type ViewVectors = Mapping[str, np.ndarray]
# None for the default folds, the fraction of items to hold out once, or views of other items.
type Validation = float | Mapping[str, View] | None


class HubParameters(NamedTuple):
    """The hub correction's parameters; see `ReferenceCentroids`."""

    sharpness: float = DEFAULT_SHARPNESS
    strength: float = DEFAULT_STRENGTH


class FoldRetrieval(NamedTuple):
    """The result of searching from one view to another. The arrays have one entry a query.

    `margin` is how far partners score above other items, in standard deviations.
    """

    ranks: np.ndarray
    partner_counts: np.ndarray
    group_keys: np.ndarray
    gallery_size: int
    margin: float


class Fold:
    """One split of a training set.

    Attributes:
        validation_items: the items that candidates are scored on.
        excluded_items: the indices of the items that a candidate must not learn from.
        distractors: by view, unpaired rows that enlarge the galleries of `score_folds`. Usually empty.
        vectors: by view, the distinct validation rows, the distractors, then training rows for the hub
            correction.
        linked_rows: by pair of views, the two arrays of row indices of the correct pairs.
        scored_pairs: the keys of `linked_rows` that `score_folds` searches.
        on_score: called for each candidate that is scored, to show progress.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        validation_items: ItemSet[RowVectors],
        excluded_items: np.ndarray,
        distractors: ViewVectors | None = None,
    ) -> None:
        self.distractors = distractors or {}
        self.training_set = training_set
        self.validation_items = validation_items
        self.excluded_items = excluded_items
        self.on_score: Callable[[], object] = lambda: None
        self.vectors: dict[str, np.ndarray] = {}
        self._group_keys: dict[str, np.ndarray] = {}
        self._distractor_slices: dict[str, slice] = {}
        max_item_rows = max(1, _MAX_VALIDATION_ROWS // len(validation_items))
        members = {}
        for view, rows in validation_items.rows.items():
            selected = np.flatnonzero(rank_within_rows(rows.item_indices) <= max_item_rows)
            _, first, distinct_indices = np.unique(
                rows.hashes[selected], return_index=True, return_inverse=True
            )
            # Rows stay in the items' order, because that of their hashes depends on the column order.
            first, distinct_indices = np.unique(first[distinct_indices], return_inverse=True)
            reference_vectors = _sample_references(training_set, view, excluded_items)
            distractor_rows = self.distractors.get(view, reference_vectors[:0])
            self._distractor_slices[view] = slice(len(first), len(first) + len(distractor_rows))
            validation_rows = rows.values[selected[first]]
            self.vectors[view] = np.concatenate([validation_rows, distractor_rows, reference_vectors])
            self._group_keys[view] = validation_items.group_keys[rows.item_indices[selected[first]]]
            members[view] = rows.item_indices[selected], distinct_indices
        links = {(a, b): find_linked_rows(*members[a], *members[b]) for a, b in combinations(members, 2)}
        self.linked_rows = {pair: link for pair, link in links.items() if len(link[0])}
        self.scored_pairs = _sample_view_pairs(list(self.linked_rows), list(members))

    @property
    def training_item_count(self) -> int:
        return self.training_set.item_count - len(self.excluded_items)

    @property
    def has_few_classes(self) -> bool:
        """Whether the fold has only a few groups, each with several rows for one partner, as classes do.

        Such a fold holds out whole classes, so its scores say little about telling all the classes apart.
        """
        row_counts = [len(keys) for keys in self._group_keys.values() if len(keys)]
        class_count = max(min(row_counts), len(np.unique(self.validation_items.group_keys)))
        return class_count < _MIN_FOLD_CLASSES and max(row_counts) >= 2 * class_count

    @cached_property
    def training_items(self) -> np.ndarray:
        """The indices of the items to learn from, in hash order."""
        hash_order = self.training_set.hash_order
        return hash_order[~np.isin(hash_order, self.excluded_items)]

    @cached_property
    def moments(self) -> Moments:
        """The moments of all but the excluded items."""
        if not len(self.excluded_items):
            return self.training_set.moments
        return self.training_set.moments - self.training_set.compute_moments(self.excluded_items)

    def replace_training_set(self, training_set: TrainingSet) -> Fold:
        """Return the same split of `training_set`, which has the same items with other weights."""
        fold = copy(self)
        fold.training_set = training_set
        vars(fold).pop("moments", None)
        return fold

    def subsample_training(self, fraction: float) -> Fold:
        """Return a fold with the same validation items and only `fraction` of the training items."""
        dropped_items = self.training_items[int(fraction * len(self.training_items)) + 1 :]
        excluded_items = np.r_[self.excluded_items, dropped_items]
        return Fold(self.training_set, self.validation_items, excluded_items, self.distractors)

    def evaluate_retrieval(
        self,
        projected: ViewVectors,
        hubs: HubParameters,
        *,
        with_distractors: bool = False,
        view_pairs: Sequence[tuple[str, str]] | None = None,
    ) -> dict[tuple[str, str], FoldRetrieval]:
        """Search both ways in `view_pairs`, or in all. `projected` holds `vectors` in a candidate space.

        Distractors tell candidates apart on few items. They would bias a test against chance, because
        paired and unpaired rows may come from different populations.
        """
        normalized = {view: normalize_rows(vectors) for view, vectors in projected.items()}
        results = {}
        for a, b in view_pairs or self.linked_rows:
            row_indices, pair_indices, searched = {}, {}, {}
            for view, rows in zip((a, b), self.linked_rows[a, b], strict=True):
                row_indices[view], pair_indices[view] = np.unique(rows, return_inverse=True)
                searched[view] = normalized[view][row_indices[view]]
            cosines = multiply(searched[a], searched[b].T)
            partner_cosine = cosines[pair_indices[a], pair_indices[b]].mean()
            background = cosines[:_MARGIN_QUERIES]
            margin = float((partner_cosine - background.mean()) / (background.std() + 1e-9))
            for source, target, scores in ((a, b, cosines), (b, a, cosines.T)):
                group_keys, gallery = self._group_keys[source], searched[target]
                if with_distractors and target in self.distractors:
                    gallery = np.concatenate([gallery, normalized[target][self._distractor_slices[target]]])
                    scores = searched[source] @ gallery.T
                if hubs.strength:
                    references = normalized[source][self._distractor_slices[source].stop :]
                    weights = np.full(len(references), 1 / len(references), np.float32)
                    scores = scores - ReferenceCentroids(references, weights, *hubs).compute_penalties(
                        gallery
                    )
                results[source, target] = FoldRetrieval(
                    ranks=compute_partner_ranks(scores, pair_indices[source], pair_indices[target]),
                    partner_counts=np.bincount(pair_indices[source]),
                    group_keys=group_keys[row_indices[source]],
                    gallery_size=len(gallery),
                    margin=margin,
                )
        return results

    def compare_within_groups(self, projected: ViewVectors, a: str, b: str) -> tuple[np.ndarray, np.ndarray]:
        """Compare each query of view `a` with only its own group's rows of `b`.

        Returns, for each query, the mean sign of its partner's score minus the others', and its group key.
        """
        queries, partners = self.linked_rows[a, b]
        query_keys, gallery_keys = self._group_keys[a], self._group_keys[b]
        is_compared = query_keys[:, None] == gallery_keys
        is_compared[queries, partners] = False
        queries, first_links = np.unique(queries, return_index=True)
        gallery = normalize_rows(projected[b][: len(gallery_keys)])
        scores = normalize_rows(projected[a][queries]) @ gallery.T
        partner_scores = scores[np.arange(len(queries)), partners[first_links]]
        signs = np.sign(partner_scores[:, None] - scores) * is_compared[queries]
        return signs.sum(axis=1) / np.maximum(is_compared[queries].sum(axis=1), 1), query_keys[queries]


def _sample_references(training_set: TrainingSet, view: str, excluded_items: np.ndarray) -> np.ndarray:
    """Return training rows for the hub correction, from as many items as possible.

    An item's rows are alike. Those of few items give noisy penalties, and so too weak a correction wins.
    """
    rows_per_item = len(training_set.items.rows[view].values) // len(training_set.items)
    row_count = _REFERENCE_ROWS * int(np.clip(rows_per_item, 1, _MAX_REFERENCE_STRIDE))
    rows = training_set.sample_vectors(view, row_count, excluded_items)
    return rows[:: max(len(rows) // _REFERENCE_ROWS, 1)][:_REFERENCE_ROWS]


def _sample_view_pairs(view_pairs: list[tuple[str, str]], views: list[str]) -> list[tuple[str, str]]:
    """Return all of a few `view_pairs`, or else enough of them to put each view in two."""
    if len(view_pairs) <= _MAX_SCORED_PAIRS:
        return view_pairs
    pair_counts: Counter[str] = Counter()
    sampled_pairs = []
    for a, b in sorted(view_pairs, key=lambda pair: views.index(pair[1]) - views.index(pair[0])):
        if min(pair_counts[a], pair_counts[b]) < 2:
            sampled_pairs.append((a, b))
            pair_counts.update((a, b))
    return sampled_pairs


def score_folds(folds: Sequence[Fold], fold_vectors: Sequence[ViewVectors], hubs: HubParameters) -> float:
    """Return what model selection maximises: the mean reciprocal rank over all folds and directions.

    A small margin term separates candidates that both rank every partner first on these small galleries.
    """
    folds[0].on_score()

    def evaluate_fold(index: int) -> dict[tuple[str, str], FoldRetrieval]:
        fold, projected = folds[index], fold_vectors[index]
        return fold.evaluate_retrieval(projected, hubs, with_distractors=True, view_pairs=fold.scored_pairs)

    fold_results = map_in_threads(evaluate_fold, range(len(folds)))
    results = [result for by_direction in fold_results for result in by_direction.values()]
    scores = [np.mean(1 / result.ranks) + 0.01 * np.log1p(max(result.margin, 0)) for result in results]
    return float(np.average(scores, weights=[len(result.ranks) for result in results]))


def make_folds(
    training_set: TrainingSet, validation: Validation = None, distractors: ViewVectors | None = None
) -> list[Fold]:
    """Hold out whole groups in hash order, or use the views that `validation` holds."""
    if isinstance(validation, Mapping):
        return [_make_fold_from_views(training_set, validation, distractors)]
    item_count = training_set.item_count
    if validation is None:
        fold_size = min(
            item_count / _MAX_FOLDS, max(_TARGET_VALIDATION_ITEMS, item_count / 10), _MAX_VALIDATION_ITEMS
        )
        # One small split selects badly, so small sets get several folds. Each item is scored for every
        # pair of views, so more views need fewer items.
        required_items = _TARGET_VALIDATION_ITEMS * 2 / len(training_set.view_names)
        fold_count = int(np.clip(np.ceil(required_items / fold_size - 0.25), 1, _MAX_FOLDS))
    elif isinstance(validation, Real) and 0 < validation <= 0.5:
        fold_size, fold_count = min(item_count * float(validation), _MAX_VALIDATION_ITEMS), 1
    else:
        raise ComodalError(
            f"validation is a fraction above 0 and at most 0.5, or views of other items; got {validation!r}"
        )
    return [
        Fold(
            training_set,
            training_set.load_items(item_indices[:_MAX_VALIDATION_ITEMS]),
            item_indices,
            distractors,
        )
        for item_indices in _split_groups(training_set, fold_size, fold_count)
    ]


def _split_groups(training_set: TrainingSet, fold_size: float, fold_count: int) -> Iterator[np.ndarray]:
    """Yield each fold's item indices: whole groups, but never one that holds more than half of the items."""
    group_sizes = training_set.compute_group_sizes()
    is_eligible = group_sizes <= training_set.item_count / 2
    if not is_eligible.any():
        raise ComodalError("all the items are in one group, so none can be held out; give more groups")
    item_indices = training_set.hash_order[np.repeat(is_eligible, group_sizes)]
    group_sizes = group_sizes[is_eligible]
    group_starts = np.cumsum(group_sizes) - group_sizes
    item_folds = np.repeat(group_starts // max(fold_size, 2), group_sizes)
    return (item_indices[item_folds == fold_index] for fold_index in np.unique(item_folds)[:fold_count])


def _make_fold_from_views(
    training_set: TrainingSet, views: Mapping[str, View], distractors: ViewVectors | None
) -> Fold:
    """Return a fold of the items in `views`, without those that share a vector with the training set."""
    views = conform_views(views, training_set)
    views = {view: views[view] for view in training_set.view_names if view in views}
    pairing, scans = pair_views(views), scan_views(views)
    class_view = training_set.provenance.class_view
    if class_view in views and pairing.ids is not None:
        pairing = split_classes(pairing, scans, class_view)
    items, _ = index_paired_items(pairing, scans)
    is_leaked = np.zeros(len(items), bool)
    for view, rows in items.rows.items():
        hashes, counts = np.unique(training_set.items.rows[view].hashes, return_counts=True)
        rare_hashes = hashes[counts <= compute_max_duplicates(training_set.item_count)]
        is_leaked[rows.item_indices[np.isin(rows.hashes, rare_hashes)]] = True
    if (~is_leaked).sum() < 2:
        raise ComodalError(
            "the validation views have fewer than two items that are not in the training views; give others"
        )
    if is_leaked.any():
        log.warning(
            f"left out {is_leaked.sum():,} validation items that share a vector with the training views"
        )
    hash_order = items.compute_hash_order(seed=0)
    selected_items = items[hash_order[~is_leaked[hash_order]][:_MAX_VALIDATION_ITEMS]]
    no_rows = next(iter(items.rows.values())).select(slice(0))  # for a view that `views` lacks
    view_rows = {view: selected_items.rows.get(view, no_rows) for view in training_set.view_names}
    reader = ScaledViewReader(views, training_set.scalers, training_set.bases)
    validation_items = replace(selected_items, rows=view_rows).map_values(reader.read_vectors)
    return Fold(training_set, validation_items, np.zeros(0, np.int64), distractors)
