"""The items that a fit learns from, and the readers that turn their row indices into vectors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import combinations_with_replacement
from operator import add

import numpy as np
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.compute.cluster import MapReduce, map_reduce_locally
from comodal.compute.devices import CPU, Device
from comodal.compute.threads import map_in_threads
from comodal.data.duplicates import RowScan
from comodal.data.imputation import Imputer
from comodal.data.pairs import Pairing
from comodal.data.view import View
from comodal.fitting.items import ItemSet, RowIndices, RowVectors
from comodal.fitting.moments import Moments
from comodal.fitting.scaling import compute_column_scales
from comodal.spaces.covariates import CovariateModel
from comodal.spaces.projection import ProjectionPart, Scaler
from comodal.spaces.training_profile import ViewProfile
from comodal.storage import JsonObject, SourceFile

# The size of an updatable space's sample, and of the sample behind a view's reference centroids.
MAX_SAMPLE_ITEMS = 6144
_MAX_BLOCK_ROWS = 4096
_MAX_BLOCK_VALUES = 1 << 23
_PART_BLOCK_ROWS = 512
_TASK_ROWS = 1 << 15
_VIEW_ORDER_ITEMS = 256

type FeatureMaps = Mapping[str, ProjectionPart]


@dataclass(frozen=True, eq=False)
class Provenance:
    """The record of a space's inputs: the files, and each view's unmatched ids, columns and encoder.

    A view's profile is None if it covers items from a format-1 space, which has none.
    If the ids are classes, `class_view` is the view whose rows are the items.
    `is_heteroscedastic` means that the covariates predict the lengths of a view's corrected rows.
    """

    sources: tuple[SourceFile, ...] = ()
    unmatched_counts: Mapping[str, int] = field(default_factory=dict)
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    encoders: Mapping[str, JsonObject] = field(default_factory=dict)
    profiles: Mapping[str, ViewProfile | None] = field(default_factory=dict)
    class_view: str | None = None
    imputers: Mapping[str, Imputer] = field(default_factory=dict)
    covariates: Mapping[str, CovariateModel] = field(default_factory=dict)
    is_heteroscedastic: bool = False


@dataclass(frozen=True, eq=False)
class ScaledViewReader:
    """Reads rows from views, scales them, and projects them onto the view's basis if it has one."""

    views: Mapping[str, View]
    scalers: Mapping[str, Scaler]
    bases: Mapping[str, np.ndarray] = field(default_factory=dict)

    def read_scaled(self, view: str, row_indices: np.ndarray) -> Matrix:
        """Return scaled rows in the view's own columns. Sparse rows without covariates stay sparse."""
        block, _ = self.views[view].read_rows(_to_slice_if_consecutive(row_indices))
        return self.scalers[view](block, self.views[view].compute_offsets(row_indices))

    def read_operator(self, view: str, row_indices: np.ndarray) -> Matrix | LinearOperator:
        """Return `read_scaled` in a form that is only multiplied, so that sparse rows always stay sparse."""
        data = self.views[view]
        if data.covariate_effects is None or not is_sparse(data.vectors):
            return self.read_scaled(view, row_indices)
        design, coefficients = data.covariate_effects
        offsets = aslinearoperator(design[row_indices].astype(np.float32)) @ aslinearoperator(coefficients)
        return aslinearoperator(self.scalers[view](data.read_rows(row_indices)[0])) - offsets

    def read_vectors(self, view: str, row_indices: RowIndices) -> RowVectors:
        """Return the dense float32 vectors that methods see."""
        basis = self.bases.get(view)
        width = len(self.scalers[view].centre) if basis is None else basis.shape[1]
        if not len(row_indices):
            return RowVectors(np.zeros((0, width), np.float32))

        def read_block(row_slice: slice) -> np.ndarray:
            rows = row_indices[row_slice]
            block = self.read_scaled(view, rows) if basis is None else self.read_operator(view, rows) @ basis
            return block.toarray() if is_sparse(block) else block

        block_rows = max(1, BLOCK_VALUES // self.views[view].width)
        row_slices = list(split_range(len(row_indices), block_rows))
        if len(row_slices) == 1:
            return RowVectors(read_block(row_slices[0]))
        vectors = np.empty((len(row_indices), width), np.float32)
        list(
            map_in_threads(lambda row_slice: np.copyto(vectors[row_slice], read_block(row_slice)), row_slices)
        )
        return RowVectors(vectors)


@dataclass(frozen=True, eq=False)
class MemoryReader:
    """Reads rows from arrays that are already scaled and projected."""

    vectors: Mapping[str, RowVectors]

    def read_vectors(self, view: str, row_indices: RowIndices) -> RowVectors:
        return RowVectors(self.vectors[view][_to_slice_if_consecutive(row_indices)])


def _to_slice_if_consecutive(row_indices: np.ndarray) -> slice | np.ndarray:
    """Return an equivalent slice if there is one, because slicing does not copy."""
    is_consecutive = len(row_indices) and (np.diff(row_indices) == 1).all()
    return slice(row_indices[0], row_indices[-1] + 1) if is_consecutive else row_indices


def index_vectors(items: ItemSet[RowVectors]) -> tuple[ItemSet[RowIndices], MemoryReader]:
    """Separate loaded items into their row indices and a reader of their vectors."""
    reader = MemoryReader({view: rows.values for view, rows in items.rows.items()})
    return items.map_values(lambda _, vectors: RowIndices(np.arange(len(vectors)))), reader


@dataclass(eq=False, kw_only=True)
class TrainingSet:
    """The paired items to fit, and how to read them.

    Attributes:
        items: the paired items, with row indices for `reader`.
        hash_order: a permutation of the items with contiguous groups. Samples and folds are ranges of it.
        item_count: above `len(items)` after an update, when `items` is only a sample.
        content_hashes: of all `item_count` items, in input order; see `identity`.
        sampled_hashes: instead, for items from a format-1 space that stored a sample, those of that sample.
        scalers, scalings: each view's scaler, and the name of its scaling.
        bases: for each very wide view, the axes (columns, axes) that replace its columns.
        stored_moments: the moments of all `item_count` items, for a set that may hold only a sample.
        source_views: the user's views. They are not kept once the set is reduced to a sample.
        source_scans: for each of `source_views`, the hashes of all its rows.
        is_discounted: the weights include each pair's probability of being correct.
        source_items: the items with their rows in `source_views`, repeats included; the pairing; and their
            indices in it. These are not kept with a sample either.
        unpaired_rows: for each of `source_views`, the indices of its rows that have no partner.
        queries: real search queries, by view, on which a map into one view is selected.
    """

    items: ItemSet[RowIndices]
    reader: ScaledViewReader | MemoryReader
    hash_order: np.ndarray
    item_count: int
    content_hashes: np.ndarray
    sampled_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    scalers: Mapping[str, Scaler]
    scalings: Mapping[str, str]
    provenance: Provenance
    bases: Mapping[str, np.ndarray] = field(default_factory=dict)
    stored_moments: Moments | None = None
    source_views: Mapping[str, View] = field(default_factory=dict)
    source_scans: Mapping[str, RowScan] = field(default_factory=dict)
    source_items: tuple[ItemSet[RowIndices], Pairing, np.ndarray] | None = None
    unpaired_rows: Mapping[str, RowIndices] = field(default_factory=dict)
    is_discounted: bool = False
    queries: Mapping[str, View] = field(default_factory=dict)
    device: Device = CPU
    map_reduce: MapReduce = map_reduce_locally

    @property
    def view_names(self) -> list[str]:
        return list(self.items.rows)

    @cached_property
    def widths(self) -> dict[str, int]:
        """The width of each view's vectors, as methods see them."""
        return {
            view: self.bases[view].shape[1] if view in self.bases else len(self.scalers[view].centre)
            for view in self.view_names
        }

    @cached_property
    def moments(self) -> Moments:
        """The moments of every item."""
        return self.stored_moments or self.compute_moments()

    def sort_views(self) -> list[str]:
        """Return the views from the widest, in an order that depends only on their content."""
        first_items = self.items[self.hash_order[:_VIEW_ORDER_ITEMS]]
        keys = {
            view: (-len(self.scalers[view].centre), rows.order_keys.sum(), rows.hashes.sum())
            for view, rows in first_items.rows.items()
        }
        return sorted(keys, key=keys.__getitem__)

    def reorder_views(self, views: Sequence[str]) -> TrainingSet:
        items = replace(self.items, rows={view: self.items.rows[view] for view in views})
        moments = self.stored_moments
        if moments is not None:
            moments = Moments(
                {pair: moments.get_block(*pair) for pair in combinations_with_replacement(views, 2)}
            )
        return replace(self, items=items, stored_moments=moments)

    def is_standardized(self, view: str) -> bool:
        """Return whether the view's columns are to be standardised. A basis already includes its scaling."""
        return self.scalings[view] == "standard" and view not in self.bases

    def describe_scalings(self, standardized_views: Collection[str]) -> dict[str, str]:
        """Return each view's scaling, with "raw" for a "standard" view outside `standardized_views`."""
        return {
            view: "raw" if self.is_standardized(view) and view not in standardized_views else scaling
            for view, scaling in self.scalings.items()
        }

    def compute_column_scales(self, view: str, variances: np.ndarray, standardize: bool) -> np.ndarray:
        """Apply `scaling.compute_column_scales` with the view's scaler."""
        scaler = None if view in self.bases else self.scalers[view]
        return compute_column_scales(scaler, variances, standardize)

    def has_shared_items(self, a: str, b: str) -> bool:
        if self.stored_moments and self.stored_moments.get_weight(a, b):
            return True
        return bool(np.isin(self.items.rows[a].item_indices, self.items.rows[b].item_indices).any())

    def compute_group_sizes(self) -> np.ndarray:
        """Return the item count of each group, in `hash_order`."""
        keys = self.items.group_keys[self.hash_order]
        is_boundary = np.r_[True, keys[1:] != keys[:-1], True]
        return np.diff(np.flatnonzero(is_boundary))

    def load_items(self, item_indices: np.ndarray | None = None) -> ItemSet[RowVectors]:
        """Read the vectors of the items at `item_indices`, or of all items."""
        items = self.items if item_indices is None else self.items[item_indices]
        return items.map_values(self.reader.read_vectors)

    def read_unpaired_vectors(self, view: str, key: slice | np.ndarray = slice(None)) -> RowVectors:
        """Read the rows `unpaired_rows[view][key]`, in the same coordinates as the paired rows."""
        reader = ScaledViewReader(self.source_views, self.scalers, self.bases)
        return reader.read_vectors(view, RowIndices(self.unpaired_rows[view][key]))

    def replace_vectors(self, items: ItemSet[RowVectors]) -> TrainingSet:
        """Return a set that holds `items` in memory, with their current order as the hash order."""
        indexed_items, reader = index_vectors(items)
        return replace(
            self,
            items=indexed_items,
            reader=reader,
            hash_order=np.arange(len(items)),
            map_reduce=map_reduce_locally,
        )

    def sample_vectors(
        self, view: str, max_count: int, excluded_items: np.ndarray | None = None
    ) -> RowVectors:
        """Return up to `max_count` distinct vectors of a view: the first in hash order, less the excluded."""
        rows = self.items.rows[view]
        candidates = np.arange(len(rows.item_indices))
        if excluded_items is not None:
            candidates = candidates[~np.isin(rows.item_indices, excluded_items)]
        if not len(candidates):  # all of the view's few items are held out
            return RowVectors(np.zeros((1, self.widths[view]), np.float32))
        item_ranks = np.empty(len(self.items), np.int64)
        item_ranks[self.hash_order] = np.arange(len(self.items))
        order = np.argsort(item_ranks[rows.item_indices[candidates]], kind="stable")
        candidates = candidates[order[: 4 * max_count]]
        _, first_occurrences = np.unique(rows.hashes[candidates], return_index=True)
        selected = candidates[np.sort(first_occurrences)[:max_count]]
        return self.reader.read_vectors(view, RowIndices(rows.values[selected]))

    def compute_moments(
        self, item_indices: np.ndarray | None = None, feature_maps: FeatureMaps | None = None
    ) -> Moments:
        """Return the moments of the items at `item_indices`, or of all, after each view's feature map."""
        items = self.items if item_indices is None else self.items[np.sort(item_indices)]
        block_rows = int(np.clip(_MAX_BLOCK_VALUES // max(self.widths.values()), 256, _MAX_BLOCK_ROWS))
        accumulate = partial(_accumulate_moments, self.reader, feature_maps, block_rows, self.device)
        return self.map_reduce(accumulate, list(items.split_blocks(_TASK_ROWS)), add)

    def iterate_batches(
        self, item_indices: np.ndarray, batch_size: int, rng: np.random.Generator
    ) -> Iterator[ItemSet[RowVectors]]:
        """Return one epoch of random mini-batches. An incomplete one is dropped unless it is the first."""
        order = rng.permutation(item_indices)
        starts = range(0, max(len(order) - batch_size + 1, 1), batch_size)
        return (self.load_items(order[start : start + batch_size]) for start in starts)


def _accumulate_moments(
    reader: ScaledViewReader | MemoryReader,
    feature_maps: FeatureMaps | None,
    block_rows: int,
    device: Device,
    items: ItemSet[RowIndices],
) -> Moments:
    """Sum the moments of `items`, reading about `block_rows` rows at a time. This runs on cluster workers."""

    def read_features(view: str, row_indices: RowIndices) -> RowVectors:
        vectors = reader.read_vectors(view, row_indices)
        return vectors if feature_maps is None else apply_part(feature_maps[view], vectors, device)

    blocks = items.split_blocks(block_rows)
    block_moments = (Moments.from_items(block.map_values(read_features), device) for block in blocks)
    return reduce(add, block_moments).to_numpy(device)


def apply_part(part: ProjectionPart, vectors: np.ndarray, device: Device) -> RowVectors:
    """Apply `part` to NumPy vectors on `device`, and return NumPy vectors."""
    if device.xp is np and len(vectors) > _PART_BLOCK_ROWS:
        blocks = [vectors[rows] for rows in split_range(len(vectors), _PART_BLOCK_ROWS)]
        return RowVectors(np.concatenate([*map_in_threads(part, blocks)]))
    return RowVectors(device.to_numpy(part.to_device(device)(device.from_numpy(vectors), device)))
