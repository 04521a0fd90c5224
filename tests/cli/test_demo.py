import shlex
import shutil
from pathlib import Path

import pytest

from comodal.experiments import demo

EXPECTED_FILES = {
    *("scenes.jsonl", "household.comodal", "household.html", "classes.csv", "digits.comodal", "digits.html"),
    *("top.npz", "bottom.npz", "top-test.npz", "bottom-test.npz", "household.comodal.state"),
}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_demo_writes_inputs_models_and_reports(demo_directory):
    assert set(read_files(demo_directory)) == {*EXPECTED_FILES, demo.MANIFEST_NAME}


def test_a_second_run_prints_results_and_commands_that_work(demo_directory, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    directory = Path(shutil.copytree(demo_directory, "ann's first demo"))
    (directory / "notes.txt").write_text("user content")
    results, _, suggestions = cli("demo", "-o", directory).out.partition("Try these next:")
    assert "simulated" in results
    assert "sofa" in results
    assert (directory / "notes.txt").read_text() == "user content"
    commands = [shlex.split(line) for line in suggestions.strip().splitlines()]
    assert len(commands) > 3
    for executable, *arguments in commands:
        assert shutil.which(executable)
        cli(*arguments)


@pytest.mark.parametrize("has_demo_files", [False, True])
def test_the_demo_preserves_a_users_file_of_the_same_name(has_demo_files, demo_directory, tmp_path, cli):
    if has_demo_files:
        shutil.copytree(demo_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "scenes.jsonl").write_text("user content")
    before = read_files(tmp_path)
    assert "scenes.jsonl is not as the demo wrote it" in cli("demo", "-o", tmp_path, fails=True).err
    assert read_files(tmp_path) == before


def test_the_output_must_be_a_directory(tmp_path, cli):
    (tmp_path / "file").touch()
    assert "is a file" in cli("demo", "-o", tmp_path / "file", fails=True).err
