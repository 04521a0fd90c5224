import pickle

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from comodal import ComodalError, ConceptGraph
from comodal.experiments.household import OBJECT_CLASSES, list_true_relations, simulate

SCENES = simulate(4000)


@pytest.fixture(scope="module")
def graph():
    return ConceptGraph().update(SCENES)


def learn_graph(*scenes, repeats=6):
    return ConceptGraph().update([{"labels": labels, "texts": texts} for labels, *texts in scenes] * repeats)


def get_top_names(graph, **options):
    return dict(graph.words(k=1, **options).select("label", "word").rows())


def test_the_simulator_is_seeded_and_varied():
    assert simulate(50, seed=1).equals(simulate(50, seed=1))
    assert not simulate(50, seed=1).equals(simulate(50, seed=2))
    texts = SCENES["texts"].explode().drop_nulls()
    assert texts.n_unique() > 0.7 * len(texts)
    assert (SCENES["texts"].list.len() == 0).any()


def test_every_mentioned_object_is_named(graph):
    mentioned = [object_class.label for object_class in OBJECT_CLASSES if object_class.salience]
    assert graph.words(mentioned, k=1)["word"].to_list() == mentioned


def test_a_broad_label_is_not_exexpecteded_away_by_its_narrower_ones(graph):
    assert graph.words(["animal", "fruit"], k=1)["word"].to_list() == ["animal", "fruit"]


def test_other_names_come_before_companions(graph):
    for object_class in OBJECT_CLASSES:
        if object_class.synonyms:
            assert graph.words(object_class.label, k=2)["word"][1] in object_class.synonyms


def test_probabilities_sum_to_one_and_do_not_depend_on_the_query(graph):
    all_words = graph.words(k=10_000)
    assert all_words.group_by("label").agg(pl.sum("probability"))["probability"].to_list() == pytest.approx(
        [1] * len(graph.counts.labels)
    )
    assert not all_words.select("label", "word").is_duplicated().any()
    assert_frame_equal(graph.words("teddy bear", k=3), all_words.filter(label="teddy bear").head(3))
    assert graph.labels("sofa", k=100)["probability"].sum() == pytest.approx(1)


def test_labels_normalizes_words_and_phrases(graph):
    table = graph.labels([" Sofa", "DOG!", "Teddy  Bear", "small teddy bear"], k=1)
    assert table.select("word", "label").rows() == [
        ("sofa", "couch"),
        ("dog", "dog"),
        ("teddy bear", "teddy bear"),
        ("small teddy bear", "teddy bear"),
    ]


def test_relations_match_the_known_answers(graph):
    actual, expected = graph.relations(k=20), list_true_relations()
    for relation, recall, precision in [
        ("other name", 0.9, 0.7),
        ("narrower word", 0.9, 0.9),
        ("companion", 1, 0.4),
        ("broader label", 1, 1),
        ("narrower label", 1, 1),
    ]:
        actual_pairs = set(actual.filter(relation=relation).select("label", "name").rows())
        expected_pairs = set(expected.filter(relation=relation).select("label", "name").rows())
        hit_count = len(actual_pairs & expected_pairs)
        assert hit_count >= max(recall * len(expected_pairs), precision * len(actual_pairs)), relation
    assert_frame_equal(graph.relations("animal", k=20), actual.filter(label="animal"))


def test_labels_are_opaque(graph):
    codes = {label: f"/m/{99 - index}" for index, label in enumerate(graph.counts.labels)}
    encoded_graph = ConceptGraph().update(
        SCENES.with_columns(pl.col("labels").list.eval(pl.element().replace(codes)))
    )
    expected = graph.words(k=3).with_columns(pl.col("label").replace(codes))
    assert_frame_equal(encoded_graph.words(codes.values(), k=3), expected)
    expected = graph.relations().filter(~pl.col("relation").str.ends_with("label"))
    actual = encoded_graph.relations(codes.values()).filter(~pl.col("relation").str.ends_with("label"))
    assert_frame_equal(actual, expected.with_columns(pl.col("label").replace(codes)))
    gold = {code: label for label, code in codes.items()}
    expected = graph.evaluate(score="all", all_labels=True).filter(group="all")
    assert_frame_equal(encoded_graph.evaluate(score="all", gold=gold).drop("group"), expected.drop("group"))


