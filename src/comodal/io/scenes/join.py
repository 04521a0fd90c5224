"""Joining inputs by id: rows that share an id are one scene, in the order in which ids first appear.

Rows beyond the memory budget spill to disk. Only the distinct ids always stay in memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import polars as pl

from comodal.data.scenes import IMAGE_COLUMN, check_scene_limits
from comodal.errors import ComodalError
from comodal.io.scenes.base import HAS_LABELS, HAS_TEXTS, REJECTED_PREFIX, SceneInput, compute_content_flags
from comodal.io.scenes.grouping import group_rows, remove_repeated_sections, remove_repeats
from comodal.io.scenes.id_matching import SCENE_INDEX_SCHEMA, match_global_ids, match_local_ids
from comodal.io.scenes.tabular.ids import hash_rows, is_continuation, mask_overlapping_rows
from comodal.io.spill import SpillStore, estimate_bytes
from comodal.progress import log, track_progress
from comodal.storage import SourceFile

_FIRST_FILE_NAME = pl.col("file").first(ignore_nulls=True)
_SCENES_PER_BATCH = 1 << 16
# Grouping a partition copies it a few times, so a partition gets a fraction of the memory budget.
_PARTITIONS_PER_BUDGET = 4


@dataclass
class _Section:
    """An input, or a part of one such as a sheet. Within it, rows that share an id are one scene.

    Attributes:
        frames: the rows, as made by `group_rows`.
        ids: one row (id, file) for each distinct id, in order of first appearance.
        position: its index among all the sections.
        is_continued: its first id continues the last scene of the previous section.
    """

    source: SceneInput
    content_flags: int
    row_count: int
    frames: list[pl.LazyFrame]
    ids: pl.DataFrame
    position: int
    is_continued: bool = False


@dataclass
class _InputGroup:
    """Sections whose ids are compared exactly.

    Attributes:
        ids: the distinct ids, with their `scene_index`, once that is assigned.
    """

    sections: list[_Section]
    ids: pl.DataFrame = field(default_factory=SCENE_INDEX_SCHEMA.to_frame)

    @property
    def path(self) -> Path:
        return self.sections[0].source.path

    @property
    def content_flags(self) -> int:
        return self.sections[0].content_flags

    def collect_ids(self) -> pl.DataFrame:
        frames = [section.ids for section in self.sections]
        return frames[0] if len(frames) == 1 else _deduplicate_ids(pl.concat(frames))


class SceneJoin:
    """Inputs that form one shard. With `cache`, a result that fits in memory is reused by the next pass."""

    def __init__(self, inputs: Sequence[SceneInput], *, cache: bool = False) -> None:
        self._inputs = inputs
        self._should_cache = cache
        self._cached_batches: list[pl.DataFrame] | None = None
        self._has_reported = False

    def __reduce__(self) -> tuple[type[SceneJoin], tuple[Sequence[SceneInput]]]:
        """Pickle only the inputs: a worker reads them itself, once."""
        return SceneJoin, (self._inputs,)

    @cached_property
    def _distinct_inputs(self) -> dict[SceneInput, SourceFile]:
        """The inputs and their content hashes, without those that are copies of a previous one."""
        sources: dict[SceneInput, SourceFile] = {}
        paths_by_digest: dict[str, Path] = {}
        for scene_input in self._inputs:
            source = scene_input.hash_content()
            if original_path := paths_by_digest.get(source.digest):
                log.warning(f"skipped {scene_input.path}: it is a copy of {original_path}")
            else:
                paths_by_digest[source.digest] = scene_input.path
                sources[scene_input] = source
        return sources

    def describe_sources(self) -> tuple[SourceFile, ...]:
        return tuple(self._distinct_inputs.values())

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the joined scenes, in frames of `SCENE_SCHEMA`."""
        if self._cached_batches is not None:
            yield from self._cached_batches
            return
        with SpillStore() as store:
            groups = self._read_groups(store)
            if not groups:
                return
            if not self._has_reported:
                _report_matches(groups)
                self._has_reported = True
            batches: Iterable[pl.DataFrame] = _build_scenes(groups, store)
            if self._should_cache and not store.has_spilled:
                batches = self._cached_batches = list(batches)
            yield from batches

    def locate_scenes(self) -> dict[SceneInput, list[pl.DataFrame]]:
        """Return for each input, and each of its sections that has rows, every `id` and its `scene_index`."""
        with SpillStore() as store:
            groups = self._read_groups(store)
        located = [(section, group.ids) for group in groups for section in group.sections]
        section_ids: dict[SceneInput, list[pl.DataFrame]] = {}
        for section, ids in sorted(located, key=lambda item: item[0].position):
            section_ids.setdefault(section.source, []).append(ids["id", "scene_index"])
        return section_ids

    def _read_groups(self, store: SpillStore) -> list[_InputGroup]:
        inputs = list(self._distinct_inputs if len(self._inputs) > 1 else self._inputs)
        sections = _read_sections(inputs, store, check_grouping=not self._has_reported)
        should_join = sections and _should_join(inputs, sections)
        return _join_sections(sections) if should_join else _append_sections(sections)


