"""A graph's labels and words as vectors in one space, and one-to-one matching with them."""

import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import Matrix, split_range
from comodal.compute.linalg import normalize_rows
from comodal.compute.threads import limit_blas_threads
from comodal.concepts.counting.counts import Counts
from comodal.concepts.embedding.closed_form import (
    ProfileBuilder,
    choose_default_dim,
    compute_cosines,
    compute_matching_scores,
    factorize_profiles,
    has_exact_cosines,
)
from comodal.concepts.embedding.gradient import TARGET_PERPLEXITY, train_vectors
from comodal.concepts.embedding.options import TRAINING_FIELDS, EmbeddingOptions
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.lexicon.lookup import Names, find_label_indices, find_phrase_indices, to_name_list
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.metrics.matching import check_matching_size, solve_assignment
from comodal.progress import log, track_progress
from comodal.spaces.projection import Projection, ProjectionPart, Scaler
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from comodal.spaces.space import Space

_WORD_BLOCK_SIZE = 65_536


class ConceptRepresentations(NamedTuple):
    """Unit rows for some labels and words, and a function that returns the (labels, words) match scores."""

    label_rows: Matrix
    word_rows: Matrix
    compute_scores: Callable[[], np.ndarray]
    perplexity: float | None = None


def select_embedded_counts(counts: Counts, options: EmbeddingOptions) -> Counts:
    """Return the counts to embed. Raise ComodalError if they have no label-word count or no frequent word."""
    min_count = options.min_count
    if options.method == "paper":
        counts = counts.require_whole("the paper's method, which weighs every word pair,")
    else:
        counts = counts.select_counts(min_count)
    if not counts.text_label_word.nnz:
        raise ComodalError("no scene in this graph has both labels and text; learn from some that do")
    if not len(find_frequent_words(counts, min_count)):
        raise ComodalError(f"no word occurs {min_count} times; lower --min-count, or learn more scenes")
    return counts


def compute_representations(
    counts: Counts, labels: np.ndarray, words: np.ndarray, options: EmbeddingOptions
) -> ConceptRepresentations:
    """Return sparse profiles or trained vectors for the indices `labels` and `words`, for matching."""
    vocabulary = find_frequent_words(counts, options.min_count)
    if options.method == "paper":
        trained = train_vectors(counts, vocabulary, options)
        label_rows = normalize_rows(trained.label_vectors[labels])
        word_rows = normalize_rows(trained.word_vectors[np.searchsorted(vocabulary, words)])
        compute_scores = partial(compute_cosines, label_rows, word_rows)
        return ConceptRepresentations(label_rows, word_rows, compute_scores, trained.perplexity)
    if options.dim is not None:
        raise ComodalError("in matching, dim is for the paper's training; add --method paper, or drop it")
    builder = ProfileBuilder(counts, vocabulary)
    label_rows, word_rows = builder.build_label_profiles(labels), builder.build_word_profiles(words)
    compute_scores = partial(compute_matching_scores, counts, labels, words, label_rows, word_rows)
    return ConceptRepresentations(label_rows, word_rows, compute_scores)


@limit_blas_threads()
def embed(counts: Counts, **embedding_options: object) -> Space:
    """Return a space with the views `label` and `word`, and a vector for each label and frequent word.

    `embedding_options` are the fields of `EmbeddingOptions`.
    """
    from comodal.spaces.space import Space

    options = EmbeddingOptions.from_keywords(**embedding_options)
    counts = select_embedded_counts(counts, options)
    vocabulary = find_frequent_words(counts, options.min_count)
    embed_vocabulary = _embed_by_training if options.method == "paper" else _embed_in_closed_form
    label_vectors, word_vectors, metadata = embed_vocabulary(counts, vocabulary, options)
    dim = label_vectors.shape[1]

    settings: dict[str, object] = {"min_count": int(options.min_count), "seed": int(options.seed)}
    if options.method == "paper":
        steps, tolerance = options.get_stopping_rule()
        settings |= {"dim": dim} | {name: getattr(options, name) for name in TRAINING_FIELDS}
        settings |= {"steps": steps, "tolerance": tolerance}
    sources = [asdict(source) | {"marks": ""} for source in counts.sources]
    record = {"method": options.method, "settings": settings, "chosen": metadata, "sources": sources}
    items = {
        "label": View(label_vectors, pl.Series(counts.labels), "the labels"),
        "word": View(word_vectors, pl.Series(counts.words).gather(vocabulary), "the words"),
    }
    identity = Projection(Scaler.identity(dim), (ProjectionPart(),))
    return Space(dict.fromkeys(items, identity), record, items=items)


