"""The features, the solver and the calibration, against scikit-learn and literal loops."""

from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array, eye_array, hstack
from scipy.special import expit
from sklearn.svm import LinearSVC

from comodal.concepts.tagging.calibration import Evidence, compute_probabilities, fit_coefficients
from comodal.concepts.tagging.features import FeatureMatrix, fit_features
from comodal.concepts.tagging.linear_model import fit_linear_model

TEXTS = [
    ["a hot dog", "hot hot"],
    ["the hot dog"],
    ["dogs", "a cat"],
    [],
    ["a", "cat"],
    ["热狗"],
    ["热狗 dog"],
]


def list_features(texts):
    features = set()
    for text in texts:
        words = text.replace("热狗", "热 狗").split()
        features |= {("word", word) for word in words} | {
            ("pair", " ".join(pair)) for pair in pairwise(words)
        }
        for padded in (f"<{word}>" for word in words if len(word) > 1):
            ngrams = {
                padded[start : start + size] for size in (2, 3, 4) for start in range(len(padded) - size + 1)
            }
            features |= {("ngram", ngram) for ngram in ngrams - {padded}}
    return features


@pytest.mark.parametrize("min_scenes", [1, 2, 3, 9])
def test_features_are_those_that_enough_scenes_have(min_scenes):
    vocabulary, features = fit_features(pl.Series(TEXTS), min_scenes=min_scenes)
    scene_counts = Counter(feature for texts in TEXTS for feature in list_features(texts))
    expected = {feature: count for feature, count in scene_counts.items() if count >= min_scenes}
    columns = [("word", word) for word in vocabulary.words] + [("ngram", name) for name in vocabulary.ngrams]
    for first, second in zip(*np.divmod(vocabulary.pairs, max(len(vocabulary.words), 1)), strict=True):
        columns.append(("pair", f"{vocabulary.words[int(first)]} {vocabulary.words[int(second)]}"))
    assert dict(zip(columns, vocabulary.scene_counts, strict=True)) == expected
    for texts, row in zip(TEXTS, features @ np.eye(len(columns)), strict=True):
        assert {columns[index] for index in np.flatnonzero(row)} == list_features(texts) & expected.keys()
        alone = vocabulary.transform(pl.Series([texts], dtype=pl.List(pl.String)))
        np.testing.assert_allclose((alone @ np.eye(len(columns)))[0], row, rtol=1e-5)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    terms = csr_array(rng.random((200, 30)) * (rng.random((200, 30)) < 0.2), dtype=np.float32)
    features = FeatureMatrix(terms, eye_array(30, dtype=np.float32, format="csr"))
    return features, features @ rng.normal(size=(30, 40)) + rng.normal(size=(200, 40)) > 1


def test_the_solver_converges_to_liblinears_weights(problem):
    features, targets = problem
    model = fit_linear_model(features, targets, cost=0.5, iteration_count=80)
    # An intercept column is regularised toward 0 and ours toward -1, so the intercepts are compared loosely.
    with_intercept = hstack([features.terms, np.ones((200, 1))], "csr").toarray()
    for label in (0, 39):
        svm = LinearSVC(C=0.5, fit_intercept=False, tol=1e-8).fit(with_intercept, targets[:, label])
        np.testing.assert_allclose(model.weights[:, label], svm.coef_[0, :-1], atol=0.05)
        assert model.intercepts[label] == pytest.approx(svm.coef_[0, -1], abs=0.06)
    signs = np.where(targets, 1, -1)
    residuals = signs * np.maximum(1 - signs * model.compute_scores(features), 0)
    np.testing.assert_allclose(model.weights, features.terms.T @ residuals, atol=0.01)  # the gradient is zero
    np.testing.assert_allclose(model.intercepts + 1, residuals.sum(axis=0), atol=0.01)


def test_a_fit_continues_from_an_initial_model(problem):
    converged = fit_linear_model(*problem, iteration_count=80)
    continued = fit_linear_model(*problem, iteration_count=1, initial=converged)
    np.testing.assert_allclose(continued.weights, converged.weights, atol=0.01)


def test_calibration_recovers_planted_probabilities_and_never_reverses_an_input():
    rng = np.random.default_rng(0)
    scores, log_odds = rng.normal([[[-1]], [[-5]]], [[[0.6]], [[2]]], (2, 4000, 20)).astype(np.float32)
    expected = expit(4 * scores + 0.2 * (log_odds + 5))
    evidence = Evidence(scores, expit(log_odds), np.full(20, 0.1))
    coefficients = fit_coefficients(evidence, rng.random(scores.shape) < expected)
    assert np.abs(compute_probabilities(evidence, coefficients) - expected).mean() < 0.005

    coefficients = fit_coefficients(evidence, rng.random(scores.shape) < expit(4 * scores - log_odds - 5))
    raised = evidence._replace(count_probabilities=expit(log_odds + 1))
    assert (
        compute_probabilities(raised, coefficients) >= compute_probabilities(evidence, coefficients)
    ).all()


def test_ngrams_with_digits_come_only_from_frequent_words():
    texts = pl.Series([f"mp3 acct90417{index}q" for index in range(1, 6)])
    vocabulary, _ = fit_features(texts, min_scenes=5)
    digit_ngrams = {ngram for ngram in vocabulary.ngrams if any(map(str.isdigit, ngram))}
    assert digit_ngrams == {"p3", "3>", "mp3", "p3>", "<mp3", "mp3>"}
    assert "acct" in vocabulary.ngrams
