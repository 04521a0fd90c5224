"""Regressing out covariates, leaving out columns, and columns that two views both hold."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import comodal
from comodal.cli.main import run_command
from comodal.errors import ComodalError
from comodal.fitting.options import FitOptions
from comodal.fitting.pipeline import to_fit_inputs
from comodal.fitting.preparation import ScaledViewReader, build_training_set


def make_study(seed, item_count=80, widths=(60, 50), signal=0.0):
    """Return two tables with batch and age effects, related by `signal` beyond those, and the covariates."""
    rng = np.random.default_rng(seed)
    ids = [f"s{index}" for index in range(item_count)]
    batch, age = rng.permutation(item_count) % 10, rng.normal(50, 10, item_count)
    factors = np.column_stack([np.eye(10)[batch] * 3, age / 10, signal * rng.normal(size=(item_count, 6))])
    views = {}
    for name, width in zip("ab", widths, strict=True):
        values = factors @ rng.normal(size=(17, width)) + rng.normal(size=(item_count, width))
        views[name] = pl.DataFrame(values, [f"{name}{index}" for index in range(width)]).with_columns(
            id=pl.Series(ids)
        )
    return views, pl.DataFrame({"id": ids, "batch": batch, "age": age}).sample(
        fraction=1, shuffle=True, seed=0
    )


@pytest.fixture(scope="module")
def study():
    views, covariates = make_study(0, 240, (20, 15), signal=1)
    training_views = {name: table[:160] for name, table in views.items()}
    space = comodal.fit(training_views, covariates=covariates, method="linear")
    return space, {name: table[160:] for name, table in views.items()}, covariates


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_batch_effect_does_not_align_views(seed):
    views, covariates = make_study(seed)
    assert not comodal.fit(views, covariates=covariates, method="linear").record["held_out"]["aligned"]
    assert seed or comodal.fit(views, method="linear").record["held_out"]["aligned"]


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_training_residuals_are_uncorrelated_and_keep_the_cross_products(to_matrix):
    rng = np.random.default_rng(0)
    covariates = pl.DataFrame({"batch": np.arange(40) % 4, "age": rng.normal(size=40)})
    views = {"a": to_matrix(np.eye(40)), "b": rng.normal(size=(40, 5))}
    training_set = build_training_set(to_fit_inputs(views, None, None, covariates=covariates), FitOptions())
    _, pairing, _ = training_set.source_items
    reader = ScaledViewReader(training_set.source_views, training_set.scalers)
    scaled = training_set.load_items().rows["a"].values
    assert len(scaled) == pairing.size - 5
    # The residuals of the identity are the residual operator itself, up to a shift that the fit removes.
    operator = (scaled - scaled.mean(axis=0)) / reader.scalers["a"].scale
    np.testing.assert_allclose(operator @ operator.T, np.eye(35) - 1 / 35, atol=1e-5)
    design = np.column_stack([np.eye(4)[covariates["batch"]], covariates["age"]])
    np.testing.assert_allclose(operator @ design, 0, atol=1e-5)


def test_later_rows_lose_their_least_squares_effects(study, tmp_path):
    space, test_views, covariates = study
    space.save(tmp_path / "space.comodal")
    views, _ = make_study(0, 240, (20, 15), signal=1)
    table = views["a"].join(covariates, "id", maintain_order="left")
    design = np.column_stack([np.eye(10)[table["batch"]], table["age"]])
    values = views["a"].drop("id").to_numpy()
    coefficients = np.linalg.lstsq(design[:160], values[:160])[0]
    corrected = (values - (design - design[:160].mean(axis=0)) @ coefficients)[160:]
    vectors = comodal.load(tmp_path / "space.comodal").transform("a", test_views["a"], covariates=covariates)
    np.testing.assert_allclose(vectors, space.transform("a", corrected, check_inputs=False), atol=1e-4)
    assert space.evaluate(test_views, covariates=covariates)["R@1"][-1] > 80


def test_absent_and_new_covariates_are_reported(study, caplog, tmp_path):
    space, test_views, covariates = study
    space.transform("a", test_views["a"])
    assert "not corrected for 'age', 'batch'" in caplog.text
    space.transform("a", test_views["a"], covariates=covariates.with_columns(batch=pl.lit("new")))
    assert "80 rows have a missing or new 'batch'" in caplog.text
    with pytest.raises(ComodalError, match="no column 'age'"):
        space.transform("a", test_views["a"], covariates=covariates.drop("age"))
    with pytest.raises(ComodalError, match="has ids, but the covariates has none"):
        space.transform("a", test_views["a"], covariates=covariates.drop("id"))
    with pytest.raises(ComodalError, match="takes no covariates"):
        space.export(tmp_path)
    with pytest.raises(ComodalError, match="--updatable"):
        comodal.fit(test_views, covariates=covariates, updatable=True)


def test_the_order_of_rows_and_covariates_does_not_matter(study):
    _, views, covariates = study
    first = comodal.fit(views, covariates=covariates, method="linear")
    reversed_views = {name: table.reverse() for name, table in views.items()}
    second = comodal.fit(reversed_views, covariates=covariates.select("age", "batch", "id"), method="linear")
    vectors = [space.transform("a", views["a"], covariates=covariates) for space in (first, second)]
    np.testing.assert_allclose(*vectors, atol=1e-3)


def test_columns_in_both_views_are_left_out_or_reported(caplog):
    rng = np.random.default_rng(0)
    shared = {"batch": rng.integers(5, size=100), "age": rng.normal(50, 10, 100)}
    views = {name: pl.DataFrame(rng.normal(size=(100, 4))).with_columns(**shared) for name in "ab"}
    views["b"] = views["b"].rename({"age": "years"})
    space = comodal.fit(views, method="linear")
    assert "'a' and 'b' hold the same values in column 'batch', column 'age'" in caplog.text
    assert not space.record["held_out"]["aligned"]
    assert space.transform("a", views["a"]).shape == (100, space.dim)
    with pytest.raises(ComodalError, match="columns that two views both hold"):
        space.transform("a", views["a"].to_numpy())
    assert space.transform("a", views["a"].select(space.columns["a"]).to_numpy()).shape == (100, space.dim)
    comodal.fit({name: table.to_numpy() for name, table in views.items()}, method="linear")
    assert "column 5, column 6, which are enough to align them" in caplog.text


def test_the_commands_take_covariates_and_excluded_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    views, covariates = make_study(1, widths=(6, 5))
    covariates.with_columns(site=pl.format("s{}", pl.col("batch") % 2)).write_csv("covariates.csv")
    views["a"].join(covariates, "id").write_csv("a.csv")
    views["b"].write_csv("b.csv")
    options = "--covariates covariates.csv --exclude-column b=b0,b4"
    assert run_command(f"fit a=a.csv b=b.csv --method linear -o s.comodal {options}".split()) == 0
    output = capsys.readouterr().out
    assert "age, batch (10 categories), site (2 categories)" in output
    assert "do not align" in output
    columns = comodal.load("s.comodal").columns
    assert columns == {"a": tuple(f"a{index}" for index in range(6)), "b": ("b1", "b2", "b3")}
    assert run_command(f"transform s.comodal b=b.csv -o b.npz {options}".split()) == 0


def test_batches_that_differ_in_variance_do_not_align_views(caplog):
    rng = np.random.default_rng(0)
    covariates = pl.DataFrame({"batch": np.arange(150) % 4})
    views = {name: rng.normal(size=(150, 20)) * 2.0 ** covariates.to_numpy() for name in "ab"}
    space = comodal.fit(views, covariates=covariates)
    assert not space.record["held_out"]["aligned"]
    assert comodal.explain(space)["p_value"].min() > 0.05
    assert comodal.fit(views, covariates=covariates, method="kernel").record["held_out"]["aligned"]
    assert "--method kernel may still align batches" in caplog.text


@pytest.mark.parametrize(
    ("cells", "category_count"),
    [
        (np.arange(100) % 25, 25),
        (np.r_[np.arange(99) // 3, 33], 33),
        (np.random.default_rng(0).integers(18, 90, 100), 0),
        (np.r_[np.arange(96) % 32, 40:44].astype(str), 32),
    ],
    ids=["many batches", "a batch of one", "ages", "declared as text"],
)
def test_integer_codes_are_categories(cells, category_count):
    views = {name: np.random.default_rng(ord(name)).normal(size=(100, 3)) for name in "ab"}
    space = comodal.fit(views, covariates=pl.DataFrame({"x": cells}))
    assert space.covariates["a"].count_categories() == {"x": category_count}


def test_a_column_in_other_units_is_reported(caplog):
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 100)
    views = {name: pl.DataFrame(rng.normal(size=(100, 4))) for name in "ab"}
    comodal.fit(views, method="linear")
    assert "different units" not in caplog.text
    views = {"a": views["a"].with_columns(age=age), "b": views["b"].with_columns(months=12 * age + 9)}
    comodal.fit(views, method="linear")
    assert "'a' and 'b' hold column 'age' in different units" in caplog.text


def test_a_transposed_table_is_refused_with_its_option(study):
    space, views, _ = study
    transposed = views["a"].transpose(include_header=True, header_name="id", column_names="id")
    with pytest.raises(ComodalError, match="--layout a=transposed"):
        space.transform("a", transposed)


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("cells", [[1] + [0] * 79, ["rare"] + ["common"] * 79], ids=["numeric", "text"])
def test_a_covariate_value_of_one_item_gets_no_coefficients(cells, row_count, caplog):
    views, _ = make_study(0, widths=(6, 5))
    covariates = views["b"].select("id").with_columns(flag=pl.Series(cells))
    if row_count == 2:
        views = {
            name: pl.concat([table, table[:1].with_columns(pl.exclude("id") + 1)])
            for name, table in views.items()
        }
    space = comodal.fit(views, covariates=covariates, method="linear")
    assert "left out 1 items" in caplog.text
    np.testing.assert_allclose(space.covariates["a"].coefficients, 0, atol=1e-6)


def test_an_item_that_becomes_alone_in_its_category_is_left_out(caplog):
    views, _ = make_study(0, widths=(6, 5))
    columns = {"site": ["rare"] * 2 + ["common"] * 78, "age": [None, *np.linspace(20, 60, 79)]}
    space = comodal.fit(views, covariates=pl.DataFrame({"id": views["a"]["id"], **columns}), method="linear")
    assert "left out 2 items" in caplog.text
    assert space.covariates["a"].count_categories() == {"age": 0, "site": 1}


def test_numeric_columns_that_start_with_a_covariate_name_are_kept():
    rng = np.random.default_rng(0)
    columns = ("dose=0", "dose=1", "weight")
    table = pl.DataFrame(rng.normal(size=(30, 4)), [*columns, "dose"])
    views = {"a": table, "b": rng.normal(size=(30, 3))}
    assert comodal.fit(views, covariates=table.select("dose")).columns["a"] == columns


def test_covariates_in_an_object_array_file_are_refused(tmp_path):
    np.save(tmp_path / "batches.npy", np.array(["x", "y"] * 15, object))
    views = {name: np.random.default_rng(ord(name)).normal(size=(30, 3)) for name in "ab"}
    with pytest.raises(ComodalError, match=r"batches\.npy holds Python objects"):
        comodal.fit(views, covariates=tmp_path / "batches.npy")
