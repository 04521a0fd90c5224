"""Plotly figures as dicts, from a long table with one trace for each value of its `series` column.

The series that `baseline` names is drawn in grey.
"""

from collections.abc import Iterator

import polars as pl

from comodal.report.figures import Figure, build_line_chart, build_line_trace


def plot_lines(table: pl.DataFrame, x: str, y: str, *, series: str, base: int | None = None) -> Figure:
    traces = _build_traces(table, series, x=x, y=y)
    line_traces = [build_line_trace(**trace, series_index=index) for index, trace in enumerate(traces)]
    return build_line_chart(line_traces, x, y, log_base=base)


def plot_bars(
    table: pl.DataFrame, category: str, value: str, *, series: str, baseline: str | None = None
) -> Figure:
    """Plot grouped horizontal bars, which leave room for long category names."""
    traces = _build_traces(table, series, baseline, x=value, y=category)
    return {
        "data": [{"type": "bar", "orientation": "h"} | trace for trace in traces],
        "layout": {
            "height": 140 + 12 * table.height,
            "xaxis": {"title": {"text": value}},
            "yaxis": {"type": "category", "autorange": "reversed"},
        },
    }


def plot_radar(table: pl.DataFrame, spoke: str, value: str, *, series: str, baseline: str) -> Figure:
    closed = pl.concat([table, table.unique(series, keep="first", maintain_order=True)])
    traces = _build_traces(closed, series, baseline, r=value, theta=spoke)
    return {
        "data": [{"type": "scatterpolar", "mode": "lines"} | trace for trace in traces],
        "layout": {"height": 480, "margin": {"l": 80, "r": 80, "t": 80, "b": 50}, "legend": {"y": 1.12}},
    }


def _build_traces(
    table: pl.DataFrame, series: str, baseline: str | None = None, **columns: str
) -> Iterator[Figure]:
    for (name,), rows in table.group_by(series, maintain_order=True):
        grey = {"marker": {"color": "var(--faint)"}} if name == baseline else {}
        yield {"name": name, **rows.select(**columns).to_dict(as_series=False), **grey}
