"""A space's report: what its fit recorded, the items that it carries, and the sections for provided views."""

import numpy as np
import polars as pl

from comodal.fitting.diagnostics import list_warnings
from comodal.fitting.unpaired_alignment.diagnostics import list_alignment_warnings
from comodal.io.inputs import PairsLike, ViewsLike
from comodal.report.figures import (
    MAX_TICK_LENGTH,
    Figure,
    build_line_chart,
    build_line_trace,
    shorten_trace_names,
)
from comodal.report.graph.atlas import build_atlas_sections, select_atlas_names
from comodal.report.graph.explorer import render_explorer
from comodal.report.page import SERIES_COUNT, Section, Titled, format_value, get_series_color
from comodal.report.previews import PreviewSources
from comodal.report.space.axes import build_axes_section
from comodal.report.space.recall import build_recall_blocks, format_recall_metric, move_columns_first
from comodal.report.space.views import describe_views
from comodal.spaces.evaluation.retrieval import sample_rows
from comodal.spaces.projected_view import project_view
from comodal.spaces.search import find_item_rows
from comodal.spaces.space import Space
from comodal.storage import JsonObject

_MAX_LISTED_LABELS = 2_000
_RADAR_AXES = {"R@1": "R@1", "R@5": "R@5", "R@10": "R@10", "mean_recall": "mean recall", "mrr": "MRR × 100"}
# Prefixes of the keys of `Space.info` that the page shows outside the table of settings.
_HEADLINE_KEYS = ("kind", "method", "dimension", "held-out", "chance", "aligned", "items")


def build_space_page(
    space: Space,
    views: ViewsLike | None,
    pairs: PairsLike | None,
    labels: pl.DataFrame | None,
    previews: PreviewSources,
    seed: int,
) -> JsonObject:
    """Return the keyword arguments of `write_page`."""
    record = space.record
    metrics = {"method": record["method"], "dimensions": space.dim}
    metrics |= {f"{view}s": len(items) for view, items in space.items.items()}
    if "items" in record:
        metrics["items fitted"] = record["items"]
    sections, warnings = [], [f"{warning}." for warning in list_alignment_warnings(record)]
    if validation := record.get("held_out"):
        if "forecast" not in record:  # its advice is among the settings, and partner recall would mislead
            metrics |= format_recall_metric("held-out mean recall", validation)
            sections.append(_build_validation_section(space, validation["items"]))
            if "axes" in record:
                sections.append(build_axes_section(space))
        warnings = [f"{warning}." for warning in list_warnings(validation)]
    if {"label", "word"} <= set(space.items):
        sections += _build_concept_sections(space, seed)
    sections.append(_build_settings_section(space))
    if record.get("comparison"):
        sections.append(_build_comparison_section(pl.DataFrame(record["comparison"])))
    if views is not None:
        findings = describe_views(space, views, pairs, labels, previews, seed)
        sections += findings.sections
        metrics |= findings.metrics
        warnings += findings.warnings
    *first_names, last_name = (f"“{view}”" for view in space.views)
    view_list = f"{', '.join(first_names)} and {last_name}"
    return {
        "title": "Shared space",
        "subtitle": f"One space in which {view_list} can be searched against each other.",
        "metrics": metrics,
        "warnings": warnings,
        "sections": sections,
    }


def _build_validation_section(space: Space, item_count: int) -> Section:
    table = space.evaluate()
    return Section(
        "Held-out recall",
        f"How often one of {item_count:,} items kept out of the fit finds its partner among up to "
        f"{format_value(table['gallery'].max())} rows of another view: the mean of recall at 1, 5 and 10, "
        "with a 95% interval.",
        [
            *build_recall_blocks(table),
            "The settings were chosen on these same items, so new items may score a little lower. "
            "Recall also falls as the gallery grows.",
        ],
    )


def _build_settings_section(space: Space) -> Section:
    rows = [
        ("as asked" if name == "settings" else name.removeprefix("chosen "), format_value(value))
        for name, value in space.info().items()
        if not name.startswith(_HEADLINE_KEYS)
    ]
    settings = pl.DataFrame(rows, ["setting", "value"], orient="row")
    if not space.record.get("dimension_search"):
        return Section("What was chosen", "The space's views, and the settings that made it.", [settings])
    return Section(
        "What was chosen",
        "The settings that retrieved the held-out items best, and how the score changed with the space's "
        "width.",
        [[settings, _build_dimension_chart(space)]],
    )


