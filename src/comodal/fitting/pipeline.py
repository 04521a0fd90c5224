"""The steps of every fit: prepare, split, select, refit and record."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from comodal.compute.devices import CPU
from comodal.compute.threads import limit_blas_threads
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.analysis.recording import measure_axes, record_statistics
from comodal.fitting.continuity import PreviousSpace, align_to_previous
from comodal.fitting.diagnostics import evaluate_candidate, list_warnings
from comodal.fitting.final_selection import select_final_candidate
from comodal.fitting.identity import find_repeats
from comodal.fitting.incremental import build_state, merge_training_sets, restore_training_set
from comodal.fitting.methods.centroids import compute_centroids
from comodal.fitting.model_selection import FitCandidate, ViewParts
from comodal.fitting.options import FitOptions
from comodal.fitting.overlap.output_sketches import record_output_sketches
from comodal.fitting.overlap.repeated_items import count_near_repeats
from comodal.fitting.preparation import FitInputs
from comodal.fitting.splits import Fold, Validation
from comodal.fitting.training_set import MAX_SAMPLE_ITEMS, TrainingSet, apply_part
from comodal.io.files import hash_file
from comodal.io.inputs import (
    LabelsLike,
    PairsLike,
    ViewsLike,
    is_path,
    split_pair_sources,
    to_labels,
    to_pair_tables,
    to_views,
)
from comodal.io.paired_views import PairedViews
from comodal.progress import log
from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import Projection, ProjectionPart, Scaler
from comodal.spaces.space import Space
from comodal.storage import JsonObject

_MIN_ITEMS = 10
_MAX_COINCIDENT_ITEMS = 5
_MAX_REFERENCE_CENTROIDS = 1024
_COSINE_SAMPLE_ROWS = 256

type ValidationLike = float | ViewsLike | PairedViews | None


def to_fit_inputs(
    views: ViewsLike | PairedViews, pairs: PairsLike | None, groups: LabelsLike | None, **read_options: Any
) -> FitInputs:
    """Convert a user's views, pairs and groups. `read_options` are those of `to_views`."""
    converted_views = _to_multiple_views(views, **read_options)
    id_column = read_options.get("id_column")
    id_column = id_column if is_path(groups) and isinstance(id_column, str) else None
    pair_sources = [] if pairs is None else split_pair_sources(pairs)
    pair_paths = [Path(source) for source in pair_sources if isinstance(source, str | PathLike)]
    return FitInputs(
        converted_views,
        pairs=None if pairs is None else to_pair_tables(pairs, converted_views),
        pair_files=tuple(hash_file(path.expanduser()) for path in pair_paths),
        groups=None if groups is None else to_labels(groups, kind="group", id_column=id_column),
    )


def to_validation(validation: ValidationLike, **read_options: object) -> Validation:
    """Convert `validation` if it holds views. `ids` belong to the training rows, and are not used."""
    if not isinstance(validation, Mapping | PairedViews):
        return validation
    return _to_multiple_views(validation, **{**read_options, "ids": None})


def _to_multiple_views(views: ViewsLike | PairedViews, **read_options: object) -> dict[str, View]:
    if isinstance(views, PairedViews):
        views = views.views
    if not isinstance(views, Mapping) or len(views) < 2:
        raise ComodalError(
            "a space needs two or more named views, such as image=FILE text=FILE, "
            "or in Python {'image': images, 'text': captions}"
        )
    return to_views(views, **{name: value for name, value in read_options.items() if value is not None})


@limit_blas_threads()
def fit_space(
    training_set: TrainingSet,
    options: FitOptions,
    validation: Validation = None,
    previous: PreviousSpace | None = None,
) -> Space:
    """Fit a space to the result of `build_training_set`. An update is aligned to its `previous` space."""
    _check_fittable(training_set)
    dim = options.dim or (previous.space.dim if previous else None)
    # Searches visit the views in turn, so neither their names nor their given order may decide that order.
    sorted_set = training_set.reorder_views(training_set.sort_views())
    space = _run_steps(sorted_set, options, validation, training_set.view_names, dim)
    if previous is not None:
        align_to_previous(space, training_set, previous, dim or space.dim)
    record_output_sketches(space, training_set)
    record_statistics(space, training_set)
    if options.updatable:
        if training_set.stored_moments is None:
            training_set = replace(training_set, stored_moments=sorted_set.moments)
        space.state = build_state(training_set)
    gc.collect()  # the searches' caches are reference cycles that hold large matrices
    return space


