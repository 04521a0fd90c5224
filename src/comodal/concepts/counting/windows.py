"""Count one block of scenes without materializing windows (conceptual-systems paper, sections 3.1 to 3.3).

Each window that contains a word is attributed to the word's first occurrence in it. An occurrence at position
p, whose word last occurred at q, is the first in min(window, p - q) windows. That number is its *coverage*:
the windows start in (p - coverage, p]. The count of a label and a word is the sum of the word's coverages.
The count of two words is the sum of the overlaps of their intervals.
"""

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import coo_array, csc_array, csr_array, diags_array

from comodal.compute.arrays import split_range
from comodal.concepts.counting.count_tables import (
    CountTables,
    get_empty_tables,
    mask_first_occurrences,
    wrap_values,
)
from comodal.concepts.counting.counts import CountingOptions
from comodal.concepts.counting.indexing import (
    IndexedLists,
    compute_offsets,
    concatenate_ranges,
    index_labels,
    index_tokens,
)

# Small enough to stay in the CPU cache.
_PAIRS_PER_CHUNK = 300_000
# A block has fewer than 2^31 windows, so a sum of `weight + _COUNT_UNIT` holds the total weight in its low
# 32 bits and the number of terms in its high 32 bits.
_COUNT_UNIT = 1 << 32


def count_block(block: pl.DataFrame, options: CountingOptions) -> CountTables:
    """Count a frame of SCENE_SCHEMA. Up to 10 MB of text, every packed integer below fits its dtype."""
    labels = index_labels(block["labels"])
    scene_labels = labels.sum_by_name(np.ones(len(labels.indices), bool)).T.tocsr()

    tokens = index_tokens(block["texts"].explode(empty_as_null=False), options.tokenizer)
    text_scenes = np.repeat(np.arange(block.height), block["texts"].list.len().to_numpy())
    text_lengths = np.diff(tokens.offsets)
    has_tokens = text_lengths > 0
    text_scenes, text_lengths = text_scenes[has_tokens], text_lengths[has_tokens]
    tokens = IndexedLists(tokens.names, tokens.indices, compute_offsets(text_lengths))
    text_labels = scene_labels[text_scenes]
    text_counts = np.bincount(text_scenes, minlength=block.height)
    window_counts = np.bincount(text_scenes, text_lengths + (options.window - 1), block.height)

    return {
        **get_empty_tables(),
        "scenes": block.height,
        "texts": len(text_lengths),
        "labels": labels.names.to_list(),
        "words": tokens.names.to_list(),
        "label_bigram": csr_array((len(labels.names), 0), dtype=np.int32),
        **_count_labels(scene_labels, text_counts, np.maximum(window_counts.astype(np.int64), 1)),
        **_count_words(tokens, text_labels, options.window),
        **(_count_bigrams(tokens, text_labels) if options.phrases else {}),
    }


def _sum_duplicates(values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, width: int) -> csr_array:
    """Build a matrix from CSR arrays with duplicate columns. The result's indices are unsorted.

    Adding a zero matrix sums the duplicates in one pass, whereas SciPy's `sum_duplicates` sorts them first.
    """
    shape = (len(indptr) - 1, width)
    matrix = csr_array((values, columns, indptr.astype(np.int32)), shape)
    return matrix + csr_array(shape, dtype=values.dtype)


def _unpack_sums_and_counts(packed: csr_array) -> tuple[csr_array, csr_array]:
    """Split sums of `weight + _COUNT_UNIT` into the total weights and the numbers of terms."""
    sums, counts = packed.data & (_COUNT_UNIT - 1), packed.data >> 32
    return wrap_values(packed, sums.astype(np.int32)), wrap_values(packed, counts.astype(np.int32))


