"""A graph's public file and its state file."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import comodal
from comodal.errors import ComodalError
from comodal.experiments.household import simulate
from comodal.report import write_report
from comodal.storage import ModelFile

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
COMMON = [{"labels": ["form"], "texts": [word]} for word in ("smith", "diabetes") * 9]
PRIVATE = [
    {"id": "patient-7731", "labels": ["form"], "texts": ["zebediah 4111111111111111 zebediah"]},
    {"id": "patient-7732", "labels": ["form"], "texts": ["smith diabetes"]},
    {"id": "patient-7733", "labels": ["form"], "texts": ["smith diabetes zebediah zebediah"]},
]
QUERIES = {
    "words": lambda graph: graph.words(k=10),
    "single words": lambda graph: graph.words(phrases=False),
    "labels": lambda graph: graph.labels(["sofa", "teddy bear"]),
    "related word": lambda graph: graph.related("sofa", k=50),
    "related label": lambda graph: graph.related(label="couch"),
    "relations": lambda graph: graph.relations(),
    "evaluate": lambda graph: graph.evaluate(score="all"),
    "zero-shot": lambda graph: graph.zero_shot(pairs=5, trials=2).drop("milliseconds"),
    "match": lambda graph: graph.match(["couch", "dog"], ["dog", "sofa"]),
    "tag": lambda graph: graph.tag(["a dog on the sofa", "zebediah"]),
    "edges": lambda graph: graph.tables()["edges"],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def graph(directory):
    graph = comodal.ConceptGraph().update(simulate(400)).update(COMMON + PRIVATE)
    graph.save(directory / "whole")
    shutil.copy(directory / "whole", directory / "public")
    return graph


def test_the_public_file_has_no_rare_word_wording_id_or_hash(graph, directory):
    content = (directory / "public").read_bytes()
    assert not any(secret in content for secret in (b"zebediah", b"4111", b"patient"))
    assert not any(key.tobytes() in content for key in graph.counts.history.keys.to_array())
    assert b"zebediah" in (directory / "whole.state").read_bytes()
    counts = comodal.load(directory / "public").counts
    pair = [counts.words.index("smith"), counts.words.index("diabetes")]
    assert pair not in counts.bigrams.tolist()
    assert counts.word_occurrences.min() >= 5 and counts.bigram_texts.min() >= 5
    assert "diabetes" not in comodal.load(directory / "public").related("smith")["name"]


def test_the_public_counts_do_not_depend_on_the_word_order_of_a_unique_text(tmp_path):
    words = ["smith", "has", "severe", "diabetes"]
    common = [{"labels": ["form"], "texts": [word]} for word in words * 9]
    for name, order in {"left": [0, 1, 2, 3], "right": [3, 1, 0, 2]}.items():
        unique = {"labels": ["form"], "texts": [" ".join(words[index] for index in order)]}
        comodal.ConceptGraph().update([*common, unique]).save(tmp_path / name)
    left, right = ModelFile(tmp_path / "left"), ModelFile(tmp_path / "right")
    assert all(np.array_equal(left[name], right[name]) for name in left if "summary" not in name)
    assert not all(np.array_equal(left.state[name], right.state[name]) for name in left.state)


@pytest.mark.parametrize("name", QUERIES)
def test_default_queries_do_not_depend_on_the_state(graph, directory, name):
    public = QUERIES[name](comodal.load(directory / "public"))
    assert public.height and public.equals(QUERIES[name](comodal.load(directory / "whole")))
    assert_frame_equal(public, QUERIES[name](graph))


def test_default_queries_read_no_array_of_the_state(graph, directory, monkeypatch, tmp_path):
    read_array, kinds = ModelFile._read_unverified, set()
    monkeypatch.setattr(
        ModelFile, "_read_unverified", lambda file, name: kinds.add(file.kind) or read_array(file, name)
    )
    whole, public = comodal.load(directory / "whole"), comodal.load(directory / "public")
    for query in QUERIES.values():
        query(whole)
    assert whole.info() == public.info() == graph.info() and repr(whole) == repr(graph)
    np.testing.assert_array_equal(*(model.embed().items["word"].vectors for model in (whole, public)))
    assert "zebediah" not in write_report(public, tmp_path / "report.html").read_text()
    assert kinds == {"graph"}


def test_a_label_with_only_rare_names_has_no_word_without_the_state(tmp_path):
    scenes = [{"labels": [f"label {n}"], "texts": [f"the name{n}"]} for n in range(4)] * 3
    (graph := comodal.ConceptGraph().update(scenes)).save(tmp_path / "g")
    (tmp_path / "g.state").unlink()
    assert graph.words().is_empty() and comodal.load(tmp_path / "g").words().is_empty()


def test_the_counts_are_whole_with_the_state(graph, directory):
    whole = comodal.load(directory / "whole")
    assert whole.counts == graph.counts and whole.labels("zebediah", min_count=4)["label"][0] == "form"
    with pytest.raises(ComodalError, match="has a count of 4"):
        whole.labels("zebediah")
    with pytest.raises(ComodalError, match="has a count of 2"):
        whole.labels("smith diabetes")


@pytest.mark.parametrize("problem", ["is missing", "belongs to another"])
def test_a_call_that_needs_the_state_says_so_and_changes_nothing(graph, directory, tmp_path, problem):
    path = shutil.copy(directory / "public", tmp_path / "g")
    other = comodal.learn(COMMON, tmp_path / "other")
    if problem != "is missing":
        shutil.copy(tmp_path / "other.state", tmp_path / "g.state")
    contents = {file: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    for call in (
        lambda: comodal.learn(COMMON, path, update=True),
        lambda: comodal.load(path).update(COMMON),
        lambda: comodal.merge([other, path], path, force=True),
        lambda: comodal.load(path).words(min_count=4),
        lambda: comodal.load(path).tag("dog", min_count=2),
        lambda: comodal.load(path).related("sofa", score="paper"),
    ):
        with pytest.raises(ComodalError, match=f"needs the model's state file.*{problem}"):
            call()
    assert contents == {file: file.read_bytes() for file in tmp_path.glob("[!.]*")}


def test_a_graph_without_its_state_can_be_saved_and_pickled(graph, directory, tmp_path):
    pickle.loads(pickle.dumps(comodal.load(directory / "public"))).save(tmp_path / "copy")
    assert not (tmp_path / "copy.state").exists()
    assert_frame_equal(comodal.load(tmp_path / "copy").words(), graph.words())


def test_save_replaces_another_file_only_with_force(graph, tmp_path):
    (tmp_path / "notes").write_text("text")
    with pytest.raises(ComodalError, match="force"):
        graph.save(tmp_path / "notes")
    graph.save(tmp_path / "notes", force=True)
    assert comodal.load(tmp_path / "notes").counts == graph.counts


def test_a_format_1_graph_becomes_two_files_and_counts_no_old_scene_again(tmp_path):
    path = shutil.copy(FIXTURES / "graph.comodal", tmp_path / "g")
    lines = (FIXTURES / "scenes.jsonl").read_text().splitlines(keepends=True)
    scenes = tmp_path / "scenes.jsonl"
    for index in range(2):
        lines.append(f'{{"labels": ["new"], "texts": ["text {index}"]}}\n')
        scenes.write_text("".join(lines))
        assert comodal.learn(scenes, path, update=True).counts == comodal.ConceptGraph().update(scenes).counts
    assert (tmp_path / "g.state").exists() and not ModelFile(path).meta["sources"][0]["marks"]
    scenes.write_text("".join(lines[1:]))
    for graph_path in (path, FIXTURES / "graph.comodal"):
        with pytest.raises(ComodalError, match="has changed since"):
            comodal.load(graph_path).update(scenes)
    with pytest.raises(ComodalError, match="would count twice"):
        comodal.load(FIXTURES / "graph.comodal").merge(comodal.ConceptGraph().update(scenes))
