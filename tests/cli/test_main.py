"""Help, mistyped command lines and Ctrl-C."""

import os
import re
import subprocess
import sys

import pytest

import comodal
from comodal.cli.main import COMMANDS, build_app


@pytest.mark.parametrize("arguments", [(), ("--help",), ("-h",), ("help",)])
def test_help_lists_every_command(arguments, cli):
    assert re.findall(r"(?m)^  (\w+) ", cli(*arguments).out) == list(COMMANDS)


def test_output_that_its_encoding_cannot_hold_is_escaped(tmp_path):
    comodal.ConceptGraph().update([{"labels": ["cat"], "texts": ["猫"]}] * 5).save(tmp_path / "graph")
    command = [sys.executable, "-m", "comodal", "words", tmp_path / "graph"]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert process.returncode == 0 and rb"\u732b" in process.stdout


def test_version(cli):
    assert cli("--version").out == f"{comodal.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_and_explains_every_option(name, cli):
    help_text = cli(name, "--help").out
    assert re.search(rf"For example:\s+comodal {name}\b", help_text)
    arguments = build_app(name).assemble_argument_collection(parse_docstring=True)
    assert [argument.name for argument in arguments if argument.show and not argument.parameter.help] == []
    assert cli("help", name).out == help_text


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("serch", "did you mean 'search'"),
        ("--verbose", "comodal --help"),
        ("words graph --topp 3", "Did you mean --top"),
        ("words graph -k many", "comodal words --help"),
        ("learn scenes.jsonl", "--output"),
    ],
)
def test_a_mistyped_line_gets_one_line(line, hint, cli):
    result = cli(*line.split(), fails=True)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert hint in result.err


@pytest.mark.parametrize(
    ("module", "reaction"), [("cyclopts", "raise"), ("numpy", "raise ImportError('half loaded')")]
)
def test_ctrl_c_during_an_import_is_quiet(module, reaction):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                {reaction}

sys.meta_path.insert(0, Interrupter())
from comodal.cli.main import main
main()
"""
    process = subprocess.run([sys.executable, "-c", script, "info", "model"], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")
