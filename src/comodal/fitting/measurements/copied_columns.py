"""Finding the columns that two views both hold, such as a batch number, which align them by themselves."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, is_sparse
from comodal.data.imputation import get_unfilled_rows
from comodal.data.named_columns import select_columns
from comodal.data.pairs import Pairing
from comodal.data.view import View
from comodal.progress import log

_MAX_SAMPLE_ROWS = 512
_MAX_LISTED_COLUMNS = 4
# Rows that differ from a column's median. With fewer, columns of wide views could be equal by chance.
_MIN_VARYING_ROWS = 16
_MIN_VARYING_ROWS_OF_ONE_NAME = 3
# Standard scores that are rounded to two decimals still reach this correlation with their source.
_MIN_RESCALED_CORRELATION = 0.99999

# The indices of a column in the left view and of its copy in the right one.
type _ColumnPairs = set[tuple[int, int]]


def drop_copied_columns(views: Mapping[str, View], pairing: Pairing, *, may_drop: bool) -> dict[str, View]:
    """Warn of the columns that two views both hold. With `may_drop`, leave out those that have names."""
    dropped_indices: dict[str, set[int]] = defaultdict(set)
    dense_names = [name for name, view in views.items() if not is_sparse(view.vectors)]
    for names in combinations(dense_names, 2):
        left, right = (views[name] for name in names)
        copies, rescaled_copies = _find_copies(left, right, *_link_first_rows(pairing, *names))
        if len({index for index, _ in copies | rescaled_copies}) == left.width == right.width:
            continue  # equal views have their own warning
        if rescaled_copies:
            log.warning(
                f"{names[0]!r} and {names[1]!r} hold {_list_columns(left, rescaled_copies)} "
                "in different units, which is enough to align them; pass --exclude-column NAME=COLUMNS"
            )
        if not copies:
            continue
        left_indices, right_indices = {index for index, _ in copies}, {index for _, index in copies}
        has_other_columns = len(left_indices) < left.width and len(right_indices) < right.width
        if may_drop and has_other_columns and left.columns and right.columns:
            dropped_indices[names[0]] |= left_indices
            dropped_indices[names[1]] |= right_indices
            outcome = "left out of both; regress out their effects with --covariates, or keep one copy with"
        else:
            outcome = "enough to align them; remove them, or in a table pass"
        log.warning(
            f"{names[0]!r} and {names[1]!r} hold the same values in {_list_columns(left, copies)}, "
            f"which are {outcome} --exclude-column NAME=COLUMNS"
        )
    return dict(views) | {
        name: select_columns(views[name], np.delete(np.arange(views[name].width), sorted(indices)))
        for name, indices in dropped_indices.items()
        if len(indices) < views[name].width
    }


def _list_columns(left: View, copies: _ColumnPairs) -> str:
    indices = sorted({index for index, _ in copies})
    listing = ", ".join(map(left.describe_column, indices[:_MAX_LISTED_COLUMNS]))
    unlisted_count = len(indices) - _MAX_LISTED_COLUMNS
    return f"{listing} and {unlisted_count:,} more" if unlisted_count > 0 else listing


def _link_first_rows(pairing: Pairing, left_view: str, right_view: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one row in each view, for every item that both have."""
    left, right = pairing.members[left_view], pairing.members[right_view]
    right_rows = np.full(pairing.size, -1)
    right_rows[right.items] = right.rows
    partner_rows = right_rows[left.items]
    return left.rows[partner_rows >= 0], partner_rows[partner_rows >= 0]


def _find_copies(
    left: View, right: View, left_rows: np.ndarray, right_rows: np.ndarray
) -> tuple[_ColumnPairs, _ColumnPairs]:
    """Return the columns that are equal in a sample of the linked rows, and those equal up to their units."""
    sample_size = min(len(left_rows), _MAX_SAMPLE_ROWS, BLOCK_VALUES // max(left.width, right.width))
    if sample_size < 2:
        return set(), set()
    positions = np.linspace(0, len(left_rows) - 1, sample_size).astype(int)
    with np.errstate(over="ignore"):
        left_values = get_unfilled_rows(left)[left_rows[positions]].T.astype(np.float32, order="C")
        right_values = get_unfilled_rows(right)[right_rows[positions]].T.astype(np.float32, order="C")
    is_present = ~(np.isnan(left_values).all(axis=0) | np.isnan(right_values).all(axis=0))
    left_values, right_values = left_values[:, is_present], right_values[:, is_present]
    indices_by_content = {values.tobytes(): index for index, values in enumerate(right_values)}
    # Whether each value exceeds the previous one does not depend on the units.
    left_trends, right_trends = (values[:, 1:] > values[:, :-1] for values in (left_values, right_values))
    indices_by_trend = {trend.tobytes(): index for index, trend in enumerate(right_trends)}
    indices_by_name = {column: index for index, column in enumerate(right.columns or ())}
    copies: _ColumnPairs = set()
    rescaled_copies: _ColumnPairs = set()
    for index, values in enumerate(left_values):
        same_name_index = indices_by_name.get(left.columns[index]) if left.columns else None
        for other_index, min_varying_count in (
            (same_name_index, _MIN_VARYING_ROWS_OF_ONE_NAME),
            (indices_by_content.get(values.tobytes()), _MIN_VARYING_ROWS),
            (indices_by_trend.get(left_trends[index].tobytes()), _MIN_VARYING_ROWS),
        ):
            if other_index is None:
                continue
            columns = np.array([values, right_values[other_index]], np.float64)
            columns = columns[:, np.isfinite(columns).all(axis=0)]
            has_inversion = (np.diff(columns).prod(axis=0) < 0).any()
            if has_inversion or min(map(_count_varying_rows, columns)) < min_varying_count:
                continue
            if np.array_equal(*columns):
                copies.add((index, other_index))
            elif np.corrcoef(columns)[0, 1] > _MIN_RESCALED_CORRELATION:
                rescaled_copies.add((index, other_index))
    return copies, rescaled_copies


def _count_varying_rows(values: np.ndarray) -> int:
    """Return how many of `values` differ from their median."""
    return int(np.count_nonzero(values != np.sort(values)[len(values) // 2])) if len(values) else 0
