"""Each score against its formula, written out over the paper's literal counts."""

from collections import defaultdict

import numpy as np
import pytest
from literal_counts import count_literally, generate_scenes
from scipy.sparse import random_array
from sklearn.linear_model import Ridge

from comodal import ConceptGraph
from comodal.compute.sparse import get_entries
from comodal.compute.top_k import select_top_k
from comodal.concepts.lexicon import explaining_away, partial_regression
from comodal.experiments.household import simulate

SCENES = [*generate_scenes(80, seed=3), {"labels": ["L0"], "texts": ["rare w1 w2"]}]
LITERAL_COUNTS = count_literally(SCENES)
FREQUENT_WORDS = {word for (word,), count in LITERAL_COUNTS["word_occurrences"].items() if count >= 5}


@pytest.fixture(scope="module")
def graph():
    return ConceptGraph().update(SCENES)


def normalize_weights(weights, axis):
    sums = defaultdict(float)
    for pair, weight in weights.items():
        sums[pair[axis]] += weight
    return {pair: weight / sums[pair[axis]] for pair, weight in weights.items()}


def compute_literal_weights(score):
    d_o, d_w = LITERAL_COUNTS["label_windows"], LITERAL_COUNTS["word_windows"]
    c = {pair: count for pair, count in LITERAL_COUNTS["label_word"].items() if pair[1] in FREQUENT_WORDS}
    edges = {(o, w): c[o, w] ** 2 / (d_o[o,] * d_w[w,]) for o, w in c}
    a_o, a_w = normalize_weights(edges, 0), normalize_weights(edges, 1)
    return {
        "cross": {pair: a_o[pair] * a_w[pair] for pair in c},
        "label-side": a_o,
        "word-side": a_w,
        "prior": normalize_weights({(o, w): c[o, w] / d_w[w,] for o, w in c}, 0),
    }[score]


@pytest.mark.parametrize("score", ["cross", "label-side", "word-side", "prior"])
def test_the_papers_naming_scores(graph, score):
    words = {(label, word): p for label, _, word, p in graph.words(k=99, score=score).rows()}
    assert words == pytest.approx(normalize_weights(compute_literal_weights(score), 0))
    labels = {
        (label, word): p for word, _, label, p in graph.labels(FREQUENT_WORDS, k=99, score=score).rows()
    }
    assert labels == pytest.approx(normalize_weights(compute_literal_weights(score), 1))


@pytest.mark.parametrize(("kind", "name"), [("word", "w1"), ("label", "L2")])
def test_equation_1(graph, kind, name):
    d = LITERAL_COUNTS[f"{kind}_windows"]
    expected = {
        other: c**2 / (d[name,] * d[other,])
        for (first, other), c in LITERAL_COUNTS[f"{kind}_{kind}"].items()
        if first == name and other != "rare"
    }
    table = graph.related(**{kind: name}, k=99, score="paper")
    assert dict(table.select("name", "weight").rows()) == pytest.approx(expected)
    assert table["weight"].is_sorted(descending=True)


def test_related_labels_correlate_over_scenes(graph):
    present = {f"L{n}": np.array([f"L{n}" in scene["labels"] for scene in SCENES]) for n in range(6)}
    for _, name, weight in graph.related(label="L2").rows():
        cooccurrence_count = np.sum(present["L2"] & present[name])
        assert weight == pytest.approx(
            np.corrcoef(present["L2"], present[name])[0, 1] * cooccurrence_count / (cooccurrence_count + 1)
        )


def test_related_words_correlate_over_windows():
    texts = [text.split() for scene in SCENES for text in scene["texts"] if text]
    windows = [set(words[max(end - 3, 0) : end]) for words in texts for end in range(1, len(words) + 3)]
    table = ConceptGraph(window=3).update(SCENES).related(word="w1")
    for _, name, weight in table.rows():
        present = np.array([["w1" in window, name in window] for window in windows])
        cooccurrence_count = present.all(axis=1).sum()
        assert weight == pytest.approx(
            np.corrcoef(present.T)[0, 1] * cooccurrence_count / (cooccurrence_count + 3)
        )


def build_presence_matrices(counts):
    texts = [(scene["labels"], text.split()) for scene in SCENES for text in scene["texts"] if text]
    labels = np.array(
        [[label in scene_labels for label in counts.labels] for scene_labels, _ in texts], float
    )
    return labels, np.array([[word in text for word in counts.words] for _, text in texts], float)


