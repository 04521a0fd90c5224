"""A graph's trained tagger: its quality, its sample, its files and its evaluation."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score

import comodal
from comodal import ComodalError, ConceptGraph
from comodal.concepts.counting import sample
from comodal.concepts.tagging import training
from comodal.concepts.tagging.tagger import Tagger

NOUNS = ("card", "account", "wallet")
FILLERS = ("please", "today", "now", "help", "again", "money", "move", "send")


def generate_scenes(count, seed=0, noise=0.0):
    """Transfers between two nouns. Only the word order tells `card>wallet` from `wallet>card`."""
    rng = np.random.default_rng(seed)
    scenes = []
    for index in range(count):
        source, target = rng.permutation(NOUNS)[:2]
        text = f"{' '.join(rng.choice(FILLERS, 4))} from {source} to {target}"
        label = ">".join(rng.permutation(NOUNS)[:2] if rng.random() < noise else (source, target))
        scenes.append({"id": f"{seed}-{index}", "labels": [label], "texts": [text]})
    return pl.DataFrame(scenes)


TRAIN, TEST = generate_scenes(600, noise=0.3), generate_scenes(600, seed=1, noise=0.3)


@pytest.fixture(scope="module")
def graph():
    return ConceptGraph().update(TRAIN)


def get_best_tags(graph, scenes):
    tags = graph.tag(scenes, k=1).join(scenes, "id")
    return tags.with_columns(is_right=pl.col("labels").list.contains(pl.col("label")))


def test_word_order_is_learned_and_scores_match_the_fraction_that_is_right(graph):
    assert get_best_tags(graph, generate_scenes(200, seed=2))["is_right"].mean() > 0.9
    tags = get_best_tags(graph, TEST)
    assert tags["score"].mean() == pytest.approx(tags["is_right"].mean(), abs=0.07)
    assert get_best_tags(ConceptGraph(tagger=False).update(TRAIN), TEST)["is_right"].mean() < 0.5


def test_scores_add_up_to_one_at_most_only_for_single_label_scenes(graph):
    assert graph.tag(TEST, k=6).group_by("id").agg(pl.sum("score"))["score"].max() <= 1 + 1e-6
    two_labels = TRAIN.with_columns(pl.col("labels").list.first().str.split(">"))
    assert ConceptGraph().update(two_labels).tag("from card to wallet")["score"].sum() > 1.5


def test_off_topic_text_gets_low_scores(graph):
    off_topic = (
        "the minister flew from Kuwait to Geneva for talks on oil output, and lost a card and a wallet"
    )
    assert graph.tag(off_topic)["score"][0] < 0.1
    assert graph.tag("kindly move money from card to wallet")["score"][0] > 0.5


def test_a_hundred_chinese_scenes_are_enough():
    def translate(scenes):
        words = ["from ", " to ", *NOUNS]
        return scenes.with_columns(
            pl.col("texts").list.first().str.replace_many(words, ["从", "到", "卡", "账户", "钱包"])
        )

    graph = ConceptGraph().update(translate(generate_scenes(100)))
    assert get_best_tags(graph, translate(generate_scenes(50, seed=1)))["is_right"].all()


@pytest.mark.parametrize("max_size", [12_000, 10**6])
def test_any_order_update_or_merge_gives_the_same_tagger(monkeypatch, tmp_path, max_size):
    monkeypatch.setattr(sample, "_MAX_SIZE", max_size)
    monkeypatch.setattr(sample, "_MAX_PENDING_BATCHES", 2)
    scenes = pl.concat([TRAIN, TRAIN[[0] * 50].with_columns(id=pl.int_range(50).cast(pl.String))])
    whole = ConceptGraph().update(scenes)
    assert (whole.counts.history.sample.flush().scenes["size"].sum() > 12_000) == (max_size > 12_000)
    parts = list(scenes.sample(fraction=1, shuffle=True, seed=0).iter_slices(220))
    for part in (*parts, parts[0]):
        comodal.learn(part, tmp_path / "updated", update=True)
    merged = comodal.merge([ConceptGraph().update(part) for part in parts])
    expected = whole.tag(TEST)
    assert comodal.load(tmp_path / "updated").tag(TEST).equals(expected) and merged.tag(TEST).equals(expected)


def test_a_label_outside_the_classifier_keeps_the_count_models_score(monkeypatch):
    monkeypatch.setattr(training, "_MAX_LABELS", 6)
    scenes = [*TRAIN.to_dicts(), *[{"labels": ["loan", "credit"], "texts": ["mortgage today"]}] * 9]
    left, right = (
        ConceptGraph(tagger=tagger).update(scenes).tag("mortgage", k=2) for tagger in (True, False)
    )
    assert set(left["label"]) == {"loan", "credit"} and left.equals(right)


def list_wordings(vocabulary):
    first, second = np.divmod(vocabulary.pairs, len(vocabulary.words))
    pairs = vocabulary.words.gather(first) + " " + vocabulary.words.gather(second)
    return {*vocabulary.words, *vocabulary.ngrams, *pairs}


def test_the_public_file_tags_alone_and_has_no_feature_of_under_five_scenes(tmp_path):
    private = [{"labels": ["card>wallet"], "texts": ["zyxqv wallet card " * 3]}] * 4
    graph = comodal.learn([*TRAIN.to_dicts(), *private], tmp_path / "whole")
    public = comodal.load(shutil.copy(tmp_path / "whole", tmp_path / "public"))
    assert public.tag(TEST).equals(graph.tag(TEST))
    assert public.tag(TEST, min_count=50).equals(graph.tag(TEST, min_count=50))
    wordings, rarer_wordings = (
        list_wordings(Tagger(model.counts, min_count).classifier.vocabulary)
        for model, min_count in ((public, 5), (comodal.load(tmp_path / "whole"), 4))
    )
    assert "from card" in wordings and {"zyxqv", "yxq", "wallet card"} <= rarer_wordings - wordings


def test_no_tagger_keeps_no_scene_through_updates_and_merges(cli, graph, tmp_path):
    TEST.write_ndjson(tmp_path / "test.jsonl")
    cli("learn", tmp_path / "test.jsonl", "-o", tmp_path / "graph", "--no-tagger")
    merged = graph.merge(comodal.load(tmp_path / "graph"))
    updated = comodal.learn(TRAIN, tmp_path / "graph", update=True)
    expected = ConceptGraph(tagger=False).update(TRAIN).update(TEST).tag(TEST)
    assert merged.tag(TEST).equals(expected) and updated.tag(TEST).equals(expected)
    assert comodal.load(tmp_path / "graph").counts.history.sample is None


def test_an_update_of_a_format_1_graph_trains_no_classifier():
    graph = comodal.load(Path(__file__).parents[1] / "fixtures/v1/graph.comodal").update(TRAIN)
    assert Tagger(graph.counts).classifier is None


def test_the_evaluation_equals_scikit_learns(graph):
    extra = [("a", ["unseen"], ["from card"]), ("b", ["card>wallet"], ["zzz"]), ("c", [], ["to card"])]
    scenes = pl.concat([TEST, pl.DataFrame(extra, TEST.schema, orient="row")])
    table = graph.evaluate_tagging([*scenes.to_dicts(), {"labels": ["card>wallet"], "texts": []}])
    labels = [*graph.counts.labels, "unseen"]
    score_by_pair = {(scene, label): score for scene, label, score in graph.tag(scenes, k=6).rows()}
    scores = np.array([[score_by_pair.get((scene, label), 0) for label in labels] for scene in scenes["id"]])
    truth = np.array([[label in row for label in labels] for row in scenes["labels"].to_list()])
    for row in table.iter_rows(named=True):
        columns = slice(None) if row["label"] == "(all)" else [labels.index(row["label"])]
        is_tag, is_true = scores[:, columns] >= row["threshold"], truth[:, columns]
        assert row["recall"] == pytest.approx(100 * recall_score(is_true.ravel(), is_tag.ravel()))
        assert row["coverage"] == pytest.approx(100 * is_tag.any(axis=1).mean())
        expected = 100 * precision_score(is_true.ravel(), is_tag.ravel()) if is_tag.any() else None
        assert row["precision"] == pytest.approx(expected)
    overall = table.row(0, named=True)
    assert overall["scenes"] == 603 and table.row(-1)[:2] == ("unseen", 1)
    assert overall["average_precision"] == pytest.approx(
        100 * average_precision_score(truth[:, :6], scores[:, :6]), abs=0.3
    )
    assert overall["precision_at_1"] == pytest.approx(
        100 * get_best_tags(graph, scenes)["is_right"].sum() / 602
    )


def test_the_evaluate_command_warns_about_a_learned_file(cli, graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.write_ndjson("train.jsonl")
    cli("learn", "train.jsonl", "-o", "graph")
    assert (
        "learned from train.jsonl"
        in cli("evaluate", "graph", "train.jsonl", "--tagging", "-o", "out.parquet").err
    )
    assert pl.read_parquet("out.parquet").equals(graph.evaluate_tagging(TRAIN))
    with pytest.raises(ComodalError, match="no test scene has both labels and text"):
        graph.evaluate_tagging(TEST.drop("labels"))
