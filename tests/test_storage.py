"""Model files: round trips, and a clear error for a damaged file."""

import json
import os
import random
import stat
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors.numpy import save_file

import comodal
from comodal import ComodalError, storage
from comodal.outputs import write_atomically
from comodal.storage import ModelFile, ModelState, pack_strings, unpack_strings, write_model

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
ARRAYS = {
    "transposed": GRID.T,
    "strided": GRID[::2, ::-3],
    "broadcast": np.broadcast_to(np.int64(2**40), (2, 3)),
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 3), np.int32),
    "big-endian": np.arange(3, dtype=">i4"),
    "names": pack_strings(["café", "", "a\0b"]),
}
META = {"window": 10, "names": ["猫"]}


@pytest.fixture
def path(tmp_path):
    write_model(tmp_path / "a.comodal", "graph", META, ARRAYS)
    return tmp_path / "a.comodal"


def assert_intact(model):
    arrays = dict(model)
    assert (model.kind, model.meta, arrays.keys()) == ("graph", META, ARRAYS.keys())
    for name, array in ARRAYS.items():
        assert (arrays[name].dtype.name, arrays[name].shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(arrays[name], array)


def test_arrays_round_trip_whatever_their_layout(path):
    assert_intact(ModelFile(path))
    assert unpack_strings(ModelFile(path)["names"]) == ["café", "", "a\0b"]


def test_every_truncation_is_refused(path):
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ComodalError, match="truncated"):
            ModelFile(path)


def test_any_altered_byte_is_refused_or_harmless(path):
    content, rng = path.read_bytes(), random.Random(0)
    for offset in range(len(content)):
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :]
        )
        try:
            assert_intact(ModelFile(path))
        except ComodalError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("content", [b"", b"id,label\n1,dog\n", b"\x80\x04pickle", b"\xff" * 8 + b"{}"])
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ComodalError, match="not a comodal model"):
        comodal.load(path)


def test_a_foreign_safetensors_file_is_refused(path):
    save_file({"weight": GRID}, path)
    with pytest.raises(ComodalError, match="not a comodal model"):
        comodal.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    header = json.dumps({"format": storage.FORMAT_VERSION + 1})
    save_file({}, path, {"comodal": header, "checksum": xxhash.xxh3_64_hexdigest(header.encode())})
    with pytest.raises(ComodalError, match="upgrade comodal"):
        comodal.load(path)


def test_the_wrong_kind_is_named(path):
    with pytest.raises(ComodalError, match="is a graph, but this needs a space"):
        ModelFile(path, "space")


def build_graph():
    model = comodal.ConceptGraph()
    model.update([{"labels": [name, "room"], "texts": [f"a {name} here"]} for name in ("dog", "cat") * 6])
    return model, lambda model: model.words("dog").rows()


def build_space():
    rng = np.random.default_rng(0)
    left = rng.normal(size=(60, 4))
    model = comodal.Aligner(method="linear").fit({"a": left, "b": left @ rng.normal(size=(4, 3))}).space_
    return model, lambda model: model.transform("a", left).tolist()


@pytest.mark.parametrize("build_model", [build_graph, build_space])
def test_a_damaged_model_answers_correctly_or_raises(tmp_path, build_model):
    model, query = build_model()
    model.save(path := tmp_path / "a.comodal")
    content, expected, rng = path.read_bytes(), query(comodal.load(path)), random.Random(0)
    error_count = 0
    for _ in range(150):
        offset, size = rng.randrange(len(content)), rng.choice([1, 1, 8])
        path.write_bytes(content[:offset] + rng.randbytes(size) + content[offset + size :])
        try:
            assert query(comodal.load(path)) == expected
        except ComodalError:
            error_count += 1
    assert error_count > 50


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    (reference := path.with_name("reference")).touch()
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(0o640)
    write_model(path, "graph", META, ARRAYS)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_an_interrupted_write_leaves_only_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"half")
        raise KeyboardInterrupt
    assert not list(path.parent.glob("*.partial"))
    assert_intact(ModelFile(path))


def test_an_open_model_outlives_its_replacement(path):
    model = ModelFile(path)
    write_model(path, "space", {}, {"other": GRID})
    assert_intact(model)


def test_writing_through_a_link_keeps_the_link(path):
    (link := path.with_name("link")).symlink_to(path)
    write_model(link, "space", {}, {})
    assert link.is_symlink()
    assert ModelFile(path).kind == "space"


def write_generation(path, generation):
    state = ModelState({"generation": generation}, {"private": GRID + generation})
    write_model(path, "graph", {"generation": generation}, {"public": GRID * generation}, state)


def read_generations(path):
    model = ModelFile(path)
    model.verify()
    return model.meta["generation"], model.require_state("this test").meta["generation"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kill_step", range(1, 7))
def test_a_write_killed_before_or_after_any_rename_leaves_a_matching_pair(tmp_path, kill_step):
    write_generation(path := tmp_path / "a.comodal", 1)
    if not (child := os.fork()):
        steps, replace = count(1), os.replace

        def replace_and_exit(*arguments):
            next(steps) == kill_step and os._exit(0)
            replace(*arguments)
            next(steps) == kill_step and os._exit(0)

        try:
            os.replace = replace_and_exit
            write_generation(path, 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert read_generations(path) == ((1, 1) if kill_step < 4 else (2, 2))
    write_generation(path, 3)
    assert read_generations(path) == (3, 3)
    assert {file.name for file in tmp_path.iterdir()} == {"a.comodal", "a.comodal.state", ".a.comodal.lock"}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_only_its_owner_can_read_a_state(tmp_path):
    write_generation(tmp_path / "a.comodal", 1)
    assert stat.S_IMODE((tmp_path / "a.comodal.state").stat().st_mode) == 0o600


def test_a_missing_or_foreign_state_is_named(tmp_path):
    write_generation(tmp_path / "a", 1)
    write_generation(tmp_path / "b", 2)
    (tmp_path / "a.state").replace(tmp_path / "b.state")
    with pytest.raises(ComodalError, match=r"a\.state is missing"):
        read_generations(tmp_path / "a")
    with pytest.raises(ComodalError, match=r"b\.state belongs to another model"):
        read_generations(tmp_path / "b")


def test_a_model_without_a_state_removes_its_predecessors(tmp_path):
    write_generation(tmp_path / "a", 1)
    write_model(tmp_path / "a", "space", {}, {})
    assert not (tmp_path / "a.state").exists()


def test_a_state_whose_model_has_moved_is_not_overwritten(tmp_path):
    write_generation(tmp_path / "a", 1)
    (tmp_path / "a").rename(tmp_path / "moved")
    with pytest.raises(ComodalError, match="exists without its model"):
        write_generation(tmp_path / "a", 2)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_no_file_is_open_when_it_is_replaced(tmp_path, monkeypatch):
    """Windows refuses to rename a file that is open, or onto one."""
    write_generation(path := tmp_path / "a.comodal", 1)
    model, replace = ModelFile(path), os.replace

    def replace_as_on_windows(source, target):
        open_paths = {link.resolve() for link in Path("/proc/self/fd").iterdir()}
        assert not open_paths & {Path(source), Path(target)}
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    write_generation(path, 2)
    np.testing.assert_array_equal(model.state["private"], GRID + 1)
