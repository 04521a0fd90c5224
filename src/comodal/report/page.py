"""The page layout: sections of figures, tables and text, written as one HTML file that works offline."""

import html
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import polars as pl
from markupsafe import Markup

from comodal import __version__
from comodal.errors import ComodalError
from comodal.outputs import StrPath, to_output, write_atomically
from comodal.storage import JsonObject

if TYPE_CHECKING:
    import plotly.graph_objects as go

type Block = str | pl.DataFrame | JsonObject | go.Figure | Titled | Sequence[Block]

SERIES_COUNT = 12  # page.css defines --series-0 to --series-11
_SERIES_SYMBOLS = ("circle", "diamond-open", "square-open", "triangle-up-open", "x-open")
_MAX_TEXT_LENGTH = 200

# Every page has this after its style sheet.
_BRAND_MARKUP = b'<div class="brand"><span>comodal</span>'
_MAX_HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class Section:
    """A heading, a summary sentence, and blocks.

    A block is a paragraph, rendered markup, a polars frame, a plotly figure or its dict, a `Titled` or a
    `Collapsible`. A list of blocks is laid out as a row.
    """

    title: str
    summary: str = ""
    blocks: Sequence[Block] = ()


@dataclass(frozen=True)
class Titled:
    """A block under a subheading."""

    title: str
    block: Block


@dataclass(frozen=True)
class Collapsible(Titled):
    """A block that is hidden until its title is clicked."""


def write_page(
    path: StrPath,
    title: str,
    sections: Iterable[Section],
    *,
    subtitle: str = "",
    metrics: Mapping[str, object] | None = None,
    warnings: Sequence[str] = (),
) -> Path:
    """Write one self-contained HTML file, with `warnings` and headline `metrics` above the sections.

    All text is escaped, in figures too, where a newline breaks the line. The exceptions are plotly's
    `hovertemplate` and `texttemplate`, which must not contain a user's text.
    """
    from plotly.offline import get_plotlyjs

    check_page_path(path)
    page = render_template(
        "page",
        title=title,
        subtitle=subtitle,
        metrics=metrics or {},
        warnings=warnings,
        sections=list(sections),
        version=__version__,
        plotly=Markup(get_plotlyjs()),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f"<!doctype html>\n{page}\n", "utf-8", "backslashreplace")
    return Path(path)


def check_page_path(path: StrPath) -> None:
    """Raise ComodalError if writing a page to `path` would replace anything but an earlier report."""
    if Path(path).resolve().suffix.lower() not in (".html", ".htm"):
        raise ComodalError(f"{path} is not an HTML file; give the report a name that ends in .html")
    to_output(path).check_replaceable(_is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _BRAND_MARKUP in file.read(_MAX_HEADER_BYTES)


def render_template(template: str, **context: object) -> Markup:
    """Render assets/`template`.html with autoescaping. The result is a block."""
    return Markup(_get_environment().get_template(f"{template}.html").render(context))


def get_series_color(series_index: int) -> str:
    """Return the CSS variable for a series' color, which follows the light or dark theme."""
    return f"var(--series-{series_index % SERIES_COUNT})"


def get_series_symbol(series_index: int) -> str:
    """Return plotly's marker symbol for a series, which differs between series of the same color."""
    return _SERIES_SYMBOLS[series_index // SERIES_COUNT % len(_SERIES_SYMBOLS)]


def truncate_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def shorten_names(names: Sequence[str], max_length: int) -> list[str]:
    """Cut each of `names` to about `max_length` characters, so that distinct names stay distinct.

    A name with a long prefix in common with another loses its middle instead of its end.
    """
    prefix_lengths = dict.fromkeys(sorted(names), 0)
    for pair in pairwise(prefix_lengths):
        for name in pair:
            prefix_lengths[name] = max(prefix_lengths[name], len(commonprefix(pair)))  # noqa: RUF071
    head_length = max_length // 3
    tail_length = max_length - head_length - 1
    short_names = {}
    occurrences: Counter[str] = Counter()
    for name, prefix_length in prefix_lengths.items():
        short_name = truncate_text(name, max_length)
        if short_name != name and prefix_length > 2 * head_length:
            tail_start = min(prefix_length - tail_length // 3, len(name) - tail_length)
            short_name = f"{name[:head_length]}…{truncate_text(name[tail_start:], tail_length)}"
        occurrences[short_name] += 1
        count = occurrences[short_name]
        short_names[name] = short_name if count == 1 else f"{short_name} ({count})"
    return [short_names[name] for name in names]


def format_value(value: object) -> str:
    """Format a metric or a table cell for display."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
        case list() | tuple():
            return ", ".join(map(format_value, value))
        case Mapping():
            return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items())
    return truncate_text(str(value))


def to_script_json(value: object) -> Markup:
    """Serialize `value` as JSON that cannot close the enclosing script element."""
    return Markup(json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def _format_column(column: pl.Series) -> list[str]:
    """Format a column's cells. Floats get the same number of decimals, so that they align."""
    if not column.dtype.is_float():
        return [format_value(value) for value in column.to_list()]
    column = column.fill_nan(None)
    decimals = 1 if (column.abs() > 1).any() or (column == column.round()).all() else 3
    return ["" if value is None else f"{value:,.{decimals}f}" for value in column]


def _render_block(block: Block) -> Markup:
    macros = vars(_get_environment().get_template("blocks.html").module)
    match block:
        case Markup():
            return block
        case str():
            return macros["paragraph"](block)
        case Sequence():
            return macros["row"](block)
        case Collapsible():
            return macros["collapsible"](block.title, block.block)
        case Titled():
            return macros["titled"](block.title, block.block)
        case pl.DataFrame():
            is_numeric = [dtype.is_numeric() for dtype in block.dtypes]
            rows = zip(*map(_format_column, block), strict=True)
            return macros["table"](block.columns, is_numeric, rows)
    figure = dict(block if isinstance(block, Mapping) else block.to_plotly_json())
    figure["layout"] = {key: value for key, value in figure.get("layout", {}).items() if key != "template"}
    return macros["figure"](_escape_figure(figure))


def _escape_figure(value: Any) -> object:
    """Convert part of a figure to JSON types and escape its strings, since plotly interprets HTML tags."""
    match value:
        case np.ndarray() | np.generic():
            return _escape_figure(value.tolist())
        case Mapping():
            return {
                key: item if key.endswith("template") else _escape_figure(item) for key, item in value.items()
            }
        case list() | tuple() | pl.Series():
            return [_escape_figure(item) for item in value]
        case float():
            return float(f"{value:.5g}") if np.isfinite(value) else None
        case str():
            return html.escape(value, quote=False).replace("\n", "<br>")
    return value


def _read_asset(name: str) -> Markup:
    return Markup((files("comodal.report") / "assets" / name).read_text("utf-8"))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("comodal.report", "assets"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    for function in (_render_block, _read_asset, format_value, truncate_text, to_script_json):
        environment.filters[function.__name__.removeprefix("_")] = function
    return environment
