"""An updatable space's state: its moments, and a sample of the items that come first in hash order.

Both merge in any order, so batches, updates and merges all equal one fit.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from comodal.data.duplicates import compute_order_keys, hash_rows
from comodal.data.encoder_identity import is_same_encoder
from comodal.errors import ComodalError
from comodal.fitting.grouping import group_duplicates
from comodal.fitting.identity import hash_anonymous_items
from comodal.fitting.items import ItemRows, ItemSet, RowVectors, concatenate_items
from comodal.fitting.moments import Moments
from comodal.fitting.training_set import MAX_SAMPLE_ITEMS, Provenance, TrainingSet, index_vectors
from comodal.spaces.projection import Scaler
from comodal.spaces.space import Space
from comodal.spaces.training_profile import merge_view_profiles
from comodal.storage import SourceFile

_MAX_SAMPLE_ROWS = 32_768
_MIN_CENTRED_ITEMS = 10
# The state's array names, in the field order of `ItemRows` and of `ItemSet`.
_STORED_ROW_ARRAYS = ("values", "items", "shares", "hashes", "order_keys")
_STORED_ITEM_ARRAYS = ("weights", "keys", "origins")


def reduce_to_sample(training_set: TrainingSet) -> TrainingSet:
    """Return a set with the same moments and a bounded sample of whole groups, which can be held out."""
    group_sizes = training_set.compute_group_sizes()
    item_row_counts = training_set.items.count_rows().max(axis=0)[training_set.hash_order]
    group_row_counts = np.add.reduceat(item_row_counts, np.cumsum(group_sizes) - group_sizes)
    is_eligible = (group_sizes <= MAX_SAMPLE_ITEMS) & (group_row_counts <= _MAX_SAMPLE_ROWS)
    preceding_items = np.cumsum(group_sizes * is_eligible) - group_sizes
    preceding_rows = np.cumsum(group_row_counts * is_eligible) - group_row_counts
    is_sampled = is_eligible & (preceding_items < MAX_SAMPLE_ITEMS) & (preceding_rows < _MAX_SAMPLE_ROWS)
    if not is_sampled.any():
        raise ComodalError(
            f"an updatable space holds out whole groups of at most {MAX_SAMPLE_ITEMS:,} items; "
            "give smaller groups"
        )
    sample = training_set.load_items(training_set.hash_order[np.repeat(is_sampled, group_sizes)])
    sample = sample.map_values(lambda _, vectors: vectors.copy())  # a slice would keep every row in memory
    return replace(
        training_set.replace_vectors(sample),
        stored_moments=training_set.moments,
        source_views={},
        source_scans={},
        source_items=None,
        unpaired_rows={},
    )


def merge_training_sets(first: TrainingSet, second: TrainingSet, seed: int) -> TrainingSet:
    """Merge two sets into moments and a sample, in the scaled coordinates of the larger set."""
    _check_mergeable(first, second)
    first, second = reduce_to_sample(first), reduce_to_sample(second)
    larger, smaller = (first, second) if first.item_count >= second.item_count else (second, first)
    scalers = dict(larger.scalers)
    if larger.item_count < _MIN_CENTRED_ITEMS:  # a centre is public, and that of one row is the row
        scalers = {view: _centre_on_both(view, larger, smaller) for view in scalers}
    first_items, first_moments = rescale_sample(first, scalers)
    second_items, second_moments = rescale_sample(second, scalers)
    items = concatenate_items(first_items, second_items)
    merged = replace(
        larger.replace_vectors(items),
        content_hashes=np.concatenate([first.content_hashes, second.content_hashes]),
        sampled_hashes=np.concatenate([first.sampled_hashes, second.sampled_hashes]),
        item_count=first.item_count + second.item_count,
        scalers=scalers,
        stored_moments=first_moments + second_moments,
        provenance=_merge_provenance(first.provenance, second.provenance),
        device=first.device,
    )
    return reduce_to_sample(group_duplicates(merged, seed))


def _centre_on_both(view: str, larger: TrainingSet, smaller: TrainingSet) -> Scaler:
    """Return `larger`'s scaler of `view`, centred on the mean of both sets unless it does not centre."""
    scaler = larger.scalers[view]
    weights = [part.moments.get_weight(view, view) for part in (larger, smaller)]
    if not scaler.centre.any() or not sum(weights):
        return scaler
    means = [
        part.scalers[view].centre + part.moments.compute_mean(view) / part.scalers[view].scale
        for part in (larger, smaller)
    ]
    return replace(scaler, centre=means[0] + (means[1] - means[0]) * (weights[1] / sum(weights)))


