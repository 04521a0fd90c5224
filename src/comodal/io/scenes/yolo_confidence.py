"""Finding the confidence among the numbers of a YOLO line.

After the class, Ultralytics' `Results.save_txt` writes a shape, an optional confidence and an optional track
id. The shape is a box (4 numbers), a polygon or an oriented box (2 a vertex), or a pose (a box, and 2 or 3 a
keypoint). One line can fit several of these layouts, so the lines of a directory are examined together.
"""

from pathlib import Path
from statistics import fmean

import polars as pl

from comodal.errors import ComodalError

_BOX_LENGTH = 4
_ORIENTED_BOX_LENGTH = 8
_COCO_KEYPOINT_COUNT = 17
# Fractions of keypoints within their box: above the first they are poses, and below the second they are not.
_MIN_POSE_FRACTION, _MAX_POLYGON_FRACTION = 0.9, 0.7


def extract_confidences(
    objects: pl.DataFrame, samples: list[list[float]], directory: Path, min_confidence: float
) -> pl.Series:
    """Return each object's confidence, or null if it has none.

    Args:
        objects: one row a line of `directory`, with the `length` of its numbers after the class, and the
            `last` and `penultimate` of them.
        samples: all the numbers of some lines that are longer than a box, a confidence and a track id.
        directory: the location, for error messages.
        min_confidence: an ambiguous layout is an error only if this threshold would remove an object.
    """
    length, last = pl.col("length"), pl.col("last")
    is_labelled_pose = all(len(numbers) % 3 == 1 for numbers in samples) and _has_visibility_flags(samples)
    may_have_suffix = length.is_in([5, 6]) if is_labelled_pose else length > _BOX_LENGTH
    if _has_track_ids(objects.filter(may_have_suffix)):
        has_track_id = may_have_suffix & (last % 1 == 0)
        objects = objects.with_columns(
            length=length - has_track_id.cast(pl.Int64),
            last=pl.when(has_track_id).then("penultimate").otherwise(last),
        )

    shape_lengths = objects.filter(length > 6)["length"].unique()
    is_pose: bool | None = is_labelled_pose
    if len(shape_lengths) == 1 and not is_labelled_pose:
        is_pose = _detect_poses(shape_lengths[0], samples)
    if is_pose is None and min_confidence and (objects["last"] < min_confidence).any():
        raise ComodalError(
            f"{directory}: lines of a class and {shape_lengths[0]} numbers fit several layouts, so the last "
            "number may not be a confidence; pass --min-confidence 0 to keep every object"
        )
    has_confidence = {True: length % 3 == 2, False: length % 2 == 1, None: length == 5}[is_pose]
    confidences = objects.select(pl.when(has_confidence).then(last)).to_series()
    for value in confidences.filter(~confidences.is_between(0, 1)):
        if not min_confidence:
            return confidences.clear(len(confidences))
        raise ComodalError(
            f"{directory}: a line ends in {value:g}, which is not a confidence from 0 to 1; "
            "pass --min-confidence 0 to keep every object"
        )
    return confidences


def _has_track_ids(objects: pl.DataFrame) -> bool:
    """Return whether the integers that end these lines are track ids, not confidences or coordinates."""
    last, penultimate = objects["last"], objects["penultimate"]
    has_pixel_polygons = ((objects["length"] > 5) & (penultimate > 2)).any()
    has_several_tracks = ((last % 1 == 0) & (last > 1)).any()
    has_one_track = objects.height > 1 and ((last == 1) & (penultimate % 1 > 0)).all()
    return not has_pixel_polygons and (has_several_tracks or has_one_track)


def _has_visibility_flags(samples: list[list[float]]) -> bool:
    """Return whether every keypoint's third number is 0, 1 or 2, as in a labelled pose."""
    return all(value in (0, 1, 2) for numbers in samples for value in numbers[6::3])


def _detect_poses(length: int, samples: list[list[float]]) -> bool | None:
    """Return whether shapes of one `length` have 3 numbers a keypoint, or None if that is ambiguous."""
    keypoint_count, remainder = divmod(length - _BOX_LENGTH, 3)
    # For the other lengths, poses and polygons agree on whether there is a confidence.
    if length % 6 not in (1, 2):
        return False
    if length == _ORIENTED_BOX_LENGTH:
        return any(numbers[6] == 2 for numbers in samples)
    shapes = [numbers[: length - remainder] for numbers in samples if len(numbers) >= length]
    if keypoint_count == _COCO_KEYPOINT_COUNT or _has_visibility_flags(shapes):
        return True
    inside_fraction = fmean(_compute_inside_fraction(shape, 3) for shape in shapes)
    if inside_fraction <= _MAX_POLYGON_FRACTION:
        return False
    fits_pairs = fmean(_compute_inside_fraction(shape, 2) for shape in shapes) >= _MIN_POSE_FRACTION
    return None if fits_pairs or inside_fraction < _MIN_POSE_FRACTION else True


def _compute_inside_fraction(pose: list[float], stride: int) -> float:
    """Return the fraction of keypoints, of `stride` numbers each, within the box enlarged by a fifth.

    A hidden keypoint is at (0, 0), and counts as inside.
    """
    center_x, center_y, width, height = pose[:_BOX_LENGTH]
    return fmean(
        x == y == 0 or (abs(x - center_x) <= 0.6 * width and abs(y - center_y) <= 0.6 * height)
        for x, y in zip(pose[4::stride], pose[5::stride], strict=False)
    )
