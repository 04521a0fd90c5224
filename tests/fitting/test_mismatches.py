"""Mismatched pairs: their estimated fraction, their discounting in a fit, and the audit that lists them."""

import numpy as np
import polars as pl
import pytest
from planted import compute_cosines, make_views, measure_recall
from sklearn.metrics import roc_auc_score

import comodal
from comodal.fitting import pipeline
from comodal.fitting.mismatch_detection.discounting import select_with_discounting
from comodal.fitting.mismatch_detection.mixture import MismatchEstimate, compute_p_values, estimate_mismatches
from comodal.fitting.model_selection import select_candidate
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import build_training_set
from comodal.fitting.splits import make_folds


def make_mismatched_views(fraction, item_count=800, widths=(40, 30), view="b"):
    """Return training views with `fraction` of one view's rows permuted, test views, and the rows' mask."""
    train, test = make_views(item_count, widths, latent_dim=16, noise=2, test_count=400)
    moved = np.random.default_rng(1).permutation(item_count)[: int(fraction * item_count)]
    train[view][moved] = train[view][np.roll(moved, 1)]
    return train, test, np.isin(np.arange(item_count), moved)


def test_p_values_of_unrelated_rows_are_uniform():
    rows, partners = np.random.default_rng(0).standard_normal((2, 4000, 8))
    p_values = compute_p_values(rows, partners, np.arange(4000))
    levels = [0.05, 0.5, 0.9]
    np.testing.assert_allclose(np.quantile(p_values, levels), levels, atol=0.03)
    estimate = estimate_mismatches(p_values)
    assert estimate.fraction > 0.95 and not estimate.is_distinguishable


def test_fit_estimates_and_discounts_mismatches(tmp_path):
    train, test, is_mismatched = make_mismatched_views(0.7)
    space = comodal.fit(train, tmp_path / "space", method="linear")
    plain = comodal.fit(train, method="linear", discount_mismatches=False)
    oracle = comodal.fit({view: rows[~is_mismatched] for view, rows in train.items()}, method="linear")
    mismatches = comodal.load(tmp_path / "space").record["mismatches"]
    assert mismatches["fraction"] == pytest.approx(0.7, abs=0.08)
    assert mismatches["discounted"] and mismatches["distinguishable"]
    assert not plain.record["mismatches"]["discounted"]
    assert measure_recall(space, test) > measure_recall(plain, test) + 4
    assert measure_recall(space, test) > measure_recall(oracle, test) - 2
    assert space.record["held_out"]["mean_recall"] < 40  # only 30% of the held-out pairs can be found


@pytest.mark.parametrize(("noise", "is_distinguishable"), [(0.3, True), (6, False)])
def test_correct_pairs_are_not_discounted(noise, is_distinguishable):
    train, test = make_views(noise=noise)
    space = comodal.fit(train, method="linear")
    plain = comodal.fit(train, method="linear", discount_mismatches=False)
    assert space.record["mismatches"]["distinguishable"] == is_distinguishable
    assert (space.record["mismatches"]["fraction"] < 0.03) == is_distinguishable
    np.testing.assert_array_equal(compute_cosines(space, test), compute_cosines(plain, test))


def test_correct_validation_files_do_not_hide_mismatched_training_pairs():
    train, test, _ = make_mismatched_views(0.6, item_count=400)
    mismatches = comodal.fit(train, method="linear", validation=test).record["mismatches"]
    assert mismatches["discounted"] and mismatches["fraction"] == pytest.approx(0.6, abs=0.1)


def test_audit_learns_from_two_groups():
    train, _, is_mismatched = make_mismatched_views(0.2, item_count=300)
    table = comodal.audit(train, groups=list(np.arange(300) % 2)).sort(pl.col("id").cast(int))
    assert roc_auc_score(is_mismatched, table["suspicion"]) > 0.97


def test_training_weights_do_not_depend_on_the_validation_pairs():
    train, _, _ = make_mismatched_views(0.5)
    options = FitOptions(method="linear")
    training_set = build_training_set(pipeline.to_fit_inputs(train, None, None), options)

    def compute_training_weights():
        folds = make_folds(training_set)
        selection = select_with_discounting(
            training_set, folds, options, lambda *inputs: select_candidate(*inputs, options)
        )
        assert selection.training_set.is_discounted
        return selection.folds[0].training_set.items.weights[folds[0].training_items], folds[0]

    weights, fold = compute_training_weights()
    vectors = training_set.reader.vectors["b"]
    rows = training_set.items[fold.excluded_items].rows["b"].values
    vectors[rows] = vectors[np.roll(rows, 1)]
    np.testing.assert_allclose(compute_training_weights()[0], weights, atol=1e-6)


def test_discounting_is_independent_of_names_and_orders():
    train, test, _ = make_mismatched_views(0.5)
    space = comodal.fit(train, method="linear")
    reordered = comodal.fit({"a": train["b"][::-1], "b": train["a"][::-1, ::-1]}, method="linear")
    cosines = compute_cosines(reordered, {"a": test["b"], "b": test["a"][:, ::-1]}).T
    np.testing.assert_allclose(cosines, compute_cosines(space, test), atol=0.01)


