"""The `demo` command."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from comodal.cli.output import escape_control_codes, show

if TYPE_CHECKING:
    from comodal.experiments.demo import DemoResult

# Each @ is replaced by the output directory.
_SUGGESTED_COMMANDS = (
    "words @household.comodal dog cup",
    "labels @household.comodal fridge",
    "relations @household.comodal couch animal",
    "audit @scenes.jsonl -o @audit.csv",
    "evaluate @digits.comodal top=@top-test.npz bottom=@bottom-test.npz",
    "search @digits.comodal --queries top=@top-test.npz --gallery bottom=@bottom-test.npz --item 7",
    "fit top=@top.npz bottom=@bottom.npz --method linear -o @linear.comodal --force",
)


def demo(
    *, output: Annotated[Path, Parameter(name=["--output", "-o"])] = Path("comodal-demo"), force: bool = False
) -> None:
    """Run both jobs on built-in data, offline.

    It learns names from simulated household scenes, and aligns the halves of real handwritten digits.

    It writes the scenes (scenes.jsonl, one in 200 mislabelled on purpose), the digits' halves (top.npz and
    bottom.npz, and 300 others in top-test.npz and bottom-test.npz), their classes (classes.csv), the models
    (household.comodal and digits.comodal) and an HTML report of each.

    Example: comodal demo -o my-demo

    Args:
        output: The directory for the inputs, models and reports.
        force: Replace files of the same names there, even if the demo did not write them.
    """
    from comodal.experiments.demo import run_demo

    result = run_demo(output, force=force)
    _print_graph_results(result)
    _print_space_results(result)
    _print_suggestions(output)


def _print_graph_results(result: DemoResult) -> None:
    print(f"1. Which words name each label? Learned from {result.graph.counts.scenes:,} simulated scenes,")
    print("   whose captions a grammar wrote. The learner never reads a label's spelling.\n")
    show(result.graph.words(["couch", "refrigerator", "teddy bear"], k=2))


def _print_space_results(result: DemoResult) -> None:
    top, bottom = result.test_views["top"], result.test_views["bottom"]
    print("\n2. Which bottom half belongs to this top half? Fitted on real handwritten digits from")
    print(f"   scikit-learn, and searching {len(bottom):,} others. A query's own half has the same id.\n")
    matches = result.space.search({"top": top}, {"bottom": bottom}, k=3, items=["0", "3"])
    digit_by_id = dict(result.classes.iter_rows())
    digits = {f"{column}_digit": matches[column].replace(digit_by_id) for column in ("query", "item")}
    show(matches.with_columns(**digits))
    recall = result.space.evaluate(result.test_views).row(-1, named=True)
    print(
        f"\nThe other half comes first for {recall['R@1']:.0f}% of queries, and in the first ten for "
        f"{recall['R@10']:.0f}%. Chance is {100 / len(bottom):.1f}% and {1000 / len(bottom):.1f}%.\n"
    )


def _print_suggestions(directory: Path) -> None:
    printable_directory = escape_control_codes(str(directory))
    print(f"The inputs and models are in {printable_directory}. Open household.html and digits.html there")
    print("for the reports. Try these next:\n")
    if str(directory).startswith("-"):  # it would be parsed as an option
        directory = directory.absolute()
    prefix = os.path.join(directory, "")  # noqa: PTH118
    executable = _find_executable()
    for command in _SUGGESTED_COMMANDS:
        arguments = [argument.replace("@", prefix) for argument in command.split()]
        print(" ", escape_control_codes(shlex.join([*executable, *arguments])))


def _find_executable() -> list[str]:
    """Return the command that runs this installation. PATH may have no comodal, or a different one."""
    script = Path(sysconfig.get_path("scripts"), "comodal")
    script_on_path = shutil.which("comodal")
    if not script.exists():
        return ["comodal"] if script_on_path else [sys.executable, "-m", "comodal"]
    if script_on_path and script.samefile(script_on_path):
        return ["comodal"]
    return [str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd() / ".venv") else script)]
