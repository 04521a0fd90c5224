"""The `fit` command, with `merge` and `export` on its output."""

import json

import numpy as np
import pytest
from planted import compute_cosines, make_views

import comodal


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Write two views in two shards each to the working directory, and return the test views."""
    monkeypatch.chdir(tmp_path)
    train, test = make_views(noise=2)
    for view, rows in train.items():
        np.save(f"{view}0.npy", rows[:250])
        np.save(f"{view}1.npy", rows[250:])
        np.save(f"test-{view}.npy", test[view])
    return test


def test_fit_prints_selected_settings_and_does_not_overwrite_a_model(cli, files, tmp_path):
    fit = ["fit", "a=a?.npy", "b=b?.npy", "-o", "space", "--method", "linear"]
    out = cli(*fit, "--scaling", "a=raw", "--validation", "a=test-a.npy", "--validation", "b=test-b.npy").out
    assert "shrinkage:" in out and "a raw" in out and "and chance is 3.6." in out
    original_bytes = (tmp_path / "space").read_bytes()
    assert "--force" in cli(*fit, fails=True).err
    assert "--updatable" in cli(*fit, "--update", fails=True).err
    assert "also an input" in cli("fit", "a=a0.npy", "b=b0.npy", "-o", "a0.npy", "--force", fails=True).err
    assert (tmp_path / "space").read_bytes() == original_bytes
    recorded = json.loads(cli("info", "space", "--json").out)["recorded"]["record"]
    assert [source["name"] for source in recorded["sources"]] == ["a0.npy", "a1.npy", "b0.npy", "b1.npy"]
    assert "other kind" in cli("evaluate", "space", "--zero-shot", fails=True).err


def test_updates_and_merges_never_count_a_file_twice(cli, files):
    cli("fit", "a=a?.npy", "b=b?.npy", "-o", "whole", "--method", "linear")
    for shard_index in "01":
        cli(
            "fit", f"a=a{shard_index}.npy", f"b=b{shard_index}.npy", "-o", f"part{shard_index}", "--updatable"
        )
    cli("merge", "part0", "part1", "-o", "merged")
    assert "a0.npy" in cli("merge", "part0", "merged", "-o", "twice", fails=True).err
    for _ in range(2):
        assert "skipped" in cli("fit", "a=a?.npy", "b=b?.npy", "-o", "part0", "--update").err
    for name in ("merged", "part0"):
        assert comodal.load(name).record["items"] == 400
        np.testing.assert_allclose(
            compute_cosines(comodal.load(name), files),
            compute_cosines(comodal.load("whole"), files),
            atol=1e-4,
        )


def test_a_known_file_cannot_pair_with_a_new_one(cli, files):
    cli("fit", "a=a0.npy", "b=b0.npy", "-o", "space", "--updatable")
    np.save("copy.npy", np.load("b0.npy") + 1)
    assert (
        "a0.npy is already" in cli("fit", "a=a0.npy", "b=copy.npy", "-o", "space", "--update", fails=True).err
    )


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("a,b,weight\n", "x{0},y{0},0.5\n"),
        ("", "y{0}\tx{0}\n"),
        ("", "x{0} y{0}\n"),
        ("Source;Target;Weight\n", "x{0};y{0};0,5\n"),
        ("", "x{0},y{0},2\n"),
        ("english,french\n", "x{0},y{0}\n"),
    ],
)
def test_pairs_file_dialects(cli, files, tmp_path, header, line):
    for view, id_prefix in zip("ab", "xy", strict=True):
        np.savez(f"{view}.npz", ids=[f"{id_prefix}{i}" for i in range(250)], vectors=np.load(f"{view}0.npy"))
    (tmp_path / "pairs.txt").write_text(header + "".join(map(line.format, range(200))))
    cli("fit", "a=a.npz", "b=b.npz", "--pairs", "pairs.txt", "-o", "space", "--method", "linear")
    record = comodal.load("space").record
    assert record["items"] == 200 and record["held_out"]["aligned"]


@pytest.mark.parametrize(
    ("header", "line"),
    [("id,group\n", "{0},g{1}\n"), ("Family\n", "g{1}\n"), ("", "{0},g{1}\n"), ("id,group\n", "n{0},g{1}\n")],
)
def test_groups_files(cli, files, tmp_path, header, line):
    (tmp_path / "groups.csv").write_text(header + "".join(line.format(i, i // 125) for i in range(250)))
    cli("fit", "a=a0.npy", "b=b0.npy", "--groups", "groups.csv", "-o", "space", "--method", "linear")
    assert comodal.load("space").record["held_out"]["folds"] == 2


def test_graphs_merge_and_export_but_not_with_spaces(cli, files, tmp_path):
    for name in ("dog", "cat"):
        comodal.learn([{"labels": [name], "texts": [f"a {name}"]}] * 9, name)
    cli("merge", "dog", "cat", "-o", "pets")
    assert comodal.load("pets").words("cat", k=1)["word"][0] == "cat"
    cli("fit", "a=a0.npy", "b=b0.npy", "-o", "space", "--updatable")
    assert "two or more graphs" in cli("merge", "dog", "space", "-o", "mixed", fails=True).err
    for model in ("pets", "space"):
        cli("export", model, "-o", "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "a.onnx",
        "b.onnx",
        "lexicon.csv",
        "nodes.csv",
        "edges.csv",
    }


def test_options_reach_the_record_and_an_update_keeps_them(cli, files):
    cli("fit", "a=a0.npy", "b=b0.npy", "-o", "space", "--updatable", "--dim", 4, "--power", 2, "--seed", 3)
    update = ["fit", "a=a1.npy", "b=b1.npy", "-o", "space", "--update"]
    assert "seed 3" in cli(*update, "--seed", 0, fails=True).err
    assert "dim must" in cli(*update, "--dim", 0, fails=True).err
    assert "--method alignxpert" in cli(*update, "--epochs", 5, fails=True).err
    cli(*update, "--shrinkage", 0.5)
    expected = {"dim": 4, "power": 2, "seed": 3, "shrinkage": 0.5, "alignxpert": None}
    assert expected.items() <= comodal.load("space").record["settings"].items()
