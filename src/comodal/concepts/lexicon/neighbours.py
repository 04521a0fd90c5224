"""The nearest words of a word and the nearest labels of a label, and the graph as node and edge tables."""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.arrays import split_range
from comodal.compute.sparse import divide_or_zero, get_entry_rows, mask_entries, replace_entries
from comodal.compute.top_k import select_top_k
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.lexicon.cooccurrence_scores import compute_edge_weights, find_frequent_words
from comodal.concepts.lexicon.lookup import find_label_indices, find_phrase_indices
from comodal.concepts.lexicon.queries import DEFAULT_SCORE, rank_words
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.progress import log

DEFAULT_NEIGHBOUR_SCORE = "correlation"
_NEIGHBOUR_SCORES = (DEFAULT_NEIGHBOUR_SCORE, "paper")
_NODES_PER_BLOCK = 50_000


def compute_neighbour_weights(counts: Counts, kind: str, rows: np.ndarray, score: str) -> csr_array:
    """Return the weights between the nodes `rows` and the nodes that co-occur with them.

    `kind` is "label" or "word", and the result has shape (len(rows), all nodes of that kind). The score
    "paper" is Equation 1. "correlation" is the correlation of two nodes' presence, shrunk if they seldom
    co-occur; its square is Equation 1 without the co-occurrences expected by chance.
    """
    if score not in _NEIGHBOUR_SCORES:
        raise UnknownNameError("score", score, _NEIGHBOUR_SCORES)
    if score == "paper":
        windows = counts.word_windows if kind == "word" else counts.label_windows
        return compute_edge_weights(
            _read_symmetric_rows(counts, f"{kind}_{kind}", rows), windows[rows], windows
        )
    if kind == "word":
        pairs, node_counts = _read_symmetric_rows(counts, "word_word", rows), counts.word_windows
        if counts.hides_rare_pairs:  # their correlation needs their exact count
            pairs = mask_entries(pairs, pairs.data > counts.settings.max_private_windows)
        pseudo_count = counts.settings.window  # one occurrence is in this many windows
        total = counts.token_count + counts.texts * (counts.settings.window - 1)
    else:
        # Over windows, a scene with long texts would weigh as much as dozens of scenes without text.
        pairs, node_counts = _read_symmetric_rows(counts, "scene_label_label", rows), counts.label_scenes
        pseudo_count, total = 1, counts.scenes
    rates = node_counts / max(total, 1)
    left, right = rates[rows][get_entry_rows(pairs)], rates[pairs.indices]
    covariances = pairs.data / max(total, 1) - left * right
    correlations = divide_or_zero(covariances, np.sqrt(left * (1 - left) * right * (1 - right)))
    return replace_entries(pairs, correlations * pairs.data / (pairs.data + pseudo_count))


def _read_symmetric_rows(counts: Counts, table_name: str, rows: np.ndarray) -> csr_array:
    """Return `rows` of a table that is stored as a triangle. Mirroring all of it would cost more."""
    upper_triangle = counts.tables[table_name]
    pairs = upper_triangle[rows] + upper_triangle[:, rows].T.tocsr()
    if table_name == "word_word" and counts.hides_rare_pairs:
        return counts.settings.coarsen_rare_pairs(pairs)
    return pairs


