"""Keeping an updated space compatible with the vectors that its previous version produced."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from comodal.data.imputation import impute_view
from comodal.data.named_columns import conform_columns
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.fitting.options import FitOptions
from comodal.fitting.training_set import TrainingSet
from comodal.spaces.input_check import check_distribution
from comodal.spaces.serialization import compute_fingerprint
from comodal.spaces.space import Space

_SAMPLE_ROWS = 2048
# Relative to the mean eigenvalue of the frozen vectors' scatter.
_FROZEN_RIDGE = 1.0
# The weights' fraction of the Procrustes objective: small, but far above float32 rounding.
_TIE_WEIGHT = 1e-3


class PreviousSpace(NamedTuple):
    """The space that an update starts from, and the view whose vectors must not change, if any."""

    space: Space
    frozen_view: str | None = None

    def check_frozen_view(self, options: FitOptions) -> None:
        if self.frozen_view is None:
            return
        if self.frozen_view not in self.space.views:
            raise UnknownNameError("view", self.frozen_view, self.space.views)
        if options.dim not in (None, self.space.dim):
            raise ComodalError(f"a frozen view keeps its {self.space.dim} dimensions; omit --dim or --freeze")

    def check_views(self, views: Mapping[str, View]) -> None:
        """Raise ComodalError if new `views`, of the right widths, are unlike the space's training rows."""
        for name, view in views.items():
            view = conform_columns(view, name, self.space.columns.get(name))
            imputer = self.space.imputers.get(name)
            check_distribution(self.space, name, impute_view(view, imputer) if imputer else view)


def align_to_previous(space: Space, training_set: TrainingSet, previous: PreviousSpace, dim: int) -> None:
    """Rotate the linear `space`, in place, onto the previous one. It gets `dim` >= `space.dim` dimensions.

    The rotation changes no score. With a frozen view, the other views are then mapped to that view instead.
    """
    frozen_view = previous.frozen_view
    old_blocks, new_blocks = [], []
    for view in space.views if frozen_view is None else [frozen_view]:
        rows = training_set.sample_vectors(view, _SAMPLE_ROWS)
        projection, old_projection = space.projections[view], previous.space.projections[view]
        scaler, old_scaler = projection.scaler, old_projection.scaler
        old_rows = (rows / scaler.scale + (scaler.centre - old_scaler.centre)) * old_scaler.scale
        old_blocks.append(old_projection.parts[0](old_rows.astype(np.float32)))
        new_blocks.append(projection.parts[0](rows))
    old_vectors = np.vstack(old_blocks, dtype=np.float64)
    old_vectors = np.pad(old_vectors, [(0, 0), (0, max(dim - previous.space.dim, 0))])[:, :dim]
    cross_scatter = np.vstack(new_blocks).T @ old_vectors
    # A space near the identity can have more dimensions than rows. The weights then fix the other axes.
    weight_products = _compare_weights(space, previous.space, dim)
    tie_weight = _TIE_WEIGHT * np.linalg.norm(cross_scatter) / (np.linalg.norm(weight_products) or 1)
    procrustes_target = cross_scatter + tie_weight * weight_products
    left, _, right = np.linalg.svd(procrustes_target, full_matrices=False)  # orthogonal Procrustes
    matrix = left @ right
    if frozen_view is not None:
        # Regress the frozen view's new vectors on its old ones, shrinking towards the rotation. If
        # new = old @ matrix.T, then (query @ matrix) . old = query . new, which is the refitted score.
        ridge = _FROZEN_RIDGE * len(old_vectors) / dim
        scatter = old_vectors.T @ old_vectors + ridge * np.eye(dim)
        matrix = np.linalg.solve(scatter, (cross_scatter + ridge * matrix).T).T
    _multiply_outputs(space, matrix.astype(np.float32))
    if frozen_view is not None:
        _restore_frozen_view(space, previous.space, frozen_view)


def _compare_weights(space: Space, old_space: Space, dim: int) -> np.ndarray:
    """Return the cross scatter (space.dim, dim) of both spaces' outputs for uncorrelated scaled inputs."""
    products = np.zeros((space.dim, max(dim, old_space.dim)))
    for view, projection in space.projections.items():
        old_projection = old_space.projections[view]
        rescaling = (old_projection.scaler.scale / projection.scaler.scale)[:, None]
        old_weights = rescaling * old_projection.parts[0].weights
        products[:, : old_space.dim] += projection.parts[0].weights.T @ old_weights
    return products[:, :dim]


def _multiply_outputs(space: Space, matrix: np.ndarray) -> None:
    for view, projection in space.projections.items():
        (part,) = projection.parts
        part = replace(part, weights=part.weights @ matrix, bias=part.bias @ matrix)
        space.projections[view] = replace(projection, parts=(part,))
    for view, reference in space.reference_centroids.items():
        space.reference_centroids[view] = replace(reference, centroids=reference.centroids @ matrix)


def _restore_frozen_view(space: Space, old_space: Space, view: str) -> None:
    """Copy what determines `view`'s vectors, and record the fingerprints under which they remain valid."""
    space.projections[view] = old_space.projections[view]
    # A gallery's last column holds penalties that come from the other views' centroids.
    space.reference_centroids = dict(old_space.reference_centroids)
    earlier_fingerprints = old_space.record.get("frozen", {}).get(view, [])
    space.record["frozen"] = {view: [*earlier_fingerprints, compute_fingerprint(old_space)]}
