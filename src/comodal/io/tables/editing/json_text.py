"""Editing JSON as text, so that every other value keeps its spacing, escapes and digits."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

_SEPARATOR = re.compile(r"\s*[,:]?\s*")
# It finds where a value ends, and keeps none of its objects.
_SKIPPING_DECODER = json.JSONDecoder(object_pairs_hook=lambda _: None)


class _Child(NamedTuple):
    """An element of an array, or a key or a value of an object. `gap` is the text since the previous one."""

    gap: str
    text: str
    stop: int


def _split_container(text: str) -> tuple[str, Iterator[_Child]]:
    """Return the text of an array or an object up to its opening bracket, and its children."""
    head = text[: len(text) - len(text.lstrip()) + 1]

    def read_children(position: int) -> Iterator[_Child]:
        while (gap := _SEPARATOR.match(text, position)) and text[gap.end()] not in "]}":
            _, position = _SKIPPING_DECODER.raw_decode(text, gap.end())
            yield _Child(gap[0], text[gap.end() : position], position)

    return head, read_children(len(head))


def edit_array(text: str, edit: Callable[[int, str], Sequence[str]], appended: Sequence[str] = ()) -> str:
    """Replace each element of the array `text` by those of `edit(index, element)`, then add `appended`."""
    head, children = _split_container(text)
    parts: list[str] = []
    first_gap, gap, stop = "", ", ", len(head)
    for index, child in enumerate(children):
        first_gap, gap = (first_gap, child.gap) if index else (child.gap, "," + (child.gap or " "))
        for element in edit(index, child.text):
            parts += [gap if parts else first_gap, element]
        stop = child.stop
    for element in appended:
        parts += [gap if parts else first_gap, element]
    return "".join([head, *parts, text[stop:]])


def edit_object(text: str, edits: Mapping[str, Callable[[str], str]]) -> str:
    """Replace the value of each key in `edits` by a function of its text. An absent key's value is null."""
    head, children = _split_container(text)
    parts, stop, absent_keys = [head], len(head), dict.fromkeys(edits)
    for key, value in zip(children, children, strict=True):
        name = json.loads(key.text)
        absent_keys.pop(name, None)
        parts += [key.gap, key.text, value.gap, edits[name](value.text) if name in edits else value.text]
        stop = value.stop
    for name in absent_keys:
        if (new_value := edits[name]("null")) != "null":
            parts += [", " if len(parts) > 1 else "", json.dumps(name), ": ", new_value]
    return "".join([*parts, text[stop:]])


def format_like(value: object, context: str) -> str:
    """Return `value` as JSON, with escapes for non-ASCII characters if `context` has only ASCII."""
    return json.dumps(value, ensure_ascii=context.isascii())
