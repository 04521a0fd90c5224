"""The sections of a space's report for analysts: its axes with their loadings, and the joint map."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from comodal.api.explain import SIGNIFICANCE_LEVEL, explain, select_significant_axes, summarize_axes
from comodal.data.class_labels import align_labels
from comodal.io.inputs import PairsLike
from comodal.metrics.geometry import compute_principal_coordinates
from comodal.report.figures import MAX_TICK_LENGTH, Figure, Trace, build_category_axis, shorten_trace_names
from comodal.report.page import Block, Section, Titled, get_series_color, get_series_symbol, shorten_names
from comodal.spaces.analysis.items import compute_joint_vectors, index_items
from comodal.spaces.evaluation.retrieval import disable_logging, sample_rows
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.space import Space

_FEATURE_COUNT = 8
_MAX_DETAILED_AXES = 3
_MAX_CHARTED_AXES = 64
_MAX_POINTS = 3_000
_MAX_LEGEND_LABELS = 16


def build_axes_section(space: Space) -> Section:
    """Build the section from what the fit recorded. Loadings are shown for views with named columns."""
    with disable_logging():
        table = explain(space, k=_FEATURE_COUNT)
    blocks: list[Block] = [_build_correlation_chart(table.unique("axis").sort("axis"))]
    strongest = select_significant_axes(table, _MAX_DETAILED_AXES)
    strongest = strongest.filter(pl.col("p_value") < SIGNIFICANCE_LEVEL, pl.col("view").is_in(space.columns))
    view_names = dict(zip(space.views, shorten_names(space.views, MAX_TICK_LENGTH), strict=True))
    for (axis, correlation), rows in strongest.group_by("axis", "correlation", maintain_order=True):
        charts = [
            _build_loading_chart(view_rows, view_names[view], space.views.index(view))
            for (view,), view_rows in rows.group_by("view", maintain_order=True)
        ]
        blocks.append(Titled(f"Axis {axis}: correlation {correlation:.2f}, p = {rows['p_value'][0]}", charts))
    if len(parts := space.projections[space.views[0]].parts) > 1:
        blocks.insert(
            1,
            f"A nonlinear part starts at axis {parts[0].weights.shape[1] + 1}, and may repeat earlier axes.",
        )
    if strongest.height:
        blocks.append("A loading is a feature's correlation with the axis, on the training items.")
    return Section(
        "Axes",
        f"How well the views agree on each axis, on {space.record['axes']['items']:,} held-out items. "
        f"After correcting across axes, {summarize_axes(table)}.",
        blocks,
    )


def _build_correlation_chart(axes: pl.DataFrame) -> Figure:
    """Plot the first axes, and any later ones that are significant, such as those of a kernel part."""
    axes = axes.with_columns(is_significant=(pl.col("p_value") < SIGNIFICANCE_LEVEL).fill_null(False))
    last_axis = axes.filter("is_significant")["axis"].to_numpy().max(initial=_MAX_CHARTED_AXES)
    traces = []
    for name, color, is_significant in (
        (f"p < {SIGNIFICANCE_LEVEL}", get_series_color(0), True),
        ("could be chance", "var(--faint)", False),
    ):
        rows = axes.filter(pl.col("axis") <= last_axis, is_significant=is_significant)
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": rows["axis"],
                "y": rows["correlation"],
                "customdata": rows["p_value"],
                "marker": {"color": color, "line": {"width": 0}},
                "hovertemplate": "axis %{x}: %{y:.2f}, p = %{customdata}<extra></extra>",
            }
        )
    layout = {
        "height": 280,
        "barmode": "overlay",
        "showlegend": True,
        "xaxis": {"title": {"text": "axis"}, "showgrid": False} | ({"dtick": 1} if axes.height < 12 else {}),
        "yaxis": {"title": {"text": "held-out correlation"}},
    }
    return {"data": traces, "layout": layout}


def _build_loading_chart(rows: pl.DataFrame, view: str, view_index: int) -> Figure:
    rows = rows.sort("loading")
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": rows["loading"],
        "y": list(range(rows.height)),
        "hovertext": rows["feature"],
        "marker": {"color": get_series_color(view_index), "cornerradius": 2},
        "hovertemplate": "%{hovertext}: %{x:.2f}<extra></extra>",
    }
    title = f"loading in {view}"
    layout = {
        "height": 70 + 20 * _FEATURE_COUNT,
        "margin": {"t": 4},
        "xaxis": {"range": [-1, 1], "dtick": 0.5, "title": {"text": title}},
        "yaxis": build_category_axis(rows["feature"].to_list()),
    }
    return {"data": [bars], "layout": layout}


def build_joint_map_section(
    views: Mapping[str, ProjectedView], pairs: PairsLike | None, labels: pl.DataFrame | None, seed: int
) -> Section:
    """Plot the items' joint vectors, coloured by `labels` from `to_labels`, or else by their views."""
    with disable_logging():
        items = index_items(views, pairs)
    sample = sample_rows(np.arange(items.count), _MAX_POINTS, seed)
    vectors, has_view = compute_joint_vectors(items, sample)
    ids = pl.Series(sample).cast(pl.String) if items.ids is None else items.ids.gather(sample)
    if labels is None:
        names = pl.Series([" + ".join(np.array(list(views))[mask]) for mask in has_view])
    else:
        first_view = next(iter(views.values())).data
        names = align_labels(labels, items.ids, items.count, first_view).gather(sample)
    is_present = has_view.any(axis=1)
    coordinates = np.pad(compute_principal_coordinates(vectors[is_present]), [(0, 0), (0, 2)])
    points = pl.DataFrame({"id": ids, "label": names}).filter(is_present)
    points = points.with_columns(x=coordinates[:, 0], y=coordinates[:, 1])
    hidden_axis = {"visible": False}
    layout = {"height": 520, "xaxis": hidden_axis, "yaxis": hidden_axis | {"scaleanchor": "x"}}
    return Section(
        "Joint map",
        "One point an item, from whichever views it has, on the first two principal axes of the joint "
        f"vectors. The colours are {'the views that it has' if labels is None else 'the labels'}."
        + (
            f" It shows a sample of {len(sample):,} of the {items.count:,} items."
            if len(sample) < items.count
            else ""
        ),
        [{"data": _build_point_traces(points), "layout": layout | {"legend": {"itemsizing": "constant"}}}],
    )


