"""Precision, recall and F1 (AlignXpert, section 3.2) and nDCG at k, from relevant pairs or from classes.

Both kinds of table reduce to topics: each query has one, and each gallery item is relevant to some.
"""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import polars as pl

from comodal.compute.top_k import rank_within_rows
from comodal.data.class_labels import align_labels
from comodal.data.columns import ITEM_ID_COLUMN_NAMES, find_column, is_index_column
from comodal.data.ids import normalize_ids, to_ids
from comodal.data.pairs import parse_weights
from comodal.errors import ComodalError
from comodal.metrics.retrieval import compute_discounts, compute_precision_recall_f1
from comodal.progress import log
from comodal.spaces.evaluation.baseline import to_cosine_views
from comodal.spaces.evaluation.retrieval import EvaluationOptions, disable_logging
from comodal.spaces.evaluation.training_items import (
    TRAINED,
    Memberships,
    build_training_items_error,
    find_row_statuses,
    mask_training_memberships,
    skip_rows,
)
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.search import find_nearest

_METRIC_COLUMNS = ("precision", "recall", "f1", "chance", "ndcg")
_GRADE_COLUMN_NAMES = ("relevance", "relevant", "grade", "score", "weight")


def evaluate_directions(
    views: Sequence[ProjectedView],
    pairs: pl.DataFrame | None,
    labels: pl.DataFrame | None,
    options: EvaluationOptions,
    per_query: bool,
) -> pl.DataFrame:
    """Return the table of `Space.summarize_relevance`. Class prompts are never used as a gallery."""
    if not views or (pairs is not None and len(views) > 2):
        raise ComodalError(
            f"relevance takes the queries and then the gallery, as NAME=FILE; got {len(views)} views"
        )
    if labels is None:
        directions = [(views[0], views[-1])]
    else:
        directions = [
            (queries, gallery)
            for queries, gallery in permutations(views, 2)
            if not _is_prompt_view(gallery, labels)
        ]
    tables = []
    for queries, gallery in directions or [(views[0], views[0])]:
        table = evaluate_relevance(queries, gallery, pairs, labels, options)
        if not per_query:
            query_count = pl.len().cast(pl.Int64).alias("queries")
            table = table.group_by("k", maintain_order=True).agg(
                query_count, pl.first("gallery"), pl.selectors.float().mean()
            )
        tables.append(
            table.select(pl.lit(queries.name).alias("from"), pl.lit(gallery.name).alias("to"), pl.all())
        )
    return pl.concat(tables, how="diagonal")


def evaluate_relevance(
    queries: ProjectedView,
    gallery: ProjectedView,
    pairs: pl.DataFrame | None,
    labels: pl.DataFrame | None,
    options: EvaluationOptions,
) -> pl.DataFrame:
    """Return a row for each k and query. If `queries` is `gallery`, no item counts as its own result."""
    gallery_ids = gallery.data.get_ids().filter(gallery.compute_present_mask()).unique()
    if pairs is not None and labels is None:
        topics, judgments = queries.data.get_ids(), parse_judgments(pairs, queries, gallery)
    elif labels is not None and pairs is None:
        topics, judgments = _derive_judgments(labels, queries, gallery)
    else:
        raise ComodalError("give either a relevance table or a class table")
    judgments = judgments.filter(pl.col("item").is_in(gallery_ids.implode())).drop_nulls()
    query_table = _select_judged_queries(queries, gallery, topics, judgments)
    excludes_self = queries is gallery
    if not options.allow_training_items:
        query_table, training_rows = _leave_out_training_items(queries, gallery, query_table, judgments)
        if len(training_rows):
            gallery = skip_rows(gallery, training_rows)
            gallery_ids = gallery.data.get_ids().filter(gallery.compute_present_mask()).unique()
            judgments = judgments.filter(pl.col("item").is_in(gallery_ids.implode()))
            relevant_counts = judgments.group_by("topic").agg(relevant=pl.len().cast(pl.Int64))
            query_table = query_table.drop("relevant").join(relevant_counts, "topic", maintain_order="left")
    rows = options.sample_queries(query_table["query"].to_numpy(), queries, gallery)
    is_self = pl.col("item") == pl.col("id") if excludes_self else pl.lit(False)
    # One more than k, because a query may be among its topic's best items.
    best_judgments = judgments.sort("grade", descending=True).group_by("topic").head(options.ks[-1] + 1)

    def count_hits(results: pl.DataFrame) -> pl.DataFrame:
        """Return, for each query of `results` and each k, its hits and its actual and ideal DCG."""
        graded_results = results.join(query_table, "query", maintain_order="left").join(
            judgments, ["topic", "item"], "left", maintain_order="left"
        )
        batch = query_table.filter(pl.col("query").is_in(results["query"].unique().implode()))
        ideal_results = batch.join(best_judgments, "topic").sort("query", "grade", descending=[False, True])
        ideal = _sum_grades(ideal_results.filter(~is_self), options.ks)
        actual = _sum_grades(graded_results.filter(~is_self), options.ks)
        return actual.join(ideal, "query", suffix="_ideal", maintain_order="left")

    def score_views(source: ProjectedView, target: ProjectedView) -> pl.DataFrame:
        hit_counts = pl.concat(
            count_hits(results)
            for results in find_nearest(
                source, target, rows, options.ks[-1] + excludes_self, options.hub_correction
            )
        )
        return pl.concat(
            _compute_metrics(hit_counts, k, len(gallery_ids) - excludes_self) for k in options.ks
        )

    table = score_views(queries, gallery)
    if cosine_views := to_cosine_views(queries, gallery):
        with disable_logging():  # the first search has warned of missing rows
            baseline = score_views(*cosine_views)
        metrics = pl.col("precision", "recall", "f1", "ndcg")
        return table.hstack(baseline.select(metrics.name.prefix("cosine_")))
    return table


