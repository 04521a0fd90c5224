"""A graph's report: its lexicon and map, and the sections that need scenes."""

import numpy as np
import polars as pl

from comodal.compute.top_k import select_top_k
from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.tokenizers import tokenize
from comodal.concepts.embedding.closed_form import ProfileBuilder
from comodal.concepts.graph import ConceptGraph
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.lexicon.evaluation import find_one_word_pairs
from comodal.concepts.lexicon.function_words import find_function_words
from comodal.concepts.lexicon.lookup import find_label_indices, find_name_index
from comodal.concepts.lexicon.neighbours import DEFAULT_NEIGHBOUR_SCORE, compute_neighbour_weights
from comodal.concepts.lexicon.queries import DEFAULT_SCORE, rank_words
from comodal.data.scenes import Scenes
from comodal.media.inputs import MediaLike
from comodal.report.graph.atlas import MAX_MAP_LABELS, build_atlas_sections, select_atlas_names
from comodal.report.graph.explorer import render_explorer
from comodal.report.graph.learning_curve import build_learning_curve_sections
from comodal.report.graph.scenes import build_curation_sections
from comodal.report.page import Section
from comodal.storage import JsonObject

_MAX_LABELS = 25_000
_WORDS_PER_LABEL = 5
_NEIGHBOUR_COUNTS = {"label": 6, "word": 4}
# Naming accuracy is measured on the labels that are vocabulary words. Fewer than this are unrepresentative.
_MIN_ONE_WORD_FRACTION = 0.2
_BLOCK_ROWS = 2_000


def build_graph_page(
    graph: ConceptGraph, scenes: Scenes | None, images: MediaLike | None, min_count: int, seed: int
) -> JsonObject:
    """Return the keyword arguments of `write_page`."""
    counts = graph.counts.select_counts(min_count)
    vocabulary = find_frequent_words(counts, min_count)
    labels_by_frequency = np.argsort(-counts.label_scenes, kind="stable")
    listed_labels = labels_by_frequency[:_MAX_LABELS]
    label_words = _rank_label_words(counts, listed_labels, min_count, phrases=True)
    metrics: dict[str, object] = {
        "scenes": counts.scenes,
        "texts": counts.texts,
        "labels": len(counts.labels),
        f"words seen {min_count}+ times": len(vocabulary),
    }
    has_accuracy = len(find_one_word_pairs(counts, min_count)) > _MIN_ONE_WORD_FRACTION * len(counts.labels)
    if has_accuracy:
        accuracy = graph.evaluate(min_count=min_count).row(0, named=True)
        metrics[f"of {accuracy['labels']:,} one-word labels named right"] = f"{accuracy['top1']:.0f}%"
    sections = (
        [_build_lexicon_section(counts, listed_labels, vocabulary, label_words)] if counts.labels else []
    )
    sections += _build_map_sections(counts, labels_by_frequency, vocabulary, min_count, seed)
    if scenes is not None:
        reference_words = None if has_accuracy else label_words
        sections += build_learning_curve_sections(graph, scenes, reference_words, min_count)
        sections += build_curation_sections(scenes, images, counts.settings.tokenizer)
    return {
        "title": "Concept graph",
        "subtitle": "Which words name each label, learned only from how labels and words occur together.",
        "metrics": metrics,
        "warnings": _list_warnings(counts, label_words, min_count),
        "sections": sections,
    }


def _list_warnings(counts: Counts, label_words: pl.DataFrame, min_count: int) -> list[str]:
    if not counts.labels:
        return ["This graph has no labels, so there is nothing to name. Learn from scenes that have labels."]
    if not counts.text_label_word.nnz:
        return ["No scene has both labels and text, so no label has words. Learn from scenes that have both."]
    if label_words.is_empty():
        return [f"No word that names a label is seen {min_count} times. Learn from more scenes."]
    return []


def _rank_label_words(
    counts: Counts, label_indices: np.ndarray, min_count: int, *, phrases: bool
) -> pl.DataFrame:
    """Return each label's best words as source, target and weight, in the order of `label_indices`."""
    ranking = rank_words(
        counts,
        np.sort(label_indices),
        k=_WORDS_PER_LABEL,
        score=DEFAULT_SCORE,
        min_count=min_count,
        phrases=phrases,
    )
    labels = pl.DataFrame({"label": pl.Series(counts.labels, dtype=pl.String).gather(label_indices)})
    ordered = labels.join(ranking, "label", maintain_order="left_right")
    return ordered.select(source="label", target="word", weight="probability")


