"""Each method against an outside answer."""

import sys
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from planted import make_views, measure_recall
from scipy.linalg import eigh, orthogonal_procrustes, subspace_angles
from scipy.spatial.distance import cdist, pdist
from sklearn.cross_decomposition import CCA
from sklearn.linear_model import Ridge

import comodal
from comodal.compute.devices import CPU
from comodal.compute.linalg import approximate_top_eigenpairs, compute_inverse_root
from comodal.fitting.methods.alignxpert_loss import build_batch, compute_loss
from comodal.fitting.methods.alignxpert_training import compute_nearest_rotation
from comodal.fitting.methods.registry import METHODS, MethodEntry
from comodal.fitting.model_selection import build_candidate
from comodal.spaces.projection import ProjectionPart


def project_onto_axes(space, view, rows, axis_count):
    """Return coordinates on the first shared axes, before rows are normalised."""
    projection = space.projections[view]
    (part,) = projection.parts
    return replace(part, length=None)(projection.scaler(rows))[:, :axis_count]


def compute_min_correlation(actual, expected):
    """Return the smallest absolute correlation between corresponding columns."""
    return min(abs(np.corrcoef(left, right)[0, 1]) for left, right in zip(actual.T, expected.T, strict=True))


def solve_cca_eigenproblem(cross, left_metric, right_metric, axis_count):
    """Solve [0 C; C' 0] w = r [L 0; 0 R] w, and return both views' top eigenvectors."""
    zeros = np.zeros_like(cross)
    between = np.block([[np.zeros_like(left_metric), cross], [cross.T, np.zeros_like(right_metric)]])
    within = np.block([[left_metric, zeros], [zeros.T, right_metric]])
    eigenvectors = eigh(between, within)[1][:, ::-1][:, :axis_count]
    return np.split(eigenvectors, [len(cross)])


def test_zero_shrinkage_equals_scikit_learns_cca():
    train, test = make_views(noise=2)
    space = comodal.fit(train, method="linear", shrinkage=0, dim=6)
    reference = CCA(5, max_iter=5000, tol=1e-12).fit(*(rows.astype(float) for rows in train.values()))
    for view, expected in zip(train, reference.transform(*test.values()), strict=True):
        assert compute_min_correlation(project_onto_axes(space, view, test[view], 5), expected) > 0.9999


@pytest.mark.parametrize("shrinkage", [0, 0.5])
def test_linear_equals_the_generalised_eigenproblem(shrinkage):
    train, test = make_views(noise=2)
    space = comodal.fit(train, method="linear", shrinkage=shrinkage, scaling="raw", dim=6)
    a, b = (rows - rows.mean(axis=0, dtype=float) for rows in train.values())
    metrics = [x.T @ x + shrinkage * (x**2).sum(axis=0).mean() * np.eye(x.shape[1]) for x in (a, b)]
    for view, weights in zip(train, solve_cca_eigenproblem(a.T @ b, *metrics, 5), strict=True):
        actual = project_onto_axes(space, view, test[view], 5)
        assert compute_min_correlation(actual, test[view] @ weights) > 0.9999


def test_unlimited_shrinkage_is_a_rotation():
    train, _ = make_views(widths=(6, 6), latent_dim=6)
    space = comodal.fit(train, method="linear", shrinkage=1e8, power=0, scaling="raw", dim=7)
    ratios = pdist(project_onto_axes(space, "a", train["a"], 6)) / pdist(train["a"])
    assert ratios.std() / ratios.mean() < 1e-3


def test_every_row_as_a_landmark_is_exact_kernel_cca():
    train, test = make_views(150, widths=(6, 5), latent_dim=3, nonlinear=True)
    norms = {view: np.sqrt(rows.var(axis=0).sum()) for view, rows in train.items()}
    train, test = (
        {view: views[view].astype(float) / norms[view] for view in views} for views in (train, test)
    )
    space = comodal.fit(train, method="kernel", landmarks=150, gamma=1.0, shrinkage=1.0, scaling="raw", dim=5)
    # Dual ridge kernel CCA (Hardoon et al. 2004), with the centred kernel's mean eigenvalue as the ridge.
    centring = np.eye(150) - 1 / 150
    kernels = [centring @ np.exp(-cdist(rows, rows, "sqeuclidean")) @ centring for rows in train.values()]
    metrics = [kernel @ kernel + np.trace(kernel) / 150 * kernel + 1e-9 * np.eye(150) for kernel in kernels]
    dual_weights = solve_cca_eigenproblem(kernels[0] @ kernels[1], *metrics, 4)
    for view, weights in zip(train, dual_weights, strict=True):
        expected = np.exp(-cdist(test[view], train[view], "sqeuclidean")) @ centring @ weights
        assert compute_min_correlation(project_onto_axes(space, view, test[view], 4), expected) > 0.999


