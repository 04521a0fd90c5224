"""Time a whole process, and take its peak resident memory.

A child's peak starts at its parent's size, so the harness imports nothing large.
"""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

HERE = Path(__file__).resolve().parent
PEER_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"
_MAX_RUNS, _MIN_TOTAL_SECONDS = 5, 1.5
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class ProcessError(Exception):
    """A process ended in an error."""


def build_arguments(line: str) -> list[str]:
    """Return the arguments for `comodal ...`, for `-c CODE`, or for a script under benchmarks/."""
    first, *rest = shlex.split(line)
    if first == "comodal":
        return [str(Path(sysconfig.get_path("scripts"), "comodal")), *rest]
    return [
        str(PEER_PYTHON) if first.startswith("peers/") else sys.executable,
        first if first == "-c" else str(HERE / first),
        *rest,
    ]


@contextmanager
def start_cluster() -> Iterator[str]:
    arguments, pipe = build_arguments("serve_cluster.py"), subprocess.PIPE
    with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True) as server:
        if not (address := server.stdout.readline().strip()):
            raise ProcessError("the Dask cluster did not start")
        yield address


def measure(line: str, inputs: list[Path], *, repeat: bool) -> dict:
    """Return the fastest of several runs if they are short.

    SCHEDULER in `line` stands for a running cluster, and " && " separates processes that run in sequence.
    """
    runs: list[dict] = []
    with start_cluster() if "SCHEDULER" in line else nullcontext("") as address:
        while (
            len(runs) < (_MAX_RUNS if repeat else 1)
            and sum(run["seconds"] for run in runs) < _MIN_TOTAL_SECONDS
        ):
            runs.append(_run_sequence(line.replace("SCHEDULER", address).split(" && "), inputs))
    return min(runs, key=lambda run: run["seconds"])


def _run_sequence(lines: list[str], inputs: list[Path]) -> dict:
    """Run `lines` in one directory. Return their total time, their peak memory and the last one's metrics."""
    with TemporaryDirectory() as directory:
        for path in inputs:
            Path(directory, path.name).symlink_to(path)
        runs = [_run_process(build_arguments(line), directory) for line in lines]
    total_seconds = round(sum(run["seconds"] for run in runs), 3)
    return runs[-1] | {"seconds": total_seconds, "bytes": max(run["bytes"] for run in runs)}


def _run_process(arguments: list[str], directory: str) -> dict:
    with TemporaryFile() as out, TemporaryFile() as err:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=directory, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        if process.returncode:
            raise ProcessError(f"{shlex.join(arguments)}\n{err.read().decode(errors='replace')[-2000:]}")
        stdout = out.read()
    metrics = {"metrics": json.loads(stdout)} if stdout.startswith(b"{") else {}
    return {"seconds": seconds, "bytes": usage.ru_maxrss * _MAXRSS_BYTES, **metrics}


def warm_page_cache(path: Path) -> None:
    """Read a generated input once, so that whoever runs first does not pay for the disk."""
    for file in [path] if path.is_file() else [] if path.is_symlink() else path.iterdir():
        with file.open("rb") as bytes_in:
            while bytes_in.read(1 << 20):
                pass
