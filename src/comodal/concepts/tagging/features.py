"""Convert scenes' texts to TF-IDF features: words, adjacent word pairs, and character n-grams of words."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy.sparse import block_diag, csr_array, eye_array, hstack

from comodal.compute.sparse import divide_or_zero, get_entry_rows, replace_entries
from comodal.concepts.counting.indexing import IndexedLists, index_lists, index_tokens

_NGRAM_LENGTHS = (2, 3, 4)
_MAX_NGRAM_WORD_LENGTH = 24
_PAIR_WEIGHT = 0.8
_NGRAM_WEIGHT = 0.5


@dataclass(frozen=True)
class FeatureMatrix:
    """The sparse (scenes, features) matrix `terms @ expansion`, whose rows have about unit length.

    A term is a word or a word pair. `expansion` maps a word to its own feature and to its n-grams, so a
    product with the two factors takes a fraction of the time of one with the whole matrix.
    """

    terms: csr_array
    expansion: csr_array

    @property
    def shape(self) -> tuple[int, int]:
        return self.terms.shape[0], self.expansion.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(self.terms[rows], self.expansion)

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        return self.terms @ (self.expansion @ weights)

    def drop_unused_terms(self) -> Self:
        """Return an equal matrix, whose products cost no time for the terms of rows that were sliced off."""
        used_terms = np.flatnonzero(np.bincount(self.terms.indices))
        return type(self)(self.terms[:, used_terms], self.expansion[used_terms])


@dataclass(frozen=True)
class Vocabulary:
    """The columns of a feature matrix: `words`, then `ngrams`, then `pairs`, each sorted.

    Attributes:
        words: Tokens of the default tokenizer.
        ngrams: Character n-grams of a word between "<" and ">".
        pairs: `first * len(words) + second` for the indices of two adjacent words, int64.
        scene_counts: The number of scenes that have each feature, shape (features,).
        scene_count: The number of scenes that the vocabulary was fitted on.
    """

    words: pl.Series
    ngrams: pl.Series
    pairs: np.ndarray
    scene_counts: np.ndarray
    scene_count: int

    def transform(self, texts: pl.Series) -> FeatureMatrix:
        """Return the features of `texts`: a list of strings, or a string, for each scene."""
        return _build_features(self, _count_tokens(texts, len(self.pairs) > 0))

    def select_words(self, features: FeatureMatrix) -> csr_array:
        """Return the TF-IDF of words alone in rows of unit length, shape (scenes, words)."""
        words = features.terms @ features.expansion[:, : len(self.words)]
        norms = np.sqrt(replace_entries(words, words.data**2).sum(axis=1))
        return replace_entries(words, words.data / norms[get_entry_rows(words)])


class _TokenCounts(NamedTuple):
    """Tokenized scenes, in terms of their own distinct tokens."""

    tokens: IndexedLists  # for each text
    token_scenes: np.ndarray  # the scene of each of `tokens.indices`
    pair_starts: np.ndarray  # the positions of tokens that are not the last of their text
    scene_token: csr_array
    ngrams: pl.Series
    token_ngram: csr_array


def fit_features(
    texts: pl.Series, *, min_scenes: int = 2, ngrams: bool = True, pairs: bool = True
) -> tuple[Vocabulary, FeatureMatrix]:
    """Return the features that at least `min_scenes` scenes have, and the scenes' matrix of them.

    An n-gram that contains a digit must also occur in a word that `min_scenes` scenes have.

    Args:
        texts: A list of strings, or a string, for each scene.
        min_scenes: The minimum number of scenes with a feature.
        ngrams: Whether to include character n-grams.
        pairs: Whether to include word pairs.
    """
    counts = _count_tokens(texts, pairs)
    tokens = counts.tokens
    word_scenes = np.bincount(counts.scene_token.indices, minlength=len(tokens.names))
    is_word = word_scenes >= min_scenes
    scene_ngram = counts.scene_token @ counts.token_ngram[:, : None if ngrams else 0]
    ngram_scenes = np.bincount(scene_ngram.indices, minlength=len(counts.ngrams))
    # Overlapping n-grams of rare identifiers would reveal their common part, such as an account prefix.
    is_in_word = counts.token_ngram.T @ is_word.astype(np.float32) > 0
    has_digit = counts.ngrams.str.contains(r"\d").to_numpy()
    is_ngram = (ngram_scenes >= min_scenes) & (is_in_word | ~has_digit)
    word_columns = np.where(is_word, is_word.cumsum() - 1, -1)
    scenes, keys = _find_pairs(counts, word_columns, int(is_word.sum()))
    scene_count = max(len(texts), 1)
    occurrences = np.sort(keys * scene_count + scenes)
    distinct_occurrences = occurrences[np.diff(occurrences, prepend=-1) > 0]
    pair_keys, pair_scenes = np.unique(distinct_occurrences // scene_count, return_counts=True)
    is_pair = pair_scenes >= min_scenes
    scene_counts = np.concatenate([word_scenes[is_word], ngram_scenes[is_ngram], pair_scenes[is_pair]])
    vocabulary = Vocabulary(
        tokens.names.filter(is_word),
        counts.ngrams.filter(is_ngram),
        pair_keys[is_pair],
        scene_counts,
        len(texts),
    )
    return vocabulary, _build_features(vocabulary, counts)


def find_names(known_names: pl.Series, names: pl.Series) -> np.ndarray:
    """Return the index of each of `names` in `known_names`, or -1."""
    indices = np.arange(len(known_names), dtype=np.int32)
    return names.replace_strict(known_names, indices, default=-1, return_dtype=pl.Int32).to_numpy()


def _count_tokens(texts: pl.Series, has_pairs: bool) -> _TokenCounts:
    if texts.dtype == pl.String:
        texts = pl.select(pl.concat_list(texts.fill_null(""))).to_series()
    tokens = index_tokens(texts.explode(empty_as_null=False))
    text_scenes = np.repeat(np.arange(len(texts), dtype=np.int32), texts.list.len().to_numpy())
    token_scenes = np.repeat(text_scenes, np.diff(tokens.offsets))
    is_first = np.full(len(token_scenes) + 1, not has_pairs)
    is_first[tokens.offsets] = True
    scene_token = _count_entries(token_scenes, tokens.indices, (len(texts), len(tokens.names)))
    return _TokenCounts(
        tokens, token_scenes, np.flatnonzero(~is_first[1:]), scene_token, *_index_ngrams(tokens.names)
    )


def _index_ngrams(tokens: pl.Series) -> tuple[pl.Series, csr_array]:
    """Return the sorted distinct n-grams of `tokens`, and their counts, shape (tokens, n-grams)."""
    padded = "<" + tokens.str.head(_MAX_NGRAM_WORD_LENGTH) + ">"
    table = pl.DataFrame({"padded": padded}).with_row_index("token")
    length = pl.col("padded").str.len_chars()
    table = pl.concat(
        table.filter(length > max(size, 3))  # shorter words' n-grams would repeat their own feature
        .with_columns(start=pl.int_ranges(length - size + 1))
        .explode("start", empty_as_null=False)
        .select("token", ngram=pl.col("padded").str.slice("start", size))
        for size in _NGRAM_LENGTHS
    )
    ngrams = index_lists(table["ngram"].implode())
    shape = len(tokens), len(ngrams.names)
    return ngrams.names, _count_entries(table["token"].to_numpy(), ngrams.indices, shape)


def _find_pairs(
    counts: _TokenCounts, word_columns: np.ndarray, word_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scene and the key of each occurrence of two adjacent words that both have a column."""
    columns = word_columns.astype(np.int64)[counts.tokens.indices]
    first, second = columns[counts.pair_starts], columns[counts.pair_starts + 1]
    is_known = (first >= 0) & (second >= 0)
    return counts.token_scenes[counts.pair_starts][is_known], (first * word_count + second)[is_known]


