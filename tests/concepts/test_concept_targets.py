"""Quality on real scenes, by the protocols of benchmarks/quality/concepts.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module")
def quality(data):
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/quality/concepts.py"))
    )


@pytest.mark.parametrize(
    ("name", "protocol", "min_accuracy"),
    [("coco", "pair", 98), ("coco", "strict", 92), ("audiocaps", "pair", 95), ("audiocaps", "strict", 87)],
)
def test_zero_shot_accuracy(quality, name, protocol, min_accuracy):
    assert quality.get_graph(name).zero_shot(protocol=protocol, baselines=())["accuracy"][0] >= min_accuracy


@pytest.mark.parametrize(("name", "trials", "min_accuracy"), [("coco", 30, 88), ("audiocaps", 5, 80)])
def test_matching_accuracy_for_pairs_that_never_cooccur(quality, name, trials, min_accuracy):
    assert quality.measure_matching_apart(name, trials=trials) >= min_accuracy


def test_the_nearest_word_is_the_name(quality):
    assert quality.measure_nearest_names("coco", 1) >= 87


def test_tagging_precision_and_calibration(data):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/quality/tagging.py"))
    metrics = script["measure_tagging"]("coco-val")
    assert metrics["mAP"] > metrics["counts mAP"] >= 76
    assert max(abs(metrics[f"to {bound}"]) for bound in script["BANDS"][1:]) < 7


def test_the_audit_finds_swapped_labels_and_flags_few_others(quality):
    metrics = quality.audit_swaps("coco-val", seeds=3)
    assert metrics["AUROC"] >= 0.98
    assert metrics["% of swapped flagged"] > 70
    assert metrics["% of others flagged"] < 1
