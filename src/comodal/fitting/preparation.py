"""From a user's views to a training set: pair the rows, group duplicates, scale, and reduce wide views."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from operator import add, or_

import numpy as np
import polars as pl

from comodal.compute.arrays import is_sparse, split_range
from comodal.compute.cluster import MapReduce, map_reduce_locally
from comodal.compute.devices import Device
from comodal.compute.linalg import EPSILON, orthonormalize
from comodal.compute.threads import limit_blas_threads, map_in_threads, run_concurrently
from comodal.data.class_labels import look_up_labels
from comodal.data.duplicates import RowScan, concatenate_scans, scan_rows
from comodal.data.imputation import ImputedRows, impute_view
from comodal.data.layer_features import conform_layers
from comodal.data.named_columns import conform_columns
from comodal.data.pairs import Pairing, PairTables, pair_views
from comodal.data.positional_pairing import skip_duplicate_shards
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.fitting.grouping import compute_binary_order_keys, group_duplicates
from comodal.fitting.identity import (
    check_sampled_repeats,
    drop_repeated_rows,
    find_class_view,
    find_known_file_items,
    find_new_items,
    has_own_ids,
    log_item_counts,
    split_classes,
)
from comodal.fitting.incremental import merge_training_sets
from comodal.fitting.items import ItemRows, ItemSet, RowIndices, RowVectors, hash_strings
from comodal.fitting.measurements.copied_columns import drop_copied_columns
from comodal.fitting.measurements.covariates import (
    check_covariate_options,
    has_unequal_variances,
    regress_out_covariates,
)
from comodal.fitting.measurements.rare_categories import drop_rare_categories
from comodal.fitting.moments import MAX_FLOAT64_WIDTH
from comodal.fitting.options import FitOptions
from comodal.fitting.overlap.repeated_items import find_near_repeats
from comodal.fitting.scaling import compute_column_scales, fit_scaler
from comodal.fitting.training_set import MemoryReader, Provenance, ScaledViewReader, TrainingSet
from comodal.progress import log
from comodal.spaces.covariates import apply_covariates
from comodal.spaces.projected_view import check_encoder
from comodal.spaces.projection import Scaler
from comodal.spaces.training_profile import ViewProfile, build_view_profile
from comodal.storage import SourceFile

# A wider view is projected onto at most `_MAX_BASIS_AXES` principal axes.
MAX_UNREDUCED_WIDTH = 4096
_MAX_BASIS_AXES = 1024
_MAX_IN_MEMORY_VALUES = 1 << 26
_SCAN_ROWS = 1 << 15


@dataclass(frozen=True, eq=False)
class FitInputs:
    """A fit's converted inputs. `pairs` and `groups` are tables from `to_pair_tables` and `to_labels`."""

    views: Mapping[str, View]
    pairs: PairTables | None = None
    pair_files: tuple[SourceFile, ...] = ()
    groups: pl.DataFrame | None = None
    queries: Mapping[str, View] = field(default_factory=dict)


