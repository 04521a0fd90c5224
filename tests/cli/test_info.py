"""`info` and `comodal.describe` on data files and models."""

import json

import numpy as np
import polars as pl
import pytest

import comodal
from comodal.cli.main import run_command

SCENES = "id,label,caption,source\n7,dog|ball,A puppy plays,web\n8,dog,A puppy sleeps,web\n9,,A street,book\n"


@pytest.fixture(autouse=True)
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenes.csv").write_text(SCENES)
    vectors = np.random.default_rng(0).standard_normal((3, 12)).astype(np.float32)
    np.save("vectors.npy", vectors)
    pl.DataFrame({"id": ["a", "b", "b"], "text": ["x", "y", "z"], "embedding": vectors}).write_parquet(
        "both.parquet"
    )
    pl.DataFrame(vectors).with_columns(id=pl.Series(["a", "b", "c"]), note=pl.lit("n")).write_csv("wide.csv")


def run_info(capsys, *arguments):
    assert not run_command(["info", *arguments])
    return capsys.readouterr().out


def test_scenes():
    (scenes,) = comodal.describe("scenes.csv").values()
    assert (scenes["scenes"], scenes["scenes_with_labels"], scenes["texts"]) == (3, 2, 3)
    assert scenes["most_frequent_labels"] == {"dog": 2, "ball": 1}
    assert scenes["inputs"][0]["unread_columns"] == ["source"]
    assert scenes["first_scenes"] == comodal.read_scenes("scenes.csv").collect().to_dicts()


def test_options_apply(capsys):
    description = json.loads(run_info(capsys, "scenes.csv", "--label-column", "source", "--json"))
    assert description["scenes"]["most_frequent_labels"] == {"web": 2, "book": 1}


@pytest.mark.parametrize(
    "arguments", [["vectors.npy", "--ids", "scenes.csv"], ["a=vectors.npy", "--ids", "a=scenes.csv"]]
)
def test_array_with_ids(capsys, arguments):
    view = json.loads(run_info(capsys, *arguments, "--json"))["view"]
    assert (view["rows"], view["width"], view["first_ids"]) == (3, 12, ["7", "8", "9"])


def test_table_of_numbers(capsys):
    output = run_info(capsys, "wide.csv")
    assert "and 4 more" in output
    assert "unused columns: note" in output


def test_table_with_both_readings():
    description = comodal.describe("both.parquet")
    assert description["scenes"]["scenes"] == description["view"]["items"] == 2


def test_frames_and_arrays_are_described_as_their_files():
    from_frame, from_file = comodal.describe(pl.read_csv("scenes.csv")), comodal.describe("scenes.csv")
    assert from_frame["scenes"]["first_scenes"] == from_file["scenes"]["first_scenes"]
    assert comodal.describe(np.load("vectors.npy"))["view"]["width"] == 12


def test_control_codes_stay_text(capsys, tmp_path):
    (tmp_path / "codes.csv").write_text("label,text,\x1b[2J\n\x1b[2J,\x1b[2J,x\n")
    assert "\x1b" not in run_info(capsys, "codes.csv")


def test_unreadable_file_gives_both_causes(tmp_path):
    (tmp_path / "other.csv").write_text("remark\nit is red and round\nit is blue and square\n")
    with pytest.raises(comodal.ComodalError, match=r"as a view, .*; and as scenes, "):
        comodal.describe("other.csv")


def test_model_reports_its_state_file(tmp_path):
    comodal.learn("scenes.csv", "graph.comodal")
    assert comodal.describe("graph.comodal")["state file"] == "present"
    (tmp_path / "graph.comodal.state").unlink()
    assert comodal.describe("graph.comodal")["state file"].startswith("missing")
