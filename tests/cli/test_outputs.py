"""Which existing files a command may replace."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import comodal
from comodal.io import table_writer

VIEWS = "top=top-test.npz bottom=bottom-test.npz"
SEARCH = "search digits.comodal --queries top=top-test.npz --gallery bottom=bottom-test.npz"
WRITERS = {
    "words household.comodal": "out.csv",
    "labels household.comodal sofa": "out.jsonl",
    "relations household.comodal couch": "out.parquet",
    "tag household.comodal --text sofa": "out.csv",
    "audit scenes.jsonl": "out.jsonl",
    SEARCH: "out.csv",
    f"evaluate digits.comodal {VIEWS}": "out.csv",
    f"match digits.comodal {VIEWS}": "out.csv",
    "transform digits.comodal top=top-test.npz": "out.npy",
    "report digits.comodal": "out.html",
}


@pytest.fixture(autouse=True)
def in_demo_copy(demo_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


def assert_refused(cli, line, message):
    before = read_files()
    assert message in cli(*line.split(), fails=True).err
    assert read_files() == before


@pytest.mark.parametrize(("command", "output"), WRITERS.items())
def test_a_command_replaces_only_its_own_output_without_force(cli, command, output):
    line = f"{command} -o {output}"
    Path(output).write_text("id,note\n1,mine\n")
    assert_refused(cli, line, "--force")
    cli(*line.split(), "--force")
    assert b"mine\n" not in Path(output).read_bytes()[:20]
    cli(*line.split())


def test_another_commands_output_or_an_annotated_one_is_kept(cli):
    cli("words", "household.comodal", "-o", "out.csv")
    assert_refused(cli, "tag household.comodal --text sofa -o out.csv", "--force")
    assert_refused(cli, "labels household.comodal sofa -o out.csv", "--force")
    Path("out.csv").write_text(Path("out.csv").read_text().replace("\n", ",checked\n"))
    assert_refused(cli, "words household.comodal -o out.csv", "--force")
    np.save("plain.npy", np.ones((3, 2)))
    assert_refused(cli, "transform digits.comodal top=top-test.npz -o plain.npy", "--force")


def test_options_that_renumber_columns_do_not_need_force(cli):
    cli(*f"evaluate digits.comodal {VIEWS} -o out.csv".split())
    cli(*f"evaluate digits.comodal {VIEWS} -k 3 -o out.csv".split())
    assert "R@3" in Path("out.csv").read_text()


@pytest.mark.parametrize(
    "line",
    [
        f"{SEARCH} --ids bottom=classes.csv -o classes.csv",
        "audit . -o scenes.jsonl",
        "embed household.comodal -o household.comodal.state",
        "audit scenes.jsonl --summary scenes.jsonl",
        "audit scenes.* -o link.jsonl",
        "learn scenes.jsonl -o scenes.jsonl",
        "learn . -o scenes.jsonl",
        "embed household.comodal -o household.comodal",
        "transform digits.comodal top=top.npz -o top.npz",
        "fit top=top.npz bottom=bottom.npz -o bottom.npz",
    ],
)
def test_an_input_is_never_replaced(cli, line):
    Path("link.jsonl").symlink_to("scenes.jsonl")
    assert_refused(cli, f"{line} --force", "input")


def test_the_library_never_replaces_an_input():
    before = read_files()
    with pytest.raises(comodal.ComodalError, match="input"):
        comodal.learn("scenes.jsonl", "scenes.jsonl", force=True)
    with pytest.raises(comodal.ComodalError, match="--force"):
        comodal.load("digits.comodal").save("classes.csv")
    assert read_files() == before


@pytest.mark.parametrize(("model", "file_name"), [("household", "nodes.csv"), ("digits", "bottom.onnx")])
def test_export_writes_all_or_nothing(cli, model, file_name):
    line = f"export {model}.comodal -o out"
    Path("out").mkdir()
    Path("out", file_name).write_text("id,note\n1,mine\n")
    assert_refused(cli, line, file_name)
    cli(*line.split(), "--force")
    cli(*line.split())


def test_a_full_disk_names_the_file_and_leaves_nothing(cli, monkeypatch):
    def write_until_full(batches, path, metadata):
        if "edges" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setitem(table_writer._WRITERS, ".csv", write_until_full)
    assert_refused(cli, "export household.comodal -o out", str(Path("out", "edges.csv")))


def test_a_rerun_removes_a_killed_runs_partial_files(cli):
    Path("out", ".export.0123abcd.partial").mkdir(parents=True)
    Path(".out.csv.0123abcd.partial").touch()
    cli("export", "household.comodal", "-o", "out")
    cli("words", "household.comodal", "-o", "out.csv")
    assert not list(Path().rglob("*.partial"))
