"""The naming evaluation, and the accuracy that it measures on real scenes."""

import pandas as pd
import polars as pl
import pytest

from comodal import ComodalError, ConceptGraph
from comodal.concepts.lexicon.evaluation import find_one_word_pairs, to_gold_pairs
from comodal.experiments.household import simulate

TEXTS_BY_LABEL = {
    "Mouse": ["mice", "mice", "mouse"],
    "Couch": ["sofa", "sofa", "couch"],
    "Bat (Animal)": ["bats"],
    "Tap, faucet": ["faucet"],
    "Hot dog": ["hot dogs"],
    "Unicorn": ["horse"],
}


@pytest.fixture(scope="module")
def graph():
    scenes = [
        {"labels": [label], "texts": [text]} for label, texts in TEXTS_BY_LABEL.items() for text in texts
    ]
    return ConceptGraph().update(scenes * 9)


def get_metrics(table):
    return [pytest.approx(row) for row in table.select("group", "labels", "top1", "top2").rows()]


def test_one_word_labels_in_any_case_singular_or_plural(graph):
    assert find_one_word_pairs(graph.counts) == [("Couch", "couch"), ("Mouse", "mouse")]
    assert get_metrics(graph.evaluate()) == [("one-word", 2, 50, 100)]


def test_all_labels_drops_qualifiers_and_accepts_phrases(graph):
    assert get_metrics(graph.evaluate(all_labels=True)) == [
        ("all", 6, 400 / 6, 500 / 6),
        ("multi-word", 1, 100, 100),
    ]
    assert get_metrics(graph.evaluate(all_labels=True, phrases=False))[1] == ("multi-word", 1, 0, 0)


def test_gold_names_in_any_form(graph, caplog, tmp_path):
    pairs = [("Couch", "Settee"), ("Couch", "SOFAS"), ("Unicorn", "pony"), ("Absent", "x")]
    frame = pl.DataFrame(pairs, schema=["label", "word"], orient="row")
    frame.write_csv(tmp_path / "gold.csv")
    frame.write_csv(tmp_path / "headerless.csv", include_header=False)
    paths = (tmp_path / "gold.csv", str(tmp_path / "headerless.csv"))
    frames = (frame, frame.lazy(), frame.to_pandas(), frame.to_arrow())
    mapping = {"Couch": ["settee", "sofa"], "Unicorn": "pony"}
    for gold in (pairs, iter(pairs), mapping, *paths, *frames):
        assert get_metrics(graph.evaluate(gold=gold)) == [("gold", 2, 50, 50)]
    assert "'Absent'" in caplog.text
    with pytest.raises(ComodalError, match="none of the gold list's labels"):
        graph.evaluate(gold={"Absent": "x"})


def test_gold_may_have_missing_values_and_numbers():
    gold = pd.DataFrame({"label": [3, None, 4], "word": ["dog", "cat", None]})
    assert to_gold_pairs(gold) == [("3", "dog")]
    assert to_gold_pairs([(3, "dog"), (None, "cat"), ("cafe\u0301", 7)]) == [("3", "dog"), ("caf\u00e9", "7")]


def test_labels_that_are_codes_need_a_gold_list():
    with pytest.raises(ComodalError, match="--gold"):
        ConceptGraph().update([{"labels": ["/m/01"], "texts": ["dog"]}] * 9).evaluate()


def test_each_point_of_the_curve_is_the_graph_of_the_scenes_so_far():
    scenes = simulate(250)
    graph = ConceptGraph(window=4).update(scenes)
    curve = graph.learning_curve(scenes, every=100, score="cross", all_labels=True).filter(group="all")
    assert curve["scenes"].to_list() == [100, 200, 250]
    for point in curve.to_dicts():
        prefix_graph = ConceptGraph(window=4).update(scenes[: point["scenes"]])
        measured = prefix_graph.evaluate(score="cross", all_labels=True).row(0, named=True)
        assert point["top1"] * point["labels"] == pytest.approx(measured["top1"] * measured["labels"])
        assert (point["known_labels"], point["known_words"]) == (
            measured["labels"],
            prefix_graph.info()["frequent words"],
        )


@pytest.fixture(scope="module")
def real_graphs(data):
    names = ("coco", "audiocaps", "coco-chinese")
    return {name: ConceptGraph().update(data / "scenes" / f"{name}.jsonl.gz") for name in names}


def test_the_papers_scores_rank_as_in_the_paper_on_coco(real_graphs):
    table = real_graphs["coco"].evaluate(score=["prior", "word-side", "label-side", "cross"])
    assert table["labels"].to_list() == [65] * 4
    assert table["top1"].is_sorted()
    assert table["top1"][-1] == pytest.approx(89.2, abs=0.1)


@pytest.mark.parametrize(("name", "labels", "target"), [("coco", 65, 90.7), ("audiocaps", 155, 50)])
def test_one_word_accuracy(real_graphs, name, labels, target):
    row = real_graphs[name].evaluate().row(0, named=True)
    assert row["labels"] == labels
    assert row["top1"] >= target


def test_phrases_on_coco(real_graphs):
    table = real_graphs["coco"].evaluate(all_labels=True)
    assert table["labels"].to_list() == [80, 15]
    all_hit_count, two_word_hit_count = (table["top1"] * table["labels"] / 100).round()
    assert all_hit_count >= 67
    assert two_word_hit_count >= 9
    assert not real_graphs["coco"].words(k=20)["word"].str.contains("^(a|an|the) ").any()


def test_chinese_names_are_whole_words(real_graphs):
    expected = {
        "airplane": "飞机",
        "bicycle": "自行车",
        "cat": "猫",
        "chair": "椅子",
        "donut": "甜甜圈",
        "elephant": "大象",
        "giraffe": "长颈鹿",
        "horse": "马",
        "hot dog": "热狗",
        "laptop": "笔记本电脑",
        "zebra": "斑马",
    }
    assert dict(real_graphs["coco-chinese"].words(expected, k=1).select("label", "word").rows()) == expected


def test_real_relations(real_graphs):
    coco = set(real_graphs["coco"].relations().select("label", "relation", "name").rows())
    assert {("couch", "other name", "sofa"), ("train", "companion", "tracks")} <= coco
    assert not [row for row in coco if row[1] == "broader label"]  # a racket implies a person, but is not one
    sounds = set(
        real_graphs["audiocaps"].relations(["Car", "Animal"], k=30).select("label", "relation", "name").rows()
    )
    assert {("Car", "broader label", "Vehicle"), ("Animal", "narrower word", "dog")} <= sounds
