"""The results as Markdown, and their insertion into docs/results.md."""

import os
import platform
import re
from collections.abc import Iterable
from importlib.metadata import distributions, version
from pathlib import Path

from cases import CASES
from goals import GOALS, Goal
from measuring import PEER_PYTHON

_LIBRARIES = ("numpy", "polars", "torch")
_PEER_LIBRARIES = ("scikit-learn", "cca-zoo", "faiss-cpu", "cleanlab")


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peer_packages = [str(path) for path in PEER_PYTHON.parents[1].glob("lib/*/site-packages")]
    peer_versions = {package.name: package.version for package in distributions(path=peer_packages)}
    versions = {name: version(name) for name in _LIBRARIES}
    versions |= {name: peer_versions.get(name) for name in _PEER_LIBRARIES}
    libraries = ", ".join(f"{name} {release}" for name, release in versions.items())
    processor = match[1] if match else platform.machine()
    return (
        f"{cores} cores of {processor} and {memory:.0f} GiB of memory, "
        f"on {platform.system()} with Python {platform.python_version()}, {libraries}"
    )


def format_number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _format_table(header: str, rows: Iterable[Iterable[str]]) -> str:
    titles = header.split("|")
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [titles, ["---"] * len(titles), *rows])


def _format_cells(run: dict | None) -> list[str]:
    return [format_number(run["seconds"]), f"{run['bytes'] / 1e6:,.0f}"] if run else ["", ""]


def format_times(results: dict[str, dict]) -> str:
    work_names = list(dict.fromkeys(case.name.partition("/")[0] for case in CASES))
    rows = []
    for case in sorted(CASES, key=lambda case: work_names.index(case.name.partition("/")[0])):
        row = results.get(case.name, {})
        if "command" in row:
            peer = case.peer[0] if case.peer and "peer" in row else ""
            measurements = [*_format_cells(row["command"]), *_format_cells(row.get("python"))]
            rows.append([*case.name.split("/"), *measurements, peer, *_format_cells(row.get("peer"))])
    return _format_table("Work|Input|Shell, s|MB|Python, s|MB|Peer|s|MB", rows)


def _format_goal(goal: Goal, row: dict) -> list[str]:
    value = goal.get_value(row)
    if goal.minimum is None:
        limit, met = f"at most {goal.maximum}", value <= goal.maximum
    else:
        limit, met = f"at least {goal.minimum}", value >= goal.minimum
    measured = f"{format_number(value)} {goal.unit}".replace(" %", "%")
    return [goal.work, measured, limit, "yes" if met else "no"]


def format_goals(results: dict[str, dict]) -> str:
    rows = [_format_goal(goal, results[goal.case]) for goal in GOALS if goal.case in results]
    return _format_table("Work|Measured|Goal|Met", rows)


def write_page(page: Path, saved: dict) -> None:
    """Replace what lies between each pair of the page's markers."""
    text = page.read_text("utf-8")
    parts = {
        "machine": f"Measured on {saved['machine']}.\n",
        "times": format_times(saved["cases"]),
        "goals": format_goals(saved["cases"]),
    }
    for name, part in parts.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{start}\n{part}\n{rest[rest.index(f'<!-- /{name} -->') :]}"
    page.write_text(text, "utf-8")
