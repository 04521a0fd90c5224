"""The content hashes of a graph's scenes, which ensure that none counts twice. They take 8 bytes a scene."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.concepts.counting.sample import SceneSample, hash_label_sets, hash_text_lists, merge_samples
from comodal.concepts.counting.tokenizers import normalize_label
from comodal.data.content_hashes import (
    NO_HASHES,
    HashSet,
    combine_hashes,
    hash_strings,
    sum_string_hashes,
)
from comodal.data.scenes import IMAGE_COLUMN, MAX_SMALL_BATCH_ROWS
from comodal.errors import ComodalError
from comodal.storage import JsonObject, SourceFile

EDIT_HINT = "learn the graph again (--force), or put only the new scenes in a file of another name"
# A key's high bits depend only on the id, so that an edited scene can be found. The others hash everything.
_CONTENT_BITS = 32
_MAX_FALSE_REFUSAL_RATE = 1e-5
# Unrelated files whose ids restart have about one equal scene with unique content, at most.
_MAX_COINCIDENT_SCENES = 5
# Two files overlap if they share a run of consecutive scenes, of which this many occur only once in each.
MIN_RUN_LENGTH = 10
_EMPTY_ID_HASH = np.uint64(sum_string_hashes([""]))
# Unicode's White_Space, which polars strips. Python's default also strips U+001C to U+001F.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class SceneHashes(NamedTuple):
    """For each scene, the hash of its id and content, that of its content, and whether it has an id."""

    keys: np.ndarray
    contents: np.ndarray
    has_id: np.ndarray


def hash_scenes(batch: pl.DataFrame) -> SceneHashes:
    """Hash a shard's batch. The order of labels and texts, and repeated labels, have no effect."""
    hash_fields = _hash_fields_by_row if batch.height <= MAX_SMALL_BATCH_ROWS else _hash_fields_by_column
    id_hashes, label_hashes, text_hashes = hash_fields(batch)
    if IMAGE_COLUMN in batch.columns:
        # Labels alone often coincide in two files that each number their images.
        text_hashes = np.where(text_hashes == 0, _hash_image_names(batch), text_hashes)
    contents = combine_hashes(label_hashes, text_hashes)
    id_bits = id_hashes >> _CONTENT_BITS << _CONTENT_BITS
    keys = id_bits | combine_hashes(id_hashes, contents) >> (64 - _CONTENT_BITS)
    return SceneHashes(keys, contents, id_hashes != _EMPTY_ID_HASH)


def _hash_image_names(batch: pl.DataFrame) -> np.ndarray:
    """Return the hash of each image's file name, or 0 if it is null or only repeats the id: 007.jpg for 7."""
    stems = pl.col("id", IMAGE_COLUMN).str.replace(r"\.[A-Za-z]\w{1,3}$", "").str.strip_chars_start("0")
    ids, names = batch.select(stems).fill_null("").get_columns()
    return hash_strings(names) * ((names != ids) & (names != "")).to_numpy()


def _hash_fields_by_column(batch: pl.DataFrame) -> np.ndarray:
    """Return the hashes of each scene's id, set of labels and non-blank texts, shape (3, scenes)."""
    label_hashes, _ = hash_label_sets(batch["labels"])
    text_hashes, _ = hash_text_lists(batch["texts"])
    return np.stack([hash_strings(batch["id"].fill_null("")), label_hashes, text_hashes])


def _hash_fields_by_row(batch: pl.DataFrame) -> np.ndarray:
    """Return the same as `_hash_fields_by_column`, without its fixed cost of about 2 ms."""
    hashes = []
    for scene in batch.to_dicts():
        labels = set(map(normalize_label, scene["labels"]))
        texts = filter(None, [text.strip(_WHITESPACE) for text in scene["texts"]])
        hashes.append([sum_string_hashes(strings) for strings in ([scene["id"] or ""], labels, texts)])
    return np.array(hashes, np.uint64).reshape(-1, 3).T


def concatenate_hashes(parts: Iterable[SceneHashes]) -> SceneHashes:
    empty = SceneHashes(NO_HASHES, NO_HASHES, np.zeros(0, bool))
    return SceneHashes(*map(np.concatenate, zip(empty, *parts, strict=True)))


def normalize_file_name(name: str) -> str:
    """Return the name that all versions of a file share, gzipped or not."""
    return name.removesuffix(".gz")


class SharedRun(NamedTuple):
    """The range of a file's scenes that another file also has, in the same order.

    Attributes:
        is_whole_overlap: each end of the run is an end of one file, as with an export that was not edited.
    """

    start: int
    stop: int
    is_whole_overlap: bool