def rescale_sample(sample: TrainingSet, scalers: Mapping[str, Scaler]) -> tuple[ItemSet[RowVectors], Moments]:
    """Return a set's items and moments in the coordinates of `scalers`."""
    if all(scaler is sample.scalers[view] for view, scaler in scalers.items()):
        return sample.load_items(), sample.moments
    transforms = {}
    for view, target in scalers.items():
        source = sample.scalers[view]
        transforms[view] = (target.scale / source.scale, (source.centre - target.centre) * target.scale)

    def rescale_vectors(view: str, vectors: RowVectors) -> RowVectors:
        factor, shift = transforms[view]
        return RowVectors((vectors * factor + shift).astype(np.float32))

    return sample.load_items().map_values(rescale_vectors), sample.moments.apply_affine(transforms)


def _check_mergeable(first: TrainingSet, second: TrainingSet) -> None:
    if first.widths != second.widths:
        raise ComodalError(
            f"the spaces have different views or widths, {first.widths} and {second.widths}; "
            "merge spaces of the same views"
        )
    left, right = first.provenance, second.provenance
    for view in first.view_names:
        encoders = [provenance.encoders[view] for provenance in (left, right) if view in provenance.encoders]
        if len(encoders) == 2 and not is_same_encoder(*encoders):
            raise ComodalError(f"{view!r} has different encoders in the spaces; encode all parts with one")
        if view in left.columns and view in right.columns and left.columns[view] != right.columns[view]:
            raise ComodalError(f"{view!r} has different columns, or another column order, in the spaces")
        scalers = first.scalers[view], second.scalers[view]
        if len({(scaler.power, scaler.normalize) for scaler in scalers}) > 1:
            raise ComodalError(
                f"{view!r} has the scaling {first.scalings[view]!r} in one space and "
                f"{second.scalings[view]!r} in another; "
                f"fit every part with --scaling {view}={first.scalings[view]}"
            )


def _merge_provenance(first: Provenance, second: Provenance) -> Provenance:
    sources_by_digest = {source.digest: source for source in (*second.sources, *first.sources)}
    profiles = {**first.profiles, **second.profiles}
    for view in first.profiles.keys() & second.profiles.keys():
        profiles[view] = merge_view_profiles(first.profiles[view], second.profiles[view])
    return Provenance(
        tuple(sources_by_digest.values()),
        dict(Counter(first.unmatched_counts) + Counter(second.unmatched_counts)),
        {**second.columns, **first.columns},
        {**second.encoders, **first.encoders},
        profiles,
        first.class_view or second.class_view,
        {**second.imputers, **first.imputers},
    )


def build_state(training_set: TrainingSet) -> dict[str, np.ndarray]:
    """Return the arrays of `Space.state`: the set's moments, content hashes and sample."""
    items = reduce_to_sample(training_set).load_items()
    item_arrays = (items.weights, items.group_keys, items.initial_keys)
    state = dict(zip(_STORED_ITEM_ARRAYS, item_arrays, strict=True))
    state |= {"content_hashes": training_set.content_hashes, "sampled_hashes": training_set.sampled_hashes}
    for view_index, (view, rows) in enumerate(items.rows.items()):
        scaler = training_set.scalers[view]  # a frozen view's projection has an earlier one
        state |= {f"centre{view_index}": scaler.centre, f"scale{view_index}": scaler.scale}
        for name, array in zip(_STORED_ROW_ARRAYS, rows, strict=True):
            state[f"rows{view_index}/{name}"] = array
    for (i, a), (j, b) in combinations_with_replacement(enumerate(items.rows), 2):
        state[f"moments{i}-{j}"] = training_set.moments.get_block(a, b)
    return state