def _build_lexicon_section(
    counts: Counts, label_indices: np.ndarray, vocabulary: np.ndarray, label_words: pl.DataFrame
) -> Section:
    labels = pl.Series(counts.labels).gather(label_indices)
    label_edges = _find_neighbours(counts, "label", label_indices, labels, np.arange(len(counts.labels)))
    best_rows = label_words.unique("source", keep="first", maintain_order=True)
    head_words = _find_head_words(counts, best_rows["target"].unique(maintain_order=True), vocabulary)
    content_words = vocabulary[~find_function_words(counts).mask[vocabulary]]
    word_edges = _find_neighbours(
        counts, "word", head_words["word_index"].to_numpy(), head_words["name"], content_words
    )
    is_part_of_source = pl.col("target").is_in(tokenize(word_edges["source"]))
    explorer = render_explorer(
        labels.to_list(),
        len(counts.labels),
        counts.label_scenes[label_indices].tolist(),
        label_words,
        label_edges,
        word_edges.filter(~is_part_of_source),
    )
    return Section(
        "Lexicon",
        "Each label's likeliest names, the commonest label first. Click a label to see its words and its "
        "neighbours in both graphs.",
        [explorer],
    )


def _find_head_words(counts: Counts, names: pl.Series, vocabulary: np.ndarray) -> pl.DataFrame:
    """Return each name with the `word_index` of its rarest word, which represents it in the word graph."""
    words = pl.DataFrame(
        {
            "word": pl.Series(counts.words, dtype=pl.String).gather(vocabulary),
            "word_index": vocabulary,
            "count": counts.word_occurrences[vocabulary],
        }
    )
    tokens = pl.DataFrame({"name": names, "word": tokenize(names)}).explode("word")
    rarest_first = tokens.join(words, "word", maintain_order="left").sort("count", maintain_order=True)
    return rarest_first.unique("name", keep="first", maintain_order=True)


def _find_neighbours(
    counts: Counts, kind: str, source_indices: np.ndarray, sources: pl.Series, candidates: np.ndarray
) -> pl.DataFrame:
    """Return the nearest `candidates` of some labels or words, as source, target and weight.

    `source_indices` and `candidates` index the labels or the words, by `kind`. `sources` names the former.
    """
    targets = pl.Series(counts.labels if kind == "label" else counts.words, dtype=pl.String).gather(
        candidates
    )
    blocks = []
    for start in range(0, len(source_indices) + 1, _BLOCK_ROWS):  # one block even if empty, for the schema
        block_indices = source_indices[start : start + _BLOCK_ROWS]
        weights = compute_neighbour_weights(counts, kind, block_indices, DEFAULT_NEIGHBOUR_SCORE)
        top = select_top_k(weights[:, candidates], _NEIGHBOUR_COUNTS[kind])
        endpoints = {"source": sources.gather(top.rows + start), "target": targets.gather(top.columns)}
        blocks.append(pl.DataFrame(endpoints | {"weight": top.values}))
    return pl.concat(blocks)


def _build_map_sections(
    counts: Counts, labels_by_frequency: np.ndarray, vocabulary: np.ndarray, min_count: int, seed: int
) -> list[Section]:
    labels_with_text = labels_by_frequency[counts.label_texts[labels_by_frequency] > 0]
    # Phrases have no vectors.
    label_words = _rank_label_words(counts, labels_with_text[:MAX_MAP_LABELS], min_count, phrases=False)
    if label_words.is_empty():
        return []
    labels, words = select_atlas_names(label_words)
    word_indices = np.array([find_name_index(counts.words, word) for word in words])
    builder = ProfileBuilder(counts, vocabulary)
    label_vectors = builder.build_label_profiles(find_label_indices(counts, labels))
    word_vectors = builder.build_word_profiles(word_indices)
    return build_atlas_sections(label_words, label_vectors, word_vectors, seed)