@limit_blas_threads()
def build_training_set(
    inputs: FitInputs,
    options: FitOptions,
    previous: TrainingSet | None = None,
    map_reduce: MapReduce = map_reduce_locally,
    check_inputs: bool = True,
) -> TrainingSet:
    """Validate, pair and scale the views, and merge them into `previous` if there is one.

    Items that `previous` already includes are skipped. If all are, `previous` itself is returned.
    With `check_inputs`, an overlap that cannot be skipped exactly raises ComodalError.
    """
    views = conform_views(inputs.views, previous) if previous else inputs.views
    if inputs.pairs is None:
        views = skip_duplicate_shards(views)
    source_lists = map_reduce(_hash_sources, [view.hash_sources for view in views.values()], add)
    view_sources = dict(zip(views, source_lists, strict=True))
    pairing = pair_views(views, inputs.pairs)
    check_covariate_options(views, options)
    if not previous:
        views = drop_rare_categories(views, pairing)
        views = drop_copied_columns(views, pairing, may_drop=options.into is None)
    imputers = {
        name: view.vectors.imputer for name, view in views.items() if isinstance(view.vectors, ImputedRows)
    }
    scans = scan_views(views, map_reduce)
    if not options.updatable and all(
        (scan.order_keys[scan.is_present] == 0).any() for scan in scans.values()
    ):
        scans = {name: compute_binary_order_keys(views[name], scan) for name, scan in scans.items()}
    class_view = previous.provenance.class_view if previous else find_class_view(pairing, scans)
    if class_view is not None and class_view in views and pairing.ids is not None:
        log.info(f"the {pairing.size:,} ids are classes, so each row of {class_view!r} is an item")
        pairing = split_classes(pairing, scans, class_view)
    items, pairing_indices = index_paired_items(pairing, scans)
    if not len(items):
        raise ComodalError("no item has a vector in two views, so there are no pairs to fit")
    source_items = items, pairing, pairing_indices
    _warn_of_identical_views(items)
    unpaired_rows = {view: _find_unpaired_rows(scans[view], rows) for view, rows in items.rows.items()}
    if inputs.groups is not None:
        group_names = _look_up_groups(inputs.groups, views, pairing, pairing_indices)
        items = replace(items, initial_keys=hash_strings(group_names))
    item_ids = pairing.get_item_ids(pairing_indices) if any(map(has_own_ids, views.values())) else None
    content_hashes, is_new = find_new_items(items, item_ids, views, class_view, previous)
    # Without ids, or without every item's hash, a file that the space includes is skipped as a whole.
    if previous and (item_ids is None or len(previous.sampled_hashes)):
        known_digests = {source.digest for source in previous.provenance.sources}
        if all(file.digest in known_digests for file in inputs.pair_files):
            is_new &= ~find_known_file_items(items, is_new, views, view_sources, known_digests)
        check_sampled_repeats(items.compute_hashes()[is_new], previous)
    if previous and is_new.any():
        is_new &= ~find_near_repeats(items, item_ids, views, previous, is_new, check_inputs)
    log_item_counts(views, is_new)
    if previous and not is_new.any():
        return previous
    if not is_new.all():
        items, content_hashes = items[np.flatnonzero(is_new)], content_hashes[is_new]
    fitted_rows = [(name, views[name], rows) for name, rows in items.rows.items() if len(rows.values)]
    profiles, scaler_fits = run_concurrently(
        partial(map_reduce, _profile_view, fitted_rows, or_),
        partial(_fit_scalers, views, items, options, previous),
    )
    scalers, scalings = scaler_fits
    provenance = Provenance(
        (*(source for sources in source_lists for source in sources), *inputs.pair_files),
        pairing.unmatched,
        {name: view.columns for name, view in views.items() if view.columns},
        {name: view.effective_encoder for name, view in views.items() if view.effective_encoder},
        profiles,
        class_view,
        imputers,
    )
    views, items, covariate_models = regress_out_covariates(views, items, scalers)
    is_heteroscedastic = any(
        has_unequal_variances(views[name], _sort_rows(items, name).values, scalers[name])
        for name in covariate_models
    )
    provenance = replace(provenance, covariates=covariate_models, is_heteroscedastic=is_heteroscedastic)
    reader = ScaledViewReader(views, scalers)
    bases = {
        name: _compute_basis(reader, name, _sort_rows(items, name), standardize=scalings[name] == "standard")
        for name, view in views.items()
        if view.width > MAX_UNREDUCED_WIDTH
    }
    no_rows = next(iter(items.rows.values())).select(slice(0))  # a later batch may lack some of the views
    items = replace(items, rows={view: items.rows.get(view, no_rows) for view in scalers})
    training_set = TrainingSet(
        items=items,
        reader=replace(reader, bases=bases),
        hash_order=items.compute_hash_order(options.seed),
        item_count=len(items),
        content_hashes=content_hashes,
        scalers=scalers,
        scalings=scalings,
        provenance=provenance,
        bases=bases,
        source_views=views,
        source_scans=scans,
        source_items=source_items,
        unpaired_rows=unpaired_rows,
        device=Device(options.device),
        map_reduce=map_reduce,
    )
    training_set.queries = conform_views(inputs.queries, training_set)
    value_count = sum(len(rows.values) * training_set.widths[view] for view, rows in items.rows.items())
    if value_count <= _MAX_IN_MEMORY_VALUES:
        # Loading in hash order keeps the order of the input from affecting rounding.
        training_set = training_set.replace_vectors(training_set.load_items(training_set.hash_order))
    training_set = group_duplicates(training_set, options.seed)
    return merge_training_sets(previous, training_set, options.seed) if previous else training_set


def conform_views(views: Mapping[str, View], training_set: TrainingSet) -> dict[str, View]:
    """Check later `views` against those of `training_set`, and put their named columns in its order."""
    conformed_views = {}
    for name, view in views.items():
        if name not in training_set.scalers:
            raise UnknownNameError("view", name, training_set.scalers)
        expected_width = len(training_set.scalers[name].centre)
        view = conform_layers(view, name, training_set.provenance.encoders.get(name), expected_width)
        view = conform_columns(view, name, training_set.provenance.columns.get(name))
        if view.width != expected_width:
            raise ComodalError(
                f"{view.name} has {view.width} columns, but {name!r} has {expected_width}; "
                "use the same encoder"
            )
        check_encoder(training_set.provenance.encoders.get(name), name, view)
        if name in training_set.provenance.imputers:
            view = impute_view(view, training_set.provenance.imputers[name])
        conformed_views[name] = apply_covariates(view, name, training_set.provenance.covariates.get(name))
    return conformed_views


