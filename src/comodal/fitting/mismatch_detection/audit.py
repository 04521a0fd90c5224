"""Rank the pairs of two or more views by their probability of being mismatched."""

from dataclasses import replace

import numpy as np
import polars as pl

from comodal.errors import ComodalError
from comodal.fitting.items import ItemSet, RowIndices
from comodal.fitting.mismatch_detection.detector import MismatchDetector
from comodal.fitting.mismatch_detection.mixture import compute_mismatch_probabilities, estimate_mismatches
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import FitInputs, build_training_set
from comodal.fitting.training_set import ScaledViewReader, TrainingSet
from comodal.progress import log

_MIN_ITEMS = 25
# The p-value's weight in the suspicion, which orders the pairs of equal probability.
_TIE_WEIGHT = 0.01


def audit_pairs(inputs: FitInputs, threshold: float) -> pl.DataFrame:
    """Return the table of `comodal.audit` for views, and log the estimated mismatched fraction."""
    if not 0 <= threshold <= 1:
        raise ComodalError(f"threshold must be from 0 to 1, got {threshold}")
    training_set = build_training_set(inputs, FitOptions())
    if training_set.item_count < _MIN_ITEMS:
        raise ComodalError(
            f"too few pairs: the views share {training_set.item_count} items, "
            f"and an audit needs at least {_MIN_ITEMS}"
        )
    training_set = training_set.reorder_views(training_set.sort_views())
    items, item_ids = _list_source_items(training_set)
    detector = MismatchDetector(training_set)
    _, spaces = detector.fit_spaces(detector.read_sample(training_set.hash_order))
    reader = ScaledViewReader(training_set.source_views, training_set.scalers, training_set.bases)
    p_values_by_view = detector.score_items(items, reader, spaces)
    is_one_to_one = len(items.rows) == 2 and items.count_rows().max() == 1
    tables = []
    for view, p_values in p_values_by_view.items():
        _log_estimate(p_values, f"the rows of {view!r}" if len(p_values_by_view) > 1 else "the pairs")
        suspicions = (1 - _TIE_WEIGHT) * compute_mismatch_probabilities(p_values) + _TIE_WEIGHT * p_values
        table = pl.DataFrame(
            {
                "id": item_ids.gather(items.rows[view].item_indices),
                "suspicion": pl.Series(suspicions).fill_nan(None),
                "flagged": suspicions >= threshold,
            }
        )
        if inputs.pairs is not None:
            listed_view = _find_partner_view(training_set, items, table["id"]) if is_one_to_one else view
            table = _add_row_columns(table, listed_view, items.rows[listed_view].values)
            row_ids = training_set.source_views[listed_view].get_ids()
            table = table.with_columns(row_id=row_ids.gather(table["row"]))
        elif not is_one_to_one:
            table = _add_row_columns(table, view, items.rows[view].values)
        elif (class_view := training_set.provenance.class_view) is not None:
            table = _add_row_columns(table, class_view, items.rows[class_view].values)
        tables.append(table)
    table = pl.concat(tables)
    tie_columns = [column for column in ("id", "view", "row") if column in table.columns]
    if "row" in table.columns:  # a table of pairs repeats a row for each of its partners
        table = table.unique(tie_columns, keep="first")
    return table.sort(-pl.col("suspicion"), *tie_columns, nulls_last=True)


def _list_source_items(training_set: TrainingSet) -> tuple[ItemSet[RowIndices], pl.Series]:
    """Return every item of the input, repeats included, with its group in the training set; and their ids."""
    assert training_set.source_items is not None
    items, pairing, pairing_indices = training_set.source_items
    hashes = training_set.items.compute_hashes()
    order = np.argsort(hashes)
    positions = np.searchsorted(hashes, items.compute_hashes(), sorter=order).clip(max=len(hashes) - 1)
    rows = {view: items.rows[view] for view in training_set.view_names}
    items = replace(items, rows=rows, group_keys=training_set.items.group_keys[order[positions]])
    return items, pairing.get_item_ids(pairing_indices)


def _find_partner_view(training_set: TrainingSet, items: ItemSet[RowIndices], item_ids: pl.Series) -> str:
    """Return the one of two views, each with a row an item, whose ids are not the `item_ids`."""
    first, second = items.rows
    first_ids = training_set.source_views[first].get_ids().gather(items.rows[first].values)
    return second if (first_ids == item_ids).all() else first


def _add_row_columns(table: pl.DataFrame, view: str, row_indices: RowIndices) -> pl.DataFrame:
    return table.with_columns(view=pl.lit(view), row=pl.Series(row_indices, dtype=pl.Int64))


def _log_estimate(p_values: np.ndarray, subject: str) -> None:
    estimate = estimate_mismatches(p_values)
    if estimate.is_distinguishable:
        log.info(estimate.describe(subject))
    else:
        log.warning(f"{estimate.describe(subject)}, so flagged pairs may be correct")