def _count_entries(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return how often each (row, column) occurs, as float32, ignoring negative columns."""
    mask = columns >= 0
    coordinates = rows[mask].astype(np.int32), columns[mask].astype(np.int32)
    return csr_array((np.ones(mask.sum(), np.float32), coordinates), shape)


def _build_features(vocabulary: Vocabulary, counts: _TokenCounts) -> FeatureMatrix:
    scene_count, token_count = counts.scene_token.shape
    word_count, ngram_count, pair_count = len(vocabulary.words), len(vocabulary.ngrams), len(vocabulary.pairs)
    word_columns = find_names(vocabulary.words, counts.tokens.names)
    token_word = _count_entries(np.arange(token_count), word_columns, (token_count, word_count))
    ngram_columns = find_names(vocabulary.ngrams, counts.ngrams)
    ngram_selection = _count_entries(
        np.arange(len(ngram_columns)), ngram_columns, (len(ngram_columns), ngram_count)
    )
    token_features = hstack([token_word, counts.token_ngram @ ngram_selection], "csr")
    expansion = csr_array(block_diag([token_features, eye_array(pair_count, dtype=np.float32)], "csr"))

    idf = 1 + np.log((1 + vocabulary.scene_count) / (1 + vocabulary.scene_counts))
    kind_weights = np.repeat([1, _NGRAM_WEIGHT, _PAIR_WEIGHT], [word_count, ngram_count, pair_count])
    expansion.data *= (idf * kind_weights).astype(np.float32)[expansion.indices]

    scenes, keys = _find_pairs(counts, word_columns, word_count)
    pair_columns = pl.Series(keys).replace_strict(
        vocabulary.pairs, np.arange(pair_count), default=-1, return_dtype=pl.Int32
    )
    scene_pair = _count_entries(scenes, pair_columns.to_numpy(), (scene_count, pair_count))
    terms = hstack([counts.scene_token, scene_pair], "csr")
    terms.data = 1 + np.log(terms.data)

    # The norm ignores n-grams that two words share. An unknown word adds to it, so that a text whose
    # words are mostly unknown has a short vector, and low scores.
    term_squares = expansion.power(2).sum(axis=1)
    term_squares[:token_count][word_columns < 0] += np.log1p(vocabulary.scene_count) ** 2
    norms = np.sqrt(replace_entries(terms, terms.data**2) @ term_squares)
    terms.data *= divide_or_zero(np.ones(1), norms).astype(np.float32)[get_entry_rows(terms)]
    return FeatureMatrix(terms, expansion)
