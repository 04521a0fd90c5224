"""Section 5.3: remove the counts of some correct label-word pairs, and match the pairs again."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.sparse import get_entries, get_entry_rows, replace_entries
from comodal.compute.threads import limit_blas_threads
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.counting.tokenizers import normalize_word
from comodal.concepts.embedding.closed_form import compute_cosines
from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.concepts.embedding.spearman import find_best_mapping
from comodal.concepts.embedding.vectors import (
    ConceptRepresentations,
    compute_representations,
    select_embedded_counts,
)
from comodal.concepts.lexicon.evaluation import GoldLike, find_one_word_pairs, to_gold_pairs
from comodal.concepts.lexicon.lookup import find_name_index, to_name_list
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.metrics.matching import solve_assignment
from comodal.progress import log, track_progress

PROTOCOLS = ("pair", "strict")
BASELINES = ("random", "spearman", "no-alignment")
MIN_SHARED = 5
_MAX_MAPPINGS = 25_000_000


class HiddenPairSimilarity(NamedTuple):
    """Correct pairs (`labels[i]`, `words[i]`), and the (labels, words) scores while they are hidden."""

    labels: list[str]
    words: list[str]
    similarity: np.ndarray


class _TrialMetrics(NamedTuple):
    method: str
    accuracy: float
    perplexity: float | None
    milliseconds: float


def find_correct_pairs(
    counts: Counts, *, gold: GoldLike | None = None, min_count: int = MIN_COUNT, min_shared: int = MIN_SHARED
) -> np.ndarray:
    """Return the (n, 2) label and word indices of the pairs that can be hidden, sorted by word.

    The candidates are `gold`, or else the labels spelled as one frequent word. No label or word is used
    twice. A pair must co-occur in `min_shared` texts, since otherwise there is no count to hide.
    """
    candidates = find_one_word_pairs(counts, min_count) if gold is None else to_gold_pairs(gold)
    label_by_word: dict[int, int] = {}
    paired_labels: set[int] = set()
    for label, word in candidates:
        label_index = find_name_index(counts.labels, label)
        word_index = find_name_index(counts.words, normalize_word(word, counts.settings.tokenizer))
        if label_index is None or word_index is None or counts.word_occurrences[word_index] < min_count:
            continue
        if label_index not in paired_labels and word_index not in label_by_word:
            label_by_word[word_index] = label_index
            paired_labels.add(label_index)
    pairs = np.array([(label_by_word[word], word) for word in sorted(label_by_word)], np.int64).reshape(-1, 2)
    if gold is not None and len(pairs) < len(candidates):
        log.info(f"{len(pairs):,} of {len(candidates):,} gold pairs are a known label and one frequent word")
    return _filter_pairs(counts, pairs, min_shared)


def _filter_pairs(counts: Counts, pairs: np.ndarray, min_shared: int) -> np.ndarray:
    check_minimum("min_shared", min_shared, 0)
    return pairs[get_entries(counts.text_label_word, *pairs.T) >= min_shared]


def hide_pairs(counts: Counts, labels: np.ndarray, words: np.ndarray, protocol: str = "pair") -> Counts:
    """Return `counts` with label-word counts of windows, texts and bigrams set to zero.

    "pair" clears `labels[i]` with `words[i]`; "strict" clears the rows `labels` and the columns `words`.
    """
    if protocol not in PROTOCOLS:
        raise UnknownNameError("protocol", protocol, PROTOCOLS)
    pair_by_label, pair_by_word = np.full(len(counts.labels), -1), np.full(len(counts.words), -1)
    pair_by_label[labels] = pair_by_word[words] = np.arange(len(labels))

    def clear_entries(matrix: csr_array, column_words: np.ndarray) -> csr_array:
        """`column_words` (columns, n) holds the word indices of each column's n-gram."""
        row_pairs = pair_by_label[get_entry_rows(matrix)]
        is_hidden = np.zeros(matrix.nnz, bool)
        for word_indices in column_words.T:
            column_pairs = pair_by_word[word_indices][matrix.indices]
            if protocol == "pair":
                is_hidden |= (row_pairs >= 0) & (row_pairs == column_pairs)
            else:
                is_hidden |= (row_pairs >= 0) | (column_pairs >= 0)
        return replace_entries(matrix, matrix.data * ~is_hidden)

    unigrams = np.arange(len(counts.words))[:, None]
    return counts.replace(
        label_word=clear_entries(counts.label_word, unigrams),
        text_label_word=clear_entries(counts.text_label_word, unigrams),
        label_bigram=clear_entries(counts.label_bigram, counts.bigrams),
    )


