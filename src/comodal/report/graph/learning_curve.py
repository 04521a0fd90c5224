"""The learning curve in a graph's report (Figure 3)."""

import math
from collections.abc import Iterator
from functools import partial

import polars as pl

from comodal.concepts.graph import ConceptGraph
from comodal.data.scenes import Scenes, SceneShard
from comodal.errors import ComodalError
from comodal.report.figures import Figure, build_line_chart, build_line_trace
from comodal.report.page import Section, Titled

_POINTS_PER_PREFIX = 4
_MIN_PREFIX_SCENES = 40


def build_learning_curve_sections(
    graph: ConceptGraph, scenes: Scenes, reference_words: pl.DataFrame | None, min_count: int
) -> list[Section]:
    """Return the learning curve's section, or no section if there is nothing to score.

    A label's correct word is its first target in `reference_words`, or without them its own spelling.
    """
    scene_count = sum(batch.height for batch in scenes)
    if not scene_count:
        raise ComodalError("there are no scenes; give some, or leave them out")
    gold = None
    description = "how soon a label that is spelled as one word is given that word"
    if reference_words is not None:
        gold = reference_words.unique("source", keep="first").select(label="source", word="target")
        description = "how soon a label is given the name that it has in the whole graph"
        if gold.is_empty():
            return []
    segments = []
    for prefix_length, step in _generate_prefix_lengths(scene_count):
        prefix = Scenes((SceneShard(partial(_read_prefix, scenes, prefix_length)),))
        segments.append(graph.learning_curve(prefix, every=step, gold=gold, min_count=min_count))
    curve = pl.concat(segments).unique("scenes").sort("scenes")
    return [
        Section(
            "Learning curve",
            f"The {scene_count:,} scenes learned afresh, in order: {description}, "
            "and how the vocabulary grows.",
            [
                [
                    Titled("Naming", _build_accuracy_chart(curve)),
                    Titled("Vocabulary", _build_size_chart(curve)),
                ]
            ],
        )
    ]


def _generate_prefix_lengths(scene_count: int) -> Iterator[tuple[int, int]]:
    """Yield (prefix length, step) for geometrically shorter prefixes, since most is learned at the start."""
    while True:
        step = math.ceil(scene_count / _POINTS_PER_PREFIX)
        yield scene_count, step
        if step <= _MIN_PREFIX_SCENES:
            return
        scene_count = step


def _read_prefix(scenes: Scenes, remaining_count: int) -> Iterator[pl.DataFrame]:
    for batch in scenes:
        yield batch.head(remaining_count)
        remaining_count -= batch.height
        if remaining_count <= 0:
            return


def _build_accuracy_chart(curve: pl.DataFrame) -> Figure:
    top1 = build_line_trace("as its first word", curve["scenes"], curve["top1"], 2)
    top5 = build_line_trace("among its first five", curve["scenes"], curve["top5"], 7)
    return build_line_chart([top1, top5], "scenes", "% of labels", log_base=10)


def _build_size_chart(curve: pl.DataFrame) -> Figure:
    words = build_line_trace("words", curve["scenes"], curve["known_words"], 1)
    labels = build_line_trace("labels", curve["scenes"], curve["known_labels"], 0) | {"yaxis": "y2"}
    figure = build_line_chart([words, labels], "scenes", "words", log_base=10)
    figure["layout"]["yaxis2"] = {
        "title": {"text": "labels"},
        "overlaying": "y",
        "side": "right",
        "rangemode": "tozero",
        "showgrid": False,
        "tickmode": "auto",
    }
    return figure