def _hash_sources(get_sources: Callable[[], tuple[SourceFile, ...]]) -> list[tuple[SourceFile, ...]]:
    """Hash one view's files. The result is a list so that `add` concatenates the views' results."""
    return [get_sources()]


def _profile_view(task: tuple[str, View, ItemRows[RowIndices]]) -> dict[str, ViewProfile]:
    name, view, rows = task
    row_indices, first_occurrences = np.unique(rows.values, return_index=True)
    return {name: build_view_profile(view, row_indices, hashes=rows.hashes[first_occurrences])}


def scan_views(views: Mapping[str, View], map_reduce: MapReduce = map_reduce_locally) -> dict[str, RowScan]:
    """Read every row once, to validate and hash it."""
    scans = {}
    for name, view in views.items():
        if not len(view):
            raise ComodalError(f"{view.name} has no rows")
        row_slices = list(split_range(len(view), _SCAN_ROWS))
        scan = map_reduce(partial(scan_rows, view, sketch_width=0), row_slices, concatenate_scans)
        scans[name] = drop_repeated_rows(view, scan)
    return scans


def index_paired_items(
    pairing: Pairing, scans: Mapping[str, RowScan]
) -> tuple[ItemSet[RowIndices], np.ndarray]:
    """Return the items that have a vector in two or more views, and their indices in `pairing`."""
    members = {}
    view_counts = np.zeros(pairing.size, np.int64)
    for view, (item_indices, row_indices, weights) in pairing.members.items():
        is_present = scans[view].is_present[row_indices]
        members[view] = item_indices[is_present], row_indices[is_present], weights[is_present]
        view_counts += np.bincount(item_indices[is_present], minlength=pairing.size) > 0
    is_paired = view_counts > 1
    new_item_indices = np.cumsum(is_paired) - 1
    item_weights = np.full(is_paired.sum(), np.inf)
    rows = {}
    for view, (item_indices, row_indices, weights) in members.items():
        scan = scans[view]
        order = np.lexsort((scan.hashes[row_indices], scan.order_keys[row_indices], item_indices))
        order = order[is_paired[item_indices[order]]]
        item_indices, row_indices = new_item_indices[item_indices[order]], RowIndices(row_indices[order])
        weight_sums = np.bincount(item_indices, weights[order], len(item_weights))
        row_weights = (weights[order] / weight_sums[item_indices]).astype(np.float32)
        rows[view] = ItemRows(
            row_indices, item_indices, row_weights, scan.hashes[row_indices], scan.order_keys[row_indices]
        )
        # Five captions do not make a photo count five times, but five listed pairs do.
        item_weights = np.where(weight_sums > 0, np.minimum(item_weights, weight_sums), item_weights)
    zero_keys = np.zeros(len(item_weights), np.uint64)
    keys = ItemSet(rows, item_weights, zero_keys, zero_keys).compute_order_keys()
    return ItemSet(rows, item_weights, keys, keys), np.flatnonzero(is_paired)


def _find_unpaired_rows(scan: RowScan, paired_rows: ItemRows[RowIndices]) -> RowIndices:
    is_unpaired = scan.is_present.copy()
    is_unpaired[paired_rows.values] = False
    return RowIndices(np.flatnonzero(is_unpaired))


def _warn_of_identical_views(items: ItemSet[RowIndices]) -> None:
    for a, b in combinations(items.rows, 2):
        if np.array_equal(items.rows[a].hashes, items.rows[b].hashes):
            log.warning(
                f"the views {a!r} and {b!r} hold the same vectors, so they align perfectly; "
                "to split one table, give each its columns with --vector-column NAME=COLUMNS"
            )


def _look_up_groups(
    groups: pl.DataFrame, views: Mapping[str, View], pairing: Pairing, pairing_indices: np.ndarray
) -> pl.Series:
    """Return the group name of each item in `pairing_indices`: by id, or by its row in the first view."""
    name, view = next(iter(views.items()))
    if "id" in groups.columns and view.ids is not None:
        names = look_up_labels(groups, pairing.ids, pairing.size, view, "group").gather(pairing_indices)
    else:
        item_indices, row_indices, _ = pairing.members[name]
        row_groups = look_up_labels(groups, view.ids, len(view), view, "group").gather(row_indices)
        item_groups = pl.DataFrame({"item": item_indices, "group": row_groups}).group_by("item").min()
        paired_items = pl.DataFrame({"item": pairing_indices})
        names = paired_items.join(item_groups, "item", "left", maintain_order="left")["group"]
    if names.has_nulls():
        item_id = pairing.get_item_ids(pairing_indices).filter(names.is_null())[0]
        raise ComodalError(f"item {item_id!r} has no group; give every paired item one")
    return names


