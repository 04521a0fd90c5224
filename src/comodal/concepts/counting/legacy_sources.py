"""Compare inputs with the files that a graph counted in format 1, which stored no content hashes.

It stored each file's size and hash, which prove that the file was only appended to, and the hashes of up to
16 of its first rows (`marks`), which identify an edited copy.
"""

from collections.abc import Container, Sequence
from pathlib import Path

import polars as pl
import xxhash

from comodal.concepts.counting.history import EDIT_HINT, normalize_file_name
from comodal.data.content_hashes import hash_strings
from comodal.data.scenes import SceneShard, skip_rows
from comodal.errors import ComodalError
from comodal.io.files import open_decompressed, read_head
from comodal.storage import SourceFile


def count_legacy_scenes(
    shard: SceneShard, sources: Sequence[SourceFile], legacy_sources: Sequence[SourceFile]
) -> int:
    """Return how many of the first scenes of `shard`, whose files are `sources`, are in `legacy_sources`.

    Raises:
        ComodalError: the shard may hold other scenes of `legacy_sources`.
    """
    legacy_digests = {source.digest for source in legacy_sources}
    if not (sources and legacy_sources) or any(source.digest in legacy_digests for source in sources):
        return 0
    is_native = len(shard.paths) == 1 and not sources[0].layout and _has_native_keys(shard.paths[0])
    prefix_sizes = {source.size for source in legacy_sources}
    line_counts = _count_prefix_lines(shard.paths[0], prefix_sizes) if is_native else {}
    known_count = max(line_counts.get(digest, 0) for digest in legacy_digests)
    other_sources = [source for source in legacy_sources if source.digest not in line_counts]
    matches, id_matches = _find_marks(shard, known_count, other_sources)
    names = {normalize_file_name(source.name) for source in sources}
    for source in other_sources:
        is_same_name = normalize_file_name(source.name) in names
        # Only a native file's marks are certain to be the hashes of whole scenes.
        if (is_same_name and not is_native) or has_most_marks(
            source, matches if is_same_name else id_matches
        ):
            raise ComodalError(
                f"{source.name} has changed since it was counted in format 1, which cannot tell its old "
                f"scenes from those of {sources[0].name}; {EDIT_HINT}"
            )
    return known_count


def has_most_marks(source: SourceFile, scene_hashes: Container[str]) -> bool:
    marks = source.marks.split()
    return 2 * sum(mark in scene_hashes for mark in marks) > len(marks)


def _has_native_keys(path: Path) -> bool:
    head = read_head(path) if path.is_file() else b""
    return head.startswith(b"{") and (b'"labels"' in head or b'"texts"' in head)


def _find_marks(
    shard: SceneShard, start_row: int, sources: Sequence[SourceFile]
) -> tuple[set[str], set[str]]:
    """Return the marks of `sources` among the scenes from `start_row`, and among those with ids."""
    marks = pl.Series([int(mark, 16) for source in sources for mark in source.marks.split()], dtype=pl.UInt64)
    matches: set[str] = set()
    id_matches: set[str] = set()
    for batch in skip_rows(shard.batches, start_row) if len(marks) else ():
        rows = pl.concat_str("id", pl.col("labels", "texts").list.join("\0"), ignore_nulls=True)
        hashed = batch.select("id", hash=pl.Series(hash_strings(batch.select(rows).to_series())))
        for scene_id, mark in hashed.filter(pl.col("hash").is_in(marks.implode())).unique().rows():
            matches.add(f"{mark:016x}")
            if scene_id is not None:
                id_matches.add(f"{mark:016x}")
    return matches, id_matches


def _count_prefix_lines(path: Path, prefix_sizes: set[int]) -> dict[str, int]:
    """Return the number of non-blank lines in each prefix of the file, by the prefix's hash."""
    hasher, line_counts, line_count, position = xxhash.xxh3_128(), {}, 0, 0
    with open_decompressed(path) as file:
        for size in sorted(prefix_sizes):
            while line := file.readline(size - position):
                if b"\0" in line:  # UTF-16, whose bytes do not show where lines end
                    return {}
                hasher.update(line)
                position += len(line)
                line_count += sum(b"{" in part for part in line.split(b"\r"))
            line_counts[hasher.hexdigest()] = line_count
    return line_counts
