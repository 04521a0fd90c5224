import gzip
import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from literal_counts import count_literally, generate_scenes, to_dicts, write_scenes

import comodal
from comodal.concepts.counting.counts import CountingOptions, Counts
from comodal.data.scenes import Scenes, SceneShard
from comodal.errors import ComodalError

FIRST, SECOND = generate_scenes(20, 1), generate_scenes(20, 2, word_count=30)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "a.jsonl", FIRST)
    write_scenes(tmp_path / "b.jsonl", SECOND)


def load_count_dicts():
    return to_dicts(Counts.load("g"))


def test_learn_counts_its_files_and_logs_a_summary(cli):
    result = cli("learn", "a.jsonl", "b.jsonl", "-o", "g", "--window", 3, "--no-phrases")
    assert load_count_dicts() == count_literally(FIRST + SECOND, 3, False)
    assert result.out == "" and "learned 40 scenes" in result.err


def test_update_creates_a_graph_and_then_uses_its_stored_settings(cli):
    cli("learn", "a.jsonl", "-o", "g", "--update", "--window", 3)
    assert (
        "window 3 against 10"
        in cli("learn", "b.jsonl", "-o", "g", "--update", "--window", 10, fails=True).err
    )
    assert "phrases" in cli("learn", "b.jsonl", "-o", "g", "--update", "--no-phrases", fails=True).err
    cli("learn", "b.jsonl", "-o", "g", "--update")
    assert load_count_dicts() == count_literally(FIRST + SECOND, 3)


def test_only_force_replaces_a_graph_and_never_an_input(cli):
    cli("learn", "a.jsonl", "-o", "g")
    assert "--force" in cli("learn", "b.jsonl", "-o", "g", fails=True).err
    assert "choose one" in cli("learn", "b.jsonl", "-o", "g", "--force", "--update", fails=True).err
    assert "also an input" in cli("learn", "a.jsonl", "-o", "a.jsonl", "--force", fails=True).err
    with pytest.raises(ComodalError, match="exists"):
        comodal.learn("b.jsonl", "g")
    assert load_count_dicts() == count_literally(FIRST)
    cli("learn", "b.jsonl", "-o", "g", "--force")
    assert load_count_dicts() == count_literally(SECOND)


def test_no_file_counts_twice_under_any_name(cli):
    shutil.copy("a.jsonl", "copy.jsonl")
    assert "skipped copy.jsonl" in cli("learn", "a.jsonl", "a.jsonl", "copy.jsonl", "-o", "g").err
    assert "nothing is new" in cli("learn", "copy.jsonl", "-o", "g", "--update").err
    assert "skipped a.jsonl" in cli("learn", "a.jsonl", "b.jsonl", "-o", "g", "--update").err
    assert load_count_dicts() == count_literally(FIRST + SECOND)
    assert comodal.load("g").update(comodal.read_scenes("b.jsonl")).counts == Counts.load("g")


def test_new_content_under_a_known_name_is_added(cli):
    cli("learn", "a.jsonl", "-o", "g")
    shutil.copy("b.jsonl", "a.jsonl")
    cli("learn", "a.jsonl", "-o", "g", "--update")
    assert load_count_dicts() == count_literally(FIRST + SECOND)


@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n", "\r"])
def test_a_file_that_grows_counts_only_its_new_lines(cli, newline):
    scenes, log = FIRST + SECOND, Path("log.jsonl")
    for size in (1, 7, 8, len(scenes)):
        log.write_text(newline.join(map(json.dumps, scenes[:size])), newline="")
        cli("learn", "log.jsonl", "-o", "g", "--update")
        assert load_count_dicts() == count_literally(scenes[:size])
    Path("log.jsonl.gz").write_bytes(gzip.compress(log.read_bytes() + b'\n{"labels": ["new"]}'))
    graph = comodal.load("g").update(comodal.read_scenes("log.jsonl.gz"))
    assert graph.counts.scenes == len(scenes) + 1