def _sort_rows(items: ItemSet[RowIndices], view: str) -> ItemRows[RowIndices]:
    """Return a view's rows in an order that depends only on content."""
    rows = items.rows[view]
    return rows.select(np.argsort(items.compute_order_keys()[rows.item_indices], kind="stable"))


def _fit_scalers(
    views: Mapping[str, View], items: ItemSet[RowIndices], options: FitOptions, previous: TrainingSet | None
) -> tuple[dict[str, Scaler], dict[str, str]]:
    """Return each view's scaler and the name of its scaling. A later batch keeps `previous`'s scalings."""
    scaled_views = [] if isinstance(options.scaling, str) else list(options.scaling)
    for name in [*scaled_views, options.into]:
        if name is not None and name not in views:
            raise UnknownNameError("view", name, views)
    scalers = dict(previous.scalers) if previous else {}
    scalings = dict(previous.scalings) if previous else {}

    def fit_view_scaler(name: str) -> tuple[Scaler, str]:
        view = views[name]
        if view.width > MAX_UNREDUCED_WIDTH and options.updatable:
            raise ComodalError(
                f"{view.name} has {view.width:,} columns, and an updatable space takes at most "
                f"{MAX_UNREDUCED_WIDTH:,}; fit it all at once"
            )
        rows = _sort_rows(items, name)
        if len(rows.values):
            scaling = scalings.get(name) or ("raw" if name == options.into else options.get_scaling(name))
            return fit_scaler(view, rows.values, scaling, updatable=options.updatable)
        if not previous:
            raise ComodalError(
                f"no item connects {view.name} with another view; add items that they share, or omit it"
            )
        return scalers[name], scalings[name]

    for name, fitted in zip(views, map_in_threads(fit_view_scaler, list(views)), strict=True):
        scalers[name], scalings[name] = fitted
    return scalers, scalings


def _compute_basis(
    reader: ScaledViewReader, view: str, rows: ItemRows[RowIndices], standardize: bool
) -> np.ndarray:
    """Return axes (width, axes) for a very wide view: the span of few rows, or else principal axes.

    Principal axes are approximated from a sample's span by subspace iteration (Halko et al. 2011).
    """
    width = reader.views[view].width
    _, first_occurrences = np.unique(rows.hashes, return_index=True)
    row_indices = rows.values[np.sort(first_occurrences)]
    sample_size = min(_MAX_BASIS_AXES, 4 * _MAX_IN_MEMORY_VALUES // width)
    sample = reader.read_scaled(view, row_indices[:sample_size])
    scales = compute_column_scales(reader.scalers[view], np.ones(width), standardize)
    scales = scales.astype(np.float32)[:, None]
    basis = (sample.toarray() if is_sparse(sample) else sample).T
    del sample  # here and below, arrays change in place, since each can take hundreds of megabytes
    basis *= scales
    basis = orthonormalize(basis)
    block_rows = (
        _SCAN_ROWS if is_sparse(reader.views[view].vectors) else max(1, _MAX_IN_MEMORY_VALUES // 8 // width)
    )
    row_indices.sort()
    iteration_count = 2 if len(row_indices) > sample_size else 0
    for _ in range(iteration_count):
        basis *= scales
        product = np.zeros_like(basis)
        for row_slice in split_range(len(row_indices), block_rows):
            block = reader.read_operator(view, row_indices[row_slice])
            product += block.T @ (block @ basis)
        del basis
        product *= scales
        product /= np.sqrt(np.einsum("ij,ij->j", product, product)) + EPSILON
        basis = orthonormalize(product)
    basis *= scales
    return basis


def project_onto_row_spans(training_set: TrainingSet, distractors: Mapping[str, np.ndarray]) -> TrainingSet:
    """Project each in-memory view with far more columns than rows onto the span of its rows, losslessly.

    The span includes the folds' `distractors`, or their lost length would tell them from the held-out rows.
    """
    reader = training_set.reader
    if not isinstance(reader, MemoryReader) or training_set.item_count > len(training_set.items):
        return training_set
    vectors, bases = dict(reader.vectors), dict(training_set.bases)
    for view, rows in reader.vectors.items():
        spanning_rows = np.vstack([rows, distractors[view]]) if view in distractors else rows
        if view not in bases and rows.shape[1] > max(MAX_FLOAT64_WIDTH, 1.25 * len(spanning_rows)):
            variances = rows.var(axis=0, dtype=np.float64)
            scales = training_set.compute_column_scales(view, variances, training_set.is_standardized(view))
            scales = scales.astype(np.float32)[:, None]
            bases[view] = scales * orthonormalize(spanning_rows.T * scales)
            vectors[view] = RowVectors(rows @ bases[view])
    if len(bases) == len(training_set.bases):
        return training_set
    return replace(training_set, reader=MemoryReader(vectors), bases=bases, stored_moments=None)
