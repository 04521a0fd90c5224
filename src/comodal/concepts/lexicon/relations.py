"""Relations to a label: other names, companions, narrower words, and broader and narrower labels."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csc_array

from comodal.compute.sparse import get_entry_rows
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.candidates import (
    MAX_SYNONYM_LIFT,
    Candidate,
    cache_decisions,
    compute_lifts,
    find_synonyms,
)
from comodal.concepts.lexicon.explaining_away import estimate_chance_weight
from comodal.concepts.lexicon.lookup import Names, find_label_indices, format_phrase
from comodal.concepts.lexicon.partial_regression import LabelRegression
from comodal.concepts.lexicon.queries import LabelCandidates, find_candidates, warn_unnamed_labels
from comodal.errors import check_minimum
from comodal.metrics.classification import compute_wilson_interval

_LABEL_RELATIONS = ("broader label", "narrower label")
RELATIONS = ("name", "other name", "narrower word", "companion", *_LABEL_RELATIONS)

_MIN_IMPLICATION = 0.7  # the fraction of a label's scenes that have its broader label, at 95% confidence
_SUFFICIENT_NAME_WEIGHT = 0.02  # makes a name even if it is within chance
_MIN_RELATIVE_WEIGHT = 0.02  # as a fraction of the name's weight
_MIN_RATE_INCREASE = 1.5  # the rate that a label must add to a word, as a multiple of the word's overall rate
_MIN_INDEPENDENT_UNIQUENESS = 0.5
_MIN_HYPONYM_PRECISION = 0.9  # the fraction of a narrower word's texts that have the label
_MIN_HYPONYM_CONTEXT_DISTANCE = 0.1


class _Relation(NamedTuple):
    label_index: int
    relation: str
    name: str
    score: float


class _Implications(NamedTuple):
    """Pairs of label indices, and the fraction of each narrow label's scenes that have the broad label."""

    narrow: np.ndarray
    broad: np.ndarray
    fractions: np.ndarray

    def select_pairs(self, mask: np.ndarray) -> _Implications:
        return _Implications(self.narrow[mask], self.broad[mask], self.fractions[mask])


def find_relations(
    counts: Counts, labels: Names | None, *, k: int, min_count: int, phrases: bool
) -> pl.DataFrame:
    """Return up to `k` rows for each label and relation: label, relation, rank, name, score.

    A word's score is its naming weight divided by the name's. A label's score is the fraction of the narrower
    label's scenes that have the broader label.
    """
    check_minimum("k", k, 1)
    requested = find_label_indices(counts, labels)
    pairs = _find_implications(counts)
    pairs = pairs.select_pairs(np.isin(pairs.narrow, requested) | np.isin(pairs.broad, requested))
    required = np.unique(np.concatenate([requested, pairs.narrow, pairs.broad]))
    candidates = find_candidates(counts, required, min_count=min_count, phrases=phrases)
    candidate_lists = _select_significant_candidates(counts, required, candidates.phrase_lists)
    candidates_by_label = dict(zip(required.tolist(), candidate_lists, strict=True))
    hierarchy = pairs.select_pairs(~_mask_distinct_concepts(counts, pairs, candidates_by_label))
    relations = _add_hierarchy(counts, _classify_candidates(counts, required, candidate_lists), hierarchy)
    warn_unnamed_labels(
        counts, requested, [bool(candidates_by_label[label]) for label in requested], min_count
    )
    return _build_relation_table(counts, requested, relations, k)


def precompute_decisions(counts: Counts, candidates: LabelCandidates) -> None:
    """Fill `counts.decisions` for `words` and `relations`, given the `candidates` of all labels."""
    labels, pairs = np.arange(len(counts.labels)), _find_implications(counts)
    for candidate_lists in (candidates.word_lists, candidates.phrase_lists):
        significant_lists = _select_significant_candidates(counts, labels, candidate_lists)
        find_synonyms(counts, labels, candidate_lists)
        find_synonyms(counts, labels, significant_lists)
        _mask_cooccurring_names(counts, pairs, dict(enumerate(significant_lists)))


