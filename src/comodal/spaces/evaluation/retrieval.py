"""Recall and ranks of each item's partners in the other views."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.data.pairs import PairTables, ViewMembers, pair_views
from comodal.errors import ComodalError, check_minimum
from comodal.metrics.retrieval import compute_mean_recall, summarize_ranks
from comodal.progress import log, track_progress
from comodal.spaces.evaluation.baseline import to_cosine_views
from comodal.spaces.evaluation.partner_ranks import rank_partners
from comodal.spaces.evaluation.training_items import (
    NEW,
    Memberships,
    build_training_items_error,
    find_row_statuses,
    mask_training_memberships,
    skip_rows,
)
from comodal.spaces.projected_view import ProjectedView, skip_duplicate_rows
from comodal.spaces.search import validate_k

_COSINE_COLUMN = "cosine_mean_recall"


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `Space.evaluate`. `ks` is sorted, and `max_queries` is its `sample`."""

    ks: list[int]
    hub_correction: bool
    max_queries: int | None
    seed: int
    allow_training_items: bool = False

    def sample_queries(self, rows: np.ndarray, queries: ProjectedView, gallery: ProjectedView) -> np.ndarray:
        """Return at most `max_queries` of `rows`, and log the sizes if that is a sample."""
        sample = sample_rows(rows, self.max_queries, self.seed)
        if len(sample) < len(rows):
            log.info(
                f"{queries.name} to {gallery.name}: a sample of {len(sample):,} of {len(rows):,} queries"
            )
        return sample


@contextmanager
def disable_logging() -> Iterator[None]:
    """Suppress the warnings of a second pass over the same data."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def validate_ks(k: int | Iterable[int]) -> list[int]:
    """Return one or several values of k, distinct and sorted."""
    ks = sorted(set(map(validate_k, k if isinstance(k, Iterable) else [k])))
    if not ks:
        raise ComodalError("give at least one k")
    return ks


def sample_rows(rows: np.ndarray, max_count: int | None, seed: int) -> np.ndarray:
    """Return `rows`, or a sorted random sample if there are more than `max_count`."""
    check_minimum("seed", seed, 0)
    if max_count is None:
        return rows
    check_minimum("sample", max_count, 1)
    if len(rows) <= max_count:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, max_count, replace=False))


def build_direction_table(directions: Iterable[Mapping[str, object]]) -> pl.DataFrame:
    """Return a row for each direction, and a last row of their means.

    The directions share their items, so the mean's interval is the mean of theirs, which is conservative.
    """
    table = pl.DataFrame(list(directions), infer_schema_length=None)
    complete_columns = [column.name for column in table if column.dtype.is_float() and not column.has_nulls()]
    means = table.select(pl.col(complete_columns).mean(), pl.lit("mean").alias("from"))
    return pl.concat([table, means], how="diagonal")


def evaluate_retrieval(
    views: Mapping[str, ProjectedView], pairs: PairTables | None, options: EvaluationOptions
) -> pl.DataFrame:
    """Return the table of `Space.evaluate`, for every ordered pair of `views`."""
    if len(views) < 2:
        raise ComodalError("retrieval is measured between views; give two or more")
    pairing = pair_views({name: view.data for name, view in views.items()}, pairs)
    if pairs is None:
        views = skip_duplicate_rows(views)
    test_views = {name: _open_test_view(view, pairing.members[name], options) for name, view in views.items()}
    directions = []
    skipped_counts: list[int] = []
    for source, target in track_progress("Evaluating", list(permutations(views, 2)), unit="directions"):
        if metrics := _evaluate_direction(test_views[source], test_views[target], options, skipped_counts):
            directions.append({"from": source, "to": target, **metrics})
        else:
            log.warning(f"no {source!r} item has a partner in {target!r}; that direction is left out")
    if not directions:
        raise ComodalError("no item is present in two views; give views that share items")
    if any(skipped_counts):
        qualifier = "up to " if len(set(skipped_counts)) > 1 else ""
        log.warning(f"left out {qualifier}{max(skipped_counts):,} rows of training items in each direction")
    table = build_direction_table(directions)
    if _COSINE_COLUMN not in table.columns:
        return table
    columns = [column for column in table.columns if column != _COSINE_COLUMN]
    columns.insert(columns.index("mean_recall"), _COSINE_COLUMN)
    return table.select(columns)


class _TestView(NamedTuple):
    """A view as provided and with its vectors cached, and the memberships and number of its present rows."""

    raw: ProjectedView
    cached: ProjectedView
    members: Memberships
    row_count: int

    def leave_out(self, mask: np.ndarray) -> _TestView:
        """Drop the memberships in `mask`, and skip the rows that have no other."""
        members = self.members.filter(~mask)
        rows = np.setdiff1d(self.members.rows[mask], members.rows)
        return _TestView(
            skip_rows(self.raw, rows), skip_rows(self.cached, rows), members, self.row_count - len(rows)
        )


def _open_test_view(view: ProjectedView, members: ViewMembers, options: EvaluationOptions) -> _TestView:
    cached = view.cache_vectors()
    is_present = cached.compute_present_mask()
    view.report_missing_rows(int(np.count_nonzero(~is_present)))
    statuses = np.full(len(view), NEW) if options.allow_training_items else find_row_statuses(view)
    memberships = Memberships(members.items, members.rows, statuses[members.rows])
    return _TestView(view, cached, memberships.filter(is_present[members.rows]), int(is_present.sum()))


def _evaluate_direction(
    source: _TestView, gallery: _TestView, options: EvaluationOptions, skipped_counts: list[int]
) -> dict[str, float] | None:
    """Return one direction's metrics without its training items, or None if no query has a partner.

    The number of rows that it leaves out is appended to `skipped_counts`.
    """
    if not np.isin(source.members.items, gallery.members.items).any():
        return None
    views, row_count = (source.raw, gallery.raw), source.row_count + gallery.row_count
    source_mask, gallery_mask = mask_training_memberships(source.members, gallery.members, views)
    if source_mask.any() or gallery_mask.any():
        source, gallery = source.leave_out(source_mask), gallery.leave_out(gallery_mask)
    queries = source.members.filter(np.isin(source.members.items, gallery.members.items))
    if not len(queries.rows):
        raise build_training_items_error(views, "all the items")
    skipped_counts.append(row_count - source.row_count - gallery.row_count)
    sample = options.sample_queries(np.unique(queries.rows), *views)
    queries = queries.filter(np.isin(queries.rows, sample))
    ranks, partner_counts = rank_partners(
        source.cached, gallery.cached, queries, gallery.members, options.hub_correction
    )
    metrics = summarize_ranks(ranks, partner_counts, gallery.row_count, ks=options.ks, seed=options.seed)
    if cosine_views := to_cosine_views(source.raw, gallery.raw):
        cosine_ranks, _ = rank_partners(*cosine_views, queries, gallery.members, hub_correction=False)
        metrics[_COSINE_COLUMN] = 100 * compute_mean_recall(cosine_ranks)
    return metrics
