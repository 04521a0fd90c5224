"""The baseline of doing nothing: the cosine of the raw vectors, which needs two views of one width."""

from dataclasses import replace

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.projection import Projection, ProjectionPart, Scaler

# Scoring makes sparse rows dense.
_MAX_SPARSE_WIDTH = 8192


def to_cosine_views(
    source: ProjectedView, gallery: ProjectedView
) -> tuple[ProjectedView, ProjectedView] | None:
    """Return the views in a space that only normalises, or None unless both are raw and equally wide."""
    width = source.space.projections[source.name].width
    for view in (source, gallery):
        if view.stored_format is not None or view.space.projections[view.name].width != width:
            return None
        if is_sparse(view.data.vectors) and width > _MAX_SPARSE_WIDTH:
            return None
    projection = Projection(Scaler(np.zeros(width), np.ones(width), normalize=True), (ProjectionPart(),))
    space = FittedSpace({source.name: projection, gallery.name: projection}, {})
    return replace(source, space=space), replace(gallery, space=space)
