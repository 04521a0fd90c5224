"""Leaving out rare categories, whose names may be ids and whose coefficients would be single items' rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from comodal.data.imputation import ImputedRows, get_unfilled_rows, impute_view
from comodal.data.named_columns import select_columns
from comodal.data.pairs import Pairing
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log

_MIN_CATEGORY_ITEMS = 5


def drop_rare_categories(views: Mapping[str, View], pairing: Pairing) -> dict[str, View]:
    """Return `views` without the indicator columns of categories that too few paired items have."""
    filtered_views = dict(views)
    for name, view in views.items():
        if not view.category_columns:
            continue
        item_indices, row_indices, _ = pairing.members[name]
        partner_items = [members.items for other, members in pairing.members.items() if other != name]
        is_paired = np.isin(item_indices, np.concatenate(partner_items))
        filtered_views[name] = _drop_rare_indicators(view, item_indices[is_paired], row_indices[is_paired])
    return filtered_views


def _drop_rare_indicators(view: View, item_indices: np.ndarray, row_indices: np.ndarray) -> View:
    """Return `view` without its rare indicators. Row `row_indices[i]` belongs to item `item_indices[i]`."""
    values = np.array(get_unfilled_rows(view)[:])
    is_rare = np.zeros(view.width, bool)

    def count_items(row_mask: np.ndarray) -> int:
        return len(np.unique(item_indices[row_mask[row_indices]]))

    for column in view.category_columns:
        indices = np.flatnonzero([name.startswith(f"{column}=") for name in view.columns or ()])
        is_rare[indices] = [count_items(values[:, index] == 1) < _MIN_CATEGORY_ITEMS for index in indices]
        rare_indices, common_indices = indices[is_rare[indices]], indices[~is_rare[indices]]
        if not len(rare_indices):
            continue
        log.warning(
            f"{view.name}: left out {len(rare_indices):,} of the {len(indices):,} categories of {column!r}, "
            f"which have fewer than {_MIN_CATEGORY_ITEMS} paired items each"
        )
        has_rare_category = (values[:, rare_indices] == 1).any(axis=1)
        if count_items(has_rare_category) < _MIN_CATEGORY_ITEMS:
            # With all-zero indicators, these few items would be the reference category of a regression.
            counts = np.nansum(values[:, common_indices], axis=0)
            values[np.ix_(has_rare_category, common_indices)] = counts / counts.sum()
    if not is_rare.any():
        return view
    if is_rare.all():
        raise ComodalError(
            f"{view.name} has no category with {_MIN_CATEGORY_ITEMS} or more paired items; "
            "merge categories, or give numeric columns"
        )
    filtered_view = select_columns(replace(view, vectors=values), np.flatnonzero(~is_rare))
    return impute_view(filtered_view) if isinstance(view.vectors, ImputedRows) else filtered_view
