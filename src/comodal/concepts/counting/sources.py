"""Select the input files and scenes that a graph has not counted yet.

A file is known by its hash, and a scene with an id by its id and content. Scenes without ids are known only
as the beginning of a file that has since been appended to, or as a long run that two files share.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.concepts.counting.history import (
    EDIT_HINT,
    FileVersion,
    SceneHashes,
    SceneHistory,
    concatenate_hashes,
    has_known_run,
    hash_scenes,
    normalize_file_name,
)
from comodal.concepts.counting.legacy_sources import count_legacy_scenes, has_most_marks
from comodal.data.content_hashes import HashSet
from comodal.data.scenes import Scenes, SceneShard
from comodal.errors import ComodalError
from comodal.progress import log
from comodal.storage import SourceFile


class IdentifiedShard(NamedTuple):
    """A shard, its files, and the number of its first scenes that were counted in format 1."""

    shard: SceneShard
    sources: tuple[SourceFile, ...]
    legacy_row_count: int = 0

    @property
    def file_name(self) -> str:
        return normalize_file_name(self.sources[0].name) if self.sources else ""


def identify_shard(shard: SceneShard, legacy_sources: Sequence[SourceFile]) -> IdentifiedShard:
    """Hash the files of `shard`, and compare them with `legacy_sources`. Call it where the files are."""
    sources = shard.sources()
    return IdentifiedShard(shard, sources, count_legacy_scenes(shard, sources, legacy_sources))


def select_new_shards(
    known_sources: Sequence[SourceFile], shards: Sequence[IdentifiedShard]
) -> tuple[list[IdentifiedShard], tuple[SourceFile, ...]]:
    """Return the shards whose files are neither known nor copies of a previous shard's, and those files."""
    names_by_digest = {source.digest: source.name for source in known_sources}
    new_shards: list[IdentifiedShard] = []
    new_sources: list[SourceFile] = []
    for shard in shards:
        _check_read_options(shard.sources, known_sources)
        counted = [source for source in shard.sources if source.digest in names_by_digest]
        uncounted = {
            source.digest: source for source in shard.sources if source.digest not in names_by_digest
        }
        if counted and uncounted:
            raise ComodalError(
                f"{counted[0].name} is counted already, but joins by id with "
                f"{next(iter(uncounted.values())).name}, which is not; "
                "learn a new graph from all the files together"
            )
        for source in counted:
            known_name = names_by_digest[source.digest]
            alias = "" if known_name == source.name else f", as {known_name}"
            log.warning(f"skipped {source.name}: it is counted already{alias}")
        if not counted:
            new_shards.append(shard)
            new_sources += uncounted.values()
            names_by_digest |= {digest: source.name for digest, source in uncounted.items()}
    return new_shards, tuple(new_sources)


def _check_read_options(sources: Sequence[SourceFile], known_sources: Sequence[SourceFile]) -> None:
    """Raise ComodalError if a table has the header of a counted table, but is read with other options."""
    for source in sources:
        matches = [known for known in known_sources if source.layout and known.layout == source.layout]
        if matches and all(match.reading != source.reading for match in matches):
            raise ComodalError(
                f"{source.name} gives {source.reading}, but {matches[0].name}, with the same columns, was "
                f"counted with {matches[0].reading}; give the same options, or learn the graph again "
                "(--force)"
            )


def check_disjoint_sources(
    left: Sequence[SourceFile], right: Sequence[SourceFile], legacy_sources: Sequence[SourceFile]
) -> None:
    """Raise ComodalError if two graphs counted one file, or possibly two versions of a format-1 source."""
    left_digests = {source.digest for source in left}
    for source in right:
        if source.digest in left_digests:
            raise ComodalError(
                f"both graphs were learned from {source.name}, which would count twice; "
                "merge only graphs of different files"
            )
    legacy_by_digest = {source.digest: source for source in legacy_sources}
    for source in right if legacy_sources else ():
        for other in left:
            pair = [
                legacy_by_digest[file.digest] for file in (source, other) if file.digest in legacy_by_digest
            ]
            if len(pair) == 2:
                may_overlap = has_most_marks(pair[0], pair[1].marks.split())
            else:
                may_overlap = pair != [] and normalize_file_name(source.name) == normalize_file_name(
                    other.name
                )
            if may_overlap:
                raise ComodalError(
                    f"a format-1 graph counted {pair[0].name}, and scenes that it shares with the other "
                    "graph would count twice; learn one graph from all the files"
                )


def hash_shard(shard: SceneShard) -> SceneHashes:
    return concatenate_hashes(map(hash_scenes, shard.batches()))


