"""Line charts and heatmaps that several sections use, as plotly's JSON."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from comodal.report.page import get_series_color, get_series_symbol, shorten_names
from comodal.storage import JsonObject

type Figure = JsonObject
type Trace = JsonObject

MAX_TICK_LENGTH = 22
_MAX_HOVER_LENGTH = 40
_MAX_LOG_TICKS = 12


def build_line_trace(name: str, x: ArrayLike, y: ArrayLike, series_index: int, **line_style: object) -> Trace:
    """Build one trace of a line chart. `line_style` holds plotly's line attributes, such as dash="dot"."""
    return {
        "name": name,
        "x": x,
        "y": y,
        "mode": "lines+markers",
        "line": {"color": get_series_color(series_index), "width": 2, **line_style},
        "marker": {"size": 5, "symbol": get_series_symbol(series_index)},
    }


def build_line_chart(
    traces: Sequence[Trace], x_title: str, y_title: str, *, log_base: int | None = None
) -> Figure:
    """Build a chart of `traces`. With `log_base`, the x axis is logarithmic, with ticks at its powers."""
    x_axis: JsonObject = {"title": {"text": x_title}, "rangemode": "tozero", "hoverformat": ",d"}
    if log_base is not None:
        max_x = max(value for trace in traces for value in trace["x"])
        exponent_count = 2 + int(math.log(max_x, log_base))
        exponents = range(0, exponent_count, 1 + exponent_count // _MAX_LOG_TICKS)
        ticks = [log_base**exponent for exponent in exponents]
        x_axis |= {"type": "log", "tickvals": ticks, "tickformat": ",d"}
    layout = {
        "height": 320,
        "xaxis": x_axis,
        "yaxis": {"title": {"text": y_title}, "rangemode": "tozero", "hoverformat": ",.4~r"},
        "hovermode": "x unified",
        "showlegend": True,
    }
    return {"data": shorten_trace_names(traces, 2 * MAX_TICK_LENGTH), "layout": layout}


def shorten_trace_names(traces: Sequence[Trace], max_length: int = MAX_TICK_LENGTH) -> list[Trace]:
    """Return `traces` with names that fit a legend."""
    names = shorten_names([trace["name"] for trace in traces], max_length)
    return [trace | {"name": name} for trace, name in zip(traces, names, strict=True)]


def build_category_axis(names: Sequence[str], max_length: int = MAX_TICK_LENGTH) -> JsonObject:
    """Build a numeric axis with `names` at 0, 1, 2, ...

    Plotly's own category axis merges equal names, and parses some names as dates.
    """
    ticks = shorten_names([" ".join(name.split()) for name in names], max_length)
    return {"tickvals": list(range(len(names))), "ticktext": ticks, "showgrid": False}


def build_heatmap(
    values: np.ndarray, rows: Sequence[str], columns: Sequence[str], quantity: str, *, cell_height: int
) -> Figure:
    """Build a heatmap of `values` [rows, columns]. NaN is blank, and `cell_height` is in pixels."""
    column_names = shorten_names(columns, _MAX_HOVER_LENGTH)
    hover_texts = [
        [f"{row} → {column}" for column in column_names] for row in shorten_names(rows, _MAX_HOVER_LENGTH)
    ]
    trace = {
        "type": "heatmap",
        "z": values,
        "hovertext": hover_texts,
        "hovertemplate": f"%{{hovertext}}<br>{quantity} %{{z:.2f}}<extra></extra>",
        "hoverongaps": False,
        "colorscale": [
            [0, "var(--page)"],
            [0.2, "var(--line)"],
            [0.55, "var(--accent)"],
            [1, "var(--label)"],
        ],
        "colorbar": {"thickness": 10, "len": 0.6, "outlinewidth": 0},
        "xgap": 1,
        "ygap": 1,
    }
    tick_style = {"tickfont": {"size": 11}, "ticks": ""}
    layout = {
        "height": 110 + max(cell_height * len(rows), 200),
        "margin": {"t": 8},
        "xaxis": build_category_axis(columns) | tick_style | {"tickangle": -60},
        "yaxis": build_category_axis(rows) | tick_style | {"autorange": "reversed"},
    }
    return {"data": [trace], "layout": layout}
