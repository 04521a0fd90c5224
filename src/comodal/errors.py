"""The exception for invalid input, and the checks that many modules share."""

import os
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_MAX_LISTED_NAMES = 12


class ComodalError(ValueError):
    """Invalid input or an invalid request. The message is one line: the cause, the location and the fix."""


class UnknownNameError(ComodalError):
    """`name` is not among `known_names`. The message lists them if they are few, or else the closest ones."""

    def __init__(self, kind: str, name: str, known_names: Iterable[str]) -> None:
        super().__init__(f"unknown {kind} {name!r}; {_suggest_names(str(name), list(known_names))}")

    def __reduce__(self) -> tuple[type[ComodalError], tuple[str]]:
        """Pickle only the message, so that a cluster worker can send the error to its client."""
        return ComodalError, (str(self),)


def _suggest_names(name: str, known_names: list[str]) -> str:
    if 0 < len(known_names) <= _MAX_LISTED_NAMES:
        return f"choose from {', '.join(map(repr, known_names))}"
    by_casefold = {known.casefold(): known for known in known_names}
    matches = [repr(by_casefold[match]) for match in get_close_matches(name.casefold(), by_casefold)]
    return f"did you mean {' or '.join(matches)}?" if matches else "nothing is spelled like it"


def check_minimum(name: str, value: float, minimum: float) -> None:
    """Raise ComodalError if the option `name` has a `value` below `minimum`, or NaN."""
    if not value >= minimum:
        raise ComodalError(f"{name} must be at least {minimum}, got {value}")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise ComodalError with the command that installs its `extra`."""
    if module == "torch" and module not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        # OpenMP reads this as torch loads. By default its threads spin for milliseconds between operations,
        # which makes training tens of times slower when another process occupies a core.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ComodalError(
            f"this needs {error.name}, from the {extra!r} extra; "
            f"in a clone of comodal run: {sys.executable} -m pip install '.[{extra}]'"
        ) from error
