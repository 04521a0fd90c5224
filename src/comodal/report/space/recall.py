"""Charts of a table from `Space.evaluate`: each direction's recall against chance."""

import numpy as np
import polars as pl

from comodal.report.figures import MAX_TICK_LENGTH, Figure, build_category_axis, build_heatmap
from comodal.report.page import Block, Collapsible, Titled, get_series_color, shorten_names
from comodal.storage import JsonObject


def build_recall_blocks(table: pl.DataFrame) -> list[Block]:
    """Return a bar chart and the table, and for more than two views also a heatmap."""
    directions = table.drop_nulls("to")
    table = move_columns_first(table, "from", "to", "mean_recall", "low", "high", "chance", "^R@.*$")
    if directions["from"].n_unique() <= 2:
        return [_build_recall_bars(directions), table]
    figures = [
        Titled("Against chance", _build_recall_bars(directions)),
        Titled("From (down) to (across)", _build_recall_heatmap(directions)),
    ]
    return [figures, Collapsible("All metrics", table)]


def move_columns_first(table: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Return `table` with `columns` (names or patterns) first, where a narrow screen shows them."""
    return table.select(*columns, pl.exclude(columns))


def format_recall_metric(name: str, scores: JsonObject) -> dict[str, str]:
    """Return a headline metric: the `mean_recall` of `scores`, named with its `chance`."""
    return {f"{name} ({scores['chance']:.1f}% by chance)": f"{scores['mean_recall']:.1f}%"}


def list_chance_warnings(table: pl.DataFrame) -> list[str]:
    """Return a warning if the provided data, or some of its views, score within the interval of chance."""
    directions = table.drop_nulls("to")
    views = directions["from"].unique(maintain_order=True).to_list()
    unaligned_views = []
    for view in views:
        own_directions = directions.filter((pl.col("from") == view) | (pl.col("to") == view))
        if own_directions["low"].sum() <= own_directions["chance"].sum():
            unaligned_views.append(view)
    if not unaligned_views:
        return []
    subject = "the data given with this report"
    if unaligned_views != views:
        subject = " and ".join(f"“{view}”" for view in unaligned_views) + f" in {subject}"
    return [
        f"recall for {subject} is no better than chance. Check that the rows are paired correctly, and "
        "come from the same encoders as in the fit."
    ]


def _build_recall_bars(directions: pl.DataFrame) -> Figure:
    recall = directions["mean_recall"]
    positions = list(range(directions.height))
    sources, targets = (
        shorten_names(directions[end].to_list(), MAX_TICK_LENGTH // 2) for end in ("from", "to")
    )
    names = [f"{source} → {target}" for source, target in zip(sources, targets, strict=True)]
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "mean recall",
        "x": recall,
        "y": positions,
        "marker": {"color": get_series_color(0), "cornerradius": 3, "opacity": 0.85},
        "error_x": {
            "array": directions["high"] - recall,
            "arrayminus": recall - directions["low"],
            "color": "var(--text)",
            "thickness": 1.5,
        },
        "customdata": directions["low", "high"].rows(),
        "hovertemplate": "%{x:.1f}%, from %{customdata[0]:.1f} to %{customdata[1]:.1f}<extra></extra>",
    }
    chance = {
        "name": "chance",
        "mode": "markers",
        "x": directions["chance"],
        "y": positions,
        "cliponaxis": False,
        "marker": {
            "color": get_series_color(1),
            "symbol": "diamond",
            "size": 11,
            "line": {"color": "var(--card)", "width": 1},
        },
        "hovertemplate": "chance %{x:.1f}%<extra></extra>",
    }
    layout = {
        "height": 170 if len(positions) <= 2 else max(310, 80 + 20 * len(positions)),
        "bargap": 0.35,
        "xaxis": {"range": [0, 101], "ticksuffix": "%", "dtick": 25},
        "yaxis": build_category_axis(names, 2 * MAX_TICK_LENGTH)
        | {"range": [len(positions) - 0.5, -0.5], "ticklabelstandoff": 10},
        "legend": {"y": 1},
    }
    return {"data": [bars, chance], "layout": layout}


def _build_recall_heatmap(directions: pl.DataFrame) -> Figure:
    views = pl.concat([directions["from"], directions["to"]]).unique(maintain_order=True).to_list()
    recalls = np.full((len(views), len(views)), np.nan)
    for source, target, recall in directions["from", "to", "mean_recall"].rows():
        recalls[views.index(source), views.index(target)] = recall
    figure = build_heatmap(recalls, views, views, "mean recall", cell_height=48)
    figure["data"][0] |= {
        "zmin": 0,
        "zmax": 100,
        "colorscale": [[0, "var(--page)"], [1, "var(--accent)"]],
        "showscale": False,
        "text": [["" if np.isnan(recall) else f"{recall:.0f}%" for recall in row] for row in recalls],
        "texttemplate": "%{text}",
        "textfont": {"color": "var(--text)"},
    }
    figure["layout"]["xaxis"]["tickangle"] = "auto"
    return figure
