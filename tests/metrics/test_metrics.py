from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import pdist
from sklearn import metrics as reference
from sklearn.decomposition import PCA

from comodal.errors import ComodalError
from comodal.metrics import classification, geometry, matching, retrieval


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_rank_is_that_of_the_best_partner_and_ties_count_against(rng):
    scores = rng.integers(0, 6, (30, 20)).astype(float)
    correct = (rng.random(scores.shape) < 0.1) | np.eye(30, 20, dtype=bool) | np.eye(30, 20, -20, bool)
    expected = [
        1 + sum(row[~is_partner] >= row[is_partner].max())
        for row, is_partner in zip(scores, correct, strict=True)
    ]
    assert retrieval.compute_partner_ranks(scores, *np.nonzero(correct)).tolist() == expected


def test_chance_is_hypergeometric():
    counts = np.array([1, 1, 5, 38])
    expected = np.mean(stats.hypergeom.sf(0, 40, counts, 10))
    assert retrieval.compute_chance_recall(counts, 40, 10) == pytest.approx(expected)
    assert retrieval.compute_chance_recall(np.array([1]), 3, 10) == 1


def test_the_summary_and_its_interval_equal_a_literal_bootstrap(rng):
    ranks = rng.geometric(0.15, 400)
    row = retrieval.summarize_ranks(ranks, np.ones(400, int), 500, ks=[3])
    query_recalls = 100 * np.mean([ranks <= k for k in (1, 5, 10)], axis=0)
    interval = stats.bootstrap(
        [query_recalls], np.mean, n_resamples=3000, method="percentile", rng=rng
    ).confidence_interval
    assert (row["low"], row["high"]) == pytest.approx(interval, abs=0.4)
    assert row["mean_recall"] == pytest.approx(query_recalls.mean())
    assert row["R@3"] == pytest.approx(100 * np.mean(ranks <= 3))
    assert row["chance"] == pytest.approx(100 * 16 / 3 / 500)
    assert (row["median_rank"], row["mrr"]) == pytest.approx((np.median(ranks), np.mean(1 / ranks)))


def test_precision_recall_and_f1_equal_scikit_learn(rng):
    relevant, returned = rng.random((2, 8, 50)) < 0.3
    actual = retrieval.compute_precision_recall_f1(
        (relevant & returned).sum(1), returned.sum(1), relevant.sum(1)
    )
    expected = reference.precision_recall_fscore_support(relevant.T, returned.T, average=None)[:3]
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("classes", [2, 5])
def test_classification_equals_scikit_learn(rng, classes):
    truth = rng.integers(0, classes, 200)
    scores = rng.integers(1, 5, (200, classes)) + np.eye(classes)[truth]
    scores /= scores.sum(axis=1, keepdims=True)
    predicted = np.where(truth == 1, 7, scores.argmax(axis=1))
    assert classification.compute_accuracy(truth, predicted) == reference.accuracy_score(truth, predicted)
    expected = [reference.f1_score(truth, predicted, average=average) for average in ("micro", "macro")]
    assert classification.compute_f1_scores(truth, predicted) == pytest.approx(expected)
    area = reference.roc_auc_score(truth, scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    assert classification.compute_auroc(truth, scores) == pytest.approx(area)
    assert classification.compute_auroc(np.zeros(200, int), scores) is None


def compute_stress(original, projected, rescale=False):
    distances = geometry.compute_distances(original), geometry.compute_distances(projected)
    return geometry.compute_distance_stress(*distances, rescale=rescale)


def test_stress_is_the_papers_formula(rng):
    points = rng.standard_normal((20, 6)) + 1e6
    flat = points[:, :2]
    pairs = [
        (np.linalg.norm(points[i] - points[j]), np.linalg.norm(flat[i] - flat[j]))
        for i, j in combinations(range(20), 2)
    ]
    expected = np.sqrt(sum((d - e) ** 2 for d, e in pairs) / sum(d**2 for d, _ in pairs))
    assert compute_stress(points, flat) == pytest.approx(expected)
    assert compute_stress(points, 3 * points) == pytest.approx(2)
    assert compute_stress(points, 3 * points, rescale=True) == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_distances_and_principal_axes_equal_scipy_and_scikit_learn(rng, shape, form):
    points = rng.standard_normal(shape)
    np.testing.assert_allclose(geometry.compute_distances(form(points)), pdist(points))
    actual = geometry.compute_principal_coordinates(form(points))[:, :5]
    np.testing.assert_allclose(np.abs(actual), np.abs(PCA(5).fit_transform(points)), atol=1e-9)


def test_effective_rank_counts_evenly_used_axes(rng):
    assert geometry.compute_effective_rank(np.vstack([np.eye(4, 9), -np.eye(4, 9)]) + 5) == pytest.approx(4)
    assert geometry.compute_effective_rank(np.outer(rng.random(20), rng.random(5))) == pytest.approx(1)
    assert geometry.compute_effective_rank(np.ones((5, 3))) == 0


def test_assignment_equals_exhaustive_search(rng):
    similarity = rng.random((4, 6))
    best = max(permutations(range(6), 4), key=lambda columns: similarity[range(4), columns].sum())
    assert tuple(matching.solve_assignment(similarity)[1]) == best
    with pytest.raises(ComodalError, match="limit"):
        matching.check_matching_size(30_000, 30_000)
