"""What counts as one item: ids that are classes, and content hashes that recognise a repeated item.

An item with an id is identified by that id and its vectors. Items without ids can be equal by coincidence,
so they are repeats only in an input where consecutive items, or all of them, are already known.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from comodal.data.duplicates import RowScan
from comodal.data.pairs import Pairing, ViewMembers
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.items import ItemSet, RowIndices, hash_strings, mix_bits
from comodal.fitting.training_set import TrainingSet
from comodal.progress import log
from comodal.storage import SourceFile

# The lowest bit of a content hash is set if the item has an id.
_ID_BIT = np.uint64(1)
# Five captions a photo are never a class. Between these two counts, ids are classes if there are few.
_MAX_ROWS_PER_ITEM = 5
_MIN_ROWS_PER_CLASS = 10
# With more equal items than this in one shard, values are too coarse to identify an item.
_MAX_COINCIDENCE_FRACTION = 0.1


def drop_repeated_rows(view: View, scan: RowScan) -> RowScan:
    """Mark as absent each row that has the id and the vector of an earlier row."""
    if view.ids is None or view.ids.n_unique() == len(view):
        return scan
    rows = pl.DataFrame({"id": view.ids, "hash": scan.hashes, "is_present": scan.is_present})
    is_first = rows.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
    return scan._replace(is_present=scan.is_present & is_first)


def find_class_view(pairing: Pairing, scans: Mapping[str, RowScan]) -> str | None:
    """If the ids are classes, return the view with the most rows, whose rows are the items. Else None."""
    if pairing.ids is None:
        return None
    row_counts = {}
    for view, (item_indices, row_indices, _) in pairing.members.items():
        memberships = pl.DataFrame({"item": item_indices, "row": row_indices})
        distinct = memberships.filter(scans[view].is_present[row_indices]).unique()
        row_counts[view] = np.bincount(distinct["item"].to_numpy(), minlength=pairing.size)
    is_paired = np.count_nonzero(list(row_counts.values()), axis=0) > 1
    totals = {view: int(counts[is_paired].sum()) for view, counts in row_counts.items()}
    view = max(totals, key=lambda name: (totals[name], scans[name].order_keys.sum()))
    id_count = int(is_paired.sum())
    rows_per_id = totals[view] / max(id_count, 1)
    return view if rows_per_id > np.clip(id_count / 4, _MAX_ROWS_PER_ITEM, _MIN_ROWS_PER_CLASS) else None


def split_classes(pairing: Pairing, scans: Mapping[str, RowScan], class_view: str) -> Pairing:
    """Make each row of `class_view` an item, and deal each class's rows in the other views to its items.

    Rows are dealt cyclically until every row and every item has a partner, so the result is linear in size.
    """
    sorted_members = {}
    for view, members in pairing.members.items():
        scan = scans[view]
        order = np.lexsort((scan.hashes[members.rows], scan.order_keys[members.rows], members.items))
        order = order[scan.is_present[members.rows[order]]]
        sorted_members[view] = ViewMembers(*(array[order] for array in members))
    item_classes, _, item_weights = sorted_members[class_view]
    item_counts = np.bincount(item_classes, minlength=pairing.size)
    item_starts = np.cumsum(item_counts) - item_counts
    new_members = {}
    for view, (row_classes, row_indices, _) in sorted_members.items():
        row_counts = np.bincount(row_classes, minlength=pairing.size)
        row_starts = np.cumsum(row_counts) - row_counts
        link_counts = np.maximum(item_counts, row_counts) * (np.minimum(item_counts, row_counts) > 0)
        classes = np.repeat(np.arange(pairing.size), link_counts)
        positions = np.arange(len(classes)) - (np.cumsum(link_counts) - link_counts)[classes]
        items = item_starts[classes] + positions % item_counts[classes]
        rows = row_indices[row_starts[classes] + positions % row_counts[classes]]
        new_members[view] = ViewMembers(items, rows, item_weights[items])
    return replace(
        pairing, members=new_members, size=len(item_classes), ids=pairing.get_item_ids(item_classes)
    )


def has_own_ids(view: View) -> bool:
    """Return whether a view has ids other than a frame's row numbers, which restart in every frame."""
    if view.ids is None:
        return False
    return not (view.ids_from_index and view.ids.str.contains(r"^[0-9]+$").all())


