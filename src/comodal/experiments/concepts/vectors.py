"""Figure 4: the similarity of hidden pairs, and a map of labels and words."""

from typing import cast

import numpy as np
import polars as pl

from comodal.compute.linalg import normalize_rows
from comodal.concepts.zero_shot import hidden_similarity
from comodal.errors import ComodalError
from comodal.experiments.concepts.study import ConceptStudy
from comodal.experiments.results import ExperimentResult
from comodal.metrics.matching import solve_assignment
from comodal.report.figures import Figure, build_heatmap
from comodal.report.graph.atlas import build_atlas_sections, select_atlas_names
from comodal.spaces.space import Space

_PAPER_PAIR_COUNT = 100
_MIN_PAIR_COUNT = 3


def plot_similarity_and_map(study: ConceptStudy) -> ExperimentResult:
    """Figure 4."""
    pair_count = min(_PAPER_PAIR_COUNT, study.correct_pair_count)
    if pair_count < _MIN_PAIR_COUNT:
        raise ComodalError(
            f"only {pair_count} labels are spelled as a frequent word, and figure-4 needs {_MIN_PAIR_COUNT}; "
            "lower --min-count, or choose other figures with --only"
        )
    keywords = study.build_embedding_keywords()
    keywords["min_shared"] = study.options.min_shared

    def compute_similarity_table() -> pl.DataFrame:
        labels, words, cosines = hidden_similarity(study.graph.counts, pairs=pair_count, **keywords)
        columns = {"label": np.repeat(labels, pair_count), "word": np.tile(words, pair_count)}
        return pl.DataFrame(columns | {"cosine": cosines.ravel()})

    table = study.cache.get_table("similarity", study.graph_key | keywords, compute_similarity_table)
    cosines = table["cosine"].to_numpy().reshape(pair_count, pair_count)
    _, assignment = solve_assignment(cosines)
    correct_count = np.count_nonzero(assignment == np.arange(pair_count))
    off_diagonal = cosines[~np.eye(pair_count, dtype=bool)]
    notes = [
        f"With {pair_count} pairs hidden at once, {correct_count} are matched again, where chance matches 1. "
        f"The mean cosine is {cosines.diagonal().mean():.2f} on the diagonal and {off_diagonal.mean():.2f} "
        "off it. The map is a t-SNE of the commonest labels and their best words, from a second training "
        "with nothing hidden.",
        f"The paper hides {_PAPER_PAIR_COUNT} pairs, a sixth of its labels, and shows a bright diagonal, and "
        "labels next to their names. It gives no number.",
        study.describe_data(),
    ]
    labels = table["label"].gather_every(pair_count).to_list()
    words = table["word"].head(pair_count).to_list()
    heatmap = build_heatmap(cosines, labels, words, "cosine", cell_height=10)
    figures = [heatmap | {"minWidth": 150 + 9 * pair_count}, *_plot_map(study)]
    return ExperimentResult("Hidden pairs, and a map", notes, {"similarity": table}, figures)


def _plot_map(study: ConceptStudy) -> list[Figure]:
    """Return the t-SNE figure of the most frequent labels and their words, or no figure for too few."""
    graph, keywords = study.graph, study.build_embedding_keywords()
    key = study.graph_key | keywords
    space = study.cache.get_model("vectors", key, lambda: graph.embed(**keywords), Space.load)
    label_words = (
        graph.words(score="cross", min_count=study.options.min_count, phrases=False)
        .sort(
            pl.col("label").replace_strict(study.text_counts_by_label), descending=True, maintain_order=True
        )
        .select(source="label", target="word", weight="probability")
    )

    def get_vectors(view: str, names: list[str]) -> np.ndarray:
        row_by_name = {name: row for row, name in enumerate(space.items[view].get_ids())}
        return normalize_rows(space.transform(view, None)[[row_by_name[name] for name in names]])

    labels, words = select_atlas_names(label_words)
    label_vectors, word_vectors = get_vectors("label", labels), get_vectors("word", words)
    sections = build_atlas_sections(label_words, label_vectors, word_vectors, study.options.seed)
    return [cast(Figure, section.blocks[0]) for section in sections[:1]]