def restore_training_set(space: Space) -> TrainingSet:
    """Rebuild an updatable space's training set from its state and record: the inverse of `build_state`."""
    state, record = space.state, space.record
    if state is None:
        raise ComodalError("only an updatable space can be updated or merged; fit it again with --updatable")
    if "content_hashes" not in state:
        state = _upgrade_state(space, state)
    scalers = {
        view: replace(projection.scaler, centre=state[f"centre{index}"], scale=state[f"scale{index}"])
        for index, (view, projection) in enumerate(space.projections.items())
    }
    rows: dict[str, ItemRows[RowVectors]] = {
        view: ItemRows._make(state[f"rows{view_index}/{name}"] for name in _STORED_ROW_ARRAYS)
        for view_index, view in enumerate(space.views)
    }
    items, reader = index_vectors(ItemSet(rows, *(state[name] for name in _STORED_ITEM_ARRAYS)))
    view_pairs = combinations_with_replacement(enumerate(space.views), 2)
    sources = tuple(SourceFile(**source) for source in record["sources"])
    profiles = {view: space.profiles.get(view) for view in space.views}
    return TrainingSet(
        items=items,
        reader=reader,
        hash_order=np.arange(len(items)),
        item_count=record["items"],
        content_hashes=state["content_hashes"],
        sampled_hashes=state["sampled_hashes"],
        scalers=scalers,
        scalings=record["scalings"],
        provenance=Provenance(
            sources,
            record["unmatched"],
            space.columns,
            space.encoders,
            profiles,
            record.get("class_view"),
            space.imputers,
        ),
        stored_moments=Moments({(a, b): state[f"moments{i}-{j}"] for (i, a), (j, b) in view_pairs}),
    )


def _upgrade_state(space: Space, old_state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add to a format-1 state the arrays that it lacks, computed from its sample."""
    state = dict(old_state)
    rows: dict[str, ItemRows[RowVectors]] = {}
    for index, (view, projection) in enumerate(space.projections.items()):
        scaler, prefix = projection.scaler, f"rows{index}/"
        state |= {f"centre{index}": scaler.centre, f"scale{index}": scaler.scale}
        state[f"{prefix}order_keys"] = _recover_order_keys(
            state[f"{prefix}values"], state[f"{prefix}hashes"], scaler
        )
        rows[view] = ItemRows._make(state[prefix + name] for name in _STORED_ROW_ARRAYS)
    items = ItemSet(rows, *(state[name] for name in _STORED_ITEM_ARRAYS))
    hashes = items.compute_hashes()
    if len(items) < space.record["items"]:  # the old keys selected this sample, so they stay
        return state | {"content_hashes": hashes[:0], "sampled_hashes": hashes}
    is_ungrouped = items.initial_keys == hashes
    state["origins"] = np.where(is_ungrouped, items.compute_order_keys(), items.initial_keys)
    return state | {"content_hashes": hash_anonymous_items(hashes), "sampled_hashes": hashes[:0]}


def _recover_order_keys(vectors: np.ndarray, hashes: np.ndarray, scaler: Scaler) -> np.ndarray:
    """Return the order keys of the rows whose original values can be recovered, and else their `hashes`."""
    unscaled = vectors / scaler.scale + scaler.centre
    keys = hashes
    with np.errstate(over="ignore", invalid="ignore"):
        candidates = unscaled.astype(np.float32), unscaled.astype(np.float16), unscaled.round(4) + 0.0
        for candidate in candidates:
            keys = np.where(hash_rows(candidate) == hashes, compute_order_keys(candidate), keys)
    return keys