def find_related(
    counts: Counts, *, word: str | None, label: str | None, k: int, score: str, min_count: int
) -> pl.DataFrame:
    """Return the `k` nearest neighbours of either `word` or `label`: rank, name, weight."""
    check_minimum("k", k, 1)
    if score == "paper" and word is not None:
        counts = counts.require_whole("the paper's score, which weighs every word pair,")
    else:
        counts = counts.select_counts(min_count)
    frequent_words = find_frequent_words(counts, min_count)
    if (word is None) == (label is None):
        raise ComodalError("give either a word or a label: --word W or --label L")
    if word is None:
        edges = compute_neighbour_weights(counts, "label", find_label_indices(counts, label), score)
        names, columns = counts.labels, edges.indices
    else:
        indices = find_phrase_indices(counts, word, min_count)
        if len(indices) > 1:
            suggestions = " or ".join(repr(counts.words[index]) for index in indices[:3])
            raise ComodalError(f"{word!r} is a phrase, and related takes one word; try {suggestions}")
        edges = compute_neighbour_weights(counts, "word", np.array(indices), score)[:, frequent_words]
        names, columns = counts.words, frequent_words[edges.indices]
    if not len(columns):
        others = "another label" if word is None else f"a word that occurs {min_count} times (--min-count)"
        frequency = "never" if word is None or min_count < MIN_COUNT else "seldom or never"
        log.warning(f"{word or label!r} {frequency} occurs with {others}")
    order = np.lexsort((columns, -edges.data))[:k]  # select_top_k would drop negative correlations
    neighbours = pl.Series([names[column] for column in columns[order]], dtype=pl.String)
    return pl.DataFrame(
        {"rank": np.arange(1, len(order) + 1), "name": neighbours, "weight": edges.data[order]}
    )


def build_network_tables(counts: Counts, *, k: int, min_count: int) -> dict[str, pl.DataFrame]:
    """Return the tables "lexicon" (as from `find_words`), "nodes" and "edges", with Gephi's column names.

    A node is a label, a frequent word or a phrase of the lexicon. Its id has the prefix "label:" or "word:",
    so a label and a word with the same spelling are two nodes. An edge is a row of the lexicon, or joins a
    label or a word to one of its `k` nearest neighbours.
    """
    labels, words = np.arange(len(counts.labels)), find_frequent_words(counts, min_count)
    lexicon = rank_words(counts, labels, k=k, score=DEFAULT_SCORE, min_count=min_count, phrases=True)
    label_nodes = _build_nodes("label", counts.labels, counts.label_scenes)
    word_nodes = _build_nodes("word", [counts.words[word] for word in words], counts.word_occurrences[words])
    phrases = sorted(set(lexicon["word"]) - set(word_nodes["label"]))
    phrase_nodes = _build_nodes("word", phrases, None).with_columns(kind=pl.lit("phrase"))
    naming_edges = lexicon.select(
        source="label:" + pl.col("label"),
        target="word:" + pl.col("word"),
        weight="probability",
        kind=pl.lit("label-word"),
    )
    label_edges = _build_edges(counts, "label", labels, label_nodes["id"], k)
    word_edges = _build_edges(counts, "word", words, word_nodes["id"], k)
    return {
        "lexicon": lexicon,
        "nodes": pl.concat([label_nodes, word_nodes, phrase_nodes]),
        "edges": pl.concat([naming_edges, label_edges, word_edges]).with_columns(type=pl.lit("Undirected")),
    }


def _build_nodes(kind: str, names: list[str], node_counts: np.ndarray | None) -> pl.DataFrame:
    return pl.DataFrame({"label": pl.Series(names, dtype=pl.String)}).select(
        id=f"{kind}:" + pl.col("label"),
        label="label",
        kind=pl.lit(kind),
        count=pl.lit(None, pl.Int64) if node_counts is None else pl.Series(node_counts, dtype=pl.Int64),
    )


def _build_edges(counts: Counts, kind: str, nodes: np.ndarray, ids: pl.Series, k: int) -> pl.DataFrame:
    """Return the `k` strongest edges from each of `nodes` to the others, listing each edge once."""
    blocks = []
    for row_slice in split_range(max(len(nodes), 1), _NODES_PER_BLOCK):  # an empty block gives the schema
        weights = compute_neighbour_weights(counts, kind, nodes[row_slice], DEFAULT_NEIGHBOUR_SCORE)
        top = select_top_k(weights[:, nodes], k)
        sources, targets = np.sort([top.rows + row_slice.start, top.columns], axis=0)
        blocks.append(pl.DataFrame({"source": sources, "target": targets, "weight": top.values}))
    edges = pl.concat(blocks).unique(["source", "target"], keep="first").sort("source", "target")
    return edges.with_columns(
        source=ids.gather(edges["source"]), target=ids.gather(edges["target"]), kind=pl.lit(f"{kind}-{kind}")
    )
