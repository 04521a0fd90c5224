"""Stress and explained variance against dimension (AlignXpert, Figure 2)."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from comodal.errors import ComodalError, check_minimum
from comodal.metrics.geometry import compute_distance_stress, compute_distances, compute_principal_coordinates
from comodal.progress import log
from comodal.spaces.evaluation.retrieval import sample_rows
from comodal.spaces.projected_view import ProjectedView

# The principal axes come from a sample of about this many values, within the limits on rows.
_PCA_VALUES = 1 << 24
_MIN_PCA_ROWS = 256
_MAX_PCA_ROWS = 10_000
_MAX_DISTANCE_ROWS = 1000
_SCHEMA = {
    "view": pl.String,
    "dimension": pl.Int64,
    "explained_variance": pl.Float64,
    "stress": pl.Float64,
    "space_stress": pl.Float64,
}


def evaluate_geometry(views: Iterable[ProjectedView], dims: Iterable[int] | None, seed: int) -> pl.DataFrame:
    """Return a row for each view and dimension. By default `dims` are powers of two and the two widths."""
    sorted_dims = [] if dims is None else sorted(set(dims))
    for dim in sorted_dims:
        check_minimum("a dimension", dim, 1)
    rows = [row for view in views for row in _compute_curve(view, sorted_dims, seed)]
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _compute_curve(view: ProjectedView, dims: list[int], seed: int) -> Iterator[tuple[object, ...]]:
    if view.stored_format is not None:
        raise ComodalError(f"{view.data.name} is already transformed; stress needs the encoder's own vectors")
    view_width, space_dim = view.space.projections[view.name].width, view.space.dim
    max_width = max(view_width, space_dim)
    present_rows = np.flatnonzero(view.compute_present_mask())
    if len(present_rows) < 2:
        raise ComodalError(f"{view.data.name} has {len(present_rows)} vectors; stress needs at least 2")
    sample_size = min(max(_PCA_VALUES // max_width, _MIN_PCA_ROWS), _MAX_PCA_ROWS)
    rows = sample_rows(present_rows, sample_size, seed)
    if len(rows) < len(present_rows):
        log.info(f"{view.data.name}: a sample of {len(rows):,} of {len(present_rows):,} rows")

    view_coordinates = compute_principal_coordinates(view.data.read_rows(rows)[0])
    space_coordinates = compute_principal_coordinates(view.read_unit_vectors(rows))
    cumulative_variances = np.cumsum(np.square(view_coordinates).sum(axis=0))
    total_variance = cumulative_variances[-1]
    distance_rows = sample_rows(np.arange(len(rows)), _MAX_DISTANCE_ROWS, seed)
    view_coordinates, space_coordinates = view_coordinates[distance_rows], space_coordinates[distance_rows]
    original_distances = compute_distances(view_coordinates)
    powers_of_two = [1 << exponent for exponent in range(max_width.bit_length())]
    for dim in dims or sorted({view_width, space_dim, *powers_of_two}):
        explained_fraction = cumulative_variances[:dim][-1] / total_variance if total_variance else 1.0
        stress = compute_distance_stress(original_distances, compute_distances(view_coordinates[:, :dim]))
        space_stress = None
        if dim <= space_dim:
            space_distances = compute_distances(space_coordinates[:, :dim])
            space_stress = compute_distance_stress(original_distances, space_distances, rescale=True)
        yield view.name, dim, 100 * explained_fraction, stress, space_stress