def _read_sections(
    inputs: Iterable[SceneInput], store: SpillStore, *, check_grouping: bool
) -> list[_Section]:
    """Read every input into `store`, and return the sections that have rows."""
    sections: list[_Section] = []
    with track_progress("reading") as progress_bar:
        for source in inputs:
            own_sections: list[_Section] = []
            overlap_masks = []
            for _, items in groupby(source.read_sections(), itemgetter(0)):
                content_flags, row_count, frames, id_frames, hash_frames = 0, 0, [], [], []
                for batch in filter(len, map(itemgetter(1), items)):
                    rows = group_rows(batch, ["id"], _FIRST_FILE_NAME)
                    content_flags |= compute_content_flags(rows)
                    row_count += batch.height
                    id_frames.append(rows["id", "file"])
                    frames.append(store.add(rows.drop("file")))
                    if source.content_flags & HAS_TEXTS:  # repeated labels count once anyway
                        hash_frames.append(hash_rows(batch))
                    progress_bar.update(batch.height)
                if frames:
                    ids = _deduplicate_ids(pl.concat(id_frames))
                    position = len(sections) + len(own_sections)
                    own_sections.append(_Section(source, content_flags, row_count, frames, ids, position))
                    if hash_frames and row_count > ids.height:
                        overlap_masks.append(mask_overlapping_rows(pl.concat(hash_frames)))
                    else:
                        overlap_masks.append(np.zeros(row_count, bool))
            if overlap_count := sum(map(np.count_nonzero, overlap_masks)):
                _reread_without_overlaps(own_sections, overlap_masks, store)
                if check_grouping:
                    log.info(f"{source.path.name}: skipped {overlap_count:,} rows that repeat earlier rows")
            if not own_sections:
                log.warning(f"{source.path} has no rows")
            elif check_grouping:
                row_count = sum(section.row_count for section in own_sections)
                source.check_grouping(row_count, sum(section.ids.height for section in own_sections))
            sections += own_sections
    for previous, section in pairwise(sections):
        if previous.source.content_flags == section.source.content_flags:
            row_count = previous.row_count + section.row_count
            section.is_continued = not section.source.has_local_ids and is_continuation(
                previous.ids["id"], section.ids["id"], row_count
            )
    return sections


def _reread_without_overlaps(sections: list[_Section], masks: list[np.ndarray], store: SpillStore) -> None:
    """Replace the frames of one input's `sections`, leaving out the rows that each one's mask selects."""
    items = ((key, batch) for key, batch in sections[0].source.read_sections() if batch.height)
    for section, mask, (_, batches) in zip(sections, masks, groupby(items, itemgetter(0)), strict=False):
        section.frames, section.row_count, offset = [], int(np.sum(~mask)), 0
        for _, batch in batches:
            rows = batch[np.flatnonzero(~mask[offset : offset + batch.height])]
            section.frames.append(store.add(group_rows(rows, ["id"])))
            offset += batch.height


def _should_join(inputs: Sequence[SceneInput], sections: Sequence[_Section]) -> bool:
    """Return whether the inputs bring different things, or one has a section of labels and one of texts."""
    if len(inputs) > 1 and len({source.content_flags for source in inputs}) > 1:
        return True
    return {HAS_LABELS, HAS_TEXTS} <= {section.content_flags for section in sections}


def _append_sections(sections: list[_Section]) -> list[_InputGroup]:
    """Return a group for each section, with new scenes for its ids."""
    groups, scene_count = [], 0
    for section in sections:
        start = scene_count - section.is_continued
        scene_count = start + section.ids.height
        groups.append(
            _InputGroup([section], section.ids.with_columns(scene_index=pl.int_range(start, scene_count)))
        )
    return groups