def test_updates_merges_pickles_and_files_give_one_graph(graph, tmp_path):
    incremental = ConceptGraph()
    for scene in SCENES[:40].to_dicts():
        assert incremental.update(scene) is incremental
    merged = incremental.merge(ConceptGraph().update(SCENES[40:]))
    assert incremental.info()["scenes"] == 40
    merged.save(tmp_path / "graph.comodal")
    restored = pickle.loads(pickle.dumps(ConceptGraph.load(tmp_path / "graph.comodal")))
    assert_frame_equal(restored.words(), graph.words())
    assert repr(restored).startswith("ConceptGraph(4,000 scenes, 39 labels, ")


def test_twelve_scenes_are_enough_to_name_three_labels():
    graph = learn_graph(
        (["1"], "A dog runs."),
        (["1", "2"], "A dog with a ball"),
        (["3"], "A cat sleeps"),
        (["3", "2"], "The cat and a ball"),
        repeats=3,
    )
    assert get_top_names(graph) == {"1": "dog", "2": "ball", "3": "cat"}
    assert graph.relations()["name"].to_list() == ["dog", "ball", "cat"]


def test_constant_label_gets_the_most_frequent_words_and_a_warning(caplog):
    assert get_top_names(learn_graph((["only"], "A dog runs"), (["only"], "the dog sleeps"))) == {
        "only": "dog"
    }
    assert "every scene with text has 'only'" in caplog.text


def test_labels_that_always_occur_together_share_their_words():
    graph = learn_graph((["a", "b"], "the salt"), (["c"], "the cup"))
    assert graph.labels("salt")["probability"].to_list() == pytest.approx([0.5, 0.5])
    assert get_top_names(graph) == {"a": "salt", "b": "salt", "c": "cup"}


def test_mutually_exclusive_labels_have_other_names():
    cows = [(["1"], "a cow")] * 2 + [(["1"], "the cattle")]
    graph = learn_graph(*cows, (["2"], "a dog"), (["2"], "a dog"), (["2"], "the dog"), repeats=30)
    assert graph.relations("1").select("relation", "name").rows() == [
        ("name", "cow"),
        ("other name", "cattle"),
    ]


def test_unnamed_labels_log_a_warning(caplog):
    graph = learn_graph((["dog"], "a dog"), (["cat"], "a cat"), (["mute"],), repeats=2)
    assert graph.words().is_empty()
    assert "no scene with text has 'mute'" in caplog.text
    assert "no word that occurs 5 times is associated with 'cat', 'dog'; lower --min-count" in caplog.text
    assert get_top_names(graph, min_count=2) == {"cat": "cat", "dog": "dog"}


def test_the_only_frequent_word_is_not_a_name(caplog):
    dogs = [(["dog"], f"a dog and a {thing}") for thing in ("ball", "bone", "man", "tree")]
    graph = learn_graph(*dogs, (["cat"], "a cat and a mouse"), *[(["car"], "car")] * 5, repeats=1)
    assert graph.words(k=1).select("label", "word").rows() == [("car", "car")]
    assert "is associated with 'cat', 'dog'; lower --min-count" in caplog.text
    assert graph.relations()["label"].unique().to_list() == ["car"]


@pytest.mark.parametrize("scenes", [[], [([], "no labels")], [(["no", "text"],)]])
def test_graph_without_label_word_pairs_returns_empty_tables(graph, scenes):
    empty_graph = learn_graph(*scenes)
    assert empty_graph.words().schema == graph.words().schema
    assert empty_graph.relations().schema == graph.relations().schema
    assert empty_graph.words().is_empty()
    assert empty_graph.tables()["lexicon"].is_empty()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda graph: graph.words("cuoch"), "unknown label 'cuoch'; did you mean 'couch'"),
        (lambda graph: graph.labels("soffa"), "unknown word 'soffa'; did you mean 'sofa'"),
        (lambda graph: graph.labels("sofa", min_count=10_000), "under the minimum count of 10000"),
        (lambda graph: graph.labels("bear teddy"), "no text has the phrase"),
        (lambda graph: graph.labels("teddy bear", score="cross"), "single words"),
        (lambda graph: graph.labels([]), "at least one word"),
        (lambda graph: graph.words(score="best"), "unknown score 'best'"),
        (lambda graph: graph.words(k=0), "k must be at least 1"),
        (lambda graph: graph.words(min_count=float("nan")), "min_count must be at least 1"),
        (lambda graph: graph.related(), "either a word or a label"),
        (lambda graph: graph.related(word="teddy bear"), "takes one word"),
        (lambda graph: graph.related(word="dog", score="cross"), "unknown score"),
        (lambda graph: graph.merge("other.comodal"), "merges only with graphs"),
    ],
)
def test_invalid_queries_raise(graph, query, message):
    with pytest.raises(ComodalError, match=message):
        query(graph)
