import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from synthetic_spaces import DIM, build_identity_space, build_random_space, sample_normal

from comodal.data.class_labels import align_labels
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.inputs import to_labels


def make_xor_views(count, seed):
    """Return two views and labels that are the XOR of their signs, so neither view predicts them."""
    signs = np.random.default_rng(seed).choice([-1, 1], (2, count))
    views = {
        name: sample_normal(count, DIM, seed=seed + ord(name)) + 4 * sign[:, None]
        for name, sign in zip("ab", signs, strict=True)
    }
    return views, np.where(signs[0] == signs[1], "same", "other")


def test_zero_shot_equals_search_over_prompts():
    space, items, prompts = (
        build_random_space(),
        sample_normal(60, 9),
        View(sample_normal(3, 12), ["x", "y", "z"]),
    )
    truth = np.array(list("xyz"))[np.arange(60) % 5 % 3]
    predictions, metrics = space.classify({"a": items}, prompts={"b": prompts}, labels=truth)
    results = space.search({"a": items}, {"b": prompts}, k=1)
    assert predictions["label"].to_list() == results["item"].to_list()
    np.testing.assert_allclose(predictions["score"], results["score"], atol=1e-6)
    assert metrics["accuracy"].to_list() == pytest.approx([100 * accuracy_score(truth, results["item"]), 40])
    assert metrics["macro_f1"][0] == pytest.approx(100 * f1_score(truth, results["item"], average="macro"))


def test_zero_shot_pools_prompts_and_allows_missing_views():
    prompts = View(np.array([[1, 1], [0, 1], [1, -1]]), ["east", "north", "east"])
    views = {
        "a": np.array([[1, 0.9], [np.nan] * 2, [np.nan] * 2]),
        "b": np.array([[1, 0], [0, 2], [np.nan] * 2]),
    }
    predictions, metrics = build_identity_space(2).classify(views, prompts={"b": prompts})
    assert predictions.select("id", "label").rows() == [("0", "east"), ("1", "north")]
    assert predictions["score"][1] == pytest.approx(1)
    assert metrics is None


def test_the_head_fuses_views_and_reports_on_unseen_items():
    (views, labels), (test, truth) = make_xor_views(200, 0), make_xor_views(100, 1)
    _, fused = build_identity_space().classify(views, labels=labels, test=test, test_labels=truth)
    assert fused["accuracy"][0] > 95
    single_view_predictions, metrics = build_identity_space().classify(
        {"a": views["a"]}, labels=labels, test={"a": test["a"]}, test_labels=truth
    )
    assert metrics["accuracy"][0] < 65
    same = np.where(
        single_view_predictions["label"] == "same",
        single_view_predictions["score"],
        1 - single_view_predictions["score"],
    )
    assert metrics["auroc"].to_list() == pytest.approx([roc_auc_score(truth == "same", same), 0.5], abs=1e-3)


def test_duplicates_never_span_training_and_test_sets(caplog):
    rows, labels = np.tile(sample_normal(60, 40), (5, 1)), np.tile(np.arange(60) % 2, 5)
    predictions, _ = build_identity_space(40).classify({"a": rows}, labels=labels, test_share=0.2)
    assert (predictions["id"].cast(int) % 60).value_counts()["count"].to_list() == [5] * 12
    build_identity_space(40).classify(
        {"a": rows[:60]}, labels=labels[:60], test={"a": rows[50:70]}, test_labels=labels[50:70]
    )
    assert "20 training items are also test items" in caplog.text


def test_unlabelled_items_are_predicted_deterministically():
    views, labels = make_xor_views(120, 0)
    views = {name: View(rows, [f"i{n}" for n in range(120)]) for name, rows in views.items()}
    labels_by_id = {f"i{n}": label for n, label in enumerate(labels[:100])}
    first, second = (
        build_identity_space().classify(views, labels=labels_by_id, test_share=0) for _ in range(2)
    )
    assert first.predictions["id"].to_list() == [f"i{n}" for n in range(100, 120)]
    assert first.predictions["label"].to_list() == labels[100:].tolist()
    assert first.metrics is None
    assert first.predictions.equals(second.predictions)


@pytest.mark.parametrize(
    ("labels", "ids", "expected"),
    [
        ([1.0, None, 2.0], None, ["1", None, "2"]),
        (pl.DataFrame({"id": [7, 3, 9], "offensive": [0, 1, 0]}), None, ["0", "1", "0"]),
        (pl.DataFrame({"ID": [2, 0], "Label": ["x", "y"]}), None, ["y", None, "x"]),
        (pl.DataFrame({"photo": ["q", "p"], "class": ["x", "y"]}), ["p", "q", "p"], ["y", "x", "y"]),
        (pd.Series(["x", "y", "z"], index=["r", "q", "p"]), ["p", "q", "r"], ["z", "y", "x"]),
        (pd.Series(["x", "y", "z"]), ["2", "0", "1"], ["z", "x", "y"]),
        (pd.Series(["x", "y", "z"]), ["p", "q", "r"], ["x", "y", "z"]),
    ],
)
def test_labels_align_by_id_or_position(labels, ids, expected):
    assert align_labels(to_labels(labels), ids and pl.Series(ids), 3, View(np.eye(3))).to_list() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "prompts, or labels"),
        ({"labels": ["x"] * 10}, "1 classes"),
        ({"labels": ["x", "y"]}, "10 items, but there are 2 labels"),
        ({"labels": pl.DataFrame({"id": range(9, -1, -1), "label": list("xy") * 5})}, "out of order"),
        ({"labels": pl.DataFrame({"id": [1, 1], "label": ["x", "y"]})}, "more than one label"),
        ({"labels": pl.DataFrame({"id": [1], "p": [1], "q": [2]})}, "--label-column"),
        ({"labels": list("xy") * 5, "test_share": 1}, "test_share"),
        ({"labels": list("xy") * 5, "prompts": {"b": sample_normal(2, 12)}}, "classes as ids"),
    ],
)
def test_invalid_classify_arguments_raise(options, message):
    with pytest.raises(ComodalError, match=message):
        build_random_space().classify({"a": sample_normal(10, 9)}, **options)
