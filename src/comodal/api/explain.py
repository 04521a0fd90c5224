"""Explaining a space's axes: their held-out correlations, their p-values and their strongest features."""

import os
from dataclasses import replace
from itertools import combinations
from typing import Unpack

import numpy as np
import polars as pl

from comodal.compute.arrays import Matrix, is_sparse
from comodal.compute.threads import limit_blas_threads
from comodal.data.class_labels import look_up_groups
from comodal.data.view import CovariateEffects, View
from comodal.errors import ComodalError, check_minimum
from comodal.io.inputs import LabelsLike, PairsLike, ViewsLike, to_labels
from comodal.metrics.association import measure_association
from comodal.outputs import StrPath
from comodal.progress import log
from comodal.spaces.analysis.items import Items, index_items
from comodal.spaces.analysis.loadings import Loadings, approximate_loadings, compute_loadings
from comodal.spaces.analysis.prediction import list_features
from comodal.spaces.arguments import ReadKeywords, open_views
from comodal.spaces.covariates import CovariateModel
from comodal.spaces.evaluation.retrieval import disable_logging
from comodal.spaces.evaluation.training_items import Memberships, find_row_statuses, mask_suspects
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.space import Space
from comodal.spaces.training_profile import hash_rows

SIGNIFICANCE_LEVEL = 0.05
_MIN_ITEMS = 5
_MAX_ITEMS = 5000
_MAX_DENSE_VALUES = 1 << 26

# Each axis's correlation and p-value, as arrays (axes,) that hold NaN where they are unknown.
type AxisMetrics = tuple[np.ndarray, np.ndarray]


@limit_blas_threads()
def explain(
    space: Space | StrPath,
    views: ViewsLike | None = None,
    *,
    k: int = 5,
    pairs: PairsLike | None = None,
    groups: LabelsLike | None = None,
    **read_options: Unpack[ReadKeywords],
) -> pl.DataFrame:
    """Return the columns axis, correlation, p_value, view, feature and loading: k rows an axis and view.

    An axis is a column of `transform`, numbered from 1. Its correlation between views is always held out, and
    its permutation p-value is corrected across axes. A loading is a feature's correlation with the axis.

    Args:
        space: a space, or its file.
        views: two or more views. New items are measured as they are, and any training items make it
            cross-validate. Without views, the result is what the fit recorded, with at most 20 features.
        k: the number of features for each axis and view.
        pairs: a table of id pairs, or a list of tables, if the views do not share ids.
        groups: items that are not independent, such as one patient's samples, as `fit` takes them.
        read_options: as in `Space.transform`.
    """
    check_minimum("k", k, 1)
    if isinstance(space, str | os.PathLike):
        space = Space.load(space)
    if views is None:
        if pairs is not None or groups is not None:
            raise ComodalError("pairs and groups describe data; give the views as well, as in NAME=FILE")
        return _build_table(space, _get_recorded_metrics(space), _get_recorded_loadings(space, k))
    projected = open_views(space, views, read_options)
    if len(projected) < 2:
        raise ComodalError("a correlation needs two views; give two or more, or none for the fit's figures")
    for view in projected.values():
        if view.stored_format is not None:
            raise ComodalError(f"{view.data.name} is already transformed; give the view's own columns")
        if view.name in space.covariates and view.data.covariates is None:
            raise ComodalError(
                f"{view.name!r} has covariates, whose effects would count as findings; give --covariates"
            )
    items = index_items(projected, pairs)
    sample = _sample_paired_items(items)
    rows = {name: _read_scaled_rows(items, name, sample) for name in projected}
    loadings = {
        name: compute_loadings(space.projections[name], _subtract_effects(view), k)
        for name, view in rows.items()
    }
    group_names = None
    if groups is not None:
        first_view = next(iter(projected.values())).data
        group_names = look_up_groups(
            to_labels(groups, kind="group"), items.ids, items.count, first_view, sample
        )
    if not _may_include_training_items(space, items):
        metrics = _measure_new_items(items, sample, rows, group_names)
    elif groups is None and pairs is None and _has_training_files(space, items):
        metrics = _get_recorded_metrics(space)
    else:
        metrics = _cross_validate(space, rows, group_names)
    return _build_table(space, metrics, loadings)


def _get_recorded_metrics(space: Space) -> AxisMetrics:
    if "axes" not in space.record:
        log.warning(
            "this space records no held-out correlations, and its loadings are only scaled weights; "
            "give its views, as in NAME=FILE, to measure both"
        )
        return np.empty(0), np.empty(0)
    axes = space.record["axes"]
    log.info(f"measured by the fit, on {axes['items']:,} held-out items")
    return np.array(axes["correlations"], float), np.array(axes["p_values"], float)


