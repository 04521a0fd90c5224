"""Editing the objects of COCO, YOLO and Pascal VOC files.

Removing a label deletes its objects, and replacing one keeps their boxes. A label cannot be added where every
label has a box.
"""

import json
import re
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from comodal.io.files import read_utf8_chunks
from comodal.io.scenes.base import SceneDirectory
from comodal.io.scenes.coco import CocoFile, CocoResults
from comodal.io.scenes.editing.base import (
    NO_BOX_REASON,
    LabelEdit,
    LabelEditor,
    find_class_code,
    normalize_label,
)
from comodal.io.scenes.records import convert_scalar
from comodal.io.scenes.voc import find_declared_encoding
from comodal.io.scenes.yolo import YoloDirectory
from comodal.io.tables.editing.json_text import edit_array, edit_object, format_like
from comodal.io.tables.editing.text import edit_text_file

_CLASS_NUMBER = re.compile(r"\d+")
_GEOMETRY_KEY = re.compile(rb'"(bbox|segmentation|segments_info|keypoints)"\s*:')


class CocoEditor(LabelEditor):
    """The editor of a COCO file or a list of results. `scene_indices` has the scene of each image id."""

    def __init__(self, source: CocoFile, scene_indices: Mapping[str, int]) -> None:
        self._source, self._scene_indices = source, scene_indices
        self._image_ids = {index: image_id for image_id, index in scene_indices.items()}
        self._names = {code: normalize_label(name) for code, name in source.read_category_names().items()}
        self._has_categories = not isinstance(source, CocoResults)
        self._has_geometry = any(map(_GEOMETRY_KEY.search, read_utf8_chunks(source.path)))
        self._new_names: dict[str, str] = {}  # of renamed and of new categories, by code
        self._codes: dict[str, str] = {}

    def rename_classes(self, renames: Mapping[str, str]) -> None:
        """A category keeps its id if its new name is unused."""
        for code, name in self._names.items() if self._has_categories else ():
            if name in renames and renames[name] not in [*self._names.values(), *self._new_names.values()]:
                self._new_names[code] = renames[name]

    def check_addition(self, scene_index: int) -> str | None:
        if self._has_geometry:
            return NO_BOX_REASON
        return None if scene_index in self._image_ids else f"{self._source.path.name} lacks the image"

    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        edit_text_file(self._source.path, target, lambda lines: [self._edit_document("".join(lines), edits)])

    def _edit_document(self, text: str, edits: Mapping[int, LabelEdit]) -> str:
        self._codes = {name: code for code, name in (self._names | self._new_names).items()}
        if not self._has_categories:
            return self._edit_annotations(edits, text)
        used_codes = [int(code) for code in self._names if code.isdigit()]
        # An unused parent category has no name in `_names`, so its id is found in the text.
        next_code = max([*used_codes, *map(int, re.findall(r'"id"\s*:\s*(\d+)[^{}]*"none"', text)), 0]) + 1
        new_labels = {label for edit in edits.values() for label in edit.apply(edit.replacements)}
        for code, label in enumerate(sorted(new_labels - self._codes.keys()), next_code):
            self._codes[label], self._new_names[str(code)] = str(code), label
        edit_annotations = partial(self._edit_annotations, edits)
        return edit_object(text, {"annotations": edit_annotations, "categories": self._edit_categories})

    def _edit_categories(self, text: str) -> str:
        def rename_category(_: int, category: str) -> list[str]:
            name = self._new_names.get(convert_scalar(json.loads(category)["id"]) or "")
            return [edit_object(category, {"name": lambda _: format_like(name, text)}) if name else category]

        new_codes = [code for code in self._new_names if code not in self._names]
        categories = [
            format_like({"id": int(code), "name": self._new_names[code]}, text) for code in new_codes
        ]
        return edit_array(text, rename_category, categories)

    def _edit_annotations(self, edits: Mapping[int, LabelEdit], text: str) -> str:
        def edit_annotation(_: int, annotation: str) -> list[str]:
            fields = json.loads(annotation)
            edit = edits.get(self._scene_indices[convert_scalar(fields["image_id"]) or ""])
            if edit and fields.get("segments_info"):
                edit_segments = partial(edit_array, edit=lambda _, segment: self._edit_object(segment, edit))
                return [edit_object(annotation, {"segments_info": edit_segments})]
            return self._edit_object(annotation, edit) if edit else [annotation]

        additions = [
            (self._image_ids[index], label) for index, edit in edits.items() for label in edit.additions
        ]
        new_annotations = []
        if additions:
            annotations: list[dict[str, Any]] = json.loads(text)
            example = annotations[0] if annotations else {}
            ids = [annotation["id"] for annotation in annotations if isinstance(annotation.get("id"), int)]
            for new_id, (image_id, label) in enumerate(additions, max(ids, default=0) + 1):
                fields = {"id": new_id} if ids else {}
                fields["image_id"] = _convert_like(image_id, example.get("image_id"))
                fields["category_id"] = _convert_like(self._find_code(label), example.get("category_id"))
                new_annotations.append(json.dumps(fields))
        return edit_array(text, edit_annotation, new_annotations)

    def _edit_object(self, text: str, edit: LabelEdit) -> list[str]:
        """Return an annotation or a segment with its new category, or nothing if that is removed."""
        category_id = json.loads(text).get("category_id")
        label = self._names.get(convert_scalar(category_id) or "")
        if label not in edit.replacements:
            return [text]
        if (new_label := edit.replacements[label]) is None:
            return []
        new_id = _convert_like(self._find_code(new_label), category_id)
        return [
            text
            if new_id == category_id
            else edit_object(text, {"category_id": lambda _: json.dumps(new_id)})
        ]

    def _find_code(self, label: str) -> str:
        return self._codes.get(label) or find_class_code(label, self._names, self._source.path)


