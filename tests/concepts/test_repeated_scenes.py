"""The same id with the same content counts once, however it arrives."""

import json
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from literal_counts import count_literally, to_dicts, write_scenes

import comodal
from comodal.concepts.counting.history import hash_scenes
from comodal.concepts.lexicon.function_words import find_function_words
from comodal.data.content_hashes import HashSet
from comodal.data.scenes import SCENE_SCHEMA, Scenes
from comodal.errors import ComodalError

SCENES = [{"id": str(n), "labels": [f"l{n % 3}", f"m{n % 5}"], "texts": [f"text {n}"]} for n in range(60)]
WITHOUT_IDS = [{"labels": scene["labels"], "texts": scene["texts"]} for scene in SCENES]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def update_graph(scenes, name="export.jsonl"):
    return comodal.learn(write_scenes(Path(name), scenes), "g", update=True)


def test_a_hash_set_equals_a_python_set():
    rng, hashes, expected = np.random.default_rng(0), HashSet(), {}
    for size in rng.integers(40, size=60):
        batch = rng.integers(900, size=size).astype(np.uint64)
        hashes = hashes.insert(batch[hashes.mask_new(batch)])
        expected |= dict.fromkeys(batch.tolist())
        assert hashes.to_array().tolist() == list(expected)


def test_a_key_ignores_order_and_never_changes():
    rows = [
        ("7", ["a", "b"], ["x", "y"]),
        ("7", ["b", "a", "b"], ["y ", "", "x"]),
        ("7", ["x", "y"], ["a", "b"]),
    ]
    keys = hash_scenes(pl.DataFrame(rows, SCENE_SCHEMA, orient="row")).keys.tolist()
    assert keys[0] == keys[1] == 0x6EED105FC70AF9A != keys[2]  # state files store these


@pytest.mark.parametrize("ranges", [[(0, 20), (0, 40), (0, 60)], [(0, 30), (10, 45), (40, 60)]])
@pytest.mark.parametrize("names", ["aaa", "abc"])
def test_cumulative_exports_and_rolling_windows_count_once(ranges, names):
    for (start, stop), name in zip(ranges, names, strict=True):
        graph = update_graph(SCENES[start:stop], f"{name}.jsonl")
    assert to_dicts(graph.counts) == count_literally(SCENES)


def test_files_frames_and_dicts_share_their_scenes():
    write_scenes(Path("a.jsonl"), SCENES[:30] + SCENES[:5])
    pl.DataFrame(SCENES[20:40]).write_parquet("b.parquet")
    comodal.learn(["a.jsonl", "b.parquet"], "g")
    graph = comodal.load("g").update(pl.DataFrame(SCENES[35:50]))
    for scene in SCENES[::-1]:
        graph.update(scene)
    assert to_dicts(graph.counts) == count_literally(SCENES)


def test_restarted_ids_are_other_scenes():
    restarted = [{**scene, "texts": [f"other {scene['id']}"]} for scene in SCENES]
    update_graph(SCENES[:30])
    update_graph(restarted)
    assert to_dicts(update_graph(SCENES).counts) == count_literally(SCENES + restarted)


@pytest.mark.parametrize("name", ["export.jsonl", "renamed.jsonl"])
@pytest.mark.parametrize("edited_indices", [[0], [39], range(30)])
def test_an_edited_version_is_refused(name, edited_indices):
    update_graph(SCENES[:40])
    edited = [{**scene, "labels": ["x"]} if n in edited_indices else scene for n, scene in enumerate(SCENES)]
    with pytest.raises(ComodalError, match=f"has changed since it was counted: {len(edited_indices)} ids"):
        update_graph(edited, name)
    assert comodal.load("g").counts.scenes == 40


def test_merge_says_how_many_scenes_overlap():
    left, right = comodal.ConceptGraph().update(SCENES[:40]), comodal.ConceptGraph().update(SCENES[33:])
    with pytest.raises(ComodalError, match="share 7 scenes"):
        left.merge(right)
    merged = left.merge(comodal.ConceptGraph().update(SCENES[40:]))
    assert to_dicts(merged.update(SCENES).counts) == count_literally(SCENES)


