"""A data set whose labels can be edited: its scenes, and a copy of its files that is verified by reading."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from os.path import commonpath
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from comodal.data.scenes import SCENE_SCHEMA
from comodal.errors import ComodalError
from comodal.io.files import read_head
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.base import HAS_LABELS, SceneDirectory, SceneInput
from comodal.io.scenes.coco import CocoFile
from comodal.io.scenes.editing.annotations import CocoEditor, VocEditor, YoloEditor
from comodal.io.scenes.editing.base import LabelEdit, LabelEditor
from comodal.io.scenes.editing.label_studio import LabelStudioEditor
from comodal.io.scenes.editing.table import TableEditor
from comodal.io.scenes.join import SceneJoin
from comodal.io.scenes.jsonl import NativeFile
from comodal.io.scenes.label_studio import LabelStudioFile, is_full_export
from comodal.io.scenes.reader import adapt_inputs, open_scene_inputs
from comodal.io.scenes.registry import open_inputs
from comodal.io.scenes.shards import build_shard, find_root, group_inputs, is_joinable
from comodal.io.scenes.table import SceneTable, open_scene_table
from comodal.io.scenes.tabular.columns import SceneColumns
from comodal.io.tables.reader import is_text_file
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.outputs import OutputFile, StrPath, write_atomically
from comodal.progress import log

_DIRECTORY_EDITORS = {"yolo": YoloEditor, "voc": VocEditor}
_DATA_SUFFIXES = {".csv", ".tsv", ".jsonl", ".json", ".parquet", ".arrow", ".xlsx"}

# The index of a shard, and of a scene within it.
type SceneKey = tuple[int, int]


class EditableDataset:
    """The scenes of some files, and editors for the files that hold their labels.

    Attributes:
        scenes: `shard` and `scene_index`, which are a `SceneKey`; `file`; `id`, which is as in the audit;
            `has_id`; `labels`; and `texts`.
    """

    def __init__(self, paths: Sequence[StrPath], options: SceneReadOptions) -> None:
        self._options = options
        self._inputs = open_scene_inputs(paths, options)
        self._groups = group_inputs(self._inputs)
        self.scenes = self._read_scenes(self._groups)
        with _silence_log():
            self._editors = [self._create_editors(group) for group in self._groups]
        if not any(self._editors):
            raise ComodalError("no input has labels to fix; name a table's column with --label-column")

    def _read_scenes(self, groups: list[list[SceneInput]]) -> pl.DataFrame:
        parts, root = [], find_root([source for group in groups for source in group])
        for index, group in enumerate(groups):
            shard = build_shard(group, root, cache=False)
            batches = [batch.select(SCENE_SCHEMA.names()) for batch in shard.batches()]
            scenes = pl.concat([SCENE_SCHEMA.to_frame(), *batches])
            parts.append(
                scenes.with_columns(shard=index, scene_index=pl.int_range(pl.len()), file=pl.lit(shard.name))
            )
        ids = pl.col("id").fill_null(pl.int_range(pl.len()).cast(pl.String))
        return pl.concat(parts).with_columns(ids, has_id=pl.col("id").is_not_null())

    def _create_editors(self, group: list[SceneInput]) -> dict[SceneInput, LabelEditor]:
        section_ids = SceneJoin(group).locate_scenes() if is_joinable(group[0]) else {}
        editors: dict[SceneInput, LabelEditor] = {}
        for source in section_ids or group:
            if not source.content_flags & HAS_LABELS:
                continue
            sections = section_ids.get(source, [])
            if isinstance(source, NativeFile):
                table = open_scene_table(source.path, self._options)
                if "labels" in table.schema:
                    columns = SceneColumns(None, ["labels"], [], unread=table.columns)
                    editors[source] = TableEditor(source, table, columns, {}, _number_rows(table))
            elif isinstance(source, SceneTable) and source.format_name == "table":
                row_scenes = _locate_rows(source, sections) if sections else _number_rows(source.table)
                editors[source] = TableEditor(
                    source, source.table, source.columns, source.class_names, row_scenes
                )
            elif isinstance(source, LabelStudioFile) and is_full_export(read_head(source.path)):
                editors[source] = LabelStudioEditor(source, dict(_locate_rows(source, sections).iter_rows()))
            elif isinstance(source, CocoFile):
                editors[source] = CocoEditor(source, dict(sections[0].iter_rows()))
            elif isinstance(source, SceneDirectory) and source.format_name in _DIRECTORY_EDITORS:
                editors[source] = _DIRECTORY_EDITORS[source.format_name](
                    source, dict(sections[0].iter_rows())
                )
            else:
                raise ComodalError(
                    f"`fix` cannot write {source.path}, a variant of the format {source.format_name}; "
                    "export the labels as full JSON, CSV or COCO, and audit those"
                )
        return editors

    def check_addition(self, scene: SceneKey) -> str | None:
        """Return why no file can give the scene a further label, or None if one can."""
        reasons = [editor.check_addition(scene[1]) for editor in self._editors[scene[0]].values()]
        return None if None in reasons else next(iter(reasons), "its file has no column of labels")

    def write(
        self, edits: Mapping[SceneKey, LabelEdit], output: OutputFile, renames: Mapping[str, str]
    ) -> None:
        """Write the files that hold labels, with `edits`: as the file `output` if that is one, else under it.

        `renames` are the replacements that `edits` make in every scene.

        Raises:
            ComodalError: the copy does not read as the edited scenes. Nothing is written then.
        """
        sources = [source for editors in self._editors for source in editors]
        is_one_file = len(sources) == 1 and not isinstance(sources[0], SceneDirectory)
        if is_one_file:
            _check_output_file(output, sources[0].path)
        elif output.path.exists() and not (
            output.path.is_dir() and (output.force or not any(output.path.iterdir()))
        ):
            raise ComodalError(
                f"the labels are in several files, so {output} must be a new or empty directory; "
                "choose another name, or pass --force to replace files in a directory"
            )
        root = Path(
            commonpath(
                [
                    source.path if isinstance(source, SceneDirectory) else source.path.parent
                    for source in sources
                ]
            )
        )
        destination = output.path.resolve()
        existing_parent = next(filter(Path.is_dir, destination.parents))
        with TemporaryDirectory(prefix=f".{destination.name}.", dir=existing_parent) as staging_name:
            staging_directory = Path(staging_name)
            staged_paths = {
                source: staging_directory
                / (output.path.name if is_one_file else source.path.relative_to(root))
                for source in sources
            }
            for editors in self._editors:
                for editor in editors.values():
                    editor.rename_classes(renames)
            with _silence_log():
                self._write_copies(edits, staged_paths)
                self._verify_copies(edits, staged_paths)
            staged_files = [path for path in staging_directory.rglob("*") if path.is_file()]
            targets = [
                destination if is_one_file else destination / path.relative_to(staging_directory)
                for path in staged_files
            ]
            self._check_targets(targets, output)
            if is_one_file:
                with write_atomically(output) as temporary_path:
                    staged_files[0].replace(temporary_path)
                return
            for staged_file, target in zip(staged_files, targets, strict=True):
                target.parent.mkdir(parents=True, exist_ok=True)
                staged_file.replace(target)

    def _check_targets(self, targets: list[Path], output: OutputFile) -> None:
        """Raise ComodalError if one of `targets` is an input, by any link, or would be read with one."""
        input_paths = [*(path for source in self._inputs for path in source.paths), *output.input_paths]
        input_paths += filter(None, [self._options.names])
        identities = {(status.st_dev, status.st_ino) for status in map(Path.stat, input_paths)}
        for target in filter(Path.exists, targets):
            if target.is_dir() or (target.stat().st_dev, target.stat().st_ino) in identities:
                raise ComodalError(f"{target} is an input or a directory; choose another name for the output")
        for source in self._inputs:
            if isinstance(source, SceneDirectory) and targets[0].is_relative_to(source.path.resolve()):
                raise ComodalError(
                    f"{output} is inside the input {source.path}; choose a directory outside it"
                )

    def _write_copies(self, edits: Mapping[SceneKey, LabelEdit], paths: Mapping[SceneInput, Path]) -> None:
        shard_edits: list[dict[int, LabelEdit]] = [{} for _ in self._groups]
        for (shard, scene_index), edit in edits.items():
            shard_edits[shard][scene_index] = edit
        for editors, pending_edits in zip(self._editors, shard_edits, strict=True):
            for source, editor in editors.items():
                own_edits = {}
                for scene_index, edit in pending_edits.items():  # the first file that can add a label does
                    can_add = bool(edit.additions) and editor.check_addition(scene_index) is None
                    without_additions = LabelEdit(edit.replacements)
                    own_edits[scene_index] = edit if can_add else without_additions
                    pending_edits[scene_index] = without_additions if can_add else edit
                paths[source].parent.mkdir(parents=True, exist_ok=True)
                editor.write(own_edits, paths[source])

    def _verify_copies(self, edits: Mapping[SceneKey, LabelEdit], paths: Mapping[SceneInput, Path]) -> None:
        hint = "nothing was written. Leave out that fix, pass --label-separator, or convert the data"
        try:
            reopened = [self._reopen(source, paths.get(source)) for source in self._inputs]
            copies = dict(zip(self._inputs, adapt_inputs(reopened), strict=True))
            actual = self._read_scenes([[copies[source] for source in group] for group in self._groups])
        except ComodalError as error:
            cause = str(error).partition("; ")[0]
            raise ComodalError(f"the fixed data could not be read back ({cause}); {hint}") from error
        key_columns = ["shard", "scene_index"]
        keys = pl.DataFrame(list(edits), self.scenes.select(key_columns).schema, orient="row")
        edited = keys.join(self.scenes, key_columns, maintain_order="left").select(self.scenes.columns)
        labels = [
            edit.apply(old) for edit, old in zip(edits.values(), edited["labels"].to_list(), strict=True)
        ]
        edited = edited.with_columns(labels=pl.Series(labels, dtype=pl.List(pl.String)))
        expected = pl.concat([edited, self.scenes.join(keys, key_columns, "anti")])
        signed_scenes = [
            _hash_scenes(expected).with_columns(sign=1),
            _hash_scenes(actual).with_columns(sign=-1),
        ]
        balances = (
            pl.concat(signed_scenes).group_by("shard", "id", "hash", maintain_order=True).agg(pl.sum("sign"))
        )
        for scene_id in balances.filter(pl.col("sign") != 0)["id"]:
            raise ComodalError(f"the data's format cannot express the fixed scene {scene_id!r}; {hint}")

    def _reopen(self, source: SceneInput, path: Path | None) -> SceneInput:
        if path is None:
            return source
        if isinstance(source, SceneDirectory):
            return type(source)(
                [path / file.relative_to(source.path) for file in source.files], self._options
            )
        return open_inputs([path], self._options)[0]


def _check_output_file(output: OutputFile, input_path: Path) -> None:
    if output.path.is_dir():
        raise ComodalError(f"{output} is a directory; give a file name")
    output.check_unused()
    suffix, input_suffix = (
        Path(path.name.lower().removesuffix(".gz")).suffix for path in (output.path, input_path)
    )
    is_compressed_binary = output.path.suffix.lower() == ".gz" and not is_text_file(input_path)
    if (suffix != input_suffix and {suffix, input_suffix} <= _DATA_SUFFIXES) or is_compressed_binary:
        raise ComodalError(
            f"`fix` keeps the format of {input_path.name}; end the output's name in {input_suffix}"
        )


def _number_rows(table: Table) -> pl.DataFrame:
    """Return each row's `ROW_NUMBER` and `scene_index`, for a table whose rows are scenes."""
    return table.read(table.columns[:1]).select(ROW_NUMBER, scene_index=pl.int_range(pl.len()))