def find_new_items(
    items: ItemSet[RowIndices],
    ids: pl.Series | None,
    views: Mapping[str, View],
    class_view: str | None,
    previous: TrainingSet | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the items' content hashes, and the mask of those in no earlier shard nor in `previous`."""
    known_hashes = previous.content_hashes if previous else np.zeros(0, np.uint64)
    vector_hashes = items.compute_hashes()
    if ids is not None:
        # The space may know these items without their ids, as one of format 1 does.
        is_repeat = find_repeats(hash_anonymous_items(vector_hashes), known_hashes)
        hashes = hash_identified_items(select_own_views(items, class_view).compute_hashes(), ids)
        return hashes, ~(is_repeat | find_repeats(hashes, known_hashes))
    name = max(views, key=lambda view: len(views[view].shard_starts))
    rows = items.rows[name]
    item_shards = np.zeros(len(items), np.int64)
    item_shards[rows.item_indices] = _find_shard_indices(views[name], rows.values)
    boundaries = np.flatnonzero(np.diff(np.maximum.accumulate(item_shards))) + 1
    shard_hashes = [hash_anonymous_items(shard) for shard in np.split(vector_hashes, boundaries)]
    hashes = np.concatenate(shard_hashes)
    is_known = ~pl.Series(hashes).is_first_distinct().to_numpy() | find_members(hashes, known_hashes)
    return hashes, ~np.concatenate([drop_coincidences(mask) for mask in np.split(is_known, boundaries)])


def select_own_views(items: ItemSet[RowIndices], class_view: str | None) -> ItemSet[RowIndices]:
    """Keep the views that identify an item. With classes, an item's partners change as its class grows."""
    if class_view is None or class_view not in items.rows:
        return items
    return replace(items, rows={class_view: items.rows[class_view]})


def hash_identified_items(vector_hashes: np.ndarray, ids: pl.Series) -> np.ndarray:
    """Return the content hashes of items with ids. `images/7.jpg`, `7.jpg` and `7` are one id."""
    stems = ids.str.replace_all(r"^.*[/\\]|\.[A-Za-z][A-Za-z0-9]{1,4}$", "")
    return mix_bits(vector_hashes ^ hash_strings(stems.to_list())) | _ID_BIT


def _find_shard_indices(view: View, row_indices: np.ndarray) -> np.ndarray:
    shard_starts = [first_row for _, first_row in view.shard_starts] or [0]
    return np.searchsorted(shard_starts, row_indices, "right") - 1


def hash_anonymous_items(vector_hashes: np.ndarray) -> np.ndarray:
    """Return the content hashes of one shard's items without ids. Equal items in it get distinct hashes."""
    order = np.argsort(vector_hashes, kind="stable")
    sorted_hashes = vector_hashes[order]
    salts = np.empty(len(order), np.uint64)  # how many earlier items are equal
    salts[order] = np.arange(len(order)) - np.searchsorted(sorted_hashes, sorted_hashes)
    if np.count_nonzero(salts) > _MAX_COINCIDENCE_FRACTION * len(salts):
        salts += vector_hashes.sum()
    return (vector_hashes + mix_bits(salts)) & ~_ID_BIT


def find_repeats(content_hashes: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Return the mask of the items, given in input order, that repeat one of `known_hashes`."""
    is_known = find_members(content_hashes, known_hashes)
    return drop_coincidences(is_known) | (is_known & (content_hashes & _ID_BIT).astype(bool))


def find_members(hashes: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    batch, known = pl.Series(hashes), pl.Series(known_hashes)
    matches = known.filter(known.is_in(batch.implode()))  # a batch is far smaller than what is known
    return batch.is_in(matches.implode()).to_numpy()


def drop_coincidences(is_known: np.ndarray) -> np.ndarray:
    return is_known & (is_known.all() or (is_known[1:] & is_known[:-1]).any())


def find_known_file_items(
    items: ItemSet[RowIndices],
    is_new: np.ndarray,
    views: Mapping[str, View],
    view_sources: Mapping[str, tuple[SourceFile, ...]],
    known_digests: set[str],
) -> np.ndarray:
    """Return the mask of the items from files in `known_digests`. None that `is_new` may mix in another."""
    has_known_row, has_new_row = np.zeros((2, len(items)), bool)
    known_names = []
    for name, view in views.items():
        shards = view_sources[name][: len(view.shard_starts) or 1]
        known_names += [shard.name for shard in shards if shard.digest in known_digests]
        is_known_shard = np.array([shard.digest in known_digests for shard in shards] or [False])
        rows = items.rows[name]
        is_known_row = is_known_shard.take(_find_shard_indices(view, rows.values), mode="clip")
        has_known_row[rows.item_indices[is_known_row]] = True
        has_new_row[rows.item_indices[~is_known_row]] = True
    if (has_known_row & has_new_row & is_new).any():
        raise ComodalError(
            f"{known_names[0]} is already in the space, but here it pairs with a new file; "
            "put the new items' rows in new files for every view, or fit again"
        )
    return has_known_row


def check_sampled_repeats(vector_hashes: np.ndarray, previous: TrainingSet) -> None:
    """Refuse items that overlap a format-1 sample, since the rest of the overlap cannot be identified."""
    if (repeat_count := find_members(vector_hashes, previous.sampled_hashes).sum()) > 1:
        raise ComodalError(
            f"at least {repeat_count:,} of these items are already in a space that began in format 1, "
            "which records only a sample of its items; give only new items, or fit again"
        )


def log_item_counts(views: Mapping[str, View], is_new: np.ndarray) -> None:
    """Say how many rows became how many items, and how many of those repeat earlier ones."""
    if any(len(view) != len(is_new) for view in views.values()):
        row_counts = " and ".join(f"{len(view):,} rows of {name!r}" for name, view in views.items())
        log.info(f"{row_counts} became {len(is_new):,} items")
    if not is_new.all():
        log.warning(f"skipped {(~is_new).sum():,} of {len(is_new):,} items, which are already counted")