def _sum_grades(results: pl.DataFrame, ks: Sequence[int]) -> pl.DataFrame:
    """Return hits@k and dcg@k for each query of `results`, which is sorted by query and rank."""
    discounts = compute_discounts(rank_within_rows(results["query"].to_numpy()))
    gains = results.with_columns(gain=pl.col("grade") * pl.Series(discounts))
    return gains.group_by("query", "id", "relevant", maintain_order=True).agg(
        *(pl.col("gain").head(k).count().alias(f"hits@{k}") for k in ks),
        *(pl.col("gain").head(k).sum().alias(f"dcg@{k}") for k in ks),
    )


def _leave_out_training_items(
    queries: ProjectedView, gallery: ProjectedView, query_table: pl.DataFrame, judgments: pl.DataFrame
) -> tuple[pl.DataFrame, np.ndarray]:
    """Return `query_table` without training queries, and the gallery rows to skip.

    Training rows stay in the gallery, except those that answer a training query that stays, such as a prompt.
    """
    query_rows = query_table["query"].to_numpy()
    query_statuses = find_row_statuses(queries)[query_rows]
    if not (query_statuses == TRAINED).any():
        return query_table, query_rows[:0]
    topics = query_table.select("topic").unique().with_row_index("code")
    query_topics = query_table.join(topics, "topic", maintain_order="left")["code"].to_numpy()
    gallery_table = gallery.data.get_ids().to_frame("item").with_row_index("row")
    answers = judgments.join(topics, "topic").join(gallery_table, "item")
    answer_topics, answer_rows = answers["code"].to_numpy(), answers["row"].to_numpy()
    query_mask, answer_mask = mask_training_memberships(
        Memberships(query_topics, query_rows, query_statuses),
        Memberships(answer_topics, answer_rows, find_row_statuses(gallery)[answer_rows]),
        (queries, gallery),
    )
    if query_mask.all():
        raise build_training_items_error((queries, gallery), "all the queries and their answers")
    shared_topics = query_topics[~query_mask & (query_statuses == TRAINED)]
    training_rows = np.unique(answer_rows[answer_mask & np.isin(answer_topics, shared_topics)])
    if skipped_count := int(query_mask.sum()) + len(training_rows):
        log.warning(f"{queries.name} to {gallery.name}: left out {skipped_count:,} rows of training items")
    return query_table.filter(~query_mask), training_rows


def _select_judged_queries(
    queries: ProjectedView, gallery: ProjectedView, topics: pl.Series, judgments: pl.DataFrame
) -> pl.DataFrame:
    """Return query (a row index), id, topic and relevant (a count), for the queries with a relevant item."""
    table = pl.DataFrame({"query": np.arange(len(queries)), "id": queries.data.get_ids(), "topic": topics})
    relevant_counts = judgments.group_by("topic").agg(relevant=pl.len().cast(pl.Int64))
    table = table.join(relevant_counts, "topic", maintain_order="left")
    if queries is gallery:
        self_judgments = judgments.select("topic", id="item", self_count=1)
        table = table.join(self_judgments, ["topic", "id"], "left", maintain_order="left")
        table = table.with_columns(pl.col("relevant") - pl.col("self_count").fill_null(0))
        table = table.filter(pl.col("relevant") > 0)
    if table.is_empty():
        raise ComodalError(f"no query in {queries.data.name} has a relevant item in {gallery.data.name}")
    if table.height < len(queries):
        log.warning(f"left out {len(queries) - table.height:,} queries that have no relevant gallery item")
    return table