def _count_labels(scene_labels: csr_array, text_counts: np.ndarray, window_counts: np.ndarray) -> CountTables:
    """Return the label tables, from `scene_labels` (scenes, labels) and two counts of shape (scenes,)."""
    # Pairing each label of a scene with itself and the labels after it gives the upper triangles.
    indices, offsets = scene_labels.indices, scene_labels.indptr
    by_label = csr_array((np.arange(len(indices)), indices, offsets), scene_labels.shape).tocsc()
    positions, scenes = by_label.data, by_label.indices
    pair_counts = offsets[scenes + 1] - positions
    pair_offsets = compute_offsets(pair_counts)
    columns = indices[concatenate_ranges(positions, pair_offsets)]

    def sum_pairs(scene_weights: np.ndarray) -> csr_array:
        values = np.repeat(scene_weights[scenes], pair_counts)
        pairs = _sum_duplicates(values, columns, pair_offsets[by_label.indptr], by_label.shape[1])
        return pairs.tocsc().tocsr()  # the fastest way to sort the indices

    by_window, by_scene = _unpack_sums_and_counts(sum_pairs(window_counts + _COUNT_UNIT))
    by_text = sum_pairs(text_counts.astype(np.int32))
    return {
        "label_windows": by_window.diagonal().astype(np.int64),
        "label_texts": by_text.diagonal().astype(np.int64),
        "label_scenes": by_scene.diagonal().astype(np.int64),
        "label_label": _drop_diagonal(by_window),
        "text_label_label": by_text,
        "scene_label_label": _drop_diagonal(by_scene),
    }


def _drop_diagonal(matrix: csr_array) -> csr_array:
    return matrix - diags_array(matrix.diagonal(), dtype=matrix.dtype, shape=matrix.shape, format="csr")


def _count_words(tokens: IndexedLists, text_labels: csr_array, window: int) -> CountTables:
    """Return the word tables, from each text's `tokens` and `text_labels` (texts, labels)."""
    words, text_lengths = tokens.indices, np.diff(tokens.offsets)
    max_distance = int(min(window, text_lengths.max(initial=1))) - 1
    successor_counts = np.repeat(tokens.offsets[1:] - 1, text_lengths) - np.arange(len(words), dtype=np.int32)
    successor_counts = np.minimum(successor_counts, max_distance).astype(np.int8)
    coverage = np.full(len(words), window, np.int8)
    for distance in range(max_distance, 0, -1):
        repeats = np.flatnonzero(words[distance:] == words[:-distance])
        repeats_in_text = repeats[successor_counts[repeats] >= distance]
        coverage[repeats_in_text + distance] = distance

    word_texts = tokens.sum_by_name(coverage.astype(np.int64))
    word_windows = word_texts.sum(axis=1)
    word_texts.data += _COUNT_UNIT
    label_word, text_label_word = _unpack_sums_and_counts((word_texts @ text_labels).T.tocsr())
    return {
        "word_occurrences": np.bincount(words, minlength=len(tokens.names)),
        "word_windows": word_windows,
        "word_texts": np.diff(word_texts.indptr).astype(np.int64),
        "label_word": label_word,
        "text_label_word": text_label_word,
        "word_word": _count_word_pairs(tokens, coverage, successor_counts, max_distance),
    }


