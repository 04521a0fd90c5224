"""Closed-form concept vectors, matching, and the zero-shot protocols."""

from itertools import permutations

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

import comodal
from comodal.concepts.embedding import vectors
from comodal.concepts.embedding.closed_form import ProfileBuilder, compute_cosines
from comodal.concepts.embedding.spearman import find_best_mapping
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.zero_shot import find_correct_pairs, hidden_similarity, hide_pairs
from comodal.experiments.household import simulate

NAMES = ["apple", "bicycle", "dog", "kettle", "laptop", "towel"]


@pytest.fixture(scope="module")
def scenes():
    return simulate(3000)


@pytest.fixture(scope="module")
def graph(scenes):
    return comodal.ConceptGraph().update(scenes)


def compute_profile_cosines(counts):
    words = find_frequent_words(counts, 5)
    builder = ProfileBuilder(counts, words)
    labels = builder.build_label_profiles(np.arange(len(counts.labels)))
    return (labels @ builder.build_word_profiles(words).T).toarray()


def compute_space_cosines(space):
    return compute_cosines(space.items["label"].vectors, space.items["word"].vectors)


def test_the_vectors_preserve_the_profiles_cosines(graph):
    space = graph.embed()
    for items in space.items.values():
        assert np.linalg.norm(items.vectors, axis=1) == pytest.approx(1, abs=1e-4)
    assert compute_space_cosines(space) == pytest.approx(
        compute_profile_cosines(graph.counts.select_counts(5)), abs=1e-4
    )


def test_a_projection_approximates_the_cosines_for_any_block_size(graph, monkeypatch):
    space = graph.embed(dim=32)
    assert space.record["chosen"] == {"cosines": "projected"}
    assert np.std(compute_space_cosines(space) - compute_profile_cosines(graph.counts)) < 1.2 / np.sqrt(32)
    monkeypatch.setattr(vectors, "_WORD_BLOCK_SIZE", 7)
    assert compute_space_cosines(graph.embed(dim=32)) == pytest.approx(compute_space_cosines(space), abs=1e-5)


def test_the_space_stores_only_frequent_words_and_finds_names(graph, tmp_path):
    counts = graph.counts
    graph.embed(min_count=60).save(tmp_path / "space.comodal")
    space = comodal.load(tmp_path / "space.comodal")
    frequent = [word for word, n in zip(counts.words, counts.word_occurrences, strict=True) if n >= 60]
    assert space.items["word"].ids.to_list() == frequent
    assert len(frequent) < len(counts.words)
    nearest = dict(space.search("label", "word", k=1).select("query", "item").rows())
    assert [nearest[name] for name in NAMES] == NAMES


def test_match_follows_the_labels_order_and_scores_by_cosine(graph):
    labels = NAMES[2:] + NAMES[:2]
    table = graph.match(labels, [name.upper() for name in NAMES])
    assert table["label"].to_list() == table["word"].to_list() == labels
    nearest = graph.embed().search("label", "word", k=1).filter(pl.col("query") == "dog")
    assert table["score"][0] == pytest.approx(nearest["score"][0], abs=1e-4)


