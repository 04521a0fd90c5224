"""The scene formats, and opening paths in whichever format each has. `base.py` defines the interface."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from pkgutil import resolve_name

from comodal.errors import ComodalError
from comodal.io.files import expand_glob, read_head
from comodal.io.options import SceneReadOptions
from comodal.io.own_outputs import find_writing_command
from comodal.io.scenes.base import SceneDirectory, SceneInput, list_visible_files
from comodal.io.scenes.class_names import SPLIT_NAME
from comodal.io.tables.reader import is_text_file
from comodal.outputs import StrPath
from comodal.progress import log

# The first format that detects a file reads it. Add a new one above the last two, which accept any JSON
# Lines file and any file.
SCENE_FORMATS = [
    "comodal.io.scenes.yolo:YoloDirectory",
    "comodal.io.scenes.voc:VocDirectory",
    "comodal.io.scenes.captions:FlickrTokenFile",
    "comodal.io.scenes.captions:KarpathyFile",
    "comodal.io.scenes.label_studio:LabelStudioFile",
    "comodal.io.scenes.coco:CocoResults",
    "comodal.io.scenes.coco:CocoFile",
    "comodal.io.scenes.jsonl:NativeFile",
    "comodal.io.scenes.table:SceneTable",
]

_DATA_FILE_NAME = re.compile(r"[^._].*\.(csv|tsv|jsonl?|ndjson|parquet|xlsx)(\.gz)?", re.IGNORECASE)


def load_formats() -> list[type[SceneInput]]:
    return [resolve_name(name) for name in SCENE_FORMATS]


def open_inputs(patterns: Iterable[StrPath], options: SceneReadOptions) -> list[SceneInput]:
    """Open files, directories and globs, in order. Each result has its `path` and `format_name`.

    Separate files of a one-file-an-image format become one input, after the others.
    """
    inputs: list[SceneInput] = []
    image_files: dict[type[SceneDirectory], list[Path]] = defaultdict(list)
    for path in _expand_patterns(patterns):
        if path.is_dir() and (directory_input := _open_directory(path, options)):
            inputs.append(directory_input)
            continue
        for file in _list_data_files(path) if path.is_dir() else [path]:
            if file == options.names:
                continue
            scene_format = _detect_format(file)
            if issubclass(scene_format, SceneDirectory):
                image_files[scene_format].append(file)
            else:
                inputs.append(scene_format.open_file(file, options))
    inputs += [scene_format(files, options) for scene_format, files in image_files.items()]
    return _combine_splits(inputs, options)


def _combine_splits(inputs: list[SceneInput], options: SceneReadOptions) -> list[SceneInput]:
    """Combine directories such as `train` and `val` whose file names collide, so that ids include the split.

    Other directories may be two annotators' labels of the same images, so they stay separate inputs.
    """
    splits_by_format: dict[type[SceneDirectory], list[SceneDirectory]] = defaultdict(list)
    for scene_input in inputs:
        if isinstance(scene_input, SceneDirectory) and _find_split_name(scene_input.path):
            splits_by_format[type(scene_input)].append(scene_input)
    for scene_format, splits in splits_by_format.items():
        files = [file for split in splits for file in split.files]
        has_several_splits = len({_find_split_name(split.path) for split in splits}) > 1
        if has_several_splits and len({file.stem for file in files}) < len(files):
            inputs[inputs.index(splits[0])] = scene_format(files, options)
            inputs = [scene_input for scene_input in inputs if scene_input not in splits]
    return inputs


def _find_split_name(directory: Path) -> str | None:
    """Return "train" for `labels/train` and for `train/labels`."""
    return next(filter(SPLIT_NAME.fullmatch, reversed(directory.parts[-2:])), None)


def _expand_patterns(patterns: Iterable[StrPath]) -> Iterator[Path]:
    """Yield the absolute path of each match, once."""
    resolved_paths: set[Path] = set()
    for pattern in patterns:
        for match in expand_glob(pattern):
            resolved_path = match.resolve()
            if resolved_path in resolved_paths:
                log.warning(f"skipped {match.absolute()}: it is given twice")
            else:
                resolved_paths.add(resolved_path)
                yield match.absolute()


def _detect_format(path: Path) -> type[SceneInput]:
    is_text = is_text_file(path)
    head = read_head(path) if is_text else b""
    scene_format = next(candidate for candidate in load_formats() if candidate.detect(path, head))
    # An image without objects may have an empty file.
    if is_text and not head and not issubclass(scene_format, SceneDirectory):
        raise ComodalError(f"{path} is empty")
    return scene_format


def _open_directory(directory: Path, options: SceneReadOptions) -> SceneDirectory | None:
    for scene_format in load_formats():
        if issubclass(scene_format, SceneDirectory) and (files := scene_format.find_files(directory)):
            for file in _find_data_files(directory):
                log.info(
                    f"{directory.name} is read as {scene_format.format_name}, which excludes {file.name}"
                )
            return scene_format(files, options)
    return None


def _find_data_files(directory: Path) -> list[Path]:
    return [path for path in list_visible_files(directory, "*") if _DATA_FILE_NAME.fullmatch(path.name)]


def _list_data_files(directory: Path) -> list[Path]:
    files = []
    for file in _find_data_files(directory):
        if command := find_writing_command(file):
            log.warning(
                f"skipped {file}: it is an output of `comodal {command}`; to read it, pass it by name"
            )
        else:
            files.append(file)
    if not files:
        raise ComodalError(
            f"{directory} holds no annotations or scene files; for photos, run `comodal detect` first"
        )
    return files
