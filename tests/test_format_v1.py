"""Model files of format 1 open whole, and give the answers that they gave when they were written.

The fixtures come from the demo's data: its first 400 simulated scenes, and the halves of scikit-learn's first
150 digits. `answers.json` holds what each model said then. Never make them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import comodal
from comodal.storage import ModelFile

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
ANSWERS = json.loads((FIXTURES / "answers.json").read_text("utf-8"))
GALLERY_ANSWERS = json.loads((FIXTURES / "gallery-answers.json").read_text("utf-8"))
SPACES = ("linear", "kernel", "updatable")


def load_halves(rows):
    return dict(zip(("top", "bottom"), np.hsplit(load_digits().data[rows], 2), strict=True))


@pytest.mark.parametrize("name", ["graph", "concepts", *SPACES])
def test_it_opens_and_saves_again_whole(name, cli, tmp_path):
    path = FIXTURES / f"{name}.comodal"
    assert ModelFile(path).version == 1
    cli("info", path)
    comodal.load(path).save(tmp_path / "again.comodal")
    assert comodal.load(tmp_path / "again.comodal").info() == comodal.load(path).info()


def test_the_graph_holds_its_scenes_counts_and_knows_its_file(tmp_path):
    scenes, graph = FIXTURES / "scenes.jsonl", comodal.load(FIXTURES / "graph.comodal")
    assert graph.counts == comodal.ConceptGraph().update(comodal.read_scenes(scenes)).counts
    words = graph.words(["couch", "dog"], k=2, score="cross")
    assert words["word"].to_list() == ANSWERS["words"]
    assert words["probability"].to_list() == pytest.approx(ANSWERS["probabilities"])
    copy = shutil.copy(FIXTURES / "graph.comodal", tmp_path)
    assert comodal.learn(scenes, copy, update=True).counts == graph.counts


def test_concept_vectors_keep_their_items():
    results = comodal.load(FIXTURES / "concepts.comodal").search("label", "word", items=["couch", "dog"], k=2)
    assert results["item"].to_list() == ANSWERS["nearest words"]


@pytest.mark.parametrize("name", SPACES)
def test_a_space_maps_rows_as_it_did(name):
    space = comodal.load(FIXTURES / f"{name}.comodal")
    for view, rows in load_halves(slice(1000, 1002)).items():
        vectors = space.transform(view, rows, role="gallery")
        np.testing.assert_allclose(vectors, ANSWERS[name][view], atol=1e-3)


def test_an_updatable_space_takes_more_items():
    aligner = comodal.Aligner.from_space(comodal.load(FIXTURES / "updatable.comodal"))
    space = aligner.partial_fit(load_halves(slice(150, 300))).space_
    single_fit = comodal.Aligner(**space.record["settings"]).fit(load_halves(slice(300))).space_
    assert space.record["items"] == 300
    rows = load_halves(slice(1000, 1020))
    cosines = [
        model.transform("top", rows["top"]) @ model.transform("bottom", rows["bottom"]).T
        for model in (space, single_fit)
    ]
    np.testing.assert_allclose(*cosines, atol=1e-3)


@pytest.mark.parametrize("file_name", GALLERY_ANSWERS)
def test_a_prepared_gallery_is_still_accepted_by_its_space(file_name, tmp_path):
    """A gallery records its space's fingerprint, which must survive saving the space in a later format."""
    space = comodal.load(FIXTURES / f"{file_name.partition('-')[0]}.comodal")
    space.save(tmp_path / "resaved.comodal")
    queries = {"top": load_halves(slice(1000, 1002))["top"]}
    for model in (space, comodal.load(tmp_path / "resaved.comodal")):
        results = model.search(queries, {"bottom": comodal.read_view(FIXTURES / file_name)}, k=3)
        assert results["item"].to_list() == GALLERY_ANSWERS[file_name]["item"]
        assert results["score"].to_list() == pytest.approx(GALLERY_ANSWERS[file_name]["score"], abs=1e-4)
