"""The effect of the dimension: the stress of Figure 2, and section 5.1's claim that wide spaces win."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from comodal.data.view import View
from comodal.experiments.alignxpert.data_set import MultiViewDataSet, prepend_column
from comodal.experiments.alignxpert.options import BASELINE_SUFFIX
from comodal.experiments.charts import plot_lines
from comodal.experiments.results import ExperimentResult
from comodal.fitting.options import AlignXpertOptions
from comodal.metrics.geometry import compute_distance_stress, compute_distances
from comodal.spaces.evaluation.retrieval import sample_rows
from comodal.spaces.space import Space

_DISTANCE_ROWS = 1000
_PROJECTIONS = {"stress": "principal axes", "random_stress": "a random projection"}


def plot_stress_curves(data_sets: Sequence[MultiViewDataSet]) -> ExperimentResult:
    """Figure 2, on each data set's test items, up to twice the widest view's width."""
    tables = []
    for data_set in data_sets:
        key = {"test": data_set.test.cache_key, "seed": data_set.options.seed}
        stresses = data_set.cache.get_table("stress", key, partial(_compute_stresses, data_set))
        tables.append(prepend_column(stresses, "data", data_set.name))
    table = pl.concat(tables)
    curves = table.unpivot(
        list(_PROJECTIONS), index=["data", "view", "dimension"], value_name="stress of distances"
    )
    curves = curves.with_columns(
        curve=pl.concat_str("data", "view", pl.col("variable").replace(_PROJECTIONS), separator=", ")
    )
    figures = [
        plot_lines(curves.filter(view=view), "dimension", "stress of distances", series="curve", base=2)
        for view in curves["view"].unique(maintain_order=True)
    ]
    notes = [
        "Each view's vectors are put on their principal axes, or through a random linear projection. "
        "On principal axes the stress is 0 from the view's width, or the number of items if that is less.",
        "The paper reports much loss in few dimensions, and a stress that goes on falling past the text's "
        "own width. It does not say how its linear projection was found.",
        *(data_set.describe() for data_set in data_sets),
    ]
    return ExperimentResult("Stress against dimension", notes, {"stress": table}, figures)


def _compute_stresses(data_set: MultiViewDataSet) -> pl.DataFrame:
    views, seed = data_set.test.views, data_set.options.seed
    widths = [view.width for view in views.values()]
    dims = sorted({*widths, *(1 << power for power in range(1, (2 * max(widths)).bit_length()))})
    # The remaining columns describe the views alone, so the quickest space to fit will do.
    space = data_set.get_space(data_set.options.views[0] + BASELINE_SUFFIX)
    table = space.evaluate_geometry(views, dims=dims, seed=seed).drop("space_stress")
    random_stresses = [
        stress for view in views.values() for stress in _compute_random_stresses(view, dims, seed)
    ]
    return table.with_columns(random_stress=pl.Series(random_stresses))


def _compute_random_stresses(view: View, dims: list[int], seed: int) -> list[float]:
    """Return the stress at each of `dims`, under Gaussian projections that keep mean squared distances."""
    rows, present = view.read_rows(sample_rows(np.arange(len(view)), _DISTANCE_ROWS, seed))
    rows = rows[present]
    projected = rows @ np.random.default_rng(seed).standard_normal((view.width, dims[-1]), np.float32)
    original = compute_distances(rows)
    return [
        compute_distance_stress(original, compute_distances(projected[:, :dim]) / np.sqrt(dim))
        for dim in dims
    ]


def compare_widths(data_sets: Sequence[MultiViewDataSet]) -> ExperimentResult:
    """Section 5.1: each space's width and test recall, and the searches that chose AlignXpert's widths."""
    tables = {"spaces": pl.concat(map(_measure_recalls, data_sets))}
    searches = [
        {"data": data_set.name, "space": name, "dimension": row["dim"], "held_out_score": row["score"]}
        for data_set in data_sets
        for name in data_set.options.space_names
        if data_set.get_space(name).record["method"] == "alignxpert"
        for row in data_set.get_space(name).record["dimension_search"]
    ]
    if searches:
        tables["search"] = pl.DataFrame(searches)
    notes = [
        "Each space's width, and how well test items find themselves across views in it: the mean of "
        "recall at 1, 5 and 10, with its 95% interval. The search gives AlignXpert's score (mostly the mean "
        "reciprocal rank) on held-out training items at each width that it tried. The widest then loses "
        f"{AlignXpertOptions.width_penalty}, and the others in proportion.",
        "The paper reports that AlignXpert prefers the wider view's width, choosing 2,038 between 768 and "
        "2,048, and that projecting down does more harm than projecting up.",
        *(data_set.describe() for data_set in data_sets),
    ]
    return ExperimentResult("Whether wide spaces win", notes, tables)


def _measure_recalls(data_set: MultiViewDataSet) -> pl.DataFrame:
    def measure(space: Space, hub_correction: bool) -> pl.DataFrame:
        recall = space.evaluate(
            data_set.test.views, seed=data_set.options.seed, hub_correction=hub_correction
        )
        dimension = pl.lit(space.dim, pl.Int64).alias("dimension")
        collapsed = pl.lit(space.record["held_out"]["collapsed"] is not None).alias("collapsed")
        feature_map = pl.lit(space.record["chosen"].get("feature map"), pl.String).alias("feature_map")
        return recall.tail(1).select(
            dimension, "mean_recall", "low", "high", "chance", collapsed, feature_map
        )

    return prepend_column(data_set.measure_spaces(measure), "data", data_set.name)