class RepeatFilter:
    """Removes the repeated scenes from the shards of one command.

    Attributes:
        history: the graph's history, plus the scenes that have passed the filter.
        repeat_count: the number of scenes that have not.
    """

    def __init__(self, history: SceneHistory) -> None:
        self._initial_history = self.history = history
        self.repeat_count = 0
        self._known_contents: HashSet | None = None

    def filter_batches(self, shard: IdentifiedShard) -> Iterator[pl.DataFrame]:
        """Yield the new scenes of `shard`. Raise ComodalError after them if it is an edited input."""
        # The mask of the scenes without ids that are counted already. It costs one more pass.
        is_counted = np.zeros(0, bool)
        is_compared = bool(self._initial_history.find_versions(shard.file_name))
        if is_compared:
            is_counted = self._mask_counted_scenes(shard, hash_shard(shard.shard))
        offset = 0
        legacy_row_count, parts = shard.legacy_row_count, []
        for batch in shard.shard.batches():
            if not shard.sources and batch["id"].null_count() == batch.height:
                yield self._sample_batch(batch)
                continue
            hashes = hash_scenes(batch)
            contents = hashes.contents[~hashes.has_id]
            if not is_compared and shard.sources and self._may_start_run(contents):
                is_counted, is_compared = self._mask_counted_scenes(shard, hash_shard(shard.shard)), True
            is_new = self._select_rows(hashes, is_counted[offset : offset + len(contents)], legacy_row_count)
            offset += len(contents)
            legacy_row_count = max(legacy_row_count - batch.height, 0)
            parts.append(hashes)
            yield self._sample_batch(batch if is_new.all() else batch.filter(is_new))
        self._finish_shard(shard, concatenate_hashes(parts))

    def mask_new_scenes(self, shard: IdentifiedShard, hashes: SceneHashes) -> np.ndarray:
        """Return the mask of the scenes that `filter_batches` would yield, given the shard's `hashes`."""
        is_new = self._select_rows(hashes, self._mask_counted_scenes(shard, hashes), shard.legacy_row_count)
        self._finish_shard(shard, hashes)
        return is_new

    def log_repeats(self) -> None:
        if self.repeat_count:
            log.info(f"skipped {self.repeat_count:,} repeated scenes: they are counted already")

    def _sample_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        if sample := self.history.sample:
            self.history = replace(self.history, sample=sample.add_batch(batch))
        return batch

    def _select_rows(self, hashes: SceneHashes, is_counted: np.ndarray, legacy_row_count: int) -> np.ndarray:
        """Record the keys, and return the mask of new scenes. `is_counted` masks scenes without ids."""
        keys = hashes.keys[hashes.has_id]
        is_new_key = self.history.keys.mask_new(keys)
        self.history = replace(self.history, keys=self.history.keys.insert(keys[is_new_key]))
        is_new = np.ones(len(hashes.keys), bool)
        is_new[hashes.has_id] = is_new_key
        is_new[np.flatnonzero(~hashes.has_id)[np.flatnonzero(is_counted)]] = False
        is_new[:legacy_row_count] = False
        self.repeat_count += int(np.sum(~is_new))
        return is_new

    def _mask_known(self, contents: np.ndarray) -> np.ndarray:
        """Return a mask that includes every one of `contents` that a previous file has."""
        if not (self.history.versions and len(contents)):
            return np.zeros(len(contents), bool)
        if self._known_contents is None:
            self._known_contents = self.history.index_contents()
        return ~self._known_contents.mask_new(contents)

    def _may_start_run(self, contents: np.ndarray) -> bool:
        """Return whether a shared run may start in a batch's `contents`, and end there or in a later one."""
        is_known = self._mask_known(contents)
        return bool(is_known[-1:].any()) or has_known_run(is_known)

    def _mask_counted_scenes(self, shard: IdentifiedShard, hashes: SceneHashes) -> np.ndarray:
        """Return the mask of the shard's scenes without ids that a previous file has counted.

        Raises:
            ComodalError: the shard is an edited version of a counted file.
        """
        contents = hashes.contents[~hashes.has_id]
        is_counted = np.zeros(len(contents), bool)
        if not shard.sources:
            return is_counted
        same_name_versions = self._initial_history.find_versions(shard.file_name)
        prefix_lengths = [len(old.contents) for old in same_name_versions if old.is_prefix_of(contents)]
        is_counted[: max(prefix_lengths, default=0)] = True
        related_versions = [old for old in same_name_versions if not old.is_prefix_of(contents)]
        for version in self.history.versions if has_known_run(self._mask_known(contents)) else ():
            runs = version.find_shared_runs(contents)
            for run in runs:
                if run.is_whole_overlap:
                    is_counted[run.start : run.stop] = True
            if not all(run.is_whole_overlap for run in runs):
                related_versions.append(version)
        for version in related_versions:
            if version.count_shared_scenes(contents[~is_counted]):
                alias = "" if version.name == shard.file_name else f" as {version.name}"
                raise ComodalError(
                    f"{shard.sources[0].name} has changed since it was counted{alias}, and its old scenes "
                    f"would count twice; {EDIT_HINT}"
                )
        return is_counted | SceneHistory(versions=tuple(related_versions)).mask_shared_runs(contents)

    def _finish_shard(self, shard: IdentifiedShard, hashes: SceneHashes) -> None:
        if edited_count := self._initial_history.count_edited_scenes(hashes):
            raise ComodalError(
                f"{shard.file_name or 'the input'} has changed since it was counted: {edited_count:,} ids "
                f"have other labels or texts, and would count twice; {EDIT_HINT}"
            )
        if shard.sources and not hashes.has_id.all():
            version = FileVersion(shard.file_name, hashes.contents[~hashes.has_id])
            self.history = self.history.add_version(version)
            if self._known_contents is not None:
                is_new = self._known_contents.mask_new(version.contents)
                self._known_contents = self._known_contents.insert(version.contents[is_new])


def read_distinct_scenes(scenes: Scenes, *, log_repeats: bool = True) -> Iterator[pl.DataFrame]:
    """Yield the batches of `scenes` with only the scenes that a new graph would count."""
    repeat_filter, shards = RepeatFilter(SceneHistory()), []
    digests: set[str] = set()
    for shard in scenes.shards:
        sources = shard.sources() if len(scenes.shards) > 1 else ()
        shard_digests = {source.digest for source in sources}
        if shard_digests and shard_digests <= digests:
            continue
        digests |= shard_digests
        shards.append(
            replace(shard, batches=partial(repeat_filter.filter_batches, IdentifiedShard(shard, sources)))
        )
    yield from replace(scenes, shards=tuple(shards))
    if log_repeats:
        repeat_filter.log_repeats()
