"""The contract that every registered fitting method must meet."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
from planted import make_views, measure_recall

import comodal
from comodal import ComodalError
from comodal.fitting.methods.registry import METHODS

FAST_ALIGNXPERT = {"steps": 20, "stress_weight": 1.0, "regularization": 0.0, "batch_size": 64}
METHOD_SETTINGS = {
    "auto": {},
    "linear": {"method": "linear"},
    "kernel": {"method": "kernel", "landmarks": 48},
    "map": {"into": "a"},
    "ridge": {"method": "ridge", "into": "a"},
    "alignxpert": {"method": "alignxpert", "alignxpert": FAST_ALIGNXPERT},
}


@pytest.fixture(params=list(METHODS))
def fit(request):
    settings = METHOD_SETTINGS.get(request.param, {"method": request.param})
    return partial(comodal.fit, **settings)


def test_retrieves_planted_pairs_and_round_trips_through_a_file(fit, tmp_path):
    train, test = make_views()
    space = fit(train)
    assert measure_recall(space, test) > 85
    assert space.record["held_out"]["aligned"] and not space.record["held_out"]["collapsed"]
    space.save(tmp_path / "space.comodal")
    vectors = comodal.load(tmp_path / "space.comodal").transform("b", test["b"])
    assert vectors.dtype == np.float32 and vectors.shape == (150, space.dim)
    np.testing.assert_array_equal(vectors, space.transform("b", test["b"]))
    np.testing.assert_allclose(space.transform("b", test["b"][3]), vectors[3], atol=1e-4)


def test_three_views_with_missing_rows(fit):
    train, test = make_views(widths=(20, 14, 9))
    rng = np.random.default_rng(1)
    for rows in train.values():
        rows[rng.random(len(rows)) < 0.3] = np.nan
    assert measure_recall(fit(train), test) > 75


def test_order_of_rows_does_not_matter(fit):
    train, test = make_views()
    order = np.random.default_rng(1).permutation(400)
    first, second = fit(train), fit({view: rows[order] for view, rows in train.items()})
    np.testing.assert_allclose(first.transform("b", test["b"]), second.transform("b", test["b"]), atol=1e-5)


def test_unrelated_views_are_reported_as_unaligned(fit, caplog):
    train, _ = make_views()
    space = fit({"a": train["a"], "b": train["b"][::-1]})
    assert not space.record["held_out"]["aligned"]
    assert "do not align" in caplog.text


def test_extreme_scales_constant_columns_and_zero_rows(fit):
    train, test = make_views(60, widths=(300, 14))
    for views in (train, test):
        rows = views["b"].astype(np.float64)
        views["b"] = np.hstack([rows * 1e-20 + 3e-15, rows[:, :3] * 1e25, np.full((len(rows), 2), 0.1)])
    train["a"][:2] = 0
    assert measure_recall(fit(train), test) > 50


def test_a_constant_view_fits_and_does_not_align(fit):
    train, test = make_views(50)
    space = fit({"a": train["a"], "b": np.ones((50, 4))})
    assert not space.record["held_out"]["aligned"]
    assert np.isfinite(space.transform("a", test["a"])).all()


def test_very_wide_and_sparse_views(fit):
    train, test = make_views(120, widths=(12, 6000), noise=1)
    for views in (train, test):
        views["b"] = scipy.sparse.csr_array(np.where(np.abs(views["b"]) > 5, views["b"], 0))
    assert measure_recall(fit(train), test) > 40


def test_holds_no_training_row(fit):
    train, _ = make_views(60)
    space = fit(train)
    assert space.state is None
    for view, references in space.reference_centroids.items():
        vectors = space.transform(view, train[view])
        assert np.linalg.norm(references.centroids[:, None] - vectors, axis=2).min() > 0.01
        projection = space.projections[view]
        for part in projection.parts:
            if part.landmarks is not None:
                points = projection.scaler(train[view]) @ part.basis
                assert np.linalg.norm(part.landmarks[:, None] - points, axis=2).min() > 0.01


def test_torch_path_gives_the_same_space(fit):
    train, test = make_views(500, widths=(300, 14, 9))
    assert measure_recall(fit(train, device="torch"), test) == pytest.approx(
        measure_recall(fit(train), test), abs=1
    )


@pytest.mark.parametrize("method", ["auto", "linear", "kernel", "alignxpert"])
@pytest.mark.parametrize("dim", [1, 3, 40])
def test_requested_dimension_is_used_even_above_the_rank(method, dim):
    train, test = make_views(100)
    assert comodal.fit(train, dim=dim, **METHOD_SETTINGS[method]).transform("a", test["a"]).shape == (
        150,
        dim,
    )


@pytest.mark.parametrize(
    ("corrupt_views", "message"),
    [
        (lambda views: {"a": views["a"]}, "two or more"),
        (lambda views: {**views, "b": views["b"][:-1]}, "'b' has 399 rows"),
        (lambda views: {view: rows[:9] for view, rows in views.items()}, "too few pairs"),
        (lambda views: {view: np.tile(rows[:3], (20, 1)) for view, rows in views.items()}, "3 distinct"),
        (lambda views: {**views, "b": np.where(views["b"] == views["b"][7, 2], np.inf, views["b"])}, "row 7"),
        (lambda views: {**views, "b": views["b"] * np.nan}, "no pairs"),
    ],
)
def test_invalid_views_raise(corrupt_views, message):
    with pytest.raises(ComodalError, match=message):
        comodal.fit(corrupt_views(make_views()[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "liner"}, "choose from"),
        ({"dim": 0}, "dim must"),
        ({"method": "ridge"}, "--into"),
        ({"method": "ridge", "into": "z"}, "unknown view 'z'"),
        ({"method": "kernel", "updatable": True}, "only a linear"),
        ({"shrinkage": float("nan")}, "shrinkage must"),
        ({"scaling": {"a": "big"}}, "unknown scaling"),
        ({"dimension": 3}, "unknown setting"),
        ({"validation": 0.9}, "at most 0.5"),
        ({"method": "alignxpert", "alignxpert": {"epochs": 0}}, "epochs must"),
        ({"alignxpert": {"epochs": 3}}, "--method alignxpert"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ComodalError, match=message):
        comodal.fit(make_views()[0], **settings)