def test_ridge_equals_scikit_learns_and_leaves_its_target_unchanged():
    train, test = make_views(noise=1)
    space = comodal.fit(train, method="ridge", into="a", shrinkage=0.5, scaling="raw")
    np.testing.assert_array_equal(space.transform("a", test["a"]), test["a"])
    mean_eigenvalue = train["b"].var(axis=0).mean() * 400
    deviations = Ridge(0.5 * mean_eigenvalue).fit(train["b"], train["a"]).predict(test["b"]) - train[
        "a"
    ].mean(axis=0)
    expected = train["a"].mean(axis=0) + space.record["chosen"]["gain"] * deviations
    np.testing.assert_allclose(space.transform("b", test["b"]), expected, atol=1e-3)


def test_auto_selects_the_kernel_only_if_it_scores_higher():
    train, test = make_views(600, widths=(8, 8), latent_dim=3, noise=0.05, nonlinear=True)
    space = comodal.fit(train)
    assert "kernel" in space.record["method"]
    assert measure_recall(space, test) > 30 + measure_recall(comodal.fit(train, method="linear"), test)
    assert comodal.fit(make_views(latent_dim=10, noise=0.01)[0]).record["method"] == "linear"


def test_views_connected_only_through_a_third_align():
    train, test = make_views(600, widths=(20, 14, 12))
    train["a"][:300] = train["c"][300:] = np.nan
    assert measure_recall(comodal.fit(train, method="linear"), {view: test[view] for view in "ac"}) > 85


def test_disconnected_views_raise():
    train, _ = make_views(widths=(5, 5, 5, 5))
    train["a"][:200] = train["b"][:200] = train["c"][200:] = train["d"][200:] = np.nan
    with pytest.raises(comodal.ComodalError, match="no item connects"):
        comodal.fit(train)


def test_a_noise_view_is_reported_and_does_not_degrade_the_others():
    train, test = make_views(noise=2)
    noise_view = np.random.default_rng(5).standard_normal((400, 60))
    space = comodal.fit({**train, "junk": noise_view}, method="linear")
    assert space.record["held_out"]["unaligned"] == ["junk"]
    assert measure_recall(space, test) > measure_recall(comodal.fit(train, method="linear"), test) - 3


def test_a_wide_view_with_more_rows_than_its_basis():
    train, test = make_views(1300, widths=(10, 4200), noise=3)
    assert measure_recall(comodal.fit(train, method="linear"), test) > 20


@pytest.mark.parametrize("kernel", ["cosine", "rbf", "polynomial"])
def test_alignxperts_loss_is_algorithm_one(kernel):
    rng = np.random.default_rng(0)
    rows = {view: rng.standard_normal((9, width)) / 2 for view, width in zip("abc", (4, 5, 6), strict=True)}
    weights = {view: rng.standard_normal((matrix.shape[1], 3)) / 2 for view, matrix in rows.items()}
    mapped = {view: rows[view] @ weights[view] for view in rows}
    reference_kernel = {
        "cosine": lambda x, y: x @ y / np.sqrt((x @ x) * (y @ y)),
        "rbf": lambda x, y: np.exp(-((x - y) @ (x - y)) / 2),
        "polynomial": lambda x, y: (x @ y + 1) ** 3 / np.sqrt((x @ x + 1) ** 3 * (y @ y + 1) ** 3),
    }[kernel]
    similarity = np.mean(
        [reference_kernel(mapped[a][i], mapped[b][i]) for a, b in combinations(rows, 2) for i in range(9)]
    )
    stress = sum(
        np.sqrt(((pdist(rows[v]) - pdist(mapped[v])) ** 2).sum() / (pdist(rows[v]) ** 2).sum()) for v in rows
    )
    rows, weights = (
        {view: torch.tensor(matrix) for view, matrix in arrays.items()} for arrays in (rows, weights)
    )
    present = dict.fromkeys(rows, torch.ones(9, dtype=torch.bool))
    fixed = {view: rows[view] @ weights[view][:, 2:] / 4 for view in rows}  # restored by a gain of 4
    batch = build_batch(rows, rows, fixed, present, torch.ones(9, dtype=torch.float64))
    trained = {view: matrix[:, :2] for view, matrix in weights.items()}
    value = compute_loss(batch, trained, dict.fromkeys(rows, torch.tensor(4.0)), kernel, 0.7)
    assert value.item() == pytest.approx(-similarity + 0.7 * stress)


