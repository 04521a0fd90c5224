"""How rows pair, and that no validation item leaks into training."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from planted import compute_cosines, make_views, measure_recall

import comodal
from comodal import ComodalError, View
from comodal.data.pairs import pair_views
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import FitInputs, build_training_set
from comodal.fitting.splits import make_folds
from comodal.io.inputs import to_pairs, to_views


def fit_linear(views, **options):
    return comodal.fit(views, method="linear", **options)


def test_frames_pair_by_index_not_position():
    train, test = make_views()
    frames = {"a": pd.DataFrame(train["a"]), "b": pd.DataFrame(train["b"]).sample(frac=1, random_state=0)}
    np.testing.assert_allclose(
        compute_cosines(fit_linear(frames), test), compute_cosines(fit_linear(train), test), atol=1e-5
    )


def test_repeated_ids_all_count_and_unmatched_ids_are_reported(caplog):
    train, test = make_views(200, noise=0.1)
    rng = np.random.default_rng(1)
    captions = np.repeat(train["b"], 5, axis=0) + 6 * rng.standard_normal((1000, 14))
    photos = View(train["a"][:190], [f"p{i}" for i in range(190)])
    five_captions = fit_linear({"a": photos, "b": View(captions, [f"p{i // 5}" for i in range(1000)])})
    one_caption = fit_linear({"a": photos, "b": View(captions[::5], [f"p{i}" for i in range(200)])})
    assert five_captions.record["unmatched"] == {"a": 0, "b": 10} and five_captions.record["items"] == 190
    assert "10 ids have no partner, such as 'p190'" in caplog.text
    assert measure_recall(five_captions, test) > measure_recall(one_caption, test)


def test_ids_do_not_pair_with_row_indices_by_coincidence():
    rows = np.eye(20)
    with pytest.raises(ComodalError, match="such as '20', but view 'a' has none"):
        fit_linear({"a": rows, "b": View(rows, range(1, 21))})
    with pytest.raises(ComodalError, match=r"no id .* has 'x0'.* has 'y0'"):
        fit_linear(
            {"a": View(rows, [f"x{i}" for i in range(20)]), "b": View(rows, [f"y{i}" for i in range(20)])}
        )


def test_a_table_of_pairs_in_either_order_with_weights():
    train, test = make_views()
    views = {view: View(rows, [f"{view}{i}" for i in range(400)]) for view, rows in train.items()}
    correct_pairs = [(f"b{i}", f"a{i}", 1.0) for i in range(400)]
    wrong_pairs = [(f"b{i}", f"a{(i + step) % 400}", 1e-4) for i in range(400) for step in (1, 2, 3)]
    first, second = pair_views(views, to_pairs(correct_pairs, views)).find_links("a", "b")
    np.testing.assert_array_equal(first, second)
    weighted = measure_recall(fit_linear(views, pairs=correct_pairs + wrong_pairs), test)
    assert weighted > 90 and weighted > measure_recall(
        fit_linear(views, pairs=[pair[:2] for pair in correct_pairs + wrong_pairs]), test
    )
    with pytest.raises(ComodalError, match="pair 2 has the weight"):
        fit_linear(views, pairs=[correct_pairs[0], ("b1", "a1", -1.0)])


def test_the_words_table_serves_as_pairs():
    train, test = make_views()
    names = {view: [f"{view}{i}" for i in range(400)] for view in train}
    table = pl.DataFrame({"label": names["a"], "rank": 1, "word": names["b"], "probability": 0.9})
    assert (
        measure_recall(
            fit_linear({view: View(train[view], names[view]) for view in train}, pairs=table), test
        )
        > 90
    )


@pytest.mark.parametrize("jitter", [0, 1e-5])
@pytest.mark.parametrize("in_both_views", [True, False])
def test_duplicates_do_not_make_noise_align(jitter, in_both_views):
    rng = np.random.default_rng(0)
    a, b = (np.repeat(rng.standard_normal((60, 200)), 4, axis=0) for _ in range(2))
    b += (jitter if in_both_views else 0.5) * rng.standard_normal(b.shape)
    assert not fit_linear({"a": a + jitter * rng.standard_normal(a.shape), "b": b}).record["held_out"][
        "aligned"
    ]


def test_no_split_separates_a_group():
    rng = np.random.default_rng(0)
    views = {
        view: np.repeat(rng.standard_normal((40, 100)), 6, axis=0) + 0.3 * rng.standard_normal((240, 100))
        for view in "ab"
    }
    assert fit_linear(views).record["held_out"]["mean_recall"] > 80
    for groups in (np.arange(240) // 6, {i: i // 6 for i in range(240)}):
        held_out = fit_linear(views, groups=groups).record["held_out"]
        assert held_out["mean_recall"] < 3 * held_out["chance"] < 40
    with pytest.raises(ComodalError, match="one group"):
        fit_linear(views, groups=[0] * 240)
    with pytest.raises(ComodalError, match="has no group"):
        fit_linear(views, groups={0: "x"})


@pytest.mark.parametrize("seed", range(6))
def test_unrelated_views_with_few_groups_do_not_align(seed):
    rng = np.random.default_rng(seed)
    groups = np.arange(240) // 6
    views = {
        view: rng.standard_normal((40, 30))[groups] + 0.3 * rng.standard_normal((240, 30)) for view in "ab"
    }
    assert not fit_linear(views, groups=groups).record["held_out"]["aligned"]


@pytest.mark.parametrize(("group_count", "spread"), [(40, 0), (3, 1)])
def test_alignment_is_found_between_groups_or_within_them(group_count, spread):
    rng = np.random.default_rng(0)
    groups = np.arange(240) % group_count
    points = rng.standard_normal((group_count, 5))[groups] + spread * rng.standard_normal((240, 5))
    views = {
        view: points @ rng.standard_normal((5, 30)) + 2 * rng.standard_normal((240, 30)) for view in "ab"
    }
    assert fit_linear(views, groups=groups).record["held_out"]["aligned"]


@pytest.mark.parametrize(("count", "size"), [(4, 400), (10, 200)])
def test_class_indicators_are_not_duplicates(count, size):
    rng = np.random.default_rng(0)
    classes = rng.integers(count, size=size)
    rows = rng.standard_normal((count, 10))[classes] + 0.3 * rng.standard_normal((size, 10))
    assert (
        fit_linear({"a": rows, "b": np.eye(count)[classes]}).record["held_out"]["directions"][0]["R@1"] > 95
    )


def test_fold_moments_are_those_of_its_training_items():
    training_set = build_training_set(FitInputs(to_views(make_views()[0])), FitOptions())
    folds = make_folds(training_set)
    assert sorted(np.concatenate([fold.excluded_items for fold in folds])) == list(range(400))
    rows = training_set.load_items(folds[1].training_items).rows
    expected = np.cov(rows["a"].values.T, rows["b"].values.T, ddof=0)[:20, 20:] * 320
    np.testing.assert_allclose(folds[1].moments.compute_scatter("a", "b"), expected, atol=1e-6)


def test_a_training_set_keeps_its_unpaired_rows():
    train, _ = make_views()
    train["b"][[3, 8]] = train["a"][[8, 20]] = np.nan
    training_set = build_training_set(FitInputs(to_views(train)), FitOptions())
    assert {view: rows.tolist() for view, rows in training_set.unpaired_rows.items()} == {"a": [3], "b": [20]}
    expected = training_set.scalers["b"](train["b"][20:21])
    np.testing.assert_array_equal(training_set.read_unpaired_vectors("b"), expected)


def test_validation_as_a_fraction_or_as_views(caplog):
    train, test = make_views()
    assert fit_linear(train, validation=0.25).record["held_out"]["items"] == 100
    leaky = {view: np.vstack([test[view], train[view][:7]]) for view in train}
    record = fit_linear(train, validation=leaky).record
    assert (record["held_out"]["items"], record["items"]) == (150, 400)
    assert "left out 7" in caplog.text
