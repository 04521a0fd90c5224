"""Parsing a report without a browser, and generating small data sets to report on."""

import html
import json
import re
from types import SimpleNamespace

import numpy as np

MARKUP_STRINGS = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(2)>",
    "<b>bold</b> &amp; <br>",
    '<a href="x">a link</a>',
    "<!--<script>",
    "{{ 7 * 7 }} %{x} $x$",
    "__proto__",
    "2020-01-01",
]


def parse_report(path):
    """Return a page's HTML (without plotly's script), headings, figures and lexicon."""
    page = path.read_text("utf-8")
    text = page[: page.index("</main>")]
    figures = re.findall(r'<script type="application/json">(.*?)</script>', text)
    lexicon = re.search(r'<script id="lexicon" type="application/json">(.*?)</script>', text)
    return SimpleNamespace(
        text=text,
        headings=[html.unescape(heading) for heading in re.findall("<h2>(.*?)</h2>", text)],
        metrics=dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", text)),
        warnings=re.findall('"warning">(.*?)</p>', text),
        figures=[json.loads(figure) for figure in figures],
        lexicon=lexicon and json.loads(lexicon[1]),
    )


def parse_cards(report):
    """Return the id, text and thumbnail of each card in the example queries. The last two may be empty."""
    pattern = r'class="item \w+" title="(.*?)">\s*(?:<img src=".*?,(.*?)"|<p dir="auto">([^<]*))'
    return [
        SimpleNamespace(id=item_id, thumbnail=thumbnail, text=html.unescape(text))
        for item_id, thumbnail, text in re.findall(pattern, report.text)
    ]


def find_traces(report, name):
    return [trace for figure in report.figures for trace in figure["data"] if trace.get("name") == name]


def generate_scenes(labels, words, count=400):
    """Return scenes of two labels each, whose text has those labels' words."""
    label_pairs = np.random.default_rng(0).random((count, len(labels))).argsort()[:, :2]
    return [
        {
            "id": f"scene-{index}",
            "labels": [labels[a], labels[b]],
            "texts": [f"a {words[a]} and a {words[b]}"],
        }
        for index, (a, b) in enumerate(label_pairs)
    ]


def generate_related_views(names, items=160, noise=0.5):
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((items, 6))
    return {
        name: latent @ rng.standard_normal((6, 8 + index)) + noise * rng.standard_normal((items, 8 + index))
        for index, name in enumerate(names)
    }
