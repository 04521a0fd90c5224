"""Batches, updates, merges and streams all equal one fit."""

import pickle

import numpy as np
import pytest
from planted import compute_cosines, make_views
from sklearn.datasets import load_digits

import comodal
from comodal import Aligner, ComodalError
from comodal.fitting import preparation, training_set
from comodal.fitting.items import ItemRows, ItemSet
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import FitInputs, build_training_set
from comodal.io.inputs import to_views


def slice_views(views, start, stop):
    return {view: rows[start:stop] for view, rows in views.items()}


def assert_same_space(first, second, test):
    assert first.record["items"] == second.record["items"]
    assert first.record["held_out"]["mean_recall"] == pytest.approx(
        second.record["held_out"]["mean_recall"], abs=0.05
    )
    np.testing.assert_allclose(first.transform("a", test["a"]), second.transform("a", test["a"]), atol=1e-3)
    np.testing.assert_allclose(compute_cosines(first, test), compute_cosines(second, test), atol=1e-4)


@pytest.mark.parametrize(("item_count", "widths"), [(500, (20, 14)), (9000, (20, 14, 6)), (200, (400, 14))])
def test_batches_and_merges_equal_one_fit(item_count, widths):
    train, test = make_views(item_count, widths, noise=2)
    train["b"] = train["b"] + np.linspace(50, 53, item_count, dtype=np.float32)[:, None]
    test["b"] = test["b"] + 51
    single_fit = comodal.fit(train, method="linear")
    batch_ranges = [
        (0, item_count // 2),
        (item_count // 2, item_count // 2 + 1),
        (item_count // 2 + 1, item_count),
    ]
    aligner = Aligner()
    for batch_range in batch_ranges:
        aligner.partial_fit(slice_views(train, *batch_range))
    assert_same_space(aligner.space_, single_fit, test)
    shards = [
        comodal.fit(slice_views(train, start, start + item_count // 4), updatable=True)
        for start in range(0, item_count, item_count // 4)
    ]
    assert_same_space(
        comodal.merge([shards[3], comodal.merge([shards[0], shards[2]]), shards[1]]), single_fit, test
    )
    assert len(aligner.space_.state["keys"]) == min(item_count, training_set.MAX_SAMPLE_ITEMS)


@pytest.mark.parametrize("item_count", [300, 600])
def test_real_digits_with_rare_columns_and_near_duplicates_equal_one_fit(item_count):
    views = dict(zip("ab", np.hsplit(load_digits().data, 2), strict=True))
    aligner = (
        Aligner()
        .partial_fit(slice_views(views, 0, item_count // 2))
        .partial_fit(slice_views(views, item_count // 2, item_count))
    )
    assert_same_space(
        aligner.space_,
        comodal.fit(slice_views(views, 0, item_count), method="linear"),
        slice_views(views, 1500, 1600),
    )


def test_a_later_batch_may_lack_a_view():
    train, test = make_views(600, (20, 14, 9))
    aligner = (
        Aligner()
        .partial_fit(slice_views(train, 0, 300))
        .partial_fit({view: train[view][300:] for view in "ba"})
    )
    train["c"][300:] = np.nan
    assert_same_space(aligner.space_, comodal.fit(train, method="linear"), test)


@pytest.mark.parametrize("settings", [{"method": "linear"}, {"method": "kernel", "landmarks": 64}])
def test_streaming_equals_fitting_in_memory(settings, monkeypatch):
    train, test = make_views(700, noise=2)
    loaded = comodal.fit(train, **settings)
    monkeypatch.setattr(preparation, "_MAX_IN_MEMORY_VALUES", 1000)
    monkeypatch.setattr(preparation, "_SCAN_ROWS", 90)
    monkeypatch.setattr(training_set, "_TASK_ROWS", 70)
    assert_same_space(comodal.fit(train, **settings), loaded, test)


def test_moments_stay_accurate_over_a_billion_rows():
    rng = np.random.default_rng(0)
    rows = 1e6 + rng.standard_normal((1000, 300))
    data = build_training_set(FitInputs(to_views({"a": rows, "b": rows[:, :3]})), FitOptions(scaling="raw"))
    total = data.moments
    for _ in range(20):
        total += total
    total = total + data.moments - data.moments
    assert total.get_weight("a", "b") > 1e9
    variances = total.compute_variances("a") / data.scalers["a"].scale ** 2
    np.testing.assert_allclose(variances, rows.var(axis=0), rtol=1e-5)


def test_moments_equal_the_literal_sum_over_pairs():
    rng = np.random.default_rng(0)
    row_items = {"a": [0, 0, 1, 3], "b": [0, 1, 1, 1, 2], "c": [0, 2, 3]}
    rows = {
        view: ItemRows(
            rng.standard_normal((len(items), 2)),
            np.array(items),
            1 / np.bincount(items)[items],
            np.array(items),
            np.array(items),
        )
        for view, items in row_items.items()
    }
    weights = np.array([1.0, 2.0, 0.5, 3.0])
    moments = Moments.from_items(ItemSet(rows, weights, np.arange(4), np.arange(4)))
    for a, b in [("a", "b"), ("c", "a"), ("b", "b")]:
        expected = np.zeros((3, 3))
        for i, (x, item, row_weight, *_) in enumerate(zip(*rows[a], strict=True)):
            for j, (y, other, other_weight, *_) in enumerate(zip(*rows[b], strict=True)):
                partners = sum(item in items for items in row_items.values()) - 1
                weight = (i == j) if a == b else (item == other) * other_weight / partners
                expected += weights[item] * row_weight * weight * np.outer([*x, 1], [*y, 1])
        np.testing.assert_allclose(moments.get_block(a, b), expected)


def test_mismatched_spaces_do_not_merge():
    train, _ = make_views()
    first = comodal.fit(slice_views(train, 0, 200), updatable=True)
    second_half = slice_views(train, 200, 400)
    for other, message in [
        (comodal.fit(second_half, method="linear"), "--updatable"),
        (comodal.fit(second_half, updatable=True, scaling={"a": "unit"}), "--scaling a=standard"),
        (comodal.fit(second_half, updatable=True, dim=3), "values of dim"),
        (
            comodal.fit({"a": second_half["b"], "b": second_half["a"]}, updatable=True),
            "different views or widths",
        ),
    ]:
        with pytest.raises(ComodalError, match=message):
            comodal.merge([first, other])


def test_a_failed_batch_loses_nothing_and_a_saved_space_resumes(tmp_path):
    train, test = make_views(noise=2)
    aligner = Aligner().partial_fit(slice_views(train, 0, 200))
    with pytest.raises(ComodalError, match="20 columns, but 'b' has 14"):
        aligner.partial_fit({"a": train["a"], "b": train["a"]})
    pickle.loads(pickle.dumps(aligner)).space_.save(tmp_path / "space")
    resumed = Aligner.from_space(comodal.load(tmp_path / "space")).partial_fit(slice_views(train, 200, 400))
    expected = compute_cosines(comodal.fit(train, method="linear"), test)
    np.testing.assert_allclose(compute_cosines(resumed.space_, test), expected, atol=1e-4)