def _build_point_traces(points: pl.DataFrame) -> list[Trace]:
    """Return a trace for each common label, or one with a colour scale if the labels are many numbers."""

    def build_trace(name: str, rows: pl.DataFrame, **marker: object) -> Trace:
        return {
            "name": name,
            "mode": "markers",
            "x": rows["x"],
            "y": rows["y"],
            "hovertext": rows.select(pl.concat_str("id", "label", separator=": ", ignore_nulls=True))["id"],
            "hovertemplate": "%{hovertext}<extra></extra>",
            "marker": {"size": 8 if points.height < 500 else 5, "opacity": 0.8, **marker},
        }

    counts = points.drop_nulls("label").group_by("label").len().sort("len", "label", descending=[True, False])
    numbers = points["label"].cast(pl.Float64, strict=False)
    if counts.height > _MAX_LEGEND_LABELS and numbers.null_count() == points["label"].null_count():
        return [build_trace("", points, color=numbers, colorscale="Viridis", colorbar={"thickness": 10})]
    listed_labels = counts["label"].head(_MAX_LEGEND_LABELS).sort().to_list()
    others = points.filter(~pl.col("label").is_in(listed_labels).fill_null(False))
    traces = [build_trace("other or no label", others, color="var(--faint)")] if others.height else []
    for index, label in enumerate(listed_labels):
        style = {"color": get_series_color(index), "symbol": get_series_symbol(index)}
        traces.append(build_trace(label, points.filter(label=label), **style))
    return shorten_trace_names(traces)
