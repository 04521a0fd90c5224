"""`explain` and `predict` go through the preprocessing that a space stores."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import r2_score

import comodal


def make_batched_views(row_count, first_batch=0, signal=0):
    """Return two views whose batch effects are the same across calls, and their covariates."""
    rng = np.random.default_rng(row_count + first_batch)
    batches = first_batch + np.arange(row_count) % 6
    factor = signal * rng.normal(size=row_count)
    views = {}
    for name, width in {"a": 30, "b": 12}.items():
        views[name] = 5 * np.random.default_rng(width).normal(size=(12, width))[batches]
        views[name] += rng.normal(size=(row_count, width))
        views[name][:, 0] += factor
    return views, pl.DataFrame({"batch": [f"batch {index}" for index in batches]})


def test_a_batch_effect_is_no_finding():
    views, covariates = make_batched_views(90)
    assert comodal.explain(comodal.fit(views, method="linear"))["p_value"].min() < 0.01
    space = comodal.fit(views, covariates=covariates, method="linear", dim=8)
    assert comodal.explain(space)["p_value"].min() > 0.05
    for data, table in [(views, covariates), make_batched_views(60), make_batched_views(60, first_batch=6)]:
        assert comodal.explain(space, data, covariates=table, check_inputs=False)["p_value"].min() > 0.05
    with pytest.raises(comodal.ComodalError, match="--covariates"):
        comodal.explain(space, views)


def test_loadings_and_predictions_are_adjusted_for_covariates():
    views, covariates = make_batched_views(120, signal=3)
    test_views, test_covariates = make_batched_views(60, signal=3)
    space = comodal.fit(views, covariates=covariates, method="linear", dim=8)
    for table in (comodal.explain(space, k=1), comodal.explain(space, views, k=1, covariates=covariates)):
        assert table.filter(axis=1)["feature"].to_list() == ["1", "1"]
        assert table.filter(axis=1)["loading"].abs().min() > 0.8
    values, scores = space.predict({"a": test_views["a"]}, "b", covariates=test_covariates)
    assert r2_score(test_views["b"], values) > 0.85
    assert scores["r2"][0] > 0.6
    assert scores["r2"][1:].max() < 0.1


def test_counts_are_predicted_with_their_depth():
    rng = np.random.default_rng(0)
    depths, types = rng.lognormal(0, 0.5, (400, 1)), rng.integers(3, size=400)
    views = {name: rng.poisson(depths * rng.gamma(1, 5, (3, 60))[types]) for name in ("rna", "atac")}
    space = comodal.fit({name: rows[:300] for name, rows in views.items()}, scaling="counts", method="linear")
    values, _ = space.predict({"atac": views["atac"][300:]}, "rna")
    assert r2_score(views["rna"][300:].sum(axis=1), values.sum_horizontal()) > 0.8


def test_categories_are_features_and_targets():
    rng = np.random.default_rng(0)
    design = pl.DataFrame({"diet": ["fish", "sun"] * 20, "sex": ["f", "f", "m", "m"] * 10})
    gene = rng.normal(size=(40, 10))
    gene[:, :3] += 4 * (design["diet"] == "fish").to_numpy()[:, None]
    space = comodal.fit({"gene": gene, "design": design}, method="linear")
    row = comodal.explain(space).filter(axis=1, view="design").row(0, named=True)
    assert row["feature"].startswith("diet=")
    assert row["p_value"] < 0.01
    values, _ = space.predict({"gene": gene}, "design")
    assert (values["diet=fish"] > 0.5).to_list() == (design["diet"] == "fish").to_list()


def test_items_with_a_missing_covariate_are_no_finding(caplog):
    views, covariates = make_batched_views(90)
    space = comodal.fit(views, covariates=covariates)
    views, covariates = make_batched_views(240)
    covariates = covariates.with_columns(pl.when(pl.row_index() < 60).then("batch"))
    assert comodal.explain(space, views, covariates=covariates)["p_value"].min() > 0.05
    assert "left out 180 rows with a missing covariate" in caplog.text


def test_a_curved_effect_on_counts_is_no_finding():
    rng = np.random.default_rng(0)
    age = rng.normal(size=(300, 1))
    views = {name: rng.poisson(np.exp(age * rng.normal(0, 0.6, 60) + rng.normal(1, 1, 60))) for name in "ab"}
    space = comodal.fit({name: rows[:200] for name, rows in views.items()}, covariates=age[:200], dim=4)
    for selection in (slice(200), slice(200, None)):
        selected = {name: rows[selection] for name, rows in views.items()}
        assert comodal.explain(space, selected, covariates=age[selection])["correlation"].max() < 0.45