def test_one_of_three_views_is_named_and_discounted():
    train, test, is_mismatched = make_mismatched_views(0.6, widths=(40, 30, 24), view="c")
    train["a"][::7] = np.nan
    space = comodal.fit(train, method="linear")
    plain = comodal.fit(train, method="linear", discount_mismatches=False)
    assert space.record["mismatches"]["view"] == "c" and space.record["mismatches"]["discounted"]
    assert measure_recall(space, test) > measure_recall(plain, test) + 3
    audited = comodal.audit(train).filter(view="c").sort("row")
    assert roc_auc_score(is_mismatched, audited["suspicion"]) > 0.97


@pytest.mark.parametrize(("item_count", "max_sample_items"), [(400, 6144), (4000, 1500)])
def test_a_merge_equals_one_updatable_fit(monkeypatch, item_count, max_sample_items):
    for module in ("incremental", "mismatch_detection.discounting"):
        monkeypatch.setattr(f"comodal.fitting.{module}.MAX_SAMPLE_ITEMS", max_sample_items)
    train, test, _ = make_mismatched_views(0.6, item_count)
    options = {"updatable": True, "scaling": "raw"}
    whole = comodal.fit(train, **options)
    parts = [{view: rows[start::2] for view, rows in train.items()} for start in (0, 1)]
    merged = comodal.merge([comodal.fit(part, **options) for part in parts])
    assert merged.record["mismatches"]["discounted"]
    np.testing.assert_allclose(compute_cosines(merged, test), compute_cosines(whole, test), atol=0.01)


def test_audit_ranks_every_pair_and_its_repeats():
    train, _, is_mismatched = make_mismatched_views(0.2)
    order = np.r_[:800, :100]
    table = comodal.audit({view: rows[order] for view, rows in train.items()})
    assert table.columns == ["id", "suspicion", "flagged"] and table["suspicion"].is_sorted(descending=True)
    table = table.sort(pl.col("id").cast(int))
    assert roc_auc_score(is_mismatched[order], table["suspicion"]) > 0.98
    assert np.mean(table["flagged"].to_numpy() == is_mismatched[order]) > 0.95


def test_audit_and_fit_find_single_rows_of_an_item():
    train, test = make_views(300, (40, 30), latent_dim=16, noise=2)
    rng = np.random.default_rng(1)
    true_items = np.repeat(np.arange(300), 3)
    is_mismatched = rng.random(900) < 0.6
    listed_items = np.where(is_mismatched, (true_items + rng.integers(1, 300, 900)) % 300, true_items)
    captions = train["b"][true_items] + 2 * rng.standard_normal((900, 30))
    views = {
        "a": comodal.View(train["a"], [f"photo{index}" for index in range(300)]),
        "b": comodal.View(captions, [f"caption{index}" for index in range(900)]),
    }
    pairs = pl.DataFrame({"a": [f"photo{index}" for index in listed_items], "b": views["b"].ids})
    table = comodal.audit(views, pairs=pairs).sort("row")
    assert table.select("id", "row_id").rows() == pairs.rows() and set(table["view"]) == {"b"}
    assert roc_auc_score(is_mismatched, table["suspicion"]) > 0.93
    space = comodal.fit(views, pairs=pairs, method="linear")
    plain = comodal.fit(views, pairs=pairs, method="linear", discount_mismatches=False)
    assert space.record["mismatches"]["fraction"] == pytest.approx(0.6, abs=0.08)
    assert measure_recall(space, test) > measure_recall(plain, test)


def test_commands_report_mismatches(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, _, _ = make_mismatched_views(0.5, item_count=400)
    weak, _ = make_views(noise=6)
    for name, rows in {**train, "c": weak["a"], "d": weak["b"], "few": train["a"][:12]}.items():
        np.save(f"{name}.npy", rows)
    fit = ["fit", "--method", "linear", "-o", "space", "--force"]
    assert "are mismatched; the fit discounts them" in cli(*fit, "a=a.npy", "b=b.npy").out
    assert "are mismatched.\n" in cli(*fit, "--no-discount-mismatches", "a=a.npy", "b=b.npy").out
    assert "cannot be told apart" in cli(*fit, "c=c.npy", "d=d.npy").out
    assert "of 400 pairs" in cli("audit", "a=a.npy", "b=b.npy", "-o", "audit.csv").err
    assert pl.read_csv("audit.csv").shape == (400, 3)
    assert "cannot be told apart" in cli("audit", "c=c.npy", "d=d.npy").err
    assert "two or more" in cli("audit", "a=a.npy", fails=True).err
    assert "too few pairs" in cli("audit", "a=few.npy", "b=few.npy", fails=True).err
    assert "--summary" in cli("audit", "a=a.npy", "b=b.npy", "--summary", "s.csv", fails=True).err


def test_an_estimate_within_its_noise_is_not_reported_as_mismatches():
    assert "too few" in MismatchEstimate(0.1, True, 40).describe()
    assert "an estimated 10%" in MismatchEstimate(0.1, True, 4000).describe()