@pytest.mark.parametrize("max_exact_labels", [1500, 0])
def test_the_regression_is_scikit_learns_ridge(graph, monkeypatch, max_exact_labels):
    monkeypatch.setattr(
        partial_regression, "MAX_EXACT_LABELS", max_exact_labels
    )  # here every label competes with every other
    counts, labels = graph.counts, np.array([4, 0, 2])
    expected = Ridge(alpha=1).fit(*build_presence_matrices(counts)).coef_.T
    regression, label_word = partial_regression.LabelRegression(counts), counts.text_label_word
    np.testing.assert_allclose(
        regression.compute_coefficients(label_word, counts.word_texts), expected, atol=1e-10
    )
    sampled, _ = regression.compute_sparse_coefficients(
        labels, label_word[labels], label_word, counts.word_texts
    )
    is_stored = label_word[labels].toarray() > 0
    np.testing.assert_allclose(sampled.toarray(), expected[labels] * is_stored, atol=1e-10)


def test_the_default_score_is_the_reduction_in_squared_error(graph):
    labels, words = build_presence_matrices(graph.counts)
    word = words[:, graph.counts.words.index("w3")]

    def fit_ridge(columns):
        ridge = Ridge(alpha=1).fit(columns, word)
        return ridge.coef_, np.sum((word - ridge.predict(columns)) ** 2) + np.sum(ridge.coef_**2)

    slopes, error = fit_ridge(labels)
    reductions = np.array([fit_ridge(np.delete(labels, n, axis=1))[1] - error for n in range(6)]) * (
        slopes > 0
    )
    cooccurrences = labels.T.astype(float) @ word
    single_fits = [fit_ridge(labels[:, [n]]) for n in range(6)]
    gains = np.array([(word.var() * len(word) - error) * (slope[0] > 0) for slope, error in single_fits])
    margins = np.maximum(gains - np.sort(gains)[-2], 0)
    uniqueness = partial_regression.LabelRegression(graph.counts).compute_uniqueness(np.arange(6))
    reductions += (1 - uniqueness) * margins
    reductions *= cooccurrences / (cooccurrences + 2)
    table = graph.labels("w3", k=6).sort("label")
    np.testing.assert_allclose(table["probability"], reductions / reductions.sum(), atol=1e-6)


@pytest.mark.parametrize("scenes_per_label", [0, 100, 10**12])
def test_the_default_score_averages_the_regression_with_equation_2(graph, monkeypatch, scenes_per_label):
    monkeypatch.setattr(explaining_away, "_SCENES_PER_LABEL", scenes_per_label)
    counts, labels = graph.counts, np.arange(6)
    mask = counts.word_occurrences >= 5
    scores = explaining_away.explain_away(counts, labels, counts.text_label_word, counts.word_texts, mask)
    averages = explaining_away.average_with_cross_weights(counts, labels, scores.weights, mask).toarray()

    cross, pair_texts = np.zeros(averages.shape), counts.text_label_word.toarray()
    for (label, word), weight in compute_literal_weights("cross").items():
        cross[counts.labels.index(label), counts.words.index(word)] = weight
    cross *= (pair_texts / (pair_texts + 2)) ** 2
    squares = scores.weights.toarray() ** 2
    regression_weight = len(SCENES) / (len(SCENES) + 6 * scenes_per_label)
    expected = regression_weight * squares / squares.sum(axis=1, keepdims=True)
    expected += (1 - regression_weight) * cross / cross.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(averages**2 / squares.sum(axis=1, keepdims=True), expected, atol=1e-12)


def test_local_regression_gives_the_same_names(monkeypatch):
    graph = ConceptGraph().update(simulate(1500))
    labels = ["couch", "dog", "cup", "teddy bear", "kettle", "lamp", "plant", "bicycle"]
    monkeypatch.setattr(partial_regression, "MAX_EXACT_LABELS", 0)
    monkeypatch.setattr(partial_regression, "_MAX_COMPETING_LABELS", 6)
    assert graph.words(labels, k=1)["word"].to_list() == labels


def test_sparse_lookups_and_ranking_agree_with_dense():
    rng = np.random.default_rng(0)
    matrix = random_array((30, 400), density=0.3, rng=rng).tocsr()
    matrix.data = np.round(matrix.data - 0.2, 1)
    matrix = matrix.multiply(np.arange(30)[:, None] % 7 > 0).tocsr()
    matrix.eliminate_zeros()
    dense = matrix.toarray()
    for size in (0, 1, 300, 3000):
        rows, columns = rng.integers(30, size=size), rng.integers(400, size=size)
        np.testing.assert_array_equal(get_entries(matrix, rows, columns), dense[rows, columns])
    top = select_top_k(matrix, 20)
    for row, values in enumerate(dense):
        best = [column for column in np.argsort(-values, kind="stable")[:20] if values[column] > 0]
        assert top.columns[top.rows == row].tolist() == best
