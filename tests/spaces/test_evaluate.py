import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from synthetic_spaces import (
    DIM,
    build_identity_space,
    build_random_space,
    compute_reference_scores,
    sample_normal,
    select_reference_top_k,
)

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.metrics.retrieval import compute_partner_ranks, summarize_ranks
from comodal.spaces import projected_view, search
from comodal.spaces.evaluation import partner_ranks


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(search, "GALLERY_TILE_SIZE", 16)
    monkeypatch.setattr(search, "_MAX_BATCH_VALUES", 25 * DIM)
    monkeypatch.setattr(search, "QUERY_TILE_SIZE", 7)
    monkeypatch.setattr(partner_ranks, "_PAIR_BLOCK_SIZE", 11)


@pytest.mark.parametrize(
    ("device", "cached", "hub_correction"),
    [("cpu", True, True), ("cpu", False, False), ("torch", False, True)],
)
def test_streaming_ranks_equal_dense_ranks(monkeypatch, device, cached, hub_correction):
    if not cached:
        monkeypatch.setattr(projected_view, "_MAX_CACHED_VALUES", 0)
    rng, space, latent_vectors = (
        np.random.default_rng(0),
        build_identity_space(hub_correction=True),
        sample_normal(50, DIM),
    )
    item_indices = {"a": np.arange(45), "b": rng.integers(3, 50, 120)}
    rows = {
        name: latent_vectors[indices] + sample_normal(len(indices), DIM)
        for name, indices in item_indices.items()
    }
    rows["a"][7] = rows["b"][9] = np.nan
    views = {name: View(rows[name], item_indices[name]) for name in rows}
    table = space.evaluate(views, k=[2, 20], device=device, hub_correction=hub_correction)
    for row, (source, target) in zip(table.to_dicts(), ["ab", "ba"], strict=False):
        scores = compute_reference_scores(space, source, rows[source], target, rows[target], hub_correction)
        correct = (item_indices[source][:, None] == item_indices[target]) & ~np.isnan(scores)
        selection = np.ix_(correct.any(axis=1), ~np.isnan(scores[0]))
        scores, correct = scores[selection], correct[selection]
        ranks = compute_partner_ranks(scores, *np.nonzero(correct))
        expected = summarize_ranks(ranks, correct.sum(axis=1), scores.shape[1], ks=[2, 20])
        del row["cosine_mean_recall"]  # test_training_profile.py checks its value
        assert row == pytest.approx({"from": source, "to": target, **expected})
    assert table["from"][2] == "mean"
    assert table["mean_recall"][2] == pytest.approx(table["mean_recall"][:2].mean())


def test_ties_give_a_collapsed_space_the_worst_rank():
    table = build_random_space().evaluate({"a": np.ones((37, 9)), "b": np.ones((37, 12))})
    assert table["median_rank"].to_list() == [37] * 3


def test_queries_are_sampled_but_never_the_gallery():
    rows = sample_normal(60, DIM)
    table = build_identity_space(views="abc").evaluate(dict.fromkeys("abc", rows), sample=10)
    assert table.select("queries", "gallery", "R@1").rows() == [(10, 60, 100)] * 6 + [(None, None, 100)]


def test_pair_table_defines_partners():
    views = {"a": View(np.eye(DIM), list("uvwxyz")), "b": View(np.eye(DIM), list("UVWXYZ"))}
    table = build_identity_space().evaluate(views, pairs=[("u", "U"), ("v", "V"), ("w", "X"), ("y", "Y")])
    assert table["R@1"].to_list() == [75] * 3


def test_evaluate_without_views_returns_held_out_table():
    space = build_identity_space()
    with pytest.raises(ComodalError, match="no held-out"):
        space.evaluate()
    table = space.evaluate({"a": sample_normal(20, DIM), "b": sample_normal(20, DIM, seed=1)})
    space.record["held_out"] = {"directions": table[:2].to_dicts()}
    assert space.evaluate().equals(table)


