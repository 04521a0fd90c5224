"""Writing a list of labels in one cell, in the notation of other cells. `tables.list_cells` reads them."""

import json
import re
from collections.abc import Sequence

from comodal.io.tables.list_cells import COLLECTION

_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*\[([^\[\]]*)\]\s*\}""")  # Label Studio's
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_LITERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|[Tt]rue|[Ff]alse")


def split_collection(cell: str) -> tuple[str, str, str] | None:
    """Return the text before the elements of a list, set or tuple, their text, and the text after them."""
    match = _CHOICES.fullmatch(cell) or COLLECTION.fullmatch(cell)
    if not match:
        return None
    start, stop = match.span(match.lastindex or 0)
    return cell[:start], cell[start:stop], cell[stop:]


def has_objects(cell: str) -> bool:
    """Return whether a collection holds objects or lists, such as regions, which labels alone would lose."""
    parts = split_collection(cell)
    return parts is not None and bool(re.search(r"[\[{]|\0\s*:", _QUOTED.sub("\0", parts[1])))


def format_collection(elements: Sequence[str], examples: Sequence[str]) -> str:
    """Return `elements` as a collection, with the brackets, quotes and commas of the first of `examples`
    that shows each. Every example is a collection.
    """
    parts = list(filter(None, map(split_collection, examples)))
    prefix, content, suffix = next((part for part in parts if part[1].strip()), parts[0])
    skeletons = [_QUOTED.sub("x", part[1]).strip().removesuffix(",") for part in parts]
    gaps = (re.search(r"(,\s*|(?<=[x\d.e])\s+(?=[x\dTF]))", skeleton) for skeleton in skeletons)
    gap = next((match[0] for match in gaps if match), ", ")
    has_quotes = bool(_QUOTED.search(content)) or not content.strip()
    is_bare = not has_quotes and not _LITERAL.match(content.strip())  # as Spark and PostgreSQL print
    is_python = any(literal.startswith("'") for part in parts for literal in _QUOTED.findall(part[1]))

    def format_element(element: str) -> str:
        if is_bare or (not has_quotes and _LITERAL.fullmatch(element)):
            return element
        return repr(element) if is_python else json.dumps(element, ensure_ascii="\\u" in content)

    text = gap.join(map(format_element, elements))
    if is_bare and prefix == "[" and len(elements) == 1:  # "[cat]" would be one name
        text = json.dumps(elements[0], ensure_ascii=False)
    if prefix == "(" and len(elements) == 1:
        text += ","
    return prefix + (content.replace(content.strip(), text, 1) if elements else "") + suffix
