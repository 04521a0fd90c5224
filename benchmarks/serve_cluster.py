"""Run two Dask workers on this machine: print the scheduler's address, and stop when standard input closes.

It is a process of its own because LocalCluster exports MALLOC_TRIM_THRESHOLD_, which slows local runs.
"""

import sys
from importlib import import_module
from tempfile import TemporaryDirectory

from distributed import Client, LocalCluster


def import_comodal() -> None:
    import_module("comodal.api.learn")


if __name__ == "__main__":
    with (
        TemporaryDirectory() as directory,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=directory,
        ) as cluster,
    ):
        with Client(cluster) as client:
            client.run(import_comodal)
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()
