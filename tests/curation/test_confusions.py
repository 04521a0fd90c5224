import numpy as np
import polars as pl
import pytest
from scene_formats import write_lines

import comodal
from comodal.errors import ComodalError


def generate_scenes(max_labels, scene_count=1500):
    """Labels 2k and 2k + 1 share half of their words. Label 0 is the most frequent, and 19 the rarest."""
    rng = np.random.default_rng(0)
    rates = 1 / np.arange(3, 23)
    scenes = []
    for index in range(scene_count):
        labels = rng.choice(20, rng.integers(max_labels) + 1, replace=False, p=rates / rates.sum())
        words = [f"filler{number}" for number in rng.integers(300, size=6)]
        for label in labels:
            words += [f"own{label}x{rng.integers(3)}", f"shared{label // 2}x{rng.integers(3)}"]
        scenes.append(
            {"id": str(index), "labels": [f"l{label}" for label in labels], "texts": [" ".join(words)]}
        )
    return scenes


@pytest.mark.parametrize("max_labels", [1, 3])
@pytest.mark.parametrize("label", ["l0", "l19"])
def test_a_label_split_at_random_comes_first(max_labels, label):
    scenes = generate_scenes(max_labels)
    for scene in scenes[::2]:
        scene["labels"] = ["twin" if name == label else name for name in scene["labels"]]
    confusions = comodal.find_confusions(scenes)
    first = confusions.row(0, named=True)
    assert {first["label"], first["other_label"]} == {label, "twin"}
    assert first["score"] > 0.75 > confusions["score"][1]
    assert comodal.find_confusions(scenes[::-1]).equals(confusions)


def test_a_rare_split_label_outranks_frequent_labels_with_the_same_words():
    rng = np.random.default_rng(0)
    scenes = generate_scenes(1, 600)
    label_lists = [["yip", "puppy"], ["bark", "hound"]] * 100 + [["howl", "wolf"], ["twin", "wolf"]] * 12
    for labels in label_lists:
        topic = "howl" if "wolf" in labels else "dog"
        words = [f"filler{number}" for number in rng.integers(300, size=6)] + [f"{topic}{rng.integers(3)}"]
        scenes.append({"labels": labels[: 1 + (rng.random() < 0.4)], "texts": [" ".join(words)]})
    scores = {frozenset(row[:2]): row[2] for row in comodal.find_confusions(scenes).rows()}
    assert max(scores, key=scores.get) == {"howl", "twin"}
    assert scores[frozenset(["yip", "bark"])] > 0.3


def test_a_label_that_always_accompanies_another_comes_first():
    scenes = generate_scenes(3)
    for scene in scenes:
        scene["labels"] += ["twin"] * ("l4" in scene["labels"])
    first = comodal.find_confusions(scenes).row(0, named=True)
    assert (first["label"], first["other_label"], first["both"]) == ("l4", "twin", first["scenes"])


def test_the_command_lists_counts_distinguishing_words_and_examples(cli, tmp_path):
    scenes = generate_scenes(1)
    cli("audit", write_lines(tmp_path / "scenes.jsonl", scenes), "--confusions", tmp_path / "pairs.parquet")
    confusions = pl.read_parquet(tmp_path / "pairs.parquet")
    assert confusions.columns[:3] == ["label", "other_label", "score"]
    row = confusions.filter(label="l0", other_label="l1").row(0, named=True)
    for label, prefix in (("l0", ""), ("l1", "other_")):
        texts = [scene["texts"][0] for scene in scenes if scene["labels"] == [label]]
        assert row[f"{prefix}scenes"] == len(texts)
        assert row[f"{prefix}example"] in texts
        assert set(row[f"{prefix}words"][:3]) == {f"own{label[1]}x{index}" for index in range(3)}


@pytest.mark.parametrize("labels", [["a"], ["a", "b"], ["a", "a", "b", "b"]])
def test_tiny_data_has_no_pairs(labels):
    scenes = [{"label": label, "text": f"word{index}"} for index, label in enumerate(labels)]
    assert comodal.find_confusions(scenes).shape == (0, 10)


def test_scenes_need_labels_and_text():
    with pytest.raises(ComodalError, match="both labels and text"):
        comodal.find_confusions([{"text": "a"}])