def _embed_in_closed_form(
    counts: Counts, vocabulary: np.ndarray, options: EmbeddingOptions
) -> tuple[np.ndarray, np.ndarray, JsonObject]:
    """Return the label vectors, the word vectors, and the metadata to record."""
    label_count = len(counts.labels)
    dim = options.dim or choose_default_dim(label_count, len(vocabulary))
    builder = ProfileBuilder(counts, vocabulary)
    label_profiles = builder.build_label_profiles(np.arange(label_count))
    word_slices = list(split_range(len(vocabulary), _WORD_BLOCK_SIZE))
    word_profile_blocks = (
        builder.build_word_profiles(vocabulary[word_slice])
        for word_slice in track_progress("embedding", word_slices, unit="blocks")
    )
    label_vectors, word_vectors = factorize_profiles(label_profiles, word_profile_blocks, dim, options.seed)
    cosines = "exact" if has_exact_cosines(label_count, dim) else "projected"
    return label_vectors, word_vectors, {"cosines": cosines}


def _embed_by_training(
    counts: Counts, vocabulary: np.ndarray, options: EmbeddingOptions
) -> tuple[np.ndarray, np.ndarray, JsonObject]:
    """Return the label vectors, the word vectors, and the metadata to record."""
    label_vectors, word_vectors, perplexity, step_count = train_vectors(counts, vocabulary, options)
    if perplexity >= TARGET_PERPLEXITY:
        log.warning(
            f"the perplexity is {perplexity:.3g}, so some labels or words are indistinguishable; "
            "allow more steps, or lower the propagation or layers"
        )
    return label_vectors, word_vectors, {"perplexity": perplexity, "steps": step_count}


def match(
    counts: Counts,
    labels: Names | os.PathLike[str],
    words: Names | os.PathLike[str],
    **embedding_options: object,
) -> pl.DataFrame:
    """Match labels with words one to one, for the greatest sum of cosines: label, word, score.

    `labels` and `words` are each a name, several names, or the `Path` of a file with one name a line. Every
    name in the shorter list is matched, and rows are in the order of `labels`. `embedding_options` are the
    fields of `EmbeddingOptions`.
    """
    options = EmbeddingOptions.from_keywords(**embedding_options)
    counts = select_embedded_counts(counts, options)
    requested_labels = find_label_indices(counts, _read_name_list(labels))
    requested_words = [_find_word_index(counts, word, options.min_count) for word in _read_name_list(words)]
    # Sorted, so that ties break by name and not by the order of the lists.
    label_indices, word_indices = np.sort(requested_labels), np.unique(requested_words)
    list_lengths = {"labels": len(label_indices), "words": len(word_indices)}
    for kind, length in list_lengths.items():
        if not length:
            raise ComodalError(f"the list of {kind} is empty; give at least one")
    check_matching_size(len(label_indices), len(word_indices))

    scores = compute_representations(counts, label_indices, word_indices, options).compute_scores()
    rows, columns = solve_assignment(scores)
    requested_order = np.argsort(np.argsort(requested_labels)[rows])
    rows, columns = rows[requested_order], columns[requested_order]
    if zero_count := np.count_nonzero(scores[rows, columns] == 0):
        log.warning(f"matches with a score of 0 are arbitrary, as nothing links the two: {zero_count:,} here")
    for kind, length in list_lengths.items():
        if unmatched_count := length - len(rows):
            log.info(f"{kind} left without a partner: {unmatched_count:,}")
    return pl.DataFrame(
        {
            "label": [counts.labels[index] for index in label_indices[rows]],
            "word": [counts.words[index] for index in word_indices[columns]],
            "score": scores[rows, columns].astype(np.float64),
        }
    )


def _read_name_list(names: Names | os.PathLike[str]) -> list[str]:
    from comodal.io.files import read_names

    return to_name_list(read_names(names) if isinstance(names, os.PathLike) else names)


def _find_word_index(counts: Counts, word: str, min_count: int) -> int:
    """Return the index of one frequent word, as a user typed it."""
    indices = find_phrase_indices(counts, word, min_count)
    if len(indices) > 1:
        raise ComodalError(f"{word!r} is {len(indices)} words, and only single words have vectors; give one")
    return indices[0]