def _compute_metrics(hit_counts: pl.DataFrame, k: int, gallery_size: int) -> pl.DataFrame:
    relevant_counts = hit_counts["relevant"].to_numpy()
    result_counts = np.full(len(relevant_counts), min(k, gallery_size))
    metrics = compute_precision_recall_f1(hit_counts[f"hits@{k}"].to_numpy(), result_counts, relevant_counts)
    ndcg = (hit_counts[f"dcg@{k}"] / hit_counts[f"dcg@{k}_ideal"]).to_numpy()
    fractions = zip(_METRIC_COLUMNS, (*metrics, relevant_counts / gallery_size, ndcg), strict=True)
    table = hit_counts.select(
        query="id", k=pl.lit(k, pl.Int64), gallery=pl.lit(gallery_size, pl.Int64), relevant="relevant"
    )
    return table.with_columns(pl.Series(name, 100 * values) for name, values in fractions)


def _find_relevance_columns(
    columns: list[str], query_view: str, gallery_view: str
) -> tuple[str, str, str | None]:
    """Return the columns of query ids, item ids and grades: by name, or else by position."""
    remaining = [column for column in columns if not is_index_column(column)]
    grade_names = (*_GRADE_COLUMN_NAMES, "label") if len(remaining) == 3 else _GRADE_COLUMN_NAMES
    grade_column = find_column(remaining, grade_names)
    remaining = [column for column in remaining if column != grade_column]
    query_column = find_column(remaining, ["query", "query_id", query_view]) or next(iter(remaining), None)
    remaining = [column for column in remaining if column != query_column]
    item_column = find_column(remaining, ["item", gallery_view, *ITEM_ID_COLUMN_NAMES])
    if item_column is None and len(remaining) == 1:
        item_column = remaining[0]
    if query_column is None or item_column is None:
        raise ComodalError(f"the relevance table has the columns {columns}; it needs query and item")
    return query_column, item_column, grade_column


def parse_judgments(pairs: pl.DataFrame, queries: ProjectedView, gallery: ProjectedView) -> pl.DataFrame:
    """Return the relevant pairs as topic (a query's id), item and grade. A repeated pair has its highest."""
    query_column, item_column, grade_column = _find_relevance_columns(
        pairs.columns, queries.name, gallery.name
    )
    topics = normalize_ids(to_ids(pairs[query_column], "the relevance table"), queries.data.get_ids())
    items = normalize_ids(to_ids(pairs[item_column], "the relevance table"), gallery.data.get_ids())
    judgments = pl.DataFrame({"topic": topics, "item": items}).with_columns(grade=1.0)
    if grade_column is not None:
        grades = parse_weights(pairs, grade_column)
        if grades.has_nulls():
            row = grades.is_null().arg_max() or 0
            raise ComodalError(
                f"relevance row {row + 1} has the {grade_column} {pairs[grade_column][row]!r}; give a number"
            )
        judgments = judgments.with_columns(grade=grades).filter(grades > 0)
    for ids, view in ((judgments["topic"], queries), (judgments["item"], gallery)):
        unknown_ids = ids.filter(~ids.is_in(view.data.get_ids().implode()))
        if len(unknown_ids):
            log.warning(
                f"{len(unknown_ids):,} relevant pairs have no row in {view.data.name}, "
                f"such as {unknown_ids[0]!r}"
            )
    return judgments.group_by("topic", "item", maintain_order=True).max()


def _is_prompt_view(view: ProjectedView, labels: pl.DataFrame) -> bool:
    """Return whether every id is the name of a class, which makes the rows those classes' prompts."""
    return view.data.ids is not None and view.data.ids.is_in(labels["label"].implode()).all()


def _derive_judgments(
    labels: pl.DataFrame, queries: ProjectedView, gallery: ProjectedView
) -> tuple[pl.Series, pl.DataFrame]:
    """Return each query's class, and the gallery as topic, item and grade, where a topic is a class."""
    gallery_classes = align_labels(labels, gallery.data.ids, len(gallery), gallery.data)
    judgments = pl.DataFrame({"topic": gallery_classes, "item": gallery.data.get_ids()})
    judgments = judgments.unique().with_columns(grade=1.0)
    if queries is gallery:
        return gallery_classes, judgments
    if _is_prompt_view(queries, labels):
        log.info(f"{queries.data.name}: its ids name classes, so each query is taken as that class's prompt")
        return queries.data.get_ids(), judgments
    return align_labels(labels, queries.data.ids, len(queries), queries.data), judgments
