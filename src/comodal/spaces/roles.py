"""Vectors for an inner-product index, and the metadata that distinguishes transformed vectors from raw ones.

A query is its unit vector followed by 1, and a gallery item is its unit vector followed by minus its hub
penalty, so their inner product is the score of `search`. A space without hub correction adds no column.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.views.reader import read_view
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.serialization import compute_fingerprint
from comodal.storage import JsonObject

QUERY = "query"
GALLERY = "gallery"

_INSPECTED_ROW_COUNT = 64
_FLOAT16_TOLERANCE = 2e-3


class VectorFormat(NamedTuple):
    """The form of vectors in a space.

    Attributes:
        role: QUERY, GALLERY, or None for the projection's output as it is.
        query_view: for a gallery, the view whose hub penalties it holds, or None for no penalties.
    """

    role: str | None = None
    query_view: str | None = None


PROJECTED_FORMAT = VectorFormat()
QUERY_FORMAT = VectorFormat(QUERY)


def get_output_width(space: FittedSpace, role: str | None) -> int:
    return space.dim + 1 if role and space.reference_centroids else space.dim


def resolve_format(space: FittedSpace, view: str, role: str | None, for_view: str | None) -> VectorFormat:
    """Validate `role` and `for_view`. In a space of two views, a gallery is for the other view by default."""
    if role not in (None, QUERY, GALLERY):
        raise UnknownNameError("role", str(role), (QUERY, GALLERY))
    if for_view is not None and for_view not in space.views:
        raise UnknownNameError("view", for_view, space.views)
    if for_view is not None and role is None:
        raise ComodalError(f"--for {for_view} requires a role; add --role gallery")
    if role != GALLERY:
        return VectorFormat(role)
    other_views = [name for name in space.views if name != view]
    if for_view is None and len(other_views) > 1 and space.reference_centroids:
        raise ComodalError(
            f"name the view that will query this gallery: --for {' or --for '.join(other_views)}"
        )
    return VectorFormat(GALLERY, for_view or next(iter(other_views), view))


def build_transform_metadata(space: FittedSpace, view: str, vector_format: VectorFormat) -> JsonObject:
    """Return the `View.role` that is stored with transformed vectors."""
    role, query_view = vector_format
    return {"space": compute_fingerprint(space), "view": view, "role": role, "for": query_view}


def is_transformed_file(path: Path) -> bool:
    try:
        return read_view(path).role is not None
    except ComodalError:
        return False


def detect_format(space: FittedSpace, view: str, data: View, prepared: bool) -> VectorFormat | None:
    """Return the format of `data` if it is already transformed, or None if it is raw.

    `prepared` asserts that it is transformed. Vectors from another space or view raise ComodalError.
    """
    metadata = data.role
    if metadata is None:
        vector_format = _infer_format(space, view, data)
        if vector_format is not None or not prepared:
            return vector_format
        if data.width != space.dim:
            raise ComodalError(f"{data.name} was not prepared by this space as {view!r}; run transform again")
        return PROJECTED_FORMAT
    if data.effective_encoder == space.encoders.get(view):  # this space was fitted on another space's output
        return None
    expected_width = get_output_width(space, metadata.get("role"))
    # An update that froze this view records the fingerprints under which its vectors were the same.
    fingerprints = [compute_fingerprint(space), *space.record.get("frozen", {}).get(view, ())]
    if metadata.get("space") not in fingerprints or data.width != expected_width:
        raise ComodalError(
            f"{data.name} was transformed by another space, or by this one before an update; "
            "give the encoder's own vectors, or transform them again"
        )
    if metadata.get("view") != view:
        raise ComodalError(f"{data.name} holds the view {metadata.get('view')!r}, not {view!r}")
    return VectorFormat(metadata.get("role"), metadata.get("for"))


def _infer_format(space: FittedSpace, view: str, data: View) -> VectorFormat | None:
    """Recognise vectors that have a role but no metadata, such as a bare array, by their last column."""
    if (
        not space.reference_centroids
        or data.width != space.dim + 1
        or is_sparse(data.vectors)
        or not len(data)
        or view in space.imputers  # its raw rows may have missing cells, which cannot be read yet
        or data.category_columns  # indicator rows can have norm 1 as they are
    ):
        return None
    row_indices = np.unique(np.linspace(0, len(data) - 1, _INSPECTED_ROW_COUNT).astype(np.int64))
    sample = np.asarray(data.read_rows(row_indices)[0], np.float64)
    sample = sample[sample[:, :-1].any(axis=1)]
    vectors, last_column = sample[:, :-1], sample[:, -1]
    if not len(sample) or not np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=_FLOAT16_TOLERANCE):
        return None
    for name, reference in space.reference_centroids.items():
        if name != view and np.allclose(
            last_column, -reference.compute_penalties(vectors), atol=_FLOAT16_TOLERANCE
        ):
            return VectorFormat(GALLERY, name)
    # A constant last column is weak evidence, so it counts only if the width excludes raw vectors.
    if data.width == space.projections[view].width:
        return None
    if (last_column == 1).all():
        return QUERY_FORMAT
    return None if last_column.any() else VectorFormat(GALLERY, view)
