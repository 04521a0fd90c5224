"""`--into`: the selected map, and the forecast of a change of encoder."""

import numpy as np
import polars as pl
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.stats import bootstrap, ortho_group
from sklearn.metrics import ndcg_score

import comodal
from comodal import ComodalError, View
from comodal.compute.linalg import normalize_rows
from comodal.fitting.migration.forecast import write_advice
from comodal.metrics.retrieval import compute_mean_interval, compute_ndcg

DOCUMENT_COUNT, QUERY_COUNT, WIDTH = 600, 150, 32
RELEVANCE = [(str(index), str(index)) for index in range(QUERY_COUNT)]
RERANKED = "mapped queries, re-ranked"


def make_encoders(old_noise=0.9, new_noise=0.3):
    """Return documents and queries by view: unit vectors with a long mean. Query i seeks document i."""
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((DOCUMENT_COUNT, WIDTH))
    latent = np.vstack([latent, latent[:QUERY_COUNT] + rng.standard_normal((QUERY_COUNT, WIDTH))])
    documents, queries = {}, {}
    for view, noise in {"old": old_noise, "new": new_noise}.items():
        vectors = (latent + noise * rng.standard_normal(latent.shape)) @ ortho_group.rvs(
            WIDTH, random_state=rng
        )
        documents[view], queries[view] = np.split(normalize_rows(vectors + 1.5), [DOCUMENT_COUNT])
    return documents, queries


def compute_expected_ndcg(scores):
    return 100 * ndcg_score(np.eye(*scores.shape), scores, k=10)


def get_scores(space, document_count=DOCUMENT_COUNT):
    rows = space.record["forecast"]["strategies"]
    return {row["strategy"]: row["ndcg@10"] for row in rows if row["documents"] == document_count}


def test_ndcg_and_its_interval_match_other_libraries():
    rng = np.random.default_rng(0)
    grades, scores = rng.integers(0, 4, (200, 30)), rng.random((200, 30))
    values = compute_ndcg(grades, np.argsort(-scores)[:, :10])
    assert values.mean() == pytest.approx(ndcg_score(grades, scores, k=10))
    expected = bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(compute_mean_interval(values), expected, atol=2e-3)


def test_evaluate_gives_graded_ndcg_as_scikit_learn_does():
    documents, queries = make_encoders()
    space = comodal.Aligner(into="old").fit({view: rows[300:] for view, rows in documents.items()}).space_
    grades = np.random.default_rng(1).integers(-8, 4, (20, 60)).clip(0)
    relevance = pl.DataFrame(
        [(*map(str, key), int(grade)) for key, grade in np.ndenumerate(grades)],
        ["query", "item", "grade"],
        orient="row",
    )
    new_queries, gallery = queries["new"][:20], documents["old"][:60]
    table = space.summarize_relevance({"new": new_queries, "old": gallery}, relevance=relevance, k=[3, 100])
    for column, vectors in {"ndcg": space.transform("new", new_queries), "cosine_ndcg": new_queries}.items():
        expected = [100 * ndcg_score(grades, vectors @ gallery.T, k=k) for k in (3, 100)]
        np.testing.assert_allclose(table[column], expected)


def test_ndcg_within_one_view_leaves_the_query_out_of_the_ideal_ranking():
    documents, _ = make_encoders()
    space = comodal.Aligner(into="old").fit({view: rows[300:] for view, rows in documents.items()}).space_
    rows, classes = documents["old"][:12], np.arange(12) % 4
    is_other = ~np.eye(12, dtype=bool)
    grades, scores = (
        matrix[is_other].reshape(12, 11) for matrix in (classes[:, None] == classes, rows @ rows.T)
    )
    table = space.evaluate_relevance({"old": rows}, classes=classes, k=5)
    assert table["ndcg"].mean() == pytest.approx(100 * ndcg_score(grades, scores, k=5))


def test_map_matches_a_scaled_rotation_and_balances_a_half_index():
    documents, queries = make_encoders()
    old, new = documents["old"][300:], documents["new"][300:]
    space = comodal.fit({"old": old, "new": new}, into="new")
    np.testing.assert_allclose(space.transform("new", queries["new"]), queries["new"], atol=1e-6)
    mapped = space.transform("old", documents["old"])
    np.testing.assert_allclose(np.linalg.norm(mapped, axis=1), 1, atol=1e-5)
    rotation, _ = orthogonal_procrustes(old - old.mean(axis=0), new - new.mean(axis=0))
    scale = (new.var(axis=0).sum() / old.var(axis=0).sum()) ** 0.5
    rotated = normalize_rows(scale * (documents["old"] - old.mean(axis=0)) @ rotation + new.mean(axis=0))
    assert (
        compute_expected_ndcg(queries["new"] @ mapped.T)
        > compute_expected_ndcg(queries["new"] @ rotated.T) - 1
    )
    is_reembedded = np.arange(DOCUMENT_COUNT) % 2 == 0
    half_index = np.where(is_reembedded[:, None], documents["new"], mapped)
    assert 0.4 < is_reembedded[np.argsort(queries["new"] @ half_index.T)[:, -10:]].mean() < 0.6


def test_few_pairs_of_one_space_select_the_identity():
    rng = np.random.default_rng(0)
    old = rng.standard_normal((200, 300))
    new = old + 0.3 * rng.standard_normal(old.shape)
    space = comodal.fit({"old": old[:100], "new": new[:100]}, into="new")
    assert (
        np.vecdot(normalize_rows(space.transform("old", old[100:])), normalize_rows(new[100:])).mean() > 0.85
    )


