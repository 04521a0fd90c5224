"""Which rows of different views belong to the same item: by position, by id, or by tables of pairs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.data.columns import WEIGHT_COLUMN_NAMES, find_column, is_index_column
from comodal.data.ids import normalize_ids, to_ids, to_strings
from comodal.data.positional_pairing import check_positional_pairing, check_unused_ids
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log

# A column with one of these names marks each pair as correct (1) or incorrect (0).
_JUDGMENT_COLUMN_NAMES = ("label", "match", "is_match", "relevant", "relevance")
_TABLE_NAME = "the pairs"

type PairTables = pl.DataFrame | list[pl.DataFrame]


class ViewMembers(NamedTuple):
    """One view's memberships, as parallel arrays: item index, row index and weight. A row may repeat."""

    items: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Pairing:
    """Items, and the rows of each view that belong to them.

    Attributes:
        members: each view's memberships, by view name.
        size: the number of items.
        ids: each item's id, or None if the items are row indices.
        unmatched: the number of ids without a partner, by view name.
    """

    members: dict[str, ViewMembers]
    size: int
    ids: pl.Series | None
    unmatched: dict[str, int]

    def get_item_ids(self, items: np.ndarray) -> pl.Series:
        """Return the ids of the items with the indices `items`."""
        return pl.Series(items).cast(pl.String) if self.ids is None else self.ids.gather(items)

    def find_links(self, left_view: str, right_view: str) -> tuple[np.ndarray, np.ndarray]:
        """Return every correct pair between two views. See `find_linked_rows`."""
        left, right = self.members[left_view], self.members[right_view]
        return find_linked_rows(left.items, left.rows, right.items, right.rows)


