"""Finding items that an updatable space has already counted, although their content hashes differ.

Rounding, encoding again or dropping the ids changes an item's hash. Its vectors still match the sample.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import BLOCK_VALUES
from comodal.data.near_copies import find_near_copies
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.identity import (
    drop_coincidences,
    find_members,
    hash_anonymous_items,
    hash_identified_items,
    select_own_views,
)
from comodal.fitting.incremental import rescale_sample
from comodal.fitting.items import ItemSet, RowIndices
from comodal.fitting.training_set import MemoryReader, ScaledViewReader, TrainingSet, index_vectors

_SKETCH_WIDTH = 8
# Distances are in units of the root mean square distance between two items of a view.
_MAX_COPY_DISTANCE = 0.05
# With the same id and one view unchanged, an item is a copy up to the first, and may be one up to the second.
_MAX_JITTER_DISTANCE, _MAX_SUSPECT_DISTANCE = 0.2, 0.45
_MAX_COINCIDENT_ITEMS = 5
_MAX_PROBE_ITEMS = 16_384

type _Reader = ScaledViewReader | MemoryReader


class _Matches(NamedTuple):
    """Parallel arrays: the item `items[i]` is a near copy of the sampled item `samples[i]` in some view.

    Attributes:
        distances: the largest distance between the two items in any view.
        is_joint: it is a near copy in all views together.
    """

    items: np.ndarray
    samples: np.ndarray
    distances: np.ndarray
    is_joint: np.ndarray


def find_near_repeats(
    items: ItemSet[RowIndices],
    ids: pl.Series | None,
    views: Mapping[str, View],
    previous: TrainingSet,
    is_new: np.ndarray,
    check_inputs: bool,
) -> np.ndarray:
    """Return the mask of the `is_new` items that are near copies of items of `previous`.

    With `check_inputs`, raise ComodalError if there is an overlap whose items cannot all be identified.
    """
    class_view = previous.provenance.class_view
    items, sample = select_own_views(items, class_view), select_own_views(previous.items, class_view)
    reader = ScaledViewReader(views, previous.scalers)
    indices = np.flatnonzero(is_new)
    is_repeat = np.zeros(len(items), bool)
    if len(indices) > _MAX_PROBE_ITEMS:
        probe = items[indices[:: -(-len(indices) // _MAX_PROBE_ITEMS)]]
        if not len(_match_items(probe, reader, sample, previous).items):
            return is_repeat
    matches = _match_items(items[indices], reader, sample, previous)
    if not len(matches.items):
        return is_repeat
    matched_items = indices[matches.items]
    sample_hashes = sample.compute_hashes()
    has_same_id, lacks_id = np.zeros(len(matched_items), bool), np.ones(len(matched_items), bool)
    if ids is not None:
        # The state has no ids, but the sampled vectors under this id give a known hash only if it is theirs.
        hashes = hash_identified_items(sample_hashes[matches.samples], ids.gather(matched_items))
        has_same_id = find_members(hashes, previous.content_hashes)
        lacks_id = find_members(hash_anonymous_items(sample_hashes), previous.content_hashes)[matches.samples]
    is_repeat[matched_items[lacks_id & matches.is_joint]] = True
    is_complete = len(sample) == previous.item_count
    if is_repeat.sum() <= _count_coincidences(sample_hashes, len(indices)):
        is_repeat[:] = False
    elif is_complete:
        is_repeat &= drop_coincidences(is_repeat | ~is_new)
    distances = matches.distances[has_same_id]
    is_suspect = len(distances) > _MAX_COINCIDENT_ITEMS and np.median(distances) < _MAX_SUSPECT_DISTANCE
    is_jitter = is_suspect and np.median(distances) < _MAX_JITTER_DISTANCE
    max_distance = _MAX_SUSPECT_DISTANCE if is_jitter else _MAX_COPY_DISTANCE
    is_copy = has_same_id & (matches.is_joint | is_suspect) & (matches.distances < max_distance)
    if is_suspect and not is_jitter and check_inputs:
        raise _build_overlap_error(views, len(distances), "with the same ids but one view changed")
    is_repeat[matched_items[is_copy]] = True
    if is_repeat.any() and not is_complete and check_inputs:
        raise _build_overlap_error(views, int(is_repeat.sum()), "with slightly different values or other ids")
    return is_repeat


def count_near_repeats(first: TrainingSet, second: TrainingSet) -> int:
    """Return how many sampled items of `second` copy one of `first`, or 0 if coincidence explains them."""
    if first.widths != second.widths:
        return 0
    items, reader = index_vectors(rescale_sample(second, first.scalers)[0])
    matches = _match_items(items, reader, first.items, first)
    is_copy = matches.is_joint
    if len(is_copy) and np.median(matches.distances) < _MAX_SUSPECT_DISTANCE:
        # Without ids to compare, a copy in one view counts only if it is too frequent to be a false positive.
        is_copy = is_copy | (len(is_copy) > len(items) / 100)
    copy_count = int(is_copy.sum())
    return copy_count if copy_count > _count_coincidences(first.items.compute_hashes(), len(items)) else 0


def _count_coincidences(sample_hashes: np.ndarray, item_count: int) -> float:
    """Return a bound on how many of `item_count` unrelated items equal a sampled one, as sampled ones do."""
    duplicate_count = len(sample_hashes) - len(np.unique(sample_hashes))
    chance_count = (4 * duplicate_count + 1) * max(1, item_count / len(sample_hashes))
    return _MAX_COINCIDENT_ITEMS + (chance_count if duplicate_count else item_count / 1000)


def _build_overlap_error(views: Mapping[str, View], count: int, difference: str) -> ComodalError:
    names = " and ".join(dict.fromkeys(view.name for view in views.values()))
    return ComodalError(
        f"at least {count:,} items of {names} are already in the space, {difference}, and would count twice; "
        "give only new items, fit again, or go on with --no-check-inputs (check_inputs=False)"
    )


def _match_items(
    items: ItemSet[RowIndices], reader: _Reader, sample: ItemSet[RowIndices], previous: TrainingSet
) -> _Matches:
    """Match `items` to `sample` in the views of `items`. `reader` scales rows as `previous` does."""
    sketches, references = [], []
    for view, rows in items.rows.items():
        if len(rows.values) and len(sample.rows[view].values):
            directions = _build_directions(previous, view)
            view_references = _sketch_items(sample, previous.reader, view, directions)
            unit = np.sqrt(2 * view_references.var(axis=0).sum()) or 1
            references.append(view_references / unit)
            sketches.append(_sketch_items(items, reader, view, directions) / unit)
    if not sketches:
        empty = np.zeros(0, np.int64)
        return _Matches(empty, empty, empty, np.zeros(0, bool))
    joint_samples = find_near_copies(np.hstack(sketches), np.hstack(references), _MAX_COPY_DISTANCE)
    samples = joint_samples.copy()
    for points, view_references in zip(sketches, references, strict=True):
        samples[samples < 0] = find_near_copies(points[samples < 0], view_references, _MAX_COPY_DISTANCE)
    # An item that gains a view or a row brings new information.
    view_indices = [list(sample.rows).index(view) for view in items.rows]
    has_same_rows = (items.count_rows() == sample.count_rows()[view_indices][:, samples]).all(axis=0)
    indices = np.flatnonzero((samples >= 0) & has_same_rows)
    view_distances = [
        np.linalg.norm(points[indices] - view_references[samples[indices]], axis=1)
        for points, view_references in zip(sketches, references, strict=True)
    ]
    return _Matches(indices, samples[indices], np.max(view_distances, axis=0), joint_samples[indices] >= 0)


def _build_directions(training_set: TrainingSet, view: str) -> np.ndarray:
    """Return random directions (width, 8) for scaled rows, which restore an embedding's own units.

    Scaling would magnify the rounding error in an embedding's nearly constant columns.
    """
    scale = training_set.scalers[view].scale
    directions = np.random.default_rng(0).standard_normal((len(scale), _SKETCH_WIDTH), np.float32)
    if not training_set.is_standardized(view):
        directions *= (scale.min() / scale)[:, None]
    return directions


def _sketch_items(
    items: ItemSet[RowIndices], reader: _Reader, view: str, directions: np.ndarray
) -> np.ndarray:
    """Return a random projection (items, 8) of each item's mean row in `view`, or zeros if it has none."""
    rows = items.rows[view]
    sketches = np.zeros((len(items), _SKETCH_WIDTH))
    block_rows = max(1, BLOCK_VALUES // len(directions))
    for start in range(0, len(rows.values), block_rows):
        block = rows.select(slice(start, start + block_rows))
        with np.errstate(over="ignore", invalid="ignore"):
            projected = reader.read_vectors(view, block.values) @ directions
            np.add.at(sketches, block.item_indices, projected * block.weights[:, None])
    return np.nan_to_num(sketches, posinf=0, neginf=0)