def _run_steps(
    training_set: TrainingSet,
    options: FitOptions,
    validation: Validation,
    views: list[str],
    max_dim: int | None,
) -> Space:
    """Fit a space of at most `max_dim` dimensions, whose views are in the order of `views`."""
    training_set, folds, candidate, entries = select_final_candidate(
        training_set, options, validation, max_dim
    )
    view_parts = candidate.refit()
    reference_centroids = _compute_reference_centroids(training_set, view_parts, candidate)
    record = _build_record(training_set, folds, options, candidate) | entries
    _sort_record(record, views)
    for warning in list_warnings(record["held_out"]):
        log.warning(warning)
    projections = {view: _build_projection(training_set, view, view_parts) for view in views}
    provenance = training_set.provenance
    profiles = {view: profile for view, profile in provenance.profiles.items() if profile is not None}
    return Space(
        projections,
        record,
        reference_centroids,
        dict(provenance.columns),
        dict(provenance.encoders),
        profiles=profiles,
        imputers=dict(provenance.imputers),
        covariates=dict(provenance.covariates),
    )


def _check_fittable(training_set: TrainingSet) -> None:
    """Raise ComodalError for too few items, or for views that no chain of shared items connects."""
    unsampled_count = training_set.item_count - len(training_set.items)
    distinct_count = len(np.unique(training_set.items.compute_hashes())) + unsampled_count
    if distinct_count < _MIN_ITEMS:
        raise ComodalError(
            f"too few pairs: the views share {distinct_count} distinct items, "
            f"and a fit needs at least {_MIN_ITEMS}"
        )
    views = training_set.view_names
    edges = [{a, b} for a, b in combinations(views, 2) if training_set.has_shared_items(a, b)]
    connected = {views[0]}
    for _ in views:
        connected = connected.union(*(edge for edge in edges if edge & connected))
    if disconnected := [view for view in views if view not in connected]:
        raise ComodalError(
            f"no item connects the views {disconnected} with {sorted(connected)}; "
            "add items that they share, or fit them separately"
        )


def _compute_reference_centroids(
    training_set: TrainingSet, view_parts: ViewParts, candidate: FitCandidate
) -> dict[str, ReferenceCentroids]:
    """Summarise each view's training vectors in the space, for hub correction."""
    if candidate.target_view is not None:
        return {}
    references = {}
    for view, parts in view_parts.items():
        sample = training_set.sample_vectors(view, MAX_SAMPLE_ITEMS)
        projected = np.hstack([apply_part(part, sample, CPU) for part in parts])
        centroids, sizes = compute_centroids(projected, _MAX_REFERENCE_CENTROIDS, min_cluster_size=3)
        weights = _weight_centroids(projected, centroids, sizes, candidate.hubs.sharpness)
        references[view] = ReferenceCentroids(centroids, weights, *candidate.hubs)
    return references


