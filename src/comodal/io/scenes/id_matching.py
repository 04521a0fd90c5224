"""Matching the ids of one group of inputs to the scenes of the groups before it.

Equal ids match, and so do names of the same file: see `data.ids.match_file_names`.
"""

import polars as pl

from comodal.data.ids import EXTENSION_PATTERN, match_file_names, normalize_path
from comodal.errors import ComodalError

# `file` is null if the input has no file names. `content_flags` has a bit for labels and a bit for texts.
SCENE_INDEX_SCHEMA = pl.Schema(
    {"id": pl.String, "file": pl.String, "content_flags": pl.Int8, "scene_index": pl.Int64}
)


def match_global_ids(new_ids: pl.DataFrame, known_ids: pl.DataFrame) -> pl.Series:
    """Match by id, and then the remaining rows by file name.

    Args:
        new_ids: one row (id, file) for each distinct id.
        known_ids: a frame of `SCENE_INDEX_SCHEMA`.

    Returns:
        The scene index of each row of `new_ids`, or null if it matches no scene or several.
    """
    scene_indices = _match_by_id(new_ids, known_ids)
    if not scene_indices.has_nulls():
        return scene_indices
    unmatched_rows = scene_indices.is_null().arg_true()
    # An id that has matched its equal takes no other: "7.jpg" must not also match "other/7.jpg".
    is_matched = pl.col("scene_index").is_in(scene_indices.implode())
    candidates = known_ids.filter(pl.col("file").is_not_null() | ~is_matched)
    return scene_indices.scatter(unmatched_rows, _match_by_file(new_ids[unmatched_rows], candidates))


def match_local_ids(new_ids: pl.DataFrame, known_ids: pl.DataFrame, content_flags: int) -> pl.Series:
    """Like `match_global_ids`, but by file name first, for an input that numbers its images itself."""
    by_file = _match_by_file(new_ids, known_ids)
    # Two COCO files can each number their images from 0, so different file names override equal ids. The
    # exception is a file of captions that has no file name in common with the labels, or the reverse.
    has_same_content = (pl.col("content_flags") & content_flags) > 0
    is_decided_by_file = by_file.is_not_null().any() | has_same_content
    undecided_ids = known_ids.filter(pl.col("file").is_null() | ~is_decided_by_file)
    by_any_id = _match_by_id(new_ids, known_ids)
    by_undecided_id = _match_by_id(new_ids, undecided_ids)
    return by_file.fill_null(by_any_id.zip_with(new_ids["file"].is_null(), by_undecided_id))


def _match_by_id(new_ids: pl.DataFrame, known_ids: pl.DataFrame) -> pl.Series:
    """Match equal ids, unless they name different files: such ids are only row numbers.

    Directories are compared only for a stem that one side has in several, because two inputs may keep the
    same photo under different roots.
    """
    matches = new_ids.with_row_index("row_index").join(known_ids, "id")
    if matches["file"].count() and matches["file_right"].count():
        has_same_stem = _extract_stem("file") == _extract_stem("file_right")
        repeated_stems = pl.concat([_find_repeated_stems(new_ids), _find_repeated_stems(known_ids)])
        path, other_path = "/" + normalize_path(pl.col("file")), "/" + normalize_path(pl.col("file_right"))
        is_same_path = path.str.ends_with(other_path) | other_path.str.ends_with(path)
        is_same_file = has_same_stem & (is_same_path | ~_extract_stem("file").is_in(repeated_stems.implode()))
        matches = matches.filter(is_same_file.fill_null(True))
    return _select_unambiguous_matches(matches, new_ids.height)


def _find_repeated_stems(ids: pl.DataFrame) -> pl.Series:
    """Return the file stems that occur in several directories."""
    nested_files = ids.select("file").filter(pl.col("file").str.contains(r"[/\\]")).unique()
    stems = nested_files.select(_extract_stem("file")).to_series()
    return stems.filter(stems.is_duplicated())


def _extract_stem(column: str) -> pl.Expr:
    return normalize_path(pl.col(column)).str.extract(f"([^/]*){EXTENSION_PATTERN}")


def _match_by_file(new_ids: pl.DataFrame, known_ids: pl.DataFrame) -> pl.Series:
    file_name = pl.coalesce("file", "id")
    new_names = new_ids.with_row_index("key").select("key", name=file_name)
    known_names = known_ids.select(key="scene_index", name=file_name)
    known_names, shorter_names = _split_by_path_depth(known_names)
    matches = match_file_names(new_names, known_names)
    if shorter_names.height:
        unmatched_names = new_names.join(matches, "key", "anti")
        for row_index in match_file_names(unmatched_names, shorter_names)["key"].sort():
            raise ComodalError(
                f"{new_names['name'][row_index]!r} and a file in another directory have the same name, which "
                "a third input uses without a directory; add the directory to that input's ids"
            )
    matches = matches.select(row_index="key", scene_index="key_right")
    return _select_unambiguous_matches(matches, new_ids.height)


def _split_by_path_depth(names: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each scene's longest paths, such as "cats/1.jpg", and their shorter forms, such as "1.jpg"."""
    if names["key"].is_unique().all():
        return names, names.clear()
    stem = pl.col("name").str.replace(r".*[/\\]", "").str.replace(EXTENSION_PATTERN, "")
    depth = pl.col("name").str.count_matches(r"[/\\]")
    is_longest = depth == depth.max().over("key", stem)
    return names.filter(is_longest), names.filter(~is_longest)


def _select_unambiguous_matches(matches: pl.DataFrame, row_count: int) -> pl.Series:
    """From pairs (row_index, scene_index), return each row's scene index, or null unless it has only one."""
    ranges = matches.group_by("row_index").agg(first=pl.min("scene_index"), last=pl.max("scene_index"))
    unambiguous = ranges.filter(pl.col("first") == pl.col("last"))
    scene_indices = pl.repeat(None, row_count, dtype=pl.Int64, eager=True)
    return scene_indices.scatter(unambiguous["row_index"], unambiguous["first"])