def has_known_run(is_known: np.ndarray) -> bool:
    """Return whether the mask has MIN_RUN_LENGTH consecutive true values, which a shared run requires."""
    breaks = np.flatnonzero(~is_known)
    return bool(np.diff(breaks, prepend=-1, append=len(is_known)).max() > MIN_RUN_LENGTH)


class FileVersion(NamedTuple):
    """A counted file's normalized name, and the content hashes of its scenes without ids, in order."""

    name: str
    contents: np.ndarray

    def is_prefix_of(self, contents: np.ndarray) -> bool:
        has_equal_start = np.array_equal(self.contents[:1], contents[:1])  # skips most of the comparisons
        return has_equal_start and np.array_equal(self.contents, contents[: len(self.contents)])

    def is_superseded_by(self, other: FileVersion) -> bool:
        """Return whether `other` begins with these scenes, and recognizes them in a later file."""
        if not self.is_prefix_of(other.contents):
            return False
        return self.name == other.name or bool(self.find_shared_runs(other.contents))

    def find_shared_runs(self, contents: np.ndarray) -> list[SharedRun]:
        """Return the long runs of consecutive scenes that `contents` shares with this file.

        A scene that occurs once in each is an anchor. Adjacent anchors with equal offsets align the files.
        """
        own_indices, indices = (
            np.flatnonzero(_mask_unique(self.contents)),
            np.flatnonzero(_mask_unique(contents)),
        )
        _, own_matches, matches = np.intersect1d(
            self.contents[own_indices], contents[indices], assume_unique=True, return_indices=True
        )
        order = np.argsort(matches)
        anchors = indices[matches[order]]
        offsets = own_indices[own_matches[order]] - anchors
        group_bounds = np.concatenate([[0], np.flatnonzero(np.diff(offsets)) + 1, [len(anchors)]])
        limits = np.concatenate([[-1], anchors, [len(contents)]])
        runs = []
        for group in np.flatnonzero(np.diff(group_bounds) >= MIN_RUN_LENGTH):
            first, last = group_bounds[group : group + 2]
            offset = int(offsets[first])
            overlap = max(-offset, 0), min(len(contents), len(self.contents) - offset)
            # A run cannot include an anchor of another group.
            start, stop = max(limits[first] + 1, overlap[0]), min(limits[last + 1], overlap[1])
            is_different = contents[start:stop] != self.contents[start + offset : stop + offset]
            breaks = np.concatenate([[start - 1], start + np.flatnonzero(is_different), [stop]])
            for index in np.flatnonzero(np.diff(anchors.searchsorted(breaks, "right")) >= MIN_RUN_LENGTH):
                bounds = int(breaks[index]) + 1, int(breaks[index + 1])
                runs.append(SharedRun(*bounds, is_whole_overlap=bounds == overlap))
        return runs

    def count_shared_scenes(self, contents: np.ndarray) -> int:
        """Return how many scenes are in `contents`, or 0 unless that holds for most of the unique ones."""
        is_shared = np.isin(self.contents, contents)
        is_unique = _mask_unique(self.contents)  # a scene that repeats identifies nothing
        return int(is_shared.sum()) if 2 * is_shared[is_unique].sum() > is_unique.sum() else 0