@pytest.mark.parametrize(
    ("name", "write_method"),
    [("s.jsonl", "write_ndjson"), ("s.csv", "write_csv"), ("s.parquet", "write_parquet")],
)
@pytest.mark.parametrize("has_ids", [True, False])
def test_a_reordered_file_never_counts_twice(cli, name, write_method, has_ids):
    def write_and_learn(row_ids, graph=None):
        rows = pl.DataFrame({"id": n, "labels": f"l{n % 3}", "texts": f"text {n}"} for n in row_ids)
        if name == "s.jsonl":
            rows = rows.with_columns(pl.concat_list("labels"), pl.concat_list("texts"))
        getattr(rows if has_ids else rows.drop("id"), write_method)(name)
        return graph and comodal.learn(name, graph)

    old = write_and_learn(range(30), "g")
    with pytest.raises(ComodalError, match="would count twice"):
        old.merge(write_and_learn(range(1, 40), "h"))
    write_and_learn(range(50, 1, -1))
    if has_ids:
        assert comodal.learn(name, "g", update=True).counts.scenes == 51
    else:
        assert "has changed since" in cli("learn", name, "-o", "g", "--update", fails=True).err
    write_and_learn(range(60, 70))
    assert comodal.learn(name, "g", update=True).counts.scenes == (61 if has_ids else 40)


def test_a_partly_known_join_is_refused():
    comodal.learn("a.jsonl", "g")
    known, new = comodal.read_scenes("a.jsonl", "b.jsonl").shards
    joined = Scenes((SceneShard(new.batches, lambda: known.sources() + new.sources()),))
    with pytest.raises(ComodalError, match=r"a\.jsonl is counted already, but joins by id with b\.jsonl"):
        comodal.learn(joined, "g", update=True)


def test_python_takes_paths_and_dicts():
    assert to_dicts(comodal.learn(["a.jsonl"], "g").counts) == count_literally(FIRST)
    comodal.learn(iter(SECOND), "g", update=True)
    assert load_count_dicts() == count_literally(FIRST + SECOND)


@pytest.mark.parametrize("kind", ["path", "paths", "polars", "lazy", "pandas", "arrow"])
def test_every_call_takes_paths_and_frames_with_read_options(kind):
    rows = [("dog;ball", "a dog and a ball"), ("cat", "a cat"), ("dog", "the dog")] * 6
    frame = pl.DataFrame(rows, ["things", "sentence"], orient="row")
    frame.write_csv("scenes.csv")
    scenes = {
        "path": "scenes.csv",
        "paths": [Path("scenes.csv")],
        "polars": frame,
        "lazy": frame.lazy(),
        "pandas": frame.to_pandas(),
        "arrow": frame.to_arrow(),
    }[kind]
    read_options = {"label_column": "things", "text_column": "sentence", "label_separator": ";"}
    records = [{"labels": labels.split(";"), "texts": [text]} for labels, text in rows]
    graph = comodal.ConceptGraph().update(scenes, **read_options)
    assert to_dicts(graph.counts) == count_literally(records)
    assert comodal.learn(scenes, "g", **read_options).counts == graph.counts
    curve = graph.learning_curve(scenes, every=9, **read_options)
    assert curve.equals(graph.learning_curve(records, every=9))
    assert graph.tag(scenes, **read_options).equals(graph.tag(records))


def test_the_tokenizer_is_stored(cli, tmp_path):
    pytest.importorskip("nltk")
    cli("learn", "a.jsonl", "-o", "g", "--tokenizer", "nltk")
    cli("learn", write_scenes(tmp_path / "c.jsonl", [{"texts": ["Don't."]}]), "-o", "g", "--update")
    counts = Counts.load("g")
    assert counts.settings == CountingOptions(tokenizer="nltk") and {"do", "n't", "."} <= set(counts.words)


@pytest.mark.parametrize(
    "arguments",
    [[], ["missing.jsonl"], ["empty.jsonl"], ["a.jsonl", "--window", 0], ["a.jsonl", "--tokenizer", "bpe"]],
)
def test_invalid_arguments_write_no_graph(cli, tmp_path, arguments):
    (tmp_path / "empty.jsonl").touch()
    cli("learn", *arguments, "-o", "g", fails=True)
    assert not (tmp_path / "g").exists()