def _count_word_pairs(
    tokens: IndexedLists, coverage: np.ndarray, successor_counts: np.ndarray, max_distance: int
) -> csr_array:
    """Return the upper triangle of the window counts, shape (words, words).

    `coverage` and `successor_counts` have shape (tokens,). The latter is the number of tokens that follow in
    the same text, up to `max_distance`. Tokens at p and p + k share min(coverage[p], coverage[p + k] - k)
    windows, which is 0 for the same word. Visiting the tokens by word sums one row at a time, in the cache.
    """
    words, word_count = tokens.indices, len(tokens.names)
    if max_distance == 0:
        return csr_array((word_count, word_count), dtype=np.int32)
    # Row c * (max_distance + 1) + s bounds the overlaps of a token with coverage c and s successors:
    # it is c for the first s distances, and 0 for the others.
    successor_masks = np.tri(max_distance + 1, max_distance, -1, np.int8)
    coverage_values = np.arange(coverage.max() + 1, dtype=np.int8)
    bounds = np.multiply.outer(coverage_values, successor_masks).reshape(-1, max_distance)
    bound_rows = coverage.astype(np.int16) * (max_distance + 1) + successor_counts
    token_offsets = np.arange(len(words) + 1, dtype=np.int32)
    by_word = csc_array((bound_rows, words, token_offsets), (word_count, len(words))).tocsr()
    # A word and its coverage are packed in one integer, because gathering them is the main cost.
    successors = _view_successors(words << 8 | coverage, max_distance)
    chunk_size = min(_PAIRS_PER_CHUNK // max_distance, len(words))
    distances = np.tile(np.arange(1, max_distance + 1, dtype=np.int8), chunk_size)
    chunk_entries = []
    for chunk in split_range(len(words), chunk_size):
        positions = by_word.indices[chunk].astype(np.intp)
        packed = successors[positions].view(np.int32)
        overlaps = packed.astype(np.int8) - distances[: len(packed)]
        chunk_bounds = bounds.take(by_word.data[chunk], axis=0).ravel()
        overlaps = np.minimum(overlaps * (overlaps > 0), chunk_bounds).astype(np.int32)
        first_word, last_word = words[positions[[0, -1]]]
        row_offsets = np.clip(by_word.indptr[first_word : last_word + 2] - chunk.start, 0, len(positions))
        pairs = _sum_duplicates(overlaps, packed >> 8, row_offsets * max_distance, word_count).tocoo()
        chunk_entries.append((pairs.data, pairs.row + first_word, pairs.col))
    values, rows, columns = map(np.concatenate, zip(*chunk_entries, strict=True))
    return _build_upper_triangle(values, rows, columns, word_count)


def _view_successors(values: np.ndarray, count: int) -> np.ndarray:
    """View the `count` values after each value as one void item. NumPy gathers those faster than rows."""
    successors = sliding_window_view(np.pad(values, (0, count))[1:], count)
    return successors.view(f"V{count * values.itemsize}")[:, 0]


def _build_upper_triangle(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> csr_array:
    """Sum the entries at (i, j) and (j, i) into an upper triangle of shape (size, size)."""
    lower = coo_array((values, (np.maximum(rows, columns), np.minimum(rows, columns))), (size, size))
    lower.has_canonical_format = True  # untrue, but it skips a sort that the transposition does faster
    upper = lower.tocsr().T.tocsr()
    upper.sum_duplicates()
    return upper


def _count_bigrams(tokens: IndexedLists, text_labels: csr_array) -> CountTables:
    """Return the bigram tables, from each text's `tokens` and `text_labels` (texts, labels)."""
    word_count, text_count = len(tokens.names), text_labels.shape[0]
    token_texts = np.repeat(np.arange(text_count), np.diff(tokens.offsets))
    # Sorting (first word, second word, text) as one integer is five times as fast as indexing the bigrams.
    triples = tokens.indices[:-1].astype(np.int64) * word_count + tokens.indices[1:]
    triples = triples * text_count + token_texts[1:]
    triples = triples[token_texts[:-1] == token_texts[1:]]
    triples.sort()
    triples = triples[mask_first_occurrences(triples)]
    keys = triples // text_count
    texts = (triples - keys * text_count).astype(np.int32)
    starts = np.flatnonzero(mask_first_occurrences(keys))
    indptr = np.append(starts, len(keys)).astype(np.int32)
    bigram_texts = csr_array((np.ones(len(keys), np.int32), texts, indptr), (len(starts), text_count))
    return {
        "bigrams": np.stack(np.divmod(keys[starts], word_count), axis=1).astype(np.int32),
        "bigram_texts": np.diff(indptr).astype(np.int64),
        "label_bigram": (bigram_texts @ text_labels).T.tocsr(),
    }