def hidden_similarity(
    counts: Counts,
    *,
    pairs: int = 100,
    protocol: str = "pair",
    gold: GoldLike | None = None,
    min_shared: int = MIN_SHARED,
    **embedding_options: object,
) -> HiddenPairSimilarity:
    """Return Figure 4's matrix for one sample of hidden pairs. The options are `evaluate_zero_shot`'s."""
    options = EmbeddingOptions.from_keywords(**embedding_options)
    counts = select_embedded_counts(counts, options)
    correct_pairs = find_correct_pairs(counts, gold=gold, min_count=options.min_count, min_shared=min_shared)
    sample = _sample_pairs(correct_pairs, pairs, np.random.default_rng(options.seed))
    labels, words = sample[np.argsort(sample[:, 0])].T
    representations = compute_representations(
        hide_pairs(counts, labels, words, protocol), labels, words, options
    )
    return HiddenPairSimilarity(
        [counts.labels[index] for index in labels],
        [counts.words[index] for index in words],
        representations.compute_scores(),
    )


@limit_blas_threads()
def evaluate_zero_shot(
    counts: Counts,
    *,
    pairs: int = 20,
    trials: int = 30,
    protocol: str = "pair",
    baselines: str | Iterable[str] = BASELINES,
    mappings: int = 1_000_000,
    gold: GoldLike | None = None,
    min_shared: int = MIN_SHARED,
    **embedding_options: object,
) -> pl.DataFrame:
    """Measure how often hidden pairs are matched again: a row for the method, then one for each baseline.

    The columns are method, protocol, pairs, trials, accuracy and deviation (in percent, over the trials),
    perplexity and perplexity_deviation (null unless trained), and milliseconds (for one matching alone).
    They are for the `pool` pairs that `min_shared` leaves. `whole_pool` is the number of pairs without that
    filter, and `whole_pool_accuracy` the accuracy of as many trials on those.

    Args:
        counts: The graph's counts.
        pairs: How many pairs a trial hides.
        trials: How many samples of pairs to hide. Both methods get the same samples from the same seed.
        protocol: "pair" hides each pair's count; "strict" hides its label's row and its word's column.
        baselines: Any of "random", "spearman" and "no-alignment".
        mappings: How many mappings the Spearman baseline scores.
        gold: The correct pairs, as in `ConceptGraph.evaluate`. By default, a label's word is its spelling.
        min_shared: Hide only pairs that co-occur in this many texts.
        embedding_options: The fields of `EmbeddingOptions`. The method "paper" trains once a trial, and
            again for "no-alignment".
    """
    check_minimum("trials", trials, 1)
    if not 1 <= mappings <= _MAX_MAPPINGS:
        raise ComodalError(f"mappings must be from 1 to {_MAX_MAPPINGS:,}, got {mappings}")
    baselines = to_name_list(baselines)
    for name in baselines:
        if name not in BASELINES:
            raise UnknownNameError("baseline", name, BASELINES)
    options = EmbeddingOptions.from_keywords(**embedding_options)
    counts = select_embedded_counts(counts, options)
    whole_pool = find_correct_pairs(counts, gold=gold, min_count=options.min_count, min_shared=0)
    pool = _filter_pairs(counts, whole_pool, min_shared)
    # No method reads the bigrams, and hiding them in every trial would take most of its time.
    counts = counts.replace(label_bigram=csr_array(counts.label_bigram.shape, dtype=np.int64))

    def measure_pool(correct_pairs: np.ndarray) -> pl.DataFrame:
        metrics: list[_TrialMetrics] = []
        for trial_index in track_progress("zero-shot", range(trials), unit="trials"):
            rng = np.random.default_rng([options.seed, trial_index])
            labels, words = _sample_pairs(correct_pairs, pairs, rng).T
            trial_options = replace(options, seed=int(rng.integers(1 << 31)))
            trial_counts = hide_pairs(counts, labels, words, protocol)
            metrics += _run_trial(trial_counts, labels, words, trial_options, baselines, int(mappings), rng)
        table = pl.DataFrame(metrics, schema_overrides={"perplexity": pl.Float64})
        return table.group_by("method", maintain_order=True).agg(
            protocol=pl.lit(protocol),
            pairs=pl.lit(pairs, pl.Int64),
            trials=pl.len().cast(pl.Int64),
            accuracy=pl.mean("accuracy"),
            deviation=pl.std("accuracy"),
            perplexity=pl.mean("perplexity"),
            perplexity_deviation=pl.std("perplexity"),
            milliseconds=pl.median("milliseconds"),
            pool=pl.lit(len(correct_pairs), pl.Int64),
        )

    table = measure_pool(pool)
    whole_table = table if len(pool) == len(whole_pool) else measure_pool(whole_pool)
    return table.with_columns(whole_pool=whole_table["pool"], whole_pool_accuracy=whole_table["accuracy"])