def _get_recorded_loadings(space: Space, k: int) -> dict[str, Loadings]:
    return {
        view: Loadings(*(space.statistics[view][key][:, :k] for key in Loadings._fields))
        if view in space.statistics
        else approximate_loadings(projection, k)
        for view, projection in space.projections.items()
    }


def _sample_paired_items(items: Items) -> np.ndarray:
    """Return the indices of a bounded sample of the items with two views, in an order set by content."""
    keys, view_counts = np.zeros(items.count, np.uint64), np.zeros(items.count, np.int64)
    dense_width = 1
    for name, view in items.views.items():
        blocks = map(view.data.read_rows, view.split_rows())
        scans = [(hash_rows(block), is_present) for block, is_present in blocks]
        hashes, is_present = map(np.concatenate, zip(*scans, strict=True))
        item_indices, rows = items.members[name]
        if name in view.space.covariates and view.data.covariates is not None:
            is_present &= _mask_complete_covariates(view.data.covariates, view.space.covariates[name])
        item_indices, rows = item_indices[is_present[rows]], rows[is_present[rows]]
        np.add.at(keys, item_indices, hashes[rows])
        view_counts[np.unique(item_indices)] += 1
        if not is_sparse(view.data.vectors) or view.data.covariates is not None:
            dense_width += view.data.width
    paired = np.flatnonzero(view_counts > 1)
    _, distinct = np.unique(keys[paired], return_index=True)  # a repeated item is no further evidence
    if len(distinct) < _MIN_ITEMS:
        raise ComodalError(
            f"the views share {len(distinct)} distinct items, and a correlation needs at least {_MIN_ITEMS}; "
            "use the same ids in each, or give --pairs"
        )
    return paired[distinct[: min(_MAX_ITEMS, max(100, _MAX_DENSE_VALUES // dense_width))]]


def _mask_complete_covariates(covariates: pl.DataFrame, model: CovariateModel) -> np.ndarray:
    """Mark the rows that have every covariate of `model`. The others keep effects that would be findings."""
    is_complete = np.all(
        [covariates[column].is_not_null().to_numpy() for column in set(model.columns)], axis=0
    )
    if not is_complete.all():
        log.warning(f"left out {np.count_nonzero(~is_complete):,} rows with a missing covariate")
    return is_complete


def _read_scaled_rows(items: Items, name: str, sample: np.ndarray) -> View:
    """Return a view's rows of `sample` after the space's scaler, with their items' indices in it as ids."""
    view = items.views[name]
    rows, positions = items.find_rows(name, sample)
    block, is_present = view.data.read_rows(rows)
    if not is_present.any():
        raise ComodalError(f"{view.data.name} shares no item with the other views; use the same ids in each")
    scaled_rows = view.space.projections[name].scaler(block[np.flatnonzero(is_present)])
    scaled_view = View(scaled_rows, pl.Series(positions[is_present]), name, view.space.columns.get(name))
    if view.data.covariates is None or view.data.covariate_effects is None:
        return scaled_view
    design, coefficients = view.data.covariate_effects
    covariates = view.space.covariates[name].expand_covariates(view.data.covariates[rows[is_present]])
    effects = CovariateEffects(design[rows[is_present]], coefficients)
    return replace(scaled_view, covariates=covariates, covariate_effects=effects)


def _subtract_effects(scaled_view: View) -> Matrix:
    """Return the rows of a result of `_read_scaled_rows`, less the effects of their covariates."""
    offsets = scaled_view.compute_offsets(slice(None))
    return scaled_view.vectors if offsets is None else scaled_view.vectors - offsets


def _may_include_training_items(space: Space, items: Items) -> bool:
    if not items.views.keys() <= space.profiles.keys():  # format 1 cannot recognise them
        return "held_out" in space.record
    members = [
        Memberships(item_indices, rows, find_row_statuses(items.views[name])[rows])
        for name, (item_indices, rows) in items.members.items()
    ]
    return any(all(mask.any() for mask in mask_suspects(*pair)) for pair in combinations(members, 2))


def _has_training_files(space: Space, items: Items) -> bool:
    """Return whether the views are read from the fit's own files, which the fit has cross-validated."""
    if "axes" not in space.record or len(items.views) < len(space.views):
        return False
    digests = [{source.digest for source in view.data.hash_sources()} for view in items.views.values()]
    return all(digests) and set().union(*digests) <= {source["digest"] for source in space.record["sources"]}


def _measure_new_items(
    items: Items, sample: np.ndarray, rows: dict[str, View], group_names: pl.Series | None
) -> AxisMetrics:
    """Test the items of `sample`. With covariates, the correlations are partial ones.

    The space corrects only the batches that it was fitted on, so the covariates are regressed out again.
    """
    coordinates = items.compute_means(sample, ProjectedView.read_unit_vectors)
    variance_factor = 1.0
    for name, view in rows.items():
        if view.covariates is None:
            continue
        item_indices, first_rows = np.unique(view.get_ids().cast(pl.Int64).to_numpy(), return_index=True)
        terms = _build_terms(view.covariates[first_rows])
        coefficients, _, rank, _ = np.linalg.lstsq(terms, coordinates[name][item_indices])
        coordinates[name][item_indices] -= terms @ coefficients
        variance_factor = max(variance_factor, len(terms) / max(len(terms) - int(rank), 1))
    log.info(f"measured on {len(sample):,} new items")
    groups = sample if group_names is None else group_names.to_numpy()
    return measure_association([coordinates[name] for name in sorted(rows)], groups, variance_factor)


def _build_terms(covariates: pl.DataFrame) -> np.ndarray:
    """Return an intercept, the numeric covariates and an indicator for every category, as (rows, terms)."""
    terms = [np.ones((covariates.height, 1))]
    for cells in covariates:
        if cells.dtype == pl.String:
            terms.append(cells.to_dummies().to_numpy())
        else:
            terms.append(((cells - cells.mean()) / (cells.std() or 1)).fill_null(0).to_numpy()[:, None])
    return np.hstack(terms)


def _cross_validate(space: Space, rows: dict[str, View], group_names: pl.Series | None) -> AxisMetrics:
    """Fit each part of the space again to the scaled `rows`, and return those fits' held-out metrics."""
    from comodal.api.fit import fit

    if group_names is None and space.record.get("axes", {}).get("grouped"):
        raise ComodalError(
            "the space was fitted with groups, which cross-validation needs too; give --groups"
        )
    parts = space.projections[space.views[0]].parts
    if any(projection.parts[0].length is None for projection in space.projections.values()):
        raise ComodalError("a map into one view cannot be cross-validated by axis; give only new items")
    views, scalings = {}, {}
    for name, view in rows.items():
        inverse_scale = 1 / space.projections[name].scaler.scale
        views[name] = replace(view, vectors=view.vectors * inverse_scale, covariate_effects=None)
        scalings[name] = "standard" if space.record.get("scalings", {}).get(name) == "standard" else "raw"
    groups = None if group_names is None else {str(index): name for index, name in enumerate(group_names)}
    correlations, p_values = [], []
    for part in parts:
        method = "linear" if part.basis is None else "kernel"
        dim = part.weights.shape[1]
        with disable_logging():
            refit = fit(views, method=method, dim=dim, scaling=scalings, groups=groups, self_training=False)
        axes = refit.record["axes"]
        correlations += [*axes["correlations"], *[None] * dim][:dim]
        p_values += [*axes["p_values"], *[None] * dim][:dim]
    log.info(f"cross-validated on {axes['items']:,} items, because the space may have been fitted on them")
    return np.array(correlations, float), (len(parts) * np.array(p_values, float)).clip(max=1)


def _build_table(space: Space, metrics: AxisMetrics, loadings: dict[str, Loadings]) -> pl.DataFrame:
    correlations, p_values = (np.r_[values, np.full(space.dim, np.nan)] for values in metrics)
    tables = []
    for view in (view for view in space.views if view in loadings):
        features, values = loadings[view]
        axes = np.repeat(np.arange(space.dim), features.shape[1])
        columns = {
            "axis": axes + 1,
            "correlation": correlations[axes].round(4),
            "p_value": p_values[axes],
            "view": view,
            "feature": pl.Series(list_features(space, view)).gather(features.ravel()),
            "loading": values.ravel().astype(np.float64).round(3),
        }
        tables.append(pl.DataFrame(columns).filter(values.ravel() != 0))
    return pl.concat(tables).fill_nan(None).sort("axis", maintain_order=True)


def select_significant_axes(table: pl.DataFrame, max_count: int) -> pl.DataFrame:
    """Return the rows of `explain` for its first `max_count` significant axes, or else for its first axis."""
    is_significant = pl.col("p_value").is_null().all() | (pl.col("p_value") < SIGNIFICANCE_LEVEL)
    axes = table.filter(is_significant)["axis"].unique().sort().head(max_count).to_list()
    return table.filter(pl.col("axis").is_in(axes or table["axis"].head(1).to_list()))


def summarize_axes(table: pl.DataFrame) -> str:
    """Return how many axes of a result of `explain` are significant, as a sentence without its full stop."""
    p_values = table.unique("axis")["p_value"]
    if p_values.is_null().all():
        return f"none of the {len(p_values):,} axes has been tested"
    return (
        f"{(p_values < SIGNIFICANCE_LEVEL).sum():,} of {len(p_values):,} axes have p < {SIGNIFICANCE_LEVEL}"
    )