def _build_dimension_chart(space: Space) -> Titled:
    trials = pl.DataFrame(space.record["dimension_search"])
    traces = [build_line_trace("score", trials["dim"], trials["score"], 0)]
    if "penalised" in trials:
        traces.append(
            build_line_trace("less the width penalty", trials["dim"], trials["penalised"], 7, dash="dot")
        )
    # A space with a linear and a kernel part records only the better part's search.
    selected = space.record["chosen"]
    part_dims = [selected[key] for key in ("linear dimension", "kernel dimension") if key in selected]
    best_trial = trials.filter(pl.col("dim").is_in(part_dims or [space.dim])).top_k(1, by="score")
    marker = {"size": 14, "symbol": "circle-open", "color": get_series_color(1), "line": {"width": 2.5}}
    traces.append(
        {
            "name": "chosen",
            "x": best_trial["dim"],
            "y": best_trial["score"],
            "mode": "markers",
            "marker": marker,
        }
    )
    title = "Dimension search of the better part" if part_dims else "Dimension search"
    return Titled(title, build_line_chart(traces, "dimensions", "held-out score (≈ MRR)", log_base=2))


def _build_comparison_section(table: pl.DataFrame) -> Section:
    """Build AlignXpert's Figure 5. The last rows of `table` repeat the selected method on fewer pairs."""
    methods = table.unique("method", keep="first", maintain_order=True)
    radar_title = "By method"
    if methods.height > SERIES_COUNT:  # each line needs its own color
        family = pl.col("method").str.split(" into ").list.first()
        methods = methods.filter(
            pl.int_range(pl.len()).over(family) == pl.col("mean_recall").arg_max().over(family)
        )
        radar_title += ", each into its best view"
    selected_method = table["method"][-1]
    learning_curve = table.filter(pl.col("method") == selected_method).sort("pairs")
    trace = build_line_trace(selected_method, learning_curve["pairs"], learning_curve["mean_recall"], 0)
    curve_chart = build_line_chart([trace], "pairs", "mean recall, %")
    curve_chart["layout"]["height"] = 420
    return Section(
        "Methods compared",
        "Every method on the same held-out items, where further out is better; and the chosen one on fewer "
        "pairs, where a line that still rises means that more pairs would help.",
        [
            [Titled(radar_title, _build_radar_chart(methods)), Titled("By number of pairs", curve_chart)],
            move_columns_first(table, "method", "pairs", "mean_recall"),
        ],
    )


def _build_radar_chart(methods: pl.DataFrame) -> Figure:
    columns = [*_RADAR_AXES, "R@1"]  # repeating the first axis closes the polygon
    traces = [
        {
            "type": "scatterpolar",
            "name": row["method"],
            "r": [row[column] for column in columns],
            "theta": [_RADAR_AXES[column] for column in columns],
            "mode": "lines+markers",
            "line": {
                "color": get_series_color(series_index),
                "width": 2,
                "dash": "dot" if " into " in row["method"] else "solid",
            },
            "marker": {"size": 5},
            "hovertemplate": "%{fullData.name}<br>%{theta} %{r:.1f}<extra></extra>",
        }
        for series_index, row in enumerate(methods.with_columns(pl.col("mrr") * 100).iter_rows(named=True))
    ]
    layout = {
        "height": 380 + 10 * len(traces),
        "dragmode": False,
        "polar": {
            "gridshape": "linear",
            "angularaxis": {"rotation": 90, "direction": "clockwise"},
            "radialaxis": {"angle": 90, "tickangle": 90, "tickfont": {"size": 10}, "nticks": 6},
        },
        "margin": {"l": 72, "r": 44, "t": 30},
        "legend": {"y": -0.02, "yanchor": "top"},
    }
    return {"data": shorten_trace_names(traces, 2 * MAX_TICK_LENGTH), "layout": layout}


def _build_concept_sections(space: Space, seed: int) -> list[Section]:
    """Build the lexicon and the map of concept vectors. Label counts are unknown, so labels are sampled."""
    all_labels = space.items["label"].get_ids()
    labels = all_labels.gather(sample_rows(np.arange(len(all_labels)), _MAX_LISTED_LABELS, seed)).to_list()

    def find_edges(query_view: str, gallery_view: str, ids: list[str], k: int) -> pl.DataFrame:
        results = space.search(query_view, gallery_view, items=ids, k=k)
        edges = results.select(source="query", target="item", weight="score")
        return edges if query_view != gallery_view else edges.filter(pl.col("source") != pl.col("target"))

    def read_vectors(view_name: str, ids: list[str]) -> np.ndarray:
        view = project_view(space, view_name, None)
        return view.read_unit_vectors(find_item_rows(view, ids))

    label_words = find_edges("label", "word", labels, 5)
    best_words = label_words.unique("source", keep="first")["target"].unique().sort().to_list()
    label_edges = find_edges("label", "label", labels, 7)
    word_edges = find_edges("word", "word", best_words, 5)
    lexicon = Section(
        "Lexicon",
        "The words nearest each label, by cosine. Click a label to see its words and its neighbours.",
        [render_explorer(labels, len(all_labels), None, label_words, label_edges, word_edges)],
    )
    label_words = label_words.sort(
        pl.col("weight").max().over("source"), descending=True, maintain_order=True
    )
    atlas_labels, atlas_words = select_atlas_names(label_words)
    label_vectors, word_vectors = read_vectors("label", atlas_labels), read_vectors("word", atlas_words)
    return [lexicon, *build_atlas_sections(label_words, label_vectors, word_vectors, seed)]