def _sample_pairs(correct_pairs: np.ndarray, pair_count: int, rng: np.random.Generator) -> np.ndarray:
    check_minimum("pairs", pair_count, 2)
    if pair_count > len(correct_pairs):
        raise ComodalError(
            f"cannot hide {pair_count:,} pairs, as the graph has {len(correct_pairs):,} labels with a known "
            "one-word name; hide fewer, lower min_shared, or give the correct pairs as a gold list"
        )
    return rng.choice(correct_pairs, pair_count, replace=False)


def _run_trial(
    counts: Counts,
    labels: np.ndarray,
    words: np.ndarray,
    options: EmbeddingOptions,
    baselines: list[str],
    mapping_count: int,
    rng: np.random.Generator,
) -> Iterator[_TrialMetrics]:
    """Yield the metrics of the method and of each baseline. `words[i]` is correct for `labels[i]`."""
    # Without shuffling, every tie would break in favour of the correct word.
    shuffled_words = words[rng.permutation(len(words))]
    aligned = compute_representations(counts, labels, shuffled_words, options)
    baseline_rngs = dict(zip(BASELINES, rng.spawn(len(BASELINES)), strict=True))
    for method in (options.method, *baselines):
        label_rows, word_rows, compute_scores, perplexity = (
            _compute_unaligned(counts, labels, shuffled_words, options)
            if method == "no-alignment"
            else aligned
        )
        start_time = perf_counter()
        if method == "random":
            mapping, perplexity = baseline_rngs[method].permutation(len(words)), None
        elif method == "spearman":
            label_cosines = compute_cosines(label_rows, label_rows)
            word_cosines = compute_cosines(word_rows, word_rows)
            mapping = find_best_mapping(label_cosines, word_cosines, mapping_count, baseline_rngs[method])
        else:
            _, mapping = solve_assignment(compute_scores())
        milliseconds = 1000 * (perf_counter() - start_time)
        accuracy = 100 * float(np.mean(shuffled_words[mapping] == words))
        yield _TrialMetrics(method, accuracy, perplexity, milliseconds)


def _compute_unaligned(
    counts: Counts, labels: np.ndarray, words: np.ndarray, options: EmbeddingOptions
) -> ConceptRepresentations:
    """Train without the alignment loss, or compute the closed form without any label-word count."""
    if options.method == "paper":
        options = replace(options, alignment=0)
    else:
        counts = counts.replace(text_label_word=csr_array(counts.text_label_word.shape, dtype=np.int64))
    return compute_representations(counts, labels, words, options)