def _weight_centroids(
    vectors: np.ndarray, centroids: np.ndarray, sizes: np.ndarray, sharpness: float
) -> np.ndarray:
    """Return weights (centroids,) under which the centroids of unit `vectors` give the vectors' own penalty.

    Over a cluster, the mean of exp(s x) is about exp(s mean + s^2 variance / 2), so loose clusters gain.
    """
    sample = vectors[:: len(vectors) // _COSINE_SAMPLE_ROWS + 1]
    cosine_variance = np.square(np.triu(sample @ sample.T, 1)).mean() * 2
    variances = (1 - np.vecdot(centroids, centroids)) * cosine_variance
    weights = sizes * np.exp(np.clip(sharpness**2 * variances / 2, 0, 2))
    return (weights / weights.sum()).astype(np.float32)


def _build_projection(training_set: TrainingSet, view: str, view_parts: ViewParts) -> Projection:
    """Return a view's map from its own columns. A view without parts gets the identity."""
    scaler, basis = training_set.scalers[view], training_set.bases.get(view)
    if view not in view_parts:
        return Projection(Scaler.identity(len(scaler.centre)), (ProjectionPart(length=None),))
    parts = []
    for part in view_parts[view]:
        if basis is not None and part.basis is not None:
            part = replace(part, basis=basis @ part.basis)
        elif basis is not None:
            part = replace(part, weights=basis @ part.weights)
        parts.append(part)
    return Projection(scaler, tuple(parts))


def _build_record(
    training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions, candidate: FitCandidate
) -> JsonObject:
    """Return `Space.record`. Its keys are part of the file format."""
    description = dict(candidate.description)
    if candidate.hubs.strength:
        description |= {"hub sharpness": candidate.hubs.sharpness, "hub strength": candidate.hubs.strength}
    if terms := {model.describe_terms() for model in training_set.provenance.covariates.values()}:
        description["covariates"] = "; ".join(sorted(terms))
    axes = measure_axes(candidate, folds)
    record = {
        "method": candidate.method,
        "settings": options.to_record(),
        "chosen": description,
        "scalings": dict(training_set.scalings),
        "items": training_set.item_count,
        "unmatched": dict(training_set.provenance.unmatched_counts),
        "sources": [asdict(source) for source in training_set.provenance.sources],
        "held_out": evaluate_candidate(candidate, folds, axes["p_values"]),
        "axes": axes,
        "dimension_search": candidate.dimension_scores,
    }
    if training_set.provenance.class_view is not None:
        record["class_view"] = training_set.provenance.class_view
    return record


def _sort_record(record: JsonObject, views: list[str]) -> None:
    """Put the record's directions, and its values by view, in the order of `views`."""

    def get_position(direction: JsonObject) -> tuple[list[int], int]:
        source, target = views.index(direction["from"]), views.index(direction["to"])
        return sorted([source, target]), source

    record["held_out"]["directions"].sort(key=get_position)
    record["held_out"]["unaligned"].sort(key=views.index)
    for name, values in record["chosen"].items():
        if isinstance(values, dict) and values.keys() <= set(views):
            record["chosen"][name] = {view: values[view] for view in views if view in values}


def merge_spaces(spaces: Sequence[Space]) -> Space:
    """Return the space that one fit to all the items of these updatable spaces would give."""
    training_sets = [restore_training_set(space) for space in spaces]
    space_options = [FitOptions.from_dict(space.record["settings"]) for space in spaces]
    for name in ("dim", "shrinkage", "power", "seed"):
        values = {getattr(options, name) for options in space_options}
        if len(values) > 1:
            raise ComodalError(f"the spaces have different values of {name}, {values}; fit all with one")
    options = space_options[0]
    merged = training_sets[0]
    for training_set in training_sets[1:]:
        _check_disjoint(merged, training_set)
        merged = merge_training_sets(merged, training_set, options.seed)
    return fit_space(merged, options)


def _check_disjoint(first: TrainingSet, second: TrainingSet) -> None:
    """Raise ComodalError if the sets share items, which cannot be subtracted from their moments."""
    shared_count = max(
        find_repeats(second.content_hashes, first.content_hashes).sum(),
        find_repeats(first.content_hashes, second.content_hashes).sum(),
    )
    amount = f"{shared_count:,}"
    if not shared_count:
        # Format 1, or ids in only one space, leave just the samples to compare. Equal items that are not
        # the same item are as rare between two sets as within one.
        left, right = first.items.compute_hashes(), second.items.compute_hashes()
        sampled_count = np.isin(right, left).sum()
        coincidence_count = len(left) + len(right) - len(np.unique(left)) - len(np.unique(right))
        if sampled_count <= 4 * coincidence_count + _MAX_COINCIDENT_ITEMS:
            sampled_count = count_near_repeats(first, second)
        if not sampled_count:
            return
        amount = f"at least {sampled_count:,}"
    digests = {source.digest for source in first.provenance.sources}
    shared_names = [source.name for source in second.provenance.sources if source.digest in digests]
    location = f", such as those of {shared_names[0]}," if shared_names else ""
    raise ComodalError(
        f"{amount} of one space's {second.item_count:,} items{location} are in another too, and would count "
        "twice; add its files with fit --update instead, which skips repeated items"
    )