def _select_significant_candidates(
    counts: Counts, labels: np.ndarray, candidate_lists: list[list[Candidate]]
) -> list[list[Candidate]]:
    """Return each label's candidates without those whose scores are negligible or within chance."""
    chance_weight = estimate_chance_weight(counts)
    # With one label a text, coefficients are relative to the mean: attribution <= 1 - label_fraction.
    is_single_label = counts.label_texts.sum() <= counts.texts
    label_fractions = counts.label_texts[labels] / max(counts.texts, 1)
    significant_lists: list[list[Candidate]] = []
    for label_fraction, candidates in zip(label_fractions, candidate_lists, strict=True):
        max_evidence = max((candidate.evidence for candidate in candidates), default=0)
        if not candidates or max_evidence < min(chance_weight, _SUFFICIENT_NAME_WEIGHT):
            significant_lists.append([])
            continue
        name, *others = candidates
        min_weight = max(chance_weight, _MIN_RELATIVE_WEIGHT * max_evidence)
        # Texts with more labels are longer, which alone raises the rate of every word a little.
        min_attribution = min(
            _MIN_RATE_INCREASE * label_fraction, 0.5 * (1 - label_fraction * is_single_label)
        )
        others = [
            other for other in others if other.evidence >= min_weight and other.attribution >= min_attribution
        ]
        significant_lists.append([name, *others])
    return significant_lists


def _classify_candidates(
    counts: Counts, labels: np.ndarray, candidate_lists: list[list[Candidate]]
) -> list[_Relation]:
    """Return the relation of each candidate to its label. The first candidate is the label's name."""
    label_word = counts.text_label_word.tocsc()
    synonym_lists = find_synonyms(counts, labels, candidate_lists)
    relations = []
    for label, candidates, synonyms in zip(labels.tolist(), candidate_lists, synonym_lists, strict=True):
        for index, candidate in enumerate(candidates):
            name = candidates[0]
            if index == 0:
                relation = "name"
            elif candidate.words[-len(name.words) :] == name.words:  # "polar bear"
                relation = "narrower word"
            elif index not in synonyms:
                relation = "companion"
            elif _is_hyponym(counts, label_word, label, name, candidate):
                relation = "narrower word"
            else:
                relation = "other name"
            score = candidate.weight / name.weight
            relations.append(_Relation(label, relation, format_phrase(counts, candidate.words), score))
    return relations


def _is_hyponym(counts: Counts, label_word: csc_array, label: int, name: Candidate, other: Candidate) -> bool:
    """Return whether `other`, which replaces `name`, is specific to a subset of the label's scenes."""
    # A plural also differs in its contexts, so a shared prefix rules a word out.
    if format_phrase(counts, name.words)[:3] == format_phrase(counts, other.words)[:3]:
        return False
    if label_word[label, other.head] < _MIN_HYPONYM_PRECISION * counts.word_texts[other.head]:
        return False
    distance = _compute_context_distance(counts, label_word, label, [name.head, other.head])
    return distance > _MIN_HYPONYM_CONTEXT_DISTANCE


def _compute_context_distance(counts: Counts, label_word: csc_array, label: int, words: list[int]) -> float:
    """Compare the labels other than `label` that occur with two `words`: 0 if the same, 1 if disjoint.

    This is a chi-square distance, less its sampling bias.
    """
    column_slices = [slice(*label_word.indptr[word : word + 2]) for word in words]
    cooccurrences = np.zeros((2, len(counts.labels)))
    for row, column_slice in enumerate(column_slices):
        cooccurrences[row, label_word.indices[column_slice]] = label_word.data[column_slice]
    cooccurrences[:, label] = 0
    cooccurrences = cooccurrences[:, cooccurrences.any(axis=0)]
    word_texts = counts.word_texts[words]
    left, right = cooccurrences / word_texts[:, None]
    pooled = cooccurrences.sum(axis=0) / word_texts.sum()
    sampling_variance = pooled * (1 - pooled) * (1 / word_texts).sum()
    chi_square = (((left - right) ** 2 - 2 * sampling_variance) / (left + right)).sum()
    return float(chi_square / max((left + right).sum(), 1))


def _find_implications(counts: Counts) -> _Implications:
    """Return each pair of a label and a more frequent label that nearly all of its scenes have."""
    cooccurrences = counts.scene_label_label
    narrow, broad = get_entry_rows(cooccurrences), cooccurrences.indices
    narrow_scenes, broad_scenes = counts.label_scenes[narrow], counts.label_scenes[broad]
    fractions = cooccurrences.data / narrow_scenes
    thresholds = np.maximum(_MIN_IMPLICATION, broad_scenes / max(counts.scenes, 1))
    is_implied = compute_wilson_interval(fractions, narrow_scenes, z=1.645)[0] >= thresholds
    return _Implications(narrow, broad, fractions).select_pairs(is_implied & (broad_scenes > narrow_scenes))


