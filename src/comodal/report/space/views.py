"""The sections of a space's report that need data: recall, stress (AlignXpert, Figure 2) and alignment."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import Matrix
from comodal.data.pairs import find_linked_rows, pair_views
from comodal.io.inputs import PairsLike, ViewsLike, to_pair_tables
from comodal.metrics.geometry import compute_principal_coordinates
from comodal.report.figures import Figure, Trace, build_line_chart, build_line_trace, shorten_trace_names
from comodal.report.page import Block, Section, Titled, get_series_color, get_series_symbol
from comodal.report.previews import PreviewSources, match_previews
from comodal.report.space.axes import build_joint_map_section
from comodal.report.space.examples import Direction, build_examples_section
from comodal.report.space.recall import build_recall_blocks, format_recall_metric, list_chance_warnings
from comodal.spaces.arguments import open_views
from comodal.spaces.evaluation.retrieval import disable_logging, sample_rows
from comodal.spaces.evaluation.training_items import Memberships, find_row_statuses, mask_suspects
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.space import MAX_QUERIES, Space

# Recall takes as many queries as `evaluate` does, unless that needs more than _MAX_SCORES scores.
_MAX_SCORES = 200_000_000
_MIN_QUERIES = 2_000
_MAX_LINKS = 2_000_000
_MAX_STRESS_ROWS = 1_000
_MAX_PROJECTED_PAIRS = 600
_MAX_PLOTTED_PAIRS = 80
_MAX_VIEW_PAIRS = 3


class Findings(NamedTuple):
    """What the provided views add to a page."""

    sections: list[Section]
    metrics: dict[str, str]
    warnings: list[str]


def describe_views(
    space: Space,
    views: ViewsLike,
    pairs: PairsLike | None,
    labels: pl.DataFrame | None,
    previews: PreviewSources,
    seed: int,
) -> Findings:
    projected = open_views(space, views, {"check_inputs": False})
    row_previews = match_previews(projected, previews)
    is_present = {name: view.compute_present_mask() for name, view in projected.items()}
    stress = _build_stress_section(space, projected, is_present, seed)
    joint_map = build_joint_map_section(projected, pairs, labels, seed)
    if len(projected) < 2:
        return Findings([joint_map, stress], {}, [])
    data = {name: view.data for name, view in projected.items()}
    pair_table = None if pairs is None else to_pair_tables(pairs, data)
    max_row_count = max(map(len, data.values()))
    scores_per_query = max_row_count * len(data) * (len(data) - 1)
    max_queries = min(max(_MAX_SCORES // scores_per_query, _MIN_QUERIES), MAX_QUERIES)
    table = space.evaluate(
        data, pairs=pair_table, allow_training_items=True, sample=max_queries, seed=seed, check_inputs=False
    )
    with disable_logging():  # `evaluate` has already warned of unmatched ids
        pairing = pair_views(data, pair_table)
    members = {}
    for name, (items, rows, *_) in pairing.members.items():
        memberships = Memberships(items, rows, find_row_statuses(projected[name])[rows])
        members[name] = memberships.filter(is_present[name][rows])
    directions, has_training_items = [], False
    ranked_directions = table.drop_nulls("to").sort("mean_recall", descending=True, maintain_order=True)
    for source, target in ranked_directions["from", "to"].rows():
        links = _sample_links(members[source], members[target], seed)
        directions.append(Direction(projected[source], projected[target], *links))
        has_training_items |= all(mask.any() for mask in mask_suspects(members[source], members[target]))
    if has_training_items:
        verdict = (
            "The data includes training items of the space, so this is no test: see the held-out recall."
        )
    elif space.profiles and all(view.stored_format is None for view in projected.values()):
        verdict = "The space recognises none of them from its fit."
    else:
        verdict = "It is a fair test only if the space was not fitted on these items."
    metric_name, command = "mean recall on the data", "comodal evaluate"
    if has_training_items:
        metric_name += ", with training items"
        command += " --allow-training-items"
    if max_queries < max_row_count and max_queries in table["queries"]:
        verdict += (
            f" A direction has a random sample of at most {max_queries:,} queries, and its whole gallery."
        )
        command += f" --sample {max_queries}"
    if seed:
        command += f" --seed {seed}"
    recall = Section(
        "Recall on the data",
        "How often an item of the data given with this report finds its partner, as the mean of recall at "
        f"1, 5 and 10. {verdict}",
        [*build_recall_blocks(table), f"The command “{command}” gives these figures for the same inputs."],
    )
    alignment = _build_alignment_section(directions, seed)
    examples = build_examples_section(directions, row_previews, seed)
    return Findings(
        [recall, joint_map, stress, alignment, examples],
        format_recall_metric(metric_name, table.row(-1, named=True)),
        list_chance_warnings(table),
    )


def _sample_links(queries: Memberships, partners: Memberships, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the correct row pairs, for only a sample of the queries if ids that repeat make too many."""
    queries = queries.filter(np.isin(queries.items, partners.items))
    link_count = int(np.bincount(partners.items)[queries.items].sum())
    rows = np.unique(queries.rows)
    sample = sample_rows(rows, max(10, len(rows) * _MAX_LINKS // link_count), seed)
    queries = queries.filter(np.isin(queries.rows, sample))
    return find_linked_rows(queries.items, queries.rows, partners.items, partners.rows)


def _build_stress_section(
    space: Space, views: Mapping[str, ProjectedView], is_present: Mapping[str, np.ndarray], seed: int
) -> Section:
    samples = {
        name: view.data[sample_rows(np.flatnonzero(is_present[name]), _MAX_STRESS_ROWS, seed)]
        for name, view in views.items()
    }
    table = space.evaluate_geometry(samples, seed=seed)

    def build_chart(column: str) -> Figure:
        traces = []
        for name in views:
            curve = table.filter(pl.col("view") == name).drop_nulls(column)
            traces.append(build_line_trace(name, curve["dimension"], curve[column], space.views.index(name)))
        return build_line_chart(traces, "dimensions", "stress", log_base=2)

    charts = [
        Titled("Each view on its own", build_chart("stress")),
        Titled("Each view in the shared space", build_chart("space_stress")),
    ]
    return Section(
        "Stress",
        "How much the distances between items change when only the top dimensions are kept, where 0 is not "
        "at all. A shared space changes them on purpose, as it drops what is in only one view. "
        f"It is measured on at most {_MAX_STRESS_ROWS:,} random rows of each view.",
        [charts],
    )


def _build_alignment_section(directions: list[Direction], seed: int) -> Section:
    """Build a row of charts for the first pairs of views in `directions`, which is sorted by recall."""
    view_pairs: dict[frozenset[str], Direction] = {}
    for direction in directions:
        view_pairs.setdefault(frozenset((direction.source.name, direction.target.name)), direction)
    best_directions = list(view_pairs.values())[:_MAX_VIEW_PAIRS]
    blocks: list[Block] = [_build_alignment_charts(direction, seed) for direction in best_directions]
    if len(view_pairs) > _MAX_VIEW_PAIRS:
        blocks.append(f"These are the {_MAX_VIEW_PAIRS} pairs of views that align best.")
    return Section(
        "Before and after",
        "A line joins an item's two views. Before, each view lies on its own two main axes, rotated to fit "
        "the other as well as it can; after, both lie on the space's. Two axes show only part of a space: "
        "the further apart the two histograms of cosines, the better it aligns. "
        f"The plots sample at most {_MAX_PLOTTED_PAIRS} pairs, and the histograms {_MAX_PROJECTED_PAIRS}.",
        blocks,
    )


def _build_alignment_charts(direction: Direction, seed: int) -> list[Titled]:
    source, target, queries, partners = direction
    pair_indices = sample_rows(np.arange(len(queries)), _MAX_PROJECTED_PAIRS, seed)
    source_rows, target_rows = queries[pair_indices], partners[pair_indices]
    source_before = _project_to_plane(_read_scaled_rows(source, source_rows))
    target_before = _project_to_plane(_read_scaled_rows(target, target_rows))
    left, _, right = np.linalg.svd(target_before.T @ source_before)  # orthogonal Procrustes
    target_before = target_before @ left @ right
    source_vectors = source.read_unit_vectors(source_rows)
    target_vectors = target.read_unit_vectors(target_rows)
    source_after, target_after = np.split(_project_to_plane(np.vstack([source_vectors, target_vectors])), 2)
    plotted = sample_rows(np.arange(len(pair_indices)), _MAX_PLOTTED_PAIRS, seed)
    histogram = _build_cosine_histogram(
        source_vectors @ target_vectors.T, direction.build_partner_mask(pair_indices)
    )
    return [
        Titled("Before", _build_pair_scatter(direction, source_before[plotted], target_before[plotted])),
        Titled("After", _build_pair_scatter(direction, source_after[plotted], target_after[plotted])),
        Titled("Cosines in the space", histogram),
    ]


def _read_scaled_rows(view: ProjectedView, rows: np.ndarray) -> Matrix:
    """Return `rows` after the view's scaler, so that one column of large values does not dominate."""
    return view.space.projections[view.name].scaler(view.data.read_rows(rows)[0])


def _project_to_plane(points: Matrix) -> np.ndarray:
    """Return the first two principal coordinates, shape (points, 2), with a standard deviation of 1."""
    coordinates = compute_principal_coordinates(points)[:, :2]
    coordinates = np.pad(coordinates, [(0, 0), (0, 2 - coordinates.shape[1])])
    return coordinates / (coordinates.std() or 1)


def _build_pair_scatter(direction: Direction, source_points: np.ndarray, target_points: np.ndarray) -> Figure:
    """Plot both sets of points (pairs, 2), with a line segment for each pair."""
    separators = np.full_like(source_points, np.nan)  # plotly ends a line at NaN
    segments = np.stack([source_points, target_points, separators], axis=1).reshape(-1, 2)
    line_style = {"mode": "lines", "showlegend": False, "line": {"color": "var(--faint)", "width": 0.8}}
    lines = {"x": segments[:, 0], "y": segments[:, 1], **line_style}
    traces: list[Trace] = []
    for view, points in ((direction.source, source_points), (direction.target, target_points)):
        view_index = view.space.views.index(view.name)
        marker = {"color": get_series_color(view_index), "symbol": get_series_symbol(view_index), "size": 6}
        traces.append(
            {"name": view.name, "x": points[:, 0], "y": points[:, 1], "mode": "markers", "marker": marker}
        )
    hidden_axis = {"visible": False}
    layout = {
        "height": 330,
        "hovermode": False,
        "xaxis": hidden_axis,
        "yaxis": hidden_axis | {"scaleanchor": "x"},
    }
    return {"data": [lines, *shorten_trace_names(traces)], "layout": layout}


def _build_cosine_histogram(cosines: np.ndarray, is_partner: np.ndarray) -> Figure:
    edges = np.histogram_bin_edges(cosines.astype(np.float64).round(4), 30)

    def build_trace(name: str, values: np.ndarray, color: str) -> Trace:
        counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
        return {
            "type": "bar",
            "name": name,
            "x": (edges[:-1] + edges[1:]) / 2,
            "y": 100 * counts / max(len(values), 1),
            "marker": {"color": color, "opacity": 0.75},
            "hovertemplate": "%{y:.1f}% near %{x:.2f}<extra></extra>",
        }

    traces = [
        build_trace("other items", cosines[~is_partner], "var(--faint)"),
        build_trace("partners", cosines[is_partner], "var(--hit)"),
    ]
    layout = {"height": 330, "barmode": "overlay", "bargap": 0.06, "yaxis": {"ticksuffix": "%"}}
    return {"data": traces, "layout": layout}
