from pathlib import Path

import numpy as np
import polars as pl
import pytest
from planted import make_views

import comodal
from comodal import ComodalError
from comodal.metrics.association import measure_association

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "v1"


def list_significant_axes(table):
    return table.filter(pl.col("p_value") < 0.05)["axis"].unique().sort().to_list()


def make_noise(row_count=40, seed=0):
    rng = np.random.default_rng(seed)
    return {"a": rng.normal(size=(row_count, 60)), "b": rng.normal(size=(row_count, 21))}


@pytest.mark.parametrize("part", [None, "train", "test"])
def test_the_planted_factors_are_the_significant_axes(study, part):
    table = comodal.explain(study.space, part and getattr(study, part), k=1)
    assert table.columns == ["axis", "correlation", "p_value", "view", "feature", "loading"]
    assert list_significant_axes(table)[:2] == [1, 2]
    assert table.filter(axis=1)["feature"].to_list() == ["gene0", "lipid0", "protein0"]
    assert table.filter(axis=2)["feature"].to_list() == ["gene1", "lipid1", "protein1"]
    assert table.filter(axis=4)["p_value"][0] > 0.05


def test_new_items_give_the_correlations_of_transform(study):
    views = {name: study.test[name] for name in ("gene", "lipid")}
    row = comodal.explain(study.space, views).filter(axis=2, view="lipid").row(1, named=True)
    gene, lipid = (study.space.transform(name, table)[:, 1] for name, table in views.items())
    assert row["correlation"] == pytest.approx(np.corrcoef(gene, lipid)[0, 1], abs=1e-3)
    assert row["loading"] == pytest.approx(np.corrcoef(views["lipid"][row["feature"]], lipid)[0, 1], abs=1e-3)


def test_the_order_of_rows_and_views_does_not_matter(study):
    reordered = {name: study.test[name].reverse() for name in reversed(study.test)}
    assert comodal.explain(study.space, reordered).equals(comodal.explain(study.space, study.test))


def test_training_correlations_of_noise_are_not_reported():
    views, other = make_noise(), make_noise(20, seed=1)
    space = comodal.fit(views, method="linear", dim=4)
    first_axes = [space.transform(name, rows)[:, 0] for name, rows in views.items()]
    assert np.corrcoef(*first_axes)[0, 1] > 0.7
    mixture = {name: np.vstack([views[name], other[name]]) for name in views}
    for data in (None, views, mixture):
        table = comodal.explain(space, data)
        assert table["correlation"].max() < 0.5
        assert not list_significant_axes(table)


def test_groups_are_held_out_together(tmp_path, cli):
    rng = np.random.default_rng(0)
    views = {name: rows.repeat(4, axis=0) for name, rows in make_noise(30).items()}
    views = {name: rows + 0.5 * rng.normal(size=rows.shape) for name, rows in views.items()}
    groups = np.arange(120) // 4
    paths = {name: tmp_path / f"{name}.npy" for name in views}
    for name, path in paths.items():
        np.save(path, views[name])
    space = comodal.fit(paths, groups=groups, method="linear", dim=4)
    assert not list_significant_axes(comodal.explain(space, paths))
    assert not list_significant_axes(comodal.explain(space, views, groups=groups))
    with pytest.raises(ComodalError, match="--groups"):
        comodal.explain(space, views)


def test_a_kernel_part_follows_the_linear_one():
    train, test = make_views(200, (8, 6), latent_dim=2, nonlinear=True)
    linear, kernel = (
        comodal.fit(train, method=method, dim=3, landmarks=landmarks)
        for method, landmarks in (("linear", None), ("kernel", 40))
    )
    for name, projection in kernel.projections.items():
        linear.projections[name] = type(projection)(
            projection.scaler, linear.projections[name].parts + projection.parts
        )
    for views in (train, test):
        table = comodal.explain(linear, views)
        assert table["axis"].max() == 6
        assert table.filter(axis=4)["correlation"][0] > 0.7 > table.filter(axis=1)["correlation"][0]


@pytest.mark.parametrize("group_size", [1, 4, 40])
def test_the_test_keeps_its_level_on_independent_views(group_size):
    rng = np.random.default_rng(0)
    groups = np.arange(120) // group_size
    rejection_count = 0
    for _ in range(100):
        views = [rng.normal(size=(120, 4))[groups] + rng.normal(size=(120, 4)) for _ in range(3)]
        views[0][:30] = views[1][:20] = np.nan
        rejection_count += measure_association(views, groups)[1].min() < 0.05
    assert 1 <= rejection_count <= 10


@pytest.mark.parametrize("name", ["linear", "kernel", "updatable"])
def test_a_format_1_space_lists_its_weights(name, cli):
    result = cli("explain", FORMAT_1 / f"{name}.comodal")
    assert "give its views" in result.err
    table = comodal.explain(FORMAT_1 / f"{name}.comodal")
    assert table["correlation"].is_null().all()
    assert table["loading"].abs().is_between(0, 1).all()


def test_the_command_prints_significant_axes_and_writes_all(study, tmp_path, cli):
    study.space.save(tmp_path / "study.comodal")
    result = cli("explain", tmp_path / "study.comodal", "-k", 1, "--axes", 1)
    assert [line.split()[4] for line in result.out.splitlines()[1:]] == ["gene0", "lipid0", "protein0"]
    cli("explain", tmp_path / "study.comodal", "-o", tmp_path / "axes.csv")
    assert pl.read_csv(tmp_path / "axes.csv").equals(comodal.explain(study.space))


def test_one_view_or_unrelated_ids_are_refused(study):
    with pytest.raises(ComodalError, match="two views"):
        comodal.explain(study.space, {"gene": study.test["gene"]})
    with pytest.raises(ComodalError, match="share 0 distinct items"):
        comodal.explain(study.space, {"gene": study.test["gene"], "lipid": study.train["lipid"]})
