import json
import re

import numpy as np
import polars as pl
import pytest

import comodal
from comodal.concepts.embedding import vectors
from comodal.concepts.embedding.gradient import train_vectors
from comodal.experiments.concepts.paper import reproduce
from comodal.experiments.concepts.study import read_published_table
from comodal.io.downloads import DATA_SETS

pytest.importorskip("torch")
pytest.importorskip("nltk")

# Each label's texts contain its name, except for the last label, whose name occurs only in other scenes.
LABELS = ["Dog", "Cat", "Cup", "Table", "Chair", "Book", "Lamp", "Door", "Car", "Tree", "Boat", "Couch"]
WORDS = [label.lower() for label in LABELS[:-1]] + ["sofa"]
QUICK_OPTIONS = ["--trials", 1, "--steps", 2]


def make_scenes(count=400):
    rng = np.random.default_rng(0)
    scenes = []
    for index in range(count):
        label_indices = np.unique((rng.integers(len(LABELS)) + rng.integers(3, size=2)) % len(LABELS))
        text = f"We can see {' and '.join(f'a {WORDS[n]}' for n in label_indices)}. It isn't dark"
        text += ", like a couch." if index % 10 == 0 and "sofa" not in text else "."
        scenes.append({"id": f"{index:016x}", "labels": [LABELS[n] for n in label_indices], "texts": [text]})
    return scenes