def test_forecast_equals_what_each_strategy_scores():
    documents, queries = make_encoders()
    pairs = [(str(index), str(index)) for index in range(350, DOCUMENT_COUNT)]
    space = comodal.fit(documents, into="old", pairs=pairs, queries=queries, relevance=RELEVANCE)
    mapped_scores = space.transform("new", queries["new"]) @ documents["old"].T
    new_scores = queries["new"] @ documents["new"].T
    expected = {
        "old encoder": queries["old"] @ documents["old"].T,
        "mapped queries": mapped_scores,
        RERANKED: np.where(mapped_scores >= np.sort(mapped_scores)[:, [-100]], new_scores, -2),
        "new encoder": new_scores,
    }
    scores = get_scores(space)
    assert {name: scores[name] for name in expected} == pytest.approx(
        {name: compute_expected_ndcg(values) for name, values in expected.items()}
    )
    assert scores["mapped index"] < scores["half re-embedded index"] < scores["new encoder"]


def test_training_pairs_do_not_flatter_the_forecast():
    rng = np.random.default_rng(0)
    documents = {view: rng.standard_normal((100, 80)) for view in ("old", "new")}
    space = comodal.fit(documents, into="old", queries={"new": documents["new"]}, relevance=RELEVANCE[:100])
    assert get_scores(space, 100)["mapped queries"] < 15
    assert compute_expected_ndcg(space.transform("new", documents["new"]) @ documents["old"].T) > 90


def test_a_worse_encoder_is_advised_against():
    documents, queries = make_encoders(old_noise=0.3, new_noise=0.9)
    space = comodal.fit(documents, into="new", queries=queries, relevance=RELEVANCE)
    assert space.record["forecast"]["advice"].startswith("keep the old encoder")


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((1, 9, 0), "keep the index, and map"),
        ((9, 1, 0), "map the index"),
        ((9, 9, 1), "keep the index, map"),
        ((9, 9, 5), "re-embed"),
    ],
)
def test_advice_is_the_cheapest_strategy_near_the_new_encoder(losses, expected):
    names = ("mapped queries", "mapped index", RERANKED, "new encoder")
    rows = [
        {
            "strategy": name,
            "documents": 99,
            "queries": 99,
            "minus_old": 10 - loss,
            "old_low": 9.5 - loss,
            "new_low": -0.5 - loss,
        }
        for name, loss in zip(names, (*losses, 0), strict=True)
    ]
    assert write_advice(rows, True, "old", "new").startswith(expected)


def test_command_forecasts_as_far_as_its_inputs_allow(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents, queries = make_encoders()
    ids = list(map(str, range(DOCUMENT_COUNT)))
    View(documents["old"], ids).save("old.npz")
    View(documents["new"], ids)[::3].save("new.npz")
    for view, vectors in queries.items():
        np.save(f"{view}-queries.npy", vectors)
    pl.DataFrame(RELEVANCE, ["query", "item"], orient="row").write_csv("qrels.csv")
    command = ["fit", "old=old.npz", "new=new.npz", "--into", "new", "-o", "space", "--force"]
    output = cli(*command).out
    assert "held-out documents as queries" in output and "mean recall" not in output.lower()
    assert "new encoder" not in get_scores(comodal.load("space"), 160)
    command += ["--queries", "old=old-queries.npy", "--queries", "new=new-queries.npy"]
    assert "real queries against the new encoder's top ten" in cli(*command).out
    output = cli(*command, "--relevance", "qrels.csv").out
    space = comodal.load("space")
    assert list(get_scores(space)) == ["old encoder", "mapped queries", "mapped index"]
    assert len(get_scores(space, 200)) == 6
    assert f"Advice: {space.record['forecast']['advice']}." in output
    assert cli("evaluate", "space").out in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"into": None}, "give --into"),
        ({"method": "ridge"}, "without --method"),
        ({"method": "kernel"}, "does not map"),
        ({"unpaired": True}, "omit --unpaired"),
        ({"queries": np.ones((5, WIDTH))}, "by view"),
        ({"updatable": True}, "cannot be updatable"),
        ({"queries": None}, "--queries new=FILE"),
        ({"queries": {"new": np.ones((5, 3))}}, "3 columns"),
        ({"queries": {"new": np.ones((5, WIDTH)), "nwe": np.ones((5, WIDTH))}}, "unknown view"),
        ({"relevance": [("0", "absent")]}, "check the ids"),
    ],
)
def test_unusable_inputs_raise(settings, message):
    documents, queries = make_encoders()
    with pytest.raises(ComodalError, match=message):
        comodal.fit(documents, **{"into": "new", "queries": queries, "relevance": RELEVANCE, **settings})


def test_the_forecast_discounts_the_mismatches_that_the_fit_does():
    documents, queries = make_encoders(old_noise=0.4)
    documents["new"][240:] = np.roll(documents["new"][240:], 1, axis=0)
    space = comodal.fit(documents, into="old", queries=queries, relevance=RELEVANCE)
    assert space.record["mismatches"]["discounted"]
    scores = space.transform("new", queries["new"]) @ documents["old"].T
    assert get_scores(space)["mapped queries"] == pytest.approx(compute_expected_ndcg(scores), abs=4)