def _locate_rows(source: SceneTable, section_ids: list[pl.DataFrame]) -> pl.DataFrame:
    """Return each row's `ROW_NUMBER` and `scene_index`, given the scene of each id in each section."""
    items = ((key, batch["id", ROW_NUMBER]) for key, batch in source.read_numbered_sections() if batch.height)
    sections = (pl.concat(map(itemgetter(1), group)) for _, group in groupby(items, itemgetter(0)))
    return pl.concat(rows.join(ids, "id").drop("id") for rows, ids in zip(sections, section_ids, strict=True))


def _hash_scenes(scenes: pl.DataFrame) -> pl.DataFrame:
    """Return the shard, the id and a hash of the sets of labels and texts of each scene that has any."""
    rows = scenes.select("shard", "id", "labels", "texts").with_row_index("row")
    values = pl.concat(
        rows.select("row", "shard", "id", hash=column)
        .explode("hash", empty_as_null=False)
        .with_columns(pl.col("hash").str.normalize("NFC").hash(seed))
        for seed, column in enumerate(["labels", "texts"])
    )
    distinct = values.unique(["row", "hash"], maintain_order=True)
    return (
        distinct.group_by("row", maintain_order=True).agg(pl.first("shard", "id"), pl.sum("hash")).drop("row")
    )


@contextmanager
def _silence_log() -> Iterator[None]:
    """Drop log records, which a second pass over the inputs would only repeat."""

    def drop_record(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop_record)
    try:
        yield
    finally:
        log.removeFilter(drop_record)
