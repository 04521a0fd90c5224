"""Find pairs of labels that are duplicates, or that the texts hardly tell apart.

A label's profile is the mean vector of its scenes' words and other labels, less the mean of all scenes. Two
labels are alike if the scenes that have only the first, and those that have only the second, have the same
profile. Products of profiles leave out each scene's product with itself, so a rare label's sampling noise
does not make it look distinct (Chen and Qin 2010, "A two-sample test for high-dimensional data").
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack

from comodal.compute.arrays import split_range
from comodal.compute.sparse import divide_or_zero, get_entries, get_entry_rows, mask_entries, replace_entries
from comodal.compute.top_k import rank_within_rows, select_top_k
from comodal.concepts.counting.indexing import index_labels
from comodal.concepts.counting.sample import hash_label_sets
from comodal.concepts.counting.sources import read_distinct_scenes
from comodal.concepts.tagging.features import fit_features
from comodal.data.content_hashes import combine_hashes, hash_strings
from comodal.errors import ComodalError, check_minimum
from comodal.io.inputs import ScenesLike, to_scenes

_MAX_LABEL_SCENES = 500  # the sample that stands for a label
_PROFILE_WORDS = 64  # the words of a profile that the search for candidates compares
_LABELS_PER_WORD = 64  # and the labels of a word, which keeps that search linear in the labels
_CANDIDATES_PER_LABEL = 8  # one of them is the label itself
# A label's squared weight is this times its IDF. A scene's words together have a squared weight of 1.
_LABEL_WEIGHT = 0.03
# The odds of duplicates grow with the square of the smaller group's size in these units, less 2 scenes.
# The standard error of a few scenes is unreliable, and many pairs of rare labels would match by chance.
_DUPLICATE_GROUP_SIZE = 30
_MIN_ERROR = 1e-4  # above the rounding of float32
_MIN_Z_SCORE = 3  # of a distinguishing word
_LISTED_WORDS = 5
_BLOCK_ENTRIES = 1 << 22


@dataclass(frozen=True)
class _Corpus:
    """Labelled scenes with text, in the order of their texts' hashes.

    Attributes:
        label_scenes: which scenes have each label, shape (labels, scenes).
        samples: the first `_MAX_LABEL_SCENES` entries of each row of `label_scenes`.
        features: TF-IDF rows for the scenes in `samples`, shape (scenes, words). The others are empty.
        mean: the mean row of `features` in a uniform sample, shape (words,).
    """

    labels: pl.Series
    texts: pl.Series
    words: pl.Series
    label_scenes: csr_array
    samples: csr_array
    features: csr_array
    mean: np.ndarray


class _Group(NamedTuple):
    """For each pair of labels, the sampled scenes that have one label and not the other.

    Attributes:
        scenes: their indicator, shape (pairs, scenes).
        sizes: their number, shape (pairs,).
        means: their mean features, shape (pairs, words).
    """

    scenes: csr_array
    sizes: np.ndarray
    means: csr_array


def find_confusions(scenes: ScenesLike, *, k: int = 200, **read_options: object) -> pl.DataFrame:
    """Return the `k` pairs of labels that are most alike, the most alike first.

    The columns are label, the more frequent one; other_label; score, from 0 to 1; scenes and other_scenes,
    their counts; both, the scenes that have both; words and other_words, which tell each from the other; and
    example and other_example, a text of each that is most like the other label's.

    Args:
        scenes: paths, a frame, dicts or the result of `read_scenes`.
        k: the maximum number of pairs.
        read_options: the fields of `SceneReadOptions`.
    """
    check_minimum("k", k, 1)
    corpus = _build_corpus(
        read_distinct_scenes(to_scenes(scenes, single_pass=True, **read_options), log_repeats=False)
    )
    counts = np.diff(corpus.label_scenes.indptr)
    cooccurrence = (corpus.label_scenes @ corpus.label_scenes.T).tocsr()
    cooccurrence.sort_indices()
    pairs = _find_candidates(corpus, cooccurrence)
    pairs = np.where(counts[pairs[0]] >= counts[pairs[1]], pairs, pairs[::-1])
    both = get_entries(cooccurrence, *pairs)
    # The pseudo-count keeps two labels of a few scenes, which often share them by chance, from the top.
    overlaps = both / (counts[pairs].sum(axis=0) - both + 5)
    similarities = _measure_similarities(corpus, pairs, both)
    scores = np.maximum(similarities * (1 - overlaps), overlaps**2).round(4)
    order = np.argsort(-scores, kind="stable")[: min(k, np.count_nonzero(scores))]
    pairs = pairs[:, order]
    left, right = _select_group(corpus, *pairs), _select_group(corpus, *pairs[::-1])
    return pl.DataFrame(
        {
            "label": corpus.labels.gather(pairs[0]),
            "other_label": corpus.labels.gather(pairs[1]),
            "score": scores[order],
            "scenes": counts[pairs[0]].astype(np.int64),
            "other_scenes": counts[pairs[1]].astype(np.int64),
            "both": both[order].astype(np.int64),
            "words": _find_distinguishing_words(corpus, left, right),
            "other_words": _find_distinguishing_words(corpus, right, left),
            "example": _find_examples(corpus, left, right),
            "other_example": _find_examples(corpus, right, left),
        }
    )


def _build_corpus(batches: Iterable[pl.DataFrame]) -> _Corpus:
    text = pl.col("texts").list.join(" | ")
    is_usable = (pl.col("labels").list.len() > 0) & (text != "")
    parts = [batch.filter(is_usable).select("labels", text=text) for batch in batches]
    if not sum(map(len, parts)):
        raise ComodalError(
            "no scene has both labels and text, so no labels can be compared; "
            "give files with both, or name a table's columns with --label-column and --text-column"
        )
    table = pl.concat(parts)
    # A copy of a scene is no further evidence of what its labels mean.
    label_hashes, _ = hash_label_sets(table["labels"])
    table = table.with_columns(hash=combine_hashes(hash_strings(table["text"]), label_hashes)).sort("hash")
    labels = index_labels(table["labels"])
    label_scenes = labels.sum_by_name(np.ones(len(labels.indices), np.int32)).minimum(1)
    is_original = table["hash"].is_first_distinct().to_numpy()
    originals = mask_entries(label_scenes, is_original[label_scenes.indices])
    samples = mask_entries(originals, rank_within_rows(get_entry_rows(originals)) <= _MAX_LABEL_SCENES)
    is_uniform = is_original & (is_original.cumsum() <= 20 * _MAX_LABEL_SCENES)
    is_sampled = is_uniform | (np.bincount(samples.indices, minlength=table.height) > 0)
    sampled_texts = table["text"].set(pl.Series(~is_sampled), "")
    vocabulary, matrix = fit_features(sampled_texts, ngrams=False, pairs=False)
    features = vocabulary.select_words(matrix)
    mean = features[is_uniform].mean(axis=0)
    return _Corpus(labels.names, table["text"], vocabulary.words, label_scenes, samples, features, mean)


def _find_candidates(corpus: _Corpus, cooccurrence: csr_array) -> np.ndarray:
    """Return each label with those of the nearest profiles and its closest companion, shape (2, pairs)."""
    means = _average_rows(corpus.samples, corpus.features)
    top = select_top_k(replace_entries(means, means.data - corpus.mean[means.indices]), _PROFILE_WORDS)
    norms = np.sqrt(np.bincount(top.rows, top.values**2))
    profiles = csr_array(
        ((top.values / norms[top.rows]).astype(np.float32), (top.rows, top.columns)), means.shape
    )
    label_count = len(corpus.labels)
    counts, rows = cooccurrence.diagonal(), get_entry_rows(cooccurrence)
    unions = counts[rows] + counts[cooccurrence.indices] - cooccurrence.data
    overlaps = replace_entries(cooccurrence, cooccurrence.data / unions)
    companions = select_top_k(overlaps, 2)
    neighbours = [np.stack([companions.rows, companions.columns])]
    postings = select_top_k(profiles.T.tocsr(), _LABELS_PER_WORD)
    transposed = csr_array((postings.values, (postings.rows, postings.columns)), means.shape[::-1])
    for block in split_range(label_count, _BLOCK_ENTRIES // label_count + 1):
        cosines = profiles[block] @ transposed
        cosines -= cosines.multiply(overlaps[block])  # shared scenes make profiles alike
        nearest = select_top_k(cosines, _CANDIDATES_PER_LABEL)
        neighbours.append(np.stack([nearest.rows + block.start, nearest.columns]))
    pairs = np.unique(np.sort(np.hstack(neighbours), axis=0), axis=1)
    return pairs[:, pairs[0] != pairs[1]]


def _average_rows(indicator: csr_array, features: csr_array) -> csr_array:
    """Return the mean of the `features` that each row of `indicator` selects, with sorted indices."""
    weights = 1 / np.diff(indicator.indptr)[get_entry_rows(indicator)]
    means = replace_entries(indicator, weights.astype(np.float32)) @ features
    means.sort_indices()
    return means


def _select_group(corpus: _Corpus, labels: np.ndarray, other_labels: np.ndarray) -> _Group:
    scenes = corpus.samples[labels]
    has_other = get_entries(corpus.label_scenes, other_labels[get_entry_rows(scenes)], scenes.indices)
    scenes = mask_entries(scenes, has_other == 0)
    return _Group(scenes, np.diff(scenes.indptr), _average_rows(scenes, corpus.features))


def _measure_similarities(corpus: _Corpus, pairs: np.ndarray, shared_counts: np.ndarray) -> np.ndarray:
    """Return 1 - |a - b|^2 / (|a|^2 + |b|^2) for the profiles a and b of each of `pairs` (2, pairs).

    The sampling error shrinks it toward 0. It then rises toward 1 by the probability that the labels are
    duplicates: |a - b|^2 is within its error of zero, and few scenes have both, by `shared_counts`.
    """
    label_fractions = corpus.label_scenes.sum(axis=1) / len(corpus.texts)
    label_weights = np.sqrt(-_LABEL_WEIGHT * np.log(label_fractions)).astype(np.float32)
    scene_labels = corpus.label_scenes.T.tocsr()
    label_features = replace_entries(scene_labels, label_weights[scene_labels.indices])
    label_means = label_weights * label_fractions
    features = hstack([corpus.features, label_features], "csr")
    extended = replace(corpus, features=features, mean=np.append(corpus.mean, label_means))

    statistics = np.zeros((4, pairs.shape[1]))
    entries_per_pair = 2 * corpus.samples.nnz / len(corpus.labels) * features.nnz / len(corpus.texts)
    for block in split_range(pairs.shape[1], int(_BLOCK_ENTRIES // (entries_per_pair + 1)) + 1):
        statistics[:, block] = _compare_profiles(extended, pairs[:, block])
    distances, norms, errors, min_sizes = statistics
    degrees = np.maximum(min_sizes - 2, 0)
    # The columns of a pair's own labels differ by definition.
    weights, means = label_weights[pairs], label_means[pairs]
    distances = np.maximum(distances - np.sum(weights**2, axis=0), 0)
    norms = np.maximum(norms - np.sum((weights - means) ** 2 + means**2, axis=0), 0) * (degrees > 0)

    errors = np.maximum(errors, _MIN_ERROR)
    similarities = np.maximum(norms - distances, 0) / (norms + errors)
    likelihood_ratios = norms / errors * np.exp(-((distances / errors) ** 2) / 2)
    duplicate_odds = likelihood_ratios * (degrees / _DUPLICATE_GROUP_SIZE / (1 + shared_counts)) ** 2
    return (similarities + duplicate_odds) / (1 + duplicate_odds)


def _compare_profiles(corpus: _Corpus, pairs: np.ndarray) -> np.ndarray:
    """Return unbiased estimates of |a - b|^2 and |a|^2 + |b|^2, their standard error, and the size of
    the smaller group, shape (4, pairs).
    """
    groups = _select_group(corpus, *pairs), _select_group(corpus, *pairs[::-1])
    squares = corpus.features.power(2)
    left, right = (group.means for group in groups)
    distances = (left - right).power(2).sum(axis=1, dtype=np.float64)
    norms, errors = np.zeros((2, len(distances)))
    for group in groups:
        second_moments = _average_rows(group.scenes, squares)
        variances = second_moments - group.means.power(2)
        degrees = np.maximum(group.sizes - 1, 1)
        noise = variances.sum(axis=1) / degrees  # what sampling adds to a mean's squared norm
        norms += group.means.power(2).sum(axis=1) - 2 * (group.means @ corpus.mean) - noise
        distances -= noise
        errors += np.sqrt(2 * variances.power(2).sum(axis=1)) / degrees
    norms += 2 * corpus.mean @ corpus.mean
    return np.stack([distances, norms, errors, np.minimum(groups[0].sizes, groups[1].sizes)])


def _find_distinguishing_words(corpus: _Corpus, group: _Group, other: _Group) -> pl.Series:
    """Return the words that significantly more of `group`'s scenes have than of `other`'s, for each pair."""
    has_word = corpus.features.sign()
    counts = group.scenes @ has_word
    rows = get_entry_rows(counts)
    other_counts = get_entries((other.scenes @ has_word).sorted_indices(), rows, counts.indices)
    sizes, other_sizes = group.sizes[rows], np.maximum(other.sizes[rows], 1)
    pooled = (counts.data + other_counts) / (sizes + other_sizes)
    errors = np.sqrt(pooled * (1 - pooled) * (1 / sizes + 1 / other_sizes))
    z_scores = divide_or_zero(counts.data / sizes - other_counts / other_sizes, errors)
    top = select_top_k(replace_entries(counts, np.where(z_scores > _MIN_Z_SCORE, z_scores, 0)), _LISTED_WORDS)
    words = corpus.words.gather(top.columns)
    offsets = np.searchsorted(top.rows, np.arange(len(group.sizes) + 1))
    return pl.Series(
        [words[start:stop].to_list() for start, stop in pairwise(offsets)], dtype=pl.List(pl.String)
    )


def _find_examples(corpus: _Corpus, group: _Group, other: _Group) -> pl.Series:
    """Return the text in `group` that is nearest to `other`'s mean, or null, for each pair."""
    examples: list[str | None] = []
    for index in range(len(group.sizes)):
        scenes = group.scenes[[index]].indices
        profile = other.means[[index]].toarray()[0] - corpus.mean
        nearest = scenes[np.argmax(corpus.features[scenes] @ profile)] if len(scenes) else None
        examples.append(None if nearest is None else corpus.texts[int(nearest)])
    return pl.Series(examples, dtype=pl.String)
