import numpy as np
import polars as pl
import pytest
from planted import make_views
from scipy import sparse
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import comodal
from comodal import ComodalError


def write_tables(tables, directory):
    for name, table in tables.items():
        table.write_csv(directory / f"{name}.csv")
    return [f"{name}={directory / name}.csv" for name in tables]


def test_a_joint_vector_is_the_mean_direction_of_an_items_views(study):
    views = {"gene": study.test["gene"][:60], "lipid": study.test["lipid"][40:].reverse()}
    joint = study.space.transform_joint(views)
    gene, lipid = (study.space.transform(name, study.test[name]) for name in views)
    expected = np.vstack([gene[:40], gene[40:60] + lipid[40:60], lipid[60:]])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert len(joint) == 100
    np.testing.assert_allclose(joint[study.test["gene"]["id"].to_list()], expected, atol=1e-5)


def test_the_command_joins_views_that_share_no_item(study, tmp_path, cli):
    views = {"gene": study.test["gene"][:50], "lipid": study.test["lipid"][50:]}
    study.space.save(tmp_path / "study.comodal")
    for _ in range(2):  # it replaces its own output
        cli("transform", tmp_path / "study.comodal", *write_tables(views, tmp_path), "-o", tmp_path / "j.npz")
    written = comodal.read_view(tmp_path / "j.npz")
    assert written.ids.to_list() == study.test["gene"]["id"].to_list()
    np.testing.assert_allclose(written, study.space.transform_joint(views), atol=1e-6)


def test_predictions_are_in_the_views_units_and_scored_honestly(study):
    values, scores = study.space.predict({"gene": study.test["gene"]}, "lipid")
    truth = study.test["lipid"]
    assert values.columns == truth.columns
    assert values["id"].equals(truth["id"])
    test_scores = r2_score(truth.drop("id"), values.drop("id"), multioutput="raw_values")
    assert test_scores[0] > 0.85
    np.testing.assert_allclose(scores["r2"], test_scores, atol=0.15)
    ridge = RidgeCV(np.logspace(-2, 5, 15)).fit(
        study.train["gene"].drop("id"), study.train["lipid"].drop("id")
    )
    assert test_scores.mean() >= r2_score(truth.drop("id"), ridge.predict(study.test["gene"].drop("id")))


def test_each_item_uses_the_views_that_it_has(study):
    gene, protein = study.test["gene"], study.test["protein"]
    values, scores = study.space.predict({"gene": gene[:70], "protein": protein[30:]}, "lipid")
    gene_values, gene_scores = study.space.predict({"gene": gene}, "lipid")
    both_values, _ = study.space.predict({"gene": gene, "protein": protein}, "lipid")
    np.testing.assert_allclose(values[:30].drop("id"), gene_values[:30].drop("id"), rtol=1e-6)
    np.testing.assert_allclose(values[30:70].drop("id"), both_values[30:70].drop("id"), rtol=1e-6)
    assert scores["r2"][1] > gene_scores["r2"][1]


def test_noise_is_predicted_by_its_mean():
    rng = np.random.default_rng(0)
    views = {"a": rng.normal(size=(40, 120)), "b": rng.normal(size=(40, 21))}
    views["b"][:, 0] = 7
    space = comodal.fit(views, method="linear", dim=2)
    values, scores = space.predict({"a": np.vstack([rng.normal(size=(9, 120)), np.full(120, np.nan)])}, "b")
    assert -0.15 < scores["r2"].mean() < 0.02
    assert scores["r2"][0] is None
    assert values["1"].to_list() == [7] * 9 + [None]


@pytest.mark.parametrize("convert", [np.asarray, lambda rows: sparse.csr_array(rows.clip(0))])
def test_wide_views_are_predicted_from_few_components(convert):
    train, test = make_views(600, (700, 300), noise=1)
    train, test = ({name: convert(rows) for name, rows in part.items()} for part in (train, test))
    space = comodal.fit(train, method="linear", dim=8)
    values, scores = space.predict({"a": test["a"]}, "b")
    test_score = r2_score(np.asarray(comodal.View(test["b"])), values)
    assert test_score > 0.55
    assert scores["r2"].mean() == pytest.approx(test_score, abs=0.05)


def test_an_updated_space_predicts():
    train, test = make_views()
    aligner = comodal.Aligner(dim=6)
    for rows in (slice(200), slice(200, None)):
        aligner.partial_fit({name: values[rows] for name, values in train.items()})
    assert r2_score(test["b"], aligner.space_.predict({"a": test["a"]}, "b").values) > 0.9


def test_the_command_predicts_from_the_model_file(study, tmp_path, cli):
    study.space.save(tmp_path / "study.comodal")
    views = {"gene": study.test["gene"]}
    command = ["transform", tmp_path / "study.comodal", *write_tables(views, tmp_path), "--predict", "lipid"]
    assert cli(*command, "-o", tmp_path / "p.csv").out.split()[:3] == ["feature", "r2", "lipid0"]
    assert "--force" in cli(*command, "-o", tmp_path / "p.csv", fails=True).err
    cli(*command, "-o", tmp_path / "p.npz", "--scores", tmp_path / "scores.csv")
    values, scores = study.space.predict(views, "lipid")
    assert pl.read_csv(tmp_path / "p.csv").equals(values)
    assert pl.read_csv(tmp_path / "scores.csv").equals(scores)
    np.testing.assert_allclose(comodal.read_view(tmp_path / "p.npz"), values.drop("id"), rtol=1e-6)


def test_the_target_must_be_another_view(study):
    with pytest.raises(ComodalError, match="give only the other views"):
        study.space.predict(study.test, "lipid")
    with pytest.raises(ComodalError, match="lipid"):
        study.space.predict({"gene": study.test["gene"]}, "lipids")
