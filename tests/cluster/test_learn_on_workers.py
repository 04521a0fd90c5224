import os
from functools import partial

import pytest
from literal_counts import count_literally, generate_scenes, to_dicts, write_scenes

import comodal
from comodal.api import learn as learn_module
from comodal.compute.cluster import map_reduce_on_cluster
from comodal.concepts.counting.counts import Counts
from comodal.data.scenes import Scenes, SceneShard
from comodal.errors import ComodalError

SHARDS = [generate_scenes(15, seed, label_count=5 + seed, word_count=20 + 5 * seed) for seed in range(7)]
EXPECTED = count_literally([scene for shard in SHARDS for scene in shard])


def list_sample_keys(graph):
    return sorted(graph.counts.history.sample.flush().scenes["key"])


EXPECTED_KEYS = list_sample_keys(
    comodal.ConceptGraph().update([scene for shard in SHARDS for scene in shard])
)


@pytest.fixture
def paths(tmp_path):
    return [write_scenes(tmp_path / f"{index}.jsonl", shard) for index, shard in enumerate(SHARDS)]


def test_the_command_updates_to_the_single_process_graph(client, cli, paths, tmp_path):
    options = ["-o", tmp_path / "g", "--update", "--scheduler", client.scheduler.address]
    cli("learn", *paths[:3], *options)
    assert "skipped 2.jsonl" in cli("learn", *paths[2:], *options).err
    assert Counts.load(tmp_path / "g") == comodal.learn(paths, tmp_path / "local").counts
    assert to_dicts(Counts.load(tmp_path / "g")) == EXPECTED
    assert EXPECTED_KEYS and list_sample_keys(comodal.load(tmp_path / "g")) == EXPECTED_KEYS


def test_overlapping_files_count_once(client, tmp_path):
    scenes = [scene for shard in SHARDS for scene in shard]
    scenes = [{**scene, "id": str(index)} for index, scene in enumerate(scenes)]
    files = [write_scenes(tmp_path / f"{n}.jsonl", scenes[n : n + 40]) for n in (0, 20, 10, 50, 70)]
    comodal.learn(files[:2], tmp_path / "g", scheduler=client)
    assert (
        to_dicts(comodal.learn(files[2:], tmp_path / "g", update=True, scheduler=client).counts) == EXPECTED
    )
    assert list_sample_keys(comodal.load(tmp_path / "g")) == EXPECTED_KEYS


def test_a_worker_killed_midway_changes_nothing(client, paths, tmp_path):
    def read_and_exit_once(batches, marker):
        yield from batches()
        if not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)

    shards = list(comodal.read_scenes(*paths).shards)
    shards[4] = SceneShard(
        partial(read_and_exit_once, shards[4].batches, tmp_path / "died"), shards[4].sources
    )
    graph = comodal.learn(Scenes(tuple(shards)), tmp_path / "g", scheduler=client)
    client.wait_for_workers(2)
    assert int((tmp_path / "died").read_text()) not in client.run(os.getpid).values()
    assert to_dicts(graph.counts) == EXPECTED


def test_a_run_resumes_from_its_last_round(client, paths, tmp_path, monkeypatch):
    round_sizes = []

    def interrupt_third_round(client, function, tasks, merge, *, description):
        if description == "counting":
            round_sizes.append(len(tasks))
            if len(round_sizes) == 3:
                raise KeyboardInterrupt
        return map_reduce_on_cluster(client, function, tasks, merge, description=description)

    monkeypatch.setattr(learn_module, "map_reduce_on_cluster", interrupt_third_round)
    monkeypatch.setattr(learn_module, "_SHARDS_PER_SLOT", 1)
    learn = partial(comodal.learn, paths, tmp_path / "g", scheduler=client, checkpoint_every=0)
    with pytest.raises(KeyboardInterrupt):
        learn()
    assert to_dicts(learn().counts) == EXPECTED
    assert sum(round_sizes[3:]) == 3
    assert list_sample_keys(comodal.load(tmp_path / "g")) == EXPECTED_KEYS


def test_a_bad_line_on_a_worker_names_its_file(client, paths, tmp_path):
    paths[3].write_text(paths[3].read_text() + "{not json\n")
    with pytest.raises(ComodalError, match=r"3\.jsonl.*16"):
        comodal.learn(paths, tmp_path / "g", scheduler=client)
    assert not (tmp_path / "g").exists()