def _mask_distinct_concepts(
    counts: Counts, pairs: _Implications, candidates_by_label: dict[int, list[Candidate]]
) -> np.ndarray:
    """Return which implications are not is-a relations: a racket implies a person, but is not a person.

    In an is-a relation the broad label is explained by other labels, or its name is part of the narrow
    label's name, or its name replaces the narrow label's name.
    """
    broad_labels, inverse = np.unique(pairs.broad, return_inverse=True)
    mask = LabelRegression(counts).compute_uniqueness(broad_labels)[inverse] >= _MIN_INDEPENDENT_UNIQUENESS
    return mask & _mask_cooccurring_names(counts, pairs, candidates_by_label)


def _mask_cooccurring_names(
    counts: Counts, pairs: _Implications, candidates_by_label: dict[int, list[Candidate]]
) -> np.ndarray:
    """Return the pairs in which the broad label's name neither is in nor replaces the narrow label's."""
    mask, records = np.ones(len(pairs.narrow), bool), []
    for index, (narrow, broad) in enumerate(zip(pairs.narrow.tolist(), pairs.broad.tolist(), strict=True)):
        narrow_names, broad_names = candidates_by_label[narrow], candidates_by_label[broad]
        if narrow_names and broad_names:
            records.append((index, narrow, narrow_names[0].head, broad_names[0].head))
            if any(broad_names[0].head in name.words for name in narrow_names[:2]):
                mask[index] = False
    indices, labels, narrow_words, broad_words = np.array(records, np.int64).reshape(-1, 4).T

    def decide(rows: list[int]) -> list[int]:
        return (
            compute_lifts(counts, labels[rows], narrow_words[rows], broad_words[rows]) > MAX_SYNONYM_LIFT
        ).tolist()

    questions: list[tuple[int, list[tuple[int, ...]]]] = [
        (label, [(narrow_word,), (broad_word,)]) for _, label, narrow_word, broad_word in records
    ]
    cooccurs = np.array(cache_decisions(counts, questions, decide), bool)
    mask[indices] &= cooccurs
    return mask


def _add_hierarchy(
    counts: Counts, word_relations: list[_Relation], hierarchy: _Implications
) -> list[_Relation]:
    """Return all relations in order of precedence. A narrower label's names become narrower words."""
    names_by_label = defaultdict(list)
    for row in word_relations:
        if row.relation in ("name", "other name"):
            names_by_label[row.label_index].append(row)
    relations = [row for row in word_relations if row.relation == "name"]
    for narrow, broad, fraction in zip(*(column.tolist() for column in hierarchy), strict=True):
        relations.append(_Relation(narrow, "broader label", counts.labels[broad], fraction))
        relations.append(_Relation(broad, "narrower label", counts.labels[narrow], fraction))
        size_ratio = counts.label_scenes[narrow] / counts.label_scenes[broad]
        for row in names_by_label[narrow]:
            relations.append(_Relation(broad, "narrower word", row.name, row.score * size_ratio))
    return relations + [row for row in word_relations if row.relation != "name"]


def _build_relation_table(
    counts: Counts, labels: np.ndarray, relations: list[_Relation], k: int
) -> pl.DataFrame:
    """Tabulate the relations of the label indices `labels`. A word keeps only its first relation."""
    label_names = pl.Series([counts.labels[label] for label in labels], dtype=pl.String)
    requested = pl.DataFrame({"label_index": labels, "label": label_names}).with_row_index("position")
    schema = {"label_index": pl.Int64, "relation": pl.String, "name": pl.String, "score": pl.Float64}
    return (
        pl.DataFrame(list(map(tuple, relations)), schema=schema, orient="row")
        .with_columns(is_label=pl.col("relation").is_in(_LABEL_RELATIONS))
        .unique(["label_index", "name", "is_label"], keep="first")
        .join(requested, on="label_index")
        .sort("position", pl.col("relation").cast(pl.Enum(RELATIONS)), -pl.col("score"), "name")
        .with_columns(rank=pl.int_range(1, pl.len() + 1).over("position", "relation"))
        .filter(pl.col("rank") <= k)
        .select("label", "relation", "rank", "name", "score")
    )