@dataclass(frozen=True)
class SceneHistory:
    """What a graph has counted.

    Attributes:
        keys: the keys of the scenes with ids, in counting order.
        versions: the files that have scenes without ids.
        legacy_sources: the files that were counted in format 1, which stored no content hashes.
        merged_checksums: the checksums of the graph files that `merge` has added to this one.
        sample: the scenes that the tagger is trained on, or None if the graph has no tagger.
    """

    keys: HashSet = field(default_factory=HashSet)
    versions: tuple[FileVersion, ...] = ()
    legacy_sources: tuple[SourceFile, ...] = ()
    merged_checksums: tuple[str, ...] = ()
    sample: SceneSample | None = None

    @classmethod
    def unpack(cls, meta: JsonObject, arrays: Mapping[str, np.ndarray]) -> SceneHistory:
        contents = np.split(arrays["version_contents"], np.cumsum(arrays["version_lengths"]))
        versions = tuple(map(FileVersion, meta["versions"], contents[:-1], strict=True))
        legacy_sources = tuple(SourceFile(**source) for source in meta["legacy_sources"])
        keys = HashSet().insert(arrays["scene_keys"])
        merged_checksums = tuple(meta.get("merged_checksums", ()))
        return cls(keys, versions, legacy_sources, merged_checksums, SceneSample.unpack(arrays))

    def pack(self) -> tuple[JsonObject, dict[str, np.ndarray]]:
        """Return the metadata and arrays for a state file."""
        meta = {
            "versions": [version.name for version in self.versions],
            "legacy_sources": list(map(asdict, self.legacy_sources)),
            "merged_checksums": list(self.merged_checksums),
        }
        contents = [version.contents for version in self.versions]
        return meta, {
            "scene_keys": self.keys.to_array(),
            "version_contents": np.concatenate([NO_HASHES, *contents]),
            "version_lengths": np.array(list(map(len, contents)), np.int64),
            **(self.sample.pack() if self.sample else {}),
        }

    def find_versions(self, name: str) -> list[FileVersion]:
        return [version for version in self.versions if version.name == name]

    def index_contents(self) -> HashSet:
        """Return the set of the content hashes of all versions."""
        contents = np.concatenate([NO_HASHES, *(version.contents for version in self.versions)])
        return HashSet().insert(pl.Series(contents).unique().to_numpy())

    def mask_shared_runs(self, contents: np.ndarray) -> np.ndarray:
        """Return the mask of the `contents` that are in a run shared with any version."""
        is_shared = np.zeros(len(contents), bool)
        for version in self.versions:
            for run in version.find_shared_runs(contents):
                is_shared[run.start : run.stop] = True
        return is_shared

    def add_version(self, new: FileVersion) -> SceneHistory:
        """Return this history with `new` replacing the versions that it extends."""
        others = [old for old in self.versions if not old.is_superseded_by(new)]
        return replace(self, versions=(*others, new))

    def merge(self, other: SceneHistory) -> SceneHistory:
        """Return the union, or raise ComodalError if the histories overlap."""
        other_keys = other.keys.to_array()
        shared_count = int(np.sum(~self.keys.mask_new(other_keys)))
        known_contents = self.index_contents()
        for right in other.versions:
            may_share_run = has_known_run(~known_contents.mask_new(right.contents))
            if may_share_run and (run_length := int(self.mask_shared_runs(right.contents).sum())):
                shared_count += run_length
                continue
            for left in self.find_versions(right.name):
                shorter, longer = sorted([left, right], key=lambda version: len(version.contents))
                is_prefix = shorter.is_prefix_of(longer.contents)
                shared_count += (
                    len(shorter.contents) if is_prefix else shorter.count_shared_scenes(longer.contents)
                )
        if shared_count:
            raise ComodalError(
                f"these graphs share {shared_count:,} scenes, which would count twice; "
                "add one graph's files to the other with learn --update, which skips repeats"
            )
        return SceneHistory(
            self.keys.insert(other_keys),
            self.versions + other.versions,
            self.legacy_sources + other.legacy_sources,
            self.merged_checksums + other.merged_checksums,
            merge_samples(self.sample, other.sample),
        )

    def count_edited_scenes(self, hashes: SceneHashes) -> int:
        """Return how many of one input's scenes are new versions of counted scenes.

        An id that restarts also has other content. The input is an edit only if it repeats scenes too, and a
        scene that it replaces was counted next to one that it repeats.
        """
        keys, contents = hashes.keys[hashes.has_id], hashes.contents[hashes.has_id]
        if len(keys) < 2 or not len(self.keys):  # an edit needs a repeated scene and a new one
            return 0
        is_new = self.keys.mask_new(keys)
        if is_new.all() or not is_new.any():
            return 0
        known_keys = self.keys.to_array()
        is_repeated = ~HashSet().insert(keys).mask_new(known_keys)
        has_new_id = pl.Series(known_keys >> _CONTENT_BITS).is_in(
            pl.Series(keys[is_new] >> _CONTENT_BITS).implode()
        )
        is_replaced = ~is_repeated & has_new_id.to_numpy()
        is_adjacent = ~is_repeated & (np.append(is_repeated[1:], False) | np.append(False, is_repeated[:-1]))
        collision_rate = is_new.sum() * is_adjacent.sum() / 2 ** (64 - _CONTENT_BITS)
        if not _exceeds_chance(int(np.sum(is_replaced & is_adjacent)), collision_rate):
            return 0
        replaced_count = int(is_replaced.sum())
        is_mostly_repeated = is_repeated.sum() >= replaced_count
        is_related = is_mostly_repeated or _mask_unique(contents)[~is_new].sum() > _MAX_COINCIDENT_SCENES
        return replaced_count if is_related else 0


def _mask_unique(hashes: np.ndarray) -> np.ndarray:
    return pl.Series(hashes).is_unique().to_numpy()


def _exceeds_chance(count: int, expected_count: float) -> bool:
    """Return whether a Poisson variable with mean `expected_count` is unlikely to reach `count`."""
    if not count:
        return False
    from scipy.special import pdtrc

    return bool(pdtrc(count - 1, expected_count) < _MAX_FALSE_REFUSAL_RATE)
