"""The forecast of a change of encoder: nDCG@10 under each strategy, with paired intervals, and advice."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import is_sparse
from comodal.compute.threads import limit_blas_threads
from comodal.data.pairs import pair_views
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.migration.affine_map import sort_encoders
from comodal.fitting.migration.strategies import (
    HALF_INDEX,
    MAPPED_INDEX,
    MAPPED_QUERIES,
    NEW_ENCODER,
    OLD_ENCODER,
    RERANKED,
    RESULT_COUNT,
    DocumentIndex,
    EncoderMap,
    EncoderMaps,
    mask_reembedded,
    run_strategies,
)
from comodal.fitting.options import FitOptions
from comodal.fitting.pipeline import fit_space
from comodal.fitting.preparation import MAX_UNREDUCED_WIDTH, FitInputs, build_training_set
from comodal.metrics.retrieval import compute_mean_interval, compute_ndcg
from comodal.progress import log
from comodal.spaces.evaluation.relevance import parse_judgments
from comodal.spaces.evaluation.retrieval import disable_logging, sample_rows
from comodal.spaces.projected_view import MAX_MAGNITUDE, ProjectedView, project_view
from comodal.spaces.space import Space
from comodal.storage import JsonObject

_RERANK_COUNT = 100
_MAX_DOCUMENTS = 20_000
_MAX_QUERIES = 1000
_MIN_DOCUMENTS = 2 * RESULT_COUNT
# Fewer queries give no bootstrap interval to rely on.
_MIN_ADVICE_QUERIES = 20
# In points of nDCG: a strategy this close to the new encoder makes re-embedding unnecessary.
_MAX_ACCEPTED_LOSS = 2.0


class _Queries(NamedTuple):
    """The same queries as raw vectors of both encoders, and their judgments: query, row and grade."""

    old: np.ndarray | None
    new: np.ndarray
    judgments: pl.DataFrame | None = None


def check_forecast_inputs(inputs: FitInputs, options: FitOptions, has_relevance: bool) -> None:
    """Raise ComodalError if there are queries or judgments that the forecast cannot use."""
    if not (inputs.queries or has_relevance):
        return
    if options.unpaired:
        raise ComodalError("a forecast needs paired documents; omit --unpaired, or --queries and --relevance")
    if options.method != "map":
        raise ComodalError(
            "--queries and --relevance forecast a change of encoder; give --into without --method"
        )
    if obstacle := _find_obstacle(inputs.views):
        raise ComodalError(f"{obstacle}; omit --queries and --relevance")
    _, new_view = _sort_views(inputs.views)
    if new_view not in inputs.queries:
        raise ComodalError(f"the forecast needs the new encoder's queries; give --queries {new_view}=FILE")


def _sort_views(views: Mapping[str, View]) -> tuple[str, str]:
    first, second = views
    return sort_encoders(first, second, [first, second])


def _find_obstacle(views: Mapping[str, View]) -> str | None:
    """Return why no forecast can be made for `views`, or None."""
    if len(views) != 2:
        return f"a forecast compares two views, and there are {len(views)}"
    for view in views.values():
        if view.width > MAX_UNREDUCED_WIDTH:
            return f"a forecast takes at most {MAX_UNREDUCED_WIDTH:,} columns, and {view.name} has more"
        if view.ids is not None and view.ids.is_duplicated().any():
            return f"a forecast takes one row for each document, and {view.name} repeats ids"
    return None


def _read_dense(view: ProjectedView, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw float32 vectors of `rows`, which may repeat, and a mask of those that are present."""
    distinct_rows, indices = np.unique(rows, return_inverse=True)
    block, is_present = view.data.read_rows(distinct_rows)
    block = block.toarray() if is_sparse(block) else block
    return block.astype(np.float32, copy=False)[indices], is_present[indices]


def _find_rows(view: View, ids: pl.Series) -> np.ndarray:
    """Return the first row of each of `ids` in `view`, or -1."""
    rows = view.get_ids().to_frame("id").with_row_index("row").unique("id", keep="first")
    matches = ids.to_frame("id").join(rows, "id", "left", maintain_order="left")
    return matches["row"].cast(pl.Int64).fill_null(-1).to_numpy(writable=True)


