"""Raw counts, single-cell files, and scattered missing cells."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

import comodal
from comodal.cli.main import run_command
from comodal.errors import ComodalError
from comodal.fitting.measurements.counts import holds_counts
from comodal.io.inputs import to_labels


def make_counts(rng, factors, width, log_mean):
    log_rates = 0.4 * factors @ rng.normal(size=(factors.shape[1], width)) + rng.normal(log_mean, 1, width)
    return rng.poisson(np.exp(log_rates + rng.normal(0, 0.5, (len(factors), 1))))


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(150, 4))
    return {
        "rna": make_counts(rng, factors, 60, 1),
        "atac": sparse.csr_matrix(make_counts(rng, factors, 90, -2)),
    }


@pytest.fixture(scope="module")
def space(counts):
    return comodal.fit(counts, method="linear")


def test_counts_are_told_from_other_integers():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(200, 3))
    for log_mean in (-5, -1, 6):
        assert holds_counts(make_counts(rng, factors, 300, log_mean).astype(float))
    others = {
        "pixels": load_digits().data,
        "ratings": rng.integers(1, 6, (200, 300)) * (rng.random((200, 300)) < 0.02),
        "genotypes": rng.binomial(2, rng.uniform(0.05, 0.5, 300), (200, 300)),
        "one-hot": np.eye(300)[rng.integers(300, size=200)],
        "measurements": rng.normal(rng.uniform(100, 900, 300), 20, (200, 300)).round(),
    }
    assert [name for name, values in others.items() if holds_counts(values.astype(float))] == []


def test_normalisation_is_stored_and_ignores_depth_and_storage(counts, space, tmp_path):
    assert space.record["scalings"] == {"rna": "counts", "atac": "counts"}
    space.save(tmp_path / "space.comodal")
    loaded = comodal.load(tmp_path / "space.comodal")
    assert sparse.issparse(loaded.projections["atac"].scaler(counts["atac"]))
    for name, matrix in counts.items():
        other_form = matrix.toarray() if sparse.issparse(matrix) else sparse.csr_array(matrix)
        np.testing.assert_allclose(
            loaded.transform(name, 3 * other_form), space.transform(name, matrix), atol=1e-4
        )


def test_fractional_counts_are_reported_and_negative_ones_refused(counts, space, caplog):
    expected = space.transform("rna", counts["rna"][:7].sum(axis=0, keepdims=True))
    assert "fractional" not in caplog.text
    vectors = space.transform("rna", counts["rna"][:7].mean(axis=0, keepdims=True))
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    assert "fractional values, but 'rna' was fitted on raw counts" in caplog.text
    with pytest.raises(ComodalError, match="negative values, but 'rna' was fitted on raw counts"):
        space.transform("rna", counts["rna"] - counts["rna"].mean(axis=0))


def test_predicted_counts_are_non_negative_and_report_omitted_covariates(counts, caplog):
    covariates = np.arange(150) % 2
    space = comodal.fit(counts, covariates=covariates, method="linear")
    values, _ = space.predict({"atac": counts["atac"]}, "rna", covariates=covariates)
    assert values.to_numpy().min() == 0
    assert "omits the covariates' effects on 'rna'" in caplog.text


def test_onnx_normalises_counts(counts, space, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = counts["atac"].toarray().astype(np.float32)
    rows[0] = 0
    space.export(tmp_path)
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "atac.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(vectors, space.transform("atac", rows), atol=1e-4)


def test_single_cell_files_and_objects(counts, space, tmp_path, monkeypatch, capsys):
    anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
    monkeypatch.chdir(tmp_path)
    modalities = {name: anndata.AnnData(matrix) for name, matrix in counts.items()}
    for name, modality in modalities.items():
        modality.obs_names = [f"cell{index}" for index in range(150)]
        modality.var_names = [f"{name}{index}" for index in range(modality.n_vars)]
    modalities["rna"].obs = modalities["rna"].obs.assign(donor=[f"d{index % 15}" for index in range(150)])
    modalities["atac"].obs["lane"] = np.arange(150) % 3
    modalities["rna"].obsm["X_pca"] = np.ones((150, 2))
    cells = mudata.MuData(modalities)
    cells.write("cells.h5mu")
    modalities["rna"].write("rna.h5ad")
    expected = space.transform("rna", counts["rna"])
    for source in (cells, cells["rna"], "cells.h5mu", "rna.h5ad"):
        np.testing.assert_allclose(space.transform("rna", source), expected, atol=1e-5)
    assert comodal.read_view("rna.h5ad", vector_column="X_pca").width == 2
    assert comodal.read_view("rna.h5ad", exclude_column="rna1*").width == 49
    assert to_labels("cells.h5mu", label_column="donor").row(16) == ("cell16", "d1")
    with pytest.raises(ComodalError, match=r"modalities \['rna', 'atac'\], and not 'protein'"):
        comodal.fit({"rna": cells, "protein": cells})
    command = "fit rna=rna.h5ad atac=cells.h5mu --method linear -o s.comodal --groups cells.h5mu "
    command += "--group-column donor --covariates cells.h5mu --covariate-column lane"
    assert run_command(command.split()) == 0
    assert "lane (3 categories)" in capsys.readouterr().out
    (tmp_path / "damaged.h5ad").write_bytes((tmp_path / "rna.h5ad").read_bytes()[:2000])
    with pytest.raises(ComodalError, match=r"not a valid \.h5ad file"):
        comodal.read_view("damaged.h5ad")


def test_missing_cells_are_refused_or_imputed(tmp_path):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(200, 3))
    complete, other = (factors @ rng.normal(size=(3, 20)) + 0.3 * rng.normal(size=(200, 20)) for _ in "ab")
    is_missing = rng.random(complete.shape) < 0.2
    table = pl.DataFrame(np.where(is_missing, np.nan, complete))
    with pytest.raises(ComodalError, match=r"in column 'column_\d+'; fill missing cells with --impute"):
        comodal.fit({"a": table, "b": other})
    errors = np.asarray(comodal.read_view(table, impute=True)) - complete
    assert not errors[~is_missing].any()
    assert errors[is_missing].std() < 0.3 * complete.std()

    comodal.fit({"a": table[:150], "b": other[:150]}, tmp_path / "s.comodal", impute=True, updatable=True)
    space = comodal.fit({"a": table[150:], "b": other[150:]}, tmp_path / "s.comodal", update=True)
    vectors = space.transform("a", table)
    assert np.vecdot(vectors, space.transform("a", complete)).mean() > 0.98
    single_row = table[:1].select(reversed(table.columns))
    np.testing.assert_allclose(
        comodal.load(tmp_path / "s.comodal").transform("a", single_row), vectors[:1], atol=1e-5
    )


def test_counts_lose_the_quadratic_effect_of_a_numeric_covariate(counts):
    age = np.random.default_rng(0).normal(50, 10, 150)
    space = comodal.fit(counts, covariates=age, method="linear", dim=4)
    projection = space.projections["atac"]
    scaled = projection.scaler(counts["atac"]).toarray()
    effects = np.vander(age, 3) @ np.polyfit(age, scaled, 2) - scaled.mean(axis=0)
    expected = projection(counts["atac"], offsets=effects.astype(np.float32))
    np.testing.assert_allclose(space.transform("atac", counts["atac"], covariates=age), expected, atol=1e-4)
