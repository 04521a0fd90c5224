"""The `comodal` command: its table of commands, and how errors reach the user."""

import gc
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from comodal import __version__
from comodal.errors import ComodalError, UnknownNameError
from comodal.progress import log

if TYPE_CHECKING:
    from cyclopts import App

PURPOSE = "Align modalities: learn which words name which labels, and search across encoders."


class Command(NamedTuple):
    """The module of this package that defines a command, imported only when it runs, and its summary."""

    module: str
    summary: str


COMMAND_GROUPS = {
    "Try it": {
        "demo": Command("demo", "Run both jobs on built-in data, offline."),
        "reproduce": Command("reproduce", "Run a paper's experiments."),
    },
    "Learn which words name which labels": {
        "learn": Command("graph.learn", "Count scenes into a concept graph."),
        "words": Command("graph.lexicon", "List the words that name each label."),
        "labels": Command("graph.lexicon", "List the labels that a word names."),
        "related": Command(
            "graph.lexicon", "List the words related to a word, or the labels related to a label."
        ),
        "relations": Command("graph.lexicon", "Tell other names from companions, and broader from narrower."),
        "embed": Command("graph.concepts", "Turn a graph's labels and words into a space."),
        "match": Command("graph.concepts", "Match labels to words, or two sets of vectors, one to one."),
    },
    "Predict, check and fix labels": {
        "tag": Command("graph.tag", "Predict the labels that texts imply."),
        "audit": Command("graph.audit", "Find scenes whose labels and text disagree, or mismatched pairs."),
        "fix": Command("graph.fix", "Apply accepted label fixes to a data set, in its own format."),
    },
    "Search across encoders": {
        "fit": Command("space.fit", "Fit a shared space to two or more views."),
        "transform": Command("space.search", "Map views into a space, or predict one view from others."),
        "search": Command("space.search", "Find each query's nearest gallery items."),
        "serve": Command("space.serve", "Serve a search page and a JSON API."),
    },
    "Analyse and classify paired data": {
        "explain": Command("space.explain", "List a space's axes, their p-values and their features."),
        "classify": Command(
            "space.classify", "Classify items from class prompts, or from labelled examples."
        ),
    },
    "Prepare inputs": {
        "encode": Command("media", "Turn photos, sound or text into vectors."),
        "detect": Command("media", "Label photos with a pretrained detector."),
        "download": Command("download", "Fetch the COCO or Open Images annotations."),
    },
    "Inspect, merge and export models": {
        "info": Command("info", "Describe a model, or a data file as comodal would read it."),
        "evaluate": Command("evaluate", "Measure a graph's naming or a space's retrieval."),
        "report": Command("models", "Write an offline HTML report."),
        "merge": Command("models", "Add up graphs, or updatable spaces."),
        "export": Command("models", "Write a graph as tables, or a space as ONNX."),
    },
}
COMMANDS = {name: command for group in COMMAND_GROUPS.values() for name, command in group.items()}

_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141
_GC_THRESHOLD = 200_000


class _UsageError(ComodalError):
    """A command line that cannot be parsed."""


def format_overview() -> str:
    """Return the text of `comodal --help`, which needs no parser and no command's module."""
    lines = ["Usage: comodal COMMAND [ARGUMENTS]", "", PURPOSE]
    for title, commands in COMMAND_GROUPS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {name:<11}{command.summary}" for name, command in commands.items()]
    lines += ["", "comodal COMMAND --help describes a command; comodal --version, the release."]
    return "\n".join(lines)


def build_app(name: str) -> App:
    """Build the parser of the command `name`. Its help is the docstring of the function of that name."""
    import inspect

    from cyclopts import App, Parameter

    from comodal.cli.output import apply_output_rule

    function = getattr(import_module(f"comodal.cli.{COMMANDS[name].module}"), name)
    description = inspect.cleandoc(function.__doc__).partition("\nArgs:")[0]
    app = App(
        name=f"comodal {name}",
        default_command=apply_output_rule(function),
        # cyclopts drops a section titled Example.
        help=re.sub(r"(?m)^Examples?:\s+", "For example:\n    ", description),
        version_flags=(),
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=format_default),
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    app["--help"].show = False
    return app


def format_default(value: object) -> str | None:
    """Return an option's default as its help shows it, or None to show none."""
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or None
    return None if value is None or value is False else str(value)


def _dispatch(name: str = "--help", *arguments: str) -> None:
    if name in ("--help", "-h", "help"):
        if arguments and arguments[0] in COMMANDS:
            return _dispatch(arguments[0], "--help")
        return print(format_overview())
    if name == "--version":
        return print(__version__)
    if name not in COMMANDS:
        raise _UsageError(f"{UnknownNameError('command', name, COMMANDS)} (comodal --help lists them)")
    from cyclopts import CycloptsError

    try:
        return build_app(name)(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        message = " ".join(str(error).split()).removesuffix(".")
        raise _UsageError(
            f"{message}{'' if message.endswith('?') else '.'} See comodal {name} --help."
        ) from error


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from comodal.cli.output import escape_control_codes

        print(escape_control_codes(record.getMessage()), file=sys.stderr)


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        _dispatch(*arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit raises again
        return _BROKEN_PIPE_STATUS
    except (ComodalError, OSError, MemoryError) as error:
        log.error(f"error: {_describe_error(error)}")
        return 2 if isinstance(error, _UsageError) else 1
    finally:
        log.removeHandler(handler)
    return 0


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def _handle_interrupt(*_: object) -> None:
    """Exit without a traceback, even where an import converts KeyboardInterrupt or suppresses it."""

    def exit_if_interrupted(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            os._exit(_INTERRUPTED_STATUS)

    sys.excepthook = lambda *_: os._exit(_INTERRUPTED_STATUS)
    sys.unraisablehook = exit_if_interrupted
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows, for one, cannot encode every script
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports make few cycles and many objects. Collecting during them and at exit takes a quarter as long.
    gc.set_threshold(_GC_THRESHOLD)
    status = run_command(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
