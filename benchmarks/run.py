"""Time every command and its Python call beside its peer, and write the tables in docs/results.md.

    make bench                             every case
    make bench ARGS="learn '*/million'"    some cases; the other rows stay as they were saved
    make bench ARGS=--tiny                 check that the cases run, on tiny inputs, and save nothing

Cases that need the real data sets are skipped unless COMODAL_DATA is set.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import inputs
import measuring
import tables
from cases import CASES, Case

import comodal

RESULTS = measuring.HERE / "results.json"
PAGE = measuring.HERE.parent / "docs" / "results.md"


def build_command_lines(case: Case) -> dict[str, str]:
    """The processes that make up a case's row."""
    public = "".join(
        f"from comodal import {name}\n"
        for name in comodal.__all__
        if re.search(rf"(?<![.\w]){name}\(", case.python)
    )
    matches = {
        "command": case.command and f"comodal {case.command}",
        "python": case.python and shlex.join(["-c", f"import comodal\n{public}{case.python}"]),
        "peer": case.peer and case.peer[1],
        "probe": case.probe and f"probes.py {case.probe}",
    }
    return {column: line for column, line in matches.items() if line}


def list_inputs(case: Case) -> list[str]:
    return inputs.add_dependencies(inputs.find_input_names(" ".join(build_command_lines(case).values())))


def select_cases(patterns: list[str]) -> list[Case]:
    """A pattern is a case's name, the work before its slash, or a glob."""

    def find_matches(pattern: str) -> list[Case]:
        matches = [
            case for case in CASES if fnmatch(case.name, pattern) or fnmatch(case.name, f"{pattern}/*")
        ]
        return matches or sys.exit(f"no case matches {pattern!r}; --list names them")

    return list(dict.fromkeys(case for pattern in patterns or ["*"] for case in find_matches(pattern)))


def make_inputs(case: Case, directory: Path, tiny: bool) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name in list_inputs(case):
        if not (directory / name).exists():
            print(f"making {name}", flush=True)
            arguments = [*measuring.build_arguments("inputs.py"), str(directory), name, *["tiny"] * tiny]
            if subprocess.run(arguments, stdout=subprocess.DEVNULL).returncode:
                raise measuring.ProcessError(f"could not make {name}")
            os.sync()  # or the writing goes on while a case is timed


@cache  # a peer that stands beside several cases runs once
def measure(line: str, directory: Path, tiny: bool) -> dict:
    linked = [directory / name for name in inputs.find_input_names(line)]
    for path in [] if tiny else linked:
        measuring.warm_page_cache(path)
    return measuring.measure(line, linked, repeat=not tiny)


def save_row(name: str, row: dict) -> None:
    """Merge one row into the saved results. Those of another machine are dropped, and not mixed in."""
    saved = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    rows = saved["cases"] if saved.get("machine") == tables.describe_machine() else {}
    rows[name] = row
    saved = {
        "machine": tables.describe_machine(),
        "cases": {case.name: rows[case.name] for case in CASES if case.name in rows},
    }
    RESULTS.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")
    tables.write_page(PAGE, saved)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="names such as learn, words/coco or 'fit-*'; all by default")
    parser.add_argument("--list", action="store_true", help="print the cases and what they run")
    parser.add_argument("--tiny", action="store_true", help="check that the cases run, and save nothing")
    parser.add_argument("--prepare", action="store_true", help="make the inputs, and time nothing")
    parser.add_argument(
        "--inputs",
        type=Path,
        default=os.environ.get("COMODAL_BENCH_INPUTS", measuring.HERE.parent / "build" / "bench-inputs"),
        help="where generated inputs are kept, about 10 GB; COMODAL_BENCH_INPUTS or build/bench-inputs",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    directory = options.inputs.resolve() / ("tiny" if options.tiny else "")
    if data := inputs.find_real_data():
        os.environ["COMODAL_DATA"] = str(data)  # inputs are made in another working directory
    results, failed = {}, []
    for case in select_cases(options.cases):
        if options.list:
            print(f"{case.name:34}{next(iter(build_command_lines(case).values()))}")
            continue
        if "data" in list_inputs(case) and not data:
            print(f"{case.name:34}skipped: needs the real data sets in COMODAL_DATA")
            continue
        try:
            make_inputs(case, directory, options.tiny)
            if options.prepare:
                continue
            row = {
                column: measure(line, directory, options.tiny)
                for column, line in build_command_lines(case).items()
            }
        except measuring.ProcessError as error:
            failed.append(case.name)
            print(f"{case.name:34}FAILED: {error}", flush=True)
            continue
        results[case.name] = row
        summaries = (
            f"{column} {run['seconds']:.2f} s, {run['bytes'] / 1e6:,.0f} MB" for column, run in row.items()
        )
        print(f"{case.name:34}{'; '.join(summaries)}", flush=True)
        if not options.tiny:
            save_row(case.name, row)
    if results and not options.tiny:
        print(f"\n{tables.format_goals(results)}\nThe tables are in {PAGE}.")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
