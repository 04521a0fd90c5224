"""Rows without partners, on generated clusters that two or more noisy views observe."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import comodal
from comodal.fitting import final_selection

PAIR_COUNT = 20
TEST_COUNT = 300


def generate_views(widths=(48, 40), item_count=1220, seed=0, noise=1.0):
    """Return training and test views: rotations of the same clustered latent vectors, with noise."""
    rng = np.random.default_rng(seed)
    row_count = item_count + TEST_COUNT
    centres = rng.standard_normal((40, 24))
    latent = centres[rng.integers(40, size=row_count)] + 0.4 * rng.standard_normal((row_count, 24))
    train, test = {}, {}
    for name, width in zip("abc", widths, strict=False):
        rotation = np.linalg.qr(rng.standard_normal((width, 24)))[0].T
        rows = latent @ rotation + noise * rng.standard_normal((row_count, width)) / width**0.5
        train[name], test[name] = np.split(rows.astype(np.float32), [item_count])
    return train, test


def remove_partners(views, pair_count=PAIR_COUNT):
    """Leave each item after the first `pair_count` in only one view."""
    views = {name: rows.copy() for name, rows in views.items()}
    for view_index, rows in enumerate(views.values()):
        indices = np.arange(len(rows))
        rows[(indices >= pair_count) & (indices % len(views) != view_index)] = np.nan
    return views


def compute_recall(space, views):
    return space.evaluate(views)["mean_recall"].mean()


def compute_cosines(space, left, right):
    return space.transform(*left) @ space.transform(*right).T


@pytest.fixture(scope="module")
def fitted():
    train, test = generate_views(noise=2.0)
    views = remove_partners(train)
    return views, test, comodal.fit(views)


@pytest.mark.parametrize("widths", [(48, 40), (48, 40, 32), (4200, 40)])
def test_unpaired_rows_improve_recall(widths):
    train, test = generate_views(widths, noise=2.5)  # with less, the pairs alone reach a recall of 94
    views = remove_partners(train)
    space, paired_space = comodal.fit(views), comodal.fit(views, self_training=False)
    assert space.record["method"] == "self-trained"
    assert space.record["chosen"]["unpaired rows"].startswith("1,200 used")
    assert paired_space.record["chosen"]["unpaired rows"] == "not used, as self-training is turned off"
    assert compute_recall(space, test) > compute_recall(paired_space, test) + 5


def test_sparse_rows_absent_from_the_pairs_table_are_used():
    train, _ = generate_views()
    views = {name: csr_array(rows * (np.abs(rows) > 0.3)) for name, rows in train.items()}
    space = comodal.fit(views, pairs=[(index, index) for index in range(PAIR_COUNT)])
    assert space.record["chosen"]["unpaired rows"].startswith("2,400 used")


def test_misleading_unpaired_rows_leave_the_paired_fit():
    train, test = generate_views()
    train["b"][60:] = generate_views(seed=1)[0]["b"][60:]
    space = comodal.fit(remove_partners(train, 60))
    paired_space = comodal.fit({name: rows[:60] for name, rows in train.items()})
    assert space.record["chosen"]["unpaired rows"].startswith("not used")
    assert "unpaired rows" not in paired_space.record["chosen"]
    assert compute_recall(space, test) == pytest.approx(compute_recall(paired_space, test), abs=1)


def test_shuffled_pairs_are_not_reported_as_aligned():
    train, _ = generate_views()
    train["b"][:100] = np.roll(train["b"][:100], 1, axis=0)
    assert not comodal.fit(remove_partners(train, 100)).record["held_out"]["aligned"]


def test_the_names_and_order_of_views_rows_and_columns_have_no_effect(fitted):
    views, test, space = fitted
    permuted = comodal.fit({"x": views["b"][::-1], "y": views["a"][::-1, ::-1]})
    expected = compute_cosines(space, ("a", test["a"]), ("b", test["b"]))
    actual = compute_cosines(permuted, ("y", test["a"][:, ::-1]), ("x", test["b"]))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_saved_space_gives_the_same_vectors(fitted, tmp_path):
    _, test, space = fitted
    space.save(tmp_path / "space.comodal")
    loaded = comodal.load(tmp_path / "space.comodal")
    np.testing.assert_array_equal(loaded.transform("a", test["a"]), space.transform("a", test["a"]))


@pytest.mark.parametrize("dim", [16, 64])
def test_dim_and_validation_views_apply(fitted, dim):
    views, test, _ = fitted
    space = comodal.fit(views, dim=dim, validation=test)
    assert (space.record["method"], space.dim) == ("self-trained", dim)
    assert space.record["held_out"]["items"] == TEST_COUNT


def test_the_comparison_runs_beside_a_self_trained_space(fitted, monkeypatch):
    monkeypatch.setattr("comodal.fitting.methods.comparison.find_spec", lambda _: None)
    space = comodal.fit(fitted[0], compare=True)
    assert space.record["method"] == "self-trained"
    assert {"linear", "kernel"} <= {row["method"] for row in space.record["comparison"]}


@pytest.mark.parametrize(
    ("settings", "row_count", "reason"),
    [
        ({"updatable": True}, None, "an updatable space"),
        ({"method": "linear"}, None, "only the default method"),
        ({}, 120, "at least 100 distinct"),
    ],
)
def test_the_record_says_why_unpaired_rows_were_not_used(fitted, settings, row_count, reason):
    views = {name: rows[:row_count] for name, rows in fitted[0].items()}
    assert reason in comodal.fit(views, **settings).record["chosen"]["unpaired rows"]


def test_a_constant_view_is_not_aligned(fitted):
    views = {"a": fitted[0]["a"], "b": fitted[0]["b"], "c": np.ones((1220, 3), np.float32)}
    views["c"][PAIR_COUNT:] = np.nan
    assert comodal.fit(views).record["held_out"]["unaligned"] == ["c"]


@pytest.mark.parametrize(("flags", "expected"), [([], "1,200 used"), (["--no-self-training"], "turned off")])
def test_the_command_prints_how_unpaired_rows_were_used(fitted, tmp_path, cli, flags, expected):
    for name, rows in fitted[0].items():
        np.save(tmp_path / f"{name}.npy", rows)
    specs = [f"{name}={tmp_path / name}.npy" for name in "ab"]
    assert expected in cli("fit", *specs, "-o", tmp_path / "space.comodal", *flags).out


@pytest.mark.parametrize("pair_count", [PAIR_COUNT, 400])
def test_validation_views_may_lack_a_view(pair_count):
    train, test = generate_views((48, 40, 32), item_count=400)
    space = comodal.fit(remove_partners(train, pair_count), validation={"a": test["a"], "b": test["b"]})
    directions = {(row["from"], row["to"]) for row in space.record["held_out"]["directions"]}
    assert directions == {("a", "b"), ("b", "a")}
    assert space.views == ["a", "b", "c"]


def test_pairs_that_the_fit_was_not_given_are_scored_although_it_saw_their_rows(fitted):
    *_, space = fitted
    train, _ = generate_views()
    matched_rows = {"a": train["a"][PAIR_COUNT::2], "b": train["b"][PAIR_COUNT + 1 :: 2]}
    assert space.evaluate(matched_rows)["queries"][0] == len(matched_rows["a"])


def test_self_training_discounts_mismatched_pairs():
    train, test = generate_views()
    train["b"][:70] = np.roll(train["b"][:70], 1, axis=0)
    views = remove_partners(train, pair_count=100)
    space, undiscounted_space = comodal.fit(views), comodal.fit(views, discount_mismatches=False)
    assert space.record["method"] == "self-trained"
    assert space.record["mismatches"]["discounted"]
    assert compute_recall(space, test) > compute_recall(undiscounted_space, test)


def test_few_paired_rows_give_no_hub_correction(fitted):
    views, _, self_trained_space = fitted
    assert "hub strength" not in comodal.fit(views, self_training=False).record["chosen"]
    assert "hub strength" in self_trained_space.record["chosen"]


def test_held_out_rows_of_a_wide_view_are_as_long_as_their_distractors(monkeypatch):
    select, folds = final_selection._select_from_pairs, []

    def record_folds(training_set, paired_folds, *arguments):
        folds.extend(paired_folds)
        return select(training_set, paired_folds, *arguments)

    monkeypatch.setattr(final_selection, "_select_from_pairs", record_folds)
    comodal.fit(remove_partners(generate_views((600, 40), noise=6)[0], pair_count=20))
    held_out_length, distractor_length = (
        np.linalg.norm(rows, axis=1).mean()
        for rows in (folds[0].vectors["a"][: len(folds[0].validation_items)], folds[0].distractors["a"])
    )
    assert distractor_length == pytest.approx(held_out_length, rel=0.2)