def test_match_reads_lists_from_paths(graph, tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("\n".join(NAMES))
    assert graph.match(path, path).equals(graph.match(NAMES, NAMES))


def test_match_takes_lists_of_unequal_length(graph):
    assert graph.match(["dog"], ["leash", "the", "dog", "cat"])["word"].to_list() == ["dog"]
    assert graph.match(NAMES, ["towel", "apple"])["label"].to_list() == ["apple", "towel"]


@pytest.mark.parametrize(
    ("labels", "words", "options", "message"),
    [
        (["dgo"], ["dog"], {}, "unknown label"),
        (["dog"], ["dogg"], {}, "did you mean 'dog'"),
        (["dog"], ["teddy bear"], {}, "single words"),
        ([], ["dog"], {}, "labels is empty"),
        (["dog"], [], {}, "words is empty"),
        (["dog"], ["dog"], {"method": "best"}, "unknown method"),
        (["dog"], ["dog"], {"layers": 2}, "paper's training"),
        (["dog"], ["dog"], {"dim": 8}, "paper's training"),
        (["dog"], ["dog"], {"min_count": 10**6}, "no word occurs"),
    ],
)
def test_match_refuses_invalid_requests(graph, labels, words, options, message):
    with pytest.raises(comodal.ComodalError, match=message):
        graph.match(labels, words, **options)


def test_embed_needs_one_scene_with_labels_and_text():
    graph = comodal.ConceptGraph().update([{"labels": ["a"]}, {"texts": ["x"]}])
    with pytest.raises(comodal.ComodalError, match="both labels and text"):
        graph.embed(min_count=1)
    space = graph.update({"labels": ["b"], "texts": ["y"]}).embed(min_count=1)
    assert np.isfinite(compute_space_cosines(space)).all()
    assert compute_space_cosines(space)[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("protocol", ["pair", "strict"])
def test_hiding_clears_every_label_word_count_and_nothing_else(graph, protocol):
    counts = graph.counts
    labels, words = find_correct_pairs(counts)[::4].T
    is_cleared = np.zeros(counts.label_word.shape, bool)
    is_cleared[labels, words] = True
    if protocol == "strict":
        is_cleared[labels], is_cleared[:, words] = True, True
    hidden = hide_pairs(counts, labels, words, protocol)
    masks = {
        "label_word": is_cleared,
        "text_label_word": is_cleared,
        "label_bigram": is_cleared[:, counts.bigrams].any(axis=2),
    }
    for name, mask in masks.items():
        assert np.array_equal(getattr(hidden, name).toarray(), getattr(counts, name).toarray() * ~mask)
    assert hidden.replace(**{name: getattr(counts, name) for name in masks}) == counts


@pytest.mark.parametrize("protocol", ["pair", "strict"])
def test_zero_shot_beats_its_baselines_and_ignores_label_spelling(scenes, graph, protocol):
    options = {"pairs": 8, "trials": 8, "protocol": protocol, "mappings": 400}
    table = graph.zero_shot(**options)
    assert table["method"].to_list() == ["closed-form", "random", "spearman", "no-alignment"]
    accuracy = dict(table.select("method", "accuracy").rows())
    assert accuracy["closed-form"] > 55
    assert max(accuracy["random"], accuracy["no-alignment"]) < 30

    codes = {label: f"/m/{99 - index}" for index, label in enumerate(graph.counts.labels)}
    renamed_scenes = scenes.with_columns(pl.col("labels").list.eval(pl.element().replace(codes)))
    gold = [(codes[label], label) for label in codes]
    renamed_table = comodal.ConceptGraph().update(renamed_scenes).zero_shot(gold=gold, **options)
    assert renamed_table["accuracy"][0] == accuracy["closed-form"]


def test_zero_shot_reports_the_whole_pool_beside_the_filtered_one(graph):
    options = {"pairs": 8, "trials": 3, "protocol": "strict", "baselines": ["random"]}
    filtered, whole = (graph.zero_shot(min_shared=min_shared, **options) for min_shared in (100, 0))
    assert filtered["pool"][0] == len(find_correct_pairs(graph.counts, min_shared=100)) < whole["pool"][0]
    for table in (filtered, whole):
        assert table.select("whole_pool", "whole_pool_accuracy").rows() == whole["pool", "accuracy"].rows()


def test_the_similarity_matrix_is_largest_on_its_diagonal(graph):
    labels, words, similarity = hidden_similarity(graph.counts, pairs=12)
    assert labels == words == sorted(labels)
    assert similarity.diagonal().mean() > similarity.mean() + similarity.std()


@pytest.mark.parametrize(
    "options",
    [{"pairs": 1}, {"pairs": 500}, {"trials": 0}, {"protocol": "x"}, {"baselines": ["x"]}, {"mappings": 0}],
)
def test_zero_shot_refuses_invalid_options(graph, options):
    with pytest.raises(comodal.ComodalError, match=next(iter(options)).removesuffix("s")):
        graph.zero_shot(**options)


@pytest.mark.parametrize("mappings", [120, 119], ids=["all", "sampled"])
def test_the_spearman_baseline_agrees_with_scipy(mappings):
    rng, upper = np.random.default_rng(0), np.triu_indices(5, 1)
    left, right = (np.round(table + table.T, 1) for table in rng.random((2, 5, 5)))

    def compute_correlation(mapping):
        return spearmanr(left[upper], right[np.ix_(mapping, mapping)][upper]).statistic

    correlations = sorted(map(compute_correlation, permutations(range(5))))
    best_correlation = compute_correlation(find_best_mapping(left, right, mappings, rng))
    assert best_correlation >= correlations[-1 if mappings == 120 else -5] - 1e-9


def test_the_embed_and_match_commands(cli, graph, tmp_path):
    model, space = tmp_path / "graph.comodal", tmp_path / "space.comodal"
    graph.save(model)
    assert "closed-form" in cli("embed", model, "-o", space).out
    assert "--force" in cli("embed", model, "-o", space, fails=True).err
    assert "also an input" in cli("embed", model, "-o", model, "--force", fails=True).err
    refused = cli("embed", model, "-o", space, "--force", "--layers", 2, fails=True)
    assert refused.err.startswith("error: layers is for the paper's training; add --method paper")

    (tmp_path / "labels.txt").write_text("dog\ncouch\n")
    (tmp_path / "words.txt").write_text("sofa\nkettle\nhound\n")
    list_options = ["--labels", tmp_path / "labels.txt", "--words", tmp_path / "words.txt"]
    result = cli("match", model, *list_options, "-o", tmp_path / "pairs.csv")
    assert pl.read_csv(tmp_path / "pairs.csv").drop("score").rows() == [("dog", "hound"), ("couch", "sofa")]
    assert "words left without a partner: 1" in result.err
    assert "is a graph" in cli("match", model, fails=True).err
    assert "is a space" in cli("match", space, *list_options, fails=True).err

    items = comodal.load(space).items
    for view, stored_items in items.items():
        rows = [stored_items.ids.index_of(name) for name in NAMES]
        np.savez(tmp_path / f"{view}.npz", ids=NAMES, vectors=stored_items.vectors[rows])
    cli("match", space, *(f"{view}={tmp_path / view}.npz" for view in items), "-o", tmp_path / "pairs.csv")
    assert pl.read_csv(tmp_path / "pairs.csv").drop("score").sort("label").rows() == [(n, n) for n in NAMES]