@pytest.fixture(scope="module")
def open_images(tmp_path_factory):
    """The arguments for a directory like the one `download open-images` leaves. Some images have no text."""
    directory, data_set = tmp_path_factory.mktemp("open-images"), DATA_SETS["open-images"]
    names = directory / data_set.names.name
    names.write_text("".join(f"/m/0{n},{label}\n" for n, label in enumerate(LABELS)))
    for start, (labels, narratives) in enumerate(data_set.splits.values()):
        scenes = make_scenes()[start::3]
        rows = [
            f"{scene['id']},verification,/m/0{n},{int(label in scene['labels'])}\n"
            for scene in scenes
            for n, label in enumerate(LABELS)
        ]
        (directory / labels.name).write_text("".join(["ImageID,Source,LabelName,Confidence\n", *rows]))
        lines = [
            {"dataset_id": "open_images", "image_id": s["id"], "annotator_id": 1, "caption": s["texts"][0]}
            for s in scenes[10:]
        ]
        (directory / narratives.name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [directory, "--names", names]


@pytest.fixture
def training_calls(monkeypatch):
    """The options of each training that runs."""
    recorded_options = []

    def record_training(counts, vocabulary, options):
        recorded_options.append(options)
        return train_vectors(counts, vocabulary, options)

    monkeypatch.setattr(vectors, "train_vectors", record_training)
    return recorded_options


def test_the_whole_paper_runs_on_open_images_files(cli, open_images, tmp_path, training_calls):
    detected = tmp_path / "detected.jsonl"
    pl.DataFrame(make_scenes(200)).write_ndjson(detected)
    printed = cli(
        "reproduce", "concepts", *open_images, "--detected", detected, "-o", tmp_path, *QUICK_OPTIONS
    )

    def read_result(name):
        return pl.read_csv(tmp_path / f"concepts-{name}.csv")

    page = (tmp_path / "concepts.html").read_text()
    names = [f"Table {n}" for n in range(1, 12)] + ["Figure 3", "Figure 4", "Departures"]
    assert all(f"<h2>{name}</h2>" in page for name in names)
    assert "400 scenes, 370 texts, 12 labels" in page
    assert str(tmp_path / "concepts.html") in printed.out

    graphs = [comodal.load(path) for path in (tmp_path / "cells").glob("graph-*.comodal")]
    assert [{".", "n't"} <= set(graph.counts.words) for graph in graphs] == [True, True]  # NLTK's tokens

    naming = read_result("table-1").filter(method="The paper's")
    assert naming["top1"].to_list() == pytest.approx([100 * 11 / 12] * 2)
    assert naming["paper_top1"].to_list() == [75.88, 70.77]
    assert read_result("figure-3")["top1"][-1] == pytest.approx(naming["top1"][0])
    assert read_result("table-5")["label"].to_list() == read_result("table-7")["label"].to_list() == ["Couch"]
    assert read_result("table-5")["words"][0].startswith("sofa ")
    assert read_result("table-4").filter(label="Dog")["paper"][0] == "dog 77.47, dogs 11.26, belt 3.91"
    assert read_result("table-2")["success"].to_list() == [True] * 9 + [False]
    assert read_result("figure-4").height == 12 * 12

    # Twelve labels are too few for the cells of 20 pairs.
    assert read_result("table-3")["paper_accuracy"].to_list() == [13.0, 10.67, 13.33, 63.33, None]
    assert read_result("table-10")["pairs"].unique_counts().to_list() == [13, 13]
    assert read_result("table-11")["paper_milliseconds"].to_list() == [52.25, 0.18, 449887.29, 0.19]
    assert read_result("table-8").height == read_result("table-9").height == 18
    # Tables 3 and 11 are parts of Table 10, which shares one cell with Table 8. Figure 4 trains twice.
    assert len(training_calls) == 18 + 18 + 2 * 11 - 1 + 2
    assert {(options.layers, options.propagation) for options in training_calls} == {
        (layers, rate) for layers in range(1, 7) for rate in (0.1, 0.3, 0.5)
    }


def test_an_interrupted_run_resumes_with_the_same_results(tmp_path, training_calls, monkeypatch):
    options = {"only": ["table-1", "table-3"], "trials": 3, "steps": 2, "tokenizer": "default"}
    uninterrupted = reproduce(make_scenes(), tmp_path / "uninterrupted", **options)["table-3"].tables["cells"]
    assert len(training_calls) == 6

    training_calls.clear()
    record_training = vectors.train_vectors

    def train_until_interrupted(*arguments, **keywords):
        if len(training_calls) == 4:
            raise KeyboardInterrupt
        return record_training(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vectors, "train_vectors", train_until_interrupted)
        reproduce(make_scenes(), tmp_path, **options)
    assert "<h2>Table 1</h2>" in (tmp_path / "concepts.html").read_text()
    assert reproduce(make_scenes(), tmp_path, **options)["table-3"].tables["cells"].equals(uninterrupted)
    assert len(training_calls) == 6

    reproduce(make_scenes(), tmp_path, **options | {"trials": 4})
    assert len(training_calls) == 8


@pytest.mark.parametrize("change", [{"seed": 1}, {"min_count": 6}, {"steps": 3}, {"scenes": 399}])
def test_the_cache_is_not_reused_for_other_data_or_options(tmp_path, training_calls, change):
    options = {"only": ["table-3"], "trials": 1, "steps": 2, "tokenizer": "default", "scenes": 400}
    for keywords in (options.copy(), options | change):
        reproduce(make_scenes(keywords.pop("scenes")), tmp_path, **keywords)
    assert len(training_calls) == 4


def test_the_page_includes_previous_runs_and_escapes_labels(tmp_path):
    scenes = [{**scene, "labels": [f"<{name}>" for name in scene["labels"]]} for scene in make_scenes()]
    for name in ("table-4", "table-1"):
        reproduce(scenes, tmp_path, only=name, tokenizer="default")
    page = (tmp_path / "concepts.html").read_text()
    assert re.findall(r"<h2>([\w ]+)</h2>", page) == ["Table 1", "Table 4", "Departures"]
    assert "&lt;Dog&gt;" in page
    assert "<Dog>" not in page


def test_the_published_tables_are_complete():
    cells, words = read_published_table("zero_shot"), read_published_table("words")
    assert cells["table"].unique_counts().to_list() == [18, 18, 39]
    assert cells.filter(table=9, layers=5, propagation=0.3)["paper_accuracy"].item() == 37.5
    assert not words.select("table", "label").is_duplicated().any()
    assert words["paper"].str.count_matches(",").eq(2).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "table-12"], "choose from table-1, "),
        (["--only", "table-6"], "needs --detected"),
        (["--trials", 0], "trials must be at least 1"),
        (["--tokenizer", "spaces"], "unknown tokenizer"),
        (["--retrieval", "pokemon"], "--retrieval is not for concepts"),
        (["--only", "table-8", "--min-count", 300], "only 0 labels"),
        (["--only", "figure-4", "--min-count", 300], "only 0 labels"),
    ],
)
def test_invalid_arguments_are_refused(cli, open_images, tmp_path, arguments, message):
    assert message in cli("reproduce", "concepts", *open_images, "-o", tmp_path, *arguments, fails=True).err
    assert not (tmp_path / "concepts.html").exists()


def test_reproduce_takes_paths_and_frames_with_reading_options(tmp_path):
    options = {"only": ["table-1"], "tokenizer": "default"}
    expected = reproduce(make_scenes(), tmp_path / "dicts", detected=make_scenes(200), **options)
    table = pl.DataFrame(make_scenes()).rename({"labels": "Things", "texts": "Blurb"})
    table.write_parquet(tmp_path / "scenes.parquet")
    pl.DataFrame(make_scenes(200)).write_ndjson(tmp_path / "detected.jsonl")
    options |= {"label_column": "Things", "text_column": "Blurb", "detected": tmp_path / "detected.jsonl"}
    for name, data in {"path": tmp_path / "scenes.parquet", "frame": table.lazy()}.items():
        results = reproduce(data, tmp_path / name, **options)
        assert results["table-1"].tables["accuracy"].equals(expected["table-1"].tables["accuracy"])
