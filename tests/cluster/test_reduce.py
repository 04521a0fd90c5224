import operator
import os
import socket

import pytest

from comodal.compute import cluster
from comodal.compute.cluster import map_reduce_on_cluster
from comodal.errors import ComodalError, check_minimum


@pytest.mark.parametrize("count", [1, 2, 7])
def test_results_merge_in_order(client, count):
    assert map_reduce_on_cluster(client, str, range(count), operator.add) == "0123456"[:count]


def test_the_workers_do_the_work_and_merge_in_a_tree(client):
    def merge_depths(first, second):
        return first[0] | second[0], max(first[1], second[1]) + 1

    processes, levels = map_reduce_on_cluster(
        client.scheduler.address, lambda _: ({os.getpid()}, 0), range(16), merge_depths
    )
    assert levels == 4
    assert processes <= set(client.run(os.getpid).values())


def test_a_workers_error_is_raised_as_it_is(client):
    with pytest.raises(ComodalError, match=r"^k must be at least 1, got 0$"):
        map_reduce_on_cluster(client, lambda k: check_minimum("k", k, 1), [3, 2, 0, 1], lambda *_: None)
    assert map_reduce_on_cluster(client, abs, [-1, -2], operator.add) == 3


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_scheduler_is_one_line(monkeypatch, listening):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as silent_socket:
        silent_socket.bind(("127.0.0.1", 0))
        if listening:
            silent_socket.listen()
        with pytest.raises(ComodalError, match="no Dask scheduler answers"):
            map_reduce_on_cluster(f"tcp://127.0.0.1:{silent_socket.getsockname()[1]}", str, [1], operator.add)
    with pytest.raises(ComodalError, match="expected a scheduler's address"):
        map_reduce_on_cluster("", str, [1], operator.add)
