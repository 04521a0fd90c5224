import logging
import os
import signal
import subprocess
import sys
from functools import partial
from itertools import count

import pytest
from literal_counts import count_literally, generate_scenes, to_dicts, write_scenes

import comodal
from comodal import storage
from comodal.api.checkpoints import Checkpoint
from comodal.concepts.counting import accumulator
from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.windows import count_block
from comodal.data.scenes import Scenes, SceneShard
from comodal.storage import lock_model

OLD, FIRST, SECOND = (generate_scenes(30, seed, word_count=40) for seed in range(3))
FILES = ["a.jsonl", "b.jsonl"]
UPDATE_ARGUMENTS = ["learn", *FILES, "-o", "g", "--update", "--checkpoint-every", "0"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(accumulator, "_BLOCK_COST", 300)
    write_scenes(tmp_path / "a.jsonl", FIRST)
    write_scenes(tmp_path / "b.jsonl", SECOND)
    comodal.learn(OLD, "g")


def graph_equals(scenes, window=10):
    return to_dicts(Counts.load("g")) == count_literally(scenes, window)


def start_command(arguments, setup="", **streams):
    """Start the command in a subprocess with a small block size, after the code `setup`."""
    script = f"""
import os, signal
from comodal import storage
from comodal.cli.main import main
from comodal.api.checkpoints import Checkpoint
from comodal.concepts.counting import accumulator
accumulator._BLOCK_COST = 300
{setup}
main()
"""
    return subprocess.Popen(
        [sys.executable, "-c", script, *arguments], text=True, **{"stderr": subprocess.PIPE} | streams
    )


def build_signal_setup(name, condition):
    """Return code that raises a signal while writing the first model file that meets `condition`."""
    return f"""
save, saved = storage.save_file, []
def save_and_signal(arrays, path, metadata):
    save(arrays, path, metadata)
    saved.append(path)
    if {condition}:
        os.truncate(path, 500)
        signal.raise_signal(signal.{name})
storage.save_file = save_and_signal
"""


def interrupt_learning(monkeypatch, scenes, block_count):
    calls, save_if_due = count(1), Checkpoint.save_if_due

    def save_and_interrupt(*arguments):
        save_if_due(*arguments)
        if next(calls) == block_count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
        comodal.learn(scenes, "g", update=True, checkpoint_every=0)


@requires_posix
@pytest.mark.parametrize("condition", ["len(saved) == 4", "'checkpoint' not in path.name"])
def test_sigkill_preserves_the_old_graph_and_the_run_resumes(cli, tmp_path, condition):
    process = start_command(UPDATE_ARGUMENTS, build_signal_setup("SIGKILL", condition))
    process.communicate()
    assert process.returncode == -signal.SIGKILL and graph_equals(OLD)
    assert "resuming" in cli(*UPDATE_ARGUMENTS).err
    assert graph_equals(OLD + FIRST + SECOND)
    assert {path.name for path in tmp_path.iterdir()} <= {*FILES, "g", "g.state", ".g.lock"}


@pytest.mark.parametrize("block_counts", [[1], [2, 2], [7, 2], [1] * 8])
def test_repeated_resumes_do_not_recount(monkeypatch, block_counts):
    for block_count in block_counts:
        interrupt_learning(monkeypatch, FILES, block_count)
    row_counts = []
    monkeypatch.setattr(
        accumulator,
        "count_block",
        lambda block, options: row_counts.append(block.height) or count_block(block, options),
    )
    comodal.learn(FILES, "g", update=True)
    assert sum(row_counts) < 60 and graph_equals(OLD + FIRST + SECOND)


@pytest.mark.parametrize("change", ["content", "order", "settings", "damage"])
def test_a_checkpoint_of_another_run_is_not_used(monkeypatch, tmp_path, caplog, change):
    interrupt_learning(monkeypatch, FILES, 4)
    first, window = (OLD if change == "content" else FIRST), (3 if change == "settings" else 10)
    write_scenes(tmp_path / "a.jsonl", first)
    if change == "damage":
        checkpoint = tmp_path / ".g.checkpoint"
        checkpoint.write_bytes(checkpoint.read_bytes()[:-1] + b"\xff")
    with caplog.at_level(logging.INFO, "comodal"):
        comodal.learn(FILES[::-1] if change == "order" else FILES, "g", force=True, window=window)
    assert "ignoring the checkpoint" in caplog.text and graph_equals(first + SECOND, window)


def test_a_checkpoint_of_the_same_file_read_another_way_is_not_used(monkeypatch):
    first, second = comodal.read_scenes(*FILES).shards
    interrupt_learning(monkeypatch, Scenes((first,)), 3)
    comodal.learn(Scenes((SceneShard(partial(second.batches), first.sources),)), "g", force=True)
    assert graph_equals(SECOND)


def test_in_memory_scenes_never_resume(monkeypatch):
    interrupt_learning(monkeypatch, FIRST, 3)
    comodal.learn(SECOND, "g", force=True)
    assert graph_equals(SECOND)


def test_a_resumed_run_counts_overlapping_files_once(monkeypatch, tmp_path):
    scenes = [{**scene, "id": str(index)} for index, scene in enumerate(FIRST + SECOND)]
    write_scenes(tmp_path / "a.jsonl", scenes[:35])
    write_scenes(tmp_path / "b.jsonl", scenes[10:])
    for _ in range(4):
        interrupt_learning(monkeypatch, FILES, 2)
    comodal.learn(FILES, "g", update=True)
    comodal.learn(scenes, "g", update=True)
    assert graph_equals(OLD + FIRST + SECOND)


def snapshot_each_step(monkeypatch, directory, run):
    """Return the directory's files before and after each write, rename and unlink, as a kill leaves them."""
    snapshots = []

    def take_snapshot():
        snapshot = {path.name: path.read_bytes() for path in directory.iterdir()}
        if snapshot not in snapshots:
            snapshots.append(snapshot)

    def call_between_snapshots(function, *arguments, **keywords):
        take_snapshot()
        function(*arguments, **keywords)
        take_snapshot()

    with monkeypatch.context() as patch:
        for module, name in ((storage, "save_file"), (os, "replace"), (os, "unlink")):
            patch.setattr(module, name, partial(call_between_snapshots, getattr(module, name)))
        run()
    return snapshots


@pytest.mark.parametrize("command", ["update", "update with ids", "merge"])
def test_a_kill_at_any_step_loses_nothing_and_counts_nothing_twice(monkeypatch, tmp_path, command):
    monkeypatch.setattr(accumulator, "_BLOCK_COST", 1500)
    run = partial(comodal.learn, FILES, "g", update=True, checkpoint_every=0)
    if command == "update with ids":
        write_scenes(tmp_path / "a.jsonl", [{**scene, "id": index} for index, scene in enumerate(FIRST)])
    elif command == "merge":
        comodal.learn(FILES, "new")
        run = partial(comodal.merge, ["g", "new"], "g", force=True)
    snapshots = snapshot_each_step(monkeypatch, tmp_path, run)
    assert len(snapshots) >= 7
    for index, snapshot in enumerate(snapshots):
        directory = tmp_path.with_name(f"{tmp_path.name}-{index}")
        directory.mkdir()
        monkeypatch.chdir(directory)
        for name, content in snapshot.items():
            (directory / name).write_bytes(content)
        is_committed = graph_equals(OLD + FIRST + SECOND)
        assert is_committed or graph_equals(OLD)
        run()
        assert graph_equals(OLD + FIRST + SECOND)
        assert {path.name for path in directory.glob("*g*") if path.suffix != ".lock"} == {"g", "g.state"}


def test_concurrent_updates_are_both_applied():
    with lock_model("g"):
        processes = [start_command(["learn", name, "-o", "g", "--update"]) for name in FILES]
        assert all("waiting" in process.stderr.readline() for process in processes)
    assert all("learned 30 scenes" in process.communicate()[1] for process in processes)
    assert graph_equals(OLD + FIRST + SECOND)


@requires_posix
def test_full_disk_gives_a_one_line_error_and_preserves_the_old_graph(tmp_path):
    process = start_command(
        UPDATE_ARGUMENTS[:-2], "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    )
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and line.startswith("error: could not write g") and graph_equals(OLD)
    assert {path.name for path in tmp_path.iterdir()} <= {*FILES, "g", "g.state", ".g.lock"}


@requires_posix
def test_sigint_exits_without_a_traceback():
    restore_handler = (
        "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background shell ignores it
    )
    process = start_command(
        UPDATE_ARGUMENTS, restore_handler + build_signal_setup("SIGINT", "len(saved) == 2")
    )
    assert process.communicate()[1] == "" and process.returncode == 130 and graph_equals(OLD)


@requires_posix
def test_closed_pipe_does_not_prevent_saving():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = start_command(UPDATE_ARGUMENTS, stdout=write_descriptor, stderr=write_descriptor)
    os.close(write_descriptor)
    assert process.wait() in (0, 141) and graph_equals(OLD + FIRST + SECOND)
