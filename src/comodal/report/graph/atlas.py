"""The t-SNE map and the similarity matrix of labels and words (the concept paper's Figure 4).

`label_words` is a table of source (a label), target (a word) and weight, with each label's best word first.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from comodal.compute.arrays import Matrix
from comodal.concepts.embedding.closed_form import compute_cosines
from comodal.report.figures import Figure, Trace, build_heatmap
from comodal.report.page import Section, shorten_names

MAX_MAP_LABELS = 100
_MAX_MAP_WORDS = 300
_WORDS_PER_LABEL = 4
_MAX_MATRIX_LABELS = 40
_MIN_LABELS = 3
_MAX_NAME_LENGTH = 24


def select_atlas_names(label_words: pl.DataFrame) -> tuple[list[str], list[str]]:
    """Return the labels and the words to plot: the first labels in `label_words`, and their best words."""
    labels = label_words["source"].unique(maintain_order=True).head(MAX_MAP_LABELS)
    selected = label_words.filter(pl.col("source").is_in(labels.implode()))
    ranked = selected.with_columns(rank=pl.int_range(pl.len()).over("source"))
    words = ranked.filter(pl.col("rank") < _WORDS_PER_LABEL).sort("rank", maintain_order=True)["target"]
    return labels.to_list(), words.unique(maintain_order=True).head(_MAX_MAP_WORDS).to_list()


def build_atlas_sections(
    label_words: pl.DataFrame, label_vectors: Matrix, word_vectors: Matrix, seed: int
) -> list[Section]:
    """Build both sections. The vectors are unit rows for the names that `select_atlas_names` returns."""
    labels, words = select_atlas_names(label_words)
    if len(labels) < _MIN_LABELS:
        return []
    label_cosines = compute_cosines(label_vectors, label_vectors)
    cross_cosines = compute_cosines(label_vectors, word_vectors)
    word_cosines = compute_cosines(word_vectors, word_vectors)
    all_cosines = np.block([[label_cosines, cross_cosines], [cross_cosines.T, word_cosines]])

    best_words = dict(label_words.unique("source", keep="first").select("source", "target").iter_rows())
    row_order = _order_by_cluster(label_cosines[:_MAX_MATRIX_LABELS, :_MAX_MATRIX_LABELS])
    rows = [labels[index] for index in row_order]
    columns = [best_words[label] for label in rows]
    matrix = cross_cosines[row_order][:, [words.index(word) for word in columns]]
    matrix_figure = build_heatmap(matrix, rows, columns, "cosine", cell_height=15)
    return [
        Section(
            "Map",
            f"{len(labels):,} labels and {len(words):,} of their words, placed by t-SNE so that what is "
            "alike lies close. Zoom in to see more names.",
            [_build_map(labels, words, _compute_tsne(all_cosines, seed))],
        ),
        Section(
            "Similarity",
            f"The cosine between each of {len(rows)} labels (down) and their best words (across): the "
            "diagonal is each label with its own word, and a block is a group of things that go together.",
            [matrix_figure | {"minWidth": 150 + 14 * len(rows)}],
        ),
    ]


def _order_by_cluster(cosines: np.ndarray) -> np.ndarray:
    """Return the leaf order of an average-linkage clustering of `cosines` [points, points]."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    distances = np.maximum(1 - cosines[np.triu_indices(len(cosines), 1)], 0)
    return leaves_list(linkage(distances, "average", optimal_ordering=True))


def _compute_tsne(cosines: np.ndarray, seed: int) -> np.ndarray:
    """Embed `cosines` [points, points] as coordinates [points, 2], scaled to the unit square."""
    from sklearn.manifold import TSNE

    from comodal.metrics.geometry import compute_principal_coordinates

    principal = compute_principal_coordinates(cosines)[:, :2]
    jitter = np.random.default_rng(seed).normal(0, 1e-5, principal.shape)
    initial = 1e-4 * principal / (principal.std() or 1) + jitter
    tsne = TSNE(perplexity=min(12, len(initial) / 4), metric="precomputed", init=initial, max_iter=500)
    coordinates = tsne.fit_transform(np.sqrt(np.maximum(1 - cosines, 0)))
    return (coordinates - coordinates.min(axis=0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-9)


def _build_map(labels: Sequence[str], words: Sequence[str], coordinates: np.ndarray) -> Figure:
    axis = {"visible": False, "range": [-0.06, 1.06], "fixedrange": False}
    layout = {
        "height": min(340 + len(coordinates), 700),
        "xaxis": axis,
        "yaxis": axis,
        "margin": {"l": 0, "r": 0, "t": 30, "b": 0},
        "legend": {"y": 1, "traceorder": "reversed"},
    }
    traces = [
        _build_map_trace("word", words, coordinates[len(labels) :]),
        _build_map_trace("label", labels, coordinates[: len(labels)]),
    ]
    return {"data": traces, "layout": layout, "isMap": True}


def _build_map_trace(kind: str, names: Sequence[str], coordinates: np.ndarray) -> Trace:
    is_label = kind == "label"
    return {
        "name": f"{kind}s",
        "x": coordinates[:, 0],
        "y": coordinates[:, 1],
        "mode": "markers+text",
        "text": " ",  # page.js fills in the names that do not overlap
        "hovertext": shorten_names(names, _MAX_NAME_LENGTH),
        "hovertemplate": f"%{{hovertext}}<extra>{kind}</extra>",
        "textposition": "top center" if is_label else "bottom center",
        "textfont": {"color": f"var(--{kind})", "weight": 700 if is_label else 400, "size": 11},
        "marker": {"color": f"var(--{kind})", "size": 9 if is_label else 5, "opacity": 0.5},
    }
