"""Class names by code: tables of codes and names, and lists such as YOLO's names files."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from comodal.data.columns import find_column
from comodal.errors import ComodalError
from comodal.io.files import read_lines
from comodal.io.tables.cells import parse_strings
from comodal.io.tables.reader import open_table
from comodal.io.tables.table import ROW_NUMBER

SPLIT_NAME = re.compile(r"(train|val|valid|validation|test)\d*", re.IGNORECASE)
OPEN_IMAGES_CODE = re.compile(r"/[mg]/[0-9a-z_]+")

_CODED_LINE = re.compile(r"(\d+)[\s,:;]+(.+)")
# COCO's 80 classes keep their ids from the 91 of its paper.
_COCO_CATEGORY_IDS = [code for code in range(1, 91) if code not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_CODE_COLUMN_NAMES = ("label_name", "mid", "id", "code", "category_id", "class_id")
_NAME_COLUMN_NAMES = ("display_name", "name", "class_name", "description", "category_name")
_NAMES_FILE_PATTERNS = ("classes.txt", "*.names", "_darknet.labels", "data.y*ml", "dataset.y*ml")
_LAYOUT_DIRECTORY = re.compile(rf"labels|obj_\w+_data|{SPLIT_NAME.pattern}", re.IGNORECASE)


def disambiguate_names(codes_and_names: Iterable[tuple[str, str]], path: Path) -> dict[str, str]:
    """Return the names by code. A name that several codes have gets its code, as in "Mouse (/m/04rmv)"."""
    names: dict[str, str] = {}
    for code, name in codes_and_names:
        if names.setdefault(code, name) != name:
            raise ComodalError(f"{path} calls class {code} both {names[code]!r} and {name!r}; keep one")
    name_counts = Counter(names.values())
    return {code: name if name_counts[name] == 1 else f"{name} ({code})" for code, name in names.items()}


def read_coded_names(path: Path) -> dict[str, str]:
    """Read a table of codes and names, with or without a header."""
    table = open_table(path, expected=(*_CODE_COLUMN_NAMES, *_NAME_COLUMN_NAMES), headerless=True)
    if len(table.columns) < 2:
        raise ComodalError(f"{path} has one column; write a code and a name on each row, as in /m/0bt9lr,Dog")
    rows = table.read()
    code_like = [column for column in table.columns if OPEN_IMAGES_CODE.fullmatch(str(rows[column].first()))]
    code_column = find_column(table.columns, _CODE_COLUMN_NAMES) or (code_like or table.columns)[0]
    other_columns = [column for column in table.columns if column != code_column]
    name_column = find_column(other_columns, _NAME_COLUMN_NAMES) or other_columns[0]

    codes = parse_strings(table, rows, code_column)
    names = parse_strings(table, rows, name_column)
    for row_number in rows[ROW_NUMBER].filter(codes.is_null() | names.is_null()):
        raise ComodalError(f"{table.format_location(row_number)}: a class needs both a code and a name")
    return disambiguate_names(zip(codes, names, strict=True), path)


def read_numbered_names(path: Path) -> dict[str, str]:
    """Read the `names` of a data.yaml, or one name a line. The codes count from "0"."""
    names = _read_yaml_names(path) if path.suffix.lower() in (".yaml", ".yml") else _read_name_lines(path)
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise ComodalError(f"{path} has no list of class names; add one, as in names: [cat, dog]")
    return disambiguate_names(names.items(), path)


def find_yolo_names(directory: Path, root: Path) -> dict[str, str]:
    """Return the names for the labels in `directory`, from the nearest names file of the same export.

    The search ascends to `root`, and beyond it only through directories such as `labels` and `train`.
    """
    for ancestor in (directory, *directory.parents):
        paths = [path for pattern in _NAMES_FILE_PATTERNS for path in sorted(ancestor.glob(pattern))]
        candidates = [read_numbered_names(path) for path in paths]
        for path, names in zip(paths, candidates, strict=True):
            if names != candidates[0]:
                raise ComodalError(f"{paths[0]} and {path} name different classes; choose with --names FILE")
        if candidates:
            return candidates[0]
        if root not in ancestor.parents and not _LAYOUT_DIRECTORY.fullmatch(ancestor.name):
            break
    raise ComodalError(f"{directory} holds YOLO labels, which are numbers; name them with --names FILE")


def read_category_names(path: Path, used_codes: set[str]) -> dict[str, str]:
    """Read the names of COCO category ids from a table, from lines such as "18: dog", or from a list.

    A list has no ids, so it is accepted only if `used_codes` show where its numbering starts.
    """
    if {".csv", ".tsv", ".parquet", ".xlsx"}.intersection(map(str.lower, path.suffixes)):
        return read_coded_names(path)
    names = list(read_numbered_names(path).values())
    coded_lines = [match for name in names if (match := _CODED_LINE.fullmatch(name))]
    if len(coded_lines) == len(names):
        return disambiguate_names(((line[1], line[2]) for line in coded_lines), path)

    numberings: list[Sequence[int]] = [range(len(names))]
    if "background" not in names[0].lower() and not names[0].startswith("N/A"):
        numberings.append(range(1, len(names) + 1))
    if len(names) == len(_COCO_CATEGORY_IDS) and names[0] == "person":
        numberings.append(_COCO_CATEGORY_IDS)
    candidates = [dict(zip(map(str, codes), names, strict=True)) for codes in numberings]
    candidates = [candidate for candidate in candidates if used_codes <= candidate.keys()]
    if len({tuple(candidate[code] for code in used_codes) for candidate in candidates}) != 1:
        raise ComodalError(
            f"{path} lists {len(names)} names without ids, and the category ids in use do not show how they "
            "are numbered; pass --names a table of id,name, or the COCO file with the categories"
        )
    return candidates[0]


def _read_name_lines(path: Path) -> list[str]:
    text = "\n".join(read_lines(path)).strip()
    if not text:
        raise ComodalError(f"{path} is empty")
    names = text.split("\n")
    if "" in names:
        raise ComodalError(f"{path}: name {names.index('')} is an empty line; remove it, or name that class")
    return names


def _read_yaml_names(path: Path) -> object:
    import yaml

    try:
        # The base loader builds only strings, lists and dicts, so a class named "no" is not a boolean.
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ComodalError(f"{path} is not YAML: {cause[:200]}") from error
    return document.get("names") if isinstance(document, dict) else None