def _convert_like(code: str, example: object) -> Any:
    """Return an id as a number, unless `example` is a string or it has other characters."""
    return int(code) if code.isdigit() and not isinstance(example, str) else code


class DirectoryEditor(LabelEditor):
    """The editor of a format with one file an image. `scene_indices` has the scene of each of its ids."""

    def __init__(self, source: SceneDirectory, scene_indices: Mapping[str, int]) -> None:
        self._source, self._scene_indices = source, scene_indices

    def check_addition(self, scene_index: int) -> str | None:
        return NO_BOX_REASON

    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        for file in self._source.files:
            target_file = target / file.relative_to(self._source.path)
            target_file.parent.mkdir(parents=True, exist_ok=True)
            name = self._source.get_relative_name(file)
            scene_index = self._scene_indices.get(name, self._scene_indices.get(name.rpartition("/")[2], -1))
            if scene_index in edits:
                self._edit_file(file, edits[scene_index].replacements, target_file)
            else:
                shutil.copyfile(file, target_file)

    @abstractmethod
    def _edit_file(self, file: Path, replacements: Mapping[str, str | None], target: Path) -> None: ...


class YoloEditor(DirectoryEditor):
    """Unless `--names` gives the class names, each directory of the copy gets them as classes.txt."""

    _source: YoloDirectory

    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        super().write(edits, target)
        for directory, names in self._source.names.items() if not self._source.options.names else ():
            lines = [names.get(str(code), f"class {code}") + "\n" for code in range(max(map(int, names)) + 1)]
            (target / directory.relative_to(self._source.path) / "classes.txt").write_text(
                "".join(lines), "utf-8"
            )

    def _edit_file(self, file: Path, replacements: Mapping[str, str | None], target: Path) -> None:
        names = self._source.names[file.parent]

        def edit_line(line: str) -> str:
            number = _CLASS_NUMBER.search(line)
            label = normalize_label(names[str(int(number[0]))]) if number else ""
            if label not in replacements:
                return line
            new_label = replacements[label]
            return _CLASS_NUMBER.sub(find_class_code(new_label, names, file), line, 1) if new_label else ""

        edit_text_file(file, target, partial(map, edit_line))


class VocEditor(DirectoryEditor):
    def _edit_file(self, file: Path, replacements: Mapping[str, str | None], target: Path) -> None:
        def edit_lines(lines: Iterator[str]) -> list[str]:
            return [_edit_voc_objects("".join(lines), replacements)]

        edit_text_file(file, target, edit_lines, find_declared_encoding(file.read_bytes()))


def _edit_voc_objects(xml: str, replacements: Mapping[str, str | None]) -> str:
    def edit_object_element(match: re.Match[str]) -> str:
        # A part has a name too, and may precede the object's own.
        masked = re.sub(r"(?s)<part\b.*?</part\s*>", lambda part: " " * len(part[0]), match[0])
        name = re.search(r"(?s)<name\b[^>]*>\s*(.*?)\s*</name\s*>", masked)
        label = name and normalize_label(ElementTree.fromstring(name[0]).text.strip())  # type: ignore[union-attr]
        if match["comment"] or not (name and label) or label not in replacements:
            return match[0]
        new_label = replacements[label]
        return match[0][: name.start(1)] + escape(new_label) + match[0][name.end(1) :] if new_label else ""

    return re.sub(r"(?s)(?P<comment><!--.*?-->)|\s*<object[\s>].*?</object\s*>", edit_object_element, xml)
