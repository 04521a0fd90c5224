"""Views that already share a space keep at least their plain cosine."""

import numpy as np
import pytest

import comodal
from comodal.compute.linalg import normalize_rows


def make_shared_views(row_count, *, width=300, noise=2.0, seed=0):
    rng = np.random.default_rng(seed)
    latent = rng.standard_normal((row_count, width))
    return {view: latent + noise * rng.standard_normal(latent.shape) for view in "ab"}


def select_rows(views, rows):
    return {view: vectors[rows] for view, vectors in views.items()}


def compute_scores(space, views):
    return space.transform("a", views["a"]) @ space.transform("b", views["b"]).T


def measure_recalls(space, views):
    return space.evaluate(views).select("mean_recall", "cosine_mean_recall").row(-1)


@pytest.mark.parametrize("settings", [{}, {"method": "linear"}, {"updatable": True}, {"scaling": "standard"}])
def test_few_pairs_give_exactly_the_plain_cosine(settings, tmp_path):
    views = make_shared_views(140)
    comodal.fit(select_rows(views, slice(40)), tmp_path / "space.comodal", **settings)
    space, test = comodal.load(tmp_path / "space.comodal"), select_rows(views, slice(40, None))
    expected = normalize_rows(test["a"]) @ normalize_rows(test["b"]).T
    np.testing.assert_allclose(compute_scores(space, test), expected, atol=1e-5)
    assert "hub strength" not in space.record["chosen"]


def test_offsets_and_noisy_directions_are_corrected():
    views = make_shared_views(600, width=100, noise=1.0)
    rng = np.random.default_rng(1)
    for vectors in views.values():
        vectors[:, :3] += 6 * rng.standard_normal((600, 3))
        vectors += rng.standard_normal(100)
    space = comodal.fit(select_rows(views, slice(100)), scaling="raw")
    recall, cosine_recall = measure_recalls(space, select_rows(views, slice(100, None)))
    assert "start" in space.record["chosen"]
    assert recall > cosine_recall + 20


def test_cca_replaces_an_identity_that_is_clearly_worse():
    views = make_shared_views(500, width=24, noise=0.3)
    views["b"][:, :9] *= -1
    space = comodal.fit(views, method="linear")
    assert "start" not in space.record["chosen"]
    assert space.record["held_out"]["mean_recall"] > 99


def test_equal_widths_alone_do_not_select_the_identity():
    views = make_shared_views(30, width=64)
    views["b"] = views["b"][:, ::-1]
    assert "start" not in comodal.fit(views, method="linear").record["chosen"]


def test_a_third_view_leaves_the_shared_pair_intact():
    views = make_shared_views(160)
    views["c"] = views["a"][:, :20] + views["b"][:, :20]
    space = comodal.fit(select_rows(views, slice(60)), method="linear")
    test = select_rows(views, slice(60, None))
    recall, cosine_recall = measure_recalls(space, {view: test[view] for view in "ab"})
    assert recall >= cosine_recall - 1
    assert space.evaluate({view: test[view] for view in "ac"})["mean_recall"][-1] > 15


@pytest.mark.parametrize("dim", [200, 320])
def test_requested_dimension_is_met(dim):
    views = make_shared_views(140, noise=1.0)
    space = comodal.fit(select_rows(views, slice(40)), dim=dim)
    assert space.dim == dim
    assert measure_recalls(space, select_rows(views, slice(40, None)))[0] > 99


def test_an_update_keeps_vectors_outside_the_span_of_the_rows(tmp_path):
    views, path = make_shared_views(100), tmp_path / "space.comodal"
    before = comodal.fit(select_rows(views, slice(30)), path, updatable=True).transform("a", views["a"][60:])
    after = comodal.fit(select_rows(views, slice(30, 60)), path, update=True).transform("a", views["a"][60:])
    assert np.vecdot(before, after).min() > 0.99


def test_a_fixed_shrinkage_requests_cca():
    assert "start" not in comodal.fit(make_shared_views(40), method="linear", shrinkage=1).record["chosen"]


@pytest.mark.parametrize(("pair_count", "mismatched_count"), [(40, 24), (200, 160)])
def test_mismatched_pairs_do_not_hide_a_shared_space(pair_count, mismatched_count):
    views = make_shared_views(pair_count + 200)
    views["b"][:mismatched_count] = np.roll(views["b"][:mismatched_count], 1, axis=0)
    space = comodal.fit(select_rows(views, slice(pair_count)), method="linear")
    recall, cosine_recall = measure_recalls(space, select_rows(views, slice(pair_count, None)))
    assert recall > cosine_recall - 1


def test_a_shared_space_is_aligned_at_the_minimum_pair_count():
    assert comodal.fit(make_shared_views(10, noise=1.0)).record["held_out"]["aligned"]


@pytest.mark.parametrize("pair_count", [12, 20])
def test_an_offset_is_removed_at_few_pairs(pair_count):
    views = make_shared_views(pair_count + 400, noise=1.0)
    views["a"] += 3 * np.random.default_rng(1).standard_normal(300)
    space = comodal.fit(select_rows(views, slice(pair_count)))
    assert space.record["chosen"]["centring"] == 1
    assert measure_recalls(space, select_rows(views, slice(pair_count, None)))[0] > 99