def _join_sections(sections: list[_Section]) -> list[_InputGroup]:
    """Group the sections, and give each id the index of the scene that it matches, or the next free one."""
    groups: dict[tuple[str, int], _InputGroup] = {}
    for index, section in enumerate(sections):
        # Where there are file names, equal ids may be row numbers of different photos.
        has_own_ids = section.source.has_local_ids or section.ids["file"].count()
        key = ("section", index) if has_own_ids else ("content", section.content_flags)
        groups.setdefault(key, _InputGroup([])).sections.append(section)
    known_ids = SCENE_INDEX_SCHEMA.to_frame()
    scene_count = 0
    for group in groups.values():
        ids = group.collect_ids()
        if known_ids.is_empty():
            matches = pl.repeat(None, ids.height, dtype=pl.Int64, eager=True)
        elif group.sections[0].source.has_local_ids:
            matches = match_local_ids(ids, known_ids, group.content_flags)
        else:
            matches = match_global_ids(ids, known_ids)
        new_indices = matches.is_null().cum_sum().cast(pl.Int64) + (scene_count - 1)
        scene_count += matches.null_count()
        group.ids = ids.with_columns(
            content_flags=pl.lit(group.content_flags, pl.Int8), scene_index=matches.fill_null(new_indices)
        )
        known_ids = pl.concat([known_ids, group.ids])
    _resolve_shared_ids(list(groups.values()), scene_count)
    return list(groups.values())


def _resolve_shared_ids(groups: list[_InputGroup], scene_count: int) -> None:
    """Raise ComodalError if a scene has labels from several sections, and texts from several too.

    If only its texts come from several, add the column `section` to the rows, so that equal texts count once.
    """
    sections = [section for group in groups for section in group.sections]
    if sum(bool(section.content_flags & HAS_TEXTS) for section in sections) < 2:
        return
    label_counts, text_counts = np.zeros((2, scene_count), np.int32)
    indices_by_section = []
    for group in groups:
        for section in group.sections:
            indices = section.ids[int(section.is_continued) :].join(group.ids, "id")["scene_index"].to_numpy()
            label_counts[indices] += bool(section.content_flags & HAS_LABELS)
            text_counts[indices] += bool(section.content_flags & HAS_TEXTS)
            indices_by_section.append(indices)
    for scene_index in np.flatnonzero((label_counts > 1) & (text_counts > 1))[:1]:
        holders = [
            section
            for section, indices in zip(sections, indices_by_section, strict=True)
            if scene_index in indices
        ]
        paths = ", ".join(dict.fromkeys(str(section.source.path) for section in holders[:4]))
        shared_id = pl.concat(group.ids for group in groups).filter(scene_index=int(scene_index))["id"][0]
        raise ComodalError(
            f"{paths} share the id {shared_id!r}, so it is unclear which labels go with which text; put each "
            "job's files in a directory of its own, or learn one job at a time with --update"
        )
    if text_counts.max() > 1:
        for index, section in enumerate(sections):
            section.frames = [frame.with_columns(section=pl.lit(index, pl.Int32)) for frame in section.frames]


def _deduplicate_ids(ids: pl.DataFrame) -> pl.DataFrame:
    """Return one row (id, file) an id, with its first file name that is not null."""
    if not ids["file"].count():
        return ids.unique("id", keep="first", maintain_order=True)
    return ids.group_by("id", maintain_order=True).agg(_FIRST_FILE_NAME)


def _report_matches(groups: list[_InputGroup]) -> None:
    """Log how inputs of only labels matched inputs of only texts. Raise ComodalError if no id matched."""
    label_groups = [group for group in groups if group.content_flags == HAS_LABELS]
    text_groups = [group for group in groups if group.content_flags == HAS_TEXTS]
    if not (label_groups and text_groups):
        _report_additions(groups)
        return
    scene_count = pl.concat(group.ids["scene_index"] for group in groups).n_unique()
    scene_flags = np.zeros(scene_count, np.int8)
    for group in groups:
        scene_flags[group.ids["scene_index"].to_numpy()] |= group.content_flags
    _, labels_only_count, texts_only_count, matched_count = np.bincount(scene_flags, minlength=4)
    if not matched_count:
        examples = [
            f"{group.path} has ids like {group.ids['id'][0]!r}" for group in (label_groups[0], text_groups[0])
        ]
        raise ComodalError(
            f"no id has both labels and text: {', and '.join(examples)}; "
            "make the ids agree, or pass --id-column"
        )
    log.info(
        f"joined by id: {matched_count:,} matched, {labels_only_count:,} only in the labels, "
        f"{texts_only_count:,} only in the text"
    )


