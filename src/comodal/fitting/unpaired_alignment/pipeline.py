"""The steps of a fit without pairs: reduce each view to principal axes, and rotate it onto an anchor."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from comodal.compute.cluster import MapReduce, map_reduce_locally
from comodal.compute.linalg import normalize_rows
from comodal.compute.threads import limit_blas_threads
from comodal.errors import ComodalError, UnknownNameError
from comodal.fitting.measurements.covariates import check_covariate_options
from comodal.fitting.methods.centroids import compute_centroids
from comodal.fitting.options import FitOptions
from comodal.fitting.preparation import FitInputs, scan_views
from comodal.fitting.splits import Validation
from comodal.fitting.unpaired_alignment.diagnostics import (
    ALIGNED,
    evaluate_rotations,
    list_alignment_warnings,
)
from comodal.fitting.unpaired_alignment.principal_axes import PrincipalAxes, fit_principal_axes
from comodal.fitting.unpaired_alignment.rotation_search import refine_rotation, search_rotations
from comodal.progress import log
from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import Projection, ProjectionPart, Scaler
from comodal.spaces.space import Space
from comodal.spaces.training_profile import build_view_profile
from comodal.storage import JsonObject

_MAX_REFERENCE_CENTROIDS = 1024


@limit_blas_threads()
def fit_unpaired_space(
    inputs: FitInputs,
    options: FitOptions,
    validation: Validation = None,
    map_reduce: MapReduce = map_reduce_locally,
) -> Space:
    """Fit a space to views whose rows have no partners. The rows' positions and ids are not used."""
    _check_arguments(inputs, options, validation)
    views = inputs.views
    check_covariate_options(views, options)
    scans = scan_views(views, map_reduce)
    view_axes = {
        name: fit_principal_axes(
            view, scans[name], "raw" if name == options.into else options.get_scaling(name)
        )
        for name, view in views.items()
    }
    # Neither the views' names nor their order may decide the anchor.
    anchor = options.into or max(
        views, key=lambda name: (views[name].width, scans[name].order_keys[view_axes[name].row_indices].sum())
    )
    axis_maps, alignments = _align_views(view_axes, anchor, options.seed)
    projections, reference_centroids = {}, {}
    for name, axes in view_axes.items():
        if options.into is None:
            axis_map = axis_maps[name][:, : options.dim]
            projections[name] = _build_projection(axes, axis_map)
            reference_centroids[name] = _compute_reference_centroids(axes, axis_map)
        elif name == anchor:
            projections[name] = Projection(Scaler.identity(views[name].width), (ProjectionPart(length=None),))
        else:
            axis_map = axis_maps[name] @ np.linalg.inv(axis_maps[anchor])
            projections[name] = _build_projection_into(axes, axis_map, view_axes[anchor])
    scalings = {name: axes.scaling for name, axes in view_axes.items()}
    description: JsonObject = {} if options.into is None else {"into": anchor}
    description |= {"scaling": scalings, "principal axes": len(axis_maps[anchor])}
    record: JsonObject = {
        "method": "unpaired",
        "settings": options.to_record(),
        "chosen": description,
        "scalings": scalings,
        "items": sum(len(axes.row_indices) for axes in view_axes.values()),
        "sources": [asdict(source) for view in views.values() for source in view.hash_sources()],
        "alignments": alignments,
        "aligned": all(alignment["status"] == ALIGNED for alignment in alignments),
    }
    for warning in list_alignment_warnings(record):
        log.warning(warning)
    return Space(
        projections,
        record,
        reference_centroids,
        {name: view.columns for name, view in views.items() if view.columns},
        {name: view.effective_encoder for name, view in views.items() if view.effective_encoder},
        profiles={
            name: build_view_profile(views[name], np.sort(axes.row_indices))
            for name, axes in view_axes.items()
        },
    )


def _check_arguments(inputs: FitInputs, options: FitOptions, validation: Validation) -> None:
    for name, value in {"pairs": inputs.pairs, "groups": inputs.groups, "validation": validation}.items():
        if value is not None:
            raise ComodalError(f"--unpaired pairs no row and holds none out; omit it or --{name}")
    scaled_views = [] if isinstance(options.scaling, str) else list(options.scaling)
    for view in [*scaled_views, options.into]:
        if view is not None and view not in inputs.views:
            raise UnknownNameError("view", view, inputs.views)


def _align_views(
    view_axes: Mapping[str, PrincipalAxes], anchor: str, seed: int
) -> tuple[dict[str, np.ndarray], list[JsonObject]]:
    """Return each view's map (k, k) from its first k principal axes to the space, and the maps' checks.

    Every view first gets the geometric mean of the views' spectra, so that a rotation can superimpose them.
    """
    axis_count = min(len(axes.variances) for axes in view_axes.values())
    deviations = {name: np.sqrt(axes.variances[:axis_count]) for name, axes in view_axes.items()}
    mean_deviations = np.exp(np.log(list(deviations.values())).mean(axis=0))
    axis_scales = {name: (mean_deviations / deviations[name]).astype(np.float32) for name in view_axes}
    samples = {name: axes.coordinates[:, :axis_count] * axis_scales[name] for name, axes in view_axes.items()}
    axis_maps, alignments = {anchor: np.diag(axis_scales[anchor])}, []
    for name in view_axes:
        if name == anchor:
            continue
        source, target, rng = samples[name], samples[anchor], np.random.default_rng(seed)
        rotations = search_rotations(source, target, rng)
        alignments.append({"from": name, "to": anchor, **evaluate_rotations(source, target, rotations, rng)})
        axis_maps[name] = axis_scales[name][:, None] * refine_rotation(source, target, rotations[0], rng)
    return axis_maps, alignments


def _build_projection(axes: PrincipalAxes, axis_map: np.ndarray) -> Projection:
    """Return a view's map to unit vectors, given `axis_map` (k, dim) from its first k principal axes."""
    weights = axes.basis[:, : len(axis_map)] @ axis_map
    return Projection(axes.scaler, (ProjectionPart(weights, (-axes.mean @ weights).astype(np.float32)),))


def _build_projection_into(axes: PrincipalAxes, axis_map: np.ndarray, target: PrincipalAxes) -> Projection:
    """Return a view's map into the columns of `target`, given `axis_map` (k, k) between their axes."""
    axis_count = len(axis_map)
    weights = (
        axes.basis[:, :axis_count] @ axis_map @ (target.inverse_basis[:axis_count] / target.scaler.scale)
    )
    bias = target.scaler.centre + target.mean / target.scaler.scale - axes.mean @ weights
    part = ProjectionPart(weights.astype(np.float32), bias.astype(np.float32), length=None)
    return Projection(axes.scaler, (part,))


def _compute_reference_centroids(axes: PrincipalAxes, axis_map: np.ndarray) -> ReferenceCentroids:
    vectors = normalize_rows(axes.coordinates[:, : len(axis_map)] @ axis_map)
    centroids, sizes = compute_centroids(vectors, _MAX_REFERENCE_CENTROIDS, min_cluster_size=3)
    return ReferenceCentroids(centroids, (sizes / sizes.sum()).astype(np.float32))