def compute_reference_metrics(top_lists, relevant, k):
    for top, relevant_ids in zip(top_lists, relevant, strict=True):
        precision, recall = (
            len({name for name, _ in top[:k]} & relevant_ids) / n for n in (len(top[:k]), len(relevant_ids))
        )
        yield [100 * precision, 100 * recall, 200 * precision * recall / (precision + recall or 1)]


def test_relevance_and_class_metrics_equal_reference():
    space, queries, gallery = build_random_space(), sample_normal(6, 9), sample_normal(40, 12)
    ids, query_ids = [f"g{n}" for n in range(40)], [f"q{n}" for n in range(6)]
    classes = {name: index % 3 for names in (ids, query_ids) for index, name in enumerate(names)}
    relevant = [{item for item in ids if classes[item] == classes[query]} for query in query_ids]
    graded = pl.DataFrame(
        [(item, query, int(classes[item] == classes[query])) for query in query_ids for item in ids],
        ["Item", "Query", "relevance"],
        orient="row",
    )
    top_lists = select_reference_top_k(compute_reference_scores(space, "a", queries, "b", gallery), ids, 50)
    expected = [metrics for k in (5, 50) for metrics in compute_reference_metrics(top_lists, relevant, k)]
    pairs = [(query, item) for query, items in zip(query_ids, relevant, strict=True) for item in items]
    for truth in ({"classes": classes}, {"relevance": graded}, {"relevance": pairs}):
        table = space.evaluate_relevance(
            {"a": View(queries, query_ids)}, {"b": View(gallery, ids)}, k=[5, 50], **truth
        )
        np.testing.assert_allclose(table.select("precision", "recall", "f1"), expected)
        assert table["chance"][0] == pytest.approx(100 * 14 / 40)


def test_relevance_without_gallery_excludes_the_query_itself():
    space, rows, ids = build_random_space(), sample_normal(30, 9), [str(n) for n in range(30)]
    scores = compute_reference_scores(space, "a", rows, "a", rows)
    np.fill_diagonal(scores, np.nan)
    relevant = [{str(m) for m in range(30) if m % 2 == n % 2 and m != n} for n in range(30)]
    table = space.evaluate_relevance({"a": rows}, classes=np.arange(30) % 2, k=4)
    expected = list(compute_reference_metrics(select_reference_top_k(scores, ids, 4), relevant, 4))
    np.testing.assert_allclose(table.select("precision", "recall", "f1"), expected)


def test_query_with_class_name_as_id_is_a_prompt():
    prompts, gallery = View(np.eye(2), ["east", "north"]), np.array([[1, 0.1], [0.1, 1], [1, 0.2]])
    table = build_identity_space(2).evaluate_relevance(
        {"a": prompts}, {"b": gallery}, classes=["east", "north", "east"], k=2
    )
    assert table.select("query", "precision", "recall").rows() == [("east", 100, 100), ("north", 50, 100)]


def test_geometry_curves_equal_scikit_learn_pca():
    space, rows = build_random_space(), sample_normal(80, 9) * np.arange(1, 10)
    table = space.evaluate_geometry({"a": rows})
    assert table["dimension"].to_list() == [1, 2, 4, 6, 8, 9]
    for _, dim, explained, stress, space_stress in table.rows():
        pca = PCA(dim).fit(rows)
        errors = pdist(rows) - pdist(pca.transform(rows))
        assert explained == pytest.approx(100 * pca.explained_variance_ratio_.sum())
        assert stress == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(pdist(rows)), abs=1e-6)
        assert (space_stress is None) == (dim > DIM)
    _, residual, *_ = np.linalg.lstsq(pdist(space.transform("a", rows))[:, None], pdist(rows))
    assert table["space_stress"][3] == pytest.approx(np.sqrt(residual[0]) / np.linalg.norm(pdist(rows)))