def find_linked_rows(
    left_items: np.ndarray, left_rows: np.ndarray, right_items: np.ndarray, right_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct pairs of rows that share an item, sorted, as (left rows, right rows)."""
    left = pl.DataFrame({"item": left_items, "left": left_rows}).unique()
    right = pl.DataFrame({"item": right_items, "right": right_rows}).unique()
    links = left.join(right, "item").select("left", "right").unique().sort("left", "right")
    return links["left"].to_numpy(), links["right"].to_numpy()


def pair_views(views: Mapping[str, View], pairs: PairTables | None = None) -> Pairing:
    """Pair the views' rows.

    Args:
        views: by name. Without `pairs`, views with ids pair by id, and views without ids by position.
        pairs: one or more tables of id pairs with optional weights, from `io.inputs.to_pair_tables`. A
            table's id columns are named after the views, or else are in the views' order.
    """
    if pairs is not None:
        return _pair_by_tables(views, pairs if isinstance(pairs, list) else [pairs])
    if all(view.ids is None for view in views.values()):
        return _pair_by_position(views)
    return _pair_by_id(views)


def _pair_by_position(views: Mapping[str, View]) -> Pairing:
    row_count = _check_equal_lengths(list(views.values()))
    check_positional_pairing(views)
    rows = np.arange(row_count)
    members = ViewMembers(rows, rows, np.ones(row_count, np.float32))
    return Pairing(dict.fromkeys(views, members), row_count, None, dict.fromkeys(views, 0))


def _check_equal_lengths(views: Sequence[View]) -> int:
    """Return the row count of `views`, or raise ComodalError if their positions may not correspond."""
    lengths_differ = len({len(view) for view in views}) > 1
    views_with_gaps = [view for view in views if view.rows_after_empty]
    gaps_differ = len({view.rows_after_empty for view in views_with_gaps}) > 1
    if views_with_gaps and (lengths_differ or gaps_differ):
        view = views_with_gaps[0]
        raise ComodalError(
            f"{view.describe_row(view.rows_after_empty[0])} follows an empty row, which may be a missing "
            "item; delete the empty rows, write NaN in their cells, or add ids"
        )
    if lengths_differ:
        lengths = ", ".join(f"{view.name} has {len(view):,} rows" for view in views)
        raise ComodalError(
            f"{lengths}; without ids rows pair by position, so give equal counts or add ids (--id-column), "
            "pass --layout NAME=transposed if a table has its items in columns, "
            "or fit with --unpaired if no pair is known"
        )
    return len(views[0])


def _pair_by_id(views: Mapping[str, View]) -> Pairing:
    """An item is an id. Ids are normalized to their form in the first view that has them."""
    with_ids = [view for view in views.values() if view.ids is not None]
    if without_ids := [view for view in views.values() if view.ids is None]:
        _check_equal_lengths(without_ids)
    for view_without_ids, view_with_ids in product(without_ids, with_ids):
        _check_ids_are_row_indices(view_with_ids, view_without_ids)
    item_ids = pl.Series("id", dtype=pl.String)
    ids_by_view = {}
    for name, view in views.items():
        ids = normalize_ids(view.get_ids(), item_ids, view.name) if len(item_ids) else view.get_ids()
        item_ids = pl.concat([item_ids, ids]).unique(maintain_order=True)
        ids_by_view[name] = ids
    items = item_ids.to_frame().with_row_index("item")
    members = {name: _find_members(items, ids) for name, ids in ids_by_view.items()}
    return _build_pairing(views, members, item_ids, warn_unmatched=True)


def _check_ids_are_row_indices(view: View, view_without_ids: View) -> None:
    """Raise ComodalError unless the ids of `view` unambiguously are row indices of `view_without_ids`."""
    check_unused_ids(view_without_ids, view.ids)
    same_length = len(view) == len(view_without_ids)
    if view.ids_from_index and view_without_ids.ids_from_index and not same_length:
        return  # two frames' indexes, one of them filtered
    ids, row_indices = view.get_ids(), view_without_ids.get_ids()
    hint = "give it ids too (--id-column, --ids NAME=FILE, or View(vectors, ids))"
    unknown_ids = ids.filter(~ids.is_in(row_indices.implode()))
    if len(unknown_ids):
        raise ComodalError(
            f"{view.name} has ids, such as {unknown_ids[0]!r}, but {view_without_ids.name} has none; {hint}"
        )
    is_shuffled = view.ids_from_index and same_length and not ids.equals(row_indices)
    if is_shuffled and not view_without_ids.ids_from_index:
        raise ComodalError(
            f"{view.name} has a shuffled index and {view_without_ids.name} has none, so they could pair by "
            f"id or by position; {hint}, or reset the index"
        )


def _find_members(items: pl.DataFrame, row_ids: pl.Series) -> ViewMembers:
    """Join a view's `row_ids` with `items`, a frame of `item`, `id` and optionally `weight`."""
    matches = row_ids.to_frame("id").with_row_index("row").join(items, "id", maintain_order="left")
    weights = matches["weight"].to_numpy() if "weight" in matches else np.ones(matches.height, np.float32)
    item_indices = matches["item"].to_numpy().astype(np.int64)
    row_indices = matches["row"].to_numpy().astype(np.int64)
    return ViewMembers(item_indices, row_indices, weights)


def _build_pairing(
    views: Mapping[str, View], members: dict[str, ViewMembers], item_ids: pl.Series, *, warn_unmatched: bool
) -> Pairing:
    """Count each view's ids without a partner. A view in which no id has one is an error."""
    views_per_item = np.zeros(len(item_ids), np.int64)
    for view_members in members.values():
        views_per_item += np.bincount(view_members.items, minlength=len(item_ids)) > 0
    unmatched_counts = {}
    for name, view in views.items():
        items, rows, _ = members[name]
        has_partner = np.zeros(len(view), bool)
        has_partner[rows[views_per_item[items] > 1]] = True
        if len(view) and not has_partner.any():
            examples = [f"{other.name} has {other.get_ids()[0]!r}" for other in views.values() if len(other)]
            raise ComodalError(
                f"no id of {view.name} has a partner ({', '.join(examples)}); use the same ids in each, "
                "list which ids pair in a table of pairs (--pairs), name another --id-column or --layout, "
                "or fit with --unpaired if no pair is known"
            )
        unmatched_ids = view.get_ids().filter(~has_partner)
        unmatched_counts[name] = count = unmatched_ids.n_unique()
        if warn_unmatched and count:
            log.warning(f"{view.name}: {count:,} ids have no partner, such as {unmatched_ids[0]!r}")
    return Pairing(members, len(item_ids), item_ids, unmatched_counts)


def _pair_by_tables(views: Mapping[str, View], tables: Sequence[pl.DataFrame]) -> Pairing:
    """An item is one id of a table's anchor view, with its partners in every table that has that anchor.

    A table's anchor is its view that the most tables list, or else the one that is listed first. Views that
    no table lists use the anchors' ids.
    """
    parsed_tables = []
    for number, table in enumerate(tables, 1):
        try:
            parsed_tables.append(_parse_pairs(views, table))
        except ComodalError as error:
            if len(tables) == 1:
                raise
            raise ComodalError(f"table {number} of the pairs: {error}") from None
    table_counts = Counter(name for ids_by_view, _ in parsed_tables for name in ids_by_view)
    ranked_views = [name for name, _ in table_counts.most_common()]
    frames = []
    for ids_by_view, weights in parsed_tables:
        anchor = min(ids_by_view, key=ranked_views.index)
        columns = {"anchor": ranked_views.index(anchor), "anchor_id": ids_by_view[anchor], "weight": weights}
        frames.append(pl.DataFrame(columns | {f"id {name}": ids for name, ids in ids_by_view.items()}))
    pairs = pl.concat(frames, how="diagonal")
    pairs = pairs.with_columns(item=pl.struct("anchor", "anchor_id").rank("dense") - 1)
    members = {}
    for name, view in views.items():
        row_ids = view.get_ids()
        ids = pairs[f"id {name}"] if name in table_counts else normalize_ids(pairs["anchor_id"], row_ids)
        members[name] = _find_members(pairs.select("item", "weight", id=ids), row_ids)
    item_ids = pairs.unique("item").sort("item")["anchor_id"]
    return _build_pairing(views, members, item_ids, warn_unmatched=False)


def _parse_pairs(views: Mapping[str, View], pairs: pl.DataFrame) -> tuple[dict[str, pl.Series], pl.Series]:
    """Return the ids by view name, and the weights, of the pairs that have vectors and a positive weight."""
    if pairs.is_empty():
        raise ComodalError("the table of pairs has no rows")
    id_columns = _find_id_columns(views, pairs)
    ids_by_view = {
        name: normalize_ids(to_ids(pairs[column], _TABLE_NAME), views[name].get_ids(), _TABLE_NAME)
        for name, column in id_columns.items()
    }
    is_usable = _find_known_pairs(views, ids_by_view)
    weights = _read_weights(pairs, [column for column in pairs.columns if column not in id_columns.values()])
    is_usable &= weights > 0
    if not is_usable.any():
        raise ComodalError("every pair has the weight 0; give some a positive weight")
    return {name: ids.filter(is_usable) for name, ids in ids_by_view.items()}, weights.filter(is_usable)


def _find_id_columns(views: Mapping[str, View], pairs: pl.DataFrame) -> dict[str, str]:
    """Return the id column by view name: by the column names, or else in the order that matches more ids."""
    columns_by_name = {name: column for name in views if (column := find_column(pairs.columns, [name]))}
    if len(set(columns_by_name.values())) >= 2:
        return dict(sorted(columns_by_name.items(), key=lambda entry: pairs.columns.index(entry[1])))
    columns = [column for column in pairs.columns if not is_index_column(column)]
    columns = [column for column in columns if not find_column([column], (*WEIGHT_COLUMN_NAMES, "rank"))]
    if len(columns) == 3:
        columns = [column for column in columns if not find_column([column], _JUDGMENT_COLUMN_NAMES)]
    if len(columns) != 2 or len(views) != 2:
        raise ComodalError(
            f"the pairs have the columns {pairs.columns}; name the id columns after the views {list(views)}"
        )

    def score_assignment(assignment: dict[str, str]) -> tuple[bool, int]:
        known_count = 0
        for name, column in assignment.items():
            row_ids = views[name].get_ids()
            ids = normalize_ids(to_ids(pairs[column], _TABLE_NAME), row_ids)
            known_count += int(ids.is_in(row_ids.implode()).sum())
        # One column named after its view decides, because row indices match in either order.
        return columns_by_name.items() <= assignment.items(), known_count

    assignments = [dict(zip(order, columns, strict=True)) for order in (views, reversed(list(views)))]
    return max(assignments, key=score_assignment)


def _find_known_pairs(views: Mapping[str, View], ids_by_view: Mapping[str, pl.Series]) -> pl.Series:
    """Return the mask of the pairs whose ids all have vectors, and warn about the others."""
    masks = {name: ids.is_in(views[name].get_ids().implode()) for name, ids in ids_by_view.items()}
    is_known = pl.select(pl.all_horizontal(masks.values())).to_series()
    if is_known.all():
        return is_known
    row_index = (~is_known).arg_true()[0]
    name = next(name for name, mask in masks.items() if not mask[row_index])
    message = (
        f"{(~is_known).sum():,} of {len(is_known):,} pairs name an id that has no vector, "
        f"such as {ids_by_view[name][row_index]!r}, which is not in {views[name].name}"
    )
    if not is_known.any():
        raise ComodalError(f"{message}; use the views' own ids")
    log.warning(message)
    return is_known


def parse_weights(pairs: pl.DataFrame, column: str | None) -> pl.Series:
    """Parse `column` as numbers: true is 1, false is 0, and other text is null. With no column, all are 1."""
    if column is None:
        return pl.repeat(1.0, pairs.height, eager=True)
    texts = to_strings(pairs[column]).str.to_lowercase().replace({"true": "1", "false": "0"})
    return texts.cast(pl.Float64, strict=False).fill_nan(None)


def _read_weights(pairs: pl.DataFrame, columns: Sequence[str]) -> pl.Series:
    """Return the weights from one of `columns`: a weight column, or else a judgment column of 0 and 1."""
    judgment_columns = (
        column
        for column in columns
        if find_column([column], _JUDGMENT_COLUMN_NAMES)
        and parse_weights(pairs, column).is_in([0.0, 1.0]).fill_null(False).all()
    )
    column = find_column(columns, WEIGHT_COLUMN_NAMES) or next(judgment_columns, None)
    weights = parse_weights(pairs, column)
    is_invalid = ~(weights.is_finite() & (weights >= 0)).fill_null(False)
    if column is not None and is_invalid.any():
        row_index = is_invalid.arg_true()[0]
        value = pairs[column][row_index]
        raise ComodalError(f"pair {row_index + 1} has the {column} {value!r}; give a number from 0 up")
    return weights
