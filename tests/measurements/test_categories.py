"""Text columns as a view, and matching a later table's columns by name."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import comodal
from comodal.errors import ComodalError


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    design = pl.DataFrame(
        {
            "id": [f"m{index}" for index in range(90)],
            "diet": rng.choice(["fish", "sun", "ref", "None", "lin"], 90),
            "site": rng.choice(["a", "b", "c", "d"], 90),
        }
    )
    indicators = design.drop("id").to_dummies().to_numpy()
    values = indicators @ rng.normal(size=(9, 12)) + 0.3 * rng.normal(size=(90, 12))
    return design, pl.DataFrame(values).with_columns(id=design["id"])


@pytest.fixture(scope="module")
def space(tables):
    return comodal.fit({"design": tables[0], "gene": tables[1]}, method="linear")


def test_a_table_of_text_equals_pandas_dummies(tables, tmp_path):
    design = tables[0].with_columns(note=pl.format("sample {}", "id"))
    design.write_csv(tmp_path / "design.csv")
    expected = pd.get_dummies(design.to_pandas()[["diet", "site"]], prefix_sep="=")
    for source in (tmp_path / "design.csv", design, design.to_pandas().astype({"diet": "category"})):
        view = comodal.read_view(source)
        assert view.columns == tuple(expected.columns)
        np.testing.assert_array_equal(view, expected)


def test_text_joins_numbers_only_by_name(tables):
    table = tables[0].with_columns(age=np.arange(90.0))
    assert comodal.read_view(table).columns == ("age",)
    view = comodal.read_view(table, vector_column="site,age")
    assert view.columns == ("age", "site=a", "site=b", "site=c", "site=d")
    np.testing.assert_array_equal(np.asarray(view)[:, 1], table["site"] == "a")


def test_later_rows_may_lack_categories_or_have_new_ones(tables, space, caplog):
    assert space.record["held_out"]["aligned"]
    expected = space.transform("design", tables[0])
    np.testing.assert_allclose(space.transform("design", tables[0][:1]), expected[:1], atol=1e-5)
    space.transform("design", tables[0][:3].with_columns(site=pl.lit("e")))
    assert "'site=e'" in caplog.text


def test_an_absent_column_is_named(tables, space):
    with pytest.raises(ComodalError, match="no column 'column_3'"):
        space.transform("gene", tables[1].drop("column_3"))
    with pytest.raises(ComodalError, match="no column 'site'"):
        space.transform("design", tables[0].drop("site"))


def test_categories_that_differ_only_in_case_are_reported(caplog):
    assert comodal.read_view(pl.DataFrame({"site": ["north", "North", "south"] * 4})).width == 3
    assert "both 'North' and 'north'" in caplog.text


def test_rare_categories_are_not_stored(tmp_path):
    patients = pl.DataFrame(
        {"patient": [f"MRN{index % 100}" for index in range(120)], "sex": ["f", "m"] * 60}
    )
    gene = np.random.default_rng(0).normal(size=(120, 6))
    comodal.fit({"patients": patients, "gene": gene}, method="linear").save(tmp_path / "space.comodal")
    space = comodal.load(tmp_path / "space.comodal")
    assert space.columns["patients"] == ("sex=f", "sex=m")
    assert "MRN" not in str(space.record)
    expected = space.transform("patients", patients.drop("patient"))
    np.testing.assert_allclose(space.transform("patients", patients), expected, atol=1e-6)
    with pytest.raises(ComodalError, match="no category with 5 or more paired items"):
        comodal.fit({"patients": patients.drop("sex"), "gene": gene})


def test_a_category_of_one_item_does_not_predict_its_paired_row():
    design = pl.DataFrame({"diet": ["rare"] + ["fish", "sun"] * 30})
    gene = np.random.default_rng(0).normal(0, 0.1, (61, 6)) + (design["diet"] == "fish").to_numpy()[:, None]
    gene[0] = [3, -3] * 3
    space = comodal.fit({"design": design, "gene": gene}, method="linear")
    assert space.columns["design"] == ("diet=fish", "diet=sun")
    values, _ = space.predict({"design": design}, "gene")
    np.testing.assert_allclose(values.row(0), gene.mean(axis=0), atol=0.2)
