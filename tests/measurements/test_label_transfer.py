"""Classifying from other views than those trained on, and cross-validating small samples."""

import numpy as np
import pytest
from scipy.stats import binomtest
from synthetic_spaces import DIM, build_identity_space, sample_normal

from comodal.data.view import View
from comodal.errors import ComodalError

CLASSES = np.arange(90) % 3
IDS = [f"i{index}" for index in range(90)]
ROWS = {name: sample_normal(90, DIM, seed=ord(name)) + 5 * np.eye(DIM)[CLASSES] for name in "ab"}


def test_labels_transfer_to_another_view():
    _, metrics = build_identity_space().classify(
        {"a": ROWS["a"][:60]}, labels=CLASSES[:60], test={"b": ROWS["b"][60:]}, test_labels=CLASSES[60:]
    )
    assert metrics.row(0)[:2] == ("neighbours", 30)
    assert metrics["accuracy"][0] > 90


def test_test_items_may_lack_views():
    test = {name: rows[60:].copy() for name, rows in ROWS.items()}
    test["a"][:10] = test["b"][10:20] = np.nan
    training = {name: rows[:60] for name, rows in ROWS.items()}
    _, metrics = build_identity_space().classify(
        training, labels=CLASSES[:60], test=test, test_labels=CLASSES[60:]
    )
    assert metrics.row(0)[:2] == ("head+neighbours", 30)
    assert metrics["accuracy"][0] > 90


def test_transfer_among_the_same_items_is_cross_validated():
    noise = View(sample_normal(90, DIM), IDS)
    labels = dict(zip(IDS, CLASSES, strict=True))
    predictions, metrics = build_identity_space().classify({"a": noise}, labels=labels, test={"b": noise})
    assert predictions["id"].to_list() == IDS
    assert metrics["accuracy"][0] < 45


def test_a_small_sample_is_cross_validated_with_an_interval():
    rows = np.tile(sample_normal(20, 40), (2, 1))
    labels = [*np.arange(20) % 2, *np.arange(19) % 2, None]
    predictions, metrics = build_identity_space(40).classify({"a": rows}, labels=labels)
    assert predictions.height == 40
    accuracy, low, high = metrics.select("accuracy", "low", "high").row(0)
    assert accuracy < 80  # a duplicate in training would give 100
    interval = binomtest(round(0.39 * accuracy), 39).proportion_ci(method="wilson")
    assert (low, high) == pytest.approx((100 * interval.low, 100 * interval.high), abs=0.01)


def test_groups_are_held_out_together_and_widen_the_interval():
    patients = np.arange(120) // 4
    rows = sample_normal(30, 40)[patients] + 0.8 * sample_normal(120, 40, seed=5)
    space, labels = build_identity_space(40), patients % 2
    assert space.classify({"a": rows}, labels=labels).metrics["accuracy"][0] > 80
    metrics = space.classify({"a": rows}, labels=labels, groups=patients).metrics
    assert metrics["accuracy"][0] < 65
    # The baseline is right or wrong for whole patients, so its interval is that of 30 trials.
    expected = binomtest(15, 30).proportion_ci(method="wilson")
    assert metrics.select("low", "high").row(1) == pytest.approx(100 * np.array(expected), abs=0.01)
    with pytest.raises(ComodalError, match=r"4 items of .* have no group"):
        space.classify({"a": rows}, labels=labels, groups=[*patients[:-4], *[None] * 4])
    with pytest.raises(ComodalError, match="omit --groups"):
        space.classify({"a": rows}, labels=labels, groups=patients, test={"a": rows + 1})


def test_groups_of_several_classes_are_all_scored():
    donors = np.repeat([0, 1, 2], [31, 31, 28])  # each starts with another class
    space = build_identity_space()
    _, metrics = space.classify({"a": ROWS["a"]}, labels=CLASSES, groups=donors)
    assert metrics["items"][0] == 90
    assert metrics["accuracy"][0] > 90
