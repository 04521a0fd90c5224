"""The searchable lexicon, with each label's neighbours in both graphs (the concept paper's Figure 1)."""

from collections.abc import Sequence

import polars as pl
from markupsafe import Markup

from comodal.report.page import render_template, shorten_names, to_script_json, truncate_text

type Adjacency = dict[str, list[tuple[str, float]]]

# With plotly's script and the figures, this keeps a page under 10 MB.
_MAX_DATA_BYTES = 4_200_000
_BYTES_PER_EDGE = 14
_MAX_NAME_LENGTH = 120
_LARGE_LABEL_COUNT = 10_000
_MAX_DEGREE_IF_LARGE = 3


def render_explorer(
    labels: Sequence[str],
    total_label_count: int,
    scene_counts: Sequence[int] | None,
    label_words: pl.DataFrame,
    label_edges: pl.DataFrame,
    word_edges: pl.DataFrame,
) -> Markup:
    """Render the lexicon block. Trailing labels that exceed the size limit are omitted, with a notice.

    The three tables have the columns source, target and weight, with the strongest edges first.

    Args:
        labels: the labels in display order.
        total_label_count: the number of labels in the model.
        scene_counts: the number of scenes that have each label, if known.
        label_words: edges from labels to their words.
        label_edges: edges between labels.
        word_edges: edges between words.
    """
    max_degree = _MAX_DEGREE_IF_LARGE if len(labels) > _LARGE_LABEL_COUNT else None
    words_by_label = _build_adjacency(label_words, max_degree)
    label_graph = _build_adjacency(label_edges, max_degree)
    word_graph = _build_adjacency(word_edges, max_degree)
    label_indices: dict[str, int] = {}
    word_indices: dict[str, int] = {}
    byte_count = 0
    for label in labels:
        words = [word for word, _ in words_by_label.get(label, ())]
        if words:
            words += [neighbour for neighbour, _ in word_graph.get(words[0], ())]
        new_words = [word for word in dict.fromkeys(words) if word not in word_indices]
        byte_count += sum(map(_count_json_bytes, [label, *new_words]))
        byte_count += _BYTES_PER_EDGE * (1 + len(words) + len(label_graph.get(label, ())))
        if byte_count > _MAX_DATA_BYTES:
            break
        label_indices[label] = len(label_indices)
        for word in new_words:
            word_indices[word] = len(word_indices)
    best_words = {words_by_label[label][0][0] for label in label_indices if label in words_by_label}
    lexicon = {
        "labels": shorten_names(list(label_indices), _MAX_NAME_LENGTH),
        "sceneCounts": None if scene_counts is None else list(scene_counts[: len(label_indices)]),
        "words": shorten_names(list(word_indices), _MAX_NAME_LENGTH),
        "labelWords": [_encode_edges(words_by_label, label, word_indices) for label in label_indices],
        "labelEdges": [_encode_edges(label_graph, label, label_indices) for label in label_indices],
        "wordEdges": {
            index: _encode_edges(word_graph, word, word_indices)
            for word, index in word_indices.items()
            if word in best_words
        },
    }
    return render_template("explorer", lexicon=lexicon, total_label_count=total_label_count)


def _count_json_bytes(name: str) -> int:
    return len(to_script_json(truncate_text(name, _MAX_NAME_LENGTH)).encode()) + 1


def _build_adjacency(edges: pl.DataFrame, max_degree: int | None) -> Adjacency:
    adjacency: Adjacency = {}
    for source, target, weight in edges.select("source", "target", "weight").iter_rows():
        adjacency.setdefault(source, []).append((target, weight))
    return {source: targets[:max_degree] for source, targets in adjacency.items()}


def _encode_edges(adjacency: Adjacency, source: str, indices: dict[str, int]) -> list[tuple[int, int]]:
    """Return the edges from `source` to a key of `indices`, as (target index, weight in thousandths)."""
    edges = adjacency.get(source, ())
    return [(indices[target], round(1000 * weight)) for target, weight in edges if target in indices]