def _read_queries(
    queries: Mapping[str, ProjectedView],
    old: ProjectedView,
    new: ProjectedView,
    relevance: pl.DataFrame | None,
    seed: int,
) -> _Queries:
    """Read a sample of the queries that every file has and, with `relevance`, that have an answer."""
    new_queries, old_queries = queries[new.name], queries.get(old.name)
    ids = new_queries.data.get_ids().filter(new_queries.compute_present_mask()).unique().sort()
    if old_queries is not None:
        pair_views({old.name: old_queries.data, new.name: new_queries.data})  # checks lengths and ids
        ids = ids.filter(
            ids.is_in(old_queries.data.get_ids().filter(old_queries.compute_present_mask()).implode())
        )
    judgments = None
    if relevance is not None:
        judgments = parse_judgments(relevance, new_queries, old)
        judgments = judgments.with_columns(row=_find_rows(old.data, judgments["item"])).filter(
            pl.col("row") >= 0
        )
        ids = ids.filter(ids.is_in(judgments["topic"].implode()))
    if ids.is_empty():
        condition = "a vector" if relevance is None else f"a vector and a relevant item in {old.data.name}"
        raise ComodalError(f"no query in {new_queries.data.name} has {condition}; check the ids")
    ids = ids.gather(sample_rows(np.arange(len(ids)), _MAX_QUERIES, seed))
    if judgments is not None:
        judgments = judgments.join(ids.to_frame("topic").with_row_index("query"), "topic")
    vectors = {name: _read_dense(view, _find_rows(view.data, ids))[0] for name, view in queries.items()}
    return _Queries(vectors.get(old.name), vectors[new.name], judgments)


def _read_indexes(
    old: ProjectedView,
    new: ProjectedView,
    pairs: pl.DataFrame | list[pl.DataFrame] | None,
    judged_rows: np.ndarray,
    seed: int,
) -> tuple[DocumentIndex, DocumentIndex]:
    """Return samples of all the old view's documents, and of those in both views. Both keep `judged_rows`."""
    views = {old.name: old.data, new.name: new.data}
    old_links, new_links = pair_views(views, pairs).find_links(old.name, new.name)
    new_rows = np.full(len(old), -1)
    if pairs is not None:
        # A table that pairs equal ids only selects the training pairs among the documents of both views.
        rows_by_id = _find_rows(new.data, old.data.get_ids())
        new_rows = rows_by_id if np.array_equal(rows_by_id[old_links], new_links) else new_rows
    new_rows[old_links] = new_links
    rng = np.random.default_rng(seed)
    order = rng.permutation(old.data.get_ids().arg_sort().to_numpy())

    def read_index(rows: np.ndarray) -> DocumentIndex:
        priorities = np.argsort(~np.isin(rows, judged_rows), kind="stable")
        rows = rows[np.sort(priorities[:_MAX_DOCUMENTS])]
        old_vectors, has_old = _read_dense(old, rows)
        new_vectors, has_new = _read_dense(new, np.maximum(new_rows[rows], 0))
        has_new &= new_rows[rows] >= 0
        return DocumentIndex(rows, old_vectors, new_vectors, has_new, has_new & np.isin(rows, old_links))[
            has_old
        ]

    whole_index = read_index(order)
    if whole_index.has_new.all():
        return whole_index, whole_index
    paired_index = read_index(order[new_rows[order] >= 0])
    return whole_index, paired_index[paired_index.has_new]


def _evaluate_index(
    index: DocumentIndex, maps: EncoderMaps, queries: _Queries, document_count: int, seed: int
) -> list[JsonObject]:
    """Return a row for each strategy. Without judgments, the new encoder's top ten are the relevant ones."""
    grades = np.zeros((len(queries.new), len(index)), np.float32)
    if queries.judgments is not None:
        judgments = queries.judgments.join(
            pl.DataFrame({"row": index.rows}).cast(pl.Int64).with_row_index("column"), "row"
        )
        grades[judgments["query"].to_numpy(), judgments["column"].to_numpy()] = judgments["grade"].to_numpy()
    if len(index) < _MIN_DOCUMENTS or (queries.judgments is not None and not grades.any()):
        return []
    # A relevant document's rank falls in proportion to the index's size, so a sample gets fewer candidates.
    sampled_fraction = 1 if queries.judgments is None else len(index) / document_count
    rerank_count = max(RESULT_COUNT, round(_RERANK_COUNT * sampled_fraction))
    results = run_strategies(index, maps, queries.old, queries.new, rerank_count)
    if queries.judgments is None:
        np.put_along_axis(grades, results.pop(NEW_ENCODER), 1, axis=1)
    is_judged = grades.any(axis=1)
    scores = {
        name: 100 * compute_ndcg(grades[is_judged], columns[is_judged]) for name, columns in results.items()
    }
    rows = []
    for name, values in scores.items():
        row = {
            "strategy": name,
            "documents": len(index),
            "queries": len(values),
            "ndcg@10": float(values.mean()),
        }
        for baseline, suffix in ((OLD_ENCODER, "old"), (NEW_ENCODER, "new")):
            if baseline in scores:
                differences = values - scores[baseline]
                low, high = compute_mean_interval(differences, seed)
                row |= {
                    f"minus_{suffix}": float(differences.mean()),
                    f"{suffix}_low": low,
                    f"{suffix}_high": high,
                }
        if name == HALF_INDEX:
            row["reembedded_percent"] = 100 * float(mask_reembedded(results[name]).mean())
        rows.append(row)
    return rows