@pytest.mark.parametrize("scenes", [SCENES, WITHOUT_IDS, SCENES[:20] + WITHOUT_IDS[20:]])
def test_lines_appended_during_a_run_count_once(scenes):
    path = write_scenes(Path("log.jsonl"), scenes[:30])
    (shard,) = comodal.read_scenes(path).shards
    sources = shard.sources()
    with Path(path).open("a") as file:
        file.writelines(json.dumps(scene) + "\n" for scene in scenes[30:45])
    comodal.learn(Scenes((replace(shard, sources=lambda: sources),)), "g", checkpoint_every=1e9)
    assert to_dicts(update_graph(scenes, "log.jsonl").counts) == count_literally(scenes)


def test_audit_lists_a_repeated_scene_once_and_both_commands_name_the_file():
    paths = [write_scenes(Path("a.jsonl"), SCENES[:40]), write_scenes(Path("b.jsonl"), SCENES[20:])]
    audited = comodal.audit(paths)
    assert audited.drop("file").equals(comodal.audit(SCENES)) and audited.columns[-1] == "file"
    tags = comodal.ConceptGraph().update(SCENES).tag(paths, k=1)
    assert tags.columns[-1] == "file" and tags["file"].to_list() == ["a.jsonl"] * 40 + ["b.jsonl"] * 40


def test_a_scene_with_many_labels_and_a_long_text_is_refused():
    text = " ".join(f"w{n}" for n in range(20_000))
    with pytest.raises(ComodalError, match="scene 'large' has 2,000 labels and 128,889 bytes"):
        comodal.ConceptGraph().update(
            [{"id": "large", "labels": list(map(str, range(2000))), "texts": [text]}]
        )


@pytest.mark.parametrize("is_one_command", [True, False])
@pytest.mark.parametrize("batch_size", [7, 100])
@pytest.mark.parametrize(
    "ranges", [[(0, 30), (0, 64)], [(0, 64), (0, 30)], [(0, 40), (20, 64)], [(20, 64), (0, 40), (10, 50)]]
)
def test_overlapping_files_without_ids_count_once(ranges, batch_size, is_one_command):
    scenes = WITHOUT_IDS[:20] + WITHOUT_IDS[:1] * 4 + WITHOUT_IDS[20:]
    shards = []
    for index, (start, stop) in enumerate(ranges):
        (shard,) = comodal.read_scenes(write_scenes(Path(f"{index}.jsonl"), scenes[start:stop])).shards
        shards.append(replace(shard, batches=partial(pl.concat(shard.batches()).iter_slices, batch_size)))
    graph = comodal.ConceptGraph()
    for group in [shards] if is_one_command else [[shard] for shard in shards]:
        graph.update(Scenes(tuple(group)))
    assert to_dicts(graph.counts) == count_literally(scenes)


def test_scattered_and_periodic_scenes_without_ids_count_each_time():
    splits = [WITHOUT_IDS[:40], WITHOUT_IDS[::3], WITHOUT_IDS[:3] * 20, WITHOUT_IDS[:3] * 30]
    for index, scenes in enumerate(splits):
        graph = update_graph(scenes, f"{index}.jsonl")
    assert graph.counts.scenes == sum(map(len, splits))


def test_overlaps_without_ids_in_audit_merge_and_an_edited_file():
    paths = [write_scenes(Path("a.jsonl"), WITHOUT_IDS[:40]), write_scenes(Path("b.jsonl"), WITHOUT_IDS[20:])]
    assert len(comodal.audit(paths)) == len(comodal.audit(WITHOUT_IDS))
    left, right = (comodal.ConceptGraph().update(path) for path in paths)
    with pytest.raises(ComodalError, match="share 20 scenes"):
        left.merge(right)
    with pytest.raises(ComodalError, match=r"changed since it was counted as a\.jsonl"):
        left.update(write_scenes(Path("c.jsonl"), WITHOUT_IDS[:15] + WITHOUT_IDS[16:]))


def test_function_words_of_one_long_text_need_little_memory():
    text = " ".join(f"w{index}" for index in range(4000))
    counts = comodal.ConceptGraph().update({"labels": ["a", "b"], "texts": [text]}).counts
    assert len(counts.words) == 4000
    tracemalloc.start()
    function_words = find_function_words(counts)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert function_words.mask.all() and peak_bytes < 4000**2