def test_alignxpert_searches_dim_range_with_the_width_penalty():
    train, _ = make_views()
    options = {"steps": 10, "dim_range": (6, 24), "width_penalty": 5.0}
    space = comodal.fit(train, method="alignxpert", alignxpert=options)
    trace = space.record["dimension_search"]
    assert [row["dim"] for row in trace] == [6, 12, 24] and space.dim == 6
    assert trace[-1]["penalised"] == pytest.approx(trace[-1]["score"] - 5)


def test_a_collapse_is_reported(caplog):
    train, _ = make_views(widths=(30, 30), latent_dim=10, noise=4)
    options = {"as_printed": True, "learning_rate": 0.02}
    space = comodal.fit(train, method="alignxpert", dim=16, alignxpert=options)
    assert "effective rank" in space.record["held_out"]["collapsed"]
    assert "collapsed" in caplog.text


def test_compare_lists_every_method_and_fewer_pairs():
    train, _ = make_views(300, noise=3)
    space = comodal.fit(train, method="linear", compare=True, landmarks=64, alignxpert={"steps": 3})
    rows = space.record["comparison"]
    assert [row["method"] for row in rows] == [
        "linear", "kernel", "linear+kernel", "contrastive", "map into a", "map into b", "ridge into a",
        "ridge into b", "alignxpert", "linear", "linear",
    ]  # fmt: skip
    assert rows[0]["mean_recall"] == pytest.approx(space.record["held_out"]["mean_recall"])
    assert [row["pairs"] for row in rows[-2:]] == [121, 61]
    assert rows[0]["mean_recall"] > rows[-1]["mean_recall"]


def test_algebra_matches_its_definitions():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((400, 300)) * 0.9 ** np.arange(300)
    scatter = rows.T @ rows
    root = compute_inverse_root(scatter, 0.5)
    np.testing.assert_allclose(root.T @ (scatter + 0.5 * np.eye(300)) @ root, np.eye(300), atol=1e-9)
    eigenvectors = approximate_top_eigenpairs(scatter, 32, 1e-9, CPU)[1]
    assert subspace_angles(eigenvectors[:, :8], np.linalg.eigh(scatter)[1][:, -8:]).max() < 1e-4
    square = rng.standard_normal((7, 7))
    np.testing.assert_allclose(
        compute_nearest_rotation(square), orthogonal_procrustes(np.eye(7), square)[0], atol=1e-8
    )


def select_truncation(training_set, folds, options):
    """A minimal method: every view keeps its first five columns."""
    parts = {
        view: ProjectionPart(np.eye(width, 5, dtype=np.float32))
        for view, width in training_set.widths.items()
    }
    return build_candidate("truncation", folds, lambda fold: parts)


def test_one_registry_entry_adds_a_method_everywhere(cli, tmp_path, monkeypatch):
    module = SimpleNamespace(select_truncation=select_truncation)
    monkeypatch.setitem(sys.modules, "comodal.fitting.methods.truncation", module)
    monkeypatch.setitem(METHODS, "truncation", MethodEntry("truncation:select_truncation"))
    monkeypatch.delitem(METHODS, "alignxpert")
    monkeypatch.delitem(METHODS, "contrastive")
    monkeypatch.chdir(tmp_path)
    rows = make_views(60)[0]["a"]
    np.save("a.npy", rows)
    np.save("b.npy", rows[:, :8])
    assert comodal.Aligner("truncation").fit(rows, rows[:, :8]).score(rows, rows[:, :8]) > 0.9
    cli("fit", "a=a.npy", "b=b.npy", "--method", "truncation", "--compare", "-o", "space")
    assert [row["method"] for row in comodal.load("space").record["comparison"][-3:]] == ["truncation"] * 3


@pytest.mark.parametrize("seed", range(3))
def test_few_pairs_do_not_amplify_weak_principal_components(seed):
    rng = np.random.default_rng(seed)
    components = rng.standard_normal((420, 60)) * np.arange(1, 61) ** -0.7
    views = {"a": components, "b": components @ rng.standard_normal((60, 100))}
    space = comodal.fit({view: rows[:20] for view, rows in views.items()})
    assert measure_recall(space, {view: rows[20:] for view, rows in views.items()}) > 90
    assert space.record["chosen"]["scaling"]["a"] == "raw"
    assert space.dim >= 15


def test_few_pairs_still_standardize_columns_of_arbitrary_units():
    train, _ = make_views(20)
    train["a"] *= np.geomspace(1, 10, 20, dtype=np.float32)
    assert comodal.fit(train, method="linear").record["chosen"]["scaling"]["a"] == "standard"