def write_advice(rows: list[JsonObject], is_judged: bool, old_view: str, new_view: str) -> str:
    """Return what to do, from the last index in `rows` that has enough queries."""
    rerank = f"map queries with --into {old_view}, and re-rank their top {_RERANK_COUNT} with the new encoder"
    if not is_judged:
        return (
            "agreement with the new encoder cannot show that it is the better one; give --queries for both "
            f"views and --relevance. If it is, re-embed, and meanwhile {rerank}"
        )
    reliable_rows = [row for row in rows if row["queries"] >= _MIN_ADVICE_QUERIES]
    if not reliable_rows:
        return f"too few judged queries to advise; give {_MIN_ADVICE_QUERIES} or more"
    by_name = {
        row["strategy"]: row for row in reliable_rows if row["documents"] == reliable_rows[-1]["documents"]
    }
    actions = {
        MAPPED_QUERIES: f"keep the index, and map queries with --into {old_view}",
        MAPPED_INDEX: f"map the index with --into {new_view}",
        RERANKED: f"keep the index, {rerank}",
    }
    if NEW_ENCODER not in by_name:
        if OLD_ENCODER not in by_name:
            return f"there is nothing to compare with; give --queries {old_view}=FILE too"
        best = max((MAPPED_QUERIES, MAPPED_INDEX), key=lambda name: by_name[name]["ndcg@10"])
        if by_name[best]["old_low"] > 0:
            return f"{actions[best]}: that beats the old encoder"
        return (
            "keep the old encoder, or re-embed: no map alone beats it. To forecast the other strategies, "
            f"add more of the judged documents to {new_view!r}"
        )
    new_row = by_name[NEW_ENCODER]
    if new_row.get("minus_old", 1) <= 0:
        return "keep the old encoder: the new one scores no higher on these queries"
    caveat, tolerance = "", f"within {_MAX_ACCEPTED_LOSS:g} points of the new encoder"
    if new_row.get("old_low", 1) <= 0:
        caveat = " (whose gain over the old one is within the noise of these queries)"
    for name, action in actions.items():
        if by_name[name]["new_low"] > -_MAX_ACCEPTED_LOSS and by_name[name].get("minus_old", 1) > 0:
            return f"{action}: that is {tolerance}{caveat}"
    interim = f"; meanwhile, {rerank}" if by_name[RERANKED].get("old_low", 0) > 0 else ""
    return f"re-embed: no map is reliably {tolerance}{caveat}{interim}"


@limit_blas_threads()
def add_forecast(
    space: Space, inputs: FitInputs, options: FitOptions, relevance: pl.DataFrame | None, check_inputs: bool
) -> None:
    """Add the entry `forecast` to the record of `space`, which was fitted to `inputs`; or log why not.

    The map in the opposite direction is fitted too, because the strategies need both.
    """
    if obstacle := _find_obstacle(inputs.views):
        log.info(f"no forecast: {obstacle}")
        return
    if any(projection.scaler.scale.min() < 1 / MAX_MAGNITUDE for projection in space.projections.values()):
        log.warning(f"no forecast: float32 cosines overflow on values above {MAX_MAGNITUDE:g}")
        return
    old_view, new_view = _sort_views(inputs.views)
    old, new = (ProjectedView(space, name, inputs.views[name]) for name in (old_view, new_view))
    queries, judged_rows = None, np.zeros(0, np.int64)
    if inputs.queries:
        query_views = {
            name: project_view(space, name, view, check_inputs=check_inputs)
            for name, view in inputs.queries.items()
        }
        queries = _read_queries(query_views, old, new, relevance, options.seed)
        judged_rows = judged_rows if queries.judgments is None else queries.judgments["row"].to_numpy()
    opposite_view = old_view if options.into == new_view else new_view
    opposite_options = replace(
        options, into=opposite_view, compare=False, gamma=None, landmarks=None, alignxpert=None
    )
    with disable_logging():  # the first fit has warned about these inputs
        opposite_space = fit_space(build_training_set(inputs, opposite_options), opposite_options)
        whole_index, paired_index = _read_indexes(old, new, inputs.pairs, judged_rows, options.seed)
    spaces = {options.into: space, opposite_view: opposite_space}
    maps = EncoderMaps(EncoderMap(spaces[old_view], new_view), EncoderMap(spaces[new_view], old_view))
    indexes = (
        [paired_index] if relevance is None or paired_index is whole_index else [whole_index, paired_index]
    )
    if queries is None:
        query_count = min(len(paired_index) // 5, _MAX_QUERIES)
        order = np.argsort(paired_index.is_training, kind="stable")
        query_documents = paired_index[order[:query_count]]
        queries, indexes = (
            _Queries(query_documents.old, query_documents.new),
            [paired_index[order[query_count:]]],
        )
    rows = [row for index in indexes for row in _evaluate_index(index, maps, queries, len(old), options.seed)]
    if not rows:
        log.info(f"no forecast: it needs {_MIN_DOCUMENTS} documents, besides any that act as queries")
        return
    space.record["forecast"] = {
        "old": old_view,
        "new": new_view,
        "queries": "real queries" if inputs.queries else "held-out documents as queries",
        "relevance": "the new encoder's top ten" if relevance is None else "the judgments",
        "strategies": rows,
        "advice": write_advice(rows, relevance is not None, old_view, new_view),
    }