def _report_additions(groups: list[_InputGroup]) -> None:
    """Log how many ids of each input of only labels or only texts matched a scene that has both."""
    complete_groups = [group for group in groups if group.content_flags == HAS_LABELS | HAS_TEXTS]
    for group in groups if complete_groups else ():
        if group.content_flags in (HAS_LABELS, HAS_TEXTS):
            complete_indices = pl.concat(other.ids["scene_index"] for other in complete_groups)
            if matched_count := group.ids["scene_index"].is_in(complete_indices.implode()).sum():
                log.info(
                    f"joined by id: {matched_count:,} of the {group.ids.height:,} ids in {group.path.name} "
                    f"add {'labels' if group.content_flags == HAS_LABELS else 'text'} to scenes of "
                    f"{complete_groups[0].path.name}; if they are other scenes, add them with --update"
                )


def _build_scenes(groups: list[_InputGroup], store: SpillStore) -> Iterator[pl.DataFrame]:
    """Yield the scenes in index order. Each has the id that its first group gave it."""
    all_ids = pl.concat(group.ids for group in groups)
    first_ids = all_ids.unique("scene_index", keep="first").sort("scene_index")
    scene_ids, image_names = first_ids["id"], first_ids["file"].alias(IMAGE_COLUMN)
    file_names = ", ".join(dict.fromkeys(group.path.name for group in groups))
    has_rejected_labels = any(
        section.source.marks_rejected_labels for group in groups for section in group.sections
    )
    for rows in _partition_rows(groups, len(scene_ids), store):
        distinct_rows = remove_repeated_sections(rows) if "section" in rows else rows
        scenes = remove_repeats(group_rows(distinct_rows, ["scene_index"])).sort("scene_index")
        if has_rejected_labels:
            scenes = scenes.with_columns(
                pl.col("labels").list.filter(~pl.element().str.starts_with(REJECTED_PREFIX))
            )
        scene_indices = scenes["scene_index"]
        scenes = scenes.select(scene_ids.gather(scene_indices), "labels", "texts")
        if image_names.count():
            scenes = scenes.with_columns(image_names.gather(scene_indices))
        check_scene_limits(scenes, partial(_describe_scene, file_names, scenes["id"]))
        yield from scenes.iter_slices(_SCENES_PER_BATCH)


def _describe_scene(file_names: str, ids: pl.Series, row_index: int) -> str:
    return f"{file_names}, id {ids[row_index]!r}"


def _partition_rows(groups: list[_InputGroup], scene_count: int, store: SpillStore) -> Iterator[pl.DataFrame]:
    """Yield all rows with `scene_index` instead of `id`, in ranges of scenes that each fit in memory."""
    partition_bytes = store.budget_bytes // _PARTITIONS_PER_BUDGET
    scenes_per_partition = math.ceil(scene_count / (1 + store.total_bytes // partition_bytes))
    partitions: list[list[pl.LazyFrame]] = [[] for _ in range(0, scene_count, scenes_per_partition)]
    for group in groups:
        frames = [frame for section in group.sections for frame in section.frames]
        for section in group.sections:
            section.frames.clear()
        for rows in _consume_frames(frames, partition_bytes):
            rows = rows.join(group.ids["id", "scene_index"], "id", maintain_order="left").drop("id")
            rows = rows.with_columns(partition=pl.col("scene_index") // scenes_per_partition)
            for (index,), frame in rows.partition_by("partition", as_dict=True, include_key=False).items():
                partitions[index].append(store.add(frame) if store.has_spilled else frame.lazy())
    while partitions:
        yield pl.concat(partitions.pop(0)).collect()


def _consume_frames(frames: list[pl.LazyFrame], min_bytes: int) -> Iterator[pl.DataFrame]:
    """Empty `frames`, yielding concatenations of `min_bytes` or more: each costs a pass over all ids."""
    pending, pending_bytes = [], 0
    while frames:
        pending.append(frames.pop(0).collect())
        pending_bytes += estimate_bytes(pending[-1])
        if pending_bytes >= min_bytes or not frames:
            yield pl.concat(pending)
            pending, pending_bytes = [], 0
