"""Train a graph's classifier on its sample of scenes, in bounded time."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.threads import limit_blas_threads, run_concurrently
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.counting.indexing import index_labels, index_tokens
from comodal.concepts.counting.sample import SceneSample
from comodal.concepts.tagging.calibration import Evidence, fit_coefficients
from comodal.concepts.tagging.classifier import Classifier
from comodal.concepts.tagging.count_model import CountModel, build_presence_matrix
from comodal.concepts.tagging.features import fit_features
from comodal.concepts.tagging.linear_model import fit_linear_model
from comodal.lazy_mapping import LazyMapping

TAGGER_PREFIX = "tagger."
# The work of a fit is the scenes' total size times the number of labels. The limit takes about 1.5 s of CPU.
_MAX_WORK = 1.1e9
# The less of the data a sample holds, the less a classifier adds to the count model, so the limit shrinks.
_MIN_WORK_FRACTION = 1 / 3
_FEATURE_WORK_IN_LABELS = 30
_MAX_LABELS = 1000
_MAX_WEIGHTS = 1 << 24
# A label is trained if the training scenes include this many of its scenes, or half of them.
_MIN_POSITIVE_SCENES = 30
_MIN_SCENES = 20
_ITERATION_COUNT = 10
_FINAL_ITERATION_COUNT = 5  # the final fit continues from a fold's
# With texts this long and many labels, word pairs take a third of the time and add no accuracy.
_LONG_TEXT_BYTES = 400
# Multi-label data has more missing labels, and is better with more regularisation.
_SINGLE_LABEL_COST = 1.0
_MULTI_LABEL_COST = 0.5
_MIN_FOLDS = 5
_VALIDATION_SCENES = 2000
_MAX_MULTI_LABEL_FRACTION = 0.01
_UNKNOWN_QUANTILE = 0.99
# Texts made from templates have no unknown words, and one or two must not make a query off-topic.
_MIN_UNKNOWN_FRACTION = 0.3


def get_tagger_arrays(counts: Counts, min_count: int = MIN_COUNT) -> Mapping[str, np.ndarray]:
    """Return the arrays of a graph's tagger, training it at the first call. Without a sample, there are none.

    The names begin with "count_model." or "classifier.". `counts` must be `select_counts(min_count)`.
    """
    if counts.summary is not None:
        return select_arrays(counts.summary, TAGGER_PREFIX)
    if counts.history.sample is None or not counts.label_texts.any():
        return {}
    if min_count not in counts.tagger_arrays:
        sample = counts.history.sample.flush()
        with limit_blas_threads():
            classifier, count_model = run_concurrently(
                partial(train_classifier, counts, sample, min_count), partial(CountModel, counts, min_count)
            )
        arrays = {f"count_model.{name}": array for name, array in count_model.pack().items()}
        if classifier is not None:
            arrays |= {f"classifier.{name}": array for name, array in classifier.pack().items()}
        counts.tagger_arrays[min_count] = arrays
    return counts.tagger_arrays[min_count]


def select_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Mapping[str, np.ndarray]:
    """Return the arrays whose names begin with `prefix`, without it. None is read yet."""
    names = [name.removeprefix(prefix) for name in arrays if name.startswith(prefix)]
    return LazyMapping(names, lambda name: arrays[prefix + name])


def train_classifier(counts: Counts, sample: SceneSample, min_count: int) -> Classifier | None:
    """Return the classifier for the flushed `sample` of the scenes in `counts`, or None if it has too few."""
    scenes = sample.scenes.sort("key")  # so that every prefix is a random sample
    presence = build_presence_matrix(index_labels(scenes["labels"]), pl.Series(counts.labels))
    max_work = _MAX_WORK * max(sample.fraction, _MIN_WORK_FRACTION)
    scene_count, labels, work = _plan_training(scenes["size"].to_numpy(), presence, counts, max_work)
    if scene_count < _MIN_SCENES or not len(labels):
        return None
    texts, targets = scenes["texts"][:scene_count], presence[:scene_count][:, labels]
    min_scenes = min_count
    has_long_texts = scenes["size"][:scene_count].sum() > _LONG_TEXT_BYTES * texts.list.len().sum()
    has_pairs = not (has_long_texts and len(labels) > _FEATURE_WORK_IN_LABELS)
    vocabulary, features = fit_features(texts, min_scenes=min_scenes, pairs=has_pairs)
    while features.shape[1] * len(labels) > _MAX_WEIGHTS:
        min_scenes *= 2
        vocabulary, features = fit_features(texts, min_scenes=min_scenes, pairs=has_pairs)
    is_single_label = bool(np.mean(np.diff(presence.indptr) > 1) <= _MAX_MULTI_LABEL_FRACTION)
    cost = _SINGLE_LABEL_COST if is_single_label else _MULTI_LABEL_COST

    # Folds are validated until they have enough scenes, or the work reaches its limit.
    fold_count = max(_MIN_FOLDS, scene_count // (2 * _VALIDATION_SCENES))
    folds = np.arange(scene_count) % fold_count
    required_fold_count = math.ceil(_VALIDATION_SCENES * fold_count / scene_count)
    results = []
    for fold in range(min(required_fold_count, fold_count, int(max_work // work))):
        training, validation = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        model = fit_linear_model(
            features[training], targets[training], cost=cost, iteration_count=_ITERATION_COUNT
        )
        count_model = CountModel(
            _exclude_scenes(counts, labels, texts[validation], targets[validation]), min_count
        )
        word_features, unknown_fractions = count_model.extract_features(texts[validation])
        scores, probabilities = (
            model.compute_scores(features[validation]),
            count_model.predict_probabilities(word_features),
        )
        results.append((validation, scores, probabilities, unknown_fractions))
    validation, scores, probabilities, unknown_fractions = map(np.concatenate, zip(*results, strict=True))
    evidence = Evidence(scores, probabilities, counts.label_texts[labels] / counts.texts)
    coefficients = fit_coefficients(evidence, targets[validation].toarray())
    max_unknown_fraction = max(
        float(np.quantile(unknown_fractions, _UNKNOWN_QUANTILE)), _MIN_UNKNOWN_FRACTION
    )

    # If the limit has left out scenes anyway, the validation scenes are not worth a second fit.
    if sample.fraction == 1 and scene_count == scenes.height:
        model = fit_linear_model(
            features, targets, cost=cost, iteration_count=_FINAL_ITERATION_COUNT, initial=model
        )
    return Classifier(labels, vocabulary, model, coefficients, is_single_label, max_unknown_fraction)


def _plan_training(
    sizes: np.ndarray, presence: csr_array, counts: Counts, max_work: float
) -> tuple[int, np.ndarray, float]:
    """Return how many of the first scenes to train on, the sorted labels to train, and the work of a fit."""
    # Scenes without text are not sampled, and a scene may have several texts.
    labelled_scene_counts = np.minimum(counts.label_scenes, counts.label_texts)
    min_positive_counts = np.clip(labelled_scene_counts / 2, 1, _MIN_POSITIVE_SCENES)
    scene_count = len(sizes)
    while True:
        positive_counts = np.bincount(
            presence.indices[: presence.indptr[scene_count]], minlength=len(counts.labels)
        )
        labels = np.flatnonzero((positive_counts >= min_positive_counts) & (counts.label_texts > 0))
        labels = np.sort(labels[np.argsort(-positive_counts[labels], kind="stable")[:_MAX_LABELS]])
        work = sizes[:scene_count].sum() * (len(labels) + _FEATURE_WORK_IN_LABELS)
        if work <= max_work:
            return scene_count, labels, work
        scene_count = scene_count * 9 // 10


def _exclude_scenes(counts: Counts, labels: np.ndarray, texts: pl.Series, targets: csr_array) -> Counts:
    """Return the counts that a count model of `labels` reads, as if the given scenes had not been counted."""
    tokens = index_tokens(texts.explode(empty_as_null=False), counts.settings.tokenizer)
    nonempty_texts = np.flatnonzero(np.diff(tokens.offsets))
    text_scenes = np.repeat(np.arange(len(texts)), texts.list.len().to_numpy())[nonempty_texts]
    text_word = build_presence_matrix(tokens, pl.Series(counts.words, dtype=pl.String))[
        nonempty_texts
    ].astype(np.int64)
    text_label = targets[text_scenes].astype(np.int64)
    word_texts = text_word.sum(axis=0)
    return counts.replace(
        labels=[counts.labels[label] for label in labels],
        texts=counts.texts - len(nonempty_texts),
        label_scenes=counts.label_scenes[labels] - targets.sum(axis=0),
        label_texts=counts.label_texts[labels] - text_label.sum(axis=0),
        word_occurrences=counts.word_occurrences - word_texts,  # a repeat within a text hardly matters
        word_texts=counts.word_texts - word_texts,
        text_label_label=counts.text_label_label[labels][:, labels] - text_label.T @ text_label,
        text_label_word=counts.text_label_word[labels] - text_label.T @ text_word,
    )
