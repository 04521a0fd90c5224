"""Editing the choices and the labelled regions of Label Studio's full JSON export."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from comodal.io.files import read_utf8_chunks
from comodal.io.scenes.editing.base import NO_BOX_REASON, LabelEdit, LabelEditor, normalize_label
from comodal.io.scenes.label_studio import LabelStudioFile
from comodal.io.tables.editing.json_text import edit_array, edit_object, format_like
from comodal.io.tables.editing.text import edit_text_file

_ANNOTATION_KEYS = ("annotations", "completions")


class LabelStudioEditor(LabelEditor):
    """A new label joins a list of choices. `row_scenes` has the scene of each task's row, from 0."""

    def __init__(self, source: LabelStudioFile, row_scenes: Mapping[int, int]) -> None:
        self._source = source
        tasks: list[dict[str, Any]] = json.loads(b"".join(read_utf8_chunks(source.path)))
        task_ids = [str(task.get("id", index)) for index, task in enumerate(tasks)]
        row_numbers = {task_id: number for number, task_id in enumerate(dict.fromkeys(task_ids))}
        self._task_scenes = [row_scenes.get(row_numbers[task_id], -1) for task_id in task_ids]
        self._scenes_with_choices = {
            scene_index
            for task, scene_index in zip(tasks, self._task_scenes, strict=True)
            for key in _ANNOTATION_KEYS
            for annotation in filter(_is_submitted, task.get(key, []))
            if "choices" in map(self._find_label_key, annotation.get("result", []))
        }

    def check_addition(self, scene_index: int) -> str | None:
        return None if scene_index in self._scenes_with_choices else f"{NO_BOX_REASON}, or a list of choices"

    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        def edit_task(index: int, task: str) -> list[str]:
            if not (edit := edits.get(self._task_scenes[index])):
                return [task]
            edit = LabelEdit(edit.replacements, list(edit.additions))
            edit_annotations = partial(edit_array, edit=lambda _, text: [self._edit_annotation(text, edit)])
            keys = json.loads(task).keys() & _ANNOTATION_KEYS
            return [edit_object(task, dict.fromkeys(keys, edit_annotations))]

        edit_text_file(self._source.path, target, lambda lines: [edit_array("".join(lines), edit_task)])

    def _find_label_key(self, result: dict[str, Any]) -> str | None:
        """Return the key of a result's `value` that holds labels, if its control is read."""
        if not {"labels", result.get("from_name")} & set(self._source.columns.labels):
            return None
        return next(
            (key for key in result.get("value", {}) if key == "choices" or key.endswith("labels")), None
        )

    def _edit_annotation(self, text: str, edit: LabelEdit) -> str:
        annotation = json.loads(text)
        if not (_is_submitted(annotation) and annotation.get("result")):
            return text
        return edit_object(
            text, {"result": partial(edit_array, edit=lambda _, result: self._edit_result(result, edit))}
        )

    def _edit_result(self, text: str, edit: LabelEdit) -> list[str]:
        """Return the edited result, or nothing if it has no label left. Choices take the additions."""
        result = json.loads(text)
        if not (key := self._find_label_key(result)):
            return [text]
        old_labels = list(map(str, result["value"][key]))
        labels = LabelEdit(edit.replacements, edit.additions if key == "choices" else []).apply(old_labels)
        if key == "choices":
            edit.additions = []
        if labels == list(map(normalize_label, old_labels)):
            return [text]
        edit_value = partial(edit_object, edits={key: lambda _: format_like(labels, text)})
        return [edit_object(text, {"value": edit_value})] if labels else []


def _is_submitted(annotation: dict[str, Any]) -> bool:
    return not (annotation.get("was_cancelled") or annotation.get("skipped"))
