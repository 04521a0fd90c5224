"""The inputs of `encode` and `detect`: a directory of files, a table of texts, or a list of either."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import polars as pl

from comodal.data.columns import ITEM_ID_COLUMN_NAMES, TEXT_COLUMN_NAMES, find_column
from comodal.data.ids import to_ids
from comodal.errors import ComodalError
from comodal.io.files import read_names
from comodal.io.inputs import TableLike
from comodal.io.tables.cells import parse_string_lists
from comodal.io.tables.frames import is_frame
from comodal.io.tables.id_columns import find_id_candidates
from comodal.io.tables.reader import open_table
from comodal.outputs import StrPath
from comodal.progress import log

type MediaLike = TableLike | Iterable[StrPath] | Mapping[Any, StrPath | list[str]]

_EXTENSIONS_BY_MODALITY = {
    "image": "jpg jpeg jfif png webp bmp gif tif tiff avif heic heif jp2 ppm pgm",
    "audio": "wav flac mp3 ogg oga opus aif aiff au caf m4a aac wma",
}
_MODALITY_BY_SUFFIX = {
    f".{extension}": modality
    for modality, extensions in _EXTENSIONS_BY_MODALITY.items()
    for extension in extensions.split()
}
_TEXT_COLUMN_NAMES = (*TEXT_COLUMN_NAMES, "sentence", "prompt", "query")


@dataclass(frozen=True)
class MediaInputs:
    """`items` are texts or file paths, with one of `ids` each. `name` identifies the source in messages."""

    name: str
    modality: str
    items: list[str]
    ids: pl.Series | None


def collect_media_inputs(
    data: MediaLike, modality: str | None = None, id_column: str | None = None, text_column: str | None = None
) -> MediaInputs:
    """List the items in a directory, a glob, one file, a table, or a list or dict of texts or of paths."""
    if is_frame(data):
        return _read_text_table(cast("TableLike", data), id_column, text_column)
    if isinstance(data, Mapping):
        return _collect_mapping(data, modality, id_column, text_column)
    if not isinstance(data, str | os.PathLike):
        return _collect_sequence(list(cast("Iterable[StrPath]", data)), modality)
    path, name = Path(data).expanduser(), str(data)
    if path.is_dir():
        return _select_files(_list_files(path), path, name, modality)
    if not path.exists() and glob.has_magic(str(path)):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        return _select_files([match for match in matches if match.is_file()], root, name, modality)
    path.stat()  # raises FileNotFoundError
    if path.suffix.lower() in _MODALITY_BY_SUFFIX or modality in _EXTENSIONS_BY_MODALITY:
        return _select_files([path], path.parent, name, modality)
    if path.suffix.lower() == ".txt" and text_column is None:
        lines = read_names(path)
        # A .txt file may also be a table with a header, as Flickr8k's captions.txt is.
        if not lines or find_column(re.split("[,;\t|]", lines[0]), _TEXT_COLUMN_NAMES) is None:
            return _drop_empty_texts(pl.DataFrame({"id": lines, "text": lines}).cast(pl.String), name)
    return _read_text_table(path, id_column, text_column)


def _collect_mapping(
    data: Mapping[Any, Any], modality: str | None, id_column: str | None, text_column: str | None
) -> MediaInputs:
    """Read a dict of columns as a table, and any other dict as a text, texts or a path for each id."""
    has_lists = all(isinstance(value, list | tuple) for value in data.values())
    if has_lists and find_column(list(map(str, data)), [text_column] if text_column else _TEXT_COLUMN_NAMES):
        return _read_text_table(pl.DataFrame(dict(data)), id_column, text_column)
    groups = [value if isinstance(value, list | tuple) else [value] for value in data.values()]
    items = [item for group in groups for item in group]
    ids = to_ids([key for key, group in zip(data, groups, strict=True) for _ in group], "the dict")
    if not _are_paths(items, modality):
        return _drop_empty_texts(pl.DataFrame({"id": ids, "text": items}), "the dict")
    files = _select_files(list(map(Path, items)), None, "the dict", modality)
    return replace(files, ids=ids.filter([_get_modality(item) == files.modality for item in items]))


def _collect_sequence(items: list[StrPath], modality: str | None) -> MediaInputs:
    if not _are_paths(items, modality):
        return MediaInputs("the list", "text", list(map(str, items)), None)
    paths = [Path(item).expanduser() for item in items]
    files = [file for path in paths for file in (_list_files(path) if path.is_dir() else [path])]
    return _select_files(files, None, "the list", modality)


def _are_paths(items: list[StrPath], modality: str | None) -> bool:
    """Return whether `items` are paths rather than texts, or raise ComodalError if they may be either."""
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise ComodalError("give a list or a dict of texts or of paths, with at least one of them")
    if modality in _EXTENSIONS_BY_MODALITY or not all(isinstance(item, str) for item in items):
        return True
    file_names = [] if modality == "text" else list(filter(_get_modality, items))
    if len(file_names) < len(items) and not any(map(os.path.isfile, file_names)):
        return False
    if missing_path := next((item for item in items if not os.path.exists(os.path.expanduser(item))), None):  # noqa: PTH110, PTH111
        raise ComodalError(
            f"the items look like paths, but {str(missing_path)[:200]!r} does not exist; "
            'correct it, or pass modality="text" to encode them as texts'
        )
    return True


def _get_modality(path: StrPath) -> str | None:
    return _MODALITY_BY_SUFFIX.get(os.path.splitext(path)[1].lower())  # noqa: PTH122 (faster than Path)


def _list_files(directory: Path) -> list[Path]:
    """List the non-hidden files under `directory`, sorted. Each symlinked directory is visited once."""
    files, visited = [], set()
    for root, subdirectories, file_names in directory.walk(
        follow_symlinks=True, on_error=lambda error: log.warning(f"skipped {error}")
    ):
        if root.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(root.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        files += [root / name for name in file_names if not name.startswith(".")]
    return sorted(files, key=lambda file: file.parts)


def _select_files(files: Sequence[Path], root: Path | None, name: str, modality: str | None) -> MediaInputs:
    """Select the files of `modality`, or of the only one present. An id is a path relative to `root`."""
    file_modalities = list(map(_get_modality, files))
    present_modalities = set(filter(None, file_modalities))
    if modality is None and len(present_modalities) > 1:
        raise ComodalError(f"{name} holds both images and audio; choose one with --modality")
    modality = modality or next(iter(present_modalities), None)
    if modality is None or modality not in present_modalities:
        raise ComodalError(
            f"{name} holds no {modality or 'image or audio'} files; give a directory of images, "
            "a directory of audio, or a table of texts"
        )
    selected: list[Path] = []
    ignored: list[Path] = []
    for file, file_modality in zip(files, file_modalities, strict=True):
        (selected if file_modality == modality else ignored).append(file)
    if ignored:
        log.info(f"{name}: ignored {len(ignored):,} files that are not {modality}, such as {ignored[0].name}")
    root_depth = 0 if root is None else len(root.parts)  # `relative_to` is ten times as slow
    relative_paths = [
        "/".join(file.parts[root_depth:]) if root_depth else file.as_posix() for file in selected
    ]
    ids = [os.fsencode(path).decode(errors="backslashreplace") for path in relative_paths]
    return MediaInputs(name, modality, list(map(str, selected)), pl.Series("id", ids))


def _read_text_table(source: TableLike, id_column: str | None, text_column: str | None) -> MediaInputs:
    """Read a table's texts, each with its row's id. A cell that holds a list gives several texts."""
    text_names = _TEXT_COLUMN_NAMES if text_column is None else [text_column]
    table = open_table(source, expected=[*text_names, *ITEM_ID_COLUMN_NAMES])
    text_column = find_column(table.columns, _TEXT_COLUMN_NAMES, text_column)
    if text_column is None:
        raise ComodalError(
            f"{table.name} has no column of texts among {table.columns[:12]}; name it with --text-column"
        )
    id_schema = {name: dtype for name, dtype in table.schema.items() if name != text_column or id_column}
    id_columns = find_id_candidates(id_schema, table.name, id_column, table.named_index_columns)[:1]
    rows = table.read([*id_columns, text_column])
    if id_columns:
        ids = rows[id_columns[0]]
    else:
        log.warning(f"{table.name} has no id column, so ids are row numbers; name one with --id-column")
        ids = pl.int_range(rows.height, eager=True)
    texts = parse_string_lists(table, rows, text_column)
    texts_by_id = pl.DataFrame({"id": to_ids(ids, table.name), "text": texts})
    return _drop_empty_texts(texts_by_id.explode("text", empty_as_null=True, keep_nulls=True), table.name)


def _drop_empty_texts(rows: pl.DataFrame, name: str) -> MediaInputs:
    """Convert a frame of id and text, without the rows whose text is null or blank."""
    nonempty = rows.filter(pl.col("text").str.strip_chars() != "")
    if nonempty.is_empty():
        raise ComodalError(f"{name} has no texts; give a table or a file with at least one")
    if nonempty.height < rows.height:
        log.warning(f"{name}: skipped {rows.height - nonempty.height:,} rows without text")
    return MediaInputs(name, "text", nonempty["text"].to_list(), nonempty["id"])
