"""Recognise a space's training items among test data, by the hashes and sketches in its profiles.

A pair is a training item only if both its rows were fitted on. So a class prompt or a document that was
fitted on may still be tested against new rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from comodal.compute.threads import map_in_threads
from comodal.data.near_copies import find_near_copies
from comodal.errors import ComodalError
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.training_profile import MAX_HASHES, ViewProfile, hash_rows, sketch_rows

# A row's status. It is unknown if its hash lies beyond the profile's sample.
NEW, UNKNOWN, TRAINED = range(3)
# Below this fraction, the training items that cannot be identified move a score by less than one point.
_MAX_UNIDENTIFIED_FRACTION = 0.01
# The distance between the sketches of two rows that differ by about 1% of their norm.
_MAX_SKETCH_DISTANCE = 0.03


class Memberships(NamedTuple):
    """Parallel arrays: the row `rows[i]` of a view belongs to the item `items[i]`, and has `statuses[i]`."""

    items: np.ndarray
    rows: np.ndarray
    statuses: np.ndarray

    def filter(self, mask: np.ndarray) -> Memberships:
        return Memberships(*(column[mask] for column in self))

    def has_status(self, status: int, items: np.ndarray) -> np.ndarray:
        """Return whether each of `items` has a row with `status`."""
        return np.isin(items, self.items[self.statuses == status])


def find_row_statuses(view: ProjectedView) -> np.ndarray:
    """Return each row's status. A rounded or transformed training row is TRAINED. No profile gives NEW."""
    profile = view.space.profiles.get(view.name)
    if profile is None:
        return np.full(len(view), NEW, np.int8)
    if view.stored_format is not None:
        return _find_output_statuses(view, profile)
    # The first value of a sketch is the row's norm, which a view that normalises its rows ignores.
    first_column = int(view.space.projections[view.name].scaler.normalize)

    def scan_block(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        block, _ = view.data.read_rows(rows)
        return hash_rows(block), sketch_rows(block)[:, first_column:]

    scans = map_in_threads(scan_block, [*view.split_rows()])
    hashes, sketches = map(np.concatenate, zip(*scans, strict=True))
    is_trained = np.isin(hashes, profile.hashes)
    is_trained[~is_trained] = _mask_copies(sketches[~is_trained], profile.sketches[:, first_column:])
    is_covered = np.ones(len(view), bool)
    if len(profile.hashes) == MAX_HASHES:
        is_covered = hashes <= profile.hashes[-1]
    return _assign_statuses(is_trained, is_covered)


def _find_output_statuses(view: ProjectedView, profile: ViewProfile) -> np.ndarray:
    """Return the statuses of rows that are already transformed."""
    references = profile.output_sketches
    if not references.size:
        return np.full(len(view), NEW, np.int8)
    blocks = (view.data.read_rows(rows)[0][:, : view.space.dim] for rows in view.split_rows())
    sketches = np.concatenate([sketch_rows(block, include_norm=False) for block in blocks])
    is_covered = np.arange(len(view)) < len(view) * len(references) / profile.row_count
    return _assign_statuses(_mask_copies(sketches, references), is_covered)


def _mask_copies(sketches: np.ndarray, references: np.ndarray) -> np.ndarray:
    return find_near_copies(sketches, references, _MAX_SKETCH_DISTANCE, period=1) >= 0


def _assign_statuses(is_trained: np.ndarray, is_covered: np.ndarray) -> np.ndarray:
    """Return statuses with as many known rows as `is_covered`, the profile's sampled fraction of the rows.

    TRAINED rows over known rows then estimates the fraction of training rows.
    """
    statuses = np.where(is_trained, TRAINED, np.where(is_covered, NEW, UNKNOWN)).astype(np.int8)
    surplus_count = np.count_nonzero(is_trained & ~is_covered)
    statuses[np.flatnonzero(statuses == NEW)[:surplus_count]] = UNKNOWN
    return statuses


def mask_suspects(left: Memberships, right: Memberships) -> list[np.ndarray]:
    """Return a mask for each side, of the training rows with a partner that is or may be one too."""
    return [
        (side.statuses == TRAINED) & np.isin(side.items, other.items[other.statuses != NEW])
        for side, other in ((left, right), (right, left))
    ]


def mask_training_memberships(
    left: Memberships, right: Memberships, views: tuple[ProjectedView, ProjectedView]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask for each side, of the memberships to leave out so that no training pair remains.

    Raise ComodalError if there are training pairs, and the profiles cannot identify them all.
    """
    sides = ((left, right), (right, left))
    suspects = mask_suspects(left, right)
    if not (suspects[0].any() and suspects[1].any()):
        return np.zeros(len(left.rows), bool), np.zeros(len(right.rows), bool)
    fraction = min(
        suspect.sum() / np.count_nonzero(side.statuses != UNKNOWN)
        for suspect, side in zip(suspects, (left, right), strict=True)
    )
    has_unidentified = any(
        np.isin(side.items[side.statuses == UNKNOWN], other.items[other.statuses != NEW]).any()
        for side, other in sides
    )
    if has_unidentified and fraction >= _MAX_UNIDENTIFIED_FRACTION:
        raise build_training_items_error(views, f"about {fraction:.0%} of the items")
    # A side with no new row is shared with the other side's new rows, as a class prompt is.
    left_is_shared, right_is_shared = (
        ~side.has_status(NEW, side.items) & other.has_status(NEW, side.items) for side, other in sides
    )
    return suspects[0] & ~left_is_shared, suspects[1] & ~right_is_shared


def build_training_items_error(views: tuple[ProjectedView, ProjectedView], quantity: str) -> ComodalError:
    names = " and ".join(dict.fromkeys(view.data.name for view in views))
    return ComodalError(
        f"{quantity} in {names} are training items of this space, so their scores would be no test; "
        "give other items, give none for the held-out scores of the fit, or pass --allow-training-items"
    )


def skip_rows(view: ProjectedView, rows: np.ndarray) -> ProjectedView:
    """Return `view` with `rows` treated as missing."""
    if not len(rows):
        return view
    skip_mask = np.zeros(len(view), bool) if view.data.skip_mask is None else view.data.skip_mask.copy()
    skip_mask[rows] = True
    return replace(view, data=replace(view.data, skip_mask=skip_mask))
